//! Applying the actions that change a table's rows or a view's runs.

use std::collections::HashSet;
use std::sync::Arc;

use rpds::VectorSync;

use super::{Relation, Snapshot, conflict, gone, keeping};
use crate::catalog::Id;
use crate::error::Result;
use crate::storage::{Action, Append, PerView, Pieces};

impl Snapshot {
    pub(super) fn apply(&mut self, action: &Action) -> Result<()> {
        match action {
            Action::Edit(edit) => self.edit(edit)?,
            Action::Append(append) => self.append(append)?,
            Action::Delete { table, rows, runs } => {
                self.extend_views(*table, runs)?;
                let table = self.table_mut(*table)?;
                table.dead.add(rows);
                table.removals += 1;
            }
            Action::Expire { table, before, history } => {
                self.extend_views(*table, history)?;
                let table = self.table_mut(*table)?;
                table.parts = keeping(&table.parts, |part| part.place.partition >= *before).into_iter().collect();
                table.dead.retain(|place| place.partition >= *before);
                (table.expired_before, table.removals) = (table.expired_before.max(Some(*before)), table.removals + 1);
            }
            Action::Backfill { view, runs } => {
                let view = self.view_mut(*view)?;
                view.runs = runs.iter().chain(&view.runs).cloned().collect();
            }
            Action::Discard { view: id, runs } => {
                let view = self.view_mut(*id)?;
                view.runs = keeping(&view.runs, |run| !run.place.is_history()).iter().chain(runs).cloned().collect();
                let table = view.def.table();
                self.table_mut(table)?.removals += 1;
                self.abandon(table, |copy| copy.def.rebuilds == Some(*id))?;
            }
            Action::Replace { relation, removed, added, purged } => {
                self.replace(*relation, removed, added)?;
                if !purged.is_empty() {
                    self.table_mut(*relation)?.dead.subtract(purged);
                }
            }
        }
        Ok(())
    }

    fn append(&mut self, append: &Append) -> Result<()> {
        let table = self.table(append.table)?;
        if let Some(name) = table.def.first_required_from(append.next_column) {
            return Err(conflict(format!(
                "column {name} was added to {} while rows were being inserted",
                table.def.name
            )));
        }
        let expired_before = table.expired_before.filter(|_| !table.def.primary_key.is_empty());
        if append.parts.iter().any(|part| expired_before.is_some_and(|before| part.place.partition < before)) {
            return Err(conflict(format!("a partition of {} expired while rows were being inserted", table.def.name)));
        }
        self.extend_views(append.table, &append.runs)?;
        self.replace(append.table, &[], &append.parts)
    }

    fn extend_views(&mut self, table: Id, runs: &PerView) -> Result<()> {
        for view in self.table(table)?.views.clone() {
            let runs = runs.iter().find(|(maintained, _)| *maintained == view);
            self.replace(
                view,
                &[],
                &runs.ok_or_else(|| conflict("a view was created while its table was being changed"))?.1,
            )?;
        }
        Ok(())
    }

    pub(super) fn truncate(&mut self, id: Id) -> Result<()> {
        self.abandon(id, |_| true)?;
        for view in self.table(id)?.views.clone() {
            let view = self.view_mut(view)?;
            if !view.def.append_only {
                view.check_no_history("TRUNCATE")?;
                view.runs = VectorSync::default();
            }
        }
        let keeps_history =
            self.table(id)?.views.iter().any(|view| self.view(*view).is_ok_and(|view| view.has_history()));
        let table = self.table_mut(id)?;
        (table.parts, table.dead, table.removals) = (VectorSync::default(), Default::default(), table.removals + 1);
        table.files = Default::default();
        table.expired_before = table.expired_before.filter(|_| keeps_history);
        Ok(())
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
        // The new pieces take the place of the first old one, so that runs stay in order.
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
}
