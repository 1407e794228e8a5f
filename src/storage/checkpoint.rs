//! Writing a manifest, so that the log before it can go; and copying a snapshot to another store.

use std::sync::Arc;

use super::layout::{LOG, MANIFESTS, numbered};
use super::log::{frame, record};
use super::{Action, Piece, Relation, Snapshot, Storage, Store, Tail, open};
use crate::error::{Error, Result, refuse};

impl Storage {
    /// Stores the current snapshot as a manifest. `flush` gives the actions that move its in-memory
    /// pieces to files; any that it leaves go into the manifest itself.
    pub async fn checkpoint<F>(self: &Arc<Self>, flush: impl FnOnce(Arc<Snapshot>) -> F) -> Result<()>
    where
        F: Future<Output = Result<Vec<Action>>>,
    {
        let outcome = self.try_checkpoint(flush).await;
        let covered = outcome.clone().unwrap_or_default();
        self.tail_memory.shrink(covered.bytes);
        self.tail.send_modify(|tail| {
            *tail = Tail {
                commits: tail.commits - covered.commits,
                bytes: tail.bytes - covered.bytes,
                failure: outcome.clone().err(),
            };
        });
        outcome.map(drop)
    }

    async fn try_checkpoint<F>(self: &Arc<Self>, flush: impl FnOnce(Arc<Snapshot>) -> F) -> Result<Tail>
    where
        F: Future<Output = Result<Vec<Action>>>,
    {
        // An empty commit opens the next log file, and proves that this process is still the writer.
        let (snapshot, covered) = self
            .exclusively(|storage, log| {
                let snapshot = storage.snapshot();
                log.rotate();
                storage.files.garbage().log_moved_to(snapshot.commit + 1);
                storage.write(log, snapshot.commit + 1, &[&record::encode(&[], Vec::new())?])?;
                let mut next = Snapshot::clone(&snapshot);
                next.commit += 1;
                storage.publish(next);
                Ok((snapshot, storage.tail.borrow().clone()))
            })
            .await?;
        let replacements = flush(Arc::clone(&snapshot)).await?;
        let flushed = Arc::new(snapshot.with(&replacements)?);
        if !self.files.store().is_memory() {
            let manifest = manifest(&flushed, self.files.garbage().retired())?;
            flushed.files().into_iter().for_each(|file| file.mark_committed());
            self.in_doubt.lock().extend(flushed.relations().flat_map(Relation::pieces).cloned());
            self.files.store().put(&numbered(MANIFESTS, flushed.commit), manifest.into()).await?;
        }
        // Replay may carry a piece on to where the swap did not find it, as when a rebuild ends.
        let unused = self.swap(replacements).await?;
        *self.in_doubt.lock() = added_by(&unused).collect();
        self.files.garbage().manifest_moved_to(flushed.commit);
        Ok(covered)
    }

    /// Copies `snapshot` to an empty store, verifying every byte. The copy opens only once it is whole.
    pub async fn copy_to(&self, snapshot: &Snapshot, destination: &Store) -> Result<()> {
        if open::has_marker(destination).await? {
            refuse!("{} already holds a database", destination.label());
        }
        open::prepare_empty(destination).await?;
        for file in snapshot.files() {
            destination.put(&file.name(), file.read_whole().await?).await?;
        }
        destination.put(&numbered(MANIFESTS, snapshot.commit), manifest(snapshot, Vec::new())?.into()).await?;
        destination.put(&numbered(LOG, snapshot.commit + 1), open::closing_frame(snapshot.commit + 1)?.into()).await?;
        open::write_marker(destination).await?;
        destination.unlock();
        Ok(())
    }

    /// Verifies every stored block of `snapshot`, and returns how many files there are and what is wrong.
    pub async fn verify_files(&self, snapshot: &Snapshot) -> (usize, Vec<Error>) {
        let (files, mut problems) = (snapshot.files(), Vec::new());
        for file in &files {
            problems.extend(file.read_whole().await.err());
        }
        (files.len(), problems)
    }
}

fn added_by(actions: &[Action]) -> impl Iterator<Item = Arc<Piece>> {
    actions.iter().flat_map(Action::additions).flat_map(|(_, pieces)| pieces).cloned()
}

fn manifest(snapshot: &Snapshot, retired: Vec<(uuid::Uuid, u64)>) -> Result<Vec<u8>> {
    Ok(frame::encode(0, snapshot.commit, 0, &[&record::encode(&snapshot.to_actions()?, retired)?]))
}
