//! Schema inference and row reading for all file formats.

mod delimited;
mod encode;
mod filter;
mod json;
mod output;
mod parquet;
mod source;
mod text;
mod type_check;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use indexmap::IndexMap;
use output::ReaderOutput;
use serde::{Deserialize, Serialize};
use tailrace_codec::json::UnitVotes;
use tailrace_connector_api::{RowBatchStream, TaskMeter, produce_batches};
use tailrace_model::{
    Column, Compression, DataType, Error, ErrorKind, FileName, Format, Result, TableConfig, TypeFamily,
    normalize_field_name, truncate_text,
};

pub use delimited::DetectedLayout;
pub use delimited::values::{AMBIGUOUS_DATE_TYPE, AMBIGUOUS_NUMBER_TYPE, NAN_TYPE, infer_partition_type};
pub use encode::{FileEncoder, FileSpec};
pub use filter::RowFilter;
pub use output::KeyOverlapPolicy;
pub use source::{ByteSource, FileInfo, PART_PREFIX, SharedSource, get_part_directory, read_chunks, split_path};

/// PostgreSQL's column limit.
const MAX_COLUMNS: usize = 1600;
/// Column limit for a file when `columns` or `select` is set. Equal to Excel's limit.
const MAX_FILE_COLUMNS: usize = 16_384;

/// How to read the selected files. Serialized into [`tailrace_model::plan::SourcePlan::detail`].
#[derive(Default, Serialize, Deserialize)]
pub struct FileReadPlan {
    pub format: Format,
    pub config: TableConfig,
    /// The configured `columns`, or else the existing target's columns.
    pub expected_columns: Vec<Column>,
    /// Directories whose `part-*` files were written by Tailrace.
    pub export_directories: BTreeSet<String>,
    /// Whether the schema was inferred from all rows of all files, rather than from a sample.
    is_full_scan: bool,
    /// Every column that the files may have.
    pub column_names: Vec<String>,
    /// The columns to read: first the output columns, then those that only `where` needs.
    pub read_columns: Vec<ReadColumn>,
    pub output_column_count: usize,
    /// See [`tailrace_model::plan::SourcePlan::unvalidated_columns`].
    pub unchecked_columns: Vec<String>,
    /// Columns whose values come from a file's path, unless the file contains them.
    pub path_columns: Vec<String>,
    pub key_overlap: Option<KeyOverlapPolicy>,
    /// By path: the result of [`FileFormat::detect_layout`].
    pub layouts: BTreeMap<String, DetectedLayout>,
    /// The names of the `read_columns` that occur in at least one sampled file.
    sampled_columns: Vec<String>,
    /// See [`InferredSchema::exact_match_names`].
    exact_match_names: BTreeSet<String>,
    /// Evidence for the time unit of numeric JSON timestamps, by column name.
    unit_votes: BTreeMap<String, UnitVotes>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ReadColumn {
    pub column: Column,
    pub type_origin: TypeOrigin,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum TypeOrigin {
    Configured,
    Target,
    Inferred,
}

/// The rows, or row groups, that start within a byte range of a file.
#[derive(Clone, Serialize, Deserialize)]
pub struct FileRange {
    pub file: FileInfo,
    pub byte_range: Range<u64>,
    /// Values taken from the file's path, each with its index in `read_columns`.
    pub constants: Vec<(usize, String)>,
    /// The file's size when an earlier run loaded it, if it has been appended to since; otherwise 0.
    pub loaded_bytes: u64,
}

impl FileRange {
    pub fn new(file: FileInfo) -> Self {
        Self { byte_range: 0..file.size, file, constants: Vec::new(), loaded_bytes: 0 }
    }
}

/// The columns and size statistics inferred from sampled or fully scanned files.
#[derive(Default)]
pub struct InferredSchema {
    /// Maps a column name to its inferred type, or to `None` if all its values were NULL.
    pub columns: IndexMap<String, Option<DataType>>,
    /// See [`tailrace_model::plan::SourcePlan::unvalidated_columns`].
    pub unchecked_columns: Vec<String>,
    pub row_count: u64,
    /// The size of the sampled rows as text. `stored_bytes` is their size in the files.
    pub text_bytes: u64,
    pub stored_bytes: u64,
    /// The paths of the files that cannot be split.
    pub unsplittable_paths: HashSet<String>,
    pub notes: Vec<String>,
    /// JSON field names that share an object with another name of the same normalized form. They match only exactly.
    exact_match_names: BTreeSet<String>,
    /// Evidence for the time unit of numeric timestamps, by JSON field name.
    unit_votes: BTreeMap<String, UnitVotes>,
    max_columns: usize,
}

/// Returns the index of `name` in `names`. Without an exact match, ignores case, and then also spaces and underscores.
pub fn find_name_index(names: impl IntoIterator<Item: AsRef<str>> + Clone, name: &str) -> Option<usize> {
    let find = |normalize: fn(&str) -> String| {
        let name = normalize(name);
        names.clone().into_iter().position(|other| normalize(other.as_ref()) == name)
    };
    let exact_index = names.clone().into_iter().position(|other| other.as_ref() == name);
    exact_index.or_else(|| find(str::to_lowercase)).or_else(|| find(normalize_field_name))
}

/// Returns the column that matches `name`; see [`find_name_index`].
pub fn find_column<'a>(columns: &'a [Column], name: &str) -> Option<&'a Column> {
    find_name_index(columns.iter().map(|column| &column.name), name).map(|index| &columns[index])
}

/// Applies `rename` to the column `name` of a file.
pub fn rename_column<'a>(config: &'a TableConfig, name: &'a str) -> &'a str {
    let Some(renames) = &config.rename else { return name };
    let find_ignoring_case = || renames.iter().find(|(old, _)| old.to_lowercase() == name.to_lowercase());
    renames.get_key_value(name).or_else(find_ignoring_case).map_or(name, |(_, new)| new.as_str())
}

fn get_scalar_family(data_type: &DataType) -> TypeFamily {
    if data_type.is_array { TypeFamily::Other } else { data_type.get_family() }
}

/// Whether `file` is uncompressed according to its extension, and so can be read from any offset.
pub fn is_splittable(file: &FileInfo) -> bool {
    FileName::parse(&file.path).compression == Compression::None
}

impl FileReadPlan {
    pub fn new(format: Format, config: TableConfig, expected_columns: Vec<Column>, is_full_scan: bool) -> Self {
        Self { format, config, expected_columns, is_full_scan, ..Self::default() }
    }

    /// Copies the parts of `schema` that the readers need. Call after `read_columns` is set.
    pub fn record_inferred_schema(&mut self, schema: &InferredSchema) {
        let inferred_names: Vec<_> = schema.columns.keys().collect();
        for ReadColumn { column, .. } in &self.read_columns {
            if let Some(index) = find_name_index(&inferred_names, &column.name) {
                self.sampled_columns.push(column.name.clone());
                let votes = schema.unit_votes.get(inferred_names[index]);
                self.unit_votes.extend(votes.map(|votes| (column.name.clone(), votes.clone())));
            }
        }
        self.exact_match_names.clone_from(&schema.exact_match_names);
    }

    fn has_explicit_columns(&self) -> bool {
        self.config.columns.is_some() || self.config.select.is_some()
    }

    /// Applies `rename` to a file's column `names`. Fails if the result has duplicates.
    fn rename_columns(&self, names: Vec<String>) -> Result<Vec<String>> {
        if self.config.rename.is_none() {
            return Ok(names);
        }
        let renamed: Vec<_> = names.iter().map(|name| rename_column(&self.config, name).to_owned()).collect();
        let mut unique_names = HashSet::new();
        match renamed.iter().find(|name| !unique_names.insert(*name)) {
            Some(name) => Err(Error::permanent(format!("`rename` gives it two columns named \"{name}\""))),
            None => Ok(renamed),
        }
    }

    /// Whether Tailrace wrote `file`.
    fn is_exported(&self, file: &FileInfo) -> bool {
        get_part_directory(file).is_some_and(|directory| self.export_directories.contains(directory))
    }

    /// Defaults to the empty string for files that Tailrace wrote, where a blank row is a row of NULLs.
    fn get_null_text(&self, file: &FileInfo) -> Option<&str> {
        self.config.null_text.as_deref().or(self.is_exported(file).then_some(""))
    }

    pub fn list_columns(&self) -> Vec<Column> {
        self.read_columns.iter().map(|read_column| read_column.column.clone()).collect()
    }

    /// The error for data that contradicts the sample restarts the load with a full scan, and is permanent after one.
    fn build_sample_mismatch_error(&self, reason: String) -> Error {
        Error::new(if self.is_full_scan { ErrorKind::Permanent } else { ErrorKind::ColumnTooNarrow }, reason)
    }

    /// Fails if the column `name` is not in the plan, unless `columns` or `select` is set.
    fn check_column_known(&self, name: &str) -> Result<()> {
        if self.has_explicit_columns() || find_name_index(&self.column_names, name).is_some() {
            return Ok(());
        }
        Err(self.build_sample_mismatch_error(format!("it has the column \"{name}\", which the first files lack")))
    }

    /// Returns the index in `file_names` of each of `read_columns`, or `None` if the file does not contain it.
    fn resolve_column_indexes(&self, file_names: &[String]) -> Result<Vec<Option<usize>>> {
        file_names.iter().try_for_each(|name| self.check_column_known(name))?;
        let resolve_index = |ReadColumn { column: Column { name, .. }, .. }: &ReadColumn| {
            // A name that exactly matches another column is not a normalized match for this one.
            let can_match = |file_name: &String| file_name == name || !self.column_names.contains(file_name);
            let index = find_name_index(file_names, name).filter(|index| can_match(&file_names[*index]));
            let has_schema = get_format(self.format).has_schema();
            let is_optional = self.path_columns.contains(name) || (has_schema && self.sampled_columns.contains(name));
            if index.is_some() || is_optional {
                return Ok(index);
            }
            let name_list = truncate_text(&file_names.join(", "), 300);
            let reason = format!("it has no column \"{name}\"; its columns are {name_list}");
            Err(if has_schema { self.build_sample_mismatch_error(reason) } else { Error::permanent(reason) })
        };
        self.read_columns.iter().map(resolve_index).collect()
    }
}

impl InferredSchema {
    /// Returns the index in `columns` of each of `file_names`, adding those that no earlier file had.
    fn register_columns(&mut self, file_names: &[String]) -> Result<Vec<usize>> {
        let known_names: Vec<_> = self.columns.keys().cloned().collect();
        let register = |name: &String| {
            let exact_index = self.columns.get_index_of(name).filter(|index| *index < known_names.len());
            match exact_index.or_else(|| find_name_index(&known_names, name)) {
                Some(index) if known_names[index] == *name || !file_names.contains(&known_names[index]) => Ok(index),
                _ => self.register_column(name),
            }
        };
        file_names.iter().map(register).collect()
    }

    fn register_column(&mut self, name: &str) -> Result<usize> {
        if let Some(index) = self.columns.get_index_of(name) {
            return Ok(index);
        }
        if self.columns.len() >= self.max_columns {
            return Err(Error::permanent(format!("it has more than the limit of {} columns", self.max_columns)));
        }
        Ok(self.columns.insert_full(name.to_owned(), None).0)
    }

    /// Widens the type of the column at `index` to also hold values of `type_name`.
    fn merge_type(&mut self, index: usize, type_name: &str) {
        let merged_name = match &self.columns[index] {
            Some(current) if current.name == type_name => return,
            Some(current) => delimited::values::find_common_type(&current.name, type_name),
            None => type_name,
        };
        self.columns[index] = Some(DataType::from_name(merged_name));
    }
}

#[derive(Clone, Copy)]
pub struct ReadContext<'a> {
    pub store: &'a SharedSource,
    pub read_plan: &'a FileReadPlan,
    pub file: &'a FileInfo,
}

/// A file format that can be read. `docs/architecture.md` lists the steps to add one.
#[async_trait]
pub trait FileFormat: Sync {
    /// Adds the file's columns and size to `schema`.
    async fn infer_schema(&self, context: ReadContext<'_>, schema: &mut InferredSchema) -> Result<()>;

    async fn read_range(&self, context: ReadContext<'_>, range: &FileRange, output: &mut ReaderOutput) -> Result<()>;

    /// Runs once for a file that has several splits, so that each split need not detect its dialect again.
    async fn detect_layout(&self, _context: ReadContext<'_>) -> Result<Option<DetectedLayout>> {
        Ok(None)
    }

    /// Whether a file stores its columns' types. Such files of one dataset may also have different columns.
    fn has_schema(&self) -> bool {
        false
    }

    /// Whether a row names its own fields, so that a column can be absent from any number of rows.
    fn has_optional_fields(&self) -> bool {
        false
    }

    /// Whether the values of `column` can be invalid for its type, so that the converter must check them.
    fn needs_value_check(&self, _column: &ReadColumn, _schema: &InferredSchema) -> bool {
        false
    }
}

pub fn get_format(format: Format) -> &'static dyn FileFormat {
    match format {
        Format::Csv => &delimited::CsvFormat,
        Format::Jsonl => &json::JsonLines,
        Format::Parquet => &parquet::Parquet,
    }
}

pub async fn infer_schema(store: &SharedSource, plan: &FileReadPlan, files: &[&FileInfo]) -> Result<InferredSchema> {
    let max_columns = if plan.has_explicit_columns() { MAX_FILE_COLUMNS } else { MAX_COLUMNS };
    let mut schema = InferredSchema { max_columns, ..InferredSchema::default() };
    for file in files {
        let context = ReadContext { store, read_plan: plan, file };
        let result = get_format(plan.format).infer_schema(context, &mut schema).await;
        result.map_err(|error| error.context(&file.path))?;
    }
    Ok(schema)
}

pub fn read_rows(
    store: SharedSource,
    read_plan: FileReadPlan,
    file_ranges: Vec<FileRange>,
    meter: Arc<TaskMeter>,
) -> Result<RowBatchStream> {
    let filter = RowFilter::new(&read_plan)?;
    Ok(produce_batches(async move |sender| {
        let mut output = ReaderOutput::new(sender, &read_plan, filter);
        for range @ FileRange { file, .. } in &file_ranges {
            let context = ReadContext { store: &store, read_plan: &read_plan, file };
            let read = async {
                output.start_range(range);
                get_format(read_plan.format).read_range(context, range, &mut output).await?;
                output.flush().await
            };
            read.await.map_err(|error| error.context(&file.path))?;
        }
        let blank_row_count = output.blank_row_count;
        meter.add_notes((blank_row_count > 0).then(|| format!("{blank_row_count} blank rows were skipped")));
        Ok(())
    }))
}
