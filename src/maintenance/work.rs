//! One pass of each kind of background work, and the record of how it went.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;

use super::compact::{Purpose, merge_sets};
use super::due::{Lane, due, is_fragmented, mergeable, to_vacuum};
use super::policy::{self, MAX_INPUTS, Pace};
use super::retention;
use crate::catalog::Id;
use crate::error::{Error, ErrorKind, Result};
use crate::progress::Meter;
use crate::storage::{Action, Pieces, Relation, Snapshot};
use crate::write::Engine;

/// A checkpoint writes files for this many tables and views, and for any other with more than
/// `INLINE_BYTES` in memory. The rest ride in the manifest, or many quiet tables would mean many tiny files.
const ALWAYS_FLUSHED: usize = 32;
const INLINE_BYTES: u64 = 1 << 14;
const RETRY: Duration = Duration::from_millis(900);
/// A merge that ran out of memory will probably do so again, after much work.
const MEMORY_RETRY: Duration = Duration::from_secs(10);
const CONCURRENT_FLUSHES: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    Checkpoint,
    Collect,
    MergeInMemory(Id),
    MergeFiles(Id),
    Clock,
    Retention(Id),
}

/// Gives the wall clock's time.
pub type WallClock = Arc<dyn Fn() -> DateTime<Utc> + Send + Sync>;

pub struct Work {
    pub engine: Arc<Engine>,
    pub clock: WallClock,
    /// For each [`Lane`], held by whoever is working on its pieces. A checkpoint works on those in memory.
    lanes: [tokio::sync::Mutex<()>; 2],
    /// The tasks whose latest attempt failed.
    failures: Mutex<BTreeMap<Task, (Error, Instant)>>,
    /// Merges of each view since the database was opened.
    merges: Mutex<BTreeMap<Id, u64>>,
    /// Set when readers keep garbage alive that starting a new log file would free.
    readers_block_garbage: AtomicBool,
    /// Once set, a failed merge is retried without waiting.
    pub(super) closing: AtomicBool,
}

impl Work {
    pub fn new(engine: Arc<Engine>, clock: WallClock) -> Self {
        Self {
            engine,
            clock,
            lanes: Default::default(),
            failures: Mutex::default(),
            merges: Mutex::default(),
            readers_block_garbage: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        }
    }

    pub fn merge_count(&self, view: Id) -> u64 {
        self.merges.lock().get(&view).copied().unwrap_or(0)
    }

    /// A current failure that concerns these tables and views, or any of them if none is given.
    pub fn failure(&self, concerning: &[Id]) -> Option<Error> {
        let (snapshot, mut failures) = (self.engine.storage.snapshot(), self.failures.lock());
        let subject = |task: &Task| {
            if let Task::MergeInMemory(id) | Task::MergeFiles(id) | Task::Retention(id) = task {
                Some(*id)
            } else {
                None
            }
        };
        failures.retain(|task, _| subject(task).is_none_or(|id| snapshot.relation(id).is_ok()));
        failures
            .iter()
            .find(|(task, _)| concerning.is_empty() || subject(task).is_none_or(|id| concerning.contains(&id)))
            .map(|(_, (error, _))| error.clone())
    }

    /// Returns whether the task succeeded.
    fn record(&self, task: Task, what: &str, outcome: Result<()>) -> bool {
        let mut failures = self.failures.lock();
        match &outcome {
            // A conflict means that the table or view, or the pieces, are gone.
            Err(error) if error.kind() != ErrorKind::Conflict => {
                let error = error.clone().within(format!("background {what} failed"));
                if failures.insert(task, (error.clone(), Instant::now())).is_none() {
                    tracing::error!("{error}; it will be retried");
                }
            }
            _ => drop(failures.remove(&task)),
        }
        outcome.is_ok()
    }

    fn failed_recently(&self, task: Task) -> bool {
        self.failures.lock().get(&task).is_some_and(|(error, when)| {
            when.elapsed() < if error.kind() == ErrorKind::Limit { MEMORY_RETRY } else { RETRY }
        })
    }

    /// Forgets merges that did not fit in memory. Their runs are correct as they are, so closing need not fail.
    pub fn forgive_lack_of_memory(&self) {
        self.failures.lock().retain(|_, (error, _)| error.kind() != ErrorKind::Limit);
    }

    /// A view whose function is not registered in this process is left as it is.
    fn can_merge(&self, snapshot: &Snapshot, relation: &Relation) -> bool {
        !matches!(relation, Relation::View(_)) || self.engine.views.get(snapshot, relation.id()).is_ok()
    }

    /// Does the merges that are due in `lane`. Returns whether it did any.
    pub async fn merge(&self, lane: Lane, pace: Pace) -> bool {
        let storage = &self.engine.storage;
        if lane == Lane::Files && storage.check_writable().is_err() {
            return false;
        }
        let _lane = self.lanes[lane as usize].lock().await;
        let (snapshot, mut merged) = (storage.snapshot(), false);
        for relation in snapshot.relations() {
            let sets = due(relation, lane, pace);
            let task =
                if lane == Lane::Memory { Task::MergeInMemory(relation.id()) } else { Task::MergeFiles(relation.id()) };
            if sets.is_empty() && pace == Pace::Idle {
                self.failures.lock().remove(&task);
            }
            if sets.is_empty()
                || (!self.closing.load(Ordering::Relaxed) && self.failed_recently(task))
                || !self.can_merge(&snapshot, relation)
            {
                continue;
            }
            let outcome = self
                .merge_now(
                    &snapshot,
                    relation,
                    sets,
                    if lane == Lane::Memory { Purpose::InMemory } else { Purpose::Compaction },
                    &Meter::default(),
                )
                .await;
            merged |= self.record(task, &format!("compaction of {}", relation.name()), outcome);
        }
        merged
    }

    async fn merge_now(
        &self,
        snapshot: &Snapshot,
        relation: &Relation,
        sets: Vec<Pieces>,
        purpose: Purpose,
        meter: &Meter,
    ) -> Result<()> {
        let (storage, replacements) =
            (&self.engine.storage, merge_sets(&self.engine, snapshot, relation, sets, purpose, meter).await?);
        if purpose == Purpose::InMemory {
            drop(storage.swap(replacements).await?)
        } else {
            drop(storage.commit(replacements).await?)
        }
        if matches!(relation, Relation::View(_)) {
            let mut merges = self.merges.lock();
            if !merges.contains_key(&relation.id()) {
                merges.retain(|view, _| snapshot.relation(*view).is_ok());
            }
            *merges.entry(relation.id()).or_default() += 1;
        }
        Ok(())
    }

    /// Merges the runs of views and frees the dead rows of tables, now. With `full` it rewrites everything, compressed.
    pub async fn vacuum(self: &Arc<Self>, relations: &[Id], full: bool) -> Result<()> {
        let storage = &self.engine.storage;
        storage.check_writable()?;
        self.apply_retentions().await;
        // A checkpoint must keep its lane to its end, even if the statement is cancelled.
        let (work, urgent) = (Arc::clone(self), relations.to_vec());
        let checkpoint = async move {
            let _lane = work.lanes[Lane::Memory as usize].lock().await;
            work.engine.storage.checkpoint(|snapshot| work.flush(snapshot, &urgent)).await
        };
        tokio::spawn(checkpoint).await??;
        let _lane = self.lanes[Lane::Files as usize].lock().await;
        let meter = {
            let snapshot = storage.snapshot();
            let sets = relations.iter().filter_map(|id| snapshot.relation(*id).ok()).flat_map(|it| to_vacuum(it, full));
            self.engine.meters.start(sets.flatten().map(|piece| piece.rows).sum())
        };
        for &id in relations {
            loop {
                let snapshot = storage.snapshot();
                let Ok(relation) = snapshot.relation(id) else { break };
                // A merge takes only so many runs, so very many need several rounds.
                let is_last = !matches!(relation, Relation::View(_))
                    || mergeable(relation, Lane::Files).iter().all(|runs| runs.len() <= MAX_INPUTS);
                let (sets, purpose) = (
                    to_vacuum(relation, full && is_last),
                    if full && is_last { Purpose::Smallest } else { Purpose::Compaction },
                );
                match if sets.is_empty() {
                    Ok(())
                } else {
                    self.merge_now(&snapshot, relation, sets, purpose, &meter).await
                } {
                    // Some of the pieces were dropped meanwhile.
                    Err(error) if error.kind() == ErrorKind::Conflict => {}
                    Err(error) => return Err(error),
                    Ok(()) if is_last => break,
                    Ok(()) => {}
                }
            }
        }
        Ok(())
    }

    /// Drops the partitions, and hides the groups, that are past their retention.
    pub async fn apply_retentions(&self) {
        let storage = &self.engine.storage;
        if storage.check_writable().is_err() {
            return;
        }
        let _lane = self.lanes[Lane::Files as usize].lock().await;
        let now = retention::note_time(&self.engine, (self.clock)()).await;
        self.record(Task::Clock, "retention", now.clone().map(drop));
        let (snapshot, Ok(now)) = (storage.snapshot(), now) else { return };
        for relation in snapshot.relations().filter(|relation| retention::has_retention(relation)) {
            // Expiry must keep the history of every view, so it waits for a program that has their functions.
            let views = snapshot.table(relation.id()).map_or(&[][..], |table| &table.views);
            if self.can_merge(&snapshot, relation)
                && views.iter().all(|view| self.engine.views.get(&snapshot, *view).is_ok())
            {
                let outcome = retention::apply(&self.engine, &snapshot, relation, now).await;
                self.record(Task::Retention(relation.id()), &format!("retention of {}", relation.name()), outcome);
            }
        }
        self.failures.lock().retain(|task, _| !matches!(task, Task::Retention(id) if !snapshot.relation(*id).is_ok_and(retention::has_retention)));
    }

    /// Checkpoints if the log calls for it.
    pub async fn checkpoint(&self, pace: Pace) {
        let storage = &self.engine.storage;
        let _lane = self.lanes[Lane::Memory as usize].lock().await;
        let (tail, snapshot) = (storage.tail().borrow().clone(), storage.snapshot());
        let fragmented = snapshot
            .relations()
            .filter(|relation| is_fragmented(relation, pace) && self.can_merge(&snapshot, relation))
            .map(Relation::id)
            .collect_vec();
        drop(snapshot);
        let helps_garbage = storage.files().garbage().needs_checkpoint()
            || (pace != Pace::Busy && self.readers_block_garbage.swap(false, Ordering::Relaxed));
        let is_due = storage.checkpoints_due(&tail) > 0
            || policy::wants_checkpoint(tail.commits, tail.bytes, pace)
            || tail.failure.is_some()
            || helps_garbage
            || !fragmented.is_empty();
        if is_due
            && storage.check_writable().is_ok()
            && self.record(
                Task::Checkpoint,
                "checkpoint",
                storage.checkpoint(|snapshot| self.flush(snapshot, &fragmented)).await,
            )
        {
            self.failures.lock().retain(|task, _| !matches!(task, Task::MergeInMemory(_)));
        }
    }

    /// `urgent` are flushed however little they have in memory.
    async fn flush(&self, snapshot: Arc<Snapshot>, urgent: &[Id]) -> Result<Vec<Action>> {
        let in_memory =
            |relation: &Relation| relation.pieces().filter(|piece| Lane::Memory.holds(piece)).cloned().collect_vec();
        let sized = snapshot
            .relations()
            .map(|relation| (in_memory(relation).iter().map(|piece| piece.bytes.max(1)).sum::<u64>(), relation));
        let largest_first =
            sized.filter(|(bytes, _)| *bytes > 0).sorted_by_key(|(bytes, _)| Reverse(*bytes)).enumerate();
        let flushed = largest_first.filter(|(rank, (bytes, relation))| {
            (*rank < ALWAYS_FLUSHED || *bytes > INLINE_BYTES || urgent.contains(&relation.id()))
                && self.can_merge(&snapshot, relation)
        });
        let unwatched = Meter::default();
        let jobs = flushed
            .map(|(_, (_, relation))| {
                merge_sets(
                    &self.engine,
                    &snapshot,
                    relation,
                    mergeable(relation, Lane::Memory),
                    Purpose::Checkpoint,
                    &unwatched,
                )
            })
            .collect_vec();
        stream::iter(jobs).buffer_unordered(CONCURRENT_FLUSHES).try_concat().await
    }

    pub async fn collect_garbage(&self) {
        let outcome = self.engine.storage.collect_garbage().await;
        self.record(
            Task::Collect,
            "removal of old files",
            outcome.map(|blocked| self.readers_block_garbage.store(blocked, Ordering::Relaxed)),
        );
    }
}
