//! The whole database at one commit, as an immutable value.
//!
//! Its maps are persistent, so a copy is free and a change costs only what it touches.
//! [`Snapshot::apply`] is the one place that decides whether an action is allowed: for a
//! transaction's own view, at commit, and again on replay.

use std::collections::HashSet;
use std::sync::Arc;

use itertools::Itertools;
use rpds::{RedBlackTreeMapSync as Map, VectorSync};

use super::file::DataFile;
use super::{Action, Append, Piece, Pieces};
use crate::catalog::{Id, PlainViewDef, TableDef, ViewDef};
use crate::error::{Error, ErrorKind, Result, refuse};

/// How many ordinary views may stand one on another.
const MAX_VIEW_DEPTH: usize = 32;

#[derive(Clone, Default)]
pub struct Snapshot {
    pub commit: u64,
    names: Map<String, Id>,
    relations: Map<Id, Relation>,
    pub(super) fences: VectorSync<u64>,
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
    /// Every continuous view that appends must maintain, published or not.
    pub views: Vec<Id>,
    /// Each producer's latest sequence number.
    pub writers: Map<String, u64>,
}

#[derive(Clone)]
pub struct View {
    pub def: Arc<ViewDef>,
    pub runs: VectorSync<Arc<Piece>>,
}

impl Table {
    pub fn rows(&self) -> u64 {
        self.parts.iter().map(|part| part.rows).sum()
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
            Relation::View(view) => view.def.table == of.id(),
            Relation::PlainView(def) => def.reads.iter().any(|name| name == of.name()),
        };
        if self.is_published(of) { self.published().filter(reads_it).collect() } else { Vec::new() }
    }

    /// The snapshot after all of `actions`, at the same commit number.
    pub fn with(&self, actions: &[Action]) -> Result<Self> {
        let mut next = self.clone();
        actions.iter().try_for_each(|action| next.apply(action))?;
        Ok(next)
    }

    fn apply(&mut self, action: &Action) -> Result<()> {
        match action {
            Action::CreateTable(def) => {
                self.claim_name(&def.name, def.id, None)?;
                let table = Table {
                    def: Arc::clone(def),
                    parts: VectorSync::default(),
                    views: Vec::new(),
                    writers: Map::default(),
                };
                self.relations.insert_mut(def.id, Relation::Table(table));
            }
            Action::CreatePlainView { def, replacing } => {
                self.check_reads(def)?;
                self.claim_name(&def.name, def.id, *replacing)?;
                self.relations.insert_mut(def.id, Relation::PlainView(Arc::clone(def)));
            }
            Action::AttachView { def, expected_rows } => {
                let table = self.table_mut(def.table)?;
                if expected_rows.is_some_and(|rows| rows != table.rows()) {
                    return Err(conflict(format!(
                        "table {} changed while this transaction was creating view {}",
                        table.def.name, def.name
                    )));
                }
                table.views.push(def.id);
                self.relations
                    .insert_mut(def.id, Relation::View(View { def: Arc::clone(def), runs: VectorSync::default() }));
            }
            Action::PublishView { view, replacing } => {
                self.claim_name(&self.view(*view)?.def.name.clone(), *view, *replacing)?
            }
            Action::DetachView(id) if self.is_published(self.relation(*id)?) => {}
            Action::DetachView(id) => self.remove(*id)?,
            Action::Drop(id) => {
                let relation = self.relation(*id)?;
                let dependents: Vec<&str> = self.dependents(relation).into_iter().map(Relation::name).collect();
                if !dependents.is_empty() {
                    refuse!(
                        "can't drop {} because these views depend on it: {}; add CASCADE to drop them too",
                        relation.name(),
                        dependents.join(", ")
                    );
                }
                self.remove(*id)?;
            }
            Action::Append(append) => self.append(append)?,
            Action::Sequence { table, writer, number } => {
                let writers = &mut self.table_mut(*table)?.writers;
                if writers.get(writer).is_some_and(|latest| latest >= number) {
                    return Err(conflict(format!("writer {writer} has already appended sequence number {number}")));
                }
                writers.insert_mut(writer.clone(), *number);
            }
            Action::Replace { relation, removed, added } => self.replace(*relation, removed, added)?,
            Action::Fence(commit) => self.fences.push_back_mut(*commit),
            Action::Close => {}
        }
        Ok(())
    }

    fn table_mut(&mut self, id: Id) -> Result<&mut Table> {
        if let Some(Relation::Table(table)) = self.relations.get_mut(&id) { Ok(table) } else { Err(gone()) }
    }

    fn claim_name(&mut self, name: &str, id: Id, replacing: Option<Id>) -> Result<()> {
        if self.names.get(name).copied() != replacing {
            return Err(conflict(format!("{name} was created or dropped by someone else meanwhile")));
        }
        replacing.map(|old| self.remove(old)).transpose()?;
        self.names.insert_mut(name.to_owned(), id);
        Ok(())
    }

    fn remove(&mut self, id: Id) -> Result<()> {
        let relation = self.relation(id)?.clone();
        if self.is_published(&relation) {
            self.names.remove_mut(relation.name());
        }
        match relation {
            Relation::Table(table) => table.views.into_iter().try_for_each(|unpublished| self.remove(unpublished))?,
            Relation::View(view) => self.table_mut(view.def.table)?.views.retain(|other| *other != id),
            Relation::PlainView(_) => {}
        }
        self.relations.remove_mut(&id);
        Ok(())
    }

    /// The names read by the ordinary views among `names`.
    fn read_by<'a>(&'a self, names: &HashSet<&str>) -> Result<HashSet<&'a str>> {
        let mut below = HashSet::new();
        for name in names {
            if let Relation::PlainView(def) = self.named(name).ok_or_else(gone)? {
                below.extend(def.reads.iter().map(String::as_str));
            }
        }
        Ok(below)
    }

    /// Refuses a cycle. Returns how many views deep this one stands.
    fn depth(&self, def: &PlainViewDef) -> Result<usize> {
        let (mut level, mut depth): (HashSet<&str>, _) = (def.reads.iter().map(String::as_str).collect(), 0);
        while !level.is_empty() {
            if level.contains(def.name.as_str()) {
                refuse!("view {} would read from itself", def.name);
            }
            (level, depth) = (self.read_by(&level)?, depth + 1);
        }
        Ok(depth)
    }

    fn check_reads(&self, def: &PlainViewDef) -> Result<()> {
        // A replaced view lifts those that stand on it.
        let (mut above, mut depth) = (Vec::from_iter(self.named(&def.name)), self.depth(def)?);
        loop {
            above = above.into_iter().flat_map(|view| self.dependents(view)).unique_by(|view| view.id()).collect();
            if above.is_empty() {
                break;
            }
            depth += 1;
        }
        if depth > MAX_VIEW_DEPTH {
            return Err(Error::new(ErrorKind::Limit, format!("views can be nested at most {MAX_VIEW_DEPTH} deep")));
        }
        Ok(())
    }

    fn append(&mut self, append: &Append) -> Result<()> {
        for view in self.table(append.table)?.views.clone() {
            let runs = append.runs.iter().find(|(maintained, _)| *maintained == view);
            self.replace(
                view,
                &[],
                &runs.ok_or_else(|| conflict("a view was created while rows were being inserted"))?.1,
            )?;
        }
        self.replace(append.table, &[], &append.parts)
    }

    fn replace(&mut self, relation: Id, removed: &[Id], added: &Pieces) -> Result<()> {
        let pieces = match self.relations.get_mut(&relation) {
            Some(Relation::Table(table)) => &mut table.parts,
            Some(Relation::View(view)) => &mut view.runs,
            _ => return Err(gone()),
        };
        if removed.is_empty() {
            pieces.extend(added.iter().cloned());
            return Ok(());
        }
        // The new pieces take the place of the first old one, so that rows stay near their order of arrival.
        let mut removed: HashSet<Id> = removed.iter().copied().collect();
        let (mut kept, mut added) = (VectorSync::default(), added.iter().cloned());
        for piece in pieces.iter() {
            if removed.remove(&piece.id) { kept.extend(added.by_ref()) } else { kept.push_back_mut(Arc::clone(piece)) }
        }
        if !removed.is_empty() {
            return Err(gone());
        }
        *pieces = kept;
        Ok(())
    }

    /// Actions that build this snapshot from an empty one.
    pub(super) fn to_actions(&self) -> Result<Vec<Action>> {
        let mut steps: Vec<(usize, Action)> = self.fences.iter().map(|commit| (0, Action::Fence(*commit))).collect();
        for relation in self.relations() {
            let contents = || Action::Replace {
                relation: relation.id(),
                removed: Vec::new(),
                added: relation.pieces().cloned().collect(),
            };
            match relation {
                Relation::Table(table) => {
                    let sequence = |(writer, number): (&String, &u64)| Action::Sequence {
                        table: table.def.id,
                        writer: writer.clone(),
                        number: *number,
                    };
                    let actions = [Action::CreateTable(Arc::clone(&table.def)), contents()]
                        .into_iter()
                        .chain(table.writers.iter().map(sequence));
                    steps.extend(actions.map(|action| (0, action)));
                }
                Relation::View(view) => {
                    let publish = self
                        .is_published(relation)
                        .then_some(Action::PublishView { view: view.def.id, replacing: None });
                    let actions = [Action::AttachView { def: Arc::clone(&view.def), expected_rows: None }, contents()]
                        .into_iter()
                        .chain(publish);
                    steps.extend(actions.map(|action| (1, action)));
                }
                Relation::PlainView(def) => steps
                    .push((2 + self.depth(def)?, Action::CreatePlainView { def: Arc::clone(def), replacing: None })),
            }
        }
        steps.sort_by_key(|(stage, _)| *stage);
        Ok(steps.into_iter().map(|(_, action)| action).collect())
    }
}
