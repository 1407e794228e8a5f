//! A transaction is a private snapshot, and the steps that led to it from the one it began with.
//!
//! Committing takes the same steps from the latest snapshot. One that no longer can be taken, such as
//! changing a row that someone else has changed, is a conflict.

use std::sync::Arc;

use datafusion::execution::memory_pool::MemoryReservation;
use parking_lot::Mutex;

use super::Engine;
use super::commit::Step;
use crate::error::{Error, Result};
use crate::storage::{Action, Pin};

pub struct Transaction {
    /// The steps are `None` once it has ended.
    state: Mutex<(Arc<Pin>, Option<Vec<Step>>)>,
    /// Held while steps are added, since appends may be awaited side by side.
    adding: tokio::sync::Mutex<()>,
    memory: MemoryReservation,
}

/// A moment in a transaction, to roll back to.
#[derive(Clone)]
pub struct Savepoint {
    pin: Arc<Pin>,
    steps: usize,
    bytes: usize,
}

impl Transaction {
    pub fn begin(engine: &Engine, pin: Arc<Pin>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new((pin, Some(Vec::new()))),
            adding: Default::default(),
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

    pub(super) async fn add(&self, engine: &Engine, mut new: Vec<Step>) -> Result<()> {
        let (_adding, before) = (self.adding.lock().await, self.pin());
        let actions = engine.resolve(&before, &mut new).await?;
        let (pin, steps) = &mut *self.state.lock();
        let (steps, next) =
            (steps.as_mut().ok_or_else(|| Error::invalid("the transaction has ended"))?, before.with(&actions)?);
        let pieces = actions.iter().flat_map(Action::additions).flat_map(|(_, pieces)| pieces);
        self.memory
            .try_grow(pieces.filter_map(|piece| piece.batch()).map(|batch| batch.get_array_memory_size()).sum())?;
        *pin = before.with_snapshot(next);
        steps.extend(new);
        Ok(())
    }

    pub fn savepoint(&self) -> Savepoint {
        let (pin, steps) = &*self.state.lock();
        Savepoint { pin: Arc::clone(pin), steps: steps.as_ref().map_or(0, Vec::len), bytes: self.memory.size() }
    }

    pub fn roll_back_to(&self, savepoint: &Savepoint) {
        let (pin, steps) = &mut *self.state.lock();
        *pin = Arc::clone(&savepoint.pin);
        steps.iter_mut().for_each(|steps| steps.truncate(savepoint.steps));
        self.memory.resize(savepoint.bytes);
    }

    /// Ends the transaction. Submitting the steps commits it; dropping them rolls it back.
    pub fn end(&self) -> Vec<Step> {
        self.memory.free();
        self.state.lock().1.take().unwrap_or_default()
    }
}
