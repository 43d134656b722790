//! Reads table metadata from `information_schema`.

use std::collections::HashMap;

use tailrace_model::{Collation, Result, TableName, map_join, quote_literal};
use tailrace_sql_source::{Dialect, RelationMetadata, SqlEngine};

use crate::dialect::MysqlDialect;
use crate::errors::is_missing_grant;
use crate::{MysqlClient, types};

/// The Latin, Greek and Cyrillic blocks.
const LETTERS: std::ops::RangeInclusive<char> = 'A'..='\u{52f}';

/// Returns all rows of `query`, with NULL as an empty string.
pub async fn query_strings<const N: usize>(client: &MysqlClient, query: &str) -> Result<Vec<[String; N]>> {
    let rows = client.query_text_rows(query).await?;
    Ok(rows.into_iter().map(|mut row| std::array::from_fn(|index| row[index].take().unwrap_or_default())).collect())
}

pub fn build_name_condition(client: &MysqlClient, name: &TableName) -> String {
    let schema = name.schema.clone().unwrap_or_else(|| client.database_name());
    format!("table_schema = {} AND table_name = {}", quote_literal(&schema), quote_literal(&name.table))
}

pub async fn describe_table(client: &mut MysqlClient, name: &TableName) -> Result<Option<RelationMetadata>> {
    let name_condition = build_name_condition(client, name);
    let table = MysqlDialect.quote_table_name(name);
    let build_query =
        |columns: &str, view: &str| format!("SELECT {columns} FROM information_schema.{view} WHERE {name_condition}");
    let table_query = build_query("table_type, table_rows, data_length, table_comment, create_time", "tables");
    let table_row = query_strings(client, &table_query).await?.pop();
    let Some([table_type, row_count, data_bytes, comment, created_at]) = table_row else {
        // The catalog hides tables that the user has no privilege on. A query distinguishes that from a missing table.
        return check_readable(client, name).await.err().filter(is_missing_grant).map_or(Ok(None), Err);
    };
    let columns_query = build_query("column_name, column_type, is_nullable, column_comment", "columns");
    let columns = query_strings::<4>(client, &format!("{columns_query} ORDER BY ordinal_position")).await?;
    let key_query = build_query("column_name, collation", "statistics") + " AND index_name = 'PRIMARY'";
    let key = query_strings::<2>(client, &format!("{key_query} ORDER BY seq_in_index")).await?;
    // The catalog hides columns that the user has no privilege on.
    let select_all_error = match client.query_text_rows(&format!("SELECT * FROM {table} LIMIT 0")).await {
        Err(error) if !is_missing_grant(&error) => return Err(error),
        result => result.err(),
    };
    // `*` would leave out invisible columns.
    let select_list = map_join(&columns, ", ", |[name, ..]| MysqlDialect.quote_identifier(name));
    let mut attributes = client.describe_query(&format!("SELECT {select_list} FROM {table}")).await?;
    for (attribute, [_, declared_type, is_nullable, _]) in attributes.iter_mut().zip(&columns) {
        types::apply_declared_type(attribute, declared_type);
        attribute.not_null = is_nullable == "NO";
    }
    let is_view = table_type.contains("VIEW");
    // `create_time` changes with every ALTER TABLE that rewrites rows, and when another table takes the name.
    // Exchanging a partition changes only that partition's `create_time`.
    let partitions_query = build_query("max(create_time)", "partitions");
    let partition_created_at = query_strings::<1>(client, &partitions_query).await?.concat().concat();
    let mut definition = created_at.max(partition_created_at);
    if is_view {
        let view_query = build_query("view_definition", "views");
        definition = client.query_text_rows(&view_query).await?.concat().into_iter().flatten().collect();
    }
    let commented_columns = columns.into_iter().filter(|[.., comment]| !comment.is_empty());
    Ok(Some(RelationMetadata {
        definition,
        attributes,
        // MariaDB 10.11 omits rows from a range whose bounds have a descending key part after another part.
        max_split_key_columns: key.iter().position(|[_, order]| order == "D").map(|part| part.max(1)),
        primary_key: key.into_iter().map(|[name, _]| name).collect(),
        select_all_error,
        is_view,
        estimated_size: row_count.parse().ok().zip(data_bytes.parse().ok()),
        comment: Some(comment).filter(|comment| !comment.is_empty() && !is_view),
        column_comments: commented_columns.map(|[name, .., comment]| (name, comment)).collect(),
    }))
}

/// Returns the session's account, as `GRANT` names it.
pub async fn query_account(client: &MysqlClient) -> Result<String> {
    let account = query_strings::<1>(client, "SELECT current_user()").await?.concat().concat();
    let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
    Ok([user, host].map(quote_literal).join("@"))
}

pub async fn check_readable(client: &MysqlClient, name: &TableName) -> Result<()> {
    client.query_text_rows(&format!("SELECT 1 FROM {} LIMIT 0", MysqlDialect.quote_table_name(name))).await.map(drop)
}

/// Determines which distinct strings the collation of `column` treats as equal.
pub async fn read_collation(client: &MysqlClient, table: &TableName, column: &str) -> Result<Option<Collation>> {
    let query = format!(
        "SELECT character_set_name, collation_name FROM information_schema.columns \
         WHERE {} AND column_name = {} AND collation_name IS NOT NULL",
        build_name_condition(client, table),
        quote_literal(column)
    );
    let Some(names) = query_strings(client, &query).await?.pop() else { return Ok(None) };
    let [charset, collation] = names.map(|name| MysqlDialect.quote_identifier(&name));
    let collate = |text: &str| format!("CONVERT({} USING {charset}) COLLATE {collation}", quote_literal(text));
    let letters: Vec<_> = LETTERS.filter(|letter| letter.is_alphabetic()).collect();
    // A letter that the character set lacks becomes a question mark.
    let weights = map_join(&letters, ", ", |letter| {
        let letter = collate(&letter.to_string());
        format!("IF({letter} = '?', NULL, HEX(WEIGHT_STRING({letter})))")
    });
    let query = format!("SELECT {} = {}, {weights}", collate("a"), collate("a "));
    let mut row = client.query_text_rows(&query).await?.concat().into_iter();
    let ignores_trailing_spaces = row.next().flatten().as_deref() == Some("1");
    let mut equivalences = Collation { ignores_trailing_spaces, ..Collation::default() };
    let mut first_by_weight = HashMap::new();
    for (letter, weight) in letters.into_iter().zip(row) {
        let Some(weight) = weight.filter(|weight| !weight.is_empty()) else { continue };
        let representative = *first_by_weight.entry(weight).or_insert(letter);
        if representative != letter {
            equivalences.from.push(letter);
            equivalences.to.push(representative);
        }
    }
    Ok((equivalences != Collation::default()).then_some(equivalences))
}
