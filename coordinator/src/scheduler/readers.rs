//! Lends a task the source connections that no waiting table needs.

use tailrace_model::{ReaderRequest, ToWorker};

use super::{ExecutorKey, Scheduler};

impl Scheduler {
    pub(super) fn grant_readers(&mut self, executor: ExecutorKey, request: ReaderRequest) {
        let Some(source) = self.pool.executors.get(&executor).and_then(|record| record.route.source.clone()) else {
            return;
        };
        self.pool.set_reader_count(executor, request.held_count);
        let waiting_routes = self.queues.keys().map(|(_, route)| route);
        let required_counts =
            waiting_routes.map(|route| route.list_connections().filter(|name| **name == source).count());
        let reserved_count = required_counts.max().unwrap_or(0) as u32;
        // After a failover, the connections of the workers that have not reconnected yet are not counted.
        let free_count = if self.awaited_workers.is_empty() { self.pool.budgets.count_free(&source) } else { 0 };
        let granted_count = (request.held_count + free_count).saturating_sub(reserved_count).min(request.desired_count);
        self.pool.set_reader_count(executor, granted_count.max(request.held_count));
        self.pool.outbox.push((executor.worker, ToWorker::GrantReaders(executor.number, granted_count)));
    }
}
