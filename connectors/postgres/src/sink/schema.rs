//! Matches the source's columns to the target's by name, and applies the `schema_changes` policy where they differ.

use std::collections::HashSet;

use tailrace_model::{
    Column, DataType, Error, MetadataColumn, Result, RetryOptions, SchemaChanges, SourceSpec, TableSpec, TargetColumn,
    map_join, quote_identifier, quote_identifiers, quote_literal,
};

use super::catalog::{ExistingColumn, ExistingTable};
use crate::client::Client;
use crate::types::check_name_length;

/// Types that every PostgreSQL and Greenplum version has, so that most plans need no catalog query.
const UNIVERSAL_TYPES: [&[&str]; 3] = [
    &["smallint", "integer", "bigint", "numeric", "real", "double precision", "boolean"],
    &["text", "varchar", "char", "bytea", "uuid", "json", "jsonb"],
    &["date", "time", "timestamp", "timestamptz", "interval"],
];

/// The columns as Tailrace would create them: the job's `columns`, else the source's types, else text.
pub async fn resolve_desired_columns(
    client: &Client,
    table: &TableSpec,
    source_columns: &[Column],
    notes: &mut Vec<String>,
) -> Result<Vec<Column>> {
    let mut supported_types = None;
    let mut desired_columns = Vec::new();
    for Column { name, data_type } in source_columns {
        check_name_length(name).map_err(|error| match table.source_spec {
            SourceSpec::Files(_) => Error::permanent(format!("{error} under `rename`")),
            _ => error,
        })?;
        let mut chosen = data_type.clone();
        if let Some(configured_type) = table.config.columns.as_ref().and_then(|columns| columns.get(name)) {
            chosen = configured_type.clone();
        } else if data_type.name == "numeric"
            && client.server_version < 150_000
            && data_type.get_digit_counts().is_some_and(|(integer, fraction)| integer.min(fraction) < 0)
        {
            chosen.modifiers.clear();
        } else if !UNIVERSAL_TYPES.iter().any(|names| names.contains(&&*data_type.name)) && !data_type.is_interval() {
            if supported_types.is_none() {
                supported_types = Some(query_storable_types(client).await?);
            }
            if supported_types.as_ref().is_some_and(|supported_types| !supported_types.contains(&data_type.name)) {
                chosen = data_type.as_text();
                notes.push(format!(
                    "\"{name}\" is {data_type}, which this target cannot take, so it is loaded as {chosen}"
                ));
            }
        }
        desired_columns.push(Column { name: name.clone(), data_type: chosen });
    }
    Ok(desired_columns)
}

/// Excludes types whose values refer to source objects, and `"char"` on versions where its text loses high bytes.
async fn query_storable_types(client: &Client) -> Result<HashSet<String>> {
    let sql = format!(
        "SELECT format_type(oid, NULL) FROM pg_type WHERE typtype IN ('b', 'r', 'm') AND pg_type_is_visible(oid) \
         AND typname !~ '^(_|reg|aclitem$|unknown$|gtsvector$|pg_(?!lsn$|snapshot$))' AND (typname <> 'char' OR {})",
        client.server_version >= 150_000
    );
    let type_names = client.query_column(&sql).await?;
    Ok(type_names.iter().filter_map(|name| Some(name.parse::<DataType>().ok()?.name)).collect())
}

/// A target column, with the type and nullability that it has during the load.
pub struct ColumnPlan {
    pub target: TargetColumn,
    pub sql_type: String,
    pub not_null: bool,
}

impl ColumnPlan {
    pub fn new(column: &Column) -> Self {
        let target = TargetColumn { column: column.clone(), may_widen: false };
        Self { target, sql_type: column.data_type.to_string(), not_null: false }
    }

    pub fn get_name_and_type(&self) -> (String, String) {
        (self.target.column.name.clone(), self.sql_type.clone())
    }

    fn from_existing(existing: &ExistingColumn, may_widen: bool) -> Self {
        let target = TargetColumn { column: existing.column.clone(), may_widen };
        Self { target, sql_type: existing.sql_type.clone(), not_null: existing.not_null }
    }
}

type ColumnsAndDdl = (Vec<ColumnPlan>, Vec<String>);

/// The inner error is the reason why the table would have to be recreated.
type Match<T> = Result<Result<T, String>>;

pub struct SchemaMatcher<'a> {
    pub client: &'a Client,
    pub table: &'a TableSpec,
    pub quoted_name: &'a str,
    pub existing: &'a ExistingTable,
    /// The last load's desired columns, which distinguish a change in the source from a choice of the table's owner.
    pub previous_columns: &'a [Column],
    pub retry_options: RetryOptions,
}

impl SchemaMatcher<'_> {
    pub async fn match_columns(&self, desired_columns: &[Column], notes: &mut Vec<String>) -> Match<ColumnsAndDdl> {
        let policy = self.table.get_schema_changes();
        let name = self.quoted_name;
        let incompatible = |reason: String| Ok(Err(reason));
        let is_desired = |name: &str| desired_columns.iter().any(|column| column.name == name);
        let needs_value = |column: &&ExistingColumn| column.not_null && !column.has_default && column.is_built_in;
        let removed_columns = self.previous_columns.iter().filter(|column| !is_desired(&column.name));
        for removed in removed_columns.filter_map(|column| self.existing.find_column(&column.name)) {
            let change = format!("the source no longer has the column \"{}\"", removed.column.name);
            if policy != SchemaChanges::Follow {
                return incompatible(format!("{change}; to continue without it, set `schema_changes: follow`"));
            }
            if !self.existing.has_triggers && needs_value(&removed) {
                let hint = "give it a default there, or drop it";
                return incompatible(format!("{change}, which is NOT NULL in the target; {hint}"));
            }
            notes.push(format!("{change}, so new rows get its default"));
        }
        let mut column_plans = Vec::new();
        let mut changes = Vec::new();
        let mut changes_distribution_key = false;
        let absence_column = self.table.list_metadata_columns().find(|(added, _)| *added == MetadataColumn::Absent);
        let absence_column = self.table.get_subscription().and(absence_column).map(|(_, column)| column.name);
        let mut added = Vec::new();
        for column in desired_columns {
            let quoted_column = quote_identifier(&column.name);
            let Some(existing) = self.existing.find_column(&column.name) else {
                let mut names = self.existing.columns.iter().map(|other| &other.column.name);
                let lowercase = column.name.to_lowercase();
                if let Some(other) = names.find(|name| !is_desired(name) && name.to_lowercase() == lowercase) {
                    let mismatch = format!("the source has the column {quoted_column} and the target has \"{other}\"");
                    return incompatible(format!("{mismatch}; rename one, or alias the source's in `select`"));
                }
                if policy == SchemaChanges::Fail && absence_column.as_ref() != Some(&column.name) {
                    let hint = "add it, or set `schema_changes: add`";
                    return incompatible(format!("the target lacks the column {quoted_column}; {hint}"));
                }
                notes.push(format!("the column {quoted_column} is added"));
                added.push(&column.name);
                changes.push(format!("ADD COLUMN {quoted_column} {}", column.data_type));
                column_plans.push(ColumnPlan::new(column));
                continue;
            };
            let column_plan = match self.match_type(column, existing, notes).await? {
                Ok(column_plan) => column_plan,
                Err(reason) => return incompatible(reason),
            };
            let new_type = &column_plan.sql_type;
            if *new_type != existing.sql_type {
                notes.push(format!("the column {quoted_column} is widened from {} to {new_type}", existing.sql_type));
                changes.push(format!("ALTER COLUMN {quoted_column} TYPE {new_type}"));
                changes_distribution_key |= self.existing.distributed_by.contains(&column.name);
            }
            column_plans.push(column_plan);
        }
        let mut required_columns = self.existing.columns.iter().filter(needs_value).map(|column| &column.column.name);
        let may_be_filled = self.existing.has_triggers || self.table.config.before.is_some();
        if let Some(name) = required_columns.find(|name| !is_desired(name)).filter(|_| !may_be_filled) {
            return incompatible(format!(
                "the target's column \"{name}\" is NOT NULL and has no default, and the source does not give it; give it a default, or load it"
            ));
        }
        if changes_distribution_key {
            // Greenplum cannot change the type of a distribution key column.
            changes.insert(0, "SET DISTRIBUTED RANDOMLY".to_owned());
            changes.push(format!("SET DISTRIBUTED BY ({})", quote_identifiers(&self.existing.distributed_by)));
        }
        let mut ddl: Vec<_> = changes.iter().map(|change| format!("ALTER TABLE {name} {change}")).collect();
        if changes.iter().any(|change| change.starts_with("ALTER COLUMN"))
            && let Some((drop_sql, create_sql)) = self.existing.build_key_index_rebuild_sql(self.client).await?
        {
            ddl.insert(0, drop_sql);
            ddl.push(create_sql);
        }
        // Existing rows have NULL in a new column, which must not be mistaken for a field that was `null`.
        if let Some(column) = absence_column.as_deref().filter(|column| self.existing.find_column(column).is_some())
            && !added.is_empty()
        {
            let names = map_join(added, ", ", |name| quote_literal(name));
            ddl.push(format!("UPDATE {name} SET {0} = {0} || ARRAY[{names}]::text[]", quote_identifier(column)));
        }
        if !ddl.is_empty() && !self.existing.is_owner {
            let ddl = ddl.join("; ");
            return Err(Error::permanent(format!("the target needs a change that only its owner can make: {ddl};")));
        }
        Ok(Ok((column_plans, ddl)))
    }

    /// A narrower target column is kept, with each value checked, until the source type changes or a value does not fit.
    async fn match_type(&self, source: &Column, target: &ExistingColumn, notes: &mut Vec<String>) -> Match<ColumnPlan> {
        let Column { name, data_type: desired_type } = source;
        let existing_type = &target.column.data_type;
        let is_recreatable = self.table.get_retention().is_none();
        let recreate_hint = if is_recreatable { ", or set `schema_changes: recreate`" } else { "" };
        if existing_type.is_text() && self.table.get_requested_type(name).is_some_and(|desired| !desired.is_text()) {
            return Ok(Err(format!(
                "`columns` gives \"{name}\" the type {desired_type}, and the target has {existing_type}; change the target's column{recreate_hint}"
            )));
        }
        if existing_type.can_represent(desired_type) {
            return Ok(Ok(ColumnPlan::from_existing(target, false)));
        }
        let previous = self.previous_columns.iter().find(|column| column.name == *name).map(|column| &column.data_type);
        let changed_from = previous.filter(|previous_type| !previous_type.can_represent(desired_type));
        let policy = self.table.get_schema_changes();
        let wider_type = existing_type.find_wider_type(desired_type).filter(|_| policy != SchemaChanges::Fail);
        if let (Some(previous_type), None) = (changed_from, &wider_type) {
            let hint = format!("change the target's column, state its type under `columns`{recreate_hint}");
            return Ok(Err(format!(
                "the column \"{name}\" changed from {previous_type} to {desired_type}, and the target has {existing_type}; {hint}"
            )));
        }
        let wider_type = wider_type.filter(|_| target.is_built_in && self.existing.is_owner);
        if let Some(wider_type) = &wider_type
            && (changed_from.is_some() || self.retry_options.widen_columns)
        {
            let dependent_objects = self.existing.list_dependent_objects(self.client, name).await?.join(" and ");
            if dependent_objects.is_empty() {
                let column = Column::new(name, wider_type.clone());
                return Ok(Ok(ColumnPlan { not_null: target.not_null, ..ColumnPlan::new(&column) }));
            }
            if changed_from.is_some() {
                return Ok(Err(format!(
                    "the column \"{name}\" must widen from {existing_type} to {wider_type}, which {dependent_objects} prevents; drop that, run again, and create it again"
                )));
            }
            notes.push(format!("\"{name}\" cannot be widened because of {dependent_objects}"));
        }
        notes.push(match (existing_type.name.as_str(), desired_type.name.as_str()) {
            ("timestamp", "timestamptz") | ("timestamptz", "timestamp" | "date") => {
                let zone = self.table.config.target_time_zone.as_deref().filter(|_| existing_type.name == "timestamp");
                format!("\"{name}\" is converted from {desired_type} into {existing_type} as {}", zone.unwrap_or("UTC"))
            }
            _ => format!("\"{name}\" is converted from {desired_type} into {existing_type}, so each value is checked"),
        });
        // With `max_rejects`, a value that does not fit is rejected instead of widening the column.
        let may_widen = !self.retry_options.widen_columns && self.table.get_max_rejects().is_zero();
        Ok(Ok(ColumnPlan::from_existing(target, wider_type.is_some() && may_widen)))
    }
}
