//! `runfold ingest`.

use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use indicatif::HumanCount;
use parking_lot::Mutex;
use runfold::{ByteStream, Database, Ingest, Ingested, ReadOptions, unless_cancelled};

use crate::arguments::{IngestArguments, Reading};
use crate::messages::{note, notice, report};
use crate::output::{counted, escape_controls};
use crate::script::Shell;
use crate::{Result, stop_signal};

/// Ctrl-C also stops whatever feeds the pipe. This is long enough to commit its last rows.
const LAST_ROWS_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Tally {
    rows: u64,
    loaded: u64,
    skipped: u64,
    failed: u64,
}

/// An ingest that reports each failure as it comes and, if `is_verbose`, each load.
pub fn prepare(
    database: &Database,
    (table, paths): (&str, &[String]),
    reading: &Reading,
    is_verbose: bool,
) -> Result<(Ingest, Arc<Mutex<Tally>>)> {
    let options = reading.options().try_fold(ReadOptions::default(), |all, (name, value)| all.with(name, &value))?;
    let tally = Arc::new(Mutex::new(Tally::default()));
    let counting = Arc::clone(&tally);
    let observer = move |name: &str, outcome: &Ingested, notices: Vec<String>| {
        notices.iter().for_each(|text| notice(&format!("{name}: {text}")));
        let mut tally = counting.lock();
        match outcome {
            Ingested::Loaded(rows) => {
                (tally.rows, tally.loaded) = (tally.rows + rows, tally.loaded + 1);
                if is_verbose && *rows > 0 {
                    note(format_args!("{}: {}", escape_controls(name), counted(*rows, "row")));
                }
            }
            Ingested::Failed(error) => {
                tally.failed += 1;
                report(error);
            }
            _ => tally.skipped += 1,
        }
    };
    let ingest = database.ingest(table, paths).options(options).add_columns(reading.add_columns).observe(observer);
    Ok((reading.on_conflict.iter().fold(ingest, Ingest::on_conflict), tally))
}

/// Reads on a thread of its own, which a silent pipe may block for good.
fn bytes_of(mut source: std::fs::File) -> ByteStream {
    let (sender, mut receiver) = tokio::sync::mpsc::channel(16);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let read @ (Ok(1..) | Err(_)) = source.read(&mut buffer) {
            let is_last = read.is_err();
            if sender.blocking_send(read.map(|length| buffer[..length].to_vec())).is_err() || is_last {
                break;
            }
        }
    });
    let reads = futures::stream::poll_fn(move |task| receiver.poll_recv(task)).ready_chunks(8);
    reads.map(|reads| reads.into_iter().collect::<std::io::Result<Vec<_>>>().map(|reads| reads.concat().into())).boxed()
}

/// Standard input or a named pipe, if that is what the paths are.
fn stream_in(paths: &[String]) -> Result<Option<(&str, std::fs::File)>> {
    use std::os::fd::AsFd;
    use std::os::unix::fs::FileTypeExt;
    Ok(match paths {
        [only] if only == "-" || only == "/dev/stdin" => {
            Some(("standard input", std::io::stdin().as_fd().try_clone_to_owned()?.into()))
        }
        [only] if std::fs::metadata(only).is_ok_and(|it| it.file_type().is_fifo()) => {
            Some((only, std::fs::File::open(only)?))
        }
        _ => None,
    })
}

pub async fn run(shell: &Shell, arguments: &IngestArguments) -> Result {
    let (started, progress, IngestArguments { table, paths, watch, reading, .. }) =
        (Instant::now(), shell.progress(), arguments);
    let stream = stream_in(paths)?;
    let is_stream = stream.is_some();
    let (ingest, tally) = prepare(&shell.database, (table, paths), reading, *watch && !is_stream && !shell.is_quiet)?;
    let stop = stop_signal()?;
    let outcome = match stream {
        Some((name, source)) if std::io::IsTerminal::is_terminal(&source) => {
            return Err(format!("{name} is a terminal; name files to load, or pipe rows in").into());
        }
        Some((name, source)) => {
            let (is_live, stop) = (!source.metadata()?.is_file(), async {
                stop.await;
                tokio::time::sleep(LAST_ROWS_PATIENCE).await;
            });
            unless_cancelled(ingest.stream(name, bytes_of(source), is_live), stop).await.map(drop)
        }
        None if *watch => tokio::select! {
            outcome = ingest.watch() => outcome.map(drop),
            () = stop => Ok(()),
        },
        // Whenever it stops, each file is either loaded and recorded or neither.
        None => tokio::select! {
            outcome = ingest.into_future() => outcome.map(drop),
            () = stop => return Err("interrupted; run it again to load the remaining files".into()),
        },
    };
    drop(progress);
    let Tally { rows, loaded, skipped, failed } = *tally.lock();
    let mut files = if is_stream { String::new() } else { format!(" from {}", counted(loaded, "file")) };
    files.extend((skipped > 0).then(|| format!(", {skipped} already loaded")));
    files.extend((failed > 0).then(|| format!(", {failed} failed")));
    if outcome.is_ok() || failed > 0 {
        let rate = HumanCount((rows as f64 / started.elapsed().as_secs_f64()) as u64);
        shell.report(started, format_args!(", {} inserted{files} ({rate} rows/s)", counted(rows, "row")));
    }
    match outcome {
        Err(error) if failed > 0 && matches!(error.kind(), runfold::ErrorKind::Invalid | runfold::ErrorKind::Limit) => {
            Err(format!(
                "{} not loaded",
                if failed == 1 { "1 file was".into() } else { format!("{failed} files were") }
            )
            .into())
        }
        outcome => Ok(outcome?),
    }
}
