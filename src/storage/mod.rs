//! Durable state: snapshots, the commits that lead from one to the next, and the files behind them.
//!
//! A [`Snapshot`] is an immutable value. A commit is a list of [`Action`]s, made durable as one log
//! record before its snapshot is published. A checkpoint writes a manifest so that older log can go.
//! `docs/storage.md` gives the layout and what it assumes of the disk and the store.

mod action;
mod checkpoint;
mod commit;
mod detached;
mod file;
mod folder;
mod follow;
mod garbage;
mod layout;
mod lease;
mod location;
mod log;
mod open;
mod piece;
mod resident;
mod row_set;
mod snapshot;
mod store;

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::{broadcast, watch};

pub use self::action::{Action, Append, Edit, PerView};
pub use self::commit::{Commit, Tail};
pub use self::detached::put_actions;
pub use self::file::{
    Block, Files, LazyBatch, LazyBatches, PieceWriter, ValueRanges, check_storable, prune, prune_to_ranges,
    read_row_group,
};
pub use self::folder::{DiskCall, DiskHook};
pub use self::location::Location;
pub use self::open::Options;
pub use self::piece::{Body, Piece, Pieces, Place, Role, by_place, in_segment, row_ids};
pub use self::row_set::{DeadRows, RowSet};
pub use self::snapshot::{Clock, Relation, Snapshot, Stamp, Table, View};
pub use self::store::{Store, remote_store};
use crate::error::{Error, ErrorKind, Result, code};

/// One open database's durable state.
pub struct Storage {
    files: Arc<Files>,
    current: Mutex<Arc<Snapshot>>,
    /// Held by whoever is producing the next snapshot.
    log: Mutex<log::Writer>,
    queue: Mutex<commit::Queue>,
    tail: watch::Sender<Tail>,
    tail_memory: datafusion::execution::memory_pool::MemoryReservation,
    commits: broadcast::Sender<Commit>,
    /// Why writes are refused for good, if they are.
    halted: OnceLock<Error>,
    /// Why this handle's snapshot can no longer be called current, if it can't.
    outdated: OnceLock<Error>,
    duty: Duty,
    /// Pieces that a manifest names, or may name, though the current snapshot might not.
    in_doubt: Mutex<Pieces>,
}

enum Duty {
    Writer(Option<lease::Lease>),
    Reader(tokio::sync::Mutex<log::Replay>),
}

/// A snapshot whose files stay readable for as long as this value lives.
pub struct Pin {
    pub snapshot: Arc<Snapshot>,
    /// A reader's shared lock, which another process's garbage collector respects.
    lock: Option<Arc<std::fs::File>>,
}

impl Pin {
    /// Keeps the pin for as long as a stream lives, which may be longer than its plan.
    pub fn held_by<S: futures::Stream>(self: &Arc<Self>, stream: S) -> impl futures::Stream<Item = S::Item> + use<S> {
        let pin = Arc::clone(self);
        futures::StreamExt::inspect(stream, move |_| {
            let _held = &pin;
        })
    }

    /// The same protection for a snapshot derived from this one.
    pub fn with_snapshot(&self, snapshot: Snapshot) -> Arc<Self> {
        Arc::new(Self { snapshot: Arc::new(snapshot), lock: self.lock.clone() })
    }
}

impl std::ops::Deref for Pin {
    type Target = Snapshot;

    fn deref(&self) -> &Snapshot {
        &self.snapshot
    }
}

impl Storage {
    pub fn files(&self) -> &Arc<Files> {
        &self.files
    }

    pub fn is_read_only(&self) -> bool {
        matches!(self.duty, Duty::Reader(_))
    }

    /// The newest snapshot that this process knows of.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        Arc::clone(&self.current.lock())
    }

    /// The newest snapshot there is, for a statement to read.
    pub async fn pin(self: &Arc<Self>) -> Result<Arc<Pin>> {
        if let Some(error) = self.outdated.get() {
            return Err(error.clone());
        }
        let lock = match &self.duty {
            Duty::Writer(_) => None,
            Duty::Reader(replay) => self.follow(replay).await?,
        };
        Ok(Arc::new(Pin { snapshot: self.snapshot(), lock }))
    }

    pub fn commits(&self) -> broadcast::Receiver<Commit> {
        self.commits.subscribe()
    }

    /// Changes with every commit and checkpoint.
    pub fn tail(&self) -> watch::Receiver<Tail> {
        self.tail.subscribe()
    }

    pub fn check_writable(&self) -> Result<()> {
        if self.is_read_only() {
            return Err(Error::invalid("the database is open read-only").coded(code::READ_ONLY));
        }
        match self.halted.get().or(self.files.store().failed_sync()) {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Refuses reads as well as writes from now on.
    fn retire(&self, reason: &str) -> Error {
        let error = Error::new(ErrorKind::Closed, reason);
        self.halted.get_or_init(|| error.clone());
        self.outdated.get_or_init(|| error).clone()
    }

    fn publish(&self, snapshot: Snapshot) {
        // The old snapshot is dropped outside the lock.
        let _previous = std::mem::replace(&mut *self.current.lock(), Arc::new(snapshot));
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.files.store().unlock();
    }
}
