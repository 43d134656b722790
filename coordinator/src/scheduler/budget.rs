//! Each connection's cluster-wide limits, current usage and outage state.

use std::collections::HashMap;
use std::time::Duration;

use tailrace_model::{ConnectionLimits, Route};

use super::retry_policy::OutageState;

#[derive(Default)]
pub struct ConnectionBudget {
    /// The strictest of the workers' settings, or `None` if the connection is configured on no worker.
    pub limits: Option<ConnectionLimits>,
    pub open_count: u32,
    pub outage: OutageState,
    /// The time at which the rate limit covers all rows granted so far.
    next_permit_at: Duration,
}

#[derive(Default)]
pub struct ConnectionBudgets(HashMap<String, ConnectionBudget>);

impl ConnectionBudgets {
    pub fn get_or_insert(&mut self, connection: &str) -> &mut ConnectionBudget {
        self.0.entry(connection.to_owned()).or_default()
    }

    pub fn get_limits(&self, connection: &str) -> Option<ConnectionLimits> {
        self.0.get(connection)?.limits
    }

    pub fn clear_limits(&mut self) {
        self.0.values_mut().for_each(|budget| budget.limits = None);
    }

    pub fn merge_limits(&mut self, connection: &str, other: ConnectionLimits) {
        let limits = self.get_or_insert(connection).limits.get_or_insert(other);
        limits.read_only |= other.read_only;
        limits.lock_wait = limits.lock_wait.min(other.lock_wait);
        limits.max_connections = limits.max_connections.min(other.max_connections);
        limits.max_rows_per_second = limits.max_rows_per_second.into_iter().chain(other.max_rows_per_second).min();
    }

    /// Returns a connection of `route` whose `max_connections` would be exceeded by one more executor plus `reserved`.
    pub fn find_exhausted_connection<'a>(&self, route: &'a Route, reserved: &[String]) -> Option<&'a String> {
        route.list_connections().find(|connection| {
            let required_count = route.list_connections().chain(reserved).filter(|other| other == connection).count();
            required_count as u32 > self.count_free(connection)
        })
    }

    pub fn count_free(&self, connection: &str) -> u32 {
        let open_count = self.0.get(connection).map_or(0, |budget| budget.open_count);
        self.get_limits(connection).unwrap_or_default().max_connections.saturating_sub(open_count)
    }

    pub fn can_open_executor(&self, route: &Route, reserved: &[String], now: Duration) -> bool {
        self.find_exhausted_connection(route, reserved).is_none() && !self.is_in_outage(route, now)
    }

    pub fn is_in_outage(&self, route: &Route, now: Duration) -> bool {
        route.list_connections().filter_map(|name| self.0.get(name)).any(|budget| now < budget.outage.retry_at)
    }

    /// Grants rate-limit permits for `row_count` rows, and returns the delay before they may be transferred.
    pub fn acquire_permits(&mut self, route: &Route, row_count: u64, now: Duration) -> Duration {
        let mut delay = Duration::ZERO;
        for connection in route.list_connections() {
            let rate_limit = self.get_limits(connection).and_then(|limits| limits.max_rows_per_second);
            let Some(rate) = rate_limit else { continue };
            let budget = self.get_or_insert(connection);
            let duration = Duration::from_secs_f64(row_count as f64 / rate as f64);
            budget.next_permit_at = budget.next_permit_at.max(now) + duration;
            delay = delay.max(budget.next_permit_at - now);
        }
        delay
    }
}
