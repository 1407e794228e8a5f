//! Where a data file's bytes go as they are encoded: through their checksums, and on to the store.

use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use uuid::Uuid;

use super::{CHECKSUM_SPAN, DataFile, FileInfo, Files};
use crate::error::Result;
use crate::storage::layout;
use crate::storage::store::Portion;

const PORTION_BYTES: usize = 16 * CHECKSUM_SPAN;

/// The task that stores a file. It outlives a cancelled statement, and then deletes its draft, unless the database has closed.
pub type Upload = JoinHandle<Result<()>>;

pub struct Sink {
    id: Uuid,
    files: Arc<Files>,
    /// What has not been sent.
    waiting: Vec<u8>,
    sent: usize,
    checksums: Vec<u8>,
    /// In `waiting`, once the footer has begun.
    footer_start: Option<usize>,
    portions: mpsc::UnboundedSender<Portion<Arc<DataFile>>>,
    upload: Upload,
}

impl Sink {
    pub fn new(files: &Arc<Files>, id: Uuid) -> Self {
        let ((portions, receiver), store) = (mpsc::unbounded_channel(), Arc::clone(&files.store));
        Self {
            id,
            files: Arc::clone(files),
            waiting: Vec::new(),
            sent: 0,
            checksums: Vec::new(),
            footer_start: None,
            portions,
            upload: tokio::spawn(async move { store.put_portions(&layout::data_file(id), receiver).await }),
        }
    }

    fn checksum_waiting(&mut self) {
        self.checksums.extend(self.waiting.chunks(CHECKSUM_SPAN).flat_map(|span| crc32fast::hash(span).to_le_bytes()));
    }

    /// What is written from now on is the footer. Returns the checksums of all before it.
    pub fn begin_footer(&mut self) -> &[u8] {
        self.checksum_waiting();
        self.footer_start = Some(self.waiting.len());
        &self.checksums
    }

    /// The file is durable once the upload has succeeded.
    pub fn finish(mut self) -> (Arc<DataFile>, Upload) {
        let footer_start = self.footer_start.unwrap_or(self.waiting.len());
        let file = self.files.handle(FileInfo {
            id: self.id,
            size: (self.sent + self.waiting.len()) as u64,
            footer_start: (self.sent + footer_start) as u64,
            footer_checksum: crc32fast::hash(&self.waiting[footer_start..]),
        });
        // A store in memory keeps this very buffer, if it is the only one.
        self.waiting.shrink_to_fit();
        // If the upload has ended, it has an error to give.
        let _ = self.portions.send(Portion::Last(self.waiting.into(), Arc::clone(&file)));
        (file, self.upload)
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.footer_start.is_some() {
            return self.waiting.write(bytes);
        }
        let taken = bytes.len().min(PORTION_BYTES - self.waiting.len());
        if self.waiting.len() + taken > CHECKSUM_SPAN {
            self.waiting.reserve_exact(PORTION_BYTES - self.waiting.len());
        }
        self.waiting.extend_from_slice(&bytes[..taken]);
        if self.waiting.len() == PORTION_BYTES {
            self.checksum_waiting();
            self.sent += PORTION_BYTES;
            let _ = self.portions.send(Portion::More(Bytes::from(std::mem::take(&mut self.waiting))));
            crate::tasks::share_woken();
        }
        Ok(taken)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
