//! The retry policy for each kind of error.

use std::time::Duration;

use tailrace_model::{Error, ErrorKind, RetryOptions, TaskKind};

use super::pool::TaskAssignment;

/// With `compute_backoff`, this many attempts take about a minute.
const MAX_ATTEMPTS: u32 = 10;
const MAX_REPLANS: u32 = 20;
const MAX_LOST_SNAPSHOTS: u32 = 5;
/// Limits the snapshots of a captured table that is invalidated again before any batch has committed.
pub const MAX_CONSECUTIVE_SNAPSHOTS: u32 = 5;
/// Limits the retries of a table that crashes every worker that runs it.
const MAX_LOST_WORKERS: u32 = 20;
/// A server that has never accepted a connection is more likely misconfigured than restarting.
const MAX_INITIAL_ATTEMPTS: u32 = 3;
const OUTAGE_TIMEOUT: Duration = Duration::from_mins(5);
/// Long enough for the readers that queued behind a lock request to acquire their locks.
const LOCK_RETRY_DELAY: Duration = Duration::from_secs(1);

fn compute_backoff(failure_count: u32) -> Duration {
    (Duration::from_millis(100) * (1 << failure_count.min(10))).min(Duration::from_secs(15))
}

pub enum RetryDecision {
    /// Repeat the same step after this delay.
    Retry(Duration),
    /// Discard the plan and plan again.
    Replan,
    Fail(Error),
}

/// An execution's failure counters and retry options.
#[derive(Default)]
pub struct RetryState {
    pub options: RetryOptions,
    failure_count: u32,
    blocked_since: Option<Duration>,
    replan_count: u32,
    lost_snapshot_count: u32,
    lost_worker_count: u32,
    snapshot_count: u32,
}

pub struct TaskFailure {
    pub error: Error,
    pub task: TaskAssignment,
    /// Whether the execution is already backing off, most likely because another split reported the same fault.
    pub is_duplicate: bool,
    pub lock_wait: Duration,
}

impl RetryState {
    pub fn handle_failure(&mut self, failure: TaskFailure, now: Duration) -> RetryDecision {
        use ErrorKind::*;
        use RetryDecision::{Fail, Replan, Retry};
        let TaskFailure { error, task, is_duplicate, lock_wait } = failure;
        let blocked_since = self.blocked_since.take().unwrap_or(now);
        let give_up = |reason: String| Fail(Error { message: format!("{error}; {reason}"), ..error.clone() });
        match error.kind {
            Transient | InDoubt | Unreachable => {
                self.failure_count += u32::from(!is_duplicate);
                match self.failure_count {
                    ..MAX_ATTEMPTS => Retry(compute_backoff(self.failure_count)),
                    _ => give_up(format!("gave up after {MAX_ATTEMPTS} attempts")),
                }
            }
            Busy if now - blocked_since < lock_wait => {
                self.blocked_since = Some(blocked_since);
                Retry(LOCK_RETRY_DELAY)
            }
            Busy => give_up(format!("gave up after the `lock_wait` of {}", humantime::format_duration(lock_wait))),
            Conflict if try_consume_retry(&mut self.replan_count, MAX_REPLANS) => Replan,
            Conflict => give_up(format!("gave up after planning {MAX_REPLANS} times")),
            SnapshotUnavailable if try_consume_retry(&mut self.lost_snapshot_count, MAX_LOST_SNAPSHOTS) => Replan,
            SnapshotUnavailable => give_up(format!("gave up after starting the table over {MAX_LOST_SNAPSHOTS} times")),
            ValueRejected if !task.retry_options.bisect_rejects => {
                self.options.bisect_rejects = true;
                if matches!(task.kind, TaskKind::Write(_)) { Retry(Duration::ZERO) } else { Replan }
            }
            ColumnTooNarrow if !task.retry_options.widen_columns => {
                self.options.widen_columns = true;
                Replan
            }
            IncompleteRead if !self.options.read_all => {
                self.options.read_all = true;
                Replan
            }
            Usage | Permanent | ValueRejected | ColumnTooNarrow | IncompleteRead => Fail(error),
        }
    }

    /// Returns `false` once `MAX_LOST_WORKERS` is exceeded. A lost worker does not count against `MAX_ATTEMPTS`.
    pub fn record_worker_loss(&mut self) -> bool {
        try_consume_retry(&mut self.lost_worker_count, MAX_LOST_WORKERS)
    }

    /// Returns `false` once `MAX_CONSECUTIVE_SNAPSHOTS` is exceeded.
    pub fn record_snapshot(&mut self) -> bool {
        self.options = RetryOptions::default();
        try_consume_retry(&mut self.snapshot_count, MAX_CONSECUTIVE_SNAPSHOTS)
    }

    pub fn record_progress(&mut self) {
        self.failure_count = 0;
        self.blocked_since = None;
        self.lost_worker_count = 0;
    }
}

fn try_consume_retry(count: &mut u32, limit: u32) -> bool {
    *count += 1;
    *count <= limit
}

/// Failures to connect, which are counted per connection rather than per table.
#[derive(Default)]
pub struct OutageState {
    /// No new connection is attempted before this time.
    pub retry_at: Duration,
    started_at: Duration,
    attempt_count: u32,
    has_connected: bool,
}

impl OutageState {
    pub fn record_success(&mut self) {
        self.attempt_count = 0;
        self.has_connected = true;
    }

    /// Returns the delay before the next connection attempt, or `None` if no attempt should follow.
    pub fn record_failure(&mut self, kind: ErrorKind, now: Duration) -> Option<Duration> {
        if self.attempt_count == 0 || now > self.retry_at + Duration::from_mins(1) {
            self.attempt_count = 0;
            self.started_at = now;
        }
        if now >= self.retry_at {
            self.attempt_count += 1;
            self.retry_at = now + compute_backoff(self.attempt_count).min(Duration::from_secs(3));
        }
        let is_initial = kind == ErrorKind::Unreachable && !self.has_connected;
        let has_attempts_left = self.attempt_count < MAX_INITIAL_ATTEMPTS;
        let should_retry = if is_initial { has_attempts_left } else { now - self.started_at < OUTAGE_TIMEOUT };
        should_retry.then(|| self.retry_at.saturating_sub(now))
    }
}
