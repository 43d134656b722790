//! Displays a run's progress on stderr: progress bars on a terminal, plain lines otherwise.

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressState, ProgressStyle};
use tailrace_model::{ExecutionState, RunReport, RunUpdate, TableReport};

use crate::render;

const LINE_INTERVAL: Duration = Duration::from_secs(10);
const MAX_BARS: usize = 12;

/// Set when logs are JSON, so that stderr contains only JSON.
pub static PRINT_TO_LOG: AtomicBool = AtomicBool::new(false);

/// Unlike `eprintln!`, this does not panic if stderr is closed.
pub fn print_message(line: impl std::fmt::Display) {
    if PRINT_TO_LOG.load(Ordering::Relaxed) {
        return line.to_string().lines().for_each(|line| tracing::info!("{line}"));
    }
    let _ = writeln!(std::io::stderr(), "{line}");
}

pub struct ProgressDisplay {
    /// The accumulated updates, which are the command's result in every mode.
    pub report: RunReport,
    mode: DisplayMode,
    printed_at: Instant,
}

enum DisplayMode {
    /// Prints only the reasons why the run is waiting.
    Quiet,
    Lines,
    Bars(MultiProgress, BTreeMap<usize, ProgressBar>),
}

impl ProgressDisplay {
    pub fn new_quiet() -> Self {
        Self { report: RunReport::default(), mode: DisplayMode::Quiet, printed_at: Instant::now() }
    }

    pub fn new_visible() -> Self {
        let has_bars = std::io::stderr().is_terminal() && !PRINT_TO_LOG.load(Ordering::Relaxed);
        let mode = if has_bars { DisplayMode::Bars(MultiProgress::new(), BTreeMap::new()) } else { DisplayMode::Lines };
        Self { mode, ..Self::new_quiet() }
    }

    pub fn show_update(&mut self, update: RunUpdate) {
        let has_new_error = update.summary.error != self.report.summary.error && !update.summary.is_final();
        let mut lines = Vec::from_iter(update.summary.error.clone().filter(|_| has_new_error));
        let is_quiet = matches!(self.mode, DisplayMode::Quiet);
        let is_following = update.summary.is_following() && !update.summary.is_final();
        for (index, table) in &update.tables {
            let previous = self.report.tables.get(*index);
            if table.waiting != previous.and_then(|previous| previous.waiting.clone()) {
                lines.extend(table.waiting.iter().map(|reason| format!("{}: {reason}; will try again", table.into)));
            }
            let is_new = |note: &&String| !is_quiet && previous.is_none_or(|previous| !previous.notes.contains(note));
            lines.extend(table.notes.iter().filter(is_new).map(|note| format!("{}: {note}", table.into)));
            if !is_quiet && table.state.is_success() && previous.is_none_or(|previous| previous.state != table.state) {
                lines.push(render::format_table_line(table));
            }
            // A run with `--follow` has no final report, so its errors are printed immediately.
            if is_following && previous.is_none_or(|previous| previous.error.is_none()) {
                lines.extend(table.error.iter().map(|error| format!("error: {}: {error}", table.into)));
            }
            if let DisplayMode::Bars(display, bars) = &mut self.mode {
                update_bar(display, bars, *index, table);
            }
        }
        self.report.apply_update(update);
        if matches!(self.mode, DisplayMode::Lines) && self.printed_at.elapsed() > LINE_INTERVAL {
            self.printed_at = Instant::now();
            let running = self.report.tables.iter().filter(|table| table.state == ExecutionState::Running);
            lines.extend(running.map(render::format_table_line));
        }
        match &self.mode {
            _ if lines.is_empty() => {}
            DisplayMode::Bars(display, _) => display.suspend(|| print_message(lines.join("\n"))),
            _ => print_message(lines.join("\n")),
        }
    }
}

fn update_bar(display: &MultiProgress, bars: &mut BTreeMap<usize, ProgressBar>, index: usize, table: &TableReport) {
    if table.state != ExecutionState::Running {
        return bars.remove(&index).into_iter().for_each(|bar| bar.finish_and_clear());
    }
    if bars.len() < MAX_BARS {
        bars.entry(index).or_insert_with(|| {
            let rate = |state: &ProgressState, out: &mut dyn std::fmt::Write| {
                let _ = write!(out, "{}", HumanCount(state.per_sec() as u64));
            };
            let template = "{prefix:28!} {wide_bar} {human_pos} rows, {rate} rows/s, {eta} left";
            let style = ProgressStyle::with_template(template).expect("the template is valid").with_key("rate", rate);
            display.add(ProgressBar::no_length().with_style(style).with_prefix(table.into.clone()))
        });
    }
    if let Some(bar) = bars.get(&index) {
        bar.set_length(table.expected_rows.unwrap_or(0).max(table.rows + 1));
        bar.set_position(table.rows);
    }
}
