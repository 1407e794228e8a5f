//! `runfold serve`: the PostgreSQL wire protocol.
//!
//! pgwire gives the messages, TLS and SCRAM. Each connection is a loop over those messages with a
//! `Session` of its own, so the whole dialect, transactions and settings are the library's.

mod catalog;
mod connection;
mod copy;
mod extended;
mod parameters;
mod rows;
mod settings;
mod sign_in;
mod statement;
mod wire;

use std::collections::HashMap;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use runfold::{Database, FileAccess};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::sign_in::{OWNER, Users};
use crate::arguments::Reading;
use crate::messages::note;
use crate::{ingest, stop_signal};

/// How long statements and transactions have to finish after SIGTERM.
const DRAIN: Duration = Duration::from_secs(10);
/// A file in the database's folder. While it is locked, it says how to connect.
const ADDRESS_FILE: &str = "SERVER";

type Canceller = Arc<Mutex<CancellationToken>>;

const EXAMPLES: &str =
    "The user is 'runfold'. Its password is RUNFOLD_PASSWORD, or else one that is printed at the start.

Examples:
  runfold serve metrics --watch readings=drops --reader
  runfold serve metrics --listen 0.0.0.0:5432 --tls-cert server.pem --tls-key server.key";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ServeArguments {
    #[arg(value_name = "DB")]
    pub database: PathBuf,
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:5432")]
    listen: String,
    /// Keep loading the files that appear at PATH into TABLE; may be repeated
    #[arg(long, value_name = "TABLE=PATH", value_parser = table_and_path)]
    watch: Vec<(String, String)>,
    /// Add the read-only user 'reader', whose password is RUNFOLD_READER_PASSWORD or a printed one
    #[arg(long)]
    reader: bool,
    /// The folder in which clients' SQL may read and write files [default: none]
    #[arg(long, value_name = "FOLDER")]
    files: Option<PathBuf>,
    /// A PEM certificate chain. Clients must then use TLS
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Listen beyond loopback with no TLS, so that anyone on the network can read the traffic
    #[arg(long, conflicts_with = "tls_cert")]
    allow_plaintext: bool,
    #[arg(long, value_name = "COUNT", default_value = "100", value_parser = clap::value_parser!(u16).range(1..))]
    max_connections: u16,
    /// Close a connection that idles in a transaction for this long; 0 is never
    #[arg(long, value_name = "SECONDS", default_value = "300")]
    idle_transaction_timeout: u32,
    #[command(flatten)]
    reading: Reading,
}

fn table_and_path(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(table, path)| !table.is_empty() && !path.is_empty());
    pair.map(|(table, path)| (table.into(), path.into())).ok_or("use TABLE=PATH")
}

/// What the connections share.
struct Server {
    database: Database,
    users: Arc<Users>,
    tls: Option<pgwire::tokio::TlsAcceptor>,
    files: FileAccess,
    catalog: catalog::Catalog,
    idle_limit: Option<Duration>,
    seats: Semaphore,
    /// What cancels each connection's current statement, by its process id and secret key.
    cancellers: Mutex<HashMap<(i32, Bytes), Canceller>>,
    /// Set when idle connections are to close.
    draining: CancellationToken,
}

/// The psql command for the server that holds a database folder, if one does.
pub fn how_to_connect(database: &Path) -> Option<String> {
    let file = std::fs::File::open(database.join(ADDRESS_FILE)).ok()?;
    file.try_lock_shared().err().and_then(|_| std::io::read_to_string(file).ok())
}

fn announce(database: &Path, command: &str) -> std::io::Result<std::fs::File> {
    let mut file = std::fs::File::create(database.join(ADDRESS_FILE))?;
    file.lock().and_then(|()| file.write_all(command.as_bytes())).map(|()| file)
}

fn file_access(arguments: &ServeArguments) -> crate::Result<FileAccess> {
    let Some(given) = &arguments.files else { return Ok(FileAccess::None) };
    let folder = given.canonicalize().map_err(|error| format!("--files {}: {error}", given.display()))?;
    let private = [Some(&arguments.database), arguments.tls_key.as_ref()];
    for path in private.into_iter().flatten().filter_map(|path| path.canonicalize().ok()) {
        if path.starts_with(&folder) || folder.starts_with(&path) {
            return Err(format!("--files {} would let clients reach {}", given.display(), path.display()).into());
        }
    }
    Ok(FileAccess::Within(folder))
}

async fn listen(arguments: &ServeArguments) -> crate::Result<TcpListener> {
    let cannot = |error| format!("can't listen on {}: {error}", arguments.listen);
    let addresses: Vec<SocketAddr> = tokio::net::lookup_host(&arguments.listen).await.map_err(cannot)?.collect();
    if addresses.iter().any(|address| !address.ip().is_loopback())
        && arguments.tls_cert.is_none()
        && !arguments.allow_plaintext
    {
        return Err(format!(
            "{} is not a loopback address; give --tls-cert and --tls-key, or --allow-plaintext",
            arguments.listen
        )
        .into());
    }
    Ok(TcpListener::bind(&addresses[..]).await.map_err(cannot)?)
}

pub async fn run(database: &Database, arguments: &ServeArguments) -> crate::Result {
    let mut stop = std::pin::pin!(stop_signal()?);
    let tls = arguments.tls_cert.as_ref().zip(arguments.tls_key.as_ref()).map(|(chain, key)| sign_in::tls(chain, key));
    let (tls, files, listener) = (tls.transpose()?, file_access(arguments)?, listen(arguments).await?);
    let mut watchers = JoinSet::new();
    for (table, path) in &arguments.watch {
        watchers
            .spawn(ingest::prepare(database, (table, std::slice::from_ref(path)), &arguments.reading, true)?.0.watch());
    }
    let server = Arc::new(Server {
        database: database.clone(),
        users: Arc::new(Users::from_environment(arguments.reader)?),
        tls,
        files,
        catalog: catalog::Catalog::new()?,
        idle_limit: Some(Duration::from_secs(arguments.idle_transaction_timeout.into()))
            .filter(|limit| !limit.is_zero()),
        seats: Semaphore::new(arguments.max_connections.into()),
        cancellers: Mutex::default(),
        draining: CancellationToken::new(),
    });
    let address = listener.local_addr()?;
    let command = format!("psql -h {} -p {} -U {OWNER}", address.ip(), address.port());
    // A database on an object store has no folder.
    let announced = announce(&arguments.database, &command);
    note(format_args!("Listening on {address}. Connect with: {command}"));

    // Those who have not signed in need room too, if only to cancel or be refused.
    let (most_sockets, mut connections) = (2 * usize::from(arguments.max_connections) + 64, JoinSet::new());
    let outcome = loop {
        tokio::select! {
            () = &mut stop => break Ok(()),
            Some(Ok(Err(error))) = watchers.join_next() => break Err(error.into()),
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < most_sockets => match accepted {
                Ok((socket, _)) => drop(connections.spawn(connection::serve(Arc::clone(&server), socket))),
                Err(error) => {
                    note(format_args!("Could not accept a connection: {error}"));
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            },
        }
    };
    drop(listener);
    server.draining.cancel();
    watchers.shutdown().await;
    let _ = tokio::time::timeout(DRAIN, async { while connections.join_next().await.is_some() {} }).await;
    connections.shutdown().await;
    if announced.is_ok() {
        std::fs::remove_file(arguments.database.join(ADDRESS_FILE))?;
    }
    outcome
}
