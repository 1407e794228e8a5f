//! `sum` and `avg`: which [`Total`] each type uses, and how it becomes a result.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, PrimitiveArray};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::cast;
use arrow::datatypes::*;
use datafusion::common::{DataFusionError, exec_datafusion_err, plan_err};
use datafusion::error::Result;
use num_bigint::BigInt;

use super::call::{Call, Kind};
use super::total::{Addend, Total, Totals};
use super::{Aggregator, Removal, Rows};
use crate::arrays::retype;

/// The type that `sum` or `avg` casts its argument to.
pub fn input_type(kind: Kind, argument: &DataType) -> Result<DataType> {
    Ok(match argument {
        DataType::Dictionary(_, values) => return input_type(kind, values),
        DataType::Decimal32(precision, scale) | DataType::Decimal64(precision, scale) => {
            DataType::Decimal128(*precision, *scale)
        }
        DataType::Decimal128(..) | DataType::Decimal256(..) | DataType::Duration(_) => argument.clone(),
        DataType::Interval(_) if kind == Kind::Sum => DataType::Interval(IntervalUnit::MonthDayNano),
        signed if signed.is_signed_integer() || signed.is_null() => DataType::Int64,
        unsigned if unsigned.is_unsigned_integer() => DataType::UInt64,
        float if float.is_floating() => DataType::Float64,
        other => return plan_err!("values of type {other} can't be added up"),
    })
}

pub fn aggregator(call: &Call) -> Result<Box<dyn Aggregator>> {
    fn total<T: Addend>(call: &Call, finish: fn(&Call, Totals<T>) -> Result<ArrayRef>) -> Box<dyn Aggregator> {
        let call = call.clone();
        Box::new(Total::<T>::new(Box::new(move |states| finish(&call, Totals::of(states)))))
    }
    let mean = call.kind == Kind::Avg;
    Ok(match &call.inputs[0] {
        DataType::Float64 if mean => total::<Float64Type>(call, |_, totals| Ok(float_mean(&totals, |sum| sum))),
        DataType::Int64 if mean => total::<Int64Type>(call, |_, totals| Ok(float_mean(&totals, |sum| sum as f64))),
        DataType::UInt64 if mean => total::<UInt64Type>(call, |_, totals| Ok(float_mean(&totals, |sum| sum as f64))),
        DataType::Decimal128(..) if mean => {
            total::<Decimal128Type>(call, |call, totals| exact_mean(call, &totals, i256::from_i128, i256::to_i128))
        }
        DataType::Decimal256(..) if mean => {
            total::<Decimal256Type>(call, |call, totals| exact_mean(call, &totals, |sum| sum, Some))
        }
        DataType::Float64 => total::<Float64Type>(call, sum),
        DataType::Int64 => total::<Int64Type>(call, sum),
        DataType::UInt64 => total::<UInt64Type>(call, sum),
        DataType::Decimal128(..) => total::<Decimal128Type>(call, sum),
        DataType::Decimal256(..) => total::<Decimal256Type>(call, sum),
        DataType::Duration(_) => {
            let finish = if mean { duration_mean } else { sum };
            Box::new(Components { totals: vec![total::<Int64Type>(call, finish)], call: call.clone() })
        }
        DataType::Interval(_) => {
            let part = Call { output: DataType::Int64, ..call.clone() };
            Box::new(Components {
                totals: (0..3).map(|_| total::<Int64Type>(&part, sum)).collect(),
                call: call.clone(),
            })
        }
        other => return plan_err!("{} can't take values of type {other}", call.name),
    })
}

fn overflow(call: &Call) -> DataFusionError {
    exec_datafusion_err!("overflow: {} does not fit in {}; cast its argument to a wider type", call.name, call.output)
}

fn groups_with_input(counts: &[i64]) -> Option<NullBuffer> {
    counts.contains(&0).then(|| NullBuffer::new(BooleanBuffer::collect_bool(counts.len(), |group| counts[group] != 0)))
}

/// Gives raw values the call's result type, if they fit its precision.
fn as_output<T: ArrowPrimitiveType>(call: &Call, values: PrimitiveArray<T>) -> Result<ArrayRef> {
    let array = retype(&(Arc::new(values) as ArrayRef), &call.output)?;
    let fits = match call.output {
        DataType::Decimal128(precision, _) => {
            array.as_primitive::<Decimal128Type>().validate_decimal_precision(precision).is_ok()
        }
        DataType::Decimal256(precision, _) => {
            array.as_primitive::<Decimal256Type>().validate_decimal_precision(precision).is_ok()
        }
        _ => true,
    };
    if fits { Ok(array) } else { Err(overflow(call)) }
}

fn sum<T: Addend>(call: &Call, totals: Totals<T>) -> Result<ArrayRef> {
    if totals.carries.iter().fold(0, |any, carry| any | carry) != 0 {
        return Err(overflow(call));
    }
    as_output(call, PrimitiveArray::<T>::new(totals.wrapped.values().clone(), groups_with_input(totals.counts)))
}

fn float_mean<T: Addend>(totals: &Totals<T>, to_float: impl Fn(T::Native) -> f64) -> ArrayRef {
    let means = totals.wrapped.values().iter().zip(totals.counts).enumerate().map(|(group, (&wrapped, &count))| {
        let carried = if T::EXACT { totals.carries[group] as f64 * 2f64.powi(64) } else { 0.0 };
        (to_float(wrapped) + carried) / count as f64
    });
    Arc::new(Float64Array::new(means.collect(), groups_with_input(totals.counts)))
}

fn duration_mean(call: &Call, totals: Totals<Int64Type>) -> Result<ArrayRef> {
    exact_mean(call, &totals, i256::from, |mean| mean.to_i128()?.try_into().ok())
}

/// The mean at the result's scale, with halves rounded away from zero.
fn exact_mean<T: Addend>(
    call: &Call,
    totals: &Totals<T>,
    widen: fn(T::Native) -> i256,
    narrow: fn(i256) -> Option<T::Native>,
) -> Result<ArrayRef> {
    let scale = |of: &DataType| match of {
        DataType::Decimal128(_, scale) | DataType::Decimal256(_, scale) => *scale,
        _ => 0,
    };
    let twice_factor = 2 * 10i64.pow((scale(&call.output) - scale(&call.inputs[0])).unsigned_abs().into());
    let mean = |group: usize| {
        let (wrapped, carry, count) =
            (widen(totals.wrapped.value(group)), totals.carries[group], totals.counts[group].max(1));
        let small = wrapped.to_i128().filter(|_| carry == 0).and_then(|sum| sum.checked_mul(twice_factor.into()));
        let twice_mean = match small {
            Some(scaled) => i256::from_i128(scaled / i128::from(count)),
            None => {
                let sum = BigInt::from_signed_bytes_le(&wrapped.to_le_bytes())
                    + (BigInt::from(carry) << (8 * size_of::<T::Native>()));
                i256::from_string(&(sum * twice_factor / count).to_string())?
            }
        };
        narrow(twice_mean.checked_add(twice_mean.signum())? / i256::from(2))
    };
    let means = (0..totals.counts.len()).map(mean).collect::<Option<Vec<_>>>().ok_or_else(|| overflow(call))?;
    as_output(call, PrimitiveArray::<T>::new(means.into(), groups_with_input(totals.counts)))
}

/// A duration as one integer total, or an interval as three: months, days and nanoseconds.
struct Components {
    totals: Vec<Box<dyn Aggregator>>,
    call: Call,
}

/// State columns of one exact total.
const TOTAL_COLUMNS: usize = 3;

impl Components {
    fn feed(
        &mut self,
        arguments: &[ArrayRef],
        take: impl Fn(&mut dyn Aggregator, &[ArrayRef]) -> Result<()>,
    ) -> Result<()> {
        let Some(intervals) = arguments[0].as_primitive_opt::<IntervalMonthDayNanoType>() else {
            return take(&mut *self.totals[0], &[cast(&arguments[0], &DataType::Int64)?]);
        };
        let parts: [fn(IntervalMonthDayNano) -> i64; 3] =
            [|of| of.months.into(), |of| of.days.into(), |of| of.nanoseconds];
        self.totals
            .iter_mut()
            .zip(parts)
            .try_for_each(|(total, part)| take(&mut **total, &[Arc::new(intervals.unary::<_, Int64Type>(part))]))
    }
}

impl Aggregator for Components {
    fn resize(&mut self, groups: usize) {
        self.totals.iter_mut().for_each(|total| total.resize(groups));
    }

    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        self.feed(arguments, |total, values| total.update(values, rows))
    }

    fn removal(&self) -> Removal {
        Removal::Subtract
    }

    fn retract(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        self.feed(arguments, |total, values| total.retract(values, rows))
    }

    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()> {
        self.totals
            .iter_mut()
            .zip(states.chunks(TOTAL_COLUMNS))
            .try_for_each(|(total, states)| total.merge(states, rows))
    }

    fn state(&mut self) -> Result<Vec<ArrayRef>> {
        Ok(self.totals.iter_mut().map(|total| total.state()).collect::<Result<Vec<_>>>()?.concat())
    }

    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef> {
        let parts = self.totals.iter().zip(states.chunks(TOTAL_COLUMNS)).map(|(total, states)| total.finish(states));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let [months, days, nanoseconds] = &parts[..] else { return Ok(Arc::clone(&parts[0])) };
        let interval = |group| {
            let [months, days, nanoseconds] =
                [months, days, nanoseconds].map(|part| part.as_primitive::<Int64Type>().value(group));
            Some(IntervalMonthDayNano::new(months.try_into().ok()?, days.try_into().ok()?, nanoseconds))
        };
        let intervals =
            (0..months.len()).map(interval).collect::<Option<Vec<_>>>().ok_or_else(|| overflow(&self.call))?;
        Ok(Arc::new(PrimitiveArray::<IntervalMonthDayNanoType>::new(intervals.into(), months.nulls().cloned())))
    }

    fn size(&self) -> usize {
        self.totals.iter().map(|total| total.size()).sum()
    }
}
