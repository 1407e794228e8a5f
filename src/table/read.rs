//! Choosing which of a table's parts to read, and reading their live rows.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::FilterBuilder;
use arrow::datatypes::UInt64Type;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Column, ScalarValue};
use datafusion::physical_optimizer::pruning::PruningPredicate;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt, future};

use super::Projection;
use super::partitions::keep_partitions;
use crate::arrays::{batch_of, retype};
use crate::catalog::{ROW_ID, TableDef};
use crate::error::{Error, Result};
use crate::exec;
use crate::storage::{
    Block, Body, DeadRows, LazyBatch, LazyBatches, Piece, Pieces, Place, RowSet, ValueRanges, prune, prune_to_ranges,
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

/// Rows of a part, still as they are stored.
pub(super) struct Stored {
    place: Place,
    pub rows: LazyBatch,
    /// `None` if all are.
    pub live: Option<BooleanBuffer>,
}

impl Stored {
    /// With `dead`, the last column has the rows' ids.
    fn new(place: Place, mut rows: LazyBatch, dead: Option<&RowSet>) -> Result<Self> {
        let Some(dead) = dead else { return Ok(Self { place, rows, live: None }) };
        let ids = rows.values(rows.schema.fields().len() - 1, None)?;
        let is_dead = dead.contains_each(ids.as_primitive::<UInt64Type>().values());
        Ok(Self { place, rows, live: (is_dead.count_set_bits() > 0).then(|| !&is_dead) })
    }

    fn live_rows(mut self, projection: &Projection) -> Result<RecordBatch> {
        let live = self.live.map(|live| FilterBuilder::new(&live.into()).optimize().build());
        let columns =
            (0..projection.schema.fields().len()).map(|at| projection.column(at, &mut self.rows, live.as_ref()));
        let columns = columns.collect::<Result<_>>()?;
        Ok(batch_of(&projection.schema, columns, live.map_or(self.rows.rows, |live| live.count()))?)
    }
}

/// The rows of `parts`, with at least the columns that `projection` needs.
pub(super) fn read_stored(
    parts: Pieces,
    dead: &DeadRows,
    projection: &Projection,
    batch_rows: usize,
) -> BoxStream<'static, Result<Stored>> {
    let (dead, projection) = (dead.clone(), projection.clone());
    let blocks_held =
        parts.iter().find_map(|part| part.blocks().first()).map_or(1, |block| block.memory().blocks_per_scan());
    let of_part = move |part: Arc<Piece>| {
        let (projection, place, dead) = (projection.clone(), part.place, dead.near(&part).cloned());
        let stored = move |batches: LazyBatches, dead: Option<RowSet>| {
            stream::iter(batches.map(move |rows| Stored::new(place, rows?, dead.as_ref())))
        };
        if let Some(batch) = part.batch() {
            return stream::iter([future::ok(stored(Box::new([Ok(batch.clone().into())].into_iter()), dead)).boxed()])
                .left_stream();
        }
        let of_block = move |block: Block| {
            let (projection, dead) = (projection.clone(), dead.clone());
            let fetch = SpawnedTask::spawn(async move {
                let columns = projection.positions_in(block.schema().await?, dead.as_ref().map(|_| ROW_ID));
                Ok::<_, Error>(stored(block.scan(&columns, batch_rows).await?, dead))
            });
            async { fetch.join().await? }.boxed()
        };
        stream::iter(part.blocks().to_vec()).map(of_block).right_stream()
    };
    stream::iter(parts).flat_map(of_part).buffered(blocks_held).try_flatten().boxed()
}

/// The rows of `parts` that are not `dead`, each batch with its place.
pub fn read_parts(
    parts: Pieces,
    dead: &DeadRows,
    projection: Projection,
    batch_rows: usize,
) -> BoxStream<'static, Result<(Place, RecordBatch)>> {
    let stored = read_stored(parts, dead, &projection, batch_rows);
    let decode = move |stored: Result<Stored>| {
        let (place, batch) = stored.and_then(|stored| Ok((stored.place, stored.live_rows(&projection)?)))?;
        Ok::<_, Error>(stream::iter(exec::cut(batch, batch_rows).map(move |batch| Ok((place, batch)))))
    };
    stored.map(decode).try_flatten().boxed()
}
