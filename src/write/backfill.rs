//! Filling a new view from its table, while writers carry on.
//!
//! One commit attaches the view without naming it. Every later append maintains it, so the rows to
//! backfill are exactly those in that commit's snapshot. A second commit adds their runs and the name.

use std::sync::Arc;

use futures::TryStreamExt;

use super::stage::{LOG_RUN_BYTES, all_of};
use super::{Engine, Transaction};
use crate::catalog::{Id, ViewDef};
use crate::error::{ErrorKind, Result};
use crate::exec::Timeout;
use crate::storage::{Action, Piece, Pieces, Snapshot, Storage};
use crate::table::{read_parts, split_parts};
use crate::view::{CompiledView, RunBuilder};

const BATCH_ROWS: usize = 8192;

/// The view's runs for the rows of `parts`.
pub(super) async fn runs_of(engine: &Engine, view: Arc<CompiledView>, parts: &[Arc<Piece>]) -> Result<Pieces> {
    let shares = split_parts(parts, engine.parallelism);
    let builders = shares.len();
    let aggregate = |share: Pieces| {
        let mut builder = RunBuilder::new(engine.storage.files(), Arc::clone(&view), builders);
        let mut input = read_parts(share, Arc::clone(&view.input_columns), Arc::clone(&view.input_schema), BATCH_ROWS);
        async move {
            while let Some((segment, batch)) = input.try_next().await? {
                builder.push_input(segment, batch).await?;
                tokio::task::coop::consume_budget().await;
            }
            builder.finish(LOG_RUN_BYTES).await
        }
    };
    Ok(all_of(shares.into_iter().map(aggregate).collect()).await?.concat())
}

/// Creates and fills a view. `replacing` is the view whose name it takes.
pub async fn create_view(
    engine: &Engine,
    transaction: Option<&Transaction>,
    (def, view): (Arc<ViewDef>, Arc<CompiledView>),
    replacing: Option<Id>,
    timeout: Timeout,
) -> Result<()> {
    let fill = async |snapshot: &Snapshot| -> Result<[Action; 2]> {
        let parts: Pieces = snapshot.table(def.table)?.parts.iter().cloned().collect();
        let added = timeout.limit(runs_of(engine, Arc::clone(&view), &parts)).await?;
        Ok([
            Action::Replace { relation: def.id, removed: Vec::new(), added },
            Action::PublishView { view: def.id, replacing },
        ])
    };
    // A transaction can't attach anything early, and an empty table has no need to. Then it is one
    // commit, which holds only if the table has had no rows from anyone else.
    let snapshot =
        transaction.map_or_else(|| engine.storage.snapshot(), |transaction| Arc::clone(&transaction.pin().snapshot));
    let rows = snapshot.table(def.table)?.rows();
    if transaction.is_some() || rows == 0 {
        let attach = Action::AttachView { def: Arc::clone(&def), expected_rows: Some(rows) };
        match engine.submit(transaction, [attach].into_iter().chain(fill(&snapshot).await?).collect()).await {
            Err(error) if error.kind() == ErrorKind::Conflict && transaction.is_none() => {}
            outcome => return outcome,
        }
    }
    drop(snapshot);
    let mut attached = Attached { storage: Some(Arc::clone(&engine.storage)), view: def.id };
    let outcome = async {
        let snapshot =
            engine.storage.commit(vec![Action::AttachView { def: Arc::clone(&def), expected_rows: None }]).await?;
        engine.commit(fill(&snapshot).await?.into()).await
    };
    let outcome = outcome.await;
    if let (Some(storage), Err(_)) = (attached.storage.take(), &outcome) {
        detach(storage, def.id).await;
    }
    outcome
}

/// Detaches the view if its statement is cancelled.
struct Attached {
    storage: Option<Arc<Storage>>,
    view: Id,
}

impl Drop for Attached {
    fn drop(&mut self) {
        if let (Some(storage), Ok(runtime)) = (self.storage.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(detach(storage, self.view));
        }
    }
}

/// If this fails, the next open removes the view.
async fn detach(storage: Arc<Storage>, view: Id) {
    if let Err(error) = storage.commit(vec![Action::DetachView(view)]).await {
        tracing::debug!(%error, "could not detach an unfinished view");
    }
}
