//! The one error type. Its [`ErrorKind`] says what the caller should do next.

use std::borrow::Cow;
use std::fmt::Display;

use arrow::error::ArrowError;
use datafusion::common::SchemaError;
use datafusion::error::DataFusionError;
use datafusion::sql::sqlparser::parser::ParserError;
use parquet::errors::ParquetError;

/// A result whose error is Runfold's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in terms of what to do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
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
    code: Option<Cow<'static, str>>,
    place: Option<Place>,
}

/// Where in its SQL an error is, as far as is known.
#[derive(Clone, Debug)]
pub(crate) enum Place {
    /// Where this name first appears.
    Name(String),
    LineAndColumn(u64, u64),
    Offset(usize),
}

/// PostgreSQL's SQLSTATEs.
pub(crate) mod code {
    pub const NOT_SUPPORTED: &str = "0A000";
    pub const DATA_EXCEPTION: &str = "22000";
    pub const OUT_OF_RANGE: &str = "22003";
    pub const DIVISION_BY_ZERO: &str = "22012";
    pub const INVALID_TEXT: &str = "22P02";
    pub const NOT_NULL_VIOLATION: &str = "23502";
    pub const UNIQUE_VIOLATION: &str = "23505";
    pub const ACTIVE_TRANSACTION: &str = "25001";
    pub const READ_ONLY: &str = "25006";
    pub const NO_TRANSACTION: &str = "25P01";
    pub const FAILED_TRANSACTION: &str = "25P02";
    pub const UNDEFINED_STATEMENT: &str = "26000";
    pub const HAS_DEPENDENTS: &str = "2BP01";
    pub const UNDEFINED_SAVEPOINT: &str = "3B001";
    pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
    pub const SYNTAX_ERROR: &str = "42601";
    pub const AMBIGUOUS_COLUMN: &str = "42702";
    pub const UNDEFINED_COLUMN: &str = "42703";
    pub const UNDEFINED_FUNCTION: &str = "42883";
    pub const UNDEFINED_TABLE: &str = "42P01";
    pub const DUPLICATE_TABLE: &str = "42P07";
    pub const OUT_OF_MEMORY: &str = "53200";
    pub const CANCELLED: &str = "57014";
}

impl Error {
    /// What the caller should do about this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The five characters by which PostgreSQL knows this error.
    pub fn sqlstate(&self) -> &str {
        self.code.as_deref().unwrap_or(match self.kind {
            ErrorKind::Invalid => "42000",
            ErrorKind::Conflict => "40001",
            ErrorKind::Locked => "55006",
            ErrorKind::Limit => "54000",
            ErrorKind::Storage => "58030",
            ErrorKind::Damaged => "XX001",
            ErrorKind::Closed => "57P01",
            ErrorKind::Internal => "XX000",
        })
    }

    /// The offset in bytes, within the SQL that was run, of what is wrong.
    pub fn position(&self) -> Option<usize> {
        if let Some(Place::Offset(offset)) = self.place { Some(offset) } else { None }
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), code: None, place: None }
    }

    pub(crate) fn coded(self, code: &'static str) -> Self {
        Self { code: Some(code.into()), ..self }
    }

    pub(crate) fn place(&self) -> Option<&Place> {
        self.place.as_ref()
    }

    pub(crate) fn at(self, place: Place) -> Self {
        Self { place: Some(place), ..self }
    }

    /// `what` is "table", "view" or both.
    pub(crate) fn no_relation(what: impl Display, name: &str) -> Self {
        Self::invalid(format!("{what} {name} does not exist")).coded(code::UNDEFINED_TABLE).at(Place::Name(name.into()))
    }

    pub(crate) fn no_column(table: &str, name: &str, columns: &arrow::datatypes::Schema) -> Self {
        Self::invalid(format!("table {table} has no column named {name}"))
            .coded(code::UNDEFINED_COLUMN)
            .at(Place::Name(name.into()))
            .suggesting(columns.fields().iter().map(|field| field.name().as_str()))
    }

    pub(crate) fn advising(self, advice: impl Display) -> Self {
        Self { message: format!("{}; {advice}", self.message), ..self }
    }

    /// Offers the name that is nearest to the unknown one, if any is near.
    pub(crate) fn suggesting<'a>(self, names: impl Iterator<Item = &'a str>) -> Self {
        let Some(Place::Name(unknown)) = self.place.as_ref() else { return self };
        let unknown = unknown.to_lowercase().chars().take(256).collect::<String>();
        let distances = names.map(|name| (strsim::osa_distance(&name.to_lowercase(), &unknown), name));
        match distances.min().filter(|(distance, _)| 3 * distance <= unknown.len()) {
            Some((_, name)) => {
                self.advising(format!("did you mean {}?", datafusion::common::utils::quote_identifier(name)))
            }
            None => self,
        }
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
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// For the trip from an executor.
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(&(self.kind, &self.message, &self.code)).unwrap_or_default()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().map(|(kind, message, code)| Self { kind, message, code, place: None })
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
                    .coded(code::OUT_OF_MEMORY)
            }
            DataFusionError::IoError(_) | DataFusionError::ObjectStore(_) => Self::new(ErrorKind::Storage, root),
            DataFusionError::Internal(_) => Self::internal(root),
            DataFusionError::SQL(error, _) => (**error).clone().into(),
            DataFusionError::NotImplemented(_) => Self::invalid(root.message()).coded(code::NOT_SUPPORTED),
            DataFusionError::ArrowError(cause, _) => Self::invalid(root.message()).coded(arrow_code(cause)),
            DataFusionError::Execution(message) if message.contains("overflow") => {
                Self::invalid(message).coded(code::OUT_OF_RANGE)
            }
            DataFusionError::Execution(_) => Self::invalid(root.message()).coded(code::DATA_EXCEPTION),
            DataFusionError::SchemaError(cause, _) => match &**cause {
                SchemaError::FieldNotFound { field, valid_fields } => {
                    Self::invalid(format!("column {field} does not exist"))
                        .coded(code::UNDEFINED_COLUMN)
                        .at(Place::Name(field.name.clone()))
                        .suggesting(valid_fields.iter().map(|valid| valid.name.as_str()))
                }
                SchemaError::AmbiguousReference { field } => {
                    Self::invalid(cause).coded(code::AMBIGUOUS_COLUMN).at(Place::Name(field.name.clone()))
                }
                _ => Self::invalid(cause),
            },
            // The planner says what is unknown only in words.
            _ => match root.message().splitn(3, '\'').collect::<Vec<_>>()[..] {
                ["table ", name, " not found"] => {
                    Self::no_relation("table", name.trim_start_matches("runfold.public."))
                }
                ["Invalid function " | "table function ", name, _] => {
                    Self::invalid(root.message()).coded(code::UNDEFINED_FUNCTION).at(Place::Name(name.into()))
                }
                _ => Self::invalid(root.message()),
            },
        }
    }
}

fn arrow_code(error: &ArrowError) -> &'static str {
    match error {
        ArrowError::DivideByZero => code::DIVISION_BY_ZERO,
        ArrowError::ArithmeticOverflow(_) => code::OUT_OF_RANGE,
        ArrowError::CastError(message) if message.starts_with("Can't cast value") => code::OUT_OF_RANGE,
        ArrowError::CastError(_) | ArrowError::ParseError(_) => code::INVALID_TEXT,
        _ => code::DATA_EXCEPTION,
    }
}

impl From<ParserError> for Error {
    fn from(error: ParserError) -> Self {
        let (ParserError::TokenizerError(message) | ParserError::ParserError(message)) = error else {
            return Self::new(ErrorKind::Limit, "the statement is nested too deeply");
        };
        let place = message.rsplit_once(" at Line: ").and_then(|(_, place)| {
            let (line, column) = place.split_once(", Column: ")?;
            Some(Place::LineAndColumn(line.parse().ok()?, column.parse().ok()?))
        });
        let place = place.or(message.ends_with("found: EOF").then_some(Place::LineAndColumn(u64::MAX, 0)));
        Self { place, ..Self::invalid(format!("syntax error: {message}")).coded(code::SYNTAX_ERROR) }
    }
}

/// From reading input, where a failure is most often that of a decompressor.
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        error.get_ref().and_then(|cause| Self::wrapped_in(cause)).unwrap_or_else(|| Self::invalid(error))
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::wrapped_in(&error).unwrap_or_else(|| Self::invalid(&error).coded(arrow_code(&error)))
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

/// Returns an [`ErrorKind::Invalid`] error with a formatted message, after any SQLSTATE and `=>`.
macro_rules! refuse {
    ($code:path => $($message:tt)*) => {
        return Err($crate::error::Error::invalid(format!($($message)*)).coded($code).into())
    };
    ($($message:tt)*) => {
        return Err($crate::error::Error::invalid(format!($($message)*)).into())
    };
}
pub(crate) use refuse;
