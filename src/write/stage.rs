//! Turning input streams into a table's new parts and its views' new runs.
//!
//! A small input is aggregated on the spot and travels in the log. A large one is handed, through
//! bounded channels, to one worker that writes parts and others that aggregate beside it.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use datafusion::common::runtime::JoinSet;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use super::Engine;
use crate::arrays::{batch_bytes, compact_batch};
use crate::catalog::{Id, TableDef};
use crate::error::Result;
use crate::exec::Batches;
use crate::storage::{Append, Content, Piece, PieceWriter, Snapshot};
use crate::table::split_by_segment;
use crate::view::RunBuilder;

/// An insert of up to this much goes in the log instead of in files.
const LOG_ROW_BYTES: usize = 1 << 20;
/// So do a view's runs, up to this much from each input.
pub(super) const LOG_RUN_BYTES: usize = 1 << 18;
/// Larger batches are cut, so that budgets are checked often and workers overlap.
const BATCH_ROWS: usize = 8192;
const CHANNEL_BATCHES: usize = 8;

type Builders = Vec<(Id, RunBuilder)>;

/// Stages `inputs`, whose batches have the table's schema, for the views that it has in `snapshot`.
/// Without `use_log`, everything goes to files.
pub async fn stage(
    engine: &Engine,
    snapshot: &Snapshot,
    table: Id,
    inputs: Vec<Batches>,
    use_log: bool,
) -> Result<Append> {
    let (table, files, input_count) = (snapshot.table(table)?, engine.storage.files(), inputs.len().max(1));
    let views = table.views.iter().map(|&id| Ok((id, engine.views.get(snapshot, id)?))).collect::<Result<Vec<_>>>()?;
    let mut jobs = inputs.into_iter().map(|input| {
        let builder = |(id, view): &(Id, _)| (*id, RunBuilder::new(files, Arc::clone(view), input_count * views.len()));
        let job = Job {
            table: Arc::clone(&table.def),
            parts: PieceWriter::new(files, Content::Parts, &table.def.schema),
            builders: views.iter().map(builder).collect(),
            view_workers: (engine.parallelism / input_count).max(1),
        };
        job.run(input, if use_log { LOG_ROW_BYTES / input_count } else { 0 })
    });
    let mut staged = Append {
        table: table.def.id,
        parts: Vec::new(),
        runs: views.iter().map(|(id, _)| (*id, Vec::new())).collect(),
    };
    let results = match (input_count, jobs.next()) {
        (1, Some(only)) => vec![only.await?],
        (_, first) => all_of(first.into_iter().chain(jobs).collect()).await?,
    };
    for result in results.into_iter().flatten() {
        match staged.runs.iter_mut().find(|(view, _)| *view == result.0) {
            Some((_, runs)) => runs.extend(result.1),
            None => staged.parts.extend(result.1),
        }
    }
    Ok(staged)
}

/// Runs each job as a task and returns their results in order. The first failure cancels the rest.
pub(super) async fn all_of<T: Send + 'static>(
    jobs: Vec<impl Future<Output = Result<T>> + Send + 'static>,
) -> Result<Vec<T>> {
    let (mut tasks, mut results) = (JoinSet::new(), Vec::new());
    for (at, job) in jobs.into_iter().enumerate() {
        tasks.spawn(async move { job.await.map(|result| (at, result)) });
    }
    while let Some(result) = tasks.join_next().await {
        results.push(result??);
    }
    results.sort_by_key(|(at, _)| *at);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

/// New pieces, each list with its table or view.
type Staged = Vec<(Id, crate::storage::Pieces)>;

/// The staging of one input stream.
struct Job {
    table: Arc<TableDef>,
    parts: PieceWriter,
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
        let mut parts = Vec::new();
        for (segment, rows) in split_by_segment(&self.table, concat_batches(&self.table.schema, batches)?)? {
            push(&mut self.builders, segment, &rows).await?;
            parts.push(Piece::in_memory(segment, compact_batch(&rows)?));
        }
        let mut staged = finish(self.builders, LOG_ROW_BYTES).await?;
        staged.push((self.table.id, parts));
        Ok(staged)
    }

    async fn run_large(self, mut input: Batches, log_bytes: usize) -> Result<Staged> {
        let Self { table, mut parts, mut builders, view_workers } = self;
        let (sender, mut receiver) = mpsc::channel::<(u16, RecordBatch)>(CHANNEL_BATCHES);
        let (table_id, mut senders) = (table.id, vec![sender]);
        let write_parts = async move {
            while let Some((segment, rows)) = receiver.recv().await {
                parts.write(segment, &rows).await?;
            }
            Ok(vec![(table_id, parts.finish().await?)])
        };
        let mut workers: Vec<futures::future::BoxFuture<Result<Staged>>> = vec![Box::pin(write_parts)];
        let views_each = builders.len().div_ceil(view_workers);
        while !builders.is_empty() {
            let mut own = builders.split_off(builders.len().saturating_sub(views_each));
            let (sender, mut receiver) = mpsc::channel(CHANNEL_BATCHES);
            senders.push(sender);
            workers.push(Box::pin(async move {
                while let Some((segment, rows)) = receiver.recv().await {
                    push(&mut own, segment, &rows).await?;
                }
                finish(own, log_bytes).await
            }));
        }
        workers.push(Box::pin(async move {
            while let Some(batch) = input.try_next().await? {
                for start in (0..batch.num_rows()).step_by(BATCH_ROWS) {
                    for rows in split_by_segment(&table, batch.slice(start, BATCH_ROWS.min(batch.num_rows() - start)))?
                    {
                        for sender in &senders {
                            if sender.send(rows.clone()).await.is_err() {
                                // That worker has failed, and its error is the one to report.
                                return Ok(Vec::new());
                            }
                        }
                    }
                }
            }
            Ok(Vec::new())
        }));
        Ok(all_of(workers).await?.concat())
    }
}

async fn push(builders: &mut Builders, segment: u16, rows: &RecordBatch) -> Result<()> {
    for (_, builder) in builders {
        builder.push_rows(segment, rows).await?;
    }
    Ok(())
}

async fn finish(builders: Builders, log_bytes: usize) -> Result<Staged> {
    futures::future::try_join_all(
        builders.into_iter().map(|(view, builder)| async move { Ok((view, builder.finish(log_bytes).await?)) }),
    )
    .await
}
