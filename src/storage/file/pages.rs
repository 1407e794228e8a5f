//! Parquet's encodings of values, written and read with no codec and no per-value dispatch.
//!
//! The parquet crate spends longer encoding a flat column than Runfold spends on everything else in a
//! load. What is written here is ordinary Parquet, but only what is written here is read here.

use arrow::buffer::{BooleanBuffer, NullBuffer};
use bytes::{Buf, BufMut};

use super::bits::{pack, unpack, width_of};
use crate::arrays::vectorised;

/// Values in a `DELTA_BINARY_PACKED` block, which is also its only miniblock. Readers go fastest through long ones.
const DELTA_BLOCK: usize = 256;

/// Room after decoded values, so that their reader can pad them without moving them.
const SPARE: usize = 8;

fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

fn put_zigzag(out: &mut Vec<u8>, value: i64) {
    put_varint(out, ((value << 1) ^ (value >> 63)) as u64);
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let length = bytes.iter().take(10).position(|byte| *byte < 0x80)? + 1;
    Some(bytes.split_off(..length)?.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

fn take_zigzag(bytes: &mut &[u8]) -> Option<i64> {
    take_varint(bytes).map(|value| (value >> 1) as i64 ^ -((value & 1) as i64))
}

/// The definition levels of a flat column that may have NULLs.
pub fn put_levels(out: &mut Vec<u8>, nulls: Option<&NullBuffer>, rows: usize) {
    let start = out.len();
    out.put_u32_le(0);
    match nulls.filter(|nulls| nulls.null_count() > 0) {
        None => {
            put_varint(out, (rows as u64) << 1);
            out.push(1);
        }
        // One bit a row is just what Arrow has.
        Some(nulls) => {
            put_varint(out, (rows.div_ceil(8) as u64) << 1 | 1);
            out.put_slice(&nulls.inner().sliced()[..rows.div_ceil(8)]);
        }
    }
    let length = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

/// `RLE_DICTIONARY`: positions in a dictionary that has `size` values so far.
pub fn put_positions(out: &mut Vec<u8>, positions: &[u32], size: usize) {
    let width = width_of(size.saturating_sub(1) as u64).max(1);
    out.push(width as u8);
    // Runs are looked for in whole groups, since only the last packed stretch may end inside one.
    let is_constant = |group: &[u32]| {
        group.len() == 64 && group.iter().fold(0, |differs, position| differs | (position ^ group[0])) == 0
    };
    let mut rest = positions;
    while let Some(&first) = rest.first() {
        let run = 64 * rest.chunks(64).take_while(|group| group[0] == first && is_constant(group)).count();
        let length =
            if run > 0 { run } else { rest.chunks(64).take_while(|group| !is_constant(group)).map(<[u32]>::len).sum() };
        if run > 0 {
            put_varint(out, (run as u64) << 1);
            out.put_slice(&first.to_le_bytes()[..width.div_ceil(8)]);
        } else {
            put_varint(out, (length.div_ceil(8) as u64) << 1 | 1);
            for some in rest[..length].chunks(DELTA_BLOCK) {
                let mut wide = [0; DELTA_BLOCK];
                wide.iter_mut().zip(some).for_each(|(wide, position)| *wide = u64::from(*position));
                pack(out, &wide[..some.len().next_multiple_of(8)], width);
            }
        }
        rest = &rest[length..];
    }
}

/// `DELTA_BINARY_PACKED`. `difference` wraps as the column's physical type does.
#[inline]
pub fn put_deltas<T: Copy + Into<i64>>(out: &mut Vec<u8>, values: &[T], difference: impl Fn(T, T) -> T) {
    [DELTA_BLOCK, 1, values.len()].into_iter().for_each(|number| put_varint(out, number as u64));
    put_zigzag(out, values.first().map_or(0, |first| (*first).into()));
    let mut block = [0u64; DELTA_BLOCK];
    for (later, earlier) in values.get(1..).unwrap_or_default().chunks(DELTA_BLOCK).zip(values.chunks(DELTA_BLOCK)) {
        let (deltas, unused) = block.split_at_mut(later.len());
        unused.fill(0);
        let (least, greatest) = vectorised!({
            let (mut least, mut greatest) = (i64::MAX, i64::MIN);
            for at in 0..later.len().min(earlier.len()).min(deltas.len()) {
                let delta: i64 = difference(later[at], earlier[at]).into();
                (deltas[at], least, greatest) = (delta as u64, least.min(delta), greatest.max(delta));
            }
            for delta in deltas.iter_mut() {
                *delta = delta.wrapping_sub(least as u64);
            }
            (least, greatest)
        });
        let width = width_of(greatest.abs_diff(least));
        put_zigzag(out, least);
        out.push(width as u8);
        pack(out, &block, width);
    }
}

/// Takes what [`put_levels`] wrote. The outer `None`, here and below, means that it wrote no such thing.
pub fn take_levels(bytes: &mut &[u8], rows: usize) -> Option<Option<NullBuffer>> {
    let length = bytes.try_get_u32_le().ok()? as usize;
    let mut levels = bytes.split_off(..length)?;
    let has_nulls = take_varint(&mut levels)? & 1 == 1;
    if has_nulls {
        Some(Some(BooleanBuffer::new(levels.get(..rows.div_ceil(8))?.into(), 0, rows).into()))
    } else {
        Some(None)
    }
}

pub fn take_positions(mut bytes: &[u8], count: usize) -> Option<Vec<u32>> {
    let (width, mut positions) = (usize::from(bytes.try_get_u8().ok()?), vec![0; count + SPARE]);
    let mut rest = &mut positions[..count.next_multiple_of(8)];
    while !rest.is_empty() {
        let header = take_varint(&mut bytes)? as usize;
        if header & 1 == 0 {
            rest.split_off_mut(..header / 2)?.fill(bytes.try_get_uint_le(width.div_ceil(8).min(4)).ok()? as u32);
        } else {
            unpack(&mut bytes, rest.split_off_mut(..header / 2 * 8)?, width, (), |(), position| position as u32)?;
        }
    }
    positions.truncate(count);
    Some(positions)
}

/// Sums wrap in 64 bits, and `convert` may cut them to the column's.
pub fn take_deltas<T: Copy + Default>(mut bytes: &[u8], count: usize, convert: impl Fn(i64) -> T) -> Option<Vec<T>> {
    [DELTA_BLOCK, 1, count].iter().all(|number| take_varint(&mut bytes) == Some(*number as u64)).then_some(())?;
    let mut value = take_zigzag(&mut bytes)?;
    let packed = count.saturating_sub(1).next_multiple_of(DELTA_BLOCK);
    let mut values = vec![T::default(); 1 + packed + SPARE];
    values[0] = convert(value);
    for block in values[1..=packed].chunks_mut(DELTA_BLOCK) {
        let (least, width) = (take_zigzag(&mut bytes)?, bytes.try_get_u8().ok()?);
        // Two sums that don't wait for each other take half the time of one.
        let step = |(base, sum, least): &mut (i64, i64, i64), delta: u64| {
            (*base, *sum) = (base.wrapping_add(*least), sum.wrapping_add(delta as i64));
            convert(base.wrapping_add(*sum))
        };
        let (base, sum, _) = unpack(&mut bytes, block, width.into(), (value, 0, least), step)?;
        value = base.wrapping_add(sum);
    }
    values.truncate(count);
    Some(values)
}
