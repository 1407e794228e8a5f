//! One commit, or one manifest, as bytes.
//!
//! ```text
//! JSON length u64 | batches length u64 | JSON | batches
//! ```
//!
//! The JSON lists the actions. Each list of pieces with some in memory adds Arrow IPC streams of their
//! batches, one for each stretch with the same columns, so replay evaluates no expression.

use std::sync::Arc;

use arrow::ipc::reader::StreamReader;
use bytes::{Buf, BufMut};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::stream::Streams;
use crate::catalog::Id;
use crate::error::{Error, Result};
use crate::storage::file::FileInfo;
use crate::storage::{Action, Block, Body, Files, Piece, Pieces, Place, Role};

#[derive(Serialize, Deserialize)]
struct Json {
    actions: Vec<Action<Vec<PieceRecord>>>,
    /// Replaced files that readers may still use, with when they were replaced, in Unix seconds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    retired: Vec<(Uuid, u64)>,
}

#[derive(Serialize, Deserialize)]
struct PieceRecord {
    id: Id,
    place: Place,
    role: Role,
    rows: u64,
    bytes: u64,
    /// Files and their row groups. Empty for a piece whose batch is in this record.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    stored: Vec<(FileInfo, Vec<usize>)>,
}

pub struct Record {
    pub actions: Vec<Action>,
    pub retired: Vec<(Uuid, u64)>,
}

pub fn encode(actions: &[Action], retired: Vec<(Uuid, u64)>) -> Result<Vec<u8>> {
    let mut streams = Streams::default();
    let actions = actions
        .iter()
        .map(|action| action.map_pieces(|pieces| describe(pieces, &mut streams)))
        .collect::<Result<_>>()?;
    let (json, batches) = (serde_json::to_vec(&Json { actions, retired }).map_err(Error::internal)?, streams.bytes);
    let mut record = Vec::with_capacity(16 + json.len() + batches.len());
    record.put_u64_le(json.len() as u64);
    record.put_u64_le(batches.len() as u64);
    record.put_slice(&json);
    record.put_slice(&batches);
    Ok(record)
}

fn describe(pieces: &Pieces, streams: &mut Streams) -> Result<Vec<PieceRecord>> {
    let in_memory = pieces.iter().filter_map(|piece| piece.batch()).chunk_by(|batch| batch.schema_ref());
    for (schema, alike) in &in_memory {
        streams.add(schema, alike)?;
    }
    let record = |piece: &Arc<Piece>| {
        let by_file = piece.blocks().iter().chunk_by(|block| block.file.info);
        let stored =
            by_file.into_iter().map(|(file, blocks)| (file, blocks.map(|block| block.row_group).collect())).collect();
        PieceRecord { id: piece.id, place: piece.place, role: piece.role, rows: piece.rows, bytes: piece.bytes, stored }
    };
    Ok(pieces.iter().map(record).collect())
}

/// Takes one record off the front of `bytes`.
pub fn decode(bytes: &mut &[u8], files: &Arc<Files>) -> Result<Record> {
    let cut_short = || Error::internal("a record is cut short");
    let lengths = [bytes.try_get_u64_le(), bytes.try_get_u64_le()]
        .map(|length| length.map_or(usize::MAX, |length| length as usize));
    let json = bytes.split_off(..lengths[0]).ok_or_else(cut_short)?;
    let mut batches = bytes.split_off(..lengths[1]).ok_or_else(cut_short)?;
    let Json { actions, retired } = serde_json::from_slice(json).map_err(Error::internal)?;
    let mut restore = |records: &Vec<PieceRecord>| {
        let (wanted, mut in_memory) = (records.iter().filter(|record| record.stored.is_empty()).count(), Vec::new());
        while in_memory.len() < wanted {
            StreamReader::try_new(&mut batches, None)?.process_results(|stream| in_memory.extend(stream))?;
        }
        let mut in_memory = in_memory.into_iter();
        let piece = |record: &PieceRecord| {
            let blocks = record.stored.iter().flat_map(|(info, row_groups)| {
                let file = files.committed(*info);
                row_groups.iter().map(move |&row_group| Block { file: Arc::clone(&file), row_group })
            });
            let body = if record.stored.is_empty() {
                Body::Memory(in_memory.next().ok_or_else(cut_short)?, Default::default())
            } else {
                Body::Stored(blocks.collect())
            };
            Ok(Arc::new(Piece {
                id: record.id,
                place: record.place,
                role: record.role,
                rows: record.rows,
                bytes: record.bytes,
                body,
            }))
        };
        records.iter().map(piece).collect()
    };
    Ok(Record {
        actions: actions.iter().map(|action| action.map_pieces(&mut restore)).collect::<Result<_>>()?,
        retired,
    })
}
