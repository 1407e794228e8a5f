//! Every integration test, in one binary so that DataFusion is linked once.
//!
//! `RUNFOLD_SOAK=1` makes the seeded tests run far longer. `RUNFOLD_ADD_FIXTURES=1` writes the stored fixtures that are missing.

mod aggregates;
mod api;
mod changes;
#[cfg(feature = "cluster")]
mod cluster;
mod commits;
mod damage;
mod faults;
mod files;
mod ingest;
mod large_batches;
mod literals;
mod object_storage;
mod processes;
mod retention;
mod rewrite;
#[cfg(feature = "server")]
mod server;
mod shell;
mod small_reads;
mod sql_files;
mod stored;
mod support;
mod terminal;
mod text_files;
mod view_equals_query;
