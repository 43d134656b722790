//! Checks what a capture needs from the source, and creates and drops its publication and slot.

use std::time::Duration;

use tailrace_connector_api::CaptureRequirements;
use tailrace_model::{
    Error, Result, SelectList, StringList, TableName, TableSpec, map_join, quote_identifier, quote_literal,
};
use tailrace_sql_source::build_missing_table_error;
use tailrace_sql_source::capture::{check_filter, get_table_name, is_column_captured, needs_logged_values};

use super::definition::PARTITION_TREE;
use crate::client::{Client, TextRow};
use crate::source::listing::list_tables;
use crate::types::{build_table_name_condition, check_table_name};

/// Earlier versions omit an unchanged key that is stored out of line.
const MIN_SERVER_VERSION: u32 = 140_000;
/// Marks a publication that has no other subscriber, so that tables may be removed from it.
const PUBLICATION_COMMENT: &str = "Managed by Tailrace";
const SLOT_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_SLOT_POLLS: u32 = 100;

pub async fn inspect_table(client: &Client, capture: &str, table: &TableSpec) -> Result<CaptureRequirements> {
    if client.is_greenplum || client.server_version < MIN_SERVER_VERSION {
        return Err(Error::permanent("`capture: log` needs PostgreSQL 14 or newer; load this source with a `cursor`"));
    }
    let name = get_table_name(table)?;
    check_table_name(name)?;
    check_filter(table)?;
    let capture_literal = quote_literal(capture);
    let sql = format!(
        "SELECT c.oid, c.relkind, c.relpersistence, EXISTS (SELECT 1 FROM pg_inherits WHERE inhparent = c.oid) AS has_children, \
         pg_has_role(c.relowner, 'USAGE') AS owns_table, \
         pg_is_in_recovery() AS is_standby, current_setting('wal_level') = 'logical' AS is_logical, \
         current_setting('synchronous_standby_names') LIKE '%*%' AS has_wildcard_standby, quote_ident(current_user) AS role, \
         (SELECT bool_or(CASE rolname WHEN current_user THEN rolsuper OR rolreplication ELSE pg_has_role(oid, 'MEMBER') END) \
            FROM pg_roles WHERE rolname IN (current_user, 'rds_replication')) AS may_replicate, \
         has_database_privilege(current_database(), 'CREATE') AS may_create, \
         EXISTS (SELECT 1 FROM pg_replication_slots WHERE slot_name = {capture_literal}) AS has_slot, \
         p.oid IS NOT NULL AS has_publication, pg_has_role(p.pubowner, 'USAGE') AS owns_publication, \
         p.puballtables, r.oid IS NOT NULL AS is_published, \
         p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate AND p.pubviaroot \
            AND coalesce(to_jsonb(p)->>'pubgencols', 's') = 's' AS has_options, \
         coalesce(to_jsonb(r)->>'prqual', to_jsonb(r)->>'prattrs') IS NOT NULL AS is_restricted, \
         c.relispartition \
         FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace LEFT JOIN pg_publication p ON p.pubname = {capture_literal} \
         LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = c.oid WHERE {}",
        build_table_name_condition(name)
    );
    let Some(row) = client.query_optional(&sql).await? else {
        return Err(build_missing_table_error(name, &list_tables(client).await.unwrap_or_default()));
    };
    if let Some(reason) = find_refusal(&row, capture) {
        return Err(Error::permanent(reason));
    }
    check_columns(client, table, name, &row).await?;

    let mut requirements = CaptureRequirements {
        lacks_settings: !row.get_bool("is_logical"),
        is_unpublished: row.get_bool("has_slot") && !row.get_bool("is_published"),
        ..CaptureRequirements::default()
    };
    let missing_sql = &mut requirements.missing_sql;
    missing_sql.extend(
        requirements
            .lacks_settings
            .then(|| "ALTER SYSTEM SET wal_level = logical; /* and restart the server */".to_owned()),
    );
    missing_sql
        .extend((!row.get_bool("may_replicate")).then(|| format!("ALTER ROLE {} REPLICATION;", row.get_text("role"))));
    let publication = quote_identifier(capture);
    let generated_option = if client.server_version >= 180_000 { ", publish_generated_columns = stored" } else { "" };
    let options =
        format!("publish = 'insert, update, delete, truncate', publish_via_partition_root = true{generated_option}");
    let may_alter = row.get_bool(if row.get_bool("has_publication") { "owns_publication" } else { "may_create" });
    let may_add = row.get_bool("is_published") || row.get_bool("owns_table");
    // An existing publication may have tables whose updates would fail under these options, so it is not altered.
    let lacks_options = row.get_bool("has_publication") && !row.get_bool("has_options");
    missing_sql.extend(lacks_options.then(|| format!("ALTER PUBLICATION {publication} SET ({options});")));
    let publication_sql = if may_alter && may_add { &mut requirements.setup_sql } else { missing_sql };
    if !row.get_bool("has_publication") {
        publication_sql.push(format!("CREATE PUBLICATION {publication} WITH ({options});"));
        publication_sql.push(format!("COMMENT ON PUBLICATION {publication} IS '{PUBLICATION_COMMENT}';"));
    }
    publication_sql.extend(
        (!row.get_bool("is_published"))
            .then(|| format!("ALTER PUBLICATION {publication} ADD TABLE {};", name.to_sql())),
    );
    requirements.setup_sql.extend((!row.get_bool("has_slot")).then(|| build_create_slot_sql(client, capture)));
    Ok(requirements)
}

fn find_refusal(row: &TextRow, capture: &str) -> Option<String> {
    let other_job = "load it by a job without `capture`";
    Some(match row.get_text("relkind").as_str() {
        _ if row.get_bool("is_standby") => "the source is a standby; connect to its primary, as with target_session_attrs=primary".to_owned(),
        _ if row.get_bool("has_wildcard_standby") => {
            "`synchronous_standby_names` has `*`, so the source's commits could wait for the target; name the standbys in it".to_owned()
        }
        _ if row.get_bool("puballtables") => {
            format!("the publication {capture} is FOR ALL TABLES, so it can miss changes; create it with a list of tables")
        }
        "r" if row.get_bool("has_children") => format!("the table has inheritance children; {other_job}"),
        "r" | "p" if row.get("relpersistence") != Some("p") => format!("the table is unlogged; {other_job}"),
        "r" | "p" if row.get_bool("relispartition") => "the table is a partition; capture its partitioned table instead".to_owned(),
        "r" | "p" if row.get_bool("is_restricted") => {
            format!("the publication {capture} has a row filter or a column list for the table; remove it, and use `where` and `select`")
        }
        "r" | "p" => return None,
        _ => format!("it is not a table, so it is not in the log; {other_job}"),
    })
}

/// The key must identify a row after each change, and be in every partition's replica identity. Publishing a table
/// without an identity would make the source's own `UPDATE` and `DELETE` fail.
async fn check_columns(client: &Client, table: &TableSpec, name: &TableName, table_row: &TextRow) -> Result<()> {
    let oid: u32 = table_row.get_number("oid")?;
    let index_columns = "to_json(ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = i.indrelid \
        AND attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])))";
    let sql = format!(
        "SELECT 'key' AS kind, i.indisprimary AS is_primary, {index_columns} AS columns FROM pg_index i WHERE i.indrelid = {oid} \
            AND i.indisunique AND i.indimmediate AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL AND NOT EXISTS \
            (SELECT 1 FROM pg_attribute WHERE attrelid = {oid} AND attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1]) AND NOT attnotnull);\
         SELECT 'identity' AS kind, l.oid::regclass AS name, l.relreplident = 'f' AS is_full, l.reltoastrelid <> 0 AS has_toast, \
            l.relkind IN ('r', 'p') AND l.relpersistence = 'p' AS is_logged, \
            (SELECT {index_columns} FROM pg_index i WHERE i.indrelid = l.oid AND i.indimmediate \
                AND CASE l.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END) AS columns \
            FROM pg_class c, LATERAL {PARTITION_TREE} part JOIN pg_class l ON l.oid = part.oid WHERE c.oid = {oid};\
         SELECT 'toastable' AS kind, attname AS name FROM pg_attribute WHERE attrelid = {oid} AND attlen < 0 AND NOT attisdropped;\
         SELECT 'generated' AS kind, attname AS name, attgenerated = 's' AS is_stored FROM pg_attribute \
            WHERE attrelid = {oid} AND attgenerated <> '' AND NOT attisdropped"
    );
    let rows = client.query(&sql).await?;
    let list_rows = |kind: &'static str| rows.iter().filter(move |row| row.get("kind") == Some(kind));
    let read_columns =
        |row: &TextRow| row.get_json::<Option<Vec<String>>>("columns").ok().flatten().unwrap_or_default();
    let primary_key = list_rows("key").find(|row| row.get_bool("is_primary")).map(read_columns);
    let configured_key = table.config.key.as_ref().map(|StringList(key)| key.clone());
    // A new partition has the default identity, which is its primary key.
    let is_partitioned = table_row.get("relkind") == Some("p");
    let Some(key) = configured_key.filter(|_| primary_key.is_some() || !is_partitioned).or(primary_key) else {
        return Err(Error::permanent(format!(
            "{name} has no primary key that is checked immediately, so its changes do not identify their rows; add one, or \
             set `key` to a unique index of NOT NULL columns that is its REPLICA IDENTITY, or load it by a job without `capture`"
        )));
    };
    let key_list = key.join(", ");
    if matches!(&table.config.select, Some(SelectList::Columns(names)) if !key.iter().all(|column| names.contains(column)))
    {
        return Err(Error::permanent(format!("a captured table's `select` must include its `key` ({key_list})")));
    }
    if !list_rows("key").map(read_columns).any(|columns| columns.iter().all(|column| key.contains(column))) {
        return Err(Error::permanent(format!(
            "a captured table's `key` must be unique, and {name} has no immediate unique index of NOT NULL columns on ({key_list}); \
             create one, or remove `key`"
        )));
    }
    let needs_full_rows = needs_logged_values(table)
        && list_rows("toastable").any(|row| is_column_captured(table, &row.get_text("name")));
    for row in list_rows("identity") {
        let partition = row.get_text("name");
        if !row.get_bool("is_logged") {
            return Err(Error::permanent(format!(
                "the partition {partition} is foreign or unlogged; load the table by a job without `capture`"
            )));
        }
        if !row.get_bool("is_full") && !key.iter().all(|column| read_columns(row).contains(column)) {
            return Err(Error::permanent(format!(
                "the replica identity of {partition} lacks the key ({key_list}); run ALTER TABLE {partition} REPLICA IDENTITY DEFAULT \
                 if that is its primary key, and otherwise REPLICA IDENTITY USING INDEX with the key's index"
            )));
        }
        if needs_full_rows && row.get_bool("has_toast") && !row.get_bool("is_full") {
            return Err(Error::permanent(format!(
                "the log omits the large values that an update of {partition} leaves unchanged, and the entry needs them, since it \
                 has `where` and retains old rows; run ALTER TABLE {partition} REPLICA IDENTITY FULL, or remove `where`"
            )));
        }
    }
    let is_logged = |row: &TextRow| client.server_version >= 180_000 && row.get_bool("is_stored");
    let unlogged = list_rows("generated").filter(|row| !is_logged(row)).map(|row| row.get_text("name"));
    match map_join(unlogged.filter(|column| is_column_captured(table, column)), ", ", |column| {
        quote_identifier(&column)
    }) {
        columns if columns.is_empty() => Ok(()),
        columns => Err(Error::permanent(format!(
            "the log lacks the generated columns {columns}; leave them out with `select`"
        ))),
    }
}

fn build_create_slot_sql(client: &Client, capture: &str) -> String {
    let failover = if client.server_version >= 170_000 { ", failover => true" } else { "" };
    format!("SELECT pg_create_logical_replication_slot({}, 'pgoutput'{failover});", quote_literal(capture))
}

/// Runs `step` in a transaction that excludes other changes to the capture.
async fn run_exclusively(client: &Client, capture: &str, step: impl Future<Output = Result<()>>) -> Result<()> {
    // The holder may be waiting for open transactions, and this lock blocks only other workers.
    let lock_sql =
        client.with_lock_timeout("0", &format!("SELECT pg_advisory_xact_lock(hashtext({}))", quote_literal(capture)));
    let transaction = async {
        client
            .execute_batch(&(client.build_begin_sql("ISOLATION LEVEL READ COMMITTED READ WRITE") + &lock_sql))
            .await?;
        step.await?;
        client.execute_batch("COMMIT").await
    };
    client.rollback_on_error(transaction.await).await
}

/// The publication comes first, since a slot cannot decode the changes that precede it.
pub async fn set_up_table(client: &Client, capture: &str, table: &TableSpec) -> Result<()> {
    let create_slot_sql = build_create_slot_sql(client, capture);
    let publish_table = async {
        let mut statements = inspect_table(client, capture, table).await?.setup_sql;
        statements.retain(|statement| *statement != create_slot_sql);
        client.execute_batch(&statements.concat()).await
    };
    run_exclusively(client, capture, publish_table).await?;
    // Only a transaction that has written nothing can create a slot.
    let create_slot = async {
        match read_slot(client, capture).await? {
            Some(slot) if slot.get_bool("is_valid") => return Ok(()),
            Some(slot) if slot.get_bool("is_local") => drop_slot(client, capture).await?,
            _ => {}
        }
        client.execute_batch(&client.with_lock_timeout("0", create_slot_sql.trim_end_matches(';'))).await
    };
    run_exclusively(client, capture, create_slot).await
}

pub async fn read_slot(client: &Client, capture: &str) -> Result<Option<TextRow>> {
    let sql = format!(
        "SELECT active_pid, (SELECT application_name FROM pg_stat_get_activity(active_pid) WHERE active_pid IS NOT NULL) AS reader, \
         confirmed_flush_lsn - '0/0' AS confirmed, restart_lsn - '0/0' AS restart, \
         database = current_database() AND plugin = 'pgoutput' AS is_local, database = current_database() AND plugin = 'pgoutput' \
         AND wal_status <> 'lost' AND to_jsonb(s)->>'invalidation_reason' IS NULL AS is_valid \
         FROM pg_replication_slots s WHERE slot_name = {}",
        quote_literal(capture)
    );
    client.query_optional(&sql).await
}

/// Waits briefly for the slot's reader to end, after terminating it if `should_terminate` accepts its application name.
/// Returns a description of a reader that remains.
pub async fn wait_for_slot(
    client: &Client,
    capture: &str,
    should_terminate: impl Fn(&str) -> bool,
) -> Result<Option<String>> {
    let mut reader = None;
    for _ in 0..MAX_SLOT_POLLS {
        client.execute_batch("SELECT pg_stat_clear_snapshot()").await?;
        let Some(slot) = read_slot(client, capture).await?.filter(|slot| slot.get("active_pid").is_some()) else {
            return Ok(None);
        };
        let pid: u32 = slot.get_number("active_pid")?;
        if should_terminate(&slot.get_text("reader")) {
            client.execute_batch(&format!("SELECT pg_terminate_backend({pid})")).await?;
        }
        reader =
            Some(format!("the replication slot {capture} is being read by pid {pid} ({})", slot.get_text("reader")));
        tokio::time::sleep(SLOT_POLL_INTERVAL).await;
    }
    Ok(reader)
}

async fn drop_slot(client: &Client, capture: &str) -> Result<()> {
    if let Some(reader) = wait_for_slot(client, capture, |_| false).await? {
        return Err(Error::permanent(format!("{reader}; cancel that run first")));
    }
    let filter = format!("slot_name = {} AND database = current_database()", quote_literal(capture));
    client
        .execute_batch(&format!("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE {filter}"))
        .await
}

pub async fn drop_capture(client: &Client, capture: &str) -> Result<()> {
    let drop_all = async {
        drop_slot(client, capture).await?;
        let drop_sql = format!("DROP PUBLICATION IF EXISTS {};", quote_identifier(capture));
        let owner_query = format!(
            "SELECT 1 FROM pg_publication WHERE pubname = {} AND NOT pg_has_role(pubowner, 'USAGE')",
            quote_literal(capture)
        );
        if client.has_rows(&owner_query).await? {
            return Err(Error::permanent(format!(
                "the slot is dropped, and the publication belongs to another role; have it run {drop_sql} and run this command again"
            )));
        }
        client.execute_batch(&drop_sql).await
    };
    run_exclusively(client, capture, drop_all).await
}

/// A table that no job entry has any more might lose its replica identity, after which its updates would fail.
pub async fn retain_tables(client: &Client, capture: &str, tables: &[&TableName]) -> Result<()> {
    let sql = format!(
        "SELECT string_agg(prrelid::regclass::text, ', ') FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid \
         WHERE pubname = {} AND pg_has_role(pubowner, 'USAGE') AND obj_description(p.oid, 'pg_publication') = '{PUBLICATION_COMMENT}' \
         AND prrelid NOT IN (SELECT c.oid FROM unnest(ARRAY[{}]) name \
         JOIN pg_class c ON c.oid = to_regclass(name))",
        quote_literal(capture),
        map_join(tables, ", ", |name| quote_literal(&name.to_sql()))
    );
    let Some(names) = client.query_column(&sql).await?.pop() else { return Ok(()) };
    let sql = format!("ALTER PUBLICATION {} DROP TABLE {names}", quote_identifier(capture));
    run_exclusively(client, capture, client.execute_batch(&sql)).await
}
