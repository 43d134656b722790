//! Job files: their structure, their parameters, and their expansion into a list of tables.

mod binding;
mod capture;
mod expand;
mod params;
mod relations;
mod table;
mod topic;

pub use expand::JobExpansion;
pub use topic::RawTableConfig;

use std::collections::BTreeMap;

use params::Params;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tailrace_model::{CaptureMethod, Code, Error, Result, Scalar, StringList, TableConfig, limits};

use crate::yaml;

/// A Tailrace job: tables to load from a source into a target.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Job {
    /// Shown in run listings and in the load history.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// A connection's name, or a URL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// A connection's name, or a URL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// The Kafka topic to read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    /// The path of the aggregate's name in a message, or `header:NAME`; a list takes the first one present.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route_by: Option<StringList>,
    /// The path of the object in a message that holds the columns.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload: Option<String>,
    /// The table for every message, routed or not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub raw: Option<RawTableConfig>,
    /// A consumer group to copy the offsets to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// `log` reads the tables' changes from the source's WAL or binlog.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capture: Option<CaptureMethod>,
    /// The name of a capture's replication slot and publication.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<String>,
    /// The maximum time to accumulate a batch of messages or changes, such as `5s`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit_interval: Option<String>,
    /// Values for `{{ name }}`; null means that `--param name=...` is required.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub params: BTreeMap<String, Option<Scalar>>,
    /// Any table key, for every table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub defaults: Option<TableConfig>,
    /// Takes more entries from a configuration database at the start of each run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tables_from: Option<TablesFrom>,
    #[serde(default)]
    pub tables: Vec<TableConfig>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TablesFrom {
    pub connection: String,
    /// Returns one row per table and one column per key.
    pub query: String,
}

impl Job {
    pub fn parse(text: &str) -> Result<Self> {
        if text.len() > limits::MAX_JOB_BYTES {
            let limit = limits::MAX_JOB_BYTES >> 20;
            let hint = "split it, or use wildcards or `tables_from`";
            return Err(Error::usage(format!("the job is larger than the limit of {limit} MiB; {hint}")));
        }
        let syntax_hint = "a job has `key: value` lines, and each table is `- from: schema.table`";
        let add_syntax_hint = |error: Error| match error.code {
            Some(Code::UnexpectedStructure) => Error::usage(format!("{error}; {syntax_hint}")),
            _ => error,
        };
        let job: Self = yaml::parse::<Option<Self>>(text).map_err(add_syntax_hint)?.unwrap_or_default();
        if job.tables.is_empty() && job.tables_from.is_none() && job.raw.is_none() {
            let hint = "list them under `tables`, such as `- from: public.orders`";
            return Err(Error::usage(format!("the job has no tables; {hint}")));
        }
        Ok(job)
    }

    /// Iterates over every connection reference in the job.
    pub fn connections_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let raw = if let Some(RawTableConfig::Config(raw)) = &mut self.raw { Some(&mut **raw) } else { None };
        let entries = self.defaults.iter_mut().chain(&mut self.tables).chain(raw);
        let entry_connections = entries.flat_map(|entry| [&mut entry.source, &mut entry.target]);
        let connections = [&mut self.source, &mut self.target].into_iter().chain(entry_connections).flatten();
        connections.chain(self.tables_from.iter_mut().map(|from| &mut from.connection))
    }

    /// Returns the job with the fully resolved `tables` instead of its defaults, parameters and patterns.
    pub fn with_tables(&self, mut tables: Vec<TableConfig>, overrides: &BTreeMap<String, String>) -> Result<Self> {
        let params = Params::bind(self, overrides)?;
        let topic = topic::parse_topic(self, &params)?;
        let capture = capture::parse_capture(self, &params)?;
        if topic.is_none() && capture.is_none() {
            return Ok(Self { name: self.name.clone(), tables, ..Self::default() });
        }
        let is_raw = |entry: &mut TableConfig| self.raw.is_some() && entry.from.is_none();
        let max_rejects = topic.as_ref().and_then(|topic| topic.max_rejects);
        Ok(Self {
            source: tables.first().and_then(|entry| entry.source.clone()),
            target: tables.first().and_then(|entry| entry.target.clone()),
            topic: topic.as_ref().map(|topic| topic.name.clone()),
            slot: capture.and_then(|capture| capture.slot),
            raw: tables.pop_if(is_raw).map(|entry| RawTableConfig::Config(Box::new(entry))),
            group: topic.and_then(|topic| topic.group),
            params: BTreeMap::new(),
            // This default is kept because it also applies to unroutable messages.
            defaults: max_rejects.map(|limit| TableConfig { max_rejects: Some(limit), ..TableConfig::default() }),
            tables_from: None,
            tables,
            ..self.clone()
        })
    }

    /// A JSON Schema of job files, for editors.
    pub fn generate_json_schema() -> serde_json::Value {
        schemars::schema_for!(Job).to_value()
    }
}

#[cfg(test)]
mod tests;
