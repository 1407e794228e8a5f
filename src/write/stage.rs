//! Turning input streams into a table's new parts and its views' new runs.
//!
//! A small input is aggregated on the spot and travels in the log. A large one is handed, through
//! bounded channels, to one worker that writes parts and others that aggregate beside it.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt64Array};
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use super::Engine;
use crate::arrays::{batch_bytes, compact_batch};
use crate::catalog::{Id, TableDef};
use crate::error::Result;
use crate::exec::{BATCH_ROWS, Batches, all_of, cut};
use crate::storage::{Action, Append, PerView, Piece, PieceWriter, Place, Role, Snapshot};
use crate::table::{Admission, split_by_partition, split_by_segment};
use crate::tasks::share_woken;
use crate::view::{CompiledView, Intake, LOG_RUN_BYTES, RunBuilder};

/// An insert of up to this much goes in the log instead of in files.
const LOG_ROW_BYTES: usize = 1 << 20;
const CHANNEL_BATCHES: usize = 8;
/// Batches are joined up to about this size before they are divided among segments.
const GATHER_BYTES: usize = 2 << 20;

pub(super) type Builders = Vec<(Id, RunBuilder)>;

/// Stages one statement's rows, for the views that their table has in the statement's snapshot.
pub(super) struct Stager {
    engine: Arc<Engine>,
    /// As the statement knows it.
    pub table: Arc<TableDef>,
    part_schema: SchemaRef,
    views: Vec<(Id, Arc<CompiledView>)>,
    admission: Admission,
}

impl Stager {
    pub fn new(engine: &Arc<Engine>, snapshot: &Snapshot, table: &Arc<TableDef>) -> Result<Arc<Self>> {
        let stored = snapshot.table(table.id)?;
        Ok(Arc::new(Self {
            engine: Arc::clone(engine),
            table: Arc::clone(table),
            part_schema: table.part_schema(),
            views: stored.views.iter().map(|&id| Ok((id, engine.views.get(snapshot, id)?))).collect::<Result<_>>()?,
            admission: Admission::new(stored),
        }))
    }

    pub fn nothing(&self) -> Append {
        let runs = self.views.iter().map(|(id, _)| (*id, Vec::new())).collect();
        Append { table: self.table.id, next_column: self.table.next_column, parts: Vec::new(), runs }
    }

    /// Adds `inputs`, whose batches have the table's schema, to `staged`. Without `use_log`, everything goes to files.
    pub async fn stage(self: &Arc<Self>, inputs: Vec<Batches>, use_log: bool, staged: &mut Append) -> Result<()> {
        let (files, input_count) = (self.engine.storage.files(), inputs.len().max(1));
        let mut jobs = inputs.into_iter().map(|input| {
            let builder = |(id, view): &(Id, Arc<CompiledView>)| {
                (*id, RunBuilder::new(files, Arc::clone(&view.feed), Intake::Add, input_count * self.views.len()))
            };
            let job = Job {
                stager: Arc::clone(self),
                builders: self.views.iter().map(builder).collect(),
                view_workers: (self.engine.parallelism / input_count).max(1),
            };
            job.run(input, if use_log { LOG_ROW_BYTES / input_count } else { 0 })
        });
        let results = match (input_count, jobs.next()) {
            (1, Some(only)) => vec![only.await?],
            (_, first) => all_of(first.into_iter().chain(jobs).collect()).await?,
        };
        results.into_iter().flatten().for_each(|(relation, pieces)| staged.add(relation, pieces));
        Ok(())
    }

    /// The rows with the part schema, and so with ids.
    pub fn numbered(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let ids = Arc::new(UInt64Array::from_iter_values(self.engine.new_row_ids(rows.num_rows() as u64)));
        Ok(RecordBatch::try_new(Arc::clone(&self.part_schema), [rows.columns(), &[ids]].concat())?)
    }

    /// What workers have staged, as one append. Each knew only of its own partitions.
    pub fn gather(&self, actions: &[Action]) -> Result<Append> {
        let mut append = self.nothing();
        append.absorb(actions);
        append.parts.iter().try_for_each(|part| self.admission.check(part.place.partition)).map(|()| append)
    }

    fn placed(&self, segment: u16, rows: RecordBatch) -> Result<Vec<(Place, RecordBatch)>> {
        let admit = |(partition, rows)| self.admission.check(partition).map(|()| (Place { partition, segment }, rows));
        split_by_partition(&self.table, rows)?.into_iter().map(admit).collect()
    }
}

impl Engine {
    /// Stages rows for another process to commit.
    pub async fn stage_in_files(
        self: &Arc<Self>,
        snapshot: &Snapshot,
        table: &Arc<TableDef>,
        inputs: Vec<Batches>,
    ) -> Result<Append> {
        let stager = Stager::new(self, snapshot, table)?;
        let mut append = stager.nothing();
        stager.stage(inputs, false, &mut append).await.map(|()| append)
    }
}

/// New pieces, each list with its table or view.
type Staged = PerView;

/// The staging of one input stream.
struct Job {
    stager: Arc<Stager>,
    builders: Builders,
    view_workers: usize,
}

impl Job {
    async fn run(self, mut input: Batches, log_bytes: usize) -> Result<Staged> {
        let (mut head, mut bytes) = (Vec::new(), 0);
        while bytes <= log_bytes {
            let Some(batch) = input.try_next().await? else { return self.run_small(&head).await };
            bytes += batch_bytes(&batch);
            head.extend((batch.num_rows() > 0).then_some(batch));
        }
        self.run_large(stream::iter(head).map(Ok).chain(input).boxed(), LOG_RUN_BYTES.min(log_bytes)).await
    }

    async fn run_small(mut self, batches: &[RecordBatch]) -> Result<Staged> {
        if batches.is_empty() {
            return Ok(Vec::new());
        }
        let (table, mut parts) = (&self.stager.table, Vec::new());
        for (segment, rows) in split_by_segment(table, concat_batches(&table.schema, batches)?)? {
            let rows = self.stager.numbered(&rows)?;
            push(&mut self.builders, segment, &rows).await?;
            for (place, rows) in self.stager.placed(segment, rows)? {
                parts.push(Piece::in_memory(place, Role::PART, compact_batch(&rows)?));
            }
        }
        let mut staged = finish(self.builders, LOG_ROW_BYTES).await?;
        staged.push((table.id, parts));
        Ok(staged)
    }

    async fn run_large(self, input: Batches, log_bytes: usize) -> Result<Staged> {
        // Cut, so that budgets are checked often and workers overlap.
        let mut input = input.map_ok(|batch| stream::iter(cut(batch, BATCH_ROWS).map(Ok))).try_flatten().boxed().fuse();
        let Self { stager, mut builders, view_workers } = self;
        let (sender, mut receiver) = mpsc::channel::<(u16, RecordBatch)>(CHANNEL_BATCHES);
        let (placer, mut senders) = (Arc::clone(&stager), vec![sender]);
        let write_parts = async move {
            let mut parts = PieceWriter::new(placer.engine.storage.files(), Role::PART, &placer.part_schema);
            while let Some((segment, rows)) = receive(&mut receiver).await {
                for (place, rows) in placer.placed(segment, rows)? {
                    parts.write(place, &rows).await?;
                }
            }
            Ok(vec![(placer.table.id, parts.finish().await?)])
        };
        let mut workers: Vec<futures::future::BoxFuture<Result<Staged>>> = vec![Box::pin(write_parts)];
        let views_each = builders.len().div_ceil(view_workers);
        while !builders.is_empty() {
            let mut own = builders.split_off(builders.len().saturating_sub(views_each));
            let (sender, mut receiver) = mpsc::channel(CHANNEL_BATCHES);
            senders.push(sender);
            workers.push(Box::pin(async move {
                while let Some((segment, rows)) = receive(&mut receiver).await {
                    push(&mut own, segment, &rows).await?;
                }
                finish(own, log_bytes).await
            }));
        }
        workers.push(Box::pin(async move {
            // Each segment should get about a batch's worth.
            let enough = BATCH_ROWS * usize::from(stager.table.segments - 1);
            while let Some(batch) = gathered(&mut input, enough).await? {
                for (segment, rows) in split_by_segment(&stager.table, batch)? {
                    let rows = (segment, stager.numbered(&rows)?);
                    for sender in &senders {
                        if sender.send(rows.clone()).await.is_err() {
                            // That worker has failed, and its error is the one to report.
                            return Ok(Vec::new());
                        }
                    }
                    share_woken();
                }
            }
            Ok(Vec::new())
        }));
        Ok(all_of(workers).await?.concat())
    }
}

/// The next batches as one: enough to have more than `rows`, unless they get large or end first.
async fn gathered(input: &mut stream::Fuse<Batches>, rows: usize) -> Result<Option<RecordBatch>> {
    let (mut batches, mut held_rows, mut held_bytes) = (Vec::new(), 0, 0);
    while let Some(batch) = input.try_next().await? {
        held_rows += batch.num_rows();
        held_bytes += if held_rows > rows { 0 } else { batch_bytes(&batch) };
        batches.push(batch);
        if held_rows > rows || held_bytes >= GATHER_BYTES {
            break;
        }
    }
    Ok(batches.first().map(|first| concat_batches(first.schema_ref(), &batches)).transpose()?)
}

async fn receive<T>(receiver: &mut mpsc::Receiver<T>) -> Option<T> {
    receiver.recv().await.inspect(|_| share_woken())
}

pub(super) async fn push(builders: &mut Builders, segment: u16, rows: &RecordBatch) -> Result<()> {
    for (_, builder) in builders {
        builder.push_rows(segment, rows).await?;
    }
    Ok(())
}

pub(super) async fn finish(builders: Builders, log_bytes: usize) -> Result<Staged> {
    futures::future::try_join_all(
        builders.into_iter().map(|(view, builder)| async move { Ok((view, builder.finish(log_bytes).await?)) }),
    )
    .await
}
