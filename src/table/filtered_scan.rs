//! A table's scan and the filter above it, as one operator.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::execution::TaskContext;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::coalesce::{LimitedBatchCoalescer, PushBatchStatus};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream,
};
use futures::TryStreamExt;
use futures::stream::{self, BoxStream};

use super::PartScanExec;
use super::read::{Stored, read_stored};
use super::selection::Selection;
use crate::error::Result;
use crate::exec::{self, debug_as_name, operator_basics};

type Plan = Arc<dyn ExecutionPlan>;

/// It comes last, so other rules and the cluster see a plain filter.
#[derive(Debug)]
pub struct FilterInScan;

impl PhysicalOptimizerRule for FilterInScan {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> datafusion::error::Result<Plan> {
        let fused = |node: &Plan| {
            let filter = node.downcast_ref::<FilterExec>()?;
            Some(FilteredScanExec {
                scan: filter.input().downcast_ref::<PartScanExec>()?.clone(),
                filter: filter.clone(),
                properties: Arc::clone(node.properties()),
                metrics: ExecutionPlanMetricsSet::new(),
            })
        };
        let fuse = |node: Plan| Ok(fused(&node).map_or(Transformed::no(node), |it| Transformed::yes(Arc::new(it))));
        Ok(plan.transform_down(fuse)?.data)
    }

    fn name(&self) -> &str {
        "filter_in_scan"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

struct FilteredScanExec {
    scan: PartScanExec,
    filter: FilterExec,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}
debug_as_name!(FilteredScanExec);

impl DisplayAs for FilteredScanExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.scan.fmt_as(format, f)?;
        write!(f, ", filter={}", self.filter.predicate())?;
        self.filter.fetch().map_or(Ok(()), |rows| write!(f, ", fetch={rows}"))
    }
}

impl ExecutionPlan for FilteredScanExec {
    operator_basics!("PartScanExec");

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::error::Result<SendableRecordBatchStream> {
        let Self { scan, filter, .. } = self;
        scan.counts.report(&self.metrics, partition);
        let batch_rows = context.session_config().batch_size();
        let output = filter.projection().as_deref().map_or((0..scan.schema().fields().len()).collect(), <[_]>::to_vec);
        let reader = Reader {
            input: Some(read_stored(scan.shares[partition].clone(), &scan.dead, &scan.projection, batch_rows)),
            selection: Selection::new(&scan.projection, filter.predicate(), output, self.schema()),
            passed: LimitedBatchCoalescer::new(self.schema(), batch_rows, filter.fetch()),
            batch_rows,
        };
        let batches =
            stream::try_unfold(reader, |mut reader| async { Ok(reader.next().await?.map(|it| (it, reader))) });
        Ok(exec::output(self.schema(), scan.pin.held_by(batches), BaselineMetrics::new(&self.metrics, partition)))
    }
}

struct Reader {
    /// `None` once it has given enough.
    input: Option<BoxStream<'static, Result<Stored>>>,
    selection: Selection,
    passed: LimitedBatchCoalescer,
    batch_rows: usize,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            let completed = self.passed.next_completed_batch();
            let (None, Some(input)) = (&completed, &mut self.input) else { return Ok(completed) };
            tokio::task::coop::consume_budget().await;
            let stored = input.try_next().await?;
            let mut has_ended = stored.is_none();
            let batch = stored.map(|stored| self.selection.apply(stored.rows, stored.live)).transpose()?.flatten();
            for batch in batch.into_iter().flat_map(|batch| exec::cut(batch, self.batch_rows)) {
                has_ended = has_ended || self.passed.push_batch(batch)? == PushBatchStatus::LimitReached;
            }
            if has_ended {
                self.input = None;
                self.passed.finish()?;
            }
        }
    }
}
