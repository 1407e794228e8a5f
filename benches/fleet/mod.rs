//! The `fleet` table and views, and what the benchmarks that use them share.

// Each benchmark uses a part of this.
#![allow(dead_code)]

use std::path::Path;
use std::time::Instant;

use runfold::{Database, Result};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

pub const DEVICES: u64 = 10_000;
pub const COLUMNS: &str =
    "ts TIMESTAMP, device_id INT, region TEXT, user_id BIGINT, temp DOUBLE, cpu DOUBLE, bytes BIGINT";
pub const VIEWS: &str = "
    CREATE VIEW by_region WITH (CONTINUOUS) AS SELECT region, count(*) AS n, avg(temp), sum(bytes) FROM t GROUP BY region;
    CREATE VIEW by_device WITH (CONTINUOUS) AS
        SELECT device_id, count(*) AS n, min(temp), max(temp), last(temp, ts) FROM t GROUP BY device_id;
    CREATE VIEW hourly WITH (CONTINUOUS) AS
        SELECT date_trunc('hour', ts) AS bucket, device_id, count(*) AS n, avg(temp), max(cpu), sum(bytes) FROM t GROUP BY 1, 2";

/// Writes `rows` readings, one from each device every `seconds`.
pub async fn write_readings(file: &Path, rows: u64, seconds: u64) -> Result<()> {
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

pub async fn milliseconds(db: &Database, sql: &str) -> Result<f64> {
    let started = Instant::now();
    db.sql(sql).await?.collect().await?;
    Ok(started.elapsed().as_secs_f64() * 1000.0)
}

pub fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// A new database with the table `t`, whose column list `ending` closes.
pub async fn created(folder: &Path, ending: &str, views: &str) -> Result<Database> {
    let _ = std::fs::remove_dir_all(folder);
    let db = Database::open(folder).await?;
    db.sql(&format!("CREATE TABLE t ({COLUMNS}{ending}; {views}")).await?;
    Ok(db)
}

/// A new database with the views and the file loaded, and how long the load took.
pub async fn loaded(folder: &Path, file: &Path, ending: &str) -> Result<(Database, f64)> {
    let db = created(folder, ending, VIEWS).await?;
    let load = milliseconds(&db, &format!("COPY t FROM '{}'", file.display())).await?;
    Ok((db, load))
}

/// A reading from each of 100 devices, `second` seconds after the start.
pub fn readings(second: u64, round: u64, temp: f64, cpu: f64) -> String {
    let row =
        |device: u64| format!("('{}', {device}, 'region-{}', 1, {temp}, {cpu}, {round})", time(second), device % 20);
    format!("INSERT INTO t VALUES {}", (100 * round..100 * round + 100).map(row).collect::<Vec<_>>().join(", "))
}

pub fn time(second: u64) -> chrono::NaiveDateTime {
    chrono::DateTime::from_timestamp(1_767_225_600 + second as i64, 0).unwrap_or_default().naive_utc()
}

/// Prints pairs of figures as Markdown rows, and keeps the ones whose ratio is over their goal.
#[derive(Default)]
pub struct Report {
    missed: Vec<String>,
}

impl Report {
    pub fn heading(&self, what: &str, first: &str, second: &str) {
        println!("\n| {what} | {first} | {second} | Ratio |\n|---|---|---|---|");
    }

    pub fn row(&mut self, what: &str, first: f64, second: f64, goal: Option<f64>) {
        println!("| {what} | {first:.3} | {second:.3} | {:.2} |", second / first);
        self.missed.extend(goal.filter(|goal| second / first > *goal).map(|_| what.to_owned()));
    }

    pub fn verdict(self) -> Result<(), Box<dyn std::error::Error>> {
        if self.missed.is_empty() { Ok(()) } else { Err(format!("goals missed: {}", self.missed.join("; ")).into()) }
    }
}
