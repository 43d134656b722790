//! Reduces an entity's events to one row for each key, in which each column has the newest value that was sent for it.

use tailrace_model::{DataType, MetadataColumn, map_join};

use crate::deletes;
use crate::entity::Entity;
use crate::jinja::{self, quote_identifier, quote_identifiers};
use crate::staging_model::{StagingModel, format_ledger_source_call};

pub const COLUMN_SEPARATOR: &str = ",\n        ";
const SNAPSHOT_TIME: &str = "(select taken_at from snapshot)";

/// Common table expressions, of which the last is `newest`. It has the entity's columns, and:
///
/// - `_deleted`: whether the key's newest event is a delete;
/// - `_has_delete`: whether any event that counts is a delete, which makes the SQL table's row obsolete;
/// - `_field_ranks`: for each of [`Entity::get_value_columns`], the rank of the event that gave its value, or NULL.
pub fn build_ctes(entity: &Entity<'_>) -> Vec<(&'static str, String)> {
    let events = map_join(&entity.event_tables, "\n    union all\n    ", |table| select_events(entity, table));
    let mut ctes = vec![("events", events)];
    ctes.extend(deletes::build_ctes(entity));
    let all_events = ctes[ctes.len() - 1].0;
    if let Some(table) = entity.sql_table {
        let loads =
            format!("from {}\n    where target = {}", format_ledger_source_call("loads"), table.format_ledger_name());
        ctes.push(("snapshot", format!("select coalesce(max(snapshot_at), '-infinity') as taken_at\n    {loads}")));
    }
    ctes.push(("ranked", rank_events(entity, all_events)));
    ctes.push(("counted_events", select_counted_events(entity)));
    ctes.push(("newest", select_newest_values(entity)));
    ctes
}

/// Selects the events of `table`, cast to the SQL table's column types.
fn select_events(entity: &Entity<'_>, table: &StagingModel<'_>) -> String {
    let columns = map_join(&entity.columns, COLUMN_SEPARATOR, |(name, data_type)| {
        // A cast to a type with a length or scale would truncate values silently.
        let unbounded = DataType { modifiers: Vec::new(), ..DataType::clone(data_type) };
        let unbounded = if unbounded.is_text() { unbounded.as_text() } else { unbounded };
        let alias = quote_identifier(name);
        match table.find_matching_column(name) {
            Some(column) if column.name == *name && column.data_type == *data_type => alias,
            Some(column) => format!("{}::{unbounded} as {alias}", quote_identifier(&column.name)),
            None => format!("null::{unbounded} as {alias}"),
        }
    });
    let select_metadata = |metadata_column: MetadataColumn, default: &str| {
        let names = table.entries.iter().map(|entry| entry.table.get_metadata_column_name(metadata_column));
        let column = names.filter_map(|name| table.find_column(name)).find(|column| !column.is_data);
        column.map_or(default.to_owned(), |column| format!("coalesce({}, {default})", quote_identifier(&column.name)))
    };
    let deleted = select_metadata(MetadataColumn::Deleted, "false");
    let absent = select_metadata(MetadataColumn::Absent, "array[]::text[]");
    let origin = jinja::quote_literal(&table.view_name);
    let view = table.format_ref_call();
    format!(
        "select
        {columns},
        {origin}::text as _origin, _topic, _partition, _offset, _timestamp,
        {deleted} as _deleted,
        {absent} as _absent
    from {view}"
    )
}

/// Numbers each key's events, newest first. Within a partition the higher offset is newer, and across partitions the
/// later timestamp. `_order_time` combines both into a total order by capping each timestamp at those of the
/// partition's later events.
fn rank_events(entity: &Entity<'_>, all_events: &str) -> String {
    let key = quote_identifiers(&entity.key);
    let has_key = map_join(&entity.key, " and ", |name| format!("{} is not null", quote_identifier(name)));
    let timestamp = "coalesce(_timestamp, '-infinity')";
    // A topic that was created again, or truncated, reuses offsets.
    let order_time = match entity.event_tables.iter().any(|table| table.first_entry().target.is_topic_recreated) {
        true => timestamp.to_owned(),
        false => format!("min({timestamp}) over (partition by {key}, _topic, _partition order by _offset desc)"),
    };
    format!(
        "select *,
        row_number() over newest_first as _event_rank,
        lag(_order_time) over newest_first as _next_order_time,
        bool_or(_deleted) over newest_first as _is_obsolete
    from (
        select *,
            {order_time} as _order_time
        from {all_events}
        where {has_key}
    ) timed
    window newest_first as (
        partition by {key}
        order by _order_time desc, _partition desc nulls last, _offset desc nulls last, _deleted desc, _origin
    )"
    )
}

/// The events that the SQL table's snapshot does not reflect. They are each key's newest, so their ranks have no gaps.
fn select_counted_events(entity: &Entity<'_>) -> String {
    let key = quote_identifiers(&entity.key);
    let field_ranks = map_join(entity.get_value_columns(), ",\n            ", |(name, _)| {
        let has_field = build_field_condition(entity, name);
        format!("min(case when not _is_obsolete and {has_field} then _event_rank end) over same_key")
    });
    let filter = match entity.sql_table {
        None => String::new(),
        Some(table) if table.propagates_deletes() => format!("\n    where _order_time >= {SNAPSHOT_TIME}"),
        // A merged table may have overwritten the event that created the key again before the snapshot.
        Some(_) if entity.event_tables.iter().any(|table| table.is_merged()) => {
            format!("\n    where _order_time >= {SNAPSHOT_TIME} or (_deleted and _event_rank = 1)")
        }
        Some(_) => format!(
            "\n    where _order_time >= {SNAPSHOT_TIME}\n       \
             or (_deleted and (_event_rank = 1 or _next_order_time >= {SNAPSHOT_TIME}))"
        ),
    };
    format!(
        "select *,
        bool_or(_deleted) over same_key as _has_delete,
        array[
            {field_ranks}
        ]::int[] as _field_ranks
    from ranked{filter}
    window same_key as (partition by {key})"
    )
}

/// The condition that an event has the field for the entity's column `name`, even if its value is `null`.
fn build_field_condition(entity: &Entity<'_>, name: &str) -> String {
    let conditions = entity.event_tables.iter().filter_map(|table| {
        let field = jinja::quote_literal(table.find_matching_column(name)?.loaded_name);
        Some((jinja::quote_literal(&table.view_name), format!("{field} <> all(_absent)")))
    });
    let conditions: Vec<_> = conditions.collect();
    let Some((_, first)) = conditions.first() else { return "false".to_owned() };
    if conditions.len() == entity.event_tables.len() && conditions.iter().all(|(_, condition)| condition == first) {
        return first.clone();
    }
    let cases = map_join(&conditions, " ", |(origin, condition)| format!("when {origin} then {condition}"));
    format!("case _origin {cases} end")
}

/// `nth_value` takes any type and sorts once for all columns. Greenplum 6 has no `array_agg` of arrays.
fn select_newest_values(entity: &Entity<'_>) -> String {
    let key = quote_identifiers(&entity.key);
    let mut columns = vec![key.clone()];
    for (index, (name, data_type)) in entity.get_value_columns().into_iter().enumerate() {
        // `nth_value` drops the length or scale. Restoring it is safe if every aggregate's column has it.
        let mut event_columns = entity.event_tables.iter().filter_map(|table| table.find_matching_column(name));
        let has_type = event_columns.all(|column| column.data_type == data_type);
        let cast = if has_type && !data_type.modifiers.is_empty() { format!("::{data_type}") } else { String::new() };
        let column = quote_identifier(name);
        columns.push(format!("(nth_value({column}, _field_ranks[{}]) over same_key){cast} as {column}", index + 1));
    }
    let columns = columns.join(",\n            ");
    format!(
        "select *
    from (
        select
            {columns},
            _event_rank, _field_ranks, _deleted, _has_delete
        from counted_events
        window same_key as (
            partition by {key} order by _event_rank rows between unbounded preceding and unbounded following
        )
    ) filled
    where _event_rank = 1"
    )
}
