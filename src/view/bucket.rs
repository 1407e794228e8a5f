//! Recognising the expressions that cut a column into ranges: `time_bucket`, `date_trunc`, `date_bin`,
//! a cast to a date, and the column itself.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::cast;
use arrow::datatypes::{DataType, IntervalMonthDayNano, IntervalUnit, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;

use crate::arrays::{from_ordinals, ordinals};
use crate::catalog::Stride;
use crate::error::Result;
use crate::functions::{BucketGrid, DEFAULT_ORIGIN_DAY, UTC, time_bucket_grid};
use crate::storage::ValueRanges;

/// An expression that gives the start of the range that a column's value is in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bucket {
    pub column: String,
    /// In the column's own units.
    pub stride: Stride,
    /// Names the wall clock that the ranges lie on, unless the column's values count it directly.
    pub clock: Option<String>,
}

/// The column that an expression shows the same times as.
fn time_column<'a>(expr: &'a Expr, schema: &'a Schema) -> Option<(&'a String, &'a DataType)> {
    let Expr::Cast(cast) = expr else {
        let name = &expr.try_as_col()?.name;
        return Some((name, schema.field_with_name(name).ok()?.data_type()));
    };
    time_column(&cast.expr, schema).filter(|(_, from)| match (from, cast.field.data_type()) {
        (DataType::Date32, DataType::Timestamp(_, zone)) => zone.as_deref().is_none_or(|zone| zone == UTC),
        (DataType::Timestamp(from, from_zone), DataType::Timestamp(to, to_zone)) => from <= to && from_zone == to_zone,
        _ => false,
    })
}

fn clock_of(data_type: &DataType) -> Option<String> {
    if let DataType::Timestamp(_, Some(zone)) = data_type { (**zone != *UTC).then(|| zone.to_string()) } else { None }
}

fn calendar_unit(unit: &str) -> Option<IntervalMonthDayNano> {
    const SECOND: i64 = 1_000_000_000;
    let (months, days, nanoseconds) = match unit.to_ascii_lowercase().as_str() {
        "year" => (12, 0, 0),
        "quarter" => (3, 0, 0),
        "month" => (1, 0, 0),
        "week" => (0, 7, 0),
        "day" => (0, 1, 0),
        "hour" => (0, 0, 3600 * SECOND),
        "minute" => (0, 0, 60 * SECOND),
        "second" => (0, 0, SECOND),
        "millisecond" => (0, 0, SECOND / 1000),
        _ => return None,
    };
    Some(IntervalMonthDayNano::new(months, days, nanoseconds))
}

impl Bucket {
    /// `expr` must have its constants folded.
    pub fn of(expr: &Expr, schema: &Schema) -> Option<Self> {
        let calendar = |time: &Expr, unit: &str| {
            let (column, data_type) = time_column(time, schema)?;
            let day = Stride::ticks_per_day(data_type)?;
            Some(Self {
                column: column.clone(),
                stride: Stride::of_time(calendar_unit(unit)?, DEFAULT_ORIGIN_DAY * day, day)?,
                clock: clock_of(data_type),
            })
        };
        let call = match expr {
            Expr::Column(column) => {
                let data_type = schema.field_with_name(&column.name).ok()?.data_type();
                let counts = data_type.is_signed_integer() || Stride::ticks_per_day(data_type).is_some();
                return counts.then(|| Self {
                    column: column.name.clone(),
                    stride: Stride::Ticks { width: 1, phase: 0 },
                    clock: None,
                });
            }
            Expr::Cast(cast) if *cast.field.data_type() == DataType::Date32 => return calendar(&cast.expr, "day"),
            Expr::ScalarFunction(call) => call,
            _ => return None,
        };
        let [width, time, rest @ ..] = &call.args[..] else { return None };
        let (width, (column, data_type)) = (width.as_literal()?, time_column(time, schema)?);
        let rest: Vec<ScalarValue> =
            rest.iter().map(|argument| argument.as_literal().cloned()).collect::<Option<_>>()?;
        let (stride, clock) = match call.name() {
            "date_trunc" => return calendar(time, width.try_as_str()??),
            "date_bin" => (date_bin_stride(width, data_type, rest.first())?, None),
            _ if time.try_as_col().is_none() => return None,
            _ => match time_bucket_grid(&call.func, width, data_type, &rest)? {
                BucketGrid { monthly: false, width, phase, clock } => (Stride::Ticks { width, phase }, clock),
                BucketGrid { monthly: true, width, phase, clock } => {
                    (Stride::Months { width, phase, ticks_per_day: Stride::ticks_per_day(data_type)? }, clock)
                }
            },
        };
        Some(Self { column: column.clone(), stride, clock })
    }

    /// The values of the column, at `position` in its table, that can fall in buckets with these starts.
    pub fn ranges(&self, starts: &ArrayRef, position: usize, column_type: &DataType) -> Result<Option<ValueRanges>> {
        // A function may give NULL for a time that it can't handle.
        let starts = cast(starts, column_type)?;
        if starts.null_count() > 0 {
            return Ok(None);
        }
        // A clock never differs from UTC, or jumps, by more than a day.
        let slack = self.clock.as_ref().and(Stride::ticks_per_day(column_type)).map_or(0, |day| 2 * day);
        let length = match self.stride {
            Stride::Ticks { width, .. } => width,
            Stride::Months { width, ticks_per_day, .. } => (31 * width).saturating_mul(ticks_per_day),
        };
        let Some(ValueRanges { ends, or_null, .. }) = ValueRanges::of(position, &starts)? else { return Ok(None) };
        let moved = |ends: &ArrayRef, by: i64| {
            from_ordinals(ordinals(ends)?.iter().map(|end| end.saturating_add(by)).collect(), None, column_type)
        };
        let ends = [moved(&ends[0], -slack)?, moved(&ends[1], (length - 1).saturating_add(slack))?];
        Ok(ends.iter().all(|ends| ends.null_count() == 0).then(|| ValueRanges {
            column: position,
            ends: ends.each_ref().map(Arc::clone),
            or_null,
        }))
    }
}

/// `date_bin` counts in UTC from 1970, or from its origin.
fn date_bin_stride(width: &ScalarValue, time: &DataType, origin: Option<&ScalarValue>) -> Option<Stride> {
    let ScalarValue::IntervalMonthDayNano(Some(width)) =
        width.cast_to(&DataType::Interval(IntervalUnit::MonthDayNano)).ok()?
    else {
        return None;
    };
    let day = Stride::ticks_per_day(time)?;
    let origin = match origin {
        None => 0,
        Some(origin) => {
            let origin_day = Stride::ticks_per_day(&origin.data_type()).filter(|_| !origin.is_null())?;
            let scaled = i128::from(ordinals(&origin.to_array().ok()?).ok()?[0]) * i128::from(day);
            (scaled % i128::from(origin_day) == 0).then_some(scaled / i128::from(origin_day))?.try_into().ok()?
        }
    };
    Stride::of_time(width, origin, day)
        .filter(|stride| width.months == 0 || stride.range_of(origin).is_some_and(|range| range.start == origin))
}
