//! The keys of a job that reads a topic, and validation of its table entries.

use std::collections::HashSet;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use tailrace_model::job::{Deletes, KeyScope, LoadMode, MessageFilter, RouteBy, SchemaChanges, Storage, StringList};
use tailrace_model::text_or_map::{self, TextOrMap};
use tailrace_model::{Error, JsonPath, Result, TableConfig, TableSpec, TopicSpec};

use super::Job;
use crate::job::binding::{apply_defaults, bind_fragment, check_conflicts};
use crate::job::params::Params;

const DEFAULT_COMMIT_INTERVAL: Duration = Duration::from_secs(5);

/// The `raw` key: a table's name, or its entry.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum RawTableConfig {
    Name(String),
    #[serde(rename = "Entry")]
    Config(Box<TableConfig>),
}

impl<'de> Deserialize<'de> for RawTableConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(match text_or_map::deserialize(deserializer, "a table's name, or a map with `into`")? {
            TextOrMap::Text(name) => Self::Name(name),
            TextOrMap::Map(entry) => Self::Config(entry),
        })
    }
}

impl RawTableConfig {
    pub fn to_table_config(&self, connections: &TableConfig) -> Result<TableConfig> {
        let entry = match self {
            Self::Name(name) => TableConfig { into: Some(name.clone()), ..TableConfig::default() },
            Self::Config(entry) => TableConfig::clone(entry),
        };
        let reads_fields = entry.like.is_some() || entry.paths.is_some() || entry.delete_when.is_some();
        if entry.into.is_none() || entry.from.is_some() || entry.is_merged() || reads_fields {
            return Err(Error::usage("it needs `into`, and takes no `from`, `like`, `paths` or `mode: merge`"));
        }
        Ok(entry.with_defaults(&TableConfig { storage: Some(Storage::Row), ..connections.clone() }))
    }
}

pub fn parse_topic(job: &Job, params: &Params) -> Result<Option<TopicSpec>> {
    let Some(name) = &job.topic else {
        let has_interval = job.commit_interval.is_some() && job.capture.is_none();
        let has_text_keys = job.payload.is_some() || job.group.is_some() || has_interval;
        let has_keys = has_text_keys || job.route_by.is_some() || job.raw.is_some();
        let reason = "`route_by`, `payload`, `raw`, `group` and `commit_interval` need a `topic`";
        return if has_keys { Err(Error::usage(reason)) } else { Ok(None) };
    };
    let name = params.substitute_in_text(name)?;
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) {
        return Err(Error::usage("`topic` is one name, of Latin letters, digits, dots, dashes and underscores"));
    }
    let route_by = StringList::as_slice_or_empty(&job.route_by).iter().map(|text| match text.strip_prefix("header:") {
        Some(header) if header.trim().is_empty() => Err(Error::usage("`route_by`: write the header as header:NAME")),
        Some(header) => Ok(RouteBy::Header(header.trim().to_owned())),
        None => JsonPath::parse(text).map(RouteBy::Path).map_err(|error| error.context("`route_by`")),
    });
    let payload = job.payload.as_deref().map(JsonPath::parse).transpose();
    Ok(Some(TopicSpec {
        name,
        route_by: route_by.collect::<Result<_>>()?,
        payload: payload.map_err(|error| error.context("`payload`"))?.unwrap_or_default(),
        raw: None,
        group: job.group.as_deref().map(|group| params.substitute_in_text(group)).transpose()?,
        commit_interval: parse_commit_interval(job)?,
        max_rejects: job.defaults.as_ref().and_then(|defaults| defaults.max_rejects),
    }))
}

pub fn parse_commit_interval(job: &Job) -> Result<Duration> {
    let interval = job.commit_interval.as_deref().map_or(Ok(DEFAULT_COMMIT_INTERVAL), humantime::parse_duration).ok();
    let interval = interval.filter(|interval| (Duration::from_millis(10)..=Duration::from_hours(1)).contains(interval));
    interval.ok_or_else(|| Error::usage("`commit_interval` is a time from 10ms to 1h, such as 5s"))
}

pub fn select_messages(topic: &TopicSpec, entry: &TableConfig, params: &Params) -> Result<MessageFilter> {
    match (entry.from.as_deref().map(|from| params.substitute_in_text(from)).transpose()?, topic.route_by.is_empty()) {
        (Some(aggregate), false) => Ok(MessageFilter::Aggregate(aggregate)),
        (None, false) => Err(Error::usage("`from` is missing; give the aggregate's name")),
        (Some(from), true) if from != topic.name => Err(Error::usage(
            "`from` names an aggregate, so the job needs `route_by`; leave it out to load the whole topic",
        )),
        (_, true) => Ok(MessageFilter::All),
    }
}

/// Sets each table's `tombstones`, unless a tombstone without a routing header could apply to several tables.
pub fn resolve_tombstones(tables: &mut [TableSpec]) {
    let merged_tables = tables.iter().filter(|table| table.mode == LoadMode::Merge);
    let is_configured = merged_tables.clone().any(|table| table.config.tombstones == Some(true));
    let candidates = merged_tables.filter(|table| table.config.tombstones.is_none());
    let count_distinct = |name: fn(&TableSpec) -> String| candidates.clone().map(name).collect::<HashSet<_>>().len();
    let is_ambiguous =
        count_distinct(TableSpec::format_source_name) > 1 && count_distinct(|table| table.into.to_string()) > 1;
    for table in tables.iter_mut().filter(|table| table.mode == LoadMode::Merge && (is_configured || !is_ambiguous)) {
        table.config.tombstones.get_or_insert(!is_configured);
    }
}

/// Applies `defaults` to a topic's table entry, and checks for conflicting keys.
pub fn bind_topic_entry(entry: TableConfig, defaults: &TableConfig, params: &Params) -> Result<TableConfig> {
    let mut entry = apply_defaults(entry, defaults);
    if let Some((key, _)) = entry.find_key_outside(KeyScope::Topic) {
        return Err(Error::usage(format!("`{key}` does not apply to a table that is filled from a topic")));
    }
    entry.partition_by = entry.partition_by.map(|sql| bind_fragment("partition_by", &sql, params)).transpose()?;
    let has_invalid_mode = matches!(entry.mode, Some(LoadMode::Replace | LoadMode::DeleteInsert));
    let recreates = entry.schema_changes == Some(SchemaChanges::Recreate);
    let has_own_connection = entry.source != defaults.source || entry.target != defaults.target;
    let conflicts = [
        (has_invalid_mode, "a topic's table has `mode: append` or `mode: merge`, or else `mode: history`"),
        (
            entry.deletes.is_some_and(|deletes| deletes != Deletes::Mark || entry.mode != Some(LoadMode::Merge)),
            "a topic's deletes are its tombstones and `delete_when`; `deletes` can only be `mark`, with `mode: merge`",
        ),
        (recreates, "`schema_changes: recreate` would lose the rows that the topic no longer has"),
        (has_own_connection, "a topic's tables are loaded together, so they share the job's `source` and `target`"),
        (entry.key.as_ref().is_some_and(|key| key.0.is_empty()), "`key` cannot be empty"),
        (entry.has_file_column(), "`audit_columns: [_file]` needs files in `from`"),
    ];
    check_conflicts(&conflicts).map(|()| entry)
}
