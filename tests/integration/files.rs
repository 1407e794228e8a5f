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
    assert_mentions(error(&db, &format!("COPY t FROM '{root}/absent.parquet'")).await, "no Parquet file");
    assert_mentions(error(&db, &format!("COPY t FROM '{FLIGHTS}'")).await, "no column named scheduled");
    assert!(db.ingest("made", &[root]).await.is_err());
    assert_eq!(
        run(
            &db,
            "SELECT table_name, (SELECT count(*) FROM t) FROM information_schema.tables WHERE table_schema = 'public'"
        )
        .await,
        ["t 3"]
    );
}
