//! Seeded simulations of the scheduler, with injected worker, leader and connection failures.
//!
//! `TAILRACE_SIMULATE=WORKERS,SPLITS` sets the size of `large_cluster_loads_every_split`, which prints its duration.

mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_config::{Job, RunRequest};
use tailrace_model::{
    BatchResult, CatalogResponse, ConnectionLimits, Consistency, Error, ErrorKind, ExecutionState, ExecutorNumber,
    ExecutorState, ListedTable, Load, LoadOutcome, LoadPath, PROTOCOL_VERSION, PartitionProgress, Plan, ReaderRequest,
    Result, RunReport, SourcePlan, SplitCommit, StreamCounters, SubscriptionSet, TableBatchResult, TableName,
    TargetPlan, Task, TaskCompletion, TaskOutput, TaskPayload, ToScheduler, ToWorker, TopicMetadata, WorkerHello,
};

use super::{RunRecord, Scheduler, WorkerKey};

const SPLIT_COMMIT: SplitCommit = SplitCommit { rows: 1, rejected: 0, load_path: LoadPath::Copy };
const PARTITION_COUNT: usize = 6;
const PARTITION_END: i64 = 50;
const BATCH_MESSAGES: i64 = 10;
const SLOTS: u32 = 4;
const TICK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
struct SimulationConfig {
    worker_count: u64,
    max_connections: u32,
    split_count: usize,
    /// On average, one task in this many fails, and one in ten times this many loses its worker.
    failure_one_in: u32,
    leader_changes: u32,
}

/// One worker, whose tasks practically never fail.
const BASE_CONFIG: SimulationConfig = SimulationConfig {
    worker_count: 1,
    max_connections: 8,
    split_count: 1,
    failure_one_in: 1 << 20,
    leader_changes: 0,
};

struct SimulatedExecutor {
    state: ExecutorState,
    task: Option<Task>,
    /// The stream tables of its last batch.
    subscriptions: Option<Arc<SubscriptionSet>>,
}

/// The simulated workers and the state of the simulated target.
struct Simulation {
    config: SimulationConfig,
    rng: fastrand::Rng,
    scheduler: Scheduler,
    now: Duration,
    workers: BTreeMap<WorkerKey, BTreeMap<ExecutorNumber, SimulatedExecutor>>,
    sequence_number: u64,
    task_completions: BTreeMap<(Duration, u64), (WorkerKey, ExecutorNumber)>,
    open_connections: HashMap<String, u32>,
    /// By plan id: the number of executors that hold the snapshot.
    holder_counts: HashMap<String, u32>,
    committed_splits: HashMap<String, HashSet<usize>>,
    /// By `connection/table`.
    publish_counts: HashMap<String, u32>,
    /// The committed offsets of stream tables, by `connection/table` and partition.
    offsets: HashMap<(String, usize), i64>,
    reports: Vec<RunReport>,
    /// By worker: the error with which every split fails. `injected_error_count` counts those failures.
    injected_errors: HashMap<WorkerKey, Error>,
    injected_error_count: u32,
    /// By worker: the connection that is missing from its configuration.
    missing_connections: HashMap<WorkerKey, &'static str>,
}

impl Simulation {
    fn new(seed: u64, config: SimulationConfig) -> Self {
        let now = Duration::from_secs(1_000_000);
        let mut simulation = Self {
            config,
            rng: fastrand::Rng::with_seed(seed),
            scheduler: Scheduler::new(now),
            now,
            workers: BTreeMap::new(),
            sequence_number: 0,
            task_completions: BTreeMap::new(),
            open_connections: HashMap::new(),
            holder_counts: HashMap::new(),
            committed_splits: HashMap::new(),
            publish_counts: HashMap::new(),
            offsets: HashMap::new(),
            reports: Vec::new(),
            injected_errors: HashMap::new(),
            injected_error_count: 0,
            missing_connections: HashMap::new(),
        };
        (0..config.worker_count).for_each(|_| simulation.add_worker());
        simulation
    }

    fn add_worker(&mut self) {
        self.sequence_number += 1;
        self.workers.insert(self.sequence_number, BTreeMap::new());
        self.send_hello(self.sequence_number);
    }

    fn send_hello(&mut self, worker: WorkerKey) {
        let limits = ConnectionLimits { max_connections: self.config.max_connections, ..ConnectionLimits::default() };
        let connections =
            ["a", "b", "dwh"].into_iter().filter(|name| self.missing_connections.get(&worker) != Some(name));
        let hello = WorkerHello {
            version: PROTOCOL_VERSION,
            flight_url: String::new(),
            id: worker.to_string(),
            name: String::new(),
            slots: SLOTS,
            limits: connections.map(|name| (name.to_owned(), limits)).collect(),
            executors: self.workers[&worker].values().map(|executor| executor.state.clone()).collect(),
        };
        self.scheduler.handle_event(worker, ToScheduler::Hello(hello));
    }

    /// Tables named `big...` are staged. Every third table depends on the previous one.
    fn submit_job(&mut self, run_id: &str, source: &str, prefix: &str, table_count: usize) {
        let needs =
            |index: usize| if index % 3 == 2 { format!(", needs: {prefix}{}", index - 1) } else { String::new() };
        let entries: Vec<_> =
            (0..table_count).map(|index| format!("{{from: {run_id}.{prefix}{index}{}}}", needs(index))).collect();
        self.submit_entries(run_id, source, &entries.join(", "));
    }

    fn submit_entries(&mut self, run_id: &str, source: &str, entries: &str) {
        let job = Job::parse(&format!("{{source: {source}, target: dwh, tables: [{entries}]}}")).unwrap();
        self.scheduler.start_run(
            RunRecord::new(RunRequest { run_id: run_id.to_owned(), job, ..RunRequest::default() }, self.now),
            false,
        );
    }

    fn change_leader(&mut self) {
        let ids: Vec<_> = self.scheduler.list_summaries().map(|summary| summary.run_id).collect();
        let runs: Vec<_> = ids.iter().filter_map(|id| self.scheduler.build_run_record(id)).collect();
        self.elect_leader_with(runs);
    }

    fn elect_leader_with(&mut self, runs: Vec<RunRecord>) {
        self.scheduler = Scheduler::new(self.now);
        runs.into_iter().for_each(|record| self.scheduler.start_run(record, true));
        self.workers.keys().copied().collect::<Vec<_>>().into_iter().for_each(|worker| self.send_hello(worker));
    }

    fn deliver_commands(&mut self) {
        while let Some(messages) = Some(self.scheduler.poll_commands()).filter(|messages| !messages.is_empty()) {
            for (worker, message) in messages {
                match message {
                    ToWorker::Run(number, task) => self.start_task(worker, number, *task),
                    ToWorker::Close(number) => self.close_executor(worker, number),
                    ToWorker::GrantReaders(number, count) => self.set_reader_count(worker, number, count),
                    _ => {}
                }
            }
        }
    }

    fn start_task(&mut self, worker: WorkerKey, number: ExecutorNumber, mut task: Task) {
        let executors = self.workers.get_mut(&worker).unwrap();
        let executor = executors.entry(number).or_insert_with(|| {
            for connection in task.route.list_connections() {
                let open_count = self.open_connections.entry(connection.clone()).or_default();
                *open_count += 1;
                assert!(*open_count <= self.config.max_connections, "{connection} exceeds max_connections");
            }
            let route = task.route.clone();
            let run_id = String::new();
            SimulatedExecutor {
                state: ExecutorState {
                    number,
                    route,
                    run_id,
                    load_id: None,
                    task_kind: None,
                    plan: None,
                    snapshot: None,
                    reader_count: 0,
                },
                task: None,
                subscriptions: None,
            }
        });
        assert!(executor.task.is_none(), "an executor was assigned two tasks");
        let previous_snapshot = executor.state.snapshot.clone();
        executor.state.begin_task(&task);
        if let Some(plan_id) = previous_snapshot.filter(|_| executor.state.snapshot.is_none()) {
            *self.holder_counts.get_mut(&plan_id).unwrap() -= 1;
        }
        if let TaskPayload::Consume(assignment) = &mut task.payload {
            executor.subscriptions = assignment.subscriptions.take().or(executor.subscriptions.take());
            assignment.subscriptions.clone_from(&executor.subscriptions);
        }
        executor.task = Some(task);
        assert!(executors.len() <= SLOTS as usize, "a worker has more executors than slots");
        self.sequence_number += 1;
        self.task_completions.insert(
            (self.now + Duration::from_millis(self.rng.u64(500..1500)), self.sequence_number),
            (worker, number),
        );
    }

    /// Tables named `parallel...` ask for every connection.
    fn request_readers(&mut self) {
        for (worker, executors) in &self.workers {
            for SimulatedExecutor { state, task, .. } in executors.values() {
                if let Some(Task { payload: TaskPayload::Open(load, _), .. }) = task
                    && load.table.into.table.starts_with("parallel")
                {
                    let request = ReaderRequest { held_count: state.reader_count, desired_count: 100 };
                    self.scheduler.handle_event(*worker, ToScheduler::RequestReaders(state.number, request));
                }
            }
        }
    }

    fn set_reader_count(&mut self, worker: WorkerKey, number: ExecutorNumber, reader_count: u32) {
        let Some(executor) = self.workers.get_mut(&worker).unwrap().get_mut(&number) else { return };
        let Some(source) = &executor.state.route.source else { return };
        let open_count = self.open_connections.get_mut(source).unwrap();
        *open_count = *open_count + reader_count - std::mem::replace(&mut executor.state.reader_count, reader_count);
        assert!(*open_count <= self.config.max_connections, "readers of {source} exceed max_connections");
    }

    fn drop_executor(&mut self, executor: SimulatedExecutor) {
        if let Some(source) = &executor.state.route.source {
            *self.open_connections.get_mut(source).unwrap() -= executor.state.reader_count;
        }
        executor
            .state
            .route
            .list_connections()
            .for_each(|connection| *self.open_connections.get_mut(connection).unwrap() -= 1);
        executor.state.snapshot.iter().for_each(|plan_id| *self.holder_counts.get_mut(plan_id).unwrap() -= 1);
    }

    fn close_executor(&mut self, worker: WorkerKey, number: ExecutorNumber) {
        let executor = self.workers.get_mut(&worker).unwrap().remove(&number).unwrap();
        self.drop_executor(executor);
        self.scheduler.handle_event(worker, ToScheduler::Closed(number));
    }

    fn finish_task(&mut self, worker: WorkerKey, number: ExecutorNumber) {
        let Some(executor) = self.workers.get_mut(&worker).and_then(|executors| executors.get_mut(&number)) else {
            return;
        };
        let task = executor.task.take().unwrap();
        let mut state = ExecutorState { reader_count: 0, ..executor.state.clone() };
        self.set_reader_count(worker, number, 0);
        let injected_error =
            self.injected_errors.get(&worker).filter(|_| matches!(task.payload, TaskPayload::Write { .. })).cloned();
        self.injected_error_count += u32::from(injected_error.is_some());
        let mut result = injected_error.map_or_else(|| self.execute_task(&task.payload, &mut state), Err);
        self.workers.get_mut(&worker).unwrap().get_mut(&number).unwrap().state = state.clone();
        // Faults are injected after the task's result is durable, which is the harder case.
        match self.rng.u32(0..self.config.failure_one_in * 10) {
            _ if task.payload == TaskPayload::Evict => return self.close_executor(worker, number),
            0 => {
                self.workers.remove(&worker).unwrap().into_values().for_each(|executor| self.drop_executor(executor));
                self.scheduler.handle_worker_lost(worker);
                return self.add_worker();
            }
            1..=10 if !matches!(result, Ok(TaskOutput::Staged(_))) => {
                result = Err(Error::new(ErrorKind::InDoubt, "connection lost"))
            }
            _ => {}
        }
        let done = TaskCompletion {
            result,
            snapshot: state.snapshot,
            metrics: Default::default(),
            notes: Vec::new(),
            broken_session_ids: Vec::new(),
        };
        self.workers.get_mut(&worker).unwrap().get_mut(&number).unwrap().state.end_task(&done);
        self.scheduler.handle_event(worker, ToScheduler::TaskCompleted(number, Box::new(done)));
    }

    fn execute_task(&mut self, payload: &TaskPayload, executor: &mut ExecutorState) -> Result<TaskOutput> {
        let outcome = LoadOutcome {
            commit: SPLIT_COMMIT,
            deleted: 0,
            splits: 1,
            consistency: Consistency::Snapshot,
            notes: Vec::new(),
        };
        let target_key = |load: &Load| format!("{}/{}", load.table.target, load.table.into);
        match payload {
            TaskPayload::QueryCatalog(_) => {
                let listed = |table: &str| ListedTable {
                    name: TableName::new("shop", table),
                    stores_rows: true,
                    in_search_path: false,
                };
                return Ok(TaskOutput::CatalogResponse(CatalogResponse::Tables(
                    ["items", "orders", "users"].map(listed).into(),
                )));
            }
            TaskPayload::Open(load, _) | TaskPayload::Abort(load)
                if self.publish_counts.contains_key(&target_key(load)) => {}
            TaskPayload::Open(load, _) if load.table.get_subscription().is_some() => {
                let mut plan = build_plan(load, String::new(), 0);
                plan.target.is_transactional = load.table.target == "dwh";
                return Ok(TaskOutput::Ready(Arc::new(plan), describe_topic()));
            }
            TaskPayload::Consume(assignment) => return Ok(TaskOutput::Consumed(self.consume_batch(assignment))),
            TaskPayload::Finalize(plan, _) => {
                let offsets = (0..PARTITION_COUNT).map(|partition| self.offsets[&(target_key(&plan.load), partition)]);
                assert_eq!(Vec::from_iter(offsets), [PARTITION_END; PARTITION_COUNT], "a stream ended early");
                self.publish_counts.entry(target_key(&plan.load)).or_insert(1);
            }
            TaskPayload::Open(load, _) if load.table.into.table.starts_with("big") => {
                self.sequence_number += 1;
                executor.snapshot = Some(self.sequence_number.to_string());
                self.holder_counts.insert(self.sequence_number.to_string(), 1);
                return Ok(TaskOutput::Staged(Arc::new(build_plan(
                    load,
                    self.sequence_number.to_string(),
                    self.config.split_count,
                ))));
            }
            TaskPayload::Open(load, _) => *self.publish_counts.entry(target_key(load)).or_default() += 1,
            TaskPayload::Write { split, is_retry, .. } => {
                let plan_id = &executor.plan.as_ref().unwrap().plan_id;
                let committed_splits = self.committed_splits.entry(plan_id.clone()).or_default();
                assert!(*is_retry || !committed_splits.contains(split), "a finished split was loaded again");
                if !committed_splits.contains(split) && executor.snapshot.is_none() {
                    let holder_count = self.holder_counts.get_mut(plan_id).filter(|holder_count| **holder_count > 0);
                    *holder_count.ok_or_else(|| Error::new(ErrorKind::SnapshotUnavailable, "lost"))? += 1;
                    executor.snapshot = Some(plan_id.clone());
                }
                committed_splits.insert(*split);
                return Ok(TaskOutput::Written(SPLIT_COMMIT));
            }
            TaskPayload::Publish(plan) if self.publish_counts.contains_key(&target_key(&plan.load)) => {
                return Err(Error::new(ErrorKind::Conflict, "late"));
            }
            TaskPayload::Publish(plan) => {
                assert_eq!(self.committed_splits[&plan.plan_id].len(), self.config.split_count, "a split is missing");
                *self.publish_counts.entry(target_key(&plan.load)).or_default() += 1;
            }
            _ => return Ok(TaskOutput::NotPublished),
        }
        Ok(TaskOutput::Published(outcome))
    }

    fn consume_batch(&mut self, assignment: &tailrace_model::topic::BatchAssignment) -> BatchResult {
        let plans = &assignment.subscriptions.as_ref().expect("the executor has never been sent the tables").plans;
        let mut table_counters = vec![StreamCounters::default(); plans.len()];
        let mut partition_progress = Vec::new();
        for &(partition, end) in &assignment.partitions {
            let mut min_offset = i64::MAX;
            for (plan, counters) in plans.iter().zip(&mut table_counters) {
                let table = &plan.load.table;
                let offset = self.offsets.entry((format!("{}/{}", table.target, table.into), partition)).or_default();
                let message_count = BATCH_MESSAGES.min(end.unwrap() - *offset);
                *offset += message_count;
                *counters += StreamCounters {
                    messages: message_count as u64,
                    rows: message_count as u64,
                    ..StreamCounters::default()
                };
                min_offset = min_offset.min(*offset);
            }
            partition_progress.push(PartitionProgress {
                partition,
                offset: min_offset,
                is_done: Some(min_offset) == end,
            });
        }
        let tables = table_counters
            .into_iter()
            .map(|counters| Ok(TableBatchResult { counters, ..TableBatchResult::default() }))
            .collect();
        BatchResult { tables, partition_progress, metadata: describe_topic(), ..BatchResult::default() }
    }

    fn submit_stream(&mut self, run_id: &str, target: &str) {
        let tables = format!("[{{from: A, into: {run_id}.a}}, {{from: B, into: {run_id}.b}}]");
        let job =
            Job::parse(&format!("{{source: a, target: {target}, topic: events, route_by: kind, tables: {tables}}}"))
                .unwrap();
        self.scheduler.start_run(
            RunRecord::new(RunRequest { run_id: run_id.to_owned(), job, ..RunRequest::default() }, self.now),
            false,
        );
    }

    /// Runs the simulation until `duration` has elapsed or every run has finished.
    fn advance_time(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end && self.scheduler.has_runs() {
            self.now += TICK_INTERVAL;
            self.scheduler.set_time(self.now);
            self.scheduler.tick();
            self.request_readers();
            self.deliver_commands();
            while let Some(next) = self.task_completions.first_entry().filter(|next| next.key().0 <= self.now) {
                let (worker, number) = next.remove();
                self.finish_task(worker, number);
                self.deliver_commands();
            }
            while let Some(record) = self.scheduler.peek_finished_run() {
                self.scheduler.remove_run(&record.request.run_id);
                self.reports.push(record.report);
            }
        }
    }

    fn run_to_completion(&mut self) {
        for _ in 0..self.config.leader_changes {
            let duration = Duration::from_millis(self.rng.u64(0..20_000));
            self.advance_time(duration);
            self.change_leader();
        }
        self.advance_time(Duration::from_hours(24));
        assert!(!self.scheduler.has_runs(), "a run hangs");
        for table in self.reports.iter().flat_map(|report| &report.tables) {
            let publish_count = self.publish_counts.get(&format!("dwh/{}", table.into)).copied().unwrap_or(0);
            assert_eq!(publish_count, u32::from(table.state == ExecutionState::Succeeded), "{table:?}");
        }
    }

    fn get_run_state(&self, run_id: &str) -> Option<ExecutionState> {
        self.reports.iter().find(|report| report.summary.run_id == run_id).map(|report| report.summary.state)
    }
}

fn build_plan(load: &Load, plan_id: String, split_count: usize) -> Plan {
    let source = SourcePlan { splits: vec![String::new(); split_count], ..SourcePlan::default() };
    Plan { load: load.clone(), plan_id, source, target: TargetPlan { is_staged: true, ..TargetPlan::default() } }
}

fn describe_topic() -> TopicMetadata {
    TopicMetadata {
        name: "events".to_owned(),
        id: "topic".to_owned(),
        offset_ranges: vec![0..PARTITION_END; PARTITION_COUNT],
    }
}
