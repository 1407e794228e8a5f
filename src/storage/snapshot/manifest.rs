//! A snapshot as the actions that build it from an empty one.

use std::sync::Arc;

use itertools::Itertools;

use super::{Relation, Snapshot};
use crate::catalog::Id;
use crate::error::Result;
use crate::storage::{Action, Edit};

const AFTER_CONTINUOUS_VIEWS: usize = usize::MAX / 2;

impl Snapshot {
    pub(in crate::storage) fn to_actions(&self) -> Result<Vec<Action>> {
        let database = self.fences.iter().map(|commit| Edit::Fence(*commit)).chain([Edit::Clock(self.clock)]);
        Ok(database.map(Action::from).chain(self.actions_for(self.relations(), true)?).collect())
    }

    /// What builds a table, its continuous views and the tables that they join, all without their pieces.
    pub fn definitions_around(&self, table: Id) -> Result<Vec<Action>> {
        let views = &self.table(table)?.views;
        let joined =
            views.iter().filter_map(|view| self.view(*view).ok()).flat_map(|view| &view.def.definition.dimensions);
        let ids = [table].into_iter().chain(views.iter().copied()).chain(joined.map(|source| source.table.id));
        self.actions_for(ids.unique().filter_map(|id| self.relation(id).ok()), false)
    }

    fn actions_for<'a>(
        &'a self,
        relations: impl Iterator<Item = &'a Relation>,
        with_contents: bool,
    ) -> Result<Vec<Action>> {
        let mut steps: Vec<(usize, Action)> = Vec::new();
        for relation in relations {
            let id = relation.id();
            let (stage, mut edits, statistics) = match relation {
                Relation::Table(table) => {
                    let restore = Edit::Restore {
                        table: id,
                        removals: table.removals,
                        expired_before: table.expired_before,
                        dead: table.dead.clone(),
                    };
                    let sequences = table.writers.iter().map(|(writer, number)| Edit::Sequence {
                        table: id,
                        writer: writer.clone(),
                        number: *number,
                    });
                    let files = table.files.values().map(|file| Edit::Loaded { table: id, file: Arc::clone(file) });
                    (
                        0,
                        [Edit::CreateTable(Arc::clone(&table.def)), restore]
                            .into_iter()
                            .chain(sequences.chain(files).take_while(|_| with_contents))
                            .collect(),
                        &table.statistics,
                    )
                }
                Relation::View(view) => {
                    let edits = [
                        Some(Edit::AttachView(Arc::clone(&view.def))),
                        self.is_published(relation).then_some(Edit::PublishView { view: id, replacing: None }),
                        view.retention.is_some().then(|| Edit::Retain { view: id, retention: view.retention.clone() }),
                        view.horizon.map(|before| Edit::Horizon { view: id, before }),
                    ];
                    (
                        1 + view.def.depth() + usize::from(view.def.rebuilds.is_some()),
                        edits.into_iter().flatten().collect(),
                        &view.statistics,
                    )
                }
                Relation::PlainView(def) => (
                    AFTER_CONTINUOUS_VIEWS + self.depth(def)?,
                    vec![Edit::CreatePlainView { def: Arc::clone(def), replacing: None }],
                    &None,
                ),
            };
            edits.extend(statistics.clone().map(|statistics| Edit::Analyzed { relation: id, statistics }));
            steps.extend(edits.into_iter().map(|edit| (stage, edit.into())));
            let added: Vec<_> = relation.pieces().take_while(|_| with_contents).cloned().collect();
            if !added.is_empty() {
                steps.push((
                    stage,
                    Action::Replace { relation: id, removed: Vec::new(), added, purged: Default::default() },
                ));
            }
        }
        steps.sort_by_key(|(stage, _)| *stage);
        Ok(steps.into_iter().map(|(_, action)| action).collect())
    }
}
