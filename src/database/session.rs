//! Sessions: settings, prepared statements and the open transaction.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::dataframe::DataFrame;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::sql::sqlparser::ast::{self, TransactionIsolationLevel, TransactionMode};
use parking_lot::Mutex;

use super::prepared::{describe, execute_prepared, executed_name, plan_prepared};
use super::transaction::{Open, Stage};
use super::{Append, Description, IntoBatches};
use crate::dialect::{self, Statement};
use crate::error::{Error, ErrorKind, Result, code, refuse};
use crate::exec::{Timeout, debug_as_name};
use crate::load::{ByteStream, FileAccess};
use crate::provider::Shared;
use crate::sql::{Context, MAINTENANCE_FUNCTIONS, Notices, Outcome, modified_table, parse_timeout};
use crate::write;

/// How often a statement that commits by itself is tried, while it meets conflicts.
const ATTEMPTS: usize = 16;

struct Settings {
    state: Arc<SessionState>,
    /// `PREPARE` statements, planned afresh at each use so that they see the current snapshot.
    prepared: HashMap<String, Box<ast::Statement>>,
    is_read_only: bool,
}

/// One connection to a database, for one statement at a time. Clones are the same session.
///
/// Dropping it rolls back its open transaction.
#[derive(Clone)]
pub struct Session {
    shared: Arc<Shared>,
    settings: Arc<Mutex<Settings>>,
    pub(super) stage: Arc<Mutex<Stage>>,
    notices: Notices,
}
debug_as_name!(Session);

impl Session {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let settings = Settings { state: Arc::clone(&shared.state), prepared: HashMap::new(), is_read_only: false };
        Self { shared, settings: Arc::new(Mutex::new(settings)), stage: Arc::default(), notices: Arc::default() }
    }

    pub(super) fn sharing_settings(&self) -> Self {
        Self { stage: Arc::default(), notices: Arc::default(), ..self.clone() }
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
        with_room_to_plan(self.execute_script(sql)).await.map_err(|error| dialect::locate(error, sql))
    }

    /// Says what one statement takes and gives, without running it.
    pub async fn describe(&self, sql: &str) -> Result<Description> {
        use ast::Statement::{Commit, ReleaseSavepoint, Rollback, Savepoint, StartTransaction};
        let describing = async {
            let statement = match dialect::parse(sql)?.pop() {
                Some(Statement::Standard(standard)) => match (executed_name(&standard), &*standard) {
                    (
                        _,
                        StartTransaction { .. }
                        | Commit { .. }
                        | Rollback { .. }
                        | Savepoint { .. }
                        | ReleaseSavepoint { .. },
                    ) => return Ok(Description::default()),
                    (Some(name), _) => match *self.prepared(name)? {
                        ast::Statement::Prepare { statement, .. } => Statement::Standard(statement),
                        _ => return Ok(Description::default()),
                    },
                    (None, _) => Statement::Standard(standard),
                },
                Some(other) => other,
                None => return Ok(Description::default()),
            };
            describe(&self.context().await?, statement).await
        };
        with_room_to_plan(describing).await.map_err(|error| dialect::locate(error, sql))
    }

    /// Runs a `COPY … FROM STDIN` on these bytes, and gives its row count. If they end in an error, nothing is loaded.
    pub async fn copy_in(&self, sql: &str, bytes: ByteStream) -> Result<u64> {
        let copying = async {
            let Some(Statement::CopyFrom(copy)) = dialect::parse(sql)?.pop() else {
                refuse!("it is not a COPY … FROM")
            };
            self.context().await?.copy_from(*copy, Some(bytes)).await
        };
        self.as_statement(copying).await
    }

    /// Confines the files and URLs that this session's SQL may name.
    pub fn with_file_access(self, access: FileAccess) -> Self {
        Arc::make_mut(&mut self.settings.lock().state).config_mut().set_extension(Arc::new(access));
        self
    }

    /// Makes this session refuse whatever would change the database or write a file.
    pub fn read_only(self) -> Self {
        let mut settings = self.settings.lock();
        for name in MAINTENANCE_FUNCTIONS {
            // A session's own registry lets any function go.
            let _ = Arc::make_mut(&mut settings.state).deregister_udf(name);
        }
        settings.is_read_only = true;
        drop(settings);
        self
    }

    async fn execute_script(&self, sql: &str) -> Result<Outcome> {
        if let Some((mut insert, rows)) = dialect::literal_insert(sql) {
            let inserting = async { self.context().await?.insert_values(&mut insert, Some(&rows)).await };
            match Box::pin(self.as_statement(inserting)).await {
                Ok(Some(rows)) => return Ok(Outcome::Inserted(rows)),
                // The general way can run it again, or suggest a name.
                Err(error)
                    if !self.in_transaction() && (error.kind() == ErrorKind::Conflict || error.place().is_some()) => {}
                Err(error) => return Err(error),
                Ok(None) => {}
            }
        }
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
        !matches!(*self.stage.lock(), Stage::Autocommit)
    }

    /// Whether a statement of the open transaction has failed, so that only a rollback is left.
    pub fn has_failed(&self) -> bool {
        matches!(*self.stage.lock(), Stage::Failed(_))
    }

    pub(super) fn state(&self) -> Arc<SessionState> {
        Arc::clone(&self.settings.lock().state)
    }

    pub(super) fn engine(&self) -> &write::Engine {
        &self.shared.engine
    }

    pub(super) async fn context(&self) -> Result<Context> {
        let open = self.stage.lock().open()?.map(|open| (Arc::clone(&open.transaction), open.is_read_only));
        let (transaction, is_read_only) = open.map_or((None, false), |(open, is_read_only)| (Some(open), is_read_only));
        let is_read_only = is_read_only || self.settings.lock().is_read_only;
        let context = Context::new(&self.shared, self.state(), transaction, Arc::clone(&self.notices)).await?;
        Ok(context.read_only(is_read_only))
    }

    /// Fails the open transaction, if there is one. It is for an error that came while a query's rows were read.
    pub fn fail_transaction(&self) {
        self.stage.lock().fail();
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

    fn change_stage(&self, change: impl FnOnce(&mut Stage) -> Result<()>) -> Result<()> {
        let mut stage = self.stage.lock();
        change(&mut stage).inspect_err(|_| stage.fail())
    }

    async fn execute_one(&self, statement: Statement) -> Result<Outcome> {
        use ast::Statement::*;
        let Statement::Standard(standard) = &statement else { return self.as_statement(self.run(statement)).await };
        match &**standard {
            StartTransaction { modes, statements, .. } if statements.is_empty() => self.begin(modes).await?,
            Commit { chain: false, .. } => self.commit().await?,
            Rollback { chain: false, savepoint: None } => drop(self.stage.lock().end()),
            Savepoint { name } => self.change_stage(|stage| stage.save(dialect::normalize(name)))?,
            ReleaseSavepoint { name } => self.change_stage(|stage| stage.release(&dialect::normalize(name)))?,
            Rollback { chain: false, savepoint: Some(name) } => {
                self.change_stage(|stage| stage.roll_back_to(&dialect::normalize(name)))?
            }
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
            ast::Statement::Deallocate { name, .. }
                if name.quote_style.is_none() && dialect::normalize(name) == "all" =>
            {
                self.settings.lock().prepared.clear()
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
        self.settings.lock().prepared.get(&dialect::normalize(name)).cloned().ok_or_else(|| {
            Error::invalid(format!("there is no prepared statement named {name}")).coded(code::UNDEFINED_STATEMENT)
        })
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

    pub(super) async fn begin(&self, modes: &[TransactionMode]) -> Result<()> {
        if modes.contains(&TransactionMode::IsolationLevel(TransactionIsolationLevel::Serializable)) {
            refuse!(code::NOT_SUPPORTED => "SERIALIZABLE is not supported; every transaction has snapshot isolation");
        }
        if self.in_transaction() {
            refuse!(code::ACTIVE_TRANSACTION => "a transaction is already open");
        }
        let transaction = write::Transaction::begin(&self.shared.engine, self.shared.engine.storage.pin().await?);
        let is_read_only = modes.contains(&TransactionMode::AccessMode(ast::TransactionAccessMode::ReadOnly));
        *self.stage.lock() = Stage::Open(Open { transaction, is_read_only, savepoints: Vec::new() });
        Ok(())
    }

    pub(super) async fn commit(&self) -> Result<()> {
        let steps = self.stage.lock().end()?;
        if steps.is_empty() { Ok(()) } else { self.shared.engine.submit_steps(None, steps).await }
    }
}

/// Planning recurses, and the caller's thread may have a small stack. Unoptimized code needs far more.
async fn with_room_to_plan<T>(work: impl Future<Output = T>) -> T {
    const STACK_BYTES: usize = if cfg!(debug_assertions) { 16 << 20 } else { 1 << 20 };
    let mut work = Box::pin(work);
    std::future::poll_fn(|task| stacker::maybe_grow(STACK_BYTES, 4 * STACK_BYTES, || work.as_mut().poll(task))).await
}
