//! Rows per second for each aggregate, beside stock DataFusion's: `cargo bench --bench aggregates`.
//!
//! Both run the same query over the same batches in memory, on one thread. It exits with 1 if a
//! function misses its goal: at most 1.5 times stock's time, and a fifth of it for `first` and `last`
//! by device. With 1,000 groups, finding the groups alone takes more than that fifth.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use runfold::Database;
use runfold::arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int32Array, Int64Array, RecordBatch, StringViewArray,
    TimestampMicrosecondArray,
};
use runfold::datafusion::datasource::MemTable;
use runfold::datafusion::prelude::{SessionConfig, SessionContext};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const BATCHES: usize = 256;
const BATCH_ROWS: usize = 8192;
const GROUPS: i32 = 1000;
const DEVICES: usize = 10_000;
const REPEATS: usize = 5;

const CALLS: &[&str] = &[
    "count(x)",
    "sum(i)",
    "sum(x)",
    "avg(i)",
    "avg(x)",
    "min(i)",
    "max(x)",
    "max(s)",
    "var_samp(x)",
    "var_pop(x)",
    "stddev_samp(x)",
    "stddev_pop(x)",
    "covar_samp(y, x)",
    "covar_pop(y, x)",
    "corr(y, x)",
    "regr_slope(y, x)",
    "regr_intercept(y, x)",
    "regr_count(y, x)",
    "regr_r2(y, x)",
    "regr_avgx(y, x)",
    "regr_avgy(y, x)",
    "regr_sxx(y, x)",
    "regr_syy(y, x)",
    "regr_sxy(y, x)",
    "bool_and(b)",
    "bool_or(b)",
    "bit_and(i)",
    "bit_or(i)",
    "bit_xor(i)",
    "count(DISTINCT i)",
    "count(DISTINCT s)",
    "sum(DISTINCT i)",
    "avg(DISTINCT i)",
    "median(x)",
    "percentile_cont(x, 0.9)",
    "approx_distinct(i)",
    "approx_distinct(s)",
    "approx_median(x)",
    "approx_percentile_cont(x, 0.95)",
];

/// Runfold's spelling and DataFusion's.
const BY_TIME: &[(&str, &str)] = &[
    ("first(x, t)", "first_value(x ORDER BY t)"),
    ("last(x, t)", "last_value(x ORDER BY t)"),
    ("first_value(x ORDER BY t)", "first_value(x ORDER BY t)"),
    ("last_value(x ORDER BY t)", "last_value(x ORDER BY t)"),
    ("last_not_null(x, t)", "last_value(x ORDER BY t) IGNORE NULLS"),
];

/// Readings in time order, give or take a second. `g` is a random group, and `d` a device that reports in turn.
fn batch(number: usize, random: &mut StdRng) -> Result<RecordBatch> {
    let rows = || number * BATCH_ROWS..(number + 1) * BATCH_ROWS;
    Ok(RecordBatch::try_from_iter([
        ("g", Arc::new(Int32Array::from_iter_values(rows().map(|_| random.random_range(0..GROUPS)))) as ArrayRef),
        ("d", Arc::new(Int32Array::from_iter_values(rows().map(|row| (row % DEVICES) as i32)))),
        ("i", Arc::new(Int64Array::from_iter_values(rows().map(|_| random.random_range(0..100_000))))),
        ("x", Arc::new(Float64Array::from_iter_values(rows().map(|_| random.random_range(10.0..40.0))))),
        ("y", Arc::new(Float64Array::from_iter_values(rows().map(|_| random.random())))),
        ("b", Arc::new(rows().map(|_| Some(random.random_bool(0.5))).collect::<BooleanArray>())),
        (
            "s",
            Arc::new(StringViewArray::from_iter_values(
                rows().map(|_| format!("user-{}", random.random_range(0..100_000))),
            )),
        ),
        (
            "t",
            Arc::new(TimestampMicrosecondArray::from_iter_values(
                rows().map(|row| row as i64 * 1000 + random.random_range(0..1_000_000)),
            )),
        ),
    ])?)
}

async fn seconds(context: &SessionContext, call: &str, grouping: &str) -> Result<f64> {
    let started = Instant::now();
    context.sql(&format!("SELECT {call} FROM t {grouping}")).await?.collect().await?;
    Ok(started.elapsed().as_secs_f64())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let mut random = StdRng::seed_from_u64(0);
    let batches = (0..BATCHES).map(|number| batch(number, &mut random)).collect::<Result<Vec<_>>>()?;
    let table = Arc::new(MemTable::try_new(batches[0].schema(), vec![batches])?);
    let [stock, own] =
        [(); 2].map(|()| SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1)));
    Database::in_memory().await?.install(&own, "runfold")?;
    stock.register_table("t", Arc::clone(&table) as _)?;
    own.register_table("t", table)?;

    println!("| Function | 10,000 devices in turn | 1,000 random groups | No groups |\n|---|---|---|---|");
    let mut missed = Vec::new();
    for (call, stock_call, grouped_goal) in CALLS
        .iter()
        .map(|call| (*call, *call, 1.0 / 1.5))
        .chain(BY_TIME.iter().map(|(call, stock)| (*call, *stock, 5.0)))
    {
        print!("| `{call}` |");
        for (grouping, goal) in [("GROUP BY d", grouped_goal), ("GROUP BY g", 1.0 / 1.5), ("", 1.0 / 1.5)] {
            let (mut ours, mut theirs) = (f64::MAX, f64::MAX);
            for _ in 0..REPEATS {
                ours = ours.min(seconds(&own, call, grouping).await?);
                theirs = theirs.min(seconds(&stock, stock_call, grouping).await?);
            }
            print!(" {:.0} ({:.2}x) |", (BATCHES * BATCH_ROWS) as f64 / ours / 1e6, theirs / ours);
            missed.extend((theirs / ours < goal).then(|| format!("{call} {grouping}")));
        }
        println!();
    }
    missed.iter().for_each(|call| println!("misses its goal: {call}"));
    Ok(if missed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
