//! The Rust API, and life in the caller's own `SessionContext`.

use std::sync::Arc;

use futures::StreamExt;
use runfold::arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use runfold::datafusion::prelude::SessionContext;
use runfold::{Database, ErrorKind};

use crate::support::*;

pub const EXAMPLE: &str = "CREATE TABLE con_view_test_t1(c1 int, c2 int) DISTRIBUTED BY(C1);
CREATE VIEW con_view1 WITH (CONTINUOUS) AS
    SELECT c1, COUNT(*), SUM(c2) FROM con_view_test_t1 GROUP BY c1;
INSERT INTO con_view_test_t1 SELECT 1, generate_series(1, 10);
INSERT INTO con_view_test_t1 SELECT 2, generate_series(1, 100);
INSERT INTO con_view_test_t1 SELECT 3, generate_series(1, 1000);
SELECT * FROM con_view1 ORDER BY c1;   -- columns c1, count, sum";

async fn in_context(context: &SessionContext, sql: &str) -> runfold::Result<Vec<String>> {
    Ok(joined(&context.sql(sql).await?.collect().await?))
}

#[tokio::test(flavor = "multi_thread")]
async fn the_example_gives_the_same_rows_after_a_drop_and_reopen() {
    let (folder, expected) = (tempfile::tempdir().unwrap(), ["1 10 55", "2 100 5050", "3 1000 500500"]);
    assert_eq!(run(&Database::open(folder.path()).await.unwrap(), EXAMPLE).await, expected);
    let db = Database::open(folder.path()).await.unwrap();
    assert_eq!(run(&db, "SELECT c1, count, sum FROM con_view1 ORDER BY c1").await, expected);
    db.clone().close().await.unwrap();
    assert_eq!(error(&db, "SELECT * FROM con_view1").await.kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn append_matches_names_casts_losslessly_and_fills_defaults() {
    let db = Database::in_memory().await.unwrap();
    run(&db, "CREATE TABLE t (id INT NOT NULL, name TEXT, unit TEXT DEFAULT 'C')").await;
    let batch = |columns: Vec<(&str, ArrayRef)>| RecordBatch::try_from_iter(columns).unwrap();
    let names: ArrayRef = Arc::new(StringArray::from(vec!["a"]));
    assert_eq!(
        db.append("t", batch(vec![("NAME", names.clone()), ("id", Arc::new(Int64Array::from(vec![1])))]))
            .await
            .unwrap(),
        1
    );
    for (columns, cause) in [
        (vec![("id", Arc::new(Int64Array::from(vec![1 << 40])) as ArrayRef)], "column id of t"),
        (vec![("id", Arc::new(Float64Array::from(vec![1.5])))], "1.5 can't be stored"),
        (vec![("name", names.clone())], "NOT NULL"),
        (vec![("nmae", names)], "no column named nmae"),
    ] {
        assert_mentions(db.append("t", batch(columns)).await.unwrap_err(), cause);
    }
    assert_eq!(run(&db, "SELECT * FROM t").await, ["1 a C"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_installed_database_takes_inserts_and_joins_but_no_unsafe_change() {
    let (db, context) = (Database::in_memory().await.unwrap(), SessionContext::new());
    db.install(&context, "metrics").unwrap();
    run(&db, LEDGER).await;
    in_context(&context, "CREATE TABLE labels AS VALUES ('a', 'first')").await.unwrap();
    assert_eq!(
        in_context(&context, "INSERT INTO metrics.public.t VALUES (1, 'a'), (2, 'a'), (3, 'b')").await.unwrap(),
        ["3"]
    );
    assert_eq!(
        in_context(&context, "SELECT column2, n FROM metrics.v JOIN labels ON note = column1").await.unwrap(),
        ["first 2"]
    );
    for sql in [
        "DELETE FROM metrics.t WHERE false",
        "EXPLAIN DELETE FROM metrics.t",
        "UPDATE metrics.t SET batch = 0",
        "TRUNCATE metrics.t",
        "DROP TABLE metrics.t",
        "CREATE TABLE metrics.u (x INT)",
    ] {
        let outcome = in_context(&context, sql).await;
        assert!(outcome.is_err() || sql.starts_with("EXPLAIN"), "{sql}");
    }
    in_context(&context, "EXPLAIN INSERT INTO metrics.t VALUES (9, 'z')").await.unwrap();
    assert_eq!(number(&db, "SELECT sum(batch) FROM t").await, 6);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_and_its_view_agree_in_a_plain_context_under_concurrent_inserts() {
    let (db, context) = (Database::in_memory().await.unwrap(), SessionContext::new());
    run(&db, &format!("{LEDGER}; {}", small_insert(0))).await;
    for name in ["t", "v"] {
        context.register_table(name, db.table_provider(name).unwrap()).unwrap();
    }
    let writer = db.clone();
    let writing = tokio::spawn(async move {
        for batch in 1..400 {
            run(&writer, &small_insert(batch)).await;
        }
    });
    while !writing.is_finished() {
        assert_eq!(
            in_context(&context, "SELECT (SELECT sum(batch) FROM t) - (SELECT sum(sum) FROM v)").await.unwrap(),
            ["0"]
        );
    }
    writing.await.unwrap();
    assert_eq!(in_context(&context, "SELECT n FROM v WHERE note = 'a'").await.unwrap(), ["400"]);
}

#[tokio::test]
async fn commits_name_what_changed() {
    let db = Database::in_memory().await.unwrap();
    run(&db, &format!("{LEDGER}; CREATE VIEW none WITH (CONTINUOUS) AS SELECT count(*) FROM t WHERE batch < 0")).await;
    let mut commits = db.commits();
    run(&db, &format!("{}; DROP VIEW none", small_insert(1))).await;
    let (insert, drop) = (commits.next().await.unwrap(), commits.next().await.unwrap());
    assert_eq!(
        (insert.tables, insert.views, drop.views),
        (vec!["t".to_owned()], vec!["v".to_owned()], vec!["none".to_owned()])
    );
    assert!(drop.number > insert.number);
}

#[tokio::test(flavor = "multi_thread")]
async fn explain_analyze_counts_what_was_read_and_pruned() {
    let folder = tempfile::tempdir().unwrap();
    let db = Database::open(folder.path()).await.unwrap();
    run(&db, "CREATE TABLE t (k BIGINT, x DOUBLE); CREATE VIEW v WITH (CONTINUOUS) AS SELECT k, count(*), sum(x) FROM t GROUP BY k").await;
    run(
        &db,
        "INSERT INTO t SELECT i, CASE i WHEN 5 THEN 'NaN'::DOUBLE ELSE 1 END FROM generate_series(1, 150000) AS i",
    )
    .await;
    run(&db, "INSERT INTO t VALUES (-1, 0)").await;
    let plan = run(&db, "EXPLAIN ANALYZE SELECT count FROM v WHERE k = -1").await.concat();
    ["runs_read=1", "columns=[key0, state0]", "FinalAggregateExec"]
        .into_iter()
        .for_each(|part| assert_mentions(&plan, part));
    assert!(!plan.contains("runs_pruned=0"), "{plan}");
    assert!(!run(&db, "EXPLAIN ANALYZE SELECT * FROM t WHERE k < 0").await.concat().contains("parts_pruned=0"));
    // Parquet's statistics leave NaN out, but it is above every number.
    assert_eq!(run(&db, "SELECT k FROM t WHERE x > 2").await, ["5"]);
    assert_mentions(
        run(&db, "EXPLAIN INSERT INTO t VALUES (1, 1)").await.concat(),
        "IngestExec: table=t, segments=1, views=[v]",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn compaction_merges_files_and_deletes_them_once_no_query_needs_them() {
    let folder = tempfile::tempdir().unwrap();
    let db = Database::open(folder.path()).await.unwrap();
    run(&db, &format!("{LEDGER}; {}", large_insert(1))).await;
    let (old_files, old_query) = (
        files_in(&folder.path().join("data")),
        db.sql("SELECT sum(n), (SELECT sum(batch) FROM t) FROM v").await.unwrap(),
    );
    for batch in 2..=5 {
        run(&db, &large_insert(batch)).await;
    }
    eventually("one run and one part", async || {
        run(&db, "SELECT runs, (SELECT count(*) FROM system.parts) FROM system.views WHERE merges > 0").await == ["1 1"]
    })
    .await;
    assert_eq!(joined(&old_query.collect().await.unwrap()), [format!("{LARGE_ROWS} {LARGE_ROWS}")]);
    eventually("only the merged files", async || files_in(&folder.path().join("data")).len() == 2).await;
    assert!(old_files.iter().all(|file| !file.exists()));
    assert_sound(&db).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn oversized_sql_and_slow_statements_are_cut_off() {
    let db = Database::in_memory().await.unwrap();
    let nested = format!("SELECT {}1{}", "(".repeat(10_000), ")".repeat(10_000));
    for sql in [
        nested,
        format!("SELECT 1{}", " + 1".repeat(100_000)),
        ["SELECT 1"; 10_000].join(" UNION ALL "),
        format!("SELECT {}1", "NOT ".repeat(10_000)),
        format!("SELECT '{}'", "x".repeat(17 << 20)),
    ] {
        assert_eq!(db.sql(&sql).await.unwrap_err().kind(), ErrorKind::Limit, "{:.40}", sql);
    }
    // Just under the limits, statements run, even on this small stack.
    assert_eq!(number(&db, &format!("SELECT 1{}", " + 1".repeat(250))).await, 251);
    let alternatives: String = (0..250).map(|value| format!(" OR i % 1000 = {value}")).collect();
    assert_eq!(
        number(&db, &format!("SELECT count(*) FROM generate_series(1, 500) AS i WHERE false{alternatives}")).await,
        249
    );
    assert_eq!(run(&db, &["SELECT 1"; 190].join(" UNION ALL ")).await.len(), 190);
    assert_eq!(number(&db, &format!("{}SELECT 1{}", "SELECT * FROM (".repeat(60), ")".repeat(60))).await, 1);
    run(&db, "CREATE TABLE t (x BIGINT); SET statement_timeout = '200ms'").await;
    for sql in [
        "SELECT sum(i) FROM generate_series(1, 100000000000) AS i",
        "INSERT INTO t SELECT generate_series(1, 100000000000)",
    ] {
        assert_mentions(error(&db, sql).await, "statement_timeout");
    }
    assert_eq!(number(&db, "RESET statement_timeout; SELECT count(*) FROM t").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_memory_limit_spills_many_groups_and_refuses_one_huge_group() {
    let folder = tempfile::tempdir().unwrap();
    let db = Database::builder().memory_limit(32 << 20).open(folder.path()).await.unwrap();
    run(&db, "CREATE TABLE t (k BIGINT); CREATE VIEW v WITH (CONTINUOUS) AS SELECT k % 200000 AS k, count(*) AS n FROM t GROUP BY 1").await;
    run(&db, "INSERT INTO t SELECT generate_series(1, 400000)").await;
    assert_eq!(run(&db, "SELECT count(*), min(n), max(n) FROM v").await, ["200000 2 2"]);
    assert_eq!(
        error(&db, "SELECT median(i::DOUBLE) FROM generate_series(1, 10000000) AS i").await.kind(),
        ErrorKind::Limit
    );
    run(&db, "CREATE TABLE u (x DOUBLE); CREATE VIEW m WITH (CONTINUOUS) AS SELECT median(x) FROM u; INSERT INTO u SELECT generate_series(1, 3000000)").await;
    assert_eq!(error(&db, "SELECT * FROM m").await.kind(), ErrorKind::Limit);
    assert_eq!(number(&db, "DROP VIEW m; SELECT count(*) FROM u").await, 3_000_000);
    db.close().await.unwrap();
}
