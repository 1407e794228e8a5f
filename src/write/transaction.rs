//! A transaction is a private snapshot, and the actions that led to it from the one it began with.
//!
//! Committing applies the same actions to the latest snapshot. Appends always apply; an action that
//! no longer can, such as one on a table that has been dropped, is a conflict.

use std::sync::Arc;

use datafusion::execution::memory_pool::MemoryReservation;
use parking_lot::Mutex;

use super::Engine;
use crate::error::{Error, Result};
use crate::storage::{Action, Pin};

pub struct Transaction {
    /// The actions are `None` once it has ended.
    state: Mutex<(Arc<Pin>, Option<Vec<Action>>)>,
    memory: MemoryReservation,
}

impl Transaction {
    pub fn begin(engine: &Engine, pin: Arc<Pin>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new((pin, Some(Vec::new()))),
            memory: engine.storage.files().memory().reserve("Runfold transaction"),
        })
    }

    /// What the transaction sees, its own writes included.
    pub fn pin(&self) -> Arc<Pin> {
        Arc::clone(&self.state.lock().0)
    }

    pub fn bytes_in_memory(&self) -> usize {
        self.memory.size()
    }

    fn add(&self, new: Vec<Action>) -> Result<()> {
        let (pin, actions) = &mut *self.state.lock();
        let (actions, next) =
            (actions.as_mut().ok_or_else(|| Error::invalid("the transaction has ended"))?, pin.with(&new)?);
        let pieces = new.iter().flat_map(Action::additions).flat_map(|(_, pieces)| pieces);
        self.memory
            .try_grow(pieces.filter_map(|piece| piece.batch()).map(|batch| batch.get_array_memory_size()).sum())?;
        *pin = pin.with_snapshot(next);
        actions.extend(new);
        Ok(())
    }

    /// Ends the transaction. Committing the actions commits it; dropping them rolls it back.
    pub fn end(&self) -> Vec<Action> {
        self.memory.free();
        self.state.lock().1.take().unwrap_or_default()
    }
}

impl Engine {
    /// Adds `actions` to the transaction, or commits them if there is none.
    pub async fn submit(&self, transaction: Option<&Transaction>, actions: Vec<Action>) -> Result<()> {
        self.storage.check_writable()?;
        match transaction {
            Some(transaction) => transaction.add(actions),
            None => self.commit(actions).await,
        }
    }
}
