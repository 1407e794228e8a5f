//! Which pieces to merge. Each set is of one place.
//!
//! Only runs that follow one another are merged, since a revision must stay after the runs that it
//! revises and before those that add to it.

use std::sync::Arc;

use itertools::Itertools;

use super::policy::{self, MAX_INPUTS, Pace};
use crate::storage::{Piece, Pieces, Relation, Role, Table, by_place};

/// Where pieces are held, and so which background task owns them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Memory,
    Files,
}

impl Lane {
    pub fn holds(self, piece: &Piece) -> bool {
        piece.batch().is_some() == (self == Self::Memory)
    }
}

/// A part this large already scans at full speed.
fn is_small(part: &Piece) -> bool {
    part.rows < 1 << 15 && part.bytes < if part.batch().is_some() { 1 << 18 } else { 1 << 22 }
}

fn is_unsorted(table: &Table, part: &Piece) -> bool {
    !table.def.sort_key.is_empty() && matches!(part.role, Role::Part { sorted: false, .. })
}

/// All of the pieces in `lane`, in the largest sets that may each become one piece.
pub fn mergeable(relation: &Relation, lane: Lane) -> Vec<Pieces> {
    if !matches!(relation, Relation::View(_)) {
        return by_place(relation.pieces().filter(|part| lane.holds(part)));
    }
    let stretches = |runs: Pieces| {
        runs.split(|run| !lane.holds(run)).filter(|stretch| !stretch.is_empty()).map(<[_]>::to_vec).collect_vec()
    };
    by_place(relation.pieces()).into_iter().flat_map(stretches).collect()
}

/// Whether runs in memory keep so many runs in files apart that a checkpoint is worth it.
pub fn is_fragmented(relation: &Relation, pace: Pace) -> bool {
    let stretches = relation.pieces().map(|run| Lane::Files.holds(run)).dedup().filter(|stored| *stored);
    matches!(relation, Relation::View(_)) && stretches.count() > if pace == Pace::Idle { 1 } else { 8 }
}

/// The sets in `lane` that background work should merge now.
pub fn due(relation: &Relation, lane: Lane, pace: Pace) -> Vec<Pieces> {
    let tiered =
        |pieces: Pieces| pieces[policy::choose(&pieces.iter().map(|piece| piece.bytes).collect_vec(), pace)].to_vec();
    let sets = match relation {
        Relation::Table(table) => {
            let sets =
                by_place(table.parts.iter().filter(|part| lane.holds(part) && is_small(part))).into_iter().map(tiered);
            let mut sets = sets.filter(|set| !set.is_empty()).collect_vec();
            if lane == Lane::Files && sets.is_empty() {
                sets = mostly_dead(table);
            }
            if lane == Lane::Files && sets.is_empty() && pace == Pace::Idle {
                sets.extend(
                    table
                        .parts
                        .iter()
                        .find(|part| lane.holds(part) && is_unsorted(table, part))
                        .map(|part| vec![Arc::clone(part)]),
                );
            }
            sets
        }
        _ if relation.pieces().filter(|run| lane.holds(run)).nth(1).is_none() => Vec::new(),
        _ => mergeable(relation, lane).into_iter().map(tiered).collect(),
    };
    sets.into_iter().filter(|set| !set.is_empty()).collect()
}

/// Stored parts of which a quarter is dead. Ids say only that a row is in one of the parts whose
/// ranges overlap, so such parts are judged, and rewritten, together.
fn mostly_dead(table: &Table) -> Vec<Pieces> {
    let mut sets = Vec::new();
    for mut parts in by_place(table.parts.iter().filter(|part| table.dead.at(part.place).is_some())) {
        parts.sort_by_key(|part| *part.id_range().start());
        let clusters =
            parts.into_iter().map(|part| (part.id_range(), vec![part])).coalesce(|(range, mut parts), (next, more)| {
                if next.start() > range.end() {
                    return Err(((range, parts), (next, more)));
                }
                parts.extend(more);
                Ok((*range.start()..=*range.end().max(next.end()), parts))
            });
        for (range, parts) in clusters {
            let dead = table.dead.at(parts[0].place).map_or(0, |dead| dead.count_in(&range));
            let (stored, in_memory): (Pieces, Pieces) = parts.into_iter().partition(|part| Lane::Files.holds(part));
            let rows = |parts: &Pieces| parts.iter().map(|part| part.rows).sum::<u64>();
            if !stored.is_empty() && 4 * dead.saturating_sub(rows(&in_memory)) >= rows(&stored) {
                sets.push(stored);
            }
        }
    }
    sets
}

/// The stored sets that `VACUUM` merges. With `everything`, also pieces that would gain only from compression.
pub fn to_vacuum(relation: &Relation, everything: bool) -> Vec<Pieces> {
    let mut sets = mergeable(relation, Lane::Files);
    match relation {
        Relation::Table(_) if everything => {}
        Relation::Table(table) => {
            let needs_rewrite = |part: &Piece| table.dead.near(part).is_some() || is_unsorted(table, part);
            sets.iter_mut().for_each(|parts| parts.retain(|part| is_small(part) || needs_rewrite(part)));
            sets.retain(|parts| parts.len() > 1 || parts.iter().any(|part| needs_rewrite(part)));
        }
        Relation::View(view) => {
            sets = sets.iter().flat_map(|runs| runs.chunks(MAX_INPUTS)).map(<[_]>::to_vec).collect();
            sets.retain(|runs| {
                everything || runs.len() > 1 || runs[0].role == Role::Revision || view.horizon.is_some()
            });
        }
        Relation::PlainView(_) => {}
    }
    sets
}
