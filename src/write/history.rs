//! Expiry, which drops rows but keeps their states as each view's *history*; and discarding that.
//!
//! A view's totals already count the expired rows, so expiry leaves them alone. History is read only
//! to compute a group again.

use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray};
use arrow::compute::{filter_record_batch, prep_null_mask_filter};
use datafusion::physical_expr::PhysicalExpr;
use futures::TryStreamExt;

use super::repair::Repair;
use super::{Engine, Transaction};
use crate::catalog::Id;
use crate::error::Result;
use crate::exec::Timeout;
use crate::storage::{Action, Edit, PieceWriter, Pieces, Role, Snapshot, by_place};
use crate::view::{Intake, RunReader};

/// Drops the partitions that start before `before`, reading no others. `condition` must hold at the commit.
pub async fn expire(
    engine: &Engine,
    transaction: Option<&Transaction>,
    id: Id,
    before: i64,
    condition: Option<Edit>,
    timeout: Timeout,
) -> Result<()> {
    let prepare = |snapshot: Arc<Snapshot>| {
        let condition = condition.clone().map(Action::from);
        timeout.limit(async move {
            let table = snapshot.table(id)?;
            let (parts, mut history): (Pieces, _) = (table.parts_before(Some(before)).cloned().collect(), Vec::new());
            for &view in &table.views {
                let runs = match snapshot.view(view)?.def.rebuilds {
                    Some(_) => Vec::new(),
                    None => {
                        engine
                            .runs_of(&engine.views.get(&snapshot, view)?.feed, &parts, &table.dead, Intake::Expire)
                            .await?
                    }
                };
                history.push((view, runs));
            }
            Ok(condition
                .into_iter()
                .chain([table.expectation(Some(before)), Action::Expire { table: id, before, history }])
                .collect())
        })
    };
    engine.submit_prepared(transaction, id, prepare).await
}

/// Makes the groups whose keys pass `filter`, or all groups, count only the rows that the table still has.
pub async fn discard_history(
    engine: &Engine,
    transaction: Option<&Transaction>,
    id: Id,
    filter: Option<&Arc<dyn PhysicalExpr>>,
    timeout: Timeout,
) -> Result<()> {
    let prepare = |snapshot: Arc<Snapshot>| {
        timeout.limit(async move {
            let (stored, view, files) = (snapshot.view(id)?, engine.views.get(&snapshot, id)?, engine.storage.files());
            let (table, layout) = (snapshot.table(stored.def.table())?, &view.layout);
            let reader = RunReader::whole(layout).passing(view.within_horizon(stored.horizon)?);
            let (mut kept, mut runs) = (PieceWriter::new(files, Role::Run, &layout.schema), Vec::new());
            for history in by_place(stored.history()) {
                let mut repair = Repair::new(engine, &view, table, history[0].place.segment, Vec::new());
                let mut groups = reader.merge(&history, Role::Run, files.memory().reserve("Runfold history"))?;
                while let Some(states) = groups.try_next().await? {
                    let goes = match filter {
                        Some(filter) => filter.evaluate(&states)?.into_array(states.num_rows())?.as_boolean().clone(),
                        None => BooleanArray::from(vec![true; states.num_rows()]),
                    };
                    let goes = if goes.null_count() > 0 { prep_null_mask_filter(&goes) } else { goes };
                    kept.write(history[0].place, &filter_record_batch(&states, &(!goes.values()).into())?).await?;
                    repair.add(None, filter_record_batch(&layout.keys_of(&states)?, &goes)?).await?;
                }
                runs.extend(repair.finish().await?);
            }
            runs.extend(kept.finish().await?);
            Ok(vec![table.expectation(None), Action::Discard { view: id, runs }])
        })
    };
    engine.submit_prepared(transaction, engine.snapshot(transaction).view(id)?.def.table(), prepare).await
}
