//! Counts a task's rows, collects its notes, and attributes its time to the source, the worker and the target.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::Instant;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tailrace_model::TaskMetrics;

#[derive(Default)]
pub struct TaskMeter {
    metrics: Mutex<TaskMetrics>,
    notes: Mutex<Vec<String>>,
}

impl TaskMeter {
    fn lock_metrics(&self) -> MutexGuard<'_, TaskMetrics> {
        self.metrics.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The target time is the time since `started` that is not attributed to the source or the worker.
    pub fn get_metrics(&self, started: Instant) -> TaskMetrics {
        let metrics = *self.lock_metrics();
        let target_time = started.elapsed().saturating_sub(metrics.source_time + metrics.worker_time);
        TaskMetrics { target_time, ..metrics }
    }

    /// Adds `notes` to the table's report, whether or not the task succeeds.
    pub fn add_notes(&self, notes: impl IntoIterator<Item = String>) {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner).extend(notes);
    }

    pub fn take_notes(&self) -> Vec<String> {
        std::mem::take(&mut self.notes.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn record_rows(&self, row_count: usize, byte_count: usize) {
        let mut metrics = self.lock_metrics();
        metrics.row_count += row_count as u64;
        metrics.byte_count += byte_count as u64;
    }

    pub fn measure_worker_time<T>(&self, work: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let result = work();
        self.lock_metrics().worker_time += started.elapsed();
        result
    }

    pub async fn measure_source_time<T>(&self, future: impl Future<Output = T>) -> T {
        let started = Instant::now();
        let result = future.await;
        self.lock_metrics().source_time += started.elapsed();
        result
    }

    /// Attributes the time spent polling `source` to the worker, and the wait after a pending poll to the source.
    pub fn instrument_stream<T: 'static>(self: &Arc<Self>, mut source: BoxStream<'static, T>) -> BoxStream<'static, T> {
        let meter = self.clone();
        let mut waiting_since = None::<Instant>;
        let instrumented = stream::poll_fn(move |context| {
            let poll_started = Instant::now();
            let item = source.poll_next_unpin(context);
            let now = Instant::now();
            let mut metrics = meter.lock_metrics();
            metrics.source_time += poll_started - waiting_since.unwrap_or(poll_started);
            metrics.worker_time += now - poll_started;
            waiting_since = matches!(item, Poll::Pending).then_some(now);
            item
        });
        instrumented.boxed()
    }
}
