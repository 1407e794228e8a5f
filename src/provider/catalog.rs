//! A database as a DataFusion catalog, with the schemas `public` and `system`.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{CatalogProvider, CatalogProviderList, SchemaProvider, TableProvider};
use datafusion::datasource::listing::{ListingTable, ListingTableConfig, ListingTableConfigExt, ListingTableUrl};
use datafusion::execution::SessionState;
use datafusion::logical_expr::TableType;
use futures::TryStreamExt;

use super::system::SystemSchema;
use super::view::inlined;
use super::{Access, TableSource, ViewSource};
use crate::catalog::Source;
use crate::dialect::{self, CATALOG, SCHEMA};
use crate::error::{Result, refuse};
use crate::exec::debug_as_name;
use crate::load::{FileAccess, store_for};
use crate::storage::{Relation, Snapshot};

pub const SYSTEM: &str = "system";
/// A schema in which an `UPDATE` or `DELETE` finds its table with row ids.
pub const TARGET: &str = "__runfold_target";

/// Serves as the list of catalogs, the catalog, and its `public` schema.
#[derive(Clone)]
pub struct Catalog {
    pub access: Access,
    /// Gives the zone, and plans defaults and ordinary views.
    pub state: Arc<SessionState>,
    /// Where names are looked up. Without one, in the latest snapshot.
    pub names: Option<Arc<Snapshot>>,
    /// The tables as the ordinary view that is being planned knows them.
    pub sources: Vec<Source>,
}
debug_as_name!(Catalog);

impl Catalog {
    fn snapshot(&self) -> Arc<Snapshot> {
        self.names.clone().unwrap_or_else(|| self.access.shared.engine.storage.snapshot())
    }

    /// The state for one statement against this catalog, starting now.
    pub fn statement_state(&self) -> SessionState {
        let mut state = SessionState::clone(&self.state);
        state.register_catalog_list(Arc::new(self.clone()));
        state.mark_start_execution();
        state
    }

    /// Never has to wait, unless an ordinary view reads a file.
    pub async fn provider(&self, snapshot: &Arc<Snapshot>, relation: &Relation) -> Result<Arc<dyn TableProvider>> {
        let access = self.access.clone();
        match relation {
            Relation::Table(table) => {
                let known = self.sources.iter().map(|source| &source.table).find(|known| known.id == table.def.id);
                Ok(Arc::new(TableSource::new(access, known.unwrap_or(&table.def), &self.state)?))
            }
            Relation::View(view) => {
                ViewSource::groups(access, &view.def, &self.access.shared.engine.views.get(snapshot, view.def.id)?)
                    .into_view()
            }
            Relation::PlainView(def) => {
                let state = Self {
                    access,
                    state: Arc::new(dialect::in_zone(&self.state, &def.query.time_zone)?),
                    names: Some(Arc::clone(snapshot)),
                    sources: def.sources.clone(),
                }
                .statement_state();
                let plan = dialect::replan(&state, &def.query).await.and_then(|plan| dialect::analyze(&state, plan));
                Ok(inlined(plan.map_err(|error| error.within(format!("view {}", def.name)))?, def.query.sql.clone())?)
            }
        }
    }

    /// `SELECT … FROM 'readings.parquet'`, in Runfold's own sessions.
    async fn file(&self, location: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        if self.names.is_none() || ![".parquet", ".csv", ".json"].iter().any(|extension| location.ends_with(extension))
        {
            return Ok(None);
        }
        let access = FileAccess::of(self.state.config());
        let url = ListingTableUrl::parse(access.resolve(location)?)?;
        let store = store_for(self.state.runtime_env(), url.as_ref())?;
        let files: Vec<_> = url.list_all_files(self.state.as_ref(), &store, "").await?.try_collect().await?;
        if files.is_empty() {
            refuse!("no file is found at '{location}'");
        }
        // A glob may match a link that leads out of bounds.
        for file in files.iter().filter(|_| url.scheme() == "file") {
            access.check(&Path::new("/").join(file.location.as_ref()).canonicalize()?)?;
        }
        let config = ListingTableConfig::new(url).infer(self.state.as_ref()).await?;
        if config.file_schema.as_ref().is_none_or(|schema| schema.fields().is_empty()) {
            refuse!("no file is found at '{location}'");
        }
        Ok(Some(Arc::new(ListingTable::try_new(config)?)))
    }
}

impl CatalogProviderList for Catalog {
    fn register_catalog(&self, _: String, _: Arc<dyn CatalogProvider>) -> Option<Arc<dyn CatalogProvider>> {
        None
    }

    fn catalog_names(&self) -> Vec<String> {
        vec![CATALOG.into()]
    }

    fn catalog(&self, name: &str) -> Option<Arc<dyn CatalogProvider>> {
        (name == CATALOG).then(|| Arc::new(self.clone()) as _)
    }
}

impl CatalogProvider for Catalog {
    fn schema_names(&self) -> Vec<String> {
        vec![SCHEMA.into(), SYSTEM.into()]
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        match name {
            SCHEMA => Some(Arc::new(self.clone())),
            SYSTEM => Some(Arc::new(SystemSchema(self.access.clone()))),
            TARGET if self.names.is_some() => Some(Arc::new(Targets(self.clone()))),
            _ => None,
        }
    }
}

struct Targets(Catalog);
debug_as_name!(Targets);

#[async_trait]
impl SchemaProvider for Targets {
    fn table_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn table_exist(&self, _: &str) -> bool {
        false
    }

    async fn table(&self, name: &str) -> datafusion::error::Result<Option<Arc<dyn TableProvider>>> {
        let snapshot = self.0.snapshot();
        let Some(Relation::Table(table)) = snapshot.named(name) else { return Ok(None) };
        Ok(Some(Arc::new(TableSource::new(self.0.access.clone(), &table.def, &self.0.state)?.with_row_ids())))
    }
}

#[async_trait]
impl SchemaProvider for Catalog {
    fn table_names(&self) -> Vec<String> {
        self.snapshot().published().map(|relation| relation.name().to_owned()).collect()
    }

    fn table_exist(&self, name: &str) -> bool {
        self.snapshot().named(name).is_some()
    }

    async fn table_type(&self, name: &str) -> datafusion::error::Result<Option<TableType>> {
        Ok(self
            .snapshot()
            .named(name)
            .map(|relation| if matches!(relation, Relation::Table(_)) { TableType::Base } else { TableType::View }))
    }

    async fn table(&self, name: &str) -> datafusion::error::Result<Option<Arc<dyn TableProvider>>> {
        let snapshot = match &self.names {
            Some(snapshot) => Arc::clone(snapshot),
            None => Arc::clone(&self.access.shared.engine.storage.pin().await?.snapshot),
        };
        Ok(match snapshot.named(name) {
            Some(relation) => Some(self.provider(&snapshot, relation).await?),
            None => self.file(name).await?,
        })
    }

    fn register_table(
        &self,
        name: String,
        _: Arc<dyn TableProvider>,
    ) -> datafusion::error::Result<Option<Arc<dyn TableProvider>>> {
        refuse!("{name} would not be stored; create it with Database::sql")
    }

    fn deregister_table(&self, name: &str) -> datafusion::error::Result<Option<Arc<dyn TableProvider>>> {
        refuse!("{name} is in a Runfold database; drop it with Database::sql")
    }
}
