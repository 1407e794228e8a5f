//! Running statements, from arguments, files or a pipe.

use std::fmt::Arguments as Message;
use std::io::{BufRead, BufReader, Read};
use std::time::Instant;

use runfold::{MAX_SQL_BYTES, Outcome, Session, complete_statements};

use crate::Result;
use crate::arguments::{Arguments, Script};
use crate::output::{self, Format, counted, note};

pub struct Shell {
    pub session: Session,
    format: Format,
    quiet: bool,
}

impl Shell {
    pub fn new(session: Session, arguments: &Arguments) -> Self {
        Self { session, format: arguments.format, quiet: arguments.quiet }
    }

    pub fn report(&self, started: Instant, detail: Message) {
        if !self.quiet {
            note(format_args!("Elapsed {:.2} ms{detail}", started.elapsed().as_secs_f64() * 1000.0));
        }
    }

    pub fn report_inserted(&self, started: Instant, rows: u64) {
        self.report(started, format_args!(", {} inserted", counted(rows, "row")));
    }

    pub async fn run_statement(&self, sql: &str) -> Result {
        let started = Instant::now();
        let outcome = self.session.execute(sql).await?;
        for notice in self.session.take_notices().iter().filter(|_| !self.quiet) {
            note(format_args!("Notice: {}", output::escape_controls(notice)));
        }
        match outcome {
            Outcome::Rows(frame) => {
                let rows =
                    output::print(frame.execute_stream().await.map_err(runfold::Error::from)?, self.format).await?;
                self.report(started, format_args!(", {}", counted(rows, "row")));
            }
            Outcome::Inserted(rows) => self.report_inserted(started, rows),
            Outcome::Updated(rows) => self.report(started, format_args!(", {} updated", counted(rows, "row"))),
            Outcome::Deleted(rows) => self.report(started, format_args!(", {} deleted", counted(rows, "row"))),
            Outcome::Exported(rows) => self.report(started, format_args!(", {} written", counted(rows, "row"))),
            _ => self.report(started, format_args!("")),
        }
        Ok(())
    }

    /// Runs the scripts, or standard input if there are none, and stops at the first error.
    pub async fn run_scripts(&self, scripts: &[Script]) -> Result {
        if scripts.is_empty() {
            self.run_reader(std::io::stdin().lock(), "standard input").await?;
        }
        for script in scripts {
            match script {
                Script::Sql(sql) => self.run_reader(sql.as_bytes(), "-c").await?,
                Script::File(path) => {
                    let file = std::fs::File::open(path).map_err(|error| format!("{}: {error}", path.display()))?;
                    self.run_reader(BufReader::new(file), &path.to_string_lossy()).await?;
                }
            }
        }
        if self.session.in_transaction() {
            return Err("the script ended inside a transaction, which was rolled back; end it with COMMIT".into());
        }
        Ok(())
    }

    /// Runs each statement as soon as its last line has been read.
    async fn run_reader(&self, mut input: impl BufRead, source: &str) -> Result {
        let (mut pending, mut at_start) = (String::new(), true);
        loop {
            let known = pending.len();
            let room = (MAX_SQL_BYTES + 1).saturating_sub(known) as u64;
            let ended =
                input.by_ref().take(room).read_line(&mut pending).map_err(|error| format!("{source}: {error}"))? == 0;
            if std::mem::take(&mut at_start) && pending.starts_with('\u{feff}') {
                pending.remove(0);
            }
            // Only a line that could end a statement is worth tokenizing all that is pending.
            let line = pending[known..].trim_end();
            if !ended
                && !line.ends_with(';')
                && !(line.contains(';') && (line.contains("--") || line.ends_with("*/") || known < 1 << 12))
            {
                continue;
            }
            let (statements, rest) = complete_statements(&pending);
            // A line too long to hold is refused by its size, unless it held whole statements.
            let is_last = ended && (pending.len() <= MAX_SQL_BYTES || statements.is_empty());
            for sql in statements.iter().copied().chain((is_last && !rest.is_empty()).then_some(rest)) {
                self.run_statement(sql).await?;
            }
            if is_last && pending.len() <= MAX_SQL_BYTES {
                return Ok(());
            }
            pending = rest.to_owned();
        }
    }
}
