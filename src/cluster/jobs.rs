//! Loads, backfills and merges as tasks. Executors write the files, and the coordinator commits them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use arrow::array::AsArray;
use bytes::Buf;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::Cluster;
use super::client::{ATTEMPTS, Failure};
use super::operators::{BYTES, TaskExec};
use super::task::{Task, Work};
use crate::catalog::Id;
use crate::error::{Error, Result};
use crate::exec::shares;
use crate::functions::{UTC, session_zone};
use crate::load::Slice;
use crate::storage::{Action, Pieces, Snapshot, Storage};
use crate::table::{defaults, split_parts};
use crate::write::{Activity, Engine, Job, Workers};

/// A job has a task for about this many rows.
const ROWS_PER_TASK: u64 = 2 << 20;
/// For judging a load's size by its files'.
const BYTES_PER_ROW: u64 = 16;
/// A cancelled task may write for a while yet, so a job that fails is swept again after this.
const STRAGGLERS: Duration = Duration::from_secs(30);
const CONCURRENT_FETCHES: usize = 8;

/// Sweeps a job's files, unless it succeeds. Its statement may simply be dropped.
struct Unfinished(Option<(Arc<Storage>, u64)>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        let (Some((storage, job)), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) else {
            return;
        };
        let storage = Arc::downgrade(&storage);
        runtime.spawn(async move {
            for wait in [Duration::ZERO, STRAGGLERS] {
                tokio::time::sleep(wait).await;
                // Whatever this misses, the next open removes.
                let Some(storage) = storage.upgrade() else { return };
                let _ = storage.sweep(job).await;
            }
        });
    }
}

impl Cluster {
    /// Whether executors have the functions of all these views.
    pub(super) fn can_compile(&self, snapshot: &Snapshot, views: &[Id]) -> bool {
        views.iter().all(|view| self.codec.worker.views.get(snapshot, *view).is_ok())
    }

    fn tasks(&self, engine: &Engine, snapshot: &Snapshot, job: &Job) -> Result<Option<Vec<Task>>> {
        let rows_of = |pieces: &Pieces| pieces.iter().map(|piece| piece.rows).sum::<u64>();
        Ok(match *job {
            Job::Load { table, slices, reading } => {
                let can_run = self.can_compile(snapshot, &snapshot.table(table.id)?.views)
                    && defaults(self.codec.worker.views.state(), table).is_ok();
                let Some(count) = self
                    .tasks_for(slices.iter().map(|slice| slice.bytes).sum::<u64>().div_ceil(BYTES_PER_ROW))
                    .filter(|_| can_run)
                else {
                    return Ok(None);
                };
                let (context, state) = (snapshot.definitions_around(table.id)?, &reading.state);
                let started =
                    state.execution_props().query_execution_start_time.and_then(|time| time.timestamp_nanos_opt());
                let task = |slices: Vec<Slice>| {
                    let ids = engine.new_row_ids(slices.iter().map(|slice| 64 * slice.bytes).sum::<u64>().max(1 << 32));
                    let (options, zone) = (reading.options.clone(), session_zone(state.config_options()).to_owned());
                    let work = Work::Load {
                        table: table.id,
                        slices,
                        options,
                        zone,
                        started: started.unwrap_or_default(),
                        ids,
                    };
                    Task { work, context: context.clone(), pieces: Vec::new() }
                };
                Some(
                    shares(slices.iter().map(|slice| (slice.clone(), slice.bytes)).collect(), count)
                        .into_iter()
                        .map(task)
                        .collect(),
                )
            }
            Job::Backfill { view } => {
                let table = snapshot.table(snapshot.view(view)?.def.table())?;
                let (context, parts) =
                    (snapshot.definitions_around(table.def.id)?, table.parts.iter().cloned().collect_vec());
                let task =
                    |parts| Task { work: Work::Backfill { view }, context: context.clone(), pieces: vec![parts] };
                let count = self.tasks_for(rows_of(&parts)).filter(|_| self.can_compile(snapshot, &[view]));
                count.map(|count| split_parts(&parts, count).into_iter().map(task).collect())
            }
            Job::Merge { relation, sets, smallest } => {
                let view = snapshot.view(relation).ok();
                if self.tasks_for(sets.iter().map(rows_of).sum()).is_none()
                    || view.is_some_and(|_| !self.can_compile(snapshot, &[relation]))
                {
                    return Ok(None);
                }
                let mut context = snapshot.definitions_around(view.map_or(relation, |view| view.def.table()))?;
                // A merge must know whether it has its place's oldest run.
                let oldest = view.iter().flat_map(|view| &view.runs).unique_by(|run| run.place).cloned().collect_vec();
                context.extend(view.map(|_| Action::Backfill { view: relation, runs: oldest }));
                let segments = sets.iter().cloned().into_group_map_by(|set| set[0].place.segment).into_values();
                Some(
                    segments
                        .map(|pieces| Task {
                            work: Work::Merge { relation, smallest },
                            context: context.clone(),
                            pieces,
                        })
                        .collect(),
                )
            }
        })
    }

    /// Gives the tasks' actions, and how many rows they skipped.
    async fn attempt(&self, storage: &Arc<Storage>, tasks: Vec<Task>) -> Result<(Vec<Action>, u64), Failure> {
        let (id, count) = (uuid::Uuid::new_v4().as_u64_pair().1, tasks.len());
        let mut unfinished = Unfinished(Some((Arc::clone(storage), id)));
        let tasks = tasks.into_iter().map(|task| task.encode(&self.location, id)).collect::<Result<_>>();
        let plan = tasks
            .and_then(|tasks| TaskExec::of(tasks, Arc::clone(&BYTES), &self.codec.worker))
            .map_err(Failure::Final)?;
        let job = self.execute(plan, UTC).await?;
        let fetches = (0..count).map(|task| job.results_of(task).try_collect::<Vec<_>>()).collect_vec();
        let results: Vec<_> =
            stream::iter(fetches).buffered(CONCURRENT_FETCHES).try_collect().await.map_err(Failure::ResultsLost)?;
        let (mut actions, mut skipped) = (Vec::new(), 0);
        for batches in &results {
            // However often a task was run, exactly one of its results counts.
            let rows = batches.iter().flat_map(|batch| batch.column(0).as_binary::<i64>()).flatten();
            let mut result =
                rows.exactly_one().map_err(|_| Failure::Final(Error::internal("a task did not give one result")))?;
            skipped += result.try_get_u64_le().unwrap_or(0);
            actions.extend(storage.take_actions(&mut result).map_err(Failure::Final)?);
        }
        storage.sweep(id).await.map_err(Failure::Final)?;
        unfinished.0 = None;
        Ok((actions, skipped))
    }
}

impl Workers for Cluster {
    fn run<'a>(
        &'a self,
        engine: &'a Engine,
        snapshot: &'a Snapshot,
        job: Job<'a>,
    ) -> BoxFuture<'a, Result<Option<Vec<Action>>>> {
        Box::pin(async move {
            let mut attempt = 1;
            let (actions, skipped) = loop {
                let Some(tasks) = self.tasks(engine, snapshot, &job)? else { return Ok(None) };
                match self.attempt(&engine.storage, tasks).await {
                    Err(Failure::ResultsLost(_)) if attempt < ATTEMPTS => attempt += 1,
                    outcome => break outcome?,
                }
            };
            if let Job::Load { reading, slices, .. } = job {
                reading.empty_rows.fetch_add(skipped, Ordering::Relaxed);
                reading.meter.advance(slices.iter().map(|slice| slice.bytes).sum(), 0);
            }
            Ok(Some(actions))
        })
    }

    fn tasks_for(&self, rows: u64) -> Option<usize> {
        (rows > 0 && rows >= self.min_rows).then(|| (rows / ROWS_PER_TASK).clamp(4, 256).next_multiple_of(4) as usize)
    }

    fn activity(&self) -> Vec<Activity> {
        self.activity.lock().clone()
    }
}
