//! A loaded table, and its staging view.

use std::collections::{BTreeSet, HashMap, HashSet};

use indexmap::IndexMap;
use tailrace_model::{
    AuditColumn, DataType, LoadMode, LoadedTable, MetadataColumn, Retention, StringList, map_join,
    normalize_field_name, to_snake_case,
};

use crate::jinja::{self, format_string, quote_identifier};

/// dbt appends `__dbt_backup` to a view's name, and the database truncates identifiers to 63 bytes.
const MAX_VIEW_NAME_BYTES: usize = 51;
const MAX_NAME_BYTES: usize = 63;
pub const LEDGER_SOURCE: &str = "tailrace_ledger";

pub struct StagingModel<'a> {
    /// The job entries that load this table.
    pub entries: Vec<&'a LoadedTable>,
    /// `source_name` and `name` identify the table in `sources.yml`.
    pub source_name: String,
    pub name: String,
    pub view_name: String,
    pub columns: Vec<StagingColumn<'a>>,
}

pub struct StagingColumn<'a> {
    /// The column's name in the loaded table.
    pub loaded_name: &'a str,
    /// The column's name in the view.
    pub name: String,
    pub data_type: &'a DataType,
    /// Whether it comes from the source's row or the event's payload.
    pub is_data: bool,
}

impl StagingColumn<'_> {
    /// Whether the column's name equals `name` after both are normalised.
    pub fn matches_name(&self, name: &str) -> bool {
        normalize_field_name(&self.name) == normalize_field_name(name)
    }
}

impl<'a> StagingModel<'a> {
    pub fn build_all(loaded: &'a [LoadedTable]) -> Vec<Self> {
        let mut by_name = IndexMap::<_, Vec<_>>::new();
        loaded.iter().for_each(|entry| by_name.entry(&entry.target.name).or_default().push(entry));
        by_name.sort_keys();
        let mut schemas = HashSet::from([LEDGER_SOURCE.to_owned()]);
        let mut views = HashSet::new();
        let mut sources = HashMap::new();
        let tables = by_name.into_iter().map(|(name, entries)| {
            let schema = name.schema.as_deref().unwrap_or_default();
            let (source, tables) = sources.entry(schema).or_insert_with(|| {
                (jinja::make_unique_snake_case(schema, MAX_NAME_BYTES, &mut schemas), HashSet::new())
            });
            let view = format!("stg_{}__{}", to_snake_case(schema), to_snake_case(&name.table));
            Self {
                source_name: source.clone(),
                name: jinja::make_unique_snake_case(&name.table, MAX_NAME_BYTES, tables),
                view_name: jinja::make_unique_name(view, &name.to_string(), MAX_VIEW_NAME_BYTES, &mut views),
                columns: build_columns(&entries),
                entries,
            }
        });
        tables.collect()
    }

    pub fn first_entry(&self) -> &'a LoadedTable {
        self.entries[0]
    }

    pub fn is_event_table(&self) -> bool {
        self.first_entry().table.get_subscription().is_some()
    }

    pub fn is_merged(&self) -> bool {
        self.first_entry().table.mode == LoadMode::Merge
    }

    /// Whether a row that is deleted in the source is removed by the next load.
    pub fn propagates_deletes(&self) -> bool {
        self.entries.iter().all(|entry| entry.table.replaces_whole_table() || entry.table.propagates_deletes())
    }

    pub fn list_data_columns(&self) -> impl Iterator<Item = &StagingColumn<'a>> {
        self.columns.iter().filter(|column| column.is_data)
    }

    pub fn find_column(&self, loaded_name: &str) -> Option<&StagingColumn<'a>> {
        self.columns.iter().find(|column| column.loaded_name == loaded_name)
    }

    /// Finds the view's column `name`, or else a data column with the same normalised name.
    pub fn find_matching_column(&self, name: &str) -> Option<&StagingColumn<'a>> {
        let exact = self.columns.iter().find(|column| column.name == name);
        exact.or_else(|| self.list_data_columns().find(|column| column.matches_name(name)))
    }

    /// Returns the columns that identify a row's entity, or an empty list if there is no key.
    pub fn get_key_columns(&self) -> Vec<&StagingColumn<'a>> {
        let LoadedTable { table, source, .. } = self.first_entry();
        let message_key = [table.get_metadata_column_name(MetadataColumn::Key).to_owned()];
        let names = match StringList::as_slice_or_empty(&table.config.key) {
            [] if self.is_event_table() => &message_key,
            configured if configured.is_empty() || table.mode == LoadMode::DeleteInsert => &source.key[..],
            configured => configured,
        };
        names.iter().map(|name| self.find_column(name)).collect::<Option<_>>().unwrap_or_default()
    }

    pub fn has_unique_key(&self) -> bool {
        let table = &self.first_entry().table;
        let replaces_rows = table.replaces_whole_table() || table.mode == LoadMode::DeleteInsert;
        ((self.entries.len() == 1 && replaces_rows) || self.is_merged()) && !self.get_key_columns().is_empty()
    }

    /// Whether a key has one row in the loaded table, and not only in the view of its current rows.
    pub fn has_one_row_per_key(&self) -> bool {
        self.has_unique_key() && self.first_entry().table.get_retention() != Some(Retention::History)
    }

    pub fn collect_tags(&self) -> BTreeSet<&'a String> {
        self.entries.iter().flat_map(|entry| StringList::as_slice_or_empty(&entry.table.config.tags)).collect()
    }

    pub fn format_ref_call(&self) -> String {
        format!("{{{{ ref({}) }}}}", format_string(&self.view_name))
    }

    /// Returns the table's name in the ledger, as a SQL literal.
    pub fn format_ledger_name(&self) -> String {
        jinja::quote_literal(&self.first_entry().target.name.to_string())
    }

    pub fn render_view(&self) -> String {
        let columns = map_join(&self.columns, ",\n", |StagingColumn { loaded_name, name, .. }| {
            let alias = if loaded_name == name { String::new() } else { format!(" as {}", quote_identifier(name)) };
            format!("    {}{alias}", quote_identifier(loaded_name))
        });
        let tags = jinja::format_list(self.collect_tags());
        let source = format!("{{{{ source({}, {}) }}}}", format_string(&self.source_name), format_string(&self.name));
        let condition = self.first_entry().table.build_current_row_condition();
        let filter = map_join(condition, "", |condition| format!("where {condition}\n"));
        format!("{{{{ config(materialized=\"view\", tags={tags}) }}}}\n\nselect\n{columns}\nfrom {source}\n{filter}")
    }
}

pub fn format_ledger_source_call(table: &str) -> String {
    format!("{{{{ source(\"{LEDGER_SOURCE}\", \"{table}\") }}}}")
}

/// Metadata columns get their default names. Other columns are converted to snake case, unless that name is in use.
fn build_columns<'a>(entries: &[&'a LoadedTable]) -> Vec<StagingColumn<'a>> {
    let topic_tables = entries.iter().map(|entry| &entry.table).filter(|table| table.get_subscription().is_some());
    let added = topic_tables.flat_map(|table| table.list_metadata_columns());
    let added: HashMap<_, _> = added.map(|(added, column)| (column.name, added.get_default_name())).collect();
    let retention_names = entries[0].table.get_retention().map_or(&[][..], Retention::list_column_names);
    let loaded_columns = &entries[0].target.columns;
    let mut used_names: HashSet<_> = loaded_columns.iter().map(|column| column.name.clone()).collect();
    let columns = loaded_columns.iter().map(|column| {
        let loaded_name = &column.name;
        let default_name = added.get(loaded_name);
        let unprefixed_name = loaded_name.trim_start_matches('_');
        let prefix = &loaded_name[..loaded_name.len() - unprefixed_name.len()];
        let snake_case_name = prefix.to_owned() + &to_snake_case(unprefixed_name);
        let candidate = default_name.map_or(snake_case_name, |name| (*name).to_owned());
        let is_available = (1..=MAX_NAME_BYTES).contains(&candidate.len()) && used_names.insert(candidate.clone());
        let is_data =
            default_name.is_none() && AuditColumn::NAMES.iter().chain(retention_names).all(|name| name != loaded_name);
        let name = if is_available { candidate } else { loaded_name.replace('"', "_") };
        StagingColumn { loaded_name, name, data_type: &column.data_type, is_data }
    });
    columns.collect()
}
