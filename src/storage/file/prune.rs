//! Skipping blocks whose statistics rule out a filter.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, UInt64Array, new_null_array};
use arrow::compute::{interleave, nullif};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, ScalarValue};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;
use futures::{StreamExt, TryStreamExt};
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;

use super::reader::Footer;
use super::{Block, Content};
use crate::arrays::retype;
use crate::error::Result;
use crate::storage::{Body, Piece, Pieces};

const CONCURRENT_FOOTERS: usize = 16;

/// One column's statistics for each row group of a file. NULL means unknown.
pub struct ColumnBounds {
    ends: [ArrayRef; 2],
    nulls: UInt64Array,
}

fn has_reliable_bounds(data_type: &DataType) -> bool {
    use DataType::*;
    data_type.is_integer()
        || data_type.is_string()
        || matches!(
            data_type,
            Boolean | Float32 | Float64 | Date32 | Timestamp(..) | Time64(_) | Decimal128(..) | Binary
        )
}

impl Footer {
    fn bounds(&self, column: usize) -> Option<&ColumnBounds> {
        let decode = || {
            let field = self.metadata.schema().field(column);
            if !has_reliable_bounds(field.data_type()) {
                return None;
            }
            let converter =
                StatisticsConverter::try_new(field.name(), self.metadata.schema(), self.metadata.parquet_schema())
                    .ok()?;
            let row_groups = self.metadata.metadata().row_groups();
            let has_nan: BooleanArray =
                (0..row_groups.len()).map(|row_group| Some(self.nans.contains(&(row_group, column)))).collect();
            let ends = [converter.row_group_mins(row_groups), converter.row_group_maxes(row_groups)];
            let [mins, maxes] = ends.map(|end| nullif(&end.ok()?, &has_nan).ok());
            Some(ColumnBounds { ends: [mins?, maxes?], nulls: converter.row_group_null_counts(row_groups).ok()? })
        };
        self.bounds[column].get_or_init(decode).as_ref()
    }
}

/// A unit that is read or skipped whole.
enum Container<'a> {
    Block(&'a Footer, usize),
    /// A piece in memory. If it is a run, its first column is sorted, NULLs last.
    Batch(&'a arrow::array::RecordBatch),
}

struct Containers<'a> {
    all: Vec<Container<'a>>,
    schema: &'a SchemaRef,
    content: Content,
}

impl Containers<'_> {
    /// Each container's least (0) or greatest (1) value.
    fn ends(&self, column: &Column, end: usize) -> Option<ArrayRef> {
        let (column, field) =
            self.schema.column_with_name(&column.name).filter(|(_, field)| has_reliable_bounds(field.data_type()))?;
        let unknown = new_null_array(field.data_type(), 1);
        let (mut arrays, mut picks, mut previous) = (Vec::new(), Vec::new(), None);
        for container in &self.all {
            let (array, row) = match container {
                Container::Block(footer, row_group) => {
                    footer.bounds(column).map_or((&unknown, 0), |bounds| (&bounds.ends[end], *row_group))
                }
                Container::Batch(batch) if self.content == Content::Runs && column == 0 => {
                    (batch.column(0), end * (batch.num_rows() - 1))
                }
                Container::Batch(_) => (&unknown, 0),
            };
            if !previous.replace(array).is_some_and(|previous| Arc::ptr_eq(previous, array)) {
                arrays.push(retype(array, field.data_type()).ok()?);
            }
            picks.push((arrays.len() - 1, row));
        }
        interleave(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>(), &picks).ok()
    }
}

impl PruningStatistics for Containers<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.ends(column, 0)
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.ends(column, 1)
    }

    fn num_containers(&self) -> usize {
        self.all.len()
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        let column = self.schema.index_of(&column.name).ok()?;
        let count = |container: &Container| match container {
            Container::Block(footer, row_group) => footer
                .bounds(column)
                .filter(|bounds| bounds.nulls.is_valid(*row_group))
                .map(|bounds| bounds.nulls.value(*row_group)),
            Container::Batch(batch) => Some(batch.column(column).logical_null_count() as u64),
        };
        Some(Arc::new(self.all.iter().map(count).collect::<UInt64Array>()))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from_iter_values(self.all.iter().map(|container| match container {
            Container::Block(footer, row_group) => footer.metadata.metadata().row_group(*row_group).num_rows() as u64,
            Container::Batch(batch) => batch.num_rows() as u64,
        }))))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}

/// The pieces that may hold a row passing `filter`, each cut down to the blocks that may.
/// `schema` gives the filter's names for the pieces' leading columns.
pub async fn prune(
    pieces: Pieces,
    content: Content,
    schema: &SchemaRef,
    filter: Option<&Arc<dyn PhysicalExpr>>,
) -> Result<Pieces> {
    let builder = PruningPredicateBuilder::new().with_file_schema(Arc::clone(schema));
    let Some(predicate) = filter.filter(|_| !pieces.is_empty()).and_then(|filter| builder.build(Arc::clone(filter)))
    else {
        return Ok(pieces);
    };
    let mut unread: Vec<_> = pieces
        .iter()
        .flat_map(|piece| piece.blocks())
        .filter(|block| !block.file.footer.initialized())
        .map(|block| Arc::clone(&block.file))
        .collect();
    unread.dedup_by_key(|file| file.info.id);
    futures::stream::iter(unread)
        .map(Ok)
        .try_for_each_concurrent(CONCURRENT_FOOTERS, |file| async move { file.footer().await.map(drop) })
        .await?;
    let mut all = Vec::new();
    for piece in &pieces {
        all.extend(piece.batch().map(Container::Batch));
        for block in piece.blocks() {
            all.push(Container::Block(block.file.footer().await?, block.row_group));
        }
    }
    // A predicate that fails on the bounds, say in a cast, proves nothing about the rows.
    let Ok(verdicts) = predicate.prune(&Containers { all, schema, content }) else { return Ok(pieces) };
    let mut verdicts = verdicts.into_iter();
    let cut = |piece: &Arc<Piece>| {
        let Body::Stored(blocks) = &piece.body else { return verdicts.next()?.then(|| Arc::clone(piece)) };
        let kept: Vec<Block> = blocks.iter().filter(|_| verdicts.next() == Some(true)).cloned().collect();
        // The share of rows is an estimate, good enough for planning.
        let rows = (piece.rows * kept.len() as u64).div_ceil(blocks.len() as u64);
        (!kept.is_empty()).then(|| Arc::new(Piece { rows, body: Body::Stored(kept), ..**piece }))
    };
    Ok(pieces.iter().filter_map(cut).collect())
}
