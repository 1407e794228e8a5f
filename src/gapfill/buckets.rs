//! Which buckets a call of `time_bucket_gapfill` asks for.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::{Column, DFSchema};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, LogicalPlan, cast};
use itertools::Itertools;

use crate::arrays::{from_ordinals, ordinals};
use crate::catalog::Stride;
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::exec::BATCH_ROWS;
use crate::functions::{GapMarker, as_cast, differs_from_arrow, timestamp_cast};
use crate::rollup::{Bounds, Bucket, Normalizer, Star, Step, is_of_fact, keeps_values, scans};

/// The most rows that one gap fill may generate.
const MAX_GAPS: u64 = 10_000_000;

pub struct Buckets {
    /// Of the one column of `times`.
    start_of: Expr,
    bucket: Bucket,
    times: SchemaRef,
    /// By the call's start and finish, and by the query's `WHERE`.
    given: Bounds,
    filtered: Bounds,
}

impl Buckets {
    /// Reads the call that is the grouping's `key`. Also gives the grouping with `time_bucket` in its place.
    pub fn of(grouping: &Aggregate, key: usize, options: &ConfigOptions) -> Result<(Self, LogicalPlan)> {
        let Some((marker, [width, time, rest @ ..])) = GapMarker::of(&grouping.group_expr[key]) else {
            refuse!("time_bucket_gapfill takes a width and a time")
        };
        let (zone, ends) = rest.split_at(rest.len() % 2);
        let (input, no_columns) = (grouping.input.schema(), Schema::empty());
        let (data_type, normalizer) = (time.get_type(input)?, Normalizer::new(options, &no_columns));
        let bucket = |time: Expr| {
            marker.time_bucket.call([width.clone(), time].into_iter().chain(zone.iter().cloned()).collect())
        };

        // Filters under subqueries and joins count too, where they are on the time's own table.
        let of_star = |star: Star| {
            let time = GapMarker::of(&star.keys[key])?.1[1].clone();
            let filters = star
                .steps
                .into_iter()
                .filter_map(|step| if let Step::Filter(filter) = step { Some(filter) } else { None });
            is_of_fact(&time).then(|| (time, filters.collect_vec()))
        };
        let (seen_as, filters) = scans(&grouping.input)
            .into_iter()
            .find_map(|scan| of_star(Star::of(grouping, scan).ok()?))
            .unwrap_or_else(|| {
                (
                    time.clone(),
                    if let LogicalPlan::Filter(filter) = &*grouping.input {
                        vec![filter.predicate.clone()]
                    } else {
                        Vec::new()
                    },
                )
            });
        let is_time = |compared: &Expr| {
            *compared == seen_as
                || as_cast(compared).is_some_and(|(value, to)| *value == seen_as && keeps_values(&data_type, to))
        };
        let mut filtered = Bounds::default();
        for filter in filters {
            for conjunct in split_conjunction_owned(normalizer.expr(filter)?) {
                Bounds::of(&conjunct)
                    .filter(|(compared, _)| is_time(compared))
                    .into_iter()
                    .for_each(|(_, bounds)| filtered.add(bounds));
            }
        }
        let mut given = Bounds::default();
        for (end, compare) in ends
            .iter()
            .zip([Expr::gt_eq, Expr::lt])
            .filter(|(end, _)| !end.as_literal().is_some_and(|end| end.is_null()))
        {
            let from = end.get_type(input)?;
            if from.is_numeric() != data_type.is_numeric() && !from.is_string() {
                refuse!("the start and finish of time_bucket_gapfill must be of its time's type, {data_type}");
            }
            let is_own_cast = matches!(data_type, DataType::Timestamp(..)) && differs_from_arrow(&from, &data_type);
            let end = if is_own_cast {
                timestamp_cast(end.clone(), data_type.clone())
            } else {
                cast(end.clone(), data_type.clone())
            };
            let Some(bounds) = Bounds::of(&compare(time.clone(), end)).map(|(_, bounds)| bounds) else {
                refuse!("the start and finish of time_bucket_gapfill must be constants")
            };
            given.add(bounds);
        }
        let mut keys = grouping.group_expr.clone();
        keys[key] = bucket(time.clone()).alias(grouping.schema.field(key).name());
        let groups =
            LogicalPlan::Aggregate(Aggregate::try_new(Arc::clone(&grouping.input), keys, grouping.aggr_expr.clone())?);
        let times = Arc::new(Schema::new(vec![Field::new("time", data_type, true)]));
        let start_of = normalizer.expr(bucket(Column::new_unqualified("time").into()))?;
        let Some(bucket) = Bucket::of(&start_of, &times) else {
            refuse!("time_bucket_gapfill takes a constant width greater than 0, a time, and perhaps a constant zone")
        };
        Ok((Self { start_of, bucket, times, given, filtered }, groups))
    }

    /// The starts of the buckets to fill, ascending.
    pub fn starts(&self, session: &dyn Session) -> Result<Vec<i64>> {
        let (data_type, options) = (self.times.field(0).data_type(), session.config().options());
        let now = session.execution_props().query_execution_start_time.unwrap_or_else(chrono::Utc::now);
        let (given, filtered) = (self.given.at(now, options, data_type)?, self.filtered.at(now, options, data_type)?);
        let (start, end) = (
            if given.start == i64::MIN { filtered.start } else { given.start },
            if given.end == i64::MAX { filtered.end } else { given.end },
        );
        if start == i64::MIN || end == i64::MAX {
            refuse!(
                "time_bucket_gapfill needs a start and a finish: give them as its last arguments, or bound its time from both sides in WHERE"
            );
        }
        if start >= end {
            return Ok(Vec::new());
        }
        check_gaps((end.abs_diff(start) / self.bucket.longest().unsigned_abs()).saturating_sub(1))?;
        // Every bucket holds one of these times. A change of clocks can shorten one to a quarter of an hour.
        let day = Stride::ticks_per_day(data_type).unwrap_or(1);
        let step = match (self.bucket.stride, &self.bucket.clock) {
            (Stride::Months { .. }, _) => day.saturating_mul(27),
            (Stride::Ticks { width, .. }, None) => width,
            (Stride::Ticks { width, .. }, Some(_)) if width >= day / 6 => width / 4,
            (Stride::Ticks { width, .. }, Some(_)) => width.min(day / 96),
        };
        let start_of =
            session.create_physical_expr(self.start_of.clone(), &DFSchema::try_from(Arc::clone(&self.times))?)?;
        let mut starts = Vec::new();
        for times in &(start..end).step_by(step.max(1) as usize).chain([end - 1]).chunks(BATCH_ROWS) {
            let times =
                RecordBatch::try_new(Arc::clone(&self.times), vec![from_ordinals(times.collect(), None, data_type)?])?;
            let found = start_of.evaluate(&times)?.into_array(times.num_rows())?;
            if found.null_count() > 0 {
                refuse!("the range of time_bucket_gapfill is outside that of {data_type}");
            }
            starts.extend(ordinals(&found)?.iter().dedup());
        }
        starts.sort_unstable();
        starts.dedup();
        Ok(starts)
    }
}

/// Refuses to make up more than the limit.
pub fn check_gaps(rows: u64) -> Result<()> {
    let message = || {
        format!(
            "time_bucket_gapfill would generate more than the limit of {MAX_GAPS} rows; use wider buckets, a shorter range or fewer series"
        )
    };
    if rows > MAX_GAPS { Err(Error::new(ErrorKind::Limit, message())) } else { Ok(()) }
}
