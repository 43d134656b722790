//! Reading Greenplum through its segments, which push rows into a writable external table that points at this worker.
//!
//! The table is temporary, and so can be written in a read-only transaction. It is never committed.

use futures::{StreamExt, TryStreamExt};
use tailrace_codec::text;
use tailrace_connector_api::{RowBatchStream, produce_batches};
use tailrace_gpfdist::{GpfdistServer, WriteEndpoint};
use tailrace_model::{Column, Error, Result, map_join, quote_literal};

use crate::client::{Client, classify_error};
use crate::greenplum::segments;
use crate::source::{SourceDetail, snapshot};

/// Greenplum does not always propagate these settings to its segments, which would then print floats rounded.
const SEGMENT_SETTINGS: [(&str, &str); 3] =
    [("extra_float_digits", "3"), ("lc_monetary", "C"), ("writable_external_table_bufsize", "256")];

/// A segment fails if a block waits this many seconds for the target. The value is the setting's maximum.
const RETRY_TIMEOUT_SETTING: (&str, &str) = ("gpfdist_retry_timeout", "7200");

/// Starts a transaction, and returns the statement that pushes the query's rows.
async fn start_push(
    client: &Client,
    server: &GpfdistServer,
    allow_row_security: bool,
    query: &str,
    column_count: usize,
    partition_count: usize,
) -> Result<(WriteEndpoint, String)> {
    let begin_sql =
        snapshot::build_read_begin_sql(client, "ISOLATION LEVEL REPEATABLE READ READ WRITE", allow_row_security)
            + &client.build_statement_memory_sql(partition_count);
    let endpoint = server.create_write_endpoint(client.resolve_local_address().await)?;
    let retry_timeout = client.resources.has_retry_timeout.then_some(RETRY_TIMEOUT_SETTING);
    let settings = SEGMENT_SETTINGS.into_iter().chain(retry_timeout);
    // The first table takes the query's types and distribution, so that no row is cast or moved between segments.
    let sql = format!(
        "{begin_sql}CREATE TEMPORARY TABLE _tailrace_shape ({}) WITH (appendonly = false) AS {query} WITH NO DATA;\
         CREATE WRITABLE EXTERNAL TEMPORARY TABLE _tailrace_rows (LIKE _tailrace_shape) LOCATION ({}) FORMAT 'text' ENCODING 'UTF8';\
         SELECT {} FROM gp_dist_random('gp_id');SET TRANSACTION READ ONLY",
        map_join(0..column_count, ", ", |index| format!("c{index}")),
        quote_literal(endpoint.location().expose_url()),
        map_join(settings, ", ", |(name, value)| format!("set_config('{name}', '{value}', true)")),
    );
    client.execute_batch(&sql).await?;
    Ok((endpoint, format!("INSERT INTO _tailrace_rows {query}")))
}

/// Makes each segment push a row. Returns the blocking reason if they cannot.
pub async fn probe_connectivity(client: &Client, server: &GpfdistServer) -> Result<Option<String>> {
    let cluster_info = client.get_cluster_info().await?;
    if !cluster_info.may_create_writable_tables {
        let grant = format!("ALTER ROLE {} CREATEEXTTABLE (type = 'writable')", cluster_info.quoted_role);
        return Ok(Some(format!("the role may not create writable external tables; to allow it, run {grant}")));
    }
    let probe_future = async {
        let (endpoint, insert_sql) =
            start_push(client, server, false, "SELECT gp_segment_id FROM gp_dist_random('gp_id')", 1, 0).await?;
        tokio::select! {
            blocking_reason = segments::run_probe(client, &insert_sql, endpoint.location()) => blocking_reason,
            _ = endpoint.blocks().count() => unreachable!("the block channel closes only when the endpoint finishes"),
        }
    };
    segments::finish_probe(client, probe_future.await).await
}

pub async fn read_rows(
    client: &Client,
    server: &GpfdistServer,
    detail: &SourceDetail,
    query: &str,
    columns: &[Column],
) -> Result<RowBatchStream> {
    let SourceDetail { allow_row_security, partition_count, .. } = *detail;
    let (endpoint, sql) = start_push(client, server, allow_row_security, query, columns.len(), partition_count).await?;
    snapshot::check_not_rewritten(client).await?;
    let inner_client = client.inner.clone();
    let mut batches = text::CopyTextDecoder::new(text::build_schema(columns)).decode_stream(endpoint.blocks().map(Ok));
    Ok(produce_batches(async move |mut batch_sender| {
        let push_future = async {
            let pushed_count = inner_client.execute_typed(&sql, &[]).await;
            // A segment waits for the response to each block, so all blocks have been received.
            endpoint.finish();
            let redact = |error: Error| Error { message: endpoint.location().redact_path(&error.message), ..error };
            pushed_count.map_err(|error| redact(classify_error(error)).context("reading the source"))
        };
        let receive_future = async {
            let mut row_count = 0;
            while let Some(row_batch) = batches.try_next().await? {
                row_count += row_batch.batch.num_rows() as u64;
                batch_sender.send(row_batch).await;
            }
            Ok(row_count)
        };
        let (sent, received) = futures::try_join!(push_future, receive_future)?;
        let count_error = || Error::transient(format!("the segments sent {sent} rows, but {received} were received"));
        if sent == received { Ok(()) } else { Err(count_error()) }
    }))
}
