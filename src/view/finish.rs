//! The second phase of reading a view: states merged across segments, and turned into results.

use std::sync::Arc;

use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalSortExpr};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties, SendableRecordBatchStream,
};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::keys::KEY_ORDER;
use super::{Layout, Output, RunScanExec, Shape, Yield, merge};
use crate::error::Result;
use crate::exec::{self, Batches, debug_as_name, operator_basics};
use crate::storage::Role;
use crate::table::column_estimates;

#[derive(Clone)]
pub struct FinalAggregateExec {
    input: Arc<dyn ExecutionPlan>,
    layout: Layout,
    shape: Shape,
    /// Whether a group can have states in several segments. If not, each segment finishes alone.
    across_segments: bool,
    estimated_groups: usize,
    analyzed: Option<Arc<crate::catalog::Statistics>>,
    memory: Arc<MemoryReservation>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}
debug_as_name!(FinalAggregateExec);

impl FinalAggregateExec {
    /// `shape` counts the scan's aggregates, not the view's.
    pub fn new(scan: RunScanExec, shape: Shape, groups_span_segments: bool, claims_order: bool) -> Self {
        let segments = scan.properties().partitioning.partition_count();
        let across_segments = (groups_span_segments || shape.yields == Yield::Total) && segments > 1;
        // Runs order nested values differently from DataFusion's sort.
        let sorted_column = |key: usize| {
            let at = shape
                .outputs
                .iter()
                .position(|output| output.key() == Some(key))
                .filter(|&at| !shape.schema.field(at).data_type().is_nested())?;
            Some(PhysicalSortExpr::new(Arc::new(Column::new(shape.schema.field(at).name(), at)), KEY_ORDER))
        };
        let order: Vec<_> =
            (0..scan.reader.layout.key_count).map_while(sorted_column).filter(|_| claims_order).collect();
        let equivalences = EquivalenceProperties::new_with_orderings(Arc::clone(&shape.schema), [order]);
        let estimated_groups = if shape.yields == Yield::Total { 0 } else { scan.estimated_groups() };
        Self {
            layout: scan.reader.layout.clone(),
            shape,
            across_segments,
            analyzed: scan.analyzed.clone(),
            estimated_groups,
            memory: Arc::clone(&scan.memory),
            properties: exec::properties(equivalences, if across_segments { 1 } else { segments }),
            metrics: ExecutionPlanMetricsSet::new(),
            input: Arc::new(scan),
        }
    }

    pub fn estimated_groups(&self) -> usize {
        self.estimated_groups
    }

    fn states(&self, partition: usize, context: &Arc<TaskContext>) -> Result<Batches> {
        let segments = if self.across_segments {
            0..self.input.output_partitioning().partition_count()
        } else {
            partition..partition + 1
        };
        let inputs = segments
            .map(|segment| Ok((self.input.execute(segment, Arc::clone(context))?.err_into().boxed(), Role::Run)))
            .collect::<Result<Vec<_>>>()?;
        if self.shape.yields == Yield::Total {
            let states = stream::iter(inputs).flat_map(|(states, _)| states).boxed();
            return Ok(stream::once(self.layout.clone().total(states, self.memory.new_empty())).boxed());
        }
        let merged = merge(&self.layout, inputs, Role::Run, self.memory.new_empty())?;
        if self.layout.key_count > 0 || self.shape.yields == Yield::States {
            return Ok(merged);
        }
        // With no keys there is one group, even over no rows.
        Ok(merged.chain(stream::iter([self.layout.without_rows(&[], 1)])).take(1).boxed())
    }
}

impl DisplayAs for FinalAggregateExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let mode = match (self.shape.yields, self.across_segments) {
            (Yield::Total, _) => "total",
            (_, true) => "across_segments",
            (_, false) => "per_segment",
        };
        write!(
            f,
            "FinalAggregateExec: mode={mode}, columns=[{}]",
            self.shape.schema.fields().iter().map(|field| field.name()).join(", ")
        )
    }
}

impl ExecutionPlan for FinalAggregateExec {
    operator_basics!("FinalAggregateExec", with input);

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> datafusion::error::Result<Arc<Statistics>> {
        let shares = args.partition().map_or(1, |_| self.properties.partitioning.partition_count());
        let rows = self.estimated_groups / shares + 1;
        let estimates =
            |output: &Output| column_estimates(self.analyzed.as_deref(), output.key().map(|key| key as u32), rows);
        let column_statistics = self.shape.outputs.iter().map(estimates).collect();
        Ok(Arc::new(Statistics {
            num_rows: Precision::Inexact(rows),
            total_byte_size: Precision::Absent,
            column_statistics,
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::error::Result<SendableRecordBatchStream> {
        let mut finish = self.shape.finisher(&self.layout)?;
        let results = self.states(partition, &context)?.map(move |states| finish(&states?));
        Ok(exec::output(self.schema(), results, BaselineMetrics::new(&self.metrics, partition)))
    }
}
