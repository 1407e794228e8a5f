//! Carrying out merges: of runs or parts, within memory, from memory to files, or between files.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{concat_batches, filter, filter_record_batch};
use arrow::datatypes::UInt64Type;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::{FutureExt, StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::sort::sorted;
use crate::arrays::{compact_batch, nullable, retype_batch};
use crate::error::{Error, Result};
use crate::exec::{BATCH_ROWS, Batches};
use crate::memory::Memory;
use crate::progress::Meter;
use crate::storage::{Action, DeadRows, Piece, PieceWriter, Pieces, Relation, Role, Snapshot, Table, row_ids};
use crate::table::{Projection, read_parts};
use crate::view::RunReader;
use crate::write::{Engine, Job};

/// Why pieces are merged, which decides where the result goes and how much work it gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    InMemory,
    Checkpoint,
    Compaction,
    Smallest,
}

/// Like [`merge_here`], on a cluster's executors if there are any and the files are large.
pub async fn merge_sets(
    engine: &Engine,
    snapshot: &Snapshot,
    relation: &Relation,
    sets: Vec<Pieces>,
    purpose: Purpose,
    meter: &Meter,
) -> Result<Vec<Action>> {
    if matches!(purpose, Purpose::Compaction | Purpose::Smallest) {
        let job = Job::Merge { relation: relation.id(), sets: &sets, smallest: purpose == Purpose::Smallest };
        match engine.hand_over(snapshot, job).await {
            Ok(Some(actions)) => return Ok(actions),
            Ok(None) => {}
            // Queries slow down unless runs are merged, whatever has become of the cluster.
            Err(error) => tracing::warn!("merging {} here: {error}", relation.name()),
        }
    }
    merge_here(engine, snapshot, relation, sets, purpose, meter).await
}

/// Merges each set into one piece, or none if nothing is left of it.
pub async fn merge_here(
    engine: &Engine,
    snapshot: &Snapshot,
    relation: &Relation,
    sets: Vec<Pieces>,
    purpose: Purpose,
    meter: &Meter,
) -> Result<Vec<Action>> {
    let memory = match purpose {
        Purpose::Checkpoint => Memory::unlimited("Runfold checkpoint"),
        _ => engine.storage.files().memory().reserve("Runfold compaction"),
    };
    let merge = Merge { engine, snapshot, relation, purpose, memory, purged: Arc::default() };
    // A registered aggregate may panic. That is a failure to show and retry like any other.
    let merging = AssertUnwindSafe(merge.run(sets, meter).boxed()).catch_unwind();
    merging.await.unwrap_or_else(|_| Err(Error::internal(format!("merging {} panicked", relation.name()))))
}

struct Merge<'a> {
    engine: &'a Engine,
    snapshot: &'a Snapshot,
    relation: &'a Relation,
    purpose: Purpose,
    memory: MemoryReservation,
    purged: Arc<Mutex<DeadRows>>,
}

impl Merge<'_> {
    async fn run(self, sets: Vec<Pieces>, meter: &Meter) -> Result<Vec<Action>> {
        let (id, files) = (self.relation.id(), self.engine.storage.files());
        let (kind, schema) = match self.relation {
            Relation::Table(table) => (Role::PART, table.def.part_schema()),
            _ => (Role::Run, Arc::clone(&self.engine.views.get(self.snapshot, id)?.layout.schema)),
        };
        let mut writer = PieceWriter::new(files, kind, &schema)
            .charged_to(self.memory.new_empty())
            .smallest(self.purpose == Purpose::Smallest);
        let (mut added, mut has_result) = (Vec::new(), Vec::new());
        for set in &sets {
            let (role, merged) =
                if let Relation::Table(table) = self.relation { self.parts(table, set)? } else { self.runs(set)? };
            if self.purpose == Purpose::InMemory {
                let batch = concat_batches(&schema, &merged.try_collect::<Vec<RecordBatch>>().await?)?;
                added.extend((batch.num_rows() > 0).then_some(Piece::in_memory(
                    set[0].place,
                    role,
                    compact_batch(&batch)?,
                )));
                has_result.push(batch.num_rows() > 0);
            } else {
                writer.set_role(role);
                let merged = merged.inspect_ok(|batch| meter.advance_rows(batch.num_rows()));
                has_result.push(writer.write_piece(set[0].place, merged).await? > 0);
            }
        }
        added.extend(writer.finish().await?);
        let replace = |sets: &[Pieces], added: Pieces| Action::Replace {
            relation: id,
            removed: sets.iter().flatten().map(|piece| piece.id).collect(),
            added,
            purged: self.purged.lock().clone(),
        };
        if kind.is_part() {
            return Ok(vec![replace(&sets, added)]);
        }
        // Each run must take the place of its own set.
        let mut added = added.into_iter();
        Ok(sets
            .chunks(1)
            .zip(has_result)
            .map(|(set, has_result)| replace(set, added.by_ref().take(has_result.into()).collect()))
            .collect())
    }

    fn runs(&self, set: &Pieces) -> Result<(Role, Batches)> {
        let (stored, view) =
            (self.snapshot.view(self.relation.id())?, self.engine.views.get(self.snapshot, self.relation.id())?);
        // A view that is being filled has yet to get its oldest runs.
        let oldest = stored
            .runs
            .iter()
            .find(|run| run.place == set[0].place)
            .filter(|_| self.snapshot.is_published(self.relation));
        let revises_older =
            oldest.is_none_or(|oldest| oldest.id != set[0].id) && set.iter().any(|run| run.role == Role::Revision);
        let role = if revises_older { Role::Revision } else { Role::Run };
        let reader = RunReader::whole(&view.layout).passing(view.within_horizon(stored.horizon)?);
        Ok((role, reader.merge(set, role, self.memory.new_empty())?))
    }

    fn parts(&self, table: &Table, set: &Pieces) -> Result<(Role, Batches)> {
        let (dead, purged) = (table.dead.clone(), Arc::clone(&self.purged));
        let purge = move |(place, rows): (_, RecordBatch)| {
            let Some(is_dead) = dead.at(place).map(|dead| dead.contains_each(row_ids(&rows))) else {
                return Ok::<_, Error>(rows);
            };
            let gone = filter(rows.column(rows.num_columns() - 1), &is_dead.clone().into())?;
            purged.lock().edit(place, |ids| ids.insert(gone.as_primitive::<UInt64Type>().values()));
            Ok(filter_record_batch(&rows, &(!&is_dead).into())?)
        };
        // A dead row may be from before a NOT NULL column was added.
        let (schema, stored) = (table.def.part_schema(), table.def.part_schema());
        let with_dead = Projection::new(&table.def, table.def.part_columns(), Arc::new(nullable(&schema)));
        let live = read_parts(set.clone(), &DeadRows::default(), with_dead, BATCH_ROWS)
            .map(move |rows| Ok(retype_batch(&purge(rows?)?, &stored)?))
            .boxed();
        if table.def.sort_key.is_empty() || matches!(self.purpose, Purpose::InMemory | Purpose::Checkpoint) {
            return Ok((Role::PART, live));
        }
        Ok((Role::SORTED_PART, sorted(self.engine, &table.def, schema, live, self.memory.new_empty())?))
    }
}
