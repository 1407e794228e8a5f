//! Carrying out merges: of runs or small parts, within memory, from memory to files, or between files.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::policy::{self, Pace};
use crate::arrays::compact_batch;
use crate::error::Result;
use crate::exec::Batches;
use crate::storage::{Action, Content, Piece, PieceWriter, Pieces, Relation, Snapshot};
use crate::table::read_parts;
use crate::view::{merge, read_run};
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

pub fn by_segment<'a>(pieces: impl Iterator<Item = &'a Arc<Piece>>) -> Vec<Pieces> {
    let sorted: Pieces = pieces.cloned().sorted_by_key(|piece| piece.segment).collect();
    sorted.chunk_by(|left, right| left.segment == right.segment).map(<[_]>::to_vec).collect()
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
    let files = engine.storage.files();
    let view = if let Relation::View(view) = relation { Some(engine.views.get(snapshot, view.def.id)?) } else { None };
    let (content, schema) = match &view {
        Some(view) => (Content::Runs, &view.layout.schema),
        None => (Content::Parts, &snapshot.table(relation.id())?.def.schema),
    };
    let columns: Arc<[usize]> = (0..schema.fields().len()).collect();
    let (mut writer, mut added) = (PieceWriter::new(files, content, schema), Vec::new());
    for set in &sets {
        let mut merged: Batches = match &view {
            Some(view) => merge(
                &view.layout,
                set.iter().map(|run| read_run(run, &columns, schema, false)).collect(),
                files.memory().reserve("Runfold compaction"),
            )?,
            None => read_parts(set.clone(), Arc::clone(&columns), Arc::clone(schema), BATCH_ROWS)
                .map_ok(|(_, batch)| batch)
                .boxed(),
        };
        let segment = set[0].segment;
        if place == Place::Memory {
            let batches: Vec<RecordBatch> = merged.try_collect().await?;
            added.push(Piece::in_memory(segment, compact_batch(&concat_batches(schema, &batches)?)?));
        } else {
            while let Some(batch) = merged.try_next().await? {
                writer.write(segment, &batch).await?;
            }
            writer.seal(segment).await?;
        }
    }
    added.extend(writer.finish().await?);
    Ok(Action::Replace {
        relation: relation.id(),
        removed: sets.iter().flatten().map(|piece| piece.id).collect(),
        added,
    })
}
