//! The ingest operator, through which every planned statement changes a table.

use std::sync::{Arc, LazyLock};

use arrow::array::{RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream, execute_stream_partitioned,
};
use futures::{StreamExt, TryStreamExt, stream};

use super::{Destination, OnConflict};
use crate::error::Result;
use crate::exec::{self, Batches, Timeout, debug_as_name, operator_basics};
use crate::storage::Pin;
use crate::table::Conform;

/// What is done with the operator's input.
#[derive(Clone)]
pub enum Operation {
    /// The input has the table's columns.
    Insert(OnConflict),
    /// The input has rows of a snapshot, with their ids, and then new values for the `assigned` columns.
    /// With none assigned, the rows are deleted.
    Modify {
        read_from: Arc<Pin>,
        assigned: Vec<usize>,
        /// Whether a join may give a row more than once.
        may_repeat: bool,
    },
}

impl Operation {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Insert(OnConflict::Fail) => "insert",
            Self::Insert(_) => "upsert",
            Self::Modify { assigned, .. } if assigned.is_empty() => "delete",
            Self::Modify { .. } => "update",
        }
    }
}

pub static COUNT: LazyLock<SchemaRef> =
    LazyLock::new(|| Arc::new(Schema::new(vec![Field::new("count", DataType::UInt64, false)])));

/// The result of a statement that wrote `rows` rows, in DataFusion's form.
pub fn count_batch(rows: u64) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new(Arc::clone(&COUNT), vec![Arc::new(UInt64Array::from(vec![rows]))])?)
}

/// Writes its input to a table, computes every view's partial aggregates beside it, and commits
/// them together. Nothing happens until it is executed.
#[derive(Clone)]
pub struct IngestExec {
    input: Arc<dyn ExecutionPlan>,
    destination: Destination,
    pub operation: Operation,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}
debug_as_name!(IngestExec);

impl IngestExec {
    pub fn new(input: Arc<dyn ExecutionPlan>, destination: Destination, operation: Operation) -> Self {
        Self {
            input,
            destination,
            operation,
            properties: exec::properties(EquivalenceProperties::new(Arc::clone(&COUNT)), 1),
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    /// Runs the statement, and returns how many rows it changed.
    pub async fn run(&self, context: Arc<TaskContext>) -> Result<u64> {
        let timeout = Timeout::of(context.session_config());
        let inputs = execute_stream_partitioned(Arc::clone(&self.input), context)?
            .into_iter()
            .map(|input| input.err_into().boxed());
        match &self.operation {
            Operation::Insert(on_conflict) => {
                let conform = Arc::new(Conform::by_position(&self.destination.table));
                let fit = |input: Batches| {
                    let conform = Arc::clone(&conform);
                    input.map(move |batch| conform.apply(&batch?)).boxed()
                };
                self.destination.insert(inputs.map(fit).collect(), on_conflict, None, timeout).await
            }
            Operation::Modify { read_from, assigned, may_repeat } => {
                self.destination.modify(read_from, inputs.collect(), assigned, *may_repeat, timeout).await
            }
        }
    }
}

impl DisplayAs for IngestExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (snapshot, table) = (self.destination.snapshot(), &self.destination.table);
        let ids = snapshot.table(table.id).map_or(&[][..], |table| &table.views);
        let views: Vec<&str> = ids.iter().filter_map(|view| Some(snapshot.relation(*view).ok()?.name())).collect();
        write!(f, "IngestExec: table={}, segments={}, views=[{}]", table.name, table.segments, views.join(", "))?;
        if matches!(self.operation, Operation::Insert(OnConflict::Fail)) {
            Ok(())
        } else {
            write!(f, ", operation={}", self.operation.name())
        }
    }
}

impl ExecutionPlan for IngestExec {
    operator_basics!("IngestExec", with input);

    fn maintains_input_order(&self) -> Vec<bool> {
        // Keeps the optimizer from dropping the ORDER BY of an INSERT … SELECT, which helps pruning.
        vec![true]
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::error::Result<SendableRecordBatchStream> {
        let this = self.clone();
        let count = stream::once(async move { count_batch(this.run(context).await?) });
        Ok(exec::output(self.schema(), count, BaselineMetrics::new(&self.metrics, partition)))
    }
}
