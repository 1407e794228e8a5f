//! Loops over whole columns, in the widest vectors that the processor has.
//!
//! Arrow's kernels are compiled for the oldest processor of each family, which can't compare 64-bit integers.

use std::ops::RangeInclusive;

use arrow::buffer::BooleanBuffer;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f64x8, i64x8, mask64x8, u8x64};

/// Compiles an expression for each width of vector. Only what is inlined into it gains, so it should hold plain loops.
/// Their totals must be declared inside it, or they are kept in memory and added one at a time.
macro_rules! vectorised {
    ($work:expr) => {
        fearless_simd::dispatch!(fearless_simd::Level::new(), _ => $work)
    };
}
pub(crate) use vectorised;

/// What a pass over some floats found.
pub struct FloatBounds {
    /// The least and greatest, leaving out NaN. Either zero may stand for the other.
    pub ends: Option<(f64, f64)>,
    pub has_nan: bool,
}

pub fn float_bounds<'a>(lists: impl IntoIterator<Item = &'a [f64]>) -> FloatBounds {
    #[inline(always)]
    fn of_groups<S: Simd>(simd: S, groups: &[[f64; 8]]) -> (f64, f64, bool) {
        let (mut least, mut greatest) = (f64x8::splat(simd, f64::INFINITY), f64x8::splat(simd, f64::NEG_INFINITY));
        let mut is_nan = mask64x8::splat(simd, false);
        for group in groups {
            // A comparison with NaN is false.
            let values = f64x8::load_array_ref(simd, group);
            least = values.simd_lt(least).select(values, least);
            greatest = values.simd_gt(greatest).select(values, greatest);
            is_nan |= values.is_nan();
        }
        (least.reduce_min(), greatest.reduce_max(), is_nan.any_true())
    }
    let (mut least, mut greatest, mut has_nan) = (f64::INFINITY, f64::NEG_INFINITY, false);
    for (groups, rest) in lists.into_iter().map(<[f64]>::as_chunks) {
        let of_groups = dispatch!(Level::new(), simd => of_groups(simd, groups));
        for (low, high, is_nan) in rest.iter().map(|value| (*value, *value, value.is_nan())).chain([of_groups]) {
            (least, greatest, has_nan) = (least.min(low), greatest.max(high), has_nan || is_nan);
        }
    }
    FloatBounds { ends: (least <= greatest).then_some((least, greatest)), has_nan }
}

/// Which of the values are in the range.
pub fn are_within(values: &[i64], range: &RangeInclusive<i64>) -> BooleanBuffer {
    #[inline(always)]
    fn of_groups<S: Simd>(simd: S, groups: &[[i64; 8]], (least, greatest): (i64, i64), bits: &mut [u8]) {
        for (bits, group) in bits.iter_mut().zip(groups) {
            let values = i64x8::load_array_ref(simd, group);
            *bits = !(values.simd_lt(least) | values.simd_gt(greatest)).to_bitmask() as u8;
        }
    }
    let (groups, rest) = values.as_chunks();
    let mut bits =
        vec![rest.iter().rev().fold(0, |bits, value| bits << 1 | u8::from(range.contains(value))); groups.len() + 1];
    dispatch!(Level::new(), simd => of_groups(simd, groups, (*range.start(), *range.end()), &mut bits));
    BooleanBuffer::new(bits.into(), 0, values.len())
}

/// A bit for each byte of `text`, set if it is one of `wanted`. `memchr` is slow where they are only a few bytes apart.
pub fn find_all(wanted: [u8; 3], text: &[u8]) -> Vec<u64> {
    #[inline(always)]
    fn of_groups<S: Simd>(simd: S, groups: &[[u8; 64]], wanted: [u8; 3], bits: &mut [u64]) {
        for (bits, group) in bits.iter_mut().zip(groups) {
            let bytes = u8x64::load_array_ref(simd, group);
            *bits = (bytes.simd_eq(wanted[0]) | bytes.simd_eq(wanted[1]) | bytes.simd_eq(wanted[2])).to_bitmask();
        }
    }
    let (groups, rest) = text.as_chunks();
    let mut bits =
        vec![rest.iter().rev().fold(0, |bits, byte| bits << 1 | u64::from(wanted.contains(byte))); groups.len() + 1];
    dispatch!(Level::new(), simd => of_groups(simd, groups, wanted, &mut bits));
    bits
}
