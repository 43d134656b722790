//! A cluster client that retries its calls across leader failovers.

use std::time::Duration;

use tailrace_model::{ErrorKind, Result, RunReport, RunUpdate};
use tailrace_proto::{AuthenticatedClient, Dialer, RunId, SubmitRequest, to_error};
use tokio::time::timeout;
use tonic::{Code, Response, Status};

use crate::args::GlobalArgs;
use crate::progress::print_message;

const INITIAL_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Once a run has started, the client waits long enough for every coordinator to restart.
const RECONNECT_TIMEOUT: Duration = Duration::from_mins(10);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A leader sends several updates per second, so no update for this long means that it is paused or unreachable.
const UPDATE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CALL_ATTEMPTS: u32 = 5;

#[derive(Clone)]
pub struct ClusterClient {
    dialer: Dialer,
    leader: Option<AuthenticatedClient>,
    connect_timeout: Duration,
    /// Resubmitted if the cluster no longer has the run, for example after etcd is wiped.
    pub submission: Option<SubmitRequest>,
}

impl ClusterClient {
    pub fn new(global: &GlobalArgs) -> Result<Self> {
        let dialer = global.build_dialer()?;
        Ok(Self { dialer, leader: None, connect_timeout: INITIAL_CONNECT_TIMEOUT, submission: None })
    }

    /// Every call is idempotent, so an interrupted call is retried on the next leader.
    pub async fn call_leader<T>(
        &mut self,
        call: impl AsyncFn(&mut AuthenticatedClient) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        let mut attempt_count = 0;
        loop {
            let mut leader = match self.leader.take() {
                Some(leader) => leader,
                None => self.dialer.find_leader(self.connect_timeout).await?,
            };
            attempt_count += 1;
            let response = timeout(CALL_TIMEOUT, call(&mut leader)).await;
            let response = response.unwrap_or_else(|_| Err(Status::unavailable("the coordinator did not answer")));
            match response.map_err(to_error) {
                Err(error) if error.kind == ErrorKind::Transient && attempt_count < MAX_CALL_ATTEMPTS => {}
                response => {
                    self.leader = Some(leader);
                    return response.map(Response::into_inner);
                }
            }
        }
    }

    pub async fn cancel_run(&mut self, run_id: &str) -> Result<()> {
        let run = RunId { run_id: run_id.to_owned() };
        self.call_leader(async |leader| leader.coordinator.cancel(run.clone()).await).await.map(drop)
    }

    pub async fn get_report(&mut self, run_id: &str) -> Result<RunReport> {
        let mut report = RunReport::default();
        self.watch_run(run_id, |update| report.apply_update(update), false).await.map(|()| report)
    }

    /// Returns after the run's final update if `wait` is `true`, and otherwise after the first update.
    pub async fn watch_run(&mut self, run_id: &str, mut on_update: impl FnMut(RunUpdate), wait: bool) -> Result<()> {
        let run = RunId { run_id: run_id.to_owned() };
        let submission = self.submission.clone();
        let open_stream = async |leader: &mut AuthenticatedClient| {
            let response = leader.coordinator.watch(run.clone()).await;
            let is_missing = response.as_ref().is_err_and(|status| status.code() == Code::NotFound);
            let Some(submission) = submission.as_ref().filter(|_| is_missing) else { return response };
            leader.coordinator.submit(submission.clone()).await?;
            leader.coordinator.watch(run.clone()).await
        };
        loop {
            let mut stream = self.call_leader(&open_stream).await?;
            self.connect_timeout = RECONNECT_TIMEOUT;
            while let Some(update) = parse_update(timeout(UPDATE_TIMEOUT, stream.message()).await.unwrap_or(Ok(None)))?
            {
                let is_last = !wait || update.summary.is_final();
                on_update(update);
                if is_last {
                    return Ok(());
                }
            }
            print_message("lost the coordinator; reconnecting");
            self.leader = None;
        }
    }
}

/// Returns `None` if the leader is lost, and fails on a non-transient error, which any other leader would repeat.
fn parse_update(message: Result<Option<tailrace_proto::RunUpdate>, Status>) -> Result<Option<RunUpdate>> {
    match message.map_err(to_error) {
        Err(error) if error.kind == ErrorKind::Transient => Ok(None),
        message => Ok(message?.map(RunUpdate::from)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn watch_reconnects_only_after_transient_error_or_end_of_stream() {
        assert_eq!(parse_update(Ok(Some(RunUpdate::default().into()))), Ok(Some(RunUpdate::default())));
        assert_eq!(parse_update(Ok(None)), Ok(None));
        assert_eq!(parse_update(Err(Status::unavailable("not the leader"))), Ok(None));
        assert_eq!(parse_update(Err(Status::failed_precondition("damaged"))).unwrap_err().message, "damaged");
    }
}
