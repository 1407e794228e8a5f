//! The two operators that a job adds to DataFusion's own.
//!
//! Ballista can divide only its own kinds of leaf among executors. So a job's leaf is a table in
//! memory with one task in each partition, and `TaskExec` runs whichever it is given.

use std::sync::{Arc, LazyLock};

use arrow::array::{AsArray, LargeBinaryArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::DataFusionError;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties, SendableRecordBatchStream,
};
use futures::{StreamExt, TryStreamExt};

use super::worker::Worker;
use crate::arrays::compact_batch;
use crate::error::{Error, Result};
use crate::exec::{self, debug_as_name, operator_basics};

/// Of a task, and of the result of one that writes.
pub static BYTES: LazyLock<SchemaRef> =
    LazyLock::new(|| Arc::new(Schema::new(vec![Field::new("bytes", DataType::LargeBinary, false)])));

/// Ballista passes an error on as text, which it may quote. Ours is in it after this, in hexadecimal.
const ERROR_MARK: &str = "runfold_error_";

/// The error that an executor reported, if Ballista's message holds one.
pub fn reported_error(message: &str) -> Option<Error> {
    let digits = message.split_once(ERROR_MARK)?.1.split(|character: char| !character.is_ascii_hexdigit()).next()?;
    Error::from_bytes(&hex::decode(digits).ok()?)
}

fn with_partitions_of(input: &Arc<dyn ExecutionPlan>, schema: SchemaRef) -> Arc<PlanProperties> {
    exec::properties(EquivalenceProperties::new(schema), input.output_partitioning().partition_count())
}

#[derive(Clone)]
pub struct TaskExec {
    input: Arc<dyn ExecutionPlan>,
    worker: Arc<Worker>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

/// The top of every job. It readies batches and errors for the trip to the coordinator.
#[derive(Clone)]
pub struct ReportExec {
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}
debug_as_name!(TaskExec, ReportExec);

impl TaskExec {
    pub fn over(input: Arc<dyn ExecutionPlan>, schema: SchemaRef, worker: &Arc<Worker>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self {
            properties: with_partitions_of(&input, schema),
            input,
            worker: Arc::clone(worker),
            metrics: Default::default(),
        })
    }

    pub fn of(tasks: Vec<Vec<u8>>, schema: SchemaRef, worker: &Arc<Worker>) -> Result<Arc<dyn ExecutionPlan>> {
        let partition = |task: Vec<u8>| {
            Ok(vec![RecordBatch::try_new(Arc::clone(&BYTES), vec![Arc::new(LargeBinaryArray::from_vec(vec![&task]))])?])
        };
        let partitions = tasks.into_iter().map(partition).collect::<Result<Vec<_>>>()?;
        Ok(Self::over(MemorySourceConfig::try_new_exec(&partitions, Arc::clone(&BYTES), None)?, schema, worker))
    }

    fn with_input(&self, input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Self::over(input, self.schema(), &self.worker)
    }
}

impl ReportExec {
    pub fn over(input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self { properties: with_partitions_of(&input, input.schema()), input, metrics: Default::default() })
    }

    fn with_input(&self, input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Self::over(input)
    }
}

impl DisplayAs for TaskExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl DisplayAs for ReportExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for TaskExec {
    operator_basics!("TaskExec", following input);

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::error::Result<SendableRecordBatchStream> {
        let (tasks, worker, schema) =
            (self.input.execute(partition, Arc::clone(&context))?, Arc::clone(&self.worker), self.schema());
        let run = move |task: RecordBatch| {
            let (worker, schema, context) = (Arc::clone(&worker), Arc::clone(&schema), Arc::clone(&context));
            async move { worker.run(task.column(0).as_binary::<i64>().value(0), schema, &context).await }
        };
        Ok(exec::output(
            self.schema(),
            tasks.err_into().and_then(run).try_flatten(),
            BaselineMetrics::new(&self.metrics, partition),
        ))
    }
}

impl ExecutionPlan for ReportExec {
    operator_basics!("ReportExec", following input);

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::error::Result<SendableRecordBatchStream> {
        let mark = |error: DataFusionError| {
            DataFusionError::Execution(format!("{ERROR_MARK}{}", hex::encode(Error::from(error).to_bytes())))
        };
        // Text that shares its buffers with rows that were filtered out would take them along.
        let batches = self.input.execute(partition, context).map_err(mark)?.map(|batch| Ok(compact_batch(&batch?)?));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.map_err(mark))))
    }
}
