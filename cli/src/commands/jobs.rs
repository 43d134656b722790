//! The commands that read a job file and load nothing.

use std::collections::BTreeMap;
use std::time::SystemTime;

use tailrace_config::{Address, Job, from_yaml, to_yaml};
use tailrace_model::{Error, OffsetSpec, Result, RunAction, RunReport, Scalar, TableConfig, TableReport, ids, is_url};
use tailrace_proto::SubmitRequest;

use super::{print_stdout, report_outcome};
use crate::args::{GlobalArgs, JobArgs, LoadArgs, OutputArgs, ReportArgs, StateCommand, WorkArgs};
use crate::backend::Backend;
use crate::progress::ProgressDisplay;
use crate::{files, render};

/// A placeholder for the source or target that an action does not use. It is not a valid connection name.
pub const NO_CONNECTION: &str = "(none)";

pub fn build_submission(job: String, action: &RunAction) -> SubmitRequest {
    SubmitRequest::new(ids::generate_run_id(SystemTime::now()), job, action)
}

impl JobArgs {
    pub fn to_submission(&self, action: &RunAction) -> Result<SubmitRequest> {
        files::parse_file(&self.job, |text| {
            let params = self.param.iter().cloned().collect();
            let submission = SubmitRequest { params, tables: self.table.clone(), ..build_submission(text, action) };
            submission.parse()?.validate().map(|_| submission)
        })
    }
}

impl LoadArgs {
    pub fn to_submission(&self, action: &RunAction) -> Result<SubmitRequest> {
        let base = self.report.job.to_submission(action)?;
        let run_id = self.run_id.clone().unwrap_or_else(|| base.run_id.clone());
        tailrace_config::request::check_run_id(&run_id)?;
        let Self { adopt, full_refresh, backfill, follow, .. } = *self;
        self.offsets.as_deref().map(str::parse::<OffsetSpec>).transpose()?;
        let offsets = self.offsets.clone().unwrap_or_default();
        let submission = SubmitRequest { run_id, adopt, full_refresh, backfill, follow, offsets, ..base };
        submission.parse()?.validate().map(|_| submission)
    }
}

/// Starts a run on the cluster if a coordinator is configured, and in this process otherwise.
pub async fn start_run(global: &GlobalArgs, work: &WorkArgs, submission: &SubmitRequest) -> Result<Backend> {
    match global.coordinator.is_empty() {
        true => Backend::start_locally(global, work, submission).await,
        false => Backend::start_on_cluster(global, submission).await,
    }
}

pub async fn run_quietly(global: &GlobalArgs, work: &WorkArgs, submission: &SubmitRequest) -> Result<RunReport> {
    start_run(global, work, submission).await?.wait_for_run(&submission.run_id, ProgressDisplay::new_quiet()).await
}

pub fn print_details(report: &RunReport, output: OutputArgs, describe: fn(&TableReport) -> Vec<String>) -> Result<i32> {
    output.print(report, |report| render::format_details(report, describe)).map(|_| report_outcome(report))
}

pub async fn run_inspection(global: &GlobalArgs, args: &ReportArgs, action: &RunAction) -> Result<i32> {
    let describe = if *action == RunAction::Verify { render::format_verification } else { render::format_state };
    let report = run_quietly(global, &WorkArgs::default(), &args.job.to_submission(action)?).await?;
    print_details(&report, args.output, describe)
}

pub async fn run_probe(global: &GlobalArgs, work: &WorkArgs, connection: String, output: OutputArgs) -> Result<i32> {
    let source = Some(NO_CONNECTION.to_owned());
    let tables = vec![TableConfig { from: Some("probe".to_owned()), ..TableConfig::default() }];
    let job = serde_json::to_string(&Job { source, target: Some(connection), tables, ..Job::default() })?;
    let report = run_quietly(global, work, &build_submission(job, &RunAction::Probe)).await?;
    if report.tables.is_empty() {
        return Err(Error::permanent("the cluster has no worker; start one with `tailrace worker`"));
    }
    output.print(&report, render::format_probe).map(|_| report_outcome(&report))
}

pub fn run_check(args: &JobArgs) -> Result<i32> {
    let check = |text: String| {
        let mut request =
            SubmitRequest { tables: args.table.clone(), ..build_submission(text, &RunAction::Load) }.parse()?;
        // A job can be checked before its parameters are known.
        let required = request.job.params.iter().filter(|(_, default)| default.is_none());
        request.params = required.map(|(name, _)| (name.clone(), name.clone())).chain(args.param.clone()).collect();
        for url in request.job.connections_mut().filter(|url| is_url(url) && !url.contains("${")) {
            Address::parse(url)?;
        }
        let expansion = request.validate()?;
        Ok(match expansion.next_catalog_request() {
            None => format!("active tables: {}", expansion.select_tables(&request.tables)?.len()),
            Some(_) => "`tailrace resolve` lists its tables".to_owned(),
        })
    };
    print_stdout(&format!("{} is valid; {}\n", args.job.display(), files::parse_file(&args.job, check)?))
}

pub async fn run_resolve(global: &GlobalArgs, args: &JobArgs) -> Result<i32> {
    let submission = args.to_submission(&RunAction::Resolve)?;
    let report = run_quietly(global, &WorkArgs::default(), &submission).await?;
    if !report.summary.state.is_success() {
        return Ok(report_outcome(&report));
    }
    let entries = report.tables.into_iter().map(|table| serde_json::from_value::<TableConfig>(table.detail));
    let request = submission.parse()?;
    print_stdout(&to_yaml(&request.job.with_tables(entries.collect::<Result<_, _>>()?, &request.params)?))
}

pub async fn run_state(global: &GlobalArgs, command: StateCommand) -> Result<i32> {
    let (mut args, values): (_, BTreeMap<_, _>) = match command {
        StateCommand::Show(args) => return run_inspection(global, &args, &RunAction::ShowState).await,
        StateCommand::DropCapture(args) => return run_inspection(global, &args, &RunAction::DropCapture).await,
        StateCommand::Set { report, value, .. } => {
            let values = report.job.table.iter().map(|name| (name.clone(), value.clone())).collect();
            (report, values)
        }
        StateCommand::Import { report, file } => {
            let values: BTreeMap<String, Scalar> = files::parse_file(&file, |text| from_yaml(&text))?;
            if values.is_empty() || !report.job.table.is_empty() {
                return Err(Error::usage("`state import` takes its tables from the file, as lines of `table: value`"));
            }
            (report, values.into_iter().map(|(name, value)| (name, Some(value.0))).collect())
        }
    };
    args.job.table = values.keys().cloned().collect();
    run_inspection(global, &args, &RunAction::SetState(values)).await
}
