//! Upserts, updates, deletes and maintenance: at size, side by side, and against a model.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use runfold::datafusion::prelude::SessionContext;
use runfold::{Database, ErrorKind};

use crate::support::*;

const ACCOUNTS: &str = "CREATE TABLE a (id INT PRIMARY KEY, balance INT);
    CREATE VIEW total WITH (CONTINUOUS) AS SELECT count(*), sum(balance), max(balance) FROM a;
    INSERT INTO a VALUES (1, 10), (2, 20), (3, 30)";

#[tokio::test(flavor = "multi_thread")]
async fn the_second_transaction_to_change_a_row_or_take_a_key_meets_a_conflict() {
    let update = "UPDATE a SET balance = 0 WHERE id = 3";
    for (first, second, total) in [
        (update, "UPDATE a SET balance = 5 WHERE id = 3", "3 30 20"),
        ("DELETE FROM a WHERE id = 3; VACUUM", update, "2 30 20"),
        (update, "INSERT INTO a VALUES (3, 1) ON CONFLICT DO UPDATE SET balance = 1", "3 30 20"),
        ("INSERT INTO a VALUES (4, 1)", "INSERT INTO a VALUES (4, 2)", "4 61 30"),
        ("INSERT INTO a VALUES (4, 1)", "UPDATE a SET id = 4 WHERE id = 1", "4 61 30"),
        ("INSERT INTO a VALUES (4, 1)", "TRUNCATE a", "4 61 30"),
        ("TRUNCATE a", update, "0 NULL NULL"),
        ("TRUNCATE a; ALTER TABLE a ADD COLUMN owner TEXT NOT NULL", "INSERT INTO a VALUES (4, 1)", "0 NULL NULL"),
    ] {
        let db = Database::in_memory().await.unwrap();
        run(&db, ACCOUNTS).await;
        let loser = db.begin().await.unwrap();
        loser.sql(second).await.unwrap();
        run(&db, first).await;
        assert_eq!(loser.commit().await.expect_err(second).kind(), ErrorKind::Conflict, "{first}; {second}");
        assert_eq!(run(&db, "SELECT * FROM total").await, [total], "{first}; {second}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_commits_past_changes_to_other_rows() {
    let folder = tempfile::tempdir().unwrap();
    let db = Database::open(folder.path()).await.unwrap();
    run(&db, ACCOUNTS).await;
    let slow = db.begin().await.unwrap();
    slow.sql("DELETE FROM a WHERE id = 3; INSERT INTO a VALUES (5, 2); UPDATE a SET balance = 3 WHERE id = 5")
        .await
        .unwrap();
    run(&db, "DELETE FROM a WHERE id = 2; INSERT INTO a VALUES (4, 1); VACUUM FULL; REBUILD VIEW total; ALTER TABLE a ADD COLUMN n INT DEFAULT 2").await;
    run(&db, "CREATE VIEW late WITH (CONTINUOUS) AS SELECT n, max(id), sum(balance) FROM a GROUP BY n").await;
    slow.commit().await.unwrap();
    drop(db);
    let db = Database::open(folder.path()).await.unwrap();
    assert_eq!(run(&db, "SELECT * FROM total, late").await, ["3 14 10 2 5 14"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn statements_that_commit_by_themselves_never_lose_an_increment() {
    let db = Database::in_memory().await.unwrap();
    run(&db, ACCOUNTS).await;
    let writer = |sql: &'static str| {
        let db = db.clone();
        tokio::spawn(async move {
            for _ in 0..25 {
                run(&db, sql).await;
            }
        })
    };
    let (update, upsert) = (
        "UPDATE a SET balance = balance + 1 WHERE id = 3",
        "INSERT INTO a VALUES (3, 1) ON CONFLICT DO UPDATE SET balance = a.balance + 1",
    );
    futures::future::try_join_all([update, upsert, update, upsert].map(writer)).await.unwrap();
    assert_eq!(run(&db, "SELECT * FROM total").await, ["3 160 130"]);
}

/// Under a small memory limit, so that keys repeat across chunks, and repairs and sorts spill.
#[tokio::test(flavor = "multi_thread")]
async fn large_upserts_apply_in_order_through_copy_and_append() {
    let folder = tempfile::tempdir().unwrap();
    let db = Database::builder().memory_limit(48 << 20).open(folder.path().join("db")).await.unwrap();
    let file = folder.path().join("pieces.parquet").display().to_string();
    let pieces = "SELECT i % 40000 AS id, CASE WHEN i < 40000 THEN i END AS a, CASE WHEN i >= 40000 THEN -i END AS b FROM generate_series(0, 119999) AS i";
    run(&db, &format!("CREATE TABLE t (id BIGINT PRIMARY KEY, a BIGINT, b BIGINT) ORDER BY (b);
        CREATE VIEW pairs WITH (CONTINUOUS) AS SELECT id / 2 AS pair, count(*), sum(a), max(b), count(DISTINCT b) AS kinds FROM t GROUP BY 1;
        CREATE VIEW versions WITH (CONTINUOUS, APPEND_ONLY) AS SELECT count(*) FROM t;
        COPY ({pieces} ORDER BY i) TO '{file}'")).await;
    assert_mentions(error(&db, &format!("COPY t FROM '{file}'")).await, "duplicate key");
    let merge = "DO UPDATE SET a = coalesce(excluded.a, t.a), b = coalesce(excluded.b, t.b)";
    assert_eq!(number(&db, &format!("COPY t FROM '{file}' ON CONFLICT (id) {merge}")).await, 120_000);
    let summary = "SELECT count(*), sum((a = id AND b = -80000 - id)::INT), (SELECT count FROM versions) FROM t";
    assert_eq!(run(&db, summary).await, ["40000 40000 120000"]);
    assert_eq!(number(&db, &format!("COPY t FROM '{file}' (FORMAT parquet) ON CONFLICT DO NOTHING")).await, 0);

    let repeats = batches(&db, "SELECT 7 AS id, i AS b FROM generate_series(1, 2000) AS i ORDER BY i").await;
    assert_mentions(db.append("t", repeats.clone()).await.unwrap_err(), "duplicate key (id) = (7)");
    assert_eq!(db.append("t", repeats).on_conflict(merge).await.unwrap(), 2000);
    assert_eq!(run(&db, "SELECT a, b, (SELECT count FROM versions) FROM t WHERE id = 7").await, ["7 2000 122000"]);
    assert_eq!(number(&db, "DELETE FROM t WHERE id % 2 = 0").await, 20_000);
    assert_sound(&db).await;
    run(&db, "VACUUM FULL").await;
    assert_eq!(run(&db, "SELECT row_count, dead_rows, parts FROM system.tables").await, ["20000 0 1"]);
    assert_sound(&db).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn background_work_frees_dead_rows_and_sorts_parts() {
    let db = Database::in_memory().await.unwrap();
    run(&db, "CREATE TABLE t (i BIGINT) ORDER BY (i DESC); INSERT INTO t SELECT generate_series(1, 200000)").await;
    eventually("sorting", async || run(&db, "SELECT bool_and(sorted) FROM system.parts").await == ["true"]).await;
    run(&db, "DELETE FROM t WHERE i % 2 = 0").await;
    eventually("purging", async || run(&db, "SELECT row_count, dead_rows FROM system.tables").await == ["100000 0"])
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_or_a_drop_reads_only_its_own_partitions() {
    let folder = tempfile::tempdir().unwrap();
    let db = Database::open(folder.path()).await.unwrap();
    run(&db, "CREATE TABLE t (day INT, x INT) PARTITION BY RANGE (day) (EVERY (1)); CREATE VIEW v WITH (CONTINUOUS) AS SELECT max(x) FROM t").await;
    run(&db, "INSERT INTO t VALUES (1, 5); VACUUM; INSERT INTO t VALUES (2, 3); VACUUM").await;
    let other = run(&db, "SELECT files FROM system.parts WHERE partition_start = '2'").await.remove(0);
    db.close().await.unwrap();
    std::fs::write(folder.path().join(other), "unreadable").unwrap();
    let db = Database::open(folder.path()).await.unwrap();
    assert_eq!(run(&db, "SELECT x FROM t WHERE day < 2").await, ["5"]);
    assert_eq!(run(&db, "ALTER TABLE t DROP PARTITIONS BEFORE 2; SELECT * FROM v").await, ["5"]);
    assert_eq!(error(&db, "SELECT x FROM t").await.kind(), ErrorKind::Damaged);
}

#[tokio::test(flavor = "multi_thread")]
async fn statistics_change_a_join_order() {
    let db = Database::in_memory().await.unwrap();
    run(&db, "CREATE TABLE big AS SELECT i AS id, i % 100 AS k FROM generate_series(1, 50000) AS i; CREATE TABLE small AS SELECT i AS k FROM generate_series(1, 1000) AS i").await;
    let build_side = async || {
        let plan = run(&db, "EXPLAIN SELECT count(*) FROM small JOIN big USING (k) WHERE id = 77").await.pop().unwrap();
        plan.split("PartScanExec: table=").nth(1).unwrap().split(',').next().unwrap().to_owned()
    };
    assert_eq!(build_side().await, "small");
    run(&db, "ANALYZE big").await;
    assert_eq!(build_side().await, "big");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_provider_outlives_a_rebuild_and_knows_when_its_columns_change() {
    let (db, context) = (Database::in_memory().await.unwrap(), SessionContext::new());
    run(
        &db,
        "CREATE TABLE t (id INT PRIMARY KEY, x INT, y INT); CREATE VIEW v WITH (CONTINUOUS) AS SELECT sum(x) FROM t",
    )
    .await;
    ["t", "v"].into_iter().for_each(|name| drop(context.register_table(name, db.table_provider(name).unwrap())));
    let there = async |sql: &str| context.sql(sql).await?.collect().await.map(|batches| joined(&batches));
    there("INSERT INTO t VALUES (1, 4, 0)").await.unwrap();
    assert_mentions(there("INSERT INTO t VALUES (1, 9, 0)").await.unwrap_err(), "duplicate key");
    there("INSERT OR REPLACE INTO t VALUES (1, 9, 0)").await.unwrap();
    run(&db, "REBUILD VIEW v; ALTER TABLE t DROP COLUMN y").await;
    assert_eq!(there("SELECT x, sum FROM t, v").await.unwrap(), ["9 9"]);
    assert_mentions(there("SELECT y FROM t").await.unwrap_err(), "has been dropped");
    assert_mentions(there("INSERT INTO t VALUES (2, 1, 1)").await.unwrap_err(), "have changed");
}

/// What the table and its expired rows should be, by day and device.
#[derive(Default)]
struct Model {
    live: BTreeMap<(i64, i64), i64>,
    expired: BTreeMap<(i64, i64), i64>,
    first_day: i64,
}

impl Model {
    fn step(&mut self, random: &mut StdRng) -> String {
        let (day, device, x) =
            (self.first_day + random.random_range(0..3), random.random_range(0..4), random.random_range(0..100));
        match random.random_range(0..14) {
            0..5 => {
                let rows = [(day, device), (day + 1, device), (day, (device + 1) % 4)].map(|key| {
                    *self.live.entry(key).or_default() += x;
                    format!("({}, {}, {x})", key.0, key.1)
                });
                format!(
                    "INSERT INTO t (day, device, x) VALUES {} ON CONFLICT DO UPDATE SET x = t.x + excluded.x",
                    rows.join(", ")
                )
            }
            5 | 6 => {
                self.live.iter_mut().filter(|(key, _)| key.1 == device).for_each(|(_, value)| *value /= 3);
                format!("UPDATE t SET x = x / 3 WHERE device = {device}")
            }
            7 | 8 => {
                self.live.retain(|key, value| key.0 != day || *value < x);
                format!("DELETE FROM t WHERE day = {day} AND x >= {x} AND device < 9")
            }
            9 => {
                self.first_day += 1;
                self.expired.extend(self.live.extract_if(..(self.first_day, 0), |_, _| true));
                format!("ALTER TABLE t DROP PARTITIONS BEFORE {}", self.first_day)
            }
            10 => {
                self.expired.retain(|key, _| key.1 != device);
                format!("ALTER VIEW v DISCARD HISTORY WHERE device = {device}")
            }
            11 => "ALTER TABLE t DROP COLUMN IF EXISTS spare, ADD COLUMN spare INT DEFAULT 1".into(),
            _ => ["VACUUM", "VACUUM FULL v", "REBUILD VIEW v", "ANALYZE t"].choose(random).unwrap().to_string(),
        }
    }

    fn groups(&self) -> Vec<String> {
        let group = |device: i64| {
            let rows: Vec<_> =
                self.expired.iter().chain(&self.live).filter(|(key, _)| key.1 == device).map(|(_, x)| *x).collect();
            let kinds = rows.iter().collect::<std::collections::HashSet<_>>().len();
            Some(format!(
                "{device} {} {} {} {} {kinds}",
                rows.len(),
                rows.iter().sum::<i64>(),
                rows.iter().max()?,
                rows.last()?
            ))
        };
        (0..4).filter_map(group).collect()
    }
}

/// One task changes rows as the model does, while a second appends and a third rebuilds and vacuums.
#[tokio::test(flavor = "multi_thread")]
async fn changes_beside_appends_and_maintenance_match_a_model() {
    for seed in 0..rounds(6, 300) {
        let (folder, mut random, mut model) =
            (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(seed), Model::default());
        let db = Database::open(folder.path()).await.unwrap();
        let segments =
            ["", "DISTRIBUTED BY (day) WITH (segments = 3)", "DISTRIBUTED BY (device) ORDER BY (x)"][seed as usize % 3];
        run(&db, &format!("CREATE TABLE t (day INT, device INT, x INT, PRIMARY KEY (day, device)) PARTITION BY RANGE (day) (EVERY (1)) {segments};
            CREATE VIEW v WITH (CONTINUOUS) AS SELECT device, count(*) AS n, sum(x), max(x), last(x, day), count(DISTINCT x) AS kinds FROM t GROUP BY device;
            CREATE VIEW everything WITH (CONTINUOUS) AS SELECT count(*), max(x), avg(x / 7.0) FROM t")).await;
        let done = std::sync::Arc::new(AtomicBool::new(false));
        let repeat = |sql: fn(i64) -> String| {
            let (db, done) = (db.clone(), done.clone());
            tokio::spawn(async move {
                let mut count = 0;
                while !done.load(Ordering::Relaxed) {
                    match try_batches(&db, &sql(count)).await {
                        Ok(_) => count += 1,
                        Err(error) => panic!("{}: {error}", sql(count)),
                    }
                    tokio::time::sleep(std::time::Duration::from_millis(5)).await;
                }
                count
            })
        };
        let appender = repeat(|count| format!("INSERT INTO t (day, device, x) VALUES (1000, {}, 1)", 9 + count));
        let maintainer = repeat(|count| ["REBUILD VIEW v, everything", "VACUUM t"][count as usize % 2].into());
        for _ in 0..40 {
            let sql = model.step(&mut random);
            run(&db, &sql).await;
            assert_eq!(
                run(&db, "SELECT * FROM v WHERE device < 9 ORDER BY device").await,
                model.groups(),
                "seed {seed}: {sql}"
            );
        }
        done.store(true, Ordering::Relaxed);
        let appended = appender.await.unwrap();
        maintainer.await.unwrap();
        drop(db);
        eventually("the folder's release", async || Database::open(folder.path()).await.is_ok()).await;
        let db = Database::builder().read_only(true).open(folder.path()).await.unwrap();
        let live: Vec<String> = model.live.iter().map(|((day, device), x)| format!("{day} {device} {x}")).collect();
        assert_eq!(run(&db, "SELECT day, device, x FROM t WHERE device < 9 ORDER BY 1, 2").await, live, "seed {seed}");
        assert_eq!(run(&db, "SELECT * FROM v WHERE device < 9 ORDER BY device").await, model.groups(), "seed {seed}");
        assert_eq!(number(&db, "SELECT count(*) FROM v WHERE device >= 9").await, appended);
        assert_sound(&db).await;
    }
}
