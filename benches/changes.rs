//! What upserts, deletes, primary keys and partitions cost, with the `fleet` views. Every commit is fsynced.
//!
//! `cargo bench --bench changes` prints a table, and fails if a goal is missed.

mod fleet;

use fleet::{DEVICES, Report, loaded, median, milliseconds, readings, time, write_readings};
use runfold::{Database, Result};

const ROUNDS: u64 = 60;
const KEY: &str = ", PRIMARY KEY (ts, device_id))";
const BY_DAY: &str = ") PARTITION BY RANGE (ts) (EVERY (INTERVAL '1 day'))";
const UPSERT: &str = "ON CONFLICT DO UPDATE SET temp = excluded.temp, cpu = excluded.cpu, bytes = excluded.bytes";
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
    let (folder, file, mut report) =
        (scratch.path().join("db"), scratch.path().join("readings.parquet"), Report::default());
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
    report.heading("100 rows, ms", "2 million rows", "20 million rows");
    let kinds = [
        ("insert", None),
        ("upsert", Some(2.0)),
        ("delete", Some(2.0)),
        ("upsert, recomputing", None),
        ("delete, recomputing", None),
    ];
    kinds.into_iter().enumerate().for_each(|(at, (what, goal))| report.row(what, changes[0][at], changes[1][at], goal));
    report.heading("Load, ms", "no key", "primary key");
    loads.into_iter().for_each(|(rows, plain, keyed)| {
        report.row(&format!("{} million rows", rows / 1_000_000), plain, keyed, Some(2.0))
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
    report.heading("ms", "1 partition", "365 partitions");
    report.row("point query on by_device", points[0], points[1], Some(1.15));
    report.row("dropping one partition", drops[0], drops[1], None);
    report.verdict()
}
