//! How far the long jobs have come: loads, backfills and vacuums.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// One reading of a long job.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The rows handled so far.
    pub rows: u64,
    /// From 0 to 1, if the job's size is known.
    pub fraction: Option<f64>,
}

/// Counts one job's work, in any unit. The job is over when the last handle is dropped.
#[derive(Debug, Default)]
pub struct Meter {
    /// 0 if unknown.
    total: u64,
    done: AtomicU64,
    rows: AtomicU64,
}

impl Meter {
    pub fn advance(&self, work: u64, rows: u64) {
        self.done.fetch_add(work, Relaxed);
        self.rows.fetch_add(rows, Relaxed);
    }

    /// For a job whose unit is the row.
    pub fn advance_rows(&self, rows: usize) {
        self.advance(rows as u64, rows as u64);
    }
}

/// The jobs that are running, oldest first.
#[derive(Default)]
pub struct Meters(Mutex<Vec<Weak<Meter>>>);

impl Meters {
    pub fn start(&self, total: u64) -> Arc<Meter> {
        let (meter, mut running) = (Arc::new(Meter { total, ..Meter::default() }), self.0.lock());
        running.retain(|meter| meter.strong_count() > 0);
        running.push(Arc::downgrade(&meter));
        meter
    }

    pub fn oldest(&self) -> Option<Progress> {
        let meter = self.0.lock().iter().find_map(Weak::upgrade)?;
        let fraction = (meter.total > 0).then(|| (meter.done.load(Relaxed) as f64 / meter.total as f64).min(1.0));
        Some(Progress { rows: meter.rows.load(Relaxed), fraction })
    }
}
