//! Retention goes by the wall clock, in whole partitions and buckets.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use runfold::Database;

use crate::support::*;

/// 2026-01-01, in days since 1970.
const NEW_YEAR: u64 = 20_454;

/// A database whose clock shows noon, this many days into 2026.
async fn open_on(folder: &Path, day: &Arc<AtomicU64>) -> Database {
    let day = Arc::clone(day);
    let noon = move || UNIX_EPOCH + Duration::from_secs((NEW_YEAR + day.load(Ordering::SeqCst)) * 86_400 + 43_200);
    Database::builder().clock(noon).open(folder).await.unwrap()
}

const SETUP: &str = "CREATE TABLE t (ts TIMESTAMPTZ, x INT) PARTITION BY RANGE (ts) (EVERY (INTERVAL '1 day')) WITH (retention = '3 days');
    CREATE VIEW daily WITH (CONTINUOUS, retention = '6 days') AS SELECT time_bucket('1 day', ts) AS day, sum(x), max(x) FROM t GROUP BY 1;
    CREATE VIEW total WITH (CONTINUOUS) AS SELECT sum(x) FROM t;
    INSERT INTO t VALUES ('2026-01-01 01:00:00', 1), ('2026-01-02 01:00:00', 2), ('2026-01-03 01:00:00', 4), ('9999-01-01', 8)";
const SUMS: &str = "SELECT (SELECT sum(x) FROM t), (SELECT sum(sum) FROM daily), sum FROM total";

#[tokio::test(flavor = "multi_thread")]
async fn rows_expire_first_and_groups_later() {
    let (folder, day) = (tempfile::tempdir().unwrap(), Arc::new(AtomicU64::new(3)));
    let db = open_on(folder.path(), &day).await;
    // The first partition has only partly aged out, and the row from 9999 moves no clock.
    assert_eq!(run(&db, &format!("{SETUP}; VACUUM; {SUMS}")).await, ["15 15 15"]);
    day.store(4, Ordering::SeqCst);
    eventually("expiry in the background", async || run(&db, SUMS).await == ["14 15 15"]).await;
    day.store(8, Ordering::SeqCst);
    assert_eq!(run(&db, &format!("VACUUM; {SUMS}")).await, ["8 12 15"]);
    assert_eq!(
        run(&db, "SELECT horizon, stored_rows FROM system.views WHERE name = 'daily'").await,
        ["2026-01-03T00:00:00Z 2"]
    );

    // Late rows, repairs, rebuilds and a longer retention all respect the horizon.
    run(&db, "ALTER TABLE t RESET (retention); ALTER VIEW daily SET (retention = '1 year')").await;
    run(&db, "INSERT INTO t VALUES ('1970-01-01', 16), ('2026-01-02', 32), ('2026-01-03', 64), ('2026-01-03', 128); DELETE FROM t WHERE x IN (32, 128)").await;
    assert_eq!(run(&db, SUMS).await, ["88 76 95"]);
    assert_eq!(run(&db, "REBUILD VIEW daily; SELECT sum, max FROM daily ORDER BY day").await, ["68 64", "8 8"]);
    assert_eq!(run(&db, &format!("ALTER TABLE t SET (retention = INTERVAL '1 day'); {SUMS}")).await, ["8 76 95"]);
    assert_sound(&db).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clock_that_jumps_drops_nothing() {
    let (folder, day) = (tempfile::tempdir().unwrap(), Arc::new(AtomicU64::new(2)));
    let db = open_on(folder.path(), &day).await;
    run(&db, SETUP).await;
    db.close().await.unwrap();
    let state = format!("VACUUM; SELECT retention_on_hold, sums.* FROM system.tables, ({SUMS}) AS sums");
    for (today, expected) in [
        (3650, "true 15 15 15"),
        (3660, "true 15 15 15"),
        (4, "false 14 15 15"),
        (40, "true 14 15 15"),
        (42, "false 8 8 15"),
    ] {
        day.store(today, Ordering::SeqCst);
        let db = open_on(folder.path(), &day).await;
        assert_eq!(run(&db, &state).await, [expected], "day {today}");
        db.close().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_view_of_a_stack_has_its_own_retention() {
    let (folder, day) = (tempfile::tempdir().unwrap(), Arc::new(AtomicU64::new(3)));
    let db = open_on(folder.path(), &day).await;
    run(&db, SETUP).await;
    day.store(7, Ordering::SeqCst);
    // January 1 is gone from `daily`, the two days after it are history, and a late row is past its horizon.
    run(&db, "VACUUM; ALTER TABLE t RESET (retention); INSERT INTO t VALUES ('2025-12-31', 16)").await;
    run(&db, "CREATE VIEW monthly WITH (CONTINUOUS, retention = '1 year') AS SELECT date_trunc('month', day) AS month, sum(sum), max(max) FROM daily GROUP BY 1").await;
    let months = "SELECT sum, max FROM monthly ORDER BY month";
    assert_eq!(run(&db, months).await, ["16 16", "6 4", "8 8"]);
    assert_eq!(views_answering(&db.session(), "SELECT ts::DATE, sum(x) FROM t GROUP BY 1").await, ["daily"]);
    day.store(13, Ordering::SeqCst);
    assert_eq!(
        run(&db, &format!("VACUUM; DELETE FROM t WHERE x = 16; REBUILD VIEW monthly; {months}")).await,
        ["6 4", "8 8"]
    );
    assert_eq!(run(&db, "SELECT sum FROM daily").await, ["8"]);
    assert_sound(&db).await;
}
