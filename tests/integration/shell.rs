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
    let far = "SELECT {at: arrow_cast(9000000000000000000, 'Timestamp(µs)')}";
    assert_mentions(failure(runfold().args(["--format", "json", "-c", far])), "is out of the calendar's range");
    let near = "SELECT [arrow_cast(x, 'Date32')] AS l FROM (VALUES (0), (2000000000)) AS v (x) LIMIT 1";
    assert_eq!(stdout(runfold().args(["--format", "ndjson", "-c", near])), "{\"l\":[\"1970-01-01\"]}\n");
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
fn errors_point_at_their_place_and_suggest_the_near_name() {
    let error = |sql| failure(runfold().args(["-q", "-c", "CREATE TABLE readings (device INT, 温度 INT)", "-c", sql]));
    assert_eq!(
        error("SELECT 温度,\n  温度, devcie FROM readings"),
        "Error: column devcie does not exist; did you mean device?\nLINE 2:   温度, devcie FROM readings\n                ^\n"
    );
    assert_mentions(
        error("SELECT * FROM reading"),
        "did you mean readings?\nLINE 1: SELECT * FROM reading\n                      ^",
    );
    assert_mentions(error("INSERT INTO reading VALUES (1, 2)"), "did you mean readings?");
    assert_mentions(error("SELECT 1 +* 2"), "LINE 1: SELECT 1 +* 2\n                  ^");
}

#[test]
fn commands_work_in_scripts() {
    let folder = tempfile::tempdir().unwrap();
    let (script, endless) = (folder.path().join("my script.sql"), folder.path().join("endless.sql"));
    std::fs::write(
        &script,
        format!("{LEDGER};\n-- a comment\n\\pset format csv\n{};\n\\d\n\\d v\n\\q\nSELECT nope;", small_insert(1)),
    )
    .unwrap();
    let output = stdout(runfold().args(["-q", "-c", &format!("\\i {}", script.display())]));
    for expected in [
        "\nt,table,3,",
        "\nv,continuous view,3,",
        "n,bigint\n",
        "Definition: SELECT note,",
        "Groups: 3\nRuns: 1\n",
        "per group: 1.0",
    ] {
        assert_mentions(&output, expected);
    }
    std::fs::write(&endless, format!("\\i {}", endless.display())).unwrap();
    assert_mentions(failure(runfold().arg("-f").arg(&endless)), "does a file include itself?");
    std::fs::write(&endless, "SELECT 1;\n\nSELECT\n  nope;").unwrap();
    assert_mentions(
        failure(runfold().arg("-f").arg(&endless)),
        "endless.sql: line 3: column nope does not exist\nLINE 4:   nope;",
    );
}

#[test]
fn a_closed_pipe_ends_quietly() {
    use std::process::Stdio;
    for format in ["csv", "ndjson", "table"] {
        let mut command = runfold();
        command.args(["-q", "--format", format, "-c", "SELECT * FROM generate_series(1, 10000000000)"]);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        std::io::Read::read_exact(&mut child.stdout.take().unwrap(), &mut [0; 100]).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
    }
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
