//! Carrying out a task on an executor.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{LargeBinaryArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::physical_plan::filter::FilterExec;
use datafusion_proto::bytes::physical_plan_from_bytes_with_extension_codec;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::codec::Codec;
use super::task::{Task, Work};
use crate::error::{Error, Result, refuse};
use crate::exec::{BATCH_ROWS, Batches};
use crate::load::{Reading, read_slices};
use crate::maintenance::{Purpose, merge_here};
use crate::memory::{self, Memory};
use crate::progress::Meter;
use crate::storage::{Action, Location, Role, Snapshot, Storage, Store, put_actions};
use crate::table::{Projection, read_parts};
use crate::view::{Intake, Views};
use crate::write::Engine;
use crate::{dialect, functions};

/// What an executor keeps between tasks. A coordinator has one too, to tell what executors can do.
pub struct Worker {
    /// With Runfold's built-in functions and no others.
    pub views: Views,
    zones: Mutex<HashMap<String, Arc<SessionState>>>,
    stores: Mutex<HashMap<String, Arc<Store>>>,
}

impl Worker {
    pub fn new(memory_limit: Option<usize>) -> Result<Self> {
        let pool = Arc::new(GreedyMemoryPool::new(memory_limit.unwrap_or_else(memory::default_limit)));
        let runtime = RuntimeEnvBuilder::new().with_memory_pool(pool).build_arc()?;
        let state = dialect::session_state(dialect::planning(), runtime, 1)?;
        Ok(Self { views: Views::new(state), zones: Mutex::default(), stores: Mutex::default() })
    }

    pub fn state_in(&self, zone: &str) -> Result<Arc<SessionState>> {
        let mut zones = self.zones.lock();
        if !zones.contains_key(zone) {
            zones.insert(zone.to_owned(), Arc::new(dialect::in_zone(self.views.state(), zone)?));
        }
        Ok(Arc::clone(&zones[zone]))
    }

    /// The zones that [`Self::state_in`] has been asked for.
    pub fn zones(&self) -> Vec<String> {
        self.zones.lock().keys().cloned().collect()
    }

    async fn store(&self, location: &str) -> Result<Arc<Store>> {
        if let Some(known) = self.stores.lock().get(location) {
            return Ok(Arc::clone(known));
        }
        let store = Arc::new(Location::from(location).into_store(None)?);
        store.assist().await?;
        // Clients of an object store are worth keeping, and a folder's is quickly made.
        if location.contains("://") {
            self.stores.lock().insert(location.to_owned(), Arc::clone(&store));
        }
        Ok(store)
    }

    /// A scan's rows, or else one row with a count of skipped rows and the actions for the coordinator to commit.
    pub async fn run(self: Arc<Self>, mut bytes: &[u8], schema: SchemaRef, context: &TaskContext) -> Result<Batches> {
        let header = Task::take_header(&mut bytes)?;
        let memory = Memory::new(Arc::clone(&self.views.state().runtime_env().memory_pool));
        let storage = Storage::detached(self.store(&header.location).await?, memory.clone(), header.job);
        let Task { work, context: actions, pieces } = Task::decode(header.work, bytes, &storage)?;
        let (snapshot, engine) = (
            Snapshot::default().with(&actions)?,
            Arc::new(Engine::new(storage, Views::new(self.views.state().clone()), 1)),
        );
        let (skipped, actions) = match work {
            Work::ScanTable { table, columns } => {
                let table = snapshot.table(table)?;
                let rows =
                    read_parts(pieces.concat(), &table.dead, Projection::new(&table.def, columns, schema), BATCH_ROWS);
                return Ok(rows.map_ok(|(_, batch)| batch).boxed());
            }
            Work::ScanView { selection, filter } => {
                let codec = Codec::of(Arc::clone(&self), functions::UTC);
                let filter = filter
                    .map(|plan| physical_plan_from_bytes_with_extension_codec(&plan, context, &codec))
                    .transpose()?;
                let filter = filter.and_then(|plan| Some(Arc::clone(plan.downcast_ref::<FilterExec>()?.predicate())));
                let reader = selection.reader(&*engine.views.get(&snapshot, selection.view)?)?.filtered_by(filter);
                return reader.merge(&pieces.concat(), Role::Run, memory.reserve("Runfold view scan"));
            }
            Work::Load { table, slices, options, zone, started, ids } => {
                let (table, mut state) = (&snapshot.table(table)?.def, SessionState::clone(&*self.state_in(&zone)?));
                state.mark_start_execution();
                state.execution_props_mut().query_execution_start_time =
                    Some(chrono::DateTime::from_timestamp_nanos(started));
                let reading = Reading::new(state, &options, &Arc::default());
                engine.new_row_ids(ids.start);
                let append = engine.stage_in_files(&snapshot, table, read_slices(slices, table, &reading, 1)).await?;
                if engine.new_row_ids(0).start > ids.end {
                    refuse!("a file has over {} rows; split it, or load it without the cluster", ids.end - ids.start);
                }
                (reading.empty_rows.load(Ordering::Relaxed), vec![Action::Append(append)])
            }
            Work::Backfill { view } => {
                let (feed, table) =
                    (&engine.views.get(&snapshot, view)?.feed, snapshot.table(snapshot.view(view)?.def.table())?);
                let runs = feed.runs_of(engine.storage.files(), 1, &pieces.concat(), &table.dead, Intake::Add).await?;
                (0, vec![Action::Backfill { view, runs }])
            }
            Work::Merge { relation, smallest } => {
                let purpose = if smallest { Purpose::Smallest } else { Purpose::Compaction };
                (
                    0,
                    merge_here(&engine, &snapshot, snapshot.relation(relation)?, pieces, purpose, &Meter::default())
                        .await?,
                )
            }
        };
        let mut result = skipped.to_le_bytes().to_vec();
        put_actions(&mut result, &actions)?;
        let row = RecordBatch::try_new(schema, vec![Arc::new(LargeBinaryArray::from_vec(vec![&result]))]);
        Ok(stream::iter([row.map_err(Error::from)]).boxed())
    }
}
