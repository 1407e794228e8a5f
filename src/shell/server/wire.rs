//! One client's socket, and the failures that are sent down it.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::BytesMut;
use futures::SinkExt;
use pgwire::api::{ClientInfo, PgWireConnectionState};
use pgwire::error::{ErrorInfo, PgWireError};
use pgwire::messages::response::{ErrorResponse, NoticeResponse};
use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend};
use pgwire::tokio::server::{MaybeTls, PgWireMessageServerCodec};
use runfold::arrow::error::ArrowError;
use runfold::datafusion::error::DataFusionError;
use tokio::io::AsyncReadExt;
use tokio_util::codec::{Decoder, Framed};

const MAX_MESSAGE_BYTES: usize = 64 << 20;
const MAX_SIGN_IN_BYTES: usize = 10_000;
const BUFFER_BYTES: usize = 1 << 16;

pub const NOT_SUPPORTED: &str = "0A000";
pub const CONNECTION_FAILURE: &str = "08006";
pub const PROTOCOL_VIOLATION: &str = "08P01";
pub const TIME_OUT_OF_RANGE: &str = "22008";
pub const NOT_UTF8: &str = "22021";
pub const OVER_LIMIT: &str = "54000";

pub type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub struct Failure {
    pub code: String,
    pub message: String,
    /// In bytes of the SQL that was run.
    pub position: Option<usize>,
    /// Whether it ends the connection.
    pub is_fatal: bool,
}

impl Failure {
    pub fn new(code: &str, message: impl std::fmt::Display) -> Self {
        Self { code: code.into(), message: message.to_string(), position: None, is_fatal: false }
    }

    pub fn fatal(code: &str, message: impl std::fmt::Display) -> Self {
        Self { is_fatal: true, ..Self::new(code, message) }
    }
}

impl From<runfold::Error> for Failure {
    fn from(error: runfold::Error) -> Self {
        Self { position: error.position(), ..Self::new(error.sqlstate(), &error) }
    }
}

impl From<DataFusionError> for Failure {
    fn from(error: DataFusionError) -> Self {
        runfold::Error::from(error).into()
    }
}

impl From<ArrowError> for Failure {
    fn from(error: ArrowError) -> Self {
        runfold::Error::from(error).into()
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::fatal(CONNECTION_FAILURE, error)
    }
}

impl From<PgWireError> for Failure {
    fn from(error: PgWireError) -> Self {
        let error = ErrorInfo::from(error);
        Self::new(&error.code, &error.message)
    }
}

pub struct Wire {
    /// Only for writing. Its reader would buffer a message of any size.
    pub socket: Framed<MaybeTls, PgWireMessageServerCodec<()>>,
    unread: BytesMut,
    /// Messages that have been looked at and not yet taken.
    ahead: VecDeque<Frontend>,
}

fn fields(severity: &str, code: &str, message: &str) -> Vec<(u8, String)> {
    [(b'S', severity), (b'V', severity), (b'C', code), (b'M', message)]
        .map(|(tag, text)| (tag, text.replace('\0', "\\0")))
        .into()
}

impl Wire {
    pub fn new(mut socket: Framed<MaybeTls, PgWireMessageServerCodec<()>>) -> Self {
        socket.set_backpressure_boundary(BUFFER_BYTES);
        Self { unread: socket.read_buffer_mut().split(), socket, ahead: VecDeque::new() }
    }

    /// Refuses the message that has begun to arrive, if its header or its SQL calls for that.
    fn check_next(&self) -> Result {
        let limit = match self.socket.state() {
            // It has no type byte, and pgwire bounds it.
            PgWireConnectionState::AwaitingStartup => return Ok(()),
            PgWireConnectionState::AuthenticationInProgress => MAX_SIGN_IN_BYTES,
            _ => MAX_MESSAGE_BYTES,
        };
        let [kind, a, b, c, d, ref body @ ..] = self.unread[..] else { return Ok(()) };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if !(4..=limit).contains(&length) {
            return Err(Failure::fatal(
                PROTOCOL_VIOLATION,
                format!("a message of {length} bytes is outside the limit of {limit}"),
            ));
        }
        // pgwire would replace the bad bytes, and they would be stored.
        let mut texts = body.get(..length - 4).unwrap_or_default().split(|byte| *byte == 0);
        let sql = match kind {
            b'Q' => texts.next(),
            b'P' => texts.nth(1),
            _ => None,
        };
        std::str::from_utf8(sql.unwrap_or_default())
            .map(drop)
            .map_err(|_| Failure::fatal(NOT_UTF8, "the SQL is not UTF-8"))
    }

    /// Reads one more message into `ahead`. Dropping it loses nothing.
    async fn read_ahead(&mut self) -> Result {
        loop {
            self.check_next()?;
            // pgwire panics on a message that is shorter than its fields.
            match catch_unwind(AssertUnwindSafe(|| self.socket.codec_mut().decode(&mut self.unread))) {
                Ok(Ok(Some(message))) => {
                    self.ahead.push_back(message);
                    return Ok(());
                }
                Ok(Ok(None)) => {}
                Ok(Err(error)) => return Err(Failure::fatal(PROTOCOL_VIOLATION, error)),
                Err(_) => return Err(Failure::fatal(PROTOCOL_VIOLATION, "a message is malformed")),
            }
            self.unread.reserve(BUFFER_BYTES / 4);
            if self.socket.get_mut().read_buf(&mut self.unread).await? == 0 {
                return Err(Failure::fatal(CONNECTION_FAILURE, "the client has gone"));
            }
        }
    }

    pub async fn receive(&mut self) -> Result<Frontend> {
        loop {
            match self.ahead.pop_front() {
                Some(message) => return Ok(message),
                None => self.read_ahead().await?,
            }
        }
    }

    pub async fn is_sync_next(&mut self) -> Result<bool> {
        if self.ahead.is_empty() {
            self.read_ahead().await?;
        }
        Ok(matches!(self.ahead.front(), Some(Frontend::Sync(_))))
    }

    /// Is ready only if the client disconnects.
    pub async fn lost(&mut self) -> Failure {
        const MAX_AHEAD: usize = 4;
        while self.ahead.len() < MAX_AHEAD {
            if let Err(failure) = self.read_ahead().await {
                return failure;
            }
        }
        std::future::pending().await
    }

    pub async fn send(&mut self, message: Backend) -> Result {
        Ok(self.socket.feed(message).await?)
    }

    pub async fn flush(&mut self) -> Result {
        Ok(self.socket.flush().await?)
    }

    pub async fn notice(&mut self, severity: &str, code: &str, message: &str) -> Result {
        self.send(Backend::NoticeResponse(NoticeResponse::new(fields(severity, code, message)))).await
    }

    /// `sql` is what the failure's position is in.
    pub async fn report(&mut self, failure: &Failure, sql: &str) -> Result {
        let mut fields = fields(if failure.is_fatal { "FATAL" } else { "ERROR" }, &failure.code, &failure.message);
        let before = failure.position.and_then(|position| sql.get(..position)).filter(|_| !sql.is_empty());
        fields.extend(before.map(|before| (b'P', (before.chars().count() + 1).to_string())));
        self.send(Backend::ErrorResponse(ErrorResponse::new(fields))).await?;
        self.flush().await
    }
}
