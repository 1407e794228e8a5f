//! Group commit.
//!
//! A commit joins a queue. If no one is draining it, a blocking task starts to: it takes everything
//! waiting, applies each commit to the latest snapshot, writes those that apply as one frame, and
//! publishes the result once it is durable. A caller that goes away can't leave that half done.

use std::sync::Arc;

use itertools::Itertools;
use tokio::sync::oneshot;

use super::log::{Failure, Writer, record};
use super::{Action, Edit, Snapshot, Storage};
use crate::error::{Error, ErrorKind, Result};

/// Commits this many make a checkpoint due, however small they are.
const CHECKPOINT_COMMITS: usize = 2048;
/// Writers wait once the log is this many times the size at which a checkpoint is due.
const STALL_FACTOR: usize = 4;

/// Which tables and views a commit changed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Commit {
    /// Rises with each commit, though not always by one.
    pub number: u64,
    /// The tables that were created, altered or dropped, or whose rows changed.
    pub tables: Vec<String>,
    /// The views that were created, replaced or dropped, and the continuous views whose groups changed.
    pub views: Vec<String>,
}

/// The log since the last checkpoint.
#[derive(Clone, Debug, Default)]
pub struct Tail {
    pub commits: usize,
    pub bytes: usize,
    /// Why the last checkpoint failed, if it did.
    pub failure: Option<Error>,
}

#[derive(Default)]
pub(super) struct Queue {
    waiting: Vec<Request>,
    draining: bool,
}

struct Request {
    actions: Vec<Action>,
    record: Vec<u8>,
    reply: oneshot::Sender<Result<Arc<Snapshot>>>,
}

impl Storage {
    /// Makes `actions` durable and visible as one commit, and returns the snapshot just after it.
    pub async fn commit(self: &Arc<Self>, actions: Vec<Action>) -> Result<Arc<Snapshot>> {
        self.check_writable()?;
        let record = if self.files.store().is_memory() { Vec::new() } else { record::encode(&actions, Vec::new())? };
        let (reply, outcome) = oneshot::channel();
        let start_draining = {
            let mut queue = self.queue.lock();
            queue.waiting.push(Request { actions, record, reply });
            !std::mem::replace(&mut queue.draining, true)
        };
        if start_draining {
            let storage = Arc::clone(self);
            tokio::task::spawn_blocking(move || storage.drain());
        }
        outcome.await.map_err(|_| Error::new(ErrorKind::Closed, "the runtime shut down during a commit"))?
    }

    fn drain(&self) {
        loop {
            let mut log = self.log.lock();
            let group = {
                let mut queue = self.queue.lock();
                queue.draining = !queue.waiting.is_empty();
                std::mem::take(&mut queue.waiting)
            };
            if group.is_empty() {
                return;
            }
            self.commit_group(&mut log, group);
        }
    }

    fn commit_group(&self, log: &mut Writer, group: Vec<Request>) {
        let first = self.snapshot();
        let mut latest = Arc::clone(&first);
        let mut outcomes = Vec::with_capacity(group.len());
        for request in &group {
            outcomes.push(latest.with(&request.actions).map(|mut next| {
                next.commit += 1;
                (std::mem::replace(&mut latest, Arc::new(next)), Arc::clone(&latest))
            }));
        }
        let accepted =
            || group.iter().zip(&outcomes).filter_map(|(request, outcome)| Some((request, outcome.as_ref().ok()?)));
        let records: Vec<&[u8]> = accepted().map(|(request, _)| &request.record[..]).collect();
        let written = if records.is_empty() { Ok(()) } else { self.write(log, first.commit + 1, &records) };
        if written.is_ok() {
            let pieces = || {
                accepted()
                    .flat_map(|(request, _)| &request.actions)
                    .flat_map(Action::additions)
                    .flat_map(|(_, pieces)| pieces)
            };
            pieces().flat_map(|piece| piece.blocks()).for_each(|block| block.file.mark_committed());
            *self.current.lock() = Arc::clone(&latest);
            let in_memory: usize =
                pieces().filter(|piece| piece.batch().is_some()).map(|piece| piece.bytes as usize).sum();
            self.extend_tail(records.len(), in_memory.max(records.iter().map(|record| record.len()).sum()));
            if self.commits.receiver_count() > 0 {
                accepted().for_each(|(request, (before, after))| {
                    self.announce(changed_by(&request.actions, before), before, after)
                });
            }
        }
        for (request, outcome) in group.into_iter().zip(outcomes) {
            // A rejection may rest on a commit before it in the group, so it falls with the group.
            let _ = request.reply.send(written.clone().and(outcome).map(|(_, after)| after));
        }
    }

    /// Appends to the log, and stops writing for good if its contents are then in doubt.
    pub(super) fn write(&self, log: &mut Writer, first_commit: u64, records: &[&[u8]]) -> Result<()> {
        self.check_writable()?;
        log.append(first_commit, records).map_err(|failure| match failure {
            Failure::NotWritten(error) => error,
            Failure::Displaced => self.retire(super::lease::DISPLACED),
            Failure::Unknown(error) => {
                let message = format!("a commit may or may not have been stored; reopen the database to find out and to write again: {error}");
                self.halted.get_or_init(|| Error::new(ErrorKind::Closed, message)).clone()
            }
        })
    }

    pub(super) fn extend_tail(&self, commits: usize, bytes: usize) {
        self.tail_memory.grow(bytes);
        self.tail.send_modify(|tail| (tail.commits, tail.bytes) = (tail.commits + commits, tail.bytes + bytes));
    }

    pub(super) fn announce(
        &self,
        changed: impl Iterator<Item = crate::catalog::Id>,
        before: &Snapshot,
        after: &Snapshot,
    ) {
        let published = |id| {
            [after, before]
                .into_iter()
                .find_map(|snapshot| snapshot.relation(id).ok().filter(|relation| snapshot.is_published(relation)))
        };
        let changed = changed.collect_vec();
        let joins_one = |view: &&super::View| {
            view.def.definition.dimensions.iter().any(|source| changed.contains(&source.table.id))
        };
        let joining = after
            .published()
            .filter_map(|relation| after.view(relation.id()).ok())
            .filter(joins_one)
            .map(|view| view.def.id);
        let (tables, views): (Vec<_>, Vec<_>) = changed
            .iter()
            .copied()
            .chain(joining)
            .filter_map(published)
            .partition(|relation| matches!(relation, super::Relation::Table(_)));
        let names = |relations: Vec<&super::Relation>| {
            relations.into_iter().map(|relation| relation.name().to_owned()).sorted().dedup().collect()
        };
        if !(tables.is_empty() && views.is_empty()) {
            let _ = self.commits.send(Commit { number: after.commit, tables: names(tables), views: names(views) });
        }
    }

    /// Changes how the current snapshot holds its rows, without a record. Replay must not depend on it.
    /// Returns the replacements that no longer applied, since what they replace has gone or moved.
    pub async fn swap(self: &Arc<Self>, mut replacements: Vec<Action>) -> Result<Vec<Action>> {
        self.exclusively(move |storage, _| {
            let mut snapshot = Snapshot::clone(&storage.snapshot());
            replacements
                .retain(|action| snapshot.with(std::slice::from_ref(action)).map(|next| snapshot = next).is_err());
            storage.publish(snapshot);
            Ok(replacements)
        })
        .await
    }

    /// Runs blocking `work` between commits.
    pub(super) async fn exclusively<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &mut Writer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let storage = Arc::clone(self);
        tokio::task::spawn_blocking(move || work(&storage, &mut storage.log.lock())).await?
    }

    /// How many checkpoints' worth of log there is.
    pub fn checkpoints_due(&self, tail: &Tail) -> usize {
        (tail.commits / CHECKPOINT_COMMITS).max(tail.bytes / self.files.memory().checkpoint_bytes().max(1))
    }

    /// Waits while checkpoints are far behind, and fails if they are failing.
    pub async fn wait_for_room(&self) -> Result<()> {
        loop {
            self.check_writable()?;
            let tail = self.tail.borrow().clone();
            match tail.failure {
                _ if self.checkpoints_due(&tail) < STALL_FACTOR => return Ok(()),
                Some(error) => return Err(error.within("the log is full because checkpoints are failing")),
                None => tokio::time::sleep(std::time::Duration::from_millis(2)).await,
            }
        }
    }
}

fn changed_by(actions: &[Action], before: &Snapshot) -> impl Iterator<Item = crate::catalog::Id> {
    let with_pieces = |action: &Action| {
        action.additions().into_iter().filter(|(_, pieces)| !pieces.is_empty()).map(|(id, _)| id).collect_vec()
    };
    actions.iter().flat_map(move |action| match action {
        Action::Edit(Edit::CreateTable(def) | Edit::AlterTable(def)) => vec![def.id],
        Action::Edit(Edit::CreatePlainView { def, .. }) => vec![def.id],
        Action::Edit(Edit::PublishView { view: id, .. } | Edit::Drop(id) | Edit::Horizon { view: id, .. })
        | Action::Expire { table: id, .. }
        | Action::Discard { view: id, .. } => vec![*id],
        Action::Edit(Edit::FinishRebuild(copy)) => {
            Vec::from_iter(before.view(*copy).ok().and_then(|copy| copy.def.rebuilds))
        }
        Action::Edit(Edit::Truncate(id)) => {
            before.table(*id).iter().flat_map(|table| &table.views).chain([id]).copied().collect()
        }
        Action::Append(_) => with_pieces(action),
        Action::Delete { table, .. } => [vec![*table], with_pieces(action)].concat(),
        _ => Vec::new(),
    })
}
