//! The public face: [`Database`], and the sessions and transactions on it.

mod append;
mod builder;
mod check;
mod ingest;
mod prepared;
mod session;
mod transaction;

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::dataframe::DataFrame;
use datafusion::execution::SessionState;
use datafusion::prelude::SessionContext;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tokio::sync::broadcast::error::RecvError;

pub use self::append::{Append, IntoBatches};
pub use self::builder::Builder;
pub use self::check::CheckReport;
pub use self::ingest::{Ingest, Ingested};
pub use self::prepared::Description;
pub use self::session::Session;
pub use self::transaction::Transaction;
use crate::dialect::{FloatKeys, WholeRowDistinctOn};
use crate::error::{Error, Result, refuse};
use crate::exec::debug_as_name;
use crate::functions;
use crate::gapfill::FillGaps;
use crate::progress::Progress;
use crate::provider::{Access, Catalog, Shared};
use crate::rewrite::{AnswerFromViews, Settings};
use crate::sql::api_name;
use crate::storage::{Commit, Location, Relation};

/// An open database. Clones are cheap and share it, and it can be used from many tasks at once.
///
/// Every acknowledged write is durable, so dropping the last handle loses nothing. [`Self::close`]
/// also finishes background work that is due.
#[derive(Clone)]
pub struct Database {
    shared: Arc<Shared>,
    /// Holds the settings of [`Self::sql`]. It is never in a transaction.
    session: Session,
}
debug_as_name!(Database);

/// Adds gap filling and the rewrite, with its setting. They must come after the rules that give a query its meaning.
fn add_answering_rules(state: &mut SessionState) {
    state.add_analyzer_rule(Arc::new(FillGaps));
    state.add_analyzer_rule(Arc::new(AnswerFromViews));
    state.config_mut().options_mut().extensions.insert(Settings::default());
}

impl Database {
    /// Opens the database in a folder or at an object-store URL, creating it if it is absent.
    pub async fn open(location: impl Into<Location>) -> Result<Self> {
        Self::builder().open(location).await
    }

    /// A database that lives in memory and ends with its last handle.
    pub async fn in_memory() -> Result<Self> {
        Self::builder().open(Location::Memory).await
    }

    /// Options for opening.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Runs SQL, and returns the last statement's result.
    ///
    /// A statement that writes has committed when this returns, and its frame holds a `count`. A query
    /// runs when its frame is collected. A transaction must begin and end within the one call, since
    /// other tasks may share this handle; see [`Self::begin`] and [`Self::session`].
    pub async fn sql(&self, sql: &str) -> Result<DataFrame> {
        let session = self.session.sharing_settings();
        let frame = session.sql(sql).await?;
        if session.in_transaction() {
            refuse!(
                "the transaction was rolled back, because it did not end within one call of Database::sql; use Database::begin or Database::session"
            );
        }
        Ok(frame)
    }

    /// Adds Arrow batches to a table as one commit, with no SQL planning. Awaiting it gives the row count.
    ///
    /// Columns are matched by name and cast where that loses nothing. Missing ones take their default.
    pub fn append(&self, table: &str, batches: impl IntoBatches) -> Append {
        self.session.append(table, batches)
    }

    /// Loads the files, folders, globs or URLs that the table has not had yet. Awaiting it gives the row count.
    pub fn ingest(&self, table: &str, locations: &[impl AsRef<str>]) -> Ingest {
        Ingest::new(self.session(), table, locations.iter().map(|location| location.as_ref().to_owned()).collect())
    }

    /// How far the oldest running load, backfill or `VACUUM` has come.
    pub fn progress(&self) -> Option<Progress> {
        self.shared.engine.meters.oldest()
    }

    /// A connection with its own settings, prepared statements and transaction.
    pub fn session(&self) -> Session {
        self.session.copying_settings()
    }

    /// Starts a transaction.
    pub async fn begin(&self) -> Result<Transaction> {
        Transaction::begin(self.session()).await
    }

    /// A catalog that follows the database as it changes.
    fn live_catalog(&self) -> Catalog {
        Catalog {
            access: Access { shared: Arc::clone(&self.shared), pin: None, transaction: None },
            state: Arc::clone(&self.shared.state),
            names: None,
            sources: Vec::new(),
        }
    }

    /// Makes the database usable from the caller's own context, for queries and `INSERT`.
    ///
    /// A table or view is then `name.public.t`, or `name.t` for short. Runfold's aggregates replace
    /// DataFusion's of the same names, so that a view and its query agree there too, and
    /// aggregate queries on its tables are answered from views.
    pub fn install(&self, context: &SessionContext, name: &str) -> Result<()> {
        let catalog = Arc::new(self.live_catalog());
        context.register_catalog(name, Arc::clone(&catalog) as _);
        let (config, state) = (context.copied_config(), context.state_ref());
        let defaults = &config.options().catalog;
        if let Some(default) = context
            .catalog(&defaults.default_catalog)
            .filter(|default| defaults.default_catalog != name && default.schema(name).is_none())
        {
            // The short name is a convenience that a catalog of the caller's own may decline.
            let _ = default.register_schema(name, catalog);
        }
        functions::register(&mut *state.write(), config.options())?;
        if !state
            .read()
            .optimizers()
            .iter()
            .any(|rule| rule.name() == datafusion::optimizer::OptimizerRule::name(&FloatKeys))
        {
            context.add_analyzer_rule(Arc::new(WholeRowDistinctOn));
            context.add_optimizer_rule(Arc::new(FloatKeys));
            add_answering_rules(&mut state.write());
        }
        Ok(())
    }

    /// One table or view, to register in any `SessionContext`. Each statement there reads the latest commit.
    pub fn table_provider(&self, name: &str) -> Result<Arc<dyn TableProvider>> {
        let snapshot = self.shared.engine.storage.snapshot();
        let Some(relation) = snapshot.named(&api_name(&snapshot, name)?) else {
            refuse!("there is no table or view named {name}")
        };
        let provider = self.live_catalog().provider(&snapshot, relation).now_or_never();
        provider.unwrap_or_else(|| {
            Err(Error::invalid(format!("view {name} reads a file; use Database::install to query it")))
        })
    }

    /// Says which tables and views each later commit changed.
    ///
    /// A listener that falls far behind gets one item that names everything. A read-only handle hears
    /// of commits when its statements catch up with them.
    pub fn commits(&self) -> BoxStream<'static, Commit> {
        let storage = &self.shared.engine.storage;
        let next = |(mut receiver, storage): (
            tokio::sync::broadcast::Receiver<Commit>,
            std::sync::Weak<crate::storage::Storage>,
        )| async move {
            let commit = match receiver.recv().await {
                Ok(commit) => commit,
                Err(RecvError::Closed) => return None,
                Err(RecvError::Lagged(_)) => {
                    receiver = receiver.resubscribe();
                    let snapshot = storage.upgrade()?.snapshot();
                    let names = |tables: bool| {
                        snapshot
                            .published()
                            .filter(|relation| matches!(relation, Relation::Table(_)) == tables)
                            .map(|relation| relation.name().to_owned())
                            .collect()
                    };
                    Commit { number: snapshot.commit, tables: names(true), views: names(false) }
                }
            };
            Some((commit, (receiver, storage)))
        };
        futures::stream::unfold((storage.commits(), Arc::downgrade(storage)), next).boxed()
    }

    /// Copies the latest snapshot to an empty folder or URL, which then opens as a database. Writers carry on.
    pub async fn backup(&self, destination: impl Into<Location>) -> Result<()> {
        let storage = &self.shared.engine.storage;
        storage.copy_to(&storage.pin().await?.snapshot, &destination.into().into_store(None)?).await
    }

    /// Finishes the background work that is due and lets another writer in. Other handles stop working.
    ///
    /// An error here means that background work is failing. Nothing acknowledged is lost.
    pub async fn close(self) -> Result<()> {
        let maintained = self.shared.maintenance.finish().await;
        let closed = self.shared.engine.storage.close().await;
        maintained.and(closed)
    }
}
