//! Casts to microsecond timestamps that round finer input, as PostgreSQL does. Arrow's truncate.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::array::{ArrayRef, AsArray, TimestampMicrosecondArray};
use arrow::compute::kernels::cast_utils::string_to_datetime;
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{
    DataType, Field, FieldRef, Float64Type, TimeUnit, TimestampMicrosecondType, TimestampNanosecondType,
};
use arrow::error::ArrowError;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::UTC;

/// Whether [`cast_rounding_time`] differs from Arrow's cast between these types.
pub fn needs_rounding(from: &DataType, to: &DataType) -> bool {
    matches!(to, DataType::Timestamp(TimeUnit::Microsecond, _))
        && (from.is_string() || from.is_numeric() || matches!(from, DataType::Timestamp(TimeUnit::Nanosecond, _)))
}

/// Arrow's cast, failing on values that don't fit. A microsecond timestamp rounds finer input and
/// reads a number as seconds since 1970.
pub fn cast_rounding_time(array: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let (DataType::Timestamp(_, zone), true) = (to, needs_rounding(array.data_type(), to)) else {
        return cast_with_options(array, to, &strict);
    };
    let micros: TimestampMicrosecondArray = match array.data_type() {
        DataType::Timestamp(_, source_zone) => {
            let rounded =
                array.as_primitive::<TimestampNanosecondType>().unary::<_, TimestampMicrosecondType>(round_nanoseconds);
            return cast_with_options(&rounded.with_timezone_opt(source_zone.clone()), to, &strict);
        }
        text if text.is_string() => {
            let zone: Tz = zone.as_deref().unwrap_or(UTC).parse()?;
            let parse = |text| {
                string_to_datetime(&zone, &with_seconds(text))
                    .map(|time| time.timestamp() * 1_000_000 + round_nanoseconds(time.timestamp_subsec_nanos().into()))
            };
            cast(array, &DataType::Utf8View)?
                .as_string_view()
                .iter()
                .map(|text| text.map(parse).transpose())
                .collect::<Result<_, _>>()?
        }
        _ => cast(array, &DataType::Float64)?.as_primitive::<Float64Type>().try_unary(|seconds| {
            let whole = (seconds.abs() < 9e12).then_some(seconds.trunc() as i64);
            let whole = whole
                .ok_or_else(|| ArrowError::CastError(format!("{seconds} seconds is out of range for a timestamp")))?;
            Ok::<_, ArrowError>(whole * 1_000_000 + (seconds.fract() * 1e6).round() as i64)
        })?,
    };
    Ok(Arc::new(micros.with_timezone_opt(zone.clone())))
}

/// People write `2026-01-01 10:30`, which PostgreSQL takes and Arrow does not.
fn with_seconds(text: &str) -> Cow<'_, str> {
    match text.trim().split_at_checked("2026-01-01 10:30".len()) {
        Some((minutes, rest)) if minutes.as_bytes()[13] == b':' && !rest.starts_with(':') => format!("{minutes}:00{rest}").into(),
        _ => text.trim().into(),
    }
}

/// To the nearest microsecond, ties to even.
fn round_nanoseconds(nanoseconds: i64) -> i64 {
    let (micros, rest) = (nanoseconds.div_euclid(1000), nanoseconds.rem_euclid(1000));
    micros + i64::from(rest + (micros & 1) > 500)
}

/// [`cast_rounding_time`] as an expression.
pub fn timestamp_cast(value: Expr, to: DataType) -> Expr {
    ScalarUDF::from(TimestampCast { to, signature: Signature::any(1, Volatility::Immutable) }).call(vec![value])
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
        Ok(cast_rounding_time(&call.args[0].to_array(call.number_rows)?, &self.to)?.into())
    }
}
