//! A frame holds the records of one sync, so they survive or vanish together.
//!
//! ```text
//! "RFLD" | format u32 | first commit u64 | writer u64 | payload length u64 | payload CRC u32 | header CRC u32 | payload
//! ```
//!
//! Numbers are little-endian. The header's CRC-32 also covers the frame's offset in its file, so a
//! frame inside someone's data is never taken for a real one.

use bytes::{Buf, BufMut};

use crate::storage::layout::FORMAT_VERSION;

const MAGIC: &[u8; 4] = b"RFLD";
const HEADER_BYTES: usize = 40;

pub struct Frame<'a> {
    pub format: u32,
    pub first_commit: u64,
    pub payload: &'a [u8],
}

fn header_checksum(header: &[u8], offset: u64) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&header[..HEADER_BYTES - 4]);
    hasher.update(&offset.to_le_bytes());
    hasher.finalize()
}

/// `writer` makes the bytes unique, so that a writer can tell its frame from a rival's.
pub fn encode(offset: u64, first_commit: u64, writer: u64, records: &[&[u8]]) -> Vec<u8> {
    let length: usize = records.iter().map(|record| record.len()).sum();
    let mut checksum = crc32fast::Hasher::new();
    records.iter().for_each(|record| checksum.update(record));
    let mut frame = Vec::with_capacity(HEADER_BYTES + length);
    frame.put_slice(MAGIC);
    frame.put_u32_le(FORMAT_VERSION);
    [first_commit, writer, length as u64].into_iter().for_each(|number| frame.put_u64_le(number));
    frame.put_u32_le(checksum.finalize());
    frame.put_u32_le(header_checksum(&frame, offset));
    records.iter().for_each(|record| frame.put_slice(record));
    frame
}

impl<'a> Frame<'a> {
    /// The intact frame at the start of `bytes`, which lie at `offset` in their file.
    pub fn decode(bytes: &'a [u8], offset: u64) -> Option<Self> {
        Self::with_intact_header(bytes, offset)
            .filter(|(frame, checksum)| crc32fast::hash(frame.payload) == *checksum)
            .map(|(frame, _)| frame)
    }

    /// The frame with its payload not yet verified, and the checksum that the payload should have.
    fn with_intact_header(bytes: &'a [u8], offset: u64) -> Option<(Self, u32)> {
        let (header, rest) = bytes.split_at_checked(HEADER_BYTES)?;
        let mut fields = header.strip_prefix(MAGIC)?;
        let (format, first_commit, _writer, length) =
            (fields.get_u32_le(), fields.get_u64_le(), fields.get_u64_le(), fields.get_u64_le());
        let payload_checksum = fields.get_u32_le();
        if fields.get_u32_le() != header_checksum(header, offset) {
            return None;
        }
        let payload = rest.get(..length.try_into().ok()?)?;
        Some((Self { format, first_commit, payload }, payload_checksum))
    }

    pub fn len(&self) -> usize {
        HEADER_BYTES + self.payload.len()
    }
}

/// Whether `bytes`, which start with no intact frame, could be one interrupted write and then zeros.
pub fn could_be_torn(bytes: &[u8], offset: u64) -> bool {
    let is_blank = |bytes: &[u8]| bytes.iter().fold(0, |any, byte| any | byte) == 0;
    match Frame::with_intact_header(bytes, offset) {
        Some((frame, _)) => is_blank(&bytes[frame.len()..]),
        None => is_blank(bytes) || (0..bytes.len()).all(|at| Frame::decode(&bytes[at..], offset + at as u64).is_none()),
    }
}
