//! The command line.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches, Parser, Subcommand, value_parser};

use crate::output::Format;

const EXAMPLES: &str = "Examples:
  runfold metrics                                    open a shell on the folder 'metrics'
  runfold metrics -c 'SELECT * FROM hourly' --format csv
  runfold ingest metrics readings 'drops/*.parquet'
  runfold serve metrics --watch readings=drops       serve psql and Grafana, and load new files
  runfold backup metrics s3://bucket/metrics-copy";

const INGEST_EXAMPLES: &str = "Examples:
  runfold ingest metrics readings drops/ --watch
  runfold ingest metrics sales export.csv --skip 2 --date-format %d/%m/%Y --decimal-comma --null NA
  runfold ingest metrics events 's3://bucket/logs/**/*.json.gz' --add-columns
  tail -n +1 -f events.jsonl | runfold ingest metrics events --format json";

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

    #[cfg(feature = "cluster")]
    #[command(flatten)]
    pub coordinating: crate::cluster::Coordinating,
}

#[derive(Subcommand)]
pub enum Command {
    /// Load the files that a table has not had yet, creating the table if it is absent
    #[command(after_help = INGEST_EXAMPLES)]
    Ingest(Box<IngestArguments>),
    /// Serve the database to PostgreSQL clients
    #[cfg(feature = "server")]
    Serve(Box<crate::server::ServeArguments>),
    /// Hand out a cluster's tasks
    #[cfg(feature = "cluster")]
    Scheduler(crate::cluster::SchedulerArguments),
    /// Run a cluster's tasks
    #[cfg(feature = "cluster")]
    Executor(crate::cluster::ExecutorArguments),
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

#[derive(Args)]
pub struct IngestArguments {
    #[arg(value_name = "DB")]
    pub database: PathBuf,
    pub table: String,
    /// Files, folders, globs or URLs, or - for standard input
    #[arg(value_name = "PATH", default_value = "-")]
    pub paths: Vec<String>,
    /// Keep loading files as they appear, until Ctrl-C
    #[arg(long)]
    pub watch: bool,
    #[command(flatten)]
    pub reading: Reading,
}

#[derive(Args)]
#[command(next_help_heading = "Reading files")]
pub struct Reading {
    /// Add the columns that the table lacks
    #[arg(long)]
    pub add_columns: bool,
    /// What follows ON CONFLICT in SQL, such as 'DO NOTHING'
    #[arg(long, value_name = "CLAUSE")]
    pub on_conflict: Option<String>,
    /// parquet, csv, tsv, json or arrow [default: by extension, and csv for a pipe]
    #[arg(long)]
    format: Option<String>,
    /// gzip, zstd or none [default: by extension]
    #[arg(long)]
    compression: Option<String>,
    /// Such as windows-1252 [default: UTF-8, or what a byte-order mark says]
    #[arg(long)]
    encoding: Option<String>,
    /// One character, or 'tab'
    #[arg(long, value_name = "CHARACTER")]
    delimiter: Option<String>,
    /// One character, or 'none' [default: "]
    #[arg(long, value_name = "CHARACTER")]
    quote: Option<String>,
    /// Whether the first row names the columns [default: true]
    #[arg(long, value_name = "true|false")]
    header: Option<String>,
    /// Lines to pass over before the header
    #[arg(long, value_name = "LINES")]
    skip: Option<String>,
    /// Drop the spaces around text
    #[arg(long)]
    trim: bool,
    /// Text that means NULL, as an empty field does; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    null: Vec<String>,
    /// Such as %d/%m/%Y, which a time of day may follow; may be repeated
    #[arg(long, value_name = "FORMAT")]
    date_format: Vec<String>,
    /// Numbers are written as 1,5
    #[arg(long)]
    decimal_comma: bool,
    /// What separates the thousands in numbers
    #[arg(long, value_name = "CHARACTER")]
    thousands: Option<String>,
}

impl Reading {
    /// As the library names them.
    pub fn options(&self) -> impl Iterator<Item = (&'static str, String)> {
        let lists = [
            ("format", self.format.as_slice()),
            ("compression", self.compression.as_slice()),
            ("encoding", self.encoding.as_slice()),
            ("delimiter", self.delimiter.as_slice()),
            ("quote", self.quote.as_slice()),
            ("header", self.header.as_slice()),
            ("skip", self.skip.as_slice()),
            ("null", &self.null),
            ("date_format", &self.date_format),
            ("thousands", self.thousands.as_slice()),
        ];
        let flags =
            [("trim", self.trim), ("decimal_comma", self.decimal_comma)].map(|(name, is_on)| (name, is_on.to_string()));
        lists.into_iter().flat_map(|(name, values)| values.iter().map(move |value| (name, value.clone()))).chain(flags)
    }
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
