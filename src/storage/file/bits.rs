//! Packing integers into a few bits each, lowest bit first, as Parquet does.
//!
//! Each width has its own copy of the loops, in which every shift and offset is a constant.

/// Beyond this, whole words are quicker, and a value with its offset in a byte no longer fits one.
const MAX_WIDTH: usize = 56;

/// The bits that values up to `greatest` are packed in.
pub fn width_of(greatest: u64) -> usize {
    let bits = (u64::BITS - greatest.leading_zeros()) as usize;
    if bits > MAX_WIDTH { 64 } else { bits }
}

macro_rules! for_width {
    ($width:expr, $name:ident => $call:expr) => {
        for_width!($width, $name => $call, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28
            29 30 31 32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56)
    };
    ($width:expr, $name:ident => $call:expr, $($each:literal)+) => {
        match $width {
            $($each => { const $name: usize = $each; $call })+
            _ => { const $name: usize = 64; $call }
        }
    };
}

/// `bytes` has 8 to spare.
#[inline(never)]
fn pack_as<const WIDTH: usize>(values: &[u64], bytes: &mut [u8]) {
    for (group, eight) in values.as_chunks::<8>().0.iter().enumerate() {
        let mut words = [0u64; 9];
        for (at, value) in eight.iter().enumerate() {
            let (word, shift) = (at * WIDTH / 64, at * WIDTH % 64);
            words[word] |= value << shift;
            if shift + WIDTH > 64 {
                words[word + 1] |= value >> (64 - shift);
            }
        }
        let bytes = &mut bytes[group * WIDTH..][..WIDTH.next_multiple_of(8)];
        bytes.as_chunks_mut::<8>().0.iter_mut().zip(words).for_each(|(bytes, word)| *bytes = word.to_le_bytes());
    }
}

/// `bytes` has 8 to spare.
#[inline(never)]
fn unpack_as<const WIDTH: usize, S, T>(
    bytes: &[u8],
    values: &mut [T],
    mut state: S,
    step: impl Fn(&mut S, u64) -> T,
) -> S {
    let mask = ((1u128 << WIDTH) - 1) as u64;
    for (group, eight) in values.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let bytes = &bytes[group * WIDTH..][..WIDTH + 8];
        for (at, value) in eight.iter_mut().enumerate() {
            let word = bytes[at * WIDTH / 8..].first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
            *value = step(&mut state, word >> (at * WIDTH % 8) & mask);
        }
    }
    state
}

/// The number of values is a multiple of 8, and `width` is from [`width_of`].
pub fn pack(out: &mut Vec<u8>, values: &[u64], width: usize) {
    let (start, length) = (out.len(), values.len() / 8 * width);
    if width > 0 {
        out.resize(start + length + 8, 0);
        for_width!(width, WIDTH => pack_as::<WIDTH>(values, &mut out[start..]));
        out.truncate(start + length);
    }
}

/// Fills `values` with what `step` makes of each number at the front of `bytes`, and takes what it has read.
/// Returns the last state, or `None` if [`pack`] can't have written them.
pub fn unpack<S, T>(
    bytes: &mut &[u8],
    values: &mut [T],
    width: usize,
    state: S,
    step: impl Fn(&mut S, u64) -> T,
) -> Option<S> {
    let (whole, packed) = (*bytes, bytes.split_off(..values.len() / 8 * width)?);
    let padded = if bytes.len() >= 8 { whole } else { &[packed, &[0; 8]].concat() };
    (width <= MAX_WIDTH || width == 64)
        .then(|| for_width!(width, WIDTH => unpack_as::<WIDTH, S, T>(padded, values, state, step)))
}
