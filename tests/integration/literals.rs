//! The quick ways through SQL text agree with the parser's.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use runfold::{Database, complete_statements};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn scanned_values_equal_parsed_ones() {
    let columns: [(&str, &[&str]); 6] = [
        (
            "BIGINT",
            &[
                "0",
                "-7",
                "- 7",
                "(-7)",
                "9223372036854775807",
                "-9223372036854775808",
                "1.6",
                "'12'",
                "1e3",
                "--1\n2",
                "0x1",
            ],
        ),
        ("DOUBLE", &["1.5", "-0.0", "1e-3", "2.E+2", "1.", ".5", "3", "'NaN'", "1e", "1.5.5"]),
        (
            "TEXT",
            &[
                "''",
                "'it''s'",
                "'a;b'",
                "'),('",
                "'\\'",
                "'é\n'",
                "''''",
                "E'\\t'",
                "5",
                "'2026-01-01'::date",
                "'a' 'b'",
            ],
        ),
        ("DECIMAL(20, 2)", &["12345678901234567.89", "-0.005", "1e2", "'3.5'", "7"]),
        (
            "TIMESTAMP",
            &[
                "'2026-01-01 10:30'",
                "TIMESTAMP '2026-01-01 00:00:01.5'",
                "'2026-01-01T05:00:00+02'::timestamptz",
                "DATE '2026-02-03'",
                "'2026-01-01' :: timestamp",
                "'x'",
            ],
        ),
        ("BOOLEAN", &["true", "FALSE", "'t'", "truer"]),
    ];
    let (db, mut random, mut inserted) = (Database::in_memory().await.unwrap(), StdRng::seed_from_u64(1), 0);
    run(&db, "SET TIME ZONE 'Asia/Kolkata'").await;
    for _ in 0..rounds(300, 20_000) {
        let chosen: Vec<_> = (0..random.random_range(1..3)).map(|_| columns.choose(&mut random).unwrap()).collect();
        let declared: Vec<_> = chosen.iter().enumerate().map(|(at, (of, _))| format!("c{at} {of}")).collect();
        let mut row = |_| {
            let value = |(_, values): &&(_, &[&'static str])| {
                if random.random_bool(0.2) { "null" } else { *values.choose(&mut random).unwrap() }
            };
            format!("( {})", chosen.iter().map(value).collect::<Vec<_>>().join(" ,"))
        };
        let rows = [row(0), row(1)].join(",\n");
        // The comment keeps the statement from being scanned.
        let outcome = async |comment| {
            run(&db, &format!("CREATE OR REPLACE TABLE t ({})", declared.join(", "))).await;
            let is_taken = db.sql(&format!("insert into t {comment} values{rows};")).await.is_ok();
            (is_taken, run(&db, "SELECT * FROM t").await)
        };
        let scanned = outcome("").await;
        assert_eq!(scanned, outcome("/**/").await, "{declared:?} {rows}");
        inserted += u32::from(scanned.0);
    }
    assert!(inserted > 100);
}

#[test]
fn plain_text_is_split_as_the_tokenizer_splits_it() {
    let (pieces, mut random) =
        (["a", " ", ";", "'", "''", "\n", "-", "\\", "E", "1", "é", "(", "U&", "*"], StdRng::seed_from_u64(2));
    for _ in 0..rounds(20_000, 2_000_000) {
        let sql: String = (0..random.random_range(0..12)).map(|_| *pieces.choose(&mut random).unwrap()).collect();
        let tokenized = format!("\"x\";{sql}");
        let (statements, rest) = complete_statements(&tokenized);
        assert_eq!(complete_statements(&sql), (statements[1..].to_vec(), rest), "{sql:?}");
    }
}
