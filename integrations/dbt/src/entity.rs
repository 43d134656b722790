//! An entity: at most one SQL table, and the aggregates whose events change its rows.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use tailrace_model::{DataType, Error, Result, StringList, map_join};

use crate::jinja;
use crate::staging_model::{StagingColumn, StagingModel};

/// dbt appends `__dbt_tmp` and a timestamp to an incremental model's name, and identifiers are truncated to 63 bytes.
const MAX_MODEL_NAME_BYTES: usize = 42;
const RESERVED_COLUMNS: [&str; 3] = ["_row_key", "_row_hash", "_deleted"];

pub struct Entity<'a> {
    pub name: String,
    pub sql_table: Option<&'a StagingModel<'a>>,
    pub event_tables: Vec<&'a StagingModel<'a>>,
    /// The SQL table's columns, followed by the columns that only event tables have.
    pub columns: Vec<(&'a str, &'a DataType)>,
    pub key: Vec<&'a str>,
    /// Rows that have the same values in these columns are replaced together.
    pub replacement_key: Vec<&'a str>,
}

impl<'a> Entity<'a> {
    pub fn build_all(tables: &'a [StagingModel<'a>]) -> Result<Vec<Self>> {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for table in tables.iter().filter(|table| !table.first_entry().table.is_raw()) {
            let names: BTreeSet<_> = table.entries.iter().flat_map(|entry| &entry.table.config.entity).collect();
            names.into_iter().for_each(|name| by_name.entry(name).or_default().push(table));
        }
        let mut used_names: HashSet<_> = tables.iter().map(|table| table.view_name.clone()).collect();
        let entities = by_name.into_iter().map(|(name, tables)| {
            Self::new(jinja::make_unique_snake_case(name, MAX_MODEL_NAME_BYTES, &mut used_names), tables)
                .map_err(|error| error.context(format!("the entity {name}")))
        });
        entities.collect()
    }

    fn new(name: String, tables: Vec<&'a StagingModel<'a>>) -> Result<Self> {
        let (event_tables, sql_tables): (Vec<_>, Vec<_>) = tables.into_iter().partition(|table| table.is_event_table());
        let get_table_name = |table: &StagingModel<'_>| table.first_entry().target.name.to_string();
        if let [first, second, ..] = sql_tables[..] {
            let [first, second] = [first, second].map(get_table_name);
            return Err(Error::usage(format!("it has two SQL tables, {first} and {second}; keep one")));
        }
        let all_tables = || sql_tables.iter().chain(&event_tables).copied();
        let primary_table = all_tables().next().expect("an entity has at least one table");
        let key = primary_table.get_key_columns();
        if key.is_empty() && !event_tables.is_empty() {
            let table = get_table_name(primary_table);
            return Err(Error::usage(format!("{table} has no key to match events by; give its entry a `key`")));
        }
        for table in &event_tables {
            if let Some(missing) = key.iter().find(|column| table.find_matching_column(&column.name).is_none()) {
                let problem = format!("{} lacks the key column \"{}\"", get_table_name(table), missing.name);
                return Err(Error::usage(format!("{problem}; add it to `columns`")));
            }
        }
        let mut columns: Vec<&StagingColumn<'_>> =
            key.iter().copied().filter(|column| !column.is_data).chain(primary_table.list_data_columns()).collect();
        for table in &event_tables {
            let is_new = |new: &&StagingColumn<'_>| !columns.iter().any(|column| column.matches_name(&new.name));
            columns.extend(table.list_data_columns().filter(is_new).collect::<Vec<_>>());
        }
        if let Some(column) = columns.iter().find(|column| RESERVED_COLUMNS.contains(&column.name.as_str())) {
            return Err(Error::usage(format!("its model needs the name \"{}\"; rename that column", column.name)));
        }
        let configured_key =
            all_tables().flat_map(|table| &table.entries).find_map(|entry| entry.table.config.business_key.as_ref());
        let business_key = configured_key.into_iter().flat_map(|StringList(column_names)| column_names).map(|name| {
            let normalized_match = columns.iter().copied().find(|column| column.matches_name(name));
            let column = primary_table.find_column(name).or(normalized_match);
            column.ok_or_else(|| Error::usage(format!("`business_key` names \"{name}\", which it has no column for")))
        });
        let candidate_keys = [business_key.collect::<Result<Vec<_>>>()?, key.clone(), columns.clone()];
        let replacement_key = candidate_keys.into_iter().find(|key| !key.is_empty()).unwrap_or_default();
        Ok(Self {
            name,
            sql_table: sql_tables.first().copied(),
            replacement_key: replacement_key.into_iter().map(|column| column.name.as_str()).collect(),
            key: key.into_iter().map(|column| column.name.as_str()).collect(),
            columns: columns.iter().map(|column| (column.name.as_str(), column.data_type)).collect(),
            event_tables,
        })
    }

    pub fn list_tables(&self) -> impl Iterator<Item = &'a StagingModel<'a>> {
        self.sql_table.into_iter().chain(self.event_tables.iter().copied())
    }

    /// The columns that are not part of the key.
    pub fn get_value_columns(&self) -> Vec<(&'a str, &'a DataType)> {
        self.columns.iter().copied().filter(|(name, _)| !self.key.contains(name)).collect()
    }

    /// The condition that the rows with the aliases `left` and `right` have the same key.
    pub fn build_key_condition(&self, left: &str, right: &str) -> String {
        map_join(&self.key, " and ", |name| format!("{left}.{0} = {right}.{0}", jinja::quote_identifier(name)))
    }
}
