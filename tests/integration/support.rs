//! Helpers that the tests share.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use runfold::arrow::array::RecordBatch;
use runfold::arrow::util::display::{ArrayFormatter, FormatOptions};
use runfold::datafusion::physical_plan::{collect, displayable};
use runfold::{Database, Error, Result, Session};

pub const FLIGHTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/data/flights.parquet");

/// `quick` normally, and `soak` in a soak.
pub fn rounds(quick: u64, soak: u64) -> u64 {
    if std::env::var_os("RUNFOLD_SOAK").is_some() { soak } else { quick }
}

pub fn cells(batches: &[RecordBatch]) -> Vec<Vec<String>> {
    let options = FormatOptions::new().with_null("NULL");
    let cell = |column, row| ArrayFormatter::try_new(column, &options).unwrap().value(row).to_string();
    batches
        .iter()
        .flat_map(|batch| {
            (0..batch.num_rows())
                .map(move |row| batch.columns().iter().map(|column| cell(column.as_ref(), row)).collect())
        })
        .collect()
}

pub fn joined(batches: &[RecordBatch]) -> Vec<String> {
    cells(batches).iter().map(|row| row.join(" ")).collect()
}

/// The rewrite is off, so that a query on a table is a check of its views and not one more reading of them.
pub async fn try_batches(db: &Database, sql: &str) -> Result<Vec<RecordBatch>> {
    Ok(db.sql(&format!("SET runfold.rewrite = false; {sql}")).await?.collect().await?)
}

pub async fn batches(db: &Database, sql: &str) -> Vec<RecordBatch> {
    try_batches(db, sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"))
}

/// Runs SQL and gives each row with spaces between its values.
pub async fn run(db: &Database, sql: &str) -> Vec<String> {
    joined(&batches(db, sql).await)
}

pub async fn number(db: &Database, sql: &str) -> i64 {
    run(db, sql).await[0].parse().unwrap()
}

pub async fn error(db: &Database, sql: &str) -> Error {
    try_batches(db, sql).await.expect_err(sql)
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, expected: &str) {
    assert!(text.to_string().contains(expected), "expected '{expected}' in: {}", text.to_string());
}

pub async fn assert_sound(db: &Database) {
    let problems = db.check().await.unwrap().problems;
    assert!(problems.is_empty(), "{problems:?}");
}

/// Whether two sorted results are the same, up to the rounding of floats.
pub fn are_close(left: &[Vec<String>], right: &[Vec<String>]) -> bool {
    let close = |(a, b): (&String, &String)| {
        a == b
            || a.parse::<f64>()
                .ok()
                .zip(b.parse::<f64>().ok())
                .is_some_and(|(x, y)| a.contains(['.', 'e']) && (x - y).abs() <= 1e-9 * x.abs().max(1.0))
    };
    left.len() == right.len() && left.iter().zip(right).all(|(left, right)| left.iter().zip(right).all(close))
}

/// The views that a query reads, once it is seen to give the same columns and rows without the rewrite.
pub async fn views_answering(session: &Session, query: &str) -> Vec<String> {
    let answer = async |setting: bool| {
        let frame = session.sql(&format!("SET runfold.rewrite = {setting}; {query}")).await?;
        let (context, plan) = (Arc::new(frame.task_ctx()), frame.create_physical_plan().await?);
        let text = displayable(plan.as_ref()).indent(false).to_string();
        let columns: Vec<_> =
            plan.schema().fields().iter().map(|field| (field.name().clone(), field.data_type().clone())).collect();
        let mut rows = cells(&collect(plan, context).await?);
        rows.sort();
        Ok::<_, Error>((columns, rows, text))
    };
    let (columns, expected, _) = answer(false).await.unwrap_or_else(|error| panic!("{query}: {error}"));
    let (same_columns, rows, plan) = answer(true).await.unwrap_or_else(|error| panic!("rewritten, {query}: {error}"));
    assert!(
        columns == same_columns && are_close(&rows, &expected),
        "{query}\n{plan}\n{same_columns:?} {rows:?}\n{columns:?} {expected:?}"
    );
    plan.split("RunScanExec: view=").skip(1).map(|rest| rest.split(',').next().unwrap().to_owned()).collect()
}

/// Waits for background work to make `condition` true.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition().await {
        assert!(Instant::now() < deadline, "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// A table `t`, and a view `v` whose groups are many and wide, so that a large insert's runs go to files.
pub const LEDGER: &str = "CREATE TABLE t (batch INT, note TEXT);
    CREATE VIEW v WITH (CONTINUOUS) AS SELECT note, count(*) AS n, sum(batch) FROM t GROUP BY note";
pub const SMALL_ROWS: i64 = 3;
pub const LARGE_ROWS: i64 = 140;

/// An insert into [`LEDGER`] that travels in the log.
pub fn small_insert(batch: i64) -> String {
    format!("INSERT INTO t VALUES ({batch}, 'a'), ({batch}, 'b'), ({batch}, NULL)")
}

/// An insert into [`LEDGER`] that writes files.
pub fn large_insert(batch: i64) -> String {
    format!("INSERT INTO t SELECT {batch}, i || repeat('x', 8000) FROM generate_series(1, {LARGE_ROWS}) AS i")
}

/// Commits enough that closing the database checkpoints it.
pub async fn close_with_checkpoint(db: Database) {
    for _ in 0..8 {
        run(&db, "CREATE TABLE padding (x INT); DROP TABLE padding").await;
    }
    db.close().await.unwrap();
}

/// Every file under a folder, in order.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let pattern = format!("{}/**/*", glob::Pattern::escape(folder.to_str().unwrap()));
    glob::glob(&pattern).unwrap().flatten().filter(|path| path.is_file()).collect()
}

pub fn copy_of(folder: &Path) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in files_in(folder) {
        let target = copy.path().join(file.strip_prefix(folder).unwrap());
        std::fs::create_dir_all(target.parent().unwrap()).unwrap();
        std::fs::copy(file, target).unwrap();
    }
    copy
}

pub fn runfold() -> Command {
    Command::new(env!("CARGO_BIN_EXE_runfold"))
}

/// The standard output of a command that must succeed.
#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

/// The standard error of a command that must exit with status 1.
#[track_caller]
pub fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// Whether `.ci/run` has set this variable, for something that it installs. If not, the test says that it is skipped.
pub fn is_provided(variable: &str) -> bool {
    let is_set = std::env::var_os(variable).is_some();
    if !is_set {
        // Written directly, since the test harness would swallow a print.
        let _ = writeln!(std::io::stderr(), "skipped: a test that needs {variable}, which .ci/run sets");
    }
    is_set
}

/// One of the programs that `.ci/run` installs.
pub fn tool(name: &str) -> Option<Command> {
    is_provided("RUNFOLD_TEST_TOOLS")
        .then(|| Command::new(Path::new(&std::env::var("RUNFOLD_TEST_TOOLS").unwrap()).join(name)))
}

/// Runs a file of `tests/clients`.
pub fn pytest(file: &str, variables: &[(&str, &str)]) {
    let Some(mut python) = tool("python") else { return };
    python.args(["-B", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]).envs(variables.iter().copied());
    let output = python.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/clients").join(file)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

/// A process in the background, whose standard error is kept. It is killed when dropped.
pub struct Background {
    pub child: Child,
    lines: std::sync::mpsc::Receiver<String>,
    pub seen: String,
}

impl Background {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(child.stderr.take().unwrap()), std::sync::mpsc::channel());
        std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, lines, seen: String::new() }
    }

    /// Waits for a line that has `text`, and gives the word after that.
    #[track_caller]
    pub fn word_after(&mut self, text: &str) -> String {
        loop {
            let Ok(line) = self.lines.recv_timeout(Duration::from_secs(60)) else {
                panic!("no '{text}' in: {}", self.seen)
            };
            self.seen += &format!("{line}\n");
            if let Some((_, rest)) = line.split_once(text) {
                return rest.split_whitespace().next().unwrap_or_default().trim_end_matches('.').into();
            }
        }
    }

    pub fn terminate(&self) {
        stdout(Command::new("sh").args(["-c", &format!("kill -TERM {}", self.child.id())]));
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A query's rows as CSV, read beside any writer.
pub fn read_csv(database: &Path, sql: &str) -> String {
    let output = stdout(runfold().arg(database).args(["--read-only", "-q", "--format", "csv", "-c", sql]));
    output.split_once('\n').unwrap().1.trim_end().into()
}
