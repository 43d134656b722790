//! The `tailrace` binary: the only crate that names concrete connectors.

mod args;
mod backend;
mod cluster;
mod commands;
mod connectors;
mod files;
mod progress;
mod render;
mod security;

use std::io::IsTerminal;
use std::process::ExitCode;

use args::{Cli, Command, LogFormat};
use clap::Parser;
use tailrace_model::ErrorKind;
use tracing_subscriber::EnvFilter;

/// Drivers and JSON parsing make many small allocations, for which mimalloc is faster than the system allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> ExitCode {
    let Cli { global, command } = Cli::parse();
    let is_server = matches!(command, Command::Coordinator(_) | Command::Worker(_));
    progress::PRINT_TO_LOG.store(global.log_format == LogFormat::Json, std::sync::atomic::Ordering::Relaxed);
    let default_level = if is_server || global.log_format == LogFormat::Json { "info" } else { "warn" };
    let level = std::env::var("TAILRACE_LOG").unwrap_or_else(|_| default_level.to_owned());
    // `level` applies only to Tailrace's crates, since libraries' debug logs contain rows and credentials.
    let logger = tracing_subscriber::fmt().with_env_filter(EnvFilter::new(format!("warn,tailrace={level}")));
    let logger = logger.with_writer(std::io::stderr).with_target(false);
    match global.log_format {
        LogFormat::Json => logger.json().flatten_event(true).with_span_list(false).init(),
        LogFormat::Text => logger.with_ansi(std::io::stderr().is_terminal()).init(),
    }
    let status = commands::execute_command(&global, command).await.unwrap_or_else(|error| {
        progress::print_message(format!("error: {error}"));
        if error.kind == ErrorKind::Usage { 2 } else { 1 }
    });
    // Returning from `main` would wait for blocked tasks, such as a DNS lookup.
    std::process::exit(status)
}
