//! Every integration test, in one binary so that DataFusion is linked once.
//!
//! `RUNFOLD_SOAK=1` makes the seeded tests run far longer. `RUNFOLD_REGENERATE=1` rewrites the stored fixtures.

mod aggregates;
mod api;
mod changes;
mod commits;
mod damage;
mod faults;
mod files;
mod large_batches;
mod object_storage;
mod processes;
mod retention;
mod rewrite;
mod shell;
mod sql_files;
mod stored;
mod support;
mod view_equals_query;
