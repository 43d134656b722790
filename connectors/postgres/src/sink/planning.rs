//! Plans the sink's side of a load, before any row is transferred.

use serde::Deserialize;
use tailrace_ledger::{TargetLedgerState, TargetState};
use tailrace_model::{
    Column, Error, ErrorKind, Load, LoadMode, Plan, Position, ReplaceBy, Result, RetryOptions, RowOverlap,
    SchemaChanges, SourcePlan, TableSpec, TargetPlan, map_join, quote_identifier, quote_literal,
};
use tailrace_sql_source::build_where_clause;

use super::schema::{self, ColumnPlan, SchemaMatcher};
use super::state::TargetInspection;
use super::{catalog, format_column_definitions};
use crate::client::Client;
use crate::greenplum::layout::{Layout, build_distribution_clause, build_key_index_sql, plan_layout};
use crate::greenplum::segments::{self, SegmentLoader};
use crate::sink::detail::SinkDetail;

#[derive(Clone, Copy)]
pub struct PlanInputs<'a> {
    pub client: &'a Client,
    pub load: &'a Load,
    pub state: &'a TargetState,
    pub source: &'a SourcePlan,
    pub retry_options: RetryOptions,
}

pub async fn plan_target(inputs: PlanInputs<'_>, segment_loader: &SegmentLoader) -> Result<TargetPlan> {
    let PlanInputs { client, load, state, source, retry_options } = inputs;
    let inspection = TargetInspection::deserialize(&state.detail)?;
    let table = &load.table;
    let config = &table.config;
    let mut notes = Vec::new();
    let (data_columns, flag_column) =
        source.columns.split_at(source.columns.len() - usize::from(source.lists_unchanged_keys));
    let mut desired_columns = schema::resolve_desired_columns(client, table, data_columns, &mut notes).await?;
    let source_columns = desired_columns.clone();
    let is_unsupported = |key: &_| ["format", "compression", "delimiter", "header", "engine", "order_by"].contains(key);
    if table.get_subscription().is_some()
        && let Some(key) = config.list_keys().map(|(key, _)| key).find(is_unsupported)
    {
        return Err(Error::usage(format!("`{key}` does not apply to a topic's table in Greenplum or PostgreSQL")));
    }
    let mut constants = add_retention_columns(table, source, &mut desired_columns)?;
    // Each batch of a stream has its own timestamp.
    let load_time = if source.is_for_batches(table) { "now" } else { &inspection.target.server_time };
    constants.extend(load.add_audit_columns(&mut desired_columns, load_time)?.into_iter().map(Some));

    let mut ledger_state = inspection.head.state.clone();
    ledger_state.set_relation_id(inspection.target.existing.as_ref().map(|existing| existing.oid));
    let SchemaPlan { column_plans, ddl, layout, distributed_by } =
        plan_schema(inputs, &inspection, &ledger_state, &desired_columns, &mut notes).await?;
    let creates_table = layout.is_some();
    let existing = inspection.target.existing.as_ref().filter(|_| !creates_table);
    let starts_empty = creates_table || inspection.is_empty || inspection.empties_table;
    let deletes_rows = (table.mode != LoadMode::Append && table.mode != LoadMode::Merge || inspection.empties_table)
        && config.replace_by != Some(ReplaceBy::Truncate);
    if let Some(existing) = existing.filter(|_| deletes_rows && !inspection.is_empty)
        && let Some(referencing_table) = existing.list_cascading_tables(client).await?.first()
    {
        return Err(Error::permanent(format!(
            "deleting this table's rows would also change {referencing_table}, through its foreign key; use `mode: merge`"
        )));
    }

    let is_shared = ledger_state.is_shared(table, &inspection.source_server);
    // A new source's rows cannot be in the table yet, unless it is an earlier source under another name.
    let may_have_loaded = ledger_state.get_source_state(table, &inspection.source_server).is_some()
        || !is_shared
        || !state.orphan_sources.is_empty()
        || load.reread.is_some();
    let run_started_at = inspection.registration.as_ref().map(|run| run.started_at.clone());
    ledger_state.newest_run_started_at = ledger_state.newest_run_started_at.max(run_started_at.clone());
    notes.extend(list_notes(inputs, &inspection, is_shared).into_iter().map(String::from));
    ledger_state.record_start(load, starts_empty, creates_table || inspection.empties_table);
    let previous_columns = ledger_state.list_loaded_columns(table, &inspection.source_server);
    let is_filled = |name: &str| starts_empty || existing.is_some_and(|existing| existing.find_column(name).is_some());
    let refills = config.cursor.is_some() && source.overlap.may_be_stale();
    let source_state = ledger_state.record_load(load, &inspection.source_server, source, source_columns);
    let always_loaded_columns = source_state.track_loaded_columns(&previous_columns, is_filled, refills);
    let may_overlap = !starts_empty && may_have_loaded && (config.cursor.is_some() || source.overlap.may_be_stale());
    let match_columns = match table.mode == LoadMode::Append && may_overlap {
        true => choose_match_columns(table, source, &always_loaded_columns, is_shared),
        false => Vec::new(),
    };
    // If the source has one row per key, that row is authoritative even if a late commit gave it an older cursor value.
    // So is the newest row when all rows are read.
    let has_newest_rows = source.key_is_unique || (source.overlap == RowOverlap::Complete && config.cursor.is_some());
    let compares_versions = config.version_by.is_some() || !has_newest_rows || is_shared;
    let version_column = super::merge::get_version_column(table, source).filter(|_| compares_versions).cloned();
    let find_existing = |name: &str| existing?.find_column(name);
    let is_generated = |column: &&Column| find_existing(&column.name).is_some_and(|existing| existing.is_generated);
    let generated_column = data_columns.iter().find(is_generated);
    if let Some(Column { name, .. }) = generated_column.filter(|_| table.get_subscription().is_some()) {
        let message = format!("the target generates the column \"{name}\"; leave it out of `columns` and `like`");
        return Err(Error::permanent(message));
    }
    let needs_reconciliation = match table.mode {
        LoadMode::Merge if table.is_captured() && source.is_for_batches(table) => true,
        LoadMode::Merge | LoadMode::History => !starts_empty || !source.key_is_unique || source.lists_unchanged_keys,
        LoadMode::DeleteInsert => !starts_empty,
        LoadMode::Append => !match_columns.is_empty(),
        LoadMode::Replace => load.is_repair(),
    } || config.order_by.is_some()
        || generated_column.is_some()
        || (retry_options.bisect_rejects && config.replace_where.is_some());

    // DDL blocks readers until the commit, so a large load that needs DDL is staged first.
    let is_large = source.expected_bytes >= segments::LARGE_LOAD_BYTES as u64;
    let is_staged = source.needs_staging() || (is_large && inspection.target.existing.is_some() && !ddl.is_empty());
    let has_custom_sql = config.partition_by.is_some() || config.replace_where.is_some() || config.before.is_some();
    let can_rename_staging = !needs_reconciliation && !has_custom_sql;
    let columns: Vec<_> = column_plans.iter().map(ColumnPlan::get_name_and_type).collect();
    let has_distribution_key = distributed_by.iter().all(|key| columns.iter().any(|(name, _)| name == key));
    let distribution = build_distribution_clause(if has_distribution_key { &distributed_by } else { &[] });
    let is_initialized =
        ddl.is_empty() && !inspection.empties_table && ledger_state.is_equivalent_to(&inspection.head.state);
    let compares_rows = table.mode != LoadMode::Append || config.cursor.is_some();
    let mut detail = SinkDetail {
        sequence_number: inspection.head.number,
        ledger_state,
        run_started_at,
        has_staging_tables: inspection.has_staging_tables || is_staged,
        assumes_empty: inspection.is_empty && existing.is_some() && compares_rows,
        empties_table: inspection.empties_table,
        creates_table,
        has_changed_flag: source.lists_unchanged_keys,
        constants,
        staging_columns: String::new(),
        staging_distribution: client.filter_greenplum_sql(&distribution).to_owned(),
        columns,
        ddl: ddl.clone(),
        key_index_sql: build_key_index_sql(table, source, &inspection.target.name, inspection.head.number)
            .filter(|_| creates_table),
        final_layout: layout.filter(|_| is_staged && can_rename_staging && inspection.target.existing.is_none()),
        needs_reconciliation,
        match_columns,
        always_loaded_columns,
        version_column,
        is_shared,
        target: inspection.target.clone(),
    };
    let constraints = list_constraints(inputs, &detail, is_staged).await?;
    detail.staging_columns = build_column_list(&detail, &column_plans, constraints);
    let new_schema = detail.target.name.schema.as_deref().filter(|_| !detail.target.schema_exists);
    let create_schema_sql = new_schema.map(catalog::build_create_schema_sql);
    let segment_count = if client.is_greenplum { client.get_cluster_info().await?.segment_count } else { 1 };
    let (load_path, load_path_note) =
        segment_loader.predict_load_path(client, detail.build_load_profile(table, is_large)).await?;
    notes.extend(load_path_note);
    let sent_columns = column_plans.into_iter().take(data_columns.len()).chain(flag_column.iter().map(ColumnPlan::new));
    Ok(TargetPlan {
        columns: sent_columns.map(|column_plan| column_plan.target).collect(),
        rejects_nul: true,
        is_transactional: true,
        is_staged,
        load_path,
        ddl: create_schema_sql.into_iter().chain(ddl).chain(detail.key_index_sql.clone()).collect(),
        is_initialized,
        distributed_by,
        segment_count,
        notes,
        detail: serde_json::to_string(&detail)?,
    })
}

/// Adds the columns of `mode: history` or `deletes: mark`, and returns their values for a row of a table load.
fn add_retention_columns(
    table: &TableSpec,
    source: &SourcePlan,
    columns: &mut Vec<Column>,
) -> Result<Vec<Option<String>>> {
    let Some(retention) = table.get_retention() else { return Ok(Vec::new()) };
    if let Some(Column { name, .. }) =
        columns.iter().find(|column| retention.list_column_names().contains(&&*column.name))
    {
        let key = retention.get_key_text();
        return Err(Error::permanent(format!(
            "the source has a column \"{name}\", which `{key}` adds; leave it out with `select`"
        )));
    }
    columns.extend(retention.list_columns());
    Ok(retention.list_values(source.snapshot_at.clone(), None).collect())
}

/// See [`SinkDetail::match_columns`]. If several sources fill one table, a key does not identify a row.
fn choose_match_columns(table: &TableSpec, source: &SourcePlan, loaded: &[String], is_shared: bool) -> Vec<String> {
    if (source.key_is_unique || table.config.key.is_some()) && !is_shared {
        return source.key.iter().chain(&table.config.cursor).cloned().collect();
    }
    let is_stable = |name: &&String| !source.redefined_columns.contains(name);
    let stable_columns: Vec<_> = loaded.iter().filter(is_stable).cloned().collect();
    // The cursor alone would also match the other sources' rows.
    if stable_columns.len() > usize::from(is_shared) { stable_columns } else { loaded.to_vec() }
}

/// The target's columns after the load, and the DDL that produces them.
struct SchemaPlan {
    column_plans: Vec<ColumnPlan>,
    ddl: Vec<String>,
    /// The layout clauses, if the table is created.
    layout: Option<String>,
    distributed_by: Vec<String>,
}

async fn plan_schema(
    PlanInputs { client, load, state, source, retry_options }: PlanInputs<'_>,
    inspection: &TargetInspection,
    ledger_state: &TargetLedgerState,
    desired_columns: &[Column],
    notes: &mut Vec<String>,
) -> Result<SchemaPlan> {
    let table = &load.table;
    let name = inspection.target.name.to_sql();
    let mut ddl = Vec::new();
    if let Some(existing) = &inspection.target.existing {
        let source_state = ledger_state.get_source_state(table, &inspection.source_server);
        let previous_columns = source_state.map_or(&[][..], |source_state| &source_state.columns);
        let matcher = SchemaMatcher { client, table, quoted_name: &name, existing, previous_columns, retry_options };
        let reason = match matcher.match_columns(desired_columns, notes).await? {
            Ok((column_plans, ddl)) => {
                let distributed_by = existing.distributed_by.clone();
                return Ok(SchemaPlan { column_plans, ddl, layout: None, distributed_by });
            }
            Err(reason) => reason,
        };
        if table.get_schema_changes() != SchemaChanges::Recreate {
            return Err(Error::permanent(reason));
        }
        if state.position.is_some() {
            // The new table needs every row, so plan again without the position.
            return Err(Error::new(ErrorKind::ColumnTooNarrow, reason));
        }
        if !(ledger_state.is_managed || inspection.is_empty || load.adopt) {
            let hint = "The table has rows that Tailrace did not load, so it is recreated only with --adopt";
            return Err(Error::permanent(format!("{reason}. {hint}")));
        }
        notes.push(format!("the table is recreated, because {}", reason.split(';').next().unwrap_or_default()));
        ddl.push(format!("DROP TABLE {name}"));
    }
    let Layout { clauses, distributed_by } = plan_layout(client, table, source, desired_columns).await?;
    let column_plans: Vec<_> = desired_columns.iter().map(ColumnPlan::new).collect();
    let columns: Vec<_> = column_plans.iter().map(ColumnPlan::get_name_and_type).collect();
    ddl.push(format!("CREATE TABLE {name} ({}){clauses}", format_column_definitions(&columns)));
    Ok(SchemaPlan { column_plans, ddl, layout: Some(clauses), distributed_by })
}

fn list_notes(inputs: PlanInputs<'_>, inspection: &TargetInspection, is_shared: bool) -> Vec<&'static str> {
    let PlanInputs { load, state, source, .. } = inputs;
    let had_rows = matches!(&state.position, Some(Position::Checkpoint(saved)) if !saved["value"].is_null());
    let mut notes = Vec::new();
    if had_rows && inspection.is_empty && source.overlap != RowOverlap::Complete {
        notes.push("the table is empty, but the load resumes from its saved position; --backfill reloads it");
    }
    if load.full_refresh && !load.applies_full_refresh() && load.table.mode != LoadMode::Replace {
        notes.push("--full-refresh does not apply, since `where` or `query` may not give all the table's rows");
    }
    if inspection.empties_table && is_shared {
        notes.push("the rows of the table's other sources are removed too, and return with their next loads");
    }
    notes
}

/// A staging table has the target's constraints, so that the rows that violate them are found split by split.
async fn list_constraints(inputs: PlanInputs<'_>, detail: &SinkDetail, is_staged: bool) -> Result<Vec<String>> {
    let PlanInputs { client, load, retry_options, .. } = inputs;
    let Some(existing) = detail.get_retained_table() else { return Ok(Vec::new()) };
    let mut constraints = Vec::new();
    if (is_staged || detail.needs_reconciliation) && !detail.has_changed_flag {
        constraints = existing.list_check_constraints(client, &detail.columns).await?;
    }
    if retry_options.bisect_rejects && !load.table.get_max_rejects().is_zero() && existing.has_partitions {
        constraints.extend(existing.build_partition_constraint(client).await?);
    }
    Ok(constraints)
}

fn build_column_list(detail: &SinkDetail, column_plans: &[ColumnPlan], constraints: Vec<String>) -> String {
    let mut columns = detail.list_sent_columns();
    for ((_, sql_type), column_plan) in columns.iter_mut().zip(column_plans) {
        if column_plan.not_null && !detail.has_changed_flag {
            sql_type.push_str(" NOT NULL");
        }
    }
    format!("({}{})", format_column_definitions(&columns), map_join(constraints, "", |check| format!(", {check}")))
}

/// For `plan`: checks what the server would reject in a load, and counts the rows that the load would delete.
pub async fn preview_load(client: &Client, plan: &Plan, detail: &SinkDetail) -> Result<Option<u64>> {
    let config = &plan.load.table.config;
    let types = config.columns.iter().flat_map(|columns| columns.values()).filter(|_| !detail.ddl.is_empty());
    let casts = map_join(types, "", |data_type| format!("SELECT {}::regtype;", quote_literal(&data_type.to_string())));
    client.execute_batch(&casts).await.map_err(|error| error.with_key_context("columns", &config.columns))?;

    let is_readable = detail.target.existing.as_ref().is_some_and(|existing| existing.may_read);
    let relation = match &config.replace_where {
        None if is_readable && (detail.empties_table || detail.creates_table) => detail.target.name.to_sql(),
        // A table that does not exist yet has no rows, but `replace_where` can still be validated.
        Some(_) if detail.creates_table => {
            let to_null = |(name, sql_type): &(String, _)| format!("NULL::{sql_type} AS {}", quote_identifier(name));
            let null_columns = map_join(&detail.columns, ", ", to_null);
            format!("(SELECT {null_columns} LIMIT 0) AS {}", quote_identifier(&detail.target.name.table))
        }
        // If there is DDL, `replace_where` may refer to a column that the table does not have yet.
        Some(_) if is_readable && detail.ddl.is_empty() => detail.target.name.to_sql(),
        _ => return Ok(None),
    };
    let replace_filter = build_where_clause([config.replace_where.clone()]);
    let memory_sql = detail.target.build_statement_memory_sql(client);
    let sql = format!("{memory_sql}SELECT count(*) FROM {relation}{replace_filter}");
    let count_result = client.run_transaction(&sql).await;
    let count_row = count_result.map_err(|error| error.with_key_context("replace_where", &config.replace_where))?.pop();
    Ok(count_row.map(|row| row.get_number("count")).transpose()?.filter(|_| is_readable))
}
