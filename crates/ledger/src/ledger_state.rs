//! The target state that each ledger entry passes to the next. Part of the ledger format.

use serde::{Deserialize, Serialize};
use tailrace_model::{Attempt, Column, Load, Position, Retention, SourcePlan, TableSpec, ids, normalize_name};

const MAX_FENCED_ATTEMPTS: usize = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TargetLedgerState {
    /// The table's oid or an equivalent id, which changes when the table is dropped and recreated.
    #[serde(rename = "relation")]
    pub relation_id: Option<u32>,
    /// Whether Tailrace loaded or adopted all the table's rows.
    #[serde(rename = "owned")]
    pub is_managed: bool,
    /// The start time of the newest run that published to this target.
    #[serde(rename = "newest_run")]
    pub newest_run_started_at: Option<String>,
    /// The last run to empty the table for `--full-refresh`, which one run must not do twice.
    pub refreshed_by: Option<String>,
    #[serde(rename = "feeds")]
    pub sources: Vec<SourceState>,
    /// Whether loads have written rows since the table was last emptied or given a position.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_rows: bool,
    /// Set if the table has rows that are no longer current.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention: Option<Retention>,
    /// The latest attempts that were reported as cancelled or failed, which a paused worker must not resume.
    #[serde(rename = "called_off")]
    fenced_attempts: Vec<String>,
}

/// One source relation that is loaded into the target.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SourceState {
    #[serde(rename = "relation")]
    source_key: String,
    connection: String,
    pub server: String,
    pub position: Option<Position>,
    /// The source's columns at the last load, with their requested types.
    pub columns: Vec<Column>,
    /// The columns that every load so far has written.
    #[serde(rename = "always_loaded")]
    pub always_loaded_columns: Vec<String>,
    /// [`TableSpec::hash_filter`] at the last load, if that replaced the whole table.
    #[serde(rename = "filter", default, skip_serializing_if = "Option::is_none")]
    pub filter_hash: Option<String>,
}

/// A source state of the load's source connection that no job entry references. It may be this entry's, renamed.
#[derive(Clone, Debug)]
pub struct OrphanSource {
    /// See [`TableSpec::get_source_key`].
    pub source_key: String,
    pub position: Option<Position>,
}

impl TargetLedgerState {
    pub fn fence_attempt(&mut self, load: &Load, attempt: Attempt) {
        self.fenced_attempts.insert(0, ids::hash_json(&(load.get_id(), attempt.epoch)));
        self.fenced_attempts.truncate(MAX_FENCED_ATTEMPTS);
    }

    pub fn is_fenced(&self, load: &Load, attempt: Attempt) -> bool {
        self.fenced_attempts.contains(&ids::hash_json(&(load.get_id(), attempt.epoch)))
    }

    /// Compares only `relation_id`, `is_managed` and `sources`.
    pub fn is_equivalent_to(&self, other: &Self) -> bool {
        (self.relation_id, self.is_managed, &self.sources) == (other.relation_id, other.is_managed, &other.sources)
    }

    /// Matches a source state by connection name or by `server`, so that either one may change.
    fn find_source_index(&self, table: &TableSpec, server: &str) -> Option<usize> {
        let connection = normalize_name(&table.source);
        [table.get_source_key()].iter().chain(&table.previous_source_key).find_map(|key| {
            let by_connection = self.sources.iter().position(|s| s.source_key == *key && s.connection == connection);
            by_connection.or_else(|| self.sources.iter().position(|s| s.source_key == *key && s.server == server))
        })
    }

    /// Returns an empty list if `table` already has a source state, or has no cursor.
    pub fn list_orphans(&self, table: &TableSpec, server: &str) -> Vec<OrphanSource> {
        if table.config.cursor.is_none() || self.find_source_index(table, server).is_some() {
            return Vec::new();
        }
        let connection = normalize_name(&table.source);
        let candidates = self.sources.iter().filter(|state| state.connection == connection || state.server == server);
        let orphans = candidates.filter(|state| !table.sibling_source_keys.contains(&state.source_key)).cloned();
        orphans.map(|SourceState { source_key, position, .. }| OrphanSource { source_key, position }).collect()
    }

    /// Whether other sources also write to the target table.
    pub fn is_shared(&self, table: &TableSpec, server: &str) -> bool {
        self.sources.len() > usize::from(self.find_source_index(table, server).is_some())
    }

    /// Whether Tailrace has loaded or adopted all the rows of `relation`.
    pub fn owns(&self, relation: Option<u32>) -> bool {
        self.is_managed && self.relation_id == relation
    }

    pub fn get_position(&self, table: &TableSpec, server: &str) -> Option<&Position> {
        self.get_source_state(table, server)?.position.as_ref()
    }

    /// `deletes_all_rows` if `load` empties or recreates the table.
    pub fn record_start(&mut self, load: &Load, is_empty: bool, deletes_all_rows: bool) {
        self.is_managed |= is_empty || deletes_all_rows || load.adopt;
        self.retention = load.table.get_retention();
        if deletes_all_rows {
            self.sources.clear();
            self.refreshed_by = Some(load.run_id.clone());
            self.has_rows = false;
        }
    }

    /// `relation` is set if the load has created or swapped the table.
    pub fn record_publish(&mut self, relation: Option<u32>, written_rows: u64) {
        self.relation_id = relation.or(self.relation_id);
        self.has_rows |= written_rows > 0;
    }

    /// Records the columns, filter and checkpoint of `load`. A repair does not change the position.
    pub fn record_load(
        &mut self,
        load: &Load,
        server: &str,
        source: &SourcePlan,
        columns: Vec<Column>,
    ) -> &mut SourceState {
        let source_state = self.get_or_insert_source_state(&load.table, server);
        source_state.columns = columns;
        source_state.filter_hash = load.table.replaces_whole_table().then(|| load.table.hash_filter());
        if !load.is_repair() {
            source_state.position = source.checkpoint.clone().map(Position::Checkpoint);
        }
        source_state
    }

    /// `None` clears the position.
    pub fn set_position(&mut self, table: &TableSpec, server: &str, position: Option<Position>) {
        self.has_rows = false;
        self.get_or_insert_source_state(table, server).position = position;
    }

    pub fn get_source_state(&self, table: &TableSpec, server: &str) -> Option<&SourceState> {
        self.find_source_index(table, server).map(|index| &self.sources[index])
    }

    pub fn list_loaded_columns(&self, table: &TableSpec, server: &str) -> Vec<String> {
        let columns = self.get_source_state(table, server).into_iter().flat_map(|state| &state.columns);
        columns.map(|column| column.name.clone()).collect()
    }

    fn get_or_insert_source_state(&mut self, table: &TableSpec, server: &str) -> &mut SourceState {
        let index = self.find_source_index(table, server).unwrap_or_else(|| {
            self.sources.push(SourceState::default());
            self.sources.len() - 1
        });
        let source_state = &mut self.sources[index];
        source_state.source_key = table.get_source_key();
        source_state.connection = normalize_name(&table.source);
        source_state.server = server.to_owned();
        source_state
    }

    /// Sets the target's `relation_id`. If it has changed, the state that describes the previous table's rows is reset.
    pub fn set_relation_id(&mut self, relation_id: Option<u32>) {
        if self.relation_id != relation_id {
            self.relation_id = relation_id;
            self.is_managed = false;
            self.retention = None;
            self.has_rows = false;
            self.sources.iter_mut().for_each(|source_state| source_state.columns.clear());
        }
    }
}

impl SourceState {
    /// Updates [`Self::always_loaded_columns`], and returns the columns that this load can compare with existing rows.
    /// `previous` are the last load's columns. Without those, `is_filled` says whether existing rows have a column.
    pub fn track_loaded_columns(
        &mut self,
        previous: &[String],
        is_filled: impl Fn(&str) -> bool,
        refills: bool,
    ) -> Vec<String> {
        let names = self.columns.iter().map(|column| column.name.clone());
        let was_loaded = |name: &String| {
            if previous.is_empty() { is_filled(name) } else { self.always_loaded_columns.contains(name) }
        };
        let comparable: Vec<_> = names.clone().filter(was_loaded).collect();
        // A load that `refills` writes a new column into the existing rows, so later loads can compare it.
        let added = names.filter(|name| refills && !comparable.contains(name) && !previous.contains(name));
        self.always_loaded_columns = comparable.iter().cloned().chain(added).collect();
        comparable
    }
}
