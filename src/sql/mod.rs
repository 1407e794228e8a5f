//! Carrying out statements against one snapshot.

mod alter;
mod continuous;
mod ddl;
mod insert;
mod load;
mod maintain;
mod modify;
mod parameters;
mod planner;
mod small_read;
mod table;
mod timeout;
mod upsert;
mod values;

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use datafusion::common::TableReference;
use datafusion::common::tree_node::TreeNode;
use datafusion::dataframe::DataFrame;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::collect;
use datafusion::prelude::SessionContext;
use datafusion::sql::planner::object_name_to_table_reference;
use datafusion::sql::sqlparser::ast::{self, ObjectName};

pub use self::load::{Input, Load};
pub use self::maintain::{MAINTENANCE_FUNCTIONS, register_maintenance_functions};
pub use self::modify::modified_table;
pub use self::parameters::unlist_parameters;
pub use self::planner::{Planner, writes};
pub use self::small_read::sparing_small_reads;
pub use self::timeout::parse_timeout;
pub use self::upsert::bind_conflict_parameters;
use crate::catalog::TableDef;
use crate::dialect::{CATALOG, SCHEMA, Statement};
use crate::error::{Error, Result, code, refuse};
use crate::exec::Timeout;
use crate::load::store_for;
use crate::provider::{Access, Catalog, SYSTEM, Shared};
use crate::storage::{Action, Pin, Relation};
use crate::write::{Destination, Engine, IngestExec, Operation, Transaction, count_batch};

/// What a statement gave.
#[derive(Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// A query. It runs when the frame is collected or streamed, against the statement's snapshot.
    Rows(Box<DataFrame>),
    /// This many rows were added to a table, or updated by `ON CONFLICT`.
    Inserted(u64),
    /// This many rows were updated.
    Updated(u64),
    /// This many rows were deleted.
    Deleted(u64),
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
            Self::Inserted(rows) | Self::Updated(rows) | Self::Deleted(rows) | Self::Exported(rows) => {
                SessionContext::new_with_state(state.clone()).read_batch(count_batch(rows)?)?
            }
            Self::Done => DataFrame::new(state.clone(), LogicalPlanBuilder::empty(false).build()?),
        })
    }
}

/// Remarks on statements that succeeded, until the session's user takes them.
pub type Notices = Arc<parking_lot::Mutex<Vec<String>>>;

/// What one statement runs against.
pub struct Context {
    notices: Notices,
    catalog: Catalog,
    pin: Arc<Pin>,
    is_read_only: bool,
}

impl Context {
    pub async fn new(
        shared: &Arc<Shared>,
        state: Arc<SessionState>,
        transaction: Option<Arc<Transaction>>,
        notices: Notices,
    ) -> Result<Self> {
        let pin = match &transaction {
            Some(transaction) => transaction.pin(),
            None => shared.engine.storage.pin().await?,
        };
        let access = Access { shared: Arc::clone(shared), pin: Some(Arc::clone(&pin)), transaction };
        Ok(Self {
            catalog: Catalog { access, state, names: Some(Arc::clone(&pin.snapshot)), sources: Vec::new() },
            pin,
            notices,
            is_read_only: false,
        })
    }

    pub fn read_only(self, is_read_only: bool) -> Self {
        Self { is_read_only, ..self }
    }

    fn check_permitted(&self) -> Result<()> {
        if self.is_read_only {
            refuse!(code::READ_ONLY => "this session or transaction is read-only");
        }
        Ok(())
    }

    pub fn check_writable(&self) -> Result<()> {
        self.check_permitted().and(self.engine().storage.check_writable())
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

    async fn submit(&self, actions: impl IntoIterator<Item = impl Into<Action>>) -> Result<()> {
        self.engine().submit(self.transaction(), actions).await
    }

    /// Where rows for the named table go.
    fn destination(&self, name: &str) -> Result<Destination> {
        self.check_permitted()?;
        match self.pin.named(name) {
            Some(Relation::Table(table)) => Ok(self.destination_of(&table.def)),
            Some(_) => refuse!("{name} is a view; rows are added to tables, and changed there"),
            None => Err(Error::no_relation("table", name)),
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
        self.execute_any(statement).await.map_err(|error| match error.sqlstate() {
            code::UNDEFINED_TABLE => error.suggesting(self.pin.published().map(Relation::name)),
            _ => error,
        })
    }

    async fn execute_any(&self, statement: Statement) -> Result<Outcome> {
        // Those that are planned are checked by their plans.
        match &statement {
            Statement::DataFusion(_) => {}
            Statement::Standard(standard) if !matches!(**standard, ast::Statement::Drop { .. }) => {}
            _ => self.check_permitted()?,
        }
        let statement = match statement {
            Statement::CreateTable(create) => return Box::pin(self.create_table(*create)).await,
            Statement::CreateView(create) => return Box::pin(self.create_view(*create)).await,
            Statement::CopyFrom(copy) => return Box::pin(self.copy_from(*copy, None)).await.map(Outcome::Inserted),
            Statement::CreateExtension(name) if name == "matrixts" => {
                self.notices
                    .lock()
                    .push("matrixts needs no installing: continuous views and time functions are built in".into());
                return Ok(Outcome::Done);
            }
            Statement::CreateExtension(name) => refuse!(
                "there is no extension {name}; partitions, retention, time_bucket and continuous views are built in"
            ),
            Statement::Alter(alter) => return Box::pin(self.alter(alter)).await,
            Statement::Maintain { job, names } => {
                let names = names.iter().map(relation_name).collect::<Result<Vec<_>>>()?;
                return Box::pin(self.maintain(job, &names)).await.map(|()| Outcome::Done);
            }
            Statement::Standard(mut statement) => {
                match &mut *statement {
                    ast::Statement::Drop { object_type, if_exists, names, cascade, .. } => {
                        return self.drop(*object_type, names, *if_exists, *cascade).await;
                    }
                    // pandas asks for one by default.
                    ast::Statement::CreateIndex(index) if !index.unique => {
                        self.check_writable()?;
                        self.destination(&relation_name(&index.table_name)?)?;
                        self.notices.lock().push("no index was made: a table's ORDER BY does an index's job".into());
                        return Ok(Outcome::Done);
                    }
                    ast::Statement::Truncate(truncate) => return self.truncate(truncate).await,
                    ast::Statement::Insert(insert) => {
                        if let Some(rows) = Box::pin(self.insert_values(insert, None)).await? {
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
        let plan = self.plan(&state, statement).await?;
        self.run(state, plan).await
    }

    /// Runs a plan that writes, and hands back one that only reads.
    pub async fn run(&self, state: SessionState, mut plan: LogicalPlan) -> Result<Outcome> {
        if self.is_read_only && plan.exists(|node| Ok(planner::writes(node) || matches!(node, LogicalPlan::Copy(_))))? {
            self.check_permitted()?;
        }
        match &plan {
            LogicalPlan::Ddl(ddl) => refuse!(code::NOT_SUPPORTED => "this statement ({}) is not supported", ddl.name()),
            LogicalPlan::Statement(statement) => {
                refuse!(code::NOT_SUPPORTED => "this statement ({}) is not supported", statement.name())
            }
            // With parameters, the caller supplies their values to the frame and then collects it.
            _ if planner::writes(&plan) && plan.get_parameter_names()?.is_empty() => {
                if let LogicalPlan::Dml(insert) = &mut plan {
                    insert.input = Arc::new(insert::round_into_integers(LogicalPlan::clone(&insert.input))?);
                }
                let physical = state.create_physical_plan(&plan).await?;
                // Scalar subqueries are run by an operator above the ingest.
                let mut operators =
                    std::iter::successors(Some(&physical), |operator| operator.children().into_iter().next());
                let outcome = match operators
                    .find_map(|operator| operator.downcast_ref::<IngestExec>())
                    .map(|ingest| &ingest.operation)
                {
                    None => refuse!("only Runfold's tables can be changed"),
                    Some(Operation::Insert(_)) => Outcome::Inserted,
                    Some(Operation::Modify { assigned, .. }) if assigned.is_empty() => Outcome::Deleted,
                    Some(Operation::Modify { .. }) => Outcome::Updated,
                };
                Ok(outcome(total_count(&collect(physical, state.task_ctx()).await?)))
            }
            LogicalPlan::Copy(copy) => {
                if let Some(url) = url::Url::parse(&copy.output_url).ok().filter(url::Url::has_host) {
                    store_for(state.runtime_env(), &url)?;
                }
                Ok(Outcome::Exported(total_count(&DataFrame::new(state, plan).collect().await?)))
            }
            _ => Ok(Outcome::Rows(Box::new(DataFrame::new(state, plan)))),
        }
    }
}

fn total_count(counts: &[RecordBatch]) -> u64 {
    counts.iter().filter_map(|batch| batch.column(0).as_primitive_opt::<UInt64Type>()).flatten().flatten().sum()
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
