//! An embeddable analytics engine whose `GROUP BY` views are always current.
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let db = runfold::Database::in_memory().await?;
//! db.sql("CREATE TABLE readings (device INT, temp DOUBLE)").await?;
//! db.sql("CREATE VIEW by_device WITH (CONTINUOUS) AS SELECT device, avg(temp) FROM readings GROUP BY device").await?;
//! db.sql("INSERT INTO readings VALUES (1, 20.0), (1, 22.0), (2, 30.0)").await?;
//! assert_eq!(db.sql("SELECT * FROM by_device").await?.count().await?, 2);
//! db.close().await?;
//! # Ok(()) }
//! ```
//!
//! Each insert is turned into partial aggregates, which are committed with its rows as sorted *runs*.
//! A background task merges the runs, and a query re-aggregates those not yet merged. Start at
//! [`Database`]. It needs a tokio runtime with timers enabled.
//!
//! Each module imports only those before it:
//!
//! | Module | Job |
//! |---|---|
//! | `error`, `arrays`, `memory`, `progress`, `tasks` | The error type, Arrow helpers, shares of the memory limit, meters, a tokio helper |
//! | `functions` | Aggregates with their stored states; `time_bucket` |
//! | `catalog` | Definitions, as plain data |
//! | `dialect` | SQL text to logical plans |
//! | `storage` | Files, log, manifests, snapshots, commits |
//! | `rollup` | Matching a query to stored states, and the plan that merges them |
//! | `exec`, `table`, `view` | Operators that read parts and runs; aggregation and merging |
//! | `load` | Reading other people's files and streams |
//! | `write` | The ingest operator, upserts, deletes, expiry, transactions, backfill |
//! | `maintenance` | Compaction, checkpoints, retention, garbage collection |
//! | `provider` | Tables and views as DataFusion sees them |
//! | `rewrite`, `gapfill` | Answering queries from views; `time_bucket_gapfill` |
//! | `sql` | Carrying out statements |
//! | `cluster` | Tasks for Ballista, behind its Cargo feature |
//! | `database` | The public API |

#![warn(missing_docs)]
#![forbid(unsafe_code)]
// What only the cluster uses is checked when that is built.
#![cfg_attr(not(feature = "cluster"), allow(dead_code, unused_imports))]

mod arrays;
mod catalog;
#[cfg(feature = "cluster")]
mod cluster;
mod database;
mod dialect;
mod error;
mod exec;
mod functions;
mod gapfill;
mod load;
mod maintenance;
mod memory;
mod progress;
mod provider;
mod rewrite;
mod rollup;
mod sql;
mod storage;
mod table;
mod tasks;
mod view;
mod write;

pub use {arrow, datafusion, object_store};

#[cfg(feature = "cluster")]
pub use crate::cluster::{run_executor, run_scheduler};
pub use crate::database::{
    Append, Builder, CheckReport, Database, Description, Ingest, Ingested, IntoBatches, Session, Transaction,
};
pub use crate::dialect::{ClientCopy, MAX_SQL_BYTES, check_limits, complete_statements, parameters_in};
pub use crate::error::{Error, ErrorKind, Result};
pub use crate::functions::array_items;
pub use crate::load::{ByteStream, FileAccess, ReadOptions};
pub use crate::progress::Progress;
pub use crate::sql::Outcome;
pub use crate::storage::{Commit, DiskCall, DiskHook, Location};
pub use crate::write::unless_cancelled;
