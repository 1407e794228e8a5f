//! Bringing a view up to date with removed rows.
//!
//! Each touched group gets a row that replaces it. Where its states can't give that row, the group is
//! erased and computed again from its history and the table, in one pruned scan for many groups.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::TryStreamExt;

use super::Engine;
use super::change::{Change, runs_for};
use crate::arrays::{KeySet, batch_bytes, compact_batch};
use crate::catalog::Id;
use crate::error::Result;
use crate::storage::{Piece, PieceWriter, Pieces, Place, Role, Snapshot, Table, by_place, in_segment};
use crate::table::parts_within;
use crate::view::{CompiledView, GroupChange, Intake, LOG_RUN_BYTES, RunReader, is_among, states_of};

/// The runs that revise a view of `base` for a change, which leaves its table as `after`.
pub(super) async fn revise(engine: &Engine, base: &Snapshot, after: &Table, id: Id, change: &Change) -> Result<Pieces> {
    let (stored, view, mut revisions) = (base.view(id)?, engine.views.get(base, id)?, Vec::new());
    let (original, layout) = (base.original(stored)?, &view.layout);
    let reader = RunReader::whole(layout).passing(view.within_horizon(original.horizon)?);
    // Until it is filled, a view's states say nothing.
    let is_filled = base.is_published(base.relation(id)?);
    for retracted in by_place(runs_for(&change.removal.runs, id).into_iter().flatten()) {
        let segment = retracted[0].place.segment;
        let mut repair = Repair::new(engine, &view, after, segment, in_segment(original.history(), segment));
        let mut groups = reader.merge(&retracted, Role::Run, repair.memory.new_empty())?;
        while let Some(removed) = groups.try_next().await? {
            if !is_filled {
                repair.add(None, layout.keys_of(&removed)?).await?;
                continue;
            }
            let keys = Arc::new(KeySet::new(layout.key_columns(&removed), removed.num_rows())?);
            let before =
                states_of(layout, in_segment(stored.totals(), segment), &keys, repair.memory.new_empty()).await?;
            let added = in_segment(runs_for(&change.append.runs, id).into_iter().flatten(), segment);
            let added = states_of(layout, added, &keys, repair.memory.new_empty()).await?;
            let (revised, doubtful) = layout.revise(&GroupChange {
                removed: &removed,
                keys: &keys,
                before: &before,
                added: &added,
                removes_added_rows: change.removes_own_rows,
            })?;
            repair.add(Some(revised), doubtful).await?;
        }
        revisions.extend(repair.finish().await?);
    }
    Ok(revisions)
}

/// Collects one segment's revised groups, in key order, and recomputes the doubtful ones.
pub(super) struct Repair<'a> {
    engine: &'a Engine,
    view: &'a Arc<CompiledView>,
    table: &'a Table,
    segment: u16,
    history: Pieces,
    revised: Vec<RecordBatch>,
    doubtful: Vec<RecordBatch>,
    memory: MemoryReservation,
    runs: Pieces,
}

impl<'a> Repair<'a> {
    pub fn new(
        engine: &'a Engine,
        view: &'a Arc<CompiledView>,
        table: &'a Table,
        segment: u16,
        history: Pieces,
    ) -> Self {
        let memory = engine.storage.files().memory().reserve("Runfold view repair");
        Self {
            engine,
            view,
            table,
            segment,
            history,
            revised: Vec::new(),
            doubtful: Vec::new(),
            memory,
            runs: Vec::new(),
        }
    }

    /// Takes rows that replace, and the keys of groups to recompute.
    pub async fn add(&mut self, revised: Option<RecordBatch>, doubtful: RecordBatch) -> Result<()> {
        // A doubtful key will take a hash, a slot and empty states as well.
        let state_bytes = 16 * self.view.layout.schema.fields().len();
        let bytes =
            revised.as_ref().map_or(0, batch_bytes) + 2 * batch_bytes(&doubtful) + state_bytes * doubtful.num_rows();
        self.revised.extend(revised.filter(|revised| revised.num_rows() > 0));
        self.doubtful.extend((doubtful.num_rows() > 0).then_some(doubtful));
        if self.memory.try_grow(bytes).is_err()
            || self.memory.size() > self.engine.storage.files().memory().aggregation_bytes() / 2
        {
            self.flush().await?;
        }
        Ok(())
    }

    /// The runs, oldest first.
    pub async fn finish(mut self) -> Result<Pieces> {
        self.flush().await.map(|()| self.runs)
    }

    async fn flush(&mut self) -> Result<()> {
        let (view, revised, doubtful) =
            (self.view, std::mem::take(&mut self.revised), std::mem::take(&mut self.doubtful));
        self.store(Role::Revision, &revised).await?;
        if let Some(first) = doubtful.first() {
            let keys = concat_batches(first.schema_ref(), &doubtful)?;
            self.store(Role::Revision, &[view.layout.erasing(&keys)?]).await?;
            let keys = Arc::new(KeySet::new(keys.columns(), keys.num_rows())?);
            let history = states_of(&view.layout, self.history.clone(), &keys, self.memory.new_empty()).await?;
            self.store(Role::Run, &[history]).await?;
            let ranges = view.row_ranges(&self.table.def, keys.columns())?;
            let parts = parts_within(&self.table.def, in_segment(&self.table.parts, self.segment), &ranges).await?;
            self.runs.extend(
                self.engine
                    .runs_of(
                        &Arc::new(view.feed.as_ref().clone().keeping([is_among(keys)])),
                        &parts,
                        &self.table.dead,
                        Intake::Add,
                    )
                    .await?,
            );
        }
        self.memory.free();
        Ok(())
    }

    async fn store(&mut self, role: Role, batches: &[RecordBatch]) -> Result<()> {
        let (schema, place) = (&self.view.layout.schema, Place::totals(self.segment));
        if batches.iter().map(batch_bytes).sum::<usize>() > LOG_RUN_BYTES {
            let mut writer = PieceWriter::new(self.engine.storage.files(), role, schema);
            for batch in batches {
                writer.write(place, batch).await?;
            }
            self.runs.extend(writer.finish().await?);
        } else if batches.iter().any(|batch| batch.num_rows() > 0) {
            self.runs.push(Piece::in_memory(place, role, compact_batch(&concat_batches(schema, batches)?)?));
        }
        Ok(())
    }
}
