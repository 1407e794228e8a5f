//! Damaged, missing and foreign files.

use std::path::Path;

use runfold::{Database, ErrorKind, Result};

use crate::support::*;

async fn contents(folder: &Path) -> Result<Vec<String>> {
    let db = Database::open(folder).await?;
    let mut lines = joined(&try_batches(&db, "SELECT count(*), sum(batch), sum(length(note)) FROM t").await?);
    lines.extend(joined(&try_batches(&db, "SELECT sum(n), sum(sum), sum(length(note)) FROM v").await?));
    db.check().await?.problems.into_iter().next().map_or(Ok(lines), Err)
}

#[tokio::test(flavor = "multi_thread")]
async fn damage_to_any_file_is_an_error_that_names_it() {
    let folder = tempfile::tempdir().unwrap();
    let db = Database::open(folder.path()).await.unwrap();
    run(&db, &format!("{LEDGER}; {}", large_insert(1))).await;
    close_with_checkpoint(db).await;
    let db = Database::open(folder.path()).await.unwrap();
    run(&db, &format!("{}; {}", small_insert(2), small_insert(3))).await;
    db.close().await.unwrap();
    let files = files_in(folder.path());
    assert_eq!(files.len(), 6, "{files:?}");
    for file in files {
        let (name, bytes) = (file.strip_prefix(folder.path()).unwrap(), std::fs::read(&file).unwrap());
        // The log's last record only marks the clean close.
        let length = if name.starts_with("log") { bytes.len() - 89 } else { bytes.len() };
        let flip = |at: usize| Some([&bytes[..at], &[bytes[at] ^ 0x40], &bytes[at + 1..]].concat());
        let mut versions: Vec<Option<Vec<u8>>> = (0..8).map(|step| flip(step * (length - 1) / 7)).collect();
        let with_end = |byte: u8| Some([&bytes[..length / 2], &vec![byte; bytes.len() - length / 2]].concat());
        versions.extend([Some(bytes[..length / 2].to_vec()), with_end(0), with_end(0xaa)]);
        versions.extend((name.starts_with("log") || name.starts_with("data")).then_some(None));
        for version in versions {
            let copy = copy_of(folder.path());
            version
                .map_or_else(
                    || std::fs::remove_file(copy.path().join(name)),
                    |bytes| std::fs::write(copy.path().join(name), bytes),
                )
                .unwrap();
            let error = contents(copy.path()).await.expect_err(&name.to_string_lossy());
            assert_eq!(error.kind(), ErrorKind::Damaged, "{error}");
            assert_mentions(error, name.to_str().unwrap());
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_notices_damage_anywhere_in_a_long_column() {
    let (folder, query) = (tempfile::tempdir().unwrap(), "SELECT count(*), sum(x), sum(i) FROM t WHERE i <> 0");
    let db = Database::open(folder.path()).await.unwrap();
    let rows = "SELECT i::DOUBLE AS x, i * i * i % 1000000007 AS i FROM generate_series(1, 120000) AS i";
    run(&db, &format!("SET datafusion.execution.target_partitions = 1; CREATE TABLE t AS {rows}")).await;
    assert_eq!(run(&db, query).await, run(&db, &query.replace("FROM t", &format!("FROM ({rows})"))).await);
    let [file] = &files_in(&folder.path().join("data"))[..] else { panic!("expected one file") };
    let bytes = std::fs::read(file).unwrap();
    // The database stays open, so the footer has been read already.
    for at in (0..bytes.len() * 9 / 10).step_by(60_000) {
        let flipped = [&bytes[..at], &[bytes[at] ^ 1], &bytes[at + 1..]].concat();
        for version in [&flipped[..], &bytes[..at]] {
            std::fs::write(file, version).unwrap();
            let error = error(&db, query).await;
            assert_eq!(error.kind(), ErrorKind::Damaged, "at {at}: {error}");
            assert_mentions(error, file.file_name().unwrap().to_str().unwrap());
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_torn_last_record_is_dropped() {
    let folder = tempfile::tempdir().unwrap();
    let db = Database::open(folder.path()).await.unwrap();
    run(&db, &format!("{LEDGER}; {}", small_insert(1))).await;
    let log = files_in(&folder.path().join("log")).remove(0);
    let whole = std::fs::read(&log).unwrap().len();
    run(&db, &small_insert(2)).await;
    drop(db);
    let bytes = std::fs::read(&log).unwrap();
    let with_hole = [&bytes[..whole + 100], &[0; 512], &bytes[whole + 612..]].concat();
    for torn in [&bytes[..whole + 1], &bytes[..whole + 40], &bytes[..bytes.len() - 1], &with_hole] {
        let copy = copy_of(folder.path());
        std::fs::write(copy.path().join(log.strip_prefix(folder.path()).unwrap()), torn).unwrap();
        run(&Database::open(copy.path()).await.unwrap(), &small_insert(10)).await;
        assert_eq!(contents(copy.path()).await.unwrap(), ["6 33 4", "6 33 2"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn orphans_are_swept_and_other_peoples_files_are_not() {
    let folder = tempfile::tempdir().unwrap();
    Database::open(folder.path()).await.unwrap().close().await.unwrap();
    let orphans =
        ["data/0123456789abcdef0123456789abcdef.parquet", "data/0123456789abcdef0123456789abcde0.parquet.unfinished"];
    let foreign = ["notes.txt", "data/mine.parquet", "log/1.log", "manifest/draft.unfinished"];
    orphans.iter().chain(&foreign).for_each(|name| std::fs::write(folder.path().join(name), "x").unwrap());
    close_with_checkpoint(Database::open(folder.path()).await.unwrap()).await;
    assert!(
        orphans.iter().all(|name| !folder.path().join(name).exists())
            && foreign.iter().all(|name| folder.path().join(name).exists())
    );
}

#[tokio::test]
async fn only_empty_folders_and_known_formats_are_opened() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("thesis.tex"), "x").unwrap();
    assert_mentions(Database::open(folder.path()).await.unwrap_err(), "not a Runfold database");
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
    std::fs::write(folder.path().join("RUNFOLD"), "Runfold database, format 2\n").unwrap();
    assert_mentions(Database::open(folder.path()).await.unwrap_err(), "storage format 2");
}

#[tokio::test(flavor = "multi_thread")]
async fn check_notices_a_view_that_differs_from_its_table() {
    use runfold::arrow::datatypes::DataType::Int64;
    use runfold::datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
    // A function that claims to be immutable, and changes between two opens.
    let constant = |value: i64| {
        create_udf(
            "fickle",
            vec![Int64],
            Int64,
            Volatility::Immutable,
            std::sync::Arc::new(move |_| Ok(ColumnarValue::Scalar(value.into()))),
        )
    };
    let folder = tempfile::tempdir().unwrap();
    let db = Database::builder().function(constant(1)).open(folder.path()).await.unwrap();
    run(&db, "CREATE TABLE t AS SELECT 1 AS x; CREATE VIEW v WITH (CONTINUOUS) AS SELECT sum(fickle(x)) FROM t").await;
    drop(db);
    let db = Database::builder().function(constant(2)).open(folder.path()).await.unwrap();
    assert_mentions(
        &db.check().await.unwrap().problems[0],
        "view v: it differs from its table: it has '1' where the table gives '2'",
    );
}
