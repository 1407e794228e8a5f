//! Finding rows by primary key.
//!
//! Statistics rule out most blocks when keys follow time. Each other block gets an index of its keys'
//! hashes, built on first use and cached, so that scattered keys cost a search per block and no scan.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch, take_record_batch};
use itertools::Itertools;

use super::{Projection, parts_within};
use crate::arrays::{HashIndex, KeySet};
use crate::catalog::{ROW_ID, TableDef, position_by_id};
use crate::error::{Error, Result};
use crate::storage::{Block, Body, DeadRows, Pieces, Place, ValueRanges, row_ids};

pub struct Found {
    pub rows: RecordBatch,
    /// For each row, where its key is among those sought.
    pub keys: Vec<usize>,
}

/// The rows of `parts` that have one of `keys`, and are in none of the `dead` sets.
pub async fn find_by_key(
    table: &TableDef,
    parts: Pieces,
    dead: &[&DeadRows],
    keys: &KeySet,
    wanted: &Projection,
) -> Result<Found> {
    let (mut batches, mut found_keys) = (Vec::new(), Vec::new());
    let key = Projection::of(table, &table.primary_key)?;
    let mut consider = |place: Place, candidates: RecordBatch| {
        let (matches, ids) =
            (keys.find(key.apply(&candidates)?.columns(), candidates.num_rows())?, row_ids(&candidates));
        let dead = dead.iter().filter_map(|dead| dead.at(place)).collect_vec();
        let live = matches
            .into_iter()
            .zip(ids)
            .map(|(key, id)| key.filter(|_| !dead.iter().any(|dead| dead.contains(*id))))
            .collect_vec();
        found_keys.extend(live.iter().flatten().map(|key| *key as usize));
        batches.push(wanted.apply(&filter_record_batch(
            &candidates,
            &live.iter().map(|key| Some(key.is_some())).collect::<BooleanArray>(),
        )?)?);
        Ok::<_, Error>(())
    };
    let index_of = |rows: &RecordBatch| Ok(HashIndex::new(key.apply(rows)?.columns(), rows.num_rows())?);
    let ranges = |(position, values): (usize, &ArrayRef)| ValueRanges::of(position, values).transpose();
    let ranges: Vec<_> = match parts.iter().any(|part| part.batch().is_none()) {
        true => table.positions(&table.primary_key).into_iter().zip(keys.columns()).filter_map(ranges).try_collect()?,
        false => Vec::new(),
    };
    for part in parts_within(table, parts, &ranges).await? {
        if let Body::Memory(batch, indexes) = &part.body {
            let slices = || {
                (0..batch.num_rows())
                    .step_by(HashIndex::MAX_ROWS)
                    .map(|start| batch.slice(start, HashIndex::MAX_ROWS.min(batch.num_rows() - start)))
            };
            let indexes = indexes
                .get_or_init(|| slices().map(|slice| index_of(&slice)).collect())
                .as_ref()
                .map_err(Error::clone)?;
            for (at, candidates) in
                indexes.iter().map(|index| keys.candidates(index)).enumerate().filter(|(_, rows)| !rows.is_empty())
            {
                let start = at * HashIndex::MAX_ROWS;
                consider(part.place, take_record_batch(&batch.slice(start, batch.num_rows() - start), &candidates)?)?;
            }
        }
        for block in part.blocks() {
            let index = block
                .key_index(async {
                    index_of(&load(block, key.positions_in(block.schema().await?, None), false).await?)
                })
                .await?;
            let candidates = keys.candidates(&index);
            if !candidates.is_empty() {
                let stored = block.schema().await?;
                let columns = key
                    .columns()
                    .chain(wanted.columns())
                    .chain([ROW_ID])
                    .filter_map(|column| position_by_id(stored, column));
                let rows = load(block, columns.sorted_unstable().dedup().collect(), true).await?;
                consider(part.place, take_record_batch(&rows, &candidates)?)?;
            }
        }
    }
    Ok(Found { rows: concat_batches(&wanted.schema, &batches)?, keys: found_keys })
}

async fn load(block: &Block, columns: Vec<usize>, keep: bool) -> Result<RecordBatch> {
    block.load(&columns, &Arc::new(block.schema().await?.project(&columns)?), keep).await
}
