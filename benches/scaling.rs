//! How costs grow with views, commits, rows and a busy writer, and what each interface costs. Every commit is fsynced.
//!
//! `cargo bench --bench scaling [-- PART…]` prints tables, and fails if a goal is missed.

mod fleet;

use std::path::Path;
use std::time::{Duration, Instant};

use fleet::{DEVICES, Report, VIEWS, created, loaded, median, milliseconds, readings, write_readings};
use runfold::arrow::array::{AsArray, RecordBatch};
use runfold::arrow::datatypes::Int64Type;
use runfold::datafusion::prelude::SessionContext;
use runfold::{Database, Result};
use sysinfo::{ProcessesToUpdate, System};

const WRITER_SECONDS: u64 = 600;

fn point(device: u64) -> String {
    format!("SELECT * FROM by_device WHERE device_id = {}", device % DEVICES)
}

async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<f64> {
    let started = Instant::now();
    work.await.map(|_| started.elapsed().as_secs_f64() * 1000.0)
}

async fn point_times(db: &Database, count: u64) -> Result<Vec<f64>> {
    let mut times = Vec::new();
    for device in 0..count {
        times.push(milliseconds(db, &point(7 * device)).await?);
    }
    Ok(times)
}

fn p99(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() * 99 / 100]
}

async fn read_batches(file: &Path) -> Result<Vec<RecordBatch>> {
    let path = file.to_string_lossy();
    Ok(SessionContext::new().read_parquet(&*path, Default::default()).await?.collect().await?)
}

/// Views of the fleet's kind, with a key that no query here asks for.
fn more_views(count: usize) -> String {
    let view = |n: usize| {
        format!(
            "CREATE VIEW v{n} WITH (CONTINUOUS) AS SELECT device_id % {} AS k, count(*), avg(temp), max(cpu) FROM t GROUP BY 1;",
            n + 2
        )
    };
    (0..count).map(view).collect()
}

/// The databases take turns, so that the machine's moods reach them alike.
async fn views(scratch: &Path, report: &mut Report) -> Result<()> {
    let mut cases = Vec::new();
    for (name, views) in
        [("0", String::new()), ("3", VIEWS.into()), ("10", more_views(7) + VIEWS), ("50", more_views(50))]
    {
        cases.push((created(&scratch.join(name), ")", &views).await?, Vec::new(), Vec::new()));
    }
    for round in 0..2000 {
        for (db, inserts, _) in &mut cases[..3] {
            inserts.push(milliseconds(db, &readings(round, round % 100, 20.0, 0.5)).await?);
        }
    }
    for round in 0..2000 {
        for at in [0, 3] {
            let (db, _, plans) = &mut cases[at];
            let sql = format!("SELECT region, max(bytes) FROM t WHERE user_id > {round} GROUP BY region");
            plans.push(timed(async { Ok(db.sql(&sql).await?.into_optimized_plan()?) }).await?);
        }
    }
    report.heading("Median, ms", "No views", "With views");
    let (insert, plan) = (|at: usize| median(cases[at].1.clone()), |at: usize| median(cases[at].2.clone()));
    report.row("Insert 100 rows, 3 views", insert(0), insert(1), Some(1.25));
    report.row("Insert 100 rows, 10 views", insert(0), insert(2), Some(1.6));
    report.row("Plan a query that none of 50 views answers", plan(0), plan(3), Some(1.1));
    Ok(())
}

async fn commits(scratch: &Path, report: &mut Report) -> Result<()> {
    let (folder, mut figures) = (scratch.join("db"), Vec::new());
    for commits in [0, 100_000] {
        let db = created(&folder, ")", VIEWS).await?;
        for commit in 0..commits {
            let row = format!("('{}', {}, 'region-1', 1, 20, 0.5, 1)", fleet::time(commit), commit % DEVICES);
            db.sql(&format!("INSERT INTO t VALUES {row}")).await?;
        }
        db.close().await?;
        let mut times = Vec::new();
        for device in 0..21 {
            let (started, db) = (Instant::now(), Database::open(&folder).await?);
            milliseconds(&db, &point(device)).await?;
            times.push(started.elapsed().as_secs_f64() * 1000.0);
            db.close().await?;
        }
        figures.push(median(times));
    }
    report.heading("Median, ms", "Empty", "After 100,000 commits");
    report.row("Open and answer a point query", figures[0], figures[1], Some(3.0));
    Ok(())
}

fn resident_megabytes() -> f64 {
    let (mut system, own) = (System::new(), sysinfo::Pid::from_u32(std::process::id()));
    system.refresh_processes(ProcessesToUpdate::Some(&[own]), false);
    system.process(own).map_or(f64::NAN, |process| process.memory() as f64 / 1e6)
}

/// Loads 5 million rows at a time, each time from a new file of later readings.
async fn rows(scratch: &Path, report: &mut Report) -> Result<()> {
    let (first, later, db) =
        (scratch.join("first.parquet"), scratch.join("later.parquet"), created(&scratch.join("db"), ")", VIEWS).await?);
    write_readings(&first, 5_000_000, 60).await?;
    let (mut figures, mut load, mut memory) = (Vec::new(), 0.0, 0.0f64);
    for step in 1..=40 {
        let shifted =
            format!("SELECT * REPLACE (ts + INTERVAL '{} minutes' AS ts) FROM '{}'", 500 * step, first.display());
        let context = SessionContext::new().enable_url_table();
        context.sql("SET datafusion.execution.target_partitions = 1").await?;
        let copy = format!("COPY ({shifted}) TO '{}' OPTIONS ('format.compression' 'snappy')", later.display());
        context.sql(&copy).await?.collect().await?;
        load += milliseconds(&db, &format!("COPY t FROM '{}'", later.display())).await? / 20.0;
        memory = memory.max(resident_megabytes());
        if step % 4 == 0 {
            figures.push([
                std::mem::take(&mut load),
                median(point_times(&db, 1000).await?),
                std::mem::take(&mut memory),
            ]);
        }
    }
    report.heading("", "At 20 million rows", "At 200 million");
    for (at, what) in
        ["Load, ms per million rows", "Point query, ms", "Resident memory after a load, MB"].into_iter().enumerate()
    {
        report.row(what, figures[0][at], figures[9][at], Some(1.25));
    }
    db.close().await
}

/// One task appends 1,000 rows at a time as fast as it can, while another asks point queries a millisecond apart.
async fn writer(scratch: &Path, report: &mut Report) -> Result<()> {
    let file = scratch.join("readings.parquet");
    write_readings(&file, 2_000_000, 60).await?;
    let (db, batches) = (loaded(&scratch.join("db"), &file, ")").await?.0, read_batches(&file).await?);
    let paced = async |seconds: u64| {
        let (mut times, started) = (Vec::new(), Instant::now());
        while started.elapsed().as_secs() < seconds {
            times.push(milliseconds(&db, &point(7 * times.len() as u64)).await?);
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok::<_, runfold::Error>(times)
    };
    db.sql("VACUUM").await?;
    let (idle, own) = (p99(paced(10).await?), db.clone());
    let writing = tokio::spawn(async move {
        let (started, mut rows) = (Instant::now(), 0);
        for batch in batches.iter().cycle().take_while(|_| started.elapsed().as_secs() < WRITER_SECONDS) {
            rows += own.append("t", batch.slice(0, batch.num_rows().min(1000))).await?;
        }
        Ok::<_, runfold::Error>(rows)
    });
    let (mut busy, mut runs) = (Vec::new(), Vec::new());
    for _ in 0..WRITER_SECONDS {
        busy.extend(paced(1).await?);
        let most = db.sql("SELECT max(runs)::BIGINT FROM system.views").await?.collect().await?;
        runs.push(most[0].column(0).as_primitive::<Int64Type>().value(0) as f64);
    }
    println!("\nThe writer added {} rows a second.", writing.await?? / WRITER_SECONDS);
    report.heading("", "Idle", "Beside the writer");
    report.row("Point query, 99th percentile, ms", idle, p99(busy), Some(5.0));
    let (early, late) = runs.split_at(runs.len() / 2);
    let most = |runs: &[f64]| runs.iter().copied().fold(0.0, f64::max);
    report.heading("", "First five minutes", "Last five");
    report.row("Most runs in a view", most(early), most(late), Some(2.0));
    db.close().await
}

async fn interfaces(scratch: &Path, report: &mut Report) -> Result<()> {
    let (file, folder) = (scratch.join("readings.parquet"), scratch.join("db"));
    write_readings(&file, 5_000_000, 60).await?;
    let (batches, path, mut loads) = (read_batches(&file).await?, file.to_string_lossy(), [const { Vec::new() }; 4]);
    let (mut inserts, mut points) = ([const { Vec::new() }; 3], [const { Vec::new() }; 2]);
    for (round, way) in (0..5).flat_map(|round| (0..4).map(move |way| (round, way))) {
        let (db, context) = (created(&folder, ")", VIEWS).await?, SessionContext::new());
        db.install(&context, "db")?;
        context.register_parquet("source", &*path, Default::default()).await?;
        let plain = async |sql: &str| timed(async { Ok(context.sql(sql).await?.collect().await?) }).await;
        loads[way].push(
            match way {
                0 => milliseconds(&db, &format!("COPY t FROM '{path}'")).await?,
                1 => timed(db.ingest("t", &[&path]).into_future()).await?,
                2 => timed(db.append("t", batches.clone()).into_future()).await?,
                _ => plain("INSERT INTO db.public.t SELECT * FROM source").await?,
            } / 5.0,
        );
        for n in (0..200).filter(|_| way == 0) {
            let insert = readings(round, n % 100, 20.0, 0.5);
            inserts[0].push(milliseconds(&db, &insert).await?);
            inserts[1].push(timed(db.append("t", batches[0].slice(n as usize, 100)).into_future()).await?);
            inserts[2].push(plain(&insert.replace("INTO t", "INTO db.public.t")).await?);
            points[0].push(milliseconds(&db, &point(n)).await?);
            points[1].push(plain(&point(n + 1).replace("FROM ", "FROM db.public.")).await?);
        }
        db.close().await?;
    }
    let (loads, inserts, points) = (loads.map(median), inserts.map(median), points.map(median));
    report.heading("Median, ms", "Runfold's SQL", "This way");
    report.row("Load a million rows with `ingest`", loads[0], loads[1], None);
    report.row("Load a million rows with `append`, from memory", loads[0], loads[2], None);
    report.row("Load a million rows in a plain `SessionContext`", loads[0], loads[3], None);
    report.row("Insert 100 rows with `append`", inserts[0], inserts[1], None);
    report.row("Insert 100 rows in a plain `SessionContext`", inserts[0], inserts[2], None);
    report.row("Point query in a plain `SessionContext`", points[0], points[1], None);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut parts: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if parts.is_empty() {
        parts = ["rows", "views", "interfaces", "commits", "writer"].map(Into::into).into();
    }
    let mut report = Report::default();
    for part in parts {
        let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        match part.as_str() {
            "rows" => rows(scratch.path(), &mut report).await?,
            "views" => views(scratch.path(), &mut report).await?,
            "interfaces" => interfaces(scratch.path(), &mut report).await?,
            "commits" => commits(scratch.path(), &mut report).await?,
            "writer" => writer(scratch.path(), &mut report).await?,
            _ => {
                return Err(
                    format!("no part is called {part}: there are rows, views, interfaces, commits and writer").into()
                );
            }
        }
    }
    report.verdict()
}
