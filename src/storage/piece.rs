//! A *piece* is an immutable set of rows in one segment: a *part* of a table, or a *run* of a view.

use std::sync::Arc;

use arrow::array::RecordBatch;

use super::file::Block;
use crate::arrays::batch_bytes;
use crate::catalog::Id;

pub type Pieces = Vec<Arc<Piece>>;

/// One list for each segment that has any of the pieces.
pub fn by_segment<'a>(pieces: impl IntoIterator<Item = &'a Arc<Piece>>) -> Vec<Pieces> {
    let mut sorted: Pieces = pieces.into_iter().cloned().collect();
    sorted.sort_by_key(|piece| piece.segment);
    sorted.chunk_by(|left, right| left.segment == right.segment).map(<[_]>::to_vec).collect()
}

#[derive(Debug)]
pub struct Piece {
    pub id: Id,
    pub segment: u16,
    pub rows: u64,
    /// In memory or in files, whichever holds it.
    pub bytes: u64,
    pub body: Body,
}

#[derive(Debug)]
pub enum Body {
    /// Durable through the log until a checkpoint moves it to a file.
    Memory(RecordBatch),
    /// In order. A file may hold blocks of several pieces.
    Stored(Vec<Block>),
}

impl Piece {
    pub fn in_memory(segment: u16, batch: RecordBatch) -> Arc<Self> {
        Arc::new(Self {
            id: Id::random(),
            segment,
            rows: batch.num_rows() as u64,
            bytes: batch_bytes(&batch) as u64,
            body: Body::Memory(batch),
        })
    }

    pub fn batch(&self) -> Option<&RecordBatch> {
        match &self.body {
            Body::Memory(batch) => Some(batch),
            Body::Stored(_) => None,
        }
    }

    pub fn blocks(&self) -> &[Block] {
        match &self.body {
            Body::Memory(_) => &[],
            Body::Stored(blocks) => blocks,
        }
    }
}
