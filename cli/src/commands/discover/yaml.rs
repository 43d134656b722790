//! Generates readable YAML, and edits existing YAML without reformatting it.

/// Quotes `text` unless YAML always parses it as the same string, including inside a flow sequence.
pub fn format_scalar(text: &str) -> String {
    let is_word =
        text.starts_with(char::is_alphabetic) && text.chars().all(|c| c.is_alphanumeric() || "._".contains(c));
    let is_text = tailrace_config::from_yaml::<serde_json::Value>(text).is_ok_and(|value| value == text);
    if is_word && is_text { text.to_owned() } else { serde_json::Value::from(text).to_string() }
}

/// Inserts `entries` after the last item of `tables`, using the file's indentation and line endings.
pub fn append_entries(text: &str, entries: &[String]) -> String {
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let mut lines: Vec<String> = text.split_inclusive('\n').map(str::to_owned).collect();
    if let Some(last) = lines.last_mut().filter(|last| !last.ends_with('\n')) {
        last.push_str(newline);
    }
    let is_tables_key = |line: &String| {
        line.trim_start_matches('\u{feff}').split(':').next().is_some_and(|key| key.trim_end() == "tables")
    };
    let start = 1 + lines.iter().position(is_tables_key).unwrap_or_else(|| {
        lines.push(format!("tables:{newline}"));
        lines.len() - 1
    });
    let is_item = |line: &str| line.starts_with('-') && !line.starts_with("---");
    let is_list_line = |line: &&String| line.starts_with([' ', '\t', '#', '\r', '\n']) || is_item(line);
    let list: Vec<_> = lines[start..].iter().take_while(is_list_line).collect();
    let first_item = list.iter().find(|line| line.trim_start().starts_with('-'));
    let indentation = first_item.map_or(2, |item| item.len() - item.trim_start().len());
    let last_index = list.iter().rposition(|line| !line.trim().is_empty() && !line.starts_with('#'));
    let end = start + last_index.map_or(0, |index| index + 1);
    lines.splice(end..end, entries.iter().map(|line| format!("{:indentation$}{line}{newline}", "")));
    lines.concat()
}
