//! Looks up a target table, and the current role's privileges on it, in the catalog, and creates schemas.

mod existing;

pub use existing::{ExistingColumn, ExistingTable, build_signature_query};
use serde::{Deserialize, Serialize};
use tailrace_model::{
    Error, Load, LoadMode, ReplaceBy, Result, TableName, TargetTable, map_join, quote_identifier, quote_literal,
};

use crate::client::{Client, TextRow};
use crate::types;

const TABLE_PRIVILEGES: [&str; 5] = ["SELECT", "INSERT", "UPDATE", "DELETE", "TRUNCATE"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResolvedTarget {
    /// Schema-qualified, even if the job's `into` is not.
    pub name: TableName,
    pub schema_exists: bool,
    pub existing: Option<ExistingTable>,
    pub missing_grants: Vec<String>,
    /// The server's current time, in UTC regardless of the session's settings.
    pub server_time: String,
}

impl ResolvedTarget {
    /// Returns SQL to run at the start of a transaction that scans the table.
    pub fn build_statement_memory_sql(&self, client: &Client) -> String {
        client.build_statement_memory_sql(self.existing.as_ref().map_or(0, |existing| existing.partition_count))
    }

    /// Returns the key of the target's entries in the ledger.
    pub fn get_ledger_key(&self) -> String {
        self.name.to_string()
    }

    pub async fn resolve(client: &Client, load: &Load) -> Result<Self> {
        let target_name = &load.table.into;
        types::check_table_name(target_name)?;
        let policy_query = "(SELECT distkey FROM gp_distribution_policy WHERE localoid = c.oid)";
        let distribution_sql = if client.is_greenplum { policy_query } else { "NULL" };
        let needs_index_hint = if client.is_greenplum_6() { "c.relhasindex AND c.relstorage = 'h'" } else { "false" };
        let append_optimised = existing::get_append_optimised_condition(client);
        let format_check = |privilege| format!("has_table_privilege(c.oid, '{privilege}') AS \"{privilege}\", ");
        let privilege_columns = map_join(TABLE_PRIVILEGES, "", format_check);
        let schema = target_name.schema.as_deref().map_or_else(|| "current_schema()".to_owned(), quote_literal);
        let ledger_schema = quote_literal(&client.config.ledger_schema);
        let settings_sql = client.build_lookup_settings_sql();
        let name_condition = types::build_table_name_condition(target_name);
        let sql = format!(
            "{settings_sql}SELECT n.nspname, has_schema_privilege(n.oid, 'USAGE') AS has_schema_usage, c.oid, c.relkind, c.relhassubclass, c.relhastriggers, \
             c.relchecks, c.reltuples, pg_has_role(c.relowner, 'USAGE') AS is_owner, {privilege_columns}{distribution_sql} AS distribution, \
             {needs_index_hint} AS needs_index_hint, {append_optimised} AS append_optimised \
             FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE {name_condition};\
             SELECT to_char(now() AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.US') || '+00' AS now, \
             {schema} AS schema, quote_ident(current_user) AS role, quote_ident(current_database()) AS database, \
             has_database_privilege(current_database(), 'CREATE') AS may_create_schemas, \
             (SELECT has_schema_privilege(oid, 'USAGE') AND has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = {schema}) AS may_create, \
             (SELECT has_schema_privilege(oid, 'USAGE') AND has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = {ledger_schema}) AS may_create_in_ledger"
        );
        let mut rows = client.query(&sql).await?;
        let session = rows.pop().expect("the last query gives one row");
        let table_row = rows.pop();
        let schema = table_row.as_ref().map_or(session.get("schema"), |table_row| table_row.get("nspname"));
        let schema_error = || Error::permanent("the role has no default schema; write `into` as schema.table");
        let name = TableName::new(schema.ok_or_else(schema_error)?, &target_name.table);
        let existing = match &table_row {
            Some(table_row) if !matches!(table_row.get("relkind"), Some("r" | "p")) => {
                return Err(Error::permanent(format!("{name} is not a table; set `into` to a table name")));
            }
            Some(table_row) => Some(ExistingTable::read(client, table_row).await?),
            None => None,
        };
        let missing_grants = list_missing_grants(client, load, &name, &session, table_row.as_ref());
        let schema_exists = existing.is_some() || session.get("may_create").is_some();
        Ok(Self { name, schema_exists, existing, missing_grants, server_time: session.get_text("now") })
    }
}

fn list_missing_grants(
    client: &Client,
    load: &Load,
    name: &TableName,
    session: &TextRow,
    table_row: Option<&TextRow>,
) -> Vec<String> {
    let mut grants = Vec::new();
    let role = session.get_text("role");
    let schema = quote_identifier(name.schema.as_deref().unwrap_or_default());
    let mut required_schemas =
        vec![(quote_identifier(&client.config.ledger_schema), session.get("may_create_in_ledger"))];
    required_schemas.extend(table_row.is_none().then(|| (schema.clone(), session.get("may_create"))));
    for (schema, may_create) in required_schemas {
        let grant = format!("GRANT USAGE, CREATE ON SCHEMA {schema} TO {role};");
        match may_create {
            Some("f") => grants.push(grant),
            None if !session.get_bool("may_create_schemas") => grants.push(format!("CREATE SCHEMA {schema}; {grant}")),
            _ => {}
        }
    }
    if let Some(table_row) = table_row {
        let removal = if load.table.config.replace_by == Some(ReplaceBy::Truncate) { "TRUNCATE" } else { "DELETE" };
        let only_appends = load.table.mode == LoadMode::Append && !load.applies_full_refresh();
        let mut privileges = match load.table.mode {
            LoadMode::Merge => vec!["SELECT", "INSERT", "UPDATE", "DELETE"],
            _ if only_appends && !load.table.has_position() && load.reread.is_none() => vec!["INSERT"],
            _ if only_appends && load.offsets.is_none() => vec!["SELECT", "INSERT"],
            _ => vec!["SELECT", "INSERT", removal],
        };
        privileges.retain(|privilege| !table_row.get_bool(privilege));
        if !table_row.get_bool("has_schema_usage") {
            grants.push(format!("GRANT USAGE ON SCHEMA {schema} TO {role};"));
        }
        if !privileges.is_empty() {
            grants.push(format!("GRANT {} ON {} TO {role};", privileges.join(", "), name.to_sql()));
        }
    }
    grants.dedup();
    grants
}

pub async fn describe_table(client: &Client, name: &TableName) -> Result<TargetTable> {
    types::check_table_name(name)?;
    let sql = format!(
        "SELECT nspname, attname, atttypid, format_type(atttypid, atttypmod) AS type FROM pg_attribute JOIN pg_class c ON c.oid = attrelid \
         JOIN pg_namespace n ON n.oid = c.relnamespace WHERE {} AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
        types::build_table_name_condition(name)
    );
    let rows = client.query(&sql).await?;
    let Some(first_row) = rows.first() else {
        return Err(Error::permanent(format!("the target has no table {name}; check the name, or load it first")));
    };
    let name = TableName::new(first_row.get_text("nspname"), &name.table);
    let mut columns = Vec::new();
    for row in &rows {
        columns.push(types::resolve_column(client, row).await?);
    }
    let ledger_schema = client.config.ledger_schema.clone();
    Ok(TargetTable { name, columns, is_distributed: client.is_greenplum, ledger_schema, is_topic_recreated: false })
}

pub fn build_create_schema_sql(schema: &str) -> String {
    format!("CREATE SCHEMA {}", quote_identifier(schema))
}

/// Uses a separate transaction, so that loads into the same new schema do not block each other. `IF NOT EXISTS` would
/// require the privilege to create schemas even if `schema` exists, and is not safe against concurrent creation.
pub async fn create_schema(client: &Client, schema: &str) -> Result<()> {
    let exists_query = format!("SELECT 1 FROM pg_namespace WHERE nspname = {}", quote_literal(schema));
    if client.has_rows(&exists_query).await? {
        return Ok(());
    }
    match client.run_transaction(&build_create_schema_sql(schema)).await {
        Err(error) if !client.has_rows(&exists_query).await? => Err(error),
        _ => Ok(()),
    }
}
