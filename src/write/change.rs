//! The rows that one statement adds to a table and removes from it, and how that becomes actions.
//!
//! A change is staged against the statement's snapshot, and may be committed on a later one. Then the
//! rows that it removes must still be there, its keys must still be new, and its views are revised afresh.

use arrow::compute::filter_record_batch;
use futures::TryStreamExt;
use futures::future::BoxFuture;

use super::keyed::check_unique;
use super::remove::{Removal, Remover};
use super::{Engine, repair};
use crate::catalog::{Id, ROW_ID};
use crate::error::{Error, ErrorKind, Result};
use crate::exec::BATCH_ROWS;
use crate::storage::{Action, Append, DeadRows, PerView, Pieces, Snapshot, Stamp, Table, row_ids};
use crate::table::{Projection, parts_within, read_parts};
use crate::view::Intake;

pub struct Change {
    pub append: Append,
    pub removal: Removal,
    /// Whether some of the removed rows are among the appended ones.
    pub removes_own_rows: bool,
    pub keys: Keys,
    /// The views' revisions, with the stamp of the table that they were worked out on.
    revisions: Option<(Stamp, PerView)>,
}

/// What is known of the appended rows' primary keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    /// There are none, or they are those of the removed rows.
    NotNew,
    Unchecked,
    UniqueAt(Stamp),
}

pub(super) fn runs_for(runs: &PerView, view: Id) -> Option<&Pieces> {
    runs.iter().find(|(id, _)| *id == view).map(|(_, runs)| runs)
}

impl Change {
    pub fn new(append: Append, removal: Removal, keys: Keys) -> Box<Self> {
        Box::new(Self { append, removal, removes_own_rows: false, keys, revisions: None })
    }

    /// Whether it can be committed whatever rows the table has.
    pub fn is_plain(&self) -> bool {
        self.keys == Keys::NotNew && self.removal.rows.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.append.parts.is_empty() && self.removal.rows.is_empty()
    }

    pub(super) fn resolve<'a>(
        &'a mut self,
        engine: &'a Engine,
        base: &'a Snapshot,
    ) -> BoxFuture<'a, Result<Vec<Action>>> {
        Box::pin(async move {
            let table = base.table(self.append.table)?;
            for &view in &table.views {
                if runs_for(&self.append.runs, view).is_none() {
                    let runs = engine
                        .runs_of(
                            &engine.views.get(base, view)?.feed,
                            &self.append.parts,
                            &DeadRows::default(),
                            Intake::Add,
                        )
                        .await?;
                    self.append.runs.push((view, runs));
                }
            }
            let append = Action::Append(self.append.clone());
            if self.is_plain() {
                return Ok(vec![append]);
            }
            let (stamp, mut actions) = (table.stamp(None), vec![table.expectation(None), append]);
            let appended = base.with(&actions[1..])?;
            let mut after = appended.table(table.def.id)?.clone();
            self.check_removal(engine, &appended, &after).await?;
            after.dead.add(&self.removal.rows);
            if ![Keys::NotNew, Keys::UniqueAt(stamp)].contains(&self.keys) {
                let kind = if self.keys == Keys::Unchecked { ErrorKind::Invalid } else { ErrorKind::Conflict };
                check_unique(engine, &after, &self.append.parts, kind).await?;
                self.keys = Keys::UniqueAt(stamp);
            }
            if !self.removal.rows.is_empty() {
                let mut runs =
                    self.revisions.take().filter(|(known, _)| *known == stamp).unwrap_or((stamp, Vec::new())).1;
                for &view in &table.views {
                    if runs_for(&runs, view).is_none() {
                        runs.push((view, repair::revise(engine, base, &after, view, self).await?));
                    }
                }
                self.revisions = Some((stamp, runs.clone()));
                actions.push(Action::Delete { table: table.def.id, rows: self.removal.rows.clone(), runs });
            }
            Ok(actions)
        })
    }

    /// Reads the removed rows again if someone else may have removed one, or a view lacks their states.
    async fn check_removal(&mut self, engine: &Engine, snapshot: &Snapshot, table: &Table) -> Result<()> {
        let covers_views = table.views.iter().all(|view| runs_for(&self.removal.runs, *view).is_some());
        if self.removal.rows.is_empty() || (covers_views && self.removal.removals_seen == table.removals) {
            return Ok(());
        }
        let removed = &self.removal.rows;
        let parts = table.parts.iter().filter(|part| removed.near(part).is_some()).cloned().collect();
        let parts = parts_within(&table.def, parts, &[removed.id_ranges(table.def.columns.len())]).await?;
        let projection =
            if covers_views { Projection::of(&table.def, &[ROW_ID])? } else { Projection::whole(&table.def) };
        let mut remover = if covers_views { None } else { Some(Remover::new(engine, snapshot, &table.def)?) };
        let (mut batches, mut still_there) = (read_parts(parts, &table.dead, projection, BATCH_ROWS), 0);
        while let Some((place, rows)) = batches.try_next().await? {
            let Some(is_removed) = removed.at(place).map(|ids| ids.contains_each(row_ids(&rows))) else { continue };
            still_there += is_removed.count_set_bits() as u64;
            if let Some(remover) = &mut remover {
                remover.remove(filter_record_batch(&rows, &is_removed.into())?).await?;
            }
        }
        if still_there != removed.len() {
            let message = format!(
                "a row of {} was changed or removed by someone else meanwhile; run the transaction again",
                table.def.name
            );
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        if let Some(remover) = remover {
            self.removal = remover.finish().await?;
        }
        self.removal.removals_seen = table.removals;
        Ok(())
    }
}
