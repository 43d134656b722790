//! The catalog metadata of a table, a view or a query.

use std::collections::BTreeMap;

use tailrace_model::{Column, Error, Result, TableName, TableSpec, has_word, map_join, parenthesize, quote_literal};
use tailrace_sql_source::{Attribute, ColumnVersion, Selection, SourceStorage, SourceVersion, relation, select};

use super::{PostgresDialect, snapshot};
use crate::client::{Client, TextRow, classify_error};
use crate::types;

/// A table that holds rows of the relation: itself, or one of its partitions or children.
pub struct LeafTable {
    pub oid: u32,
    /// Its `relfilenode`.
    pub file_id: u32,
    pub block_count: u64,
}

impl LeafTable {
    /// `row` has the columns of [`build_storage_select_list`].
    fn from_row(row: &TextRow) -> Result<Self> {
        let oid = row.get_number("oid")?;
        Ok(Self { oid, file_id: row.get_number("relfilenode")?, block_count: row.get_number("blocks")? })
    }
}

#[derive(Default)]
pub struct PostgresRelation {
    common: relation::Relation,
    /// `None` for a query.
    pub oid: Option<u32>,
    pub column_versions: BTreeMap<String, ColumnVersion>,
    /// Empty unless every row is stored in a local table, so that repeated reads are deterministic.
    pub leaves: Vec<LeafTable>,
    pub size_bytes: u64,
    /// Whether `ctid` and `xmin` can be read and have their heap semantics.
    pub has_heap_system_columns: bool,
    /// Whether `COPY table` gives what `SELECT` would.
    pub is_plain_table: bool,
    pub is_locked_before_snapshot: bool,
}

impl std::ops::Deref for PostgresRelation {
    type Target = relation::Relation;

    fn deref(&self) -> &Self::Target {
        &self.common
    }
}

impl PostgresRelation {
    pub async fn from_table(client: &Client, name: &TableName, is_locked_before_snapshot: bool) -> Result<Self> {
        let oid = format!("{}::regclass", quote_literal(&name.to_sql()));
        let storage_columns = build_storage_select_list(client);
        let generated_condition = if client.server_version >= 120_000 { "a.attgenerated <> ''" } else { "false" };
        let sql = format!(
            "SELECT a.attname, a.attnum, a.atttypid, format_type(a.atttypid, a.atttypmod) AS type, a.attnotnull, a.xmin, {generated_condition} AS generated \
             FROM pg_attribute a WHERE a.attrelid = {oid} AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum;\
             SELECT {storage_columns}, c.relhassubclass, (SELECT i.indkey FROM pg_index i WHERE i.indrelid = {oid} AND i.indisprimary) AS primary_key \
             FROM pg_class c WHERE c.oid = {oid}"
        );
        let mut rows = client.query(&sql).await?;
        let table_row = rows.pop().filter(|_| !rows.is_empty());
        let table_row = table_row.ok_or_else(|| Error::permanent(format!("{name} has no columns")))?;
        let mut relation = Self { oid: Some(table_row.get_number("oid")?), ..Self::default() };
        for row in &rows {
            let column = types::resolve_column(client, row).await?;
            let declared_type = (!types::is_built_in(row.get_number("atttypid")?)).then(|| row.get_text("type"));
            let version = ColumnVersion(row.get_number("attnum")?, row.get_number("xmin")?);
            let not_null = row.get_bool("attnotnull");
            relation.column_versions.insert(column.name.clone(), version);
            relation.common.attributes.push(Attribute { not_null, declared_type, ..column.into() });
        }
        relation.common.from_clause = name.to_sql();
        relation.common.primary_key = types::resolve_attribute_names(&table_row.get_text("primary_key"), &rows);

        let relkind = table_row.get_text("relkind");
        let has_children = table_row.get_bool("relhassubclass");
        let descendants_cte = build_descendants_cte(&oid);
        let sql = format!("{descendants_cte} SELECT {storage_columns} FROM tree JOIN pg_class c ON c.oid = tree.oid");
        let descendants = if has_children { client.query(&sql).await? } else { Vec::new() };
        let storage_rows: Vec<_> =
            [&table_row].into_iter().chain(&descendants).filter(|row| row.get("relkind") != Some("p")).collect();
        if storage_rows.iter().all(|row| matches!(row.get("relkind"), Some("r" | "m"))) {
            relation.leaves = storage_rows.iter().copied().map(LeafTable::from_row).collect::<Result<_>>()?;
            relation.size_bytes = storage_rows.iter().map(|row| row.get_number::<u64>("bytes")).sum::<Result<_>>()?;
            // Reading system columns requires a table-level grant, as locking the table does.
            relation.has_heap_system_columns =
                (is_locked_before_snapshot || relkind == "m") && storage_rows.iter().all(|row| row.get_bool("heap"));
        }
        client.execute_batch(&client.build_statement_memory_sql(descendants.len())).await?;
        relation.is_plain_table = relkind == "r" && !has_children && !rows.iter().any(|row| row.get_bool("generated"));
        relation.common.has_inheritance_children = relkind == "r" && !descendants.is_empty() && !client.is_greenplum;
        // Before PostgreSQL 11 a view cannot be locked, and its lock does not cover the tables that its functions read.
        relation.is_locked_before_snapshot = is_locked_before_snapshot && relkind != "v";
        Ok(relation)
    }

    pub async fn from_query(client: &Client, query: &str) -> Result<Self> {
        let from_clause = format!("{} AS query", parenthesize(query));
        let attributes = describe_query(client, &format!("SELECT * FROM {from_clause}")).await?;
        Ok(Self { common: relation::Relation { from_clause, attributes, ..Default::default() }, ..Self::default() })
    }

    pub async fn build_selection(&self, client: &Client, table: &TableSpec) -> Result<Selection> {
        let described_attributes = match Selection::build_describe_query(table, self) {
            Some(query) => Some(describe_query(client, &query).await?),
            None => None,
        };
        let mut may_repeat_rows = false;
        if let Some(select_list) = select::get_select_expressions(table).map(|select_list| select_list.to_lowercase()) {
            let functions = client.query_column("SELECT DISTINCT lower(proname) FROM pg_proc WHERE proretset").await?;
            may_repeat_rows = functions.iter().any(|name| has_word(&select_list, name));
        }
        Selection::new(&PostgresDialect, table, self, described_attributes, may_repeat_rows)
    }

    /// Reads the catalog metadata that a saved position depends on, to detect changes that write no row.
    pub async fn read_version(&self, client: &Client, finds_backdated: bool) -> Result<(SourceVersion, SourceStorage)> {
        let mut version = SourceVersion { relation_id: self.oid, ..SourceVersion::default() };
        let mut storage = SourceStorage::default();
        let mut dependencies = Vec::new();
        if self.leaves.is_empty() {
            dependencies = self.read_dependencies(client, &mut version).await?;
        } else {
            version.columns = self.column_versions.clone();
            // Reading a system column requires a table-level grant, as locking the table does.
            storage.table_id_expression =
                (self.is_locked_before_snapshot && self.leaves.len() > 1).then_some("tableoid");
            storage.finds_rewritten_rows = self.has_heap_system_columns && finds_backdated;
        }
        for LeafTable { oid, file_id, block_count } in self.leaves.iter().chain(&dependencies) {
            version.file_ids.insert(*oid, *file_id);
            storage.empty_table_ids.extend((*block_count == 0).then_some(*oid));
        }
        let has_custom_types = self.attributes.iter().any(|attribute| attribute.declared_type.is_some());
        if let Some(oid) = self.oid.filter(|_| has_custom_types) {
            let labels_query = format!(
                "SELECT e.oid, hashtext(enumlabel) & 2147483647 AS hash FROM pg_attribute JOIN pg_type t ON t.oid = atttypid \
                 JOIN pg_enum e ON enumtypid IN (t.oid, typelem, typbasetype) WHERE attrelid = {oid}"
            );
            for row in client.query(&labels_query).await? {
                version.enum_label_hashes.insert(row.get_number("oid")?, row.get_number("hash")?);
            }
        }
        Ok((version, storage))
    }

    /// For a view or a query: records the definitions that it depends on in `version`, and returns the tables that it
    /// reads. Planning the query locks exactly those tables.
    async fn read_dependencies(&self, client: &Client, version: &mut SourceVersion) -> Result<Vec<LeafTable>> {
        snapshot::lock_and_estimate(client, &format!("SELECT * FROM {}", self.from_clause)).await?;
        let sql = format!(
            "SELECT {}, CASE WHEN c.relkind = 'v' THEN md5(pg_get_viewdef(c.oid)) END AS view, \
             (SELECT count(*) FROM pg_attribute WHERE attrelid = c.oid AND attisdropped) AS dropped_columns, \
             to_json(ARRAY(SELECT hashtext(attname) & 2147483647 FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum)) AS names, \
             EXISTS (SELECT 1 FROM pg_inherits WHERE inhrelid = c.oid) AS is_partition FROM pg_class c \
             WHERE c.relkind IN ('r', 'p', 'm', 'v', 'f') AND c.oid = ANY (ARRAY(SELECT relation FROM pg_locks \
             WHERE pid = pg_backend_pid() AND locktype = 'relation' AND relation >= 16384)) ORDER BY c.oid",
            build_storage_select_list(client)
        );
        let rows = client.query(&sql).await?;
        let definition = map_join(rows.iter().filter(|row| !row.get_bool("is_partition")), ",", |row| {
            ["oid", "view", "dropped_columns"].map(|name| row.get_text(name)).join(" ")
        });
        version.definition = tailrace_model::ids::hash_json(&definition);
        // A view refers to columns by number, and a query by name.
        for row in rows.iter().filter(|row| self.oid.is_none() && !row.get_bool("is_partition")) {
            version.column_name_hashes.insert(row.get_number("oid")?, row.get_json("names")?);
        }
        let tables = rows.iter().filter(|row| row.get("blocks").is_some());
        let leaves: Vec<_> = tables.map(LeafTable::from_row).collect::<Result<_>>()?;
        client.execute_batch(&client.build_statement_memory_sql(leaves.len())).await?;
        Ok(leaves)
    }
}

/// Returns a select list on `pg_class c` that describes a table's storage. Only a table with data files is measured,
/// since measuring a partitioned PAX table crashes older versions of Cloudberry.
fn build_storage_select_list(client: &Client) -> String {
    let is_heap = match client.server_version {
        _ if client.is_greenplum => "false",
        120_000.. => "c.relam = 2",
        _ => "true",
    };
    let relkind = get_relkind_expression(client);
    let has_files = format!("{relkind} IN ('r', 'm')");
    format!(
        "c.oid, c.relfilenode, {relkind} AS relkind, {is_heap} AS heap, CASE WHEN {has_files} THEN pg_table_size(c.oid) END AS bytes, \
         CASE WHEN {has_files} THEN pg_relation_size(c.oid) / current_setting('block_size')::int END AS blocks"
    )
}

/// Returns SQL for the `relkind` of `pg_class c`. As in later versions, Greenplum 6's external tables are foreign.
pub fn get_relkind_expression(client: &Client) -> &'static str {
    if client.is_greenplum_6() { "CASE c.relstorage WHEN 'x' THEN 'f' ELSE c.relkind END" } else { "c.relkind" }
}

/// Returns a CTE, `tree(oid)`, of the descendants of the table `oid`.
fn build_descendants_cte(oid: &str) -> String {
    format!(
        "WITH RECURSIVE tree(oid) AS (SELECT inhrelid FROM pg_inherits WHERE inhparent = {oid} \
         UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)"
    )
}

/// A query for the table's oid, which gives no row if there is no such table.
pub fn build_oid_query(name: &TableName) -> String {
    let condition = types::build_table_name_condition(name);
    format!("SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE {condition}")
}

pub async fn count_partitions(client: &Client, name: &TableName) -> Result<usize> {
    let descendants_cte = build_descendants_cte(&format!("({})", build_oid_query(name)));
    client.query_one(&format!("{descendants_cte} SELECT count(*) FROM tree")).await?.get_number("count")
}

/// Returns the columns of `query`. The driver resolves only built-in types, since for other types it would keep a
/// prepared statement beyond this transaction.
async fn describe_query(client: &Client, query: &str) -> Result<Vec<Attribute>> {
    let empty_query = format!("(SELECT * FROM {} AS q LIMIT 0)", parenthesize(query));
    let build_null_row_query = |select_list: &str, aliases: &str| {
        format!("SELECT {select_list} FROM (SELECT 1) one LEFT JOIN {empty_query} AS q{aliases} ON true")
    };
    let null_row = client.query_one(&build_null_row_query("q.*", "")).await?;
    let names: Vec<_> = null_row.iter_cells().map(|(name, _)| name).collect();
    let aliases = format!("({})", map_join(0..names.len(), ", ", |index| format!("c{index}")));
    let oid_columns = map_join(0..names.len(), ", ", |index| format!("pg_typeof(c{index})::oid"));
    let oids = client.query_one(&build_null_row_query(&oid_columns, &aliases)).await?;
    let oids: Vec<u32> = oids.iter_cells().map(|(_, oid)| oid.unwrap_or_default().parse().unwrap_or(0)).collect();
    let built_in_columns = map_join(oids.iter().enumerate(), ", ", |(index, oid)| {
        if types::is_built_in(*oid) { format!("c{index}") } else { "0".to_owned() }
    });
    let sql = format!("SELECT {built_in_columns} FROM {empty_query} AS q{aliases}");
    let statement = client.inner.prepare(&sql).await.map_err(classify_error)?;
    let type_names = map_join(oids.iter().zip(statement.columns()), ", ", |(oid, column)| {
        format!("format_type({oid}, {})", column.type_modifier())
    });
    drop(statement);
    let type_names = client.query_one(&format!("SELECT {type_names}")).await?;
    let mut columns = Vec::new();
    for ((name, oid), (_, type_name)) in names.into_iter().zip(oids).zip(type_names.iter_cells()) {
        let data_type = types::resolve_data_type(client, oid, type_name.unwrap_or_default()).await?;
        columns.push(Column::new(name, data_type).into());
    }
    relation::check_unique_column_names(&columns).map(|()| columns)
}
