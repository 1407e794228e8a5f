//! What goes to standard error: notes, errors, and the progress bar that they must not tear.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use console::{measure_text_width, style};
use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use runfold::Database;
use runfold::datafusion::common::runtime::SpawnedTask;

use crate::output::escape_controls;

/// The bar that is on the screen, if any.
static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// One line on standard error, in one write. There is nowhere to report its failure.
pub fn note(message: std::fmt::Arguments) {
    let write = || _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
    BAR.lock().as_ref().map_or_else(write, |bar| bar.suspend(write));
}

pub fn notice(text: &str) {
    note(format_args!("Notice: {}", escape_controls(text)));
}

pub fn report(error: &dyn std::error::Error) {
    note(format_args!("{} {}", style("Error:").for_stderr().red().bold(), escape_controls(&error.to_string())));
}

/// The error's message, and under it the line of SQL with a mark at its place. `first_line` is the statement's.
pub fn pointing(error: &runfold::Error, sql: &str, first_line: usize) -> String {
    const CONTEXT: usize = 50;
    let Some((before, after)) = error.position().and_then(|at| sql.split_at_checked(at)) else {
        return error.to_string();
    };
    let shown = |text: String| escape_controls(&text.replace('\t', " ")).into_owned();
    let start: Vec<char> = before.chars().rev().take_while(|character| *character != '\n').take(CONTEXT + 1).collect();
    let end: Vec<char> =
        after.chars().take_while(|character| !matches!(character, '\r' | '\n')).take(CONTEXT + 1).collect();
    let cut = |side: &[char]| -> Vec<char> {
        side.iter().enumerate().map(|(at, it)| if at == CONTEXT { '…' } else { *it }).collect()
    };
    let start =
        format!("LINE {}: {}", first_line + before.matches('\n').count(), shown(cut(&start).iter().rev().collect()));
    format!("{error}\n{start}{}\n{}^", shown(cut(&end).iter().collect()), " ".repeat(measure_text_width(&start)))
}

/// Shows the database's long jobs on a terminal, for as long as this value lives.
pub struct ProgressDisplay {
    _task: SpawnedTask<()>,
}

impl ProgressDisplay {
    pub fn start(database: &Database) -> Option<Self> {
        std::io::stderr().is_terminal().then(|| Self { _task: SpawnedTask::spawn(show(database.clone())) })
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        clear();
    }
}

fn clear() {
    BAR.lock().take().iter().for_each(ProgressBar::finish_and_clear);
}

async fn show(database: Database) {
    const STEPS: f64 = 1000.0;
    let (mut started, mut rows) = (Instant::now(), 0);
    loop {
        let waiting_since = Instant::now();
        tokio::time::sleep(Duration::from_millis(200)).await;
        let Some(progress) = database.progress() else {
            clear();
            started = Instant::now();
            continue;
        };
        if std::mem::replace(&mut rows, progress.rows) > progress.rows {
            started = waiting_since;
        }
        let seconds = started.elapsed().as_secs_f64();
        let mut message = format!("{} rows, {} rows/s", HumanCount(rows), HumanCount((rows as f64 / seconds) as u64));
        if let Some(done) = progress.fraction.filter(|done| *done > 0.001) {
            message += &format!(", {:#} left", HumanDuration(Duration::from_secs_f64(seconds * (1.0 - done) / done)));
        }
        let template = if progress.fraction.is_some() { "{wide_bar} {percent:>3}% {msg}" } else { "{spinner} {msg}" };
        let mut bar = BAR.lock();
        let bar = bar.get_or_insert_with(|| ProgressBar::new(STEPS as u64));
        ProgressStyle::with_template(template).into_iter().for_each(|style| bar.set_style(style));
        bar.set_message(message);
        bar.set_position((progress.fraction.unwrap_or(0.0) * STEPS) as u64);
    }
}
