//! The first phase of reading a view: each segment's runs, filtered by key and merged.

use std::sync::Arc;

use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricBuilder};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream,
};
use itertools::Itertools;

use super::{CompiledView, Feed, Intake, RunReader, merge};
use crate::catalog::{Id, Statistics};
use crate::error::Result;
use crate::exec::{self, PruningCounts, debug_as_name, operator_basics};
use crate::storage::{DeadRows, Files, Pieces, Pin, Role, View, in_segment};
use futures::{StreamExt, TryStreamExt, stream};

/// A filter on a run's key columns.
pub struct KeyFilter {
    pub expr: Arc<dyn PhysicalExpr>,
    /// As the query had it.
    pub text: String,
    /// The keys that it sets to one value.
    pub fixed_keys: Vec<usize>,
}

/// Which of a view's aggregates are read, and from which horizon on.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct RunSelection {
    pub view: Id,
    pub aggregates: Vec<usize>,
    pub horizon: Option<i64>,
}

impl RunSelection {
    pub fn reader(&self, view: &CompiledView) -> Result<RunReader> {
        Ok(RunReader::selecting(&view.layout, &self.aggregates)?.passing(view.within_horizon(self.horizon)?))
    }
}

/// The groups that are aggregated from the table, since the view has them otherwise or not at all.
pub struct Edges {
    pub parts: Pieces,
    pub dead: DeadRows,
    /// Has the scan's layout, and takes only those groups' rows.
    pub feed: Arc<Feed>,
    pub files: Arc<Files>,
    pub threads: usize,
    pub text: Option<String>,
}

/// Has one partition for each segment with runs to read. Its output is states, sorted by key.
pub struct RunScanExec {
    view: String,
    pub(super) reader: RunReader,
    pub(super) analyzed: Option<Arc<Statistics>>,
    /// Set if this and the filter are all that its reader is made of.
    pub selection: Option<RunSelection>,
    pub filter: Option<KeyFilter>,
    pub segments: Vec<(u16, Pieces)>,
    edges: Option<Edges>,
    counts: PruningCounts,
    pub(super) memory: Arc<MemoryReservation>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
    /// Other scans of the statement find its snapshot through this.
    pub pin: Arc<Pin>,
}
debug_as_name!(RunScanExec);

impl RunScanExec {
    /// `runs` are what pruning left of the totals of `stored`, which is `None` if the view has been dropped.
    pub fn new(
        pin: Arc<Pin>,
        (name, stored): (&str, Option<&View>),
        runs: Pieces,
        edges: Option<Edges>,
        reader: RunReader,
        filter: Option<KeyFilter>,
        memory: MemoryReservation,
    ) -> Self {
        let counts = PruningCounts::new(["runs_read", "runs_pruned"], &runs, stored.into_iter().flat_map(View::totals));
        let edge_parts = edges.iter().flat_map(|edges| &edges.parts);
        let numbers = runs.iter().chain(edge_parts).map(|piece| piece.place.segment).sorted_unstable().dedup();
        let mut segments = numbers.map(|segment| (segment, in_segment(&runs, segment))).collect_vec();
        segments.resize_with(segments.len().max(1), Default::default);
        Self {
            view: name.to_owned(),
            properties: exec::properties(EquivalenceProperties::new(Arc::clone(&reader.layout.schema)), segments.len()),
            reader: reader.filtered_by(filter.as_ref().map(|filter| Arc::clone(&filter.expr))),
            analyzed: stored.and_then(|stored| stored.statistics.clone()),
            selection: None,
            filter,
            segments,
            edges,
            counts,
            memory: Arc::new(memory),
            metrics: ExecutionPlanMetricsSet::new(),
            pin,
        }
    }

    /// About how many groups the scan gives.
    pub(super) fn estimated_groups(&self) -> usize {
        let groups: usize =
            self.segments.iter().filter_map(|(_, runs)| runs.iter().map(|run| run.rows as usize).max()).sum();
        let distinct = |key: &usize| Some(self.analyzed.as_ref()?.columns.get(&(*key as u32))?.distinct as usize);
        let fixed = self.filter.iter().flat_map(|filter| &filter.fixed_keys);
        fixed.fold(groups, |groups, key| distinct(key).map_or(groups.isqrt(), |distinct| groups / distinct.max(1)))
    }
}

impl DisplayAs for RunScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let columns = self.reader.layout.schema.fields().iter().map(|field| field.name()).join(", ");
        write!(f, "RunScanExec: view={}, segments={}, columns=[{columns}]", self.view, self.segments.len())?;
        self.edges
            .iter()
            .filter_map(|edges| edges.text.as_ref())
            .try_for_each(|text| write!(f, ", from_table=[{text}]"))?;
        self.filter.as_ref().map_or(Ok(()), |filter| write!(f, ", key_filter={}", filter.text))
    }
}

impl ExecutionPlan for RunScanExec {
    operator_basics!("RunScanExec");

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> datafusion::error::Result<SendableRecordBatchStream> {
        self.counts.report(&self.metrics, partition);
        let (segment, runs) = &self.segments[partition];
        let mut merged = self.reader.merge(runs, Role::Run, self.memory.new_empty())?;
        if let Some(Edges { parts, dead, feed, files, threads, .. }) = &self.edges {
            let parts = in_segment(parts, *segment);
            MetricBuilder::new(&self.metrics)
                .counter("edge_rows_read", partition)
                .add(parts.iter().map(|part| part.rows as usize).sum());
            let (reader, memory) = (RunReader::whole(&feed.layout), self.memory.new_empty());
            let runs = feed.runs_of(files, threads / self.segments.len(), &parts, dead, Intake::Read);
            let fresh =
                stream::once(async move { reader.merge(&runs.await?, Role::Run, memory) }).try_flatten().boxed();
            merged =
                merge(&feed.layout, vec![(merged, Role::Run), (fresh, Role::Run)], Role::Run, self.memory.new_empty())?;
        }
        Ok(exec::output(self.schema(), self.pin.held_by(merged), BaselineMetrics::new(&self.metrics, partition)))
    }
}
