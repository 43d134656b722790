//! The coordinator's side of Arrow Flight. A read or a write is a run in which the client is the target or the source.

mod uploads;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arrow_flight::{FlightData, FlightDescriptor, FlightEndpoint, FlightInfo, PutResult, Ticket};
use futures::{Stream, StreamExt, TryStreamExt};
use serde_json::{Map, Value};
use tailrace_config::{Job, RunRequest, from_json_object};
use tailrace_model::{Error, FLIGHT_CONNECTION, KeyScope, Result, RunAction, RunReport, TableConfig, ids, is_path};
use tailrace_proto::flight::{FlightHandler, SplitTicket};
use tailrace_proto::to_json_bytes;
use tonic::{Status, Streaming};
use uploads::Upload;

use crate::Coordinator;
use crate::leader::Leader;

pub use uploads::UploadRegistry;

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A write is aborted, and its temporary file freed, if the client sends nothing for this long.
const WRITE_IDLE_TIMEOUT: Duration = Duration::from_mins(5);
/// The metadata of a write's last message. It marks success, since pyarrow also ends the stream after an exception.
const DONE_METADATA: &str = "done";

trait MessageStream: Stream<Item = Result<FlightData, Status>> + Unpin {}
impl<S: Stream<Item = Result<FlightData, Status>> + Unpin> MessageStream for S {}

/// Parses the descriptor's command. Returns the table config, and separately the values of `extra_keys`.
fn parse_table_config(descriptor: &FlightDescriptor, extra_keys: &[&str]) -> Result<(TableConfig, Map<String, Value>)> {
    let error = |cause| Error::usage(format!("the descriptor's command must be a job entry as a JSON object: {cause}"));
    let mut keys: Map<String, Value> = serde_json::from_slice(&descriptor.cmd).map_err(error)?;
    let extra_keys = extra_keys.iter().filter_map(|key| keys.shift_remove_entry(*key)).collect();
    Ok((from_json_object(&keys)?, extra_keys))
}

fn build_request(config: TableConfig, run_id: String, action: RunAction, adopt: bool) -> Result<RunRequest> {
    let config = TableConfig { mode: Some(config.mode.unwrap_or_default()), ..config };
    let job = Job { name: Some("flight".to_owned()), tables: vec![config], ..Job::default() };
    let mut request = RunRequest { run_id, job, action, adopt, ..RunRequest::default() };
    request.check_no_connection_urls().and_then(|()| request.validate()).map(|_| request)
}

/// Waits for the run to finish. Returns its report if it succeeded, and its error otherwise.
pub async fn wait_for_success(leader: Arc<Leader>, run_id: &str) -> Result<RunReport> {
    let mut report = RunReport::default();
    let updates = leader.watch_run(run_id.to_owned());
    updates.map_ok(|update| report.apply_update(update)).try_collect::<()>().await?;
    if report.summary.state.is_success() {
        return Ok(report);
    }
    let error = report.tables.iter().find_map(|table| table.error.clone()).or(report.summary.error);
    let error = error.unwrap_or_else(|| format!("the run {run_id} was {}", report.summary.state));
    Err(if report.summary.refused { Error::usage(error) } else { Error::permanent(error) })
}

async fn plan_read(leader: Arc<Leader>, descriptor: FlightDescriptor) -> Result<FlightInfo> {
    let (config, _) = parse_table_config(&descriptor, &[])?;
    let run_id = ids::generate_run_id(SystemTime::now());
    if let Some((key, _)) = config.find_key_outside(KeyScope::FlightRead) {
        return Err(Error::usage(format!("`{key}` does not apply to a read")));
    }
    let pattern = config.from.as_deref().filter(|from| !is_path(from)).map(tailrace_model::TablePattern::parse);
    if matches!(pattern, Some(Ok(pattern)) if pattern.has_wildcard()) {
        return Err(Error::usage("a read is of one table, so `from` cannot have a wildcard"));
    }
    let config = TableConfig { target: Some(FLIGHT_CONNECTION.to_owned()), into: Some("client".to_owned()), ..config };
    leader.submit_run(build_request(config, run_id.clone(), RunAction::Stream, false)?).await?;
    let planned = async {
        loop {
            if let Some(endpoints) = leader.lock_state().scheduler.get_read_endpoints(&run_id) {
                return endpoints;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    let (plan, urls) = tokio::select! {
        endpoints = planned => endpoints,
        result = wait_for_success(leader.clone(), &run_id) => {
            return result.and(Err(Error::permanent("the run finished before the client read any rows")));
        }
    };
    let endpoint = |(split, url)| {
        let ticket = Ticket::new(to_json_bytes(&SplitTicket { run_id: run_id.clone(), split }));
        FlightEndpoint::new().with_ticket(ticket).with_location(url)
    };
    let endpoints = (0..plan.source.splits.len()).zip(urls.iter().cycle()).map(endpoint).collect();
    // The worker's Flight sink has encoded the schema.
    let schema = serde_json::from_str::<Vec<u8>>(&plan.target.detail)?.into();
    Ok(FlightInfo { schema, ..FlightInfo::new().with_descriptor(descriptor).with_endpoints(endpoints) })
}

/// Returns the load request, and the ticket with which a worker fetches the uploaded rows.
fn parse_write_request(descriptor: &FlightDescriptor) -> Result<(RunRequest, String)> {
    let (config, extra_keys) = parse_table_config(descriptor, &["run_id", "adopt"])?;
    if let Some((key, _)) = config.find_key_outside(KeyScope::FlightWrite) {
        return Err(Error::usage(format!("`{key}` does not apply to a write")));
    }
    let type_error = || Error::usage("`run_id` is a string, and `adopt` is true or false");
    let run_id = match extra_keys.get("run_id") {
        Some(run_id) => run_id.as_str().ok_or_else(type_error)?.to_owned(),
        None => ids::generate_run_id(SystemTime::now()),
    };
    let adopt = extra_keys.get("adopt").map_or(Some(false), Value::as_bool).ok_or_else(type_error)?;
    let ticket = format!("flight {}", ids::hash_json(&run_id));
    if config.into.is_none() {
        return Err(Error::usage("a write needs `into`, the target table"));
    }
    let config = TableConfig { source: Some(FLIGHT_CONNECTION.to_owned()), query: Some(ticket.clone()), ..config };
    Ok((build_request(config, run_id, RunAction::Load, adopt)?, ticket))
}

async fn receive_message(messages: &mut impl MessageStream, timeout: Duration) -> Result<Option<FlightData>> {
    let Ok(message) = tokio::time::timeout(timeout, messages.next()).await else {
        let timeout = humantime::format_duration(timeout);
        let message = format!("no message came for {timeout}, so no row is loaded; write the table again");
        return Err(Error::permanent(message));
    };
    message.transpose().map_err(|status| Error::usage(format!("the upload was interrupted: {}", status.message())))
}

/// Receives a complete write. Returns its request, its ticket and its rows.
async fn receive_upload(
    uploads: &UploadRegistry,
    mut messages: impl MessageStream,
    timeout: Duration,
) -> Result<(RunRequest, String, Upload)> {
    let first_message = receive_message(&mut messages, timeout).await?.unwrap_or_default();
    let (request, ticket) = parse_write_request(&first_message.flight_descriptor.clone().unwrap_or_default())?;
    let mut upload = uploads.create_upload()?;
    let mut is_complete = false;
    upload.append_message(first_message).await?;
    while let Some(message) = receive_message(&mut messages, timeout).await? {
        is_complete = message.app_metadata == DONE_METADATA;
        upload.append_message(message).await?;
    }
    if !is_complete {
        let message = "the upload may be incomplete, so no row is loaded; end it with write_metadata(b\"done\")";
        return Err(Error::usage(message));
    }
    Ok((request, ticket, upload))
}

#[tonic::async_trait]
impl FlightHandler for Coordinator {
    async fn get_flight_info(&self, descriptor: FlightDescriptor) -> Result<FlightInfo, Status> {
        self.run_as_leader(async |leader| plan_read(leader, descriptor).await).await
    }

    async fn do_put(&self, messages: Streaming<FlightData>) -> Result<PutResult, Status> {
        let load = async |leader: Arc<Leader>| {
            let (request, ticket, upload) = receive_upload(&self.uploads, messages, WRITE_IDLE_TIMEOUT).await?;
            let upload = self.uploads.register_upload(ticket, upload)?;
            let run_id = request.run_id.clone();
            let load_task = tokio::spawn(async move {
                // Keeps the upload alive if the client disconnects, since the load continues.
                let _upload_guard = upload;
                leader.submit_run(request).await?;
                wait_for_success(leader, &run_id).await
            });
            load_task.await.map_err(|error| Error::permanent(error.to_string()))?
        };
        Ok(PutResult { app_metadata: to_json_bytes(&self.run_as_leader(load).await?).into() })
    }
}

#[cfg(test)]
mod tests {
    use futures::stream;

    use super::*;

    #[tokio::test]
    async fn write_times_out_if_client_stalls_at_any_message() {
        let uploads = UploadRegistry::default();
        let timeout = Duration::from_millis(1);
        let descriptor = FlightDescriptor::new_cmd(r#"{"target": "dwh", "into": "raw.orders"}"#);
        let messages =
            [FlightData::new().with_descriptor(descriptor), FlightData::new().with_app_metadata(DONE_METADATA)];
        let take_messages = |count: usize| stream::iter(messages[..count].to_vec()).map(Ok::<FlightData, Status>);
        for count in 0..=messages.len() {
            let result = receive_upload(&uploads, take_messages(count).chain(stream::pending()), timeout).await;
            assert!(result.is_err_and(|error| error.message.starts_with("no message came for 1ms")), "{count}");
        }
        assert!(receive_upload(&uploads, take_messages(messages.len()), timeout).await.is_ok());
    }
}
