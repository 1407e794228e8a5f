//! Committing steps, in turn with others who change the same tables.
//!
//! Plain appends share a table's turn. Whatever rests on the table's rows takes it alone, and works
//! out its actions from the latest snapshot. That is only for progress: such actions start with an
//! `Expect`, so the snapshot would refuse them if anything had come between.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockWriteGuard, RwLock};

use super::cancel::set_committing;
use super::change::Change;
use super::{Engine, Transaction};
use crate::catalog::Id;
use crate::error::{ErrorKind, Result};
use crate::storage::{Action, Edit, Snapshot};

/// One statement's part of a commit.
pub enum Step {
    /// It applies as it is, or conflicts.
    Action(Action),
    /// It is fitted to the snapshot that it is committed on.
    Change(Box<Change>),
}

impl Step {
    /// The table whose turn it needs, and whether alone.
    fn turn(&self) -> Option<(Id, bool)> {
        match self {
            Self::Change(change) => Some((change.append.table, !change.is_plain())),
            Self::Action(Action::Edit(Edit::Expect { table, .. } | Edit::Truncate(table))) => Some((*table, true)),
            Self::Action(_) => None,
        }
    }
}

/// A fair lock for each table.
#[derive(Default)]
pub struct Locks(Mutex<HashMap<Id, Weak<RwLock<()>>>>);

impl Locks {
    fn of(&self, table: Id) -> Arc<RwLock<()>> {
        let mut locks = self.0.lock();
        locks.get(&table).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lock = Arc::default();
            locks.retain(|_, lock| lock.strong_count() > 0);
            locks.insert(table, Arc::downgrade(&lock));
            lock
        })
    }

    pub async fn alone(&self, table: Id) -> OwnedRwLockWriteGuard<()> {
        self.of(table).write_owned().await
    }
}

impl Engine {
    /// What the transaction sees or, without one, the latest snapshot.
    pub fn snapshot(&self, transaction: Option<&Transaction>) -> Arc<Snapshot> {
        transaction.map_or_else(|| self.storage.snapshot(), |transaction| Arc::clone(&transaction.pin().snapshot))
    }

    /// Adds `actions` to the transaction, or commits them if there is none.
    pub async fn submit(
        &self,
        transaction: Option<&Transaction>,
        actions: impl IntoIterator<Item = impl Into<Action>>,
    ) -> Result<()> {
        let steps = actions.into_iter().map(|action| Step::Action(action.into())).collect();
        self.submit_steps(transaction, steps).await
    }

    pub fn submit_steps<'a>(
        &'a self,
        transaction: Option<&'a Transaction>,
        steps: Vec<Step>,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            self.storage.check_writable()?;
            if let Some(transaction) = transaction {
                return transaction.add(self, steps).await;
            }
            let mut needs = BTreeMap::new();
            steps.iter().filter_map(Step::turn).for_each(|(table, alone)| *needs.entry(table).or_default() |= alone);
            // In order of id, so that two commits never wait for each other.
            let (mut shared, mut own) = (Vec::new(), Vec::new());
            for (table, alone) in needs {
                if alone {
                    own.push(self.turns.alone(table).await)
                } else {
                    shared.push(self.turns.of(table).read_owned().await)
                }
            }
            self.commit_in_turn(steps).await
        })
    }

    /// Submits the actions that `prepare` works out from a snapshot. Inserts carry on meanwhile; if one
    /// spoils the result, they wait while it is worked out again.
    pub(super) async fn submit_prepared<F>(
        &self,
        transaction: Option<&Transaction>,
        table: Id,
        prepare: impl Fn(Arc<Snapshot>) -> F,
    ) -> Result<()>
    where
        F: Future<Output = Result<Vec<Action>>>,
    {
        self.storage.check_writable()?;
        match self.submit(transaction, prepare(self.snapshot(transaction)).await?).await {
            Err(error) if error.kind() == ErrorKind::Conflict && transaction.is_none() => {}
            outcome => return outcome,
        }
        let _turn = self.turns.alone(table).await;
        self.commit_in_turn(prepare(self.storage.snapshot()).await?.into_iter().map(Step::Action).collect()).await
    }

    pub(super) async fn commit_in_turn(&self, mut steps: Vec<Step>) -> Result<()> {
        if steps.is_empty() {
            return Ok(());
        }
        // DDL stays possible when checkpoints are failing, since dropping a view may be the cure.
        if steps.iter().any(|step| matches!(step, Step::Change(_))) {
            self.storage.wait_for_room().await?;
        }
        let mut is_retry = false;
        loop {
            let base = self.storage.snapshot();
            let actions = self.resolve(&base, &mut steps).await?;
            if is_retry {
                base.with(&actions)?;
            }
            set_committing(true);
            match self.storage.commit(actions).await.inspect_err(|_| set_committing(false)) {
                // Perhaps only a new view, which the changes must now cover.
                Err(error) if error.kind() == ErrorKind::Conflict => is_retry = true,
                outcome => return outcome.map(drop),
            }
        }
    }

    /// The actions that carry out `steps` on `base`.
    pub(super) async fn resolve(&self, base: &Snapshot, steps: &mut [Step]) -> Result<Vec<Action>> {
        let (mut snapshot, mut actions, mut applied) = (base.clone(), Vec::new(), 0);
        for step in steps {
            match step {
                Step::Action(action) => actions.push(action.clone()),
                Step::Change(change) => {
                    (snapshot, applied) = (snapshot.with(&actions[applied..])?, actions.len());
                    actions.extend(change.resolve(self, &snapshot).await?);
                }
            }
        }
        Ok(actions)
    }
}
