//! The `runfold` command. It uses the library's public API only.

mod arguments;
mod calendar;
#[cfg(feature = "cluster")]
mod cluster;
mod commands;
mod describe;
mod editor;
mod ingest;
mod messages;
mod non_finite;
mod output;
mod plot;
mod repl;
mod script;
#[cfg(feature = "server")]
mod server;
mod table;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use runfold::{Database, ErrorKind, Location};
use tokio::signal::unix::{SignalKind, signal};

use self::arguments::{Arguments, Command};
use self::messages::{note, report};
use self::output::escape_controls;
use self::script::Shell;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// DataFusion plans by recursion. This leaves room for the deepest statement that Runfold accepts.
const STACK_BYTES: usize = 64 << 20;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// By default mimalloc returns free memory each second. Having the kernel clear it again takes about 8% of a load's time.
fn keep_free_memory_longer() {
    use std::ffi::{c_int, c_long};
    const PURGE_DELAY: c_int = 15;
    const MILLISECONDS: c_long = 10_000;
    unsafe extern "C" {
        fn mi_option_set_default(option: c_int, value: c_long);
    }
    // SAFETY: the signature and the option's number are those of mimalloc.h, and no other thread exists yet.
    unsafe { mi_option_set_default(PURGE_DELAY, MILLISECONDS) }
}

fn main() -> ExitCode {
    keep_free_memory_longer();
    let arguments = Arguments::parse();
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(tracing::Level::WARN)
        .without_time()
        .with_target(false)
        .init();
    let serve = || {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(STACK_BYTES).build()?;
        let outcome = runtime.block_on(run(arguments));
        // A reader may still be waiting on a pipe.
        runtime.shutdown_timeout(std::time::Duration::from_millis(200));
        outcome
    };
    let outcome = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(serve).map(|thread| thread.join());
    match outcome.unwrap_or_else(|error| Ok(Err(error.into()))) {
        Ok(Ok(())) => ExitCode::SUCCESS,
        // Whoever was reading the output has all that they want.
        Ok(Err(error))
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Ok(Err(error)) => {
            report(&*error);
            ExitCode::FAILURE
        }
        Err(_) => ExitCode::FAILURE,
    }
}

/// Takes over SIGINT and SIGTERM now, and is ready at the first.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Says what can be done about another process's being the writer.
fn advise_on_lock(
    error: runfold::Error,
    location: Option<&std::path::PathBuf>,
) -> Box<dyn std::error::Error + Send + Sync> {
    let Some(location) = location.filter(|_| error.kind() == ErrorKind::Locked) else { return error.into() };
    let reading = format!("runfold {} --read-only", location.display());
    #[cfg(feature = "server")]
    if let Some(connecting) = server::how_to_connect(location) {
        return format!(
            "a server holds {}; connect with '{connecting}', or read it with '{reading}'",
            location.display()
        )
        .into();
    }
    format!("{error}, with '{reading}'").into()
}

async fn run(arguments: Arguments) -> Result {
    let (location, read_only) = match &arguments.command {
        None => (arguments.database.as_ref(), arguments.read_only),
        Some(Command::Ingest(ingest)) => (Some(&ingest.database), false),
        #[cfg(feature = "server")]
        Some(Command::Serve(serve)) => (Some(&serve.database), false),
        #[cfg(feature = "cluster")]
        Some(Command::Scheduler(scheduler)) => return cluster::run_scheduler(scheduler).await,
        #[cfg(feature = "cluster")]
        Some(Command::Executor(executor)) => return cluster::run_executor(executor, arguments.memory_limit).await,
        Some(Command::Backup { database, .. } | Command::Check { database }) => (Some(database), true),
    };
    let mut builder = Database::builder().read_only(read_only);
    if let Some(bytes) = arguments.memory_limit {
        builder = builder.memory_limit(bytes);
    }
    #[cfg(feature = "cluster")]
    let builder = arguments.coordinating.apply(builder);
    let database = builder.open(location.map_or(Location::Memory, Location::from)).await;
    let database = database.map_err(|error| advise_on_lock(error, location))?;
    if location.is_none() && !arguments.quiet {
        note(format_args!("This database is in memory and ends with the shell. Name a folder to keep it."));
    }
    let outcome = run_command(&database, &arguments).await;
    let closed = database.close().await;
    outcome.and(closed.map_err(Into::into))
}

async fn run_command(database: &Database, arguments: &Arguments) -> Result {
    let (mut shell, started) = (Shell::new(database, arguments), Instant::now());
    match &arguments.command {
        Some(Command::Ingest(arguments)) => ingest::run(&shell, arguments).await?,
        #[cfg(feature = "server")]
        Some(Command::Serve(arguments)) => server::run(database, arguments).await?,
        #[cfg(feature = "cluster")]
        Some(Command::Scheduler(_) | Command::Executor(_)) => {}
        Some(Command::Backup { destination, .. }) => {
            database.backup(destination).await?;
            shell.report(started, format_args!(", copied to {}", escape_controls(&destination.to_string_lossy())));
        }
        Some(Command::Check { .. }) => {
            let found = database.check().await?;
            found.problems.iter().for_each(|problem| report(problem));
            if !found.problems.is_empty() {
                return Err(
                    format!("the check found {}", output::counted(found.problems.len() as u64, "problem")).into()
                );
            }
            shell.report(
                started,
                format_args!(
                    ", {} and {} are sound",
                    output::counted(found.files as u64, "file"),
                    output::counted(found.views as u64, "view")
                ),
            );
        }
        None if arguments.scripts.0.is_empty() && std::io::stdin().is_terminal() => repl::run(&mut shell).await?,
        None => shell.run_scripts(&arguments.scripts.0).await?,
    }
    Ok(())
}
