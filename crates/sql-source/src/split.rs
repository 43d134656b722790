//! Chooses a table's split count, and builds conditions that cover all its rows by construction.

use tailrace_connector_api::failpoint;
use tailrace_model::{Consistency, Error, FLIGHT_CONNECTION, Result, SqlRegion, TableSpec, limits, sql_text};

use crate::{Attribute, Dialect, Relation, SqlEngine, build_where_clause};

/// About what one worker loads in a minute. Up to this size, staging costs more than additional workers save.
const MAX_SINGLE_SPLIT_BYTES: u64 = 2 << 30;
const SPLIT_BYTES: u64 = 256 << 20;
/// A Flight client needs no staging, so it benefits from any number of streams.
const FLIGHT_SPLIT_BYTES: u64 = 64 << 20;
/// From this size, a table that needs no staging is read over several connections.
const MIN_PARALLEL_READ_BYTES: u64 = 64 << 20;
/// Enough for readers to finish at about the same time. Each split costs a query plan.
const MAX_PARALLEL_SPLITS: u64 = 64;
/// Rows are counted exactly in tables up to this size, since statistics may be stale or missing.
pub const MAX_EXACT_COUNT_BYTES: u64 = 64 << 20;

/// `is_splitting_free` is `true` if splitting neither adds a staging table nor loses the single snapshot.
pub fn choose_split_count(table: &TableSpec, row_count: u64, byte_count: u64, is_splitting_free: bool) -> u64 {
    let split_count = match table.config.split_rows {
        Some(split_rows) => row_count.div_ceil(split_rows.get()),
        None if table.target == FLIGHT_CONNECTION => byte_count.div_ceil(FLIGHT_SPLIT_BYTES),
        None if byte_count <= MAX_SINGLE_SPLIT_BYTES && !is_splitting_free => 1,
        None => byte_count.div_ceil(SPLIT_BYTES),
    };
    split_count.clamp(1, limits::MAX_SPLITS_PER_TABLE)
}

/// Returns the split count for a parallel read of a table that has `table_bytes`, if it is large enough for one.
pub fn choose_parallel_split_count(table_bytes: u64) -> Option<u64> {
    let min_bytes = failpoint::get_size_override("TAILRACE_PARALLEL_READ_BYTES").unwrap_or(MIN_PARALLEL_READ_BYTES);
    (table_bytes >= min_bytes).then(|| table_bytes.div_ceil(min_bytes.div_ceil(8).max(1)).min(MAX_PARALLEL_SPLITS))
}

/// Returns one condition for each range between the ascending `bounds`. The first and last ranges are unbounded.
pub fn build_range_conditions(expression: &str, bounds: &[String]) -> Vec<String> {
    build_ranges(bounds, |operator, bound| format!("{expression} {operator} {bound}"))
}

fn build_ranges<T>(bounds: &[T], compare: impl Fn(&str, &T) -> String) -> Vec<String> {
    let lower = [None].into_iter().chain(bounds.iter().map(|bound| Some(compare(">=", bound))));
    let upper = bounds.iter().map(|bound| Some(compare("<", bound))).chain([None]);
    lower.zip(upper).map(|(lower, upper)| Vec::from_iter(lower.into_iter().chain(upper)).join(" AND ")).collect()
}

/// Whether a source that cannot share a snapshot may be read in several splits.
pub fn allows_per_split_snapshots(table: &TableSpec) -> Result<bool> {
    match (table.config.consistency, table.config.split_rows) {
        (Some(Consistency::Snapshot), Some(_)) => {
            Err(Error::permanent("this source cannot share a snapshot among splits; set `consistency: per_split`"))
        }
        (consistency, _) => Ok(consistency != Some(Consistency::Snapshot)),
    }
}

/// Returns the `split_by` column, or a primary key prefix if `is_deterministic`. Explains an empty key in `notes`.
pub fn choose_split_key<'a>(
    table: &TableSpec,
    relation: &'a Relation,
    is_deterministic: bool,
    notes: &mut Vec<String>,
) -> Result<Vec<&'a Attribute>> {
    if let Some(name) = &table.config.split_by {
        let key = relation.find_attribute("split_by", name)?;
        let message = format!("`split_by`: the type of \"{name}\" cannot be split into ranges");
        return if key.can_split { Ok(vec![key]) } else { Err(Error::permanent(message)) };
    }
    let primary_key = relation.primary_key.iter().filter(|_| is_deterministic);
    let attributes = primary_key.map_while(|name| relation.find_attribute("key", name).ok());
    let key: Vec<_> = attributes.take_while(|attribute| attribute.can_split).collect();
    if key.is_empty() {
        let reason = if is_deterministic { "it has no key" } else { "it may not give the same rows twice" };
        notes.push(format!("read as one split, since {reason}; set `split_by` to read it in parallel"));
    }
    Ok(key)
}

/// Returns a condition that compares `key` with `bound` by `operator`, which is `<`, `>` or `>=`. It avoids row
/// constructors, which few servers support and fewer can use with an index.
pub fn build_key_comparison(dialect: &dyn Dialect, key: &[&Attribute], operator: &str, bound: &[String]) -> String {
    let name = dialect.quote_identifier(&key[0].column.name);
    let value = dialect.format_literal(&bound[0], &key[0].column.data_type);
    if key.len() == 1 {
        return format!("{name} {operator} {value}");
    }
    let strict_operator = &operator[..1];
    let remaining_comparison = build_key_comparison(dialect, &key[1..], operator, &bound[1..]);
    format!("{name} {strict_operator}= {value} AND ({name} {strict_operator} {value} OR {remaining_comparison})")
}

/// Like [`build_range_conditions`] for `key`, with NULLs in the first range. The source sorted `bounds`, so there are
/// no gaps under any collation.
pub fn build_key_range_conditions(dialect: &dyn Dialect, key: &[&Attribute], bounds: &[Vec<String>]) -> Vec<String> {
    let mut ranges = build_ranges(bounds, |operator, bound| build_key_comparison(dialect, key, operator, bound));
    if !bounds.is_empty() && !key[0].not_null {
        let null_condition = dialect.build_null_condition(&dialect.quote_identifier(&key[0].column.name));
        ranges[0] += &format!(" OR {null_condition}");
    }
    ranges
}

/// Divides `row_count` rows into at most `max_range_count` ranges by paging through the index of `key`. Each bound is
/// queried as greater than the previous one, so the bounds ascend in the same order that the conditions compare by.
pub(crate) async fn find_key_ranges(
    engine: &mut dyn SqlEngine,
    relation: &Relation,
    filter: &Option<String>,
    key: &[&Attribute],
    max_range_count: u64,
    row_count: u64,
) -> Result<Vec<String>> {
    let rows_per_range = row_count.div_ceil(max_range_count);
    let dialect = engine.dialect();
    let mut bounds = Vec::<Vec<String>>::new();
    let column_list = sql_text::map_join(key, ", ", |key| dialect.quote_identifier(&key.column.name));
    let columns = Vec::from_iter(key.iter().map(|key| key.column.clone()));

    // Counts consecutive steps that ended on a value read as NULL, such as MySQL's zero date, which cannot be a bound.
    let mut null_step_count = 0;
    while (bounds.len() as u64) < max_range_count - 1 {
        let (lower_bound_condition, offset) = match bounds.last() {
            Some(last_bound) => (build_key_comparison(&*dialect, key, ">", last_bound), rows_per_range - 1),
            None => (format!("{} IS NOT NULL", dialect.quote_identifier(&key[0].column.name)), rows_per_range),
        };
        let from = &relation.from_clause;
        let where_clause = build_where_clause([filter.clone(), Some(lower_bound_condition)]);
        let offset_clause = dialect.build_offset_clause(offset + null_step_count * rows_per_range);
        let query = format!("SELECT {column_list} FROM {from}{where_clause} ORDER BY {column_list} {offset_clause}");
        let Some(row) = engine.query_rows(&query, &columns).await?.into_iter().next() else { break };
        let bound: Option<Vec<String>> = row.into_iter().collect();
        null_step_count = if bound.is_some() { 0 } else { null_step_count + 1 };
        bounds.extend(bound);
    }
    Ok(build_key_range_conditions(&*dialect, key, &bounds))
}

/// Returns block numbers that, applied to every file, make `split_count` splits of about equal total block counts.
pub fn compute_block_bounds(blocks_per_file: &[u64], split_count: u64) -> Vec<u64> {
    let mut sizes = blocks_per_file.to_vec();
    sizes.sort_unstable();
    let total_blocks: u64 = sizes.iter().sum();
    let mut bounds = Vec::new();
    let mut exhausted_file_count = 0;
    let mut exhausted_block_count = 0;
    let cumulative_counts = (1..split_count).map(|split_index| total_blocks * split_index / split_count);
    for block_count in cumulative_counts.filter(|block_count| *block_count > 0) {
        loop {
            let bound = (block_count - exhausted_block_count).div_ceil((sizes.len() - exhausted_file_count) as u64);
            if bound <= sizes[exhausted_file_count] {
                bounds.extend((Some(&bound) < sizes.last()).then_some(bound));
                break;
            }
            exhausted_block_count += sizes[exhausted_file_count];
            exhausted_file_count += 1;
        }
    }
    bounds.dedup();
    bounds
}

/// Whether `sql` surely has the same result in every session: it uses no function call, subquery or current time.
pub fn is_deterministic(sql: &str) -> bool {
    const RELATIVE_TIME_WORDS: [&str; 4] = ["now", "today", "tomorrow", "yesterday"];
    const BEFORE_PARENTHESIS: [&str; 14] = [
        "and", "or", "not", "in", "any", "all", "between", "coalesce", "lower", "upper", "cast", "numeric", "varchar",
        "nullif",
    ];
    let is_word_character = |c: char| c.is_alphanumeric() || c == '_';
    let Ok(regions) = sql_text::split_regions(sql) else { return false };
    let mut code = String::new();
    for (region, text) in regions {
        let text = text.to_lowercase();
        match region {
            SqlRegion::Code => code.push_str(&text),
            SqlRegion::Comment => code.push(' '),
            SqlRegion::Identifier => code.push_str(" name "),
            _ if text.split(|c| !is_word_character(c)).any(|word| RELATIVE_TIME_WORDS.contains(&word)) => return false,
            _ => code.push_str(" '' "),
        }
    }
    let prefixes = code.match_indices('(').map(|(index, _)| code[..index].trim_end());
    let function_names = prefixes.filter_map(|prefix| prefix.rsplit(|c| !is_word_character(c)).next());
    let is_nondeterministic = |word: &str| {
        matches!(word, "select" | "table" | "over" | "sysdate" | "systimestamp" | "rownum" | "dbms_random")
            // Derby and Db2 write `CURRENT DATE`, and MySQL's time functions need no parentheses.
            || matches!(word, "current" | "utc_date" | "utc_time" | "utc_timestamp")
            || word.starts_with("current_")
            || word.starts_with("localtime")
    };
    function_names.filter(|name| !name.is_empty()).all(|name| BEFORE_PARENTHESIS.contains(&name))
        && !code.split(|c| !is_word_character(c)).any(is_nondeterministic)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn first_and_last_ranges_are_unbounded() {
        assert_eq!(build_range_conditions("k", &["1".into(), "5".into()]), ["k < 1", "k >= 1 AND k < 5", "k >= 5"]);
        assert_eq!(build_range_conditions("k", &[]), [""]);
    }

    #[test]
    fn block_bounds_balance_unequal_files() {
        assert_eq!(compute_block_bounds(&[100], 4), [25, 50, 75]);
        assert_eq!(compute_block_bounds(&[10, 0, 10, 100], 4), [10, 40, 70]);
        assert_eq!(compute_block_bounds(&[2], 100), [1]);
        assert!(compute_block_bounds(&[], 4).is_empty() && compute_block_bounds(&[0], 4).is_empty());
    }

    #[test]
    fn only_simple_filters_are_deterministic() {
        assert!(is_deterministic("a in (1, 2) and (b > '2024-01-01' or lower(c) = 'f(x)')"));
        for sql in [
            "a > now() - b",
            "a < current_date",
            "a > 'today'",
            "a in (select 1)",
            "\"f\" (a)",
            "random /**/ () < 1",
            "a > SYSDATE - 1",
            "a > UTC_TIMESTAMP - INTERVAL 1 DAY",
            "a < CURRENT DATE",
        ] {
            assert!(!is_deterministic(sql), "{sql}");
        }
    }
}
