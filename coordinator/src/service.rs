//! A coordinator: it takes part in leader election and, while it is the leader, serves clients and workers over gRPC.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tailrace_model::{
    ClusterOverview, Error, ErrorKind, PROTOCOL_VERSION, ProcessMetrics, Result, RunReport, ToScheduler, ToWorker,
    WorkerHello,
};
use tailrace_proto::internal::{FetchUploadRequest, ReadSplitRequest, ReadSplitResponse, UploadChunk, WorkerMessage};
use tailrace_proto::{Empty, ListRunsRequest, ListRunsResponse, ListWorkersResponse, RunId, SubmitRequest, to_status};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::etcd::{EtcdConfig, LeaderClient, Lease, RunStore};
use crate::flight::{self, UploadRegistry};
use crate::leader::{CommandSender, Leader};

const OVERVIEW_RUN_LIMIT: usize = 50;

type RpcResult<T> = Result<Response<T>, Status>;
type ReplyStream<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub struct Coordinator {
    etcd: Arc<EtcdConfig>,
    term: watch::Sender<Option<LeaderTerm>>,
    etcd_writes: Arc<AtomicU64>,
    pub(crate) uploads: Arc<UploadRegistry>,
}

impl Coordinator {
    pub fn new(etcd: EtcdConfig) -> Self {
        Self { etcd: etcd.into(), term: Default::default(), etcd_writes: Arc::default(), uploads: Arc::default() }
    }

    /// Campaigns for leadership repeatedly until `stop` resolves. Fails only if a record in etcd cannot be parsed.
    pub async fn run_election_loop(&self, address: &str, stop: impl Future<Output = ()>) -> Result<()> {
        let mut stop = std::pin::pin!(stop);
        loop {
            let mut candidate_lease = None;
            let term = async {
                let lease = candidate_lease.insert(self.etcd.acquire_candidate_lease().await?);
                // The lease is polled first, so that a leader that was paused past its expiry does no further work.
                tokio::select! { biased; lease_error = lease.keep_alive() => Err(lease_error), result = self.run_term(lease, address) => result }
            };
            let result: Result<()> = tokio::select! { result = term => result, () = &mut stop => Ok(()) };
            self.term.send_replace(None);
            if let Some(lease) = candidate_lease {
                lease.revoke().await;
            }
            match result {
                Err(error) if error.kind == ErrorKind::Transient => tracing::warn!("not leading: {error}"),
                result => return result,
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    async fn run_term(&self, lease: &Lease, address: &str) -> Result<()> {
        let leader_client = self.etcd.campaign(lease, address, self.etcd_writes.clone()).await?;
        let store = RunStore::open(leader_client.clone(), self.etcd.keep_runs).await?;
        let worker_ids = leader_client.list_entries("workers", 1000).await?.into_iter().map(|(id, _)| id).collect();
        let reconnect_timeout = self.etcd.lease_ttl.mul_f64(0.6);
        let leader = Arc::new(run_in_task(Leader::recover(store, worker_ids, reconnect_timeout)).await?);
        self.term.send_replace(Some(LeaderTerm { leader: leader.clone(), leader_client }));
        tracing::info!("leading");
        run_in_task(async move { Err(leader.run_scheduler_loop().await) }).await
    }

    pub fn get_activity(&self) -> ProcessMetrics {
        let activity = self.get_term().map(|(term, _)| term.leader.lock_state().scheduler.get_activity());
        let etcd_writes = self.etcd_writes.load(Ordering::Relaxed);
        ProcessMetrics { etcd_writes, is_leader: activity.is_ok(), ..activity.unwrap_or_default() }
    }

    pub async fn get_overview(&self, run_id: Option<&str>) -> Result<ClusterOverview> {
        let leader = self.get_term().map_err(tailrace_proto::to_error)?.0.leader;
        let mut run = None;
        if let Some(run_id) = run_id
            && let Some(update) = leader.get_run_update(run_id, 0).await?
        {
            run.insert(RunReport::default()).apply_update(update);
        }
        let runs = leader.list_runs(OVERVIEW_RUN_LIMIT).await;
        let workers = leader.lock_state().scheduler.list_workers();
        Ok(ClusterOverview { runs, run, workers, throughput: leader.lock_state().throughput.rates.clone().into() })
    }

    /// Returns the current term, and a future that resolves when the term ends.
    fn get_term(&self) -> Result<(LeaderTerm, impl Future<Output = ()> + use<>), Status> {
        let mut terms = self.term.subscribe();
        let term = terms.borrow_and_update().clone();
        let term = term.ok_or_else(|| Status::unavailable("this coordinator is not the leader"))?;
        Ok((term, async move { drop(terms.changed().await) }))
    }

    /// Runs `call` until it completes or the term ends.
    pub(crate) async fn run_as_leader<T>(&self, call: impl AsyncFnOnce(Arc<Leader>) -> Result<T>) -> Result<T, Status> {
        let (LeaderTerm { leader, .. }, term_end) = self.get_term()?;
        tokio::select! {
            result = call(leader) => result.map_err(to_status),
            () = term_end => Err(Status::unavailable("this coordinator no longer leads")),
        }
    }

    /// Runs `operation` to completion even if the caller disconnects. Responds with NOT_FOUND if it returns `false`.
    async fn modify_run<F>(&self, run_id: String, operation: impl FnOnce(Arc<Leader>, String) -> F) -> RpcResult<Empty>
    where
        F: Future<Output = Result<bool>> + Send + 'static,
    {
        let result = tokio::spawn(operation(self.get_term()?.0.leader, run_id.clone())).await;
        let run_exists = result.map_err(|error| Status::internal(error.to_string()))?.map_err(to_status)?;
        if run_exists { Ok(Response::new(Empty {})) } else { Err(unknown_run_error(&run_id)) }
    }
}

/// One leadership term. Connections to workers close when the term ends.
#[derive(Clone)]
struct LeaderTerm {
    leader: Arc<Leader>,
    leader_client: LeaderClient,
}

impl LeaderTerm {
    /// Relays a worker's messages until it disconnects or sends nothing for one lease TTL.
    async fn serve_worker(&self, hello: WorkerHello, mut messages: Streaming<WorkerMessage>, commands: CommandSender) {
        let lease = self.leader_client.lease_ttl;
        let _ = commands.send(ToWorker::Heartbeat(lease));
        let worker = self.leader.register_worker(commands.clone());
        tracing::info!(worker = hello.name, id = hello.id, "a worker has joined");
        self.leader.handle_event(worker, ToScheduler::Hello(hello.clone()));
        let receive_events = async {
            while let Ok(Ok(Some(message))) = timeout(lease, messages.message()).await
                && let Ok(message) = message.decode_payload()
            {
                self.leader.handle_event(worker, message);
            }
        };
        let send_heartbeats = async {
            while commands.send(ToWorker::Heartbeat(lease)).is_ok() {
                sleep(lease / 10).await;
            }
        };
        let mut registration = None;
        let maintain_registration = async {
            loop {
                if let Ok(worker_lease) = self.leader_client.register_worker(&hello).await {
                    registration.insert(worker_lease).keep_alive().await;
                }
                sleep(lease / 5).await;
            }
        };
        tokio::select! { () = receive_events => {}, () = send_heartbeats => {}, () = maintain_registration => {} }
        tracing::info!(worker = hello.name, id = hello.id, "a worker has left");
        self.leader.handle_worker_lost(worker);
        if let Some(registration) = registration {
            registration.revoke().await;
        }
    }
}

/// Runs `future` in a task that is aborted if the caller is dropped, so that a large job cannot delay lease renewal.
async fn run_in_task<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> T {
    let mut task = tokio::task::JoinSet::new();
    task.spawn(future);
    task.join_all().await.remove(0)
}

fn unknown_run_error(run_id: &str) -> Status {
    Status::not_found(format!("there is no run {run_id}; `tailrace runs` lists them"))
}

#[tonic::async_trait]
impl tailrace_proto::coordinator_server::Coordinator for Coordinator {
    type WatchStream = ReplyStream<tailrace_proto::RunUpdate>;

    async fn ping(&self, _: Request<Empty>) -> RpcResult<Empty> {
        self.get_term().map(|_| Response::new(Empty {}))
    }

    async fn submit(&self, submission: Request<SubmitRequest>) -> RpcResult<Empty> {
        let submission = submission.into_inner();
        let submit = async move |leader: Arc<Leader>, _| {
            let validation = tokio::task::spawn_blocking(move || {
                let mut request = submission.parse()?;
                request.check_no_connection_urls().and_then(|()| request.validate()).map(|_| request)
            });
            let request = validation.await.map_err(|error| Error::permanent(error.to_string()))??;
            leader.submit_run(request).await.map(|()| true)
        };
        self.modify_run(String::new(), submit).await
    }

    async fn retry(&self, run: Request<RunId>) -> RpcResult<Empty> {
        let resubmit = async |leader: Arc<Leader>, run_id: String| match leader.load_run(&run_id).await? {
            Some(record) => leader.submit_run(Arc::unwrap_or_clone(record.request)).await.map(|()| true),
            None => Ok(false),
        };
        self.modify_run(run.into_inner().run_id, resubmit).await
    }

    async fn cancel(&self, run: Request<RunId>) -> RpcResult<Empty> {
        self.modify_run(run.into_inner().run_id, async |leader, run_id| leader.cancel_run(&run_id).await).await
    }

    async fn watch(&self, run: Request<RunId>) -> RpcResult<Self::WatchStream> {
        let (term, term_end) = self.get_term()?;
        let run_id = run.into_inner().run_id;
        let mut updates = term.leader.watch_run(run_id.clone()).map_ok(Into::into).map_err(to_status).boxed();
        let first_update = updates.next().await.ok_or_else(|| unknown_run_error(&run_id))?;
        Ok(Response::new(stream::iter([first_update]).chain(updates).take_until(term_end).boxed()))
    }

    async fn list_runs(&self, query: Request<ListRunsRequest>) -> RpcResult<ListRunsResponse> {
        let runs = self.get_term()?.0.leader.list_runs(query.get_ref().limit as usize).await;
        Ok(Response::new(ListRunsResponse { runs: runs.into_iter().map(Into::into).collect() }))
    }

    async fn list_workers(&self, _: Request<Empty>) -> RpcResult<ListWorkersResponse> {
        let workers = self.get_term()?.0.leader.lock_state().scheduler.list_workers();
        Ok(Response::new(ListWorkersResponse { workers: workers.into_iter().map(Into::into).collect() }))
    }
}

#[tonic::async_trait]
impl tailrace_proto::internal::worker_service_server::WorkerService for Coordinator {
    type JoinStream = ReplyStream<WorkerMessage>;
    type FetchUploadStream = ReplyStream<UploadChunk>;

    async fn read_split(&self, request: Request<ReadSplitRequest>) -> RpcResult<ReadSplitResponse> {
        let ReadSplitRequest { run_id, split, flight_url } = request.into_inner();
        let read = async |leader: Arc<Leader>| {
            leader.update_state(|state| state.scheduler.request_split(&run_id, split as usize, &flight_url))?;
            flight::wait_for_success(leader, &run_id).await
        };
        self.run_as_leader(read).await.map(|_| Response::new(ReadSplitResponse {}))
    }

    async fn fetch_upload(&self, request: Request<FetchUploadRequest>) -> RpcResult<Self::FetchUploadStream> {
        let chunks = self.uploads.read_upload(&request.get_ref().ticket);
        Ok(Response::new(chunks.map_err(to_status)?.map_err(to_status).boxed()))
    }

    async fn join(&self, messages: Request<Streaming<WorkerMessage>>) -> RpcResult<Self::JoinStream> {
        let (term, term_end) = self.get_term()?;
        let mut messages = messages.into_inner();
        let timeout_error = |_| Status::unavailable("timed out waiting for the worker's first message");
        let first_message = timeout(self.etcd.lease_ttl, messages.message()).await.map_err(timeout_error)??;
        let hello = match first_message.map(|hello| hello.decode_payload()) {
            Some(Ok(ToScheduler::Hello(hello))) if hello.version == PROTOCOL_VERSION => hello,
            _ => return Err(Status::failed_precondition("the worker and the coordinator are of different versions")),
        };
        let (commands, receiver) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            tokio::select! { biased; () = term_end => {}, () = term.serve_worker(hello, messages, commands) => {} }
        });
        let replies = UnboundedReceiverStream::new(receiver).map(|command| Ok(WorkerMessage::encode_payload(&command)));
        Ok(Response::new(replies.take_until(self.get_term()?.1).boxed()))
    }
}
