//! The insert, update and delete that every way in shares.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};

use super::change::{Change, Keys};
use super::commit::Step;
use super::keyed::{Chunker, KeyedInsert};
use super::remove::{Removal, Remover};
use super::stage::Stager;
use super::{Engine, Job, OnConflict, Transaction};
use crate::arrays::retype_batch;
use crate::catalog::TableDef;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::{Batches, Timeout, all_of};
use crate::load::{Reading, Slice};
use crate::storage::{Edit, RowSet, Snapshot, row_ids};
use crate::table::Conform;

/// The table that a statement changes. A timeout never covers the commit: once that has begun,
/// only its outcome is a true answer.
#[derive(Clone)]
pub struct Destination {
    pub engine: Arc<Engine>,
    pub table: Arc<TableDef>,
    /// Without one, the statement commits by itself.
    pub transaction: Option<Arc<Transaction>>,
}

impl Destination {
    pub(super) fn snapshot(&self) -> Arc<Snapshot> {
        self.engine.snapshot(self.transaction.as_deref())
    }

    /// A transaction's rows go to the log in one record, so only so many may wait in memory.
    fn may_use_log(&self) -> bool {
        self.transaction.as_ref().is_none_or(|transaction| {
            transaction.bytes_in_memory() < self.engine.storage.files().memory().checkpoint_bytes()
        })
    }

    /// Inserts streams of the table's schema, and returns how many rows that added or updated. With a
    /// writer and sequence number that the table has already seen, it does nothing.
    pub fn insert<'a>(
        &'a self,
        inputs: Vec<Batches>,
        on_conflict: &'a OnConflict,
        sequence: Option<(String, u64)>,
        timeout: Timeout,
    ) -> BoxFuture<'a, Result<u64>> {
        Box::pin(async move {
            self.engine.storage.check_writable()?;
            let is_repeat = || {
                let latest = |writer| self.snapshot().table(self.table.id).ok()?.writers.get(writer).copied();
                sequence.as_ref().is_some_and(|(writer, number)| latest(writer).is_some_and(|latest| latest >= *number))
            };
            if is_repeat() {
                return Ok(0);
            }
            let (mut _updating, mut turn) = (None, None);
            let stage = async {
                if self.table.primary_key.is_empty() {
                    let stager = Stager::new(&self.engine, &self.snapshot(), &self.table)?;
                    let mut append = stager.nothing();
                    stager.stage(inputs, self.may_use_log(), &mut append).await?;
                    let rows = append.parts.iter().map(|part| part.rows).sum();
                    return Ok((Change::new(append, Removal::default(), Keys::NotNew), rows));
                }
                let first =
                    Chunker::new(&self.engine, inputs, self.table.positions(&self.table.primary_key)).next().await?;
                if self.transaction.is_none() && matches!(on_conflict, OnConflict::Update(_)) {
                    _updating = Some(self.engine.updaters.alone(self.table.id).await);
                }
                // With all its rows at hand, it can look them up in turn, and so never meets a conflict.
                if self.transaction.is_none() && first.as_ref().is_some_and(|chunk| chunk.is_last()) {
                    turn = Some(self.engine.turns.alone(self.table.id).await);
                }
                KeyedInsert::new(&self.engine, &self.snapshot(), &self.table, on_conflict)?
                    .run(first, self.may_use_log())
                    .await
            };
            let outcome = match timeout.limit(stage).await {
                Ok((change, rows)) => {
                    let noted = sequence.clone().map(|(writer, number)| {
                        Step::Action(Edit::Sequence { table: self.table.id, writer, number }.into())
                    });
                    let steps = noted.into_iter().chain((!change.is_empty()).then_some(Step::Change(change))).collect();
                    match turn {
                        Some(_turn) => self.engine.commit_in_turn(steps).await.map(|()| rows),
                        None => self.engine.submit_steps(self.transaction.as_deref(), steps).await.map(|()| rows),
                    }
                }
                Err(error) => Err(error),
            };
            match outcome {
                // Its twin came first, and took the sequence number and perhaps the keys.
                Err(error) if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Invalid) && is_repeat() => Ok(0),
                outcome => outcome,
            }
        })
    }

    /// Has workers load the slices, if it is a job for them, and returns how many rows they had.
    pub async fn load_elsewhere(&self, slices: &[Slice], reading: &Reading, timeout: Timeout) -> Result<Option<u64>> {
        let (snapshot, job) = (self.snapshot(), Job::Load { table: &self.table, slices, reading });
        // Executors take the table from the snapshot, and the statement may know an older version.
        if snapshot.table(self.table.id)?.def.version != self.table.version {
            return Ok(None);
        }
        let Some(actions) = timeout.limit(self.engine.hand_over(&snapshot, job)).await? else { return Ok(None) };
        let append = Stager::new(&self.engine, &snapshot, &self.table)?.gather(&actions)?;
        let (rows, keys) = (
            append.parts.iter().map(|part| part.rows).sum(),
            if self.table.primary_key.is_empty() { Keys::NotNew } else { Keys::Unchecked },
        );
        reading.meter.advance(0, rows);
        let steps = Vec::from_iter((rows > 0).then(|| Step::Change(Change::new(append, Removal::default(), keys))));
        self.engine.submit_steps(self.transaction.as_deref(), steps).await.map(|()| Some(rows))
    }

    /// Updates or deletes rows, as [`super::Operation::Modify`] describes, and returns how many.
    pub(super) async fn modify(
        &self,
        read_from: &Snapshot,
        inputs: Vec<Batches>,
        assigned: &[usize],
        may_repeat: bool,
        timeout: Timeout,
    ) -> Result<u64> {
        self.engine.storage.check_writable()?;
        let (def, stager) = (&self.table, Stager::new(&self.engine, read_from, &self.table)?);
        let modifier = Arc::new(Modifier {
            part_schema: def.part_schema(),
            conform: Conform::by_position(def),
            assigned: assigned.to_vec(),
            removing: tokio::sync::Mutex::new((
                Some(Remover::new(&self.engine, read_from, def)?),
                may_repeat.then(RowSet::default),
            )),
        });
        let new_rows = |input: Batches| {
            let modifier = Arc::clone(&modifier);
            input.try_filter_map(move |batch| Arc::clone(&modifier).take(batch)).boxed()
        };
        let (new_rows, mut append) = (inputs.into_iter().map(new_rows), stager.nothing());
        let stage = async {
            if assigned.is_empty() {
                all_of(new_rows.map(|nothing| nothing.try_for_each(|_| std::future::ready(Ok(())))).collect()).await?;
            } else {
                stager.stage(new_rows.collect(), self.may_use_log(), &mut append).await?;
            }
            let remover = modifier.removing.lock().await.0.take();
            remover.ok_or_else(finished)?.finish().await
        };
        let removal = timeout.limit(stage).await?;
        let moves_keys = def.positions(&def.primary_key).iter().any(|key| assigned.contains(key));
        let (rows, change) =
            (removal.rows.len(), Change::new(append, removal, if moves_keys { Keys::Unchecked } else { Keys::NotNew }));
        self.engine
            .submit_steps(self.transaction.as_deref(), Vec::from_iter((rows > 0).then_some(Step::Change(change))))
            .await
            .map(|()| rows)
    }
}

fn finished() -> Error {
    Error::internal("rows arrived after their statement had ended")
}

/// Shared by the streams of one `UPDATE` or `DELETE`.
struct Modifier {
    part_schema: arrow::datatypes::SchemaRef,
    conform: Conform,
    assigned: Vec<usize>,
    /// With the ids seen so far, if a row may come twice.
    removing: tokio::sync::Mutex<(Option<Remover>, Option<RowSet>)>,
}

impl Modifier {
    /// Removes a batch's rows, and gives their new versions, if they have any.
    async fn take(self: Arc<Self>, mut batch: RecordBatch) -> Result<Option<RecordBatch>> {
        let width = self.part_schema.fields().len();
        let old_rows =
            |batch: &RecordBatch| retype_batch(&batch.project(&Vec::from_iter(0..width))?, &self.part_schema);
        let (remover, seen) = &mut *self.removing.lock().await;
        if let Some(seen) = seen {
            let is_first = |id: &u64| Some((!seen.contains(*id)).then(|| seen.insert(&[*id])).is_some());
            batch = filter_record_batch(
                &batch,
                &row_ids(&old_rows(&batch)?).iter().map(is_first).collect::<BooleanArray>(),
            )?;
        }
        let old = old_rows(&batch)?;
        let mut columns = old.columns()[..width - 1].to_vec();
        remover.as_mut().ok_or_else(finished)?.remove(old).await?;
        self.assigned
            .iter()
            .zip(&batch.columns()[width..])
            .for_each(|(position, values)| columns[*position] = Arc::clone(values));
        (!self.assigned.is_empty()).then(|| self.conform.apply_columns(columns)).transpose()
    }
}
