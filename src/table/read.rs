//! Choosing which of a table's parts to read, and reading their live rows.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, ScalarValue};
use datafusion::physical_optimizer::pruning::PruningPredicate;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::Projection;
use super::partitions::keep_partitions;
use crate::arrays::retype;
use crate::catalog::{ROW_ID, TableDef};
use crate::error::{Error, Result};
use crate::exec;
use crate::storage::{
    Block, Body, DeadRows, Piece, Pieces, Place, RowSet, ValueRanges, prune, prune_to_ranges, row_ids,
};

/// With fewer rows than this each, more threads cost more than they save.
const MIN_ROWS_PER_SHARE: u64 = 1 << 15;

/// The partitions and blocks that may hold a row passing a predicate on the table's part schema.
pub async fn parts_matching(table: &TableDef, parts: Pieces, predicate: Option<&PruningPredicate>) -> Result<Pieces> {
    let Some(predicate) = predicate else { return Ok(parts) };
    let parts = keep_partitions(table, parts, |position, [least, greatest]| {
        let field = predicate.schema().field(position);
        let ends = [retype(&least, field.data_type()).ok()?, retype(&greatest, field.data_type()).ok()?];
        predicate.prune(&PartitionBounds { column: field.name(), ends }).ok()
    })?;
    prune(parts, Some(predicate)).await
}

/// The partitions and blocks that may hold a row within all of `ranges`.
pub async fn parts_within(table: &TableDef, parts: Pieces, ranges: &[ValueRanges]) -> Result<Pieces> {
    let parts = keep_partitions(table, parts, |position, [least, greatest]| {
        ranges.iter().find(|ranges| ranges.column == position)?.meets(&least, &greatest).ok()
    })?;
    prune_to_ranges(parts, &table.part_schema(), ranges).await
}

struct PartitionBounds<'a> {
    column: &'a str,
    ends: [ArrayRef; 2],
}

impl PruningStatistics for PartitionBounds<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        (column.name == self.column).then(|| Arc::clone(&self.ends[0]))
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        (column.name == self.column).then(|| Arc::clone(&self.ends[1]))
    }

    fn num_containers(&self) -> usize {
        self.ends[0].len()
    }

    fn null_counts(&self, _: &Column) -> Option<ArrayRef> {
        None
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        None
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}

/// Divides parts among up to `count` readers, cutting them between blocks.
pub fn split_parts(parts: &[Arc<Piece>], count: usize) -> Vec<Pieces> {
    let mut units = Vec::new();
    for part in parts {
        let blocks = part.blocks().len() as u64;
        let of_block = |block: &Block| {
            Arc::new(Piece { rows: part.rows / blocks, body: Body::Stored(vec![block.clone()]), ..**part })
        };
        if blocks > 1 { units.extend(part.blocks().iter().map(of_block)) } else { units.push(Arc::clone(part)) }
    }
    let worthwhile = parts.iter().map(|part| part.rows).sum::<u64>() / MIN_ROWS_PER_SHARE;
    exec::shares(units.into_iter().map(|unit| (Arc::clone(&unit), unit.rows)).collect(), count.min(worthwhile as usize))
}

fn without(dead: Option<&RowSet>, batch: RecordBatch) -> Result<RecordBatch> {
    match dead.map(|dead| dead.contains_each(row_ids(&batch))).filter(|is_dead| is_dead.count_set_bits() > 0) {
        Some(is_dead) => Ok(filter_record_batch(&batch, &(!&is_dead).into())?),
        None => Ok(batch),
    }
}

/// The rows of `parts` that are not `dead`, each batch with its place.
pub fn read_parts(
    parts: Pieces,
    dead: &DeadRows,
    projection: Projection,
    batch_rows: usize,
) -> BoxStream<'static, Result<(Place, RecordBatch)>> {
    let dead = dead.clone();
    let of_part = move |part: Arc<Piece>| {
        let (projection, place, dead) = (projection.clone(), part.place, dead.near(&part).cloned());
        let batches = match part.batch() {
            Some(batch) => {
                stream::iter([without(dead.as_ref(), batch.clone()).and_then(|batch| projection.apply(&batch))]).boxed()
            }
            None => {
                let of_block = move |block: Block| {
                    let (projection, dead) = (projection.clone(), dead.clone());
                    async move {
                        let columns = projection.positions_in(block.schema().await?, dead.as_ref().map(|_| ROW_ID));
                        let batches = block.scan(&columns, batch_rows).await?;
                        Ok::<_, Error>(stream::iter(
                            batches.map(move |batch| projection.apply(&without(dead.as_ref(), batch?)?)),
                        ))
                    }
                };
                stream::iter(part.blocks().to_vec()).then(of_block).try_flatten().boxed()
            }
        };
        batches.try_filter_map(move |batch| std::future::ready(Ok((batch.num_rows() > 0).then_some((place, batch)))))
    };
    stream::iter(parts).flat_map(of_part).boxed()
}
