//! Bytes written by earlier builds keep their meaning.

use std::path::{Path, PathBuf};

use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use runfold::Database;

use crate::aggregates::every_call;
use crate::support::{assert_sound, cells, close_with_checkpoint, copy_of, run};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(name)
}

/// A fixture is written once, and never again: every later build must agree with it.
fn is_adding(fixture: &Path) -> bool {
    std::env::var_os("RUNFOLD_ADD_FIXTURES").is_some() && !fixture.exists()
}

fn assert_pinned(name: &str, lines: &[String]) {
    let text = lines.join("\n") + "\n";
    if is_adding(&fixture(name)) {
        std::fs::write(fixture(name), &text).unwrap();
    }
    assert_eq!(text, std::fs::read_to_string(fixture(name)).unwrap());
}

const TABLE: &str = "CREATE TABLE t (g BIGINT NOT NULL, x BIGINT, y DOUBLE, time BIGINT DEFAULT 9, price DECIMAL(20, 2), at TIMESTAMPTZ, span INTERVAL)";
const ROWS: &str = "INSERT INTO t VALUES (1, 3, 0.1, 1, 1.25, '2024-11-03 05:20:00Z', '1 month'), (1, -7, -2.5, 2, 2.50, '2024-11-03 02:20:00Z', '2 days'),
    (1, 3, 1000, 2, NULL, NULL, '3 seconds'), (2, NULL, NULL, 0, 0.01, '2024-11-04 05:20:00Z', NULL)";

#[tokio::test(flavor = "multi_thread")]
async fn each_state_has_pinned_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let db = Database::open(folder.path()).await.unwrap();
    let mut calls = every_call();
    calls.extend([
        "avg(price)",
        "sum(span)",
        "sum(9223372036854775807)",
        "approx_distinct('text ' || g)",
        "approx_median(y)",
        "last(at, time)",
        "median(price)",
    ]);
    run(&db, &format!("{TABLE}; {ROWS}; CREATE TABLE many AS SELECT generate_series(1, 5000) AS i")).await;
    let mut queries: Vec<String> = calls.iter().map(|call| format!("SELECT {call} FROM t WHERE g = 1")).collect();
    queries.push("SELECT approx_distinct(i) FROM many".into());
    let (mut db, mut lines) = (db, Vec::new());
    // A checkpoint gives files to only so many small views.
    for some in queries.chunks(24) {
        for (at, query) in some.iter().enumerate() {
            run(&db, &format!("CREATE OR REPLACE VIEW v{at} WITH (CONTINUOUS) AS {query}")).await;
        }
        close_with_checkpoint(db).await;
        db = Database::open(folder.path()).await.unwrap();
        for (at, query) in some.iter().enumerate() {
            let file = run(&db, &format!("SELECT files FROM system.runs WHERE view_name = 'v{at}'")).await.remove(0);
            let state = ParquetRecordBatchReader::try_new(std::fs::File::open(folder.path().join(file)).unwrap(), 1)
                .unwrap()
                .next()
                .unwrap()
                .unwrap();
            let shown = |value: String| {
                if value.len() > 200 {
                    format!("{} hex digits, CRC-32 {:08x}", value.len(), crc32fast::hash(value.as_bytes()))
                } else {
                    value
                }
            };
            let columns = state
                .schema_ref()
                .fields()
                .iter()
                .zip(cells(std::slice::from_ref(&state)).remove(0))
                .map(|(field, value)| format!("{} {}", field.data_type(), shown(value)));
            lines.push(format!("{query}\n    {}", columns.collect::<Vec<_>>().join(" | ")));
        }
    }
    assert_pinned("states.txt", &lines);
}

/// Keys, partitions, a sort key, dead rows, revisions, history, retention, an altered table, statistics, and each kind of view.
const CHANGED: &str = "SET TIME ZONE 'UTC';
    CREATE TABLE devices AS SELECT i AS device, 'site ' || (i % 2) AS site FROM generate_series(0, 9) AS i;
    CREATE TABLE readings (ts TIMESTAMP, device BIGINT, value INT, gone TEXT, PRIMARY KEY (ts, device)) DISTRIBUTED BY (device)
        PARTITION BY RANGE (ts) (EVERY (INTERVAL '1 day')) ORDER BY (device) WITH (segments = 2, retention = '100 years');
    CREATE VIEW hourly WITH (CONTINUOUS) AS
        SELECT time_bucket('1 hour', ts) AS hour, device, count(*) AS n, max(value) AS top FROM readings GROUP BY 1, 2;
    CREATE VIEW by_device WITH (CONTINUOUS) AS SELECT device, sum(n) AS n, max(top) AS top FROM hourly GROUP BY 1;
    CREATE VIEW by_site WITH (CONTINUOUS) AS SELECT site, sum(value) FROM readings JOIN devices USING (device) GROUP BY 1;
    CREATE VIEW arrivals WITH (CONTINUOUS, APPEND_ONLY) AS SELECT count(*) FROM readings;
    CREATE VIEW recent WITH (CONTINUOUS, retention = '2 days') AS SELECT time_bucket('1 day', ts) AS day, count(*) FROM readings GROUP BY 1;
    INSERT INTO readings SELECT to_timestamp(1767225600 + 21600 * (i / 3))::TIMESTAMP, i % 3, i, 'x' FROM generate_series(0, 35) AS i;
    VACUUM FULL readings; ANALYZE readings;
    ALTER TABLE readings DROP PARTITIONS BEFORE '2026-01-02';
    ALTER TABLE readings DROP COLUMN gone, ADD COLUMN note TEXT DEFAULT 'early';
    DELETE FROM readings WHERE value = 33;
    INSERT INTO readings VALUES ('2026-01-03', 1, -5, 'again') ON CONFLICT DO UPDATE SET value = excluded.value, note = excluded.note";

/// Each type, with dictionaries, deltas and NULLs in one file.
const TYPED: &str = "CREATE TABLE typed AS SELECT i, nullif(i % 7, 0)::INT AS small, i * 999983 % 1000003 / 8.0 AS x, (i % 3)::REAL AS r,
    'tag ' || (i % 4) AS tag, md5(i::TEXT) AS digest, (i / 4.0)::DECIMAL(12, 2) AS price, i % 2 = 0 AS even, DATE '2026-01-01' + i::INT AS day,
    TIME '10:00:00' AS noon, X'00ff' AS raw, [i, NULL] AS list, {a: i} AS record FROM generate_series(1, 600) AS i";

const DROPS: &str = "/tmp/runfold-drops";

/// The clock that the stored database's retentions see.
fn then() -> std::time::SystemTime {
    chrono::DateTime::parse_from_rfc3339("2026-01-04T12:00:00Z").unwrap().into()
}

/// Leaves parts and runs in files and in the log, under a manifest.
async fn write_database(folder: &Path) {
    let db = Database::builder().clock(then).open(folder).await.unwrap();
    run(&db, &format!("{TABLE} DISTRIBUTED BY (g) WITH (segments = 3)")).await;
    run(
        &db,
        &format!("CREATE VIEW everything WITH (CONTINUOUS) AS SELECT g, {} FROM t GROUP BY g", every_call().join(", ")),
    )
    .await;
    run(&db, "SET TIME ZONE 'America/New_York'; CREATE VIEW daily WITH (CONTINUOUS) AS SELECT date_trunc('day', at) AS day, avg(price), sum(span) FROM t GROUP BY 1").await;
    run(&db, &format!("CREATE VIEW plain AS SELECT day FROM daily WHERE avg > 1; {ROWS}")).await;
    db.append("t", Vec::new()).sequence("producer", 7).await.unwrap();
    run(&db, CHANGED).await;
    run(&db, TYPED).await;
    std::fs::create_dir_all(DROPS).unwrap();
    std::fs::write(format!("{DROPS}/good.csv"), "zip,n\n12345,1.5\n").unwrap();
    std::fs::write(format!("{DROPS}/torn.csv"), "zip,n\n1\n").unwrap();
    db.ingest("loaded", &[DROPS]).await.unwrap_err();
    std::fs::remove_dir_all(DROPS).unwrap();
    close_with_checkpoint(db).await;
    let db = Database::builder().clock(then).open(folder).await.unwrap();
    run(
        &db,
        "UPDATE readings SET value = 0 WHERE device = 2; INSERT INTO readings VALUES ('2026-01-03', 9, 1, 'late')",
    )
    .await;
    run(&db, "INSERT INTO t (g, x, y, price, at) VALUES (2, 5, 2.5, 7.77, '2024-11-04 12:00:00Z'), (3, 1, 1, 1, NULL)")
        .await;
    db.close().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_stored_database_opens_whole() {
    if is_adding(&fixture("format-1")) {
        write_database(&fixture("format-1")).await;
    }
    let copy = copy_of(&fixture("format-1"));
    let db = Database::builder().clock(then).open(copy.path()).await.unwrap();
    let mut lines = Vec::new();
    for query in [
        "SELECT * FROM t ORDER BY g, time, x",
        "SELECT * FROM everything ORDER BY g",
        "SELECT * FROM daily ORDER BY day",
        "SELECT * FROM plain ORDER BY day",
        "SELECT x FROM t WHERE g = 3",
        "SELECT * FROM readings ORDER BY 1, 2",
        "SELECT * FROM hourly ORDER BY 1, 2",
        "SELECT * FROM by_device ORDER BY 1",
        "SELECT * FROM by_site ORDER BY 1",
        "SELECT * FROM arrivals",
        "SELECT * FROM recent ORDER BY 1",
        "SELECT * FROM typed WHERE i % 97 = 0 OR i % 91 = 0 ORDER BY i",
        "SELECT * FROM loaded",
        "SELECT table_name, path, bytes, row_count, error IS NULL FROM system.files",
        "SELECT name, row_count, primary_key, sort_key, partitioned_by, expired_before, retention, analyzed FROM system.tables",
        "SELECT name, append_only, has_history, retention, horizon, time_zone FROM system.views",
    ] {
        lines.push(format!("-- {query}"));
        lines.extend(run(&db, query).await);
    }
    assert_pinned("format-1.txt", &lines);
    let rows = crate::support::batches(&db, "SELECT * FROM t").await;
    assert_eq!(db.append("t", rows.clone()).sequence("producer", 7).await.unwrap(), 0);
    assert_eq!(db.append("t", rows).sequence("producer", 8).await.unwrap(), 6);
    assert_sound(&db).await;
}
