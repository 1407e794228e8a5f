//! Background work: compaction, checkpoints, retention and garbage collection.
//!
//! Two tasks share it, so that a long merge of files never holds up the quick work. One owns the
//! pieces in memory, checkpoints and garbage; the other owns the pieces in files, and retention. Both read snapshots
//! and publish replacements, so neither blocks a query or an insert.

mod compact;
mod due;
mod policy;
mod retention;
mod sort;
mod work;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use datafusion::common::runtime::SpawnedTask;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;

pub use self::compact::{Purpose, merge_here};
use self::due::Lane;
use self::policy::Pace;
pub use self::retention::believed_time;
pub use self::work::{WallClock, Work};
use crate::error::Result;
use crate::write::Engine;

/// With no commit for this long, the database is idle. It is also the wait before a retry.
const IDLE_AFTER: Duration = Duration::from_secs(1);
/// The least time between passes, so that a stream of commits is handled in groups.
const PAUSE: Duration = Duration::from_millis(5);

/// How often retentions are applied.
const RETENTION_PERIOD: Duration = Duration::from_secs(10);

/// Dropping it stops the work wherever it is, which is always safe.
pub struct Maintenance {
    pub work: Arc<Work>,
    stop: watch::Sender<bool>,
    tasks: Mutex<Vec<SpawnedTask<()>>>,
}

impl Maintenance {
    pub fn start(engine: Arc<Engine>, clock: WallClock) -> Self {
        let (work, stop) = (Arc::new(Work::new(engine, clock)), watch::Sender::new(false));
        let tasks = [Lane::Memory, Lane::Files]
            .map(|lane| SpawnedTask::spawn(run(Arc::downgrade(&work), lane, stop.subscribe())));
        Self { work, stop, tasks: Mutex::new(tasks.into()) }
    }

    /// Finishes the work that is due and stops. Returns a failure that the last attempt did not cure.
    pub async fn finish(&self) -> Result<()> {
        self.stop.send_replace(true);
        let tasks = std::mem::take(&mut *self.tasks.lock());
        if tasks.is_empty() {
            return Ok(());
        }
        for task in tasks {
            task.join().await?;
        }
        self.work.closing.store(true, std::sync::atomic::Ordering::Relaxed);
        self.work.apply_retentions().await;
        self.work.checkpoint(Pace::Closing).await;
        // A merge that failed while idle gets one more try.
        let pace = if self.work.failure(&[]).is_some() { Pace::Idle } else { Pace::Closing };
        while self.work.merge(Lane::Files, pace).await {}
        self.work.collect_garbage().await;
        self.work.forgive_lack_of_memory();
        self.work.failure(&[]).map_or(Ok(()), Err)
    }
}

/// Returns whether there may be more to do.
async fn pass(work: &Work, lane: Lane, pace: Pace) -> bool {
    if lane == Lane::Files {
        return work.merge(lane, pace).await;
    }
    work.checkpoint(pace).await;
    let merged = work.merge(lane, pace).await;
    work.collect_garbage().await;
    merged
}

/// Holds the database only while working, so that dropping it releases the folder at once.
async fn run(work: Weak<Work>, lane: Lane, mut stop: watch::Receiver<bool>) {
    let Some((mut tail, files)) =
        work.upgrade().map(|work| (work.engine.storage.tail(), Arc::clone(work.engine.storage.files())))
    else {
        return;
    };
    let (mut pace, mut retentions_due) = (Pace::Busy, Instant::now());
    while !*stop.borrow() {
        let Some(current) = work.upgrade() else { return };
        tail.mark_unchanged();
        if lane == Lane::Files && (pace == Pace::Idle || Instant::now() >= retentions_due) {
            current.apply_retentions().await;
            retentions_due = Instant::now() + RETENTION_PERIOD;
        }
        let watches_clock = lane == Lane::Files && current.engine.storage.snapshot().clock.is_some();
        let more = pass(&current, lane, pace).await;
        let failing = current.failure(&[]).is_some();
        // Each commit would otherwise set off another attempt.
        let checkpoint_failing = tail.borrow().failure.is_some();
        let comes_back = pace == Pace::Busy || failing || (lane == Lane::Memory && !files.garbage().is_empty());
        drop(current);
        let next = async {
            sleep(if checkpoint_failing { IDLE_AFTER } else { PAUSE }).await;
            tokio::select! {
                biased;
                _ = tail.changed() => Pace::Busy,
                () = std::future::ready(()), if more => pace,
                () = files.garbage().wait_for_more(), if lane == Lane::Memory => Pace::Busy,
                () = sleep(IDLE_AFTER), if comes_back => Pace::Idle,
                () = sleep(RETENTION_PERIOD), if watches_clock => Pace::Idle,
            }
        };
        pace = tokio::select! {
            pace = next => pace,
            _ = stop.changed() => return,
        };
    }
}
