//! The topic that a table is loaded from, and the messages that it receives.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{RejectLimit, TableSpec};
use crate::{JsonPath, TableName};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RouteBy {
    Header(String),
    Path(JsonPath),
}

/// The topic settings that all tables of a job share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopicSpec {
    pub name: String,
    pub route_by: Vec<RouteBy>,
    pub payload: JsonPath,
    /// The raw table, whether or not this run loads it.
    pub raw: Option<Box<TableSpec>>,
    pub group: Option<String>,
    pub commit_interval: Duration,
    /// The reject limit for unroutable messages.
    pub max_rejects: Option<RejectLimit>,
}

/// The messages of a topic that a table receives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subscription {
    pub topic: Arc<TopicSpec>,
    pub filter: MessageFilter,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MessageFilter {
    Raw,
    All,
    Aggregate(String),
}

impl Subscription {
    /// Returns the values of `{schema}` and `{table}`.
    pub fn get_placeholder_values(&self) -> TableName {
        let table = match &self.filter {
            MessageFilter::Aggregate(name) => aggregate_to_table_name(name),
            MessageFilter::Raw | MessageFilter::All => to_snake_case(&self.topic.name),
        };
        TableName::new(&self.topic.name, table)
    }
}

/// Returns the last component of `aggregate`, in snake case.
pub fn aggregate_to_table_name(aggregate: &str) -> String {
    to_snake_case(aggregate.rsplit(['.', '/', ':']).find(|word| !word.is_empty()).unwrap_or(aggregate))
}

pub fn to_snake_case(name: &str) -> String {
    heck::AsSnakeCase(name).to_string()
}
