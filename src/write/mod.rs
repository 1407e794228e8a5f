//! Getting rows in: the ingest operator, transactions, backfill, and reading source files.
//!
//! Writing has two steps. *Staging* turns rows into parts and runs that nothing can see yet.
//! *Committing* makes them visible together. Whatever is staged and then dropped deletes itself.

mod backfill;
mod ingest;
mod source;
mod stage;
mod transaction;

use std::sync::Arc;

pub use self::backfill::create_view;
pub use self::ingest::{Destination, IngestExec, count_batch};
pub use self::source::{find_files, read_files, store_for};
pub use self::transaction::Transaction;
use crate::error::{ErrorKind, Result};
use crate::storage::{Action, Storage};
use crate::view::Views;

/// An open database's storage, with the means to maintain its views.
pub struct Engine {
    pub storage: Arc<Storage>,
    pub views: Views,
    /// How many threads one job should use.
    pub parallelism: usize,
}

impl Engine {
    /// Commits `actions`, first bringing appends up to date with any view created since they were staged.
    pub async fn commit(&self, mut actions: Vec<Action>) -> Result<()> {
        if actions.is_empty() {
            return Ok(());
        }
        // DDL stays possible when checkpoints are failing, since dropping a view may be the cure.
        if actions.iter().any(|action| matches!(action, Action::Append(_))) {
            self.storage.wait_for_room().await?;
        }
        loop {
            let before = self.storage.snapshot();
            match self.storage.commit(actions.clone()).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    // The view that caused the conflict may already have been dropped again.
                    let latest = self.storage.snapshot();
                    let covered = self.cover_new_views(&mut actions).await?;
                    if !covered && (before.commit == latest.commit || latest.with(&actions).is_err()) {
                        return Err(error);
                    }
                }
                outcome => return outcome.map(drop),
            }
        }
    }

    /// Returns whether any append lacked a view.
    async fn cover_new_views(&self, actions: &mut [Action]) -> Result<bool> {
        let (latest, mut added) = (self.storage.snapshot(), false);
        for action in actions {
            let Action::Append(append) = action else { continue };
            for &view in latest.table(append.table).map_or(&[][..], |table| &table.views) {
                if append.runs.iter().all(|(maintained, _)| *maintained != view) {
                    append
                        .runs
                        .push((view, backfill::runs_of(self, self.views.get(&latest, view)?, &append.parts).await?));
                    added = true;
                }
            }
        }
        Ok(added)
    }
}
