//! What Runfold's DataFusion operators have in common.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::runtime::JoinSet;
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricBuilder};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{Partitioning, PlanProperties, SendableRecordBatchStream};
use datafusion::prelude::SessionConfig;
use futures::stream::BoxStream;
use futures::{Stream, TryStreamExt};

use crate::error::{Error, ErrorKind, Result, code};
use crate::storage::{Piece, Pieces};

/// The most rows in a batch that Runfold cuts for itself.
pub const BATCH_ROWS: usize = 8192;

pub type Batches = BoxStream<'static, Result<RecordBatch>>;

/// Unless an operator yields by itself, DataFusion wraps it in one that does. A second optimization
/// would then repartition beneath that, and split up a segment's sorted states.
pub fn properties(equivalences: EquivalenceProperties, partitions: usize) -> Arc<PlanProperties> {
    Arc::new(
        PlanProperties::new(
            equivalences,
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Incremental,
            Boundedness::Bounded,
        )
        .with_scheduling_type(SchedulingType::Cooperative),
    )
}

/// An operator's output, counted in its metrics.
pub fn output(
    schema: SchemaRef,
    batches: impl Stream<Item = Result<RecordBatch>> + Send + 'static,
    metrics: BaselineMetrics,
) -> SendableRecordBatchStream {
    let counted = batches.inspect_ok(move |batch| metrics.record_output(batch.num_rows())).err_into();
    make_cooperative(Box::pin(RecordBatchStreamAdapter::new(schema, counted)))
}

/// The batch's rows, at most `rows` at a time.
pub fn cut(batch: RecordBatch, rows: usize) -> impl Iterator<Item = RecordBatch> {
    let total = batch.num_rows();
    (0..total)
        .step_by(rows)
        .map(move |start| if total <= rows { batch.clone() } else { batch.slice(start, rows.min(total - start)) })
}

/// How many pieces and blocks a scan reads and skips, for `EXPLAIN ANALYZE`.
#[derive(Clone)]
pub struct PruningCounts([(&'static str, usize); 4]);

impl PruningCounts {
    pub fn new<'a>(labels: [&'static str; 2], read: &'a Pieces, all: impl Iterator<Item = &'a Arc<Piece>>) -> Self {
        let tally =
            |(pieces, blocks): (usize, usize), piece: &Arc<Piece>| (pieces + 1, blocks + piece.blocks().len().max(1));
        let (read, all) = (read.iter().fold((0, 0), tally), all.fold((0, 0), tally));
        Self([
            (labels[0], read.0),
            (labels[1], all.0 - read.0),
            ("blocks_read", read.1),
            ("blocks_pruned", all.1 - read.1),
        ])
    }

    pub fn reads_all(&self) -> bool {
        self.0[3].1 == 0
    }

    pub fn report(&self, metrics: &ExecutionPlanMetricsSet, partition: usize) {
        if partition == 0 {
            self.0.iter().for_each(|(name, count)| MetricBuilder::new(metrics).global_counter(*name).add(*count));
        }
    }
}

/// Cuts `items` into up to `count` contiguous shares of about equal weight. There is always one.
pub fn shares<T>(items: Vec<(T, u64)>, count: usize) -> Vec<Vec<T>> {
    let total = u128::from(items.iter().map(|(_, weight)| weight).sum::<u64>()) + 1;
    let (mut shares, mut before): (Vec<Vec<T>>, _) = ((0..count.max(1)).map(|_| Vec::new()).collect(), 0);
    for (item, weight) in items {
        shares[(u128::from(before + weight / 2) * count as u128 / total) as usize].push(item);
        before += weight;
    }
    shares.retain(|share| !share.is_empty());
    shares.resize_with(shares.len().max(1), Vec::new);
    shares
}

/// Runs each job as a task and returns their results in order. The first failure cancels the rest.
pub async fn all_of<T: Send + 'static>(jobs: Vec<impl Future<Output = Result<T>> + Send + 'static>) -> Result<Vec<T>> {
    let (mut tasks, mut results) = (JoinSet::new(), Vec::new());
    for (at, job) in jobs.into_iter().enumerate() {
        tasks.spawn(async move { job.await.map(|result| (at, result)) });
    }
    while let Some(result) = tasks.join_next().await {
        results.push(result??);
    }
    results.sort_by_key(|(at, _)| *at);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

/// A session's `statement_timeout`, kept as an extension of its config. Zero means none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timeout(pub Duration);

impl Timeout {
    pub fn of(config: &SessionConfig) -> Self {
        config.get_extension::<Self>().map(|timeout| *timeout).unwrap_or_default()
    }

    pub fn expired(self) -> Error {
        Error::new(ErrorKind::Limit, format!("the statement was cancelled after its statement_timeout of {:?}", self.0))
            .coded(code::CANCELLED)
    }

    pub async fn limit<T>(self, work: impl Future<Output = Result<T>>) -> Result<T> {
        if self.0.is_zero() {
            work.await
        } else {
            tokio::time::timeout(self.0, work).await.unwrap_or_else(|_| Err(self.expired()))
        }
    }
}

/// The `ExecutionPlan` methods that every operator here fills in alike. It needs the fields
/// `properties` and `metrics`, and `input` and `Clone` if it has an input.
macro_rules! operator_basics {
    ($name:literal) => {
        $crate::exec::operator_basics!(@shared $name);

        fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
            Vec::new()
        }

        fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
            Ok(self)
        }
    };
    ($name:literal, with input) => {
        $crate::exec::operator_basics!(@unary $name, |this: Arc<Self>, input| Arc::new(Self { input, ..Arc::unwrap_or_clone(this) }));
    };
    // For one whose properties follow its input's, which `with_input` works out again.
    ($name:literal, following input) => {
        $crate::exec::operator_basics!(@unary $name, |this: Arc<Self>, input| this.with_input(input));
    };
    (@unary $name:literal, $with_input:expr) => {
        $crate::exec::operator_basics!(@shared $name);

        fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
            vec![&self.input]
        }

        fn with_new_children(
            self: Arc<Self>,
            mut children: Vec<Arc<dyn ExecutionPlan>>,
        ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
            Ok($with_input(self, children.remove(0)))
        }

        fn benefits_from_input_partitioning(&self) -> Vec<bool> {
            vec![false]
        }
    };
    (@shared $name:literal) => {
        fn name(&self) -> &str {
            $name
        }

        fn properties(&self) -> &Arc<datafusion::physical_plan::PlanProperties> {
            &self.properties
        }

        fn metrics(&self) -> Option<datafusion::physical_plan::metrics::MetricsSet> {
            Some(self.metrics.clone_inner())
        }

        fn apply_expressions(&self, _: $crate::exec::ExpressionVisitor) -> $crate::exec::Visited {
            Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
        }
    };
}
pub(crate) use operator_basics;

pub type Visited = datafusion::error::Result<datafusion::common::tree_node::TreeNodeRecursion>;
pub type ExpressionVisitor<'a> = &'a mut dyn FnMut(&Arc<dyn datafusion::physical_expr::PhysicalExpr>) -> Visited;

/// A `Debug` that prints only the type's name.
macro_rules! debug_as_name {
    ($($name:ident),+) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}
pub(crate) use debug_as_name;
