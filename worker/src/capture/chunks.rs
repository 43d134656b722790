//! Turns one table's changes into rows while its sink consumes them: compacted, filtered, completed and converted.

use std::borrow::Cow;
use std::sync::Arc;

use arrow_array::{Array, RecordBatch};
use async_trait::async_trait;
use futures::{StreamExt, stream};
use tailrace_codec::convert::Converter;
use tailrace_codec::text::{self, TextBatchBuilder};
use tailrace_codec::value::TimestampValue;
use tailrace_connector_api::{
    Cell, Cells, ChangeChunk, ChunkSource, LogSource, LogTable, RowBatch, RowLookup, RowStream, TaskMeter,
};
use tailrace_model::{
    CaptureCheckpoint, Column, DataType, Error, ErrorKind, Plan, Result, Retention, SourcePlan, TargetPlan,
};
use tailrace_sql_source::capture::{get_table_name, is_used_by_filter, needs_logged_values};

use super::batch_builder::RawChunk;
use super::compaction::{CompactedChanges, CompactionRules, Version};
use super::spill::{RowSpool, SpillFile};

/// The values in one query that evaluates `where`. Escaped, they must stay below MySQL's `max_allowed_packet`.
const FILTERED_BYTES_PER_QUERY: usize = 1 << 20;
/// What each row counts for, besides its values.
const FILTERED_ROW_OVERHEAD_BYTES: usize = 200;
/// The rows in one such query, if the log omits a value that `where` uses. Such a value may be large.
const FILTERED_PARTIAL_ROWS_PER_QUERY: usize = 50;

/// What is needed to decode one table's changes.
pub struct TableDecoder {
    pub plan: Arc<Plan>,
    pub checkpoint: CaptureCheckpoint,
    pub table: LogTable,
    pub rules: CompactionRules,
    /// For each column of the plan, its index in `table.columns`.
    log_indexes: Vec<usize>,
    row_converter: Arc<Converter>,
    key_converter: Converter,
}

impl TableDecoder {
    pub fn new(plan: &Arc<Plan>) -> Result<Self> {
        let Plan { load, source, target, .. } = &**plan;
        let spec = &load.table;
        let checkpoint: CaptureCheckpoint = serde_json::from_value(source.checkpoint.clone().unwrap_or_default())?;
        let find_index = |columns: &[Column], name: &str| {
            columns.iter().position(|column| column.name == name).expect("the plan has the column")
        };
        let key_indexes: Vec<_> = source.key.iter().map(|name| find_index(&source.columns, name)).collect();
        let key_columns: Vec<_> = key_indexes.iter().map(|index| source.columns[*index].clone()).collect();
        let other_columns = source.columns.iter().filter(|column| !source.key.contains(&column.name)).cloned();
        let filter_columns: Vec<Column> = serde_json::from_str(&source.detail)?;
        let columns: Vec<_> = key_columns.iter().cloned().chain(other_columns).chain(filter_columns).collect();
        let key_source = SourcePlan { columns: key_columns, ..source.clone() };
        let key_targets = key_indexes.iter().map(|index| target.columns[*index].clone()).collect();
        let key_target = TargetPlan { columns: key_targets, rejects_nul: target.rejects_nul, ..TargetPlan::default() };
        let key_column_count = key_indexes.len();
        Ok(Self {
            plan: plan.clone(),
            log_indexes: source.columns.iter().map(|column| find_index(&columns, &column.name)).collect(),
            table: LogTable {
                name: get_table_name(spec)?.clone(),
                columns,
                key_column_count,
                filter: spec.config.filter.clone(),
                propagates_deletes: spec.propagates_deletes(),
                definition: checkpoint.definition.clone(),
            },
            checkpoint,
            rules: CompactionRules {
                key_column_count,
                applies_deletes: spec.propagates_deletes(),
                retention: spec.get_retention(),
            },
            row_converter: Arc::new(Converter::new(plan)),
            key_converter: Converter::from_plans(&spec.config, &key_source, &key_target),
        })
    }

    /// Builds a batch of keys as the source has them. `has_times` adds a column for each key's time.
    fn build_keys<'a>(&self, keys: impl Iterator<Item = (&'a [u8], i64)>, has_times: bool) -> Result<RecordBatch> {
        let mut columns = self.table.columns[..self.table.key_column_count].to_vec();
        columns.extend(has_times.then(|| Column::new("time", DataType::from_name("timestamptz"))));
        let mut builder = TextBatchBuilder::new(text::build_schema(&columns));
        for (key, time) in keys {
            Cells(key).for_each(|cell| builder.push(cell.get_text()));
            if has_times {
                builder.write(|text| convert_time(time).write(text));
            }
            builder.end_row();
        }
        builder.finish()
    }

    fn write_row(&self, rows: &mut RowSpool, version: &Version<'_>, cells: &[Cell<'_>]) -> Result<()> {
        self.log_indexes.iter().for_each(|index| rows.builder.push(cells[*index].get_text()));
        for time in self
            .rules
            .retention
            .iter()
            .flat_map(|retention| retention.list_values(version.start_time, version.end_time))
        {
            match time {
                Some(time) => rows.builder.write(|text| convert_time(time).write(text)),
                None => rows.builder.push(None),
            }
        }
        rows.end_row()
    }
}

fn convert_time(microseconds: i64) -> TimestampValue {
    TimestampValue::from_ticks(microseconds, 1_000_000, true)
}

/// One table's part of a batch.
pub struct TableChunks<'a> {
    pub decoder: &'a TableDecoder,
    pub chunks: &'a [RawChunk],
    pub spill_file: &'a SpillFile,
    pub log: &'a dyn LogSource,
    pub meter: &'a Arc<TaskMeter>,
}

#[async_trait]
impl ChunkSource for TableChunks<'_> {
    async fn read_chunk(&self, index: usize, target: &dyn RowLookup) -> Result<ChangeChunk> {
        let decoder = self.decoder;
        let CompactionRules { applies_deletes, retention, .. } = decoder.rules;
        let chunk = &self.chunks[index];
        let records = match chunk.spilled {
            Some(range) => Cow::Owned(self.spill_file.read(range)?),
            None => Cow::Borrowed(&chunk.records[..]),
        };
        let mut changes = self.meter.measure_worker_time(|| CompactedChanges::new(&records, decoder.rules));
        if needs_logged_values(&decoder.plan.load.table) {
            check_values_logged(&changes)?;
        }
        if decoder.table.filter.is_some() {
            self.apply_filter(&mut changes).await?;
        }
        let retention_columns = retention.into_iter().flat_map(Retention::list_columns);
        let columns: Vec<_> = decoder.plan.source.columns.iter().cloned().chain(retention_columns).collect();
        let mut rows = RowSpool::new(&columns);
        let partial_indexes = self.meter.measure_worker_time(|| self.write_complete_rows(&changes, &mut rows))?;
        if !partial_indexes.is_empty() {
            self.write_partial_rows(&mut changes, partial_indexes, target, &mut rows).await?;
        }

        let mut is_superseded = vec![false; changes.keys.len()];
        for version in changes.versions.iter().flatten() {
            is_superseded[version.key_index as usize] |=
                version.end_time.is_none() || retention == Some(Retention::Mark);
        }
        // A key that the target's column cannot hold has no row there, so its reject is ignored.
        let list_keys = |has_row: bool| {
            let keys = changes.keys.iter().zip(&is_superseded).filter(|(_, is_superseded)| **is_superseded == has_row);
            let removed = keys.filter_map(|((key, state), _)| Some((*key, state.removal_time?)));
            let keys = decoder.build_keys(removed.filter(|_| has_row || applies_deletes), retention.is_some())?;
            decoder.key_converter.convert(keys.into()).map(|converted| converted.batch)
        };
        let converter = decoder.row_converter.clone();
        let batches = rows.finish()?.map(move |batch| converter.convert(batch?.into()));
        Ok(ChangeChunk {
            truncated_at: chunk.truncated_at.map(|time| convert_time(time).to_text()),
            deleted_keys: list_keys(false)?,
            superseded_keys: list_keys(true)?,
            rows: RowStream { batches: stream::iter(batches).boxed(), meter: self.meter.clone() },
        })
    }
}

impl TableChunks<'_> {
    /// Returns the indexes of the other versions, whose selected columns have a [`Cell::Unchanged`].
    fn write_complete_rows(&self, changes: &CompactedChanges<'_>, rows: &mut RowSpool) -> Result<Vec<usize>> {
        let mut partial_indexes = Vec::new();
        let mut cells = Vec::new();
        for (index, version) in changes.versions.iter().enumerate() {
            let Some(version) = version else { continue };
            version.read_cells(&mut cells);
            match version.origin_index.is_some() && cells[..self.decoder.log_indexes.len()].contains(&Cell::Unchanged) {
                true => partial_indexes.push(index),
                false => self.decoder.write_row(rows, version, &cells)?,
            }
        }
        Ok(partial_indexes)
    }

    /// Takes the unchanged values from the target. A row that has just begun to meet `where` is not there, so it takes
    /// them from the source. If the source has changed or deleted that row since, a later change corrects the target.
    async fn write_partial_rows(
        &self,
        changes: &mut CompactedChanges<'_>,
        indexes: Vec<usize>,
        target: &dyn RowLookup,
        rows: &mut RowSpool,
    ) -> Result<()> {
        let decoder = self.decoder;
        let is_filtered = decoder.table.filter.is_some();
        let selected_columns = 0..decoder.log_indexes.len();
        let mut write_row = |version: &Version<'_>, cells: &[Cell<'_>]| decoder.write_row(rows, version, cells);
        // A value from the source is corrected only under its key.
        let can_use_target = |index: &usize| {
            let version = get_version(changes, *index);
            !is_filtered || version.origin_index == Some(version.key_index)
        };
        let (in_target, mut missing): (Vec<_>, Vec<_>) = indexes.into_iter().partition(can_use_target);
        missing.extend(
            self.complete_rows(changes, &in_target, selected_columns.clone(), Some(target), &mut write_row).await?,
        );
        if !is_filtered && !missing.is_empty() {
            return Err(Error::new(ErrorKind::IncompleteRead, "the target lacks a row that the source has updated"));
        }
        for index in self.complete_rows(changes, &missing, selected_columns, None, &mut write_row).await? {
            changes.versions[index] = None;
        }
        Ok(())
    }

    /// Passes the versions at `indexes` to `handler`, with their unchanged values among `column_indexes` looked up in
    /// `target` or else in the source. Returns the indexes of those that have no row there.
    async fn complete_rows(
        &self,
        changes: &CompactedChanges<'_>,
        indexes: &[usize],
        column_indexes: impl Iterator<Item = usize>,
        target: Option<&dyn RowLookup>,
        handler: &mut (dyn FnMut(&Version<'_>, &[Cell<'_>]) -> Result<()> + Send),
    ) -> Result<Vec<usize>> {
        if indexes.is_empty() {
            return Ok(Vec::new());
        }
        let table = &self.decoder.table;
        let versions: Vec<_> = indexes.iter().map(|index| get_version(changes, *index)).collect();
        let mut is_unchanged = vec![false; table.columns.len()];
        let mut cells = Vec::new();
        for version in &versions {
            version.read_cells(&mut cells);
            is_unchanged.iter_mut().zip(&cells).for_each(|(flag, cell)| *flag |= *cell == Cell::Unchanged);
        }
        let column_indexes: Vec<_> = column_indexes.filter(|index| is_unchanged[*index]).collect();
        let columns: Vec<_> = column_indexes.iter().map(|index| table.columns[*index].clone()).collect();
        let keys = versions.iter().map(|version| {
            let key_index = version.origin_index.filter(|_| target.is_some()).unwrap_or(version.key_index);
            (*changes.keys.get_index(key_index as usize).expect("a version's key is listed").0, 0)
        });
        let keys = self.decoder.build_keys(keys, false)?;
        let mut is_found = vec![false; versions.len()];
        let mut handle_batch = |batch: RecordBatch| {
            let found_columns = text::get_columns(&batch);
            let mut cells = Vec::new();
            for row in 0..batch.num_rows() {
                let index: usize = found_columns[0].value(row).parse().expect("a lookup returns each key's index");
                if std::mem::replace(&mut is_found[index], true) {
                    continue;
                }
                versions[index].read_cells(&mut cells);
                for (column_index, values) in column_indexes.iter().zip(&found_columns[1..]) {
                    if cells[*column_index] == Cell::Unchanged {
                        cells[*column_index] =
                            if values.is_null(row) { Cell::Null } else { Cell::Text(values.value(row).as_bytes()) };
                    }
                }
                handler(versions[index], &cells)?;
            }
            Ok(())
        };
        match target {
            None => self.log.look_up_rows(table, &keys, &columns, &mut handle_batch).await?,
            Some(target) => {
                let RowBatch { batch: keys, rejects, .. } = self.decoder.key_converter.convert(keys.into())?;
                if let Some(reject) = rejects.first() {
                    return Err(Error::permanent(format!("cannot load {}", reject.describe())));
                }
                target.look_up_rows(&keys, &columns, &mut handle_batch).await?;
            }
        }
        Ok(indexes.iter().zip(is_found).filter(|(_, is_found)| !is_found).map(|(index, _)| *index).collect())
    }

    /// Discards the versions that do not meet `where`. The source evaluates it, so that it means what it does in a query.
    async fn apply_filter(&self, changes: &mut CompactedChanges<'_>) -> Result<()> {
        let table = &self.decoder.table;
        let is_used = |index: &usize| is_used_by_filter(table.filter.as_ref(), &table.columns[*index].name);
        let column_indexes: Vec<_> = (0..table.columns.len()).filter(|index| *index == 0 || is_used(index)).collect();
        let columns: Vec<_> = column_indexes.iter().map(|index| table.columns[*index].clone()).collect();
        let mut cells = Vec::new();
        let is_complete = |index: &usize| {
            get_version(changes, *index).read_cells(&mut cells);
            column_indexes.iter().all(|index| cells[*index] != Cell::Unchanged)
        };
        let indexes = (0..changes.versions.len()).filter(|index| changes.versions[*index].is_some());
        let (complete, partial): (Vec<_>, Vec<_>) = indexes.partition(is_complete);
        let mut is_kept = vec![false; changes.versions.len()];
        let mut page_bytes = 0;
        let ends_page = |index: &usize| {
            get_version(changes, *index).read_cells(&mut cells);
            let values = column_indexes.iter().filter_map(|index| cells[*index].get_text());
            page_bytes += FILTERED_ROW_OVERHEAD_BYTES + values.map(<[u8]>::len).sum::<usize>();
            let is_full = page_bytes >= FILTERED_BYTES_PER_QUERY;
            page_bytes = if is_full { 0 } else { page_bytes };
            is_full
        };
        let complete_pages = complete.split_inclusive(ends_page).map(|page| (page, false));
        let partial_pages = partial.chunks(FILTERED_PARTIAL_ROWS_PER_QUERY).map(|page| (page, true));
        for (page, is_partial) in Vec::from_iter(complete_pages.chain(partial_pages)) {
            let mut builder = TextBatchBuilder::new(text::build_schema(&columns));
            let mut row_indexes = Vec::new();
            let mut add_row = |version: &Version<'_>, cells: &[Cell<'_>]| {
                column_indexes.iter().for_each(|index| builder.push(cells[*index].get_source_text()));
                builder.end_row();
                row_indexes.push(version.index);
                Ok(())
            };
            if is_partial {
                self.complete_rows(changes, page, column_indexes.iter().copied(), None, &mut add_row).await?;
            } else {
                for version in page.iter().map(|index| get_version(changes, *index)) {
                    version.read_cells(&mut cells);
                    add_row(version, &cells)?;
                }
            }
            let kept_rows = self.log.filter_rows(table, &builder.finish()?).await;
            for row in kept_rows.map_err(|error| error.with_key_context("where", &table.filter))? {
                is_kept[row_indexes[row] as usize] = true;
            }
        }
        changes
            .versions
            .iter_mut()
            .zip(is_kept)
            .filter(|(_, is_kept)| !is_kept)
            .for_each(|(version, _)| *version = None);
        Ok(())
    }
}

fn get_version<'c, 'a>(changes: &'c CompactedChanges<'a>, index: usize) -> &'c Version<'a> {
    changes.versions[index].as_ref().expect("the version has not been discarded")
}

fn check_values_logged(changes: &CompactedChanges<'_>) -> Result<()> {
    match changes.versions.iter().flatten().any(|version| version.origin_index.is_some()) {
        true => {
            Err(Error::new(ErrorKind::IncompleteRead, "a row changed while the table's replica identity was not full"))
        }
        false => Ok(()),
    }
}
