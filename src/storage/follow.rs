//! A read-only process catching up with the writer before each statement.

use std::fs::File;
use std::sync::Arc;

use super::layout::{LOG, numbered};
use super::log::Replay;
use super::{Relation, Snapshot, Storage};
use crate::error::Result;

impl Storage {
    /// Publishes the newest commit. In a folder it also returns a shared lock on the newest log file:
    /// the writer deletes nothing that was replaced in or after a locked one.
    pub(super) async fn follow(self: &Arc<Self>, replay: &tokio::sync::Mutex<Replay>) -> Result<Option<Arc<File>>> {
        let mut replay = replay.lock().await;
        loop {
            let (locked, name) = (replay.file, numbered(LOG, replay.file));
            let lock = self.files.store().in_folder(move |folder| folder.share(&name)).await?;
            let before = self.snapshot();
            let after = replay.catch_up(&self.files, &before).await?;
            if self.commits.receiver_count() > 0 {
                self.announce(differences(&before, &after), &before, &after);
            }
            let advanced = after.commit != before.commit;
            // This may undo a concurrent swap, which only merged pieces in memory. A swap that read
            // the snapshot before this line must not publish after it, hence the lock.
            let between_swaps = self.log.lock();
            self.publish(after);
            drop(between_swaps);
            if advanced {
                self.tail.send_modify(|_| {});
            }
            if lock.is_none() || replay.file == locked {
                return Ok(lock.flatten().map(Arc::new));
            }
        }
    }
}

/// What was created, dropped or changed between two snapshots.
fn differences<'a>(before: &'a Snapshot, after: &'a Snapshot) -> impl Iterator<Item = crate::catalog::Id> {
    let rows = |snapshot: &Snapshot, relation: &Relation| {
        let table = if let Relation::View(view) = relation { view.def.table() } else { relation.id() };
        let horizon = snapshot.view(relation.id()).ok().and_then(|view| view.horizon);
        snapshot
            .is_published(relation)
            .then(|| snapshot.table(table).ok().map(|table| (table.stamp(None), table.def.version, horizon)))
    };
    before
        .published()
        .chain(after.published())
        .filter(move |relation| rows(before, relation) != rows(after, relation))
        .map(Relation::id)
}
