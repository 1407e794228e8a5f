//! A column chunk's bytes, read a little ahead of its decoder so that they are still in the processor's cache.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use bytes::buf::Reader;
use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use parquet::file::reader::{ChunkReader, Length};
use tokio::sync::OwnedSemaphorePermit;

use super::{CHECKSUM_SPAN, DataFile};
use crate::error::{Error, Result};

/// The least that is read at a time.
const STEP: u64 = 2 * CHECKSUM_SPAN as u64;
/// More than any page header that Runfold writes.
const HEADER_BYTES: u64 = 256;

/// It only moves forward.
pub struct Window {
    /// Verified bytes, and where in the file they start.
    held: Mutex<(u64, Bytes)>,
    /// The chunk's.
    end: u64,
    /// Where more comes from, unless it holds the whole chunk.
    source: Option<Arc<Source>>,
}

/// Shared by a block's windows.
pub struct Source {
    pub file: Arc<DataFile>,
    pub open: File,
    pub _permit: OwnedSemaphorePermit,
}

impl Window {
    /// What to read first of a chunk. A short one is read whole, so that it shares checksum spans with its neighbours.
    pub fn first_of(chunk: &Range<u64>) -> Range<u64> {
        let is_short = chunk.end - chunk.start < 2 * STEP;
        chunk.start..if is_short { chunk.end } else { (chunk.start + 1).next_multiple_of(CHECKSUM_SPAN as u64) }
    }

    pub fn new(chunk: Range<u64>, first: Bytes, source: Option<Arc<Source>>) -> Self {
        Self { held: Mutex::new((chunk.start, first)), end: chunk.end, source }
    }

    /// All that it holds from the start of `range`, which reaches at least to its end.
    fn moved_to(&self, range: Range<u64>) -> Result<Bytes> {
        let (start, held) = &mut *self.held.lock();
        let held_end = *start + held.len() as u64;
        if !(*start..=held_end).contains(&range.start) || range.end > self.end {
            return Err(Error::internal("a page is outside its chunk"));
        }
        held.advance((range.start - std::mem::replace(start, range.start)) as usize);
        if let Some(Source { file, open, .. }) = self.source.as_deref().filter(|_| range.end > held_end) {
            *held = file.read_on(open, held, held_end..range.end.max(held_end + STEP).min(self.end))?;
        }
        Ok(held.clone())
    }
}

impl Length for Window {
    fn len(&self) -> u64 {
        self.end
    }
}

impl ChunkReader for Window {
    type T = Reader<Bytes>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(self.moved_to(start..self.end.min(start + HEADER_BYTES))?.reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        Ok(self.moved_to(start..start + length as u64)?.split_to(length))
    }
}
