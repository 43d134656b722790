//! Matches target rows to incoming rows by key.

use tailrace_model::{Collation, Result, map_join, quote_identifier, quote_literal};

use super::apply::StagingApplier;
use super::removal::{RemovalCause, RowRemoval, build_replaceable_filter};

/// With more distinct values of the partition column, partitions are selected by a range instead of an `IN` list.
const MAX_LISTED_VALUES: usize = 500;

/// Conditions on `t` and `s`, of which a matching pair of rows meets one.
pub struct KeyMatch(pub Vec<String>);

impl KeyMatch {
    /// Returns a condition that no row of `other_relation`, which includes its alias, matches.
    pub fn build_no_match_condition(&self, other_relation: &str) -> String {
        map_join(&self.0, " AND ", |condition| format!("NOT EXISTS (SELECT 1 FROM {other_relation} WHERE {condition})"))
    }
}

impl StagingApplier<'_> {
    /// NULL matches NULL. Only plain equality can use a hash join or an index, so NULLs get a separate condition, and
    /// only if the incoming rows have any.
    pub async fn build_key_match(&self, key: &[String]) -> Result<KeyMatch> {
        let key_names: Vec<_> = key.iter().map(|name| quote_identifier(name)).collect();
        let has_null = |alias| format!("({})", map_join(&key_names, " OR ", |name| format!("{alias}.{name} IS NULL")));
        let mut conditions = vec![map_join(&key_names, " AND ", |name| format!("t.{name} = s.{name}"))];
        let null_query = format!("SELECT 1 FROM {} s WHERE {} LIMIT 1", self.staging_table, has_null("s"));
        if self.client.has_rows(&null_query).await? {
            let null_safe_equality = map_join(&key_names, " AND ", |name| format!("ARRAY[t.{name}] = ARRAY[s.{name}]"));
            conditions.push(format!("{} AND {} AND {null_safe_equality}", has_null("t"), has_null("s")));
        }
        if let Some(partition_filter) = self.build_partition_filter(key, &conditions).await? {
            conditions.iter_mut().for_each(|condition| *condition += &format!(" AND ({partition_filter})"));
        }
        conditions.iter_mut().for_each(|condition| *condition += &build_replaceable_filter(self.plan));
        Ok(KeyMatch(conditions))
    }

    /// Returns a condition with constants that lets Greenplum prune the partitions that have no matching row.
    async fn build_partition_filter(&self, key: &[String], conditions: &[String]) -> Result<Option<String>> {
        let column = self.detail.target.existing.as_ref().and_then(|existing| existing.partition_column.as_ref());
        let Some(column) = column.filter(|_| !self.plan.source.implies_deletes(&self.plan.load.table)) else {
            return Ok(None);
        };
        let name = quote_identifier(column);
        let staging_table = self.staging_table;
        let target = self.get_target_sql();
        let values_query = match key.contains(column) {
            true => format!("SELECT {name} AS value FROM {staging_table}"),
            // A matching row may be in any partition, so this one statement has to scan them all.
            false => map_join(conditions, " UNION ALL ", |condition| {
                format!("SELECT t.{name} AS value FROM {target} t JOIN {staging_table} s ON {condition}")
            }),
        };
        let limit = MAX_LISTED_VALUES + 1;
        let sql = format!("SELECT DISTINCT value FROM ({values_query}) v ORDER BY 1 LIMIT {limit}");
        let rows = self.client.query(&sql).await?;
        let literals: Vec<_> = rows.iter().filter_map(|row| row.get("value").map(quote_literal)).collect();
        let null_condition = if literals.len() < rows.len() { format!(" OR t.{name} IS NULL") } else { String::new() };
        Ok(Some(match literals.first() {
            None => format!("false{null_condition}"),
            Some(min) if rows.len() > MAX_LISTED_VALUES => format!("t.{name} >= {min} OR t.{name} IS NULL"),
            Some(_) => format!("t.{name} IN ({}){null_condition}", literals.join(", ")),
        }))
    }

    pub fn build_removal(&self, cause: RemovalCause) -> RowRemoval<'_> {
        RowRemoval { plan: self.plan, detail: self.detail, cause, time: quote_literal(&self.plan.source.snapshot_at) }
    }

    /// Removes the target rows that match a row of `relation` and meet `filter`, which is empty or starts with ` AND`.
    pub async fn delete_matching_rows(&self, key_match: &KeyMatch, relation: &str, filter: &str) -> Result<u64> {
        let removal = self.build_removal(RemovalCause::Superseded);
        let mut deleted = 0;
        for condition in &key_match.0 {
            let sql = removal.build_sql(Some(&format!("{relation} s")), &format!("{condition}{filter}"));
            deleted += self.client.execute(&sql).await?;
        }
        Ok(deleted)
    }

    /// Deletes the target rows whose key equals an incoming key under the source's collation, but differs as a string.
    pub async fn delete_collation_equal_keys(&self) -> Result<u64> {
        let source = &self.plan.source;
        if source.collations.is_empty() || self.detail.is_shared {
            return Ok(0);
        }
        let is_equal = map_join(&source.key, " AND ", |name| {
            let [target, incoming] = ["t", "s"].map(|alias| {
                let value = format!("{alias}.{}", quote_identifier(name));
                let collation = source.collations.get(name);
                collation.map(|collation| self.build_collation_key(&value, collation)).unwrap_or(value)
            });
            format!("{target} = {incoming}")
        });
        let names = source.collations.keys().map(|name| quote_identifier(name));
        let differs = map_join(names, " OR ", |name| format!("t.{name}::text <> s.{name}::text"));
        let condition = format!("EXISTS (SELECT 1 FROM {} s WHERE {is_equal} AND ({differs}))", self.staging_table);
        self.client.execute(&self.build_removal(RemovalCause::Superseded).build_sql(None, &condition)).await
    }

    /// Returns SQL that normalizes `value`, so that strings that are equal under `collation` become identical.
    fn build_collation_key(&self, value: &str, collation: &Collation) -> String {
        let text = format!("{value}::text");
        let text = if collation.ignores_trailing_spaces { format!("rtrim({text})") } else { text };
        let translate = |is_ascii_only: bool| {
            let pairs = collation.from.chars().zip(collation.to.chars());
            let is_storable = |(from, to): &(char, char)| !is_ascii_only || (from.is_ascii() && to.is_ascii());
            let (from, to): (String, String) = pairs.filter(is_storable).unzip();
            format!("translate({text}, {}, {})", quote_literal(&from), quote_literal(&to))
        };
        if !self.client.is_unicode {
            return if collation.from.contains('a') { format!("lower({text})") } else { text };
        }
        // `translate` searches its whole list for each character, so ASCII text gets a short one.
        let [ascii_key, unicode_key] = [true, false].map(translate);
        format!("CASE WHEN octet_length({text}) = length({text}) THEN {ascii_key} ELSE {unicode_key} END")
    }
}
