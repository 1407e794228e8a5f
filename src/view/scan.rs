//! The first phase of reading a view: each segment's runs, filtered by key and merged.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::SchemaRef;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream,
};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::{Layout, merge};
use crate::arrays::{batch_bytes, retype_batch};
use crate::exec::{self, Batches, PruningCounts, debug_as_name, operator_basics};
use crate::storage::{Block, Piece, Pieces, Pin, View, by_segment};

/// What a selective filter leaves of each block is gathered into batches of about this size.
const GATHER_BYTES: usize = 1 << 16;

/// A filter on a run's key columns.
pub struct KeyFilter {
    pub expr: Arc<dyn PhysicalExpr>,
    /// As the query had it.
    pub text: String,
    /// Whether it sets some key to one value, and so passes few groups.
    pub fixes_a_key: bool,
}

/// Reads `columns` of a run, which start with its keys, as batches of `schema`. With `keep`, the blocks are cached.
fn read_run(run: &Piece, columns: &Arc<[usize]>, schema: &SchemaRef, keep: bool) -> Batches {
    let (columns, schema) = (Arc::clone(columns), Arc::clone(schema));
    if let Some(batch) = run.batch() {
        return stream::iter([batch
            .project(&columns)
            .and_then(|batch| retype_batch(&batch, &schema))
            .map_err(Into::into)])
        .boxed();
    }
    let load = move |block: Block| {
        let (columns, schema) = (Arc::clone(&columns), Arc::clone(&schema));
        async move { block.load(&columns, &schema, keep).await }
    };
    stream::iter(run.blocks().to_vec()).then(load).boxed()
}

/// Whole runs of one segment, merged.
pub fn merge_runs(layout: &Layout, runs: &[Arc<Piece>], memory: MemoryReservation) -> crate::error::Result<Batches> {
    let columns: Arc<[usize]> = (0..layout.schema.fields().len()).collect();
    merge(layout, runs.iter().map(|run| read_run(run, &columns, &layout.schema, false)).collect(), memory)
}

fn filtered(batches: Batches, filter: Arc<dyn PhysicalExpr>) -> Batches {
    let gather = move |mut batches: stream::Fuse<Batches>| {
        let filter = Arc::clone(&filter);
        async move {
            let (mut kept, mut bytes): (Vec<RecordBatch>, _) = (Vec::new(), 0);
            while bytes < GATHER_BYTES
                && let Some(batch) = batches.try_next().await?
            {
                let passes = filter.evaluate(&batch)?.into_array(batch.num_rows())?;
                if let Some(passes) = passes.as_boolean_opt().filter(|passes| passes.has_true()) {
                    let batch = filter_record_batch(&batch, passes)?;
                    bytes += batch_bytes(&batch);
                    kept.push(batch);
                }
            }
            let batch = kept.first().map(|first| concat_batches(first.schema_ref(), &kept)).transpose()?;
            Ok(batch.map(|batch| (batch, batches)))
        }
    };
    stream::try_unfold(batches.fuse(), gather).boxed()
}

/// Has one partition for each segment with runs to read. Its output is states, sorted by key.
pub struct RunScanExec {
    view: String,
    pub(super) layout: Layout,
    columns: Arc<[usize]>,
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
    /// `runs` are what pruning left of the view's; `selection` comes from [`Layout::select`].
    pub fn new(
        pin: Arc<Pin>,
        view: &View,
        runs: Pieces,
        selection: (Layout, Vec<usize>),
        filter: Option<KeyFilter>,
        memory: MemoryReservation,
    ) -> Self {
        let (layout, columns) = selection;
        let counts = PruningCounts::new(["runs_read", "runs_pruned"], &runs, view.runs.iter());
        let mut segments = by_segment(&runs);
        segments.resize_with(segments.len().max(1), Vec::new);
        Self {
            view: view.def.name.clone(),
            properties: exec::properties(EquivalenceProperties::new(Arc::clone(&layout.schema)), segments.len()),
            layout,
            columns: columns.into(),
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
        if self.filter.as_ref().is_some_and(|filter| filter.fixes_a_key) { groups.isqrt() } else { groups }
    }
}

impl DisplayAs for RunScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let columns = self.layout.schema.fields().iter().map(|field| field.name()).join(", ");
        write!(f, "RunScanExec: view={}, segments={}, columns=[{columns}]", self.view, self.segments.len())?;
        self.filter.as_ref().map_or(Ok(()), |filter| write!(f, ", key_filter={}", filter.text))
    }
}

impl ExecutionPlan for RunScanExec {
    operator_basics!("RunScanExec");

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> datafusion::error::Result<SendableRecordBatchStream> {
        self.counts.report(&self.metrics, partition);
        let read = |run: &Arc<Piece>| {
            let batches = read_run(run, &self.columns, &self.layout.schema, true);
            if let Some(filter) = &self.filter { filtered(batches, Arc::clone(&filter.expr)) } else { batches }
        };
        let merged = merge(&self.layout, self.segments[partition].iter().map(read).collect(), self.memory.new_empty())?;
        Ok(exec::output(self.schema(), self.pin.held_by(merged), BaselineMetrics::new(&self.metrics, partition)))
    }
}
