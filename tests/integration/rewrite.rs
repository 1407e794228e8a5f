//! Queries give the same answer with the rewrite on and off, and use a view exactly when they should.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use runfold::Database;
use runfold::datafusion::prelude::SessionContext;

use crate::support::*;

/// Spellings of one grid, and the grids that it nests in.
const GRIDS: [(&[&str], &[usize]); 8] = [
    (&["time_bucket('15 minutes', ts)", "date_bin(INTERVAL '15 minutes', ts)"], &[0, 1, 2, 3, 4, 5, 6, 7]),
    (&["date_trunc('hour', ts)", "time_bucket('1 hour', ts)", "date_bin(INTERVAL '1 hour', ts)"], &[1, 2, 3, 4, 5, 6]),
    (&["date_trunc('day', ts)", "time_bucket('1 day', ts)", "ts::DATE"], &[2, 3, 4]),
    (&["date_trunc('week', ts)", "time_bucket('7 days', ts)"], &[3]),
    (&["date_trunc('month', ts)", "time_bucket('1 month', ts)"], &[4]),
    (&["time_bucket('1 day', ts, 'America/New_York')"], &[5, 6]),
    (&["time_bucket('1 month', ts, 'America/New_York')"], &[6]),
    (&["time_bucket('1 day', ts, 'Asia/Kolkata')"], &[7]),
];
/// A key, expressions of it, and filters on it.
const KEYS: [(&str, &[&str], &[&str]); 3] = [
    (
        "a",
        &["a", "a % 2", "coalesce(a, -1)"],
        &["a = 1", "a IN (0, 2)", "a IS NULL", "2 > a", "a IN (SELECT a FROM d)"],
    ),
    ("s", &["s", "upper(s)"], &["s <> 'p'", "s LIKE 'q%'"]),
    ("b % 3", &["b % 3", "b % 3 = 0"], &["b % 3 BETWEEN 1 AND 2"]),
];
/// A stored aggregate, and all that its state gives.
const AGGREGATES: [&[&str]; 9] = [
    &["sum(x)", "avg(x)", "count(x)"],
    &["avg(y)", "sum(y)", "sum(y) / count(y)"],
    &["max(y)"],
    &["last(x, ts)"],
    &["count(DISTINCT x)"],
    &["approx_distinct(x)"],
    &["approx_median(y)", "approx_percentile_cont(y, 0.9)"],
    &["stddev(y)", "var_pop(y)"],
    &["min(x) FILTER (WHERE y > 2)"],
];
const RANGES: [&str; 5] = [
    "ts >= '2026-02-01'",
    "ts > '2026-02-03 07:11:13'",
    "ts < '2026-06-17 23:59:59'",
    "ts BETWEEN '2026-01-05 10:20:00' AND '2026-05-09 04:00:00'",
    "ts >= DATE '2026-03-01' AND ts < TIMESTAMP '2026-05-01 04:00:00'",
];

#[derive(Debug)]
struct View {
    grid: Option<usize>,
    keys: Vec<usize>,
    aggregates: Vec<usize>,
    filter: Option<&'static str>,
}

fn some_of(random: &mut StdRng, count: usize, chance: f64) -> Vec<usize> {
    (0..count).filter(|_| random.random_bool(chance)).collect()
}

fn select(keys: &[&str], aggregates: &[String], rest: &str, grouping: &str) -> String {
    let items = keys
        .iter()
        .copied()
        .chain(aggregates.iter().map(String::as_str))
        .enumerate()
        .map(|(at, item)| format!("{item} AS c{at}"));
    let group_by =
        if keys.is_empty() { String::new() } else { format!("GROUP BY {}", grouping.replace("{}", &keys.join(", "))) };
    format!("SELECT {} FROM {rest} {group_by}", items.collect::<Vec<_>>().join(", "))
}

impl View {
    fn random(random: &mut StdRng) -> (Self, String) {
        let (grid, filter) = (
            random.random_bool(0.7).then(|| random.random_range(0..GRIDS.len())),
            random.random_bool(0.2).then_some("z > 0"),
        );
        let view = Self {
            grid,
            keys: some_of(random, KEYS.len(), 0.5),
            aggregates: some_of(random, AGGREGATES.len(), 0.4),
            filter,
        };
        let keys: Vec<&str> = grid
            .map(|grid| *GRIDS[grid].0.choose(random).unwrap())
            .into_iter()
            .chain(view.keys.iter().map(|key| KEYS[*key].0))
            .collect();
        let aggregates: Vec<String> =
            view.aggregates.iter().map(|at| AGGREGATES[*at][0]).chain(["count(*)"]).map(String::from).collect();
        let sql = select(
            &keys,
            &aggregates,
            &format!("t WHERE {}", filter.unwrap_or("true")).replace(" WHERE true", ""),
            "{}",
        );
        (view, sql)
    }

    /// A query, and whether this view can answer it. One choice in twenty ignores what the view has.
    fn query(&self, random: &mut StdRng) -> (String, bool) {
        let (mut fits, mut keys, mut filters, mut aggregates, mut from) =
            (true, Vec::new(), Vec::new(), vec!["count(*)".to_owned()], "t");
        let mut takes = |random: &mut StdRng, has: bool, chance: f64| {
            let is_taken = random.random_bool(if has { chance } else { chance / 20.0 });
            fits &= has || !is_taken;
            is_taken
        };
        let grid = random.random_range(0..GRIDS.len());
        let grid =
            self.grid.filter(|_| random.random_bool(0.8)).map_or(grid, |own| *GRIDS[own].1.choose(random).unwrap());
        let nests = self.grid.is_some_and(|own| GRIDS[own].1.contains(&grid));
        if takes(random, nests, if nests { 0.6 } else { 1.0 }) {
            keys.push(*GRIDS[grid].0.choose(random).unwrap());
        }
        if takes(random, self.grid.is_some(), 0.5) {
            filters.push(*RANGES.choose(random).unwrap());
        }
        for (at, (key, expressions, tests)) in KEYS.iter().enumerate() {
            let has = self.keys.contains(&at);
            keys.extend(takes(random, has, 0.5).then(|| *expressions.choose(random).unwrap()));
            filters.extend(takes(random, has, 0.2).then(|| *tests.choose(random).unwrap()));
            let of_key = ["count(DISTINCT {})", "max({})", "count({})", "count(*) FILTER (WHERE {} IS NULL)"]
                .choose(random)
                .unwrap()
                .replace("{}", key);
            aggregates.extend(takes(random, has, 0.2).then_some(of_key));
        }
        if takes(random, self.keys.contains(&0), 0.2) {
            from = [
                "t JOIN (SELECT a AS k, name FROM d) AS d ON k = a",
                "t LEFT JOIN (SELECT a AS k, name FROM d) AS d ON k = a",
            ]
            .choose(random)
            .unwrap();
            keys.push("name");
        }
        for (at, calls) in AGGREGATES.iter().enumerate() {
            aggregates.extend(
                takes(random, self.aggregates.contains(&at), 0.5).then(|| calls.choose(random).unwrap().to_string()),
            );
        }
        let leaves_out_filter = self.filter.is_some() && takes(random, false, 1.0);
        filters.extend(self.filter.filter(|_| !leaves_out_filter));
        let rest = if filters.is_empty() { from.to_owned() } else { format!("{from} WHERE {}", filters.join(" AND ")) };
        let query =
            select(&keys, &aggregates, &rest, ["{}", "{}", "{}", "ROLLUP ({})", "CUBE ({})"].choose(random).unwrap());
        let wrapper = [
            "{}",
            "{}",
            "WITH q AS ({}) SELECT * FROM q WHERE c0 IS NOT NULL",
            "SELECT 1 + (SELECT count(c0) FROM ({}))",
        ]
        .choose(random)
        .unwrap();
        (wrapper.replace("{}", &query), fits)
    }
}

/// Rows over the first half of 2026, many of them on or next to the edge of a bucket.
fn insert(random: &mut StdRng, may_lack_time: bool) -> String {
    let mut row = || {
        let time = random.random_range(0..180) * 86_400
            + *[0, 1, -1, 14_400, 18_000, 66_600, random.random_range(0..86_400)].choose(random).unwrap();
        let time = chrono::DateTime::from_timestamp(1_767_225_600 + time, 0).unwrap();
        let values = [random.random_range(0..4).to_string(), ["'p'", "'q'", "'Q'"].choose(random).unwrap().to_string()]
            .into_iter();
        let values: Vec<String> =
            values.chain([9, 20, 6, 3].map(|below| random.random_range(0..below).to_string())).collect();
        let mut or_null = |value: String| if random.random_bool(0.15) { "NULL".to_owned() } else { value };
        let time = if may_lack_time {
            or_null(format!("'{}'", time.to_rfc3339()))
        } else {
            format!("'{}'", time.to_rfc3339())
        };
        format!("({time}, {})", values.into_iter().map(or_null).collect::<Vec<_>>().join(", "))
    };
    format!("INSERT INTO t VALUES {}", (0..60).map(|_| row()).collect::<Vec<_>>().join(", "))
}

#[tokio::test(flavor = "multi_thread")]
async fn over_random_views_and_queries() {
    let (mut pairs, mut fired) = (0, 0);
    for seed in 0..rounds(100, 3000) {
        let (mut random, db) = (StdRng::seed_from_u64(seed), Database::in_memory().await.unwrap());
        let (expires, session, (view, definition)) = (seed % 3 == 0, db.session(), View::random(&mut random));
        let layout = [
            if expires { "PARTITION BY RANGE (ts) (EVERY (INTERVAL '10 days'))" } else { "" },
            if seed % 4 == 0 { "DISTRIBUTED BY (a) WITH (segments = 2)" } else { "" },
        ];
        run(&db, &format!("CREATE TABLE t (ts TIMESTAMPTZ, a INT, s TEXT, b INT, x BIGINT, y DOUBLE, z INT) {};
            CREATE TABLE d (a INT, name TEXT); INSERT INTO d VALUES (0, 'none'), (1, 'odd'), (1, 'one'), (3, 'odd'), (NULL, 'null'), (7, 'far');
            {}; CREATE VIEW v WITH (CONTINUOUS) AS {definition}", layout.join(" "), insert(&mut random, !expires))).await;
        let expiry = if expires { "ALTER TABLE t DROP PARTITIONS BEFORE '2026-02-10'" } else { "VACUUM" };
        run(
            &db,
            &format!(
                "{expiry}; {}; DELETE FROM t WHERE x % 5 = 0; UPDATE t SET a = 2, y = 1 WHERE x = 7",
                insert(&mut random, !expires)
            ),
        )
        .await;
        for _ in 0..24 {
            let (query, fits) = view.query(&mut random);
            let is_used = !views_answering(&session, &query).await.is_empty();
            assert_eq!(is_used, fits && (!expires || view.grid.is_some()), "seed {seed}: {query}\non {definition}");
            (pairs, fired) = (pairs + 1, fired + usize::from(is_used));
        }
    }
    assert!(fired > pairs / 2 && fired < pairs * 9 / 10, "{fired} of {pairs}");
}

#[tokio::test(flavor = "multi_thread")]
async fn explain_verbose_says_why_each_view_was_passed_over() {
    let db = Database::in_memory().await.unwrap();
    run(&db, "CREATE TABLE t (a INT, b INT, x INT); INSERT INTO t VALUES (1, 1, 1), (1, 2, 1)").await;
    let views = [
        ("fits", "", "a, sum(x) FROM t GROUP BY a", "fits: used"),
        ("finer", "", "a, b, sum(x) FROM t GROUP BY a, b", "another view is cheaper"),
        ("by_b", "", "b, sum(x) FROM t GROUP BY b", "it does not read a"),
        ("by_parity", "", "a % 2, sum(x) FROM t GROUP BY 1", "a can't be worked out exactly from its keys"),
        ("peaks", "", "a, max(x) FROM t GROUP BY a", "it has no state that gives sum("),
        ("some", "", "a, sum(x) FROM t WHERE b > 1 GROUP BY a", "it keeps only the rows where b > 1"),
        ("ever", ", APPEND_ONLY", "a, sum(x) FROM t GROUP BY a", "it is APPEND_ONLY"),
    ];
    for (name, option, query, _) in views {
        run(&db, &format!("CREATE VIEW {name} WITH (CONTINUOUS{option}) AS SELECT {query}")).await;
    }
    let text = run(&db, "RESET runfold.rewrite; EXPLAIN VERBOSE SELECT a, sum(x) FROM t GROUP BY a").await.join("\n");
    for (name, _, _, reason) in views {
        assert_mentions(
            text.lines()
                .find(|line| {
                    line.contains(&format!("{name}: used"))
                        || line.starts_with(&format!("{name}: passed"))
                        || line.contains(&format!(" {name}: passed"))
                })
                .unwrap(),
            reason,
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn it_works_in_an_embedders_context_and_a_kept_plan_stays_right() {
    let (db, context) = (Database::in_memory().await.unwrap(), SessionContext::new());
    run(
        &db,
        "CREATE TABLE t (day INT, x INT) PARTITION BY RANGE (day) (EVERY (1)); INSERT INTO t VALUES (1, 1), (3, 10);
        CREATE VIEW total WITH (CONTINUOUS) AS SELECT sum(x) FROM t",
    )
    .await;
    db.install(&context, "db").unwrap();
    let there = async |sql: &str| joined(&context.sql(sql).await.unwrap().collect().await.unwrap());
    assert_mentions(there("EXPLAIN SELECT avg(x) FROM db.t").await.concat(), "view=total");
    let filled = "SELECT time_bucket_gapfill(1, day, 1, 4) AS day, locf(sum(x)) FROM db.t GROUP BY 1 ORDER BY 1";
    assert_eq!(there(filled).await, ["1 1", "2 1", "3 10"]);
    let kept = context.sql("SELECT sum(x) FROM db.t").await.unwrap().into_optimized_plan().unwrap();
    for change in ["ALTER TABLE t DROP PARTITIONS BEFORE 2", "DROP VIEW total"] {
        run(&db, change).await;
        assert_eq!(
            joined(&context.execute_logical_plan(kept.clone()).await.unwrap().collect().await.unwrap()),
            ["10"],
            "{change}"
        );
    }
    run(&db, "CREATE VIEW total WITH (CONTINUOUS) AS SELECT sum(x) FROM t").await;
    there("SET runfold.rewrite = false").await;
    assert!(!there("EXPLAIN SELECT avg(x) FROM db.t").await.concat().contains("view=total"));
}

#[tokio::test]
async fn totals_and_grouping_sets_are_right_in_any_context() {
    let (db, plain) = (Database::in_memory().await.unwrap(), SessionContext::new());
    let setup = "CREATE TABLE t (k INT, x INT) DISTRIBUTED BY (k);
        CREATE VIEW v WITH (CONTINUOUS) AS SELECT k, count(*) AS n, sum(x) FROM t GROUP BY k;
        INSERT INTO t VALUES (1, 10), (2, 20), (2, 30)";
    db.sql(setup).await.unwrap();
    db.install(&plain, "db").unwrap();
    for (query, expected) in [
        ("SELECT k, sum(x) FROM {t} GROUP BY ROLLUP (k) ORDER BY k", "1 10, 2 50, NULL 60"),
        ("SELECT count(*), sum(x) FROM {t}", "3 60"),
        ("SELECT count(*), sum(x) FROM {t} WHERE k = 2", "2 50"),
        ("SELECT count(*), sum(x) FROM {t} WHERE k = 3", "0 NULL"),
        ("SELECT count(*), sum(x) FROM {t} WHERE k = NULL", "0 NULL"),
        ("SELECT count(*), sum(x) FROM {t} WHERE k = 1 AND k = 2", "0 NULL"),
        ("SELECT count(*) FROM {t} WHERE k > 0 HAVING sum(x) > 60", ""),
        ("SELECT 7 FROM {t} WHERE k = 3 HAVING count(*) = 0", "7"),
        ("SELECT count(*) FROM (SELECT sum(x) FROM {t} WHERE k > 0)", "1"),
    ] {
        for frame in
            [db.sql(&query.replace("{t}", "t")).await.unwrap(), plain.sql(&query.replace("{t}", "db.t")).await.unwrap()]
        {
            assert_eq!(joined(&frame.collect().await.unwrap()).join(", "), expected, "{query}");
        }
    }
}
