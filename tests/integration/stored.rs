//! Bytes written by earlier builds keep their meaning.

use std::path::{Path, PathBuf};

use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use runfold::Database;

use crate::aggregates::every_call;
use crate::support::{assert_sound, cells, close_with_checkpoint, copy_of, run};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(name)
}

fn regenerating() -> bool {
    std::env::var_os("RUNFOLD_REGENERATE").is_some()
}

fn assert_pinned(name: &str, lines: &[String]) {
    let text = lines.join("\n") + "\n";
    if regenerating() {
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

/// Leaves parts and runs in files and in the log, under a manifest.
async fn write_database(folder: &Path) {
    let _ = std::fs::remove_dir_all(folder);
    let db = Database::open(folder).await.unwrap();
    run(&db, &format!("{TABLE} DISTRIBUTED BY (g) WITH (segments = 3)")).await;
    run(
        &db,
        &format!("CREATE VIEW everything WITH (CONTINUOUS) AS SELECT g, {} FROM t GROUP BY g", every_call().join(", ")),
    )
    .await;
    run(&db, "SET TIME ZONE 'America/New_York'; CREATE VIEW daily WITH (CONTINUOUS) AS SELECT date_trunc('day', at) AS day, avg(price), sum(span) FROM t GROUP BY 1").await;
    run(&db, &format!("CREATE VIEW plain AS SELECT day FROM daily WHERE avg > 1; {ROWS}")).await;
    db.append("t", Vec::new()).sequence("producer", 7).await.unwrap();
    close_with_checkpoint(db).await;
    let db = Database::open(folder).await.unwrap();
    run(&db, "INSERT INTO t (g, x, y, price, at) VALUES (2, 5, 2.5, 7.77, '2024-11-04 12:00:00Z'), (3, 1, 1, 1, NULL)")
        .await;
    db.close().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_stored_database_opens_whole() {
    if regenerating() {
        write_database(&fixture("format-1")).await;
    }
    let copy = copy_of(&fixture("format-1"));
    let db = Database::open(copy.path()).await.unwrap();
    let mut lines = Vec::new();
    for query in [
        "SELECT * FROM t ORDER BY g, time, x",
        "SELECT * FROM everything ORDER BY g",
        "SELECT * FROM daily ORDER BY day",
        "SELECT * FROM plain ORDER BY day",
        "SELECT x FROM t WHERE g = 3",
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
