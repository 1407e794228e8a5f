//! Skipping blocks whose statistics rule out a filter.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, UInt64Array, make_comparator, new_null_array};
use arrow::compute::{SortOptions, interleave, nullif, sort_limit};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, ScalarValue};
use datafusion::functions_aggregate::min_max::{MaxAccumulator, MinAccumulator};
use datafusion::logical_expr::Accumulator;
use datafusion::physical_optimizer::pruning::PruningPredicate;
use futures::{StreamExt, TryStreamExt};
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;

use super::Block;
use super::reader::Footer;
use crate::arrays::{from_ordinals, retype};
use crate::catalog::{field_id, position_by_id};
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
    /// A piece in memory, and whether it is a run. A run's first column is sorted, NULLs last.
    Batch(&'a arrow::array::RecordBatch, bool),
}

impl Container<'_> {
    fn rows(&self) -> u64 {
        match self {
            Self::Block(footer, row_group) => footer.metadata.metadata().row_group(*row_group).num_rows() as u64,
            Self::Batch(batch, _) => batch.num_rows() as u64,
        }
    }
}

struct Containers<'a> {
    all: Vec<Container<'a>>,
    /// A table's part schema, or a run's leading columns.
    schema: &'a Schema,
}

impl<'a> Containers<'a> {
    async fn of(pieces: &'a Pieces, schema: &'a Schema) -> Result<Self> {
        let blocks = pieces.iter().flat_map(|piece| piece.blocks());
        let mut unread: Vec<_> =
            blocks.filter(|block| !block.file.footer.initialized()).map(|block| Arc::clone(&block.file)).collect();
        unread.dedup_by_key(|file| file.info.id);
        futures::stream::iter(unread)
            .map(Ok)
            .try_for_each_concurrent(CONCURRENT_FOOTERS, |file| async move { file.footer().await.map(drop) })
            .await?;
        let mut all = Vec::new();
        for piece in pieces {
            all.extend(piece.batch().map(|batch| Container::Batch(batch, !piece.role.is_part())));
            for block in piece.blocks() {
                all.push(Container::Block(block.file.footer().await?, block.row_group));
            }
        }
        Ok(Self { all, schema })
    }

    /// Each container, with where it has the column.
    fn with_column(&self, column: usize) -> impl Iterator<Item = (&Container<'a>, Option<usize>)> {
        let (id, mut recent) = (field_id(self.schema.field(column)), None::<(&SchemaRef, _)>);
        self.all.iter().map(move |container| {
            let stored = match container {
                Container::Block(footer, _) => footer.metadata.schema(),
                Container::Batch(batch, _) => batch.schema_ref(),
            };
            let known = recent.filter(|(schema, _)| Arc::ptr_eq(schema, stored));
            let found = known.unwrap_or_else(|| (stored, id.map_or(Some(column), |id| position_by_id(stored, id))));
            (container, recent.insert(found).1)
        })
    }

    /// Each container's least (0) or greatest (1) value.
    fn ends(&self, column: usize, end: usize) -> Option<ArrayRef> {
        let data_type =
            Some(self.schema.field(column).data_type()).filter(|data_type| has_reliable_bounds(data_type))?;
        let unknown = new_null_array(data_type, 1);
        let (mut arrays, mut picks, mut previous) = (Vec::new(), Vec::new(), None);
        for container in self.with_column(column) {
            let (array, row) = match container {
                (Container::Block(footer, row_group), Some(at)) => {
                    footer.bounds(at).map_or((&unknown, 0), |bounds| (&bounds.ends[end], *row_group))
                }
                (Container::Batch(batch, true), Some(0)) => (batch.column(0), end * (batch.num_rows() - 1)),
                _ => (&unknown, 0),
            };
            if !previous.replace(array).is_some_and(|previous| Arc::ptr_eq(previous, array)) {
                arrays.push(retype(array, data_type).ok()?);
            }
            picks.push((arrays.len() - 1, row));
        }
        interleave(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>(), &picks).ok()
    }

    fn nulls(&self, column: usize) -> UInt64Array {
        let count = |(container, at): (&Container, Option<usize>)| match container {
            Container::Block(footer, row_group) => footer
                .bounds(at?)
                .filter(|bounds| bounds.nulls.is_valid(*row_group))
                .map(|bounds| bounds.nulls.value(*row_group)),
            Container::Batch(batch, _) => Some(batch.column(at?).logical_null_count() as u64),
        };
        self.with_column(column).map(count).collect()
    }

    /// The pieces with any container to keep, each cut down to those.
    fn keep(&self, pieces: &Pieces, verdicts: Vec<bool>) -> Pieces {
        let mut verdicts = verdicts.into_iter().zip(&self.all);
        let cut = |piece: &Arc<Piece>| {
            let Body::Stored(blocks) = &piece.body else { return verdicts.next()?.0.then(|| Arc::clone(piece)) };
            let kept = blocks.iter().zip(verdicts.by_ref()).filter(|(_, (keep, _))| *keep);
            let (kept, rows): (Vec<Block>, Vec<u64>) =
                kept.map(|(block, (_, container))| (block.clone(), container.rows())).unzip();
            let (rows, bytes) = (rows.iter().sum(), piece.bytes * kept.len() as u64 / blocks.len() as u64);
            (!kept.is_empty()).then(|| Arc::new(Piece { rows, bytes, body: Body::Stored(kept), ..**piece }))
        };
        pieces.iter().filter_map(cut).collect()
    }
}

impl PruningStatistics for Containers<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.ends(self.schema.index_of(&column.name).ok()?, 0)
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.ends(self.schema.index_of(&column.name).ok()?, 1)
    }

    fn num_containers(&self) -> usize {
        self.all.len()
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        Some(Arc::new(self.nulls(self.schema.index_of(&column.name).ok()?)))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from_iter_values(self.all.iter().map(Container::rows))))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}

/// The pieces that may hold a row passing `predicate`, each cut down to the blocks that may.
pub async fn prune(pieces: Pieces, predicate: Option<&PruningPredicate>) -> Result<Pieces> {
    let Some(predicate) = predicate.filter(|_| !pieces.is_empty()) else { return Ok(pieces) };
    let containers = Containers::of(&pieces, predicate.schema()).await?;
    // A predicate that fails on the bounds, say in a cast, proves nothing about the rows.
    Ok(predicate.prune(&containers).map_or_else(|_| pieces.clone(), |verdicts| containers.keep(&pieces, verdicts)))
}

/// The values that a column must have: those of any of some closed ranges, and perhaps NULL.
pub struct ValueRanges {
    pub column: usize,
    /// Both ascend, and have no NULL.
    pub ends: [ArrayRef; 2],
    pub or_null: bool,
}

impl ValueRanges {
    /// Beyond this many values, one range around them all stands in.
    const MAX_RANGES: usize = 1 << 12;

    /// `None` if a file's statistics can't rule out values of this type.
    pub fn of(column: usize, values: &ArrayRef) -> Result<Option<Self>> {
        // Statistics and comparisons would each have to treat -0.0 and NaN as keys do.
        if !has_reliable_bounds(values.data_type()) || values.data_type().is_floating() {
            return Ok(None);
        }
        let count = values.len() - values.null_count();
        let ends = if count <= Self::MAX_RANGES {
            let sorted = sort_limit(values, Some(SortOptions { descending: false, nulls_first: false }), Some(count))?;
            [Arc::clone(&sorted), sorted]
        } else {
            let extreme = |accumulator: &mut dyn Accumulator| {
                accumulator.update_batch(std::slice::from_ref(values))?;
                accumulator.evaluate()?.to_array()
            };
            [
                extreme(&mut MinAccumulator::try_new(values.data_type())?)?,
                extreme(&mut MaxAccumulator::try_new(values.data_type())?)?,
            ]
        };
        Ok(Some(Self { column, ends, or_null: count < values.len() }))
    }

    /// Ascending ranges of ordinals, of a signed integer or a time.
    pub fn between(column: usize, data_type: &DataType, ranges: &[Range<i64>], or_null: bool) -> Result<Self> {
        let greatest = i64::MAX >> (64 - 8 * data_type.primitive_width().unwrap_or(8));
        let ends = |end: fn(&Range<i64>) -> i64| {
            from_ordinals(ranges.iter().map(|range| end(range).clamp(!greatest, greatest)).collect(), None, data_type)
        };
        let last = |range: &Range<i64>| if range.end == i64::MAX { range.end } else { range.end.saturating_sub(1) };
        Ok(Self { column, ends: [ends(|range| range.start)?, ends(last)?], or_null })
    }

    /// Whether each of some closed ranges may hold one of the values. A NULL end is unknown.
    pub fn meets(&self, least: &ArrayRef, greatest: &ArrayRef) -> Result<Vec<bool>> {
        let high_to_least = make_comparator(&self.ends[1], least, Default::default())?;
        let low_to_greatest = make_comparator(&self.ends[0], greatest, Default::default())?;
        let ranges: Vec<usize> = (0..self.ends[0].len()).collect();
        let meets = |at: usize| {
            let first =
                if least.is_null(at) { 0 } else { ranges.partition_point(|range| high_to_least(*range, at).is_lt()) };
            first < ranges.len() && (greatest.is_null(at) || low_to_greatest(first, at).is_le())
        };
        Ok((0..least.len()).map(meets).collect())
    }
}

/// Like [`prune`], for rows that are within all of `ranges`, whose columns are those of `schema`.
pub async fn prune_to_ranges(pieces: Pieces, schema: &Schema, ranges: &[ValueRanges]) -> Result<Pieces> {
    let containers = Containers::of(&pieces, schema).await?;
    let mut verdicts = vec![true; containers.all.len()];
    for ranges in ranges {
        let (Some(least), Some(greatest)) = (containers.ends(ranges.column, 0), containers.ends(ranges.column, 1))
        else {
            continue;
        };
        let nulls = ranges.or_null.then(|| containers.nulls(ranges.column));
        for (at, meets) in ranges.meets(&least, &greatest)?.into_iter().enumerate() {
            verdicts[at] &= meets || nulls.as_ref().is_some_and(|nulls| nulls.is_null(at) || nulls.value(at) > 0);
        }
    }
    Ok(containers.keep(&pieces, verdicts))
}
