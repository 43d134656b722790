//! One target's ledger records. Their keys and contents are the ledger format.
//!
//! `TARGET/links/N` is log entry N, `TARGET/runs/RUN` binds a run id to its job, and `TARGET/receipts/STAGE/SPLIT`
//! records the committed attempt at a split.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_codec::value::TimestampValue;
use tailrace_config::RunRequest;
use tailrace_connector_api::failpoint;
use tailrace_ledger::{LedgerHead, LedgerUpdate, TargetLedgerState};
use tailrace_model::{Error, ErrorKind, Load, LoadOutcome, PartitionOffsets, Result, ids};

use crate::{Stage, StagingStore};

const FORMAT_VERSION: u32 = 1;
/// Number of published loads that an entry's `history` retains.
const MAX_HISTORY_LENGTH: usize = 100;
/// Old entries and split commits are pruned once per this many entries, and this many entries are retained.
const PRUNING_INTERVAL: u64 = 16;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LedgerEntry {
    #[serde(rename = "n")]
    pub sequence: u64,
    #[serde(rename = "memory")]
    pub state: TargetLedgerState,
    /// The oldest first.
    history: Vec<PublishedLoad>,
    /// The sequence number of the newest load evicted from `history`.
    #[serde(rename = "forgotten")]
    last_evicted_sequence: u64,
    /// The name of the stage that this entry publishes, and the steps to apply.
    #[serde(rename = "change")]
    pub stage_steps: Option<(String, Value)>,
    /// The offsets of streams, by `TOPIC_ID/PARTITION`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub offsets: BTreeMap<String, PartitionOffsets>,
}

#[derive(Clone, Serialize, Deserialize)]
struct PublishedLoad {
    #[serde(rename = "n")]
    sequence: u64,
    run_id: String,
    run_started_at: String,
    load_key: String,
    replaced_all: bool,
    outcome: LoadOutcome,
}

#[derive(Serialize, Deserialize)]
pub struct RunRegistration {
    fingerprint: String,
    pub started_at: String,
    /// The sequence number of the newest entry when the run was first registered.
    #[serde(rename = "link")]
    head_sequence: u64,
}

#[derive(Serialize, Deserialize)]
struct VersionedRecord<T> {
    format_version: u32,
    /// A random id that lets a writer distinguish its record from another writer's identical one.
    #[serde(rename = "writer")]
    writer_id: String,
    record: T,
}

impl LedgerEntry {
    /// `run` is `None` for a command that only inspects the target.
    pub fn to_head(&self, load: &Load, run: Option<&RunRegistration>) -> LedgerHead {
        let load_key = load.table.get_load_key();
        let published = self.history.iter().find(|record| record.run_id == load.run_id && record.load_key == load_key);
        let newer_loads = self.history.iter().filter(|record| {
            run.is_some_and(|run| record.sequence > run.head_sequence && record.run_started_at > run.started_at)
        });
        let newer_runs = newer_loads.map(|record| (record.run_id.clone(), record.replaced_all.then(String::new)));
        LedgerHead {
            number: self.sequence,
            state: self.state.clone(),
            published: published.map(|record| record.outcome.clone()),
            newer_runs: newer_runs.collect(),
            is_expired: run.is_some_and(|run| run.head_sequence < self.last_evicted_sequence),
        }
    }

    pub fn build_successor(&self) -> Self {
        Self { sequence: self.sequence + 1, stage_steps: None, ..self.clone() }
    }

    pub fn record_outcome(&mut self, load: &Load, run_started_at: String, outcome: LoadOutcome) {
        self.history.push(PublishedLoad {
            sequence: self.sequence,
            run_id: load.run_id.clone(),
            run_started_at,
            load_key: load.table.get_load_key(),
            replaced_all: load.table.replaces_whole_table(),
            outcome,
        });
        if self.history.len() > MAX_HISTORY_LENGTH {
            self.last_evicted_sequence = self.history.remove(0).sequence;
        }
    }
}

pub struct LedgerLog<'a> {
    pub store: &'a dyn StagingStore,
    pub target_name: String,
    target_id: String,
}

pub fn build_conflict_error() -> Error {
    Error::new(ErrorKind::Conflict, "another load has published to the target since this one was planned")
}

pub async fn read_record<T: DeserializeOwned>(store: &dyn StagingStore, key: &str) -> Result<Option<T>> {
    store.read_record(key).await?.map(|text| parse_record(&text)).transpose()
}

fn parse_record<T: DeserializeOwned>(text: &str) -> Result<T> {
    match serde_json::from_str::<VersionedRecord<serde::de::IgnoredAny>>(text)?.format_version {
        FORMAT_VERSION => Ok(serde_json::from_str::<VersionedRecord<T>>(text)?.record),
        version => Err(Error::permanent(format!(
            "the ledger has format {version}, which this Tailrace does not know; upgrade it"
        ))),
    }
}

/// Returns the sequence number of the entry that `stage` was planned from.
pub fn parse_base_sequence(stage: &str) -> u64 {
    stage.split('_').next().and_then(|sequence| sequence.parse().ok()).unwrap_or(u64::MAX)
}

impl<'a> LedgerLog<'a> {
    pub fn new(store: &'a dyn StagingStore, target_name: String) -> Self {
        Self { store, target_id: ids::hash_json(&target_name), target_name }
    }

    pub fn build_stage(&self, sequence: u64) -> Stage {
        Stage { target_id: self.target_id.clone(), name: format!("{sequence}_"), layout: Value::Null }
    }

    /// Stores `record` unless `key` exists. Returns the stored record, and whether this call created it.
    pub async fn create_record<T: Serialize + DeserializeOwned>(&self, key: &str, record: T) -> Result<(T, bool)> {
        let writer_id = ids::generate_random_hex(8);
        let text = serde_json::to_string(&VersionedRecord { format_version: FORMAT_VERSION, writer_id, record })?;
        let stored = self.store.create_record(key, &text).await?;
        Ok((parse_record(&stored)?, stored == text))
    }

    fn format_entry_key(&self, sequence: u64) -> String {
        format!("{}/links/{sequence:012}", self.target_id)
    }

    async fn list_keys(&self, directory: &str) -> Result<Vec<String>> {
        self.store.list_record_keys(&format!("{}/{directory}", self.target_id)).await
    }

    pub async fn read_head(&self) -> Result<LedgerEntry> {
        let Some(key) = self.list_keys("links").await?.into_iter().max() else { return Ok(LedgerEntry::default()) };
        let head = read_record(self.store, &key).await?;
        head.ok_or_else(|| Error::transient("the ledger was pruned while it was being read"))
    }

    /// Returns the newest entry, after applying any of its steps that are incomplete.
    pub async fn read_and_apply_head(&self) -> Result<LedgerEntry> {
        let head = self.read_head().await?;
        self.apply_entry(&head).await.map(|()| head)
    }

    /// Applies the steps of `entry` if they are incomplete, and discards the stages that can no longer publish.
    pub async fn apply_entry(&self, entry: &LedgerEntry) -> Result<()> {
        let stages = self.store.list_stages(&self.target_id).await?;
        if let Some((stage, steps)) = entry.stage_steps.as_ref().filter(|(stage, _)| stages.contains(stage)) {
            let apply_and_discard = async {
                self.store.apply_steps(steps).await?;
                failpoint::reach("apply.step").await?;
                self.store.discard_stage(&self.target_id, stage).await
            };
            // A concurrent process may have applied the steps first and discarded the stage.
            if let Err(error) = apply_and_discard.await
                && self.store.list_stages(&self.target_id).await?.contains(stage)
            {
                let kind = if error.kind == ErrorKind::Permanent { ErrorKind::Permanent } else { ErrorKind::InDoubt };
                let context = "a load has committed, and the next run finishes moving its rows into the target";
                return Err(error.with_kind(kind).context(context));
            }
        }
        let is_published = |stage: &String| entry.stage_steps.as_ref().is_some_and(|(published, _)| published == stage);
        for stage in stages.iter().filter(|stage| parse_base_sequence(stage) < entry.sequence && !is_published(stage)) {
            log_cleanup_error(self.store.discard_stage(&self.target_id, stage).await);
        }
        Ok(())
    }

    pub async fn register_run(&self, load: &Load) -> Result<RunRegistration> {
        let registration = RunRegistration {
            fingerprint: load.fingerprint.clone(),
            started_at: TimestampValue::now().to_text(),
            head_sequence: self.read_head().await?.sequence,
        };
        let key = format!("{}/runs/{}", self.target_id, ids::hash_json(&load.run_id));
        let (stored, _) = self.create_record(&key, registration).await?;
        if stored.fingerprint != load.fingerprint {
            return Err(RunRequest::run_id_conflict_error(&load.run_id));
        }
        Ok(stored)
    }

    /// Commits `entry`, whose predecessor must have been applied. A duplicate sequence number is a conflict.
    pub async fn append_entry(&self, entry: LedgerEntry) -> Result<LedgerEntry> {
        let key = self.format_entry_key(entry.sequence);
        let (entry, was_created) = self.create_record(&key, entry).await.map_err(|error| match error.kind {
            ErrorKind::Transient | ErrorKind::Unreachable => error.with_kind(ErrorKind::InDoubt),
            _ => error,
        })?;
        // A pruned sequence number can be created again, so the entry must also be the newest. If a later entry did
        // follow this one, this one has already been applied.
        let mark_in_doubt = |error: Error| error.with_kind(ErrorKind::InDoubt);
        if !was_created || self.list_keys("links").await.map_err(mark_in_doubt)?.into_iter().max() != Some(key) {
            return Err(build_conflict_error());
        }
        if entry.sequence.is_multiple_of(PRUNING_INTERVAL) {
            log_cleanup_error(self.prune_records(entry.sequence).await);
        }
        Ok(entry)
    }

    /// Adds the entry of `update`, retrying after a concurrent write. Returns the load's outcome, if it has one.
    pub async fn update_state(
        &self,
        load: &Load,
        registration: &RunRegistration,
        update: LedgerUpdate<'_>,
    ) -> Result<Option<LoadOutcome>> {
        loop {
            let mut entry = self.read_and_apply_head().await?.build_successor();
            let mut head = entry.to_head(load, Some(registration));
            if !head.apply_update(load, &update) {
                return Ok(head.published);
            }
            entry.state = head.state;
            if let LedgerUpdate::Finish(outcome) = update {
                entry.record_outcome(load, registration.started_at.clone(), outcome.clone());
            }
            match self.append_entry(entry).await {
                Ok(entry) => return self.apply_entry(&entry).await.map(|()| head.published),
                Err(error) if error.kind == ErrorKind::Conflict => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Run records are never pruned, or a run id evicted from the history would look new and load again.
    async fn prune_records(&self, sequence: u64) -> Result<()> {
        let mut entry_keys = self.list_keys("links").await?;
        entry_keys.retain(|key| *key < self.format_entry_key(sequence - PRUNING_INTERVAL));
        let mut commit_keys = self.list_keys("receipts").await?;
        commit_keys.retain(|key| key.split('/').nth(2).is_some_and(|stage| parse_base_sequence(stage) < sequence));
        self.store.delete_records([entry_keys, commit_keys].concat()).await
    }
}

/// A cleanup error never fails a load: a later load retries the cleanup.
fn log_cleanup_error(result: Result<()>) {
    if let Err(error) = result {
        tracing::debug!("cleanup failed and is deferred to a later run: {error}");
    }
}
