//! A worker's main loop in a cluster: find the leader, serve it, and reconnect.

use std::time::Duration;

use futures::StreamExt;
use tailrace_model::{Error, ErrorKind, Result};
use tailrace_proto::internal::WorkerMessage;
use tailrace_proto::{AuthenticatedClient, Dialer, to_error};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::{DisconnectReason, DrainFlag, SchedulerChannel, Worker};

/// The timeout for finding or joining the leader. Each expiry is logged.
const LEADER_SEARCH_TIMEOUT: Duration = Duration::from_secs(10);
/// After this long without a leader, a worker releases its snapshots and locks.
const NO_LEADER_TIMEOUT: Duration = Duration::from_mins(10);

impl Worker {
    /// Returns once the worker has drained. Fails if the cluster rejects the worker.
    pub async fn serve_cluster(&mut self, dialer: &Dialer, mut draining: DrainFlag) -> Result<()> {
        let mut last_connected_at = Instant::now();
        loop {
            let leader = tokio::select! {
                leader = dialer.find_leader(LEADER_SEARCH_TIMEOUT) => leader,
                _ = draining.wait_for(|draining| *draining), if self.executors.is_empty() => return Ok(()),
            };
            let result = async { self.serve_leader(leader?, draining.clone()).await }.await;
            let must_reset = match result {
                Err(error) if matches!(error.kind, ErrorKind::Permanent | ErrorKind::Usage) => return Err(error),
                Err(error) => {
                    tracing::warn!("{error}");
                    sleep(Duration::from_millis(200)).await;
                    (*draining.borrow() && error.kind == ErrorKind::Unreachable)
                        || last_connected_at.elapsed() > NO_LEADER_TIMEOUT
                }
                Ok(disconnect_reason) => {
                    tracing::info!("disconnected from the leader");
                    last_connected_at = Instant::now();
                    disconnect_reason == DisconnectReason::Dismissed
                }
            };
            if must_reset {
                self.reset_state().await;
                if *draining.borrow() {
                    return Ok(());
                }
            }
        }
    }

    async fn serve_leader(&mut self, mut client: AuthenticatedClient, draining: DrainFlag) -> Result<DisconnectReason> {
        let (to_scheduler, events) = mpsc::unbounded_channel();
        let (command_sender, from_scheduler) = mpsc::unbounded_channel();
        let relay = async move {
            let events = UnboundedReceiverStream::new(events).map(|message| WorkerMessage::encode_payload(&message));
            // The first command is a heartbeat, after which the lease serves as the timeout.
            let join = async {
                let mut commands = client.internal.join(events).await?.into_inner();
                Ok((commands.message().await?, commands))
            };
            let joined = tokio::time::timeout(LEADER_SEARCH_TIMEOUT, join).await;
            let (mut next_command, mut commands) =
                joined.map_err(|_| Error::transient("the request to join the leader timed out"))?.map_err(to_error)?;
            while let Some(command) = next_command {
                let _ = command_sender.send(command.decode_payload()?);
                next_command = commands.message().await.unwrap_or_default();
            }
            // The worker processes the commands that are still buffered, and then returns.
            drop(command_sender);
            std::future::pending().await
        };
        tracing::info!(id = self.id, "joining the leader");
        tokio::select! {
            biased;
            error = relay => error,
            reason = self.serve_scheduler(SchedulerChannel { to_scheduler, from_scheduler }, draining) => Ok(reason),
        }
    }
}
