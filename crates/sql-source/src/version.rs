//! What a position depends on besides the cursor: which table was read, and how its columns were defined.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_model::{Column, Result, SqlRegion, ids, map_join, sql_text};

/// Serialized in the ledger, so it is part of the ledger format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SourceVersion {
    /// The table's id, if the server has one that survives a rename.
    #[serde(rename = "relation")]
    pub relation_id: Option<u32>,
    /// Changes when the table is replaced, or a view is redefined.
    pub definition: String,
    /// The id of each physical table's data file, by table id. A table rewrite changes it.
    #[serde(rename = "files")]
    pub file_ids: BTreeMap<u32, u32>,
    pub columns: BTreeMap<String, ColumnVersion>,
    /// The hashes of the column names in column order, by the id of each table that a query reads.
    #[serde(rename = "column_names", skip_serializing_if = "BTreeMap::is_empty")]
    pub column_name_hashes: BTreeMap<u32, Vec<u32>>,
    /// The hash of each label of the columns' enum types, by label id.
    #[serde(rename = "enum_labels")]
    pub enum_label_hashes: BTreeMap<u32, u32>,
    /// The hash of each selected column's expression, by column name. Omits a column that is selected unchanged.
    #[serde(rename = "expressions")]
    pub expression_hashes: BTreeMap<String, String>,
    /// Empty unless the mode is `merge`.
    pub merge_key: Vec<String>,
}

/// An id that changes when another column takes the name, and a revision that changes when the column is altered.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnVersion(pub u32, pub u32);

/// Computes [`SourceVersion::expression_hashes`] for `select_list`, whose result has `columns`.
pub fn hash_expressions(select_list: &str, columns: &[Column]) -> Result<BTreeMap<String, String>> {
    let items = split_select_list(select_list)?;
    let is_star = |item: &&String| *item == "*" || item.ends_with(".*");
    let star_count = items.iter().filter(is_star).count();
    let star_width = (columns.len() + star_count).saturating_sub(items.len()) / star_count.max(1);
    let mut columns = columns.iter();
    let mut hashes = BTreeMap::new();
    for item in &items {
        if is_star(&item) {
            columns.by_ref().take(star_width).for_each(drop);
        } else if let Some(Column { name, .. }) = columns.next()
            && item.trim_matches(['"', '`']).to_lowercase() != name.to_lowercase()
        {
            hashes.insert(name.clone(), ids::hash_json(item));
        }
    }
    Ok(hashes)
}

/// Splits `select_list` into normalized items: comments and whitespace are removed, and unquoted text is lowercased.
fn split_select_list(select_list: &str) -> Result<Vec<String>> {
    let mut items = vec![String::new()];
    let mut depth = 0;
    for (region, text) in sql_text::split_regions(select_list)? {
        match region {
            SqlRegion::Comment => {}
            SqlRegion::Code => {
                for character in map_join(text.split_whitespace(), "", str::to_lowercase).chars() {
                    depth += i32::from(matches!(character, '(' | '[')) - i32::from(matches!(character, ')' | ']'));
                    match character {
                        ',' if depth == 0 => items.push(String::new()),
                        _ => items.last_mut().expect("there is always one").push(character),
                    }
                }
            }
            _ => items.last_mut().expect("there is always one").push_str(text),
        }
    }
    Ok(items)
}

#[cfg(test)]
mod tests {
    use tailrace_model::DataType;

    use super::*;

    fn hash_select_list(select_list: &str, names: &[&str]) -> BTreeMap<String, String> {
        let columns: Vec<_> = names.iter().map(|name| Column::new(*name, DataType::from_name("text"))).collect();
        hash_expressions(select_list, &columns).unwrap()
    }

    #[test]
    fn column_hash_changes_only_with_expression() {
        let before = hash_select_list("id, coalesce(a, 'x,y') as b", &["id", "b"]);
        assert_eq!(Vec::from_iter(before.keys()), ["b"]);
        assert_eq!(hash_select_list("*, COALESCE(a,'x,y') -- note\n AS b", &["id", "a", "b"]), before);
        assert_ne!(hash_select_list("id, coalesce(a, 'X,y') as b", &["id", "b"]), before);
    }
}
