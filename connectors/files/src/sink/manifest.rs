//! `_manifest.json`, which lists a directory's files. Its format is public and versioned.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow_array::{RecordBatch, new_null_array};
use futures::{StreamExt, TryStreamExt, future, stream};
use serde::{Deserialize, Serialize};
use tailrace_codec::text;
use tailrace_connector_api::{RowBatchStream, produce_batches};
use tailrace_formats::file::{self, FileInfo, FileRange, FileReadPlan, FileSpec, ReadColumn, TypeOrigin};
use tailrace_model::{Column, DataType, Error, ErrorKind, Format, Result, TableConfig, TypeFamily};

use crate::store::FileStore;

pub const FILE_NAME: &str = "_manifest.json";
pub const FORMAT_VERSION: u32 = 1;
const MAX_CONCURRENT_READS: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub format_version: u32,
    pub run_id: String,
    #[serde(flatten)]
    pub file_spec: FileSpec,
    pub rows: u64,
    pub files: Vec<ManifestFile>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ManifestFile {
    /// Relative to the target directory.
    pub path: String,
    pub rows: u64,
    pub bytes: u64,
    /// The file's column count, if columns were added to the target after it was written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub columns: Option<usize>,
}

/// Returns the directories of `files` that contain a Tailrace manifest.
pub async fn find_export_directories(store: &FileStore, files: &[FileInfo]) -> Result<BTreeSet<String>> {
    let directories: BTreeSet<_> = files.iter().filter_map(file::get_part_directory).map(str::to_owned).collect();
    let reads = stream::iter(directories).map(|directory| async move {
        let text = match store.read_text(&format!("{directory}{FILE_NAME}")).await {
            // Other programs also write `part-*` files, and the role may be allowed to read only those.
            Err(error) if error.kind == ErrorKind::Permanent => None,
            text => text?,
        };
        Ok(text.is_some_and(|text| serde_json::from_str::<Manifest>(&text).is_ok()).then_some(directory))
    });
    reads.buffer_unordered(MAX_CONCURRENT_READS).try_filter_map(future::ok).try_collect().await
}

pub async fn read_manifest(store: &FileStore, directory: &str) -> Result<Option<Manifest>> {
    #[derive(Deserialize)]
    struct Versioned {
        format_version: u32,
    }
    let Some(text) = store.read_text(&format!("{directory}/{FILE_NAME}")).await? else { return Ok(None) };
    match serde_json::from_str::<Versioned>(&text) {
        Ok(Versioned { format_version: FORMAT_VERSION }) => Ok(Some(serde_json::from_str(&text)?)),
        _ => Err(Error::permanent(format!(
            "{directory}/{FILE_NAME} has a format that this Tailrace does not know; upgrade it, or choose another directory"
        ))),
    }
}

/// Builds a plan that reads the first `column_count` columns as verbatim text, without type inference.
fn build_read_plan(file_spec: &FileSpec, column_count: usize) -> FileReadPlan {
    let to_raw_column = |column: &Column| match (file_spec.format, column.data_type.get_family()) {
        (Format::Jsonl, TypeFamily::Json) if !column.data_type.is_array => column.clone(),
        _ => Column::new(&column.name, DataType::from_name("text")),
    };
    let columns: Vec<_> = file_spec.columns[..column_count].iter().map(to_raw_column).collect();
    // The header is skipped rather than read, since its names would lose their case.
    let line_breaks: usize = columns.iter().map(|column| column.name.matches('\n').count()).sum();
    let skip_rows = (file_spec.header == Some(true)).then_some(line_breaks + 1);
    let config = TableConfig {
        delimiter: file_spec.delimiter.map(String::from),
        escape: Some(String::new()),
        skip_footer: Some(0),
        header: Some(false),
        skip_rows,
        null_text: Some(String::new()),
        ..TableConfig::default()
    };
    let mut read_plan = FileReadPlan::new(file_spec.format, config, columns.clone(), true);
    read_plan.column_names = columns.iter().map(|column| column.name.clone()).collect();
    read_plan.output_column_count = column_count;
    read_plan.unchecked_columns = read_plan.column_names.clone();
    read_plan.read_columns =
        columns.into_iter().map(|column| ReadColumn { column, type_origin: TypeOrigin::Configured }).collect();
    read_plan
}

/// Reads the rows of the files that the manifest lists.
pub fn scan_files(store: FileStore, directory: String, Manifest { file_spec, files, .. }: Manifest) -> RowBatchStream {
    produce_batches(async move |mut sender| {
        let schema = text::build_schema(&file_spec.columns);
        for manifest_file in files {
            let file = store.find_file(&format!("{directory}/{}", manifest_file.path)).await?;
            // A deleted file is skipped, so its rows are reported as missing.
            let Some(file) = file.filter(|file| file.size > 0) else { continue };
            let read_plan = build_read_plan(&file_spec, manifest_file.columns.unwrap_or(file_spec.columns.len()));
            let ranges = vec![FileRange::new(file)];
            let mut batches = file::read_rows(Arc::new(store.clone()), read_plan, ranges, Arc::default())?;
            while let Some(row_batch) = batches.try_next().await? {
                if let Some(reject) = row_batch.rejects.first() {
                    return Err(Error::permanent(format!("cannot read {}", reject.describe())));
                }
                let mut columns = row_batch.batch.columns().to_vec();
                let nulls = new_null_array(&arrow_schema::DataType::Utf8View, row_batch.batch.num_rows());
                columns.resize(file_spec.columns.len(), nulls);
                sender.send(RecordBatch::try_new(schema.clone(), columns).expect("every column is text")).await;
            }
        }
        Ok(())
    })
}
