//! Running large jobs on Apache Ballista.
//!
//! ```text
//! coordinator ─ tasks ─ scheduler ─ executors: TaskExec ─ filter ─ partial aggregate ─┐
//!      └───────── final aggregate, or commit ──────────── states, or names of files ──┘
//! ```
//!
//! A job is one Ballista stage. Each [`task::Task`] carries the definitions and pieces that it needs from the
//! coordinator's snapshot, and an executor runs it with the code that an embedded database runs.

mod client;
mod codec;
mod distribute;
mod jobs;
mod operators;
mod processes;
mod task;
mod worker;

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
use parking_lot::Mutex;

use self::codec::Codec;
use self::distribute::Distribute;
pub use self::processes::{run_executor, run_scheduler};
use crate::error::{Result, refuse};
use crate::exec::debug_as_name;
use crate::write::Activity;

/// Tasks carry rows that are still only in the log, which Ballista's default would refuse.
const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// A coordinator's link to its scheduler.
pub(crate) struct Cluster {
    scheduler: String,
    /// The database's folder or URL, as executors are to open it.
    location: String,
    min_rows: u64,
    codec: Codec,
    activity: Mutex<Vec<Activity>>,
}
debug_as_name!(Cluster);

impl Cluster {
    pub async fn connect(scheduler: &str, location: String, min_rows: u64) -> Result<Arc<Self>> {
        let cluster = Self {
            scheduler: scheduler.to_owned(),
            location,
            min_rows,
            codec: Codec::new(None)?,
            activity: Mutex::default(),
        };
        cluster.client().await.map(|_| Arc::new(cluster))
    }

    pub fn plan_with(self: &Arc<Self>, planning: SessionStateBuilder) -> SessionStateBuilder {
        planning.with_physical_optimizer_rule(Arc::new(Distribute(Arc::clone(self))))
    }

    /// Refuses a function that would mean one thing here and another on an executor.
    pub fn check_not_replaced(&self, function: &str) -> Result<()> {
        if self.codec.worker.views.state().scalar_functions().contains_key(function) {
            refuse!("{function} is built in, and a cluster's executors would use their own; give it another name");
        }
        Ok(())
    }
}
