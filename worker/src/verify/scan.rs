//! Compares a table by reading both sides, for systems that cannot compute compatible checksums.
//!
//! Row hashes are summed in buckets, by the hash of their key. A second read lists the rows of the buckets that differ.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::Arc;

use arrow_array::Array;
use futures::{TryStreamExt, try_join};
use tailrace_codec::convert::Converter;
use tailrace_codec::text;
use tailrace_codec::value::ValueNormalizer;
use tailrace_connector_api::{HashedRow, KeyRange, PlanContext, RowBatchStream, Sink, Source};
use tailrace_model::{Column, Error, Load, LoadMode, Plan, Result, TargetColumn, TargetPlan, map_join};

use super::compare::{
    Comparison, DifferingRange, MAX_SAMPLE_KEYS, find_differing_keys, get_row_limit, resolve_columns,
};

const BUCKET_COUNT: usize = 1 << 16;

/// The checksums of one side, accumulated as its rows are read.
struct BucketChecksums<'a> {
    hash_builder: &'a RandomState,
    /// Each compared column's index in the side's batches.
    columns: Vec<(usize, ValueNormalizer)>,
    key: Vec<((usize, ValueNormalizer), &'a str)>,
    /// By bucket: the number of rows, and the sum of their hashes.
    checksums: Vec<(u64, u64)>,
    /// The rows in the buckets that are being listed.
    listed_rows: Vec<HashedRow>,
}

impl<'a> BucketChecksums<'a> {
    fn new(hash_builder: &'a RandomState, side_columns: &[Column], columns: &[Column], key: &'a [Column]) -> Self {
        let resolve_column = |column: &Column| {
            let index = side_columns.iter().position(|side_column| side_column.name == column.name);
            (index.unwrap_or_default(), ValueNormalizer::new(&column.data_type))
        };
        let columns = columns.iter().map(resolve_column).collect();
        let key = key.iter().map(|column| (resolve_column(column), column.name.as_str())).collect();
        Self { hash_builder, columns, key, checksums: vec![(0, 0); BUCKET_COUNT], listed_rows: Vec::new() }
    }

    async fn consume_batches(
        &mut self,
        mut row_batches: RowBatchStream,
        converter: Option<&Converter>,
        listed_buckets: &[bool],
    ) -> Result<()> {
        while let Some(row_batch) = row_batches.try_next().await? {
            let row_batch = if let Some(converter) = converter { converter.convert(row_batch)? } else { row_batch };
            // A rejected row is also missing from the target, so it must be counted or the difference would be hidden.
            for reject in row_batch.rejects {
                let bucket = self.hash_builder.hash_one(&reject.label) as usize % BUCKET_COUNT;
                self.checksums[bucket].0 += 1;
                let is_listed = listed_buckets.get(bucket) == Some(&true);
                self.listed_rows.extend(is_listed.then(|| HashedRow { key: reject.label, hashes: Vec::new() }));
            }
            let values = text::get_columns(&row_batch.batch);
            for row in 0..row_batch.batch.num_rows() {
                let text = |index: usize| values[index].is_valid(row).then(|| values[index].value(row));
                let hash = |columns: &mut dyn Iterator<Item = (usize, ValueNormalizer)>| {
                    let mut hasher = self.hash_builder.build_hasher();
                    columns.for_each(|(index, normalizer)| {
                        text(index).map(|text| normalizer.normalize(text)).hash(&mut hasher)
                    });
                    hasher.finish()
                };
                let bucket = hash(&mut self.key.iter().map(|(column, _)| *column)) as usize % BUCKET_COUNT;
                let row_hash = hash(&mut self.columns.iter().copied());
                let (row_count, hash_sum) = self.checksums[bucket];
                self.checksums[bucket] = (row_count + 1, hash_sum.wrapping_add(row_hash));
                if listed_buckets.get(bucket) == Some(&true) {
                    let format_field = |index: usize, name: &str| format!("{name}={}", text(index).unwrap_or("NULL"));
                    let key = map_join(&self.key, ", ", |((index, _), name)| format_field(*index, name));
                    let hashes = self.columns.iter().map(|column| hash(&mut [*column].into_iter()) as u32).collect();
                    self.listed_rows.push(HashedRow { key, hashes });
                }
            }
        }
        Ok(())
    }
}

pub async fn compare_by_reading(load: &Load, source: &mut dyn Source, sink: &mut dyn Sink) -> Result<Comparison> {
    let table = &load.table;
    let config = &table.config;
    if config.archive.is_some() {
        return Err(Error::permanent("the loaded files have been archived, so there is nothing to compare with"));
    }
    let needs_conversion =
        config.trim_times == Some(true) || config.replace_nul.is_some() || config.target_time_zone.is_some();
    let hash_builder = RandomState::new();
    let mut listed_buckets = Vec::new();
    let mut comparison = Comparison::default();
    loop {
        let (target_columns, target_rows) =
            sink.as_verifier()?.scan(table).await.map_err(|error| error.context("the target"))?;
        let plan = plan_full_read(load, source, &target_columns).await.map_err(|error| error.context("the source"))?;
        let (columns, key) = resolve_columns(&plan.source.columns, &plan.source.key, &target_columns)?;
        let [mut source_side, mut target_side] = [&plan.source.columns, &target_columns]
            .map(|side_columns| BucketChecksums::new(&hash_builder, side_columns, &columns, &key));
        let converter = needs_conversion.then(|| Converter::new(&plan));
        let read_source = async {
            for split in 0..plan.source.splits.len() {
                let row_batches = source.read_split(&plan.source, split, &Arc::default()).await?;
                source_side.consume_batches(row_batches, converter.as_ref(), &listed_buckets).await?;
            }
            Ok(())
        };
        try_join!(read_source, target_side.consume_batches(target_rows, None, &listed_buckets))?;
        if !listed_buckets.is_empty() {
            comparison.keys = find_differing_keys(&columns, source_side.listed_rows, target_side.listed_rows);
            comparison.keys.truncate(MAX_SAMPLE_KEYS);
            return Ok(comparison);
        }
        let source_rows: u64 = source_side.checksums.iter().map(|(row_count, _)| row_count).sum();
        let target_rows: u64 = target_side.checksums.iter().map(|(row_count, _)| row_count).sum();
        comparison = Comparison { source_rows, target_rows, ..comparison };
        if source_side.checksums == target_side.checksums {
            return Ok(comparison);
        }
        if table.mode == LoadMode::Merge && !plan.source.key_is_unique && source_rows > target_rows && !load.is_repair()
        {
            return Err(Error::permanent(
                "the source has more rows than the target, but may repeat a key, so it cannot be compared with a merged table; \
                 `verify --repair` loads any rows that are missing",
            ));
        }
        comparison.ranges.push(DifferingRange { range: KeyRange::default(), source_rows, target_rows });
        let mut remaining_rows = get_row_limit(&columns) as u64;
        let should_list = |(source, target): (&(u64, u64), &(u64, u64))| {
            let row_count = source.0.max(target.0);
            let is_listed = source != target && row_count <= remaining_rows;
            remaining_rows -= if is_listed { row_count } else { 0 };
            is_listed
        };
        listed_buckets = source_side.checksums.iter().zip(&target_side.checksums).map(should_list).collect();
    }
}

/// A plan to read every row that the target should have.
async fn plan_full_read(load: &Load, source: &mut dyn Source, target_columns: &[Column]) -> Result<Plan> {
    let mut table = load.table.clone();
    table.config.deletes = Some(tailrace_model::Deletes::Ignore);
    let context = PlanContext { target_columns, disables_sampling: true, ..PlanContext::default() };
    let source = source.plan_read(&table, context).await?;
    let resolve_column = |column: &Column| target_columns.iter().find(|target| target.name == column.name).cloned();
    let columns = source.columns.iter().map(|column| resolve_column(column).unwrap_or_else(|| column.clone()));
    let columns = columns.map(|column| TargetColumn { column, may_widen: false }).collect();
    let target = TargetPlan { columns, rejects_nul: table.config.replace_nul.is_some(), ..TargetPlan::default() };
    Ok(Plan { load: load.clone(), plan_id: String::new(), source, target })
}
