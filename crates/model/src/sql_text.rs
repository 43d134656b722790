//! SQL quoting, and the minimal lexer needed to embed user-supplied SQL safely.

use crate::{Error, Result};

pub fn quote_identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A standard string literal. Connections turn backslash escapes off, so doubling quotes is enough.
pub fn quote_literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub fn quote_literal_or_null(text: Option<&str>) -> String {
    text.map_or_else(|| "NULL".to_owned(), quote_literal)
}

/// Maps each item to SQL and joins the results.
pub fn map_join<T>(items: impl IntoIterator<Item = T>, separator: &str, format: impl FnMut(T) -> String) -> String {
    items.into_iter().map(format).collect::<Vec<_>>().join(separator)
}

pub fn quote_identifiers<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    map_join(names, ", ", |name| quote_identifier(name.as_ref()))
}

/// Wraps a user-supplied expression in parentheses. The newline terminates a trailing line comment.
pub fn parenthesize(sql: &str) -> String {
    format!("({sql}\n)")
}

/// Whether `sql` has `name` as a whole word.
pub fn has_word(sql: &str, name: &str) -> bool {
    let is_word_character = |character: char| character.is_alphanumeric() || character == '_';
    let mut contexts = sql.match_indices(name).map(|(index, _)| (&sql[..index], &sql[index + name.len()..]));
    contexts.any(|(before, after)| !before.ends_with(is_word_character) && !after.starts_with(is_word_character))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SqlRegion {
    Code,
    Literal,
    /// `E'...'`, in which a backslash escapes.
    EscapeLiteral,
    DollarLiteral,
    Identifier,
    Comment,
}

/// Splits `sql` into code, literals, quoted identifiers and comments.
pub fn split_regions(sql: &str) -> Result<Vec<(SqlRegion, &str)>> {
    let bytes = sql.as_bytes();
    let is_word_byte = |index: usize| bytes[index].is_ascii_alphanumeric() || matches!(bytes[index], b'_' | 0x80..);
    let is_escape_prefix = |index: usize| b"eE".contains(&bytes[index]) && (index == 0 || !is_word_byte(index - 1));
    let mut regions = Vec::new();
    let mut code_start = 0;
    let mut index = 0;
    while index < bytes.len() {
        let follows_word = index > 0 && is_word_byte(index - 1);
        let rest = || &sql[index..];
        let (region, length) = match bytes[index..] {
            [b'\'', ..] if follows_word && is_escape_prefix(index - 1) => {
                (SqlRegion::EscapeLiteral, measure_quoted_text(rest(), b'\'', true))
            }
            [b'\'', ..] => (SqlRegion::Literal, measure_quoted_text(rest(), b'\'', false)),
            [quote @ (b'"' | b'`'), ..] => (SqlRegion::Identifier, measure_quoted_text(rest(), quote, false)),
            [b'-', b'-', ..] => (SqlRegion::Comment, Some(rest().find(['\n', '\r']).unwrap_or(rest().len()))),
            [b'/', b'*', ..] => (SqlRegion::Comment, measure_block_comment(&bytes[index..])),
            [b'$', ..] if !follows_word && let Some(tag) = parse_dollar_tag(rest()) => {
                (SqlRegion::DollarLiteral, rest()[tag.len()..].find(tag).map(|body| body + 2 * tag.len()))
            }
            _ => {
                index += 1;
                continue;
            }
        };
        let length = length.ok_or_else(|| Error::usage("a quote or comment is never closed"))?;
        regions.extend([(SqlRegion::Code, &sql[code_start..index]), (region, &sql[index..index + length])]);
        index += length;
        code_start = index;
    }
    regions.push((SqlRegion::Code, &sql[code_start..]));
    Ok(regions)
}

/// The name in double quotes that `text` starts with, and the text after it.
pub fn split_identifier(text: &str) -> Option<(String, &str)> {
    let end = measure_quoted_text(text, b'"', false)?;
    Some((text[1..end - 1].replace("\"\"", "\""), &text[end..]))
}

/// The length of the quoted text that `text` starts with, quotes included.
fn measure_quoted_text(text: &str, quote: u8, has_backslash_escapes: bool) -> Option<usize> {
    let bytes = text.as_bytes();
    let mut index = 1;
    loop {
        match *bytes.get(index)? {
            b'\\' if has_backslash_escapes => index += 2,
            byte if byte == quote && bytes.get(index + 1) == Some(&quote) => index += 2,
            byte if byte == quote => return Some(index + 1),
            _ => index += 1,
        }
    }
}

fn measure_block_comment(bytes: &[u8]) -> Option<usize> {
    let mut depth = 1;
    let mut index = 2;
    while depth > 0 {
        (depth, index) = match bytes.get(index..index + 2)? {
            b"/*" => (depth + 1, index + 2),
            b"*/" => (depth - 1, index + 2),
            _ => (depth, index + 1),
        };
    }
    Some(index)
}

fn parse_dollar_tag(text: &str) -> Option<&str> {
    let end = 1 + text[1..].find(|c: char| !c.is_alphanumeric() && c != '_')?;
    (text[end..].starts_with('$') && !text[1..].starts_with(|c: char| c.is_ascii_digit())).then(|| &text[..=end])
}

/// Checks that `sql` is one expression or query that stays inside parentheses, and drops a final semicolon.
pub fn validate_fragment(sql: &str) -> Result<String> {
    let mut output = String::new();
    let mut depth = 0_u32;
    let mut is_terminated = false;
    let unbalanced_error = || Error::usage("its parentheses do not match");
    let multiple_statements_error = || Error::usage("it has more than one statement");
    for (region, text) in split_regions(sql)? {
        match region {
            SqlRegion::Code => {
                for character in text.chars() {
                    match character {
                        ';' => is_terminated = true,
                        _ if is_terminated && !character.is_whitespace() => return Err(multiple_statements_error()),
                        '(' => depth += 1,
                        ')' => depth = depth.checked_sub(1).ok_or_else(unbalanced_error)?,
                        _ => {}
                    }
                    output.extend((!is_terminated).then_some(character));
                }
            }
            SqlRegion::Comment if is_terminated => {}
            _ if is_terminated => return Err(multiple_statements_error()),
            _ => output.push_str(text),
        }
    }
    match output.trim() {
        _ if depth > 0 => Err(unbalanced_error()),
        "" => Err(Error::usage("it is empty")),
        output => Ok(output.to_owned()),
    }
}

/// Splits `script` into statements at the semicolons that are outside quotes, comments and parentheses.
pub fn split_statements(script: &str) -> Result<Vec<String>> {
    let mut statements = Vec::new();
    let mut current = String::new();
    let mut depth = 0_i32;
    for (region, text) in split_regions(script)? {
        match region {
            SqlRegion::Comment => current.push(' '),
            SqlRegion::Code => {
                for character in text.chars() {
                    depth += i32::from(character == '(') - i32::from(character == ')');
                    match character {
                        ';' if depth == 0 => statements.push(std::mem::take(&mut current)),
                        _ => current.push(character),
                    }
                }
            }
            _ => current.push_str(text),
        }
    }
    statements.push(current);
    Ok(statements.iter().map(|sql| sql.trim().to_owned()).filter(|sql| !sql.is_empty()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fragment_cannot_escape_its_parentheses() {
        assert_eq!(validate_fragment("a = ';)' /* ( */ ; -- end").unwrap(), "a = ';)' /* ( */");
        assert_eq!(validate_fragment(r"a = E'\')' and b = $x$;$x$").unwrap(), r"a = E'\')' and b = $x$;$x$");
        for invalid_sql in ["true) or (true", "a; drop table t", "a; 'b'", "(a", "'open", "/* /* */", " ; "] {
            assert!(validate_fragment(invalid_sql).is_err(), "{invalid_sql}");
        }
    }

    #[test]
    fn scripts_are_split_at_unquoted_semicolons() {
        assert_eq!(split_statements("a ';'; -- b;\n do $$c; d$$;").unwrap(), ["a ';'", "do $$c; d$$"]);
    }
}
