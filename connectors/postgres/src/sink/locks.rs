//! Takes table locks, and identifies or terminates the sessions that block a load.

use tailrace_model::{Attempt, Error, ErrorKind, Plan, TableName, quote_literal};

use super::detail::SinkDetail;
use super::ledger::{Ledger, conflict_error};
use crate::client::{Client, READ_COMMITTED};
use crate::types::build_table_name_condition;

/// Returns SQL that starts a loading transaction, with an `application_name` from which a later attempt can read the
/// load id and attempt epoch. It includes [`Client::build_lookup_settings_sql`].
pub fn build_load_begin_sql(client: &Client, plan: &Plan, attempt: Attempt, has_values: bool) -> String {
    let application_name = format!("{} {} {:013}", client.application_name, plan.load.get_id(), attempt.epoch);
    // Otherwise Greenplum automatically analyses a table after its first insert.
    let autostats_sql = client.filter_greenplum_sql(";SET LOCAL gp_autostats_mode = 'none'");
    let begin_sql = if has_values { client.build_begin_sql(READ_COMMITTED) } else { client.build_minimal_begin_sql() };
    let settings_sql = client.build_lookup_settings_sql();
    format!("{begin_sql}{settings_sql}SET LOCAL application_name = {}{autostats_sql}", quote_literal(&application_name))
}

pub fn build_table_lock_sql(client: &Client, table: &str, mode: &str) -> String {
    client.with_short_lock_timeout(&format!("LOCK TABLE {table} IN {mode} MODE"))
}

/// Returns SQL that takes the lock of an `INSERT`. Greenplum 6 denies `LOCK TABLE` to a role that may only insert. The
/// lock is taken before `COPY`, because the driver drops a connection whose `COPY` fails at its start.
pub fn build_insert_lock_sql(client: &Client, table: &str) -> String {
    client.with_short_lock_timeout(&format!("EXPLAIN INSERT INTO {table} SELECT WHERE false"))
}

/// Replaces the `error` of a failed write or publish with its root cause. The transaction must have been rolled back.
pub async fn explain_error(client: &Client, plan: &Plan, detail: &SinkDetail, attempt: Attempt, error: Error) -> Error {
    if error.kind == ErrorKind::Busy {
        terminate_earlier_attempts(client, plan, attempt).await;
        return build_lock_wait_error(client, &detail.target.name).await;
    }
    // After a newer ledger entry, the plan's staging table may have been dropped, or its target created concurrently.
    let may_be_stale_plan = matches!(error.kind, ErrorKind::Permanent | ErrorKind::ValueRejected);
    match Ledger::new(client).read_latest_sequence_number(&detail.target.get_ledger_key()).await {
        Ok(sequence_number) if may_be_stale_plan && sequence_number > detail.sequence_number => conflict_error(),
        _ => error,
    }
}

/// Terminates the sessions of earlier attempts at the load, which may be paused while holding its locks.
pub async fn terminate_earlier_attempts(client: &Client, plan: &Plan, attempt: Attempt) {
    let terminate_sql = format!(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = session_user AND application_name LIKE 'tailrace %' \
             AND datname = current_database() AND split_part(application_name, ' ', 4) = '{}' AND split_part(application_name, ' ', 5) < '{:013}'",
        plan.load.get_id(),
        attempt.epoch
    );
    let _ = client.execute_batch(&terminate_sql).await;
}

/// Returns an error that names the sessions holding locks on `table`, strongest locks first.
pub async fn build_lock_wait_error(client: &Client, table: &TableName) -> Error {
    let holders = format!(
        "SELECT format('pid %s (%s)', l.pid, concat_ws(', ', 'user ' || a.usename, nullif(a.application_name, ''))) \
         FROM pg_locks l JOIN pg_stat_activity a USING (pid) JOIN pg_class c ON c.oid = l.relation JOIN pg_namespace n ON n.oid = c.relnamespace \
         WHERE l.granted AND l.pid <> pg_backend_pid() AND a.datname = current_database() AND {} \
         GROUP BY l.pid, a.usename, a.application_name ORDER BY bool_and(l.mode = 'AccessShareLock'), min(a.xact_start) LIMIT 3",
        build_table_name_condition(table)
    );
    let holders = client.query_column(&holders).await.unwrap_or_default();
    let message = match &client.resources.queue_name {
        _ if !holders.is_empty() => format!("waiting for a lock on {table}, held by {}", holders.join(", ")),
        Some(queue) => {
            format!("waiting for a slot in the resource queue \"{queue}\", or for another load into {table}")
        }
        None => format!("waiting for a lock on {table}, held by another load"),
    };
    Error::new(ErrorKind::Busy, message)
}
