//! Builds the target plan, before any rows are transferred.

use serde::{Deserialize, Serialize};
use tailrace_codec::value::TimestampValue;
use tailrace_ledger::{TargetLedgerState, TargetState};
use tailrace_model::{
    Column, Error, Load, LoadPath, Plan, Result, SchemaChanges, SourcePlan, TargetColumn, TargetPlan,
};

use crate::{LayoutRequest, Stage, StagingStore, TargetSnapshot};

/// [`TargetState::detail`].
#[derive(Serialize, Deserialize)]
pub struct JournalStateDetail {
    /// The stage without its plan id and layout.
    pub stage: Stage,
    pub ledger_state: TargetLedgerState,
    pub snapshot: TargetSnapshot,
    pub server: String,
    pub truncates: bool,
    pub run_started_at: String,
}

/// [`TargetPlan::detail`].
#[derive(Serialize, Deserialize)]
pub struct JournalPlanDetail {
    /// The stage without its plan id.
    stage_template: Stage,
    /// The state to store in the next ledger entry.
    pub ledger_state: TargetLedgerState,
    pub run_started_at: String,
    /// The audit columns' names and values.
    pub audit_values: Vec<(String, String)>,
    /// The target's current row count, if the load removes all its rows.
    pub replaced_row_count: Option<u64>,
}

impl JournalPlanDetail {
    pub fn from_plan(plan: &Plan) -> Result<Self> {
        Ok(serde_json::from_str(&plan.target.detail)?)
    }

    pub fn build_stage(&self, plan: &Plan) -> Stage {
        Stage { name: format!("{}{}", self.stage_template.name, plan.plan_id), ..self.stage_template.clone() }
    }
}

pub async fn plan_target(
    store: &dyn StagingStore,
    load: &Load,
    state: &TargetState,
    source: &SourcePlan,
) -> Result<TargetPlan> {
    let JournalStateDetail { stage, mut ledger_state, snapshot, server, truncates, run_started_at } =
        JournalStateDetail::deserialize(&state.detail)?;
    let table = &load.table;
    // Only a capture's snapshot implies deletes here. It has every row, so it replaces the table.
    let truncates = truncates || source.implies_deletes(table);

    let mut columns = table.apply_configured_types(&source.columns);

    let previous_state = ledger_state.clone();
    ledger_state.set_relation_id(snapshot.relation_id);
    let previous_columns = ledger_state.get_source_state(table, &server).map_or(&[][..], |state| &state.columns);
    let schema_changes = table.get_schema_changes();
    let is_in_source = |column: &Column| columns.iter().any(|other| other.name == column.name);
    let is_in_target = |column: &Column| snapshot.columns.iter().any(|other| other.name == column.name);
    let removed_column = previous_columns.iter().find(|column| !is_in_source(column) && is_in_target(column));
    if let (Some(Column { name, .. }), SchemaChanges::Add | SchemaChanges::Fail) = (removed_column, schema_changes) {
        return Err(Error::permanent(format!(
            "the source no longer has the column \"{name}\"; set `schema_changes: follow` to go on without it"
        )));
    }
    let added_column = columns.iter().find(|column| snapshot.relation_id.is_some() && !is_in_target(column));
    if let (Some(Column { name, .. }), SchemaChanges::Fail) = (added_column, schema_changes) {
        return Err(Error::permanent(format!("the target has no column \"{name}\", and `schema_changes` is `fail`")));
    }
    // A dropped table has lost the rows of its other sources too.
    let is_recreated = snapshot.relation_id.is_none() && !ledger_state.sources.is_empty();
    ledger_state.record_start(load, snapshot.is_empty, truncates || is_recreated);
    let is_shared = ledger_state.is_shared(table, &server);
    ledger_state.record_load(load, &server, source, columns.clone());

    let now = TimestampValue { has_zone: true, ..TimestampValue::now() }.to_text();
    let values = load.add_audit_columns(&mut columns, &now)?;
    let audit_values = columns[source.columns.len()..].iter().map(|column| column.name.clone()).zip(values).collect();
    let layout = store.plan_layout(LayoutRequest { table, source, columns, truncates, is_shared }, &snapshot).await?;
    let keeps_target = snapshot.relation_id.is_some() && layout.ddl.is_empty() && !truncates;
    let is_initialized = keeps_target && ledger_state.is_equivalent_to(&previous_state);
    let replaced_row_count = snapshot.relation_id.filter(|_| truncates).map(|_| snapshot.row_count);
    let stage_template = Stage { layout: layout.detail, ..stage };
    let detail = JournalPlanDetail { stage_template, ledger_state, run_started_at, audit_values, replaced_row_count };
    let source_columns = layout.columns.into_iter().take(source.columns.len());
    Ok(TargetPlan {
        columns: source_columns.map(|column| TargetColumn { column, may_widen: false }).collect(),
        is_staged: source.needs_staging(),
        load_path: LoadPath::Copy,
        ddl: layout.ddl,
        is_initialized,
        segment_count: 1,
        notes: layout.notes,
        detail: serde_json::to_string(&detail)?,
        ..TargetPlan::default()
    })
}
