//! `COPY … FROM` and `ingest`: loading files and streams, each load as one commit.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::datatypes::Schema;
use datafusion::sql::sqlparser::ast;
use futures::future::BoxFuture;

use super::table::{stored_schema, table_def};
use super::{Context, api_name, relation_name};
use crate::catalog::{ColumnDef, FileRecord, TableDef};
use crate::dialect::{CopyFrom, Options};
use crate::error::{Result, code, refuse};
use crate::load::{
    ByteStream, Chunks, Format, NewColumn, ReadOptions, Reading, SourceFile, chunks_of_stream, find_files, read_chunks,
    read_slices, slices_of,
};
use crate::progress::Meter;
use crate::storage::{Edit, Relation};
use crate::write::{Destination, OnConflict};

pub enum Input {
    Files(Vec<SourceFile>),
    /// A file to note in the table's record, in the commit that loads it.
    Recorded(SourceFile),
    /// With its name for messages.
    Stream(Chunks, String),
}

/// One commit's worth of input for a table.
pub struct Load {
    pub table: String,
    /// If the table is absent, these are its columns.
    pub new_columns: Vec<NewColumn>,
    pub input: Input,
    pub reading: Arc<Reading>,
    pub on_conflict: Option<ast::OnInsert>,
}

fn read_options(options: &Options) -> Result<ReadOptions> {
    options
        .iter()
        .try_fold(ReadOptions::default(), |all, (name, value)| all.with(name, value.as_deref().unwrap_or("true")))
}

impl Context {
    /// The table that a caller of the API means, if it exists.
    pub fn table_named(&self, name: &str) -> Result<Option<&Arc<TableDef>>> {
        let name = api_name(&self.pin, name)?;
        match self.pin.named(&name) {
            Some(Relation::Table(table)) => Ok(Some(&table.def)),
            Some(_) => self.destination(&name).map(|_| None),
            None => Ok(None),
        }
    }

    /// With no header, or from a server's client, a CSV's fields are its table's columns in order.
    pub fn reading(&self, table: Option<&Arc<TableDef>>, options: &ReadOptions, meter: &Arc<Meter>) -> Arc<Reading> {
        let mut options = options.clone();
        let has_header = options.header.unwrap_or(options.format != Some(Format::Text));
        if options.columns.is_empty() && (!has_header || options.is_from_client) {
            options.columns =
                table.iter().flat_map(|table| table.schema.fields()).map(|field| field.name().clone()).collect();
        }
        Reading::new(self.catalog.statement_state(), &options, meter)
    }

    /// `client` has the bytes of `FROM STDIN`, whose defaults are PostgreSQL's.
    pub async fn copy_from(&self, copy: CopyFrom, client: Option<ByteStream>) -> Result<u64> {
        self.check_writable()?;
        let table = self.destination(&relation_name(&copy.table)?)?.table;
        let mut options = read_options(&copy.options)?;
        options.columns = copy.columns;
        let (input, reading) = match (copy.location, client) {
            (Some(location), _) => {
                let files = find_files(&self.catalog.state, &[location], &options, false).await?;
                let meter = self.engine().meters.start(files.iter().map(|file| file.bytes).sum());
                (Input::Files(files), self.reading(Some(&table), &options, &meter))
            }
            (None, Some(bytes)) => {
                (options.format, options.header) =
                    (options.format.or(Some(Format::Text)), options.header.or(Some(false)));
                options.is_from_client = true;
                let reading = self.reading(Some(&table), &options, &self.engine().meters.start(0));
                (Input::Stream(chunks_of_stream(bytes, false, Arc::clone(&reading)), "COPY".into()), reading)
            }
            (None, None) => {
                refuse!(code::NOT_SUPPORTED => "COPY FROM STDIN is for a server's clients; pipe the rows to runfold ingest")
            }
        };
        self.load(Load {
            table: table.name.clone(),
            new_columns: Vec::new(),
            input,
            reading,
            on_conflict: copy.on_conflict,
        })
        .await
    }

    /// The table once it has the new columns, and the edit that makes it so.
    fn extended(&self, name: &str, new: &[NewColumn]) -> Result<(Arc<TableDef>, Option<Edit>)> {
        let fields = || new.iter().map(|column| &column.field);
        let (mut table, edit): (_, fn(_) -> _) = match self.table_named(name)? {
            Some(table) if new.is_empty() => return Ok((Arc::clone(table), None)),
            Some(table) => {
                let mut table = TableDef { version: table.version + 1, ..TableDef::clone(table) };
                table.schema = stored_schema(table.schema.fields().iter().map(AsRef::as_ref).chain(fields()))?;
                table.columns.extend((table.next_column..).take(new.len()).map(ColumnDef::plain));
                table.next_column += new.len() as u32;
                (table, Edit::AlterTable)
            }
            None if new.is_empty() => {
                refuse!("table {name} does not exist, and the input has no columns to make it from")
            }
            None => {
                let columns = Schema::new(fields().cloned().collect::<Vec<_>>());
                (table_def(&api_name(&self.pin, name)?, &columns)?, Edit::CreateTable)
            }
        };
        table
            .columns
            .iter_mut()
            .rev()
            .zip(new.iter().rev())
            .for_each(|(column, new)| column.is_inferred = new.is_inferred);
        let table = Arc::new(table);
        Ok((Arc::clone(&table), Some(edit(table))))
    }

    pub fn load(&self, load: Load) -> BoxFuture<'_, Result<u64>> {
        Box::pin(async move {
            self.check_writable()?;
            let Load { table, new_columns, input, reading, on_conflict } = load;
            let (table, edit) = self.extended(&table, &new_columns)?;
            let (on_conflict, reading) = (&self.on_conflict(&table, on_conflict, true)?, &reading);
            let commits_more = edit.is_some() || matches!(input, Input::Recorded(_));
            let fill = |destination: Destination| async move {
                match input {
                    Input::Stream(chunks, name) => {
                        let inputs = read_chunks(chunks, &name, &destination.table, reading, self.readers(on_conflict));
                        destination.insert(inputs, on_conflict, None, self.timeout()).await
                    }
                    Input::Files(files) => self.load_files(&destination, &files, reading, on_conflict).await,
                    Input::Recorded(file) => {
                        let loading = self.load_files(&destination, std::slice::from_ref(&file), reading, on_conflict);
                        let (rows, fingerprint) = futures::try_join!(loading, file.fingerprint())?;
                        file.check_unchanged(reading.state.runtime_env()).await?;
                        let record = Arc::new(file.record(fingerprint, Ok(rows)));
                        let loaded = Edit::Loaded { table: destination.table.id, file: record };
                        self.engine().submit(destination.transaction.as_deref(), [loaded]).await.map(|()| rows)
                    }
                }
            };
            let rows = match commits_more {
                true => self.create_and_fill(Vec::from_iter(edit), &table, fill).await?,
                false => fill(self.destination_of(&table)).await?,
            };
            if let empty @ 1.. = reading.empty_rows.swap(0, Ordering::Relaxed) {
                self.notices.lock().push(format!("empty rows were left out: {empty}"));
            }
            Ok(rows)
        })
    }

    /// Which of two rows with one key comes first matters, so then they must be read in order.
    fn readers(&self, on_conflict: &OnConflict) -> usize {
        if matches!(on_conflict, OnConflict::Fail) { self.engine().parallelism } else { 1 }
    }

    async fn load_files(
        &self,
        destination: &Destination,
        files: &[SourceFile],
        reading: &Arc<Reading>,
        on_conflict: &OnConflict,
    ) -> Result<u64> {
        let slices = slices_of(files, reading).await?;
        if matches!(on_conflict, OnConflict::Fail)
            && let Some(rows) = destination.load_elsewhere(&slices, reading, self.timeout()).await?
        {
            return Ok(rows);
        }
        let inputs = read_slices(slices, &destination.table, reading, self.readers(on_conflict));
        destination.insert(inputs, on_conflict, None, self.timeout()).await
    }

    /// The table's record of a file.
    pub fn record_of(&self, table: &TableDef, file: &SourceFile) -> Option<&Arc<FileRecord>> {
        self.pin.table(table.id).ok()?.files.get(&file.identity())
    }

    /// The files that the table has had.
    pub fn records_of(&self, table: &TableDef) -> impl Iterator<Item = &Arc<FileRecord>> {
        self.pin.table(table.id).into_iter().flat_map(|table| table.files.values()).filter(|file| file.outcome.is_ok())
    }

    /// Notes a file that could not be loaded.
    pub async fn record_failure(&self, table: &TableDef, record: FileRecord) -> Result<()> {
        self.submit([Edit::Loaded { table: table.id, file: Arc::new(record) }]).await
    }
}
