//! CSV and JSON Lines, as people and programs really save them.

use std::io::Write;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use runfold::{Database, ReadOptions, Result};

use crate::support::*;

const CLEAN: &str = "zip,city,day,price,units\n01234,\"Köln, Alt\",2026-01-31,1234.5,3\n99999,Oslo,2026-02-01,0.25,\n";
const ROWS: [&str; 2] = ["01234 Köln, Alt 2026-01-31 1234.5 3", "99999 Oslo 2026-02-01 0.25 NULL"];
const TABLE: &str = "CREATE TABLE t (zip TEXT, city TEXT, day DATE, price DOUBLE, units INT)";
type Options<'a> = &'a [(&'a str, &'a str)];

/// The table's rows after one file is ingested. With no `setup`, the file makes the table.
async fn load(setup: &str, name: &str, bytes: impl AsRef<[u8]>, options: Options<'_>) -> Result<Vec<String>> {
    let (db, folder) = (Database::in_memory().await.unwrap(), tempfile::tempdir().unwrap());
    std::fs::write(folder.path().join(name), bytes).unwrap();
    run(&db, setup).await;
    let options = options.iter().try_fold(ReadOptions::default(), |all, (name, value)| all.with(name, value))?;
    let outcome = db.ingest("t", &[folder.path().join(name).to_str().unwrap()]).options(options).await;
    let rows = try_batches(&db, "SELECT * FROM t ORDER BY 1").await.map_or(Vec::new(), |rows| joined(&rows));
    assert!(outcome.is_ok() || rows.is_empty(), "half loaded: {rows:?}");
    outcome.map(|_| rows)
}

#[tokio::test(flavor = "multi_thread")]
async fn every_way_of_saving_gives_the_clean_rows() {
    let delimited = |delimiter| CLEAN.replace(',', delimiter).replace(&format!("Köln{delimiter}"), "Köln,");
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(CLEAN.as_bytes()).unwrap();
    let json = r#"{"zip": "01234", "city": "K\u00f6ln, Alt", "day": "2026-01-31", "price": 1234.5, "units": 3}

        {"price": 25e-2, "zip": "99999", "city": "Oslo", "day": "2026-02-01"}"#;
    let files: [(&str, Vec<u8>); 16] = [
        ("a.csv", CLEAN.into()),
        ("bom.csv", format!("\u{feff}{CLEAN}").into()),
        ("crlf.CSV", CLEAN.replace('\n', "\r\n").into()),
        ("cr.csv", CLEAN.replace('\n', "\r").into()),
        ("unended.csv", CLEAN.trim_end().into()),
        ("blank.csv", format!("\n{}", CLEAN.replace('\n', "\n\n  \n,,,,\n")).into()),
        ("padded.csv", CLEAN.replace('\n', ",,\n").into()),
        ("semicolons.csv", delimited(";").into()),
        ("tabs.csv", delimited("\t").into()),
        ("a.tsv", delimited("\t").into()),
        ("utf16.csv", format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("months.csv", CLEAN.replace("2026-01-31", "31 Jan 2026").replace("2026-02-01", "2026/2/1").into()),
        ("a.csv.gz", gzip.finish().unwrap()),
        ("a.csv.zst", zstd::encode_all(CLEAN.as_bytes(), 1).unwrap()),
        ("a.jsonl", json.into()),
        ("bom.ndjson", format!("\u{feff}{}", json.replace('\n', "\r\n")).into()),
    ];
    for (name, bytes) in files {
        for setup in ["", TABLE] {
            assert_eq!(load(setup, name, &bytes, &[]).await.unwrap_or_else(|error| panic!("{error}")), ROWS, "{name}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_reader_cannot_know_is_refused_with_the_option_that_settles_it() {
    let dates = CLEAN.replace("2026-01-31", "31/01/2026").replace("2026-02-01", "01/02/2026");
    let commas = "zip;city;day;price;units\n01234;Köln, Alt;2026-01-31;1.234,5;3\n99999;Oslo;2026-02-01;0,25;\n";
    let files: [(Vec<u8>, &str, Options); 8] = [
        (format!("Sales report\n\n{CLEAN}").into(), "--skip", &[("skip", "1")]),
        (format!("Sales report,,,,\n{CLEAN}").into(), "--skip", &[("skip", "1")]),
        (dates.into(), "--date-format", &[("date_format", "%d/%m/%Y")]),
        (CLEAN.replace(",\n", ",NA\n").into(), "--null 'NA'", &[("null", "NA")]),
        (commas.into(), "--decimal-comma", &[("decimal_comma", "true"), ("thousands", ".")]),
        (CLEAN.replace("1234.5", "\"1,234.5\"").into(), "--thousands", &[("thousands", ",")]),
        (
            CLEAN.chars().map(|character| character as u8).collect(),
            "line 2: it is not UTF-8",
            &[("encoding", "windows-1252")],
        ),
        (CLEAN.split_once('\n').unwrap().1.into(), "--header false", &[("header", "false")]),
    ];
    for (bytes, advice, options) in files {
        for setup in ["", TABLE] {
            assert_mentions(load(setup, "a.csv", &bytes, &[]).await.unwrap_err(), advice);
            assert_eq!(load(setup, "a.csv", &bytes, options).await.unwrap(), ROWS, "{advice}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_number_as_a_spreadsheet_shows_it_does_not_turn_its_column_into_text() {
    for value in ["$1234.5", "(1234.5)", "1234.5-", "−1234.5", "12%", "１２", "1 234", "#DIV/0!"] {
        for setup in ["", TABLE] {
            assert_mentions(load(setup, "a.csv", CLEAN.replace("1234.5", value), &[]).await.unwrap_err(), value);
        }
    }
    assert_eq!(load("", "a.csv", "zip, city\n01234, Oslo\n", &[]).await.unwrap(), ["01234 Oslo"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn text_that_could_be_misread_is_refused() {
    for (setup, text, cause) in [
        ("CREATE TABLE t (a TEXT, b TEXT)", "a,b\nx,y\na,b\n", "line 3: it repeats the header"),
        ("CREATE TABLE t (at TIME)", "at\n45292\n", "'45292'"),
        ("", "Name;Price, EUR\nx;1,5\ny;2,5\n", "--delimiter"),
        ("", "{\"a\":1}\n{\"a\":3}\n", "--format json"),
        ("", ",a\n0,1\n", "index=False"),
    ] {
        assert_mentions(load(setup, "a.csv", text, &[]).await.unwrap_err(), cause);
    }
    let options = [("header", "false"), ("decimal_comma", "true")];
    assert_eq!(load("", "a.csv", "x;1,5\n", &options).await.unwrap(), ["x 1.5"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_value_fails_its_file_and_is_named() {
    let many = format!("x,note\n{}", "1,\"two\nlines\"\n".repeat(60_000));
    for (column, name, text, expected) in [
        ("INT", "a.csv", format!("{many}1.5,z\n"), "a.csv: line 120002: column x: '1.5' can't be stored as Int32"),
        ("INT NOT NULL", "a.csv", "x,note\r\n1,a\r\n,b\r\n".into(), "line 3: column x of t: it is NOT NULL"),
        ("INT", "a.csv", "x,note\n1,a,b\n".into(), "line 2: it has 3 fields"),
        ("INT", "a.csv", "x,note\n1,\"open\n2,b\n".into(), "line 2: a quote is never closed"),
        ("INT", "a.csv", "x,note\n1,\"Hi\" she said\n".into(), "--quote none"),
        ("INT", "a.csv", "x,notes\n1,a\n".into(), "no column named notes; did you mean note?"),
        ("DOUBLE", "a.csv", "x\n1e999\n".into(), "'1e999'"),
        ("DECIMAL(6, 2)", "a.csv", "x\n1.239\n".into(), "'1.239'"),
        ("DATE", "a.csv", "x\n2026-01-01 10:00:00\n".into(), "'2026-01-01 10:00:00'"),
        ("DATE", "a.csv", "x\n2026-02-30\n".into(), "'2026-02-30'"),
        ("INT", "a.csv.gz", "x\n1\n2\n3\n4\n5\n".into(), "gzip"),
        ("INT", "a.json", "{\"x\": 1}\n{\"x\": 1.5}".into(), "line 2: column x: '1.5'"),
        ("INT[]", "a.json", "{\"x\": [1.5]}".into(), "'[1.5]'"),
        ("INT", "a.json", "{\"x\": 1, \"x\": 2}".into(), "appears twice"),
        ("INT", "a.json", "[{\"x\": 1}]".into(), "one on each line"),
    ] {
        assert_mentions(
            load(&format!("CREATE TABLE t (x {column}, note TEXT)"), name, text, &[]).await.unwrap_err(),
            expected,
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn new_columns_get_types_that_keep_every_value() {
    let early = "1,1,1,,1,2026-01-01\n".repeat(60_000);
    let file = format!("a,b,c,d,e,f\n{early}2,0.5,007,true,12345678901234567890123,2026-01-01 00:00:00.123456789\n");
    let rows = load("", "late.csv", file, &[]).await.unwrap();
    assert_eq!(
        [&rows[0], &rows[60_000]],
        ["1 1.0 1 NULL 1 2026-01-01T00:00:00", "2 0.5 007 true 12345678901234567890123 2026-01-01T00:00:00.123456789"]
    );
    let json = r#"{"a": 9007199254740993, "b": "12", "c": {"k": [1]}}"#;
    assert_eq!(load("", "a.json", json, &[]).await.unwrap(), [r#"9007199254740993 12 {"k": [1]}"#]);

    let (db, folder) = (Database::in_memory().await.unwrap(), tempfile::tempdir().unwrap());
    let ingest = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        db.ingest("t", &[folder.path().join(name).to_str().unwrap()])
    };
    ingest("1.csv", "zip\n12345\n").await.unwrap();
    assert_mentions(ingest("2.csv", "zip\n01234\n").await.unwrap_err(), "'01234' would lose digits");
    assert_mentions(ingest("3.csv", "ZIP,n\n2,1.5\n").await.unwrap_err(), "--add-columns");
    ingest("3.csv", "ZIP,n\n2,1.5\n").add_columns(true).await.unwrap();
    assert_eq!(run(&db, "SELECT zip, n * 2 FROM t ORDER BY 1").await, ["2 3.0", "12345 NULL"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn json_gives_nested_values_and_a_missing_key_its_default() {
    let table = "CREATE TABLE t (id INT, source TEXT DEFAULT 'none', tags INT[], at STRUCT<x DOUBLE, y TEXT>)";
    let file = "{\"id\": 1, \"source\": null, \"tags\": [1, null], \"at\": {\"y\": \"a\", \"x\": 2}}\n{\"id\": 2}\n{\"id\": 3, \"source\": \"s\"}";
    assert_eq!(
        load(table, "a.json", file, &[]).await.unwrap(),
        ["1 NULL [1, NULL] {x: 2.0, y: a}", "2 none NULL NULL", "3 s NULL NULL"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn any_text_survives_however_its_bytes_arrive() {
    let (pieces, mut random) =
        (["a", "é", " ", "\\N", "x".repeat(20).leak(), ",", "\"", "\n", "\r\n", "\r"], StdRng::seed_from_u64(3));
    let db = Database::in_memory().await.unwrap();
    for round in 0..rounds(40, 4000) {
        let (pieces, ending) =
            (&pieces[..if round % 2 == 0 { 5 } else { 10 }], ["\n", "\r\n", "\r"][round as usize % 3]);
        let mut value = || {
            random
                .random_bool(0.9)
                .then(|| (0..random.random_range(0..4)).map(|_| *pieces.choose(&mut random).unwrap()).collect())
        };
        let rows: Vec<[Option<String>; 2]> = (0..30).map(|_| [value(), value()]).collect();
        let field = |value: &Option<String>| match value {
            Some(text) if text.is_empty() || text.contains([',', '"', '\n', '\r']) => {
                format!("\"{}\"", text.replace('"', "\"\""))
            }
            value => value.clone().unwrap_or_default(),
        };
        let lines = rows.iter().enumerate().map(|(id, [a, b])| format!("{},{id},{}{ending}", field(a), field(b)));
        let file = format!("a,id,b{ending}{}", lines.collect::<String>());
        let reads: Vec<_> =
            file.as_bytes().chunks(random.random_range(1..200)).map(|read| Ok(read.to_vec().into())).collect();
        run(&db, "CREATE OR REPLACE TABLE t (id INT, a TEXT, b TEXT)").await;
        db.ingest("t", &[""; 0]).stream("pipe", Box::pin(futures::stream::iter(reads)), true).await.unwrap();
        let expected: Vec<Vec<_>> =
            rows.iter().map(|row| row.iter().map(|it| it.clone().unwrap_or("NULL".into())).collect()).collect();
        assert_eq!(cells(&batches(&db, "SELECT a, b FROM t ORDER BY id").await), expected, "{file:?}");
    }
}
