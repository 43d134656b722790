//! Files as a source.

mod archive;
mod checkpoint;
mod columns;
mod listing;
mod partitions;
mod selection;
mod unfinished;

use std::sync::Arc;

use async_trait::async_trait;
use listing::Glob;
use selection::{FileSelection, SelectedFile, select_files};
use serde_json::Value;
use tailrace_codec::value::TimestampValue;
use tailrace_connector_api::{PlanContext, RowBatchStream, Session, Source, TaskMeter};
use tailrace_formats::file::{self, FileInfo, FileRange, FileReadPlan, InferredSchema, KeyOverlapPolicy, ReadContext};
use tailrace_model::{
    Column, Error, FileName, Format, LoadMode, MultipleFiles, Result, SourcePlan, SourceSpec, StringList, TableSpec,
    map_join,
};
use tailrace_sql_source::split::choose_split_count;

use crate::sink::find_export_directories;
use crate::store::FileStore;

/// Number of files sampled for schema inference. A retry after a sample mismatch scans all files.
const SAMPLE_FILE_COUNT: usize = 8;

pub struct FileSource {
    pub store: FileStore,
    pub is_read_only: bool,
}

fn build_glob(table: &TableSpec) -> Result<Glob> {
    match &table.source_spec {
        SourceSpec::Files(pattern) => Ok(Glob::new(pattern)),
        _ => Err(Error::usage(format!(
            "the source has files, and `{}` is not a file path; end `from` in an extension such as .csv, or start it with ./",
            table.format_source_name()
        ))),
    }
}

/// Returns the format of `files`. Fails if they have different formats.
fn detect_format(table: &TableSpec, files: &[FileInfo]) -> Result<Format> {
    let get_format = |FileInfo { path, .. }: &FileInfo| {
        let name = FileName::parse(path);
        let format = name.format.or(table.config.format).or(name.extension.map(|_| Format::Csv));
        let message = || format!("the name of {path} does not give its format; set `format` to csv, jsonl or parquet");
        format.ok_or_else(|| Error::permanent(message()))
    };
    let first_format = files.first().map_or(Ok(Format::Csv), get_format)?;
    for file in files {
        if get_format(file)? != first_format {
            let message = format!("{} and {} are in different formats; narrow `from`", files[0].path, file.path);
            return Err(Error::permanent(message));
        }
    }
    Ok(first_format)
}

/// Whether `file` would contain a header or framing bytes even with zero rows.
fn requires_header_or_framing(table: &TableSpec, file: &FileInfo) -> bool {
    let name = FileName::parse(&file.path);
    match name.format.or(table.config.format) {
        _ if !file::is_splittable(file) => true,
        Some(Format::Parquet) => true,
        Some(Format::Jsonl) => false,
        _ => table.config.header.unwrap_or(name.extension != Some("tbl")),
    }
}

/// Under `mode: replace`, fails if a zero-byte file lacks its required header, which indicates a failed export. Spark's
/// zero-byte `part-*` files are empty partitions, and are allowed unless all files are empty.
fn check_not_failed_export(table: &TableSpec, empty_files: &[SelectedFile], all_empty: bool) -> Result<()> {
    let is_empty_partition = |file: &FileInfo| !all_empty && FileName::parse(&file.path).stem.starts_with("part-");
    let is_suspect = |file: &&FileInfo| requires_header_or_framing(table, file) && !is_empty_partition(file);
    let suspect_file = empty_files.iter().map(|selected| &selected.file).find(is_suspect);
    let Some(file) = suspect_file.filter(|_| table.mode == LoadMode::Replace) else { return Ok(()) };
    Err(Error::permanent(format!("{} is empty, as a failed export leaves it", file.path)))
}

/// Divides `file_ranges` into at most `split_count` splits of about equal byte size.
fn plan_splits(file_ranges: Vec<FileRange>, schema: &InferredSchema, split_count: u64) -> Vec<Vec<FileRange>> {
    let total_bytes: u64 = file_ranges.iter().map(|range| range.file.size).sum();
    let bytes_per_split = total_bytes.div_ceil(split_count).max(1);
    let mut splits = vec![Vec::new()];
    let mut remaining_bytes = bytes_per_split;
    for full_range @ FileRange { file, .. } in &file_ranges {
        let can_split = file::is_splittable(file) && !schema.unsplittable_paths.contains(&file.path);
        let mut start = 0;
        while start < file.size {
            if remaining_bytes == 0 {
                splits.push(Vec::new());
                remaining_bytes = bytes_per_split;
            }
            let end = if can_split { file.size.min(start + remaining_bytes) } else { file.size };
            let split = splits.last_mut().expect("`splits` is never empty");
            split.push(FileRange { byte_range: start..end, ..full_range.clone() });
            remaining_bytes = remaining_bytes.saturating_sub(end - start);
            start = end;
        }
    }
    splits
}

impl Session for FileSource {}

#[async_trait]
impl Source for FileSource {
    fn get_server_id(&self) -> String {
        self.store.display_url.to_string()
    }

    async fn plan_read(&mut self, table: &TableSpec, context: PlanContext<'_>) -> Result<SourcePlan> {
        let glob = build_glob(table)?;
        let config = &table.config;
        let PlanContext { target_columns, loaded_columns, disables_sampling, .. } = context;
        let source = table.format_source_name();
        if config.archive.is_some() && self.is_read_only {
            return Err(Error::permanent("`archive` moves files, and the source's connection is `read_only`"));
        }
        let expected_columns = columns::list_expected_columns(table, context);
        let FileSelection { files: mut selected, partitions, checkpoint, overlap, has_matches, mut notes } =
            select_files(&self.store, table, &glob, context, &expected_columns).await?;
        // An empty file selection must not be treated as a table with zero rows.
        let needs_files = table.mode == LoadMode::Replace || table.propagates_deletes() || target_columns.is_empty();
        if selected.is_empty() && needs_files {
            let qualifier = match (has_matches, table.tracks_files()) {
                (false, _) => "",
                (true, true) => "new ",
                (true, false) => "selected ",
            };
            let url = &self.store.display_url;
            let details = map_join(&notes, "", |note| format!("; {note}"));
            return Err(Error::permanent(format!("{source} matches no {qualifier}file in {url}{details}")));
        }
        let empty_files: Vec<_> = selected.extract_if(.., |selected| selected.file.size == 0).collect();
        check_not_failed_export(table, &empty_files, selected.is_empty())?;
        let files: Vec<_> = selected.iter().map(|selected| selected.file.clone()).collect();

        let format = detect_format(table, &files)?;
        let mut read_plan = FileReadPlan::new(format, config.clone(), expected_columns, disables_sampling);
        read_plan.key_overlap = match (config.multiple_files, table.mode) {
            _ if files.len() <= 1 => None,
            (Some(MultipleFiles::Newest), LoadMode::Merge | LoadMode::DeleteInsert) => {
                Some(KeyOverlapPolicy::FirstFileWins)
            }
            (None, LoadMode::DeleteInsert) if config.archive.is_some() => Some(KeyOverlapPolicy::Fail),
            _ => None,
        };
        read_plan.path_columns = partitions.columns.iter().map(|column| column.name.clone()).collect();
        if format == Format::Csv && config.null_text.is_none() {
            read_plan.export_directories = find_export_directories(&self.store, &files).await?;
        }
        let sample_size = if disables_sampling { files.len() } else { files.len().min(SAMPLE_FILE_COUNT) };
        // The last file of a Parquet dataset is the most likely to contain columns that were added later.
        let last_file = files[sample_size..].last().filter(|_| file::get_format(format).has_schema());
        let sampled_files: Vec<_> = files[..sample_size].iter().chain(last_file).collect();
        let store: file::SharedSource = Arc::new(self.store.clone());
        let mut schema = file::infer_schema(&store, &read_plan, &sampled_files).await?;
        if schema.columns.is_empty() && config.columns.is_none() {
            if needs_files {
                let message = format!("{source} has no header or JSON object, or is empty; set `columns` to load it");
                return Err(Error::permanent(message));
            }
            let was_loaded = |column: &&Column| loaded_columns.is_empty() || loaded_columns.contains(&column.name);
            read_plan.config.filter = None;
            read_plan.config.select = None;
            for Column { name, data_type } in read_plan.expected_columns.iter().filter(was_loaded) {
                schema.columns.insert(name.clone(), Some(data_type.clone()));
            }
        }
        let mut plan = columns::resolve_columns(loaded_columns, &mut read_plan, &mut schema, &partitions.columns)?;
        table.check_column_names(&plan.columns)?;
        notes.extend(empty_files.first().map(|empty| format!("empty files were skipped, such as {}", empty.file.path)));
        if let Some(name) = &partitions.omitted_column {
            notes.push(format!("the directory column \"{name}\" is not loaded, since the target lacks it"));
        }
        plan.notes.append(&mut notes);
        let total_bytes: u64 = files.iter().map(|file| file.size).sum();
        let extrapolate = |count: u64| (count as f64 * total_bytes as f64 / schema.stored_bytes.max(1) as f64) as u64;
        plan.expected_rows = extrapolate(schema.row_count);
        plan.expected_bytes = extrapolate(schema.text_bytes);
        let full_ranges = selected.into_iter().map(|SelectedFile { file, original_path, loaded_bytes }| {
            let mut constants = partitions.list_constants(&read_plan, &file.path, &original_path)?;
            constants.extend(config.has_file_column().then(|| (read_plan.output_column_count - 1, original_path)));
            Ok(FileRange { constants, loaded_bytes, ..FileRange::new(file) })
        });
        // Key overlap between files is detected only within a single split.
        let split_count = match read_plan.key_overlap {
            Some(_) => 1,
            None => choose_split_count(table, plan.expected_rows, plan.expected_bytes, false),
        };
        let splits = plan_splits(full_ranges.collect::<Result<_>>()?, &schema, split_count);

        for FileRange { file, byte_range, .. } in splits.iter().flatten() {
            if byte_range.start == 0 && byte_range.end < file.size {
                let read_context = ReadContext { store: &store, read_plan: &read_plan, file };
                let layout = file::get_format(format).detect_layout(read_context).await;
                let layout = layout.map_err(|error| error.context(&file.path))?;
                read_plan.layouts.extend(layout.map(|layout| (file.path.clone(), layout)));
            }
        }
        Ok(SourcePlan {
            key: StringList::as_slice_or_empty(&config.key).to_vec(),
            splits: splits.iter().map(serde_json::to_string).collect::<Result<_, _>>()?,
            checkpoint: table.tracks_files().then(|| serde_json::to_value(checkpoint)).transpose()?,
            snapshot_at: TimestampValue { has_zone: true, ..TimestampValue::now() }.to_text(),
            may_contain_nul: true,
            overlap,
            detail: serde_json::to_string(&read_plan)?,
            ..plan
        })
    }

    async fn read_split(&mut self, plan: &SourcePlan, index: usize, meter: &Arc<TaskMeter>) -> Result<RowBatchStream> {
        let read_plan = serde_json::from_str(&plan.detail)?;
        let file_ranges = serde_json::from_str(&plan.splits[index])?;
        file::read_rows(Arc::new(self.store.clone()), read_plan, file_ranges, meter.clone())
    }

    async fn archive_loaded_files(&mut self, table: &TableSpec, checkpoint: &Value) -> Result<()> {
        archive::archive_files(&self.store, table, checkpoint).await
    }
}
