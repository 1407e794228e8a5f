//! An [`Aggregator`] behind DataFusion's two accumulator traits. Both have the same state.

use arrow::array::{ArrayRef, BooleanArray};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use parking_lot::Mutex;

use super::{Aggregator, Factory, Rows};

pub struct Grouped {
    factory: Factory,
    aggregator: Box<dyn Aggregator>,
    groups: usize,
    /// The states left after emitting the first groups. They return to `aggregator` only if more
    /// input comes, so that draining in slices stays linear.
    remainder: Option<Vec<ArrayRef>>,
}

impl Grouped {
    pub fn new(factory: Factory) -> Result<Self> {
        Ok(Self { aggregator: factory()?, factory, groups: 0, remainder: None })
    }

    pub fn into_factory(self) -> Factory {
        self.factory
    }

    fn ready_for(&mut self, groups: usize) -> Result<&mut dyn Aggregator> {
        self.groups = groups;
        self.aggregator.resize(groups);
        if let Some(states) = self.remainder.take() {
            self.aggregator.merge(&states, &Rows::grouped(&Vec::from_iter(0..states[0].len())))?;
        }
        Ok(self.aggregator.as_mut())
    }

    fn take_aggregator(&mut self) -> Result<Box<dyn Aggregator>> {
        self.groups = 0;
        Ok(std::mem::replace(&mut self.aggregator, (self.factory)()?))
    }
}

impl GroupsAccumulator for Grouped {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.ready_for(total)?.update(values, &Rows::grouped(groups).passing(filter))
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.ready_for(total)?.merge(states, &Rows::grouped(groups))
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        let states = match self.remainder.take() {
            Some(states) => states,
            None => self.take_aggregator()?.state()?,
        };
        let EmitTo::First(count) = emit_to else { return Ok(states) };
        self.remainder = Some(states.iter().map(|column| column.slice(count, column.len() - count)).collect());
        Ok(states.iter().map(|column| column.slice(0, count)).collect())
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        if self.remainder.is_none() && (emit_to == EmitTo::All || emit_to == EmitTo::First(self.groups)) {
            return self.take_aggregator()?.result();
        }
        let states = self.state(emit_to)?;
        self.aggregator.finish(&states)
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let (mut aggregator, each_its_own) = ((self.factory)()?, Vec::from_iter(0..values[0].len()));
        aggregator.resize(each_its_own.len());
        aggregator.update(values, &Rows::grouped(&each_its_own).passing(filter))?;
        aggregator.state()
    }

    fn size(&self) -> usize {
        self.aggregator.size()
            + self.remainder.iter().flatten().map(|column| column.get_array_memory_size()).sum::<usize>()
    }
}

/// The mutex only provides the `Sync` that [`Accumulator`] asks for.
pub struct Ungrouped(Mutex<Box<dyn Aggregator>>);

impl Ungrouped {
    pub fn new(mut aggregator: Box<dyn Aggregator>) -> Self {
        aggregator.resize(1);
        Self(Mutex::new(aggregator))
    }
}

impl std::fmt::Debug for Ungrouped {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Ungrouped")
    }
}

impl Accumulator for Ungrouped {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.get_mut().update(values, &Rows::ungrouped(values[0].len()))
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.0.get_mut().merge(states, &Rows::ungrouped(states[0].len()))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.0.get_mut().state()?.iter().map(|column| ScalarValue::try_from_array(column, 0)).collect()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&self.0.get_mut().result()?, 0)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.0.lock().size()
    }
}
