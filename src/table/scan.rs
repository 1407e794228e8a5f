//! The operator that reads a table.

use std::sync::Arc;

use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, Statistics};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream,
};
use futures::TryStreamExt;

use super::{Projection, read_parts, split_parts};
use crate::catalog::{self, ColumnId, TableDef};
use crate::exec::{self, PruningCounts, debug_as_name, operator_basics};
use crate::storage::{DeadRows, Pieces, Pin, Table};

/// What `ANALYZE` found of a column, scaled to a scan of `rows` rows.
///
/// Least and greatest values are left out: DataFusion's filters turn even inexact ones into exact
/// claims, which rows added since would make false.
pub fn column_estimates(
    analyzed: Option<&catalog::Statistics>,
    column: Option<ColumnId>,
    rows: usize,
) -> ColumnStatistics {
    let Some((total, column)) = analyzed.and_then(|analyzed| Some((analyzed.rows, analyzed.columns.get(&column?)?)))
    else {
        return ColumnStatistics::new_unknown();
    };
    let nulls = column.nulls as f64 / total.max(1) as f64 * rows as f64;
    ColumnStatistics::new_unknown()
        .with_null_count(Precision::Inexact(nulls as usize))
        .with_distinct_count(Precision::Inexact((column.distinct as usize).min(rows).max(1)))
}

#[derive(Clone)]
pub struct PartScanExec {
    pub table: Arc<TableDef>,
    pub projection: Projection,
    pub(super) dead: DeadRows,
    analyzed: Option<Arc<catalog::Statistics>>,
    pub shares: Vec<Pieces>,
    rows: Precision<usize>,
    pub(super) counts: PruningCounts,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
    /// Other scans of the statement find its snapshot through this.
    pub pin: Arc<Pin>,
}
debug_as_name!(PartScanExec);

impl PartScanExec {
    /// `parts` are what pruning left of the table's.
    pub fn new(pin: Arc<Pin>, table: &Table, parts: Pieces, projection: Projection, partitions: usize) -> Self {
        let counts = PruningCounts::new(["parts_read", "parts_pruned"], &parts, table.parts.iter());
        let (rows, shares) = (parts.iter().map(|part| part.rows as usize).sum(), split_parts(&parts, partitions));
        Self {
            table: Arc::clone(&table.def),
            dead: table.dead.clone(),
            analyzed: table.statistics.clone(),
            rows: if counts.reads_all() {
                Precision::Exact(rows - table.dead.len() as usize)
            } else {
                Precision::Inexact(rows)
            },
            counts,
            properties: exec::properties(EquivalenceProperties::new(Arc::clone(&projection.schema)), shares.len()),
            projection,
            shares,
            metrics: ExecutionPlanMetricsSet::new(),
            pin,
        }
    }
}

impl DisplayAs for PartScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let columns: Vec<_> = self.schema().fields().iter().map(|field| field.name().clone()).collect();
        write!(f, "PartScanExec: table={}, columns=[{}]", self.table.name, columns.join(", "))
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
        let estimates =
            |column| column_estimates(self.analyzed.as_deref(), Some(column), rows.get_value().copied().unwrap_or(0));
        Ok(Arc::new(Statistics {
            num_rows: rows,
            total_byte_size: Precision::Absent,
            column_statistics: self.projection.columns().map(estimates).collect(),
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::error::Result<SendableRecordBatchStream> {
        self.counts.report(&self.metrics, partition);
        let batches = read_parts(
            self.shares[partition].clone(),
            &self.dead,
            self.projection.clone(),
            context.session_config().batch_size(),
        );
        Ok(exec::output(
            self.schema(),
            self.pin.held_by(batches.map_ok(|(_, batch)| batch)),
            BaselineMetrics::new(&self.metrics, partition),
        ))
    }
}
