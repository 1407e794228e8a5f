//! Where a session is in a transaction, and the handle for one.

use std::sync::Arc;

use datafusion::dataframe::DataFrame;

use super::{Append, IntoBatches, Session};
use crate::error::{Error, Result, code, refuse};
use crate::exec::debug_as_name;
use crate::write::{self, Savepoint};

#[derive(Default)]
pub(super) enum Stage {
    #[default]
    Autocommit,
    Open(Open),
    /// A statement failed or was cancelled. As in PostgreSQL, only a rollback is left: to a savepoint, if there are any.
    Failed(Option<Open>),
}

pub(super) struct Open {
    pub transaction: Arc<write::Transaction>,
    pub is_read_only: bool,
    pub savepoints: Vec<(String, Savepoint)>,
}

impl Open {
    fn position(&self, name: &str) -> Result<usize> {
        self.savepoints.iter().rposition(|(own, _)| own == name).ok_or_else(|| no_savepoint(name))
    }
}

fn no_savepoint(name: &str) -> Error {
    Error::invalid(format!("there is no savepoint named {name}")).coded(code::UNDEFINED_SAVEPOINT)
}

impl Stage {
    /// The open transaction, if there is one and it has not failed.
    pub fn open(&mut self) -> Result<Option<&mut Open>> {
        match self {
            Self::Autocommit => Ok(None),
            Self::Open(open) => Ok(Some(open)),
            Self::Failed(_) => {
                refuse!(code::FAILED_TRANSACTION => "an earlier statement of this transaction failed; end it with ROLLBACK")
            }
        }
    }

    pub fn fail(&mut self) {
        *self = match std::mem::take(self) {
            Self::Open(open) if open.savepoints.is_empty() => {
                open.transaction.end();
                Self::Failed(None)
            }
            Self::Open(open) => Self::Failed(Some(open)),
            other => other,
        }
    }

    /// Leaves the transaction, and returns what committing it would do.
    pub fn end(&mut self) -> Result<Vec<write::Step>> {
        match std::mem::take(self) {
            Self::Autocommit => Ok(Vec::new()),
            Self::Open(open) => Ok(open.transaction.end()),
            Self::Failed(open) => {
                open.iter().for_each(|open| drop(open.transaction.end()));
                refuse!("the transaction was rolled back, because one of its statements failed")
            }
        }
    }

    pub fn save(&mut self, name: String) -> Result<()> {
        let Some(open) = self.open()? else { refuse!(code::NO_TRANSACTION => "SAVEPOINT needs an open transaction") };
        open.savepoints.push((name, open.transaction.savepoint()));
        Ok(())
    }

    pub fn release(&mut self, name: &str) -> Result<()> {
        let open = self.open()?.ok_or_else(|| no_savepoint(name))?;
        open.position(name).map(|position| open.savepoints.truncate(position))
    }

    pub fn roll_back_to(&mut self, name: &str) -> Result<()> {
        let (Self::Open(open) | Self::Failed(Some(open))) = self else { return Err(no_savepoint(name)) };
        let position = open.position(name)?;
        open.savepoints.truncate(position + 1);
        open.transaction.roll_back_to(&open.savepoints[position].1);
        if let Self::Open(open) | Self::Failed(Some(open)) = std::mem::take(self) {
            *self = Self::Open(open);
        }
        Ok(())
    }
}

/// Several statements that commit together or not at all, and read one snapshot plus their own writes.
///
/// Dropping it rolls it back.
pub struct Transaction(Session);
debug_as_name!(Transaction);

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
        let mut stage = self.0.stage.lock();
        drop(stage.end());
        *stage = Stage::Failed(None);
    }
}
