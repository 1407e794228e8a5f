//! Running statements, from the terminal, arguments, files or a pipe.

use std::fmt::Arguments as Message;
use std::io::{BufRead, BufReader, IsTerminal, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use futures::TryStreamExt;
use parking_lot::Mutex;
use runfold::arrow::array::RecordBatch;
use runfold::datafusion::dataframe::DataFrame;
use runfold::datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use runfold::{Database, MAX_SQL_BYTES, Outcome, Session, complete_statements};

use crate::Result;
use crate::arguments::{Arguments, Script};
use crate::commands::{Flow, is_command};
use crate::messages::{ProgressDisplay, note, notice, pointing};
use crate::output::{self, Format, counted};
use crate::table::Room;

const TERMINAL_ROWS: usize = 40;
/// How much of a result is kept for `\plot`.
const KEPT_BYTES: usize = 64 << 20;
const MAX_INCLUDE_DEPTH: usize = 16;

pub struct Shell {
    pub database: Database,
    pub session: Session,
    pub format: Format,
    pub is_timing: bool,
    pub is_quiet: bool,
    /// What `\pset` has set.
    pub rows: Option<usize>,
    pub width: Option<usize>,
    pub last: Option<LastQuery>,
}

pub struct LastQuery {
    pub sql: String,
    /// `None` if there were too many to keep.
    pub rows: Option<Vec<RecordBatch>>,
    /// The arguments of the `\plot` that last drew it.
    pub plotted: Option<String>,
}

impl Shell {
    pub fn new(database: &Database, arguments: &Arguments) -> Self {
        Self {
            database: database.clone(),
            session: database.session(),
            format: arguments.format,
            is_timing: !arguments.quiet,
            is_quiet: arguments.quiet,
            rows: None,
            width: None,
            last: None,
        }
    }

    /// Only a terminal limits a table, unless `\pset` does.
    pub fn room(&self) -> Room {
        let terminal = match self.format == Format::Table && std::io::stdout().is_terminal() {
            true => Room { width: console::Term::stdout().size().1.into(), rows: TERMINAL_ROWS },
            false => Room::default(),
        };
        Room { width: self.width.unwrap_or(terminal.width), rows: self.rows.unwrap_or(terminal.rows) }
    }

    pub fn report(&self, started: Instant, detail: Message) {
        if self.is_timing {
            note(format_args!("Elapsed {:.2} ms{detail}", started.elapsed().as_secs_f64() * 1000.0));
        }
    }

    pub fn progress(&self) -> Option<ProgressDisplay> {
        (!self.is_quiet).then(|| ProgressDisplay::start(&self.database))?
    }

    async fn print(&mut self, sql: &str, frame: DataFrame) -> Result<u64> {
        let (batches, kept) =
            (frame.execute_stream().await.map_err(runfold::Error::from)?, Arc::new(Mutex::new(Some(Vec::new()))));
        let (schema, keeping, mut bytes) = (batches.schema(), Arc::clone(&kept), 0);
        let keep = move |batch: &RecordBatch| {
            bytes += batch.get_array_memory_size();
            let mut kept = keeping.lock();
            kept.take_if(|_| bytes > KEPT_BYTES);
            kept.iter_mut().for_each(|kept| kept.push(batch.clone()));
        };
        let batches = Box::pin(RecordBatchStreamAdapter::new(schema, batches.inspect_ok(keep)));
        let rows = output::print(batches, self.format, self.room()).await?;
        self.last = Some(LastQuery { sql: sql.to_owned(), rows: kept.lock().take(), plotted: None });
        Ok(rows)
    }

    /// `line` is where it starts in its file.
    async fn run_statement(&mut self, sql: &str, line: usize) -> Result {
        let (started, progress) = (Instant::now(), self.progress());
        let outcome = self.session.execute(sql).await.map_err(|error| pointing(&error, sql, line))?;
        drop(progress);
        self.session.take_notices().iter().filter(|_| !self.is_quiet).for_each(|text| notice(text));
        let (rows, done) = match outcome {
            Outcome::Rows(frame) => (self.print(sql, *frame).await?, ""),
            Outcome::Inserted(rows) => (rows, " inserted"),
            Outcome::Updated(rows) => (rows, " updated"),
            Outcome::Deleted(rows) => (rows, " deleted"),
            Outcome::Exported(rows) => (rows, " written"),
            _ => {
                self.report(started, format_args!(""));
                return Ok(());
            }
        };
        self.report(started, format_args!(", {}{done}", counted(rows, "row")));
        Ok(())
    }

    /// Runs the scripts, or standard input if there are none, and stops at the first error.
    pub async fn run_scripts(&mut self, scripts: &[Script]) -> Result {
        if scripts.is_empty() {
            self.run_reader(std::io::stdin().lock(), None, 0).await?;
        }
        for script in scripts {
            let flow = match script {
                Script::Sql(sql) => self.run_reader(sql.as_bytes(), None, 0).await?,
                Script::File(path) => self.run_file(path, 0).await?,
            };
            if flow == Flow::Quit {
                break;
            }
        }
        if self.session.in_transaction() {
            return Err("the script ended inside a transaction, which was rolled back; end it with COMMIT".into());
        }
        Ok(())
    }

    /// `depth` is how many files have included it.
    pub async fn run_file(&mut self, path: &Path, depth: usize) -> Result<Flow> {
        if depth > MAX_INCLUDE_DEPTH {
            return Err(format!("\\i is nested over {MAX_INCLUDE_DEPTH} deep; does a file include itself?").into());
        }
        let file = std::fs::File::open(path).map_err(|error| format!("{}: {error}", path.display()))?;
        Box::pin(self.run_reader(BufReader::new(file), Some(path), depth)).await
    }

    /// Runs each statement as soon as its last line has been read.
    pub async fn run_reader(&mut self, mut input: impl BufRead, file: Option<&Path>, depth: usize) -> Result<Flow> {
        let in_file = |error: &dyn std::fmt::Display| {
            file.map_or(error.to_string(), |file| format!("{}: {error}", file.display()))
        };
        let (mut pending, mut lines_read) = (String::new(), 0);
        loop {
            let known = pending.len();
            let room = (MAX_SQL_BYTES + 1).saturating_sub(known) as u64;
            let ended = input.by_ref().take(room).read_line(&mut pending).map_err(|error| in_file(&error))? == 0;
            if lines_read == 0 && pending.starts_with('\u{feff}') {
                pending.remove(0);
            }
            lines_read += usize::from(!ended);
            // Only a line that could end a statement is worth scanning all that is pending.
            let line = pending[known..].trim_end();
            let may_end = line.ends_with(';')
                || (line.contains(';') && (line.contains("--") || line.ends_with("*/") || known < 1 << 12));
            let is_alone = is_command(line) && complete_statements(&pending[..known]).1.is_empty();
            if !ended && !may_end && !is_alone {
                continue;
            }
            let (statements, mut rest) = if is_alone { (Vec::new(), line) } else { complete_statements(&pending) };
            let command = (is_alone || rest.trim_start().starts_with('\\')).then(|| std::mem::take(&mut rest));
            // A line too long to hold is refused by its size, unless it held whole statements.
            let is_last = ended && (pending.len() <= MAX_SQL_BYTES || statements.is_empty());
            let (mut line, mut counted_to) = (lines_read + 1 - pending.lines().count(), 0);
            for sql in statements.iter().copied().chain((is_last && !rest.is_empty()).then_some(rest)) {
                let start = sql.as_ptr().addr() - pending.as_ptr().addr();
                line += pending[std::mem::replace(&mut counted_to, start)..start].matches('\n').count();
                match self.run_statement(sql, if file.is_some() { line } else { 1 }).await {
                    Err(error) if file.is_some() && !error.is::<std::io::Error>() => {
                        return Err(in_file(&format_args!("line {line}: {error}")).into());
                    }
                    outcome => outcome?,
                }
            }
            if let Some(command) = command
                && self.run_command(command, depth).await? == Flow::Quit
            {
                return Ok(Flow::Quit);
            }
            if is_last && pending.len() <= MAX_SQL_BYTES {
                return Ok(Flow::Continue);
            }
            pending = rest.to_owned();
        }
    }
}
