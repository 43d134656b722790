//! Formats reports as human-readable text.

use indicatif::{HumanBytes, HumanCount};
use serde_json::Value;
use tailrace_model::{
    CaptureReport, ExecutionState, RunReport, RunSummary, TableReport, TopicReport, WorkerReport, map_join,
};

pub fn format_table_line(table: &TableReport) -> String {
    let mut parts = vec![table.state.to_string()];
    let is_running = table.state == ExecutionState::Running;
    if is_running || table.state == ExecutionState::Succeeded {
        parts.push(format_row_count(table.rows));
        let expected = table.expected_rows.filter(|expected| is_running && (1..*expected).contains(&table.rows));
        parts.extend(expected.map(|expected| {
            let rate = table.rows as f64 / table.seconds.max(0.001);
            format!("{} a second, about {:.0} s left", HumanCount(rate as u64), (expected - table.rows) as f64 / rate)
        }));
        parts.extend((table.rejected > 0).then(|| format!("{} rejected", HumanCount(table.rejected))));
        parts.extend((table.deleted > 0).then(|| format!("{} deleted", HumanCount(table.deleted))));
        parts.extend((table.splits > 1).then(|| format!("{} of {} splits", table.splits_done, table.splits)));
        parts.extend(table.load_path.map(|path| format!("through {path}")));
        parts.push(format!("{:.1} s", table.seconds));
    }
    parts.extend((table.retries > 0).then(|| format!("retries: {}", table.retries)));
    let bottleneck = table.bottleneck.filter(|_| table.seconds >= 1.0);
    parts.extend(bottleneck.map(|bottleneck| format!("bottleneck: {bottleneck}")));
    format!("{}: {}", format_heading(table), parts.join(", "))
}

pub fn format_row_count(count: u64) -> String {
    format!("{} {}", HumanCount(count), if count == 1 { "row" } else { "rows" })
}

fn format_heading(table: &TableReport) -> String {
    if table.from == table.into { table.into.clone() } else { format!("{} -> {}", table.from, table.into) }
}

pub fn format_summary(report: &RunReport) -> String {
    let RunSummary { run_id, state, seconds, .. } = &report.summary;
    let loaded_count = report.tables.iter().filter(|table| table.state.is_success()).count();
    let tables = format!("{loaded_count} of {} tables loaded, ", report.tables.len());
    let tables = if report.summary.is_following() { "" } else { &tables };
    let topic = map_join(report.summary.topic.iter().flat_map(format_unrouted_counts), "", |line| line + "\n");
    let deleted: u64 = report.tables.iter().map(|table| table.deleted).sum();
    let deleted = if deleted > 0 { format!(", {} deleted", HumanCount(deleted)) } else { String::new() };
    format!("{topic}run {run_id} {state}: {tables}{}{deleted}, {seconds:.1} s", format_row_count(report.summary.rows))
}

/// Formats the counts of the messages that were routed to no table.
fn format_unrouted_counts(topic: &TopicReport) -> impl Iterator<Item = String> {
    let TopicReport { unrouted, rejected, .. } = topic;
    let counts = map_join(unrouted, ", ", |(name, count)| format!("{}: {}", name.escape_debug(), HumanCount(*count)));
    let rejected = (*rejected > 0).then(|| format!("unreadable messages, rejected: {}", HumanCount(*rejected)));
    (!counts.is_empty()).then(|| format!("unrouted messages: {counts}")).into_iter().chain(rejected)
}

/// Returns one line per distinct error, since a connection error is the same for all tables of that connection.
pub fn format_errors(report: &RunReport) -> Vec<String> {
    let mut by_message = indexmap::IndexMap::<_, Vec<_>>::new();
    for table in &report.tables {
        table.error.iter().for_each(|error| by_message.entry(error).or_default().push(table));
    }
    let table_errors = by_message.into_iter().map(|(error, tables)| match tables.len() {
        1 => format!("error: {}: {error}", format_heading(tables[0])),
        count => format!("error: {} and {} more: {error}", format_heading(tables[0]), count - 1),
    });
    let run_error =
        report.summary.error.iter().filter(|_| report.summary.is_final()).map(|error| format!("error: {error}"));
    run_error.chain(table_errors).collect()
}

pub fn format_status(report: &RunReport) -> String {
    let tables = map_join(&report.tables, "", |table| {
        let messages = table.notes.iter().chain(&table.waiting).chain(&table.error).cloned();
        format_block(format_table_line(table), messages)
    });
    let partitions = report.summary.topic.iter().flat_map(|topic| &topic.partitions);
    let lags = map_join(partitions, "", |entry| {
        format!("partition {}: offset {} of {}, lag {}\n", entry.partition, entry.offset, entry.end, entry.lag)
    });
    let capture = report.summary.capture.as_ref().and_then(format_capture_lag).unwrap_or_default();
    tables + &lags + &capture + &format_block(format_summary(report), report.summary.error.clone())
}

fn format_capture_lag(capture: &CaptureReport) -> Option<String> {
    let CaptureReport { name, lag_seconds, .. } = capture;
    let [lag, retained] = [capture.lag_bytes, capture.retained_bytes].map(HumanBytes);
    let position = capture.position.as_ref()?;
    Some(format!("capture {name}: position {position}, lag {lag} and {lag_seconds:.1} s, retained log {retained}\n"))
}

fn format_block(title: String, lines: impl IntoIterator<Item = String>) -> String {
    format!("{title}\n{}", map_join(lines, "", |line| format!("  {line}\n")))
}

fn format_value(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn iter_array(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Formats the tables that have a `detail`, using `describe`.
pub fn format_details(report: &RunReport, describe: fn(&TableReport) -> Vec<String>) -> String {
    let tables = report.tables.iter().filter(|table| !table.detail.is_null());
    map_join(tables, "", |table| format_block(format_heading(table), describe(table)))
}

pub fn format_plan(table: &TableReport) -> Vec<String> {
    let detail = &table.detail;
    let field = |name: &str| format_value(&detail[name]);
    let mut lines = vec![format!("{} from {} into {}", field("mode"), field("source"), field("target"))];
    lines.extend(detail["position"].as_str().map(|position| format!("resumes from {position}")));
    if let (Some(rows), Some(bytes)) = (detail["expected_rows"].as_u64(), detail["expected_bytes"].as_u64()) {
        let strategy = if detail["staged"] == true { "staged" } else { "direct" };
        lines.push(format!("about {}, {}", format_row_count(rows), HumanBytes(bytes)));
        let [splits, consistency, load_path] = ["splits", "consistency", "load_path"].map(field);
        lines.push(format!("splits: {splits}, {strategy}; consistency: {consistency}; load path: {load_path}"));
    }
    lines.extend(detail["expected_deleted_rows"].as_u64().map(|count| format!("deletes {}", format_row_count(count))));
    lines.extend(detail["skew"].as_f64().map(|skew| {
        let key = map_join(iter_array(&detail["distributed_by"]), ", ", format_value);
        format!("distributed by {key}; expected skew: the fullest segment gets {skew:.2} times the average")
    }));
    lines.extend(iter_array(&detail["type_changes"]).map(|change| {
        format!("type of {}: {} -> {}", change["column"], format_value(&change["from"]), format_value(&change["to"]))
    }));
    lines.extend(iter_array(&detail["ddl"]).map(|statement| format!("{};", format_value(statement))));
    lines.extend(detail["capture"].as_str().map(|name| format!("capture: {name}")));
    lines.extend(
        iter_array(&detail["source_ddl"]).map(|statement| format!("on the source: {}", format_value(statement))),
    );
    lines.extend(iter_array(&detail["missing_grants"]).map(|grant| format!("missing: {}", format_value(grant))));
    lines.extend(table.notes.iter().map(|note| format!("note: {note}")));
    lines
}

pub fn format_verification(table: &TableReport) -> Vec<String> {
    let format_counts = |detail: &Value| {
        let [source, target] = ["source_rows", "target_rows"].map(|side| detail[side].as_u64().unwrap_or_default());
        format!("{} in the source, {} in the target", format_row_count(source), HumanCount(target))
    };
    let verdict = if table.state.is_success() { "equal" } else { "different" };
    // Ranges are omitted if the differing keys are listed, since the keys are more precise.
    let has_keys = iter_array(&table.detail["keys"]).next().is_some();
    let ranges = iter_array(&table.detail["ranges"]).filter(|_| !has_keys).map(|range| {
        let from = range["from"].as_str().unwrap_or("the start");
        let to = range["to"].as_str().unwrap_or("the end");
        format!("range from {from} up to {to}: {}", format_counts(range))
    });
    let keys = iter_array(&table.detail["keys"]).map(|key| {
        let columns = map_join(iter_array(&key["columns"]), ", ", format_value);
        let columns = if columns.is_empty() { columns } else { format!(" ({columns})") };
        format!("{}: {}{columns}", format_value(&key["difference"]), format_value(&key["key"]))
    });
    [format!("{verdict}: {}", format_counts(&table.detail))].into_iter().chain(ranges).chain(keys).collect()
}

pub fn format_state(table: &TableReport) -> Vec<String> {
    let position = table.detail["position"].as_str().unwrap_or("no position yet");
    if let Some(name) = table.detail["capture"].as_str() {
        let size = |field: &str, label: &str| Some(format!(", {label} {}", HumanBytes(table.detail[field].as_u64()?)));
        let sizes: String =
            [size("lag_bytes", "lag"), size("retained_bytes", "retained log")].into_iter().flatten().collect();
        return [format!("capture {name}: {position}{sizes}")].into_iter().chain(table.notes.clone()).collect();
    }
    vec![table.detail["cursor"].as_str().map_or("no cursor".to_owned(), |cursor| format!("{cursor}: {position}"))]
}

/// In a probe's report, each table represents a worker.
pub fn format_probe(report: &RunReport) -> String {
    map_join(&report.tables, "", |worker| {
        format!("{}: {}\n", worker.from, if worker.state.is_success() { "reached by the segments" } else { "failed" })
    })
}

pub fn format_runs(runs: &[RunSummary]) -> String {
    let row = |run: &RunSummary| {
        let job = run.job.clone().unwrap_or_default();
        let rows = HumanCount(run.rows).to_string();
        [run.run_id.clone(), job, run.state.to_string(), run.started_at.clone(), format!("{:.1}", run.seconds), rows]
    };
    format_table(["RUN", "JOB", "STATE", "STARTED", "SECONDS", "ROWS"], runs.iter().map(row))
}

pub fn format_workers(workers: &[WorkerReport]) -> String {
    let row = |worker: &WorkerReport| {
        let state = if worker.draining { "draining" } else { "ready" }.to_owned();
        [worker.name.clone(), state, format!("{}/{}", worker.busy, worker.slots), worker.tasks.join("; ")]
    };
    format_table(["WORKER", "STATE", "BUSY", "TASKS"], workers.iter().map(row))
}

fn format_table<const N: usize>(headers: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [headers.map(str::to_owned)].into_iter().chain(rows).collect();
    let get_width = |index: usize| rows.iter().map(|row| row[index].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(get_width);
    let pad_row = |row: &[String; N]| map_join(row.iter().zip(widths), "  ", |(cell, width)| format!("{cell:width$}"));
    map_join(&rows, "", |row| pad_row(row).trim_end().to_owned() + "\n")
}
