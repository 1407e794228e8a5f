//! The first phase of reading a view: each segment's runs, filtered by key and merged.

use std::sync::Arc;

use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream,
};
use itertools::Itertools;

use super::RunReader;
use crate::catalog::Statistics;
use crate::exec::{self, PruningCounts, debug_as_name, operator_basics};
use crate::storage::{Pieces, Pin, Role, View, by_place};

/// A filter on a run's key columns.
pub struct KeyFilter {
    pub expr: Arc<dyn PhysicalExpr>,
    /// As the query had it.
    pub text: String,
    /// The keys that it sets to one value.
    pub fixed_keys: Vec<usize>,
}

/// Has one partition for each segment with runs to read. Its output is states, sorted by key.
pub struct RunScanExec {
    view: String,
    pub(super) reader: RunReader,
    pub(super) analyzed: Option<Arc<Statistics>>,
    filter: Option<KeyFilter>,
    segments: Vec<Pieces>,
    counts: PruningCounts,
    pub(super) memory: Arc<MemoryReservation>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
    /// Other scans of the statement find its snapshot through this.
    pin: Arc<Pin>,
}
debug_as_name!(RunScanExec);

impl RunScanExec {
    /// `runs` are what pruning left of the view's totals.
    pub fn new(
        pin: Arc<Pin>,
        view: &View,
        runs: Pieces,
        reader: RunReader,
        filter: Option<KeyFilter>,
        memory: MemoryReservation,
    ) -> Self {
        let counts = PruningCounts::new(["runs_read", "runs_pruned"], &runs, view.totals());
        let mut segments = by_place(&runs);
        segments.resize_with(segments.len().max(1), Vec::new);
        Self {
            view: view.def.name.clone(),
            properties: exec::properties(EquivalenceProperties::new(Arc::clone(&reader.layout.schema)), segments.len()),
            reader: reader.passing(filter.as_ref().map(|filter| Arc::clone(&filter.expr))),
            analyzed: view.statistics.clone(),
            filter,
            segments,
            counts,
            memory: Arc::new(memory),
            metrics: ExecutionPlanMetricsSet::new(),
            pin,
        }
    }

    /// About how many groups the scan gives.
    pub(super) fn estimated_groups(&self) -> usize {
        let groups: usize =
            self.segments.iter().filter_map(|runs| runs.iter().map(|run| run.rows as usize).max()).sum();
        let distinct = |key: &usize| Some(self.analyzed.as_ref()?.columns.get(&(*key as u32))?.distinct as usize);
        let fixed = self.filter.iter().flat_map(|filter| &filter.fixed_keys);
        fixed.fold(groups, |groups, key| distinct(key).map_or(groups.isqrt(), |distinct| groups / distinct.max(1)))
    }
}

impl DisplayAs for RunScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let columns = self.reader.layout.schema.fields().iter().map(|field| field.name()).join(", ");
        write!(f, "RunScanExec: view={}, segments={}, columns=[{columns}]", self.view, self.segments.len())?;
        self.filter.as_ref().map_or(Ok(()), |filter| write!(f, ", key_filter={}", filter.text))
    }
}

impl ExecutionPlan for RunScanExec {
    operator_basics!("RunScanExec");

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> datafusion::error::Result<SendableRecordBatchStream> {
        self.counts.report(&self.metrics, partition);
        let merged = self.reader.merge(&self.segments[partition], Role::Run, self.memory.new_empty())?;
        Ok(exec::output(self.schema(), self.pin.held_by(merged), BaselineMetrics::new(&self.metrics, partition)))
    }
}
