//! Commits racing each other, DDL, readers and compaction.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use futures::channel::mpsc;
use futures::{SinkExt, StreamExt};
use runfold::arrow::array::RecordBatch;
use runfold::{Database, DiskCall, ErrorKind};

use crate::support::*;

async fn rows(db: &Database, count: i64) -> RecordBatch {
    batches(db, &format!("SELECT 1::INT AS batch, 'a' AS note FROM generate_series(1, {count})")).await.remove(0)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_view_created_during_an_insert_counts_its_rows() {
    let db = Database::in_memory().await.unwrap();
    run(&db, &format!("{LEDGER}; {}", small_insert(0))).await;
    let (mut sender, receiver) = mpsc::channel::<runfold::Result<RecordBatch>>(0);
    let insert = tokio::spawn(db.append("t", receiver.boxed()).into_future());
    sender.send(Ok(rows(&db, 2).await)).await.unwrap();
    let transaction = db.begin().await.unwrap();
    transaction.sql(&small_insert(2)).await.unwrap();
    assert_eq!(
        number(&db, "CREATE VIEW total WITH (CONTINUOUS) AS SELECT count(*) FROM t; SELECT * FROM total").await,
        3
    );
    drop(sender);
    insert.await.unwrap().unwrap();
    assert_eq!(number(&db, "SELECT * FROM total").await, 5);
    transaction.commit().await.unwrap();
    assert_eq!(number(&db, "SELECT * FROM total").await, 8);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_view_replaced_during_inserts_misses_and_doubles_nothing() {
    let db = Database::in_memory().await.unwrap();
    run(&db, LEDGER).await;
    let (writer, fifty) = (db.clone(), rows(&db, 50).await);
    let writing = tokio::spawn(async move {
        for _ in 0..20 {
            writer.append("t", fifty.clone()).await.unwrap();
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    });
    while !writing.is_finished() {
        run(&db, "CREATE OR REPLACE VIEW v WITH (CONTINUOUS) AS SELECT count(*) AS n FROM t").await;
        assert_eq!(number(&db, "SELECT n - (SELECT count(*) FROM t) FROM v").await, 0);
    }
    writing.await.unwrap();
    assert_eq!(number(&db, "SELECT n FROM v").await, 1000);
}

#[tokio::test(flavor = "multi_thread")]
async fn transactions_read_one_snapshot_and_conflict_only_over_ddl() {
    let db = Database::in_memory().await.unwrap();
    run(&db, LEDGER).await;
    let (first, second, third) = (db.begin().await.unwrap(), db.begin().await.unwrap(), db.begin().await.unwrap());
    first.append("t", rows(&db, 2).await).await.unwrap();
    second.append("t", rows(&db, 5).await).await.unwrap();
    third.sql("CREATE VIEW total WITH (CONTINUOUS) AS SELECT count(*) FROM t").await.unwrap();
    assert_eq!(run(&db, "SELECT n FROM v").await, [""; 0]);
    first.commit().await.unwrap();
    assert_eq!(joined(&second.sql("SELECT n FROM v").await.unwrap().collect().await.unwrap()), ["5"]);
    second.commit().await.unwrap();
    assert_eq!(third.commit().await.unwrap_err().kind(), ErrorKind::Conflict);
    assert_mentions(error(&db, &format!("BEGIN; {}", small_insert(1))).await, "rolled back");
    assert_eq!(number(&db, "SELECT sum(n) FROM v").await, 7);

    let late = db.begin().await.unwrap();
    late.sql(&small_insert(1)).await.unwrap();
    run(&db, "DROP TABLE t CASCADE").await;
    assert_eq!(late.commit().await.unwrap_err().kind(), ErrorKind::Conflict);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retried_append_counts_once() {
    let folder = tempfile::tempdir().unwrap();
    let db = Database::open(folder.path()).await.unwrap();
    run(&db, LEDGER).await;
    let two = rows(&db, 2).await;
    let racing = (0..8).map(|_| db.append("t", two.clone()).sequence("sensor", 1).into_future());
    assert_eq!(futures::future::try_join_all(racing).await.unwrap().iter().sum::<u64>(), 2);
    drop(db);
    let db = Database::open(folder.path()).await.unwrap();
    for (writer, sequence, added) in [("sensor", 1, 0), ("sensor", 2, 2), ("other", 1, 2)] {
        assert_eq!(db.append("t", two.clone()).sequence(writer, sequence).await.unwrap(), added);
    }
    assert_eq!(number(&db, "SELECT n FROM v").await, 6);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_insert_leaves_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    let db = Database::builder().memory_limit(32 << 20).open(folder.path()).await.unwrap();
    run(&db, "CREATE TABLE t (x DOUBLE); CREATE VIEW v WITH (CONTINUOUS) AS SELECT count(*) FROM t").await;
    let (writer, data) = (db.clone(), folder.path().join("data"));
    let endless =
        tokio::spawn(async move { run(&writer, "INSERT INTO t SELECT generate_series(1, 100000000000)").await });
    eventually("a file", async || files_in(&data).len() > 1).await;
    endless.abort();
    eventually("no files", async || files_in(&data).is_empty()).await;
    assert_eq!(run(&db, "SELECT *, (SELECT count(*) FROM t) FROM v").await, ["0 0"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_appends_share_syncs() {
    let (folder, syncs) = (tempfile::tempdir().unwrap(), Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&syncs);
    let slow_disk: runfold::DiskHook = Arc::new(move |call, _, run| {
        if call == DiskCall::Sync {
            counter.fetch_add(1, Ordering::Relaxed);
            std::thread::sleep(Duration::from_millis(20));
        }
        run()
    });
    let db = Database::builder().disk_hook(slow_disk).open(folder.path()).await.unwrap();
    run(&db, LEDGER).await;
    let (one, before) = (rows(&db, 1).await, syncs.load(Ordering::Relaxed));
    futures::future::try_join_all((0..64).map(|_| db.append("t", one.clone()).into_future())).await.unwrap();
    assert!((1..32).contains(&(syncs.load(Ordering::Relaxed) - before)));
    assert_eq!(number(&db, "SELECT n FROM v").await, 64);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn writers_readers_ddl_compaction_and_backups_at_once() {
    const AGREEMENT: &str = "SELECT coalesce((SELECT sum(batch) FROM t), 0) - coalesce((SELECT sum(sum) FROM v), 0)";
    let (folder, done, commits) =
        (tempfile::tempdir().unwrap(), Arc::new(AtomicBool::new(false)), rounds(30, 600) as i64);
    let db = Database::builder().memory_limit(256 << 20).open(folder.path()).await.unwrap();
    run(&db, LEDGER).await;
    let write = |writer: i64, db: Database| async move {
        for step in 0..commits {
            let batch = writer * commits + step;
            let sql = if batch % 23 == 0 {
                large_insert(batch)
            } else {
                format!("BEGIN; {0}; {0}; COMMIT", small_insert(batch))
            };
            run(&db, &sql).await;
        }
    };
    let writers: Vec<_> = (0..8).map(|writer| tokio::spawn(write(writer, db.clone()))).collect();
    let outside = Database::builder().read_only(true).open(folder.path()).await.unwrap();
    let repeat = |db: &Database, sql: &'static str, expected: &'static [&'static str]| {
        let (db, done) = (db.clone(), Arc::clone(&done));
        tokio::spawn(async move {
            while !done.load(Ordering::Relaxed) {
                assert_eq!(run(&db, sql).await, expected);
            }
        })
    };
    let ddl = "CREATE VIEW w WITH (CONTINUOUS) AS SELECT count(*) AS n FROM t; CREATE OR REPLACE TABLE gap AS SELECT n - (SELECT count(*) FROM t) FROM w; DROP VIEW w; SELECT * FROM gap";
    let others = [repeat(&db, AGREEMENT, &["0"]), repeat(&outside, AGREEMENT, &["0"]), repeat(&db, ddl, &["0"])];
    eventually("some commits", async || number(&db, "SELECT count(DISTINCT batch) FROM t").await > commits).await;
    let (copy, at_least) = (tempfile::tempdir().unwrap(), number(&db, "SELECT count(*) FROM t").await);
    outside.backup(copy.path()).await.unwrap();
    futures::future::try_join_all(writers).await.unwrap();
    done.store(true, Ordering::Relaxed);
    futures::future::try_join_all(others).await.unwrap();

    let (restored, per_batch) =
        (Database::open(copy.path()).await.unwrap(), "SELECT batch, count(*) FROM t GROUP BY batch ORDER BY batch");
    let (all, saved) = (run(&db, per_batch).await, run(&restored, per_batch).await);
    assert_eq!(
        all,
        (0..8 * commits)
            .map(|batch| format!("{batch} {}", if batch % 23 == 0 { LARGE_ROWS } else { 2 * SMALL_ROWS }))
            .collect::<Vec<_>>()
    );
    assert!(
        saved.iter().all(|batch| all.contains(batch)) && number(&restored, "SELECT count(*) FROM t").await >= at_least
    );
    for db in [restored, db] {
        assert_sound(&db).await;
        db.close().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_larger_than_memory_commits_and_leaves_the_database_writable() {
    let folder = tempfile::tempdir().unwrap();
    let db = Database::builder().memory_limit(32 << 20).open(folder.path()).await.unwrap();
    run(&db, LEDGER).await;
    let inserts = vec![format!("{} LIMIT 100", large_insert(1)); 50].join(";");
    run(&db, &format!("BEGIN; {inserts}; COMMIT; {}", small_insert(2))).await;
    assert_eq!(number(&db, "SELECT count(*) FROM t").await, 5003);
    db.close().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn many_quiet_tables_share_the_manifest_rather_than_getting_tiny_files() {
    let (folder, tables) = (tempfile::tempdir().unwrap(), rounds(100, 1000));
    let db = Database::open(folder.path()).await.unwrap();
    for at in 0..tables {
        run(&db, &format!("CREATE TABLE t{at} (x INT); CREATE VIEW v{at} WITH (CONTINUOUS) AS SELECT sum(x) FROM t{at}; INSERT INTO t{at} VALUES ({at})")).await;
    }
    db.close().await.unwrap();
    assert!(files_in(folder.path()).len() < tables as usize);
    let db = Database::open(folder.path()).await.unwrap();
    for at in 0..tables {
        assert_eq!(number(&db, &format!("INSERT INTO t{at} VALUES (1); SELECT * FROM v{at}")).await, at as i64 + 1);
    }
}
