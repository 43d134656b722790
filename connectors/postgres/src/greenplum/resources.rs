//! A Greenplum role's resource queue, memory limits, timeouts and optimizer.

use std::time::{Duration, Instant};

use tailrace_model::{Error, ErrorKind, Result, quote_literal};

use crate::client::Client;

/// A plan reserves about this much for each partition that it scans or writes.
const KILOBYTES_PER_PARTITION: u64 = 512;
/// The id of a queue's `MEMORY_LIMIT` in `pg_resourcetype`.
const MEMORY_LIMIT_TYPE: u32 = 6;
/// A catalog lookup that takes longer than this is assumed to have waited in a resource queue.
const QUEUE_WAIT_THRESHOLD: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct ResourceSettings {
    /// The resource queue in which the role's statements wait. `None` for a superuser.
    pub queue_name: Option<String>,
    /// `statement_mem`, and the maximum that the server and the queue allow for it.
    statement_memory_kb: u64,
    max_statement_memory_kb: u64,
    pub has_read_timeout: bool,
    pub has_retry_timeout: bool,
    pub uses_orca: bool,
}

/// Returns `None` for `-1`, which means unlimited.
fn parse_kilobytes(setting: &str) -> Option<u64> {
    let (number, unit) = setting.split_at(setting.find(char::is_alphabetic).unwrap_or(setting.len()));
    let shift = ["kb", "mb", "gb", "tb"].iter().position(|known_unit| *known_unit == unit).unwrap_or(0) * 10;
    Some(number.trim().parse::<u64>().ok()? << shift)
}

impl ResourceSettings {
    pub async fn read(client: &Client) -> Result<Self> {
        let sql = format!(
            "SELECT (SELECT rsqname FROM pg_roles r JOIN pg_resqueue q ON q.oid = r.rolresqueue WHERE rolname = current_user \
             AND NOT rolsuper AND current_setting('gp_resource_manager') = 'queue') AS queue, \
             (SELECT lower(ressetting) FROM pg_roles JOIN pg_resqueuecapability ON resqueueid = rolresqueue \
             WHERE rolname = current_user AND NOT rolsuper AND restypid = {MEMORY_LIMIT_TYPE}) AS memory_limit, \
             max(CASE name WHEN 'statement_mem' THEN setting END) AS memory, \
             max(CASE name WHEN 'max_statement_mem' THEN setting END) AS max_memory, \
             bool_or(name = 'readable_external_table_timeout' AND setting <> '0') AS has_read_timeout, \
             bool_or(name = 'optimizer' AND setting = 'on') AS uses_orca, \
             bool_or(name = 'gpfdist_retry_timeout') AS has_retry_timeout FROM pg_settings"
        );
        let row = client.query_one(&sql).await?;
        let queue_limit_kb = row.get("memory_limit").and_then(parse_kilobytes).unwrap_or(u64::MAX);
        Ok(Self {
            queue_name: row.get("queue").map(str::to_owned),
            statement_memory_kb: row.get_number("memory")?,
            max_statement_memory_kb: queue_limit_kb.min(row.get_number("max_memory")?),
            has_read_timeout: row.get_bool("has_read_timeout"),
            has_retry_timeout: row.get_bool("has_retry_timeout"),
            uses_orca: row.get_bool("uses_orca"),
        })
    }
}

impl Client {
    pub fn has_queue(&self) -> bool {
        self.resources.queue_name.is_some()
    }

    /// Returns SQL that raises `statement_mem`, if necessary, for a table with `partition_count` partitions.
    pub fn build_statement_memory_sql(&self, partition_count: usize) -> String {
        let ResourceSettings { statement_memory_kb: current_kb, max_statement_memory_kb: max_kb, .. } = self.resources;
        let required_kb = (partition_count as u64 * KILOBYTES_PER_PARTITION).min(max_kb.saturating_sub(1));
        if required_kb > current_kb { format!("SET LOCAL statement_mem = {required_kb};") } else { String::new() }
    }

    /// The server reports a resource queue timeout as a lock timeout, so the message names both causes.
    pub fn add_queue_context(&self, error: Error) -> Error {
        let queue_name = self.resources.queue_name.as_ref().filter(|_| error.kind == ErrorKind::Busy);
        let Some(queue_name) = queue_name else { return error };
        Error::new(ErrorKind::Busy, format!("waiting for a slot in the resource queue \"{queue_name}\", or for a lock"))
    }

    /// Returns a note if the normally instant statements since `started_at` have waited in the role's resource queue.
    pub fn describe_past_queue_wait(&self, started_at: Instant) -> Option<String> {
        let queue = self.resources.queue_name.as_ref().filter(|_| started_at.elapsed() > 2 * QUEUE_WAIT_THRESHOLD)?;
        Some(format!("waited for a slot in the resource queue \"{queue}\""))
    }

    /// Returns a note if the lookups since `started_at` were slow, and statements are waiting in the resource queue.
    pub async fn describe_queue_wait(&self, started_at: Instant) -> Result<Option<String>> {
        let queue_name = self.resources.queue_name.as_ref().filter(|_| started_at.elapsed() > QUEUE_WAIT_THRESHOLD);
        let Some(queue_name) = queue_name else { return Ok(None) };
        let queried_at = Instant::now();
        let query = format!("SELECT rsqwaiters FROM pg_resqueue_status WHERE rsqname = {}", quote_literal(queue_name));
        let has_waiters = self.query_one(&query).await?.get_number::<u64>("rsqwaiters")? > 0;
        let is_full = has_waiters || queried_at.elapsed() > QUEUE_WAIT_THRESHOLD;
        Ok(is_full.then(|| format!("waiting for a slot in the resource queue \"{queue_name}\"")))
    }
}
