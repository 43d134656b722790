//! Determines what a statement in the binlog has done to a table.

use tailrace_model::has_word;

/// The first words of statements that change no table's rows or columns.
const HARMLESS_WORDS: [&str; 7] = ["analyze", "flush", "grant", "optimize", "release", "revoke", "savepoint"];

#[derive(Debug, PartialEq)]
pub enum StatementEffect {
    Truncate,
    /// With the reason.
    Invalidate(String),
}

pub struct Statement<'a> {
    /// The session's default database.
    database: &'a str,
    /// Without leading comments.
    pub text: &'a str,
    lowercase_text: String,
}

impl<'a> Statement<'a> {
    pub fn new(database: &'a str, mut text: &'a str) -> Self {
        loop {
            text = text.trim();
            let terminator = match text.as_bytes() {
                // The server runs the content of such a comment, which follows a version number.
                [b'/', b'*', b'!', ..] | [b'/', b'*', b'M', b'!', ..] => {
                    text = text.trim_start_matches(|c: char| c.is_ascii_digit() || "/*M!".contains(c));
                    continue;
                }
                [b'/', b'*', ..] => "*/",
                [b'#', ..] | [b'-', b'-', ..] => "\n",
                _ => break,
            };
            text = text.split_once(terminator).map_or("", |(_, rest)| rest);
        }
        Self { database, text, lowercase_text: text.to_lowercase() }
    }

    pub fn list_first_words(&self) -> [&str; 4] {
        let mut words =
            self.lowercase_text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty());
        std::array::from_fn(|_| words.next().unwrap_or_default())
    }

    /// Text in another character set than UTF-8 may have any name that is not ASCII.
    fn has_name(&self, name: &str) -> bool {
        let name = name.to_lowercase();
        let is_undecodable = !name.is_ascii() && self.text.contains(char::REPLACEMENT_CHARACTER);
        is_undecodable || [name.replace('`', "``"), name].iter().any(|name| has_word(&self.lowercase_text, name))
    }

    pub fn find_effect(&self, schema: &str, table: &str) -> Option<StatementEffect> {
        let uses_schema = self.database == schema || self.has_name(schema);
        // With `binlog_format = ROW`, the server logs `CREATE TABLE ... SELECT` without its query.
        let is_write = matches!(
            self.list_first_words(),
            ["create", "table", ..] | ["create", _, "table", _] | ["create", "or", _, "table"]
        ) && has_word(&self.lowercase_text, "select");
        let is_definition_changed = match self.list_first_words() {
            _ if !uses_schema => false,
            [first, ..] if HARMLESS_WORDS.contains(&first) => false,
            ["truncate", ..] if self.is_truncation_of(schema, table) => return Some(StatementEffect::Truncate),
            ["drop", "database" | "schema", ..] | ["create", "or", "replace", "database" | "schema"] => {
                self.has_name(schema)
            }
            ["truncate", ..]
            | ["alter" | "rename" | "repair", "table" | "tables", ..]
            | ["alter" | "repair", _, "table", _]
            | ["alter", _, "ignore", _]
            | ["drop", "table" | "tables", ..]
            | ["drop", "index", "primary", _] => self.has_name(table),
            ["create", "or", "replace", "table"] if !is_write => self.has_name(table),
            ["alter" | "create" | "drop" | "rename", ..] | ["set", "password" | "default", ..] if !is_write => false,
            // It may have changed any table, through a trigger or a view. Its text is left out, since it has values.
            [first, ..] => {
                let verb = first.to_uppercase();
                return Some(StatementEffect::Invalidate(format!(
                    "the binlog has a statement ({verb}) instead of rows; no session may change `binlog_format` from ROW"
                )));
            }
        };
        let describe = || format!("the source ran {} on the table", self.list_first_words()[0].to_uppercase());
        is_definition_changed.then(|| StatementEffect::Invalidate(describe()))
    }

    fn is_truncation_of(&self, schema: &str, table: &str) -> bool {
        let unquoted = self.text.trim_end_matches(';').replace(['`', '"'], "");
        let name = match Vec::from_iter(unquoted.split_whitespace())[..] {
            [_, name] => name,
            [_, keyword, name] if keyword.eq_ignore_ascii_case("table") => name,
            _ => return false,
        };
        name.split_once('.').unwrap_or((self.database, name)) == (schema, table)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_statements_that_may_change_the_table_have_an_effect() {
        let find_effect = |database, text| Statement::new(database, text).find_effect("shop", "orders");
        assert_eq!(find_effect("shop", "/* app */ TRUNCATE TABLE `orders`"), Some(StatementEffect::Truncate));
        assert_eq!(find_effect("", "truncate shop.orders"), Some(StatementEffect::Truncate));
        for text in
            ["ALTER TABLE Orders ADD c int", "RENAME TABLE a TO orders", "DROP DATABASE shop", "update v set a = 1"]
        {
            assert!(matches!(find_effect("shop", text), Some(StatementEffect::Invalidate(_))), "{text}");
        }
        for text in [
            "CREATE INDEX i ON orders (a)",
            "ALTER TABLE orders_old ADD c int",
            "GRANT ALL ON orders TO u",
            "truncate items",
            "ALTER USER orders IDENTIFIED BY 'x'",
            "/*!40000 ALTER TABLE items DISABLE KEYS */",
        ] {
            assert_eq!(find_effect("shop", text), None, "{text}");
        }
        assert_eq!(find_effect("other", "truncate orders"), None);
    }
}
