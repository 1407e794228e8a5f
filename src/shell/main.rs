//! The `runfold` command. It uses the library's public API only.

mod arguments;
mod non_finite;
mod output;
mod repl;
mod script;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use runfold::{Database, Location};

use self::arguments::{Arguments, Command};
use self::output::{escape_controls, note};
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
        tokio::runtime::Builder::new_multi_thread()
            .enable_all()
            .thread_stack_size(STACK_BYTES)
            .build()?
            .block_on(run(arguments))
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

fn report(error: &dyn std::error::Error) {
    note(format_args!("Error: {}", error.to_string().lines().map(escape_controls).collect::<Vec<_>>().join("\n")));
}

async fn run(arguments: Arguments) -> Result {
    let (location, read_only) = match &arguments.command {
        None => (arguments.database.as_ref(), arguments.read_only),
        Some(Command::Ingest { database, .. }) => (Some(database), false),
        Some(Command::Backup { database, .. } | Command::Check { database }) => (Some(database), true),
    };
    let mut builder = Database::builder().read_only(read_only);
    if let Some(bytes) = arguments.memory_limit {
        builder = builder.memory_limit(bytes);
    }
    let database = builder.open(location.map_or(Location::Memory, Location::from)).await?;
    if location.is_none() && !arguments.quiet {
        note(format_args!("This database is in memory and ends with the shell. Name a folder to keep it."));
    }
    let outcome = run_command(&database, &arguments).await;
    let closed = database.close().await;
    outcome.and(closed.map_err(Into::into))
}

async fn run_command(database: &Database, arguments: &Arguments) -> Result {
    let (shell, started) = (Shell::new(database.session(), arguments), Instant::now());
    match &arguments.command {
        Some(Command::Ingest { table, paths, .. }) => {
            shell.report_inserted(started, database.ingest(table, paths).await?)
        }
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
        None if arguments.scripts.0.is_empty() && std::io::stdin().is_terminal() => repl::run(&shell).await?,
        None => shell.run_scripts(&arguments.scripts.0).await?,
    }
    Ok(())
}
