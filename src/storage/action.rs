//! The changes that a commit is made of.
//!
//! `P` is how a list of pieces is held: [`Pieces`] in memory, and their descriptions in a record.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Pieces;
use crate::catalog::{Id, PlainViewDef, TableDef, ViewDef};
use crate::error::Result;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action<P = Pieces> {
    CreateTable(Arc<TableDef>),
    CreatePlainView {
        def: Arc<PlainViewDef>,
        replacing: Option<Id>,
    },
    /// From now on appends maintain the view, though it has no name until it is published.
    AttachView {
        def: Arc<ViewDef>,
        /// Fails the commit unless the table has exactly this many rows.
        expected_rows: Option<u64>,
    },
    PublishView {
        view: Id,
        replacing: Option<Id>,
    },
    /// Removes a view unless it has been published.
    DetachView(Id),
    Drop(Id),
    Append(Append<P>),
    /// Notes a producer's latest sequence number.
    Sequence {
        table: Id,
        writer: String,
        number: u64,
    },
    /// Swaps a table's parts or a view's runs for others.
    Replace {
        relation: Id,
        removed: Vec<Id>,
        added: P,
    },
    /// Keeps the log object of this commit for good, so that the writer it displaced can never use the number.
    Fence(u64),
    /// The writer closed cleanly.
    Close,
}

/// New rows, with their states for every view of the table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Append<P = Pieces> {
    pub table: Id,
    pub parts: P,
    pub runs: Vec<(Id, P)>,
}

impl<P> Action<P> {
    /// The same action with each list of pieces converted, in a fixed order.
    pub(super) fn map_pieces<Q>(&self, mut convert: impl FnMut(&P) -> Result<Q>) -> Result<Action<Q>> {
        Ok(match self {
            Self::CreateTable(def) => Action::CreateTable(Arc::clone(def)),
            Self::CreatePlainView { def, replacing } => {
                Action::CreatePlainView { def: Arc::clone(def), replacing: *replacing }
            }
            Self::AttachView { def, expected_rows } => {
                Action::AttachView { def: Arc::clone(def), expected_rows: *expected_rows }
            }
            Self::PublishView { view, replacing } => Action::PublishView { view: *view, replacing: *replacing },
            Self::DetachView(id) => Action::DetachView(*id),
            Self::Drop(id) => Action::Drop(*id),
            Self::Append(Append { table, parts, runs }) => Action::Append(Append {
                table: *table,
                parts: convert(parts)?,
                runs: runs.iter().map(|(view, runs)| Ok((*view, convert(runs)?))).collect::<Result<_>>()?,
            }),
            Self::Sequence { table, writer, number } => {
                Action::Sequence { table: *table, writer: writer.clone(), number: *number }
            }
            Self::Replace { relation, removed, added } => {
                Action::Replace { relation: *relation, removed: removed.clone(), added: convert(added)? }
            }
            Self::Fence(commit) => Action::Fence(*commit),
            Self::Close => Action::Close,
        })
    }

    /// The lists of pieces that this action adds, each with its table or view.
    pub fn additions(&self) -> Vec<(Id, &P)> {
        match self {
            Self::Append(append) => {
                append.runs.iter().map(|(view, runs)| (*view, runs)).chain([(append.table, &append.parts)]).collect()
            }
            Self::Replace { relation, added, .. } => vec![(*relation, added)],
            _ => Vec::new(),
        }
    }
}
