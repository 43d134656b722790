//! Checks the settings and privileges that a capture needs.

use std::collections::HashMap;

use tailrace_connector_api::CaptureRequirements;
use tailrace_model::{Error, Result, TableSpec};
use tailrace_sql_source::capture::{check_filter, get_table_name};
use tailrace_sql_source::{Dialect, SqlEngine, build_missing_table_error};

use super::definition::check_table;
use crate::MysqlClient;
use crate::catalog::{describe_table, query_account, query_strings};
use crate::dialect::MysqlDialect;

/// Each variable, and the value that it must have if the server has it.
const REQUIRED_SETTINGS: [(&str, &str); 4] = [
    ("binlog_format", "ROW"),
    ("binlog_row_image", "FULL"),
    ("binlog_row_value_options", ""),
    ("log_bin_compress", "OFF"),
];

pub async fn inspect_table(client: &mut MysqlClient, table: &TableSpec) -> Result<CaptureRequirements> {
    let query = "SHOW GLOBAL VARIABLES WHERE variable_name LIKE 'binlog%' OR variable_name LIKE 'log%' \
        OR variable_name IN ('read_only', 'innodb_native_foreign_keys')";
    let variables = query_strings(client, query).await?.into_iter().map(|[name, value]| (name, value));
    let variables: HashMap<_, _> = variables.collect();
    let has_value = |name: &str, expected: &str| variables.get(name).is_some_and(|value| value == expected);
    let mut missing_sql = Vec::new();
    if !has_value("log_bin", "ON") {
        missing_sql.push("/* set log_bin in the server's configuration, and restart it */".to_owned());
    }
    let wrong_settings =
        REQUIRED_SETTINGS.iter().filter(|(name, value)| variables.contains_key(*name) && !has_value(name, value));
    missing_sql.extend(wrong_settings.map(|(name, value)| format!("SET GLOBAL {name} = '{value}';")));
    let has_applier = "SELECT 1 FROM information_schema.processlist WHERE user = 'system user' AND command <> 'Daemon'";
    if ["log_slave_updates", "log_replica_updates"].iter().any(|name| has_value(name, "OFF"))
        && (!has_value("read_only", "OFF") || !query_strings::<1>(client, has_applier).await?.is_empty())
    {
        missing_sql.push(
            "/* the source is a replica: set log_slave_updates in its configuration, and restart it */".to_owned(),
        );
    }
    let lacks_settings = !missing_sql.is_empty();

    let name = get_table_name(table)?;
    check_filter(table)?;
    let Some(metadata) = describe_table(client, name).await? else {
        return Err(build_missing_table_error(name, &client.list_tables().await.unwrap_or_default()));
    };
    if let Some(error) = metadata.select_all_error {
        return Err(error.context("a capture needs every column's definition"));
    }
    check_table(client, table, has_value("innodb_native_foreign_keys", "OFF")).await?;

    let schema = name.schema.clone().unwrap_or_else(|| client.database_name());
    let grants = query_strings::<1>(client, "SHOW GRANTS")
        .await?
        .concat()
        .join("\n")
        .replace("BINLOG MONITOR", "REPLICATION CLIENT");
    let lacks = |privilege: &str| !grants.contains(privilege) && !grants.contains("ALL PRIVILEGES ON *.*");
    let account = query_account(client).await?;
    if lacks("REPLICATION SLAVE") || lacks("REPLICATION CLIENT") {
        missing_sql.push(format!("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {account};"));
    }
    if !client.is_mariadb && lacks("LOCK TABLES") && lacks("ALL PRIVILEGES") {
        missing_sql.push(format!("GRANT LOCK TABLES ON {}.* TO {account};", MysqlDialect.quote_identifier(&schema)));
    }
    if missing_sql.is_empty() {
        let [_, _, included, excluded] = client.query_log_status().await?;
        let is_listed = |names: &str| names.split(',').any(|name| name == schema);
        if is_listed(&excluded) || !(included.is_empty() || is_listed(&included)) {
            return Err(Error::permanent(format!(
                "the binlog omits the database {schema}; change `binlog_do_db` or `binlog_ignore_db`"
            )));
        }
    }
    Ok(CaptureRequirements { missing_sql, lacks_settings, ..CaptureRequirements::default() })
}
