//! Changing tables: the ingest operator, upserts, deletes, expiry, transactions and backfill.
//!
//! Writing has two steps. *Staging* turns rows into parts and runs that nothing can see yet.
//! *Committing* makes them visible together. Whatever is staged and then dropped deletes itself.

mod backfill;
mod cancel;
mod change;
mod commit;
mod conflict;
mod destination;
mod history;
mod ingest;
mod keyed;
mod remove;
mod repair;
mod stage;
mod transaction;
mod workers;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use self::backfill::{create_view, rebuild_view, recomputed_totals};
pub use self::cancel::unless_cancelled;
pub use self::commit::Step;
pub use self::conflict::{ConflictUpdate, OnConflict};
pub use self::destination::Destination;
pub use self::history::{discard_history, expire};
pub use self::ingest::{COUNT, IngestExec, Operation, count_batch};
pub use self::transaction::{Savepoint, Transaction};
pub use self::workers::{Activity, Job, Workers};
use crate::progress::Meters;
use crate::storage::{Relation, Storage};
use crate::view::Views;

/// An open database's storage, with the means to maintain its views.
pub struct Engine {
    pub storage: Arc<Storage>,
    pub views: Views,
    /// How many threads one job should use.
    pub parallelism: usize,
    pub meters: Meters,
    pub workers: Option<Arc<dyn Workers>>,
    next_row_id: AtomicU64,
    /// Held, shared or alone, by each commit to a table's rows.
    turns: commit::Locks,
    /// Held by a statement that updates, upserts or deletes outside a transaction, so that two don't collide.
    pub updaters: commit::Locks,
}

impl Engine {
    pub fn new(storage: Arc<Storage>, views: Views, parallelism: usize) -> Self {
        let next_row_id =
            storage.snapshot().relations().flat_map(Relation::pieces).map(|piece| piece.id_range().end() + 1).max();
        Self {
            storage,
            views,
            parallelism,
            meters: Meters::default(),
            workers: None,
            next_row_id: next_row_id.unwrap_or(0).into(),
            turns: Default::default(),
            updaters: Default::default(),
        }
    }

    pub fn with_workers(self, workers: Option<Arc<dyn Workers>>) -> Self {
        Self { workers, ..self }
    }

    pub fn new_row_ids(&self, count: u64) -> std::ops::Range<u64> {
        let first = self.next_row_id.fetch_add(count, Ordering::Relaxed);
        first..first + count
    }
}
