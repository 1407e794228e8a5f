//! Real processes: killed, competing, and reading beside each other.

use std::io::{BufRead, BufReader, PipeReader, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use runfold::Database;

use crate::support::*;

/// A running shell, driven through pipes.
pub struct Shell {
    child: Child,
    input: ChildStdin,
    output: BufReader<PipeReader>,
}

impl Shell {
    pub fn start(command: &mut Command) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut child = command
            .args(["--format", "csv"])
            .stdin(Stdio::piped())
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn()
            .unwrap();
        // The command holds the pipe's other end, which would hide the child's death.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        Self { input: child.stdin.take().unwrap(), child, output: BufReader::new(reader) }
    }

    fn send(&mut self, sql: &str) {
        let _ = writeln!(self.input, "{sql};");
    }

    /// The lines before the next acknowledgement; an error if the process ends first.
    fn answer(&mut self) -> Result<Vec<String>, Vec<String>> {
        let mut lines = Vec::new();
        for line in (&mut self.output).lines().map_while(Result::ok).filter(|line| !line.starts_with("This database")) {
            if line.starts_with("Elapsed") {
                return Ok(lines);
            }
            lines.push(line);
        }
        Err(lines)
    }

    pub fn ask(&mut self, sql: &str) -> Result<Vec<String>, Vec<String>> {
        self.send(sql);
        self.answer()
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn kill_nine_loses_no_acknowledged_commit() {
    const KILLS_PER_DATABASE: u64 = 10;
    let mut random = StdRng::seed_from_u64(9);
    for _ in 0..rounds(20, 1000) / KILLS_PER_DATABASE {
        let (folder, mut expected, mut next_batch) = (tempfile::tempdir().unwrap(), Vec::new(), 0);
        stdout(runfold().arg(folder.path()).args(["-c", LEDGER]));
        for _ in 0..KILLS_PER_DATABASE {
            // With this little memory, a checkpoint is due after every other medium insert.
            let mut shell = Shell::start(runfold().arg(folder.path()).args(["--memory-limit", "48m"]));
            let mut sent = Vec::new();
            for batch in next_batch..next_batch + 40 {
                let (sql, rows) = match random.random_range(0..8) {
                    0 => (large_insert(batch), LARGE_ROWS),
                    1 | 2 => (format!("{} LIMIT 50", large_insert(batch)), 50),
                    _ => (small_insert(batch), SMALL_ROWS),
                };
                shell.send(&sql);
                sent.push(format!("{batch} {rows}"));
            }
            let mut acknowledged = random.random_range(0..12);
            (0..acknowledged).for_each(|_| assert_eq!(shell.answer(), Ok(Vec::new())));
            std::thread::sleep(Duration::from_micros(random.random_range(0..30_000)));
            shell.child.kill().unwrap();
            acknowledged += std::iter::from_fn(|| shell.answer().ok()).count();
            drop(shell);

            let db = Database::builder().read_only(true).open(folder.path()).await.unwrap();
            let found = run(&db, "SELECT batch, count(*) FROM t GROUP BY batch ORDER BY batch").await;
            // The statement in flight may have committed without saying so.
            let committed = acknowledged + usize::from(found.len() > expected.len() + acknowledged);
            expected.extend(sent.drain(..committed));
            assert_eq!(found, expected);
            assert_sound(&db).await;
            next_batch += 40;
        }
    }
}

#[test]
fn a_second_writer_is_refused_and_readers_see_each_commit() {
    let folder = tempfile::tempdir().unwrap();
    stdout(runfold().arg(folder.path()).args(["-c", LEDGER]));
    let (mut writer, mut reader) =
        (Shell::start(runfold().arg(folder.path())), Shell::start(runfold().arg(folder.path()).arg("--read-only")));
    for batch in 1..=6 {
        writer.ask(&large_insert(batch)).unwrap();
        assert_eq!(reader.ask("SELECT max(n) AS n FROM v").unwrap(), ["n".to_owned(), batch.to_string()]);
    }
    assert_mentions(failure(runfold().arg(folder.path()).args(["-c", "SELECT 1"])), "already open for writing");
    assert_mentions(reader.ask(&small_insert(0)).unwrap_err().concat(), "read-only");

    let copy = tempfile::tempdir().unwrap();
    stdout(runfold().arg("backup").args([folder.path(), copy.path()]));
    assert_mentions(failure(runfold().arg("backup").args([folder.path(), copy.path()])), "already holds a database");
    stdout(runfold().arg("check").arg(copy.path()));
    let file = files_in(&copy.path().join("data")).remove(0);
    std::fs::write(&file, "junk").unwrap();
    assert_mentions(failure(runfold().arg("check").arg(copy.path())), file.file_name().unwrap().to_str().unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_readers_files_outlive_compaction_until_it_dies() {
    let folder = tempfile::tempdir().unwrap();
    let db = Database::open(folder.path()).await.unwrap();
    run(&db, &format!("{LEDGER}; {}", large_insert(1))).await;
    let (old_files, mut reader) =
        (files_in(&folder.path().join("data")), Shell::start(runfold().arg(folder.path()).arg("--read-only")));
    reader.ask("BEGIN").unwrap();
    run(&db, &format!("{}; {}; {}", large_insert(2), large_insert(3), large_insert(4))).await;
    eventually("a merge", async || number(&db, "SELECT runs FROM system.views").await == 1).await;
    close_with_checkpoint(db).await;
    let _writer = Database::open(folder.path()).await.unwrap();
    assert_eq!(reader.ask("SELECT max(n) AS n, (SELECT max(batch) FROM t) AS b FROM v").unwrap(), ["n,b", "1,1"]);
    drop(reader);
    eventually("the old files to go", async || old_files.iter().all(|file| !file.exists())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_carries_on_while_writers_come_and_go() {
    let folder = tempfile::tempdir().unwrap();
    stdout(runfold().arg(folder.path()).args(["-c", LEDGER]));
    let (reader, path) =
        (Database::builder().read_only(true).open(folder.path()).await.unwrap(), folder.path().to_owned());
    let writers = tokio::spawn(async move {
        for batch in 0..100 {
            run(&Database::open(&path).await.unwrap(), &small_insert(batch)).await;
        }
    });
    while !writers.is_finished() {
        reader.begin().await.unwrap();
    }
    writers.await.unwrap();
    assert_eq!(number(&reader, "SELECT sum(n) FROM v").await, 100 * SMALL_ROWS);
}
