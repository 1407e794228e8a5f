//! Filling a new or rebuilt view from its table, while writers carry on.
//!
//! One commit attaches the view without naming it. Every later change maintains it, so the rows to
//! backfill are exactly those in that commit's snapshot. A second commit adds their runs and the name.

use std::sync::Arc;

use datafusion::physical_expr::expressions::NotExpr;
use futures::TryStreamExt;
use futures::future::BoxFuture;

use super::{Engine, Job, Transaction};
use crate::catalog::{Id, ViewDef};
use crate::error::{Error, ErrorKind, Result};
use crate::exec::Timeout;
use crate::storage::{Action, DeadRows, Edit, Piece, PieceWriter, Pieces, Place, Role, Snapshot, Storage, by_place};
use crate::table::parts_within;
use crate::view::{Feed, Intake, LOG_RUN_BYTES, RunBuilder, RunReader, passes};

impl Engine {
    /// A view's runs for the live rows of `parts`.
    pub(super) fn runs_of(
        &self,
        feed: &Arc<Feed>,
        parts: &[Arc<Piece>],
        dead: &DeadRows,
        intake: Intake,
    ) -> BoxFuture<'static, Result<Pieces>> {
        // A reader can't write files, and commits nothing.
        feed.runs_of(
            self.storage.files(),
            self.parallelism,
            parts,
            dead,
            if self.storage.is_read_only() { Intake::Read } else { intake },
        )
    }
}

/// The states of the view beneath `view`, rolled up to it: those of its history, or its totals.
async fn inherited(engine: &Engine, snapshot: &Snapshot, view: &ViewDef, intake: Intake) -> Result<Pieces> {
    let (Some(inner), Some(feed)) = (&view.definition.inner, &engine.views.get(snapshot, view.id)?.from_inner) else {
        return Ok(Vec::new());
    };
    let (stored, inner, files) =
        (snapshot.view(inner.id)?, engine.views.get(snapshot, inner.id)?, engine.storage.files());
    let (recent, all) = (inner.within_horizon(stored.horizon)?, RunReader::whole(&inner.layout));
    let runs = by_place(stored.runs.iter().filter(|run| run.place.is_history() == (intake == Intake::Expire)));
    let mut sources = runs.into_iter().map(|runs| (runs, all.clone().passing(recent.clone()))).collect::<Vec<_>>();
    // A later DELETE will take any of the table's rows out of the new view, so it must count them all.
    if let Some(recent) = recent.filter(|_| intake == Intake::Add) {
        let table = snapshot.table(view.table())?;
        let parts = parts_within(
            &table.def,
            table.parts.iter().cloned().collect(),
            inner.rows_before(&table.def, stored.horizon)?.as_slice(),
        )
        .await?;
        let older = Arc::new(inner.feed.as_ref().clone().keeping([passes(Arc::new(NotExpr::new(recent)))]));
        sources.extend(
            by_place(&engine.runs_of(&older, &parts, &table.dead, Intake::Read).await?)
                .into_iter()
                .map(|runs| (runs, all.clone())),
        );
    }
    let mut builder = RunBuilder::new(files, Arc::clone(feed), intake, 1);
    for (runs, reader) in sources {
        let mut states = reader.merge(&runs, Role::Run, files.memory().reserve("Runfold backfill"))?;
        while let Some(states) = states.try_next().await? {
            builder.push_input(runs[0].place.segment, states).await?;
        }
    }
    builder.finish(LOG_RUN_BYTES).await
}

/// Runs that hold a view's totals afresh: its table's rows, and its history's own runs.
pub async fn recomputed_totals(engine: &Engine, snapshot: &Snapshot, view: Id) -> Result<Pieces> {
    let (stored, compiled) = (snapshot.view(view)?, engine.views.get(snapshot, view)?);
    let table = snapshot.table(stored.def.table())?;
    let feed = Arc::new(compiled.feed.metered(engine.meters.start(table.rows())));
    let mut runs = match engine.hand_over(snapshot, Job::Backfill { view }).await? {
        Some(actions) => actions.iter().flat_map(Action::additions).flat_map(|(_, runs)| runs).cloned().collect(),
        None => {
            engine.runs_of(&feed, &table.parts.iter().cloned().collect::<Pieces>(), &table.dead, Intake::Add).await?
        }
    };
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
    let (view, inherits) = (def.id, def.definition.inner.is_some() && def.rebuilds.is_none());
    let attach = Action::from(Edit::AttachView(Arc::clone(&def)));
    // History must be there from the start, since a group that is recomputed meanwhile needs it.
    let open = |base: Arc<Snapshot>| {
        let (def, attach) = (&def, attach.clone());
        async move {
            let mut actions = vec![base.table(def.table())?.expectation(None), attach];
            if inherits {
                let runs = timeout.limit(inherited(engine, &base.with(&actions)?, def, Intake::Expire)).await?;
                actions.push(Action::Backfill { view, runs });
            }
            Ok::<_, Error>(actions)
        }
    };
    let fill = |attached: Arc<Snapshot>| {
        let (def, finishing) = (&def, finishing.clone());
        timeout.limit(async move {
            let runs = match def.rebuilds {
                _ if inherits => inherited(engine, &attached, def, Intake::Add).await?,
                None => recomputed_totals(engine, &attached, view).await?,
                Some(_) => {
                    rewritten(engine, &attached, view, recomputed_totals(engine, &attached, view).await?).await?
                }
            };
            Ok([Action::Backfill { view, runs }]
                .into_iter()
                .chain(finishing.into_iter().map(Action::from))
                .collect::<Vec<_>>())
        })
    };
    // A transaction can't attach anything early, and an empty table has no need to. Then it is one
    // commit, which holds only if no one else has changed the table.
    let snapshot = engine.snapshot(transaction);
    if transaction.is_some() || snapshot.table(def.table())?.parts.is_empty() {
        let opening = open(Arc::clone(&snapshot)).await?;
        let filled = fill(Arc::new(snapshot.with(&opening)?)).await?;
        match engine.submit(transaction, [opening, filled].concat()).await {
            Err(error) if error.kind() == ErrorKind::Conflict && transaction.is_none() => {}
            outcome => return outcome,
        }
    }
    drop(snapshot);
    let mut attached = Attached { storage: Some(Arc::clone(&engine.storage)), view: def.id };
    let outcome = async {
        let turn = if inherits { Some(engine.turns.alone(def.table()).await) } else { None };
        let opening = if inherits { open(engine.storage.snapshot()).await? } else { vec![attach.clone()] };
        let snapshot = engine.storage.commit(opening).await?;
        drop(turn);
        engine.submit(None, fill(snapshot).await?).await
    };
    let outcome = outcome.await;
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
