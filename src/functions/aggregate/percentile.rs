//! Exact `median` and `percentile_cont`. State: the list of every value, in no order.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{ArrayRef, ArrowNativeTypeOp, AsArray, PrimitiveArray};
use arrow::compute::cast;
use arrow::datatypes::{ArrowNativeType, ArrowPrimitiveType, DataType, Decimal128Type, Decimal256Type, Float64Type};
use datafusion::error::Result;

use super::distinct::lists_of;
use super::{Aggregator, Rows};
use crate::arrays::canonical_floats;

pub fn aggregator(output: &DataType, fraction: f64) -> Box<dyn Aggregator> {
    fn new<T: ArrowPrimitiveType>(
        kept: DataType,
        output: &DataType,
        fraction: f64,
        between: Between<T>,
    ) -> Box<dyn Aggregator> {
        Box::new(Percentile::<T> {
            kept,
            output: output.clone(),
            fraction,
            between,
            groups: Vec::new(),
            value_count: 0,
        })
    }
    match *output {
        DataType::Decimal32(precision, scale)
        | DataType::Decimal64(precision, scale)
        | DataType::Decimal128(precision, scale) => {
            new::<Decimal128Type>(DataType::Decimal128(precision, scale), output, fraction, midpoint)
        }
        DataType::Decimal256(..) => new::<Decimal256Type>(output.clone(), output, fraction, midpoint),
        _ => new::<Float64Type>(DataType::Float64, output, fraction, interpolate),
    }
}

/// The value `weight` of the way from `low` to `high`.
pub fn interpolate(low: f64, high: f64, weight: f64) -> f64 {
    match high - low {
        _ if low == high => low,
        span if span.is_finite() => low + span * weight,
        _ => low * (1.0 - weight) + high * weight,
    }
}

/// Halfway between two decimals, with halves rounded away from zero. Only `median` takes decimals.
fn midpoint<N: ArrowNativeTypeOp>(low: N, high: N, _: f64) -> N {
    let two = N::usize_as(2);
    let halves = low.div_wrapping(two).add_wrapping(high.div_wrapping(two));
    let rest = low.mod_wrapping(two).add_wrapping(high.mod_wrapping(two));
    let toward_zero = rest.div_wrapping(two);
    let away_from_zero = halves.is_zero() || (halves < N::ZERO) == (rest < N::ZERO);
    halves.add_wrapping(if away_from_zero && toward_zero.is_zero() { rest } else { toward_zero })
}

/// The zero-based rank at or below a fraction of `count` values, and how far past it the fraction lies.
pub fn rank(fraction: f64, count: u64) -> (u64, f64) {
    let position = fraction * (count - 1) as f64;
    (position as u64, position.fract())
}

type Between<T> =
    fn(<T as ArrowPrimitiveType>::Native, <T as ArrowPrimitiveType>::Native, f64) -> <T as ArrowPrimitiveType>::Native;

struct Percentile<T: ArrowPrimitiveType> {
    kept: DataType,
    output: DataType,
    fraction: f64,
    between: Between<T>,
    groups: Vec<Vec<T::Native>>,
    value_count: usize,
}

fn select<T: ArrowPrimitiveType>(values: &mut [T::Native], fraction: f64, between: Between<T>) -> Option<T::Native> {
    let order = |left: &T::Native, right: &T::Native| -> Ordering { left.compare(*right) };
    let (rank, weight) = (!values.is_empty()).then(|| rank(fraction, values.len() as u64))?;
    let (_, low, above) = values.select_nth_unstable_by(rank.as_usize(), order);
    Some(if weight == 0.0 { *low } else { between(*low, above.iter().copied().min_by(order)?, weight) })
}

impl<T: ArrowPrimitiveType> Percentile<T> {
    fn as_output(&self, results: PrimitiveArray<T>) -> Result<ArrayRef> {
        Ok(cast(&results.with_data_type(self.kept.clone()), &self.output)?)
    }
}

impl<T: ArrowPrimitiveType> Aggregator for Percentile<T> {
    fn resize(&mut self, groups: usize) {
        self.groups.resize_with(groups, Vec::new);
    }

    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        let array = canonical_floats(&cast(&arguments[0], &self.kept)?)?;
        let (values, rows): (&[T::Native], _) = (array.as_primitive::<T>().values(), rows.non_null(&array));
        if rows.is_ungrouped() && rows.count() == values.len() {
            self.groups[0].extend_from_slice(values);
        } else {
            rows.for_each(|row, group| self.groups[group].push(values[row]));
        }
        self.value_count += rows.count();
        Ok(())
    }

    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()> {
        let lists = states[0].as_list::<i64>();
        let (offsets, values) = (lists.value_offsets(), lists.values().as_primitive::<T>().values());
        rows.for_each(|row, group| {
            let list = &values[offsets[row] as usize..offsets[row + 1] as usize];
            self.groups[group].extend_from_slice(list);
            self.value_count += list.len();
        });
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ArrayRef>> {
        let values = PrimitiveArray::<T>::new(self.groups.concat().into(), None).with_data_type(self.kept.clone());
        Ok(vec![lists_of(Arc::new(values), self.groups.iter().map(Vec::len))?])
    }

    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef> {
        let lists = states[0].as_list::<i64>();
        let values = lists.values().as_primitive::<T>().values();
        let of_list = |bounds: &[i64]| {
            select::<T>(&mut values[bounds[0] as usize..bounds[1] as usize].to_vec(), self.fraction, self.between)
        };
        self.as_output(lists.value_offsets().windows(2).map(of_list).collect())
    }

    fn result(&mut self) -> Result<ArrayRef> {
        let results = self.groups.iter_mut().map(|values| select::<T>(values, self.fraction, self.between)).collect();
        self.as_output(results)
    }

    fn size(&self) -> usize {
        // A growing vector holds up to twice its length.
        size_of::<Vec<T::Native>>() * self.groups.capacity() + 2 * size_of::<T::Native>() * self.value_count
    }
}
