//! Casts to timestamps, intervals and bytes as PostgreSQL does them, and `AT TIME ZONE`.
//!
//! Arrow's casts truncate finer input, read an instant's wall clock in UTC whatever its zone, and
//! fail on the local times that daylight saving repeats or skips.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, Int64Array, StringArray};
use arrow::compute::kernels::cast_utils::string_to_datetime;
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type, Int64Type, TimeUnit};
use arrow::error::ArrowError;
use datafusion::common::{exec_datafusion_err, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::text_forms::{bytes_of, spell_interval};
use super::zone::{Zone, ticks_per_second};
use super::{UTC, session_zone};
use crate::arrays::retype;

/// Whether [`cast_as_postgres`] differs from Arrow's cast between these types.
pub fn differs_from_arrow(from: &DataType, to: &DataType) -> bool {
    let DataType::Timestamp(unit, zone) = to else {
        return from.is_string()
            && matches!(to, DataType::Interval(_) | DataType::Binary | DataType::LargeBinary | DataType::BinaryView);
    };
    let is_local = |zone: &Option<Arc<str>>| zone.as_deref().is_some_and(|zone| zone != UTC);
    match from {
        DataType::Timestamp(from_unit, from_zone) => {
            from_unit > unit || (from_zone.is_some() != zone.is_some() && (is_local(from_zone) || is_local(zone)))
        }
        DataType::Date32 => is_local(zone),
        _ => from.is_string() || (from.is_numeric() && *unit == TimeUnit::Microsecond),
    }
}

/// Arrow's cast, failing on values that don't fit. A timestamp rounds finer input, follows its zone's
/// wall clock, and reads a number as seconds since 1970.
pub fn cast_as_postgres(array: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    if !differs_from_arrow(array.data_type(), to) {
        return cast_with_options(array, to, &strict);
    }
    let DataType::Timestamp(unit, zone) = to else {
        let texts = cast(array, &DataType::Utf8View)?;
        let texts = texts.as_string_view().iter();
        if let DataType::Interval(_) = to {
            return cast_with_options(
                &texts.map(|text| text.map(spell_interval)).collect::<StringArray>(),
                to,
                &strict,
            );
        }
        let bytes = texts.map(|text| text.map(bytes_of).transpose()).collect::<Result<BinaryArray, _>>();
        return cast(
            &bytes.map_err(|error| ArrowError::CastError(format!("the text after \\x is not bytes: {error}")))?,
            to,
        );
    };
    let (second, zone) = (ticks_per_second(*unit), zone.as_deref().map(|zone| zone.parse().map(Zone)).transpose()?);
    let in_range =
        |ticks: Option<i64>| ticks.ok_or_else(|| ArrowError::CastError(format!("a value is out of range for {to}")));
    let instant = |local: i64| in_range(zone.map_or(Some(local), |zone| zone.instant_of(local, second)));
    let ticks: Int64Array = match array.data_type() {
        DataType::Timestamp(from_unit, from_zone) => {
            let (from_second, from_zone) =
                (ticks_per_second(*from_unit), from_zone.as_deref().map(|zone| zone.parse().map(Zone)).transpose()?);
            cast(array, &DataType::Int64)?.as_primitive::<Int64Type>().try_unary(|ticks| {
                let ticks = in_range(rescale(ticks, from_second, second))?;
                match (from_zone, zone) {
                    (Some(from_zone), None) => in_range(from_zone.wall_clock(ticks, second)),
                    (Some(_), Some(_)) => Ok(ticks),
                    (None, _) => instant(ticks),
                }
            })?
        }
        DataType::Date32 => cast(array, &DataType::Int64)?
            .as_primitive::<Int64Type>()
            .try_unary(|days| instant(in_range(rescale(days * 86_400, 1, second))?))?,
        text if text.is_string() => {
            let ticks = |seconds: i64, nanos: u32| {
                in_range(
                    rescale(seconds, 1, second)
                        .zip(rescale(nanos.into(), 1_000_000_000, second))
                        .and_then(|(whole, part)| whole.checked_add(part)),
                )
            };
            let parse = |text| {
                let text = with_seconds(text);
                match zone.map(|zone| string_to_datetime(&zone.0, &text)) {
                    Some(Ok(time)) => ticks(time.timestamp(), time.timestamp_subsec_nanos()),
                    // It has no zone, or is a wall clock that the zone repeats or skips.
                    _ => string_to_datetime(&chrono::Utc, &text)
                        .and_then(|time| instant(ticks(time.timestamp(), time.timestamp_subsec_nanos())?)),
                }
            };
            let texts = cast(array, &DataType::LargeUtf8)?;
            texts.as_string::<i64>().iter().map(|text| text.map(parse).transpose()).collect::<Result<_, _>>()?
        }
        _ => cast(array, &DataType::Float64)?.as_primitive::<Float64Type>().try_unary(|seconds| {
            in_range(
                (seconds.abs() < 9e12)
                    .then(|| seconds.trunc() as i64 * second + (seconds.fract() * second as f64).round() as i64),
            )
        })?,
    };
    retype(&(Arc::new(ticks) as ArrayRef), to)
}

/// People write `2026-01-01 10:30`, which PostgreSQL takes and Arrow does not.
fn with_seconds(text: &str) -> Cow<'_, str> {
    match text.trim().split_at_checked("2026-01-01 10:30".len()) {
        Some((minutes, rest)) if minutes.as_bytes()[13] == b':' && !rest.starts_with(':') => {
            format!("{minutes}:00{rest}").into()
        }
        _ => text.trim().into(),
    }
}

/// From one number of ticks per second to another, rounding halves up.
fn rescale(ticks: i64, from: i64, to: i64) -> Option<i64> {
    let step = from / to;
    if step <= 1 {
        ticks.checked_mul(to / from)
    } else {
        Some(ticks.div_euclid(step) + i64::from(2 * ticks.rem_euclid(step) >= step))
    }
}

/// [`cast_as_postgres`] as an expression.
pub fn timestamp_cast(value: Expr, to: DataType) -> Expr {
    cast_function(to).call(vec![value])
}

pub(super) fn cast_function(to: DataType) -> ScalarUDF {
    TimestampCast { to, signature: Signature::any(1, Volatility::Immutable) }.into()
}

/// The type that a function casts to, if it is [`timestamp_cast`]'s.
pub fn cast_target(function: &ScalarUDF) -> Option<&DataType> {
    Some(&function.inner().downcast_ref::<TimestampCast>()?.to)
}

/// The value and the type of a cast, Arrow's or [`timestamp_cast`].
pub fn as_cast(expr: &Expr) -> Option<(&Expr, &DataType)> {
    match expr {
        Expr::Cast(cast) => Some((&cast.expr, cast.field.data_type())),
        Expr::ScalarFunction(call) => Some((call.args.first()?, cast_target(&call.func)?)),
        _ => None,
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct TimestampCast {
    to: DataType,
    signature: Signature,
}

impl ScalarUDFImpl for TimestampCast {
    fn name(&self) -> &str {
        "cast_timestamp"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.to.clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        Ok(Field::new(self.name(), self.to.clone(), args.arg_fields[0].is_nullable()).into())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(cast_as_postgres(&call.args[0].to_array(call.number_rows)?, &self.to)?.into())
    }
}

/// `timezone(zone, time)`: an instant's wall clock in the zone, or the instant at which it shows a wall clock.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct AtTimeZone {
    signature: Signature,
    session_zone: Arc<str>,
}

impl AtTimeZone {
    pub fn new(options: &ConfigOptions) -> Self {
        Self { signature: Signature::user_defined(Volatility::Immutable), session_zone: session_zone(options).into() }
    }
}

impl ScalarUDFImpl for AtTimeZone {
    fn name(&self) -> &str {
        "timezone"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn with_updated_config(&self, options: &ConfigOptions) -> Option<ScalarUDF> {
        Some(Self::new(options).into())
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        match types {
            [zone, time @ DataType::Timestamp(..)] if zone.is_string() => Ok(vec![DataType::Utf8, time.clone()]),
            [zone, _] if zone.is_string() => Ok(vec![
                DataType::Utf8,
                DataType::Timestamp(TimeUnit::Microsecond, Some(Arc::clone(&self.session_zone))),
            ]),
            _ => plan_err!("use timestamp AT TIME ZONE 'name'"),
        }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        let DataType::Timestamp(unit, zone) = &types[1] else { return plan_err!("AT TIME ZONE takes a timestamp") };
        Ok(DataType::Timestamp(*unit, zone.is_none().then(|| Arc::clone(&self.session_zone))))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (ColumnarValue::Scalar(zone), DataType::Timestamp(unit, result_zone)) = (&call.args[0], call.return_type())
        else {
            return plan_err!("AT TIME ZONE takes a constant zone");
        };
        let name = zone
            .try_as_str()
            .flatten()
            .and_then(Zone::spelling)
            .ok_or_else(|| exec_datafusion_err!("'{zone}' is not a time zone"))?;
        let (times, local) = (call.args[1].to_array(call.number_rows)?, DataType::Timestamp(*unit, Some(name.into())));
        Ok(match result_zone {
            Some(_) => retype(&cast_as_postgres(&times, &local)?, call.return_type())?.into(),
            None => cast_as_postgres(&retype(&times, &local)?, call.return_type())?.into(),
        })
    }
}
