//! Reading other people's files and streams as rows of a table.
//!
//! ```text
//! location ─ find ─ files ─┬─ Parquet row groups ─────────────┬─ Rows ─ fit ─ batches of the table
//!                 stream ──┴─ chunks of CSV, JSON Lines, IPC ─┘    └─ survey ─ columns for a new table
//! ```
//!
//! CSV and JSON are read as text, and each value is then parsed as its column's type. So no reader's
//! guess at a type can change a value.

mod access;
mod csv;
mod dates;
mod find;
mod fit;
mod intervals;
mod json;
mod lines;
mod options;
mod parquet;
mod read;
mod sequential;
mod settle;
mod survey;
mod text_column;
mod values;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use arrow::array::{BooleanArray, RecordBatch};
use datafusion::execution::SessionState;
use futures::stream::BoxStream;

pub use self::access::FileAccess;
pub use self::find::{SourceFile, find_files, store_for};
pub use self::options::{Format, ReadOptions};
pub use self::read::{Slice, read_chunks, read_slices, slices_of};
pub use self::sequential::{ByteStream, chunks_of_stream};
pub use self::settle::Settling;
pub use self::survey::{NewColumn, Survey};
use crate::error::Result;
use crate::progress::Meter;

/// What the readers of one load share.
#[derive(Clone)]
pub struct Reading {
    pub state: SessionState,
    pub options: ReadOptions,
    /// Counts the input's bytes.
    pub meter: Arc<Meter>,
    /// Rows of CSV that were left out because they were empty.
    pub empty_rows: Arc<AtomicU64>,
}

impl Reading {
    pub fn new(state: SessionState, options: &ReadOptions, meter: &Arc<Meter>) -> Arc<Self> {
        Arc::new(Self { state, options: options.clone(), meter: Arc::clone(meter), empty_rows: Arc::default() })
    }
}

/// Some of a source's rows, under its own column names.
pub struct Rows {
    batch: RecordBatch,
    /// One for each of the first columns. The rest have the types that their file gives them.
    spellings: Vec<Spelling>,
    /// Where a row is in its source, such as `line 7`.
    place: Box<dyn Fn(usize) -> String + Send + Sync>,
}

/// A column that is text only because its format has no types.
#[derive(Clone, Default)]
struct Spelling {
    /// Whether JSON gave some of it as strings, which are then not numbers whatever they look like.
    has_strings: bool,
    /// The rows that did not mention the column.
    absent: Option<BooleanArray>,
}

impl Rows {
    /// Typed rows, of which the first is at this offset in its file.
    fn typed(batch: RecordBatch, offset: u64) -> Self {
        Self { batch, spellings: Vec::new(), place: Box::new(move |row| format!("row {}", offset + row as u64 + 1)) }
    }
}

/// A stretch of a source that has been read, and can be decoded on any thread.
pub struct Chunk {
    pub bytes: usize,
    decode: Box<dyn FnOnce() -> Result<Rows> + Send>,
}

impl Chunk {
    fn new(bytes: usize, decode: impl FnOnce() -> Result<Rows> + Send + 'static) -> Self {
        Self { bytes, decode: Box::new(decode) }
    }

    pub fn decode(self) -> Result<Rows> {
        (self.decode)()
    }
}

impl From<Rows> for Chunk {
    fn from(rows: Rows) -> Self {
        Self::new(crate::arrays::batch_bytes(&rows.batch), move || Ok(rows))
    }
}

pub type Chunks = BoxStream<'static, Result<Chunk>>;
