//! The commands' implementations. Each returns its exit status.

mod dbt;
mod discover;
mod jobs;
mod servers;

use std::io::Write;

use serde::Serialize;
use tailrace_config::Job;
use tailrace_model::{Error, ExecutionState, Result, RunAction, RunReport, RunSummary, WorkerReport};
use tailrace_proto::{Empty, ListRunsRequest, RunId, SubmitRequest};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::args::{Command, ExecuteArgs, GlobalArgs, OutputArgs};
use crate::backend::Backend;
use crate::cluster::ClusterClient;
use crate::progress::{ProgressDisplay, print_message};
use crate::render::{self, format_status};
use jobs::run_inspection;

pub async fn execute_command(global: &GlobalArgs, command: Command) -> Result<i32> {
    match command {
        Command::Run(_) if !global.coordinator.is_empty() && std::env::var_os("TAILRACE_COORDINATOR").is_none() => {
            Err(Error::usage("`run` works in this process; use `submit --wait` to run the job on a cluster"))
        }
        Command::Run(ExecuteArgs { load, work }) => {
            let submission = load.to_submission(&RunAction::Load)?;
            let backend = Backend::start_locally(global, &work, &submission).await?;
            wait_for_load(backend, &submission.run_id, true, load.report.output).await
        }
        Command::Submit { load, wait } => {
            let submission = load.to_submission(&RunAction::Load)?;
            let backend = Backend::start_on_cluster(global, &submission).await?;
            wait_for_load(backend, &submission.run_id, wait, load.report.output).await
        }
        Command::Retry { run, wait } => {
            let mut cluster = ClusterClient::new(global)?;
            let request = RunId { run_id: run.id.clone() };
            cluster.call_leader(async |leader| leader.coordinator.retry(request.clone()).await).await?;
            wait_for_load(Backend::Cluster(cluster), &run.id, wait, run.output).await
        }
        Command::Cancel(run) => {
            let mut cluster = ClusterClient::new(global)?;
            cluster.cancel_run(&run.id).await?;
            let report = Backend::Cluster(cluster).wait_for_run(&run.id, ProgressDisplay::new_quiet()).await?;
            run.output.print(&report, format_status)
        }
        Command::Status(run) => {
            run.output.print(&ClusterClient::new(global)?.get_report(&run.id).await?, format_status)
        }
        Command::Runs { limit, output } => {
            let mut cluster = ClusterClient::new(global)?;
            let request = ListRunsRequest { limit };
            let runs = cluster.call_leader(async |leader| leader.coordinator.list_runs(request).await).await?;
            output.print(&*Vec::from_iter(runs.runs.into_iter().map(RunSummary::from)), render::format_runs)
        }
        Command::Workers(output) => {
            let mut cluster = ClusterClient::new(global)?;
            let workers = cluster.call_leader(async |leader| leader.coordinator.list_workers(Empty {}).await).await?;
            output.print(&*Vec::from_iter(workers.workers.into_iter().map(WorkerReport::from)), render::format_workers)
        }
        Command::Probe { connection, output, work } => jobs::run_probe(global, &work, connection, output).await,
        Command::Check(job) => jobs::run_check(&job),
        Command::Resolve(job) => jobs::run_resolve(global, &job).await,
        Command::Plan(ExecuteArgs { load, work }) => {
            let report = jobs::run_quietly(global, &work, &load.to_submission(&RunAction::Plan)?).await?;
            jobs::print_details(&report, load.report.output, render::format_plan)
        }
        Command::Verify { report, repair: false, .. } => run_inspection(global, &report, &RunAction::Verify).await,
        Command::Verify { report, repair: true, work } => {
            let submission = SubmitRequest { repair: true, ..report.job.to_submission(&RunAction::Load)? };
            submission.parse()?.validate()?;
            let backend = jobs::start_run(global, &work, &submission).await?;
            wait_for_load(backend, &submission.run_id, true, report.output).await
        }
        Command::State(command) => jobs::run_state(global, command).await,
        Command::Discover(args) => discover::run_discover(global, &args).await,
        Command::Dbt(args) => dbt::run_dbt(global, &args).await,
        Command::Schema => OutputArgs { json: true }.print(&Job::generate_json_schema(), |_| String::new()),
        Command::Coordinator(args) => servers::run_coordinator(global, args).await,
        Command::Worker(args) => servers::run_worker(global, args).await,
    }
}

async fn wait_for_load(backend: Backend, run_id: &str, should_wait: bool, output: OutputArgs) -> Result<i32> {
    if !should_wait && let Backend::Cluster(mut cluster) = backend {
        return output.print(&cluster.get_report(run_id).await?, |_| format!("{run_id}\n"));
    }
    print_message(format!("run {run_id} started"));
    let report = backend.wait_for_run(run_id, ProgressDisplay::new_visible()).await?;
    let exit_status = report_outcome(&report);
    output.print(&report, |report| render::format_summary(report) + "\n").map(|_| exit_status)
}

/// Prints the run's errors, and returns the exit status.
fn report_outcome(report: &RunReport) -> i32 {
    render::format_errors(report).into_iter().for_each(print_message);
    let has_table_errors = report.tables.iter().any(|table| table.error.is_some());
    match report.summary.state {
        ExecutionState::Succeeded if report.tables.is_empty() => {
            print_message("warning: no table of the job is active, so nothing was done");
            0
        }
        ExecutionState::Succeeded => 0,
        // Cancellation is the normal way to stop a run with `--follow`.
        ExecutionState::Cancelled if report.summary.is_following() && !has_table_errors => 0,
        _ if report.summary.refused => 2,
        _ => 1,
    }
}

impl OutputArgs {
    fn print<T: Serialize + ?Sized>(self, value: &T, format_text: impl FnOnce(&T) -> String) -> Result<i32> {
        print_stdout(&if self.json { serde_json::to_string_pretty(value)? + "\n" } else { format_text(value) })
    }
}

/// A broken pipe, as when the output is piped to `head`, is not an error.
fn print_stdout(text: &str) -> Result<i32> {
    let error = std::io::stdout().write_all(text.as_bytes()).err();
    let error = error.filter(|error| error.kind() != std::io::ErrorKind::BrokenPipe);
    error.map_or(Ok(0), |error| Err(Error::permanent(format!("cannot print: {error}"))))
}

/// Returns a channel that receives a message for each subsequent SIGINT or SIGTERM.
pub fn listen_for_stop_signals() -> mpsc::UnboundedReceiver<()> {
    let (sender, receiver) = mpsc::unbounded_channel();
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let mut signals = signal(kind).expect("these signals can be handled");
        let sender = sender.clone();
        tokio::spawn(async move { while signals.recv().await.is_some() && sender.send(()).is_ok() {} });
    }
    receiver
}
