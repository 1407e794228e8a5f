//! Handing large jobs to other processes, which write files and never commit.

use std::sync::Arc;

use futures::future::BoxFuture;

use super::Engine;
use crate::catalog::{Id, TableDef};
use crate::error::Result;
use crate::load::{Reading, Slice};
use crate::storage::{Action, Append, Pieces, Snapshot};

/// A job for workers, on one snapshot.
pub enum Job<'a> {
    /// Gives an [`Action::Append`] for each task.
    Load { table: &'a Arc<TableDef>, slices: &'a [Slice], reading: &'a Reading },
    /// Aggregates a view's whole table, and gives an [`Action::Backfill`] for each task.
    Backfill { view: Id },
    /// Gives an [`Action::Replace`] for each set, or for each segment's parts.
    Merge { relation: Id, sets: &'a [Pieces], smallest: bool },
}

/// What one executor has done for this process.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub address: String,
    pub tasks: u64,
    /// Of its tasks' results, which is all that crosses the network.
    pub rows: u64,
    pub bytes: u64,
}

pub trait Workers: Send + Sync {
    /// Gives `None` for a job that is better done here: a small one, or one that needs the program's own functions.
    fn run<'a>(
        &'a self,
        engine: &'a Engine,
        snapshot: &'a Snapshot,
        job: Job<'a>,
    ) -> BoxFuture<'a, Result<Option<Vec<Action>>>>;

    /// How many tasks to make of so many rows, unless they are better handled here.
    fn tasks_for(&self, rows: u64) -> Option<usize>;

    fn activity(&self) -> Vec<Activity>;
}

impl Engine {
    /// The job's actions, if workers have done it.
    pub async fn hand_over(&self, snapshot: &Snapshot, job: Job<'_>) -> Result<Option<Vec<Action>>> {
        match self.workers.as_ref().filter(|_| !self.storage.is_read_only()) {
            Some(workers) => workers.run(self, snapshot, job).await,
            None => Ok(None),
        }
    }
}

impl Append {
    /// Takes in the pieces that `actions` add to its table and views.
    pub(super) fn absorb(&mut self, actions: &[Action]) {
        for (relation, pieces) in actions.iter().flat_map(Action::additions) {
            self.add(relation, pieces.clone());
        }
    }

    pub(super) fn add(&mut self, relation: Id, pieces: Pieces) {
        match self.runs.iter_mut().find(|(view, _)| *view == relation) {
            Some((_, runs)) => runs.extend(pieces),
            None => self.parts.extend(pieces),
        }
    }
}
