//! Batches of canonical text: building them, and reading and writing them in PostgreSQL's row formats.

pub mod binary;
mod build;
mod decode;
mod encode;
pub mod native;
mod scan;
mod views;

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, StringViewArray};
use arrow_schema::{DataType as ArrowType, Field, Schema, SchemaRef};
use tailrace_model::Column;

pub use build::TextBatchBuilder;
pub use decode::{CopyTextDecoder, decode_batch};
pub use encode::encode;
pub use views::may_contain_nul;

/// The field metadata that gives a text column's logical type.
pub const TYPE_TAG: &str = "tailrace.type";

/// Canonical text is lossless for every value, and needs no conversion for a text protocol.
pub fn build_schema(columns: &[Column]) -> SchemaRef {
    let field = |column: &Column| {
        let tag = std::collections::HashMap::from([(TYPE_TAG.to_owned(), column.data_type.to_string())]);
        Field::new(&column.name, ArrowType::Utf8View, true).with_metadata(tag)
    };
    Arc::new(Schema::new(columns.iter().map(field).collect::<Vec<_>>()))
}

pub fn get_columns(batch: &RecordBatch) -> Vec<&StringViewArray> {
    batch.columns().iter().map(|column| column.as_string_view()).collect()
}

pub fn collect_rows(batch: &RecordBatch) -> Vec<Vec<Option<String>>> {
    let mut columns: Vec<_> = get_columns(batch).into_iter().map(StringViewArray::iter).collect();
    let row = |_| columns.iter_mut().map(|values| values.next().flatten().map(str::to_owned)).collect();
    (0..batch.num_rows()).map(row).collect()
}

/// The batch with one more column for each name and value.
pub fn append_constant_columns<'a>(
    batch: &RecordBatch,
    constants: impl IntoIterator<Item = (&'a str, impl Into<Option<&'a str>>)>,
) -> RecordBatch {
    let repeat_value = |value| StringViewArray::from_iter(std::iter::repeat_n(value, batch.num_rows()));
    append_columns(batch, constants.into_iter().map(|(name, value)| (name, repeat_value(value.into()))))
}

pub fn append_columns<'a>(
    batch: &RecordBatch,
    added: impl IntoIterator<Item = (&'a str, StringViewArray)>,
) -> RecordBatch {
    let fields = batch.schema_ref().fields().iter().zip(batch.columns());
    let mut columns: Vec<_> = fields.map(|(field, column)| (field.name().as_str(), column.clone(), true)).collect();
    columns.extend(added.into_iter().map(|(name, values)| (name, Arc::new(values) as ArrayRef, true)));
    RecordBatch::try_from_iter_with_nullable(columns).expect("the columns are equally long")
}

/// The canonical text of a `bytea`.
pub fn format_bytea(bytes: &[u8]) -> String {
    format!("\\x{}", hex::encode(bytes))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use tailrace_model::DataType;
    use tailrace_model::Result;

    use super::*;

    fn build_two_column_schema() -> SchemaRef {
        build_schema(&["a", "b"].map(|name| Column { name: name.to_owned(), data_type: DataType::from_name("text") }))
    }

    fn build_batch(rows: &[[Option<String>; 2]]) -> RecordBatch {
        let column =
            |index: usize| Arc::new(StringViewArray::from_iter(rows.iter().map(|row| row[index].clone()))) as ArrayRef;
        RecordBatch::try_new(build_two_column_schema(), vec![column(0), column(1)]).unwrap()
    }

    fn decode(text: &[u8]) -> Result<Option<RecordBatch>> {
        let mut decoder = CopyTextDecoder::new(build_two_column_schema());
        decoder.push(text)?.map_or_else(|| decoder.finish(), |batch| Ok(Some(batch)))
    }

    #[test]
    fn delimiters_and_end_marker_are_escaped() {
        let rows = [[Some(r"\.".into()), None], [Some("a\r\n\tb".into()), Some(r"\N".into())], [None, Some("".into())]];
        assert_eq!(encode(&build_batch(&rows)), "\\\\.\t\\N\na\\r\\n\\tb\t\\\\N\n\\N\t\n");
    }

    #[test]
    fn nul_is_detected_at_every_index() {
        for length in 1..20 {
            let with_nul_at = |index| {
                StringViewArray::from_iter_values([String::from_iter(
                    (0..length).map(|n| if n == index { '\0' } else { 'Ж' }),
                )])
            };
            assert!(
                (0..length).all(|index| may_contain_nul(&with_nul_at(index))) && !may_contain_nul(&with_nul_at(length))
            );
        }
    }

    #[test]
    fn malformed_rows_are_errors() {
        for text in [&b"a\n"[..], b"a\tb\tc\n", b"a\tb", b"a\tb\\\n", b"a\t\xff\n", b"a\nb\n"] {
            assert!(decode(text).is_err(), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn rows_round_trip(rows in prop::collection::vec(prop::array::uniform2(prop::option::of(r"[\\N.\t\r\n\x08aЖ🙂]{0,4}|[a\\Ж\n]{8,90}")), 1..20)) {
            let written = build_batch(&rows).slice(rows.len() / 3, rows.len() - rows.len() / 3);
            prop_assert_eq!(decode(&encode(&written)).unwrap(), Some(written));
        }

        #[test]
        fn builder_returns_only_complete_rows(rows in prop::collection::vec((prop::array::uniform2(prop::option::of("[aЖ\t]{0,20}")), any::<bool>()), 0..20)) {
            let mut builder = TextBatchBuilder::new(build_two_column_schema());
            for (row, is_ended) in &rows {
                row.iter().for_each(|value| builder.push(value.as_deref().map(str::as_bytes)));
                if *is_ended { builder.end_row() } else { builder.discard_row() }
            }
            let built = builder.finish().unwrap();
            built.columns().iter().for_each(|column| column.to_data().validate_full().unwrap());
            prop_assert_eq!(built, build_batch(&Vec::from_iter(rows.into_iter().filter_map(|(row, is_ended)| is_ended.then_some(row)))));
        }

        #[test]
        fn any_bytes_give_valid_arrow_or_an_error(rows in prop::collection::vec(proptest::string::bytes_regex(r"(?-u)([\\Nt\r\x00a\xd0\x96]|\xd0\x96){0,20}\t([\\a\t\n]|\xd0\x96){0,20}\n").unwrap(), 1..3)) {
            if let Ok(Some(batch)) = decode(&rows.concat()) {
                batch.columns().iter().for_each(|column| column.to_data().validate_full().unwrap());
                prop_assert_eq!(decode(&encode(&batch)).unwrap(), Some(batch));
            }
        }
    }
}
