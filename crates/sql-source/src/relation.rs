//! A table, a view or a query, as any SQL source describes it.

use std::collections::HashSet;

use tailrace_model::{
    Code, Column, Error, ListedTable, Result, SourceSpec, TableName, find_closest_match, missing_column_error,
};

#[derive(Clone)]
pub struct Attribute {
    pub column: Column,
    pub not_null: bool,
    /// Whether comparisons with text literals of its values agree with the column's sort order.
    pub can_split: bool,
    /// The source's name for the type, if the column is read as a different type.
    pub declared_type: Option<String>,
}

impl From<Column> for Attribute {
    fn from(column: Column) -> Self {
        Self { column, not_null: false, can_split: true, declared_type: None }
    }
}

#[derive(Default)]
pub struct Relation {
    /// The SQL that follows `FROM`.
    pub from_clause: String,
    pub attributes: Vec<Attribute>,
    pub primary_key: Vec<String>,
    /// Whether it includes rows of child tables, which its primary key does not cover.
    pub has_inheritance_children: bool,
}

impl Relation {
    /// Returns the column `name`. The error mentions `config_key`, the job key that refers to the column.
    pub fn find_attribute(&self, config_key: &str, name: &str) -> Result<&Attribute> {
        let columns = self.attributes.iter().map(|attribute| &attribute.column);
        let attribute = self.attributes.iter().find(|attribute| attribute.column.name == name);
        attribute.ok_or_else(|| missing_column_error(config_key, name, columns))
    }

    pub fn list_columns(&self) -> Vec<Column> {
        self.attributes.iter().map(|attribute| attribute.column.clone()).collect()
    }
}

pub fn check_unique_column_names(attributes: &[Attribute]) -> Result<()> {
    let mut names = HashSet::new();
    let duplicate = attributes.iter().map(|attribute| &attribute.column.name).find(|name| !names.insert(*name));
    let Some(name) = duplicate else { return Ok(()) };
    Err(Error::permanent(format!("two columns are named \"{name}\"; give them distinct aliases with AS")))
}

pub fn build_missing_table_error(name: &TableName, tables: &[ListedTable]) -> Error {
    // Only unqualified names are compared, since a shared schema would make any two names similar.
    let nearest_name = find_closest_match(&name.table, tables.iter().map(|table| table.name.table.as_str()));
    let candidates = tables.iter().filter(|table| Some(table.name.table.as_str()) == nearest_name);
    let hint = match candidates.min_by_key(|table| table.name.schema != name.schema) {
        Some(table) => format!("did you mean \"{}\"?", table.name),
        None => "check its name and case".to_owned(),
    };
    Error::permanent(format!("the table {name} does not exist; {hint}")).with_code(Code::UnknownTable)
}

pub fn build_non_sql_source_error(source: &SourceSpec) -> Error {
    Error::usage(match source {
        SourceSpec::Files(path) => {
            format!("`from: {path}` means files, and the source is a database; put a table's name in double quotes")
        }
        _ => "a topic cannot be read from a database".to_owned(),
    })
}
