//! Staging the removal of rows: their ids, and their retracted states for every view.

use std::sync::Arc;

use arrow::array::RecordBatch;

use super::Engine;
use super::stage::{Builders, finish, push};
use crate::catalog::TableDef;
use crate::error::Result;
use crate::storage::{DeadRows, PerView, Place, Snapshot, row_ids};
use crate::table::{split_by_partition, split_by_segment};
use crate::view::{Intake, LOG_RUN_BYTES, RunBuilder};

#[derive(Default)]
pub struct Removal {
    pub rows: DeadRows,
    /// Empty for a view that is `APPEND_ONLY`.
    pub runs: PerView,
    /// The table's count of removals when the rows were last seen alive.
    pub removals_seen: u64,
}

pub(super) struct Remover {
    table: Arc<TableDef>,
    builders: Builders,
    removal: Removal,
}

impl Remover {
    /// For rows that are alive in `snapshot`.
    pub fn new(engine: &Engine, snapshot: &Snapshot, table: &Arc<TableDef>) -> Result<Self> {
        let stored = snapshot.table(table.id)?;
        let (mut builders, mut removal) =
            (Vec::new(), Removal { removals_seen: stored.removals, ..Removal::default() });
        for &view in &stored.views {
            if snapshot.view(view)?.def.append_only {
                removal.runs.push((view, Vec::new()));
            } else {
                builders.push((
                    view,
                    RunBuilder::new(
                        engine.storage.files(),
                        Arc::clone(&engine.views.get(snapshot, view)?.feed),
                        Intake::Retract,
                        2 * stored.views.len(),
                    ),
                ));
            }
        }
        Ok(Self { table: Arc::clone(table), builders, removal })
    }

    pub fn removed(&self) -> &DeadRows {
        &self.removal.rows
    }

    /// Takes rows with the part schema, each once.
    pub async fn remove(&mut self, rows: RecordBatch) -> Result<()> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        for (segment, rows) in split_by_segment(&self.table, rows)? {
            push(&mut self.builders, segment, &rows).await?;
            for (partition, rows) in split_by_partition(&self.table, rows)? {
                self.removal.rows.edit(Place { partition, segment }, |ids| ids.insert(row_ids(&rows)));
            }
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Removal> {
        self.removal.runs.extend(finish(self.builders, 4 * LOG_RUN_BYTES).await?);
        Ok(self.removal)
    }
}
