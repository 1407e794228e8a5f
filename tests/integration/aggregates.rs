//! Every aggregate against a plain reference, under any split into batches and any merge order.

use std::collections::BTreeSet;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use runfold::Database;
use runfold::arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch};
use runfold::arrow::datatypes::{DataType, Float64Type};
use runfold::datafusion::functions_aggregate::sum::sum_udaf;
use runfold::datafusion::logical_expr::{Accumulator, AggregateUDF, Volatility, create_udaf};
use runfold::datafusion::scalar::ScalarValue;

use crate::support::{
    assert_mentions, assert_sound, batches, cells, close_with_checkpoint, error, number, rounds, run,
};

#[derive(Clone, Copy)]
struct Row {
    group: i64,
    x: Option<i64>,
    y: Option<f64>,
    time: i64,
}

fn batch(rows: &[Row]) -> RecordBatch {
    let integers =
        |value: fn(&Row) -> Option<i64>| Arc::new(rows.iter().map(value).collect::<Int64Array>()) as ArrayRef;
    let y = Arc::new(rows.iter().map(|row| row.y).collect::<Float64Array>());
    RecordBatch::try_from_iter([
        ("g", integers(|row| Some(row.group))),
        ("x", integers(|row| row.x)),
        ("y", y),
        ("time", integers(|row| Some(row.time))),
    ])
    .unwrap()
}

fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

fn percentile(values: &[f64], fraction: f64) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let at = fraction * sorted.len().checked_sub(1)? as f64;
    Some(sorted[at.floor() as usize] + (sorted[at.ceil() as usize] - sorted[at.floor() as usize]) * at.fract())
}

/// Each call with its two-pass, textbook answer.
fn reference(rows: &[Row]) -> Vec<(&'static str, Option<f64>)> {
    let integers = || rows.iter().filter_map(|row| row.x);
    let xs: Vec<f64> = integers().map(|x| x as f64).collect();
    let ys: Vec<f64> = rows.iter().filter_map(|row| row.y).collect();
    let distinct: Vec<f64> = integers().collect::<BTreeSet<_>>().into_iter().map(|x| x as f64).collect();
    let (px, py): (Vec<f64>, Vec<f64>) = rows.iter().filter_map(|row| Some((row.x? as f64, row.y?))).unzip();
    let products = |a: &[f64], b: &[f64]| {
        Some(a.iter().zip(b).map(|(u, v)| (u - mean(a).unwrap()) * (v - mean(b).unwrap())).sum::<f64>())
            .filter(|_| !a.is_empty())
    };
    let per = |sum: Option<f64>, count: usize, lost: usize| {
        sum.filter(|_| count > lost).map(|sum| sum / (count - lost) as f64)
    };
    let total = |values: &[f64]| values.iter().copied().reduce(|a, b| a + b);
    let (squares, sxx, syy, sxy) = (products(&ys, &ys), products(&px, &px), products(&py, &py), products(&px, &py));
    let slope = sxx.filter(|sxx| *sxx != 0.0).map(|sxx| sxy.unwrap() / sxx);
    let corr = slope.and(syy).filter(|syy| *syy != 0.0).map(|syy| sxy.unwrap() / (sxx.unwrap() * syy).sqrt());
    let float = |value: Option<i64>| value.map(|value| value as f64);
    let last = float(rows.iter().max_by_key(|row| (row.time, row.x)).and_then(|row| row.x));
    let first = float(rows.iter().min_by_key(|row| (row.time, row.x.is_none(), row.x)).and_then(|row| row.x));
    let last_not_null = float(rows.iter().filter_map(|row| Some((row.time, row.x?))).max().map(|pair| pair.1));
    vec![
        ("count(*)", Some(rows.len() as f64)),
        ("count(x)", Some(xs.len() as f64)),
        ("sum(x)", total(&xs)),
        ("sum(y)", total(&ys)),
        ("avg(x)", mean(&xs)),
        ("avg(y)", mean(&ys)),
        ("min(y)", ys.iter().copied().reduce(f64::min)),
        ("max(x)", float(integers().max())),
        ("var_samp(y)", per(squares, ys.len(), 1)),
        ("var_pop(y)", per(squares, ys.len(), 0)),
        ("stddev_samp(y)", per(squares, ys.len(), 1).map(f64::sqrt)),
        ("stddev_pop(y)", per(squares, ys.len(), 0).map(f64::sqrt)),
        ("covar_samp(y, x)", per(sxy, px.len(), 1)),
        ("covar_pop(y, x)", per(sxy, px.len(), 0)),
        ("corr(y, x)", corr),
        ("regr_slope(y, x)", slope),
        ("regr_intercept(y, x)", slope.map(|slope| mean(&py).unwrap() - slope * mean(&px).unwrap())),
        ("regr_count(y, x)", Some(px.len() as f64)),
        ("regr_r2(y, x)", slope.map(|_| corr.map_or(1.0, |corr| corr * corr))),
        ("regr_avgx(y, x)", mean(&px)),
        ("regr_avgy(y, x)", mean(&py)),
        ("regr_sxx(y, x)", sxx),
        ("regr_syy(y, x)", syy),
        ("regr_sxy(y, x)", sxy),
        ("bool_and(x > -8)", float(integers().map(|x| i64::from(x > -8)).min())),
        ("bool_or(x > 8)", float(integers().map(|x| i64::from(x > 8)).max())),
        ("bit_and(x)", float(integers().reduce(|a, b| a & b))),
        ("bit_or(x)", float(integers().reduce(|a, b| a | b))),
        ("bit_xor(x)", float(integers().reduce(|a, b| a ^ b))),
        ("count(DISTINCT x)", Some(distinct.len() as f64)),
        ("sum(DISTINCT x)", total(&distinct)),
        ("avg(DISTINCT x)", mean(&distinct)),
        ("median(y)", percentile(&ys, 0.5)),
        ("percentile_cont(0.3) WITHIN GROUP (ORDER BY y DESC)", percentile(&ys, 0.7)),
        ("first(x, time)", first),
        ("last(x, time)", last),
        ("first_value(x ORDER BY time)", first),
        ("last_value(x ORDER BY time)", last),
        ("last_not_null(x, time)", last_not_null),
        ("last_value(x IGNORE NULLS ORDER BY time)", last_not_null),
        // The sketches are exact for a few small whole numbers.
        ("approx_distinct(x)", Some(distinct.len() as f64)),
        ("approx_median(x)", percentile(&xs, 0.5)),
        ("approx_percentile_cont(x, 0.9)", percentile(&xs, 0.9)),
    ]
}

pub fn every_call() -> Vec<&'static str> {
    reference(&[]).into_iter().map(|(call, _)| call).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn any_split_and_merge_order_gives_the_one_pass_answer() {
    for seed in 0..rounds(6, 300) {
        let mut random = StdRng::seed_from_u64(seed);
        let row = |_| Row {
            group: (random.random::<f64>().powi(4) * 12.0) as i64,
            x: random.random_bool(0.8).then(|| random.random_range(-10..=10)),
            y: random.random_bool(0.8).then(|| random.random_range(-100.0..100.0)),
            time: random.random_range(0..6),
        };
        let mut rows: Vec<Row> = (0..80).map(row).collect();
        let filtered = seed % 2 == 1;
        let calls = every_call().into_iter().enumerate().map(|(at, call)| {
            format!("CAST({call} {} AS DOUBLE) AS a{at}", if filtered { "FILTER (WHERE time <> 2)" } else { "" })
        });
        let calls = calls.collect::<Vec<_>>().join(", ");
        let (grouped, total) =
            (format!("SELECT g, {calls} FROM t GROUP BY g"), format!("SELECT -1 AS g, {calls} FROM t"));
        let db = Database::in_memory().await.unwrap();
        run(
            &db,
            &format!(
                "CREATE TABLE t (g BIGINT, x BIGINT, y DOUBLE, time BIGINT) DISTRIBUTED BY (y) WITH (segments = {})",
                seed % 3 + 1
            ),
        )
        .await;
        run(
            &db,
            &format!(
                "CREATE VIEW grouped WITH (CONTINUOUS) AS {grouped}; CREATE VIEW total WITH (CONTINUOUS) AS {total}"
            ),
        )
        .await;
        rows.shuffle(&mut random);
        for chunk in rows.chunk_by(|_, _| random.random_bool(0.85)) {
            db.append("t", batch(chunk)).await.unwrap();
        }
        for sql in ["SELECT * FROM grouped", "SELECT * FROM total", &grouped, &total] {
            let results = cells(&batches(&db, sql).await);
            assert_eq!(
                results.len(),
                if sql.contains("total") || sql == total {
                    1
                } else {
                    rows.iter().map(|row| row.group).collect::<BTreeSet<_>>().len()
                }
            );
            for result in results {
                let group: i64 = result[0].parse().unwrap();
                let members: Vec<Row> = rows
                    .iter()
                    .filter(|row| (group == -1 || row.group == group) && !(filtered && row.time == 2))
                    .copied()
                    .collect();
                for ((call, expected), actual) in reference(&members).into_iter().zip(&result[1..]) {
                    let agrees = expected.map_or(actual == "NULL", |expected| {
                        actual
                            .parse::<f64>()
                            .is_ok_and(|actual| (actual - expected).abs() <= 1e-9 * expected.abs().max(1.0))
                    });
                    assert!(agrees, "seed {seed}, group {group}, {call}: {actual}, not {expected:?}, from {:.30}", sql);
                }
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn percentiles_stay_within_one_percent_after_a_thousand_merges() {
    let fractions = [0.5, 0.75, 0.9, 0.99, 0.999];
    let db = Database::in_memory().await.unwrap();
    let calls = fractions.map(|fraction| format!("approx_percentile_cont(y, {fraction})")).join(", ");
    run(&db, &format!("CREATE TABLE t (g BIGINT, x BIGINT, y DOUBLE, time BIGINT); CREATE VIEW v WITH (CONTINUOUS) AS SELECT g, {calls} FROM t GROUP BY g")).await;
    // Uniform around zero, heavy-tailed, and spread over twenty powers of ten.
    let shapes: [fn(f64) -> f64; 3] = [|unit| unit - 0.5, |unit| (1.0 - unit).powf(-1.5), |unit| -(unit * 46.0).exp()];
    let (mut random, mut all) = (StdRng::seed_from_u64(1), Vec::new());
    for _ in 0..1000 {
        let rows: Vec<Row> = (0..60)
            .map(|at| Row { group: at % 3, x: None, y: Some(shapes[at as usize % 3](random.random())), time: 0 })
            .collect();
        db.append("t", batch(&rows)).await.unwrap();
        all.extend(rows);
    }
    let results = cells(&batches(&db, "SELECT * FROM v").await);
    assert_eq!(results.len(), shapes.len());
    for result in results {
        let values: Vec<f64> =
            all.iter().filter(|row| row.group.to_string() == result[0]).filter_map(|row| row.y).collect();
        for (fraction, estimate) in fractions.iter().zip(&result[1..]) {
            let exact = percentile(&values, *fraction).unwrap();
            assert!(
                (estimate.parse::<f64>().unwrap() / exact - 1.0).abs() < 0.01,
                "group {}, {fraction}: {estimate}, not {exact}",
                result[0]
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn approx_distinct_has_a_standard_error_under_one_percent() {
    let db = Database::in_memory().await.unwrap();
    for (size, groups, value) in [(600, 60, "i"), (3_000, 60, "'u' || i"), (50_000, 60, "i"), (20_000, 60, "i::TEXT")] {
        let estimates = format!(
            "SELECT approx_distinct({value}) AS estimate FROM generate_series(1, {}) AS i GROUP BY i % {groups}",
            size * groups
        );
        let error: f64 = run(&db, &format!("SELECT sqrt(avg(power(estimate / {size}.0 - 1, 2))) FROM ({estimates})"))
            .await[0]
            .parse()
            .unwrap();
        assert!(error < 0.01, "{error} at {size} values");
    }
}

#[derive(Debug)]
struct Product(f64);

impl Accumulator for Product {
    fn update_batch(&mut self, values: &[ArrayRef]) -> runfold::datafusion::error::Result<()> {
        self.0 *= values[0].as_primitive::<Float64Type>().iter().flatten().product::<f64>();
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> runfold::datafusion::error::Result<()> {
        self.update_batch(states)
    }

    fn state(&mut self) -> runfold::datafusion::error::Result<Vec<ScalarValue>> {
        Ok(vec![self.0.into()])
    }

    fn evaluate(&mut self) -> runfold::datafusion::error::Result<ScalarValue> {
        Ok(self.0.into())
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

fn product() -> AggregateUDF {
    create_udaf(
        "product",
        vec![DataType::Float64],
        DataType::Float64.into(),
        Volatility::Immutable,
        Arc::new(|_| Ok(Box::new(Product(1.0)))),
        vec![DataType::Float64].into(),
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn a_registered_aggregate_works_in_a_view_and_its_absence_harms_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let open = || Database::builder().aggregate(product()).open(folder.path());
    let db = open().await.unwrap();
    run(&db, "CREATE TABLE t (g INT, x DOUBLE); CREATE VIEW v WITH (CONTINUOUS) AS SELECT g, product(x), product(x) FILTER (WHERE x > 2) FROM t GROUP BY g").await;
    assert_eq!(
        run(&db, "CREATE VIEW whole WITH (CONTINUOUS) AS SELECT product(x) FROM t; SELECT * FROM whole").await,
        ["1.0"]
    );
    run(&db, "INSERT INTO t VALUES (1, 2), (1, 3), (2, 5); INSERT INTO t VALUES (1, 4)").await;
    drop(db);

    let db = Database::open(folder.path()).await.unwrap();
    assert_mentions(error(&db, "SELECT * FROM v").await, "'product'");
    assert_mentions(error(&db, "INSERT INTO t VALUES (1, 100)").await, "'product'");
    assert_mentions(&run(&db, "SELECT error FROM system.views").await[0], "'product'");
    assert_eq!(number(&db, "SELECT count(*) FROM t").await, 4);
    close_with_checkpoint(db).await;

    let db = open().await.unwrap();
    assert_eq!(run(&db, "SELECT * FROM v ORDER BY g").await, ["1 24.0 12.0", "2 5.0 5.0"]);
    assert_eq!(run(&db, "SELECT * FROM whole").await, ["120.0"]);
    assert_eq!(
        run(&db, "DELETE FROM t WHERE x = 3; UPDATE t SET x = 7 WHERE g = 2; SELECT * FROM v ORDER BY g").await,
        ["1 8.0 4.0", "2 7.0 7.0"]
    );
    assert_sound(&db).await;
    let shadowing =
        Database::builder().aggregate(AggregateUDF::clone(&sum_udaf())).open(runfold::Location::Memory).await;
    assert_mentions(shadowing.unwrap_err(), "sum is a built-in");
}
