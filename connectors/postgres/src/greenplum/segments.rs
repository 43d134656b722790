//! The `segments` and `native` load paths: an external table whose location is this worker's gpfdist server.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::{FutureExt, TryStreamExt};
use tailrace_gpfdist::{ExternalLocation, GpfdistServer, ReadEndpoint};
use tailrace_model::{Error, ErrorKind, Result, TableName, ids, map_join, quote_identifiers, quote_literal};
use tokio_postgres::error::{DbError, SqlState};

use super::ClusterInfo;
use crate::client::{Client, READ_COMMITTED, classify_error, strip_segment_suffix};
use crate::load_method::{Chunks, InsertResult, LoadMethod};
use crate::sink::{Columns, format_column_definitions};

/// From about this size, loading through the segments is faster than `COPY`, including the cost of the external table.
pub const LARGE_LOAD_BYTES: usize = 8 << 20;
/// The names and defaults of [`ClusterInfo::queue_depths`]. A lower value is assumed deliberate, and is not raised.
const DEPTH_SETTINGS: [(&str, u32); 2] = [("gp_interconnect_queue_depth", 4), ("gp_interconnect_snd_queue_depth", 2)];
pub const TEXT_FORMAT: &str = "'text' (NEWLINE 'LF')";
pub const NATIVE_FORMAT: &str = "'custom' (formatter = 'tailrace_read_row')";
const REFERENCE_SEGMENT_COUNT: u32 = 32;
const PROBE_TIMEOUT: &str = "4s";
/// How long a probe result is cached, so that the tables of a job share one probe.
const PROBE_CACHE_TTL: Duration = Duration::from_secs(60);

/// The time of the last probe and its blocking reason, by connection name.
type ProbeCache = HashMap<String, (Instant, Option<String>)>;

pub struct SegmentLoader {
    pub server: GpfdistServer,
    probe_cache: Mutex<ProbeCache>,
}

impl SegmentLoader {
    pub fn new(server: GpfdistServer) -> Self {
        Self { server, probe_cache: Mutex::default() }
    }

    fn lock_probe_cache(&self) -> MutexGuard<'_, ProbeCache> {
        self.probe_cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the blocking reason that the catalog shows, without probing.
    pub async fn check_prerequisites(&self, client: &Client) -> Result<Option<String>> {
        let cluster_info = client.get_cluster_info().await?;
        Ok(if !cluster_info.may_create_external_tables {
            let role = &cluster_info.quoted_role;
            Some(format!("the role may not create external tables; to allow it, run ALTER ROLE {role} CREATEEXTTABLE"))
        } else if !cluster_info.reads_null_elements {
            Some("`array_nulls` is off, so the segments would read NULL in an array as text".to_owned())
        } else {
            self.server.check_transport_security(client.resolve_local_address().await).err().map(|error| error.message)
        })
    }

    /// Like [`Self::probe_connectivity`], with a cache.
    pub async fn check_connectivity(&self, client: &Client) -> Result<Option<String>> {
        let cached = self.lock_probe_cache().get(&client.config.name).cloned();
        if let Some((_, blocking_reason)) = cached.filter(|(probed_at, _)| probed_at.elapsed() < PROBE_CACHE_TTL) {
            return Ok(blocking_reason);
        }
        let blocking_reason = self.probe_connectivity(client).await?;
        self.lock_probe_cache().insert(client.config.name.clone(), (Instant::now(), blocking_reason.clone()));
        Ok(blocking_reason)
    }

    /// Makes the segments read an empty stream. Returns the blocking reason if they cannot.
    pub async fn probe_connectivity(&self, client: &Client) -> Result<Option<String>> {
        if let Some(blocking_reason) = self.check_prerequisites(client).await? {
            return Ok(Some(blocking_reason));
        }
        client.execute_batch(&client.build_begin_sql(READ_COMMITTED)).await?;
        let probe_future = async {
            let (endpoint, table) =
                self.create_external_table(client, &[("x".to_owned(), "text".to_owned())], TEXT_FORMAT).await?;
            endpoint.finish();
            run_probe(client, &format!("SELECT count(*) FROM {table}"), endpoint.location()).await
        };
        finish_probe(client, probe_future.await).await
    }

    /// Any role can read the location of a committed external table, so the table is dropped before the commit.
    async fn create_external_table(
        &self,
        client: &Client,
        columns: &Columns,
        format: &str,
    ) -> Result<(ReadEndpoint, String)> {
        let session = client.query_one("SELECT current_setting('gp_session_id') AS session").await?.get_text("session");
        let endpoint = self.server.create_read_endpoint(&session, client.resolve_local_address().await)?;
        let name =
            TableName::new(&client.config.ledger_schema, format!("_tailrace_{}", ids::generate_random_hex(8))).to_sql();
        let create_sql = format!(
            "CREATE EXTERNAL TABLE {name} ({}) LOCATION ({}) FORMAT {format} ENCODING 'UTF8'",
            format_column_definitions(columns),
            quote_literal(endpoint.location().expose_url())
        );
        client.execute(&create_sql).await?;
        Ok((endpoint, name))
    }
}

pub struct ExternalTableMethod<'a> {
    pub loader: &'a SegmentLoader,
    /// The external table's `FORMAT` clause.
    pub format: &'static str,
}

#[async_trait]
impl LoadMethod for ExternalTableMethod<'_> {
    async fn insert(&self, client: &Client, table: &str, columns: &Columns, rows: Chunks<'_>) -> Result<InsertResult> {
        let cluster_info = client.get_cluster_info().await?;
        // Versions after Greenplum 6 store the rows of a randomly distributed table on the segments that read them.
        let redistributes = !client.is_greenplum_6() && cluster_info.segment_count > cluster_info.max_external_readers;
        let redistribute_sql = if redistributes { "SET LOCAL gp_force_random_redistribution = on;" } else { "" };
        client.execute_batch(&(build_queue_depth_sql(cluster_info) + redistribute_sql)).await?;
        let (endpoint, relation) = self.loader.create_external_table(client, columns, self.format).await?;
        let column_names = quote_identifiers(columns.iter().map(|(name, _)| name));
        let insert_sql = format!("INSERT INTO {table} ({column_names}) SELECT {column_names} FROM {relation}");
        let mut statement = std::pin::pin!(client.inner.execute_typed(&insert_sql, &[]));
        let send_future = rows.try_for_each(|chunk| endpoint.send(chunk).map(Ok));
        let insert_result = tokio::select! {
            send_result = send_future => {
                send_result?;
                endpoint.finish();
                statement.await
            }
            early_result = &mut statement => match early_result {
                Ok(_) => return Err(Error::transient("the segments stopped reading before the end of the rows")),
                error_result => error_result,
            },
        };
        match &insert_result {
            Ok(_) => client.execute_batch(&format!("DROP EXTERNAL TABLE {relation}")).await?,
            Err(_) => drop(self.loader.lock_probe_cache().remove(&client.config.name)),
        }
        Ok(insert_result)
    }
}

/// Segments redistribute rows through queues whose depth applies per pair of segments, so in a small cluster the queues
/// fill immediately. Returns SQL that raises each depth to `default * REFERENCE_SEGMENT_COUNT / segment_count`.
fn build_queue_depth_sql(cluster_info: &ClusterInfo) -> String {
    map_join(DEPTH_SETTINGS.into_iter().zip(cluster_info.queue_depths), "", |((name, default), current)| {
        let depth = default * REFERENCE_SEGMENT_COUNT / cluster_info.segment_count.max(1);
        if (default..depth).contains(&current) { format!("SET LOCAL {name} = {depth};") } else { String::new() }
    })
}

/// Runs `statement`, for which the segments must connect to `location`. Returns the blocking reason if they cannot.
pub async fn run_probe(client: &Client, statement: &str, location: &ExternalLocation) -> Result<Option<String>> {
    client.execute_batch(&format!("SAVEPOINT probe;SET LOCAL statement_timeout = '{PROBE_TIMEOUT}'")).await?;
    let started_at = Instant::now();
    let Err(error) = client.try_query(statement).await else { return Ok(None) };
    if error.code() == Some(&SqlState::QUERY_CANCELED) {
        // The timeout may have expired in a resource queue. If the worker is unreachable, the load itself fails later.
        client.execute_batch("ROLLBACK TO probe").await?;
        if client.describe_queue_wait(started_at).await?.is_some() {
            return Ok(None);
        }
    }
    let cause = match error.code().map(|code| code.code()) {
        Some("57014") => format!("timed out after {PROBE_TIMEOUT}"),
        // A segment that is down does not show whether the worker is reachable.
        None | Some("58M01" | "57P01" | "57P03") => return Err(classify_error(error)),
        _ => {
            let message = strip_segment_suffix(error.as_db_error().map_or("", DbError::message));
            location.redact_path(message.rsplit("\": ").next().unwrap_or_default())
        }
    };
    let hint = "check --gpfdist-listen and --gpfdist-advertise";
    Ok(Some(format!("the segments cannot reach this worker at {location} ({cause}); {hint}")))
}

/// Rolls back a probe's transaction. A permanent or usage error would fail the load too, so it is a blocking reason.
pub async fn finish_probe(client: &Client, probe_result: Result<Option<String>>) -> Result<Option<String>> {
    client.execute_batch("ROLLBACK").await?;
    match probe_result {
        Err(error) if matches!(error.kind, ErrorKind::Usage | ErrorKind::Permanent) => Ok(Some(error.message)),
        probe_result => probe_result,
    }
}
