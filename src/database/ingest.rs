//! Loading files exactly once, watching for more, and following a stream.

use std::collections::HashSet;
use std::future::IntoFuture;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use tokio::time::{Instant, timeout_at};

use super::Session;
use crate::dialect;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::{all_of, debug_as_name};
use crate::load::{
    ByteStream, Chunk, Chunks, NewColumn, ReadOptions, Reading, Rows, Settling, SourceFile, Survey, chunks_of_stream,
    find_files,
};
use crate::progress::Meter;
use crate::sql::{Context, Input, Load};

/// How often a watched location is listed, and a live stream committed.
const PERIOD: Duration = Duration::from_secs(1);
/// How often a file is tried, while its commit meets conflicts.
const ATTEMPTS: usize = 16;

/// What `ingest` did with one file, or with one commit's worth of a stream.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Ingested {
    /// This many rows were committed.
    Loaded(u64),
    /// It had been loaded before.
    Skipped,
    /// None of it was loaded: it is bad, or has changed since it was loaded. The error names it.
    Failed(Error),
}

type Observer = Box<dyn Fn(&str, &Ingested, Vec<String>) + Send + Sync>;

/// Loads files into a table, each in a commit that also records it, so that no file is loaded twice.
///
/// Awaiting it gives the number of rows loaded. A bad file does not stop the others; its error comes
/// once they are in. If the table is absent, it is made with the first file's columns.
#[must_use = "an ingest does nothing until it is awaited"]
pub struct Ingest {
    session: Session,
    table: String,
    locations: Vec<String>,
    options: ReadOptions,
    add_columns: bool,
    on_conflict: Option<String>,
    observer: Observer,
}
debug_as_name!(Ingest);

/// Whether the fault is the file's own, so that trying it again is no use.
fn is_bad_input(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Limit)
}

impl Ingest {
    pub(super) fn new(session: Session, table: &str, locations: Vec<String>) -> Self {
        let (options, observer) = (ReadOptions::default(), Box::new(|_: &str, _: &Ingested, _| {}));
        Self { session, table: table.to_owned(), locations, options, add_columns: false, on_conflict: None, observer }
    }

    /// How the files are read.
    pub fn options(self, options: ReadOptions) -> Self {
        Self { options, ..self }
    }

    /// Adds the columns that the table lacks, in place of refusing their file.
    pub fn add_columns(self, add_columns: bool) -> Self {
        Self { add_columns, ..self }
    }

    /// As [`super::Append::on_conflict`].
    pub fn on_conflict(self, clause: impl Into<String>) -> Self {
        Self { on_conflict: Some(clause.into()), ..self }
    }

    /// Calls `observer` with each file's name, what became of it, and any notices.
    pub fn observe(self, observer: impl Fn(&str, &Ingested, Vec<String>) + Send + Sync + 'static) -> Self {
        Self { observer: Box::new(observer), ..self }
    }

    fn tell(&self, name: &str, outcome: &Ingested) {
        (self.observer)(name, outcome, self.session.take_notices());
    }

    async fn find(&self, may_be_none: bool) -> Result<Vec<SourceFile>> {
        find_files(&self.session.state(), &self.locations, &self.options, may_be_none).await
    }

    /// Refuses at once what would otherwise fail every file.
    async fn check(&self) -> Result<()> {
        let context = self.session.context().await?;
        self.on_conflict.as_deref().map(dialect::parse_on_conflict).transpose()?;
        context.table_named(&self.table).and(context.check_writable())
    }

    async fn commit(
        &self,
        context: &Context,
        new_columns: Vec<NewColumn>,
        input: Input,
        reading: Arc<Reading>,
    ) -> Result<u64> {
        let on_conflict = self.on_conflict.as_deref().map(dialect::parse_on_conflict).transpose()?.flatten();
        context.load(Load { table: self.table.clone(), new_columns, input, reading, on_conflict }).await
    }

    /// The columns that the first file adds, with types that suit the later files too.
    async fn new_columns(&self, context: &Context, files: &[SourceFile]) -> Result<Vec<NewColumn>> {
        let table = context.table_named(&self.table)?;
        let (mut survey, reading) = (Survey::new(table), context.reading(table, &self.options, &Arc::default()));
        if table.is_none() || self.add_columns {
            survey.note_file(&files[0], &reading).await?;
            for later in if survey.close() { &files[1..] } else { &[] } {
                // A bad one is reported in its turn, and so is one that needs an option.
                let mut wider = survey.clone();
                if wider.note_file(later, &reading).await.is_ok() && wider.clone().finish().is_ok() {
                    survey = wider;
                }
            }
        }
        survey.finish().map_err(|error| error.within(&files[0].name))
    }

    /// Loads the first of `files`, unless the table has it.
    async fn try_first(&self, files: &[SourceFile], meter: &Arc<Meter>) -> Result<Ingested> {
        let (file, context) = (&files[0], self.session.context().await?);
        let record = context.table_named(&self.table)?.and_then(|table| context.record_of(table, file));
        if let Some(record) = record.filter(|record| record.outcome.is_ok()) {
            meter.advance(file.bytes, 0);
            let changed = format!(
                "{}: it has changed since it was loaded, so it was not loaded again; put new rows in a new file",
                file.name
            );
            return Ok(if file.matches(record).await? {
                Ingested::Skipped
            } else {
                Ingested::Failed(Error::invalid(changed))
            });
        }
        // Its writer may not have begun, so it is not recorded.
        if file.bytes == 0 {
            return Ok(Ingested::Loaded(0));
        }
        let loading = async {
            let reading = context.reading(context.table_named(&self.table)?, &self.options, meter);
            self.commit(&context, self.new_columns(&context, files).await?, Input::Recorded(file.clone()), reading)
                .await
        };
        match loading.await {
            Err(error) if is_bad_input(&error) => {
                let error = if error.to_string().starts_with(&file.name) { error } else { error.within(&file.name) };
                if let Some(table) = context.table_named(&self.table)? {
                    context.record_failure(table, file.record(None, Err(&error))).await?;
                }
                Ok(Ingested::Failed(error))
            }
            outcome => outcome.map(Ingested::Loaded),
        }
    }

    async fn first(&self, files: &[SourceFile], meter: &Arc<Meter>) -> Result<Ingested> {
        let mut attempt = 1;
        loop {
            match self.try_first(files, meter).await {
                Err(error) if error.kind() == ErrorKind::Conflict && attempt < ATTEMPTS => attempt += 1,
                outcome => return outcome.inspect(|outcome| self.tell(&files[0].name, outcome)),
            }
        }
    }

    /// Leaves out, as skipped, the files that were loaded under another name and then moved.
    async fn without_moved(&self, mut files: Vec<SourceFile>) -> Result<Vec<SourceFile>> {
        let context = self.session.context().await?;
        let Some(table) = context.table_named(&self.table)?.filter(|_| !files.is_empty()) else { return Ok(files) };
        let by_version = context.records_of(table).into_group_map_by(|record| (record.bytes, record.modified));
        let mut moved = HashSet::new();
        for file in files.iter().filter(|file| context.record_of(table, file).is_none()) {
            if file.was_moved_from(by_version.get(&file.version()).map_or(&[], |records| records)).await {
                self.tell(&file.name, &Ingested::Skipped);
                moved.insert(file.identity());
            }
        }
        files.retain(|file| !moved.contains(&file.identity()));
        Ok(files)
    }

    fn meter(&self, files: &[SourceFile]) -> Arc<Meter> {
        self.session.engine().meters.start(files.iter().map(|file| file.bytes).sum())
    }

    async fn run(self) -> Result<u64> {
        self.check().await?;
        let files = self.without_moved(self.find(false).await?).await?;
        let (meter, mut rows, mut failure) = (self.meter(&files), 0, None);
        for at in 0..files.len() {
            match self.first(&files[at..], &meter).await? {
                Ingested::Loaded(more) => rows += more,
                Ingested::Skipped => {}
                Ingested::Failed(error) => _ = failure.get_or_insert(error),
            }
        }
        failure.map_or(Ok(rows), Err)
    }

    /// Keeps loading files as they become complete, until it is dropped or the database can't be written.
    ///
    /// A bad file is recorded in `system.files`, and tried again when it changes.
    pub async fn watch(self) -> Result<std::convert::Infallible> {
        self.check().await?;
        let (mut settling, mut listing, mut last_problem) = (Settling::default(), self.find(true).await, None);
        listing.as_ref().map_err(Error::clone)?;
        loop {
            let pass = async {
                let files = settling.ready(listing?).await?;
                let files = self
                    .without_moved(files.clone())
                    .await
                    .inspect_err(|_| files.iter().for_each(|file| settling.retry(file)))?;
                let meter = self.meter(&files);
                for at in 0..files.len() {
                    let outcome = self.first(&files[at..], &meter).await;
                    outcome.inspect_err(|_| files[at..].iter().for_each(|file| settling.retry(file)))?;
                }
                Ok::<_, Error>(())
            };
            let problem = pass.await.err();
            self.session.engine().storage.check_writable()?;
            // An outage is reported once.
            let message = problem.as_ref().map(Error::to_string);
            if let Some(error) = problem.filter(|_| message != last_problem) {
                self.tell(&self.locations.join(" "), &Ingested::Failed(error));
            }
            last_problem = message;
            tokio::time::sleep(PERIOD).await;
            listing = self.find(true).await;
        }
    }

    /// Loads a stream in place of files, and gives the number of rows. It is CSV unless the options name a format.
    ///
    /// A live stream is committed about once a second, and an error leaves the earlier commits. Any
    /// other is one commit. New columns get their types from the rows of the first second, or the first 64 MiB.
    pub async fn stream(self, name: &str, bytes: ByteStream, is_live: bool) -> Result<u64> {
        self.check().await?;
        let (context, meter) = (self.session.context().await?, self.session.engine().meters.start(0));
        let reading = context.reading(context.table_named(&self.table)?, &self.options, &meter);
        let (mut rest, mut rows) = (Some(chunks_of_stream(bytes, is_live, Arc::clone(&reading))), 0);
        drop(context);
        while rest.is_some() {
            let step = async {
                let is_new = self.session.context().await?.table_named(&self.table)?.is_none();
                let window = self.window(&mut rest, is_live).await.map_err(|error| error.within(name))?;
                let context = self.session.context().await?;
                let mut survey = Survey::new(context.table_named(&self.table)?);
                for rows in window.iter().filter(|_| is_new || self.add_columns) {
                    survey.note(rows, &reading.options).map_err(|error| error.within(name))?;
                }
                if window.is_empty() {
                    return Ok(0);
                }
                let chunks = stream::iter(window).map(|rows| Ok(Chunk::from(rows)));
                let chunks = chunks.chain(stream::iter(rest.take_if(|_| !is_live)).flatten()).boxed();
                // Each commit has its own now(), for defaults.
                let own = context.reading(context.table_named(&self.table)?, &self.options, &meter);
                let own = Reading { empty_rows: Arc::clone(&reading.empty_rows), ..Arc::unwrap_or_clone(own) };
                self.commit(&context, survey.finish()?, Input::Stream(chunks, name.to_owned()), own.into()).await
            };
            let more = step.await.map_err(|error: Error| match rows {
                0 => error,
                _ => error.advising(format!("the first {rows} rows are committed, and none after them")),
            })?;
            self.tell(name, &Ingested::Loaded(more));
            rows += more;
        }
        Ok(rows)
    }

    /// The rows that come within a period of the first, as far as they fit in memory. At their end it takes `chunks` away.
    async fn window(&self, chunks: &mut Option<Chunks>, is_live: bool) -> Result<Vec<Rows>> {
        let room = 2 * self.session.engine().storage.files().memory().writer_bytes();
        let (mut taken, mut bytes, mut deadline) = (Vec::new(), 0, None);
        while let Some(input) = chunks.as_mut().filter(|_| bytes < room) {
            let next = match deadline {
                Some(deadline) => timeout_at(deadline, input.try_next()).await,
                None => Ok(input.try_next().await),
            };
            match next.ok().transpose()? {
                None => break,
                Some(None) => *chunks = None,
                Some(Some(chunk)) => {
                    // A header alone starts no clock, since it says nothing of types.
                    deadline = deadline.or((is_live && chunk.bytes > 0).then(|| Instant::now() + PERIOD));
                    bytes += chunk.bytes;
                    taken.push(async move { chunk.decode() });
                }
            }
        }
        all_of(taken).await
    }
}

impl IntoFuture for Ingest {
    type Output = Result<u64>;
    type IntoFuture = BoxFuture<'static, Result<u64>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}
