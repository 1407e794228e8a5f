//! The ingest operator, and the insert behind it that every way in shares.

use std::sync::{Arc, LazyLock};

use arrow::array::{RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream, execute_stream_partitioned,
};
use futures::{StreamExt, stream};

use super::stage::stage;
use super::{Engine, Transaction};
use crate::catalog::TableDef;
use crate::error::{ErrorKind, Result};
use crate::exec::{self, Batches, Timeout, debug_as_name, operator_basics};
use crate::storage::{Action, Snapshot};
use crate::table::Conform;

/// Where inserted rows go.
#[derive(Clone)]
pub struct Destination {
    pub engine: Arc<Engine>,
    pub table: Arc<TableDef>,
    /// Without one, the insert commits by itself.
    pub transaction: Option<Arc<Transaction>>,
}

impl Destination {
    fn snapshot(&self) -> Arc<Snapshot> {
        self.transaction
            .as_ref()
            .map_or_else(|| self.engine.storage.snapshot(), |transaction| Arc::clone(&transaction.pin().snapshot))
    }

    /// Inserts streams of the table's schema, and returns how many rows they held. With a writer and
    /// sequence number that the table has already seen, it inserts nothing.
    pub async fn insert(&self, inputs: Vec<Batches>, sequence: Option<(String, u64)>, timeout: Timeout) -> Result<u64> {
        self.engine.storage.check_writable()?;
        let is_repeat = || {
            let latest = |writer| self.snapshot().table(self.table.id).ok()?.writers.get(writer).copied();
            sequence.as_ref().is_some_and(|(writer, number)| latest(writer).is_some_and(|latest| latest >= *number))
        };
        if is_repeat() {
            return Ok(0);
        }
        // A transaction's rows go to the log in one record, so only so many may wait in memory.
        let use_log = self.transaction.as_ref().is_none_or(|transaction| {
            transaction.bytes_in_memory() < self.engine.storage.files().memory().checkpoint_bytes()
        });
        // The commit is outside the timeout: once it has begun, only its outcome is a true answer.
        let append = timeout.limit(stage(&self.engine, &self.snapshot(), self.table.id, inputs, use_log)).await?;
        let rows = append.parts.iter().map(|part| part.rows).sum();
        let mut actions = Vec::from_iter(sequence.clone().map(|(writer, number)| Action::Sequence {
            table: self.table.id,
            writer,
            number,
        }));
        actions.extend((rows > 0).then_some(Action::Append(append)));
        match self.engine.submit(self.transaction.as_deref(), actions).await {
            Err(error) if error.kind() == ErrorKind::Conflict && is_repeat() => Ok(0),
            outcome => outcome.map(|()| rows),
        }
    }
}

static COUNT: LazyLock<SchemaRef> =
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
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}
debug_as_name!(IngestExec);

impl IngestExec {
    pub fn new(input: Arc<dyn ExecutionPlan>, destination: Destination) -> Self {
        Self {
            input,
            destination,
            properties: exec::properties(EquivalenceProperties::new(Arc::clone(&COUNT)), 1),
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    /// Runs the insert, and returns how many rows it held.
    pub async fn run(&self, context: Arc<TaskContext>) -> Result<u64> {
        let (conform, timeout) =
            (Arc::new(Conform::by_position(&self.destination.table)), Timeout::of(context.session_config()));
        let fit = |input: SendableRecordBatchStream| {
            let conform = Arc::clone(&conform);
            input.map(move |batch| conform.apply(&batch?)).boxed()
        };
        let inputs = execute_stream_partitioned(Arc::clone(&self.input), context)?.into_iter().map(fit).collect();
        self.destination.insert(inputs, None, timeout).await
    }
}

impl DisplayAs for IngestExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (snapshot, table) = (self.destination.snapshot(), &self.destination.table);
        let ids = snapshot.table(table.id).map_or(&[][..], |table| &table.views);
        let views: Vec<&str> = ids.iter().filter_map(|view| Some(snapshot.relation(*view).ok()?.name())).collect();
        write!(f, "IngestExec: table={}, segments={}, views=[{}]", table.name, table.segments, views.join(", "))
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
