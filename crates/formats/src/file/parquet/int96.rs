//! Parquet's legacy INT96 timestamps, which have nanosecond precision and a wider range than 64-bit nanoseconds.

use std::iter::zip;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{TimestampNanosecondType, TimestampSecondType};
use arrow_array::{ArrayRef, make_array};
use arrow_schema::{DataType as Arrow, FieldRef, TimeUnit};
use parquet::basic::Type as Physical;

/// Spark's INT96 timestamps would be read as nanoseconds, which wrap around in the year 2262.
pub fn with_unit(field: &FieldRef, unit: TimeUnit, leaf_types: &mut std::vec::IntoIter<Physical>) -> FieldRef {
    let data_type = match field.data_type() {
        Arrow::Struct(fields) => Arrow::Struct(fields.iter().map(|child| with_unit(child, unit, leaf_types)).collect()),
        Arrow::List(item) => Arrow::List(with_unit(item, unit, leaf_types)),
        Arrow::LargeList(item) => Arrow::LargeList(with_unit(item, unit, leaf_types)),
        Arrow::FixedSizeList(item, size) => Arrow::FixedSizeList(with_unit(item, unit, leaf_types), *size),
        Arrow::Map(entries, is_sorted) => Arrow::Map(with_unit(entries, unit, leaf_types), *is_sorted),
        leaf => match (leaf_types.next(), leaf) {
            (Some(Physical::INT96), Arrow::Timestamp(_, zone)) => Arrow::Timestamp(unit, zone.clone()),
            _ => leaf.clone(),
        },
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

/// Whether `is_lossy(seconds, nanoseconds)` is true for any timestamp. `nanoseconds` may have wrapped around.
pub fn any_timestamp_matches(seconds: &ArrayRef, nanoseconds: &ArrayRef, is_lossy: fn(i64, i64) -> bool) -> bool {
    if let Some(seconds) = seconds.as_primitive_opt::<TimestampSecondType>()
        && let Some(nanoseconds) = nanoseconds.as_primitive_opt::<TimestampNanosecondType>()
    {
        return zip(seconds, nanoseconds)
            .any(|pair| matches!(pair, (Some(seconds), Some(nanoseconds)) if is_lossy(seconds, nanoseconds)));
    }
    zip(seconds.to_data().child_data(), nanoseconds.to_data().child_data()).any(|(seconds, nanoseconds)| {
        any_timestamp_matches(&make_array(seconds.clone()), &make_array(nanoseconds.clone()), is_lossy)
    })
}
