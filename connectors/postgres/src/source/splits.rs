//! Divides a selection into splits: by `ctid` if the server supports TID range scans, otherwise by a key.

use tailrace_connector_api::PlanContext;
use tailrace_model::{Consistency, Result, SourcePlan, TableSpec, map_join, quote_identifier, quote_identifiers};
use tailrace_sql_source::{Selection, build_where_clause, split};

use super::relation::PostgresRelation;
use super::snapshot::{SizeEstimate, lock_and_estimate};
use super::{PostgresDialect, PostgresSource, SourceDetail};
use crate::client::Client;

const SAMPLE_ROWS_PER_RANGE: u64 = 300;

pub struct SplitPlan {
    pub splits: Vec<String>,
    pub is_parallel_read: bool,
    pub consistency: Consistency,
    pub estimate: SizeEstimate,
    /// A condition that applies to every split.
    pub common_condition: Option<String>,
}

pub async fn plan_splits(
    source: &PostgresSource,
    table: &TableSpec,
    relation: &PostgresRelation,
    selection: &Selection,
    mut estimate: SizeEstimate,
    context: PlanContext<'_>,
    notes: &mut Vec<String>,
) -> Result<SplitPlan> {
    let client = &source.client;
    let can_share = source.can_share_snapshots();
    let config = &table.config;
    let filter = build_where_clause([selection.filter.clone()]);
    if selection.filter.is_none() {
        estimate.byte_count = estimate.byte_count.max(relation.size_bytes);
    }
    let split_by = config.split_by.as_ref().map(|name| relation.find_attribute("split_by", name)).transpose()?;
    let is_stored = !relation.leaves.is_empty();
    let is_countable = (is_stored || split_by.is_some()) && relation.size_bytes <= split::MAX_EXACT_COUNT_BYTES;
    if config.split_rows.is_some() && is_countable {
        estimate.row_count = client.count_rows(&format!("{}{filter}", relation.from_clause)).await?;
    }
    let is_splitting_free = can_share && context.always_stages;
    let split_count = split::choose_split_count(table, estimate.row_count, estimate.byte_count, is_splitting_free);
    let consistency = config.consistency.unwrap_or(Consistency::Snapshot);
    let single_split = SplitPlan {
        splits: vec![String::new()],
        is_parallel_read: false,
        consistency,
        estimate,
        common_condition: None,
    };
    let can_split_automatically = is_stored && selection.is_deterministic;
    let supports_tid_ranges = relation.has_heap_system_columns && client.server_version >= 140_000;
    if can_share
        && split_by.is_none()
        && can_split_automatically
        && consistency == Consistency::Snapshot
        && supports_tid_ranges
    {
        let may_be_parallel =
            split_count == 1 && config.split_rows.is_none() && context.allows_parallel_read && !context.always_stages;
        let mut parallel_count = split::choose_parallel_split_count(relation.size_bytes).filter(|_| may_be_parallel);
        if parallel_count.is_some() && selection.filter.is_some() {
            // The ranges scan the whole table, whereas a selective filter may use an index.
            let table_estimate = lock_and_estimate(client, &format!("SELECT FROM {}", relation.from_clause)).await?;
            parallel_count.take_if(|_| estimate.row_count < table_estimate.row_count / 4);
        }
        // Ranges are read through the parent, the only table that some roles may read, and so apply to every partition.
        let block_counts: Vec<_> = relation.leaves.iter().map(|leaf| leaf.block_count).collect();
        let blocks = split::compute_block_bounds(&block_counts, parallel_count.unwrap_or(split_count));
        if split_count == 1 && blocks.is_empty() {
            return Ok(single_split);
        }
        let bounds: Vec<_> = blocks.iter().map(|block| format!("'({block},0)'::tid")).collect();
        // A partition attached meanwhile would otherwise be read by the later splits only.
        let common_condition = (!relation.is_plain_table)
            .then(|| format!("tableoid IN ({})", map_join(&relation.leaves, ", ", |leaf| leaf.oid.to_string())));
        let splits = split::build_range_conditions("ctid", &bounds);
        return Ok(SplitPlan { splits, is_parallel_read: parallel_count.is_some(), common_condition, ..single_split });
    }
    // Greenplum's segments already read in parallel, so the single snapshot is kept unless the job requests splits.
    let requests_splits = config.split_rows.is_some() || split_by.is_some() || config.consistency.is_some();
    let keeps_single_split = client.is_greenplum && !requests_splits;
    if split_count == 1 || keeps_single_split || !(can_share || split::allows_per_split_snapshots(table)?) {
        return Ok(single_split);
    }
    let consistency = if can_share { consistency } else { config.consistency.unwrap_or(Consistency::PerSplit) };
    let Some(&key) = split::choose_split_key(table, relation, can_split_automatically, notes)?.first() else {
        return Ok(single_split);
    };
    let sample_clause = build_sample_clause(client, relation, estimate.row_count, split_count);
    let from = format!("{}{sample_clause}{filter}", relation.from_clause);
    let bounds = query_quantiles(client, &quote_identifier(&key.column.name), &from, split_count).await;
    let bounds = bounds.map_err(|error| error.with_key_context("split_by", &config.split_by))?;
    let bounds: Vec<_> = bounds.into_iter().map(|bound| vec![bound]).collect();
    let splits = split::build_key_range_conditions(&PostgresDialect, &[key], &bounds);
    Ok(SplitPlan { splits, consistency, ..single_split })
}

/// Returns a `TABLESAMPLE` clause, possibly empty, that yields enough rows to choose `range_count` ranges.
pub fn build_sample_clause(client: &Client, relation: &PostgresRelation, row_count: u64, range_count: u64) -> String {
    // A sampled block holds adjacent keys, so it gives little more information than one row.
    let block_count: u64 = relation.leaves.iter().map(|leaf| leaf.block_count).sum();
    let row_fraction = (range_count * SAMPLE_ROWS_PER_RANGE) as f64 / row_count.max(1) as f64;
    let percent = 100.0 * row_fraction.max((range_count * 30) as f64 / block_count.max(1) as f64);
    // Greenplum 7.0 samples only heaps.
    let can_sample = client.server_version >= 90500 && !client.is_greenplum;
    if can_sample && percent < 50.0 { format!(" TABLESAMPLE SYSTEM ({percent})") } else { String::new() }
}

/// Returns distinct values, in the server's order, that divide `key` into at most `range_count` similar-sized ranges.
pub async fn query_quantiles(client: &Client, key: &str, from: &str, range_count: u64) -> Result<Vec<String>> {
    // An exact fraction would give the last key of a range, and a bound is the first of the next.
    let fractions = map_join(0..range_count, ",", |index| (index as f64 / range_count as f64 + 1e-13).to_string());
    // The minimum is dropped after duplicates, so that no range is empty by construction.
    let sql = format!(
        "SELECT DISTINCT unnest(bounds) FROM (SELECT percentile_disc('{{{fractions}}}'::float8[]) WITHIN GROUP (ORDER BY {key}) AS bounds \
         FROM {from}) AS quantiles ORDER BY 1 OFFSET 1"
    );
    client.query_column(&sql).await
}

/// Hashes the keys of `plan`'s first rows into `bucket_count` buckets. Returns the largest size over the average.
pub async fn measure_skew(client: &Client, plan: &SourcePlan, key: &[String], bucket_count: u32) -> Result<f64> {
    let query = SourceDetail::from_plan(plan)?.query.build_sql("");
    let sql = format!(
        "SELECT max(n) * {bucket_count} / sum(n) AS skew FROM (SELECT count(*) AS n FROM ({query} LIMIT 100000) AS q({}) \
         GROUP BY abs(hashtext(ROW({})::text) % {bucket_count})) AS parts",
        quote_identifiers(plan.columns.iter().map(|column| &column.name)),
        quote_identifiers(key)
    );
    Ok(client.query_one(&sql).await?.get_number::<f64>("skew")?.max(1.0))
}
