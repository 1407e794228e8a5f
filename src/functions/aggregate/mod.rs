//! Aggregates, and the states that views store for them.
//!
//! Each function is written once, as an [`Aggregator`]. Views drive it directly; plain queries and
//! window frames reach the same code through DataFusion's accumulator traits. Merging states in any
//! order gives the result of one pass over the rows, up to float rounding.
//!
//! A state's columns are part of the storage format. Changing them means a new [`STATE_VERSION`].

mod accumulator;
mod bits;
mod call;
mod count;
mod distinct;
mod domain;
mod extreme;
mod foreign;
mod histogram;
mod hyperloglog;
mod merge;
mod moments;
mod packed_pick;
mod percentile;
mod pick;
mod rows;
mod sliding;
mod sum;
mod total;
mod udaf;

use std::sync::Arc;

use arrow::array::ArrayRef;
use datafusion::error::Result;
use datafusion::logical_expr::AggregateUDF;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

pub use self::merge::{StateKind, merge_function, packed, state_kind};
pub use self::percentile::interpolate;
pub use self::rows::Rows;
use self::udaf::Builtin;
pub use self::udaf::all;

/// The version of every built-in state's layout.
pub const STATE_VERSION: u32 = 1;

/// How an aggregate's state follows the removal of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    /// Retracted rows give a negative state, which is merged in.
    Subtract,
    /// The state is one row's. It stands unless it is also the state of the retracted rows.
    Select,
    /// The state must be made again from the rows that remain.
    Recompute,
}

/// The running states of one aggregate call, for any number of groups.
pub trait Aggregator: Send {
    /// Grows to `groups` groups. New ones have seen no rows.
    fn resize(&mut self, groups: usize);

    /// Adds input rows: the call's arguments, then its `ORDER BY` columns.
    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()>;

    /// How rows can be taken out of a state.
    fn removal(&self) -> Removal {
        Removal::Recompute
    }

    /// Takes in rows that are leaving the table, to give the state that [`Self::removal`] needs.
    fn retract(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        self.update(arguments, rows)
    }

    /// Whether subtracting has left this group's state too inexact to keep.
    fn has_drifted(&self, _group: usize) -> bool {
        false
    }

    /// Adds states that [`Self::state`] produced.
    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()>;

    /// One row of state per group. Built-in aggregators stay usable afterwards.
    fn state(&mut self) -> Result<Vec<ArrayRef>>;

    /// The result for each row of `states`, whatever this aggregator holds.
    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef>;

    /// The result for each group.
    fn result(&mut self) -> Result<ArrayRef> {
        let states = self.state()?;
        self.finish(&states)
    }

    /// Bytes held.
    fn size(&self) -> usize;
}

/// Makes empty aggregators for one call.
pub type Factory = Arc<dyn Fn() -> Result<Box<dyn Aggregator>> + Send + Sync>;

/// Whether the function is one of Runfold's.
pub fn is_builtin(function: &AggregateUDF) -> bool {
    function.inner().is::<Builtin>()
}

/// The aggregators for a planned call, of a built-in function or of the embedding program's.
pub fn factory(call: Arc<AggregateFunctionExpr>, input: &arrow::datatypes::Schema) -> Result<Factory> {
    if is_builtin(call.fun()) {
        let accumulator: Box<dyn std::any::Any> = call.create_groups_accumulator()?;
        if let Ok(own) = accumulator.downcast::<accumulator::Grouped>() {
            return Ok(own.into_factory());
        }
    }
    foreign::factory(call, input)
}
