//! `approx_distinct`: HyperLogLog with 2^14 registers, a standard error of 0.81%.
//!
//! A hash's top 14 bits choose a register, and its *rank* is one more than the trailing zeros of the
//! other 50. State: up to 512 *entries* (the hash's top 26 bits, then its rank in 6), as sorted
//! little-endian `u32`s; beyond that, 16,384 bytes holding each register's highest rank.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, LargeBinaryBuilder, UInt64Array};
use datafusion::error::Result;

use super::{Aggregator, Rows};
use crate::arrays::{stable_hashes, vectorised};

const INDEX_BITS: u32 = 14;
const REGISTERS: usize = 1 << INDEX_BITS;
const MAX_RANK: usize = 64 - INDEX_BITS as usize + 1;
const RANK_MASK: u32 = 63;
const MAX_ENTRIES: usize = 512;

enum Sketch {
    /// Unsorted, and with repeats, until it is settled.
    Entries(Vec<u32>),
    Registers(Box<[u8; REGISTERS]>),
}

#[inline]
fn entry_of(hash: u64) -> u32 {
    let rank = (hash | 1 << (64 - INDEX_BITS)).trailing_zeros() + 1;
    ((hash >> 32) as u32 & !RANK_MASK) | rank
}

#[inline]
fn raise(registers: &mut [u8; REGISTERS], entry: u32) {
    let register = &mut registers[(entry >> (32 - INDEX_BITS)) as usize];
    *register = (*register).max((entry & RANK_MASK) as u8);
}

impl Sketch {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Entries(entries) => size_of::<u32>() * entries.capacity(),
            Self::Registers(_) => REGISTERS,
        }
    }

    #[inline]
    fn add(&mut self, entry: u32, bytes: &mut usize) {
        match self {
            Self::Registers(registers) => raise(registers, entry),
            Self::Entries(entries) if entries.len() < entries.capacity() => entries.push(entry),
            Self::Entries(_) => self.add_when_full(entry, bytes),
        }
    }

    #[cold]
    fn add_when_full(&mut self, entry: u32, bytes: &mut usize) {
        self.settle(false, bytes);
        *bytes -= self.heap_bytes();
        if let Self::Entries(entries) = self {
            // Growing fourfold keeps the sorting rare.
            entries.reserve_exact((3 * entries.len()).clamp(4, MAX_ENTRIES / 2));
        }
        *bytes += self.heap_bytes();
        self.add(entry, bytes);
    }

    /// Sorts the entries and drops repeats. They become registers if there are too many, or if `dense`.
    fn settle(&mut self, dense: bool, bytes: &mut usize) {
        let Self::Entries(entries) = self else { return };
        entries.sort_unstable();
        entries.dedup();
        if dense || entries.len() > MAX_ENTRIES {
            let mut registers = Box::new([0; REGISTERS]);
            entries.iter().for_each(|&entry| raise(&mut registers, entry));
            *bytes = *bytes + REGISTERS - self.heap_bytes();
            *self = Self::Registers(registers);
        }
    }
}

/// Ertl's improved estimator (arXiv:1702.01284), which needs no bias tables.
fn estimate(registers: &[u8]) -> u64 {
    const ONE: u64 = 1 << (MAX_RANK - 1);
    /// The sum of 2^-rank in units of 1/`ONE`, and the number of empty registers.
    #[inline(always)]
    fn tally(registers: &[u8]) -> (u64, u16) {
        let (mut sum, mut empty) = (0u64, 0);
        for rank in registers {
            sum = sum.wrapping_add(ONE.wrapping_shr((*rank).into()));
        }
        for rank in registers {
            empty += u16::from(*rank == 0);
        }
        (sum, empty)
    }
    let ((sum, empty), m) = (vectorised!(tally(registers)), REGISTERS as f64);
    // Saturated registers are left out, with their correction: they matter only near 2^64 values.
    let occupied = sum.wrapping_sub(ONE.wrapping_mul(empty.into())) as f64 / ONE as f64;
    let empty_share = f64::from(empty) / m;
    let powers = std::iter::successors(Some((empty_share * empty_share, 1.0)), |(power, weight)| {
        Some((power * power, weight * 2.0))
    });
    let sigma = empty_share + powers.take(64).map(|(power, weight)| power * weight).sum::<f64>();
    (m * m / (2.0 * std::f64::consts::LN_2) / (occupied + m * sigma)).round() as u64
}

#[derive(Default)]
pub struct HyperLogLog {
    sketches: Vec<Sketch>,
    heap_bytes: usize,
}

impl Aggregator for HyperLogLog {
    fn resize(&mut self, groups: usize) {
        self.sketches.resize_with(groups, || Sketch::Entries(Vec::new()));
    }

    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        let hashes = stable_hashes(&arguments[..1])?;
        let rows = rows.non_null(&arguments[0]);
        match &mut self.sketches[..] {
            [Sketch::Registers(registers)] => rows.for_each(|row, _| raise(registers, entry_of(hashes[row]))),
            sketches => rows.for_each(|row, group| sketches[group].add(entry_of(hashes[row]), &mut self.heap_bytes)),
        }
        Ok(())
    }

    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()> {
        let states = states[0].as_binary::<i64>();
        rows.for_each(|row, group| {
            let (state, sketch) = (states.value(row), &mut self.sketches[group]);
            if state.len() < REGISTERS {
                return state
                    .as_chunks()
                    .0
                    .iter()
                    .for_each(|entry| sketch.add(u32::from_le_bytes(*entry), &mut self.heap_bytes));
            }
            sketch.settle(true, &mut self.heap_bytes);
            if let Sketch::Registers(registers) = sketch {
                registers.iter_mut().zip(state).for_each(|(register, rank)| *register = (*register).max(*rank));
            }
        });
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ArrayRef>> {
        let mut states = LargeBinaryBuilder::new();
        for sketch in &mut self.sketches {
            sketch.settle(false, &mut self.heap_bytes);
            match sketch {
                Sketch::Registers(registers) => states.append_value(&registers[..]),
                Sketch::Entries(entries) => {
                    states.append_value(
                        entries.iter().map(|entry| entry.to_le_bytes()).collect::<Vec<_>>().as_flattened(),
                    );
                }
            }
        }
        Ok(vec![Arc::new(states.finish())])
    }

    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef> {
        let count = |state: &[u8]| if state.len() < REGISTERS { state.len() as u64 / 4 } else { estimate(state) };
        Ok(Arc::new(UInt64Array::from_iter_values(
            states[0].as_binary::<i64>().iter().map(|state| state.map_or(0, count)),
        )))
    }

    fn result(&mut self) -> Result<ArrayRef> {
        self.sketches.iter_mut().for_each(|sketch| sketch.settle(false, &mut self.heap_bytes));
        Ok(Arc::new(UInt64Array::from_iter_values(self.sketches.iter().map(|sketch| match sketch {
            Sketch::Entries(entries) => entries.len() as u64,
            Sketch::Registers(registers) => estimate(&registers[..]),
        }))))
    }

    fn size(&self) -> usize {
        size_of::<Sketch>() * self.sketches.capacity() + self.heap_bytes
    }
}
