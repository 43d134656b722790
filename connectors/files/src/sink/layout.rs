//! Plans how a load's files are written, and checks that they are compatible with the existing files.

use serde::{Deserialize, Serialize};
use tailrace_formats::file::FileSpec;
use tailrace_journal::{LayoutRequest, TargetLayout, TargetSnapshot};
use tailrace_model::{Column, Compression, Error, FileName, Format, Result, SourceSpec};

use super::manifest::{self, Manifest, ManifestFile};

/// [`TargetSnapshot::detail`].
#[derive(Serialize, Deserialize)]
pub struct DirectoryContents {
    pub manifest: Option<Manifest>,
    /// The files that the manifest does not list, as paths relative to the directory.
    pub unmanaged_files: Vec<String>,
}

/// [`TargetLayout::detail`].
#[derive(Default, Serialize, Deserialize)]
pub struct FileLayoutDetail {
    pub directory: String,
    pub file_spec: FileSpec,
    pub compression: Compression,
    /// For each column of `file_spec`, its index in the input batches, or `None` if they lack it.
    pub batch_indexes: Vec<Option<usize>>,
    pub retained_files: Vec<ManifestFile>,
    /// Relative to `directory`.
    pub replaced_paths: Vec<String>,
    pub rows_before: u64,
}

impl FileLayoutDetail {
    /// Returns the compression applied to the whole file. Parquet compresses internally instead.
    pub fn get_stream_compression(&self) -> Compression {
        if self.file_spec.format == Format::Parquet { Compression::None } else { self.compression }
    }
}

pub fn plan_layout(directory: String, request: LayoutRequest<'_>, snapshot: &TargetSnapshot) -> Result<TargetLayout> {
    let LayoutRequest { table, source, columns, truncates, .. } = request;
    if source.overlap.may_be_stale() && !truncates && !snapshot.is_empty {
        return Err(Error::permanent(
            "rows that were appended to files cannot be matched to the source's; reload them with --full-refresh",
        ));
    }
    let DirectoryContents { manifest, unmanaged_files } = DirectoryContents::deserialize(&snapshot.detail)?;
    let config = &table.config;
    let file_name = FileName::parse(&directory);
    let format = config.format.or(file_name.format).unwrap_or_default();
    let default_compression = if format == Format::Parquet { Compression::Snappy } else { file_name.compression };
    let compression = config.compression.unwrap_or(default_compression);
    // If the source is also files, `delimiter` and `header` apply to the source.
    let has_file_source = matches!(table.source_spec, SourceSpec::Files(_));
    let delimiter = config.delimiter.as_deref().filter(|_| !has_file_source);
    let has_header = has_file_source || config.header.unwrap_or(true);
    if compression == Compression::Snappy && format != Format::Parquet {
        return Err(Error::usage("`compression: snappy` is for Parquet; text takes gzip or zstd"));
    }
    let delimiter = match delimiter.unwrap_or(",").as_bytes() {
        [byte] if !b"\"\r\n".contains(byte) => char::from(*byte),
        _ => return Err(Error::usage("for writing, `delimiter` must be one ASCII character")),
    };
    let is_csv = format == Format::Csv;
    let header = is_csv.then_some(has_header);
    let file_spec = FileSpec { format, delimiter: is_csv.then_some(delimiter), header, columns: columns.clone() };
    let rows_before = manifest.as_ref().map_or(0, |manifest| manifest.rows);
    let mut detail = FileLayoutDetail { file_spec, compression, rows_before, ..Default::default() };
    if truncates {
        let manifest_suffix = format!("/{}", manifest::FILE_NAME);
        if let Some(nested_manifest) = unmanaged_files.iter().find(|path| path.ends_with(&manifest_suffix)) {
            return Err(Error::permanent(format!(
                "replacing {directory} would delete another target, {directory}/{nested_manifest}; choose another `into`"
            )));
        }
        let managed_files = manifest.into_iter().flat_map(|manifest| manifest.files);
        detail.replaced_paths = managed_files.map(|file| file.path).chain(unmanaged_files).collect();
    } else if let Some(Manifest { file_spec: existing_spec, files, .. }) = manifest {
        detail.file_spec.columns = merge_columns(&existing_spec, &detail.file_spec)?;
        let previous_count = Some(existing_spec.columns.len()).filter(|count| *count < detail.file_spec.columns.len());
        let retained = files.into_iter().map(|file| ManifestFile { columns: file.columns.or(previous_count), ..file });
        detail.retained_files = retained.collect();
    }
    let file_columns = &detail.file_spec.columns;
    let find_batch_index = |column: &Column| columns.iter().position(|other| other.name == column.name);
    detail.batch_indexes = file_columns.iter().map(find_batch_index).collect();
    detail.directory = directory;
    let find_file_column = |name: &str| file_columns.iter().find(|column| column.name == name);
    let columns = columns.iter().map(|column| find_file_column(&column.name).unwrap_or(column).clone()).collect();
    Ok(TargetLayout { columns, ddl: Vec::new(), notes: Vec::new(), detail: serde_json::to_value(detail)? })
}

/// Returns the existing columns followed by the added ones. Fails if the formats or types are incompatible.
fn merge_columns(existing_spec: &FileSpec, requested_spec: &FileSpec) -> Result<Vec<Column>> {
    let get_dialect = |spec: &FileSpec| (spec.format, spec.delimiter, spec.header);
    if get_dialect(existing_spec) != get_dialect(requested_spec) {
        return Err(Error::permanent(
            "the directory's files have another `format`, `delimiter` or `header`; replace them, or choose another `into`",
        ));
    }
    let mut columns = existing_spec.columns.clone();
    for Column { name, data_type } in &requested_spec.columns {
        match existing_spec.columns.iter().find(|column| column.name == *name).map(|column| &column.data_type) {
            Some(existing) if existing.can_represent(data_type) && existing.is_text() == data_type.is_text() => {}
            Some(existing) => {
                return Err(Error::permanent(format!(
                    "\"{name}\" is now {data_type}, and {existing} in the directory's files; set that type in `columns`, or replace them"
                )));
            }
            None => columns.push(Column::new(name, data_type.clone())),
        }
    }
    Ok(columns)
}
