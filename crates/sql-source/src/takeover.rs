//! Checks that a target filled by another loader has the source's cursor values, before resuming from its maximum.

use std::collections::BTreeMap;

use tailrace_codec::value::{NANOSECONDS_PER_SECOND, TimestampValue};
use tailrace_connector_api::PlanContext;
use tailrace_model::{Column, DataType, Error, LoadMode, Result, TableSpec, TimeZone, TypeFamily};

use crate::planner::Driver;
use crate::{CursorContext, build_where_clause};

/// Exceeds the UTC offset of every time zone.
const MAX_OFFSET_SECONDS: i64 = 15 * 3600;
/// The UTC offset of every time zone is a multiple of this.
const OFFSET_STEP_SECONDS: i64 = 900;

/// Converts `text`, a cursor value of the target, to the source's time zone.
pub fn to_source_time(table: &TableSpec, cursor_type: &DataType, text: &str) -> Option<TimestampValue> {
    let is_timestamp = matches!(cursor_type.get_family(), TypeFamily::Timestamp { .. });
    let time = TimestampValue::parse(text).filter(|_| is_timestamp)?;
    let zone = table.config.target_time_zone.as_deref().filter(|_| cursor_type.name == "timestamptz" && !time.has_zone);
    let Some(zone) = zone.and_then(|name| TimeZone::parse(name).ok()) else { return Some(time) };
    Some(TimestampValue { seconds: zone.to_utc_seconds(time.seconds), has_zone: true, ..time })
}

/// Looks up the target's newest rows in the source until one has the same cursor value. Selects only the cursor column.
pub async fn check_takeover(driver: &mut impl Driver, context: &CursorContext<'_>, cursor: &Column) -> Result<()> {
    let CursorContext { dialect, table, relation, plan_context, .. } = *context;
    let Column { name, data_type } = cursor;
    let rows = plan_context.newest_rows.iter();
    let rows: Vec<_> = rows.filter_map(|row| Some((row, to_source_time(table, data_type, row.get(name)?)?))).collect();
    let Some(&(_, newest_time)) = rows.first() else { return Ok(()) };
    // Selects the cursor values within `tolerance_seconds` of `time`, in the rows that meet `conditions`.
    let build_query = |mut conditions: Vec<String>, time: TimestampValue, tolerance_seconds: i64| {
        let name = dialect.quote_identifier(name);
        let format_time = |seconds| dialect.format_literal(&TimestampValue { seconds, ..time }.to_text(), data_type);
        let [from, to] = [time.seconds - tolerance_seconds, time.seconds + tolerance_seconds].map(format_time);
        conditions.push(format!("{name} BETWEEN {from} AND {to}"));
        let filter = build_where_clause(conditions.into_iter().map(Some).chain([table.config.filter.clone()]));
        format!("SELECT DISTINCT {name} AS {} FROM {}{filter}", dialect.quote_identifier("value"), relation.from_clause)
    };
    let mut differences = Vec::new();
    for (row, time) in rows {
        let conditions = build_row_conditions(context, cursor, row);
        if !conditions.is_empty() && !differences.contains(&0) {
            let values = driver.query_values(&build_query(conditions, time, MAX_OFFSET_SECONDS), data_type).await?;
            differences.extend(compute_differences(time, &values));
        }
    }
    let may_be_local_time = data_type.name == "timestamptz" && !newest_time.has_zone;
    if may_be_local_time && differences.iter().copied().find_map(round_to_offset).is_none() {
        let values = driver.query_values(&build_query(Vec::new(), newest_time, 0), data_type).await?;
        differences.extend(compute_differences(newest_time, &values));
    }
    let reason = match differences.iter().copied().filter_map(round_to_offset).min_by_key(|offset| offset.abs()) {
        Some(0) if differences.contains(&0) || table.mode != LoadMode::Append => return Ok(()),
        Some(0) => format!(
            "the target's \"{name}\" is rounded from the source's value, so `append` would load its newest rows again; \
             give the first value that the target lacks to `tailrace state set`"
        ),
        Some(offset) => format!(
            "in its newest rows, the target's \"{name}\" differs from the source's by {}{:02}:{:02}, so it is in another time zone; \
             name that in `target_time_zone`, such as Europe/Moscow",
            if offset < 0 { '-' } else { '+' },
            offset.abs() / 3600,
            offset.abs() / 60 % 60
        ),
        None if !may_be_local_time => return Ok(()),
        None => format!(
            "no source row has \"{name}\" at {} UTC, so the target may be in local time; \
             set `target_time_zone`, or give the position with its offset to `tailrace state set`",
            newest_time.to_text()
        ),
    };
    Err(Error::permanent(reason))
}

/// Returns `target` minus each timestamp in `source_values`, in nanoseconds.
fn compute_differences(target: TimestampValue, source_values: &[String]) -> impl Iterator<Item = i64> {
    source_values.iter().filter_map(|text| TimestampValue::parse(text)).map(move |source| {
        let nanoseconds = i64::from(target.nanoseconds) - i64::from(source.nanoseconds);
        (target.seconds - source.seconds) * NANOSECONDS_PER_SECOND + nanoseconds
    })
}

/// The time zone offset, in seconds, that is less than a second from `nanoseconds`.
fn round_to_offset(nanoseconds: i64) -> Option<i64> {
    let step = OFFSET_STEP_SECONDS * NANOSECONDS_PER_SECOND;
    let steps = (nanoseconds + step / 2).div_euclid(step);
    ((nanoseconds - steps * step).abs() < NANOSECONDS_PER_SECOND).then_some(steps * OFFSET_STEP_SECONDS)
}

/// Returns conditions that find the target's `row` in the source. They use the key or, if it is empty or includes the
/// cursor, all columns that any loader would have copied exactly.
fn build_row_conditions(context: &CursorContext<'_>, cursor: &Column, row: &BTreeMap<String, String>) -> Vec<String> {
    let CursorContext { dialect, selection, plan_context: PlanContext { target_columns, .. }, .. } = *context;
    let has_key = !selection.key.is_empty() && !selection.key.contains(&cursor.name);
    let is_comparable = |Column { name, data_type }: &&Column| {
        let is_compatible = |Column { name: target_name, data_type: target_type }: &Column| {
            target_name == name && target_type.is_number() == data_type.is_number() && !target_type.is_float()
        };
        let family = data_type.get_family();
        let is_exact =
            matches!(family, TypeFamily::Integer(_) | TypeFamily::Numeric | TypeFamily::Text | TypeFamily::Uuid);
        (!has_key || selection.key.contains(name))
            && is_exact
            && !data_type.is_array
            && !selection.expression_hashes.contains_key(name)
            && target_columns.iter().any(is_compatible)
    };
    let columns = selection.columns.iter().filter(is_comparable);
    let conditions = columns.filter_map(|Column { name, data_type }| {
        let value = row.get(name).filter(|_| !selection.expression_hashes.contains_key(&cursor.name))?;
        let value = if data_type.get_integer_bits().is_some() { value.split('.').next()? } else { value };
        Some(format!("{} = {}", dialect.quote_identifier(name), dialect.format_literal(value, data_type)))
    });
    conditions.collect()
}
