//! Incremental reads that miss no row, regardless of transaction commit order.
//!
//! Saving the cursor's maximum is not enough: a transaction that is open now may commit a lower value later. Each run
//! therefore saves a watermark: the maximum, and the transactions that were open just after it was read. A run reads
//! from the newest watermark whose transactions had all ended before the previous run's snapshot. If the source can
//! identify the rows written since that snapshot, only those are read. The sink skips rows that the target already has.

use serde::{Deserialize, Serialize};
use tailrace_codec::value::ValueNormalizer;
use tailrace_connector_api::PlanContext;
use tailrace_model::{
    CaptureCheckpoint, Column, Error, LoadMode, Position, QUERY_SOURCE_KEY, Result, RowOverlap, SourcePlan, TableSpec,
    TypeFamily, map_join,
};

use crate::takeover::to_source_time;
use crate::{Attribute, Dialect, Relation, RereadPlan, Selection, SourceStorage, SourceVersion, combine_conditions};

/// Watermarks accumulate only while a transaction stays open. Dropping one causes re-reading, but never a missed row.
const MAX_WATERMARKS: usize = 16;
/// The default `lookback` for each cursor type, for a source that cannot determine when a row was written.
const DEFAULT_LOOKBACK_TIME: &str = "1h";
const DEFAULT_LOOKBACK_DATE: &str = "1day";
const DEFAULT_LOOKBACK_NUMBER: &str = "10000";
const RECOVERY_HINT: &str = "Run once with --backfill, which reads the source again and deletes nothing; or reload the table \
    with --full-refresh; or set the start position with `tailrace state set`";

/// The inputs for planning an incremental load of one table.
#[derive(Clone, Copy)]
pub struct CursorContext<'a> {
    pub dialect: &'a dyn Dialect,
    pub table: &'a TableSpec,
    pub relation: &'a Relation,
    pub selection: &'a Selection,
    pub cursor: &'a Attribute,
    pub plan_context: PlanContext<'a>,
}

/// The rows that an incremental load reads, and the position that it saves with them.
pub struct IncrementalRead {
    /// The condition that selects the rows, or `None` for all rows.
    pub condition: Option<String>,
    pub checkpoint: CursorCheckpoint,
    reread: RereadPlan,
    row_count_change: Option<i64>,
}

impl IncrementalRead {
    pub fn apply_to_plan(self, plan: &mut SourcePlan) -> Result<()> {
        let RereadPlan { full_read_reason, overlap, redefined_columns, notes, .. } = self.reread;
        let full_read_note = full_read_reason.map(|reason| format!("every row is read again, since {reason}"));
        plan.notes.extend(full_read_note.map_or(notes, |note| vec![note]));
        plan.checkpoint = Some(serde_json::to_value(self.checkpoint)?);
        plan.overlap = overlap;
        plan.redefined_columns = redefined_columns.into_iter().collect();
        plan.row_count_change = self.row_count_change;
        Ok(())
    }
}

/// Serialized in the ledger, so it is part of the ledger format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CursorCheckpoint {
    #[serde(rename = "cursor")]
    cursor_column: String,
    /// The highest cursor value loaded, capped at the source's clock.
    #[serde(rename = "value")]
    pub max_value: Option<String>,
    /// Every row with a cursor value below this has been loaded.
    #[serde(rename = "floor")]
    pub low_watermark: Option<String>,
    /// Rows with a cursor value below this are excluded.
    #[serde(rename = "initial")]
    initial_value: Option<String>,
    #[serde(rename = "marks")]
    watermarks: Vec<CursorWatermark>,
    /// Every transaction with a lower id had ended at the last snapshot.
    #[serde(rename = "horizon")]
    pub xmin_horizon: Option<u64>,
    /// A checksum of the rows that the next run would re-read, for a source that cannot determine their write time.
    pub digest: Option<String>,
    database: String,
    #[serde(rename = "filter")]
    filter_hash: String,
    /// The start value, set by the operator or read from the target. The default `lookback` never extends below it.
    #[serde(rename = "start", default, skip_serializing_if = "Option::is_none")]
    start_value: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<SourceVersion>,
    /// See [`CursorWindow::needs_row_count`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    row_count: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct CursorWatermark {
    value: String,
    #[serde(rename = "open")]
    open_transactions: Vec<String>,
}

/// The values that a source read, in field order, just before it took its snapshot.
#[derive(Clone, Debug, Default)]
pub struct CursorObservation {
    /// The cursor's maximum, capped at the source's clock.
    pub max_value: Option<String>,
    pub open_transactions: Vec<String>,
    /// Transactions prepared for two-phase commit, which no longer have the ids that they had while open.
    pub prepared_transactions: Vec<String>,
    /// [`CursorCheckpoint::xmin_horizon`] of the new snapshot.
    pub xmin_horizon: Option<u64>,
    /// The number of selected rows, if [`CursorWindow::needs_row_count`].
    pub row_count: Option<u64>,
}

/// How a source identifies the rows written since the last load.
#[derive(Default)]
pub struct RowVersionFilter {
    /// A SQL condition that selects those rows.
    pub written_since: Option<String>,
    /// Whether `written_since` applies to the whole table, instead of only to rows at or above the low watermark.
    pub finds_backdated: bool,
    /// Whether every late commit is found, so that no default `lookback` is needed.
    pub finds_late_commits: bool,
}

pub struct CursorWindow {
    previous: CursorCheckpoint,
    /// Whether `previous` was saved by an earlier load, rather than derived from the job or set by the operator.
    is_resumed: bool,
    reread: RereadPlan,
}

impl CursorWindow {
    /// Fails if the saved position belongs to another database, cursor, filter or expression, unless the load is a
    /// backfill. The caller fills in only the fields of `version` that come from the catalog.
    pub fn new(
        context: &CursorContext<'_>,
        database: &str,
        version: SourceVersion,
        storage: &SourceStorage,
    ) -> Result<Self> {
        let cursor = &context.cursor.column;
        let CursorContext { dialect, table, selection, plan_context, .. } = *context;
        let PlanContext { position, is_backfill, loaded_columns, newest_rows, reread_reason, .. } = plan_context;
        let merge_key = if table.mode == LoadMode::Merge { selection.key.clone() } else { Vec::new() };
        let version = SourceVersion { expression_hashes: selection.expression_hashes.clone(), merge_key, ..version };
        let current = CursorCheckpoint {
            cursor_column: cursor.name.clone(),
            database: database.to_owned(),
            filter_hash: table.hash_filter(),
            version: Some(version.clone()),
            ..CursorCheckpoint::default()
        };
        let initial = table.get_initial_value().map(str::to_owned);
        let mut reread = RereadPlan::default();
        if let Some(reason) = is_backfill.then_some("this is a backfill").or(reread_reason) {
            reread.require_full_read(reason);
        }
        let capture = CaptureCheckpoint::from_position(position)?.map(|saved| saved.capture);
        if let Some(name) = &capture {
            reread.require_full_read(format!(
                "the table was loaded by the capture {name}, which stays in the source until `tailrace state drop-capture`"
            ));
        }
        let saved: CursorCheckpoint = match position {
            Some(Position::Checkpoint(saved)) if capture.is_none() => serde_json::from_value(saved.clone())?,
            Some(Position::From(value)) if !is_backfill => {
                let time = to_source_time(table, &cursor.data_type, value).filter(|_| !newest_rows.is_empty());
                let start = Some(time.map_or_else(|| value.clone(), |time| time.to_text()));
                let previous = CursorCheckpoint { low_watermark: start.clone(), start_value: start, ..current };
                return Ok(Self { previous, is_resumed: false, reread });
            }
            _ => {
                if is_backfill && (position.is_some() || loaded_columns.is_empty()) {
                    // Another loader may have written any column in a different representation.
                    reread.mark_all_columns_redefined(selection, &cursor.name);
                }
                let previous = CursorCheckpoint { low_watermark: initial.clone(), initial_value: initial, ..current };
                return Ok(Self { previous, is_resumed: false, reread });
            }
        };

        let is_selected = |name: &&String| selection.columns.iter().any(|column| column.name == **name);
        let saved_hashes = saved.version.as_ref().map_or(&version.expression_hashes, |saved| &saved.expression_hashes);
        let is_changed = |name: &&String| saved_hashes.get(*name) != version.expression_hashes.get(*name);
        let changed_columns: Vec<_> = loaded_columns.iter().filter(is_selected).filter(is_changed).cloned().collect();
        // A job parameter may raise `initial` after the first load, which has no effect.
        let normalizer = ValueNormalizer::new(&cursor.data_type);
        let has_lower_initial = saved.initial_value.as_ref().is_some_and(|saved| {
            initial.as_ref().is_none_or(|configured| normalizer.normalize(configured) < normalizer.normalize(saved))
        });
        let has_other_filter = saved.filter_hash != current.filter_hash;
        let conflict = match (&table.previous_source_key, changed_columns.first()) {
            _ if saved.database != current.database => {
                Some("the source is not the database that the saved position came from".to_owned())
            }
            _ if saved.cursor_column != current.cursor_column => {
                Some("the saved position belongs to another `cursor` column".to_owned())
            }
            (Some(previous_key), _) if has_other_filter => Some(format!(
                "the saved position belongs to {previous_key}, which seems to be this entry with another `where` or `query` \
                 (if it is not, run `tailrace state set --forget` for this table)"
            )),
            _ if has_other_filter => Some("the saved position belongs to another `where` or `query`".to_owned()),
            _ if has_lower_initial => Some("`initial` has been lowered or removed since the first load".to_owned()),
            (_, Some(name)) => {
                Some(format!("the expression of \"{name}\" in `select` has changed since the loaded rows were read"))
            }
            _ => None,
        };
        if let Some(conflict) = conflict.filter(|_| !is_backfill) {
            return Err(Error::permanent(format!("{conflict}. {RECOVERY_HINT}")));
        }
        reread.redefined_columns.extend(changed_columns);
        let was_query = table.previous_source_key.as_deref() == Some(QUERY_SOURCE_KEY);
        if has_other_filter && (table.config.query.is_some() || was_query) {
            reread.mark_all_columns_redefined(selection, &cursor.name);
        }
        reread.compare_columns(dialect, selection, plan_context);
        if let Some(saved) = &saved.version {
            reread.compare_versions(saved, &version, storage, selection, &cursor.name);
        }
        let initial_value = if has_lower_initial { initial } else { saved.initial_value.clone() };
        let CursorCheckpoint { cursor_column, database, filter_hash, version, .. } = current;
        let previous = CursorCheckpoint { cursor_column, database, filter_hash, version, initial_value, ..saved };
        let mut window = Self { previous, is_resumed: true, reread };
        if let Some(reason) = window.reread.full_read_reason.clone() {
            window.restart(reason);
        }
        Ok(window)
    }

    pub fn from_checkpoint(previous: CursorCheckpoint) -> Self {
        Self { previous, is_resumed: true, reread: RereadPlan::default() }
    }

    /// Resets the window to read every row from `initial` on, as a first load does.
    fn restart(&mut self, reason: String) {
        self.reread.require_full_read(reason);
        let previous = std::mem::take(&mut self.previous);
        let CursorCheckpoint { cursor_column, database, filter_hash, version, initial_value, .. } = previous;
        let identity = CursorCheckpoint { cursor_column, database, filter_hash, version, ..Default::default() };
        self.previous = CursorCheckpoint { low_watermark: initial_value.clone(), initial_value, ..identity };
        self.is_resumed = false;
    }

    pub fn get_saved_checkpoint(&self) -> Option<&CursorCheckpoint> {
        self.is_resumed.then_some(&self.previous)
    }

    /// Restarts because the cursor's maximum decreased to `max_value`. The newest rows were deleted or a backup was
    /// restored, so new rows may have values below the saved position.
    pub fn restart_after_cursor_regression(&mut self, max_value: Option<&str>) {
        let max_value = max_value.unwrap_or("NULL");
        self.restart(format!(
            "the source's maximum of \"{}\" has decreased to {max_value}",
            self.previous.cursor_column
        ));
    }

    pub fn build_regression_error(&self, reason: &str) -> Error {
        let value = self.previous.max_value.as_deref().unwrap_or("none");
        Error::permanent(format!("{reason}, as after a restored backup; the saved cursor is {value}. {RECOVERY_HINT}"))
    }

    /// Without a primary key, only the row count reveals that a row has moved out of a `delete_insert` key value.
    pub fn needs_row_count(CursorContext { table, selection, .. }: &CursorContext<'_>) -> bool {
        let finds_backdated = table.config.find_backdated != Some(false);
        table.mode == LoadMode::DeleteInsert && selection.primary_key.is_empty() && finds_backdated
    }

    /// Returns the condition for the rows to read, or `None` for all rows.
    pub fn build_condition(
        &self,
        dialect: &dyn Dialect,
        table: &TableSpec,
        cursor: &Column,
        version_filter: &RowVersionFilter,
    ) -> Result<Option<String>> {
        let quoted_cursor = dialect.quote_identifier(&cursor.name);
        let format_literal = |text: &str| dialect.format_literal(text, &cursor.data_type);
        let is_null = dialect.build_loaded_as_null_condition(cursor);
        let build_lower_bound = |text: &String| format!("{quoted_cursor} >= {} OR {is_null}", format_literal(text));
        let CursorCheckpoint { max_value, low_watermark, start_value, initial_value, .. } = &self.previous;
        let written_since = version_filter.written_since.as_ref();
        let finds_backdated = version_filter.finds_backdated && written_since.is_some();
        // A row above the saved maximum is new regardless of when it was written: it may only now match the filter.
        let above_saved_max = max_value.as_ref().map_or_else(
            || format!("NOT {}", dialect.build_null_condition(&quoted_cursor)),
            |last_value| format!("{quoted_cursor} > {}", format_literal(last_value)),
        );
        let new_rows_condition = combine_conditions([
            low_watermark.as_ref().filter(|_| !finds_backdated).map(build_lower_bound),
            written_since.map(|written_condition| format!("{written_condition} OR {above_saved_max}")),
        ]);

        let last_value = max_value.as_deref().or(low_watermark.as_deref());
        let uses_lookback = table.config.lookback.is_some() || (self.is_resumed && !version_filter.finds_late_commits);
        let lookback = get_lookback(table, cursor).filter(|_| uses_lookback);
        let lookback = lookback.map(|lookback| subtract_lookback(dialect, cursor, last_value, lookback));
        let start = start_value.as_ref().filter(|_| table.config.lookback.is_none());
        let lookback_condition = lookback.transpose()?.flatten().and_then(|lower_bound| {
            let bounds = [Some(lower_bound), start.map(|start| format_literal(start))];
            combine_conditions(bounds.map(|bound| Some(format!("{quoted_cursor} >= {}", bound?))))
        });
        let reread_conditions = lookback_condition.iter().chain(&self.reread.conditions);
        let reread_conditions = map_join(reread_conditions, "", |condition| format!(" OR ({condition})"));
        Ok(combine_conditions([
            new_rows_condition.map(|new_rows_condition| format!("({new_rows_condition}){reread_conditions}")),
            initial_value.as_ref().map(build_lower_bound),
        ]))
    }

    /// Whether only the cursor decides which rows are read.
    pub fn depends_only_on_cursor(&self) -> bool {
        self.is_resumed && self.reread.conditions.is_empty()
    }

    pub fn into_incremental_read(
        mut self,
        context: &CursorContext<'_>,
        version_filter: &RowVersionFilter,
        observation: &CursorObservation,
    ) -> Result<IncrementalRead> {
        let cursor = &context.cursor.column;
        let condition = self.build_condition(context.dialect, context.table, cursor, version_filter)?;
        if self.is_resumed && !version_filter.finds_late_commits {
            self.reread.overlap = self.reread.overlap.max(RowOverlap::Window);
        }
        let row_counts = observation.row_count.zip(self.previous.row_count);
        let row_count_change = row_counts.map(|(current, previous)| current as i64 - previous as i64);
        let checkpoint = self.build_next_checkpoint(observation);
        Ok(IncrementalRead { condition, checkpoint, reread: self.reread, row_count_change })
    }

    /// Returns the checkpoint to save with the rows read after `observation`.
    pub fn build_next_checkpoint(&self, observation: &CursorObservation) -> CursorCheckpoint {
        let CursorObservation { xmin_horizon, row_count, .. } = *observation;
        let mut checkpoint = CursorCheckpoint { xmin_horizon, row_count, ..self.previous.clone() };
        let watermarks = &mut checkpoint.watermarks;
        let list_open_transactions = || observation.open_transactions.iter().chain(&observation.prepared_transactions);
        for watermark in watermarks.iter_mut() {
            let ids = &mut watermark.open_transactions;
            if ids.extract_if(.., |id| !list_open_transactions().any(|open_id| open_id == id)).count() > 0 {
                // A transaction that appears to have ended may have been prepared under a new id.
                ids.extend(observation.prepared_transactions.iter().cloned());
                ids.sort();
                ids.dedup();
            }
        }
        if let Some(max_value) = &observation.max_value {
            checkpoint.max_value = Some(max_value.clone());
            let open_transactions = list_open_transactions().cloned().collect();
            watermarks.push(CursorWatermark { value: max_value.clone(), open_transactions });
        }
        if let Some(index) = watermarks.iter().rposition(|watermark| watermark.open_transactions.is_empty()) {
            checkpoint.low_watermark = watermarks.drain(..=index).next_back().map(|watermark| watermark.value);
        }
        if watermarks.len() > MAX_WATERMARKS {
            watermarks.remove(MAX_WATERMARKS / 2);
        }
        checkpoint
    }
}

/// Returns SQL for `from` minus `span`. A `span` that is invalid for the cursor's type fails even if `from` is `None`.
fn subtract_lookback(dialect: &dyn Dialect, cursor: &Column, from: Option<&str>, span: &str) -> Result<Option<String>> {
    let data_type = &cursor.data_type;
    let build_error = |rule| Error::permanent(format!("`lookback` for a cursor of type {data_type} must be {rule}"));
    if data_type.is_number() {
        let distance = span.parse::<u64>().map_err(|_| build_error("a whole number"))?;
        return Ok(from.map(|from| match from.parse::<i128>() {
            // Computed here because the server might subtract in a type that is too narrow, or unsigned.
            Ok(integer) => integer.saturating_sub(distance.into()).to_string(),
            Err(_) => format!("{} - {distance}", dialect.format_literal(from, data_type)),
        }));
    }
    let duration = humantime::parse_duration(span).map_err(|_| build_error("a duration such as 2h"))?;
    let Some(from) = from else { return Ok(None) };
    dialect.subtract_duration(from, data_type, duration).map(Some).ok_or_else(|| build_error("left out"))
}

/// Returns the configured `lookback`, or the default for the cursor's type.
fn get_lookback<'a>(table: &'a TableSpec, cursor: &Column) -> Option<&'a str> {
    let default = match cursor.data_type.get_family() {
        TypeFamily::Timestamp { .. } => Some(DEFAULT_LOOKBACK_TIME),
        TypeFamily::Date => Some(DEFAULT_LOOKBACK_DATE),
        _ => cursor.data_type.is_number().then_some(DEFAULT_LOOKBACK_NUMBER),
    };
    let configured = table.config.lookback.as_ref().map(|lookback| lookback.0.as_str());
    configured.or(default.filter(|_| !cursor.data_type.is_array))
}

/// Returns the report note that rows matching `row_description` are loaded only within the `lookback` window.
pub fn format_lookback_note(table: &TableSpec, cursor: &Column, row_description: &str) -> String {
    let lookback = get_lookback(table, cursor).unwrap_or("not set");
    format!(
        "a row {row_description} is not loaded unless its cursor value is within `lookback` ({lookback}); set `lookback` to control the re-read window"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advance_checkpoint(
        previous: CursorCheckpoint,
        max_value: &str,
        open_transactions: &[&str],
        prepared_transactions: &[&str],
    ) -> CursorCheckpoint {
        let ids = |ids: &[&str]| ids.iter().map(|id| id.to_string()).collect();
        let observation = CursorObservation {
            max_value: Some(max_value.into()),
            open_transactions: ids(open_transactions),
            prepared_transactions: ids(prepared_transactions),
            ..CursorObservation::default()
        };
        CursorWindow::from_checkpoint(previous).build_next_checkpoint(&observation)
    }

    #[test]
    fn low_watermark_advances_only_after_open_transactions_end() {
        let first = advance_checkpoint(CursorCheckpoint::default(), "10", &[], &[]);
        let second = advance_checkpoint(first, "20", &["a"], &[]);
        let third = advance_checkpoint(second, "30", &["a", "b"], &[]);
        assert_eq!(third.low_watermark.as_deref(), Some("10"));
        let fourth = advance_checkpoint(third, "40", &["b"], &[]);
        assert_eq!(fourth.low_watermark.as_deref(), Some("20"));
        assert_eq!(advance_checkpoint(fourth, "40", &[], &[]).low_watermark.as_deref(), Some("40"));
    }

    #[test]
    fn prepared_transaction_counts_as_open() {
        let prepared =
            advance_checkpoint(advance_checkpoint(CursorCheckpoint::default(), "10", &["a"], &[]), "20", &[], &["p"]);
        assert_eq!(prepared.low_watermark, None);
        assert_eq!(advance_checkpoint(prepared, "30", &["c"], &[]).low_watermark.as_deref(), Some("20"));
    }
}
