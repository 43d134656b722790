//! Stores runs in etcd. A run is a small header plus compressed, content-addressed parts. The header is written last,
//! so a run of any size is updated atomically, and an unchanged part is not rewritten.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::sync::Arc;

use etcd_client::{DeleteOptions, TxnOp};
use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tailrace_config::RunRequest;
use tailrace_model::{CatalogResponse, Error, Result, RunReport, RunSummary, TableReport, ids};

use super::{FORMAT_VERSION, LeaderClient};
use crate::scheduler::RunRecord;

const TABLES_PER_PAGE: usize = 250;
/// By default etcd limits a request to 1.5 MiB and 128 operations.
const CHUNK_BYTES: usize = 512 << 10;
const OPERATIONS_PER_WRITE: usize = 100;
/// An eighth of etcd's default quota.
const MAX_HISTORY_BYTES: usize = 256 << 20;

#[derive(Serialize, Deserialize)]
struct RunHeader {
    format: u32,
    summary: RunSummary,
    fingerprint: String,
    #[serde(rename = "stamp")]
    attempt_epoch: u64,
    cancelled: bool,
    /// The hash and the stored size of the job, and then of each page of reports.
    parts: Vec<(String, usize)>,
}

impl RunHeader {
    fn parse(bytes: &[u8]) -> Result<Self> {
        let header: serde_json::Value = serde_json::from_slice(bytes)?;
        match &header["format"] {
            format if *format == FORMAT_VERSION => Ok(serde_json::from_value(header)?),
            format => Err(Error::permanent(format!(
                "etcd has a run of format {format}, and this Tailrace supports format {FORMAT_VERSION}; upgrade Tailrace"
            ))),
        }
    }

    fn size_bytes(&self) -> usize {
        self.parts.iter().map(|(_, bytes)| bytes).sum()
    }
}

#[derive(Serialize, Deserialize)]
struct JobPart {
    request: Arc<RunRequest>,
    #[serde(rename = "answers")]
    catalog_responses: Arc<Vec<CatalogResponse>>,
}

pub(crate) struct RunStore {
    leader_client: LeaderClient,
    keep_runs: usize,
    headers: HashMap<String, RunHeader>,
    /// After a failed write, the contents of etcd are unknown until the store is reopened.
    write_error: Option<Error>,
}

impl RunStore {
    pub async fn open(leader_client: LeaderClient, keep_runs: usize) -> Result<Self> {
        let entries = leader_client.list_entries("runs", 1000).await?.into_iter();
        let headers = entries.map(|(run_id, json)| Ok((run_id, RunHeader::parse(&json)?))).collect::<Result<_>>()?;
        Ok(Self { leader_client, keep_runs, headers, write_error: None })
    }

    pub fn check_no_write_error(&self) -> Result<()> {
        self.write_error.clone().map_or(Ok(()), Err)
    }

    fn list_oldest_first(&self) -> Vec<(&String, &RunHeader)> {
        let mut runs = Vec::from_iter(&self.headers);
        runs.sort_unstable_by_key(|&(run_id, header)| (header.attempt_epoch, run_id));
        runs
    }

    pub fn get_fingerprint(&self, run_id: &str) -> Option<&str> {
        self.headers.get(run_id).map(|header| header.fingerprint.as_str())
    }

    /// Returns up to `limit` summaries, newest first.
    pub fn list_summaries(&self, limit: usize) -> Vec<RunSummary> {
        self.list_oldest_first().iter().rev().take(limit).map(|(_, header)| header.summary.clone()).collect()
    }

    /// Returns the runs oldest first.
    pub async fn load_unfinished_runs(&self) -> Result<Vec<RunRecord>> {
        let mut runs = Vec::new();
        for (run_id, _) in self.list_oldest_first().into_iter().filter(|(_, header)| !header.summary.state.is_final()) {
            runs.extend(self.load_run(run_id).await?);
        }
        Ok(runs)
    }

    pub async fn load_run(&self, run_id: &str) -> Result<Option<RunRecord>> {
        let Some(header) = self.headers.get(run_id) else { return Ok(None) };
        let mut parts: HashMap<String, Vec<u8>> = HashMap::new();
        for (key, chunk) in self.leader_client.list_entries(&build_parts_prefix(run_id), 50).await? {
            parts.entry(key.split('/').next().unwrap_or_default().to_owned()).or_default().extend(chunk);
        }
        let mut parts = header.parts.iter().map(|(hash, _)| parts.get(hash).map_or(&[][..], Vec::as_slice));
        let JobPart { request, catalog_responses } = decompress_json(parts.next().unwrap_or_default())?;
        let pages: Vec<Vec<TableReport>> = parts.map(decompress_json).collect::<Result<_>>()?;
        let report = RunReport { summary: header.summary.clone(), tables: pages.into_iter().flatten().collect() };
        let RunHeader { attempt_epoch, cancelled: is_cancelled, .. } = *header;
        Ok(Some(RunRecord { request, catalog_responses, attempt_epoch, is_cancelled, report }))
    }

    pub async fn save_run(&mut self, record: &RunRecord) -> Result<()> {
        self.check_no_write_error()?;
        let result = self.write_run(record).await;
        self.write_error = result.clone().err();
        result
    }

    async fn write_run(&mut self, record: &RunRecord) -> Result<()> {
        let run_id = &record.request.run_id;
        let prefix = self.leader_client.prefix.clone();
        let directory = format!("{prefix}/{}", build_parts_prefix(run_id));
        let old_parts = self.headers.get(run_id).map(|header| header.parts.clone());
        let mut unused_parts = BTreeMap::from_iter(old_parts.unwrap_or_default());
        let job = JobPart { request: record.request.clone(), catalog_responses: record.catalog_responses.clone() };
        let pages = record.report.tables.chunks(TABLES_PER_PAGE).map(serde_json::to_string);
        let mut parts = Vec::new();
        let mut operations: Vec<(usize, TxnOp)> = Vec::new();
        for (part_index, json) in [serde_json::to_string(&job)].into_iter().chain(pages).enumerate() {
            let json = json?;
            let hash = ids::hash_json(&(part_index, &json));
            let size = unused_parts.remove(&hash).unwrap_or_else(|| {
                let mut compressed = Vec::new();
                let mut encoder = GzEncoder::new(json.as_bytes(), Compression::fast());
                encoder.read_to_end(&mut compressed).expect("reading from memory cannot fail");
                for (index, chunk) in compressed.chunks(CHUNK_BYTES).enumerate() {
                    operations.push((chunk.len(), TxnOp::put(format!("{directory}/{hash}/{index:04}"), chunk, None)));
                }
                compressed.len()
            });
            parts.push((hash, size));
        }
        let RunRecord { attempt_epoch, is_cancelled: cancelled, .. } = *record;
        let summary = record.report.summary.clone();
        let fingerprint = record.request.compute_fingerprint();
        let header = RunHeader { format: FORMAT_VERSION, summary, fingerprint, attempt_epoch, cancelled, parts };
        operations.push((0, TxnOp::put(format!("{prefix}/runs/{run_id}"), serde_json::to_vec(&header)?, None)));
        operations.extend(unused_parts.keys().map(|hash| (0, build_prefix_delete(format!("{directory}/{hash}/")))));
        self.headers.insert(run_id.clone(), header);
        for pruned_id in self.select_runs_to_prune(run_id) {
            self.headers.remove(&pruned_id);
            operations.push((0, TxnOp::delete(format!("{prefix}/runs/{pruned_id}"), None)));
            operations.push((0, build_prefix_delete(format!("{prefix}/{}/", build_parts_prefix(&pruned_id)))));
        }
        let mut batch = Vec::new();
        let mut batch_bytes = 0;
        for (bytes, operation) in operations {
            if batch.len() == OPERATIONS_PER_WRITE || batch_bytes > CHUNK_BYTES {
                self.leader_client.commit_transaction(std::mem::take(&mut batch)).await?;
                batch_bytes = 0;
            }
            batch.push(operation);
            batch_bytes += bytes;
        }
        self.leader_client.commit_transaction(batch).await
    }

    /// Returns the oldest finished runs, except `current_run_id`, that exceed `keep_runs` or `MAX_HISTORY_BYTES`.
    fn select_runs_to_prune(&self, current_run_id: &str) -> Vec<String> {
        let mut total_bytes: usize = self.headers.values().map(RunHeader::size_bytes).sum();
        let mut pruned_ids = Vec::new();
        for (run_id, header) in self.list_oldest_first() {
            let is_excess = self.headers.len() - pruned_ids.len() > self.keep_runs || total_bytes > MAX_HISTORY_BYTES;
            if is_excess && run_id != current_run_id && header.summary.state.is_final() {
                total_bytes -= header.size_bytes();
                pruned_ids.push(run_id.clone());
            }
        }
        pruned_ids
    }
}

/// Hashes `run_id`, since slashes in it could make one run's prefix match another run's keys.
fn build_parts_prefix(run_id: &str) -> String {
    format!("parts/{}", ids::hash_json(&run_id))
}

fn build_prefix_delete(prefix: String) -> TxnOp {
    TxnOp::delete(prefix, Some(DeleteOptions::new().with_prefix()))
}

fn decompress_json<T: DeserializeOwned>(compressed: &[u8]) -> Result<T> {
    Ok(serde_json::from_reader(std::io::BufReader::new(GzDecoder::new(compressed)))?)
}
