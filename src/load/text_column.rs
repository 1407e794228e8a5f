//! Collecting a column of fields, with less work for each than Arrow's builders do.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBufferBuilder, LargeStringArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};

use crate::error::Result;

pub struct TextColumn {
    bytes: Vec<u8>,
    offsets: Vec<i64>,
    null_rows: Vec<usize>,
}

impl TextColumn {
    pub fn with_capacity(rows: usize, bytes: usize) -> Self {
        let mut offsets = Vec::with_capacity(rows + 1);
        offsets.push(0);
        Self { bytes: Vec::with_capacity(bytes), offsets, null_rows: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Adds `text[field]`.
    #[inline(always)]
    pub fn push_from(&mut self, text: &[u8], field: Range<usize>) {
        let end = self.bytes.len() + field.len();
        // A copy of a fixed size is two instructions, and any other is a call that branches on the size.
        match text[field.start..].first_chunk::<32>().filter(|_| field.len() <= 32) {
            Some(longer) => self.bytes.extend_from_slice(longer),
            None => self.bytes.extend_from_slice(&text[field]),
        }
        self.bytes.truncate(end);
        self.offsets.push(end as i64);
    }

    pub fn push(&mut self, value: Option<&str>) {
        self.null_rows.extend(value.is_none().then(|| self.offsets.len() - 1));
        self.bytes.extend_from_slice(value.unwrap_or_default().as_bytes());
        self.offsets.push(self.bytes.len() as i64);
    }

    pub fn finish(self) -> Result<ArrayRef> {
        let nulls = (!self.null_rows.is_empty()).then(|| {
            let mut valid = BooleanBufferBuilder::new(self.len());
            valid.append_n(self.len(), true);
            self.null_rows.iter().for_each(|row| valid.set_bit(*row, false));
            NullBuffer::new(valid.finish())
        });
        Ok(Arc::new(LargeStringArray::try_new(OffsetBuffer::new(self.offsets.into()), self.bytes.into(), nulls)?))
    }
}
