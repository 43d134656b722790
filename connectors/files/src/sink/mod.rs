//! A directory as a sink. Files are staged in `_tailrace/TARGET/stages/STAGE/` with no extension, so readers skip them.

mod layout;
mod manifest;
mod memory_budget;

use std::collections::{BTreeSet, HashSet};

use arrow_array::{RecordBatch, new_null_array};
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use layout::{DirectoryContents, FileLayoutDetail};
use manifest::{FORMAT_VERSION, Manifest, ManifestFile};
use memory_budget::WriterMemoryBudget;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tailrace_codec::text;
use tailrace_connector_api::{Reject, RowBatchStream, failpoint};
use tailrace_formats::file::{FileEncoder, PART_PREFIX};
use tailrace_journal::{
    CommitPlan, LayoutRequest, RecordStore, SplitInput, Stage, StagedSplit, StagingStore, TargetLayout, TargetSnapshot,
};
use tailrace_model::{
    Column, Compression, Error, ErrorKind, LoadMode, Plan, Result, TableName, TableSpec, ids, map_join,
    normalize_relative_path,
};

use crate::store::{FileStore, FileUpload};

pub use manifest::find_export_directories;

const METADATA_DIRECTORY: &str = "_tailrace";
const TARGET_FILE_BYTES: usize = 256 << 20;
const MAX_CONCURRENT_MOVES: usize = 8;

/// [`CommitPlan::steps`]. Stored in the ledger, so part of the ledger format.
#[derive(Serialize, Deserialize)]
struct FilePublishSteps {
    /// (staging path, target path) of each data file.
    #[serde(rename = "files")]
    file_moves: Vec<(String, String)>,
    #[serde(rename = "manifest")]
    manifest_move: (String, String),
    #[serde(rename = "replaced")]
    replaced_paths: Vec<String>,
}

fn build_metadata_path(path: &str) -> String {
    format!("{METADATA_DIRECTORY}/{path}")
}

fn generate_staging_path(stage: &Stage) -> String {
    build_metadata_path(&format!("{}/stages/{}/{}", stage.target_id, stage.name, ids::generate_random_hex(8)))
}

/// Returns `batch` with its columns in file order, and NULL for the columns that it lacks.
fn reorder_columns(batch: &RecordBatch, detail: &FileLayoutDetail) -> RecordBatch {
    let build_null_array = || new_null_array(&arrow_schema::DataType::Utf8View, batch.num_rows());
    let get_array = |index: &Option<usize>| index.map_or_else(build_null_array, |index| batch.column(index).clone());
    let columns = detail.batch_indexes.iter().map(get_array);
    RecordBatch::try_new(text::build_schema(&detail.file_spec.columns), columns.collect())
        .expect("`batch_indexes` has an entry for each column")
}

#[async_trait]
impl StagingStore for FileStore {
    fn resolve_target_name(&self, into: &TableName) -> Result<String> {
        let path = into.to_directory_name();
        match normalize_relative_path(&path)?.trim_end_matches('/') {
            directory if directory.is_empty() || directory.split('/').next() == Some(METADATA_DIRECTORY) => {
                Err(Error::usage("`into` must name a subdirectory outside _tailrace"))
            }
            directory => Ok(directory.to_owned()),
        }
    }

    fn validate_table(&self, table: &TableSpec) -> Result<()> {
        match table.mode {
            mode @ (LoadMode::Merge | LoadMode::DeleteInsert) => Err(Error::usage(format!(
                "files cannot be changed, so `mode: {mode}` does not apply; use `replace` or `append`"
            ))),
            _ => table.check_target_options(&[], "a target that is files"),
        }
    }

    async fn inspect_target(&self, table: &TableSpec, _cursor: Option<&String>) -> Result<TargetSnapshot> {
        let directory = self.resolve_target_name(&table.into)?;
        let (manifest, existing_files) =
            futures::try_join!(manifest::read_manifest(self, &directory), self.list_files(&directory, true))?;
        let managed_files = manifest.iter().flat_map(|manifest| &manifest.files);
        let managed_paths: HashSet<_> = managed_files.map(|file| &*file.path).chain([manifest::FILE_NAME]).collect();
        let paths = existing_files.iter().map(|file| file.path[directory.len() + 1..].to_owned());
        let unmanaged_files: Vec<_> = paths.filter(|path| !managed_paths.contains(path.as_str())).collect();
        Ok(TargetSnapshot {
            relation_id: manifest.as_ref().map(|_| 0),
            is_empty: unmanaged_files.is_empty() && manifest.as_ref().is_none_or(|manifest| manifest.rows == 0),
            row_count: manifest.as_ref().map_or(0, |manifest| manifest.rows),
            has_unmanaged_files: !unmanaged_files.is_empty(),
            columns: manifest.as_ref().map(|manifest| manifest.file_spec.columns.clone()).unwrap_or_default(),
            max_cursor_value: None,
            detail: serde_json::to_value(DirectoryContents { manifest, unmanaged_files })?,
        })
    }

    async fn plan_layout(&self, request: LayoutRequest<'_>, snapshot: &TargetSnapshot) -> Result<TargetLayout> {
        layout::plan_layout(self.resolve_target_name(&request.table.into)?, request, snapshot)
    }

    async fn write_split(&self, stage: &Stage, split_index: usize, input: &mut SplitInput<'_>) -> Result<Value> {
        let detail = FileLayoutDetail::deserialize(&stage.layout)?;
        let mut files = Vec::new();
        let budget = WriterMemoryBudget::acquire(detail.file_spec.columns.len());
        loop {
            let path = generate_staging_path(stage);
            let rows_before = input.accepted_row_count();
            let mut encoder = FileEncoder::new(&detail.file_spec, detail.compression, input.plan)?;
            let mut upload = FileUpload::new(self, &path, detail.get_stream_compression(), budget.part_bytes())?;
            while upload.bytes_written < TARGET_FILE_BYTES {
                let encode = |batch| encoder.encode_batch(reorder_columns(&batch, &detail), budget.row_group_bytes());
                let next = input.encode_next_batch(encode).await;
                let Some(bytes) = upload.abort_on_error(next.and_then(Option::transpose)).await? else { break };
                upload.write(&bytes).await?;
            }
            let is_last = upload.bytes_written < TARGET_FILE_BYTES;
            let row_count = input.accepted_row_count() - rows_before;
            // An empty target gets one file with zero rows, from which readers get the columns.
            if row_count > 0 || (split_index == 0 && files.is_empty() && detail.retained_files.is_empty()) {
                let final_bytes = upload.abort_on_error(encoder.finish()).await?;
                upload.write(&final_bytes).await?;
                input.meter().record_rows(0, upload.bytes_written);
                upload.finish().await?;
                let staged_file =
                    self.find_file(&path).await?.ok_or_else(|| Error::transient("a staged file no longer exists"))?;
                files.push(ManifestFile { path, rows: row_count, bytes: staged_file.size, columns: None });
            }
            if is_last {
                return Ok(serde_json::to_value(files)?);
            }
        }
    }

    async fn save_rejects(&self, stage: &Stage, plan: &Plan, rejects: Vec<Reject>) -> Result<()> {
        let target = plan.load.table.into.to_directory_name();
        let run_id = &plan.load.run_id;
        let lines = map_join(rejects, "", |Reject { row, column, reason, .. }| {
            let row = serde_json::from_str::<Value>(&row).unwrap_or_default();
            let line = json!({"target": target, "run_id": run_id, "column_name": column, "reason": reason, "row": row});
            format!("{line}\n")
        });
        let key = format!("{}/rejects/{}", stage.target_id, ids::generate_random_hex(8));
        self.create_record(&key, &lines).await.map(drop)
    }

    async fn prepare_commit(
        &self,
        stage: &Stage,
        plan: &Plan,
        splits: &[StagedSplit],
        _: Option<&arrow_array::RecordBatch>,
    ) -> Result<CommitPlan> {
        let detail = FileLayoutDetail::deserialize(&stage.layout)?;
        let stage_directory = build_metadata_path(&format!("{}/stages/{}", stage.target_id, stage.name));
        let staged_files = self.list_files(&stage_directory, false).await?;
        let staged_files: HashSet<_> = staged_files.into_iter().map(|file| (file.path, file.size)).collect();
        let build_target_path = |name: &str| format!("{}/{name}", detail.directory);
        let extension = match detail.get_stream_compression() {
            Compression::Gzip => format!("{}.gz", detail.file_spec.format),
            Compression::Zstd => format!("{}.zst", detail.file_spec.format),
            Compression::None | Compression::Snappy => detail.file_spec.format.to_string(),
        };
        let mut files = detail.retained_files.clone();
        let mut file_moves = Vec::new();
        for (split, staged) in splits.iter().enumerate() {
            for (file_index, file) in Vec::<ManifestFile>::deserialize(&staged.locations)?.into_iter().enumerate() {
                if !staged_files.contains(&(file.path.clone(), file.bytes)) {
                    let message = "a staged file is missing, or its size differs from the committed split's";
                    return Err(Error::new(ErrorKind::Conflict, message));
                }
                let path = format!("{PART_PREFIX}{}-{split:05}-{file_index:03}.{extension}", plan.plan_id);
                file_moves.push((file.path.clone(), build_target_path(&path)));
                files.push(ManifestFile { path, ..file });
            }
        }
        let rows = files.iter().map(|file| file.rows).sum();
        let run_id = plan.load.run_id.clone();
        let manifest = Manifest { format_version: FORMAT_VERSION, run_id, file_spec: detail.file_spec, rows, files };
        let manifest_move = (generate_staging_path(stage), build_target_path(manifest::FILE_NAME));
        let replaced_paths = detail.replaced_paths.iter().map(|path| build_target_path(path)).collect();
        let steps = FilePublishSteps { file_moves, manifest_move, replaced_paths };
        // The second copy keeps the stage non-empty, which marks the load as unfinished, until it is discarded.
        for path in [&steps.manifest_move.0, &generate_staging_path(stage)] {
            self.create_if_absent(path, serde_json::to_string_pretty(&manifest)? + "\n").await?;
        }
        let rows_before = detail.rows_before;
        let rows_written = splits.iter().map(|split| split.commit.rows).sum();
        let rows_deleted = rows_before + rows_written - rows;
        Ok(CommitPlan { steps: serde_json::to_value(steps)?, relation_id: 0, rows_before, rows_written, rows_deleted })
    }

    /// A file that is no longer in staging has been moved already.
    async fn apply_steps(&self, steps: &Value) -> Result<()> {
        let FilePublishSteps { file_moves, manifest_move, replaced_paths } = FilePublishSteps::deserialize(steps)?;
        let moves = stream::iter(file_moves).map(async |(from, to)| self.rename_file(&from, &to).await);
        moves.buffer_unordered(MAX_CONCURRENT_MOVES).try_collect::<Vec<_>>().await?;
        failpoint::reach("apply.step").await?;
        self.rename_file(&manifest_move.0, &manifest_move.1).await?;
        failpoint::reach("apply.step").await?;
        self.delete_files(replaced_paths).await
    }

    /// On a local disk, a killed writer leaves a temporary file, which object_store neither lists nor deletes.
    async fn list_stages(&self, target: &str) -> Result<Vec<String>> {
        let directory = format!("{target}/stages");
        let paths = self.list_record_keys(&directory).await?;
        let mut stages = BTreeSet::from_iter(paths.iter().filter_map(|path| Some(path.split('/').nth(2)?.to_owned())));
        let local_directory = self.local_root.as_ref().map(|root| root.join(build_metadata_path(&directory)));
        if let Some(Ok(entries)) = local_directory.map(std::fs::read_dir) {
            stages.extend(entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()));
        }
        Ok(stages.into_iter().collect())
    }

    async fn discard_stage(&self, target: &str, stage: &str) -> Result<()> {
        let directory = format!("{target}/stages/{stage}");
        self.delete_records(self.list_record_keys(&directory).await?).await?;
        if let Some(root) = &self.local_root {
            // The directory is normally removed with its last file. If removal fails, the next load retries.
            let _ = std::fs::remove_dir_all(root.join(build_metadata_path(&directory)));
        }
        Ok(())
    }

    async fn scan_target(&self, table: &TableSpec, snapshot: &TargetSnapshot) -> Result<(Vec<Column>, RowBatchStream)> {
        let contents = DirectoryContents::deserialize(&snapshot.detail)?;
        let manifest = contents.manifest.expect("a target that exists has a manifest");
        let directory = self.resolve_target_name(&table.into)?;
        Ok((manifest.file_spec.columns.clone(), manifest::scan_files(self.clone(), directory, manifest)))
    }
}

/// The ledger's records are small files under `_tailrace/`.
#[async_trait]
impl RecordStore for FileStore {
    async fn create_record(&self, key: &str, text: &str) -> Result<String> {
        if self.create_if_absent(&build_metadata_path(key), text.to_owned()).await? {
            return Ok(text.to_owned());
        }
        // A store also rejects the write while a concurrent write is in progress, and that write may still fail.
        let existing = self.read_record(key).await?;
        existing.ok_or_else(|| Error::transient("cannot create a ledger record: a concurrent write is in progress"))
    }

    async fn read_record(&self, key: &str) -> Result<Option<String>> {
        self.read_text(&build_metadata_path(key)).await
    }

    async fn list_record_keys(&self, prefix: &str) -> Result<Vec<String>> {
        let files = self.list_files(&build_metadata_path(prefix), true).await?;
        Ok(files.iter().map(|file| file.path[METADATA_DIRECTORY.len() + 1..].to_owned()).collect())
    }

    async fn delete_records(&self, keys: Vec<String>) -> Result<()> {
        self.delete_files(keys.iter().map(|key| build_metadata_path(key)).collect::<Vec<_>>()).await
    }
}
