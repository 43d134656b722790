//! Computes the checksums of `verify` on the server, so that no rows are transferred and Greenplum uses every segment.

use async_trait::async_trait;
use tailrace_connector_api::{ChecksumInput, ChecksumReader, ComparisonSide, HashedRow, KeyRange, RangeChecksum};
use tailrace_model::{
    Column, DataType, LoadMode, Result, SourceSpec, TableSpec, map_join, parenthesize, quote_identifier,
    quote_identifiers, quote_literal,
};
use tailrace_sql_source::{Dialect, build_where_clause, combine_conditions};

use crate::client::{Client, TextRow};
use crate::source::snapshot::{take_snapshot, take_table_snapshot};
use crate::source::{PostgresDialect, splits};

pub struct PostgresChecksums<'a> {
    client: &'a Client,
    compared_rows: Option<ComparedRows>,
}

/// The rows of one side of the comparison.
struct ComparedRows {
    query: String,
    /// A sample of `query`, which gives the bounds for the first division of a large table into ranges.
    sampled_query: String,
    columns: Vec<Column>,
    /// The columns that are `select` expressions rather than table columns.
    computed_columns: Vec<String>,
}

impl ComparedRows {
    /// Returns SQL that casts `column` to the type in which both sides compare it.
    fn build_cast(&self, column: &Column) -> String {
        let name = quote_identifier(&column.name);
        let local_column = self.columns.iter().find(|local_column| local_column.name == column.name);
        let local_type = &local_column.unwrap_or(column).data_type;
        let comparison_type = &column.data_type;
        match comparison_type.name.as_str() {
            _ if local_type.name == comparison_type.name && local_type.is_array == comparison_type.is_array => name,
            // `concat` gives the column's output text, which for `boolean` and `inet` differs from a cast to `text`.
            "text" => format!("CASE WHEN {name} IS DISTINCT FROM NULL THEN concat({name}) END"),
            _ if local_type.name == "boolean" => format!("{name}::integer::{comparison_type}"),
            _ => format!("{name}::text::{comparison_type}"),
        }
    }

    fn build_hash_expression(&self, input: ChecksumInput<'_>, columns: &[Column]) -> String {
        let row = map_join(columns, ", ", |column| build_comparable_sql(self.build_cast(column), &column.data_type));
        let row = format!("ROW({row})::text");
        if input.uses_native_hash { format!("hashtext({row})") } else { build_portable_hash(&row) }
    }

    /// Returns SQL for the first key column that sorts in the same order on every server.
    fn build_sort_key(&self, input: ChecksumInput<'_>) -> String {
        let key = &input.key[0];
        let data_type = &key.data_type;
        let is_portable = !data_type.is_array
            && (data_type.is_number() || data_type.has_seconds() || matches!(data_type.name.as_str(), "date" | "uuid"));
        match self.build_cast(key) {
            key if is_portable => key,
            key if input.uses_native_hash => format!("({key})::text COLLATE \"C\""),
            key => format!("convert_to(({key})::text, 'UTF8')"),
        }
    }

    /// Returns `rows` followed by a `WHERE` clause for the input's range.
    fn filter_by_range(&self, rows: &str, input: ChecksumInput<'_>) -> String {
        format!("{rows}{}", build_where_clause([self.build_range_condition(input, input.key_range)]))
    }

    fn build_range_condition(&self, input: ChecksumInput<'_>, range: &KeyRange) -> Option<String> {
        let key = self.build_sort_key(input);
        let format_bound = |text: &String| PostgresDialect.format_literal(text, &input.key[0].data_type);
        let null_condition = if range.from.is_none() { format!(" OR {key} IS NULL") } else { String::new() };
        let from = range.from.as_ref().map(|from| format!("{key} >= {}", format_bound(from)));
        let to = range.to.as_ref().map(|to| format!("{key} < {}{null_condition}", format_bound(to)));
        combine_conditions([from, to])
    }
}

/// Returns an expression whose text is the same for equal values on every server, regardless of version and settings.
pub fn build_comparable_sql(value: String, data_type: &DataType) -> String {
    match data_type.name.as_str() {
        "real" | "double precision" | "point" | "lseg" | "box" | "path" | "circle" | "line" | "polygon"
            if data_type.is_array =>
        {
            format!("encode(array_send({value}), 'hex')")
        }
        "real" => format!("encode(float4send({value}), 'hex')"),
        "double precision" => format!("encode(float8send({value}), 'hex')"),
        // Greenplum's segments print floats with fewer digits; the binary format has full precision.
        geometric_type @ ("point" | "lseg" | "box" | "path" | "circle" | "line") => {
            format!("encode({geometric_type}_send({value}), 'hex')")
        }
        "polygon" => format!("encode(poly_send({value}), 'hex')"),
        "numeric" if data_type.modifiers.is_empty() && !data_type.is_array => {
            format!("rtrim(rtrim(({value} + 0.0)::text, '0'), '.')")
        }
        _ => value,
    }
}

/// Returns SQL for a `bigint` hash of `expression` that does not depend on the server's version or encoding.
pub fn build_portable_hash(expression: &str) -> String {
    format!("('x' || left(md5(convert_to({expression}, 'UTF8')), 15))::bit(60)::bigint")
}

/// Returns SQL that binary-searches `bounds` for the index of the range containing `key`. NULL is in the first range.
fn build_range_index_expression(key: &str, bounds: &[String], first_index: usize) -> String {
    let (lower_bounds, remaining_bounds) = bounds.split_at(bounds.len() / 2);
    let Some((middle_bound, upper_bounds)) = remaining_bounds.split_first() else { return first_index.to_string() };
    let upper_index = build_range_index_expression(key, upper_bounds, first_index + lower_bounds.len() + 1);
    let lower_index = build_range_index_expression(key, lower_bounds, first_index);
    format!("CASE WHEN {key} >= {middle_bound} THEN {upper_index} ELSE {lower_index} END")
}

impl<'a> PostgresChecksums<'a> {
    pub fn boxed(client: &'a Client) -> Box<dyn ChecksumReader + 'a> {
        Box::new(Self { client, compared_rows: None })
    }

    fn get_compared_rows(&self) -> &ComparedRows {
        self.compared_rows.as_ref().expect("the comparison has been started")
    }
}

#[async_trait]
impl ChecksumReader for PostgresChecksums<'_> {
    async fn begin_snapshot(&mut self, table: &TableSpec, side: ComparisonSide) -> Result<(Vec<Column>, Vec<String>)> {
        let client = self.client;
        let mut key_and_version = None;
        let mut computed_columns = Vec::new();
        let (relation, select_list, filter, columns, key) = match side {
            ComparisonSide::Source => {
                let (relation, _) = take_table_snapshot(client, table).await?;
                let selection = relation.build_selection(client, table).await?;
                computed_columns.extend(selection.expression_hashes.keys().cloned());
                let initial = table.config.cursor.as_ref().zip(table.get_initial_value());
                let initial_condition = initial.map(|(cursor, value)| {
                    format!("({} < {}) IS NOT TRUE", quote_identifier(cursor), quote_literal(value))
                });
                if table.mode == LoadMode::Merge && !selection.key_is_unique {
                    let is_selected = |name: &&String| selection.columns.iter().any(|column| column.name == **name);
                    let version = table.config.version_by.iter().chain(&table.config.cursor).find(is_selected);
                    key_and_version = version.map(|name| (quote_identifiers(&selection.key), quote_identifier(name)));
                }
                let filter = build_where_clause([selection.filter, initial_condition]);
                (relation, selection.select_list, filter, selection.columns, selection.key)
            }
            ComparisonSide::Target => {
                let (relation, _) = take_snapshot(client, &SourceSpec::Table(table.into.clone()), false).await?;
                let columns = relation.list_columns();
                let filter = build_where_clause([
                    table.config.replace_where.clone(),
                    table.build_current_row_condition_for(&columns),
                ]);
                (relation, "*".to_owned(), filter, columns, Vec::new())
            }
        };
        let build_query = |sample: &str| {
            let rows = parenthesize(&format!("SELECT {select_list} FROM {}{sample}{filter}", relation.from_clause));
            match &key_and_version {
                Some((key, version)) => format!(
                    "(SELECT DISTINCT ON ({key}) * FROM {rows} AS q ORDER BY {key}, {version} DESC NULLS LAST) AS compared"
                ),
                None => format!("{rows} AS compared"),
            }
        };
        let sampled_query = build_query(&splits::build_sample_clause(client, &relation, relation.size_bytes / 100, 64));
        let query = build_query("");
        self.compared_rows = Some(ComparedRows { query, sampled_query, columns: columns.clone(), computed_columns });
        Ok((columns, key))
    }

    async fn compute_sample_hash(&mut self) -> Result<String> {
        let sql = "SELECT current_setting('server_encoding') || hashtext('a text of more than twelve bytes')";
        Ok(self.client.query_column(sql).await?.concat())
    }

    async fn find_range_bounds(&mut self, input: ChecksumInput<'_>, range_count: usize) -> Result<Vec<String>> {
        let compared = self.get_compared_rows();
        let rows = if *input.key_range == KeyRange::default() { &compared.sampled_query } else { &compared.query };
        let from = compared.filter_by_range(rows, input);
        splits::query_quantiles(self.client, &compared.build_sort_key(input), &from, range_count as u64).await
    }

    async fn compute_checksums(&mut self, input: ChecksumInput<'_>, bounds: &[String]) -> Result<Vec<RangeChecksum>> {
        let compared = self.get_compared_rows();
        let bound_literals: Vec<_> =
            bounds.iter().map(|bound| PostgresDialect.format_literal(bound, &input.key[0].data_type)).collect();
        let sql = format!(
            "SELECT ({})::integer AS range, count(*), sum({}) FROM {} GROUP BY 1",
            build_range_index_expression(&compared.build_sort_key(input), &bound_literals, 0),
            compared.build_hash_expression(input, input.columns),
            compared.filter_by_range(&compared.query, input)
        );
        let mut sums = vec![RangeChecksum::default(); bounds.len() + 1];
        for row in self.client.query(&sql).await? {
            sums[row.get_number::<usize>("range")?] =
                RangeChecksum { row_count: row.get_number("count")?, checksum: row.get_text("sum") };
        }
        Ok(sums)
    }

    async fn list_hashed_rows(&mut self, input: ChecksumInput<'_>, limit: usize) -> Result<Vec<HashedRow>> {
        let compared = self.get_compared_rows();
        let key = map_join(input.key, ", ", |key| compared.build_cast(key));
        let hashes = map_join(input.columns.chunks(1), ", ", |column| {
            format!("{} & 2147483647", compared.build_hash_expression(input, column))
        });
        let rows = compared.filter_by_range(&compared.query, input);
        let sql = format!("SELECT array_to_json(ARRAY[{hashes}]) AS hashes, {key} FROM {rows} LIMIT {limit}");
        let read_row = |row: &TextRow| {
            let values = row.iter_cells().skip(1).zip(input.key);
            let key = map_join(values, ", ", |((_, value), key)| format!("{}={}", key.name, value.unwrap_or("NULL")));
            Ok(HashedRow { key, hashes: row.get_json("hashes")? })
        };
        self.client.query(&sql).await?.iter().map(read_row).collect()
    }

    fn build_condition(&self, input: ChecksumInput<'_>, ranges: &[KeyRange]) -> Option<String> {
        let compared = Some(self.get_compared_rows())
            .filter(|compared| !compared.computed_columns.contains(&input.key[0].name))?;
        let conditions = ranges.iter().map(|range| compared.build_range_condition(input, range));
        Some(map_join(conditions.collect::<Option<Vec<_>>>()?, " OR ", |condition| format!("({condition})")))
    }

    async fn end_snapshot(&mut self) -> Result<()> {
        self.client.execute_batch("ROLLBACK").await
    }
}
