//! Whether a load may proceed, given the newest ledger entry and the target table.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_model::plan::{Attempt, Load, LoadOutcome, Position, SourcePlan};
use tailrace_model::{Column, Error, ErrorKind, LoadMode, RereadMode, Result, SchemaChanges, TableSpec};

use crate::OrphanSource;
use crate::ledger_state::TargetLedgerState;

/// The id of a later-started run that has published to this target, and the slice that it replaced (`""` for all rows).
pub type NewerRun = (String, Option<String>);

/// The target's stored state for a load.
#[derive(Clone, Debug, Default)]
pub struct TargetState {
    /// Set when this run has already published this load.
    pub published: Option<LoadOutcome>,
    /// The id of a newer run that has already replaced all the rows that this load would replace.
    pub superseded_by: Option<String>,
    pub position: Option<Position>,
    /// The table's columns, if it exists.
    pub columns: Vec<Column>,
    /// The names of the columns that the load's source wrote in its previous load.
    pub loaded_columns: Vec<String>,
    /// Whether the table may have rows that the load keeps.
    pub keeps_rows: bool,
    /// Whether the load first deletes all the table's rows.
    pub deletes_all_rows: bool,
    /// Whether the table is empty although loads have written rows to it.
    pub was_emptied: bool,
    pub orphan_sources: Vec<OrphanSource>,
    /// If the position is the table's maximum: its newest rows, each without its NULLs.
    pub newest_rows: Vec<BTreeMap<String, String>>,
    /// What the load's statements are waiting for.
    pub wait_reason: Option<String>,
    /// Whether even a single-split load is staged, so that additional splits add no overhead.
    pub always_stages: bool,
    /// `GRANT` statements without which the load would fail.
    pub missing_grants: Vec<String>,
    /// Why the load cannot proceed, such as rows that need `--adopt`.
    pub blocking_reason: Option<String>,
    /// Opaque outside the sink's connector.
    pub detail: Value,
}

/// The newest entry of a target's ledger, as one run sees it.
#[derive(Clone, Serialize, Deserialize)]
pub struct LedgerHead {
    /// The entry's number, or 0 if there is none.
    pub number: u64,
    pub state: TargetLedgerState,
    /// Set if this run has already published this load.
    pub published: Option<LoadOutcome>,
    pub newer_runs: Vec<NewerRun>,
    /// Whether the run is older than the ledger's history.
    pub is_expired: bool,
}

/// A ledger entry that publishes no rows.
pub enum LedgerUpdate<'a> {
    /// Prevents this attempt, and every plan made so far, from publishing.
    Fence(Attempt),
    /// `relation` identifies the table as it is now. A `position` of `None` deletes the saved one.
    SetPosition { server: &'a str, relation: Option<u32>, position: Option<&'a Position> },
    /// Records that a stream's run has loaded the table.
    Finish(&'a LoadOutcome),
}

/// Where a load starts.
pub struct LoadStart<'a> {
    /// Whether the load first deletes all the table's rows.
    pub deletes_all_rows: bool,
    pub position: Option<Position>,
    /// The cursor column, if its maximum in the target is to be the position.
    pub target_cursor: Option<&'a String>,
}

impl<'a> LoadStart<'a> {
    pub fn resolve(load: &'a Load, ledger_state: &TargetLedgerState, server: &str, attempt: Attempt) -> Result<Self> {
        if ledger_state.is_fenced(load, attempt) {
            return Err(Error::permanent("the load was aborted; `tailrace retry` starts it again"));
        }
        let table = &load.table;
        let config = &table.config;
        let recreates = attempt.retry_options.widen_columns && table.get_schema_changes() == SchemaChanges::Recreate;
        let refreshes = load.applies_full_refresh() || (recreates && table.has_position());
        let deletes_all_rows =
            table.replaces_whole_table() || (refreshes && ledger_state.refreshed_by.as_ref() != Some(&load.run_id));
        let resume_cursor = config.cursor.as_ref().filter(|_| !refreshes);
        // A topic's table is emptied before its first batch, and from then on has a saved position like any other.
        let uses_saved_position = resume_cursor.is_some()
            || table.is_captured()
            || (table.tracks_files() && !refreshes)
            || (table.get_subscription().is_some() && !deletes_all_rows);
        let position = ledger_state.get_position(table, server).filter(|_| uses_saved_position).cloned();
        let target_cursor = resume_cursor.filter(|_| position.is_none() && table.starts_at_target());
        Ok(Self { deletes_all_rows, position, target_cursor })
    }
}

/// What a sink has found in the target table.
pub struct TargetFacts {
    pub name: String,
    /// See [`TargetLedgerState::relation_id`].
    pub relation: Option<u32>,
    pub is_empty: bool,
    /// Whether some rows are known to come from another writer.
    pub has_foreign_rows: bool,
    pub columns: Vec<Column>,
    /// The highest value of [`LoadStart::target_cursor`].
    pub maximum: Option<String>,
}

impl LedgerHead {
    /// Returns a state if there is nothing to load: this run has published, or a newer run has replaced all that it would.
    pub fn find_final_state(&self, load: &Load, server: &str) -> Option<TargetState> {
        let table = &load.table;
        let covers_load = |slice: &String| slice.is_empty() || Some(slice) == table.config.replace_where.as_ref();
        let replacing_run = self.newer_runs.iter().find(|(_, replaced)| replaced.as_ref().is_some_and(covers_load));
        let superseded_by = replacing_run.filter(|_| table.mode == LoadMode::Replace).map(|(run, _)| run.clone());
        (self.published.is_some() || superseded_by.is_some()).then(|| TargetState {
            published: self.published.clone(),
            superseded_by,
            position: self.state.get_position(table, server).cloned(),
            ..TargetState::default()
        })
    }

    pub fn evaluate(&self, load: &Load, server: &str, mut start: LoadStart<'_>, target: TargetFacts) -> TargetState {
        let ledger_state = &self.state;
        // Another writer's rows need --adopt again only if the load would delete them.
        let is_owned = ledger_state.owns(target.relation) && !(target.has_foreign_rows && start.deletes_all_rows);
        start.position = target.maximum.clone().map(Position::From).or(start.position);
        TargetState {
            blocking_reason: self.find_blocking_reason(load, server, &start, &target, is_owned),
            position: start.position,
            columns: target.columns,
            loaded_columns: ledger_state.list_loaded_columns(&load.table, server),
            keeps_rows: !target.is_empty && !start.deletes_all_rows,
            deletes_all_rows: start.deletes_all_rows,
            was_emptied: target.is_empty && is_owned && ledger_state.has_rows,
            orphan_sources: ledger_state.list_orphans(&load.table, server),
            ..TargetState::default()
        }
    }

    /// Changes `self.state` into that of the next entry. Returns `false` if no entry is needed.
    pub fn apply_update(&mut self, load: &Load, update: &LedgerUpdate<'_>) -> bool {
        match *update {
            LedgerUpdate::SetPosition { server, relation, position } => {
                self.state.set_relation_id(relation);
                self.state.set_position(&load.table, server, position.cloned());
            }
            _ if self.published.is_some() => return false,
            LedgerUpdate::Fence(attempt) => self.state.fence_attempt(load, attempt),
            LedgerUpdate::Finish(outcome) => self.published = Some(outcome.clone()),
        }
        true
    }

    fn find_blocking_reason(
        &self,
        load: &Load,
        server: &str,
        start: &LoadStart<'_>,
        target: &TargetFacts,
        is_owned: bool,
    ) -> Option<String> {
        let TargetFacts { name, relation, is_empty, .. } = target;
        let table = &load.table;
        let ledger_state = &self.state;
        let only_adds = table.mode == LoadMode::Append && !table.has_position() && !start.deletes_all_rows;
        let was_dropped = ledger_state.relation_id.is_some() && ledger_state.relation_id != *relation;
        if self.is_expired && !load.follow {
            return Some("this run id is older than the ledger's history, so whether it loaded this table is unknown; use a new --run-id".to_owned());
        }
        let replaces = table.mode == LoadMode::Replace;
        let would_overwrite = |(_, replaced): &&NewerRun| start.deletes_all_rows || (replaces && replaced.is_none());
        if let Some((newer, _)) = self.newer_runs.iter().find(would_overwrite) {
            return Some(format!(
                "the run {newer} started later and has already loaded {name}; an older run does not replace a newer one's rows, so start a new run"
            ));
        }
        let resumes = matches!(start.position, Some(Position::Checkpoint(_))) && !start.deletes_all_rows;
        if was_dropped && resumes && (*is_empty || !load.adopt) && load.reread != Some(RereadMode::Backfill) {
            return Some(format!(
                "{name} was dropped after the saved position was reached. Reload it with --backfill or --full-refresh or, if it has its rows again, continue with --adopt"
            ));
        }
        if !(*is_empty || is_owned || only_adds || load.adopt) {
            let hint = "run once with --adopt to let it take the table over";
            return Some(format!("{name} has rows that Tailrace did not load; {hint}"));
        }
        if let Some(retention) = ledger_state.retention.filter(|saved| Some(*saved) != table.get_retention())
            && !(*is_empty || was_dropped || (start.deletes_all_rows && load.full_refresh))
        {
            return Some(format!(
                "{name} was loaded with `{}`, so it has rows that are not current; keep that key, or delete those rows \
                 by reloading the table with --full-refresh",
                retention.get_key_text()
            ));
        }
        let last_filter = ledger_state.get_source_state(table, server).and_then(|source| source.filter_hash.as_ref());
        let may_mean_slice = table.replaces_whole_table() && table.has_filter_parameter && !table.confirms_whole_table;
        if may_mean_slice && !is_empty && !load.full_refresh && last_filter != Some(&table.hash_filter()) {
            return Some(format!(
                "`where` or `query` has a parameter, and `replace` would also delete the rows of {name} that were loaded for other values; \
                 set `replace_where` to the slice to replace, or `replace_where: true` to replace the whole table"
            ));
        }
        let cursor = start.target_cursor.filter(|_| !is_empty)?;
        let is_missing = target.columns.iter().all(|column| column.name != *cursor);
        is_missing.then(|| format!("`initial: target` needs the column \"{cursor}\" in {name}"))
    }
}

pub fn check_shrink(table: &TableSpec, before: u64, after: u64) -> Result<()> {
    let lost_count = before.saturating_sub(after) as f64;
    let exceeded = table.config.max_shrink.filter(|limit| lost_count > limit.0 * before as f64 + 1e-9);
    let Some(limit) = exceeded else { return Ok(()) };
    Err(Error::permanent(format!(
        "the table would go from {before} rows to {after}, a greater loss than `max_shrink: {limit}`; check the source, or raise the limit"
    )))
}

/// Fails with [`ErrorKind::IncompleteRead`] if the target has grown by more than the source, which means that rows were
/// removed from a key value that the load did not read.
pub fn check_row_count_change(source: &SourcePlan, inserted_count: u64, deleted_count: u64) -> Result<()> {
    if source.row_count_change.is_none_or(|change| inserted_count as i64 - deleted_count as i64 <= change) {
        return Ok(());
    }
    Err(Error::new(ErrorKind::IncompleteRead, "rows were removed from a `key` value that has no changed row"))
}

/// Whether `append` must compare the rows that it would overwrite, because a replaced source may have other rows under
/// the same cursor values.
pub fn may_reuse_cursor(load: &Load, source: &SourcePlan, match_columns: &[String]) -> bool {
    let is_cursor_only = match_columns.iter().all(|name| Some(name) == load.table.config.cursor.as_ref());
    load.reread.is_none() && source.overlap.may_be_stale() && is_cursor_only
}

pub fn build_reused_cursor_error() -> Error {
    Error::permanent(
        "the source has been replaced or rewritten, and has other rows under cursor values that are loaded already. \
         If they are corrections, overwrite the loaded rows with --backfill; otherwise load them into another table",
    )
}
