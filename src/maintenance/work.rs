//! One pass of each kind of background work, and the record of how it went.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;

use super::compact::{Place, due, merge_sets};
use super::policy::{self, Pace};
use crate::catalog::Id;
use crate::error::{Error, ErrorKind, Result};
use crate::storage::{Action, Relation, Snapshot, by_segment};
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
}

pub struct Work {
    pub engine: Arc<Engine>,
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
    pub fn new(engine: Arc<Engine>) -> Self {
        Self {
            engine,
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
        let subject =
            |task: &Task| if let Task::MergeInMemory(id) | Task::MergeFiles(id) = task { Some(*id) } else { None };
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
            // A conflict means that the table or view is gone.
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

    /// Does the merges that are due in `place`. Returns whether it did any.
    pub async fn merge(&self, place: Place, pace: Pace) -> bool {
        let storage = &self.engine.storage;
        if place == Place::Files && storage.check_writable().is_err() {
            return false;
        }
        let (snapshot, mut merged) = (storage.snapshot(), false);
        for relation in snapshot.relations() {
            let sets = due(relation, place, pace);
            let task = if place == Place::Memory {
                Task::MergeInMemory(relation.id())
            } else {
                Task::MergeFiles(relation.id())
            };
            if sets.is_empty() && pace == Pace::Idle {
                self.failures.lock().remove(&task);
            }
            if sets.is_empty()
                || (!self.closing.load(Ordering::Relaxed) && self.failed_recently(task))
                || !self.can_merge(&snapshot, relation)
            {
                continue;
            }
            let outcome = match (merge_sets(&self.engine, &snapshot, relation, sets, place).await, place) {
                (Ok(replace), Place::Memory) => storage.swap(vec![replace]).await,
                (Ok(replace), Place::Files) => storage.commit(vec![replace]).await.map(drop),
                (Err(error), _) => Err(error),
            };
            if self.record(task, &format!("compaction of {}", relation.name()), outcome) {
                *self.merges.lock().entry(relation.id()).or_default() += 1;
                merged = true;
            }
        }
        merged
    }

    /// Checkpoints if the log calls for it. Must not run beside a merge in memory, whose inputs it shares.
    pub async fn checkpoint(&self, pace: Pace) {
        let storage = &self.engine.storage;
        let tail = storage.tail().borrow().clone();
        let helps_garbage = storage.files().garbage().needs_checkpoint()
            || (pace != Pace::Busy && self.readers_block_garbage.swap(false, Ordering::Relaxed));
        let is_due = storage.checkpoints_due(&tail) > 0
            || policy::wants_checkpoint(tail.commits, tail.bytes, pace)
            || tail.failure.is_some()
            || helps_garbage;
        if is_due
            && storage.check_writable().is_ok()
            && self.record(Task::Checkpoint, "checkpoint", storage.checkpoint(|snapshot| self.flush(snapshot)).await)
        {
            self.failures.lock().retain(|task, _| !matches!(task, Task::MergeInMemory(_)));
        }
    }

    async fn flush(&self, snapshot: Arc<Snapshot>) -> Result<Vec<Action>> {
        let in_memory =
            |relation: &Relation| relation.pieces().filter(|piece| Place::Memory.holds(piece)).cloned().collect_vec();
        let sized = snapshot
            .relations()
            .map(|relation| (in_memory(relation).iter().map(|piece| piece.bytes.max(1)).sum::<u64>(), relation));
        let largest_first =
            sized.filter(|(bytes, _)| *bytes > 0).sorted_by_key(|(bytes, _)| Reverse(*bytes)).enumerate();
        let flushed = largest_first.filter(|(rank, (bytes, relation))| {
            (*rank < ALWAYS_FLUSHED || *bytes > INLINE_BYTES) && self.can_merge(&snapshot, relation)
        });
        let jobs = flushed
            .map(|(_, (_, relation))| {
                merge_sets(&self.engine, &snapshot, relation, by_segment(&in_memory(relation)), Place::Files)
            })
            .collect_vec();
        stream::iter(jobs).buffer_unordered(CONCURRENT_FLUSHES).try_collect().await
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
