//! A *piece* is an immutable set of rows in one place: a *part* of a table, or a *run* of a view.

use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::file::Block;
use crate::arrays::{HashIndex, batch_bytes};
use crate::catalog::Id;
use crate::error::Result;

pub type Pieces = Vec<Arc<Piece>>;

/// One list for each place that has any of the pieces, each in the order given.
pub fn by_place<'a>(pieces: impl IntoIterator<Item = &'a Arc<Piece>>) -> Vec<Pieces> {
    let mut sorted: Pieces = pieces.into_iter().cloned().collect();
    sorted.sort_by_key(|piece| piece.place);
    sorted.chunk_by(|left, right| left.place == right.place).map(<[_]>::to_vec).collect()
}

pub fn in_segment<'a>(pieces: impl IntoIterator<Item = &'a Arc<Piece>>, segment: u16) -> Pieces {
    pieces.into_iter().filter(|piece| piece.place.segment == segment).cloned().collect()
}

/// Only pieces of one place are ever merged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place {
    /// For a part, its partition, or 0 if the table has none. For a run, 0 or `HISTORY`.
    pub partition: i64,
    pub segment: u16,
}

const HISTORY: i64 = -1;

impl Place {
    /// Of the runs that a query reads.
    pub fn totals(segment: u16) -> Self {
        Self { partition: 0, segment }
    }

    /// Of the runs that hold expired rows' share of the totals.
    pub fn history(segment: u16) -> Self {
        Self { partition: HISTORY, segment }
    }

    pub fn is_history(self) -> bool {
        self.partition == HISTORY
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// With its least and greatest row id, and whether its rows are in the order of the table's sort key.
    Part { ids: (u64, u64), sorted: bool },
    /// Every row adds to its group.
    Run,
    /// Some rows replace what older runs have for their group.
    Revision,
}

impl Role {
    /// A part that has no rows yet.
    pub const PART: Self = Self::Part { ids: (u64::MAX, 0), sorted: false };
    pub const SORTED_PART: Self = Self::Part { ids: (u64::MAX, 0), sorted: true };

    pub fn is_part(self) -> bool {
        matches!(self, Self::Part { .. })
    }

    /// The role once the piece also has these rows.
    pub(super) fn covering(self, batch: &RecordBatch) -> Self {
        let Self::Part { ids, sorted } = self else { return self };
        Self::Part {
            ids: row_ids(batch).iter().fold(ids, |(least, greatest), &id| (least.min(id), greatest.max(id))),
            sorted,
        }
    }
}

/// The ids of a batch of a part, which are its last column.
pub fn row_ids(batch: &RecordBatch) -> &[u64] {
    batch.column(batch.num_columns() - 1).as_primitive::<UInt64Type>().values()
}

#[derive(Debug)]
pub struct Piece {
    pub id: Id,
    pub place: Place,
    pub role: Role,
    /// Dead ones too.
    pub rows: u64,
    /// In memory or in files, whichever holds it.
    pub bytes: u64,
    pub body: Body,
}

#[derive(Clone, Debug)]
pub enum Body {
    /// Durable through the log until a checkpoint moves it to a file. A part's primary keys are
    /// indexed when an insert first looks into it.
    Memory(RecordBatch, OnceLock<Result<Vec<HashIndex>>>),
    /// In order. A file may hold blocks of several pieces.
    Stored(Vec<Block>),
}

impl Piece {
    pub fn in_memory(place: Place, role: Role, batch: RecordBatch) -> Arc<Self> {
        Arc::new(Self {
            id: Id::random(),
            place,
            role: role.covering(&batch),
            rows: batch.num_rows() as u64,
            bytes: batch_bytes(&batch) as u64,
            body: Body::Memory(batch, OnceLock::new()),
        })
    }

    pub fn batch(&self) -> Option<&RecordBatch> {
        match &self.body {
            Body::Memory(batch, _) => Some(batch),
            Body::Stored(_) => None,
        }
    }

    pub fn blocks(&self) -> &[Block] {
        match &self.body {
            Body::Memory(..) => &[],
            Body::Stored(blocks) => blocks,
        }
    }

    /// The names of the files that hold it.
    pub fn file_names(&self) -> impl Iterator<Item = String> {
        self.blocks().iter().map(|block| block.file.name()).dedup()
    }

    /// A range that holds a part's row ids, and perhaps those of other parts.
    pub fn id_range(&self) -> RangeInclusive<u64> {
        if let Role::Part { ids, .. } = self.role { ids.0..=ids.1 } else { 0..=0 }
    }
}
