//! The state in etcd: the leader election, the live workers and the runs.
//!
//! | Key, under the prefix | Value |
//! |---|---|
//! | `/leader/LEASE` | a candidate's address; the oldest leads |
//! | `/workers/ID` | a worker's name, on a lease |
//! | `/runs/ID` | a run's summary, and the hashes of its parts |
//! | `/parts/RUN/HASH/N` | a chunk of the run's job, or of a page of its tables' reports, as gzipped JSON |

mod store;

use std::error::Error as _;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use etcd_client::{Client, Compare, CompareOp, ConnectOptions, Error as EtcdError, GetOptions, PutOptions, Txn, TxnOp};
use futures::future::select_ok;
use tailrace_model::{Error, Result, WorkerHello, format_error_chain};
use tokio::time::{Instant, sleep, timeout, timeout_at};

pub(crate) use store::RunStore;

/// The version of the stored format. Every record includes it.
const FORMAT_VERSION: u32 = 1;
/// A worker's key outlives the leader's key, so that the next leader knows which workers to wait for.
const WORKER_KEY_TTL_FACTOR: u32 = 4;

pub struct EtcdConfig {
    pub endpoints: Vec<String>,
    pub options: ConnectOptions,
    pub prefix: String,
    /// How long an unresponsive leader or worker is still considered alive.
    pub lease_ttl: Duration,
    pub keep_runs: usize,
}

fn convert_etcd_error(error: EtcdError) -> Error {
    let cause = match error {
        EtcdError::GRpcStatus(status) => status.source().map_or_else(|| status.message().into(), format_error_chain),
        error => format_error_chain(&error),
    };
    Error::transient(format!("etcd: {cause}"))
}

/// Every etcd request has a timeout, except the election campaign.
async fn call_with_timeout<T>(duration: Duration, request: impl Future<Output = Result<T, EtcdError>>) -> Result<T> {
    let result = timeout(duration, request).await.map_err(|_| Error::transient("the request to etcd timed out"))?;
    result.map_err(convert_etcd_error)
}

#[derive(Clone)]
pub(crate) struct Lease {
    client: Client,
    id: i64,
    ttl: Duration,
    requested_at: Instant,
}

impl Lease {
    async fn grant(mut client: Client, ttl: Duration) -> Result<Self> {
        let requested_at = Instant::now();
        let id = call_with_timeout(ttl, client.lease_grant(ttl.as_secs_f64().ceil() as i64, None)).await?.id();
        Ok(Self { client, id, ttl, requested_at })
    }

    /// Renews the lease until a renewal fails. Returns no later than the lease's expiry in etcd.
    pub async fn keep_alive(&self) -> Error {
        let mut client = self.client.clone();
        let mut requested_at = self.requested_at;
        loop {
            let renew = async {
                sleep(self.ttl / 5).await;
                let requested_at = Instant::now();
                // Opening a keep-alive stream renews the lease. A long-lived stream would outlive its auth token, which
                // etcd checks on every renewal.
                client.lease_keep_alive(self.id).await.map(|_| requested_at)
            };
            match timeout_at(requested_at + self.ttl, renew).await {
                Ok(Ok(renewed_at)) => requested_at = renewed_at,
                Ok(Err(error)) => return convert_etcd_error(error),
                Err(_) => return Error::transient("the lease in etcd has expired"),
            }
        }
    }

    /// If the request fails, the lease expires after its TTL.
    pub async fn revoke(&self) {
        let _ = call_with_timeout(Duration::from_secs(1), self.client.clone().lease_revoke(self.id)).await;
    }
}

impl EtcdConfig {
    /// Uses only the first etcd member that responds, since the client would also send requests to unavailable members.
    pub(crate) async fn acquire_candidate_lease(&self) -> Result<Lease> {
        let options = self.options.clone().with_connect_timeout(self.lease_ttl).with_auto_token_refresh(true);
        let grant_lease = async |endpoint| {
            let client = call_with_timeout(self.lease_ttl, Client::connect([endpoint], Some(options.clone()))).await?;
            Lease::grant(client, self.lease_ttl).await
        };
        let (lease, _) = select_ok(self.endpoints.iter().map(|endpoint| Box::pin(grant_lease(endpoint)))).await?;
        Ok(lease)
    }

    /// Waits to be elected.
    pub(crate) async fn campaign(&self, lease: &Lease, address: &str, writes: Arc<AtomicU64>) -> Result<LeaderClient> {
        let mut client = lease.client.clone();
        let prefix = self.prefix.trim_end_matches('/').to_owned();
        let election = format!("{prefix}/leader");
        let response = client.campaign(election, address, lease.id).await.map_err(convert_etcd_error)?;
        let key = response.leader().ok_or_else(|| Error::transient("etcd's election response has no leader key"))?;
        let leader_condition = Compare::create_revision(key.key(), CompareOp::Equal, key.rev());
        Ok(LeaderClient { client, prefix, lease_ttl: self.lease_ttl, leader_condition, write_count: writes })
    }
}

/// An etcd client whose every write is conditional on leadership, so that a former leader cannot modify any key.
#[derive(Clone)]
pub(crate) struct LeaderClient {
    client: Client,
    prefix: String,
    pub lease_ttl: Duration,
    leader_condition: Compare,
    write_count: Arc<AtomicU64>,
}

impl LeaderClient {
    async fn commit_transaction(&self, operations: Vec<TxnOp>) -> Result<()> {
        self.write_count.fetch_add(1, Ordering::Relaxed);
        let transaction = Txn::new().when([self.leader_condition.clone()]).and_then(operations);
        let is_leader = call_with_timeout(self.lease_ttl, self.client.clone().txn(transaction)).await?.succeeded();
        if is_leader { Ok(()) } else { Err(Error::transient("this coordinator no longer leads")) }
    }

    /// Returns the keys under `directory`, relative to it, with their values. Reads `page_size` keys per request, to
    /// stay within etcd's message size limit.
    pub async fn list_entries(&self, directory: &str, page_size: i64) -> Result<Vec<(String, Vec<u8>)>> {
        let start = format!("{}/{directory}/", self.prefix);
        let end = format!("{}/{directory}0", self.prefix);
        let mut next_key = start.clone().into_bytes();
        let mut entries = Vec::new();
        let mut client = self.client.kv_client().max_decoding_message_size(tailrace_model::limits::MAX_MESSAGE_BYTES);
        loop {
            let options = GetOptions::new().with_range(end.as_str()).with_limit(page_size);
            let response = call_with_timeout(self.lease_ttl, client.get(next_key.clone(), Some(options))).await?;
            for pair in response.kvs() {
                entries.push((String::from_utf8_lossy(&pair.key()[start.len()..]).into_owned(), pair.value().to_vec()));
                next_key = [pair.key(), b"\0"].concat();
            }
            if !response.more() {
                return Ok(entries);
            }
        }
    }

    pub async fn register_worker(&self, hello: &WorkerHello) -> Result<Lease> {
        let lease = Lease::grant(self.client.clone(), self.lease_ttl * WORKER_KEY_TTL_FACTOR).await?;
        let record = serde_json::json!({"format": FORMAT_VERSION, "name": hello.name, "slots": hello.slots});
        let key = format!("{}/workers/{}", self.prefix, hello.id);
        let put = TxnOp::put(key, record.to_string(), Some(PutOptions::new().with_lease(lease.id)));
        self.commit_transaction(vec![put]).await.map(|()| lease)
    }
}
