//! A view returns what its query does, over random schemas, batches, segment counts, updates, deletes,
//! changes of columns, maintenance and reopens.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use runfold::Database;

use crate::support::{are_close, batches, cells, close_with_checkpoint, rounds, run};

/// A type, some values of it, and the aggregates that take it beyond those that take anything.
type Kind = (&'static str, &'static [&'static str], &'static [&'static str]);

const NUMERIC: &[&str] =
    &["sum({x})", "avg({x})", "sum(DISTINCT {x})", "median({x})", "stddev({x})", "approx_median({x})"];
const KINDS: &[Kind] = &[
    ("SMALLINT", &["0", "-32768", "32767", "7"], &["sum({x})", "bit_xor({x})", "bit_and({x})"]),
    ("INT", &["1", "2", "3", "-5", "2147483647"], NUMERIC),
    ("BIGINT", &["0", "1", "-1", "1000000000000", "42"], NUMERIC),
    ("BIGINT UNSIGNED", &["0", "9", "4000000000"], &["sum({x})", "avg({x})", "bit_or({x})"]),
    ("DOUBLE", &["0.0", "-0.0", "1.5", "-2.25", "1024.125"], NUMERIC),
    ("DOUBLE", &["'NaN'", "'-NaN'", "'inf'", "'-inf'", "0.5"], &["sum({x})", "approx_distinct({x})"]),
    ("REAL", &["0.5", "-0.0", "3.25"], &["sum({x})", "avg({x})", "median({x})"]),
    ("DECIMAL(12, 2)", &["0.01", "-99.99", "1234567.89"], NUMERIC),
    ("DECIMAL(50, 5)", &["0.00001", "-123456789012345678901234567890123456789012.5"], &["sum({x})", "avg({x})"]),
    (
        "TEXT",
        &["''", "'a'", "'ab'", "'é'", "'a string longer than twelve bytes'", "'a string longer than twelve bytes too'"],
        &["approx_distinct({x})"],
    ),
    ("BYTEA", &["X'00'", "X'00ff'", "X''"], &[]),
    ("BOOLEAN", &["true", "false"], &["bool_and({x})", "bool_or({x})"]),
    ("DATE", &["'0001-01-01'", "'2026-02-28'", "'9999-12-31'"], &[]),
    ("TIME", &["'00:00:00'", "'23:59:59.5'"], &[]),
    (
        "TIMESTAMP",
        &["'1969-12-31 23:59:59.999999'", "'2026-01-01 10:30:00'", "'2026-01-01 10:45:00'", "'9999-01-01'"],
        &[],
    ),
    ("TIMESTAMPTZ", &["'2024-11-03 05:20:00Z'", "'2024-11-03 06:20:00Z'"], &[]),
    ("INTERVAL", &["'1 month'", "'2 days'", "'-3 hours'"], &["sum({x})"]),
    ("INT[]", &["[1]", "[1, NULL]", "[2, 3]"], &[]),
    ("STRUCT<a INT, b TEXT>", &["{a: 1, b: 'x'}", "{a: 1, b: 'a string longer than twelve bytes'}"], &[]),
];
const FOR_ANY_TYPE: &[&str] = &[
    "count({x})",
    "min({x})",
    "max({x})",
    "last_value({x} ORDER BY {y})",
    "first_value({x} ORDER BY {y} DESC, id)",
    "last_not_null({x}, id % 5)",
    "count(DISTINCT {x})",
];

struct Case {
    random: StdRng,
    kinds: Vec<&'static Kind>,
    /// Each view's query, and its number of keys.
    views: Vec<(String, usize)>,
    next_id: usize,
}

impl Case {
    fn column(&mut self) -> usize {
        self.random.random_range(0..self.kinds.len())
    }

    fn column_names(&self) -> String {
        (0..self.kinds.len()).map(|at| format!("c{at}")).collect::<Vec<_>>().join(", ")
    }

    fn change(&mut self) -> String {
        let (column, id) = (self.column(), self.random.random_range(0..=self.next_id));
        let rows = [
            format!("id = {id}"),
            format!("id % 3 = {}", id % 3),
            format!("id > {id} AND c{column} IS NULL"),
            "id IN (SELECT max(id) FROM t)".into(),
        ];
        let (rows, value) =
            (rows.choose(&mut self.random).unwrap(), self.kinds[column].1.choose(&mut self.random).unwrap());
        let value = if self.random.random_bool(0.2) { "NULL" } else { value };
        match self.random.random_range(0..12) {
            0..4 => format!("DELETE FROM t WHERE {rows}"),
            4..8 => format!("UPDATE t SET c{column} = {value} WHERE {rows}"),
            8 => format!(
                "BEGIN; {}; UPDATE t SET id = id + 1 WHERE {rows}; DELETE FROM t WHERE {rows}; COMMIT",
                self.insert()
            ),
            9 => "ALTER TABLE t DROP COLUMN IF EXISTS spare, ADD COLUMN spare TEXT DEFAULT 'x'".into(),
            10 => ["VACUUM", "VACUUM FULL t", "ANALYZE"].choose(&mut self.random).unwrap().to_string(),
            _ => "REBUILD VIEW v0".into(),
        }
    }

    fn create_table(&mut self) -> String {
        let columns: Vec<String> =
            self.kinds.iter().enumerate().map(|(at, kind)| format!("c{at} {}", kind.0)).collect();
        let distribution = match self.random.random_range(0..3) {
            0 => String::new(),
            1 => "DISTRIBUTED BY (id) WITH (segments = 3)".into(),
            _ => format!("DISTRIBUTED BY (c{}) WITH (segments = {})", self.column(), self.random.random_range(1..6)),
        };
        format!("CREATE TABLE t (id BIGINT, {}) {distribution}", columns.join(", "))
    }

    fn create_view(&mut self) -> String {
        let mut keys: Vec<String> =
            (0..self.random.random_range(0..3)).map(|_| format!("c{}", self.column())).collect();
        keys.dedup();
        keys.extend(["id % 4", "id"].iter().filter(|_| self.random.random_bool(0.25)).map(ToString::to_string));
        let mut items: Vec<String> = keys.iter().enumerate().map(|(at, key)| format!("{key} AS k{at}")).collect();
        for at in 0..self.random.random_range(1..5) {
            let (x, y) = (self.column(), self.column());
            let call = [FOR_ANY_TYPE, self.kinds[x].2]
                .concat()
                .choose(&mut self.random)
                .unwrap()
                .replace("{x}", &format!("c{x}"))
                .replace("{y}", &format!("c{y}"));
            items.push(format!(
                "{call} {} AS a{at}",
                if self.random.random_bool(0.2) { "FILTER (WHERE id % 3 = 0)" } else { "" }
            ));
        }
        let filter = ["", "", "WHERE id % 2 = 0", "WHERE c0 IS NOT NULL"].choose(&mut self.random).unwrap();
        let grouping = if keys.is_empty() { String::new() } else { format!("GROUP BY {}", keys.join(", ")) };
        let query = format!(
            "SELECT {} FROM t {filter} {grouping} {}",
            items.join(", "),
            if self.random.random_bool(0.2) { "HAVING count(*) > 1" } else { "" }
        );
        self.views.push((query.clone(), keys.len()));
        format!("CREATE VIEW v{} WITH (CONTINUOUS) AS {query}", self.views.len() - 1)
    }

    fn insert(&mut self) -> String {
        let rows = (0..self.random.random_range(1..12)).map(|_| {
            self.next_id += self.random.random_range(0..2);
            let values = self.kinds.iter().map(|kind| {
                if self.random.random_bool(0.2) { "NULL" } else { kind.1.choose(&mut self.random).unwrap() }
            });
            format!("({}, {})", self.next_id, values.collect::<Vec<_>>().join(", "))
        });
        let rows = rows.collect::<Vec<_>>().join(", ");
        format!("INSERT INTO t (id, {}) VALUES {rows}", self.column_names())
    }

    /// Enough rows to go to files, and for a view by `id` to have several blocks.
    fn insert_many(&mut self) -> String {
        format!(
            "INSERT INTO t (id, {0}) SELECT i, {0} FROM generate_series(1, 18000) AS i, (SELECT * FROM t LIMIT 2)",
            self.column_names()
        )
    }

    async fn compare(&mut self, db: &Database, seed: u64) {
        for (at, (query, keys)) in self.views.iter().enumerate() {
            let mut filters = vec![String::new()];
            if *keys > 0 {
                let key = self.random.random_range(0..*keys);
                let kind = self
                    .kinds
                    .iter()
                    .enumerate()
                    .find(|(column, _)| query.contains(&format!("c{column} AS k{key}")))
                    .map(|(_, kind)| kind);
                let value = kind.map_or("3".into(), |kind| {
                    format!("CAST({} AS {})", kind.1.choose(&mut self.random).unwrap(), kind.0)
                });
                let test = ["= {}", "> {}", "<= {}", "IS NULL"].choose(&mut self.random).unwrap().replace("{}", &value);
                // DataFusion's comparisons tell 0.0 from -0.0 and one NaN from another, though its grouping does not.
                filters.extend(
                    kind.is_none_or(|kind| !matches!(kind.0, "DOUBLE" | "REAL"))
                        .then(|| format!("WHERE k{key} {test}")),
                );
            }
            for filter in filters {
                let actual = sorted_cells(db, &format!("SELECT * FROM v{at} {filter}")).await;
                let expected = sorted_cells(db, &format!("SELECT * FROM ({query}) {filter}")).await;
                let wrong = actual.iter().zip(&expected).find(|(left, right)| left != right);
                assert!(
                    are_close(&actual, &expected),
                    "seed {seed}: {query} {filter}: {} and {} rows, {wrong:?}",
                    actual.len(),
                    expected.len()
                );
            }
        }
    }
}

async fn sorted_cells(db: &Database, sql: &str) -> Vec<Vec<String>> {
    let mut rows = cells(&batches(db, sql).await);
    rows.sort();
    rows
}

#[tokio::test(flavor = "multi_thread")]
async fn over_random_histories() {
    for seed in 0..rounds(24, 1000) {
        let mut random = StdRng::seed_from_u64(seed);
        let kinds = (0..random.random_range(1..5)).map(|_| KINDS.choose(&mut random).unwrap()).collect();
        let (mut case, folder) = (Case { random, kinds, views: Vec::new(), next_id: 0 }, tempfile::tempdir().unwrap());
        let mut db = Database::open(folder.path()).await.unwrap();
        run(&db, &case.create_table()).await;
        run(&db, &case.create_view()).await;
        for step in 0..32 {
            match case.random.random_range(0..18) {
                _ if step == 12 && seed % 8 == 0 => drop(run(&db, &case.insert_many()).await),
                0 => drop(run(&db, &case.create_view()).await),
                1 => case.compare(&db, seed).await,
                2 => {
                    drop(db);
                    db = Database::open(folder.path()).await.unwrap();
                }
                3 | 4 => {
                    close_with_checkpoint(db).await;
                    db = Database::open(folder.path()).await.unwrap();
                }
                5..11 => drop(run(&db, &case.change()).await),
                _ => drop(run(&db, &case.insert()).await),
            }
        }
        case.compare(&db, seed).await;
        db.close().await.unwrap();
    }
}
