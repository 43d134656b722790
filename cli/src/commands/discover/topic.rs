//! Entries for the aggregates in a sample of a topic.

use std::collections::{BTreeMap, HashSet};

use indicatif::HumanCount;
use serde::Deserialize;
use serde_json::Value;
use tailrace_config::{Job, RawTableConfig};
use tailrace_model::{Error, MetadataColumn, Result, StringList, aggregate_to_table_name, map_join, to_snake_case};

use super::DiscoveredJob;
use super::yaml::format_scalar;
use crate::args::DiscoverArgs;
use crate::progress::print_message;

/// The database's identifier length limit, minus space for a numeric suffix.
const MAX_NAME_BYTES: usize = 58;
const SYSTEM_COLUMNS: [&str; 8] = ["oid", "tableoid", "xmin", "xmax", "cmin", "cmax", "ctid", "gp_segment_id"];

#[derive(Deserialize)]
struct SampleSummary {
    guessed: BTreeMap<String, String>,
    aggregates: Vec<AggregateSummary>,
    unreadable: u64,
}

#[derive(Deserialize)]
struct AggregateSummary {
    name: Option<String>,
    messages: u64,
    /// Paths and types.
    columns: Vec<(String, String)>,
}

/// Builds a job with one table, whose description is the topic's sample. Returns `None` if no topic is specified.
pub fn build_discovery_job(args: &DiscoverArgs, existing_job: Option<&Job>) -> Result<Option<Job>> {
    let existing_job = existing_job.cloned().unwrap_or_default();
    let route_by = (!args.route_by.is_empty()).then(|| StringList(args.route_by.clone())).or(existing_job.route_by);
    let payload = args.payload.clone().or(existing_job.payload);
    let topic = match args.topic.clone().or(existing_job.topic) {
        None if route_by.is_none() && payload.is_none() => return Ok(None),
        None => return Err(Error::usage("--route-by and --payload need --topic")),
        topic => topic,
    };
    let raw = Some(RawTableConfig::Name("sample".to_owned()));
    Ok(Some(Job { topic, route_by, payload, raw, params: existing_job.params, ..Job::default() }))
}

/// If `existing_job` is set, returns only the aggregates that it does not list.
pub(super) fn build_entries(job: &Job, sample: &Value, existing_job: Option<&Job>) -> Result<DiscoveredJob> {
    let SampleSummary { guessed, aggregates, unreadable } = SampleSummary::deserialize(sample)?;
    let topic = job.topic.clone().unwrap_or_default();
    if aggregates.is_empty() {
        let message = format!("{topic} is empty, or its newest messages have no JSON object that --route-by routes");
        return Err(Error::permanent(message));
    }
    if existing_job.is_some_and(|existing| existing.topic != job.topic || existing.route_by.is_none()) {
        let message = format!("the job must read {topic}, with a `route_by`, to have aggregates added to it");
        return Err(Error::usage(message));
    }
    if unreadable > 0 {
        print_message(format!("messages in the sample that are not JSON objects: {}", HumanCount(unreadable)));
    }
    let mut keys = vec![format!("topic: {}", format_scalar(&topic))];
    let route_by = job.route_by.iter().map(|StringList(paths)| map_join(paths, ", ", |path| format_scalar(path)));
    keys.extend(route_by.map(|paths| format!("route_by: [{paths}]")));
    keys.extend(job.payload.iter().map(|path| format!("payload: {}", format_scalar(path))));
    let guessed = ["route_by", "payload"].into_iter().filter_map(|key| Some((key, guessed.get(key)?)));
    let guessed: Vec<_> = guessed.map(|(key, path)| format!("{key}: {}  # a guess", format_scalar(path))).collect();
    // A job without `payload` reads the whole message, whatever the sample suggests.
    let reads_whole_message = existing_job.is_some() && !guessed.is_empty();
    keys.extend(guessed);
    let existing_entries = || existing_job.iter().flat_map(|job| &job.tables);
    let mut table_names: HashSet<_> = existing_entries()
        .filter_map(|entry| entry.into.clone().or(entry.from.as_deref().map(aggregate_to_table_name)))
        .collect();
    let raw_table = make_unique_name(&format!("{}_raw", to_snake_case(&topic)), &mut table_names);
    keys.push(format!("raw: {}", format_scalar(&raw_table)));

    let mut entries = Vec::new();
    for aggregate in aggregates.iter().filter(|sampled| existing_entries().all(|entry| entry.from != sampled.name)) {
        let from = aggregate.name.as_ref().unwrap_or(&topic);
        let message_count = HumanCount(aggregate.messages);
        let mut lines = vec![format!("- from: {}  # {message_count} messages in the sample", format_scalar(from))];
        let default_name = if aggregate.name.is_some() { aggregate_to_table_name(from) } else { to_snake_case(from) };
        let into = make_unique_name(&default_name, &mut table_names);
        lines.extend((into != default_name).then(|| format!("  into: {}", format_scalar(&into))));
        lines.extend(existing_job.map(|_| "  active: false".to_owned()));
        let prefix = sample["guessed"]["payload"].as_str().filter(|_| reads_whole_message);
        lines.extend(format_columns(&aggregate.columns, prefix)?.into_iter().map(|line| format!("  {line}")));
        entries.push(lines);
    }
    Ok(DiscoveredJob { keys, entries })
}

/// Returns the lines of `columns`, and of `paths` for the fields whose default names cannot be used.
fn format_columns(fields: &[(String, String)], prefix: Option<&str>) -> Result<Vec<String>> {
    let metadata_names = MetadataColumn::IN_EVERY_TABLE.into_iter().map(MetadataColumn::get_default_name);
    let mut names: HashSet<_> = metadata_names.chain(SYSTEM_COLUMNS).map(str::to_owned).collect();
    let mut types = Vec::new();
    let mut paths = Vec::new();
    for (path, data_type) in fields {
        let path = prefix.map_or_else(|| path.clone(), |prefix| format!("{prefix}.{path}"));
        let default_name = tailrace_model::JsonPath::parse(&path)?.to_column_name();
        let name = make_unique_name(&default_name, &mut names);
        types.push(format!("  {}: {data_type}", format_scalar(if name == default_name { &path } else { &name })));
        paths.extend((name != default_name).then(|| format!("  {}: {}", format_scalar(&name), format_scalar(&path))));
    }
    let sections = [("columns:", types), ("paths:", paths)].into_iter().filter(|(_, lines)| !lines.is_empty());
    Ok(sections.flat_map(|(key, lines)| [key.to_owned()].into_iter().chain(lines)).collect())
}

/// Truncates `name` to `MAX_NAME_BYTES`, and adds a numeric suffix if it is in `used_names`.
fn make_unique_name(name: &str, used_names: &mut HashSet<String>) -> String {
    let name = if name.is_empty() { "unnamed" } else { &name[..name.floor_char_boundary(MAX_NAME_BYTES)] };
    let mut names = [name.to_owned()].into_iter().chain((2..).map(|number| format!("{name}_{number}")));
    names.find(|name| used_names.insert(name.clone())).expect("an unbounded range of suffixes has an unused one")
}
