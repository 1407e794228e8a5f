//! Parquet's encodings of values, written with no codec and no per-value dispatch.
//!
//! The parquet crate spends longer encoding a flat column than Runfold spends on everything else in a
//! load. What is written here is ordinary Parquet, and is read back by that crate.

use arrow::buffer::NullBuffer;
use bytes::BufMut;

/// Values in a `DELTA_BINARY_PACKED` block, which is also its only miniblock. Readers go fastest through long ones.
const DELTA_BLOCK: usize = 256;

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

/// The bits that values up to `greatest` are packed in. Beyond 56, whole words are quicker.
fn width_of(greatest: u64) -> usize {
    let bits = (u64::BITS - greatest.leading_zeros()) as usize;
    if bits > 56 { 64 } else { bits }
}

/// Packs values, lowest bit first, and pads them with zeros to `count`, which is a multiple of 8.
#[inline]
fn pack(out: &mut Vec<u8>, values: impl Iterator<Item = u64>, count: usize, width: usize) {
    let (start, length) = (out.len(), count / 8 * width);
    out.resize(start + length + 8, 0);
    let (bytes, mut at, mut word, mut bits) = (&mut out[start..], 0, 0u64, 0);
    match width {
        0 => {}
        64 => {
            bytes.chunks_exact_mut(8).zip(values).for_each(|(bytes, value)| bytes.copy_from_slice(&value.to_le_bytes()))
        }
        // Each step stores a whole word and keeps its unfinished byte, so it has no branch.
        _ => values.for_each(|value| {
            (word, bits) = (word | value << bits, bits + width);
            bytes[at..at + 8].copy_from_slice(&word.to_le_bytes());
            (at, word, bits) = (at + bits / 8, word >> (bits & !7), bits % 8);
        }),
    }
    out.truncate(start + length);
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
            pack(out, rest[..length].iter().map(|position| u64::from(*position)), length.next_multiple_of(8), width);
        }
        rest = &rest[length..];
    }
}

/// `DELTA_BINARY_PACKED`. `difference` wraps as the column's physical type does.
#[inline]
pub fn put_deltas<T: Copy + Into<i64>>(out: &mut Vec<u8>, values: &[T], difference: impl Fn(T, T) -> T) {
    [DELTA_BLOCK, 1, values.len()].into_iter().for_each(|number| put_varint(out, number as u64));
    put_zigzag(out, values.first().map_or(0, |first| (*first).into()));
    let mut deltas = [0i64; DELTA_BLOCK];
    for (later, earlier) in values.get(1..).unwrap_or_default().chunks(DELTA_BLOCK).zip(values.chunks(DELTA_BLOCK)) {
        let deltas = &mut deltas[..later.len()];
        deltas
            .iter_mut()
            .zip(later.iter().zip(earlier))
            .for_each(|(delta, (later, earlier))| *delta = difference(*later, *earlier).into());
        let is_even = deltas.iter().fold(0, |differs, delta| differs | (delta ^ deltas[0])) == 0;
        let least = if is_even { deltas[0] } else { deltas.iter().copied().min().unwrap_or(0) };
        let above_least = || deltas.iter().map(|delta| delta.wrapping_sub(least) as u64);
        let width = width_of(above_least().fold(0, |any, bits| any | bits));
        put_zigzag(out, least);
        out.push(width as u8);
        pack(out, above_least(), DELTA_BLOCK, width);
    }
}
