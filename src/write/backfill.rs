//! Filling a new or rebuilt view from its table, while writers carry on.
//!
//! One commit attaches the view without naming it. Every later change maintains it, so the rows to
//! backfill are exactly those in that commit's snapshot. A second commit adds their runs and the name.

use std::sync::Arc;

use futures::TryStreamExt;
use futures::future::BoxFuture;

use super::stage::{LOG_RUN_BYTES, all_of};
use super::{Engine, Transaction};
use crate::catalog::{Id, ViewDef};
use crate::error::{ErrorKind, Result};
use crate::exec::{BATCH_ROWS, Timeout};
use crate::storage::{Action, DeadRows, Edit, Piece, PieceWriter, Pieces, Place, Role, Snapshot, Storage, by_place};
use crate::table::{read_parts, split_parts};
use crate::view::{CompiledView, Intake, RunBuilder, RunReader};

/// The view's runs for the live rows of `parts`. Small ones stay in memory.
pub(super) fn runs_of(
    engine: &Engine,
    view: &Arc<CompiledView>,
    parts: &[Arc<Piece>],
    dead: &DeadRows,
    intake: Intake,
) -> BoxFuture<'static, Result<Pieces>> {
    let shares = split_parts(parts, engine.parallelism);
    // A reader can't write files, and commits nothing.
    let (builders, memory_bytes) =
        (shares.len(), if engine.storage.is_read_only() { usize::MAX } else { LOG_RUN_BYTES });
    let aggregate = |share: Pieces| {
        let mut builder = RunBuilder::new(engine.storage.files(), Arc::clone(view), intake.clone(), builders);
        let mut input = read_parts(share, dead, view.input.clone(), BATCH_ROWS);
        async move {
            while let Some((place, batch)) = input.try_next().await? {
                builder.push_input(place.segment, batch).await?;
                tokio::task::coop::consume_budget().await;
            }
            builder.finish(memory_bytes).await
        }
    };
    let jobs = shares.into_iter().map(aggregate).collect();
    Box::pin(async move { Ok(all_of(jobs).await?.concat()) })
}

/// Runs that hold a view's totals afresh: its table's rows, and its history's own runs.
pub async fn recomputed_totals(engine: &Engine, snapshot: &Snapshot, view: Id) -> Result<Pieces> {
    let (stored, compiled) = (snapshot.view(view)?, engine.views.get(snapshot, view)?);
    let table = snapshot.table(stored.def.table())?;
    let mut runs =
        runs_of(engine, &compiled, &table.parts.iter().cloned().collect::<Pieces>(), &table.dead, Intake::Add).await?;
    let as_total = |run: &Arc<Piece>| {
        Arc::new(Piece { id: Id::random(), place: Place::totals(run.place.segment), body: run.body.clone(), ..**run })
    };
    runs.extend(snapshot.original(stored)?.history().map(as_total));
    Ok(runs)
}

/// Creates and fills a view. `finishing` are the edits that publish it.
pub async fn create_view(
    engine: &Engine,
    transaction: Option<&Transaction>,
    def: Arc<ViewDef>,
    finishing: Vec<Edit>,
    timeout: Timeout,
) -> Result<()> {
    let fill = |attached: Arc<Snapshot>| {
        let (view, finishing) = (def.id, finishing.clone());
        async move {
            let runs = timeout.limit(recomputed_totals(engine, &attached, view)).await?;
            let runs = if attached.view(view)?.def.rebuilds.is_some() {
                timeout.limit(rewritten(engine, &attached, view, runs)).await?
            } else {
                runs
            };
            Ok::<Vec<Action>, crate::Error>(
                [Action::Backfill { view, runs }].into_iter().chain(finishing.into_iter().map(Action::from)).collect(),
            )
        }
    };
    // A transaction can't attach anything early, and an empty table has no need to. Then it is one
    // commit, which holds only if no one else has changed the table.
    let (snapshot, attach) = (engine.snapshot(transaction), Action::from(Edit::AttachView(Arc::clone(&def))));
    let table = snapshot.table(def.table())?;
    if transaction.is_some() || table.parts.is_empty() {
        let opening = vec![table.expectation(None), attach.clone()];
        let filled = fill(Arc::new(snapshot.with(&opening)?)).await?;
        match engine.submit(transaction, [opening, filled].concat()).await {
            Err(error) if error.kind() == ErrorKind::Conflict && transaction.is_none() => {}
            outcome => return outcome,
        }
    }
    drop(snapshot);
    let mut attached = Attached { storage: Some(Arc::clone(&engine.storage)), view: def.id };
    let outcome = async { engine.submit(None, fill(engine.storage.commit(vec![attach]).await?).await?).await }.await;
    if let (Some(storage), Err(_)) = (attached.storage.take(), &outcome) {
        detach(storage, def.id).await;
    }
    outcome
}

/// The runs merged into new files, without the groups that are past the view's horizon.
async fn rewritten(engine: &Engine, snapshot: &Snapshot, view: Id, runs: Pieces) -> Result<Pieces> {
    let (files, compiled) = (engine.storage.files(), engine.views.get(snapshot, view)?);
    let reader = RunReader::whole(&compiled.layout)
        .passing(compiled.within_horizon(snapshot.original(snapshot.view(view)?)?.horizon)?);
    let mut writer = PieceWriter::new(files, Role::Run, &compiled.layout.schema);
    for runs in by_place(&runs) {
        writer
            .write_piece(runs[0].place, reader.merge(&runs, Role::Run, files.memory().reserve("Runfold rebuild"))?)
            .await?;
    }
    writer.finish().await
}

/// Recomputes a view in a nameless copy, whose runs it then takes in one commit.
pub async fn rebuild_view(engine: &Engine, view: &ViewDef, timeout: Timeout) -> Result<()> {
    engine.storage.check_writable()?;
    let copy = Arc::new(ViewDef { id: Id::random(), rebuilds: Some(view.id), ..view.clone() });
    let finishing = vec![Edit::FinishRebuild(copy.id)];
    create_view(engine, None, copy, finishing, timeout).await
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
    if let Err(error) = storage.commit(vec![Edit::DetachView(view).into()]).await {
        tracing::debug!(%error, "could not detach an unfinished view");
    }
}
