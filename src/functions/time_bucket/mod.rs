//! `time_bucket(width, time [, zone] [, origin] [, offset])`, with TimescaleDB's results.
//!
//! This file reads the arguments; [`grid`] does the arithmetic.

mod grid;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Int64Type, IntervalMonthDayNano, IntervalUnit, TimeUnit};
use datafusion::common::{ScalarValue, exec_datafusion_err, exec_err, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};

pub use self::grid::{BucketGrid, DEFAULT_ORIGIN_DAY, NANOS_PER_DAY, floor_to};
use self::grid::{Clock, Grid};
use super::zone::Zone;
use super::{cast_as_postgres, session_zone};
use crate::arrays::{ordinals, retype};

const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct TimeBucket {
    signature: Signature,
    session_zone: Arc<str>,
}

impl TimeBucket {
    pub fn new(options: &ConfigOptions) -> Self {
        Self { signature: Signature::user_defined(Volatility::Immutable), session_zone: session_zone(options).into() }
    }

    /// Buckets `times` on the one grid that `width` and `rest` describe.
    fn bucket(&self, width: &ScalarValue, times: &ArrayRef, rest: &[ScalarValue]) -> Result<ArrayRef> {
        if width.is_null() || rest.iter().any(ScalarValue::is_null) {
            return Ok(arrow::array::new_null_array(times.data_type(), times.len()));
        }
        let strict = CastOptions { safe: false, ..CastOptions::default() };
        let ticks = cast_with_options(times, &DataType::Int64, &strict)?;
        let ticks = ticks.as_primitive::<Int64Type>();
        let out_of_range = || exec_datafusion_err!("time_bucket: the bucket is out of range for {}", times.data_type());
        let starts: Int64Array = if let ScalarValue::Int64(Some(width)) = *width {
            if width <= 0 {
                return exec_err!("time_bucket: the width must be greater than 0");
            }
            let offset = if let [ScalarValue::Int64(Some(offset))] = rest { *offset } else { 0 };
            let phase = offset.rem_euclid(width);
            ticks.try_unary(|value| floor_to(value, width, phase).ok_or_else(out_of_range))?
        } else {
            let grid = self.grid(width, times.data_type(), rest)?;
            ticks.try_unary(|time| grid.start_of(time).ok_or_else(out_of_range))?
        };
        match times.data_type() {
            timestamp @ DataType::Timestamp(..) => Ok(retype(&(Arc::new(starts) as ArrayRef), timestamp)?),
            other => cast_with_options(&starts, other, &strict).map_err(|_| out_of_range()),
        }
    }

    fn grid(&self, width: &ScalarValue, time_type: &DataType, rest: &[ScalarValue]) -> Result<Grid> {
        let (mut zone, mut origin, mut offset) = (None, None, None);
        for argument in rest {
            // Text can spell any of the three.
            let text = argument.try_as_str().flatten();
            let repeated = if let Some(named) = text.and_then(Zone::spelling).and_then(|name| name.parse().ok()) {
                zone.replace(Zone(named)).is_some()
            } else if let Some(time) = (argument.data_type() != INTERVAL)
                .then(|| cast_as_postgres(&argument.to_array().ok()?, time_type).ok())
                .flatten()
            {
                origin.replace(ordinals(&time)?[0]).is_some()
            } else if let Ok(shift) = interval(argument) {
                offset.replace(shift).is_some()
            } else {
                return exec_err!("time_bucket: '{argument}' is not a time zone, an origin or an offset");
            };
            if repeated {
                return exec_err!(
                    "time_bucket takes one zone, one origin and one offset at most; '{argument}' is a second"
                );
            }
        }
        let clock = match time_type {
            DataType::Timestamp(unit, None) if zone.is_some() => {
                Clock::timestamps(*unit, Some(Zone(self.session_zone.parse()?)), zone)
            }
            DataType::Timestamp(unit, _) => Clock::timestamps(*unit, None, zone),
            _ if zone.is_some() => return exec_err!("time_bucket: a date has no time zone; cast it to TIMESTAMPTZ"),
            _ => Clock::dates(),
        };
        Grid::new(clock, interval(width)?, origin, offset.unwrap_or_default())
    }
}

/// The grid of a call with constant arguments, if `function` is `time_bucket`.
pub fn time_bucket_grid(
    function: &ScalarUDF,
    width: &ScalarValue,
    time_type: &DataType,
    rest: &[ScalarValue],
) -> Option<BucketGrid> {
    let function = function.inner().downcast_ref::<TimeBucket>().filter(|_| !rest.iter().any(ScalarValue::is_null))?;
    let ScalarValue::Int64(width) = *width else { return function.grid(width, time_type, rest).ok()?.shape() };
    let width = width.filter(|width| *width > 0 && time_type.is_signed_integer())?;
    let offset = if let [ScalarValue::Int64(Some(offset))] = rest { *offset } else { 0 };
    Some(BucketGrid { monthly: false, width, phase: offset.rem_euclid(width), clock: None })
}

fn interval(value: &ScalarValue) -> Result<IntervalMonthDayNano> {
    match value.cast_to(&INTERVAL)? {
        ScalarValue::IntervalMonthDayNano(Some(interval)) => Ok(interval),
        _ => exec_err!("time_bucket: '{value}' is not an interval"),
    }
}

impl ScalarUDFImpl for TimeBucket {
    fn name(&self) -> &str {
        "time_bucket"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn with_updated_config(&self, options: &ConfigOptions) -> Option<ScalarUDF> {
        Some(Self::new(options).into())
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let usage = || {
            plan_err!(
                "use time_bucket(interval, timestamp or date [, zone] [, origin] [, offset]) or time_bucket(integer, integer [, offset])"
            )
        };
        let [width, time, rest @ ..] = types else { return usage() };
        let is_interval = |of: &DataType| matches!(of, DataType::Interval(_) | DataType::Duration(_));
        if time.is_integer() && rest.len() <= 1 && types.iter().all(|of| of.is_integer() || of.is_null()) {
            return Ok([DataType::Int64, time.clone(), DataType::Int64].into_iter().take(types.len()).collect());
        }
        let time = match time {
            DataType::Timestamp(..) => time.clone(),
            DataType::Date32 | DataType::Date64 => DataType::Date32,
            text if text.is_string() || text.is_null() => {
                DataType::Timestamp(TimeUnit::Microsecond, Some(Arc::clone(&self.session_zone)))
            }
            _ => return usage(),
        };
        if rest.len() > 3
            || !(is_interval(width) || width.is_string() || width.is_null())
            || rest.iter().any(DataType::is_numeric)
        {
            return usage();
        }
        let rest = rest.iter().map(|of| if is_interval(of) { INTERVAL } else { of.clone() });
        Ok([INTERVAL, time].into_iter().chain(rest).collect())
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[1].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let times = call.args[1].to_array(call.number_rows)?;
        let bucket_with_grid_of = |row: usize, times: &ArrayRef| {
            let value = |argument: &ColumnarValue| match argument {
                ColumnarValue::Scalar(value) => Ok(value.clone()),
                ColumnarValue::Array(values) => ScalarValue::try_from_array(values, row),
            };
            self.bucket(&value(&call.args[0])?, times, &call.args[2..].iter().map(value).collect::<Result<Vec<_>>>()?)
        };
        if times.is_empty() {
            return Ok(times.into());
        }
        if call.args.iter().enumerate().all(|(at, argument)| at == 1 || matches!(argument, ColumnarValue::Scalar(_))) {
            return Ok(bucket_with_grid_of(0, &times)?.into());
        }
        let starts =
            (0..times.len()).map(|row| bucket_with_grid_of(row, &times.slice(row, 1))).collect::<Result<Vec<_>>>()?;
        Ok(arrow::compute::concat(&starts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?.into())
    }
}
