//! Failing the Nth call to the disk, for every N, and then losing power.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use runfold::arrow::array::{Float64Array, RecordBatch};
use runfold::{Builder, Database, DiskCall, DiskHook, ErrorKind, Location};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The call fails and does nothing.
    Before,
    /// The call takes effect and then reports failure.
    After,
    /// The call and all that follow fail, as if the process had died.
    Crash,
}

#[derive(Debug)]
pub struct Plan {
    pub fault: Fault,
    pub at: usize,
    pub calls: AtomicUsize,
}

impl Plan {
    pub fn new(fault: Fault, at: usize) -> Arc<Self> {
        Arc::new(Self { fault, at, calls: AtomicUsize::new(0) })
    }

    /// Whether the next call takes effect, and whether it fails.
    pub fn next_call(&self) -> (bool, bool) {
        let call = self.calls.fetch_add(1, Ordering::SeqCst);
        let fails = call == self.at || (self.fault == Fault::Crash && call > self.at);
        (!fails || self.fault == Fault::After, fails)
    }

    pub fn struck(&self) -> bool {
        self.calls.load(Ordering::SeqCst) > self.at
    }
}

/// Brings a database to the brink of a checkpoint and of merging its files.
pub async fn prepare(db: Database) {
    run(&db, &format!("{LEDGER}; {}; {}; {}", large_insert(1), large_insert(2), large_insert(3))).await;
    for _ in 0..4 {
        run(&db, "CREATE TABLE padding (x INT); DROP TABLE padding").await;
    }
    db.close().await.unwrap();
}

/// Each insert's batch number and size, and whether it was acknowledged.
pub type Inserts = Vec<(i64, i64, bool)>;

pub async fn workload(builder: Builder, location: Location) -> Inserts {
    let Ok(db) = builder.open(location).await else { return Vec::new() };
    let succeeds = async |sql: String| try_batches(&db, &sql).await.is_ok();
    let mut inserts =
        vec![(4, SMALL_ROWS, succeeds(small_insert(4)).await), (5, LARGE_ROWS, succeeds(large_insert(5)).await)];
    succeeds("CREATE VIEW by_batch WITH (CONTINUOUS) AS SELECT batch, count(*) FROM t GROUP BY batch".into()).await;
    inserts.push((6, 2 * SMALL_ROWS, succeeds(format!("BEGIN; {0}; {0}; COMMIT", small_insert(6))).await));
    // It reports a background failure, if there was one.
    let _ = db.close().await;
    inserts
}

/// Acknowledged inserts are there once, others whole or not at all, and every view equals its query.
pub async fn verify(db: Database, inserts: &Inserts, plan: &Plan) {
    let found = run(&db, "SELECT batch, count(*) FROM t GROUP BY batch ORDER BY batch").await;
    let all = [(1, LARGE_ROWS, true), (2, LARGE_ROWS, true), (3, LARGE_ROWS, true)]
        .into_iter()
        .chain(inserts.iter().copied());
    let expected: Vec<String> = all
        .map(|(batch, rows, acknowledged)| (format!("{batch} {rows}"), acknowledged))
        .filter(|(line, acknowledged)| *acknowledged || found.contains(line))
        .map(|(line, _)| line)
        .collect();
    assert_eq!(found, expected, "{plan:?}");
    let problems = db.check().await.unwrap().problems;
    assert!(problems.is_empty(), "{plan:?}: {problems:?}");
    run(&db, &small_insert(7)).await;
}

/// What would be left after a power cut: each file and folder as of its last sync.
#[derive(Default)]
struct Synced {
    contents: HashMap<u64, Vec<u8>>,
    /// The open handles keep inode numbers from being reused.
    folders: HashMap<PathBuf, Vec<(PathBuf, File)>>,
}

impl Synced {
    fn note(&mut self, path: &Path) {
        if path.is_dir() {
            let entries = std::fs::read_dir(path)
                .unwrap()
                .flatten()
                .filter_map(|entry| Some((entry.path(), File::open(entry.path()).ok()?)));
            self.folders.insert(path.to_owned(), entries.collect());
        } else {
            self.contents.insert(path.metadata().unwrap().ino(), std::fs::read(path).unwrap());
        }
    }

    fn restore(&self, folder: &Path, into: &Path) {
        std::fs::create_dir_all(into).unwrap();
        for (path, handle) in self.folders.get(folder).into_iter().flatten() {
            let (target, metadata) = (into.join(path.file_name().unwrap()), handle.metadata().unwrap());
            if metadata.is_dir() {
                self.restore(path, &target);
            } else {
                std::fs::write(target, self.contents.get(&metadata.ino()).map_or(&[][..], |bytes| bytes)).unwrap();
            }
        }
    }
}

/// A disk that follows `plan`, and on which all that is in `root` now counts as synced.
fn faulty_disk(root: &Path, plan: &Arc<Plan>) -> (DiskHook, Arc<Mutex<Synced>>) {
    let mut synced = Synced::default();
    files_in(root).iter().flat_map(|file| [file.as_path(), file.parent().unwrap()]).for_each(|path| synced.note(path));
    let (synced, plan) = (Arc::new(Mutex::new(synced)), Arc::clone(plan));
    let shared = Arc::clone(&synced);
    let hook: DiskHook = Arc::new(move |call, path, run| {
        let (mut synced, (takes_effect, fails)) = (shared.lock().unwrap(), plan.next_call());
        if takes_effect {
            run()?;
            if call == DiskCall::Sync {
                synced.note(path);
            }
        }
        if fails { Err(io::Error::other("injected fault")) } else { Ok(()) }
    });
    (hook, synced)
}

async fn fail_every_call(fault: Fault) {
    let template = tempfile::tempdir().unwrap();
    prepare(Database::open(template.path()).await.unwrap()).await;
    for at in 0.. {
        let (folder, plan, after_power_cut) =
            (copy_of(template.path()), Plan::new(fault, at), tempfile::tempdir().unwrap());
        let root = folder.path().canonicalize().unwrap();
        let (hook, synced) = faulty_disk(&root, &plan);
        let inserts = workload(Database::builder().disk_hook(hook), root.as_path().into()).await;
        synced.lock().unwrap().restore(&root, after_power_cut.path());
        for image in [&root, after_power_cut.path()] {
            verify(Database::open(image).await.unwrap_or_else(|error| panic!("{plan:?}: {error}")), &inserts, &plan)
                .await;
        }
        if !plan.struck() {
            assert!(at > 50 && inserts.iter().all(|insert| insert.2), "{plan:?}");
            return;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_call_fails_before_it_takes_effect() {
    fail_every_call(Fault::Before).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn each_call_fails_after_it_takes_effect() {
    fail_every_call(Fault::After).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_process_dies_at_each_call() {
    fail_every_call(Fault::Crash).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_is_written_in_portions_survives_a_fault_at_each_call() {
    const ROWS: i64 = 400_000;
    let template = tempfile::tempdir().unwrap();
    let db = Database::open(template.path()).await.unwrap();
    run(&db, "CREATE TABLE t (x DOUBLE)").await;
    db.close().await.unwrap();
    let values = Arc::new(Float64Array::from_iter_values((0..ROWS).map(|row| row as f64)));
    let rows = RecordBatch::try_from_iter([("x", values as _)]).unwrap();
    for (at, fault) in (0..).flat_map(|at| [Fault::Before, Fault::After, Fault::Crash].map(|fault| (at, fault))) {
        let (folder, plan, after_power_cut) =
            (copy_of(template.path()), Plan::new(fault, at), tempfile::tempdir().unwrap());
        let root = folder.path().canonicalize().unwrap();
        let (hook, synced) = faulty_disk(&root, &plan);
        let Ok(db) = Database::builder().disk_hook(hook).open(&root).await else { continue };
        let acknowledged = db.append("t", vec![rows.clone()]).await.is_ok();
        synced.lock().unwrap().restore(&root, after_power_cut.path());
        let _ = db.close().await;
        for image in [&root, after_power_cut.path()] {
            let db = Database::open(image).await.unwrap_or_else(|error| panic!("{plan:?}: {error}"));
            let sum = number(&db, "SELECT coalesce(sum(x), 0)::BIGINT FROM t").await;
            assert!(sum == ROWS * (ROWS - 1) / 2 || (sum == 0 && !acknowledged), "{plan:?}: {sum}");
            assert_eq!(files_in(&image.join("data")).len(), usize::from(sum > 0), "{plan:?}");
        }
        if !plan.struck() {
            return assert!(at > 8 && acknowledged, "{plan:?}");
        }
    }
}

/// A keyed and partitioned table, with rows in files and in the log.
const METERS: &str = "CREATE TABLE m (day INT, meter INT, kwh INT, PRIMARY KEY (day, meter)) PARTITION BY RANGE (day) (EVERY (1)) ORDER BY (meter);
    CREATE VIEW peaks WITH (CONTINUOUS) AS SELECT meter, count(*), sum(kwh), max(kwh) FROM m GROUP BY meter;
    INSERT INTO m VALUES (1, 1, 50), (1, 2, 7), (2, 1, 9), (2, 2, 30); VACUUM; INSERT INTO m VALUES (3, 1, 4), (3, 2, 2)";
const CHANGES: [&str; 9] = [
    "INSERT INTO m VALUES (2, 2, 3), (4, 1, 60) ON CONFLICT DO UPDATE SET kwh = excluded.kwh",
    "ALTER TABLE m DROP PARTITIONS BEFORE 2",
    "ALTER TABLE m ADD COLUMN note TEXT DEFAULT 'old'",
    "BEGIN; DELETE FROM m WHERE kwh = 60; UPDATE m SET kwh = kwh + 1 WHERE day = 3; COMMIT",
    "REBUILD VIEW peaks",
    "VACUUM m",
    "ALTER VIEW peaks DISCARD HISTORY WHERE meter = 2",
    "ANALYZE m",
    "UPDATE m SET kwh = 0 WHERE day = 2",
];

async fn meter_state(db: &Database) -> Vec<String> {
    [
        run(db, "SELECT * FROM m WHERE meter < 9 ORDER BY 1, 2").await,
        run(db, "SELECT * FROM peaks WHERE meter < 9 ORDER BY 1").await,
    ]
    .concat()
}

/// Each change is there if it was acknowledged, and otherwise whole or not at all. So is each of the appends beside them.
#[tokio::test(flavor = "multi_thread")]
async fn changes_survive_a_fault_at_each_call() {
    let (template, mut expected) = (tempfile::tempdir().unwrap(), HashMap::new());
    let db = Database::open(template.path()).await.unwrap();
    run(&db, METERS).await;
    db.close().await.unwrap();
    let faults = [Fault::Before, Fault::After, Fault::Crash];
    // A soak tries every kind of fault at every call, and a quick run one kind at each.
    for (at, kind) in (0..).flat_map(|at| (0..rounds(1, 3) as usize).map(move |kind| (at, kind))) {
        let (folder, plan, after_power_cut) =
            (copy_of(template.path()), Plan::new(faults[(at + kind) % 3], at), tempfile::tempdir().unwrap());
        let root = folder.path().canonicalize().unwrap();
        let (hook, synced) = faulty_disk(&root, &plan);
        let (mut acknowledged, mut appended) = (Vec::new(), Vec::new());
        if let Ok(db) = Database::builder().disk_hook(hook).open(&root).await {
            for (step, change) in CHANGES.iter().enumerate() {
                let append = format!("INSERT INTO m (day, meter, kwh) VALUES ({}, 9, 1)", 10 + step);
                let outcomes = tokio::join!(try_batches(&db, change), try_batches(&db, &append));
                acknowledged.push(outcomes.0.is_ok());
                appended.extend(outcomes.1.is_ok().then(|| (10 + step).to_string()));
            }
            let _ = db.close().await;
        }
        let mut with_first_failure = acknowledged.clone();
        with_first_failure.iter_mut().filter(|done| !**done).take(1).for_each(|done| *done = true);
        for applied in [&acknowledged, &with_first_failure] {
            if !expected.contains_key(applied) {
                let script = CHANGES
                    .iter()
                    .zip(applied)
                    .filter(|(_, done)| **done)
                    .fold(METERS.to_owned(), |script, (change, _)| script + ";" + change);
                let model = Database::in_memory().await.unwrap();
                run(&model, &script).await;
                expected.insert(applied.clone(), meter_state(&model).await);
            }
        }
        synced.lock().unwrap().restore(&root, after_power_cut.path());
        for image in [&root, after_power_cut.path()] {
            let db = Database::open(image).await.unwrap_or_else(|error| panic!("{plan:?}: {error}"));
            let (state, days) = (meter_state(&db).await, run(&db, "SELECT day FROM m WHERE meter = 9").await);
            assert!(
                state == expected[&acknowledged] || state == expected[&with_first_failure],
                "{plan:?} {acknowledged:?}: {state:?}"
            );
            assert!(appended.iter().all(|day| days.contains(day)), "{plan:?}: {days:?}");
            assert_sound(&db).await;
        }
        if !plan.struck() {
            return assert!(at > 50 && !acknowledged.contains(&false), "{plan:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn creation_can_be_cut_off_anywhere() {
    for at in 0.. {
        let (folder, plan, after_power_cut) =
            (tempfile::tempdir().unwrap(), Plan::new(Fault::Crash, at), tempfile::tempdir().unwrap());
        let root = folder.path().canonicalize().unwrap();
        let (hook, synced) = faulty_disk(&root, &plan);
        drop(Database::builder().disk_hook(hook).open(&root).await);
        synced.lock().unwrap().restore(&root, after_power_cut.path());
        for image in [&root, after_power_cut.path()] {
            run(&Database::open(image).await.unwrap(), LEDGER).await;
        }
        if !plan.struck() {
            return assert!(at > 10);
        }
    }
}

/// A database whose disk fails the calls that `fails` picks, for as long as the returned switch is on.
async fn with_switch(folder: &Path, fails: fn(DiskCall, &Path) -> bool) -> (Database, Arc<AtomicBool>) {
    let switch = Arc::new(AtomicBool::new(false));
    let on = Arc::clone(&switch);
    let hook: DiskHook = Arc::new(move |call, path, run| {
        if on.load(Ordering::SeqCst) && fails(call, path) { Err(io::ErrorKind::StorageFull.into()) } else { run() }
    });
    let db = Database::builder().disk_hook(hook).open(folder).await.unwrap();
    run(&db, LEDGER).await;
    (db, switch)
}

const COUNTS: &str = "SELECT (SELECT count(*) FROM t), coalesce(sum(n), 0) FROM v";

#[tokio::test(flavor = "multi_thread")]
async fn a_full_disk_fails_the_statement_and_a_retry_counts_once() {
    let folder = tempfile::tempdir().unwrap();
    let (db, full) = with_switch(folder.path(), |call, _| call == DiskCall::Write).await;
    let eight = "INSERT INTO t SELECT i, 'a' FROM generate_series(1, 8) AS i";
    full.store(true, Ordering::SeqCst);
    for sql in [eight, &large_insert(1)] {
        assert_eq!(error(&db, sql).await.kind(), ErrorKind::Storage);
    }
    assert_eq!(run(&db, COUNTS).await, ["0 0"]);
    full.store(false, Ordering::SeqCst);
    assert_eq!(run(&db, &format!("{eight}; {COUNTS}")).await, ["8 8"]);
    drop(db);
    assert_eq!(run(&Database::open(folder.path()).await.unwrap(), COUNTS).await, ["8 8"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_failed_sync_writes_are_refused_until_reopening() {
    let folder = tempfile::tempdir().unwrap();
    let (db, failing) = with_switch(folder.path(), |call, _| call == DiskCall::Sync).await;
    failing.store(true, Ordering::SeqCst);
    error(&db, &large_insert(1)).await;
    failing.store(false, Ordering::SeqCst);
    assert_eq!(error(&db, &small_insert(2)).await.kind(), ErrorKind::Closed);
    assert_eq!(run(&db, COUNTS).await, ["0 0"]);
    assert!(db.close().await.is_err());
    assert_eq!(
        run(&Database::open(folder.path()).await.unwrap(), &format!("{}; {COUNTS}", small_insert(2))).await,
        ["3 3"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_background_failure_is_shown_retried_and_returned_by_close() {
    let folder = tempfile::tempdir().unwrap();
    let (db, full) =
        with_switch(folder.path(), |call, path| call == DiskCall::Write && path.to_string_lossy().contains(".parquet"))
            .await;
    let errors = async || run(&db, "SELECT error FROM system.views").await.concat();
    run(&db, &format!("{}; {}", large_insert(1), large_insert(2))).await;
    full.store(true, Ordering::SeqCst);
    eventually("an error", async || errors().await.contains("background compaction")).await;
    full.store(false, Ordering::SeqCst);
    eventually("a retry", async || errors().await == "NULL" && number(&db, "SELECT runs FROM system.views").await == 1)
        .await;
    full.store(true, Ordering::SeqCst);
    for batch in 0..20 {
        run(&db, &small_insert(batch)).await;
    }
    assert_mentions(db.close().await.unwrap_err(), "background checkpoint failed");
    assert_eq!(run(&Database::open(folder.path()).await.unwrap(), COUNTS).await, ["340 340"]);
}
