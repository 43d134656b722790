//! A captured table's columns. The binlog identifies them only by position, and omits their sign and character set.

use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};
use tailrace_model::{Error, Result, SqlRegion, StringList, TableSpec, sql_text};
use tailrace_sql_source::capture::{get_table_name, is_column_captured, is_used_by_filter};
use tailrace_sql_source::{Dialect, build_missing_table_error};

use crate::MysqlClient;
use crate::catalog::{build_name_condition, query_strings};
use crate::dialect::MysqlDialect;

const OTHER_JOB_HINT: &str = "load it by a job without `capture`";

/// Stored in a [`tailrace_model::CaptureCheckpoint`], so it is part of the ledger format.
#[derive(Clone, Serialize, Deserialize)]
pub struct TableDefinition {
    /// As the binlog spells them, which may differ in case from the job.
    pub schema: String,
    pub table: String,
    pub columns: Vec<ColumnDefinition>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ColumnDefinition {
    pub name: String,
    /// Such as `int unsigned` or `enum('a','b')`.
    pub sql_type: String,
    /// Empty unless the column has text.
    pub charset: String,
    pub collation: String,
    pub is_nullable: bool,
}

impl ColumnDefinition {
    pub fn find_encoding(&self) -> Option<&'static Encoding> {
        Some(match self.charset.as_str() {
            "" | "ascii" | "utf8" | "utf8mb3" | "utf8mb4" => encoding_rs::UTF_8,
            "ucs2" | "utf16" => encoding_rs::UTF_16BE,
            "koi8r" => encoding_rs::KOI8_R,
            "latin1" | "latin2" | "cp866" | "cp1250" | "cp1251" => Encoding::for_label(self.charset.as_bytes())?,
            _ => return None,
        })
    }

    /// Returns the values of an `ENUM` or a `SET`, and an empty list for any other type.
    pub fn parse_labels(&self) -> Vec<String> {
        let list = ["enum(", "set("].into_iter().find_map(|prefix| self.sql_type.strip_prefix(prefix));
        let mut characters = list.unwrap_or_default().chars().peekable();
        let mut labels = Vec::new();
        while characters.any(|character| character == '\'') {
            let mut label = String::new();
            while let Some(character) = characters.next() {
                label.push(match character {
                    '\'' if characters.next_if_eq(&'\'').is_none() => break,
                    '\\' => match characters.next() {
                        Some('0') => '\0',
                        Some('n') => '\n',
                        Some('r') => '\r',
                        other => other.unwrap_or(character),
                    },
                    _ => character,
                });
            }
            labels.push(label);
        }
        labels
    }

    fn find_refusal(&self, is_captured: bool) -> Option<String> {
        let Self { name, sql_type, charset, .. } = self;
        let hint = "leave it out with `select`";
        // The catalog marks compressed columns and obsolete time formats with a comment.
        if sql_type.ends_with("*/") {
            return Some(format!(
                "the column \"{name}\" is {sql_type}, which cannot be decoded from the binlog; {OTHER_JOB_HINT}"
            ));
        }
        if is_captured && self.find_encoding().is_none() {
            return Some(format!(
                "the column \"{name}\" has the character set {charset}; convert it to utf8mb4, or {hint}"
            ));
        }
        // The catalog shows a character above U+FFFF as a question mark.
        let has_lost_label = charset == "utf8mb4" && self.parse_labels().iter().any(|label| label.contains('?'));
        (is_captured && has_lost_label)
            .then(|| format!("the catalog does not show the exact values of the column \"{name}\"; {hint}"))
    }
}

pub async fn read_definition(client: &MysqlClient, table: &TableSpec) -> Result<TableDefinition> {
    let name = get_table_name(table)?;
    let query = format!(
        "SELECT table_schema, table_name, column_name, column_type, character_set_name, collation_name, is_nullable \
         FROM information_schema.columns WHERE {} ORDER BY ordinal_position",
        build_name_condition(client, name)
    );
    let rows = query_strings::<7>(client, &query).await?;
    let [schema, table, ..] = rows.first().cloned().ok_or_else(|| build_missing_table_error(name, &[]))?;
    let columns = rows.into_iter().map(|[_, _, name, sql_type, charset, collation, is_nullable]| ColumnDefinition {
        is_nullable: is_nullable == "YES",
        name,
        sql_type,
        charset,
        collation,
    });
    Ok(TableDefinition { schema, table, columns: columns.collect() })
}

/// Fails unless the binlog has every change to the table, with a key that identifies its row.
pub async fn check_table(client: &MysqlClient, table: &TableSpec, logs_cascades: bool) -> Result<()> {
    let name = get_table_name(table)?;
    let condition = build_name_condition(client, name);
    let query = format!("SELECT table_type, engine FROM information_schema.tables WHERE {condition}");
    let [table_type, engine] = query_strings(client, &query).await?.pop().unwrap_or_default();
    if table_type != "BASE TABLE" || engine != "InnoDB" {
        return Err(Error::permanent(format!("only a plain InnoDB table can be captured; {OTHER_JOB_HINT}")));
    }
    let definition = read_definition(client, table).await?;
    if let Some(reason) =
        definition.columns.iter().find_map(|column| column.find_refusal(is_column_captured(table, &column.name)))
    {
        return Err(Error::permanent(reason));
    }
    definition.columns.iter().try_for_each(|column| check_comparisons(table, column))?;
    let query = format!(
        "SELECT index_name, column_name, nullable FROM information_schema.statistics WHERE {condition} AND non_unique = 0 ORDER BY index_name"
    );
    let parts = query_strings::<3>(client, &query).await?;
    let is_usable = |[index, column, nullable]: &[String; 3]| match &table.config.key {
        Some(StringList(key)) => key.contains(column) && nullable != "YES",
        None => index == "PRIMARY",
    };
    if !parts.chunk_by(|left, right| left[0] == right[0]).any(|index| index.iter().all(is_usable)) {
        return Err(Error::permanent(format!(
            "{name} has no primary key, or no unique index on `key`, so its changes do not identify their rows; add a primary key, \
             or set `key` to a unique index of NOT NULL columns, or {OTHER_JOB_HINT}"
        )));
    }
    // Unlike the catalog's list of constraints, the statement needs no privilege besides SELECT.
    let statement = query_strings::<2>(client, &format!("SHOW CREATE TABLE {}", MysqlDialect.quote_table_name(name)))
        .await?
        .concat()
        .pop();
    let constraints =
        statement.iter().flat_map(|statement| statement.lines()).filter(|line| line.contains(" FOREIGN KEY "));
    let mut cascades = constraints.filter(|line| [" CASCADE", " SET NULL"].iter().any(|action| line.contains(action)));
    match cascades.next().filter(|_| !logs_cascades) {
        None => Ok(()),
        Some(constraint) => Err(Error::permanent(format!(
            "the binlog lacks the changes that a cascading foreign key makes ({}); make its action RESTRICT, or {OTHER_JOB_HINT}",
            constraint.trim().trim_end_matches(',')
        ))),
    }
}

/// A changed row is tested as constants, and no constant is a label with a number, or a year that has a short form.
fn check_comparisons(table: &TableSpec, column: &ColumnDefinition) -> Result<()> {
    let (max_digits, hint) = match column.sql_type.split('(').next() {
        Some("enum" | "set") => (usize::MAX, "labels instead of numbers"),
        Some("year") => (2, "years of four digits"),
        _ => return Ok(()),
    };
    let regions = table.config.filter.iter().flat_map(|filter| sql_text::split_regions(filter)).flatten();
    let code = regions.filter(|(region, _)| matches!(region, SqlRegion::Code | SqlRegion::Identifier));
    let code = Vec::from_iter(code.map(|(_, text)| text.to_lowercase())).join(" ");
    let words = Vec::from_iter(code.split(|c: char| !c.is_alphanumeric() && c != '_'));
    let is_number = |word: &&str| word.len() <= max_digits && word.parse::<u64>().is_ok();
    let is_refused =
        |term: &[&str]| is_used_by_filter(Some(&term.join(" ")), &column.name) && term.iter().any(is_number);
    match words.split(|word| matches!(*word, "and" | "or")).any(is_refused) {
        true => {
            Err(Error::permanent(format!("a captured table's `where` must compare \"{}\" with {hint}", column.name)))
        }
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_unescaped() {
        let sql_type = r"enum('','it''s','a,b','c\\d\n')".to_owned();
        let column = ColumnDefinition {
            is_nullable: true,
            name: String::new(),
            sql_type,
            charset: String::new(),
            collation: String::new(),
        };
        assert_eq!(column.parse_labels(), ["", "it's", "a,b", "c\\d\n"]);
    }
}
