//! One client, from its first byte to its last, and the simple query protocol.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use pgwire::api::ClientInfo;
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse, ReadyForQuery, TransactionStatus};
use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend};
use pgwire::tokio::server::negotiate_tls;
use runfold::{Session, complete_statements};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Server;
use super::extended::{Portal, Prepared};
use super::rows::Rows;
use super::settings::{Settings, SettingsAfter};
use super::sign_in::{OWNER, authenticate};
use super::statement::Reply;
use super::wire::{Failure, PROTOCOL_VIOLATION, Result, Wire};

const SIGN_IN_LIMIT: Duration = Duration::from_secs(10);

pub struct Connection {
    pub server: Arc<Server>,
    pub wire: Wire,
    pub session: Session,
    pub settings: Settings,
    /// As they were when it connected.
    pub first_parameters: std::collections::BTreeMap<String, String>,
    pub statements: HashMap<String, Arc<Prepared>>,
    pub portals: HashMap<String, Portal>,
    /// Whether the open transaction was begun here, to make one of several statements.
    pub is_implicit: bool,
    pub settings_after: Option<SettingsAfter>,
    canceller: super::Canceller,
}

impl Server {
    pub(super) fn session_for(&self, user: Option<&String>) -> Session {
        let session = self.database.session().with_file_access(self.files.clone());
        if user.is_some_and(|user| user == OWNER) { session } else { session.read_only() }
    }
}

pub async fn serve(server: Arc<Server>, socket: TcpStream) {
    let greet = async {
        let mut wire = Wire::new(negotiate_tls(socket, server.tls.clone()).await.ok()??);
        let first = wire.receive().await.ok()?;
        Some((wire, first))
    };
    let Ok(Some((mut wire, first))) = timeout(SIGN_IN_LIMIT, greet).await else { return };
    let first_parameters = match &first {
        Frontend::Startup(startup) => startup.parameters.clone(),
        Frontend::CancelRequest(request) => {
            let cancellers = server.cancellers.lock();
            return cancellers
                .get(&(request.pid, request.secret_key.to_bytes()))
                .iter()
                .for_each(|it| it.lock().cancel());
        }
        _ => return,
    };
    let session = server.session_for(first_parameters.get("user"));
    let admit = async {
        if server.tls.is_some() && !wire.socket.is_secure() {
            return Err(Failure::fatal("28000", "this server takes only TLS connections"));
        }
        let too_many = || Failure::fatal("53300", "too many connections; the limit is set by --max-connections");
        // Only those who have signed in hold a seat, but a client is best told before it is ready.
        drop(server.seats.try_acquire().map_err(|_| too_many())?);
        let settings = Settings::at_startup(&session, &first_parameters).await?;
        authenticate(&mut wire, &server.users, &settings, first).await?;
        Ok((settings, server.seats.try_acquire().map_err(|_| too_many())?))
    };
    let (settings, _seat) = match timeout(SIGN_IN_LIMIT, admit).await {
        Ok(Ok(admitted)) => admitted,
        Ok(Err(failure)) => {
            return drop(timeout(SIGN_IN_LIMIT, wire.report(&Failure { is_fatal: true, ..failure }, "")).await);
        }
        Err(_) => return,
    };
    let mut connection = Connection {
        server: Arc::clone(&server),
        wire,
        session,
        settings,
        first_parameters,
        statements: HashMap::new(),
        portals: HashMap::new(),
        is_implicit: false,
        settings_after: None,
        canceller: Arc::default(),
    };
    server.cancellers.lock().insert(connection.key(), Arc::clone(&connection.canceller));
    if let Err(failure) = connection.converse().await {
        let _ = timeout(SIGN_IN_LIMIT, connection.wire.report(&failure, "")).await;
    }
}

/// The session goes with it, and that rolls back its transaction.
impl Drop for Connection {
    fn drop(&mut self) {
        self.server.cancellers.lock().remove(&self.key());
    }
}

impl Connection {
    fn key(&self) -> (i32, bytes::Bytes) {
        let (process, secret) = self.wire.socket.pid_and_secret_key();
        (process, secret.to_bytes())
    }

    /// Is ready once the client asks to cancel what it has sent.
    pub fn cancelled(&self) -> impl Future<Output = ()> + use<> {
        self.canceller.lock().clone().cancelled_owned()
    }

    /// Waits for the client, for as long as the state of its transaction allows.
    pub async fn receive(&mut self, is_idle: bool) -> Result<Frontend> {
        let in_transaction = self.session.in_transaction();
        let limit = self.server.idle_limit.filter(|_| in_transaction);
        tokio::select! {
            biased;
            () = self.server.draining.cancelled(), if is_idle && !in_transaction => {
                Err(Failure::fatal("57P01", "the server is shutting down"))
            }
            message = self.wire.receive() => message,
            () = async { tokio::time::sleep(limit.unwrap_or_default()).await }, if limit.is_some() => {
                Err(Failure::fatal("25P03", "the transaction was idle for too long, and was rolled back"))
            }
        }
    }

    async fn converse(&mut self) -> Result {
        let (mut is_idle, mut is_skipping) = (true, false);
        loop {
            let message = self.receive(is_idle).await?;
            if std::mem::take(&mut is_idle) {
                // A request that came between statements cancels nothing.
                *self.canceller.lock() = CancellationToken::new();
            }
            let (outcome, sql) = match message {
                Frontend::Terminate(_) => return Ok(()),
                Frontend::Sync(_) => {
                    (is_idle, is_skipping) = (true, false);
                    (Ok(()), String::new())
                }
                // What is left of a COPY that has failed.
                Frontend::CopyData(_) | Frontend::CopyDone(_) | Frontend::CopyFail(_) => continue,
                _ if is_skipping => continue,
                Frontend::Query(query) => {
                    is_idle = true;
                    (self.query(&query.query).await, query.query)
                }
                Frontend::Parse(message) => (self.parse(message).await, String::new()),
                Frontend::Bind(message) => (self.bind(message).await, String::new()),
                Frontend::Describe(message) => (self.describe(message).await, String::new()),
                Frontend::Execute(message) => (self.execute(message).await, String::new()),
                Frontend::Close(message) => (self.close(message).await, String::new()),
                Frontend::Flush(_) => (self.wire.flush().await, String::new()),
                _ => return Err(Failure::fatal(PROTOCOL_VIOLATION, "that message is out of place")),
            };
            if let Err(failure) = outcome {
                self.fail(failure, &sql).await?;
                is_skipping = !is_idle;
            }
            if is_idle {
                self.ready().await?;
            }
        }
    }

    async fn fail(&mut self, failure: Failure, sql: &str) -> Result {
        if failure.is_fatal {
            return Err(failure);
        }
        self.session.fail_transaction();
        self.wire.report(&failure, sql).await
    }

    /// Ends any implicit transaction, and says that the server is ready.
    async fn ready(&mut self) -> Result {
        if std::mem::take(&mut self.is_implicit)
            && let Err(failure) = self.run("COMMIT", false).await
        {
            self.fail(failure, "").await?;
        }
        let status = match (self.session.in_transaction(), self.session.has_failed()) {
            (false, _) => TransactionStatus::Idle,
            (true, false) => TransactionStatus::Transaction,
            (true, true) => TransactionStatus::Error,
        };
        if status != TransactionStatus::Transaction {
            self.portals.clear();
        }
        self.wire.send(Backend::ReadyForQuery(ReadyForQuery::new(status))).await?;
        self.wire.flush().await
    }

    async fn query(&mut self, sql: &str) -> Result {
        let statements = statements_of(sql)?;
        if statements.is_empty() {
            return self.wire.send(Backend::EmptyQueryResponse(EmptyQueryResponse::new())).await;
        }
        for (at, statement) in statements.iter().enumerate() {
            let offset = statement.as_ptr().addr() - sql.as_ptr().addr();
            let reply = self.run(statement, at + 1 < statements.len()).await;
            match reply.map_err(|failure| Failure { position: failure.position.map(|at| at + offset), ..failure })? {
                Reply::Done(tag) => self.complete(tag).await?,
                Reply::Rows(batches) => {
                    let mut rows = Rows::new(batches, None, &[])?;
                    self.wire.send(Backend::RowDescription(rows.description())).await?;
                    self.send_rows(&mut rows, 0).await?;
                }
            }
        }
        Ok(())
    }

    pub async fn complete(&mut self, tag: String) -> Result {
        self.wire.send(Backend::CommandComplete(CommandComplete::new(tag))).await
    }
}

/// The last needs no semicolon.
pub fn statements_of(sql: &str) -> Result<Vec<&str>> {
    if sql.len() > runfold::MAX_SQL_BYTES {
        return Err(Failure::new(
            super::wire::OVER_LIMIT,
            format!("the SQL is over the limit of {} bytes", runfold::MAX_SQL_BYTES),
        ));
    }
    let (mut statements, rest) = complete_statements(sql);
    statements.extend((!rest.is_empty()).then_some(rest));
    Ok(statements)
}
