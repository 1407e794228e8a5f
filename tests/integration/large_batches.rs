//! Encoding and grouping take other paths when batches are large. Stock DataFusion over the same batches is the judge.

use std::sync::Arc;

use rand::prelude::*;
use runfold::arrow::array::{
    ArrayRef, Decimal128Array, Float64Array, Int32Array, Int64Array, RecordBatch, StringViewArray, UInt64Array,
};
use runfold::arrow::compute::{cast, concat_batches};
use runfold::arrow::datatypes::{DataType, TimeUnit};
use runfold::datafusion::datasource::MemTable;
use runfold::datafusion::prelude::SessionContext;
use runfold::{Database, Location};

use crate::support::{assert_mentions, assert_sound, batches, error, joined, number, rounds, run};

const COLUMNS: [&str; 7] = ["i", "l", "u", "ts", "d", "s", "x"];
const TABLE: &str = "CREATE TABLE t (i INT, l BIGINT, u BIGINT UNSIGNED, ts TIMESTAMP, d DECIMAL(18, 2), s TEXT, x DOUBLE, id BIGINT NOT NULL)";
/// No repartitioning then comes between a small scan and its filter.
const ONE_PARTITION: &str = "SET datafusion.execution.target_partitions = 1";

/// Values of one of the shapes that the encodings and the grouping tell apart.
fn numbers(rng: &mut StdRng, rows: usize) -> Vec<Option<i64>> {
    let (shape, null_share) = (rng.random_range(0..8), *[0.0, 0.0, 0.1, 1.0].choose(rng).unwrap());
    let (start, bits) = (*[0, -7, 5000, i64::MIN, i64::MAX - 100].choose(rng).unwrap(), rng.random_range(0..64));
    let value = |row: i64| {
        let value = match shape {
            0 => 0,
            1 => row % 300,
            2 => -row / 100,
            3 => row / 700 * 3_600_000_000,
            4 => rng.random_range(0..20),
            5 => rng.random_range(0..20) << 40,
            6 => rng.random::<i64>() >> bits,
            _ => *[0, -1, i64::MIN, i64::MAX].choose(rng).unwrap(),
        };
        (!rng.random_bool(null_share)).then_some(start.wrapping_add(value))
    };
    (0..rows as i64).map(value).collect()
}

fn rows(rng: &mut StdRng, first: i64, rows: usize) -> RecordBatch {
    let mut values = || numbers(rng, rows).into_iter();
    let text =
        |value: i64| if value % 3 == 0 { format!("a long value, ü{value}") } else { (value % 1000).to_string() };
    let times = Int64Array::from_iter(values().map(|value| Some(value? % (1 << 52))));
    let decimals = Decimal128Array::from_iter(values().map(|value| Some(i128::from(value? % 10i64.pow(18)))));
    let columns: [ArrayRef; 7] = [
        Arc::new(Int32Array::from_iter(values().map(|value| Some((value? ^ value? >> 32) as i32)))),
        Arc::new(Int64Array::from_iter(values())),
        Arc::new(UInt64Array::from_iter(values().map(|value| Some(value? as u64)))),
        cast(&times, &DataType::Timestamp(TimeUnit::Microsecond, None)).unwrap(),
        Arc::new(decimals.with_precision_and_scale(18, 2).unwrap()),
        Arc::new(StringViewArray::from_iter(values().map(|value| value.map(text)))),
        Arc::new(Float64Array::from_iter(values().map(|value| Some(value? as f64 / 8.0)))),
    ];
    let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(first..first + rows as i64));
    let named = COLUMNS.into_iter().zip(columns).chain([("id", ids)]);
    RecordBatch::try_from_iter_with_nullable(named.map(|(name, values)| (name, values, name != "id"))).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_bounds_and_groups_are_those_of_the_input() {
    for seed in 0..rounds(8, 500) {
        let (mut rng, mut input, mut count) = (StdRng::seed_from_u64(seed), Vec::new(), 0);
        while count < 24_000 {
            // Slices, whose NULLs start inside a byte.
            let size = *[3, 260, 1027, 4099, 8195].choose(&mut rng).unwrap();
            let batch = rows(&mut rng, count, size).slice(2, size - 2);
            input.extend(std::iter::repeat_n(batch, rng.random_range(1..3)));
            count += size as i64;
        }
        // Files in a folder are read a little at a time, and segments gather their rows from several batches.
        let folder = tempfile::tempdir().unwrap();
        let location = if seed % 2 == 0 { Location::Memory } else { Location::Folder(folder.path().into()) };
        let (db, stock) = (Database::open(location).await.unwrap(), SessionContext::new());
        stock
            .register_table("t", Arc::new(MemTable::try_new(input[0].schema(), vec![input.clone()]).unwrap()))
            .unwrap();
        run(&db, &format!("{TABLE} {}", if seed % 3 == 2 { "DISTRIBUTED BY (i)" } else { "" })).await;
        let mut pairs = Vec::new();
        for view in 0..6 {
            let keys = COLUMNS.choose_multiple(&mut rng, 1 + view / 2).copied().collect::<Vec<_>>().join(", ");
            let query = format!("SELECT {keys}, count(*), sum(id) FROM t GROUP BY {keys}");
            run(&db, &format!("CREATE VIEW v{view} WITH (CONTINUOUS) AS {query}")).await;
            pairs.push((format!("SELECT * FROM v{view}"), query));
        }
        db.append("t", input.clone()).await.unwrap();
        assert!(number(&db, "SELECT count(*) FROM t").await > 20_000);
        // A bound that is too tight would have the block with the extreme passed over.
        for (column, end) in COLUMNS.iter().flat_map(|column| [(column, "min"), (column, "max")]) {
            let found = stock.sql(&format!("SELECT {end}({column}) FROM t")).await.unwrap().collect().await.unwrap();
            let value = joined(&found).remove(0);
            let test = match value.as_str() {
                "NULL" => "IS NULL".to_owned(),
                _ => format!("= arrow_cast('{value}', '{}')", found[0].column(0).data_type()),
            };
            let query = format!("SELECT count(*) FROM t WHERE {column} {test}");
            pairs.push((query.clone(), query));
        }
        for (own, query) in pairs {
            let (mut got, mut expected) =
                (run(&db, &own).await, joined(&stock.sql(&query).await.unwrap().collect().await.unwrap()));
            got.sort();
            expected.sort();
            assert!(got == expected, "seed {seed}: {query}");
        }
        let whole =
            |batches: Vec<RecordBatch>| concat_batches(batches[0].schema_ref(), &batches).unwrap().columns().to_vec();
        let expected = stock.sql("SELECT * FROM t ORDER BY id").await.unwrap().collect().await.unwrap();
        assert!(whole(batches(&db, "SELECT * FROM t ORDER BY id").await) == whole(expected), "seed {seed}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn small_batches_in_key_order_group_as_any_others_do() {
    let mut rng = StdRng::seed_from_u64(0);
    for round in 0..rounds(40, 2000) {
        let (db, stock) = (Database::in_memory().await.unwrap(), SessionContext::new());
        let keys = COLUMNS.choose_multiple(&mut rng, 1 + round as usize % 2).copied().collect::<Vec<_>>();
        let (present, keys) = (keys.join(" IS NOT NULL AND "), keys.join(", "));
        let query = format!("SELECT {keys}, count(*), sum(id) FROM t GROUP BY {keys}");
        run(&db, &format!("{TABLE}; CREATE VIEW v WITH (CONTINUOUS) AS {query}")).await;
        stock.register_batch("input", rows(&mut rng, 0, 300)).unwrap();
        let ascending = format!("SELECT * FROM input WHERE {present} IS NOT NULL ORDER BY {keys}");
        let mut input = stock.sql(&ascending).await.unwrap().collect().await.unwrap();
        db.append("t", input.clone()).await.unwrap();
        // In a large insert, more batches follow the one that is in order.
        input.extend(std::iter::repeat_n(rows(&mut rng, 300, 4000), 4 * (round as usize % 3 / 2)));
        db.append("t", input).await.unwrap();
        let (view, table) = (format!("SELECT * FROM v ORDER BY {keys}"), format!("{query} ORDER BY {keys}"));
        assert!(run(&db, &view).await == run(&db, &table).await, "round {round}: {query}");
    }
}

/// A condition on one column, or on two. Some hold for NULL.
fn condition(rng: &mut StdRng) -> String {
    let (column, number) = (*["i", "l", "d", "x", "added"].choose(rng).unwrap(), rng.random_range(-8..20));
    match rng.random_range(0..13) {
        0 | 10 | 11 => format!("{column} {} {number}", ["<", "<=", "=", ">=", ">"].choose(rng).unwrap()),
        12 => format!("u < {} AND ts >= '1970-01-01 01:00:00'", u64::MAX - 3),
        1 => format!("{column} IS DISTINCT FROM {number}"),
        2 => format!("{} IS NULL", COLUMNS.choose(rng).unwrap()),
        3 => format!("{} IS NOT NULL", COLUMNS.choose(rng).unwrap()),
        4 => format!("s <> '{number}'"),
        5 => format!("coalesce(s, 'a long') LIKE 'a long%' OR s IN ('1', '{number}')"),
        6 => "extract(minute FROM ts) < 30".into(),
        7 => format!("id % 20 <> {number}"),
        8 => format!("length(s) > id % 4 OR {column} < {number}"),
        _ => format!("id % 3000 < {number}"),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn filters_inside_a_scan_keep_the_rows_that_they_would_above_it() {
    for seed in 0..rounds(6, 500) {
        let mut rng = StdRng::seed_from_u64(seed);
        let (db, stock) = (Database::in_memory().await.unwrap(), SessionContext::new());
        run(&db, TABLE).await;
        let input = [rows(&mut rng, 0, 8000), rows(&mut rng, 8000, 4100), rows(&mut rng, 12_100, 40)];
        for batch in &input {
            db.append("t", vec![batch.clone(); 3]).await.unwrap();
        }
        let stored = MemTable::try_new(input[0].schema(), vec![[&input[..]; 3].concat()]).unwrap();
        stock.register_table("input", Arc::new(stored)).unwrap();
        let deleted = if seed % 2 == 0 { "id % 7 = 3" } else { "false" };
        run(&db, &format!("ALTER TABLE t ADD COLUMN added INT DEFAULT 5; DELETE FROM t WHERE {deleted}")).await;
        stock.sql(&format!("CREATE VIEW t AS SELECT *, 5 AS added FROM input WHERE NOT ({deleted})")).await.unwrap();
        for _ in 0..25 {
            let filter = Vec::from_iter((0..rng.random_range(1..4)).map(|_| condition(&mut rng))).join(") AND (");
            let column = COLUMNS.choose(&mut rng).unwrap();
            let query = match rng.random_range(0..4) {
                0 => format!("SELECT count(*) FROM t WHERE ({filter})"),
                1 => format!("SELECT count(*) FROM (SELECT id FROM t WHERE ({filter}) LIMIT 9000)"),
                _ => format!(
                    "SELECT count({column}), max({column}), sum(id), min(s), sum(added) FROM t WHERE ({filter})"
                ),
            };
            let expected = joined(&stock.sql(&query).await.unwrap().collect().await.unwrap());
            assert_eq!(run(&db, &format!("{ONE_PARTITION}; {query}")).await, expected, "seed {seed}: {query}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn doubles_keep_their_rows_when_a_filter_drops_few() {
    let db = Database::in_memory().await.unwrap();
    let insert = "INSERT INTO t SELECT i, i, i, nullif(i, 50001) FROM generate_series(1, 99999) AS i";
    run(&db, &format!("CREATE TABLE t (i INT, x DOUBLE NOT NULL, y DOUBLE, z DOUBLE); {insert}")).await;
    let query = "SELECT count(*), sum(abs(x - i) + abs(y - i) + abs(z - i)), count(z) FROM t WHERE i % 50 <> 0";
    assert_eq!(run(&db, &format!("{ONE_PARTITION}; {query}")).await, ["98000 0.0 97999"]);
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn stalled_scans_hold_few_files_open() {
    use futures::TryStreamExt;
    let folder = tempfile::tempdir().unwrap();
    let (db, data) = (Database::open(folder.path()).await.unwrap(), folder.path().canonicalize().unwrap().join("data"));
    let rows = "SELECT i::DOUBLE AS x FROM generate_series(1, 100000) AS i";
    run(&db, &format!("{ONE_PARTITION}; CREATE TABLE t AS {rows}")).await;
    let mut scans = Vec::new();
    for _ in 0..150 {
        let mut scan = db.sql("SELECT x FROM t").await.unwrap().execute_stream().await.unwrap();
        scans.push((scan.try_next().await.unwrap().unwrap().num_rows(), scan));
    }
    let open = std::fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|entry| entry.path().read_link());
    assert!(open.filter(|path| path.starts_with(&data)).count() <= 64);
    for (first, rest) in scans {
        let rest: Vec<RecordBatch> = rest.try_collect().await.unwrap();
        assert_eq!(first + rest.iter().map(RecordBatch::num_rows).sum::<usize>(), 100_000);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_value_in_a_dictionary_does_not_fail_a_filter() {
    let db = Database::in_memory().await.unwrap();
    let insert = "INSERT INTO t SELECT CASE WHEN i % 100 = 0 THEN 'none' ELSE (i % 4)::TEXT END FROM generate_series(1, 99999) AS i";
    run(&db, &format!("CREATE TABLE t (s TEXT); {insert}")).await;
    let query = "SELECT count(*) FROM t WHERE s::INT + 1 = 2";
    assert_mentions(run(&db, &format!("{ONE_PARTITION}; EXPLAIN {query}")).await.join(""), "columns=[s], filter=");
    assert_mentions(error(&db, &format!("{ONE_PARTITION}; {query}")).await, "none");
    run(&db, "DELETE FROM t WHERE s = 'none'").await;
    assert_eq!(number(&db, &format!("{ONE_PARTITION}; {query}")).await, 25_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_are_unique_across_the_chunks_of_several_inputs() {
    let db = Database::builder().memory_limit(64 << 20).open(Location::Memory).await.unwrap();
    let insert = |second_start: i64| {
        format!(
            "INSERT INTO t SELECT * FROM generate_series(1, 200000) UNION ALL SELECT * FROM generate_series({second_start}, 300000)"
        )
    };
    run(&db, "CREATE TABLE t (k BIGINT PRIMARY KEY); CREATE VIEW v WITH (CONTINUOUS) AS SELECT count(*) FROM t").await;
    assert_mentions(error(&db, &insert(200_000)).await, "duplicate key (k) = (200000)");
    assert_eq!(number(&db, &insert(200_001)).await, 300_000);
    assert_eq!(number(&db, "SELECT * FROM v").await, 300_000);
    assert_sound(&db).await;
}
