//! `approx_percentile_cont` and `approx_median`: a histogram with 128 buckets per power of two.
//!
//! A bucket is a float's sign, exponent and top 7 mantissa bits, so any value in it is within 0.79%
//! of any other, and merging loses nothing. State: empty, or the least and greatest value as
//! little-endian `f64`s, then for each bucket in order two LEB128 numbers: its key's distance from
//! the one before (the first from -2^18), and its *tally*: twice its count, plus 1 if any value was
//! off the bucket's edge. Buckets without that mark, such as whole numbers up to 256, read back exactly.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, LargeBinaryBuilder};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use datafusion::error::Result;
use hashbrown::HashMap;

use super::percentile::{interpolate, rank};
use super::{Aggregator, Rows};
use crate::arrays::{canonical_floats, float_ordinal, ordinal_float};

const DROPPED_BITS: u32 = 45;
const LOWEST_KEY: i32 = -(1 << 18);
/// What a bucket costs in a half-full hash map.
const BUCKET_BYTES: usize = 34;

struct Sketch {
    /// Ordinals of the least and greatest value.
    range: (i64, i64),
    tallies: HashMap<i32, u64>,
}

impl Sketch {
    /// Returns whether the bucket is new.
    #[inline]
    fn add(&mut self, key: i32, tally: u64) -> bool {
        let kept = self.tallies.entry(key).or_insert(0);
        std::mem::replace(kept, (*kept + (tally & !1)) | (tally & 1)) == 0
    }

    #[inline]
    fn cover(&mut self, low: f64, high: f64) {
        self.range = (self.range.0.min(float_ordinal(low)), self.range.1.max(float_ordinal(high)));
    }

    fn encode(&self, out: &mut Vec<u8>) {
        if self.tallies.is_empty() {
            return;
        }
        out.extend([self.range.0, self.range.1].into_iter().flat_map(|end| ordinal_float(end).to_le_bytes()));
        let mut buckets: Vec<(i32, u64)> = self.tallies.iter().map(|(key, tally)| (*key, *tally)).collect();
        buckets.sort_unstable_by_key(|bucket| bucket.0);
        let mut previous = LOWEST_KEY;
        for (key, tally) in buckets {
            for mut number in [(key - std::mem::replace(&mut previous, key)) as u64, tally] {
                while number >= 0x80 {
                    out.push(number as u8 | 0x80);
                    number >>= 7;
                }
                out.push(number as u8);
            }
        }
    }
}

/// A state's least value, greatest value and buckets; `None` if it is empty.
fn decode(state: &[u8]) -> Option<(f64, f64, impl Iterator<Item = (i32, u64)>)> {
    let (low, rest) = state.split_first_chunk()?;
    let (high, rest) = rest.split_first_chunk()?;
    let (mut bytes, mut key) = (rest.iter(), LOWEST_KEY);
    let mut number = move || {
        let (mut number, mut shift) = (0, 0);
        loop {
            let byte = bytes.next()?;
            number |= u64::from(byte & 0x7f).wrapping_shl(shift);
            if *byte < 0x80 {
                return Some(number);
            }
            shift += 7;
        }
    };
    let buckets = std::iter::from_fn(move || {
        key += number()? as i32;
        Some((key, number()?))
    });
    Some((f64::from_le_bytes(*low), f64::from_le_bytes(*high), buckets))
}

fn percentile(state: &[u8], fraction: f64) -> Option<f64> {
    let (least, greatest, buckets) = decode(state)?;
    let buckets: Vec<_> = buckets.collect();
    let total: u64 = buckets.iter().map(|(_, tally)| tally / 2).sum();
    let value_at = |mut rank: u64| {
        if rank == 0 || rank == total - 1 {
            return Some(if rank == 0 { least } else { greatest });
        }
        let (key, tally) =
            *buckets.iter().find(|(_, tally)| rank.checked_sub(tally / 2).map(|rest| rank = rest).is_none())?;
        let (sign, magnitude) = if key < 0 { (-1.0, !key as u64) } else { (1.0, key as u64) };
        let edge = sign * f64::from_bits(magnitude << DROPPED_BITS);
        if tally & 1 == 0 {
            return Some(edge);
        }
        let far_edge = sign * f64::from_bits(((magnitude + 1) << DROPPED_BITS) - 1);
        Some(interpolate(
            edge.min(far_edge).max(least),
            edge.max(far_edge).min(greatest),
            (rank as f64 + 0.5) / (tally / 2) as f64,
        ))
    };
    let (rank, weight) = rank(fraction, total);
    if weight == 0.0 { value_at(rank) } else { Some(interpolate(value_at(rank)?, value_at(rank + 1)?, weight)) }
}

pub struct Histogram {
    output: DataType,
    fraction: f64,
    sketches: Vec<Sketch>,
    buckets: usize,
}

impl Histogram {
    pub fn new(output: &DataType, fraction: f64) -> Self {
        Self { output: output.clone(), fraction, sketches: Vec::new(), buckets: 0 }
    }
}

impl Aggregator for Histogram {
    fn resize(&mut self, groups: usize) {
        self.sketches.resize_with(groups, || Sketch { range: (i64::MAX, i64::MIN), tallies: HashMap::new() });
    }

    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        let array = canonical_floats(&cast(&arguments[0], &DataType::Float64)?)?;
        let values: &[f64] = array.as_primitive::<Float64Type>().values();
        rows.non_null(&array).for_each(|row, group| {
            let (value, sketch) = (values[row], &mut self.sketches[group]);
            let magnitude = (value.abs().to_bits() >> DROPPED_BITS) as i32;
            let off_edge = value.to_bits().trailing_zeros() < DROPPED_BITS;
            sketch.cover(value, value);
            self.buckets +=
                usize::from(sketch.add(if value < 0.0 { !magnitude } else { magnitude }, 2 + u64::from(off_edge)));
        });
        Ok(())
    }

    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()> {
        let states = states[0].as_binary::<i64>();
        rows.for_each(|row, group| {
            if let Some((least, greatest, buckets)) = decode(states.value(row)) {
                let sketch = &mut self.sketches[group];
                sketch.cover(least, greatest);
                self.buckets += buckets.filter(|(key, tally)| sketch.add(*key, *tally)).count();
            }
        });
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ArrayRef>> {
        let (mut states, mut bytes) = (LargeBinaryBuilder::new(), Vec::new());
        for sketch in &self.sketches {
            bytes.clear();
            sketch.encode(&mut bytes);
            states.append_value(&bytes);
        }
        Ok(vec![Arc::new(states.finish())])
    }

    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef> {
        let results: Float64Array =
            states[0].as_binary::<i64>().iter().map(|state| percentile(state?, self.fraction)).collect();
        Ok(cast(&results, &self.output)?)
    }

    fn size(&self) -> usize {
        size_of::<Sketch>() * self.sketches.capacity() + BUCKET_BYTES * self.buckets
    }
}
