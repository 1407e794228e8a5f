//! The one error type. Its [`ErrorKind`] says what the caller should do next.

use std::fmt::Display;

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use datafusion::sql::sqlparser::parser::ParserError;
use parquet::errors::ParquetError;

/// A result whose error is Runfold's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in terms of what to do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The statement or its data is wrong or unsupported. Change it.
    Invalid,
    /// Something else changed the database first. Run the statement or transaction again.
    Conflict,
    /// Another process is the database's writer. Wait for it, or open read-only.
    Locked,
    /// A limit of memory, size or time was reached. Ask for less, or raise the limit.
    Limit,
    /// The disk or object store failed and nothing was changed. Retry once it works.
    Storage,
    /// A stored file is damaged or missing. Restore the database from a backup.
    Damaged,
    /// This handle is closed or has stopped writing. Open the database again.
    Closed,
    /// A bug in Runfold or a library. Please report it.
    Internal,
}

/// An error from any part of Runfold.
///
/// It survives a trip through DataFusion: `Error::from(datafusion_error)` recovers the kind.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// What the caller should do about this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn internal(message: impl Display) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    pub(crate) fn damaged(file: impl Display, problem: impl Display) -> Self {
        Self::new(ErrorKind::Damaged, format!("{file} is damaged: {problem}"))
    }

    /// Says where the error happened, keeping its kind.
    pub(crate) fn within(self, place: impl Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }

    /// The Runfold error that a library wrapped on its way up, if there is one.
    fn wrapped_in(error: &(dyn std::error::Error + 'static)) -> Option<Self> {
        std::iter::successors(Some(error), |error| error.source()).find_map(|error| error.downcast_ref()).cloned()
    }
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        if let Some(own) = Self::wrapped_in(&error) {
            return own;
        }
        let root = error.find_root();
        match root {
            DataFusionError::ResourcesExhausted(_) => {
                Self::new(ErrorKind::Limit, format!("over the memory limit: {}", root.message()))
            }
            DataFusionError::IoError(_) | DataFusionError::ObjectStore(_) => Self::new(ErrorKind::Storage, root),
            DataFusionError::Internal(_) => Self::internal(root),
            DataFusionError::SQL(error, _) => (**error).clone().into(),
            _ => Self::invalid(root.message()),
        }
    }
}

impl From<ParserError> for Error {
    fn from(error: ParserError) -> Self {
        match error {
            ParserError::RecursionLimitExceeded => Self::new(ErrorKind::Limit, "the statement is nested too deeply"),
            ParserError::TokenizerError(message) | ParserError::ParserError(message) => {
                Self::invalid(format!("syntax error: {message}"))
            }
        }
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::wrapped_in(&error).unwrap_or_else(|| Self::invalid(error))
    }
}

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        Self::wrapped_in(&error).unwrap_or_else(|| Self::invalid(error))
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self::new(ErrorKind::Storage, error)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::internal(format!("a worker stopped: {error}"))
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

impl From<Error> for ParquetError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

/// Returns an [`ErrorKind::Invalid`] error with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::error::Error::invalid(format!($($message)*)).into())
    };
}
pub(crate) use refuse;
