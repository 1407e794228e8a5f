//! Expressions over time that DataFusion would get wrong or fail on. It takes text, dates, `date_bin` and
//! `date_trunc` through nanoseconds, which end in 2262, and compares across zones in UTC.

use arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator, lit};

use crate::functions::{UTC, differs_from_arrow, ticks_per_second, time_bucket, timestamp_cast};

/// Rewrites one expression, keeping its type. It must run before type coercion.
pub fn rewrite(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let changed = match &mut expr {
        Expr::Cast(cast) => {
            let to = cast.field.data_type().clone();
            // Type coercion adds such casts, so a second pass must find nothing new in them.
            let is_plain_interval = matches!(to, DataType::Interval(_))
                && cast.expr.as_literal().and_then(|text| text.try_as_str()?).is_some_and(|text| !text.contains(':'));
            let differs = !is_plain_interval
                && differs_from_arrow(&DataType::Utf8, &to)
                && cast.expr.get_type(schema).is_ok_and(|from| differs_from_arrow(&from, &to));
            if differs {
                expr = timestamp_cast(std::mem::take(&mut *cast.expr), to);
            }
            differs
        }
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: Operator::Eq | Operator::NotEq | Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq,
            right,
        }) => compare_as(left, [&mut **right], schema) || compare_as(right, [&mut **left], schema),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus | Operator::Minus, right }) => {
            let has_time = matches!(right.as_literal(), Some(ScalarValue::IntervalMonthDayNano(Some(interval))) if interval.nanoseconds % 86_400_000_000_000 != 0);
            if has_time && matches!(left.get_type(schema), Ok(DataType::Date32)) {
                return plan_err!("a date can't hold the hours of that interval; cast {left} to TIMESTAMP first");
            }
            false
        }
        Expr::Between(between) => compare_as(&between.expr, [&mut *between.low, &mut *between.high], schema),
        Expr::InList(list) => compare_as(&list.expr, &mut list.list, schema),
        Expr::ScalarFunction(call) if call.name() == "date_trunc" => {
            truncate_by_bucket(&call.args, schema).map(|bucket| expr = bucket).is_some()
        }
        Expr::ScalarFunction(call) if call.name() == "date_bin" => {
            bin_by_bucket(&call.args, schema).map(|bucket| expr = bucket).is_some()
        }
        _ => false,
    };
    Ok(Transformed::new_transformed(expr, changed))
}

/// If `time` is a timestamp, reads the text, dates and wall clocks that it is compared with in its zone.
/// Text that is compared with bytes or an interval is read as its cast would read it.
fn compare_as<'a>(time: &Expr, others: impl IntoIterator<Item = &'a mut Expr>, schema: &DFSchema) -> bool {
    let mut changed = false;
    let (unit, zone) = match time.get_type(schema) {
        Ok(DataType::Timestamp(unit, zone)) => (unit, zone),
        Ok(to) if differs_from_arrow(&DataType::Utf8, &to) => {
            for text in
                others.into_iter().filter(|other| other.as_literal().is_some_and(|value| value.data_type().is_string()))
            {
                (*text, changed) = (timestamp_cast(std::mem::take(text), to.clone()), true);
            }
            return changed;
        }
        _ => return false,
    };
    for other in others {
        let unit = match other.get_type(schema) {
            Ok(text) if text.is_string() && other.as_literal().is_some() => unit.max(TimeUnit::Microsecond),
            Ok(DataType::Date32) => unit.min(TimeUnit::Microsecond),
            Ok(DataType::Timestamp(own_unit, None)) if zone.as_deref().is_some_and(|zone| zone != UTC) => own_unit,
            _ => continue,
        };
        (*other, changed) = (timestamp_cast(std::mem::take(other), DataType::Timestamp(unit, zone.clone())), true);
    }
    changed
}

/// The `time_bucket` that equals a `date_trunc`, where DataFusion's own has no path for all years.
fn truncate_by_bucket(arguments: &[Expr], schema: &DFSchema) -> Option<Expr> {
    let [unit, time] = arguments else { return None };
    let DataType::Timestamp(TimeUnit::Microsecond, zone) = time.get_type(schema).ok()? else { return None };
    let width = match unit.as_literal()?.try_as_str()??.to_ascii_lowercase().as_str() {
        "quarter" => "3 months".to_owned(),
        unit @ ("week" | "month" | "year") => format!("1 {unit}"),
        unit @ ("hour" | "day") if zone.is_some() => format!("1 {unit}"),
        _ => return None,
    };
    let zone = zone.filter(|zone| &**zone != UTC).map(|zone| lit(&*zone));
    Some(time_bucket([lit(width), time.clone()].into_iter().chain(zone).collect()))
}

/// The `time_bucket` that equals a `date_bin`, which gives NULL outside the years that nanoseconds reach.
fn bin_by_bucket(arguments: &[Expr], schema: &DFSchema) -> Option<Expr> {
    let [width, time, origin @ ..] = arguments else { return None };
    let data_type = time.get_type(schema).ok()?;
    let DataType::Timestamp(unit @ (TimeUnit::Second | TimeUnit::Millisecond | TimeUnit::Microsecond), _) = data_type
    else {
        return None;
    };
    let width = width.as_literal()?.cast_to(&DataType::Interval(IntervalUnit::MonthDayNano)).ok()?;
    let ScalarValue::IntervalMonthDayNano(Some(interval)) = width else { return None };
    let origin = match origin {
        _ if interval.nanoseconds % (1_000_000_000 / ticks_per_second(unit)) != 0 => return None,
        [] => lit(ScalarValue::new_zero(&data_type).ok()?),
        // time_bucket starts months on their first day, whatever the origin's.
        [origin] if interval.months == 0 => timestamp_cast(origin.clone(), data_type),
        _ => return None,
    };
    Some(time_bucket(vec![lit(width), time.clone(), origin]))
}
