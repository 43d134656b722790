//! Lists the open InnoDB transactions.
//!
//! The server caches `innodb_trx`, and refreshes it only after 100 ms without reads. So a process's sessions query it
//! one at a time and share the results, and a result is valid only if it includes the query that requested it.

use std::collections::HashMap;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use tailrace_model::{Error, ErrorKind, Result, ids};
use tailrace_sql_source::OpenTransactions;
use tokio::sync::Mutex;

use crate::MysqlClient;

const CACHE_REFRESH_INTERVAL: Duration = Duration::from_millis(110);
const MAX_ATTEMPTS: u32 = 8;
/// Aurora readers set only `innodb_read_only`. A writable replica is detectable only by its applier threads.
const REPLICA_INDICATORS_QUERY: &str = "SELECT @@read_only, @@innodb_read_only, \
    EXISTS (SELECT 1 FROM information_schema.processlist WHERE user = 'system user' AND command <> 'Daemon')";

struct TransactionSnapshot {
    requested_at: Instant,
    received_at: Instant,
    transaction_ids: Vec<String>,
}

/// The latest snapshot of one server. Only the holder of the lock queries that server.
type SharedSnapshot = Arc<Mutex<Option<TransactionSnapshot>>>;

/// The latest snapshots, keyed by server.
#[derive(Default)]
pub struct TransactionMonitor(std::sync::Mutex<HashMap<String, SharedSnapshot>>);

impl TransactionMonitor {
    pub async fn list_open_transactions(&self, client: &MysqlClient) -> Result<OpenTransactions> {
        let indicators = client.query_text_rows(REPLICA_INDICATORS_QUERY).await?.concat();
        let is_replica = indicators.iter().flatten().any(|indicator| !matches!(indicator.as_str(), "0" | "OFF"));
        // A replica may also have local writers.
        let local_ids = self.list_local_transactions(client).await?;
        Ok(OpenTransactions { is_complete: local_ids.is_some() && !is_replica, ids: local_ids.unwrap_or_default() })
    }

    /// Returns `None` if the user lacks the privilege to list transactions.
    async fn list_local_transactions(&self, client: &MysqlClient) -> Result<Option<Vec<String>>> {
        let called_at = Instant::now();
        let cached =
            self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(client.server.clone()).or_default().clone();
        let mut cached = cached.lock().await;
        match &*cached {
            Some(snapshot) if snapshot.requested_at >= called_at => return Ok(Some(snapshot.transaction_ids.clone())),
            Some(snapshot) => tokio::time::sleep_until((snapshot.received_at + CACHE_REFRESH_INTERVAL).into()).await,
            None => {}
        }
        for attempt in 1..=MAX_ATTEMPTS {
            let requested_at = Instant::now();
            client.query_text_rows("START TRANSACTION WITH CONSISTENT SNAPSHOT").await?;
            let snapshot = query_transactions(client).await;
            client.query_text_rows("COMMIT").await?;
            match snapshot {
                Ok(Some(transaction_ids)) => {
                    let snapshot = TransactionSnapshot { requested_at, received_at: Instant::now(), transaction_ids };
                    return Ok(Some(cached.insert(snapshot).transaction_ids.clone()));
                }
                // Back off with jitter, because other processes may be querying too.
                Ok(None) => {
                    let jitter = CACHE_REFRESH_INTERVAL / 64 * (requested_at.elapsed().subsec_nanos() % 64);
                    tokio::time::sleep(CACHE_REFRESH_INTERVAL * attempt + jitter).await;
                }
                Err(error) if error.kind == ErrorKind::Permanent => return Ok(None),
                Err(error) => return Err(error),
            }
        }
        Err(Error::transient(
            "other sessions read information_schema.innodb_trx so often that the server never refreshes its cache",
        ))
    }
}

/// Returns `None` if the server's cache is stale. A transaction's id changes on its first write, and its session
/// changes when it is prepared, so it is identified by its start time. Two transactions with the same start time only
/// make a run read more rows.
async fn query_transactions(client: &MysqlClient) -> Result<Option<Vec<String>>> {
    let marker = ids::generate_random_hex(8);
    let columns = format!("locate('{marker}', trx_query) > 0, IF(trx_is_read_only, NULL, trx_started)");
    let rows = client.query_text_rows(&format!("SELECT {columns} FROM information_schema.innodb_trx")).await?;
    let is_fresh = rows.iter().any(|row| row[0].as_deref() == Some("1"));
    Ok(is_fresh.then(|| rows.into_iter().filter_map(|mut row| row.pop().flatten()).collect()))
}
