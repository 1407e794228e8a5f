//! The operator that adds the missing rows. It holds the groups in memory, and makes the rest as it goes.

use std::sync::Arc;

use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::logical_expr::{Expr, LogicalPlan, TableType};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream, execute_stream,
};
use futures::{StreamExt, TryStreamExt, stream};

use super::buckets::{Buckets, check_gaps};
use super::series::{Columns, Groups, Row};
use crate::arrays::{batch_bytes, batch_of, nullable};
use crate::error::Result;
use crate::exec::{self, BATCH_ROWS, debug_as_name, operator_basics};

pub struct GapFill {
    pub groups: LogicalPlan,
    pub buckets: Buckets,
    pub columns: Columns,
}

#[derive(Clone)]
struct GapFillExec {
    input: Arc<dyn ExecutionPlan>,
    starts: Arc<[i64]>,
    columns: Columns,
    projection: Vec<usize>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}
debug_as_name!(GapFill, GapFillExec);

#[async_trait]
impl TableProvider for GapFill {
    fn schema(&self) -> SchemaRef {
        Arc::new(nullable(self.groups.schema().as_arrow()))
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let projection = projection.cloned().unwrap_or_else(|| (0..self.groups.schema().fields().len()).collect());
        Ok(Arc::new(GapFillExec {
            starts: self.buckets.starts(session)?.into(),
            input: session.create_physical_plan(&self.groups).await?,
            columns: self.columns.clone(),
            properties: exec::properties(EquivalenceProperties::new(Arc::new(self.schema().project(&projection)?)), 1),
            projection,
            metrics: ExecutionPlanMetricsSet::new(),
        }))
    }
}

impl DisplayAs for GapFillExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "GapFillExec: buckets={}", self.starts.len())
    }
}

impl ExecutionPlan for GapFillExec {
    operator_basics!("GapFillExec", with input);

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::error::Result<SendableRecordBatchStream> {
        let (this, memory) = (self.clone(), MemoryConsumer::new("Runfold gap fill").register(context.memory_pool()));
        let mut input = execute_stream(Arc::clone(&self.input), context)?;
        let filled = async move {
            let mut batches = Vec::new();
            while let Some(batch) = input.try_next().await? {
                // The groups, a sorted copy, and positions.
                memory.try_grow(2 * batch_bytes(&batch) + 32 * batch.num_rows())?;
                batches.push(batch);
            }
            let groups = Arc::new(Groups::sorted(&concat_batches(&input.schema(), &batches)?, &this.columns)?);
            let present = groups.times.iter().flatten().filter(|time| this.starts.binary_search(time).is_ok()).count();
            check_gaps((groups.series.len() * this.starts.len() - present) as u64)?;
            let (all, starts) = (Arc::clone(&groups), Arc::clone(&this.starts));
            let rows = groups
                .series
                .clone()
                .into_iter()
                .flat_map(move |series| Arc::clone(&all).rows(series, Arc::clone(&starts)));
            let batch = move |rows: Vec<Row>| {
                let _held = &memory;
                let columns = this
                    .projection
                    .iter()
                    .map(|column| groups.column(*column, &rows, &this.columns))
                    .collect::<Result<_>>()?;
                Ok(batch_of(&this.schema(), columns, rows.len())?)
            };
            Ok::<_, crate::Error>(stream::iter(rows).chunks(BATCH_ROWS).map(batch))
        };
        Ok(exec::output(
            self.schema(),
            stream::once(filled).try_flatten(),
            BaselineMetrics::new(&self.metrics, partition),
        ))
    }
}
