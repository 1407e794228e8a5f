//! Running totals that never overflow, behind `sum` and `avg`.
//!
//! State: the total wrapped to the input's width, the count of non-NULL inputs and, for exact types,
//! the *carry*: how many times the total wrapped, signed. The true total is `wrapped + carry × 2^bits`,
//! so a 64-bit input has a 128-bit total, and the common case costs one addition.
//!
//! In place of the carry, a float total has its *wear*: the summed magnitude of the values taken out of
//! it. Their rounding errors stay behind, so a total that is small beside its wear must be recomputed.

use std::sync::Arc;

use arrow::array::{ArrayRef, ArrowNativeTypeOp, ArrowNumericType, AsArray, Float64Array, Int64Array, PrimitiveArray};
use arrow::datatypes::{Decimal128Type, Decimal256Type, Float64Type, Int64Type, UInt64Type, i256};
use datafusion::error::Result;

use super::{Aggregator, Removal, Rows};
use crate::arrays::vectorised;

/// The most wear, as a multiple of a float total, which keeps its relative error near 1e-11.
const MAX_WEAR: f64 = 65_536.0;

/// A type that can be totalled.
pub trait Addend: ArrowNumericType + Sized {
    /// Whether the total can wrap, and so has a carry.
    const EXACT: bool = true;

    /// The wrapped sum, and the carry out of it: -1, 0 or 1.
    fn add(left: Self::Native, right: Self::Native) -> (Self::Native, i64);

    /// The size of a float.
    fn magnitude(_: Self::Native) -> f64 {
        0.0
    }

    /// The sum of a whole array, where a vectorised loop can give it without wrapping.
    fn quick_sum(_: &PrimitiveArray<Self>) -> Option<Self::Native> {
        None
    }
}

#[inline]
fn add_signed<N: ArrowNativeTypeOp>(left: N, right: N, (sum, wrapped): (N, bool)) -> (N, i64) {
    debug_assert!(sum == left.add_wrapping(right));
    (sum, if wrapped { if right < N::ZERO { -1 } else { 1 } } else { 0 })
}

impl Addend for Int64Type {
    #[inline]
    fn add(left: i64, right: i64) -> (i64, i64) {
        add_signed(left, right, left.overflowing_add(right))
    }

    fn quick_sum(values: &Int64Array) -> Option<i64> {
        // Fewer than 2^16 values within ±2^47 can't wrap.
        const BOUND: i64 = 1 << 47;
        let list: &[i64] = values.values();
        let (sum, spread) = vectorised!({
            let (mut sum, mut spread) = (0i64, 0);
            for value in list {
                (sum, spread) = (sum.wrapping_add(*value), spread | value.wrapping_add(BOUND));
            }
            (sum, spread)
        });
        let safe = (0..2 * BOUND).contains(&spread) && values.len() < 1 << 16;
        safe.then(|| {
            if arrow::array::Array::null_count(values) == 0 { sum } else { arrow::compute::sum(values).unwrap_or(0) }
        })
    }
}

impl Addend for UInt64Type {
    #[inline]
    fn add(left: u64, right: u64) -> (u64, i64) {
        let (sum, wrapped) = left.overflowing_add(right);
        (sum, wrapped.into())
    }
}

impl Addend for Decimal128Type {
    #[inline]
    fn add(left: i128, right: i128) -> (i128, i64) {
        add_signed(left, right, left.overflowing_add(right))
    }

    fn quick_sum(values: &PrimitiveArray<Self>) -> Option<i128> {
        // Fewer than 2^32 values of up to 28 digits can't wrap.
        (values.precision() <= 28 && values.len() < 1 << 32).then(|| arrow::compute::sum(values).unwrap_or(0))
    }
}

impl Addend for Decimal256Type {
    #[inline]
    fn add(left: i256, right: i256) -> (i256, i64) {
        add_signed(left, right, (left.wrapping_add(right), left.checked_add(right).is_none()))
    }
}

impl Addend for Float64Type {
    const EXACT: bool = false;

    #[inline]
    fn add(left: f64, right: f64) -> (f64, i64) {
        (left + right, 0)
    }

    fn magnitude(value: f64) -> f64 {
        value.abs()
    }

    fn quick_sum(values: &PrimitiveArray<Self>) -> Option<f64> {
        arrow::compute::sum(values)
    }
}

/// A total's state columns, typed.
pub struct Totals<'a, T: Addend> {
    pub wrapped: &'a PrimitiveArray<T>,
    pub counts: &'a [i64],
    /// Empty for floats.
    pub carries: &'a [i64],
}

impl<'a, T: Addend> Totals<'a, T> {
    pub fn of(states: &'a [ArrayRef]) -> Self {
        let integers = |at: usize| &states[at].as_primitive::<Int64Type>().values()[..];
        Self {
            wrapped: states[0].as_primitive(),
            counts: integers(1),
            carries: if T::EXACT { integers(2) } else { &[] },
        }
    }
}

/// Turns a total's state columns into results.
pub type Finish = Box<dyn Fn(&[ArrayRef]) -> Result<ArrayRef> + Send>;

pub struct Total<T: Addend> {
    /// Each group's wrapped total and count, side by side so that a row touches one cache line.
    slots: Vec<(T::Native, i64)>,
    carries: Vec<i64>,
    wear: Vec<f64>,
    finish: Finish,
}

impl<T: Addend> Total<T> {
    pub fn new(finish: Finish) -> Self {
        Self { slots: Vec::new(), carries: Vec::new(), wear: Vec::new(), finish }
    }

    #[inline]
    fn add(slot: &mut (T::Native, i64), value: T::Native, count: i64) -> i64 {
        let (sum, carry) = T::add(slot.0, value);
        *slot = (sum, slot.1 + count);
        carry
    }
}

impl<T: Addend> Aggregator for Total<T> {
    fn resize(&mut self, groups: usize) {
        self.slots.resize(groups, (T::Native::ZERO, 0));
        self.carries.resize(if T::EXACT { groups } else { 0 }, 0);
        self.wear.resize(if T::EXACT { 0 } else { groups }, 0.0);
    }

    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        let (array, rows) = (arguments[0].as_primitive::<T>(), rows.non_null(&arguments[0]));
        let (values, slots, carries): (&[T::Native], &mut [_], &mut [_]) =
            (array.values(), &mut self.slots, &mut self.carries);
        if rows.is_ungrouped() {
            let mut carry = 0;
            match rows.is_whole(array).then(|| T::quick_sum(array)).flatten() {
                Some(sum) => carry = Self::add(&mut slots[0], sum, rows.count() as i64),
                None => rows.fold(slots, |slot, row| carry += Self::add(slot, values[row], 1)),
            }
            carries.iter_mut().for_each(|total| *total += carry);
        } else {
            rows.for_each(|row, group| match Self::add(&mut slots[group], values[row], 1) {
                0 => {}
                carry => carries[group] += carry,
            });
        }
        Ok(())
    }

    fn removal(&self) -> Removal {
        Removal::Subtract
    }

    fn retract(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        let values: &[T::Native] = arguments[0].as_primitive::<T>().values();
        rows.non_null(&arguments[0]).for_each(|row, group| {
            let (total, count) = self.slots[group];
            let rest = total.sub_wrapping(values[row]);
            self.slots[group] = (rest, count - 1);
            if T::EXACT {
                self.carries[group] -= T::add(rest, values[row]).1;
            } else {
                self.wear[group] += T::magnitude(values[row]);
            }
        });
        Ok(())
    }

    fn has_drifted(&self, group: usize) -> bool {
        let (total, wear) = (T::magnitude(self.slots[group].0), self.wear.get(group).copied().unwrap_or(0.0));
        // An infinite total may be an overflow that the removed values caused.
        wear != 0.0 && !(total.is_finite() && wear / MAX_WEAR <= total)
    }

    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()> {
        let totals = Totals::<T>::of(states);
        let wrapped: &[T::Native] = totals.wrapped.values();
        let wear: &[f64] = if T::EXACT { &[] } else { states[2].as_primitive::<Float64Type>().values() };
        rows.for_each(|row, group| {
            let carry = Self::add(&mut self.slots[group], wrapped[row], totals.counts[row]);
            if T::EXACT {
                self.carries[group] += carry + totals.carries[row];
            } else if self.slots[group].1 == 0 {
                // With no values left, there is no error left either.
                (self.slots[group].0, self.wear[group]) = (T::Native::ZERO, 0.0);
            } else {
                self.wear[group] += wear[row];
            }
        });
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ArrayRef>> {
        Ok(vec![
            Arc::new(PrimitiveArray::<T>::from_iter_values(self.slots.iter().map(|slot| slot.0))),
            Arc::new(Int64Array::from_iter_values(self.slots.iter().map(|slot| slot.1))),
            if T::EXACT {
                Arc::new(Int64Array::from(self.carries.clone()))
            } else {
                Arc::new(Float64Array::from(self.wear.clone()))
            },
        ])
    }

    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef> {
        (self.finish)(states)
    }

    fn size(&self) -> usize {
        size_of::<(T::Native, i64)>() * self.slots.capacity()
            + size_of::<i64>() * (self.carries.capacity() + self.wear.capacity())
    }
}
