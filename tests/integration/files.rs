//! Loading Parquet files.

use runfold::Database;

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn views_over_flights_give_the_published_figures() {
    let db = Database::in_memory().await.unwrap();
    let by_origin = "SELECT origin, count(*), count(dep_delay), sum(dep_delay), max(arr_delay), count(DISTINCT tailnum) FROM flights GROUP BY origin";
    run(&db, &format!("CREATE TABLE flights DISTRIBUTED BY (carrier) AS SELECT * FROM '{FLIGHTS}' LIMIT 0; CREATE VIEW by_origin WITH (CONTINUOUS) AS {by_origin}")).await;
    assert_eq!(number(&db, &format!("COPY flights FROM '{FLIGHTS}'")).await, 336_776);
    let expected = [
        "EWR 120835 117596 1776635 1109 3040",
        "JFK 111279 109416 1325264 1272 1957",
        "LGA 104662 101509 1050301 915 2944",
    ];
    assert_eq!(run(&db, "SELECT * FROM by_origin ORDER BY origin").await, expected);
    run(&db, "CREATE VIEW daily WITH (CONTINUOUS) AS SELECT scheduled::DATE AS day, carrier, avg(dep_delay) FROM flights GROUP BY 1, 2").await;
    assert_eq!(number(&db, "SELECT count(*) FROM daily").await, 5432);
}

#[tokio::test(flavor = "multi_thread")]
async fn copy_takes_files_folders_and_globs_and_loads_all_or_nothing() {
    let (db, folder) = (Database::in_memory().await.unwrap(), tempfile::tempdir().unwrap());
    let root = folder.path().join("my [drops]");
    let root = root.to_str().unwrap();
    let staging = folder.path().join("staging.parquet");
    for (name, query) in [
        ("a.parquet", "SELECT 1 AS id, 'x' AS name"),
        ("deep/b.parquet", "SELECT 'y' AS \"Name\", 2 AS \"ID\""),
        ("deep/none.parquet", "SELECT 3 AS id WHERE false"),
        ("_tmp/c.parquet", "SELECT 4 AS id"),
    ] {
        run(&db, &format!("COPY ({query}) TO '{}'", staging.display())).await;
        std::fs::create_dir_all(std::path::Path::new(root).join(name).parent().unwrap()).unwrap();
        std::fs::rename(&staging, format!("{root}/{name}")).unwrap();
    }
    std::fs::write(format!("{root}/_SUCCESS"), "").unwrap();
    run(&db, "CREATE TABLE t (id INT, name TEXT, source TEXT DEFAULT 'file')").await;
    assert_eq!(number(&db, &format!("COPY t FROM '{root}'")).await, 2);
    assert_eq!(
        number(&db, &format!("COPY t FROM '{}/*/deep/*.parquet' (FORMAT parquet)", folder.path().display())).await,
        1
    );
    assert_eq!(run(&db, "SELECT * FROM t ORDER BY id").await, ["1 x file", "2 y file", "2 y file"]);

    std::fs::write(format!("{root}/z.parquet"), "id,name\n5,z\n").unwrap();
    assert_mentions(error(&db, &format!("COPY t FROM '{root}'")).await, "z.parquet: it is not a Parquet file");
    assert_mentions(error(&db, &format!("COPY t FROM '{root}/absent.parquet'")).await, "no data file");
    assert_mentions(error(&db, &format!("COPY t FROM '{FLIGHTS}'")).await, "no column named scheduled");
    assert_eq!(
        run(
            &db,
            "SELECT table_name, (SELECT count(*) FROM t) FROM information_schema.tables WHERE table_schema = 'public'"
        )
        .await,
        ["t 3"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn partition_folders_give_their_columns() {
    let (db, folder) = (Database::in_memory().await.unwrap(), tempfile::tempdir().unwrap());
    let root = folder.path().join("run=7");
    for (partition, id) in
        [("day=2026-01-01/city=New%20York", 1), ("day=2026-01-02/city=__HIVE_DEFAULT_PARTITION__", 2)]
    {
        std::fs::create_dir_all(root.join(partition)).unwrap();
        run(&db, &format!("COPY (SELECT {id} AS id) TO '{}/staged.parquet'", root.display())).await;
        std::fs::rename(root.join("staged.parquet"), root.join(partition).join("part-0.parquet")).unwrap();
    }
    let root = root.to_str().unwrap();
    run(
        &db,
        &format!("CREATE TABLE t (id INT, day DATE, city TEXT); COPY t FROM '{root}'; CREATE TABLE narrow (id INT)"),
    )
    .await;
    assert_eq!(run(&db, "SELECT * FROM t ORDER BY id").await, ["1 2026-01-01 New York", "2 2026-01-02 NULL"]);
    assert_mentions(error(&db, &format!("COPY narrow FROM '{root}'")).await, "no column named day, city");
    assert_eq!(db.ingest("made", &[format!("{root}/*/*/*.parquet")]).await.unwrap(), 2);
    assert_eq!(run(&db, "SELECT id, run + 1, day + 1, city FROM made ORDER BY id").await[0], "1 8 2026-01-02 New York");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_that_would_lose_something_is_named_with_its_row() {
    let (db, folder) = (Database::in_memory().await.unwrap(), tempfile::tempdir().unwrap());
    let file = folder.path().join("a.parquet").display().to_string();
    for (column, value, shown) in [
        ("SMALLINT", "70000", "70000"),
        ("INT", "1.5", "1.5"),
        ("DOUBLE", "9007199254740993", "9007199254740993"),
        ("DECIMAL(8, 2)", "'1.239'::DECIMAL(8, 3)", "1.239"),
        ("DATE", "'2026-01-01 10:00:00'", "10:00:00"),
    ] {
        let rows =
            format!("SELECT CASE WHEN i = 9001 THEN {value} END AS x FROM generate_series(1, 20000) AS i ORDER BY i");
        run(&db, &format!("CREATE OR REPLACE TABLE t (x {column}); COPY ({rows}) TO '{file}'")).await;
        let refusal = error(&db, &format!("COPY t FROM '{file}'")).await;
        assert_mentions(&refusal, "a.parquet: row 9001: column x");
        assert_mentions(&refusal, shown);
        assert_eq!(number(&db, "SELECT count(*) FROM t").await, 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn arrow_files_and_streams_load_unless_they_are_cut_off() {
    use runfold::arrow::ipc::writer::{FileWriter, StreamWriter};
    let (db, folder) = (Database::in_memory().await.unwrap(), tempfile::tempdir().unwrap());
    let rows = batches(&db, "SELECT 1 AS id, arrow_cast('a', 'Dictionary(Int8, Utf8)') AS tag, [1, 2] AS list")
        .await
        .remove(0);
    let (mut file, mut stream) = (
        FileWriter::try_new(Vec::new(), &rows.schema()).unwrap(),
        StreamWriter::try_new(Vec::new(), &rows.schema()).unwrap(),
    );
    file.write(&rows).and(stream.write(&rows)).unwrap();
    let (file, stream) = (file.into_inner().unwrap(), stream.into_inner().unwrap());
    std::fs::write(folder.path().join("a.feather"), &file).unwrap();
    std::fs::write(folder.path().join("b.arrows"), stream).unwrap();
    std::fs::write(folder.path().join("c.arrow"), &file[..file.len() - 4]).unwrap();
    assert_mentions(
        db.ingest("t", &[folder.path().to_str().unwrap()]).await.unwrap_err(),
        "c.arrow: the Arrow data is cut off",
    );
    assert_eq!(run(&db, "SELECT * FROM t").await, ["1 a [1, 2]"; 2]);
}

#[test]
fn parquet_from_other_tools_loads() {
    pytest("test_parquet.py", &[("RUNFOLD", env!("CARGO_BIN_EXE_runfold"))]);
}
