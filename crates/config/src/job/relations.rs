//! Relationships between a job's tables: shared targets, name lookup and `needs`.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use tailrace_model::error::{Error, Result, format_suggestion};
use tailrace_model::{LoadMode, SourceSpec, StringList, TablePattern, TableSpec, is_path, map_join, normalize_name};

/// Rejects entries that would delete or duplicate each other's rows.
pub fn check_targets(tables: &[TableSpec]) -> Result<()> {
    let mut first_by_target: HashMap<_, &TableSpec> = HashMap::new();
    let mut slices = HashSet::new();
    let mut loads = HashSet::new();
    for table @ TableSpec { into, config, .. } in tables {
        let target = (normalize_name(&table.target), into);
        if normalize_name(&table.source) == target.0 && table.source_spec == SourceSpec::Table(into.clone()) {
            return Err(Error::usage(format!("{into} would be loaded into itself; set `into` or `target`")));
        }
        let first = *first_by_target.entry(target.clone()).or_insert(table);
        let is_same_slice = table.mode == LoadMode::Replace && !slices.insert((target.clone(), &config.replace_where));
        let is_shared = !std::ptr::eq(first, table);
        if is_shared && (first.is_raw() || table.is_raw()) {
            return Err(Error::usage(format!("{into} is the raw table, so it cannot also be `into`")));
        }
        let deletes_all_rows = |table: &TableSpec| {
            table.replaces_whole_table() || (table.propagates_deletes() && table.get_subscription().is_none())
        };
        if is_same_slice || (is_shared && (deletes_all_rows(first) || deletes_all_rows(table))) {
            let [first_name, name] = [first, table].map(TableSpec::format_source_name);
            return Err(Error::usage(format!(
                "{first_name} and {name} both go into {into}, and one would replace the other's rows; change `into`, or give each its own `replace_where`"
            )));
        }
        let load =
            if config.cursor.is_some() || table.is_captured() { table.get_source_key() } else { table.get_load_key() };
        if !loads.insert((target, normalize_name(&table.source), load)) {
            return Err(Error::usage(format!(
                "{} is loaded into {into} twice; remove one entry. (A target keeps one position for each source table, and one for all queries.)",
                table.format_source_name()
            )));
        }
    }
    Ok(())
}

/// Sets [`TableSpec::sibling_source_keys`].
pub fn set_sibling_source_keys(tables: &mut [TableSpec]) {
    let mut by_target: HashMap<_, Vec<&mut TableSpec>> = HashMap::new();
    for table in tables.iter_mut().filter(|table| table.get_subscription().is_none()) {
        by_target.entry((normalize_name(&table.target), table.into.clone())).or_default().push(table);
    }
    for siblings in by_target.into_values() {
        let keys = Arc::<[_]>::from_iter(BTreeSet::from_iter(siblings.iter().map(|table| table.get_source_key())));
        siblings.into_iter().for_each(|table| table.sibling_source_keys = keys.clone());
    }
}

/// Finds tables by source or target name without a scan per name.
pub struct NameIndex<'a> {
    tables: &'a [TableSpec],
    by_table: HashMap<&'a str, Vec<usize>>,
}

impl<'a> NameIndex<'a> {
    pub fn new(tables: &'a [TableSpec]) -> Self {
        let mut by_table: HashMap<&str, Vec<usize>> = HashMap::new();
        for (index, table) in tables.iter().enumerate() {
            by_table.entry(&table.into.table).or_default().push(index);
            if let SourceSpec::Table(name) = &table.source_spec
                && name.table != table.into.table
            {
                by_table.entry(&name.table).or_default().push(index);
            }
        }
        Self { tables, by_table }
    }

    pub fn find(&self, pattern: &TablePattern) -> Vec<usize> {
        let name = pattern.to_table_name();
        let needs_scan = pattern.has_wildcard() || is_path(&name.to_directory_name());
        let get_indexed = || self.by_table.get(name.table.as_str()).cloned().unwrap_or_default();
        let mut indexes = if needs_scan { (0..self.tables.len()).collect() } else { get_indexed() };
        indexes.retain(|index| self.tables[*index].matches_pattern(pattern));
        indexes
    }

    pub fn suggest_name(&self, name: &str) -> String {
        let names: Vec<_> = self.tables.iter().map(TableSpec::format_source_name).collect();
        format_suggestion(name, names.iter().map(String::as_str))
    }

    pub fn resolve_dependencies(&self, index: usize, inactive: &[TableSpec]) -> Result<Vec<usize>> {
        let table = &self.tables[index];
        let source = normalize_name(&table.source);
        let mut needs = BTreeSet::new();
        for name in StringList::as_slice_or_empty(&table.config.needs) {
            let pattern = TablePattern::parse(name)?;
            let mut matches = self.find(&pattern);
            if matches.is_empty() && !inactive.iter().any(|table| table.matches_pattern(&pattern)) {
                let from = table.format_source_name();
                let hint = self.suggest_name(name);
                return Err(Error::usage(format!("{from} needs {name}, which is not in the job{hint}")));
            }
            // An entry that reads and `needs` a table depends only on its writers, not on itself or other readers.
            let is_writer = |other: &TableSpec| pattern.matches(&other.into) && normalize_name(&other.target) == source;
            let is_exact = !pattern.has_wildcard();
            if is_exact && matches.contains(&index) && self.tables.iter().chain(inactive).any(is_writer) {
                matches.retain(|other| is_writer(&self.tables[*other]));
            }
            needs.extend(matches.into_iter().filter(|other| *other != index || is_exact));
        }
        Ok(Vec::from_iter(needs))
    }
}

pub fn check_no_cycle(tables: &[TableSpec], needs: &[Vec<usize>]) -> Result<()> {
    let mut visited = vec![false; tables.len()];
    let mut on_path = vec![false; tables.len()];
    for start in 0..tables.len() {
        let mut path = vec![(start, needs[start].iter())];
        while let Some((index, unvisited)) = path.last_mut() {
            on_path[*index] = true;
            match unvisited.find(|next| !visited[**next]) {
                None => {
                    visited[*index] = true;
                    on_path[*index] = false;
                    path.pop();
                }
                Some(&next) if on_path[next] => {
                    let cycle = path.iter().map(|(index, _)| *index).skip_while(|index| *index != next).chain([next]);
                    let cycle = map_join(cycle, " needs ", |index| tables[index].format_source_name());
                    return Err(Error::usage(format!("`needs` has a cycle: {cycle}")));
                }
                Some(&next) => path.push((next, needs[next].iter())),
            }
        }
    }
    Ok(())
}
