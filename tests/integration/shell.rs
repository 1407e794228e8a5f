//! The `runfold` command.

use crate::api::EXAMPLE;
use crate::processes::Shell;
use crate::support::*;

#[test]
fn the_example_runs_as_typed_and_survives_a_reopen() {
    let folder = tempfile::tempdir().unwrap();
    let (db, script) = (folder.path().join("new/db"), folder.path().join("example.sql"));
    std::fs::write(&script, format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"))).unwrap();
    let output = runfold().arg(&db).args(["--format", "csv", "-f"]).arg(script).output().unwrap();
    let (expected, notes) =
        ("c1,count,sum\n1,10,55\n2,100,5050\n3,1000,500500\n", String::from_utf8(output.stderr).unwrap());
    assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
    assert_eq!(notes.lines().map(|line| line.starts_with("Elapsed")).collect::<Vec<_>>(), [true; 6]);
    assert_mentions(notes, " ms, 100 rows inserted\n");
    assert_eq!(
        stdout(runfold().arg(db).args(["--format", "csv", "-c", "SELECT * FROM con_view1 ORDER BY c1"])),
        expected
    );
}

#[test]
fn formats_keep_text_as_text() {
    let print = |format| {
        stdout(runfold().args([
            "--quiet",
            "--format",
            format,
            "-c",
            "SELECT NULL AS a, '' AS b, 'x,\"y' || chr(27) AS c, 'NaN'::DOUBLE AS d",
        ]))
    };
    assert_eq!(print("csv"), "a,b,c,d\n,\"\",\"x,\"\"y\u{1b}\",NaN\n");
    assert_eq!(print("tsv").lines().next(), Some("a\tb\tc\td"));
    assert_eq!(print("ndjson"), "{\"a\":null,\"b\":\"\",\"c\":\"x,\\\"y\\u001b\",\"d\":\"NaN\"}\n");
    assert_eq!(print("json"), format!("[{}]\n", print("ndjson").trim()));
    assert_mentions(print("table"), "| NULL |   | x,\"y\\u{1b} | NaN |");
    assert_eq!(stdout(runfold().args(["--format", "json", "-c", "SELECT 1 WHERE false"])), "[]\n");
}

#[test]
fn a_script_stops_at_its_first_error() {
    let output = runfold()
        .args(["--quiet", "--format", "csv", "-c", "SELECT ';' AS a; SELECT nope; SELECT 2", "-c", "SELECT 3"])
        .output()
        .unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b"a\n;\n"[..]));
    assert_mentions(String::from_utf8(output.stderr).unwrap(), "nope");
    assert_mentions(failure(runfold().args(["-c", "BEGIN; CREATE TABLE t (x INT)"])), "rolled back");
    assert_mentions(failure(runfold().args(["-f", "absent.sql"])), "absent.sql");
}

#[test]
fn piped_statements_run_as_soon_as_they_are_complete() {
    let mut shell = Shell::start(&mut runfold());
    assert_eq!(shell.ask("SELECT 'one;\ntwo' AS text").unwrap(), ["text", "\"one;", "two\""]);
}

#[test]
fn ingest_creates_the_table_and_then_adds_to_it() {
    let folder = tempfile::tempdir().unwrap();
    for _ in 0..2 {
        assert_eq!(stdout(runfold().arg("ingest").arg(folder.path()).args(["flights", FLIGHTS])), "");
    }
    assert_eq!(
        stdout(runfold().arg(folder.path()).args(["--format", "csv", "-c", "SELECT count(*) AS n FROM flights"])),
        "n\n673552\n"
    );
}

#[test]
fn short_lived_commands_keep_runs_parts_and_files_few() {
    let folder = tempfile::tempdir().unwrap();
    let command = |sql: &str| stdout(runfold().arg(folder.path()).args(["--format", "csv", "-c", sql]));
    command(LEDGER);
    for batch in 0..30 {
        command(&[small_insert(batch), small_insert(batch), small_insert(batch)].join(";"));
    }
    let stored = "SELECT (SELECT count(files) FROM system.runs) BETWEEN 1 AND 3 AND (SELECT count(files) FROM system.parts) BETWEEN 1 AND 3 AS few, sum(n) AS n FROM v";
    assert_eq!(command(stored), "few,n\ntrue,270\n");
    assert!(files_in(folder.path()).len() <= 10, "{:?}", files_in(folder.path()));
}
