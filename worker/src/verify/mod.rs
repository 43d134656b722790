//! `verify`, and the planning of `verify --repair`.

pub mod compare;
mod scan;

use compare::{Comparison, RepairScope, compare_by_checksums};
use tailrace_connector_api::{PlanContext, Source};
use tailrace_model::{
    Load, LoadOutcome, LoadPath, Result, RowOverlap, SourcePlan, SplitCommit, TableSpec, TaskOutput, map_join,
    parenthesize,
};

use crate::load::TaskContext;

impl TaskContext<'_> {
    pub async fn compare_table(&mut self, load: &Load) -> Result<Comparison> {
        let (source, sink) = self.sessions.get_source_and_sink().await?;
        // Only the worker applies `target_time_zone` and `encoding`, so the servers' checksums would differ.
        let is_converted = load.table.config.target_time_zone.is_some() || load.table.config.encoding.is_some();
        let result = if let Some((mut source, mut target)) =
            source.get_checksum_reader().zip(sink.as_verifier()?.get_checksum_reader())
            && !is_converted
        {
            compare_by_checksums(&load.table, &mut *source, &mut *target).await
        } else {
            scan::compare_by_reading(load, source, sink).await
        };
        if result.is_err() {
            // Either side may be in the middle of a scan.
            self.sessions.close().await;
        }
        result
    }

    pub fn skip_repair(&self) -> TaskOutput {
        self.meter.add_notes(["the source and the target are equal".to_owned()]);
        let commit = SplitCommit { load_path: LoadPath::Copy, ..SplitCommit::default() };
        TaskOutput::Published(LoadOutcome { commit, ..LoadOutcome::default() })
    }
}

/// Plans to read every row within `scope`, whatever the saved position.
pub async fn plan_repair(
    source: &mut dyn Source,
    table: &TableSpec,
    plan_context: PlanContext<'_>,
    scope: Option<RepairScope>,
) -> Result<SourcePlan> {
    let mut table = table.clone();
    if let Some(scope) = &scope {
        let conditions = table.config.filter.iter().chain([&scope.source]);
        table.config.filter = Some(map_join(conditions, " AND ", |condition| parenthesize(condition)));
    }
    // Files that are new since the last run are loaded too, so they must be recorded.
    if table.tracks_files() {
        return source.plan_read(&table, PlanContext { is_backfill: true, ..plan_context }).await;
    }
    let plan = source.plan_read(&table, PlanContext { position: None, newest_rows: &[], ..plan_context }).await?;
    // Any column may be the one that differs, so keyless rows are matched by their cursor, if they have one.
    let names = plan.columns.iter().map(|column| column.name.clone());
    let cursor = table.config.cursor.as_ref();
    let redefined_columns = names.filter(|name| cursor.is_some_and(|cursor| cursor != name)).collect();
    let repair_scope = scope.map(|scope| scope.target);
    Ok(SourcePlan { overlap: RowOverlap::Complete, redefined_columns, repair_scope, checkpoint: None, ..plan })
}
