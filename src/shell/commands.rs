//! The backslash commands.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use clap::ValueEnum;
use futures::{FutureExt, StreamExt};
use runfold::Outcome;
use runfold::arrow::compute::concat_batches;

use crate::messages::note;
use crate::output::{self, Format};
use crate::script::Shell;
use crate::{Result, plot};

pub const NAMES: [&str; 10] = ["?", "d", "dt", "dv", "i", "plot", "pset", "q", "timing", "watch"];

const HELP: &str = r"\d                     list the tables and views (\dt, \dv: one kind)
\d NAME                describe a table or view
\plot [X Y [SERIES]]   draw the last result: lines over time, or bars by category
\watch                 redraw the last query or plot as commits arrive, until Ctrl-C
\i FILE                run the SQL in a file
\timing [on|off]       say how long each statement takes
\pset format NAME      print rows as table, csv, tsv, json or ndjson
\pset rows N           cut tables to N rows; 0 shows all
\pset width N          fit tables to N columns; 0 is no limit
\?                     this help
\q                     leave; so does Ctrl-D

A statement ends with ';'. Tab completes, Ctrl-R searches the history, and Ctrl-C cancels.
";

/// The least time between two drawings of `\watch`.
const REDRAW: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    Continue,
    Quit,
}

pub fn is_command(line: &str) -> bool {
    line.trim_start().starts_with('\\') || matches!(line.trim().trim_end_matches(';'), "quit" | "exit" | "help")
}

impl Shell {
    pub async fn run_command(&mut self, line: &str, depth: usize) -> Result<Flow> {
        let line = line.trim().trim_end_matches(';');
        let (name, rest) = line.split_once(char::is_whitespace).map_or((line, ""), |(name, rest)| (name, rest.trim()));
        let number = |text: &str| text.parse().map_err(|_| format!("'{text}' is not a number"));
        match (name, &rest.split_whitespace().collect::<Vec<_>>()[..]) {
            ("\\q" | "quit" | "exit", []) => return Ok(Flow::Quit),
            ("\\?" | "help", _) => std::io::stdout().write_all(HELP.as_bytes())?,
            ("\\d", []) => self.list("%").await?,
            ("\\dt", []) => self.list("table").await?,
            ("\\dv", []) => self.list("%view").await?,
            ("\\d", _) => self.describe(rest).await?,
            ("\\i", [_, ..]) => return self.run_file(Path::new(rest.trim_matches(['\'', '"'])), depth + 1).await,
            ("\\timing", [] | ["on" | "off"]) => {
                self.is_timing = if rest.is_empty() { !self.is_timing } else { rest == "on" };
                note(format_args!("Timing is {}.", if self.is_timing { "on" } else { "off" }));
            }
            ("\\pset", ["format", format]) => {
                self.format =
                    Format::from_str(format, true).map_err(|_| "the formats are table, csv, tsv, json and ndjson")?;
            }
            ("\\pset", ["rows", rows]) => self.rows = Some(number(rows)?),
            ("\\pset", ["width", width]) => self.width = Some(number(width)?),
            ("\\plot", _) => {
                std::io::stdout().write_all(self.plot(rest)?.as_bytes())?;
                self.last.iter_mut().for_each(|last| last.plotted = Some(rest.to_owned()));
            }
            ("\\watch", []) => self.watch().await?,
            _ if name.strip_prefix('\\').is_some_and(|name| NAMES.contains(&name)) => {
                let usage: Vec<_> = HELP.lines().filter(|usage| usage.starts_with(name)).collect();
                return Err(format!("{name} is used like this:\n{}", usage.join("\n")).into());
            }
            _ => return Err(format!("{line} is not a command; \\? lists them").into()),
        }
        Ok(Flow::Continue)
    }

    fn plot(&self, columns: &str) -> Result<String> {
        let last = self.last.as_ref().ok_or("run a query first")?;
        let rows = last.rows.as_ref().ok_or("the last result is too large to plot; group it more coarsely")?;
        let result = concat_batches(rows.first().ok_or("the last result has no rows")?.schema_ref(), rows)?;
        let width = self.width.filter(|width| *width > 0).unwrap_or(console::Term::stdout().size().1.into());
        plot::plot(&result, &columns.split_whitespace().collect::<Vec<_>>(), width.min(1000) as u16)
    }

    async fn watch(&mut self) -> Result {
        if self.session.in_transaction() {
            return Err("a transaction sees no new commits; end it first".into());
        }
        let (sql, plotted) =
            self.last.as_ref().map(|last| (last.sql.clone(), last.plotted.clone())).ok_or("run a query first")?;
        let (mut commits, mut interrupted) = (self.database.commits(), std::pin::pin!(tokio::signal::ctrl_c()));
        loop {
            let Outcome::Rows(frame) = self.session.execute(&sql).await? else { return Ok(()) };
            let schema = frame.schema().inner().clone();
            let rows = frame.collect().await.map_err(runfold::Error::from)?;
            let result = concat_batches(rows.first().map_or(&schema, |first| first.schema_ref()), &rows)?;
            self.last.iter_mut().for_each(|last| last.rows = Some(vec![result.clone()]));
            if std::io::stdout().is_terminal() {
                console::Term::stdout().clear_screen()?;
                note(format_args!("As of {}. Ctrl-C stops.", chrono::Local::now().format("%H:%M:%S")));
            }
            match &plotted {
                Some(columns) => std::io::stdout().write_all(self.plot(columns)?.as_bytes())?,
                None => _ = output::print(output::stream_of(result), self.format, self.room()).await?,
            }
            // A reader hears of commits when a statement catches up with them.
            while std::iter::from_fn(|| commits.next().now_or_never()?).count() == 0 {
                tokio::select! {
                    _ = &mut interrupted => return Ok(()),
                    () = tokio::time::sleep(REDRAW) => drop(self.session.execute("SELECT 1").await?),
                }
            }
        }
    }
}
