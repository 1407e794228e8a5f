//! Applying retentions by the wall clock, unless it has jumped.
//!
//! The database stores the last time that it believed. A clock far ahead of that may be wrong, and
//! dropped rows don't come back, so it is believed only once it has kept going for a while.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;

use crate::catalog::Stride;
use crate::error::Result;
use crate::exec::Timeout;
use crate::storage::{Action, Clock, Edit, Relation, Snapshot, Table, View, prune};
use crate::write::{Engine, expire};

const DAY: i64 = 86_400;
/// The longest step forward that is believed at once.
const MAX_STEP: i64 = 7 * DAY;
/// The stored time is renewed when it is this old.
const RENEW_AFTER: i64 = 3600;

/// The clock's state after it reads `now`, and the time to go by.
fn read_clock(clock: Option<Clock>, now: i64) -> (Clock, i64) {
    let Clock { trusted, doubted } = clock.unwrap_or(Clock { trusted: now, doubted: None });
    // Left in the future, the stored time would let any jump up to it pass.
    if now < trusted - MAX_STEP {
        let first = doubted.filter(|first| *first <= now).unwrap_or(now);
        return (
            if now - first >= DAY {
                Clock { trusted: now, doubted: None }
            } else {
                Clock { trusted, doubted: Some(first) }
            },
            now,
        );
    }
    if now <= trusted + MAX_STEP {
        return (Clock { trusted: if now >= trusted + RENEW_AFTER { now } else { trusted }, doubted: None }, now);
    }
    match doubted.filter(|first| (trusted..=now).contains(first)) {
        Some(first) if now - first >= DAY.max((first - trusted) / 30) => {
            read_clock(Some(Clock { trusted: first, doubted: None }), now)
        }
        first => (Clock { trusted, doubted: first.or(Some(now)) }, trusted),
    }
}

/// The time that retention goes by when the clock reads `now`.
pub fn believed_time(snapshot: &Snapshot, now: DateTime<Utc>) -> DateTime<Utc> {
    DateTime::from_timestamp(read_clock(snapshot.clock, now.timestamp()).1, 0).unwrap_or_default()
}

pub fn has_retention(relation: &Relation) -> bool {
    relation.retention().is_some()
}

/// Stores the clock's state if it has changed, and gives the time to go by.
pub async fn note_time(engine: &Engine, now: DateTime<Utc>) -> Result<DateTime<Utc>> {
    let snapshot = engine.storage.snapshot();
    let clock = snapshot.relations().any(has_retention).then(|| read_clock(snapshot.clock, now.timestamp()).0);
    if clock != snapshot.clock {
        if clock.is_some_and(Clock::is_ahead) {
            tracing::warn!(
                "the clock has jumped ahead to {now}, so retention is holding off until it has kept going for a while"
            );
        }
        engine.submit(None, [Edit::Clock(clock)]).await?;
    }
    Ok(believed_time(&snapshot, now))
}

pub async fn apply(engine: &Engine, snapshot: &Snapshot, relation: &Relation, now: DateTime<Utc>) -> Result<()> {
    let unchanged = Edit::ExpectRetention { relation: relation.id(), retention: relation.retention().cloned() };
    match relation {
        Relation::Table(table) => {
            match oldest_kept(table, now).filter(|kept| table.parts_before(Some(*kept)).next().is_some()) {
                Some(before) => expire(engine, None, table.def.id, before, Some(unchanged), Timeout::default()).await,
                None => Ok(()),
            }
        }
        Relation::View(view) => advance_horizon(engine, snapshot, view, unchanged, now).await,
        Relation::PlainView(_) => Ok(()),
    }
}

/// The start of the oldest partition that is not wholly past the table's retention.
fn oldest_kept(table: &Table, now: DateTime<Utc>) -> Option<i64> {
    let (def, partitioning) = (&table.def, table.def.partitioning?);
    let ticks_per_day = Stride::ticks_per_day(def.schema.field(def.position(partitioning.column)?).data_type())?;
    Some(partitioning.stride.range_of(def.retention.as_ref()?.cutoff(now, ticks_per_day)?)?.start)
}

/// Also lets go of the blocks that are wholly past the horizon. Merges drop the other groups that are.
async fn advance_horizon(
    engine: &Engine,
    snapshot: &Snapshot,
    stored: &View,
    unchanged: Edit,
    now: DateTime<Utc>,
) -> Result<()> {
    let (id, view) = (stored.def.id, engine.views.get(snapshot, stored.def.id)?);
    let horizon = stored.retention.as_ref().map(|retention| view.horizon(retention, now)).transpose()?.flatten();
    let Some(before) = horizon.filter(|_| horizon > stored.horizon) else { return Ok(()) };
    engine.submit(None, [unchanged, Edit::Horizon { view: id, before }]).await?;
    let builder = PruningPredicateBuilder::new().with_file_schema(Arc::clone(&view.layout.schema));
    let (predicate, mut trims) = (view.within_horizon(horizon)?.and_then(|filter| builder.build(filter)), Vec::new());
    for run in stored.runs.iter().filter(|run| run.batch().is_none()) {
        let added = prune(vec![Arc::clone(run)], predicate.as_deref()).await?;
        if added.first().is_none_or(|kept| kept.rows < run.rows) {
            trims.push(Action::Replace { relation: id, removed: vec![run.id], added, purged: Default::default() });
        }
    }
    engine.submit(None, trims).await
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The day that retention goes by after each of these readings, also in days.
    fn believed(readings: &[i64]) -> Vec<i64> {
        let step = |clock: &mut Option<Clock>, day: &i64| {
            let (next, time) = read_clock(*clock, day * DAY);
            *clock = Some(next);
            Some(time / DAY)
        };
        readings.iter().scan(None, step).collect()
    }

    #[test]
    fn a_jump_is_believed_only_once_the_clock_keeps_going() {
        assert_eq!(believed(&[100, 107, 50, 108]), [100, 107, 50, 108]);
        assert_eq!(believed(&[100, 3750, 3760, 101]), [100, 100, 100, 101]);
        assert_eq!(believed(&[100, 160, 161, 162]), [100, 100, 100, 162]);
        assert_eq!(believed(&[9000, 100, 101, 3750]), [9000, 100, 101, 101]);
        // A program that runs once a month is always one run behind.
        assert_eq!(believed(&[100, 130, 160, 190]), [100, 100, 130, 160]);
    }
}
