//! Inserting into a table with a primary key.
//!
//! Rows are taken in chunks that fit in memory. Each is matched against the table and the chunks before
//! it, and staged, while another task reads and hashes the next.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::util::display::array_value_to_string;
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::stream::{self, BoxStream, Fuse};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::change::{Change, Keys};
use super::remove::Remover;
use super::stage::Stager;
use super::{Engine, OnConflict};
use crate::arrays::{KeySet, batch_bytes};
use crate::catalog::TableDef;
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::exec::{BATCH_ROWS, Batches};
use crate::storage::{Append, DeadRows, Piece, Pieces, Place, Role, Snapshot, Table};
use crate::table::{Found, Projection, find_by_key, read_parts, split_by_segment};
use crate::view::Intake;

/// A chunk of fewer rows is staged by one worker.
const MIN_ROWS_PER_WORKER: usize = 1 << 16;

pub(super) struct Chunk {
    rows: RecordBatch,
    keys: KeySet,
    /// `None` if this is the last chunk.
    rest: Option<Chunker>,
    _memory: Vec<MemoryReservation>,
}

/// A large chunk comes from one input, so that keys which follow time stay together and rule each other's blocks out.
pub(super) struct Chunker {
    input: Fuse<BoxStream<'static, Result<(usize, RecordBatch)>>>,
    /// Each input's rows that are in no chunk yet.
    waiting: Vec<(Vec<RecordBatch>, MemoryReservation)>,
    is_first: bool,
    /// Where the input has the key's columns.
    key: Vec<usize>,
    limit: usize,
}

impl Chunker {
    pub fn new(engine: &Engine, inputs: Vec<Batches>, key: Vec<usize>) -> Self {
        let cut = |(at, input): (usize, Batches)| {
            let cut = move |batch: RecordBatch| {
                let starts = (0..batch.num_rows()).step_by(BATCH_ROWS);
                stream::iter(
                    starts.map(move |start| Ok((at, batch.slice(start, BATCH_ROWS.min(batch.num_rows() - start))))),
                )
            };
            input.map_ok(cut).try_flatten().boxed()
        };
        let memory = engine.storage.files().memory();
        Self {
            waiting: inputs.iter().map(|_| (Vec::new(), memory.reserve("Runfold primary keys"))).collect(),
            input: stream::select_all(inputs.into_iter().enumerate().map(cut)).boxed().fuse(),
            is_first: true,
            key,
            limit: memory.checkpoint_bytes(),
        }
    }

    /// `None` if there are no more rows.
    pub async fn next(mut self) -> Result<Option<Chunk>> {
        const KEY_SET_BYTES: usize = 16;
        let is_full = |waiting: &[(_, MemoryReservation)]| {
            let sizes = || waiting.iter().map(|(_, memory)| memory.size());
            sizes().any(|size| size >= self.limit) || sizes().sum::<usize>() >= 2 * self.limit
        };
        while !is_full(&self.waiting)
            && let Some((at, batch)) = self.input.try_next().await?
        {
            self.waiting[at].1.try_grow(batch_bytes(&batch) + KEY_SET_BYTES * batch.num_rows())?;
            self.waiting[at].0.push(batch);
        }
        let is_whole = std::mem::take(&mut self.is_first) && self.input.is_done();
        // With many inputs none gets full, and small chunks would each be matched against all the others.
        let (mut wanted, mut by_size) =
            (if is_whole { usize::MAX } else { self.limit / 2 }, self.waiting.iter_mut().collect_vec());
        if !is_whole {
            by_size.sort_by_key(|(_, memory)| std::cmp::Reverse(memory.size()));
        }
        let is_draining = self.input.is_done() && !is_whole;
        let taken = by_size.into_iter().take_while_inclusive(|(_, memory)| {
            wanted = wanted.saturating_sub(memory.size());
            wanted > 0 && !is_draining
        });
        let (batches, memory): (Vec<_>, Vec<_>) =
            taken.map(|(batches, memory)| (std::mem::take(batches), memory.take())).unzip();
        let batches = batches.concat();
        let Some(first) = batches.first() else { return Ok(None) };
        let rows = concat_batches(first.schema_ref(), &batches)?;
        let keys = KeySet::new(rows.project(&self.key)?.columns(), rows.num_rows())?;
        let has_more = !self.input.is_done() || self.waiting.iter().any(|(batches, _)| !batches.is_empty());
        Ok(Some(Chunk { rows, keys, rest: has_more.then_some(self), _memory: memory }))
    }
}

impl Chunk {
    pub fn is_last(&self) -> bool {
        self.rest.is_none()
    }
}

fn describe_key(table: &TableDef, keys: &[ArrayRef], row: usize) -> String {
    let values = keys.iter().map(|column| array_value_to_string(column, row).unwrap_or_default()).join(", ");
    format!("({}) = ({values})", table.names_of(&table.primary_key))
}

fn duplicate(kind: ErrorKind, table: &TableDef, keys: &KeySet, row: usize) -> Error {
    let key = describe_key(table, keys.columns(), row);
    match kind {
        ErrorKind::Conflict => Error::new(
            kind,
            format!("someone else gave {} the key {key} meanwhile; run the transaction again", table.name),
        ),
        _ => Error::new(kind, format!("duplicate key {key} violates the primary key of {}", table.name))
            .coded(crate::error::code::UNIQUE_VIOLATION),
    }
}

/// Fails unless each live row of `parts` is the only one in `table` with its key.
pub(super) async fn check_unique(engine: &Engine, table: &Table, parts: &Pieces, kind: ErrorKind) -> Result<()> {
    let (def, key) = (&table.def, Projection::of(&table.def, &table.def.primary_key)?);
    let input = read_parts(parts.clone(), &table.dead, key.clone(), BATCH_ROWS).map_ok(|(_, keys)| keys).boxed();
    let mut next = Chunker::new(engine, vec![input], (0..def.primary_key.len()).collect()).next().await?;
    while let Some(Chunk { keys, rest, .. }) = next {
        let found = find_by_key(def, table.parts.iter().cloned().collect(), &[&table.dead], &keys, &key).await?;
        if let Some(row) = found.keys.into_iter().duplicates().next() {
            return Err(duplicate(kind, def, &keys, row));
        }
        next = if let Some(rest) = rest { rest.next().await? } else { None };
    }
    Ok(())
}

/// One statement's insert into a keyed table.
pub(super) struct KeyedInsert<'a> {
    engine: &'a Engine,
    snapshot: &'a Snapshot,
    stager: Arc<Stager>,
    on_conflict: &'a OnConflict,
    append: Append,
    remover: Remover,
    removes_own_rows: bool,
    /// Rows inserted or updated.
    count: u64,
}

impl<'a> KeyedInsert<'a> {
    pub fn new(
        engine: &'a Arc<Engine>,
        snapshot: &'a Snapshot,
        table: &Arc<TableDef>,
        on_conflict: &'a OnConflict,
    ) -> Result<Self> {
        // An update copies the existing row, so it must know all of its columns.
        if matches!(on_conflict, OnConflict::Update(_))
            && !snapshot.table(table.id)?.def.part_columns().eq(table.part_columns())
        {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("table {} was altered meanwhile; run the statement again", table.name),
            ));
        }
        let (stager, remover) = (Stager::new(engine, snapshot, table)?, Remover::new(engine, snapshot, table)?);
        Ok(Self {
            engine,
            snapshot,
            append: stager.nothing(),
            stager,
            on_conflict,
            remover,
            removes_own_rows: false,
            count: 0,
        })
    }

    /// Stages `first` and the chunks after it. Also gives the number of rows inserted or updated.
    pub async fn run(mut self, first: Option<Chunk>, use_log: bool) -> Result<(Box<Change>, u64)> {
        let (use_log, mut next) = (use_log && first.as_ref().is_none_or(Chunk::is_last), first);
        while let Some(mut chunk) = next {
            let reading = chunk.rest.take().map(|rest| SpawnedTask::spawn(rest.next()));
            let rows = self.settle(&chunk.rows, &chunk.keys).await?;
            self.count += rows.num_rows() as u64;
            let share = rows.num_rows().div_ceil(self.engine.parallelism).max(MIN_ROWS_PER_WORKER);
            let input = |start| stream::iter([Ok(rows.slice(start, share.min(rows.num_rows() - start)))]).boxed();
            self.stager
                .stage((0..rows.num_rows()).step_by(share).map(input).collect(), use_log, &mut self.append)
                .await?;
            drop((rows, chunk));
            next = if let Some(reading) = reading { reading.await?? } else { None };
        }
        let keys = Keys::UniqueAt(self.snapshot.table(self.append.table)?.stamp(None));
        let mut change = Change::new(self.append, self.remover.finish().await?, keys);
        change.removes_own_rows = self.removes_own_rows;
        Ok((change, self.count))
    }

    /// The rows to add for a chunk. The rows that they replace go to the remover.
    async fn settle(&mut self, rows: &RecordBatch, keys: &KeySet) -> Result<RecordBatch> {
        let (def, table) = (Arc::clone(&self.stager.table), self.snapshot.table(self.append.table)?);
        let wanted = match self.on_conflict {
            OnConflict::Update(_) => Projection::whole(&def),
            _ => Projection::of(&def, &def.primary_key)?,
        };
        let dead = [&table.dead, self.remover.removed()];
        let old = find_by_key(&def, table.parts.iter().cloned().collect(), &dead, keys, &wanted).await?;
        let own = find_by_key(&def, self.append.parts.clone(), &dead, keys, &wanted).await?;
        let repeats = || keys.repeats().iter().map(|(row, _)| *row).chain(own.keys.iter().copied());
        let Some(first_taken) = repeats().chain(old.keys.iter().copied()).min() else { return Ok(rows.clone()) };
        match self.on_conflict {
            OnConflict::Fail => Err(duplicate(ErrorKind::Invalid, &def, keys, first_taken)),
            OnConflict::DoNothing => {
                let mut is_new = vec![true; rows.num_rows()];
                repeats().chain(old.keys.iter().copied()).for_each(|row| is_new[row] = false);
                Ok(filter_record_batch(rows, &BooleanArray::from(is_new))?)
            }
            OnConflict::Update(update) => {
                if let Some(row) = repeats().next().filter(|_| !update.takes_repeats) {
                    refuse!(
                        "ON CONFLICT DO UPDATE can't affect a row a second time, and this INSERT has the key {} more than once; COPY and append apply such rows in order",
                        describe_key(&def, keys.columns(), row)
                    );
                }
                self.removes_own_rows |= !own.keys.is_empty();
                let found = Found {
                    rows: concat_batches(&wanted.schema, [&old.rows, &own.rows])?,
                    keys: [old.keys, own.keys].concat(),
                };
                let upserted = update.apply(rows, keys, &found).await?;
                self.remover.remove(filter_record_batch(&found.rows, &upserted.replaced)?).await?;
                self.count_superseded(&concat_batches(&def.schema, &upserted.superseded)?).await?;
                Ok(concat_batches(&def.schema, &upserted.rows)?)
            }
        }
    }

    /// An `APPEND_ONLY` view counts every version of a row, even one that the table never holds.
    async fn count_superseded(&mut self, rows: &RecordBatch) -> Result<()> {
        self.count += rows.num_rows() as u64;
        for (view, runs) in &mut self.append.runs {
            if rows.num_rows() > 0 && self.snapshot.view(*view)?.def.append_only {
                let part = |(segment, rows)| Piece::in_memory(Place { partition: 0, segment }, Role::PART, rows);
                let parts = split_by_segment(&self.stager.table, self.stager.numbered(rows)?)?
                    .into_iter()
                    .map(part)
                    .collect_vec();
                runs.extend(
                    self.engine
                        .runs_of(
                            &self.engine.views.get(self.snapshot, *view)?.feed,
                            &parts,
                            &DeadRows::default(),
                            Intake::Add,
                        )
                        .await?,
                );
            }
        }
        Ok(())
    }
}
