//! `where` for files: comparisons of columns with constants, joined by `AND`.

mod parse;

use std::cmp::Ordering::{Greater, Less};

use arrow_array::{Array, RecordBatch};
use parse::{Predicate, parse};
use tailrace_codec::text;
use tailrace_codec::value::{ComparableValue, ValueNormalizer};
use tailrace_connector_api::{RejectCollector, RowBatch, filter_rows};
use tailrace_model::{Column, Error, Result};

use super::{FileReadPlan, find_name_index};

const INCOMPARABLE_REASON: &str = "`where` cannot compare it";

pub struct RowFilter(Vec<ColumnCondition>);

struct ColumnCondition {
    /// Index in the columns that the filter is bound to.
    column_index: usize,
    column: Column,
    normalizer: ValueNormalizer,
    predicate: Predicate<ComparableValue<'static>>,
}

impl ColumnCondition {
    /// `None` if the value cannot be read as the column's type.
    fn evaluate(&self, value: Option<&str>) -> Option<bool> {
        match (&self.predicate, value) {
            (Predicate::IsNull(expects_null), _) => Some(*expects_null == value.is_none()),
            (_, None) => Some(false),
            (Predicate::Compare(orderings, constants), Some(value)) => {
                let value = self.normalizer.try_normalize(value)?;
                let mut results = constants.iter().filter_map(|constant| value.partial_cmp(constant));
                Some(results.any(|ordering| orderings.contains(&ordering)))
            }
        }
    }
}

impl RowFilter {
    pub fn list_column_names(sql: Option<&str>) -> Result<Vec<String>> {
        Ok(parse(sql)?.into_iter().map(|(name, _)| name).collect())
    }

    pub fn new(read_plan: &FileReadPlan) -> Result<Self> {
        Self::bind(read_plan.config.filter.as_deref(), &read_plan.list_columns())
    }

    /// Builds a filter from the conditions in `sql` that refer to one of `columns`.
    pub fn bind(sql: Option<&str>, columns: &[Column]) -> Result<Self> {
        let names: Vec<_> = columns.iter().map(|column| &column.name).collect();
        let mut conditions = Vec::new();
        for (name, predicate) in parse(sql)? {
            let Some(column_index) = find_name_index(&names, &name) else { continue };
            let column @ Column { name, data_type } = &columns[column_index];
            let normalizer = ValueNormalizer::new(data_type);
            let parse_constant = |text: &String| {
                let value = normalizer.try_normalize(text).map(ComparableValue::into_owned);
                let message = || format!("`where`: '{text}' is not a {data_type}, as \"{name}\" is");
                value.ok_or_else(|| Error::permanent(message()))
            };
            let predicate = match predicate {
                Predicate::IsNull(is_null) => Predicate::IsNull(is_null),
                Predicate::Compare(orderings, constants) => {
                    Predicate::Compare(orderings, constants.iter().map(parse_constant).collect::<Result<_>>()?)
                }
            };
            conditions.push(ColumnCondition { column_index, column: column.clone(), normalizer, predicate });
        }
        Ok(Self(conditions))
    }

    /// Whether the filter excludes every row that has these `values`, given as (column index, value).
    pub fn excludes_values(&self, values: &[(usize, Option<String>)]) -> bool {
        let fails = |condition: &ColumnCondition, (index, value): &(usize, Option<String>)| {
            *index == condition.column_index && condition.evaluate(value.as_deref()) == Some(false)
        };
        self.0.iter().any(|condition| values.iter().any(|value| fails(condition, value)))
    }

    /// Filters `batch`. A row with an incomparable value becomes a reject, unless another condition excludes it.
    pub fn apply(&self, batch: &RecordBatch) -> RowBatch {
        if self.0.is_empty() {
            return batch.clone().into();
        }
        let columns = text::get_columns(batch);
        let mut reject_collector = RejectCollector::new(batch, &[]);
        let passes = |row: usize| {
            let mut incomparable = None;
            for condition in &self.0 {
                let values = &columns[condition.column_index];
                match condition.evaluate(values.is_valid(row).then(|| values.value(row))) {
                    Some(true) => {}
                    Some(false) => return false,
                    None => incomparable = Some(condition),
                }
            }
            if let Some(ColumnCondition { column_index, column, .. }) = incomparable {
                reject_collector.add(row, *column_index, &column.name, &column.data_type, INCOMPARABLE_REASON);
            }
            incomparable.is_none()
        };
        let keep_mask: Vec<_> = (0..batch.num_rows()).map(passes).collect();
        RowBatch::new(filter_rows(batch, |row| keep_mask[row]), reject_collector.into_rejects())
    }

    /// Whether any row can match, given the minimum and maximum that `get_min_max` returns for each column index.
    pub fn may_match(&self, get_min_max: impl Fn(usize) -> Option<(String, String)>) -> bool {
        self.0.iter().all(|ColumnCondition { column_index, normalizer, predicate, .. }| {
            let Predicate::Compare(orderings, constants) = predicate else { return true };
            let Some((min, max)) = get_min_max(*column_index) else { return true };
            // A minimum or maximum that does not parse as the column's type cannot be used for pruning.
            let Some(min) = normalizer.try_normalize(&min) else { return true };
            let Some(max) = normalizer.try_normalize(&max) else { return true };
            constants.iter().any(|constant| {
                let possible = min.partial_cmp(constant).unwrap_or(Less)..=max.partial_cmp(constant).unwrap_or(Greater);
                orderings.iter().any(|ordering| possible.contains(ordering))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{ArrayRef, StringViewArray};
    use tailrace_model::DataType;

    use super::*;

    fn build_before_noon_filter() -> RowFilter {
        let column = Column::new("t", DataType::from_name("time"));
        let normalizer = ValueNormalizer::new(&column.data_type);
        let predicate = Predicate::Compare(&[Less], vec![normalizer.normalize("12:00")]);
        RowFilter(vec![ColumnCondition { column_index: 0, column, normalizer, predicate }])
    }

    #[test]
    fn only_parsable_min_max_values_prune_rows() {
        let may_match =
            |min: &str| build_before_noon_filter().may_match(|_| Some((min.to_owned(), "20:00:00".to_owned())));
        assert_eq!(["11:00:00", "12:00:00", "10:00:00.000000001", "9 am"].map(may_match), [true, false, true, true]);
    }

    #[test]
    fn unparsable_value_is_rejected_instead_of_filtered_out() {
        let times = [Some("10:00:00.000000001"), Some("12:00:00.000000001"), Some("9 am"), None];
        let values: ArrayRef = Arc::new(StringViewArray::from_iter(times));
        let batch = RecordBatch::try_from_iter_with_nullable([("t", values, true)]).unwrap();

        let RowBatch { batch, rejects, .. } = build_before_noon_filter().apply(&batch);

        assert_eq!(text::collect_rows(&batch), [vec![Some("10:00:00.000000001".to_owned())]]);
        assert_eq!(Vec::from_iter(rejects.iter().map(|reject| reject.label.as_str())), ["t=9 am"]);
    }
}
