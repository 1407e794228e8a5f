//! `runfold ingest`: each file once, through reruns, kills and watching; and pipes.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::support::*;

const TOTALS: &str =
    "CREATE TABLE t (file INT, x INT); CREATE VIEW v WITH (CONTINUOUS) AS SELECT file, count(*) AS n FROM t GROUP BY 1";

fn rows(file: usize, count: usize) -> String {
    format!("file,x\n{}", (0..count).map(|x| format!("{file},{x}\n")).collect::<String>())
}

/// A database with [`TOTALS`], and an empty folder beside it.
fn set_up() -> (tempfile::TempDir, std::path::PathBuf, std::path::PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let (db, drops) = (folder.path().join("db"), folder.path().join("drops"));
    std::fs::create_dir(&drops).unwrap();
    stdout(runfold().arg(&db).args(["-c", TOTALS]));
    (folder, db, drops)
}

fn ingest(db: &Path, path: &Path) -> Command {
    let mut command = runfold();
    command.arg("ingest").arg(db).arg("t").arg(path);
    command
}

async fn wait_for(db: &Path, sql: &str, expected: &str) {
    eventually(expected, async || read_csv(db, sql) == expected).await;
}

#[test]
fn a_rerun_loads_only_what_is_new_and_reports_what_has_changed() {
    let (_folder, db, drops) = set_up();
    let write = |name: &str, text: &str| std::fs::write(drops.join(name), text).unwrap();
    write("1.csv", &rows(1, 10));
    write("2.csv", "file,x\n2,1\n2,oops\n");
    write("3.csv", &rows(3, 10));
    let report = failure(&mut ingest(&db, &drops));
    assert_mentions(&report, "2.csv: line 3: column x: 'oops'");
    assert_mentions(&report, "20 rows inserted from 2 files, 1 failed");
    assert_eq!(
        read_csv(&db, "SELECT row_count, error IS NULL FROM system.files ORDER BY path"),
        "10,true\n0,false\n10,true"
    );

    // The same bytes again are no change, and another name for a file is the same file.
    write("1.csv", &rows(1, 10));
    write("2.csv", &rows(2, 5));
    let output = ingest(&db, &drops.join("../drops/*")).output().unwrap();
    assert_mentions(String::from_utf8_lossy(&output.stderr), "5 rows inserted from 1 file, 2 already loaded");
    write("3.csv", &rows(4, 10));
    assert_mentions(failure(&mut ingest(&db, &drops)), "3.csv: it has changed since it was loaded");
    assert_eq!(read_csv(&db, "SELECT * FROM v ORDER BY 1"), "1,10\n2,5\n3,10");

    stdout(runfold().arg(&db).args(["-c", "TRUNCATE t"]));
    stdout(&mut ingest(&db, &drops));
    assert_eq!(read_csv(&db, "SELECT * FROM v ORDER BY 1"), "1,10\n2,5\n4,10");
}

#[test]
fn kills_in_the_middle_of_fifty_files_leave_exact_counts() {
    let (_folder, db, drops) = set_up();
    // Some travel in the log, and some in files of their own.
    let size = |file: usize| if file.is_multiple_of(5) { 150_000 } else { 2000 };
    (0..50).for_each(|file| std::fs::write(drops.join(format!("{file:02}.csv")), rows(file, size(file))).unwrap());
    let loaded = || read_csv(&db, "SELECT count(*) FROM system.files").parse::<usize>().unwrap();
    for at_least in [1, 15] {
        let mut running = Background::start(&mut ingest(&db, &drops));
        while loaded() < at_least {}
        running.kill();
        assert!(loaded() < 50);
        assert_eq!(read_csv(&db, "SELECT count(*) FROM t"), read_csv(&db, "SELECT sum(row_count) FROM system.files"));
    }
    stdout(&mut ingest(&db, &drops));
    let expected: Vec<_> = (0..50).map(|file| format!("{file},{}", size(file))).collect();
    assert_eq!(read_csv(&db, "SELECT * FROM v ORDER BY 1"), expected.join("\n"));
    stdout(runfold().arg("check").arg(&db));
}

#[tokio::test]
async fn watching_loads_complete_files_and_carries_on_past_bad_ones() {
    let (_folder, db, drops) = set_up();
    let mut watcher = Background::start(ingest(&db, &drops).arg("--watch"));
    let mut slow = std::fs::File::create(drops.join("slow.csv")).unwrap();
    slow.write_all(rows(1, 3).as_bytes()).unwrap();
    for name in ["_SUCCESS", ".hidden.csv", "4.csv.tmp", "4.tmp.csv", "~$4.csv"] {
        std::fs::write(drops.join(name), rows(4, 1)).unwrap();
    }
    std::fs::write(drops.join("bad.parquet"), "not really").unwrap();
    watcher.word_after("bad.parquet: it is not a Parquet file");
    std::fs::write(drops.join("later.csv"), rows(2, 4)).unwrap();
    wait_for(&db, "SELECT * FROM v", "2,4").await;
    slow.write_all(b"1,3\n").unwrap();
    drop(slow);
    wait_for(&db, "SELECT * FROM v ORDER BY 1", "1,4\n2,4").await;
    watcher.terminate();
    watcher.word_after("8 rows inserted from 2 files, 1 failed");
    assert!(watcher.child.wait().unwrap().success());
    assert_eq!(read_csv(&db, "SELECT count(*), count(error) FROM system.files"), "3,1");
}

#[tokio::test]
async fn a_pipe_is_committed_while_it_stays_open() {
    let (_folder, db, _) = set_up();
    let mut running = Background::start(ingest(&db, Path::new("-")).args(["--format", "json", "--add-columns"]));
    let mut pipe = running.child.stdin.take().unwrap();
    pipe.write_all(b"{\"file\": 1}\n{\"file\": 2, \"x\": 1").unwrap();
    wait_for(&db, "SELECT * FROM v", "1,1").await;
    pipe.write_all(b"7, \"extra\": true}\n").unwrap();
    wait_for(&db, "SELECT max(x) FROM t", "17").await;
    assert_eq!(read_csv(&db, "SELECT count(extra) FROM t"), "1");
    tokio::time::sleep(Duration::from_millis(10)).await;
    pipe.write_all(b"{\"x\": \"oops\"}\n").unwrap();
    running.word_after("line 3: column x: 'oops'");
    assert_mentions(&running.seen, "the first 2 rows are committed");
    assert_eq!(running.child.wait().unwrap().code(), Some(1));
}

#[test]
fn a_file_that_is_moved_is_not_loaded_again() {
    let (_folder, db, drops) = set_up();
    std::fs::write(drops.join("room.temp.csv"), rows(1, 10)).unwrap();
    stdout(&mut ingest(&db, &drops));
    std::fs::create_dir(drops.join("done")).unwrap();
    std::fs::rename(drops.join("room.temp.csv"), drops.join("done/1.csv")).unwrap();
    stdout(&mut ingest(&db, &drops));
    assert_eq!(read_csv(&db, "SELECT * FROM v"), "1,10");
}

#[test]
fn a_later_file_that_needs_an_option_is_the_one_that_is_refused() {
    let (folder, _, drops) = set_up();
    let db = folder.path().join("new");
    std::fs::write(drops.join("1.csv"), "a,b\n1,2\n").unwrap();
    std::fs::write(drops.join("2.csv"), "a,b\n1,NA\n").unwrap();
    assert_mentions(failure(&mut ingest(&db, &drops)), "2.csv: line 2: column b: 'NA'");
    stdout(ingest(&db, &drops).args(["--null", "NA"]));
    assert_eq!(read_csv(&db, "SELECT count(*), sum(b) FROM t"), "2,2");
}

#[test]
fn a_later_file_that_fails_has_no_say_in_the_types() {
    let (folder, _, drops) = set_up();
    let db = folder.path().join("new");
    std::fs::write(drops.join("1.csv"), rows(1, 2)).unwrap();
    std::fs::write(drops.join("2.csv"), format!("file,x\n2,junk\n{}2,3,4\n", "2,1\n".repeat(300_000))).unwrap();
    assert_mentions(failure(&mut ingest(&db, &drops)), "2.csv");
    assert_eq!(read_csv(&db, "SELECT arrow_typeof(x), count(*) FROM t GROUP BY 1"), "Int64,2");
}
