//! Expands a job into its tables: `tables_from`, wildcards, `--table` and `needs`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use tailrace_model::limits::{
    MAX_EXPANDED_JOB_BYTES, MAX_TABLES_PER_CAPTURE, MAX_TABLES_PER_JOB, MAX_TABLES_PER_TOPIC,
};
use tailrace_model::{
    CaptureSpec, CatalogRequest, CatalogResponse, Error, ListedTable, MessageFilter, Result, SourceSpec, StringList,
    Subscription, TableConfig, TableName, TablePattern, TableSpec, TopicSpec, is_path, is_url, normalize_name,
    normalize_relative_path,
};

use super::Job;
use super::binding::{bind_entry, bind_fragment};
use super::capture::{bind_captured_entry, parse_capture};
use super::relations::{NameIndex, check_no_cycle, check_targets, set_sibling_source_keys};
use super::table::build_table;
use super::topic::{bind_topic_entry, parse_topic, resolve_tombstones, select_messages};
use crate::job::params::Params;
use crate::yaml;

/// The state of expanding a job into a list of tables. It performs no I/O, and issues one [`CatalogRequest`] at a time.
#[derive(Clone, Debug, Default)]
pub struct JobExpansion {
    defaults: TableConfig,
    params: Params,
    entries: Vec<BoundEntry>,
    /// The sum of the entries' sizes.
    entry_bytes: usize,
    tables_from_request: Option<CatalogRequest>,
    listings: HashMap<String, Vec<ListedTable>>,
    topic: Option<Arc<TopicSpec>>,
    capture: Option<Arc<CaptureSpec>>,
}

#[derive(Clone, Debug)]
struct BoundEntry {
    entry: TableConfig,
    /// `from`, if it names tables.
    pattern: Option<TablePattern>,
    /// Whether `where` or `query`, once `defaults` is applied, has a parameter.
    has_filter_parameter: bool,
}

impl BoundEntry {
    fn needs_listing(&self) -> bool {
        let uses_schema = self.entry.into.as_ref().is_some_and(|into| into.contains("{schema}"));
        self.pattern.as_ref().is_some_and(|pattern| pattern.has_wildcard() || (uses_schema && !pattern.has_schema()))
    }
}

impl JobExpansion {
    /// Runs all validation that needs no database.
    pub fn new(job: &Job, param_overrides: &BTreeMap<String, String>) -> Result<Self> {
        let params = Params::bind(job, param_overrides)?;
        let connections = build_connection_defaults(&job.source, &job.target);
        let tables_from_request = job.tables_from.as_ref().map(|from| {
            let query = bind_fragment("tables_from", &from.query, &params);
            query.map(|query| CatalogRequest::Entries { connection: from.connection.clone(), query })
        });
        let defaults = job.defaults.clone().unwrap_or_default().with_defaults(&connections);
        let mut expansion = Self {
            capture: parse_capture(job, &params)?.map(Arc::new),
            topic: build_topic_spec(job, &defaults, &params)?,
            defaults,
            tables_from_request: tables_from_request.transpose()?,
            params,
            ..Self::default()
        };
        check_table_count(job.tables.len(), MAX_TABLES_PER_JOB, "tables")?;
        check_expanded_size(measure_entry(&expansion.defaults).saturating_mul(job.tables.len()))?;
        for (index, entry) in job.tables.iter().enumerate() {
            let name = entry.from.as_deref().or(entry.into.as_deref());
            expansion.add_entry(entry.clone()).map_err(|error| error.context(format_label("table", index, name)))?;
        }
        let static_entries = expansion.entries.iter().filter(|bound| !bound.needs_listing() && is_active(&bound.entry));
        let static_tables = static_entries.map(|bound| expansion.build_table(bound, expansion.resolve_source(bound)?));
        check_targets(&static_tables.collect::<Result<Vec<_>>>()?)?;
        if expansion.next_catalog_request().is_none() {
            expansion.select_tables(&[])?;
        }
        Ok(expansion)
    }

    fn add_entry(&mut self, entry: TableConfig) -> Result<()> {
        let filters = [entry.filter.as_ref().or(self.defaults.filter.as_ref()), entry.query.as_ref()];
        let has_parameter = |sql: &String| self.params.substitute_in_sql(sql).is_ok_and(|bound| bound != *sql);
        let has_filter_parameter = filters.into_iter().flatten().any(has_parameter);
        let bind = match (&self.topic, &self.capture) {
            (Some(_), _) => bind_topic_entry,
            (_, Some(_)) => bind_captured_entry,
            _ => bind_entry,
        };
        let entry = bind(entry, &self.defaults, &self.params)?;
        let from = entry.from.as_deref().filter(|from| self.topic.is_none() && !is_path(from));
        let pattern = from.map(|from| TablePattern::parse(from)?.try_map(|part| self.params.substitute_in_text(part)));
        let pattern = pattern.transpose()?;
        parse_patterns(&entry.except)?;
        parse_patterns(&entry.needs)?;
        self.entry_bytes += measure_entry(&entry);
        check_expanded_size(self.entry_bytes)?;
        let bound = BoundEntry { entry, pattern, has_filter_parameter };
        let sample_source = SourceSpec::Table(TableName::new("s", "t"));
        self.build_table(&bound, if bound.needs_listing() { sample_source } else { self.resolve_source(&bound)? })?;
        self.entries.push(bound);
        Ok(())
    }

    fn build_table(&self, bound: &BoundEntry, source_spec: SourceSpec) -> Result<TableSpec> {
        let table = build_table(&bound.entry, source_spec, &self.params)?;
        Ok(TableSpec { has_filter_parameter: bound.has_filter_parameter, capture: self.capture.clone(), ..table })
    }

    fn resolve_source(&self, BoundEntry { entry, pattern, .. }: &BoundEntry) -> Result<SourceSpec> {
        let params = &self.params;
        if let Some(topic) = self.topic.clone() {
            return Ok(SourceSpec::Topic(Subscription { filter: select_messages(&topic, entry, params)?, topic }));
        }
        Ok(match (pattern, &entry.from) {
            (Some(pattern), _) => SourceSpec::Table(pattern.to_table_name()),
            (_, Some(path)) => SourceSpec::Files(normalize_relative_path(&params.substitute_in_text(path)?)?.into()),
            _ => SourceSpec::Query(entry.query.clone().unwrap_or_default()),
        })
    }

    pub fn next_catalog_request(&self) -> Option<CatalogRequest> {
        let entries_to_list = self.entries.iter().filter(|bound| is_active(&bound.entry) && bound.needs_listing());
        let mut sources = entries_to_list.filter_map(|bound| bound.entry.source.clone());
        let mut find_unlisted = || sources.find(|source| !self.listings.contains_key(source));
        self.tables_from_request.clone().or_else(|| Some(CatalogRequest::Tables { connection: find_unlisted()? }))
    }

    /// Applies the `response` to [`Self::next_catalog_request`].
    pub fn apply_catalog_response(&mut self, response: CatalogResponse) -> Result<()> {
        let unexpected_error = || Error::permanent("received a catalog response, but no catalog request is pending");
        let request = self.next_catalog_request().ok_or_else(unexpected_error)?;
        match response {
            CatalogResponse::Tables(listing) => drop(self.listings.insert(request.connection().to_owned(), listing)),
            CatalogResponse::Entries(rows) => {
                self.tables_from_request = None;
                check_table_count(self.entries.len() + rows.len(), MAX_TABLES_PER_JOB, "tables")?;
                for (index, row) in rows.into_iter().enumerate() {
                    let name = ["into", "from"].into_iter().find_map(|key| row.get(key)?.as_str());
                    let label = format_label("`tables_from` row", index, name);
                    let entry = parse_config_row(row);
                    entry.and_then(|entry| self.add_entry(entry)).map_err(|error| error.context(label))?;
                }
            }
        }
        Ok(())
    }

    /// Returns the active tables that match `table_names` (all if it is empty), each with its dependencies' indexes.
    pub fn select_tables(&self, table_names: &[String]) -> Result<Vec<(TableSpec, Vec<usize>)>> {
        let mut tables = self.expand_all_tables()?;
        if tables.iter().any(|table| table.get_subscription().is_some()) {
            resolve_tombstones(&mut tables);
        }
        set_sibling_source_keys(&mut tables);
        let (active, inactive): (Vec<_>, Vec<_>) = tables.into_iter().partition(|table| is_active(&table.config));
        check_targets(&active)?;
        let name_index = NameIndex::new(&active);
        let needs = (0..active.len()).map(|index| name_index.resolve_dependencies(index, &inactive));
        let needs: Vec<_> = needs.collect::<Result<_>>()?;
        check_no_cycle(&active, &needs)?;
        let mut is_selected = vec![table_names.is_empty(); active.len()];
        for name in table_names {
            let matches = match self.topic {
                Some(_) => (0..active.len()).filter(|index| active[*index].matches_name(name)).collect(),
                None => name_index.find(&TablePattern::parse(name)?),
            };
            if matches.is_empty() {
                let hint = name_index.suggest_name(name);
                return Err(Error::usage(format!("--table {name} matches no active table of the job{hint}")));
            }
            matches.into_iter().for_each(|index| is_selected[index] = true);
        }
        let selected: Vec<_> = (0..active.len()).filter(|index| is_selected[*index]).collect();
        let renumber = |needs: &[usize]| needs.iter().filter_map(|index| selected.binary_search(index).ok()).collect();
        let tables = active.into_iter().enumerate().filter(|(index, _)| is_selected[*index]);
        Ok(tables.map(|(index, table)| (table, renumber(&needs[index]))).collect())
    }

    fn expand_all_tables(&self) -> Result<Vec<TableSpec>> {
        let normalize_source = |entry: &TableConfig| entry.source.as_deref().map(normalize_name);
        let explicit_tables = HashSet::<_>::from_iter(self.entries.iter().filter_map(|bound| {
            let pattern = bound.pattern.as_ref().filter(|pattern| !pattern.has_wildcard())?;
            Some((normalize_source(&bound.entry), pattern.to_table_name()))
        }));
        let mut tables = Vec::new();
        let mut total_bytes = self.entry_bytes;
        for bound @ BoundEntry { entry, .. } in &self.entries {
            let Some(pattern) = bound.pattern.as_ref().filter(|_| bound.needs_listing()) else {
                tables.push(self.build_table(bound, self.resolve_source(bound)?)?);
                continue;
            };
            if !is_active(entry) {
                continue;
            }
            let listing = entry.source.as_ref().and_then(|source| self.listings.get(source)).into_iter().flatten();
            let matching_tables: Vec<_> = listing
                .filter(|listed| pattern.matches(&listed.name) && (pattern.has_schema() || listed.in_search_path))
                .filter(|listed| listed.stores_rows || !pattern.has_wildcard())
                .collect();
            if matching_tables.is_empty() {
                let from = entry.from.as_deref().unwrap_or_default();
                let message = format!("{from} matches no table in the source; check the name and its case");
                return Err(Error::permanent(message));
            }
            total_bytes += measure_entry(entry) * (matching_tables.len() - 1);
            check_expanded_size(total_bytes)?;
            let except = parse_patterns(&entry.except)?;
            for ListedTable { name, in_search_path, .. } in matching_tables {
                let is_explicit = |name: TableName| explicit_tables.contains(&(normalize_source(entry), name));
                let is_overridden = is_explicit(name.clone())
                    || (*in_search_path && is_explicit(TableName { schema: None, ..name.clone() }));
                if !(pattern.has_wildcard() && is_overridden || except.iter().any(|except| except.matches(name))) {
                    tables.push(self.build_table(bound, SourceSpec::Table(name.clone()))?);
                }
            }
            check_table_count(tables.len(), MAX_TABLES_PER_JOB, "tables")?;
        }
        if self.capture.is_some() {
            check_table_count(tables.len(), MAX_TABLES_PER_CAPTURE, "captured tables")?;
        }
        if let Some(topic) = &self.topic {
            tables.extend(topic.raw.as_deref().cloned());
            check_table_count(tables.len(), MAX_TABLES_PER_TOPIC, "tables for one topic")?;
        }
        Ok(tables)
    }
}

fn is_active(entry: &TableConfig) -> bool {
    entry.active != Some(false)
}

fn parse_patterns(names: &Option<StringList>) -> Result<Vec<TablePattern>> {
    StringList::as_slice_or_empty(names).iter().map(|name| TablePattern::parse(name)).collect()
}

fn measure_entry(entry: &TableConfig) -> usize {
    serde_json::to_vec(entry).expect("plain data serialises").len()
}

fn check_expanded_size(byte_count: usize) -> Result<()> {
    if byte_count > MAX_EXPANDED_JOB_BYTES {
        return Err(Error::usage(format!(
            "with `defaults` applied to each table, the job is larger than the limit of {} MiB; shorten `defaults`, or split the job",
            MAX_EXPANDED_JOB_BYTES >> 20
        )));
    }
    Ok(())
}

fn build_connection_defaults(source: &Option<String>, target: &Option<String>) -> TableConfig {
    TableConfig { source: source.clone(), target: target.clone(), ..TableConfig::default() }
}

fn build_topic_spec(job: &Job, defaults: &TableConfig, params: &Params) -> Result<Option<Arc<TopicSpec>>> {
    let Some(mut topic) = parse_topic(job, params)? else { return Ok(None) };
    if let Some(raw) = &job.raw {
        let connections = build_connection_defaults(&defaults.source, &defaults.target);
        let source = SourceSpec::Topic(Subscription { topic: Arc::new(topic.clone()), filter: MessageFilter::Raw });
        let entry = raw.to_table_config(&connections).and_then(|entry| bind_topic_entry(entry, &connections, params));
        let table = entry.and_then(|entry| build_table(&entry, source, params));
        topic.raw = Some(Box::new(table.map_err(|error| error.context("`raw`"))?));
    }
    Ok(Some(Arc::new(topic)))
}

fn format_label(kind: &str, index: usize, name: Option<&str>) -> String {
    let name = name.map_or_else(String::new, |name| format!(" ({name})"));
    format!("{kind} {}{name}", index + 1)
}

/// Parses a `tables_from` row like a YAML entry in a job file. NULL and blank values mean "not set".
fn parse_config_row(mut row: serde_json::Map<String, serde_json::Value>) -> Result<TableConfig> {
    row.retain(|_, value| !value.is_null() && value.as_str().is_none_or(|text| !text.trim().is_empty()));
    let entry: TableConfig = yaml::from_json_object(&row)?;
    if entry.source.iter().chain(&entry.target).any(|connection| is_url(connection)) {
        return Err(Error::usage("`source` and `target` must be connection names here, not URLs"));
    }
    Ok(entry)
}

fn check_table_count(table_count: usize, limit: usize, unit: &str) -> Result<()> {
    if table_count > limit {
        return Err(Error::usage(format!("the job has more than the limit of {limit} {unit}; split it")));
    }
    Ok(())
}
