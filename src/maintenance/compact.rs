//! Carrying out merges: of runs or small parts, within memory, from memory to files, or between files.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use futures::{FutureExt, StreamExt, TryStreamExt};
use itertools::Itertools;

use super::policy::{self, Pace};
use crate::arrays::compact_batch;
use crate::error::{Error, Result};
use crate::exec::Batches;
use crate::memory::Memory;
use crate::storage::{Action, Content, Piece, PieceWriter, Pieces, Relation, Snapshot, by_segment};
use crate::table::read_parts;
use crate::view::merge_runs;
use crate::write::Engine;

const BATCH_ROWS: usize = 8192;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Memory,
    Files,
}

impl Place {
    pub fn holds(self, piece: &Piece) -> bool {
        piece.batch().is_some() == (self == Self::Memory)
    }
}

/// A part this large already scans at full speed.
fn is_small_part(part: &Piece) -> bool {
    part.rows < 1 << 15 && part.bytes < if part.batch().is_some() { 1 << 18 } else { 1 << 22 }
}

/// The sets of pieces in `place` that are due to be merged, at most one in each segment.
pub fn due(relation: &Relation, place: Place, pace: Pace) -> Vec<Pieces> {
    let candidates = || {
        relation
            .pieces()
            .filter(|piece| place.holds(piece) && (matches!(relation, Relation::View(_)) || is_small_part(piece)))
    };
    if candidates().nth(1).is_none() {
        return Vec::new();
    }
    let chosen = |pieces: Pieces| {
        policy::choose(&pieces.iter().map(|piece| piece.bytes).collect_vec(), pace)
            .into_iter()
            .map(|at| Arc::clone(&pieces[at]))
            .collect_vec()
    };
    by_segment(candidates()).into_iter().map(chosen).filter(|set| !set.is_empty()).collect()
}

/// Merges each set, whose pieces share a segment, into one piece in `place`.
pub async fn merge_sets(
    engine: &Engine,
    snapshot: &Snapshot,
    relation: &Relation,
    sets: Vec<Pieces>,
    place: Place,
) -> Result<Action> {
    // A registered aggregate may panic. That is a failure to show and retry like any other.
    let merging = AssertUnwindSafe(try_merge_sets(engine, snapshot, relation, sets, place).boxed()).catch_unwind();
    merging.await.unwrap_or_else(|_| Err(Error::internal(format!("merging {} panicked", relation.name()))))
}

async fn try_merge_sets(
    engine: &Engine,
    snapshot: &Snapshot,
    relation: &Relation,
    sets: Vec<Pieces>,
    place: Place,
) -> Result<Action> {
    let files = engine.storage.files();
    let view = if let Relation::View(view) = relation { Some(engine.views.get(snapshot, view.def.id)?) } else { None };
    let (content, schema) = match &view {
        Some(view) => (Content::Runs, &view.layout.schema),
        None => (Content::Parts, &snapshot.table(relation.id())?.def.schema),
    };
    let columns: Arc<[usize]> = (0..schema.fields().len()).collect();
    let is_checkpoint = place == Place::Files && sets.iter().flatten().all(|piece| Place::Memory.holds(piece));
    let memory = if is_checkpoint {
        Memory::unlimited("Runfold checkpoint")
    } else {
        files.memory().reserve("Runfold compaction")
    };
    let (mut writer, mut added) = (PieceWriter::new(files, content, schema).charged_to(memory.new_empty()), Vec::new());
    for set in &sets {
        let merged: Batches = match &view {
            Some(view) => merge_runs(&view.layout, set, memory.new_empty())?,
            None => read_parts(set.clone(), Arc::clone(&columns), Arc::clone(schema), BATCH_ROWS)
                .map_ok(|(_, batch)| batch)
                .boxed(),
        };
        let segment = set[0].segment;
        if place == Place::Memory {
            let batches: Vec<RecordBatch> = merged.try_collect().await?;
            added.push(Piece::in_memory(segment, compact_batch(&concat_batches(schema, &batches)?)?));
        } else {
            writer.write_piece(segment, merged).await?;
        }
    }
    added.extend(writer.finish().await?);
    Ok(Action::Replace {
        relation: relation.id(),
        removed: sets.iter().flatten().map(|piece| piece.id).collect(),
        added,
    })
}
