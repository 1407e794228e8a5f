//! Appending frames: to a file on local disk, and as numbered create-if-absent objects elsewhere.

use std::sync::Arc;

use super::frame;
use crate::error::{Error, ErrorKind};
use crate::storage::Store;
use crate::storage::folder::{Folder, OpenFile};
use crate::storage::layout::{LOG, numbered};

/// The most zeros written ahead at once. Syncing over them needs no change to the file's metadata.
const MAX_PREALLOCATION: u64 = 1 << 20;
const MIN_PREALLOCATION: u64 = 1 << 14;

/// Why an append did not succeed.
pub enum Failure {
    /// The frame is not in the log, and the log can be used again.
    NotWritten(Error),
    /// The frame may or may not be in the log. Only replay can tell.
    Unknown(Error),
    /// Another writer has taken the commit number.
    Displaced,
}

pub struct Writer {
    store: Arc<Store>,
    identity: u64,
    /// The local file being appended to. With none, the next frame starts one.
    file: Option<LocalFile>,
    /// Whether the log ends with a clean close.
    pub sealed: bool,
}

struct LocalFile {
    handle: OpenFile,
    end: u64,
    allocated: u64,
}

impl Writer {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, identity: uuid::Uuid::new_v4().as_u64_pair().1, file: None, sealed: false }
    }

    /// Continues a local log file after its last intact frame, making all of it durable.
    pub fn resume(&mut self, first_commit: u64, end: u64) -> crate::error::Result<()> {
        if let Some(folder) = self.store.local() {
            self.file =
                Some(LocalFile { handle: folder.open(&numbered(LOG, first_commit), end)?, end, allocated: end });
        }
        Ok(())
    }

    /// Makes the next frame start a file.
    pub fn rotate(&mut self) {
        self.file = None;
    }

    /// Durable on return. Blocks, so it must run on one of tokio's blocking threads.
    pub fn append(&mut self, first_commit: u64, records: &[&[u8]]) -> Result<(), Failure> {
        self.sealed = false;
        if self.store.is_remote() {
            let (name, frame) = (numbered(LOG, first_commit), frame::encode(0, first_commit, self.identity, records));
            return match tokio::runtime::Handle::current().block_on(self.store.claim(&name, frame.into())) {
                Ok(true) => Ok(()),
                Ok(false) => Err(Failure::Displaced),
                Err(error) => Err(Failure::Unknown(error)),
            };
        }
        if self.file.is_none() {
            self.resume(first_commit, 0).map_err(Failure::NotWritten)?;
        }
        match (self.store.local(), &mut self.file) {
            (Some(folder), Some(file)) => {
                file.append(folder, &frame::encode(file.end, first_commit, self.identity, records))
            }
            _ => Ok(()),
        }
    }
}

impl LocalFile {
    fn append(&mut self, folder: &Folder, frame: &[u8]) -> Result<(), Failure> {
        let end = self.end + frame.len() as u64;
        if let Err(error) = folder.write(&self.handle, self.end, frame) {
            self.allocated = self.end;
            let undone = error.kind() == ErrorKind::Closed || folder.truncate(&self.handle, self.end).is_ok();
            return Err(if undone { Failure::NotWritten(error) } else { Failure::Unknown(error) });
        }
        // The first few commits, which may be all there are, don't pay for the zeros.
        if end > self.allocated && self.end > MIN_PREALLOCATION && frame.len() as u64 <= MAX_PREALLOCATION / 8 {
            let ahead = (4 * end).min(MAX_PREALLOCATION);
            // On a full disk the frame may still have fitted, and the sync below will tell.
            self.allocated = folder.write(&self.handle, end, &vec![0; ahead as usize]).map_or(end, |()| end + ahead);
        }
        folder.sync(&self.handle).map_err(Failure::Unknown)?;
        self.end = end;
        Ok(())
    }
}
