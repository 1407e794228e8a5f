//! `runfold scheduler`, `runfold executor` and `--cluster`.

use clap::Args;
use runfold::Builder;

use crate::messages::note;
use crate::{Result, stop_signal};

const TRUST: &str = "It has no authentication or encryption. Listen only on loopback or a private network.";

#[derive(Args)]
pub struct Coordinating {
    /// Send large loads, backfills, merges and scans to this scheduler's executors
    #[arg(long, value_name = "HOST:PORT", global = true)]
    cluster: Option<String>,
    /// The fewest rows that are worth sending [default: 1000000]
    #[arg(long, value_name = "ROWS", global = true, requires = "cluster")]
    cluster_min_rows: Option<u64>,
}

impl Coordinating {
    pub fn apply(&self, builder: Builder) -> Builder {
        self.cluster_min_rows
            .into_iter()
            .fold(self.cluster.iter().fold(builder, Builder::cluster), Builder::cluster_min_rows)
    }
}

#[derive(Args)]
#[command(after_help = TRUST)]
pub struct SchedulerArguments {
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50050")]
    listen: String,
}

#[derive(Args)]
#[command(after_help = TRUST)]
pub struct ExecutorArguments {
    #[arg(long, value_name = "HOST:PORT")]
    scheduler: String,
    /// It uses this port and the next; port 0 picks two free ones
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:0")]
    listen: String,
    /// How many tasks to run at once [default: one for each core]
    #[arg(long, value_name = "COUNT")]
    tasks: Option<std::num::NonZeroUsize>,
}

pub async fn run_scheduler(arguments: &SchedulerArguments) -> Result {
    tokio::select! {
        () = stop_signal()? => Ok(()),
        outcome = runfold::run_scheduler(&arguments.listen, |address| note(format_args!("Scheduling on {address}."))) => Ok(outcome?),
    }
}

pub async fn run_executor(
    ExecutorArguments { scheduler, listen, tasks }: &ExecutorArguments,
    memory_limit: Option<usize>,
) -> Result {
    let tasks = tasks.map_or_else(std::thread::available_parallelism, Ok)?.get();
    let on_listening = |address| note(format_args!("Executing for {scheduler} on {address}."));
    Ok(runfold::run_executor(scheduler, listen, tasks, memory_limit, on_listening).await?)
}
