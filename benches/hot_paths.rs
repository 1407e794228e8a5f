//! Criterion benchmarks of the paths that every insert, load and query takes. They use a database in
//! memory, so that they time Runfold and not the disk.

mod fleet;

use std::time::Duration;

use criterion::{BatchSize, Criterion, Throughput};
use runfold::{Database, Result, Session};
use tokio::runtime::Runtime;

const ROWS: u64 = 600_000;

async fn run(session: &Session, sql: &str) -> Result<()> {
    Ok(session.sql(sql).await?.collect().await.map(drop)?)
}

async fn empty(clauses: &str) -> Result<Database> {
    let db = Database::in_memory().await?;
    db.sql(&format!("CREATE TABLE t ({}) {clauses}; {}", fleet::COLUMNS, fleet::VIEWS)).await.map(|_| db)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (runtime, scratch) = (Runtime::new()?, tempfile::tempdir()?);
    let file = |extension: &str| scratch.path().join(format!("readings.{extension}"));
    let copy = |extension: &str| format!("COPY t FROM '{}'", file(extension).display());
    let criterion =
        Criterion::default().warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2));
    let mut criterion = criterion.sample_size(10).configure_from_args();

    let mut loads = criterion.benchmark_group("load");
    loads.throughput(Throughput::Elements(ROWS));
    for extension in ["parquet", "csv", "json"] {
        runtime.block_on(fleet::write_readings(&file(extension), ROWS, 60))?;
        let load = |db: Result<Database>| runtime.block_on(async { db?.sql(&copy(extension)).await });
        load(runtime.block_on(empty("")))?;
        loads.bench_function(extension, |bench| {
            bench.iter_batched(|| runtime.block_on(empty("")), load, BatchSize::PerIteration)
        });
    }
    loads.finish();

    let mut statement = |name: &str, session: &Session, sql: &str| {
        runtime.block_on(run(session, sql))?;
        criterion.bench_function(name, |bench| bench.iter(|| runtime.block_on(run(session, sql))));
        Ok::<_, runfold::Error>(())
    };
    let (insert, db) = (fleet::readings(0, 1, 20.0, 0.5), runtime.block_on(empty(""))?);
    statement("insert 100 rows", &runtime.block_on(empty(""))?.session(), &insert)?;
    statement(
        "insert 100 rows into 8 segments",
        &runtime.block_on(empty("DISTRIBUTED BY (device_id)"))?.session(),
        &insert,
    )?;

    // Compaction can't touch a transaction's own runs.
    let (merged, unmerged) = (db.session(), db.session());
    runtime.block_on(run(&merged, &format!("{}; VACUUM", copy("parquet"))))?;
    runtime.block_on(run(&unmerged, "BEGIN"))?;
    (0..200).try_for_each(|round| runtime.block_on(run(&unmerged, &fleet::readings(round, round % 100, 20.0, 0.5))))?;
    for (name, sql) in [
        ("point", "SELECT * FROM by_device WHERE device_id = 7"),
        ("top 10", "SELECT * FROM by_device ORDER BY max DESC LIMIT 10"),
    ] {
        statement(&format!("{name} of one run"), &merged, sql)?;
        statement(&format!("{name} of 200 unmerged runs"), &unmerged, sql)?;
    }
    statement("scan", &merged, "SELECT count(*), max(cpu), sum(user_id) FROM t WHERE bytes > 100")?;
    statement("rebuild", &merged, "REBUILD VIEW hourly")?;
    criterion.final_summary();
    Ok(())
}
