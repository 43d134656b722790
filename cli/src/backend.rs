//! Where a run executes: in this process or on a cluster. Both use the same scheduler and workers.

use std::sync::Arc;

use futures::TryStreamExt;
use tailrace_coordinator::Leader;
use tailrace_model::{Error, Result, RunReport, is_url};
use tailrace_proto::SubmitRequest;
use tailrace_worker::SchedulerChannel;
use tokio::sync::{mpsc, watch};

use crate::args::{GlobalArgs, WorkArgs};
use crate::cluster::ClusterClient;
use crate::progress::{ProgressDisplay, print_message};
use crate::{commands, connectors, files};

#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "a command creates only one Backend")]
pub enum Backend {
    Local(Arc<Leader>),
    Cluster(ClusterClient),
}

impl Backend {
    pub async fn start_locally(global: &GlobalArgs, args: &WorkArgs, submission: &SubmitRequest) -> Result<Self> {
        let mut connections = files::load_connections(global.connections.as_deref())?;
        let mut request = submission.parse()?;
        for url in request.job.connections_mut().filter(|connection| is_url(connection)) {
            *url = connections.add_url(url)?;
        }
        let mut worker = connectors::build_worker("local".to_owned(), connections, args, None, Default::default())?;
        let (to_scheduler, mut events) = mpsc::unbounded_channel();
        let (commands, from_scheduler) = mpsc::unbounded_channel();
        let channel = SchedulerChannel { to_scheduler, from_scheduler };
        tokio::spawn(async move { worker.serve_scheduler(channel, watch::channel(false).1).await });
        let leader = Arc::new(Leader::new_local());
        let task_leader = leader.clone();
        let worker_key = leader.register_worker(commands);
        leader.handle_event(worker_key, events.recv().await.expect("a worker's first message is Hello"));
        tokio::spawn(async move {
            let relay_events = async {
                while let Some(message) = events.recv().await {
                    task_leader.handle_event(worker_key, message);
                }
            };
            tokio::join!(relay_events, task_leader.run_scheduler_loop())
        });
        leader.submit_run(request).await.map(|()| Self::Local(leader))
    }

    pub async fn start_on_cluster(global: &GlobalArgs, submission: &SubmitRequest) -> Result<Self> {
        // Validated on the client, so that a URL with a password is never sent.
        submission.parse()?.check_no_connection_urls()?;
        let mut cluster = ClusterClient::new(global)?;
        cluster.call_leader(async |leader| leader.coordinator.submit(submission.clone()).await).await?;
        cluster.submission = Some(submission.clone());
        Ok(Self::Cluster(cluster))
    }

    /// Waits for the run to finish. The first Ctrl-C cancels it, and the second stops waiting.
    pub async fn wait_for_run(mut self, run_id: &str, mut progress: ProgressDisplay) -> Result<RunReport> {
        let mut interrupts = commands::listen_for_stop_signals();
        let mut canceller = self.clone();
        let interrupted = async {
            interrupts.recv().await;
            print_message("cancelling; interrupt again to stop waiting");
            tokio::select! { Err(error) = canceller.cancel_run(run_id) => return error, _ = interrupts.recv() => {} }
            let message = format!("stopped waiting for the run {run_id}; run that id again to determine the outcome");
            Error::permanent(message)
        };
        tokio::select! {
            result = self.watch_run(run_id, &mut progress) => result.map(|()| progress.report),
            error = interrupted => Err(error),
        }
    }

    async fn cancel_run(&mut self, run_id: &str) -> Result<()> {
        match self {
            Self::Local(leader) => leader.cancel_run(run_id).await.map(drop),
            Self::Cluster(cluster) => cluster.cancel_run(run_id).await,
        }
    }

    async fn watch_run(&mut self, run_id: &str, progress: &mut ProgressDisplay) -> Result<()> {
        let on_update = |update| progress.show_update(update);
        match self {
            Self::Local(leader) => leader.clone().watch_run(run_id.to_owned()).map_ok(on_update).try_collect().await,
            Self::Cluster(cluster) => cluster.watch_run(run_id, on_update, true).await,
        }
    }
}
