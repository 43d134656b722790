//! The transaction that makes rows visible together with their position: a table load's, or those of a stream's batch.

use tailrace_connector_api::{
    Changes, LogChanges, PublishInput, PublishRequest, PublishResult, StreamCommit, failpoint,
};
use tailrace_ledger::OffsetDelta;
use tailrace_model::{Attempt, Error, ErrorKind, LoadPath, Plan, Result};

use super::detail::SinkDetail;
use super::output::{OutputRows, TablePublisher};
use super::send::RowSender;
use super::stream::log_changes::write_log_changes;
use super::transfer::RowTransfer;
use super::{catalog, locks, stream};
use crate::client::Client;
use crate::greenplum::segments::{LARGE_LOAD_BYTES, SegmentLoader};

struct BatchTransaction<'a> {
    client: &'a Client,
    segment_loader: &'a SegmentLoader,
    stream: Option<&'a StreamCommit>,
    attempt: Attempt,
    /// Any of the run's plans, to name the session.
    first_plan: &'a Plan,
    /// The tables that have rows to write, in lock order, each with its index in `results`.
    outputs: Vec<(usize, TablePublisher<'a>, OutputRows<'a>)>,
    /// The tables of a log that have no changes in this batch.
    unchanged_outputs: Vec<(usize, TablePublisher<'a>)>,
    /// The offsets of a stream, by index in `results`.
    offset_deltas: Vec<Vec<OffsetDelta>>,
    results: Vec<Result<PublishResult>>,
    /// Whether each table has a savepoint. Savepoints are slow, so a batch gets them only after a failure.
    has_savepoints: bool,
}

pub async fn publish_outputs(
    client: &Client,
    segment_loader: &SegmentLoader,
    inputs: Vec<PublishRequest<'_>>,
    stream: Option<&StreamCommit>,
    attempt: Attempt,
) -> Result<Vec<Result<PublishResult>>> {
    let needs_detail =
        |input: &PublishRequest| !matches!(&input.input, PublishInput::Changes(changes) if changes.message_count == 0);
    let details = inputs.iter().map(|input| needs_detail(input).then(|| SinkDetail::from_plan(input.plan)).transpose());
    let details: Vec<_> = details.collect::<Result<_>>()?;
    let mut transaction = BatchTransaction {
        client,
        segment_loader,
        stream,
        attempt,
        first_plan: inputs[0].plan,
        outputs: Vec::new(),
        unchanged_outputs: Vec::new(),
        offset_deltas: Vec::new(),
        results: Vec::new(),
        has_savepoints: false,
    };
    for (input, detail) in inputs.into_iter().zip(&details) {
        transaction.add(input, detail.as_ref()).await?;
    }
    // Greenplum does not detect deadlocks between segments, so targets are always locked in name order.
    transaction.outputs.sort_by_key(|(_, publisher, _)| &publisher.detail.target.name);

    while let Err(error) = client.rollback_on_error(transaction.run().await).await {
        match (stream, error.kind) {
            (None, _) => {
                let TablePublisher { plan, detail, .. } = transaction.outputs[0].1;
                return Err(locks::explain_error(client, plan, detail, attempt, error).await);
            }
            (_, ErrorKind::ValueRejected) if transaction.must_roll_back() => break,
            (_, ErrorKind::ValueRejected) if !transaction.has_savepoints => transaction.has_savepoints = true,
            (_, ErrorKind::Busy) => {
                locks::terminate_earlier_attempts(client, transaction.first_plan, attempt).await;
                return Err(error);
            }
            _ => return Err(error),
        }
    }
    for (index, output, _) in &mut transaction.outputs {
        if transaction.results[*index].as_ref().is_err_and(|error| error.kind == ErrorKind::Busy) {
            locks::terminate_earlier_attempts(client, transaction.first_plan, attempt).await;
            transaction.results[*index] = Err(locks::build_lock_wait_error(client, &output.detail.target.name).await);
        }
    }
    Ok(transaction.results)
}

impl<'a> BatchTransaction<'a> {
    /// Does all that must happen outside the transaction, such as choosing the load path.
    async fn add(&mut self, request: PublishRequest<'a>, detail: Option<&'a SinkDetail>) -> Result<()> {
        let Self { client, segment_loader, attempt, .. } = *self;
        let PublishRequest { plan, input } = request;
        let mut result = Ok(PublishResult::default());
        let (deltas, byte_count) = match &input {
            PublishInput::Changes(Changes { deltas, byte_count, .. })
            | PublishInput::Log(LogChanges { deltas, byte_count, .. }) => (deltas.clone(), *byte_count),
            PublishInput::Staged | PublishInput::Stream(_) => (Vec::new(), 0),
        };
        self.offset_deltas.push(deltas);
        if let (Some(detail), PublishInput::Log(LogChanges { chunk_count: 0, .. })) = (detail, &input) {
            self.unchanged_outputs.push((self.results.len(), TablePublisher { client, plan, detail }));
        } else if let Some(detail) = detail {
            let sender = RowSender { client, segment_loader, plan, detail };
            let mut load_path = LoadPath::Copy;
            if let Some(stream) = self.stream {
                let profile =
                    detail.build_load_profile(&plan.load.table, byte_count >= LARGE_LOAD_BYTES && !stream.avoids_ddl);
                result = separate_table_error(segment_loader.choose_load_path(client, profile).await)?.map(
                    |(path, note)| {
                        load_path = path;
                        let mut published = PublishResult::default();
                        published.outcome.notes.extend(note);
                        published
                    },
                );
            }
            let rows = match input {
                PublishInput::Staged => OutputRows::Staged,
                PublishInput::Stream(rows) => {
                    OutputRows::Table(RowTransfer::start(sender, rows, attempt.retry_options).await?.into())
                }
                PublishInput::Changes(changes) => OutputRows::Changes(changes, load_path),
                PublishInput::Log(changes) => OutputRows::Log(changes, load_path),
            };
            if !detail.target.schema_exists {
                catalog::create_schema(client, detail.target.name.schema.as_deref().unwrap_or_default()).await?;
            }
            self.outputs.push((self.results.len(), TablePublisher { client, plan, detail }, rows));
        }
        self.results.push(result);
        Ok(())
    }

    /// Whether a table has failed in a batch that commits all its tables or none.
    fn must_roll_back(&self) -> bool {
        self.stream.is_some_and(|stream| stream.is_atomic) && self.results.iter().any(Result::is_err)
    }

    async fn fail_restarted_tables(&mut self, commit: &StreamCommit) -> Result<()> {
        let changed = self.outputs.iter().map(|(index, output, _)| (*index, output));
        let outputs: Vec<_> =
            changed.chain(self.unchanged_outputs.iter().map(|(index, output)| (*index, output))).collect();
        for index in stream::find_restarted_tables(self.client, &commit.topic_id, &outputs).await? {
            self.results[index] = Err(Error::new(ErrorKind::Conflict, "another run has moved the table's position"));
        }
        Ok(())
    }

    async fn run(&mut self) -> Result<()> {
        let Self { client, segment_loader, .. } = *self;
        let isolation = self.stream.map(|_| self.has_savepoints);
        self.begin_and_lock().await?;

        let mut write_results = Vec::new();
        for (index, output, rows) in &mut self.outputs {
            let sender = RowSender { client, segment_loader, plan: output.plan, detail: output.detail };
            let write = async {
                match rows {
                    OutputRows::Staged => Ok((output.apply_changes(None).await?, Vec::new())),
                    OutputRows::Table(transfer) => Ok((output.apply_changes(Some(transfer)).await?, Vec::new())),
                    OutputRows::Changes(changes, path) => {
                        stream::write_changes(sender, changes, *path, self.has_savepoints).await
                    }
                    OutputRows::Log(changes, path) => {
                        Ok((write_log_changes(sender, changes, *path, self.has_savepoints).await?, Vec::new()))
                    }
                }
            };
            write_results.push(isolate(client, isolation, &mut self.results[*index], write).await?);
        }
        let mut prunable_entries = Vec::new();
        if let Some(commit) = self.stream {
            if self.must_roll_back() {
                return Err(Error::new(ErrorKind::ValueRejected, "a table of the batch has failed"));
            }
            let run_id = &self.first_plan.load.run_id;
            let mut rejects = Vec::new();
            for ((_, output, rows), write_result) in self.outputs.iter_mut().zip(&mut write_results) {
                if let (OutputRows::Changes(changes, _), Some((_, table_rejects))) = (rows, write_result) {
                    rejects.push((&*output, &*changes, std::mem::take(table_rejects)));
                }
            }
            stream::store_rejects(client, commit, run_id, rejects).await?;
            failpoint::reach("batch.before_link").await?;
            let committed = self.offset_deltas.iter().zip(&self.results).filter(|(_, result)| result.is_ok());
            let deltas: Vec<_> = committed.flat_map(|(deltas, _)| deltas).chain(&commit.deltas).collect();
            prunable_entries = stream::offsets::advance_offsets(client, &commit.topic_id, run_id, &deltas).await?;
            failpoint::reach("batch.before_commit").await?;
        } else {
            failpoint::reach("publish.before_commit").await?;
        }

        client.commit().await.map_err(|error| match (error.kind, isolation) {
            // A deferred constraint has rejected a row, which the attempt with savepoints finds.
            (ErrorKind::Permanent, Some(false)) => error.with_kind(ErrorKind::ValueRejected),
            _ => error,
        })?;
        let reached = match self.stream {
            Some(_) => failpoint::reach("batch.after_commit").await,
            None => failpoint::reach("publish.after_commit").await,
        };
        reached.map_err(|error| error.with_kind(ErrorKind::InDoubt))?;
        stream::offsets::prune_entries(client, &prunable_entries).await;
        for ((index, ..), write_result) in self.outputs.iter().zip(write_results) {
            if let (Ok(result), Some((mut published, _))) = (&mut self.results[*index], write_result) {
                published.outcome.notes.append(&mut result.outcome.notes);
                *result = published;
            }
        }
        Ok(())
    }

    async fn begin_and_lock(&mut self) -> Result<()> {
        let client = self.client;
        let is_idle = self.stream.is_none()
            && self.outputs.iter().all(|(_, output, rows)| rows.is_known_empty() && output.is_data_only());
        if self.stream.is_none() && client.has_queue() {
            // The ledger's insert has a long timeout for this role, so a paused earlier attempt must not block it.
            locks::terminate_earlier_attempts(client, self.first_plan, self.attempt).await;
        }
        // A table load saves a round trip by sending this with its lock.
        let mut begin = locks::build_load_begin_sql(client, self.first_plan, self.attempt, !is_idle);
        if let Some(commit) = self.stream {
            client.execute_batch(&std::mem::take(&mut begin)).await?;
            let deletes_rows = |(_, output, rows): &(_, TablePublisher, _)| matches!(rows, OutputRows::Changes(changes, _) if stream::deletes_rows(output.plan, changes));
            if self.outputs.iter().any(deletes_rows) {
                stream::lock_topic(client, &commit.topic_id).await?;
            }
        }
        let isolation = self.stream.map(|_| self.has_savepoints);
        for (index, output, rows) in &mut self.outputs {
            let begin_sql = std::mem::take(&mut begin);
            isolate(client, isolation, &mut self.results[*index], output.lock_target(&begin_sql, rows)).await?;
        }
        if let Some(commit) = self.stream {
            self.fail_restarted_tables(commit).await?;
        }
        if !is_idle {
            client.execute_batch(&client.build_lookup_reset_sql()).await?;
        }
        if self.has_savepoints && !client.is_greenplum {
            client.execute_batch("SET CONSTRAINTS ALL IMMEDIATE").await?;
        }
        Ok(())
    }
}

/// Returns an error that affects only one table as the inner error, and one that affects all as the outer error.
fn separate_table_error<T>(result: Result<T>) -> Result<Result<T>> {
    use ErrorKind::{InDoubt, Transient, Unreachable};
    match result {
        Err(error) if matches!(error.kind, Transient | Unreachable | InDoubt) => Err(error),
        result => Ok(result),
    }
}

/// Runs one table's `step`, unless the table has failed already. `has_savepoints` is `None` if any failure ends the
/// publish. Otherwise a failure goes into `result`, and without a savepoint also returns
/// [`ErrorKind::ValueRejected`], which requests a retry with savepoints.
async fn isolate<T>(
    client: &Client,
    has_savepoints: Option<bool>,
    result: &mut Result<PublishResult>,
    step: impl Future<Output = Result<T>>,
) -> Result<Option<T>> {
    let Some(has_savepoint) = has_savepoints else { return step.await.map(Some) };
    if result.is_err() {
        return Ok(None);
    }
    if has_savepoint {
        client.execute_batch("SAVEPOINT one_table").await?;
    }
    match (separate_table_error(step.await)?, has_savepoint) {
        (Ok(output), false) => Ok(Some(output)),
        (Ok(output), true) => client.execute_batch("RELEASE one_table").await.map(|()| Some(output)),
        (Err(error), false) => {
            if error.kind != ErrorKind::ValueRejected {
                *result = Err(error.clone());
            }
            Err(error.with_kind(ErrorKind::ValueRejected))
        }
        (Err(error), true) => {
            *result = Err(error);
            client.execute_batch("ROLLBACK TO one_table;RELEASE one_table").await.map(|()| None)
        }
    }
}
