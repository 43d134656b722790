//! Compares a table with its source: first checksums by key range, then rows in the ranges that differ.

use std::collections::{BTreeMap, BTreeSet};

use futures::{TryFutureExt, try_join};
use serde::Serialize;
use tailrace_connector_api::{ChecksumInput, ChecksumReader, ComparisonSide, HashedRow, KeyRange};
use tailrace_model::{Column, DataType, Error, Result, TableSpec, map_join, truncate_text};

const SUBRANGE_COUNT: usize = 64;
/// A differing range with more rows or values than these limits is subdivided instead of being listed.
const MAX_LISTED_ROWS: usize = 100_000;
const MAX_LISTED_VALUES: usize = 2_000_000;
/// Inspecting a range scans the table again, so only the first few ranges are inspected.
const MAX_RANGE_INSPECTIONS: usize = 8;
pub const MAX_SAMPLE_KEYS: usize = 20;

#[derive(Debug, Default, Serialize)]
pub struct Comparison {
    pub source_rows: u64,
    pub target_rows: u64,
    pub ranges: Vec<DifferingRange>,
    pub keys: Vec<DifferingKey>,
    #[serde(skip)]
    pub scope: Option<RepairScope>,
}

/// Conditions that select the differing ranges on each side.
#[derive(Debug)]
pub struct RepairScope {
    pub source: String,
    pub target: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct DifferingRange {
    #[serde(flatten)]
    pub range: KeyRange,
    pub source_rows: u64,
    pub target_rows: u64,
}

#[derive(Debug, Serialize)]
pub struct DifferingKey {
    pub key: String,
    pub difference: &'static str,
    /// The columns in which a changed row differs.
    pub columns: Vec<String>,
}

impl Comparison {
    pub fn describe_mismatch(&self) -> Option<String> {
        let Self { source_rows, target_rows, ranges, keys, .. } = self;
        let columns = BTreeSet::from_iter(keys.iter().flat_map(|key| &key.columns));
        let columns = truncate_text(&map_join(columns, ", ", |name| format!("\"{name}\"")), 200);
        let columns = if columns.is_empty() { columns } else { format!(" in {columns}") };
        (!ranges.is_empty())
            .then(|| format!("the source ({source_rows} rows) and the target ({target_rows} rows) differ{columns}"))
    }
}

pub fn get_row_limit(columns: &[Column]) -> usize {
    MAX_LISTED_ROWS.min(MAX_LISTED_VALUES / columns.len().max(1))
}

pub async fn compare_by_checksums(
    table: &TableSpec,
    source: &mut dyn ChecksumReader,
    target: &mut dyn ChecksumReader,
) -> Result<Comparison> {
    let ((source_columns, key), (target_columns, _)) = try_join!(
        source.begin_snapshot(table, ComparisonSide::Source).map_err(|error| error.context("the source")),
        target.begin_snapshot(table, ComparisonSide::Target).map_err(|error| error.context("the target"))
    )?;
    let (columns, key) = resolve_columns(&source_columns, &key, &target_columns)?;
    let uses_native_hash = source.compute_sample_hash().await? == target.compute_sample_hash().await?;
    let key_range = &KeyRange::default();
    let build_input = |side| ChecksumInput { table, side, columns: &columns, key: &key, key_range, uses_native_hash };
    let source_input = build_input(ComparisonSide::Source);
    let target_input = build_input(ComparisonSide::Target);
    let mut comparer = RangeComparer { source, target, source_input, target_input };

    let mut comparison = comparer.compare_subranges(key_range).await?;
    let mut pending_ranges: Vec<_> = comparison.ranges.iter().rev().cloned().collect();
    for _ in 0..MAX_RANGE_INSPECTIONS {
        let Some(pending) = pending_ranges.pop().filter(|_| comparison.keys.len() < MAX_SAMPLE_KEYS) else { break };
        if pending.source_rows.max(pending.target_rows) <= get_row_limit(&columns) as u64 {
            comparison.keys.extend(comparer.fetch_differing_keys(&pending.range).await?);
        } else {
            let subranges = comparer.compare_subranges(&pending.range).await?.ranges;
            pending_ranges.extend(subranges.into_iter().rev().filter(|subrange| subrange.range != pending.range));
        }
    }
    comparison.keys.truncate(MAX_SAMPLE_KEYS);
    let ranges: Vec<_> = comparison.ranges.iter().map(|differing| differing.range.clone()).collect();
    let source_condition = comparer.source.build_condition(source_input, &ranges);
    let target_condition = comparer.target.build_condition(target_input, &ranges);
    comparison.scope = source_condition.zip(target_condition).map(|(source, target)| RepairScope { source, target });
    try_join!(comparer.source.end_snapshot(), comparer.target.end_snapshot())?;
    Ok(comparison)
}

/// Returns the columns to compare, with their comparison types, and the subset that identifies a row.
pub fn resolve_columns(source: &[Column], key: &[String], target: &[Column]) -> Result<(Vec<Column>, Vec<Column>)> {
    let resolve_column = |Column { name, data_type }: &Column| {
        let target = target.iter().find(|column| column.name == *name);
        let target = target.ok_or_else(|| Error::permanent(format!("the target has no column \"{name}\"")))?;
        Ok(Column { name: name.clone(), data_type: choose_comparison_type(data_type, &target.data_type) })
    };
    let columns: Vec<_> = source.iter().map(resolve_column).collect::<Result<_>>()?;
    let mut key: Vec<_> = key.iter().filter_map(|name| columns.iter().find(|c| c.name == *name)).cloned().collect();
    if key.is_empty() {
        key = columns.iter().take(3).cloned().collect();
    }
    Ok((columns, key))
}

/// Returns the type in which comparing the two sides neither hides a difference nor reports a false one.
fn choose_comparison_type(source: &DataType, target: &DataType) -> DataType {
    let is_decimal = |data_type: &DataType| data_type.name == "numeric";
    match source.is_number() && target.is_number() && (is_decimal(source) || is_decimal(target)) {
        _ if source == target => source.clone(),
        true => DataType { is_array: source.is_array, ..DataType::from_name("numeric") },
        false if target.is_text() => target.as_text(),
        false if target.can_represent(source) || source.is_text() => target.clone(),
        false => source.clone(),
    }
}

struct RangeComparer<'a> {
    source: &'a mut dyn ChecksumReader,
    target: &'a mut dyn ChecksumReader,
    source_input: ChecksumInput<'a>,
    target_input: ChecksumInput<'a>,
}

impl RangeComparer<'_> {
    async fn compare_subranges(&mut self, key_range: &KeyRange) -> Result<Comparison> {
        let source_input = ChecksumInput { key_range, ..self.source_input };
        let target_input = ChecksumInput { key_range, ..self.target_input };
        let mut bounds = self.source.find_range_bounds(source_input, SUBRANGE_COUNT).await?;
        if bounds.is_empty() {
            bounds = self.target.find_range_bounds(target_input, SUBRANGE_COUNT).await?;
        }
        let source = self.source.compute_checksums(source_input, &bounds);
        let (source, target) = try_join!(source, self.target.compute_checksums(target_input, &bounds))?;
        let inner = bounds.into_iter().map(Some);
        let edges: Vec<_> = [key_range.from.clone()].into_iter().chain(inner).chain([key_range.to.clone()]).collect();
        let differing = source.iter().zip(&target).zip(edges.windows(2)).filter(|((left, right), _)| left != right);
        let ranges = differing.map(|((source, target), edges)| DifferingRange {
            range: KeyRange { from: edges[0].clone(), to: edges[1].clone() },
            source_rows: source.row_count,
            target_rows: target.row_count,
        });
        let source_rows = source.iter().map(|checksum| checksum.row_count).sum();
        let target_rows = target.iter().map(|checksum| checksum.row_count).sum();
        Ok(Comparison { source_rows, target_rows, ranges: ranges.collect(), ..Comparison::default() })
    }

    async fn fetch_differing_keys(&mut self, key_range: &KeyRange) -> Result<Vec<DifferingKey>> {
        let (columns, limit) = (self.source_input.columns, get_row_limit(self.source_input.columns));
        let source = self.source.list_hashed_rows(ChecksumInput { key_range, ..self.source_input }, limit);
        let target = self.target.list_hashed_rows(ChecksumInput { key_range, ..self.target_input }, limit);
        try_join!(source, target).map(|(source, target)| find_differing_keys(columns, source, target))
    }
}

pub fn find_differing_keys(columns: &[Column], source: Vec<HashedRow>, target: Vec<HashedRow>) -> Vec<DifferingKey> {
    let mut count_differences: BTreeMap<String, BTreeMap<Vec<u32>, i64>> = BTreeMap::new();
    for (rows, weight) in [(source, 1), (target, -1)] {
        for HashedRow { key, hashes } in rows {
            *count_differences.entry(key).or_default().entry(hashes).or_default() += weight;
        }
    }
    let differing = count_differences.into_iter().filter_map(|(key, rows)| {
        let find_row = |sign: i64| rows.iter().find(|(_, count)| count.signum() == sign).map(|(hashes, _)| hashes);
        let (difference, columns) = match (find_row(1), find_row(-1)) {
            (Some(source), Some(target)) => {
                let changed = columns.iter().zip(source.iter().zip(target)).filter(|(_, (left, right))| left != right);
                ("changed", changed.map(|(column, _)| column.name.clone()).collect())
            }
            (Some(_), None) => ("missing", Vec::new()),
            (None, Some(_)) => ("extra", Vec::new()),
            (None, None) => return None,
        };
        Some(DifferingKey { key, difference, columns })
    });
    differing.collect()
}
