//! Carrying out statements against one snapshot.

mod ddl;
mod insert;
mod timeout;
mod values;

use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::dataframe::DataFrame;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::prelude::SessionContext;
use datafusion::sql::planner::object_name_to_table_reference;
use datafusion::sql::sqlparser::ast::{self, ObjectName};

pub use self::timeout::{TimeoutPlanner, parse_timeout};
use crate::catalog::TableDef;
use crate::dialect::{self, CATALOG, SCHEMA, Statement};
use crate::error::{Result, refuse};
use crate::exec::Timeout;
use crate::provider::{Access, Catalog, SYSTEM, Shared};
use crate::storage::{Action, Pin, Relation};
use crate::write::{Destination, Engine, IngestExec, Transaction, count_batch, store_for};

/// What a statement gave.
#[derive(Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// A query. It runs when the frame is collected or streamed, against the statement's snapshot.
    Rows(Box<DataFrame>),
    /// This many rows were added to a table.
    Inserted(u64),
    /// This many rows were written to files, by `COPY … TO`.
    Exported(u64),
    /// The statement has no result.
    Done,
}

impl Outcome {
    /// The outcome as a frame: a query's rows, a one-row `count`, or nothing.
    pub(crate) fn into_frame(self, state: &SessionState) -> Result<DataFrame> {
        Ok(match self {
            Self::Rows(frame) => *frame,
            Self::Inserted(rows) | Self::Exported(rows) => {
                SessionContext::new_with_state(state.clone()).read_batch(count_batch(rows)?)?
            }
            Self::Done => DataFrame::new(state.clone(), LogicalPlanBuilder::empty(false).build()?),
        })
    }
}

/// What one statement runs against.
pub struct Context {
    catalog: Catalog,
    pin: Arc<Pin>,
}

impl Context {
    pub async fn new(
        shared: &Arc<Shared>,
        state: Arc<SessionState>,
        transaction: Option<Arc<Transaction>>,
    ) -> Result<Self> {
        let pin = match &transaction {
            Some(transaction) => transaction.pin(),
            None => shared.engine.storage.pin().await?,
        };
        let access = Access { shared: Arc::clone(shared), pin: Some(Arc::clone(&pin)), transaction };
        Ok(Self { catalog: Catalog { access, state, names: Some(Arc::clone(&pin.snapshot)) }, pin })
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn pin(&self) -> &Pin {
        &self.pin
    }

    fn engine(&self) -> &Arc<Engine> {
        &self.catalog.access.shared.engine
    }

    fn transaction(&self) -> Option<&Transaction> {
        self.catalog.access.transaction.as_deref()
    }

    fn timeout(&self) -> Timeout {
        Timeout::of(self.catalog.state.config())
    }

    async fn submit(&self, actions: Vec<Action>) -> Result<()> {
        self.engine().submit(self.transaction(), actions).await
    }

    /// Where rows for the named table go.
    fn destination(&self, name: &str) -> Result<Destination> {
        match self.pin.named(name) {
            Some(Relation::Table(table)) => Ok(self.destination_of(&table.def)),
            Some(_) => refuse!("{name} is a view; rows are added to tables"),
            None => refuse!("table {name} does not exist"),
        }
    }

    fn destination_of(&self, table: &Arc<TableDef>) -> Destination {
        Destination {
            engine: Arc::clone(self.engine()),
            table: Arc::clone(table),
            transaction: self.catalog.access.transaction.clone(),
        }
    }

    /// Runs any statement but those that change the session itself.
    pub async fn execute(&self, statement: Statement) -> Result<Outcome> {
        let statement = match statement {
            Statement::CreateTable(create) => return Box::pin(self.create_table(*create)).await,
            Statement::CreateView(create) => return Box::pin(self.create_view(*create)).await,
            Statement::CopyFrom(copy) => return Box::pin(self.copy_from(copy)).await,
            Statement::Standard(mut statement) => {
                match &mut *statement {
                    ast::Statement::Drop { object_type, if_exists, names, cascade, .. } => {
                        return self.drop(*object_type, names, *if_exists, *cascade).await;
                    }
                    ast::Statement::Insert(insert) => {
                        if let Some(rows) = Box::pin(self.insert_values(insert)).await? {
                            return Ok(Outcome::Inserted(rows));
                        }
                    }
                    _ => {}
                }
                datafusion::sql::parser::Statement::Statement(statement)
            }
            Statement::DataFusion(statement) => statement,
            Statement::Set { name, .. } => refuse!("{name} can't be set here"),
        };
        let state = self.catalog.statement_state();
        let plan = dialect::plan(&state, statement).await?;
        self.run(state, plan).await
    }

    /// Runs a plan that writes, and hands back one that only reads.
    pub async fn run(&self, state: SessionState, plan: LogicalPlan) -> Result<Outcome> {
        match &plan {
            LogicalPlan::Ddl(ddl) => refuse!("this statement ({}) is not supported", ddl.name()),
            LogicalPlan::Statement(statement) => refuse!("this statement ({}) is not supported", statement.name()),
            // With parameters, the caller supplies their values to the frame and then collects it.
            LogicalPlan::Dml(_) if plan.get_parameter_names()?.is_empty() => {
                let physical = state.create_physical_plan(&insert::round_into_integers(plan)?).await?;
                let Some(ingest) = physical.downcast_ref::<IngestExec>() else {
                    refuse!("only Runfold's tables can be changed")
                };
                Ok(Outcome::Inserted(ingest.run(state.task_ctx()).await?))
            }
            LogicalPlan::Copy(copy) => {
                if let Some(url) = url::Url::parse(&copy.output_url).ok().filter(url::Url::has_host) {
                    store_for(state.runtime_env(), &url)?;
                }
                let counts = DataFrame::new(state, plan).collect().await?;
                let counts = counts.iter().filter_map(|batch| {
                    arrow::array::AsArray::as_primitive_opt::<arrow::datatypes::UInt64Type>(batch.column(0))
                });
                Ok(Outcome::Exported(counts.flatten().flatten().sum()))
            }
            _ => Ok(Outcome::Rows(Box::new(DataFrame::new(state, plan)))),
        }
    }
}

/// The name of something in the `public` schema.
fn public_name(name: &TableReference) -> Result<String> {
    match (name.catalog(), name.schema()) {
        (None | Some(CATALOG), None | Some(SCHEMA)) => Ok(name.table().to_owned()),
        (_, Some(SYSTEM | "information_schema")) => refuse!("{name} is read-only"),
        _ => refuse!("{name} is not in {CATALOG}.{SCHEMA}, the only schema for tables and views"),
    }
}

fn relation_name(name: &ObjectName) -> Result<String> {
    public_name(&object_name_to_table_reference(name.clone(), true)?)
}

/// The name that a caller of the API means: as given if that exists, and otherwise as SQL would read it.
pub fn api_name(snapshot: &crate::storage::Snapshot, name: &str) -> Result<String> {
    if snapshot.named(name).is_some() { Ok(name.to_owned()) } else { public_name(&TableReference::parse_str(name)) }
}
