//! An existing target table: its columns, constraints and dependent objects.

use serde::{Deserialize, Serialize};
use tailrace_model::{Column, Result, map_join, quote_literal};

use crate::client::{Client, TextRow};
use crate::greenplum::layout::KEY_INDEX_PREFIX;
use crate::types;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExistingTable {
    pub oid: u32,
    pub columns: Vec<ExistingColumn>,
    /// Changes whenever the table or a column is replaced or retyped.
    pub signature: String,
    pub may_read: bool,
    pub is_owner: bool,
    pub has_partitions: bool,
    pub partition_count: usize,
    /// On Greenplum: the first column that the table is partitioned by.
    pub partition_column: Option<String>,
    /// Whether the table or one of its partitions has triggers.
    pub has_triggers: bool,
    /// Whether the table or one of its partitions is a Greenplum 6 append-optimised table.
    pub is_append_optimised: bool,
    has_checks: bool,
    /// Whether it is an indexed Greenplum 6 heap table, whose index the planner ignores with its default settings.
    pub needs_index_hint: bool,
    pub estimated_rows: f64,
    /// Empty for a randomly distributed or replicated table.
    pub distributed_by: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExistingColumn {
    pub column: Column,
    /// The type name as the server formats it, which may be a domain or an enum.
    pub sql_type: String,
    pub is_built_in: bool,
    pub not_null: bool,
    pub has_default: bool,
    pub is_generated: bool,
}

/// Returns a query for [`ExistingTable::signature`].
pub fn build_signature_query(relation: &str) -> String {
    format!(
        "SELECT md5(string_agg(concat_ws(' ', attrelid, attname, atttypid, atttypmod), ',' ORDER BY attnum)) AS signature \
         FROM pg_attribute WHERE attrelid = {relation} AND attnum > 0 AND NOT attisdropped"
    )
}

impl ExistingTable {
    pub(super) async fn read(client: &Client, table_row: &TextRow) -> Result<Self> {
        let oid: u32 = table_row.get_number("oid")?;
        let is_identity = if client.server_version >= 100_000 { "attidentity <> ''" } else { "false" };
        let is_generated = if client.server_version >= 120_000 { "attgenerated <> ''" } else { "false" };
        let sql = format!(
            "{}SELECT attname, attnum, atttypid, format_type(atttypid, atttypmod) AS type, attnotnull, \
             atthasdef OR {is_identity} AS has_default, {is_generated} AS is_generated FROM pg_attribute \
             WHERE attrelid = {oid} AND attnum > 0 AND NOT attisdropped ORDER BY attnum;{}",
            client.build_lookup_settings_sql(),
            build_signature_query(&oid.to_string())
        );
        let mut rows = client.query(&sql).await?;
        let signature = rows.pop().map(|row| row.get_text("signature")).unwrap_or_default();
        let mut columns = Vec::new();
        for row in &rows {
            columns.push(ExistingColumn {
                column: types::resolve_column(client, row).await?,
                sql_type: row.get_text("type"),
                is_built_in: types::is_built_in(row.get_number("atttypid")?),
                not_null: row.get_bool("attnotnull"),
                has_default: row.get_bool("has_default"),
                is_generated: row.get_bool("is_generated"),
            });
        }
        let has_partitions = table_row.get_bool("relhassubclass") || table_row.get("relkind") == Some("p");
        let partition_key_query = match (client.is_greenplum_6(), client.is_greenplum) {
            (true, _) => format!(
                "SELECT paratts FROM pg_partition WHERE parrelid = {oid} AND parlevel = 0 AND NOT paristemplate"
            ),
            (_, true) => format!("SELECT partattrs FROM pg_partitioned_table WHERE partrelid = {oid}"),
            _ => "SELECT NULL".to_owned(),
        };
        let summary_query = format!(
            "{} SELECT bool_or(relhastriggers) AS relhastriggers, bool_or({}) AS append_optimised, count(*), \
             greatest(max(reltuples), sum(greatest(reltuples, 0)) FILTER (WHERE NOT relhassubclass)) AS reltuples, \
             ({partition_key_query}) AS partition_key FROM tree JOIN pg_class ON oid = part",
            build_partition_tree_cte(oid),
            get_append_optimised_condition(client)
        );
        let partition_summary = if has_partitions { Some(client.query_one(&summary_query).await?) } else { None };
        let summary_row = partition_summary.as_ref().unwrap_or(table_row);
        let partition_key = if has_partitions { summary_row.get_text("partition_key") } else { String::new() };
        Ok(Self {
            oid,
            columns,
            signature,
            may_read: table_row.get_bool("SELECT") && table_row.get_bool("has_schema_usage"),
            is_owner: table_row.get_bool("is_owner"),
            has_partitions,
            partition_count: if has_partitions { summary_row.get_number("count")? } else { 0 },
            partition_column: types::resolve_attribute_names(&partition_key, &rows).into_iter().next(),
            has_triggers: summary_row.get_bool("relhastriggers"),
            is_append_optimised: summary_row.get_bool("append_optimised"),
            has_checks: table_row.get_number::<u32>("relchecks")? > 0,
            needs_index_hint: table_row.get_bool("needs_index_hint"),
            estimated_rows: summary_row.get_number("reltuples")?,
            distributed_by: types::resolve_attribute_names(&table_row.get_text("distribution"), &rows),
        })
    }

    pub fn find_column(&self, name: &str) -> Option<&ExistingColumn> {
        self.columns.iter().find(|existing| existing.column.name == name)
    }

    /// Returns what blocks a type change of `column`: views and, on Greenplum, indexes (after version 6, unique ones).
    pub async fn list_dependent_objects(&self, client: &Client, column: &str) -> Result<Vec<String>> {
        let oid = self.oid;
        let column = quote_literal(column);
        let unique_condition = if client.is_greenplum { "indisunique" } else { "false" };
        let blocking_index_condition = if client.is_greenplum_6() { "true" } else { unique_condition };
        let query = format!(
            "WITH a AS (SELECT attnum FROM pg_attribute WHERE attrelid = {oid} AND attname = {column}) \
             SELECT 'the view ' || r.ev_class::regclass FROM a, pg_depend d JOIN pg_rewrite r ON r.oid = d.objid \
             WHERE d.classid = 'pg_rewrite'::regclass AND d.refobjid = {oid} AND d.refobjsubid = a.attnum \
             UNION SELECT 'the index ' || indexrelid::regclass FROM a, pg_index WHERE indrelid = {oid} AND a.attnum = ANY (indkey) \
             AND indexrelid::regclass::text !~ '{KEY_INDEX_PREFIX}' AND {blocking_index_condition}"
        );
        client.query_column(&query).await
    }

    /// Returns the statements that drop and recreate Tailrace's key index, if changing a column's type requires that.
    pub async fn build_key_index_rebuild_sql(&self, client: &Client) -> Result<Option<(String, String)>> {
        let query = format!(
            "SELECT 'DROP INDEX ' || indexrelid::regclass AS dropping, pg_get_indexdef(indexrelid) AS making FROM pg_index \
             WHERE indrelid = {} AND indexrelid::regclass::text ~ '{KEY_INDEX_PREFIX}' AND {}",
            self.oid,
            client.is_greenplum_6()
        );
        let index = client.query_optional(&query).await?;
        Ok(index.map(|index| (index.get_text("dropping"), index.get_text("making"))))
    }

    /// The `CHECK` constraints that involve only `columns`.
    pub async fn list_check_constraints(&self, client: &Client, columns: &[(String, String)]) -> Result<Vec<String>> {
        if !self.has_checks {
            return Ok(Vec::new());
        }
        let query = format!(
            "SELECT regexp_replace(pg_get_constraintdef(oid), ' NOT VALID$', '') AS definition FROM pg_constraint \
             WHERE conrelid = {0} AND contype = 'c' \
             AND conkey <@ ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = {0} AND attname IN ({1}))",
            self.oid,
            map_join(columns, ", ", |(name, _)| quote_literal(name))
        );
        query_constraint_definitions(client, &query).await
    }

    /// Returns a constraint that rejects the rows that match no partition.
    pub async fn build_partition_constraint(&self, client: &Client) -> Result<Vec<String>> {
        let checks_sql = "(SELECT string_agg(pg_get_expr(conbin, conrelid), ' AND ') FROM pg_constraint \
            WHERE conrelid = part AND contype = 'c')";
        let has_definitions = client.server_version >= 100_000;
        let condition = if has_definitions { "pg_get_partition_constraintdef(part)" } else { checks_sql };
        let query = format!(
            "{} SELECT 'CONSTRAINT \"no partition takes the row\" CHECK ((' || string_agg(coalesce({condition}, 'true'), ' OR ') || ') IS TRUE)' \
             AS definition FROM tree WHERE part NOT IN (SELECT inhparent FROM pg_inherits)",
            build_partition_tree_cte(self.oid)
        );
        query_constraint_definitions(client, &query).await
    }

    /// The tables whose foreign keys would make a `DELETE` here change their rows.
    pub async fn list_cascading_tables(&self, client: &Client) -> Result<Vec<String>> {
        let sql = "SELECT conrelid::regclass FROM pg_constraint WHERE contype = 'f' AND confdeltype IN ('c', 'n', 'd') AND conrelid <> confrelid AND confrelid =";
        let may_cascade = self.has_triggers && !client.is_greenplum;
        if may_cascade { client.query_column(&format!("{sql} {}", self.oid)).await } else { Ok(Vec::new()) }
    }
}

/// Returns a condition on `pg_class` for [`ExistingTable::is_append_optimised`].
pub fn get_append_optimised_condition(client: &Client) -> &str {
    if client.is_greenplum_6() { "relstorage IN ('a', 'c')" } else { "false" }
}

/// Returns a CTE, `tree(part)`, of the table `oid` and all its partitions.
fn build_partition_tree_cte(oid: u32) -> String {
    format!(
        "WITH RECURSIVE tree(part) AS (SELECT {oid}::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = part)"
    )
}

/// Session settings affect how constants are formatted, so `query` runs with the pinned ones that later parse them.
async fn query_constraint_definitions(client: &Client, query: &str) -> Result<Vec<String>> {
    let rows = client.run_transaction(query).await?;
    Ok(rows.iter().filter_map(|row| row.get("definition").map(str::to_owned)).collect())
}
