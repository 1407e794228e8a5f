//! Recognising the expressions that cut a column into ranges, and whether one's ranges nest in another's.
//! They are `time_bucket`, `date_trunc`, `date_bin`, a cast to a date, and the column itself.

use arrow::datatypes::{DataType, IntervalMonthDayNano, IntervalUnit, Schema};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

use crate::arrays::ordinals;
use crate::catalog::Stride;
use crate::functions::{BucketGrid, DEFAULT_ORIGIN_DAY, UTC, Zone, as_cast, time_bucket_grid};

/// An expression that gives the start of the range that a column's value is in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bucket {
    pub column: String,
    /// In the column's own units.
    pub stride: Stride,
    /// Names the wall clock that the ranges lie on, unless the column's values count it directly.
    pub clock: Option<String>,
    /// False for a bucket of buckets, if some of the inner ones may cross its boundaries.
    pub is_exact: bool,
}

/// The column whose values an expression has, under casts that lose nothing; its type; and the expression's.
pub(super) fn same_times<'a>(expr: &'a Expr, schema: &'a Schema) -> Option<(&'a String, &'a DataType, &'a DataType)> {
    let Some((value, to)) = as_cast(expr) else {
        let name = &expr.try_as_col().filter(|column| column.relation.is_none())?.name;
        let data_type = schema.field_with_name(name).ok()?.data_type();
        return Some((name, data_type, data_type));
    };
    let (name, stored, from) = same_times(value, schema)?;
    keeps_values(from, to).then_some((name, stored, to))
}

/// Whether a cast keeps each time, or each integer, as it is.
pub fn keeps_values(from: &DataType, to: &DataType) -> bool {
    match (from, to) {
        (DataType::Date32, DataType::Timestamp(..)) => clock_of(to).is_none(),
        (DataType::Timestamp(from_unit, from_zone), DataType::Timestamp(to_unit, to_zone)) => {
            from_unit <= to_unit
                && ((from_zone.is_some() && to_zone.is_some()) || (clock_of(from).is_none() && clock_of(to).is_none()))
        }
        _ => from.is_signed_integer() && *to == DataType::Int64,
    }
}

pub(super) fn with_column_replaced(expr: &Expr, value: &Expr) -> Option<Expr> {
    let replace = |expr: Expr| {
        Ok(if matches!(expr, Expr::Column(_)) { Transformed::yes(value.clone()) } else { Transformed::no(expr) })
    };
    Some(expr.clone().transform_up(replace).ok()?.data)
}

fn clock_of(data_type: &DataType) -> Option<String> {
    if let DataType::Timestamp(_, Some(zone)) = data_type {
        (![UTC, "+00:00"].contains(&&**zone)).then(|| zone.to_string())
    } else {
        None
    }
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
        let time = match expr {
            Expr::Column(_) => {
                let (column, data_type, _) = same_times(expr, schema)?;
                let counts = data_type.is_signed_integer() || Stride::ticks_per_day(data_type).is_some();
                return counts.then(|| Self {
                    column: column.clone(),
                    stride: Stride::Ticks { width: 1, phase: 0 },
                    clock: None,
                    is_exact: true,
                });
            }
            Expr::Cast(cast) => &*cast.expr,
            Expr::ScalarFunction(call) => call.args.get(1)?,
            _ => return None,
        };
        if same_times(time, schema).is_some() {
            return Self::of_column(expr, time, schema);
        }
        // A bucket of buckets, as a view on a view has. A cast would have changed the type.
        let inner = Self::of(time, schema).filter(|_| matches!(time, Expr::ScalarFunction(call) if call.args[1].try_as_col().is_some() || matches!(call.args[1], Expr::ScalarFunction(_))))?;
        let outer = Self::of_column(expr, &datafusion::common::Column::new_unqualified(&inner.column).into(), schema)?;
        let nests_from = inner.nests_in(&outer, schema.field_with_name(&inner.column).ok()?.data_type())?;
        Some(Self { is_exact: inner.is_exact && nests_from == i64::MIN, ..outer })
    }

    /// The bucket that `expr` would be with `time` as its argument.
    fn of_column(expr: &Expr, time: &Expr, schema: &Schema) -> Option<Self> {
        let call = match expr {
            Expr::Cast(cast) if *cast.field.data_type() == DataType::Date32 => {
                return Self::of_calendar("day", time, schema);
            }
            Expr::ScalarFunction(call) => call,
            _ => return None,
        };
        let (width, (column, data_type, _)) = (call.args[0].as_literal()?, same_times(time, schema)?);
        let rest: Vec<ScalarValue> =
            call.args[2..].iter().map(|argument| argument.as_literal().cloned()).collect::<Option<_>>()?;
        let (stride, clock) = match call.name() {
            "date_trunc" => return Self::of_calendar(width.try_as_str()??, time, schema),
            "date_bin" => (date_bin_stride(width, data_type, rest.first())?, None),
            _ if time.try_as_col().is_none() => return None,
            _ => match time_bucket_grid(&call.func, width, data_type, &rest)? {
                BucketGrid { monthly: false, width, phase, clock } => (Stride::Ticks { width, phase }, clock),
                BucketGrid { monthly: true, width, phase, clock } => {
                    (Stride::Months { width, phase, ticks_per_day: Stride::ticks_per_day(data_type)? }, clock)
                }
            },
        };
        Some(Self { column: column.clone(), stride, clock, is_exact: true })
    }

    fn of_calendar(unit: &str, time: &Expr, schema: &Schema) -> Option<Self> {
        let (column, stored, seen) = same_times(time, schema)?;
        let day = Stride::ticks_per_day(stored)?;
        Some(Self {
            column: column.clone(),
            stride: Stride::of_time(calendar_unit(unit)?, DEFAULT_ORIGIN_DAY * day, day)?,
            clock: clock_of(seen),
            is_exact: true,
        })
    }

    /// For `extract`, or the floor of a multiple of seconds since 1970, the buckets within which it has one value.
    pub(super) fn deciding(expr: &Expr, schema: &Schema) -> Option<Self> {
        let Expr::ScalarFunction(call) = expr else { return None };
        if let ("floor", [Expr::BinaryExpr(BinaryExpr { left, op: Operator::Divide, right })]) =
            (call.name(), &call.args[..])
        {
            return Self::of_epoch(left, right.as_literal()?, schema);
        }
        let ("date_part", [part, time]) = (call.name(), &call.args[..]) else { return None };
        match part.as_literal()?.try_as_str()??.to_ascii_lowercase().as_str() {
            "dow" | "isodow" | "doy" => Self::of_calendar("day", time, schema),
            unit @ ("year" | "quarter" | "month" | "week" | "day" | "hour" | "minute") => {
                Self::of_calendar(unit, time, schema)
            }
            _ => None,
        }
    }

    fn of_epoch(epoch: &Expr, seconds: &ScalarValue, schema: &Schema) -> Option<Self> {
        let (Expr::ScalarFunction(call), ScalarValue::Float64(Some(seconds))) = (epoch, seconds) else { return None };
        let ("date_part", [part, time]) = (call.name(), &call.args[..]) else { return None };
        let (column, stored, _) =
            same_times(time, schema).filter(|_| seconds.fract() == 0.0 && (1.0..1e9).contains(seconds))?;
        let stride = Stride::of_time(
            IntervalMonthDayNano::new(0, 0, *seconds as i64 * 1_000_000_000),
            0,
            Stride::ticks_per_day(stored)?,
        )?;
        part.as_literal()?.try_as_str()??.eq_ignore_ascii_case("epoch").then(|| Self {
            column: column.clone(),
            stride,
            clock: None,
            is_exact: true,
        })
    }

    /// The zone of its clock, unless it takes two to read the column.
    pub fn zone(&self) -> Option<Zone> {
        self.clock.as_ref()?.parse().ok().map(Zone)
    }

    /// The most ticks that a bucket spans on its own clock.
    pub fn longest(&self) -> i64 {
        match self.stride {
            Stride::Ticks { width, .. } => width,
            Stride::Months { width, ticks_per_day, .. } => (31 * width).saturating_mul(ticks_per_day),
        }
    }

    /// The value from which on each of these buckets lies within one of `coarse`; `i64::MIN` if all do.
    pub(super) fn nests_in(&self, coarse: &Self, column_type: &DataType) -> Option<i64> {
        let nests = match (self.stride, coarse.stride) {
            (Stride::Ticks { width, phase }, Stride::Ticks { width: outer, phase: outer_phase })
            | (Stride::Months { width, phase, .. }, Stride::Months { width: outer, phase: outer_phase, .. }) => {
                outer % width == 0 && outer_phase % width == phase
            }
            (Stride::Ticks { width, phase }, Stride::Months { ticks_per_day, .. }) => {
                ticks_per_day % width == 0 && phase == 0
            }
            (Stride::Months { .. }, Stride::Ticks { .. }) => false,
        };
        match (self.stride, &self.clock, column_type) {
            _ if self.column != coarse.column || !nests => None,
            _ if self.clock == coarse.clock
                && (self.clock.is_none() || self.zone().is_some() || self.stride == coarse.stride) =>
            {
                Some(i64::MIN)
            }
            (Stride::Ticks { width, phase: 0 }, None, DataType::Timestamp(..)) => {
                coarse.zone()?.aligned_from(width, Stride::ticks_per_day(column_type)? / 86_400)
            }
            _ => None,
        }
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
        Some(_) if width.months != 0 => return None,
        Some(origin) => {
            let origin_day = Stride::ticks_per_day(&origin.data_type()).filter(|_| !origin.is_null())?;
            let scaled = i128::from(ordinals(&origin.to_array().ok()?).ok()?[0]) * i128::from(day);
            (scaled % i128::from(origin_day) == 0).then_some(scaled / i128::from(origin_day))?.try_into().ok()?
        }
    };
    Stride::of_time(width, origin, day)
}
