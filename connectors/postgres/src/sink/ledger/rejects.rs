//! The ledger's table of rejected rows.

use std::borrow::Cow;

use encoding_rs::Encoding;
use serde_json::{Map, Value};
use tailrace_connector_api::Reject;
use tailrace_model::{Load, Result, map_join, quote_literal, quote_literal_or_null};

use super::Ledger;

/// These limit the memory use of [`Ledger::list_rejected_rows`].
const MAX_KNOWN_REJECTS: usize = 10_000;
const MAX_KNOWN_REJECT_BYTES: usize = 4096;

impl Ledger<'_> {
    /// `common_values` are the target, the run id, the source, and the plan id or, for a topic, the topic id.
    pub async fn insert_rejects(&self, common_values: [&str; 4], rejects: Vec<Reject>) -> Result<()> {
        let common_sql = map_join(common_values, ", ", quote_literal);
        for rejects in rejects.chunks(500) {
            let values = map_join(rejects, ", ", |reject| {
                let needs_ascii = reject.position.is_some() && !self.client.is_unicode;
                let reject = if needs_ascii { &to_ascii(reject) } else { reject };
                let column = quote_literal_or_null(reject.column.as_deref());
                let reason = quote_literal(&self.escape_unstorable(&reject.reason, "\\"));
                let row = quote_literal(&self.escape_unstorable(&reject.row, "\\\\"));
                let position = reject.position.map(|(partition, offset)| format!("{partition}, {offset}"));
                format!("({common_sql}, {column}, {reason}, {row}, {})", position.as_deref().unwrap_or("NULL, NULL"))
            });
            let columns = "target, run_id, source, generation, column_name, reason, \"row\", \"partition\", \"offset\"";
            let sql = format!("INSERT INTO {}.rejects ({columns}) VALUES {values}", self.schema);
            self.client.execute_batch(&sql).await?;
        }
        Ok(())
    }

    /// Writes each character that the database's encoding may lack as `backslash`, `u` and its code.
    fn escape_unstorable<'t>(&self, text: &'t str, backslash: &str) -> Cow<'t, str> {
        let encoding_name = self.client.encoding.as_str();
        if self.client.is_unicode || encoding_name == "SQL_ASCII" || text.is_ascii() {
            return text.into();
        }
        let code_page = encoding_name.strip_prefix("WIN");
        let encoding = code_page.and_then(|code_page| Encoding::for_label(format!("cp{code_page}").as_bytes()));
        let is_storable = |character: char| {
            let is_mapped = |encoding: &'static Encoding| !encoding.encode(character.encode_utf8(&mut [0; 4])).2;
            character.is_ascii() || (!character.is_control() && encoding.is_some_and(is_mapped))
        };
        let escape = |character: char| match is_storable(character) {
            true => character.to_string(),
            false if character > '\u{ffff}' => format!("{backslash}U{:08x}", u32::from(character)),
            false => format!("{backslash}u{:04x}", u32::from(character)),
        };
        text.chars().map(escape).collect()
    }

    /// Returns the SQL after `FROM` that selects the rows of `load`'s source that were rejected for `target`.
    fn build_rejects_clause(&self, target: &str, load: &Load) -> String {
        let source = quote_literal(&load.table.format_source_name());
        format!("{} AND source = {source} AND \"offset\" IS NULL", self.build_target_clause("rejects", target))
    }

    /// The newest rows that published loads have rejected.
    pub async fn list_rejected_rows(&self, target: &str, load: &Load) -> Result<Vec<String>> {
        let query = format!(
            "SELECT \"row\" FROM {} AND run_id IN (SELECT run_id FROM {} AND outcome IS NOT NULL) \
             AND octet_length(\"row\"::text) <= {MAX_KNOWN_REJECT_BYTES} ORDER BY rejected_at DESC LIMIT {MAX_KNOWN_REJECTS}",
            self.build_rejects_clause(target, load),
            self.build_target_clause("ledger", target)
        );
        self.client.query_column(&query).await
    }

    /// Deletes the rejects from before `planned_at`, since a load that re-read every row loaded or rejected them again.
    pub async fn delete_earlier_rejects(&self, target: &str, load: &Load, planned_at: &str) -> Result<()> {
        let from_clause =
            format!("FROM {} AND rejected_at < {}", self.build_rejects_clause(target, load), quote_literal(planned_at));
        if self.client.has_rows(&format!("SELECT 1 {from_clause} LIMIT 1")).await? {
            self.client.run_transaction(&format!("DELETE {from_clause}")).await?;
        }
        Ok(())
    }

    /// Deletes the deleted keys and rejected messages of `target`, which reloading the topic would otherwise repeat.
    pub async fn delete_topic_records(&self, target: &str) -> Result<()> {
        for table in ["deleted_keys", "rejects"] {
            let from_clause = format!("FROM {} AND \"offset\" IS NOT NULL", self.build_target_clause(table, target));
            if self.client.has_rows(&format!("SELECT 1 {from_clause} LIMIT 1")).await? {
                self.client.execute_batch(&format!("DELETE {from_clause}")).await?;
            }
        }
        Ok(())
    }

    pub async fn describe_example_reject(&self, plan_id: &str) -> Result<String> {
        let rejects = format!("{}.rejects WHERE generation = {}", self.schema, quote_literal(plan_id));
        let sql = format!("SELECT left(\"row\"::text, 200) || ': ' || reason FROM {rejects} LIMIT 1");
        Ok(self.client.query_column(&sql).await?.concat())
    }
}

/// Writes a rejected message's non-ASCII parts as hexadecimal, which a database of any encoding stores exactly.
fn to_ascii(reject: &Reject) -> Reject {
    let mut row: Map<String, Value> = serde_json::from_str(&reject.row).expect("a reject is a JSON object");
    for value in row.values_mut() {
        if let Some(text) = value.as_str().filter(|text| !text.is_ascii()) {
            *value = tailrace_codec::text::format_bytea(text.as_bytes()).into();
        }
    }
    let reason = reject.reason.replace(|character: char| !character.is_ascii(), "?");
    Reject { row: Value::Object(row).to_string(), reason, ..reject.clone() }
}
