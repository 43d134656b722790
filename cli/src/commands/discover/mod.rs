//! `discover`: generates job entries for a source, as a new job or appended to an existing one.

mod secrets;
mod tables;
mod topic;
mod yaml;

use std::path::Path;

use secrets::redact_secrets;
use tailrace_config::Job;
use tailrace_model::{Error, Result, RunAction, map_join};
use yaml::{append_entries, format_scalar};

use super::{jobs, print_stdout, report_outcome};
use crate::args::{DiscoverArgs, GlobalArgs, WorkArgs};
use crate::files;
use crate::progress::print_message;

/// The YAML lines of the job's top-level keys, and of each entry without the list's indentation.
#[derive(Default)]
struct DiscoveredJob {
    keys: Vec<String>,
    entries: Vec<Vec<String>>,
}

pub async fn run_discover(global: &GlobalArgs, args: &DiscoverArgs) -> Result<i32> {
    let read_job = |path| files::parse_file(path, |text| Ok((path, Job::parse(&text)?, text)));
    let existing = args.job.as_deref().map(read_job).transpose()?;
    let existing_job = existing.as_ref().map(|(_, job, _)| job);
    let source = redact_secrets(&args.source)?;
    let job = topic::build_discovery_job(args, existing_job)?.unwrap_or_else(|| tables::build_discovery_job(args));
    let job = Job { source: Some(args.source.clone()), target: Some(jobs::NO_CONNECTION.to_owned()), ..job };
    let submission = jobs::build_submission(serde_json::to_string(&job)?, &RunAction::Describe);
    let report = jobs::run_quietly(global, &WorkArgs::default(), &submission).await?;
    let exit_status = report_outcome(&report);
    let described: Vec<_> = report.tables.iter().filter(|table| table.state.is_success()).collect();
    let DiscoveredJob { keys, entries } = match described.first() {
        None => return Ok(exit_status),
        Some(sample) if job.topic.is_some() => topic::build_entries(&job, &sample.detail, existing_job)?,
        Some(_) => tables::build_entries(&described, args, existing_job)?,
    };
    if let Some((path, job, text)) = &existing {
        return append_to_job_file(path, job, text, &entries).map(|()| exit_status);
    }
    let source = format_scalar(&source);
    let target = format_scalar(&redact_secrets(&args.target)?);
    let keys = map_join(keys, "", |line| line + "\n");
    let entries = map_join(entries.concat(), "", |line| format!("  {line}\n"));
    print_stdout(&format!("source: {source}\ntarget: {target}\n{keys}tables:\n{entries}")).map(|_| exit_status)
}

fn append_to_job_file(path: &Path, job: &Job, text: &str, entries: &[Vec<String>]) -> Result<()> {
    if !entries.is_empty() {
        let updated_text = append_entries(text, &entries.concat());
        let only_appends_entries = |mut updated: Job| {
            let added_entries = updated.tables.split_off(job.tables.len().min(updated.tables.len()));
            added_entries.len() == entries.len() && updated == *job
        };
        if !Job::parse(&updated_text).is_ok_and(only_appends_entries) {
            let message = format!("cannot add to {}: write its `tables` as lines that start with `-`", path.display());
            return Err(Error::usage(message));
        }
        files::write_atomically(path, &updated_text)?;
    }
    print_message(format!("tables added to {}: {}", path.display(), entries.len()));
    Ok(())
}
