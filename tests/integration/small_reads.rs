//! Small reads of views skip the physical optimizer. A stock `SessionContext`, which does not, is the judge.

use rand::prelude::*;
use runfold::Database;
use runfold::datafusion::physical_plan::displayable;
use runfold::datafusion::prelude::{SessionContext, col, lit};

use crate::support::*;

const SETUP: &str = "CREATE TABLE t (k INT, s TEXT, x BIGINT);
    CREATE TABLE spread (k INT, s TEXT, x BIGINT) DISTRIBUTED BY (k);
    CREATE VIEW v WITH (CONTINUOUS) AS SELECT k, s, sum(x) AS x FROM t GROUP BY k, s;
    CREATE VIEW w WITH (CONTINUOUS) AS SELECT k, s, sum(x) AS x FROM spread GROUP BY k, s;
    CREATE VIEW computed WITH (CONTINUOUS) AS SELECT k, s, sum(x) + 1 AS x FROM t GROUP BY k, s HAVING count(*) > 1;
    INSERT INTO t SELECT nullif(i % 40, 7), nullif('s' || i % 3, 's1'), i FROM generate_series(1, 200) AS i;
    INSERT INTO t VALUES (5, 's0', -1), (99, 's2', NULL);
    INSERT INTO spread SELECT * FROM t";

fn query(rng: &mut StdRng) -> String {
    let mut one_of = |choices: &[&'static str]| *choices.choose(rng).unwrap();
    let source = one_of(&["t", "v", "w", "computed", "v AS a", "(SELECT x AS x, s, k FROM v WHERE k > 2) AS a"]);
    let filter = one_of(&[
        "",
        "WHERE k = 5",
        "WHERE k = 2 * 3 AND s = 's0'",
        "WHERE k BETWEEN 3 AND 9 OR s IS NULL",
        "WHERE x % 2 = 0 AND k <> 4",
        "WHERE s LIKE 's%' AND k IN (1, 5, 99)",
        "WHERE k < extract(year FROM now())",
        "WHERE k = NULL",
        "WHERE 1 = 0",
        "WHERE true",
    ]);
    // Each order is total.
    let order = one_of(&["k, s, x", "k, k, s, x", "k DESC, s, x", "k NULLS FIRST, s, x", "s, k, x", "x DESC, k, s"]);
    let limit = one_of(&["", "", "LIMIT 0", "LIMIT 3", "LIMIT 1 + 1 OFFSET 4", "OFFSET 30", "LIMIT ALL"]);
    let columns = one_of(&["*", "x", "s AS name, k", "k, k AS again"]);
    format!("SELECT {columns} FROM {source} {filter} ORDER BY {order} {limit}")
}

#[tokio::test(flavor = "multi_thread")]
async fn they_give_the_rows_that_the_whole_optimizer_would() {
    let (db, stock, mut rng) = (Database::in_memory().await.unwrap(), SessionContext::new(), StdRng::seed_from_u64(0));
    run(&db, SETUP).await;
    for name in ["t", "v", "w", "computed"] {
        stock.register_table(name, db.table_provider(name).unwrap()).unwrap();
    }
    for _ in 0..rounds(300, 20_000) {
        let query = query(&mut rng);
        let expected = joined(&stock.sql(&query).await.unwrap().collect().await.unwrap());
        assert_eq!(run(&db, &query).await, expected, "{query}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_still_filter_the_runs_and_spare_the_sort() {
    let db = Database::in_memory().await.unwrap();
    run(&db, SETUP).await;
    let frame = db.sql("SELECT s, x FROM v WHERE k = 2 + 3 ORDER BY s").await.unwrap();
    let plan = displayable(frame.clone().create_physical_plan().await.unwrap().as_ref()).indent(false).to_string();
    assert_mentions(&plan, "key_filter=k = Int32(5)");
    assert!(!plan.contains("FilterExec"), "{plan}");
    assert!(!run(&db, "EXPLAIN SELECT * FROM v ORDER BY k, s LIMIT 2").await.concat().contains("SortExec"));

    // A caller may build on a small read, and then needs every rule.
    let distinct = frame.filter(col("x").is_not_null()).unwrap().select(vec![lit(1)]).unwrap().distinct().unwrap();
    assert_eq!(joined(&distinct.collect().await.unwrap()), ["1"]);
}
