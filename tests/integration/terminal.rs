//! The shell in a real pseudo-terminal, judged by what is on the screen.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use portable_pty::{Child, CommandBuilder, PtySize, native_pty_system};

use crate::support::*;

const COLUMNS: u16 = 60;

struct Terminal {
    child: Box<dyn Child + Send + Sync>,
    keys: Box<dyn Write + Send>,
    output: Receiver<Vec<u8>>,
    screen: vt100::Parser,
}

impl Terminal {
    /// `home` holds the history.
    fn start(home: &Path, arguments: &[&str], has_colour: bool) -> Self {
        let pair = native_pty_system().openpty(PtySize { rows: 70, cols: COLUMNS, ..PtySize::default() }).unwrap();
        let mut command = CommandBuilder::new(env!("CARGO_BIN_EXE_runfold"));
        command.env_clear();
        command.env("TERM", "xterm-256color");
        command.env("HOME", home);
        if !has_colour {
            command.env("NO_COLOR", "1");
        }
        command.args(arguments);
        let (child, mut reader) = (pair.slave.spawn_command(command).unwrap(), pair.master.try_clone_reader().unwrap());
        let (sender, output) = channel();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                let _ = sender.send(buffer[..length].to_vec());
            }
        });
        Self {
            child,
            keys: pair.master.take_writer().unwrap(),
            output,
            screen: vt100::Parser::new(70.try_into().unwrap(), COLUMNS.try_into().unwrap(), 0),
        }
    }

    #[track_caller]
    fn wait_until(&mut self, is_ready: impl Fn(&str) -> bool) -> String {
        loop {
            let text = self.screen.screen().contents();
            if is_ready(&text) {
                return text;
            }
            let Ok(bytes) = self.output.recv_timeout(Duration::from_secs(60)) else {
                panic!("the screen stayed at:\n{text}")
            };
            self.screen.process(&bytes);
        }
    }

    #[track_caller]
    fn press(&mut self, keys: &str, expected: &str) -> String {
        self.keys.write_all(keys.as_bytes()).unwrap();
        self.wait_until(|screen| screen.contains(expected))
    }

    #[track_caller]
    fn prompt(&mut self) -> String {
        self.wait_until(|screen| screen.trim_end().ends_with("runfold>"))
    }

    /// Waits for the prompt, and clears the screen.
    #[track_caller]
    fn clear(&mut self) -> &mut Self {
        self.prompt();
        self.keys.write_all(b"\x0c").unwrap();
        self.wait_until(|screen| screen.trim() == "runfold>");
        self
    }

    /// The screen once the line has been run.
    #[track_caller]
    fn enter(&mut self, line: &str) -> String {
        self.clear().press(&format!("{line}\r"), "\nrunfold>")
    }

    fn has_colour(&self) -> bool {
        let cells = (0..70).flat_map(|row| (0..COLUMNS).map(move |column| (row, column)));
        cells
            .filter_map(|(row, column)| self.screen.screen().cell(row, column))
            .any(|cell| cell.fgcolor() != vt100::Color::Default)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
    }
}

#[test]
fn editing_completion_and_history() {
    let home = tempfile::tempdir().unwrap();
    let mut shell = Terminal::start(home.path(), &[], true);
    shell.enter("CREATE TABLE readings AS SELECT 41 AS \"Device Id\", 2 AS humidity;");
    assert!(shell.has_colour());
    shell.clear().press("sel\t", "runfold> select");
    shell.press(" hum\t", "select humidity");
    shell.press(", dev\t", "humidity, \"Device Id\"");
    shell.press("\rfrom rea\t", "\nfrom readings");
    // Back up into the first line, and add to its end.
    shell.press(";\x1b[A\x05 + 1\r", " 42 |");
    assert_mentions(shell.enter("\\d readings"), "| humidity  | bigint |");
    assert_mentions(shell.enter("\\?"), "\\watch");
    shell.enter("\\timing off");
    shell.enter("\\pset format csv");
    assert!(shell.enter("SELECT 1 AS a;").ends_with("a\n1\nrunfold> "));
    shell.clear().keys.write_all(b"\\q\r").unwrap();
    assert!(shell.child.wait().unwrap().success());

    assert!(home.path().join(".local/state/runfold/history").exists());
    let mut shell = Terminal::start(home.path(), &[], false);
    shell.clear().press("\x1b[A\x1b[A\r", "| 1 |");
    assert_mentions(shell.enter("SELECT nope;"), "Error: column nope");
    assert!(!shell.has_colour());
}

#[test]
fn control_c_cancels_the_statement_and_not_the_shell() {
    let home = tempfile::tempdir().unwrap();
    let mut shell = Terminal::start(home.path(), &[], true);
    shell.enter("CREATE TABLE t (x BIGINT);");
    for endless in [
        "SELECT sum(i) FROM generate_series(1, 1e15::BIGINT) i;",
        "INSERT INTO t SELECT 1 FROM range(1e15::BIGINT) WHERE random() > 1;",
    ] {
        shell.clear().press(&format!("{endless}\r"), ";");
        std::thread::sleep(Duration::from_secs(1));
        shell.press("\x03", "the statement was cancelled");
    }
    shell.clear().press("SELECT 'unfinished\r", "unfinished");
    shell.press("\x03", "\nrunfold>");
    assert_mentions(shell.enter("SELECT count(*) + 7 AS n FROM t;"), "| 7 |");
}

#[test]
fn tables_fit_the_screen() {
    let home = tempfile::tempdir().unwrap();
    let mut shell = Terminal::start(home.path(), &[], true);
    let screen = shell.enter("SELECT i, repeat('漢', i) AS a, repeat('x', 99) AS b FROM generate_series(1, 1000) i;");
    let table: Vec<_> = screen.lines().filter(|line| line.starts_with(['+', '|'])).collect();
    assert_eq!(table.len(), 45, "{screen}");
    assert!(
        table
            .iter()
            .all(|line| console::measure_text_width(line) == table[0].len() && table[0].len() <= COLUMNS.into()),
        "{screen}"
    );
    ["|    1 | 漢 ", "| 1000 | 漢漢", "x… |", "1000 rows, 40 shown"]
        .iter()
        .for_each(|expected| assert_mentions(&screen, expected));
    let columns: Vec<_> = (10..40).map(|number| format!("{number} c{number}")).collect();
    let screen = shell.enter(&format!("SELECT {};", columns.join(",")));
    ["| c10 | c11 |", "| … |", "| c39 |", "30 columns, 9 shown"]
        .iter()
        .for_each(|expected| assert_mentions(&screen, expected));
}

#[test]
fn a_plot_is_redrawn_as_another_process_commits() {
    let home = tempfile::tempdir().unwrap();
    let db = home.path().join("db");
    let write = |sql: &str| stdout(runfold().arg(&db).args(["-c", sql]));
    write(
        "CREATE TABLE t (day DATE, site TEXT, n INT); INSERT INTO t VALUES ('2026-01-01', 'east', 10), ('2026-01-09', 'east', 40), ('2026-01-05', 'west', 25)",
    );
    let mut shell = Terminal::start(home.path(), &[db.to_str().unwrap(), "--read-only"], false);
    shell.enter("SELECT * FROM t;");
    let screen = shell.enter("\\plot");
    ["40.0│", "10.0│•", "2026-01-01", "2026-01-09", "• east   + west"]
        .iter()
        .for_each(|expected| assert_mentions(&screen, expected));
    shell.enter("SELECT site, sum(n) FROM t GROUP BY 1 ORDER BY 1;");
    assert_mentions(shell.enter("\\plot"), &format!("east 50 {}\nwest 25 {}\n", "█".repeat(52), "█".repeat(26)));
    shell.clear().press("\\watch\r", "Ctrl-C stops");
    write("INSERT INTO t VALUES ('2026-01-10', 'west', 50)");
    shell.press("", "west 75 █");
    shell.press("\x03", "runfold>");
}

#[test]
fn long_jobs_show_their_progress() {
    let home = tempfile::tempdir().unwrap();
    let (db, file) = (home.path().join("db"), home.path().join("rows.csv"));
    std::fs::write(&file, format!("x\n{}", (0..1_500_000).map(|x| format!("{x}\n")).collect::<String>())).unwrap();
    stdout(runfold().arg(&db).args([
        "-c",
        "CREATE TABLE t (x INT); CREATE VIEW v WITH (CONTINUOUS) AS SELECT x % 9, count(DISTINCT x) FROM t GROUP BY 1",
    ]));
    let mut ingest = Terminal::start(home.path(), &["ingest", db.to_str().unwrap(), "t", file.to_str().unwrap()], true);
    assert_mentions(ingest.press("", " left"), "rows/s");
    assert!(ingest.press("", "(").starts_with("Elapsed"));
    assert!(ingest.child.wait().unwrap().success());
    let mut shell = Terminal::start(home.path(), &[db.to_str().unwrap()], true);
    for job in ["REBUILD VIEW v;\r", "VACUUM FULL;\r"] {
        shell.clear().press(job, "rows/s");
    }
}
