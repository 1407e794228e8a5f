//! Continuous views: stored states plus a read-time query.
//!
//! ```text
//! rows ─ filter ─ keys and arguments ─ Aggregation ─ sorted runs
//! runs ─ prune ─ merge per segment ─ merge across segments ─ finish ─ the rest of the SELECT
//! ```
//!
//! A run is sorted and unique by key, NULLs last. Its columns are the keys, then the states; the
//! first state is always the group's row count.

mod aggregation;
mod ascending;
mod builder;
mod compiled;
mod compose;
mod coverage;
mod definition;
mod feed;
mod finish;
mod groups;
mod key_sources;
mod keys;
mod merge;
mod read;
mod read_plan;
mod revise;
mod scan;
mod shape;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use datafusion::execution::SessionState;
use parking_lot::Mutex;

pub use self::aggregation::Intake;
pub use self::builder::RunBuilder;
pub use self::compiled::CompiledView;
pub use self::coverage::Demand;
pub use self::definition::leading_table;
pub use self::feed::{Feed, LOG_RUN_BYTES, is_among, passes};
pub use self::finish::FinalAggregateExec;
use self::merge::{Layout, merge};
pub use self::read::{RunReader, states_of};
pub use self::revise::GroupChange;
pub use self::scan::{Edges, KeyFilter, RunScanExec, RunSelection};
pub use self::shape::{Output, Shape, Yield};
use crate::catalog::{Definition, Id, ViewDef};
use crate::error::{Result, refuse};
use crate::functions::aggregate::STATE_VERSION;
use crate::storage::{Snapshot, check_storable};

/// Compiles each view once, on first use.
pub struct Views {
    state: SessionState,
    compiled: Mutex<HashMap<Id, Compiled>>,
}

/// Forgotten once no snapshot holds the definition.
type Compiled = (Weak<ViewDef>, Arc<CompiledView>);

impl Views {
    pub fn new(state: SessionState) -> Self {
        Self { state, compiled: Mutex::default() }
    }

    /// Runfold's dialect, with default settings and the program's own functions.
    pub fn state(&self) -> &SessionState {
        &self.state
    }

    /// Checks that a definition can be maintained, and settles what its runs hold.
    pub fn define(
        &self,
        name: &str,
        mut definition: Definition,
        append_only: bool,
    ) -> Result<(Arc<ViewDef>, Arc<CompiledView>)> {
        let view = CompiledView::compile(&self.state, name, &definition)?;
        definition.source.reads = view.input.columns().collect();
        let run_schema = Arc::clone(&view.layout.schema);
        run_schema.fields().iter().try_for_each(|field| check_storable("a key or aggregate", field.data_type()))?;
        let def = Arc::new(ViewDef {
            id: Id::random(),
            name: name.to_owned(),
            definition,
            append_only,
            rebuilds: None,
            run_schema,
            state_version: STATE_VERSION,
        });
        let view = self.remember(&def, view);
        Ok((def, view))
    }

    pub fn get(&self, snapshot: &Snapshot, id: Id) -> Result<Arc<CompiledView>> {
        if let Some((_, view)) = self.compiled.lock().get(&id) {
            return Ok(Arc::clone(view));
        }
        let def = &snapshot.view(id)?.def;
        let compiled = CompiledView::compile(&self.state, &def.name, &def.definition);
        let view = compiled.map_err(|error| {
            error.within(format!("view {} needs a function that this program has not registered", def.name))
        })?;
        let types = |schema: &arrow::datatypes::Schema| {
            schema.fields().iter().map(|field| field.data_type().clone()).collect::<Vec<_>>()
        };
        if def.state_version != STATE_VERSION || types(&def.run_schema) != types(&view.layout.schema) {
            refuse!(
                "view {} stores states of a different form than its functions now have; create it again with CREATE OR REPLACE VIEW",
                def.name
            );
        }
        Ok(self.remember(def, view))
    }

    fn remember(&self, def: &Arc<ViewDef>, view: CompiledView) -> Arc<CompiledView> {
        let (mut compiled, view) = (self.compiled.lock(), Arc::new(view));
        compiled.retain(|_, (def, _)| def.strong_count() > 0);
        compiled.insert(def.id, (Arc::downgrade(def), Arc::clone(&view)));
        view
    }
}
