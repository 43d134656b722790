//! Reading messages back from the raw table, or from the rejects table.

use async_trait::async_trait;
use tailrace_codec::value::parse_bytea;
use tailrace_connector_api::{Message, MessageBuffer, ReplayTarget};
use tailrace_model::{
    ArchiveTable, Error, MetadataColumn, Partition, Plan, Replay, Result, TableSpec, quote_identifier, quote_literal,
};

use crate::client::Client;
use crate::sink::PostgresSink;
use crate::sink::detail::SinkDetail;
use crate::sink::ledger::Ledger;

/// Limits the number of rows that the server sorts.
const MAX_MESSAGES: usize = 50_000;

#[async_trait]
impl ReplayTarget for PostgresSink {
    async fn read_archive(
        &mut self,
        plan: &Plan,
        partition: Partition,
        Replay { archive, next, end }: Replay,
        max_bytes: usize,
    ) -> Result<MessageBuffer> {
        let archive_query = match archive {
            ArchiveTable::Raw => build_raw_table_query(&plan.load.table)?,
            ArchiveTable::Rejects => build_rejects_query(&self.client, plan)?,
        };
        let size_expression = "coalesce(octet_length(value), 0)";
        let query = format!(
            "SELECT o, (extract(epoch FROM ts) * 1000)::bigint AS ms, key, aggregate, value FROM \
             (SELECT *, sum({size_expression}) OVER (ORDER BY o ROWS UNBOUNDED PRECEDING) - {size_expression} AS before FROM \
             (SELECT * FROM ({archive_query}) a WHERE p = {partition} AND o >= {next} AND o < {end} ORDER BY o LIMIT {MAX_MESSAGES}) b) c \
             WHERE before < {max_bytes} ORDER BY o"
        );
        let rows = self.client.run_transaction(&query).await?;
        let mut messages = MessageBuffer::default();
        for same_offset_rows in rows.chunk_by(|left, right| left.get("o") == right.get("o")) {
            let row = &same_offset_rows[0];
            let [key, aggregate, value] = ["key", "aggregate", "value"].map(|name| row.get(name).map(parse_bytea));
            messages.push(Message {
                leader_epoch: None,
                partition,
                offset: row.get_number("o")?,
                timestamp: row.get("ms").map(|_| row.get_number("ms")).transpose()?,
                key: key.as_deref(),
                aggregate: aggregate.as_deref(),
                value: value.as_deref(),
            });
        }
        Ok(messages)
    }
}

fn build_raw_table_query(table: &TableSpec) -> Result<String> {
    use MetadataColumn::{Aggregate, Key, Offset, Timestamp, Topic, Value};

    let topic = table.get_subscription().map(|subscription| &subscription.topic);
    let raw_error = || Error::permanent("the table is to be filled from the raw table, and the job has no `raw`");
    let (topic, raw) = topic.and_then(|topic| Some((topic, topic.raw.as_ref()?))).ok_or_else(raw_error)?;
    let [name, partition, offset, time, key, aggregate, value] =
        [Topic, MetadataColumn::Partition, Offset, Timestamp, Key, Aggregate, Value]
            .map(|column| quote_identifier(raw.get_metadata_column_name(column)));
    let aggregate_filter = table.get_aggregate().map_or_else(String::new, |name| {
        format!(" AND ({aggregate} = {} OR ({aggregate} IS NULL AND {value} IS NULL))", quote_literal(name))
    });
    Ok(format!(
        "SELECT {partition} AS p, {offset} AS o, {time}::timestamptz AS ts, {key}::text AS key, {aggregate}::text AS aggregate, \
         {value}::text AS value FROM {} WHERE {name} = {}{aggregate_filter}",
        raw.into.to_sql(),
        quote_literal(&topic.name)
    ))
}

fn build_rejects_query(client: &Client, plan: &Plan) -> Result<String> {
    let topic_id = plan.source.checkpoint.as_ref().and_then(|checkpoint| checkpoint["topic_id"].as_str());
    Ok(format!(
        "SELECT \"partition\" AS p, \"offset\" AS o, (\"row\"->>'timestamp')::timestamptz AS ts, \"row\"->>'key' AS key, \
         \"row\"->>'aggregate' AS aggregate, \"row\"->>'value' AS value FROM {}",
        build_rejects_clause(client, plan, &SinkDetail::from_plan(plan)?, topic_id.unwrap_or_default())
    ))
}

/// Returns the SQL after `FROM` that selects the table's rejected messages.
pub fn build_rejects_clause(client: &Client, plan: &Plan, detail: &SinkDetail, topic_id: &str) -> String {
    let schema = Ledger::new(client).schema;
    let topic_id = quote_literal(topic_id);
    let target = quote_literal(&detail.target.get_ledger_key());
    let source = quote_literal(&plan.load.table.format_source_name());
    format!("{schema}.rejects WHERE generation = {topic_id} AND target = {target} AND source = {source}")
}
