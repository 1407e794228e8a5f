//! Options for opening a database.

use std::sync::Arc;
use std::time::Duration;

use datafusion::execution::FunctionRegistry;
use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use object_store::ObjectStore;

use super::{Database, Session, add_answering_rules};
use crate::dialect;
use crate::error::{Result, refuse};
use crate::exec::debug_as_name;
use crate::functions::aggregate::is_builtin;
use crate::maintenance::WallClock;
use crate::memory::{self, MIN_LIMIT, Memory};
use crate::provider::Shared;
use crate::sql::{Planner, register_maintenance_functions, sparing_small_reads};
use crate::storage::{DiskHook, Location, Options, Storage};
use crate::table::FilterInScan;
use crate::view::Views;
use crate::write::Engine;

/// Options for opening a [`Database`].
#[derive(Clone)]
pub struct Builder {
    options: Options,
    object_store: Option<Arc<dyn ObjectStore>>,
    runtime: Option<Arc<RuntimeEnv>>,
    memory_limit: Option<usize>,
    aggregates: Vec<AggregateUDF>,
    functions: Vec<ScalarUDF>,
    disk_hook: Option<DiskHook>,
    clock: WallClock,
    /// The scheduler, and the fewest rows that are sent to it.
    #[cfg(feature = "cluster")]
    cluster: (Option<String>, u64),
}
debug_as_name!(Builder);

impl Default for Builder {
    fn default() -> Self {
        Self {
            options: Options {
                read_only: false,
                writer_lease: Duration::from_secs(10),
                reader_grace: Duration::from_secs(15 * 60),
            },
            object_store: None,
            runtime: None,
            memory_limit: None,
            aggregates: Vec::new(),
            functions: Vec::new(),
            disk_hook: None,
            clock: Arc::new(chrono::Utc::now),
            #[cfg(feature = "cluster")]
            cluster: (None, 1_000_000),
        }
    }
}

impl Builder {
    /// Opens as one of any number of readers beside the writer. Each statement sees the latest commit.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.options.read_only = read_only;
        self
    }

    /// Keeps the database in this store. The location given to [`Self::open`] is then a prefix in it.
    pub fn object_store(mut self, store: Arc<dyn ObjectStore>) -> Self {
        self.object_store = Some(store);
        self
    }

    /// Uses the caller's memory pool, spill folder and registered stores.
    pub fn runtime_env(mut self, runtime: Arc<RuntimeEnv>) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// Bounds the memory of queries, ingest, caches and compaction together. The default is half of
    /// the machine's, and the least is 32 MiB. It replaces the pool of a [`Self::runtime_env`].
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Registers an aggregate, for queries and views. A view stores its `state_fields`, so their
    /// meaning must not change, and it must be registered each time the view is used.
    pub fn aggregate(mut self, aggregate: AggregateUDF) -> Self {
        self.aggregates.push(aggregate);
        self
    }

    /// Registers a scalar function, for queries and, if it is immutable, for views.
    pub fn function(mut self, function: ScalarUDF) -> Self {
        self.functions.push(function);
        self
    }

    /// On an object store, how long after this writer dies another may take over. The default is 10 seconds.
    pub fn writer_lease(mut self, lease: Duration) -> Self {
        self.options.writer_lease = lease;
        self
    }

    /// On an object store, how long replaced files stay for other processes' queries. The default is 15 minutes.
    pub fn reader_grace(mut self, grace: Duration) -> Self {
        self.options.reader_grace = grace;
        self
    }

    /// Gives retention its time, in place of the system's clock.
    pub fn clock(mut self, clock: impl Fn() -> std::time::SystemTime + Send + Sync + 'static) -> Self {
        self.clock = Arc::new(move || clock().into());
        self
    }

    /// Sends large loads, backfills, merges and scans to the executors of the scheduler at `HOST:PORT`.
    /// They must reach the database by the same folder name or URL.
    #[cfg(feature = "cluster")]
    pub fn cluster(mut self, scheduler: impl Into<String>) -> Self {
        self.cluster.0 = Some(scheduler.into());
        self
    }

    /// The fewest rows that are worth sending to the cluster. The default is a million.
    #[cfg(feature = "cluster")]
    pub fn cluster_min_rows(mut self, rows: u64) -> Self {
        self.cluster.1 = rows;
        self
    }

    #[cfg(feature = "cluster")]
    async fn connect(&self, location: &Location) -> Result<Option<Arc<crate::cluster::Cluster>>> {
        let Some(scheduler) = &self.cluster.0 else { return Ok(None) };
        let shared = match location {
            Location::Folder(folder) => std::path::absolute(folder)?.to_string_lossy().into_owned(),
            Location::Url(url) => url.clone(),
            _ => refuse!("a cluster needs the database in a folder or at a URL that its executors can reach"),
        };
        let cluster = crate::cluster::Cluster::connect(scheduler, shared, self.cluster.1).await?;
        for function in &self.functions {
            cluster.check_not_replaced(function.name())?;
            function.aliases().iter().try_for_each(|alias| cluster.check_not_replaced(alias))?;
        }
        Ok(Some(cluster))
    }

    #[doc(hidden)]
    pub fn disk_hook(mut self, hook: DiskHook) -> Self {
        self.disk_hook = Some(hook);
        self
    }

    /// Opens the database, creating it unless it exists or this is a reader.
    pub async fn open(self, location: impl Into<Location>) -> Result<Database> {
        let location = match (self.object_store.clone(), location.into()) {
            (None, location) => location,
            (Some(store), Location::Folder(prefix)) => Location::Store(store, prefix.to_string_lossy().as_ref().into()),
            (Some(store), Location::Url(url)) => {
                Location::Store(store, url.splitn(4, '/').nth(3).unwrap_or_default().into())
            }
            (Some(_), _) => refuse!("with an object store, the location is a prefix in it"),
        };
        let (planning, workers) =
            (sparing_small_reads(dialect::planning()).with_query_planner(Arc::new(Planner)), None);
        #[cfg(feature = "cluster")]
        let (planning, workers) = match self.connect(&location).await? {
            Some(cluster) => (cluster.plan_with(planning), Some(cluster as _)),
            None => (planning, workers),
        };
        let runtime = match (self.runtime, self.memory_limit) {
            (_, Some(limit)) if limit < MIN_LIMIT => {
                refuse!("the memory limit must be at least {} MiB", MIN_LIMIT >> 20)
            }
            (Some(runtime), None) => runtime,
            (runtime, limit) => {
                let builder = runtime
                    .map_or_else(RuntimeEnvBuilder::new, |runtime| RuntimeEnvBuilder::from_runtime_env(&runtime));
                builder
                    .with_memory_pool(Arc::new(GreedyMemoryPool::new(limit.unwrap_or_else(memory::default_limit))))
                    .build_arc()?
            }
        };
        let parallelism = std::thread::available_parallelism().map_or(1, usize::from);
        let planning = planning.with_physical_optimizer_rule(Arc::new(FilterInScan));
        let mut state = dialect::session_state(planning, Arc::clone(&runtime), parallelism)?;
        for aggregate in self.aggregates {
            if std::iter::once(aggregate.name())
                .chain(aggregate.aliases().iter().map(String::as_str))
                .any(|name| state.udaf(name).is_ok_and(|known| is_builtin(&known)))
            {
                refuse!(
                    "{} is a built-in aggregate, whose stored states must keep their meaning; use another name",
                    aggregate.name()
                );
            }
            state.register_udaf(Arc::new(aggregate))?;
        }
        for function in self.functions {
            state.register_udf(Arc::new(function))?;
        }
        let storage = Storage::open(
            location.into_store(self.disk_hook)?,
            Memory::new(Arc::clone(&runtime.memory_pool)),
            self.options,
        )
        .await?;
        let engine = Arc::new(Engine::new(storage, Views::new(state.clone()), parallelism).with_workers(workers));
        add_answering_rules(&mut state);
        let shared = Arc::new_cyclic(|shared| {
            register_maintenance_functions(&mut state, shared);
            Shared::new(engine, state, self.clock)
        });
        Ok(Database { session: Session::new(Arc::clone(&shared)), shared })
    }
}
