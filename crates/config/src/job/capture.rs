//! The keys of a job with `capture: log`, and validation of its table entries.

use tailrace_model::{CaptureSpec, Consistency, Error, LoadMode, Result, SelectList, TableConfig, is_path};

use super::Job;
use super::binding::{bind_entry, check_conflicts};
use super::params::Params;
use super::topic::parse_commit_interval;

/// PostgreSQL's limit for the name of a replication slot.
const MAX_SLOT_NAME_BYTES: usize = 63;

/// Each key that cannot go with a capture, and the reason.
const UNSUPPORTED_KEYS: [(&[&str], &str); 6] = [
    (&["cursor", "initial", "lookback", "find_backdated", "version_by"], "the log determines which rows have changed"),
    (&["query"], "only tables are in the log"),
    (&["before", "after", "needs"], "the job's tables commit together, batch by batch"),
    (&["max_shrink"], "each delete in the log is applied"),
    (&["allow_row_security"], "the log has the rows that row-level security hides"),
    (&["encoding"], "the server decodes the log"),
];

pub fn parse_capture(job: &Job, params: &Params) -> Result<Option<CaptureSpec>> {
    let slot = job.slot.as_deref().map(|slot| params.substitute_in_text(slot)).transpose()?;
    let is_valid_name = |name: &String| {
        (1..=MAX_SLOT_NAME_BYTES).contains(&name.len())
            && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    };
    check_conflicts(&[
        (job.capture.is_some() && job.topic.is_some(), "give either `capture` or `topic`"),
        (job.capture.is_none() && slot.is_some(), "`slot` needs `capture: log`"),
        (!slot.iter().all(is_valid_name), "`slot` is 1 to 63 lowercase Latin letters, digits and underscores"),
    ])?;
    job.capture.map(|_| Ok(CaptureSpec { slot, commit_interval: parse_commit_interval(job)? })).transpose()
}

/// Like [`bind_entry`], with a capture's defaults and restrictions.
pub fn bind_captured_entry(mut entry: TableConfig, defaults: &TableConfig, params: &Params) -> Result<TableConfig> {
    entry.mode = entry.mode.or(defaults.mode).or(Some(LoadMode::Merge));
    let merged = entry.clone().with_defaults(defaults);
    for (key, _) in merged.list_keys() {
        if let Some((_, reason)) = UNSUPPORTED_KEYS.iter().find(|(keys, _)| keys.contains(&key)) {
            return Err(Error::usage(format!("`{key}` does not apply with `capture: log`, since {reason}; remove it")));
        }
    }
    check_conflicts(&[
        (!merged.is_merged(), "a captured table has `mode: merge` or `mode: history`"),
        (merged.from.as_deref().is_some_and(is_path), "files cannot be captured; load them by another job"),
        (
            merged.source != defaults.source || merged.target != defaults.target,
            "captured tables are loaded together, so they share the job's `source` and `target`",
        ),
        (
            matches!(&merged.select, Some(SelectList::Sql(sql)) if sql != "*"),
            "the log has no expressions; write `select` as a list of columns, such as [id, name]",
        ),
        (merged.consistency == Some(Consistency::PerSplit), "a captured table needs `consistency: snapshot`"),
        (
            merged.max_rejects.is_some_and(|limit| !limit.is_zero()),
            "`max_rejects` cannot go with `capture: log`, since a transaction is applied whole",
        ),
    ])?;
    entry.deletes = merged.deletes;
    bind_entry(entry, defaults, params)
}
