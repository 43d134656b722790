//! Converts values to the target's types. Each value is loaded exactly, or its row is rejected with a reason.

mod value_check;

use std::borrow::Cow;
use std::sync::Arc;

use arrow_array::builder::StringViewBuilder;
use arrow_array::cast::AsArray;
use arrow_array::{RecordBatch, StringViewArray};
use tailrace_connector_api::{RejectCollector, RowBatch};
use tailrace_model::plan::{Plan, SourcePlan, TargetColumn, TargetPlan};
use tailrace_model::{DataType, Error, ErrorKind, Result, TableConfig, TimeZone, TypeFamily};

use crate::value::TimestampValue;

pub(crate) use value_check::{ValueCheck, truncate_fractional_seconds};

pub struct Converter {
    /// Only for the columns whose target type might not represent every source value.
    column_converters: Vec<ColumnConverter>,
    key: Vec<String>,
}

struct ColumnConverter {
    index: usize,
    target: TargetColumn,
    value_check: Option<ValueCheck>,
    /// Set if values may contain a NUL that the target cannot store. The inner value is the replacement, if any.
    nul_replacement: Option<Option<String>>,
    trims_time: bool,
    /// For a `timestamp` column: the zone into which values that have an offset are converted.
    time_zone: Option<TimeZone>,
}

const NUL_REASON: &str = "it has the NUL character, which `replace_nul` strips or replaces";

impl ColumnConverter {
    fn new(config: &TableConfig, source_plan: &SourcePlan, target_plan: &TargetPlan, index: usize) -> Self {
        let source = &source_plan.columns[index];
        let target = &target_plan.columns[index];
        let data_type = &target.column.data_type;
        let is_unvalidated = source_plan.unvalidated_columns.contains(&source.name);
        let source_type = if is_unvalidated { DataType::from_name("text") } else { source.data_type.clone() };
        let value_check = ValueCheck::for_types(&source_type, data_type);
        let may_contain_nul =
            source_plan.may_contain_nul && matches!(source.data_type.get_family(), TypeFamily::Text | TypeFamily::Json);
        let is_checked_scalar = value_check.is_some() && !data_type.is_array;
        let zone_name = config.target_time_zone.as_ref().filter(|_| is_checked_scalar && data_type.name == "timestamp");
        Self {
            index,
            target: target.clone(),
            value_check,
            nul_replacement: (may_contain_nul && target_plan.rejects_nul).then(|| config.replace_nul.clone()),
            trims_time: config.trim_times == Some(true) && is_checked_scalar && data_type.has_seconds(),
            time_zone: zone_name.and_then(|name| TimeZone::parse(name).ok()),
        }
    }

    /// Returns the index of the first value that may need to be converted or rejected. Nearly every batch has none.
    fn find_first_row_to_convert(&self, values: &StringViewArray) -> Option<usize> {
        if self.time_zone.is_some() || (self.nul_replacement.is_some() && crate::text::may_contain_nul(values)) {
            return Some(0);
        }
        let check = self.value_check.as_ref()?;
        values.iter().position(|value| value.is_some_and(|value| !matches!(check.apply(value), Ok(Cow::Borrowed(_)))))
    }

    fn apply<'a>(&self, value: &'a str) -> Result<Cow<'a, str>, &'static str> {
        let get_precision = || self.target.column.data_type.get_time_precision() as usize;
        let value = match &self.nul_replacement {
            Some(replacement) if memchr::memchr(0, value.as_bytes()).is_some() => {
                value.replace('\0', replacement.as_deref().ok_or(NUL_REASON)?).into()
            }
            _ if self.trims_time => truncate_fractional_seconds(value, get_precision()),
            _ => Cow::Borrowed(value),
        };
        let value = match &self.time_zone {
            Some(zone) if let Some(timestamp) = TimestampValue::parse(&value).filter(|parsed| parsed.has_zone) => {
                let seconds = zone.to_local_seconds(timestamp.seconds);
                TimestampValue { seconds, has_zone: false, ..timestamp }.to_text().into()
            }
            _ => value,
        };
        match self.value_check.as_ref().map(|value_check| value_check.apply(&value)).transpose()? {
            Some(Cow::Owned(reformatted)) => Ok(reformatted.into()),
            _ => Ok(value),
        }
    }
}

/// Whether `value` has more digits of a second than `data_type` stores.
pub(crate) fn has_excess_precision(value: &str, data_type: &DataType) -> bool {
    data_type.has_seconds() && truncate_fractional_seconds(value, data_type.get_time_precision() as usize) != value
}

impl Converter {
    pub fn new(plan: &Plan) -> Self {
        Self::from_plans(&plan.load.table.config, &plan.source, &plan.target)
    }

    pub fn from_plans(config: &TableConfig, source: &SourcePlan, target: &TargetPlan) -> Self {
        let column_converters = (0..source.columns.len())
            .map(|index| ColumnConverter::new(config, source, target, index))
            .filter(|converter| converter.value_check.is_some() || converter.nul_replacement.is_some());
        Self { column_converters: column_converters.collect(), key: source.key.clone() }
    }

    pub fn convert(&self, RowBatch { batch, rejects, .. }: RowBatch) -> Result<RowBatch> {
        let mut columns = batch.columns().to_vec();
        let mut reject_collector = RejectCollector::new(&batch, &self.key);
        for converter in &self.column_converters {
            let values = batch.column(converter.index).as_string_view();
            let column = &converter.target.column;
            let Some(first_row) = converter.find_first_row_to_convert(values) else { continue };
            let mut converted = StringViewBuilder::with_capacity(batch.num_rows());
            converted.extend(values.iter().take(first_row));
            for (row, value) in values.iter().enumerate().skip(first_row) {
                let result = value.map(|value| converter.apply(value)).transpose();
                if let (Err(reason), Some(value)) = (&result, value) {
                    let can_trim = has_excess_precision(value, &column.data_type);
                    let message = format!("{reason}{}", if can_trim { ", which `trim_times` allows" } else { "" });
                    let reject = reject_collector.add(row, converter.index, &column.name, &column.data_type, &message);
                    let has_rejected_nul = converter.nul_replacement == Some(None) && value.contains('\0');
                    if converter.target.may_widen && !has_rejected_nul {
                        let message = format!("cannot load {}", reject.describe());
                        return Err(Error::new(ErrorKind::ColumnTooNarrow, message));
                    }
                }
                converted.append_option(result.unwrap_or_default());
            }
            columns[converter.index] = Arc::new(converted.finish());
        }
        let converted =
            RecordBatch::try_new(batch.schema(), columns).expect("conversion preserves the schema and the row count");
        Ok(reject_collector.remove_rejected_rows(&converted, rejects))
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::ArrayRef;
    use tailrace_model::Column;

    use super::*;

    #[test]
    fn converting_one_value_preserves_other_rows() {
        let build_batch = |values: &[Option<&str>]| {
            let values: ArrayRef = Arc::new(StringViewArray::from_iter(values.iter().copied()));
            RecordBatch::try_from_iter_with_nullable([("n", values, true)]).unwrap()
        };
        let column = Column::new("n", DataType::from_name("integer"));
        let value_check = ValueCheck::for_types(&DataType::from_name("numeric"), &column.data_type);
        let target = TargetColumn { column, may_widen: false };
        let column_converter = ColumnConverter {
            index: 0,
            target,
            value_check,
            nul_replacement: None,
            trims_time: false,
            time_zone: None,
        };
        let converter = Converter { column_converters: vec![column_converter], key: Vec::new() };

        let input = build_batch(&[Some("1"), None, Some("2.0"), Some("3.5"), None, Some("4")]);
        let row_batch = converter.convert(input.into()).unwrap();
        assert_eq!(row_batch.batch, build_batch(&[Some("1"), None, Some("2"), None, Some("4")]));
        assert_eq!(Vec::from_iter(row_batch.rejects.iter().map(|reject| reject.label.as_str())), ["n=3.5"]);
    }
}
