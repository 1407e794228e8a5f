//! The whole database at one commit, as an immutable value.
//!
//! Its maps are persistent, so a copy is free and a change costs only what it touches.
//! [`Snapshot::with`] is the one place that decides whether an action is allowed: for a
//! transaction's own view, at commit, and again on replay.

mod definitions;
mod manifest;
mod rows;

use std::sync::Arc;

use itertools::Itertools;
use rpds::{RedBlackTreeMapSync as Map, VectorSync};
use serde::{Deserialize, Serialize};

use super::file::DataFile;
use super::{Action, DeadRows, Piece, Pieces};
use crate::catalog::{FileRecord, Id, PlainViewDef, Retention, Statistics, TableDef, ViewDef};
use crate::error::{Error, ErrorKind, Result};

#[derive(Clone, Default)]
pub struct Snapshot {
    pub commit: u64,
    names: Map<String, Id>,
    relations: Map<Id, Relation>,
    pub(super) fences: VectorSync<u64>,
    /// `None` until something has a retention.
    pub clock: Option<Clock>,
}

/// What retention knows of the wall clock, in Unix seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clock {
    pub trusted: i64,
    /// A later reading that was too far from it to believe at once.
    pub doubted: Option<i64>,
}

impl Clock {
    /// Whether retention is holding off.
    pub fn is_ahead(self) -> bool {
        self.doubted > Some(self.trusted)
    }
}

#[derive(Clone)]
pub enum Relation {
    Table(Table),
    View(View),
    PlainView(Arc<PlainViewDef>),
}

#[derive(Clone)]
pub struct Table {
    pub def: Arc<TableDef>,
    pub parts: VectorSync<Arc<Piece>>,
    pub dead: DeadRows,
    /// How many commits have taken rows from it, or history from its views.
    pub removals: u64,
    /// Partitions before this have been dropped. Rows that came late may have made some again.
    pub expired_before: Option<i64>,
    /// Every continuous view that changes must maintain, published or not.
    pub views: Vec<Id>,
    /// Each producer's latest sequence number.
    pub writers: Map<String, u64>,
    /// By path.
    pub files: Map<String, Arc<FileRecord>>,
    pub statistics: Option<Arc<Statistics>>,
}

/// Differs between two snapshots exactly if the table's rows do, however they are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub rows: u64,
    pub removals: u64,
}

#[derive(Clone)]
pub struct View {
    pub def: Arc<ViewDef>,
    /// Those of each place are oldest first.
    pub runs: VectorSync<Arc<Piece>>,
    pub retention: Option<Retention>,
    /// Groups whose time bucket starts before this are gone, whatever the runs still hold.
    pub horizon: Option<i64>,
    pub statistics: Option<Arc<Statistics>>,
}

impl Table {
    /// Without the dead ones.
    pub fn rows(&self) -> u64 {
        self.stamp(None).rows
    }

    /// The parts of partitions before a value, or of all.
    pub fn parts_before(&self, before: Option<i64>) -> impl Iterator<Item = &Arc<Piece>> {
        self.parts.iter().filter(move |part| before.is_none_or(|before| part.place.partition < before))
    }

    /// Of the partitions before a value, or of all.
    pub fn stamp(&self, before: Option<i64>) -> Stamp {
        let dead = self.dead.iter().filter(|(place, _)| before.is_none_or(|before| place.partition < before));
        let rows = self.parts_before(before).map(|part| part.rows).sum::<u64>()
            - dead.map(|(_, rows)| rows.len()).sum::<u64>();
        Stamp { rows, removals: self.removals }
    }

    /// An action that holds only while those partitions are as they are here.
    pub fn expectation(&self, before: Option<i64>) -> Action {
        super::Edit::Expect { table: self.def.id, before, stamp: self.stamp(before) }.into()
    }
}

impl View {
    /// The runs that a query reads.
    pub fn totals(&self) -> impl Iterator<Item = &Arc<Piece>> {
        self.runs.iter().filter(|run| !run.place.is_history())
    }

    pub fn history(&self) -> impl Iterator<Item = &Arc<Piece>> {
        self.runs.iter().filter(|run| run.place.is_history())
    }

    pub fn has_history(&self) -> bool {
        self.history().next().is_some()
    }
}

impl Relation {
    pub fn id(&self) -> Id {
        match self {
            Self::Table(table) => table.def.id,
            Self::View(view) => view.def.id,
            Self::PlainView(def) => def.id,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Table(table) => &table.def.name,
            Self::View(view) => &view.def.name,
            Self::PlainView(def) => &def.name,
        }
    }

    pub fn retention(&self) -> Option<&Retention> {
        match self {
            Self::Table(table) => table.def.retention.as_ref(),
            Self::View(view) => view.retention.as_ref(),
            Self::PlainView(_) => None,
        }
    }

    /// Its parts or runs.
    pub fn pieces(&self) -> impl Iterator<Item = &Arc<Piece>> {
        let list = match self {
            Self::Table(table) => Some(&table.parts),
            Self::View(view) => Some(&view.runs),
            Self::PlainView(_) => None,
        };
        list.into_iter().flatten()
    }
}

fn conflict(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Conflict, message)
}

fn gone() -> Error {
    conflict("a table or view was dropped or replaced while it was in use")
}

impl Snapshot {
    pub fn named(&self, name: &str) -> Option<&Relation> {
        self.relations.get(self.names.get(name)?)
    }

    pub fn relation(&self, id: Id) -> Result<&Relation> {
        self.relations.get(&id).ok_or_else(gone)
    }

    pub fn table(&self, id: Id) -> Result<&Table> {
        if let Relation::Table(table) = self.relation(id)? { Ok(table) } else { Err(gone()) }
    }

    pub fn view(&self, id: Id) -> Result<&View> {
        if let Relation::View(view) = self.relation(id)? { Ok(view) } else { Err(gone()) }
    }

    /// Everything that has a name, in name order.
    pub fn published(&self) -> impl Iterator<Item = &Relation> {
        self.names.values().filter_map(|id| self.relations.get(id))
    }

    /// Also the views that are still being filled.
    pub fn relations(&self) -> impl Iterator<Item = &Relation> {
        self.relations.values()
    }

    /// Every data file in use, once.
    pub(super) fn files(&self) -> Vec<&Arc<DataFile>> {
        let blocks = self.relations().flat_map(Relation::pieces).flat_map(|piece| piece.blocks());
        blocks.map(|block| &block.file).unique_by(|file| file.info.id).collect()
    }

    pub fn is_published(&self, relation: &Relation) -> bool {
        self.names.get(relation.name()) == Some(&relation.id())
    }

    /// The views that read this table or view directly.
    pub fn dependents(&self, of: &Relation) -> Vec<&Relation> {
        let reads_it = |relation: &&Relation| match relation {
            Relation::Table(_) => false,
            Relation::View(view) => view.def.definition.reads(of.id()),
            Relation::PlainView(def) => def.reads.iter().any(|name| name == of.name()),
        };
        if self.is_published(of) { self.published().filter(reads_it).collect() } else { Vec::new() }
    }

    /// The view that keeps history and a horizon for this one: itself, unless it is a copy being rebuilt.
    pub fn original<'a>(&'a self, view: &'a View) -> Result<&'a View> {
        view.def.rebuilds.map_or(Ok(view), |original| self.view(original))
    }

    /// The snapshot after all of `actions`, at the same commit number.
    pub fn with(&self, actions: &[Action]) -> Result<Self> {
        let mut next = self.clone();
        actions.iter().try_for_each(|action| next.apply(action))?;
        Ok(next)
    }

    fn table_mut(&mut self, id: Id) -> Result<&mut Table> {
        if let Some(Relation::Table(table)) = self.relations.get_mut(&id) { Ok(table) } else { Err(gone()) }
    }

    fn view_mut(&mut self, id: Id) -> Result<&mut View> {
        if let Some(Relation::View(view)) = self.relations.get_mut(&id) { Ok(view) } else { Err(gone()) }
    }
}

fn keeping(pieces: &VectorSync<Arc<Piece>>, keep: impl Fn(&Piece) -> bool) -> Pieces {
    pieces.iter().filter(|piece| keep(piece)).cloned().collect()
}
