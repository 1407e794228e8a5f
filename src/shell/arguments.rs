//! The command line.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches, Parser, Subcommand, value_parser};

use crate::output::Format;

const EXAMPLES: &str = "Examples:
  runfold metrics                                  open a shell on the folder 'metrics'
  runfold metrics -c 'SELECT * FROM hourly' --format csv
  runfold ingest metrics readings 'drops/*.parquet'
  runfold backup metrics s3://bucket/metrics-copy";

/// An analytics engine whose GROUP BY views are always current.
#[derive(Parser)]
#[command(name = "runfold", version, args_conflicts_with_subcommands = true, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Option<Command>,

    /// A folder (created if absent) or an object-store URL. Without it, the database lives in memory
    #[arg(value_name = "DB")]
    pub database: Option<PathBuf>,

    #[command(flatten)]
    pub scripts: Scripts,

    /// How to print rows
    #[arg(long, value_enum, default_value = "table")]
    pub format: Format,

    /// Leave out the 'Elapsed' line after each statement
    #[arg(short, long, global = true)]
    pub quiet: bool,

    /// Only read, beside the process that is writing
    #[arg(long, requires = "database")]
    pub read_only: bool,

    /// Such as 512m or 2g [default: half of the machine's memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, global = true)]
    pub memory_limit: Option<usize>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Load Parquet files into a table as one commit, creating the table if it is absent
    Ingest {
        #[arg(value_name = "DB")]
        database: PathBuf,
        table: String,
        /// Files, folders, globs or URLs
        #[arg(value_name = "PATH", required = true)]
        paths: Vec<String>,
    },
    /// Copy one snapshot to an empty folder or URL, while the database stays in use
    Backup {
        #[arg(value_name = "DB")]
        database: PathBuf,
        #[arg(value_name = "DEST")]
        destination: PathBuf,
    },
    /// Verify every checksum, and compare each continuous view with its table
    Check {
        #[arg(value_name = "DB")]
        database: PathBuf,
    },
}

pub enum Script {
    Sql(String),
    File(PathBuf),
}

/// Each `-c` and `-f`, in the order given. Derived arguments would lose the order between the two.
pub struct Scripts(pub Vec<Script>);

impl Args for Scripts {
    fn augment_args(command: clap::Command) -> clap::Command {
        let repeated = |name: &'static str, short| Arg::new(name).short(short).long(name).action(ArgAction::Append);
        command
            .arg(
                repeated("command", 'c')
                    .value_name("SQL")
                    .allow_hyphen_values(true)
                    .help("Run this SQL and exit; may be repeated"),
            )
            .arg(
                repeated("file", 'f')
                    .value_name("FILE")
                    .value_parser(value_parser!(PathBuf))
                    .help("Run the SQL in this file and exit; may be repeated"),
            )
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Scripts {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let positions = |name| matches.indices_of(name).into_iter().flatten();
        let sql = positions("command").zip(matches.get_many("command").into_iter().flatten().cloned().map(Script::Sql));
        let mut scripts: Vec<_> = sql
            .chain(positions("file").zip(matches.get_many("file").into_iter().flatten().cloned().map(Script::File)))
            .collect();
        scripts.sort_by_key(|(position, _)| *position);
        Ok(Self(scripts.into_iter().map(|(_, script)| script).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|scripts| *self = scripts)
    }
}

fn parse_size(text: &str) -> Result<usize, String> {
    let text = text.to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|prefix| unit.strip_prefix(prefix).is_some_and(|rest| matches!(rest, "" | "b" | "ib")));
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number > 0.0 => Ok((number * 1024f64.powi(power as i32)) as usize),
        _ => Err("use a size such as 512m or 2g".into()),
    }
}
