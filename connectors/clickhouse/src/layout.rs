//! Defines the table to create, or checks that the existing table is compatible with the load.

use serde::{Deserialize, Serialize};
use tailrace_journal::{LayoutRequest, TargetLayout, TargetSnapshot};
use tailrace_model::{
    Column, Error, LoadMode, Result, StringList, TableName, TableSpec, TypeFamily, has_word, map_join,
    missing_column_error,
};

use crate::catalog::{BYTES_COMMENT, ExistingColumn, ExistingTable};
use crate::http::ClickHouseClient;
use crate::quote::{quote_identifier, quote_identifiers, quote_literal, quote_table_name};
use crate::staging;
use crate::types::{self, ColumnType};

/// A column that the load fills.
#[derive(Clone, Serialize, Deserialize)]
pub struct InsertColumn {
    pub name: String,
    pub sql_type: String,
    pub is_bytes: bool,
}

#[derive(Serialize, Deserialize)]
pub enum TableDefinition {
    /// The text that follows the table name in `CREATE TABLE`.
    New(String),
    /// The existing table and, if columns are added, the text that follows its name in `ALTER TABLE`.
    Existing(Box<ExistingTable>, Option<String>),
}

/// [`TargetLayout::detail`].
#[derive(Serialize, Deserialize)]
pub struct LayoutDetail {
    pub table_name: TableName,
    pub definition: TableDefinition,
    pub insert_columns: Vec<InsertColumn>,
    pub truncates: bool,
    /// Whether `EXCHANGE TABLES` can swap the target and the staging table.
    pub can_exchange: bool,
    /// For `append`: the key and cursor columns, which identify rows that are already in the target.
    pub dedup_columns: Vec<String>,
    pub cursor: Option<String>,
    /// Number of `insert_columns` that come from the source. The rest are audit columns.
    pub source_column_count: usize,
    /// For `delete_insert`: the columns that identify a row that has moved from another partition.
    pub primary_key: Vec<String>,
    /// Whether duplicate keys are an error, because no column determines which row is newer.
    pub needs_unique_keys: bool,
}

impl TableDefinition {
    pub fn as_existing(&self) -> Option<&ExistingTable> {
        if let Self::Existing(existing, _) = self { Some(existing.as_ref()) } else { None }
    }

    /// Returns the statement that creates `table` or adds columns to it, or `None` if neither is needed.
    pub fn format_ddl(&self, table: &str) -> Option<String> {
        match self {
            Self::New(definition) => Some(format!("CREATE TABLE {table} {definition}")),
            Self::Existing(_, clause) => clause.as_ref().map(|clause| format!("ALTER TABLE {table} {clause}")),
        }
    }

    pub fn list_existing_columns(&self) -> &[ExistingColumn] {
        self.as_existing().map_or(&[], |existing| &existing.columns)
    }
}

impl LayoutDetail {
    /// The columns that the load fills, as an `INSERT` lists them.
    pub fn format_column_list(&self) -> String {
        quote_identifiers(self.insert_columns.iter().map(|insert_column| &insert_column.name))
    }
}

impl InsertColumn {
    fn to_column(&self) -> Result<Column> {
        let Self { name, sql_type, .. } = self;
        let message = format!("the column \"{name}\" is {sql_type}, which Tailrace cannot write");
        Ok(Column::new(name, ColumnType::parse(sql_type).ok_or_else(|| Error::permanent(message))?.to_data_type()))
    }

    pub fn format_definition(&self) -> String {
        let comment = if self.is_bytes { format!(" COMMENT '{BYTES_COMMENT}'") } else { String::new() };
        format!("{} {}{comment}", quote_identifier(&self.name), self.sql_type)
    }
}

pub async fn plan_layout(
    client: &ClickHouseClient,
    request: LayoutRequest<'_>,
    snapshot: &TargetSnapshot,
) -> Result<TargetLayout> {
    let LayoutRequest { table, source, truncates, is_shared, .. } = request;
    let name = client.qualify_name(&table.into);
    let existing = Option::<ExistingTable>::deserialize(&snapshot.detail)?;
    let databases = [name.schema.as_deref().unwrap_or_default(), &client.ledger_database].map(quote_literal);
    let query = format!("SELECT engine FROM system.databases WHERE name IN ({})", databases.join(", "));
    let engines = client.query_column(&query).await?;
    if let Some(engine) = engines.iter().find(|engine| !matches!(engine.as_str(), "Atomic" | "Ordinary")) {
        return Err(Error::permanent(format!("a {engine} database cannot be loaded; use an Atomic one")));
    }
    let (insert_columns, definition) = match existing {
        Some(existing) => adapt_table(&request, existing)?,
        None => define_new_table(&request)?,
    };
    let existing = definition.as_existing();
    let is_replicated = existing.is_some_and(ExistingTable::is_replicated);
    let can_exchange = !is_replicated && engines.iter().all(|engine| engine == "Atomic");
    let mut notes = Vec::new();
    if truncates && !can_exchange && existing.is_some_and(|existing| !existing.partition_key.is_empty()) {
        notes.push("this table cannot be swapped, so its partitions are replaced one by one".to_owned());
    }
    for oversized_table in staging::list_tables(client, staging::OVERSIZED_PREFIX).await? {
        let reason = "is a replaced table that is over the server's max_table_size_to_drop; drop it by hand";
        notes.push(format!("{} {reason}", client.quote_ledger_table(&oversized_table)));
    }
    let cursor = table.config.cursor.clone();
    let keeps_rows = !truncates && !snapshot.is_empty;
    let may_be_stale = keeps_rows && source.overlap.may_be_stale();
    let may_overlap = table.mode == LoadMode::Append && (cursor.is_some() || may_be_stale);
    if may_overlap && !source.key_is_unique && table.config.key.is_none() {
        return Err(Error::permanent(
            "on ClickHouse, `append` with a `cursor` or --backfill needs a `key`, to identify the rows that are already in the table",
        ));
    }
    let dedup_columns = source.key.iter().chain(&cursor).filter(|_| may_overlap && keeps_rows).cloned().collect();
    let may_move = table.mode == LoadMode::DeleteInsert && keeps_rows && !is_shared;
    let primary_key = source.primary_key.iter().filter(|_| may_move).cloned().collect();
    let has_version = table.config.version_by.is_some() || cursor.is_some();
    let needs_unique_keys = table.mode == LoadMode::Merge && !source.key_is_unique && !has_version;
    let ddl = definition.format_ddl(&quote_table_name(&name));
    let columns = insert_columns.iter().map(InsertColumn::to_column).collect::<Result<_>>()?;
    let detail = LayoutDetail {
        table_name: name,
        definition,
        insert_columns,
        truncates,
        can_exchange,
        dedup_columns,
        cursor,
        source_column_count: source.columns.len(),
        primary_key,
        needs_unique_keys,
    };
    Ok(TargetLayout { columns, ddl: Vec::from_iter(ddl), notes, detail: serde_json::to_value(detail)? })
}

fn build_insert_column(request: &LayoutRequest<'_>, column: &Column, is_nullable: bool) -> InsertColumn {
    let Column { name, data_type } = column;
    let is_configured = request.table.config.columns.as_ref().is_some_and(|columns| columns.contains_key(name));
    let is_bytes = data_type.get_family() == TypeFamily::Bytes && (!data_type.is_array || is_configured);
    let sql_type = types::choose_sql_type(data_type, is_nullable, is_configured);
    InsertColumn { name: name.clone(), sql_type, is_bytes }
}

/// Whether the key expression `key`, from the server or the job file, consists of exactly the columns `names`.
fn key_matches_columns(key: &str, names: &[String]) -> bool {
    let column_list = key.trim().trim_start_matches('(').trim_end_matches(')');
    let parts: Vec<_> = column_list.split(',').map(|part| part.trim().trim_matches(['`', '"'])).collect();
    parts.len() == names.len() && names.iter().all(|name| parts.contains(&name.as_str()))
}

fn check_mode(request: &LayoutRequest<'_>, engine: &str, sorting_key: &str, partition_key: &str) -> Result<()> {
    let key = &request.source.key;
    let engine_name = engine.trim().split(['(', ' ']).next().unwrap_or_default();
    let missing_version = request.table.config.version_by.as_ref().filter(|version| !has_word(engine, version));
    let message = match (request.table.mode, engine_name.trim_start_matches("Replicated")) {
        (_, base_engine) if !matches!(base_engine, "MergeTree" | "ReplacingMergeTree") => {
            format!("a {engine_name} table cannot be loaded; use a MergeTree or a ReplacingMergeTree")
        }
        (LoadMode::Merge, "MergeTree") => {
            format!("`merge` needs a ReplacingMergeTree, and the table is a {engine_name}")
        }
        (LoadMode::Merge, _) if !key_matches_columns(sorting_key, key) => {
            format!("`merge` needs the table's sorting key, ({sorting_key}), to be its `key`, ({})", key.join(", "))
        }
        (LoadMode::Merge, _) if let Some(version) = missing_version => {
            format!("`version_by` is \"{version}\", so that must be the version of the table's ReplacingMergeTree")
        }
        (LoadMode::DeleteInsert, _) if !key_matches_columns(partition_key, key) => format!(
            "`delete_insert` replaces partitions, so the partition key, ({}), must be its `key`, ({})",
            partition_key.trim(),
            key.join(", ")
        ),
        _ => return Ok(()),
    };
    Err(Error::permanent(message))
}

fn define_new_table(request: &LayoutRequest<'_>) -> Result<(Vec<InsertColumn>, TableDefinition)> {
    let LayoutRequest { table: TableSpec { config, mode, .. }, source, .. } = *request;
    let find_column = |name: &String| request.columns.iter().find(|column| column.name == *name);
    let order_by = StringList::as_slice_or_empty(&config.order_by);
    let sort_columns = if order_by.is_empty() { &source.key[..] } else { order_by };
    if let Some(name) = sort_columns.iter().find(|name| find_column(name).is_none()) {
        return Err(missing_column_error("order_by", name, &request.columns));
    }
    let default_key = (*mode == LoadMode::DeleteInsert).then(|| format!("({})", quote_identifiers(&source.key)));
    let partition_key = config.partition_by.clone().or(default_key).unwrap_or_default();
    // If the source's key is unique, its row is authoritative, even if a late commit gave it an older cursor value.
    let cursor = config.cursor.as_ref().filter(|_| !source.key_is_unique);
    let version = config.version_by.as_ref().or(cursor).and_then(find_column);
    let engine = config.engine.clone().unwrap_or_else(|| match mode {
        LoadMode::Merge => format!("ReplacingMergeTree({})", quote_identifiers(version.map(|column| &column.name))),
        _ => "MergeTree".to_owned(),
    });
    if engine.trim().starts_with("Replicated") {
        return Err(Error::permanent("Tailrace does not create a Replicated table; create it on every replica first"));
    }
    // A parameter is quoted for PostgreSQL, where a backslash is an ordinary character.
    if config.engine.iter().chain(&config.partition_by).any(|sql| sql.contains('\\')) {
        return Err(Error::permanent("`engine` and `partition_by` cannot have a backslash"));
    }
    check_mode(request, &engine, &sort_columns.join(", "), &partition_key)?;
    let define_column = |column: &Column| {
        let name = &column.name;
        let is_nullable = !(sort_columns.contains(name) || has_word(&partition_key, name) || has_word(&engine, name));
        let mut insert_column = build_insert_column(request, column, is_nullable);
        // A ReplacingMergeTree version column must be a time or an unsigned integer.
        if *mode == LoadMode::Merge && version == Some(column) && insert_column.sql_type.starts_with("Int") {
            insert_column.sql_type.insert(0, 'U');
        }
        insert_column
    };
    let insert_columns: Vec<_> = request.columns.iter().map(define_column).collect();
    let column_list = map_join(&insert_columns, ", ", InsertColumn::format_definition);
    let mut definition = format!("({column_list}) ENGINE = {engine}\n");
    definition.extend((!partition_key.is_empty()).then(|| format!(" PARTITION BY {partition_key}\n")));
    let tuple = if sort_columns.is_empty() { "tuple" } else { "" };
    definition += &format!(" ORDER BY {tuple}({})", quote_identifiers(sort_columns));
    Ok((insert_columns, TableDefinition::New(definition)))
}

fn adapt_table(request: &LayoutRequest<'_>, existing: ExistingTable) -> Result<(Vec<InsertColumn>, TableDefinition)> {
    let engine = existing.engine_full.split(" PARTITION BY ").next();
    let engine = engine.and_then(|text| text.split(" PRIMARY KEY ").next()?.split(" ORDER BY ").next());
    // For a view, only `engine` is set, and `engine_full` is empty.
    let engine = engine.filter(|text| !text.is_empty()).unwrap_or(&existing.engine);
    check_mode(request, engine, &existing.sorting_key, &existing.partition_key)?;
    if !existing.dependent_views.is_empty() {
        return Err(Error::permanent(format!(
            "the table feeds the materialised view {}, which would not see the rows, since they are moved in as parts",
            existing.dependent_views
        )));
    }
    let mut insert_columns = Vec::new();
    let mut additions = Vec::new();
    for column @ Column { name, data_type } in &request.columns {
        insert_columns.push(match existing.columns.iter().find(|existing_column| existing_column.name == *name) {
            Some(ExistingColumn { is_computed: true, .. }) => {
                let message = format!("the target computes the column \"{name}\" itself; leave it out with `select`");
                return Err(Error::permanent(message));
            }
            Some(ExistingColumn { sql_type, .. }) => {
                check_requested_type(request, name, sql_type)?;
                let is_bytes =
                    data_type.get_family() == TypeFamily::Bytes && data_type.is_array == sql_type.starts_with("Array");
                InsertColumn { name: name.clone(), sql_type: sql_type.clone(), is_bytes }
            }
            None => {
                let insert_column = build_insert_column(request, column, true);
                additions.push(format!("ADD COLUMN IF NOT EXISTS {}", insert_column.format_definition()));
                insert_column
            }
        });
    }
    let add_columns_clause = (!additions.is_empty()).then(|| additions.join(", "));
    Ok((insert_columns, TableDefinition::Existing(existing.into(), add_columns_clause)))
}

/// An existing column keeps its type, so `columns` must not request a type that sorts or rounds differently.
fn check_requested_type(request: &LayoutRequest<'_>, name: &str, sql_type: &str) -> Result<()> {
    let Some(requested) = request.table.get_requested_type(name) else { return Ok(()) };
    let requested_sql_type = types::choose_sql_type(requested, false, true);
    let data_types = [&*requested_sql_type, sql_type].map(|name| Some(ColumnType::parse(name)?.to_data_type()));
    let [Some(expected), Some(actual)] = data_types else { return Ok(()) };
    let is_other_decimal = sql_type.contains("Decimal") && !requested.modifiers.is_empty() && expected != actual;
    if (actual.is_text() && !expected.is_text()) || (expected.name == "numeric" && is_other_decimal) {
        return Err(Error::permanent(format!(
            "`columns` gives \"{name}\" the type {requested}, which is {requested_sql_type}, and the target has {sql_type}; \
             change the column with ALTER TABLE ... MODIFY COLUMN, or drop the table"
        )));
    }
    Ok(())
}
