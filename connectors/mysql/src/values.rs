//! Converts binary protocol values to canonical text.

use mysql_async::{Row, Value};
use tailrace_codec::text::{self, TextBatchBuilder};
use tailrace_codec::value::{TimestampValue, write_date, write_float, write_hex, write_integer, write_time};
use tailrace_connector_api::{RejectCollector, RowBatch};
use tailrace_model::{Column, Result, TypeFamily};

pub struct MysqlBatchBuilder {
    columns: Vec<Column>,
    families: Vec<TypeFamily>,
    builder: TextBatchBuilder,
    /// Number of zero dates loaded as NULL, by column index.
    zero_date_counts: Vec<u64>,
    /// (row index, column index) of each invalid date in the current batch.
    invalid_dates: Vec<(usize, usize)>,
    row_count: usize,
}

impl MysqlBatchBuilder {
    pub fn new(columns: &[Column]) -> Self {
        let families = columns.iter().map(|column| column.data_type.get_family()).collect();
        let builder = TextBatchBuilder::new(text::build_schema(columns));
        let zero_date_counts = vec![0; columns.len()];
        Self { columns: columns.to_vec(), families, builder, zero_date_counts, invalid_dates: Vec::new(), row_count: 0 }
    }

    /// Appends `row`, and returns the batch if it is full.
    #[inline]
    pub fn add_row(&mut self, row: &Row) -> Result<Option<RowBatch>> {
        for (index, family) in self.families.iter().enumerate() {
            match row.as_ref(index).unwrap_or(&Value::NULL) {
                Value::NULL => self.builder.push(None),
                Value::Date(0, 0, 0, 0, 0, 0, 0) => {
                    self.zero_date_counts[index] += 1;
                    self.builder.push(None);
                }
                value => {
                    if let Value::Date(year, month, day, ..) = *value
                        && !TimestampValue::is_valid_date(year.into(), month.into(), day.into())
                    {
                        self.invalid_dates.push((self.row_count, index));
                    }
                    self.builder.write(|text| write_value(text, value, *family, &self.columns[index]));
                }
            }
        }
        self.builder.end_row();
        self.row_count += 1;
        self.builder.is_full().then(|| self.finish()).transpose()
    }

    pub fn finish(&mut self) -> Result<RowBatch> {
        let batch = self.builder.finish()?;
        let mut reject_collector = RejectCollector::new(&batch, &[]);
        for (row, index) in self.invalid_dates.drain(..) {
            let Column { name, data_type } = &self.columns[index];
            reject_collector.add(row, index, name, data_type, "it is not a valid calendar date");
        }
        self.row_count = 0;
        Ok(reject_collector.remove_rejected_rows(&batch, Vec::new()))
    }

    pub fn list_notes(&self) -> impl Iterator<Item = String> {
        let affected_columns = self.columns.iter().zip(&self.zero_date_counts).filter(|(_, count)| **count > 0);
        affected_columns.map(|(column, count)| format!("{count} zero dates in \"{}\" became NULL", column.name))
    }
}

#[inline]
pub fn write_value(text: &mut Vec<u8>, value: &Value, family: TypeFamily, column: &Column) {
    match *value {
        Value::Bytes(ref bytes) if family == TypeFamily::Bytes => write_hex(text, bytes),
        Value::Bytes(ref bytes) if family == TypeFamily::Other && column.data_type.name == "bit" => {
            let bits = bytes.iter().fold(0, |bits, byte| bits << 8 | u64::from(*byte));
            text.extend((0..column.data_type.modifiers[0].min(64)).rev().map(|bit| b'0' + (bits >> bit & 1) as u8));
        }
        Value::Bytes(ref bytes) => text.extend_from_slice(bytes),
        Value::Int(integer) => write_integer(text, integer),
        Value::UInt(integer) => write_integer(text, integer),
        Value::Float(float) => write_float(text, float),
        Value::Double(float) => write_float(text, float),
        Value::Date(year, month, day, hours, minutes, seconds, microseconds) => {
            write_date(text, year.into(), month.into(), day.into());
            if let TypeFamily::Timestamp { is_zoned } = family {
                text.push(b' ');
                write_time(text, to_seconds(0, hours, minutes, seconds), microseconds * 1000);
                text.extend_from_slice(if is_zoned { b"+00" } else { b"" });
            }
        }
        Value::Time(is_negative, days, hours, minutes, seconds, microseconds) => {
            text.extend(is_negative.then_some(b'-'));
            write_time(text, to_seconds(days, hours, minutes, seconds), microseconds * 1000);
        }
        Value::NULL => {}
    }
}

fn to_seconds(days: u32, hours: u8, minutes: u8, seconds: u8) -> u64 {
    ((u64::from(days) * 24 + u64::from(hours)) * 60 + u64::from(minutes)) * 60 + u64::from(seconds)
}
