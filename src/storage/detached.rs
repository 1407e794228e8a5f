//! A database's files as a cluster's executor sees them: it reads and adds, and never commits or deletes.

use std::sync::Arc;

use super::layout::{self, DATA};
use super::log::{Writer, record};
use super::open::has_marker;
use super::{Action, Duty, Files, Snapshot, Storage, Store};
use crate::error::{Result, refuse};
use crate::memory::Memory;

/// Appends actions as the log would hold them, with the rows of their pieces that are in memory.
pub fn put_actions(out: &mut Vec<u8>, actions: &[Action]) -> Result<()> {
    record::encode(actions, Vec::new()).map(|record| out.extend(record))
}

impl Store {
    /// Opens the store for adding files beside its writer, having checked that it holds a database.
    pub async fn assist(&self) -> Result<()> {
        if !has_marker(self).await? {
            refuse!("an executor finds no database at {}; they must all reach it by that name", self.label());
        }
        self.in_folder(|folder| folder.assist()).await.map(drop)
    }
}

impl Storage {
    /// The names of the files that it writes start with `job`, so that the writer can sweep them.
    pub fn detached(store: Arc<Store>, memory: Memory, job: u64) -> Arc<Self> {
        let files = Files::tagging(Arc::clone(&store), memory, false, Some(job));
        let storage = Self::new(files, Snapshot::default(), Writer::new(store), Duty::Writer(None));
        storage.retire("an executor commits nothing");
        storage
    }

    /// Takes what [`put_actions`] wrote off the front of `bytes`.
    pub fn take_actions(&self, bytes: &mut &[u8]) -> Result<Vec<Action>> {
        Ok(record::decode(bytes, &self.files)?.actions)
    }

    /// Deletes the files of a job that nothing here holds: those of its failed and repeated tasks.
    pub async fn sweep(&self, job: u64) -> Result<()> {
        let (store, prefix) = (self.files.store(), format!("{DATA}/{job:016x}"));
        let is_left_over = |name: &String| {
            name.starts_with(&prefix) && layout::data_file_id(name).is_none_or(|file| !self.files.is_in_use(file))
        };
        store
            .delete_all(
                store.list(DATA, &prefix).await?.into_iter().map(|(name, _)| name).filter(is_left_over).collect(),
            )
            .await
    }
}
