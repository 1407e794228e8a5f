//! Turning a stream of rows into one view's runs, within a memory budget.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::execution::memory_pool::MemoryReservation;

use super::aggregation::{Aggregation, Intake};
use super::{Feed, RunReader};
use crate::arrays::{batch_bytes, compact_batch};
use crate::error::{Error, ErrorKind, Result};
use crate::storage::{Files, Piece, PieceWriter, Pieces, Place, Role, by_place};

/// After this many spills, their runs are merged. A read holds a block of every run, so a huge load must not leave thousands.
const SPILLS_PER_MERGE: usize = 32;

pub struct RunBuilder {
    files: Arc<Files>,
    spills: usize,
    merged: Pieces,
    feed: Arc<Feed>,
    intake: Intake,
    segments: BTreeMap<u16, Aggregation>,
    /// The sum of the segments' sizes.
    held: usize,
    writer: PieceWriter,
    budget: usize,
    memory: MemoryReservation,
}

impl RunBuilder {
    /// `builders` is how many share the statement's budget.
    pub fn new(files: &Arc<Files>, feed: Arc<Feed>, intake: Intake, builders: usize) -> Self {
        Self {
            writer: PieceWriter::new(files, Role::Run, &feed.layout.schema),
            budget: files.memory().aggregation_bytes() / builders.max(1),
            memory: files.memory().reserve("Runfold partial aggregates"),
            segments: BTreeMap::new(),
            held: 0,
            files: Arc::clone(files),
            spills: 0,
            merged: Vec::new(),
            feed,
            intake,
        }
    }

    fn blame(feed: &Feed, error: Error) -> Error {
        error.within(format!("view {}", feed.name))
    }

    /// Adds rows that have a part's columns.
    pub async fn push_rows(&mut self, segment: u16, rows: &RecordBatch) -> Result<()> {
        self.push_input(segment, self.feed.input.apply(rows)?).await
    }

    /// Adds rows that have just the view's input columns.
    pub async fn push_input(&mut self, segment: u16, input: RecordBatch) -> Result<()> {
        self.feed.meter.iter().for_each(|meter| meter.advance_rows(input.num_rows()));
        let (before, aggregation) = match self.segments.entry(segment) {
            Entry::Occupied(entry) => (entry.get().size(), entry.into_mut()),
            Entry::Vacant(entry) => (0, entry.insert(Aggregation::new(&self.feed)?)),
        };
        aggregation.push(&self.feed, input, self.intake).map_err(|error| Self::blame(&self.feed, error))?;
        self.held = self.held + aggregation.size() - before;
        // Sorting the groups into a run takes about as much again.
        if 2 * self.held > self.budget || self.memory.try_resize(2 * self.held).is_err() {
            self.flush(0).await?;
            self.spills += 1;
            if self.spills.is_multiple_of(SPILLS_PER_MERGE) {
                Box::pin(self.merge_spills()).await?;
            }
        }
        Ok(())
    }

    async fn take_written(&mut self) -> Result<Pieces> {
        std::mem::replace(&mut self.writer, PieceWriter::new(&self.files, Role::Run, &self.feed.layout.schema))
            .finish()
            .await
    }

    async fn merge_spills(&mut self) -> Result<()> {
        let spilled = self.take_written().await?;
        let merge = async {
            for runs in by_place(&spilled) {
                self.writer
                    .write_piece(
                        runs[0].place,
                        RunReader::whole(&self.feed.layout).merge(&runs, Role::Run, self.memory.new_empty())?,
                    )
                    .await?;
            }
            Ok::<_, Error>(())
        };
        let (outcome, merged) = (merge.await, self.take_written().await?);
        match outcome {
            Ok(()) => self.merged.extend(merged),
            // A group too large to merge is an error for those who read it, not for the insert.
            Err(error) if error.kind() == ErrorKind::Limit => self.merged.extend(spilled),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Ends a run in each segment. Those that fit in `log_bytes` are returned rather than written.
    async fn flush(&mut self, mut log_bytes: usize) -> Result<Pieces> {
        let mut in_memory = Vec::new();
        while let Some((segment, aggregation)) = self.segments.pop_first() {
            let Some(run) = aggregation.into_run(&self.feed).map_err(|error| Self::blame(&self.feed, error))? else {
                continue;
            };
            let place = if self.intake == Intake::Expire { Place::history(segment) } else { Place::totals(segment) };
            if batch_bytes(&run) < log_bytes {
                log_bytes -= batch_bytes(&run);
                in_memory.push(Piece::in_memory(place, Role::Run, compact_batch(&run)?));
            } else {
                self.writer.write(place, &run).await?;
                self.writer.seal(place).await?;
            }
        }
        self.held = 0;
        self.memory.free();
        Ok(in_memory)
    }

    /// The runs. Up to `log_bytes` of them stay in memory, to go in the commit's log record.
    pub async fn finish(mut self, log_bytes: usize) -> Result<Pieces> {
        let mut runs = self.flush(log_bytes).await?;
        runs.extend(self.merged.into_iter().chain(self.writer.finish().await?));
        Ok(runs)
    }
}
