//! Writing parts or runs of any number of places into shared files.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::{Stream, TryStreamExt};

use super::builder::FileBuilder;
use super::sink::Upload;
use super::{Block, DataFile, Files, encoding};
use crate::arrays::{HashIndex, batch_bytes, compact_batch, retype_batch};
use crate::catalog::Id;
use crate::error::{Error, ErrorKind, Result};
use crate::storage::{Body, Piece, Pieces, Place, Role};

/// Parquet numbers a file's row groups in 16 bits, and a long footer is slow to open.
const MAX_BLOCKS_PER_FILE: usize = 1024;

/// The most rows and bytes in a block. Runs are read a block at a time, many runs at once.
fn block_limits(role: Role) -> (usize, usize) {
    if role.is_part() { (HashIndex::MAX_ROWS, 16 << 20) } else { (1 << 13, 1 << 20) }
}

/// A piece being written.
#[derive(Default)]
struct Draft {
    role: Option<Role>,
    waiting: Vec<RecordBatch>,
    waiting_rows: usize,
    waiting_bytes: usize,
    /// Indexes into the writer's files, and row groups.
    blocks: Vec<(usize, usize)>,
    rows: u64,
    bytes: u64,
}

/// Files written so far are deleted unless the pieces from [`Self::finish`] are committed.
pub struct PieceWriter {
    files: Arc<Files>,
    role: Role,
    smallest: bool,
    /// Of all drafts.
    waiting_bytes: usize,
    schema: SchemaRef,
    drafts: BTreeMap<Place, Draft>,
    sealed: Vec<(Place, Draft)>,
    open: Option<FileBuilder>,
    written: Vec<Arc<DataFile>>,
    /// The previous file goes to the store while the next is encoded.
    upload: Option<Upload>,
    memory: MemoryReservation,
}

impl PieceWriter {
    pub fn new(files: &Arc<Files>, role: Role, schema: &SchemaRef) -> Self {
        Self {
            files: Arc::clone(files),
            role,
            smallest: false,
            waiting_bytes: 0,
            schema: encoding::file_schema(schema),
            drafts: BTreeMap::new(),
            sealed: Vec::new(),
            open: None,
            written: Vec::new(),
            upload: None,
            memory: files.memory().reserve("Runfold file writer"),
        }
    }

    /// Charges its buffers to `memory` instead.
    pub fn charged_to(self, memory: MemoryReservation) -> Self {
        Self { memory, ..self }
    }

    /// Gives the pieces that are started from now on this role, which must be of the same kind.
    pub fn set_role(&mut self, role: Role) {
        self.role = role;
    }

    /// Trades speed for size.
    pub fn smallest(self, smallest: bool) -> Self {
        Self { smallest, ..self }
    }

    /// Writes a stream as one piece, and returns its number of rows. With none, there is no piece.
    pub async fn write_piece(
        &mut self,
        place: Place,
        mut batches: impl Stream<Item = Result<RecordBatch>> + Unpin,
    ) -> Result<u64> {
        let mut rows = 0;
        while let Some(batch) = batches.try_next().await? {
            self.write(place, &batch).await?;
            rows += batch.num_rows() as u64;
        }
        self.seal(place).await.map(|()| rows)
    }

    /// Adds rows to the place's current piece.
    pub async fn write(&mut self, place: Place, batch: &RecordBatch) -> Result<()> {
        let budget = self.files.memory().writer_bytes();
        let (max_rows, max_bytes) = block_limits(self.role);
        let (batch, max_bytes) = (retype_batch(batch, &self.schema)?, max_bytes.min(budget));
        let (row_bytes, mut start) = (batch_bytes(&batch).div_ceil(batch.num_rows().max(1)).max(1), 0);
        while start < batch.num_rows() {
            let draft = self.drafts.entry(place).or_default();
            let rows = (batch.num_rows() - start)
                .min(max_rows - draft.waiting_rows)
                .min((max_bytes - draft.waiting_bytes).div_ceil(row_bytes));
            let slice = batch.slice(start, rows);
            draft.role = Some(draft.role.unwrap_or(self.role).covering(&slice));
            draft.waiting.push(slice);
            self.waiting_bytes += rows * row_bytes;
            (draft.waiting_rows, draft.waiting_bytes, start) =
                (draft.waiting_rows + rows, draft.waiting_bytes + rows * row_bytes, start + rows);
            if draft.waiting_rows >= max_rows || draft.waiting_bytes >= max_bytes {
                self.write_block(place).await?;
            }
        }
        while self.waiting_bytes > budget
            && let Some((&fullest, _)) = self.drafts.iter().max_by_key(|(_, draft)| draft.waiting_bytes)
        {
            self.write_block(fullest).await?;
        }
        Ok(self.memory.try_resize(self.waiting_bytes + self.open.as_ref().map_or(0, FileBuilder::bytes))?)
    }

    /// Ends the place's current piece. Its next rows start another.
    pub async fn seal(&mut self, place: Place) -> Result<()> {
        self.write_block(place).await?;
        self.sealed.extend(self.drafts.remove_entry(&place));
        Ok(())
    }

    /// The pieces, all durable.
    pub async fn finish(mut self) -> Result<Pieces> {
        while let Some(&place) = self.drafts.keys().next() {
            self.seal(place).await?;
        }
        self.close_file().await?;
        self.await_upload().await?;
        let piece = |(place, draft): &(Place, Draft)| {
            let blocks = draft
                .blocks
                .iter()
                .map(|&(file, row_group)| Block { file: Arc::clone(&self.written[file]), row_group })
                .collect();
            Arc::new(Piece {
                id: Id::random(),
                place: *place,
                role: draft.role.unwrap_or(self.role),
                rows: draft.rows,
                bytes: draft.bytes,
                body: Body::Stored(blocks),
            })
        };
        Ok(self.sealed.iter().filter(|(_, draft)| draft.rows > 0).map(piece).collect())
    }

    async fn write_block(&mut self, place: Place) -> Result<()> {
        let Some(draft) = self.drafts.get_mut(&place).filter(|draft| draft.waiting_rows > 0) else { return Ok(()) };
        let mut batches = std::mem::take(&mut draft.waiting);
        if !self.role.is_part() || batches[0].num_rows() < 1024 {
            batches = vec![concat_batches(&self.schema, &batches)?];
        }
        let open = match &mut self.open {
            Some(open) => open,
            None if self.files.read_only => {
                let problem = "this needs more memory than the limit allows a read-only database";
                return Err(Error::new(ErrorKind::Limit, problem));
            }
            closed => closed.insert(FileBuilder::new(&self.files, &batches[0], self.smallest)?),
        };
        let (row_group, bytes_before) = (open.blocks(), open.bytes());
        open.add_block(&batches)?;
        if !self.role.is_part() && self.files.has_room_for_new_runs() {
            // A new run is about to be read, by queries or by a merge.
            for (column, values) in compact_batch(&batches[0])?.columns().iter().enumerate() {
                self.files.remember((open.id, row_group, column), values);
            }
        }
        draft.blocks.push((self.written.len(), row_group));
        draft.rows += std::mem::take(&mut draft.waiting_rows) as u64;
        draft.bytes += (open.bytes() - bytes_before) as u64;
        self.waiting_bytes -= std::mem::take(&mut draft.waiting_bytes);
        if open.bytes() >= self.files.memory().writer_bytes() || row_group + 1 == MAX_BLOCKS_PER_FILE {
            self.close_file().await?;
        }
        // Encoding is long work, and queries share these threads.
        tokio::task::yield_now().await;
        Ok(())
    }

    async fn close_file(&mut self) -> Result<()> {
        let Some(open) = self.open.take() else { return Ok(()) };
        let (file, upload) = open.finish()?;
        self.written.push(file);
        self.await_upload().await?;
        self.upload = Some(upload);
        Ok(())
    }

    async fn await_upload(&mut self) -> Result<()> {
        match self.upload.take() {
            Some(upload) => upload.await?,
            None => Ok(()),
        }
    }
}
