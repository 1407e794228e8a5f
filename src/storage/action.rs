//! The changes that a commit is made of.
//!
//! `P` is how a list of pieces is held: [`Pieces`] in memory, and their descriptions in a record.
//! Pieces in memory are merged without a record, so only [`Action::Replace`] names any, and only stored ones.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Clock, DeadRows, Pieces, Stamp};
use crate::catalog::{ColumnId, FileRecord, Id, PlainViewDef, Retention, Statistics, TableDef, ViewDef};
use crate::error::Result;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action<P = Pieces> {
    /// Changes nothing but definitions and figures, or only removes pieces.
    Edit(Edit),
    Append(Append<P>),
    /// Marks rows dead, and revises the views that counted them.
    Delete {
        table: Id,
        rows: DeadRows,
        runs: PerView<P>,
    },
    /// Drops the partitions before a value, and adds their rows' states to each view's history.
    Expire {
        table: Id,
        before: i64,
        history: PerView<P>,
    },
    /// Gives an attached view its oldest runs: those of the rows from before it was attached.
    Backfill {
        view: Id,
        runs: P,
    },
    /// Drops a view's history. `runs` hold what is kept of it, and the revised totals.
    Discard {
        view: Id,
        runs: P,
    },
    /// Swaps a table's parts or a view's runs for others, without the dead rows that were `purged`.
    Replace {
        relation: Id,
        removed: Vec<Id>,
        added: P,
        #[serde(default, skip_serializing_if = "DeadRows::is_empty")]
        purged: DeadRows,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    CreateTable(Arc<TableDef>),
    /// The next version of a table's definition.
    AlterTable(Arc<TableDef>),
    CreatePlainView {
        def: Arc<PlainViewDef>,
        replacing: Option<Id>,
    },
    /// From now on changes to the table maintain the view, though it has no name until it is published.
    AttachView(Arc<ViewDef>),
    PublishView {
        view: Id,
        replacing: Option<Id>,
    },
    /// Moves the totals of a view's rebuilt copy to the view, and removes the copy.
    FinishRebuild(Id),
    /// Removes a view unless it has been published.
    DetachView(Id),
    Drop(Id),
    Truncate(Id),
    /// Fails the commit unless the table, or its partitions before a value, have this stamp.
    Expect {
        table: Id,
        before: Option<i64>,
        stamp: Stamp,
    },
    /// Fails the commit unless the table or view still has this retention.
    ExpectRetention {
        relation: Id,
        retention: Option<Retention>,
    },
    /// Notes a producer's latest sequence number.
    Sequence {
        table: Id,
        writer: String,
        number: u64,
    },
    /// Notes a file that `ingest` has loaded, or failed to.
    Loaded {
        table: Id,
        file: Arc<FileRecord>,
    },
    /// Sets how long a view keeps its groups.
    Retain {
        view: Id,
        retention: Option<Retention>,
    },
    /// Hides, for good, the view's groups whose time bucket starts before this.
    Horizon {
        view: Id,
        before: i64,
    },
    Analyzed {
        relation: Id,
        statistics: Arc<Statistics>,
    },
    Clock(Option<Clock>),
    /// In a manifest, what a table's parts don't say.
    Restore {
        table: Id,
        removals: u64,
        expired_before: Option<i64>,
        dead: DeadRows,
    },
    /// Keeps the log object of this commit for good, so that the writer it displaced can never use the number.
    Fence(u64),
    /// The writer closed cleanly.
    Close,
}

impl From<Edit> for Action {
    fn from(edit: Edit) -> Self {
        Self::Edit(edit)
    }
}

/// Runs for each of a table's views.
pub type PerView<P = Pieces> = Vec<(Id, P)>;

/// New rows, with their states for every view of the table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Append<P = Pieces> {
    pub table: Id,
    /// The rows know nothing of columns from this id on.
    pub next_column: ColumnId,
    pub parts: P,
    pub runs: PerView<P>,
}

impl<P> Action<P> {
    /// The same action with each list of pieces converted, in a fixed order.
    pub(super) fn map_pieces<Q>(&self, mut convert: impl FnMut(&P) -> Result<Q>) -> Result<Action<Q>> {
        let mut each = |lists: &PerView<P>| -> Result<PerView<Q>> {
            lists.iter().map(|(view, runs)| Ok((*view, convert(runs)?))).collect()
        };
        Ok(match self {
            Self::Edit(edit) => Action::Edit(edit.clone()),
            Self::Append(Append { table, next_column, parts, runs }) => Action::Append(Append {
                table: *table,
                next_column: *next_column,
                runs: each(runs)?,
                parts: convert(parts)?,
            }),
            Self::Delete { table, rows, runs } => {
                Action::Delete { table: *table, rows: rows.clone(), runs: each(runs)? }
            }
            Self::Expire { table, before, history } => {
                Action::Expire { table: *table, before: *before, history: each(history)? }
            }
            Self::Backfill { view, runs } => Action::Backfill { view: *view, runs: convert(runs)? },
            Self::Discard { view, runs } => Action::Discard { view: *view, runs: convert(runs)? },
            Self::Replace { relation, removed, added, purged } => Action::Replace {
                relation: *relation,
                removed: removed.clone(),
                added: convert(added)?,
                purged: purged.clone(),
            },
        })
    }

    /// The lists of pieces that this action adds, each with its table or view.
    pub fn additions(&self) -> Vec<(Id, &P)> {
        fn each<P>(lists: &PerView<P>) -> impl Iterator<Item = (Id, &P)> {
            lists.iter().map(|(view, runs)| (*view, runs))
        }
        match self {
            Self::Edit(_) => Vec::new(),
            Self::Append(append) => each(&append.runs).chain([(append.table, &append.parts)]).collect(),
            Self::Delete { runs, .. } | Self::Expire { history: runs, .. } => each(runs).collect(),
            Self::Backfill { view: id, runs: added }
            | Self::Discard { view: id, runs: added }
            | Self::Replace { relation: id, added, .. } => vec![(*id, added)],
        }
    }
}
