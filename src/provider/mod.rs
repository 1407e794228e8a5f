//! Tables and views as DataFusion sees them.

mod catalog;
mod system;
mod table;
mod view;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use chrono::{DateTime, Utc};
use datafusion::catalog::Session;
use datafusion::execution::SessionState;
use parking_lot::Mutex;

pub use self::catalog::{Catalog, SYSTEM, TARGET};
pub use self::table::TableSource;
pub use self::view::ViewSource;
use crate::error::Result;
use crate::maintenance::{Maintenance, WallClock};
use crate::storage::{Pin, Snapshot};
use crate::write::{Engine, Transaction};

/// A session's id and its statement's start, which is all that a provider is told of a statement.
type StatementKey = (String, Option<DateTime<Utc>>);

/// An open database. It stays open for as long as any handle or provider holds this.
pub struct Shared {
    pub engine: Arc<Engine>,
    pub maintenance: Maintenance,
    /// Runfold's dialect, with default settings.
    pub state: Arc<SessionState>,
    /// The snapshots of statements running in other people's sessions. Their plans keep them alive.
    statements: Mutex<HashMap<StatementKey, Weak<Pin>>>,
}

impl Shared {
    pub fn new(engine: Arc<Engine>, state: SessionState, clock: WallClock) -> Self {
        Self {
            maintenance: Maintenance::start(Arc::clone(&engine), clock),
            engine,
            state: Arc::new(state),
            statements: Mutex::default(),
        }
    }
}

/// Which snapshot a provider reads, and where its writes go.
#[derive(Clone)]
pub struct Access {
    pub shared: Arc<Shared>,
    /// The statement's snapshot. Without one, the provider outlives statements and pins one for each.
    pub pin: Option<Arc<Pin>>,
    pub transaction: Option<Arc<Transaction>>,
}

impl Access {
    /// The statement's snapshot or, for a provider that outlives statements, the latest.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.pin.as_ref().map_or_else(|| self.shared.engine.storage.snapshot(), |pin| Arc::clone(&pin.snapshot))
    }

    async fn pin_for(&self, session: &dyn Session) -> Result<Arc<Pin>> {
        if let Some(pin) = &self.pin {
            return Ok(Arc::clone(pin));
        }
        let latest = self.shared.engine.storage.pin().await?;
        let mut statements = self.shared.statements.lock();
        statements.retain(|_, pin| pin.strong_count() > 0);
        let entry = statements
            .entry((session.session_id().to_owned(), session.execution_props().query_execution_start_time))
            .or_default();
        let pin = entry.upgrade().unwrap_or(latest);
        *entry = Arc::downgrade(&pin);
        Ok(pin)
    }
}
