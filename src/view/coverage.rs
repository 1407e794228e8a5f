//! Which of a query's groups a view can give in a snapshot, when the query wants the table's own rows.
//!
//! A bucket that a time range cuts through, that counts expired rows, or that is past the horizon
//! would give another answer. Such buckets are *edges*, and are aggregated from the table instead.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, BooleanArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use chrono::{DateTime, Utc};
use datafusion::config::ConfigOptions;
use datafusion::physical_expr::expressions::Column;
use itertools::Itertools;

use super::feed::Test;
use super::{CompiledView, Feed};
use crate::arrays::{from_ordinals, ordinals};
use crate::catalog::Stride;
use crate::error::Result;
use crate::rollup::{Bounds, Bucket};
use crate::storage::{Pieces, Table, ValueRanges, View, prune_to_ranges};
use crate::table::parts_within;

const EVERYTHING: Range<i64> = i64::MIN..i64::MAX;

/// What a query asks of a view's time buckets.
#[derive(Clone, Default)]
pub struct Demand {
    pub cut: Option<(usize, Bounds)>,
    pub nests_from: Option<(usize, i64)>,
}

pub struct Coverage {
    /// Why the view gives nothing, if that is so.
    pub obstacle: Option<&'static str>,
    cut: Option<Cut>,
}

/// Ranges are of the ordinals of the key's column.
#[derive(Clone)]
struct Cut {
    key: usize,
    /// A position among the view's input columns.
    column: usize,
    data_type: DataType,
    /// The buckets that start in this range come from the view.
    covered: Range<i64>,
    /// These hold all rows that are asked for and are in other buckets.
    edges: Vec<Range<i64>>,
    /// Whether rows with no time are asked for. They come from the table.
    takes_nulls: bool,
    /// Whether rows from the table keep their own time as their key.
    keeps_times: bool,
    asked: Range<i64>,
}

fn holds(range: &Range<i64>, value: i64) -> bool {
    range.start <= value && (value < range.end || range.end == i64::MAX)
}

impl CompiledView {
    /// `stored` is `None` if the view has been dropped.
    pub fn coverage(
        &self,
        stored: Option<&View>,
        table: &Table,
        demand: &Demand,
        now: DateTime<Utc>,
        options: &dyn Fn() -> Arc<ConfigOptions>,
    ) -> Result<Coverage> {
        let (mut starts, mut obstacle) =
            (Vec::from_iter(demand.nests_from), stored.is_none().then_some("it has been dropped"));
        if stored.is_some_and(View::has_history) {
            let partitioned_by = self.table.partitioning.map(|partitioning| partitioning.column);
            let is_on_partitions = |key: &usize| {
                self.stored.buckets[*key]
                    .as_ref()
                    .is_some_and(|bucket| self.table.column_named(&bucket.column) == partitioned_by)
            };
            let keys = demand.cut.iter().map(|(key, _)| *key).chain(0..self.stored.keys.len());
            match keys.filter(is_on_partitions).find(|key| self.stored.can_cut(*key)).zip(table.expired_before) {
                Some(start) => starts.push(start),
                None => obstacle = Some("it counts rows that have expired from the table"),
            }
        }
        if let Some((key, horizon)) = self.horizon_value(stored.and_then(|stored| stored.horizon))? {
            match self.bucket_column(key).filter(|_| self.stored.can_cut(key)) {
                Some((_, _, data_type)) => starts.push((key, ordinals(&cast(&horizon.to_array()?, data_type)?)?[0])),
                None => obstacle = Some("its retention has dropped groups that the table may still have"),
            }
        }
        let Some(key) = demand.cut.iter().map(|(key, _)| *key).chain(starts.iter().map(|(key, _)| *key)).next() else {
            return Ok(Coverage { obstacle, cut: None });
        };
        let Some((bucket, column, data_type)) = self.bucket_column(key) else {
            return Ok(Coverage { obstacle: Some("its key is no time bucket"), cut: None });
        };
        if starts.iter().any(|(other, _)| *other != key) {
            obstacle = Some("it is incomplete in one time column, and the query bounds another");
        }
        let asked = demand.cut.as_ref().map_or(Ok(EVERYTHING), |(_, bounds)| bounds.at(now, &options(), data_type))?;
        let start = starts.iter().map(|(_, start)| *start).fold(asked.start, i64::max);
        let whole = self.whole_buckets(key, bucket, data_type, start..asked.end);
        obstacle = obstacle.or(whole.is_none().then_some("the time range holds none of its buckets whole"));
        let (covered, mut edges) = match whole.filter(|_| obstacle.is_none()) {
            Some((covered, edge_end)) if edge_end >= covered.end => (covered, vec![asked.clone()]),
            Some((covered, edge_end)) => (covered.clone(), vec![asked.start..edge_end, covered.end..asked.end]),
            None => (0..0, vec![asked.clone()]),
        };
        edges.retain(|edge| !edge.is_empty());
        Ok(Coverage {
            obstacle,
            cut: Some(Cut {
                key,
                column,
                data_type: data_type.clone(),
                covered,
                edges,
                takes_nulls: demand.cut.is_none(),
                keeps_times: demand.nests_from.is_some(),
                asked,
            }),
        })
    }

    /// The starts of the buckets that lie within `range`, and a value below which lie all rows of earlier buckets.
    fn whole_buckets(
        &self,
        key: usize,
        bucket: &Bucket,
        data_type: &DataType,
        range: Range<i64>,
    ) -> Option<(Range<i64>, i64)> {
        let day = Stride::ticks_per_day(data_type).unwrap_or(0);
        // Where a clock is put back, a later row can fall in an earlier bucket, and a bucket can be longer.
        let slack = |from: i64, to: i64| {
            let offset = |time: i64| bucket.zone()?.offset_at(time.div_euclid((day / 86_400).max(1)));
            if offset(from.saturating_sub(day)) == offset(to.saturating_add(day)) && to - from <= 31 * day {
                0
            } else {
                day
            }
        };
        let start_of = |value: i64| match bucket.clock {
            None => Some(bucket.stride.range_of(value)?.start),
            Some(_) => self.bucket_start(key, value).ok().flatten(),
        };
        let end = match (range.end, &bucket.clock) {
            (i64::MAX, _) => i64::MAX,
            (end, None) => start_of(end)?,
            (end, Some(_)) => start_of(end.checked_sub(slack(end, end))?)?,
        };
        let edge_end = match (range.start, &bucket.clock) {
            (i64::MIN, _) => i64::MIN,
            (start, None) => bucket.stride.range_of(start.checked_sub(1)?)?.end,
            (start, Some(_)) if start_of(start)? == start && slack(start, start) == 0 => start,
            (start, Some(_)) => {
                start.checked_add(bucket.longest()).and_then(|end| end.checked_add(slack(start, end)))?
            }
        };
        let first = if bucket.clock.is_none() { edge_end } else { range.start };
        (first < end).then_some((first..end, edge_end))
    }
}

impl Cut {
    /// Passes the rows whose `column` is in one of `ranges`, or is not.
    fn test(&self, column: usize, ranges: Vec<Range<i64>>, is_inside: bool, takes_nulls: bool) -> Test {
        let data_type = self.data_type.clone();
        Arc::new(move |batch| {
            let values = cast(batch.column(column), &data_type)?;
            let (ordinals, nulls) = (ordinals(&values)?, values.nulls());
            let passes = |row: usize| match nulls {
                Some(nulls) if nulls.is_null(row) => takes_nulls,
                _ => ranges.iter().any(|range| holds(range, ordinals[row])) == is_inside,
            };
            Ok(BooleanArray::from(BooleanBuffer::collect_bool(values.len(), passes)))
        })
    }
}

impl Coverage {
    /// The share of the range asked for that must come from the table. An open range reaches to `now`, if that helps.
    pub fn edge_share(&self, now: DateTime<Utc>) -> f64 {
        let Some(cut) = self.cut.as_ref().filter(|cut| !cut.takes_nulls) else { return 0.0 };
        let length = |range: &Range<i64>| range.end as f64 - range.start as f64;
        let edges: f64 = cut.edges.iter().filter(|edge| edge.start > i64::MIN).map(length).sum();
        let now =
            Stride::ticks_per_day(&cut.data_type).map(|day| (now.timestamp() as f64 / 86_400.0 * day as f64) as i64);
        let end = now.filter(|now| cut.asked.end == i64::MAX && *now > cut.asked.start).unwrap_or(cut.asked.end);
        (edges / length(&(cut.asked.start..end)).max(1.0)).min(1.0)
    }

    /// The runs and blocks that may hold covered groups, and the test of their keys.
    pub async fn covered(&self, view: &CompiledView, runs: Pieces) -> Result<(Pieces, Option<Test>)> {
        let Some(cut) = self.cut.as_ref().filter(|_| self.obstacle.is_none()) else {
            return Ok((if self.obstacle.is_none() { runs } else { Vec::new() }, None));
        };
        let is_comparable = view.stored.key_types[cut.key] == cut.data_type;
        let ranges = is_comparable
            .then(|| ValueRanges::between(cut.key, &cut.data_type, std::slice::from_ref(&cut.covered), false))
            .transpose()?;
        let runs = prune_to_ranges(runs, &view.layout.schema, ranges.as_slice()).await?;
        Ok((runs, Some(cut.test(cut.key, vec![cut.covered.clone()], true, false))))
    }

    /// The parts that may hold rows of the other groups, and a feed that takes just those rows.
    pub async fn edges(&self, view: &CompiledView, table: &Table, mut feed: Feed) -> Result<(Pieces, Feed)> {
        let parts = table.parts.iter().cloned().collect();
        let Some(cut) = &self.cut else { return Ok((if self.obstacle.is_some() { parts } else { Vec::new() }, feed)) };
        let position = view.input.columns().nth(cut.column).and_then(|column| table.def.position(column));
        let ranges = position
            .map(|at| ValueRanges::between(at, table.def.schema.field(at).data_type(), &cut.edges, cut.takes_nulls))
            .transpose()?;
        let parts = if cut.edges.is_empty() && !cut.takes_nulls {
            Vec::new()
        } else {
            parts_within(&table.def, parts, ranges.as_slice()).await?
        };
        feed.row_test = Some(cut.test(cut.column, cut.edges.clone(), true, cut.takes_nulls));
        if cut.keeps_times {
            feed.keys[cut.key] = Arc::new(Column::new(view.input.schema.field(cut.column).name(), cut.column));
        }
        Ok((parts, feed.keeping([cut.test(cut.key, vec![cut.covered.clone()], false, true)])))
    }

    /// For `EXPLAIN`.
    pub fn describe_edges(&self) -> Option<String> {
        let Some(cut) = &self.cut else { return self.obstacle.map(|_| "all".to_owned()) };
        let show = |value: i64| {
            let value = from_ordinals(vec![value], None, &cut.data_type)
                .ok()
                .filter(|_| ![i64::MIN, i64::MAX].contains(&value));
            value.and_then(|value| arrow::util::display::array_value_to_string(&value, 0).ok()).unwrap_or_default()
        };
        (!cut.edges.is_empty())
            .then(|| cut.edges.iter().map(|edge| format!("{}..{}", show(edge.start), show(edge.end))).join(" "))
    }
}
