//! What upserts, deletes, primary keys and partitions cost, with the `fleet` views. Every commit is fsynced.
//!
//! `cargo bench --bench changes` prints a table, and fails if a goal is missed.

use std::path::Path;
use std::time::Instant;

use runfold::{Database, Result};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const DEVICES: u64 = 10_000;
const ROUNDS: u64 = 60;
const KEY: &str = ", PRIMARY KEY (ts, device_id))";
const BY_DAY: &str = ") PARTITION BY RANGE (ts) (EVERY (INTERVAL '1 day'))";
const UPSERT: &str = "ON CONFLICT DO UPDATE SET temp = excluded.temp, cpu = excluded.cpu, bytes = excluded.bytes";
const VIEWS: &str = "
    CREATE VIEW by_region WITH (CONTINUOUS) AS SELECT region, count(*) AS n, avg(temp), sum(bytes) FROM t GROUP BY region;
    CREATE VIEW by_device WITH (CONTINUOUS) AS
        SELECT device_id, count(*) AS n, min(temp), max(temp), last(temp, ts) FROM t GROUP BY device_id;
    CREATE VIEW hourly WITH (CONTINUOUS) AS
        SELECT date_trunc('hour', ts) AS bucket, device_id, count(*) AS n, avg(temp), max(cpu), sum(bytes) FROM t GROUP BY 1, 2";

/// Writes `rows` readings, one from each device every `seconds`.
async fn write_readings(file: &Path, rows: u64, seconds: u64) -> Result<()> {
    let noise = |salt: u64, modulus: u64| format!("(i * {salt} % 2147483647 * 48271 % 2147483647 % {modulus})");
    let sql = format!(
        "SET datafusion.execution.target_partitions = 1;
        COPY (SELECT to_timestamp_micros((1767225600 + i / {DEVICES} * {seconds}) * 1000000)::TIMESTAMP AS ts, (i % {DEVICES})::INT AS device_id,
            'region-' || (i % 20) AS region, {} AS user_id, 15 + {} / 100.0 AS temp, {} / 1e6 AS cpu, {} AS bytes
        FROM generate_series(0, {}) AS i) TO '{}'",
        noise(16807, 2_000_000),
        noise(69621, 1000),
        noise(39373, 1_000_000),
        noise(40692, 65_536),
        rows - 1,
        file.display()
    );
    Database::in_memory().await?.sql(&sql).await.map(drop)
}

async fn milliseconds(db: &Database, sql: &str) -> Result<f64> {
    let started = Instant::now();
    db.sql(sql).await?.collect().await?;
    Ok(started.elapsed().as_secs_f64() * 1000.0)
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// A new database with the file loaded, and how long the load took. `ending` closes the column list.
async fn loaded(folder: &Path, file: &Path, ending: &str) -> Result<(Database, f64)> {
    let _ = std::fs::remove_dir_all(folder);
    let db = Database::open(folder).await?;
    let columns = "ts TIMESTAMP, device_id INT, region TEXT, user_id BIGINT, temp DOUBLE, cpu DOUBLE, bytes BIGINT";
    db.sql(&format!("CREATE TABLE t ({columns}{ending}; {VIEWS}")).await?;
    let load = milliseconds(&db, &format!("COPY t FROM '{}'", file.display())).await?;
    Ok((db, load))
}

/// A reading from each of 100 devices, `second` seconds after the start.
fn readings(second: u64, round: u64, temp: f64, cpu: f64) -> String {
    let row =
        |device: u64| format!("('{}', {device}, 'region-{}', 1, {temp}, {cpu}, {round})", time(second), device % 20);
    format!("INSERT INTO t VALUES {}", (100 * round..100 * round + 100).map(row).collect::<Vec<_>>().join(", "))
}

fn time(second: u64) -> chrono::NaiveDateTime {
    chrono::DateTime::from_timestamp(1_767_225_600 + second as i64, 0).unwrap_or_default().naive_utc()
}

/// Medians for: an insert; an upsert and a delete that recompute nothing; the same two when they do.
async fn small_changes(db: &Database, rows: u64) -> Result<[f64; 5]> {
    let (mut times, last): ([Vec<f64>; 5], _) = (Default::default(), (rows / DEVICES - 1) * 60);
    // Between each device's last two readings, and holding none of its extremes. They go to files, as the loaded rows have.
    for round in 0..ROUNDS {
        times[0].push(milliseconds(db, &readings(last - 30, round, 20.0, 0.0)).await?);
    }
    db.sql("VACUUM").await?;
    let delete = |second: u64, round: u64| {
        format!(
            "DELETE FROM t WHERE ts = '{}' AND device_id BETWEEN {} AND {}",
            time(second),
            100 * round,
            100 * round + 99
        )
    };
    for round in 0..ROUNDS {
        if round % 2 == 0 {
            times[1].push(milliseconds(db, &format!("{} {UPSERT}", readings(last - 30, round, 20.5, 0.0))).await?);
        } else {
            times[2].push(milliseconds(db, &delete(last - 30, round)).await?);
        }
    }
    // A device's newest reading is its `last`, which by_device must then find again in the whole table.
    for round in 0..5 {
        times[3].push(milliseconds(db, &format!("{} {UPSERT}", readings(last, 2 * round, 14.0, 0.0))).await?);
        times[4].push(milliseconds(db, &delete(last, 2 * round + 1)).await?);
    }
    assert!(db.check().await?.problems.is_empty(), "a view differs from its table");
    Ok(times.map(median))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let (folder, file, mut missed) = (scratch.path().join("db"), scratch.path().join("readings.parquet"), Vec::new());
    let mut report = |what: &str, first: f64, second: f64, goal: Option<f64>| {
        println!("| {what} | {first:.2} | {second:.2} | {:.2} |", second / first);
        missed.extend(goal.filter(|goal| second / first > *goal).map(|_| what.to_owned()));
    };
    let (mut changes, mut loads) = (Vec::new(), Vec::new());
    for rows in [2_000_000, 20_000_000] {
        write_readings(&file, rows, 60).await?;
        let (mut plain, mut keyed) = (Vec::new(), Vec::new());
        for round in 0..3 {
            let (db, load) = loaded(&folder, &file, ")").await?;
            plain.push(load);
            db.close().await?;
            let (db, load) = loaded(&folder, &file, KEY).await?;
            keyed.push(load);
            if round == 2 {
                changes.push(small_changes(&db, rows).await?);
            }
            db.close().await?;
        }
        loads.push((rows, median(plain), median(keyed)));
    }
    println!("| 100 rows, ms | 2 million rows | 20 million rows | ratio |\n|---|---|---|---|");
    let kinds = [
        ("insert", None),
        ("upsert", Some(2.0)),
        ("delete", Some(2.0)),
        ("upsert, recomputing", None),
        ("delete, recomputing", None),
    ];
    kinds.into_iter().enumerate().for_each(|(at, (what, goal))| report(what, changes[0][at], changes[1][at], goal));
    println!("\n| Load, ms | no key | primary key | ratio |\n|---|---|---|---|");
    loads.into_iter().for_each(|(rows, plain, keyed)| {
        report(&format!("{} million rows", rows / 1_000_000), plain, keyed, Some(2.0))
    });

    let (mut points, mut drops) = (Vec::new(), Vec::new());
    // Each partition has 40,000 rows.
    for days in [1, 365] {
        write_readings(&file, days * 4 * DEVICES, 21_600).await?;
        let (mut times, db) = (Vec::new(), loaded(&folder, &file, BY_DAY).await?.0);
        db.sql("VACUUM").await?;
        for device in 0..2000 {
            times.push(milliseconds(&db, &format!("SELECT * FROM by_device WHERE device_id = {device}")).await?);
        }
        points.push(median(times));
        drops.push(milliseconds(&db, "ALTER TABLE t DROP PARTITIONS BEFORE '2026-01-02'").await?);
        db.close().await?;
    }
    println!("\n| ms | 1 partition | 365 partitions | ratio |\n|---|---|---|---|");
    report("point query on by_device", points[0], points[1], Some(1.15));
    report("dropping one partition", drops[0], drops[1], None);
    if missed.is_empty() { Ok(()) } else { Err(format!("goals missed: {}", missed.join("; ")).into()) }
}
