//! Sessions: settings, prepared statements and the open transaction.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::dataframe::DataFrame;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{self, LogicalPlan, cast};
use datafusion::sql::sqlparser::ast::{self, TransactionIsolationLevel, TransactionMode};
use parking_lot::Mutex;

use super::{Append, IntoBatches};
use crate::dialect::{self, Statement};
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::exec::{Timeout, debug_as_name};
use crate::provider::Shared;
use crate::sql::{Context, Notices, Outcome, bind_conflict_parameters, modified_table, parse_timeout};
use crate::write;

/// How often a statement that commits by itself is tried, while it meets conflicts.
const ATTEMPTS: usize = 16;

struct Settings {
    state: Arc<SessionState>,
    /// `PREPARE` statements, planned afresh at each use so that they see the current snapshot.
    prepared: HashMap<String, Box<ast::Statement>>,
}

#[derive(Default)]
enum Progress {
    #[default]
    Autocommit,
    Open(Arc<write::Transaction>),
    /// A statement failed or was cancelled. As in PostgreSQL, only a rollback is left.
    Failed,
}

/// One connection to a database, for one statement at a time. Clones are the same session.
///
/// Dropping it rolls back its open transaction.
#[derive(Clone)]
pub struct Session {
    shared: Arc<Shared>,
    settings: Arc<Mutex<Settings>>,
    progress: Arc<Mutex<Progress>>,
    notices: Notices,
}

/// Several statements that commit together or not at all, and read one snapshot plus their own writes.
///
/// Dropping it rolls it back.
pub struct Transaction(Session);
debug_as_name!(Session, Transaction);

impl Session {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let settings = Settings { state: Arc::clone(&shared.state), prepared: HashMap::new() };
        Self { shared, settings: Arc::new(Mutex::new(settings)), progress: Arc::default(), notices: Arc::default() }
    }

    pub(super) fn sharing_settings(&self) -> Self {
        Self { progress: Arc::default(), notices: Arc::default(), ..self.clone() }
    }

    pub(super) fn copying_settings(&self) -> Self {
        let copy = Self::new(Arc::clone(&self.shared));
        copy.settings.lock().state = self.state();
        copy
    }

    /// Runs SQL and returns the last statement's result as a frame, like [`super::Database::sql`].
    pub async fn sql(&self, sql: &str) -> Result<DataFrame> {
        self.execute(sql).await?.into_frame(&self.state())
    }

    /// Runs SQL and says what the last statement gave. It stops at the first error.
    pub async fn execute(&self, sql: &str) -> Result<Outcome> {
        // Planning recurses, and the caller's thread may have a small stack. Unoptimized code needs far more.
        const STACK_BYTES: usize = if cfg!(debug_assertions) { 16 << 20 } else { 1 << 20 };
        let mut script = Box::pin(self.execute_script(sql));
        std::future::poll_fn(|task| stacker::maybe_grow(STACK_BYTES, 4 * STACK_BYTES, || script.as_mut().poll(task)))
            .await
    }

    async fn execute_script(&self, sql: &str) -> Result<Outcome> {
        let statements = dialect::parse(sql).inspect_err(|_| self.fail_transaction())?;
        let mut outcome = Outcome::Done;
        for statement in statements {
            if let Outcome::Rows(unread) = outcome {
                // An earlier query's error must still stop the script.
                self.as_statement(async {
                    futures::TryStreamExt::try_for_each(unread.execute_stream().await?, |_| async { Ok(()) })
                        .await
                        .map_err(Error::from)
                })
                .await?;
            }
            outcome = Box::pin(self.execute_one(statement)).await?;
        }
        Ok(outcome)
    }

    /// Like [`super::Database::append`], within this session's transaction if it has one.
    pub fn append(&self, table: &str, batches: impl IntoBatches) -> Append {
        Append {
            session: self.clone(),
            table: table.to_owned(),
            batches: batches.into_batches(),
            on_conflict: None,
            sequence: None,
        }
    }

    /// What statements have remarked since the last call, such as that a clause has no effect.
    pub fn take_notices(&self) -> Vec<String> {
        std::mem::take(&mut self.notices.lock())
    }

    /// Whether `BEGIN` is still waiting for its `COMMIT` or `ROLLBACK`.
    pub fn in_transaction(&self) -> bool {
        !matches!(*self.progress.lock(), Progress::Autocommit)
    }

    fn state(&self) -> Arc<SessionState> {
        Arc::clone(&self.settings.lock().state)
    }

    pub(super) async fn context(&self) -> Result<Context> {
        let transaction = match &*self.progress.lock() {
            Progress::Autocommit => None,
            Progress::Open(transaction) => Some(Arc::clone(transaction)),
            Progress::Failed => refuse!("an earlier statement of this transaction failed; end it with ROLLBACK"),
        };
        Context::new(&self.shared, self.state(), transaction, Arc::clone(&self.notices)).await
    }

    fn fail_transaction(&self) {
        let mut progress = self.progress.lock();
        if let Progress::Open(transaction) = &*progress {
            transaction.end();
            *progress = Progress::Failed;
        }
    }

    /// Fails the open transaction unless `work` succeeds.
    pub(super) async fn as_statement<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        struct FailOnDrop<'a>(Option<&'a Session>);
        impl Drop for FailOnDrop<'_> {
            fn drop(&mut self) {
                self.0.inspect(|session| session.fail_transaction());
            }
        }
        let mut guard = FailOnDrop(Some(self));
        work.await.inspect(|_| guard.0 = None)
    }

    async fn execute_one(&self, statement: Statement) -> Result<Outcome> {
        use ast::Statement::*;
        let Statement::Standard(standard) = &statement else { return self.as_statement(self.run(statement)).await };
        match &**standard {
            StartTransaction { modes, statements, .. } if statements.is_empty() => self.begin(modes).await?,
            Commit { chain: false, .. } => self.commit().await?,
            Rollback { chain: false, savepoint: None } => drop(self.end()),
            _ => return self.as_statement(self.run(statement)).await,
        }
        Ok(Outcome::Done)
    }

    /// Outside a transaction nothing rests on a statement's snapshot, so after a conflict it simply runs
    /// again. A plain insert seldom meets one, and is spared the copy.
    async fn run(&self, statement: Statement) -> Result<Outcome> {
        let (modified, may_rerun) = match &statement {
            Statement::Standard(standard) => {
                let prepared = || self.prepared(executed_name(standard)?).ok();
                let modified = modified_table(standard).or_else(|| modified_table(prepared()?.as_ref()));
                let may_rerun = modified.is_some()
                    || executed_name(standard).is_some()
                    || matches!(&**standard, ast::Statement::Insert(insert) if insert.on.is_some());
                (modified, may_rerun)
            }
            other => (
                None,
                matches!(
                    other,
                    Statement::Alter(_)
                        | Statement::Maintain { .. }
                        | Statement::CreateView(_)
                        | Statement::CopyFrom(_)
                ),
            ),
        };
        if !may_rerun || self.in_transaction() {
            return Box::pin(self.run_once(statement)).await;
        }
        let engine = &self.shared.engine;
        let _updating = match modified.and_then(|name| engine.storage.snapshot().named(&name).map(|table| table.id())) {
            Some(table) => {
                Some(Timeout::of(self.state().config()).limit(async { Ok(engine.updaters.alone(table).await) }).await?)
            }
            None => None,
        };
        let mut attempt = 1;
        loop {
            match Box::pin(self.run_once(statement.clone())).await {
                Err(error) if error.kind() == ErrorKind::Conflict && attempt < ATTEMPTS => attempt += 1,
                outcome => return outcome,
            }
        }
    }

    async fn run_once(&self, statement: Statement) -> Result<Outcome> {
        let context = self.context().await?;
        let standard = match statement {
            Statement::Set { name, value } => return self.set(&name, value.as_deref()).map(|()| Outcome::Done),
            Statement::Standard(standard) => standard,
            other => return context.execute(other).await,
        };
        match &*standard {
            ast::Statement::Prepare { name, .. } => {
                plan_prepared(&context, &context.catalog().statement_state(), (*standard).clone(), &[]).await?;
                self.settings.lock().prepared.insert(dialect::normalize(name), standard);
            }
            ast::Statement::Deallocate { name, .. } => {
                self.prepared(name).map(|_| drop(self.settings.lock().prepared.remove(&dialect::normalize(name))))?
            }
            ast::Statement::Execute { parameters, .. } => {
                let Some(name) = executed_name(&standard) else {
                    refuse!("EXECUTE takes the name of a prepared statement")
                };
                return execute_prepared(&context, *self.prepared(name)?, parameters).await;
            }
            ast::Statement::ShowVariable { variable } if matches!(&variable[..], [name] if dialect::normalize(name) == "statement_timeout") =>
            {
                let sql =
                    format!("SELECT '{}ms' AS statement_timeout", Timeout::of(self.state().config()).0.as_millis());
                return context.execute(dialect::parse(&sql)?.remove(0)).await;
            }
            _ => return context.execute(Statement::Standard(standard)).await,
        }
        Ok(Outcome::Done)
    }

    fn prepared(&self, name: &ast::Ident) -> Result<Box<ast::Statement>> {
        self.settings
            .lock()
            .prepared
            .get(&dialect::normalize(name))
            .cloned()
            .ok_or_else(|| Error::invalid(format!("there is no prepared statement named {name}")))
    }

    fn set(&self, name: &str, value: Option<&str>) -> Result<()> {
        let mut settings = self.settings.lock();
        settings.state = Arc::new(if name == "statement_timeout" {
            let mut state = SessionState::clone(&settings.state);
            state.config_mut().set_extension(Arc::new(parse_timeout(value.unwrap_or("0"))?));
            state
        } else {
            dialect::set_option(&settings.state, name, value)?
        });
        Ok(())
    }

    async fn begin(&self, modes: &[TransactionMode]) -> Result<()> {
        for mode in modes {
            if matches!(
                mode,
                TransactionMode::IsolationLevel(TransactionIsolationLevel::Serializable)
                    | TransactionMode::AccessMode(ast::TransactionAccessMode::ReadOnly)
            ) {
                refuse!("{mode} is not supported; every transaction has snapshot isolation and may write");
            }
        }
        if self.in_transaction() {
            refuse!("a transaction is already open");
        }
        let transaction = write::Transaction::begin(&self.shared.engine, self.shared.engine.storage.pin().await?);
        *self.progress.lock() = Progress::Open(transaction);
        Ok(())
    }

    /// Leaves the transaction, and returns what committing it would do.
    fn end(&self) -> Result<Vec<write::Step>> {
        match std::mem::take(&mut *self.progress.lock()) {
            Progress::Autocommit => Ok(Vec::new()),
            Progress::Open(transaction) => Ok(transaction.end()),
            Progress::Failed => refuse!("the transaction was rolled back, because one of its statements failed"),
        }
    }

    async fn commit(&self) -> Result<()> {
        let steps = self.end()?;
        if steps.is_empty() { Ok(()) } else { self.shared.engine.submit_steps(None, steps).await }
    }
}

fn executed_name(statement: &ast::Statement) -> Option<&ast::Ident> {
    if let ast::Statement::Execute { name, .. } = statement { name.as_ref()?.0.last()?.as_ident() } else { None }
}

async fn plan_prepared(
    context: &Context,
    state: &SessionState,
    mut prepare: ast::Statement,
    arguments: &[ast::Expr],
) -> Result<logical_expr::Prepare> {
    bind_conflict_parameters(&mut prepare, arguments);
    match context.plan(state, datafusion::sql::parser::Statement::Statement(Box::new(prepare))).await? {
        LogicalPlan::Statement(logical_expr::Statement::Prepare(prepared)) => Ok(prepared),
        _ => Err(Error::internal("PREPARE was planned as something else")),
    }
}

async fn execute_prepared(context: &Context, prepare: ast::Statement, arguments: &[ast::Expr]) -> Result<Outcome> {
    let state = context.catalog().statement_state();
    let has_types = matches!(&prepare, ast::Statement::Prepare { data_types, .. } if !data_types.is_empty());
    let prepared = plan_prepared(context, &state, prepare, arguments).await?;
    // Types that were inferred leave out the parameters of an ON CONFLICT clause.
    if arguments.len() < prepared.fields.len() || (has_types && arguments.len() > prepared.fields.len()) {
        refuse!("the prepared statement takes {} parameters, not {}", prepared.fields.len(), arguments.len());
    }
    let value = |(at, argument): (usize, &ast::Expr)| {
        let planned = dialect::plan_constant(&state, argument.clone())?;
        let typed = prepared.fields.get(at).map_or(planned.clone(), |field| cast(planned, field.data_type().clone()));
        Ok(ScalarValue::try_from_array(&dialect::evaluate_constant(&state, typed)?, 0)?)
    };
    let values = arguments.iter().enumerate().map(value).collect::<Result<Vec<_>>>()?;
    context.run(state, Arc::unwrap_or_clone(prepared.input).with_param_values(values)?).await
}

impl Transaction {
    pub(super) async fn begin(session: Session) -> Result<Self> {
        session.begin(&[]).await.map(|()| Self(session))
    }

    /// Runs SQL in the transaction. After an error, the transaction can only be rolled back.
    pub async fn sql(&self, sql: &str) -> Result<DataFrame> {
        self.0.sql(sql).await
    }

    /// Appends in the transaction.
    pub fn append(&self, table: &str, batches: impl IntoBatches) -> Append {
        self.0.append(table, batches)
    }

    /// Makes its writes durable and visible, all at once.
    pub async fn commit(self) -> Result<()> {
        self.0.commit().await
    }

    /// Discards its writes.
    pub fn rollback(self) {}
}

impl Drop for Transaction {
    fn drop(&mut self) {
        // An append that is awaited later must fail, not commit by itself.
        self.0.fail_transaction();
        *self.0.progress.lock() = Progress::Failed;
    }
}
