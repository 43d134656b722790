//! The columns and rows that a table's configuration selects.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tailrace_model::{
    CHANGED_COLUMN, Column, DataType, Error, LoadMode, Result, SelectList, SourcePlan, TableSpec, map_join,
};

use crate::{
    Attribute, Dialect, Relation, build_where_clause, check_unique_column_names, combine_conditions, hash_expressions,
    split,
};

pub struct Selection {
    /// The SQL that follows `SELECT`.
    pub select_list: String,
    pub columns: Vec<Column>,
    declared_types: BTreeMap<String, String>,
    pub filter: Option<String>,
    pub key: Vec<String>,
    pub key_is_unique: bool,
    /// Empty unless it identifies each selected row.
    pub primary_key: Vec<String>,
    /// See [`crate::version::SourceVersion::expression_hashes`].
    pub expression_hashes: BTreeMap<String, String>,
    pub is_plain_columns: bool,
    /// Whether the job's `select` and `where` return the same rows in every session.
    pub is_deterministic: bool,
    pub lists_unchanged_keys: bool,
}

impl Selection {
    /// Returns the query whose columns [`Self::new`] needs, if `table` selects expressions.
    pub fn build_describe_query(table: &TableSpec, relation: &Relation) -> Option<String> {
        get_select_expressions(table).map(|select_list| format!("SELECT {select_list}\n FROM {}", relation.from_clause))
    }

    /// `may_repeat_rows` is `true` if the expressions may call a set-returning function.
    pub fn new(
        dialect: &dyn Dialect,
        table: &TableSpec,
        relation: &Relation,
        described_attributes: Option<Vec<Attribute>>,
        may_repeat_rows: bool,
    ) -> Result<Self> {
        let config = &table.config;
        let expressions = get_select_expressions(table);
        let attributes = match (described_attributes, &config.select) {
            (Some(described_attributes), _) => described_attributes,
            (_, Some(SelectList::Columns(names))) => {
                names.iter().map(|name| relation.find_attribute("select", name).cloned()).collect::<Result<_>>()?
            }
            _ => relation.attributes.clone(),
        };
        check_unique_column_names(&attributes)?;
        let to_entry = |attribute: &Attribute| Some((attribute.column.name.clone(), attribute.declared_type.clone()?));
        let declared_types = attributes.iter().filter_map(to_entry).collect();
        let columns: Vec<Column> = attributes.into_iter().map(|attribute| attribute.column).collect();
        let is_selected = |name: &String| columns.iter().any(|column| column.name == *name);
        table.check_column_names(&columns)?;
        let primary_key =
            Some(&relation.primary_key).filter(|key| key.iter().all(is_selected)).cloned().unwrap_or_default();
        let key = config.key.as_ref().map_or_else(|| primary_key.clone(), |key| key.0.clone());
        if table.mode == LoadMode::Merge && key.is_empty() {
            return Err(Error::permanent("`merge` needs a `key`, since no primary key is among the source's columns"));
        }
        let covers_primary_key = !primary_key.is_empty() && primary_key.iter().all(|name| key.contains(name));
        let expression_hashes = expressions.map_or(Ok(BTreeMap::new()), |sql| hash_expressions(sql, &columns))?;
        let has_plain_key = primary_key.iter().all(|name| !expression_hashes.contains_key(name));
        let identifies_rows = has_plain_key && !relation.has_inheritance_children && !may_repeat_rows;
        let list_columns = || map_join(&columns, ", ", |column| dialect.quote_identifier(&column.name));
        Ok(Self {
            primary_key: if identifies_rows { primary_key } else { Vec::new() },
            expression_hashes,
            select_list: expressions.map_or_else(list_columns, |select_list| format!("{select_list}\n")),
            key_is_unique: covers_primary_key && identifies_rows,
            is_plain_columns: expressions.is_none(),
            is_deterministic: expressions.into_iter().chain(&config.filter).all(|sql| split::is_deterministic(sql)),
            filter: config.filter.clone(),
            lists_unchanged_keys: false,
            declared_types,
            columns,
            key,
        })
    }

    /// Restricts the selection to the rows that the load mode needs. `changed_condition` is true for a changed row.
    pub fn restrict_to_changed_rows(
        &mut self,
        dialect: &dyn Dialect,
        table: &TableSpec,
        relation: &Relation,
        changed_condition: Option<String>,
    ) -> Result<()> {
        let Some(changed_condition) = changed_condition else { return Ok(()) };
        if table.propagates_deletes() {
            // Expression aliases cannot be referenced in the same SELECT, so with expressions all values are sent.
            if self.is_plain_columns {
                self.select_list = map_join(&self.columns, ", ", |column| {
                    let name = dialect.quote_identifier(&column.name);
                    let may_omit =
                        !self.key.contains(&column.name) && dialect.is_preserved_by_case_expression(&column.data_type);
                    if may_omit { format!("CASE WHEN {changed_condition} THEN {name} END") } else { name }
                });
            }
            let flag_name = dialect.quote_identifier(CHANGED_COLUMN);
            self.select_list += &format!(", CASE WHEN {changed_condition} THEN 't' ELSE 'f' END AS {flag_name}");
            self.columns.push(Column::new(CHANGED_COLUMN, DataType::from_name("boolean")));
            self.lists_unchanged_keys = true;
            self.is_plain_columns = false;
            return Ok(());
        }
        // Rows with equal values in these columns are read together: a key's rows replace the target's rows for that
        // key, and rows without a unique key must be counted.
        let group_names = match table.mode {
            LoadMode::DeleteInsert => &self.key[..],
            LoadMode::Append if !self.key_is_unique => table.config.cursor.as_slice(),
            _ => &[],
        };
        let group = group_names.iter().map(|name| relation.find_attribute("key", name).cloned());
        let group: Vec<_> = group.collect::<Result<_>>()?;
        let changed_condition = match combine_conditions([self.filter.clone(), Some(changed_condition.clone())]) {
            Some(condition) if !group.is_empty() => dialect.build_group_condition(relation, &group, &condition),
            _ => changed_condition,
        };
        self.filter = combine_conditions([self.filter.take(), Some(changed_condition)]);
        Ok(())
    }

    /// Returns a plan with only the column and key fields set.
    pub fn into_plan(self) -> SourcePlan {
        let Self { columns, declared_types, key, key_is_unique, primary_key, lists_unchanged_keys, .. } = self;
        let plan = SourcePlan::default();
        SourcePlan { columns, declared_types, key, key_is_unique, primary_key, lists_unchanged_keys, ..plan }
    }
}

/// [`SourcePlan::detail`].
#[derive(Serialize, Deserialize)]
pub struct ReadQuery {
    /// `SELECT ... FROM ...`.
    pub select: String,
    pub filter: Option<String>,
}

impl ReadQuery {
    pub fn new(selection: &Selection, relation: &Relation) -> Self {
        let select = format!("SELECT {} FROM {}", selection.select_list, relation.from_clause);
        Self { select, filter: selection.filter.clone() }
    }

    pub fn build_sql(&self, split_condition: &str) -> String {
        let split_condition = (!split_condition.is_empty()).then(|| split_condition.to_owned());
        format!("{}{}", self.select, build_where_clause([self.filter.clone(), split_condition]))
    }
}

pub fn get_select_expressions(table: &TableSpec) -> Option<&String> {
    match &table.config.select {
        Some(SelectList::Sql(select_list)) if select_list != "*" => Some(select_list),
        _ => None,
    }
}
