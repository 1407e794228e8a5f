//! What turns batches into a view's keys and states: the table's rows, or another view's states.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::utils::collect_columns;
use futures::TryStreamExt;
use futures::future::BoxFuture;

use super::{Intake, Layout, RunBuilder};
use crate::arrays::KeySet;
use crate::error::Result;
use crate::exec::{BATCH_ROWS, all_of};
use crate::progress::Meter;
use crate::storage::{DeadRows, Files, Piece, Pieces};
use crate::table::{Projection, read_parts, split_parts};

/// Up to this much of a builder's runs stays in memory, to travel in a commit's log record.
pub const LOG_RUN_BYTES: usize = 1 << 18;

pub(super) type Physical = Arc<dyn PhysicalExpr>;

/// Says which rows of a batch to keep.
pub type Test = Arc<dyn Fn(&RecordBatch) -> Result<BooleanArray> + Send + Sync>;

pub(super) fn evaluate(expr: &Physical, batch: &RecordBatch) -> Result<ArrayRef> {
    Ok(expr.evaluate(batch)?.into_array(batch.num_rows())?)
}

pub(super) fn condition(expr: &Physical, batch: &RecordBatch) -> Result<BooleanArray> {
    Ok(cast(&evaluate(expr, batch)?, &DataType::Boolean)?.as_boolean().clone())
}

pub fn passes(filter: Physical) -> Test {
    Arc::new(move |batch| condition(&filter, batch))
}

/// For batches that start with the keys.
pub fn is_among(keys: Arc<KeySet>) -> Test {
    Arc::new(move |batch| Ok(keys.contains(&batch.columns()[..keys.columns().len()], batch.num_rows())?))
}

#[derive(Clone)]
pub struct Feed {
    /// The view's.
    pub name: Arc<str>,
    pub layout: Layout,
    /// The table's columns that the expressions read, in the view's zone.
    pub input: Projection,
    pub(super) row_test: Option<Test>,
    /// Applied in order.
    pub(super) filters: Vec<Physical>,
    pub(super) keys: Vec<Physical>,
    pub(super) key_tests: Vec<Test>,
    /// One for each of the layout's aggregates.
    pub(super) aggregates: Vec<AggregateInputs>,
    pub(super) meter: Option<Arc<Meter>>,
}

#[derive(Clone)]
pub(super) struct AggregateInputs {
    pub arguments: Vec<Physical>,
    pub filter: Option<Physical>,
    /// Whether the arguments are states to merge.
    pub are_states: bool,
}

impl Feed {
    /// Takes only the rows whose keys pass.
    pub fn keeping(mut self, test: impl IntoIterator<Item = Test>) -> Self {
        self.key_tests.extend(test);
        self
    }

    /// Counts the rows that it is given.
    pub fn metered(&self, meter: Arc<Meter>) -> Self {
        Self { meter: Some(meter), ..self.clone() }
    }

    /// Makes only the aggregates at ascending positions, and reads only the columns that they need.
    pub fn selecting(&self, wanted: &[usize]) -> Result<Self> {
        let aggregates: Vec<_> = wanted.iter().map(|at| self.aggregates[*at].clone()).collect();
        let exprs = aggregates
            .iter()
            .flat_map(|inputs| inputs.arguments.iter().chain(&inputs.filter))
            .chain(&self.filters)
            .chain(&self.keys);
        let needed: Vec<usize> = exprs.flat_map(collect_columns).map(|column| column.index()).collect();
        Ok(Self {
            layout: self.layout.select(wanted)?.0,
            input: self.input.reading_only(&needed),
            aggregates,
            ..self.clone()
        })
    }

    /// The runs for the live rows of `parts`, made on up to `threads` threads. Those that a commit
    /// could carry stay in memory; for `Intake::Read`, all do that fit the budget.
    pub fn runs_of(
        self: &Arc<Self>,
        files: &Arc<Files>,
        threads: usize,
        parts: &[Arc<Piece>],
        dead: &DeadRows,
        intake: Intake,
    ) -> BoxFuture<'static, Result<Pieces>> {
        let shares = split_parts(parts, threads);
        let (builders, memory_bytes) = (shares.len(), if intake == Intake::Read { usize::MAX } else { LOG_RUN_BYTES });
        let aggregate = |share: Pieces| {
            let mut builder = RunBuilder::new(files, Arc::clone(self), intake, builders);
            let mut input = read_parts(share, dead, self.input.clone(), BATCH_ROWS);
            async move {
                while let Some((place, batch)) = input.try_next().await? {
                    builder.push_input(place.segment, batch).await?;
                    tokio::task::coop::consume_budget().await;
                }
                builder.finish(memory_bytes).await
            }
        };
        let jobs = shares.into_iter().map(aggregate).collect();
        Box::pin(async move { Ok(all_of(jobs).await?.concat()) })
    }
}
