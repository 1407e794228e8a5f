//! Putting rows in the order of their table's sort key, spilling to disk past a budget.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{GreedyMemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{ExecutionPlan, SendableRecordBatchStream};
use datafusion::prelude::SessionConfig;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use crate::catalog::{SortColumn, TableDef};
use crate::error::Result;
use crate::exec::{Batches, debug_as_name};
use crate::write::Engine;

/// DataFusion's sort takes all the memory it can before it spills, so it gets a pool of its own.
pub fn sorted(
    engine: &Engine,
    table: &TableDef,
    schema: SchemaRef,
    rows: Batches,
    memory: MemoryReservation,
) -> Result<Batches> {
    let key = |sort: &SortColumn| {
        let position = table.position(sort.column)?;
        let options = SortOptions { descending: sort.descending, nulls_first: sort.nulls_first };
        Some(PhysicalSortExpr::new(Arc::new(Column::new(schema.field(position).name(), position)), options))
    };
    let Some(order) = LexOrdering::new(table.sort_key.iter().filter_map(key)) else { return Ok(rows) };
    let budget = engine.storage.files().memory().aggregation_bytes();
    memory.try_grow(budget)?;
    let runtime = RuntimeEnvBuilder::from_runtime_env(engine.views.state().runtime_env())
        .with_memory_pool(Arc::new(GreedyMemoryPool::new(budget)))
        .build_arc()?;
    let config = SessionConfig::new()
        .with_sort_spill_reservation_bytes(budget / 4)
        .with_batch_size((budget >> 14).clamp(256, 8192));
    let input = Arc::new(Once(Arc::clone(&schema), Mutex::new(Some(rows))));
    let sort = SortExec::new(order, Arc::new(StreamingTableExec::try_new(schema, vec![input], None, [], false, None)?));
    let output = sort.execute(0, Arc::new(TaskContext::default().with_session_config(config).with_runtime(runtime)))?;
    Ok(output
        .err_into()
        .inspect(move |_| {
            let _held = &memory;
        })
        .boxed())
}

struct Once(SchemaRef, Mutex<Option<Batches>>);
debug_as_name!(Once);

impl PartitionStream for Once {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        Box::pin(RecordBatchStreamAdapter::new(
            Arc::clone(&self.0),
            stream::iter(self.1.lock().take()).flatten().err_into(),
        ))
    }
}
