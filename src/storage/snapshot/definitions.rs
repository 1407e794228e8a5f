//! Applying the actions that add no pieces.

use std::collections::HashSet;
use std::sync::Arc;

use itertools::Itertools;

use super::{Relation, Snapshot, Table, View, conflict, gone, keeping};
use crate::catalog::{Id, PlainViewDef, Source, TableDef};
use crate::error::{Error, ErrorKind, Result, code, refuse};
use crate::storage::Edit;

/// How many ordinary views may stand one on another.
const MAX_VIEW_DEPTH: usize = 32;

impl Snapshot {
    pub(super) fn edit(&mut self, edit: &Edit) -> Result<()> {
        match edit {
            Edit::CreateTable(def) => {
                self.claim_name(&def.name, def.id, None)?;
                let table = Table {
                    def: Arc::clone(def),
                    parts: Default::default(),
                    dead: Default::default(),
                    removals: 0,
                    expired_before: None,
                    views: Vec::new(),
                    writers: Default::default(),
                    files: Default::default(),
                    statistics: None,
                };
                self.relations.insert_mut(def.id, Relation::Table(table));
            }
            Edit::AlterTable(def) => self.alter(def)?,
            Edit::CreatePlainView { def, replacing } => {
                self.check_reads(def)?;
                def.sources.iter().try_for_each(|source| self.check_source(source))?;
                self.claim_name(&def.name, def.id, *replacing)?;
                self.relations.insert_mut(def.id, Relation::PlainView(Arc::clone(def)));
            }
            Edit::AttachView(def) => {
                self.check_source(&def.definition.source)?;
                def.rebuilds.map(|original| self.view(original)).transpose()?;
                self.table_mut(def.table())?.views.push(def.id);
                let view = View {
                    def: Arc::clone(def),
                    runs: Default::default(),
                    retention: None,
                    horizon: None,
                    statistics: None,
                };
                self.relations.insert_mut(def.id, Relation::View(view));
            }
            Edit::PublishView { view, replacing } => {
                let def = Arc::clone(&self.view(*view)?.def);
                self.claim_name(&def.name, *view, *replacing)?;
                def.definition.dimensions.iter().try_for_each(|source| self.check_source(source))?;
                def.definition.inner.as_ref().map(|inner| self.view(inner.id)).transpose()?;
            }
            Edit::FinishRebuild(copy) => {
                let View { def, runs, .. } = self.view(*copy)?.clone();
                let view = self.view_mut(def.rebuilds.ok_or_else(gone)?)?;
                view.runs =
                    keeping(&view.runs, |run| run.place.is_history()).into_iter().chain(runs.iter().cloned()).collect();
                self.remove(*copy)?;
            }
            Edit::DetachView(id) if self.is_published(self.relation(*id)?) => {}
            Edit::DetachView(id) => self.remove(*id)?,
            Edit::Drop(id) => {
                let relation = self.relation(*id)?;
                let dependents: Vec<&str> = self.dependents(relation).into_iter().map(Relation::name).collect();
                if !dependents.is_empty() {
                    refuse!(code::HAS_DEPENDENTS =>
                        "can't drop {} because these views depend on it: {}; add CASCADE to drop them too",
                        relation.name(),
                        dependents.join(", ")
                    );
                }
                self.remove(*id)?;
            }
            Edit::Truncate(table) => self.truncate(*table)?,
            Edit::Expect { table, before, stamp } => {
                let table = self.table(*table)?;
                if table.stamp(*before) != *stamp {
                    return Err(conflict(format!("table {} was changed by someone else meanwhile", table.def.name)));
                }
            }
            Edit::ExpectRetention { relation, retention }
                if self.relation(*relation)?.retention() == retention.as_ref() => {}
            Edit::ExpectRetention { .. } => return Err(conflict("a retention was changed while it was being applied")),
            Edit::Sequence { table, writer, number } => {
                let writers = &mut self.table_mut(*table)?.writers;
                if writers.get(writer).is_some_and(|latest| latest >= number) {
                    return Err(conflict(format!("writer {writer} has already appended sequence number {number}")));
                }
                writers.insert_mut(writer.clone(), *number);
            }
            Edit::Loaded { table, file } => {
                let files = &mut self.table_mut(*table)?.files;
                if files.get(&file.path).is_some_and(|known| known.outcome.is_ok()) {
                    return Err(conflict(format!("{} was loaded by someone else meanwhile", file.path)));
                }
                files.insert_mut(file.path.clone(), Arc::clone(file));
            }
            Edit::Retain { view, retention } => self.view_mut(*view)?.retention = retention.clone(),
            Edit::Horizon { view, before } => {
                let horizon = &mut self.view_mut(*view)?.horizon;
                *horizon = (*horizon).max(Some(*before));
            }
            Edit::Analyzed { relation, statistics } => match self.relations.get_mut(relation) {
                Some(Relation::Table(Table { statistics: own, .. }) | Relation::View(View { statistics: own, .. })) => {
                    *own = Some(Arc::clone(statistics))
                }
                _ => return Err(gone()),
            },
            Edit::Clock(clock) => self.clock = *clock,
            Edit::Restore { table, removals, expired_before, dead } => {
                let table = self.table_mut(*table)?;
                (table.removals, table.expired_before, table.dead) = (*removals, *expired_before, dead.clone());
            }
            Edit::Fence(commit) => self.fences.push_back_mut(*commit),
            Edit::Close => {}
        }
        Ok(())
    }

    fn alter(&mut self, def: &Arc<TableDef>) -> Result<()> {
        let table = self.table(def.id)?;
        if def.version != table.def.version + 1 {
            return Err(conflict(format!("table {} was altered by someone else meanwhile", def.name)));
        }
        for (column, field) in table
            .def
            .columns
            .iter()
            .zip(table.def.schema.fields())
            .filter(|(column, _)| def.position(column.id).is_none())
        {
            let uses = |source: &Source| source.table.id == def.id && source.reads.contains(&column.id);
            let users = self.relations().filter(|relation| match relation {
                Relation::Table(_) => false,
                Relation::View(view) => view.def.definition.sources().any(uses),
                Relation::PlainView(view) => view.sources.iter().any(uses),
            });
            let users = users.map(Relation::name).sorted().dedup().join(", ");
            if !users.is_empty() {
                refuse!("can't drop column {} of {} because these views use it: {users}", field.name(), def.name);
            }
        }
        if let Some(name) = def.first_required_from(table.def.next_column).filter(|_| table.rows() > 0) {
            refuse!("column {name} can't be NOT NULL without a DEFAULT, since {} has rows", def.name);
        }
        self.table_mut(def.id)?.def = Arc::clone(def);
        Ok(())
    }

    fn check_source(&self, source: &Source) -> Result<()> {
        let table = &self.table(source.table.id)?.def;
        match source.reads.iter().all(|column| table.position(*column).is_some()) {
            true => Ok(()),
            false => Err(conflict(format!("a column of {} was dropped meanwhile", table.name))),
        }
    }

    fn claim_name(&mut self, name: &str, id: Id, replacing: Option<Id>) -> Result<()> {
        if self.names.get(name).copied() != replacing {
            return Err(conflict(format!("{name} was created or dropped by someone else meanwhile")));
        }
        if let Some(old) = replacing {
            self.check_replaceable(old)?;
            self.remove(old)?;
        }
        self.names.insert_mut(name.to_owned(), id);
        Ok(())
    }

    /// Refuses if replacing the view would lose history, or leave a continuous view standing on its old definition.
    pub fn check_replaceable(&self, id: Id) -> Result<()> {
        let (Ok(view), old) = (self.view(id), self.relation(id)?) else { return Ok(()) };
        if let Some(outer) = self.dependents(old).into_iter().find(|dependent| matches!(dependent, Relation::View(_))) {
            refuse!(
                "can't replace {}, because the continuous view {} stands on it; drop that first",
                old.name(),
                outer.name()
            );
        }
        view.check_no_history("replacing it")
    }

    pub(super) fn remove(&mut self, id: Id) -> Result<()> {
        let relation = self.relation(id)?.clone();
        if self.is_published(&relation) {
            self.names.remove_mut(relation.name());
        }
        match relation {
            Relation::Table(_) => self.abandon(id, |_| true)?,
            Relation::View(view) => {
                self.table_mut(view.def.table())?.views.retain(|other| *other != id);
                self.abandon(view.def.table(), |copy| copy.def.rebuilds == Some(id))?;
            }
            Relation::PlainView(_) => {}
        }
        self.relations.remove_mut(&id);
        Ok(())
    }

    /// Removes the chosen views of a table that are still being filled. Their statements then meet a conflict.
    pub(super) fn abandon(&mut self, table: Id, chosen: impl Fn(&View) -> bool) -> Result<()> {
        for id in self.table(table)?.views.clone() {
            if self.relation(id).is_ok_and(|view| !self.is_published(view)) && chosen(self.view(id)?) {
                self.remove(id)?;
            }
        }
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
    pub(super) fn depth(&self, def: &PlainViewDef) -> Result<usize> {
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
}

impl View {
    /// Refuses `what`, which would lose the view's history, if it has any.
    pub(super) fn check_no_history(&self, what: &str) -> Result<()> {
        let name = &self.def.name;
        if self.has_history() {
            refuse!(
                "view {name} counts rows that have expired, and {what} would lose them; to let them go, first run ALTER VIEW {name} DISCARD HISTORY"
            );
        }
        Ok(())
    }
}
