//! Reading a table's parts.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream,
};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::arrays::retype_batch;
use crate::error::Result;
use crate::exec::{self, PruningCounts, debug_as_name, operator_basics};
use crate::storage::{Block, Body, Piece, Pieces, Pin, Table};

/// With fewer rows than this each, more threads cost more than they save.
const MIN_ROWS_PER_SHARE: u64 = 1 << 15;

/// Divides parts among up to `count` readers, cutting them between blocks.
pub fn split_parts(parts: &[Arc<Piece>], count: usize) -> Vec<Pieces> {
    let mut units = Vec::new();
    for part in parts {
        let blocks = part.blocks().len() as u64;
        let of_block = |block: &Block| {
            Arc::new(Piece { rows: part.rows / blocks, body: Body::Stored(vec![block.clone()]), ..**part })
        };
        if blocks > 1 { units.extend(part.blocks().iter().map(of_block)) } else { units.push(Arc::clone(part)) }
    }
    let worthwhile = parts.iter().map(|part| part.rows).sum::<u64>() / MIN_ROWS_PER_SHARE;
    exec::shares(units.into_iter().map(|unit| (Arc::clone(&unit), unit.rows)).collect(), count.min(worthwhile as usize))
}

/// The given columns of `parts` as batches of `schema`, each with its segment.
pub fn read_parts(
    parts: Pieces,
    columns: Arc<[usize]>,
    schema: SchemaRef,
    batch_rows: usize,
) -> BoxStream<'static, Result<(u16, RecordBatch)>> {
    let of_part = move |part: Arc<Piece>| {
        let (columns, schema, segment) = (Arc::clone(&columns), Arc::clone(&schema), part.segment);
        let batches = match &part.body {
            Body::Memory(batch) => stream::iter([batch
                .project(&columns)
                .and_then(|batch| retype_batch(&batch, &schema))
                .map_err(Into::into)])
            .boxed(),
            Body::Stored(blocks) => {
                let of_block = move |block: Block| {
                    let (columns, schema) = (Arc::clone(&columns), Arc::clone(&schema));
                    async move { block.scan(&columns, &schema, batch_rows).await.map(stream::iter) }
                };
                stream::iter(blocks.clone()).then(of_block).try_flatten().boxed()
            }
        };
        batches.map_ok(move |batch| (segment, batch))
    };
    stream::iter(parts).flat_map(of_part).boxed()
}

pub struct PartScanExec {
    table: String,
    columns: Arc<[usize]>,
    shares: Vec<Pieces>,
    rows: Precision<usize>,
    counts: PruningCounts,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
    /// Other scans of the statement find its snapshot through this.
    pin: Arc<Pin>,
}
debug_as_name!(PartScanExec);

impl PartScanExec {
    /// `parts` are what pruning left of the table's.
    pub fn new(
        pin: Arc<Pin>,
        table: &Table,
        parts: Pieces,
        columns: Vec<usize>,
        schema: SchemaRef,
        partitions: usize,
    ) -> Self {
        let counts = PruningCounts::new(["parts_read", "parts_pruned"], &parts, table.parts.iter());
        let (rows, shares) = (parts.iter().map(|part| part.rows as usize).sum(), split_parts(&parts, partitions));
        Self {
            table: table.def.name.clone(),
            columns: columns.into(),
            rows: if counts.reads_all() { Precision::Exact(rows) } else { Precision::Inexact(rows) },
            counts,
            properties: exec::properties(EquivalenceProperties::new(schema), shares.len()),
            shares,
            metrics: ExecutionPlanMetricsSet::new(),
            pin,
        }
    }
}

impl DisplayAs for PartScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let columns: Vec<_> = self.schema().fields().iter().map(|field| field.name().clone()).collect();
        write!(f, "PartScanExec: table={}, columns=[{}]", self.table, columns.join(", "))
    }
}

impl ExecutionPlan for PartScanExec {
    operator_basics!("PartScanExec");

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> datafusion::error::Result<Arc<Statistics>> {
        let rows = match args.partition() {
            Some(partition) => Precision::Inexact(self.shares[partition].iter().map(|part| part.rows as usize).sum()),
            None => self.rows,
        };
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::error::Result<SendableRecordBatchStream> {
        self.counts.report(&self.metrics, partition);
        let batches = read_parts(
            self.shares[partition].clone(),
            Arc::clone(&self.columns),
            self.schema(),
            context.session_config().batch_size(),
        );
        Ok(exec::output(
            self.schema(),
            self.pin.held_by(batches.map_ok(|(_, batch)| batch)),
            BaselineMetrics::new(&self.metrics, partition),
        ))
    }
}
