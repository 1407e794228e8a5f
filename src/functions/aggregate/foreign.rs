//! An aggregate that the embedding program registered, as an [`Aggregator`].
//!
//! It always runs as a grouped accumulator, so that its stored states all have one form.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array};
use arrow::datatypes::Schema;
use datafusion::error::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

use super::{Aggregator, Factory, Rows};

pub fn factory(call: Arc<AggregateFunctionExpr>, input: &Schema) -> Result<Factory> {
    let no_rows = call
        .expressions()
        .iter()
        .map(|argument| Ok(new_empty_array(&argument.data_type(input)?)))
        .collect::<Result<Vec<_>>>()?;
    Ok(Arc::new(move || {
        Ok(Box::new(Foreign {
            accumulator: accumulator(&call)?,
            call: Arc::clone(&call),
            no_rows: no_rows.clone(),
            groups: 0,
        }))
    }))
}

fn accumulator(call: &Arc<AggregateFunctionExpr>) -> Result<Box<dyn GroupsAccumulator>> {
    if call.groups_accumulator_supported() {
        return call.create_groups_accumulator();
    }
    let call = Arc::clone(call);
    Ok(Box::new(GroupsAccumulatorAdapter::new(move || call.create_accumulator())))
}

struct Foreign {
    call: Arc<AggregateFunctionExpr>,
    accumulator: Box<dyn GroupsAccumulator>,
    no_rows: Vec<ArrayRef>,
    groups: usize,
}

impl Aggregator for Foreign {
    fn resize(&mut self, groups: usize) {
        self.groups = groups;
    }

    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        let (groups, filter) = rows.spelled_out();
        self.accumulator.update_batch(arguments, &groups, filter.as_ref(), self.groups)
    }

    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()> {
        let (groups, kept) = rows.spelled_out();
        let Some(kept) = kept else { return self.accumulator.merge_batch(states, &groups, self.groups) };
        let states =
            states.iter().map(|column| arrow::compute::filter(column, &kept)).collect::<Result<Vec<_>, _>>()?;
        self.accumulator.merge_batch(
            &states,
            &kept.values().set_indices().map(|row| groups[row]).collect::<Vec<_>>(),
            self.groups,
        )
    }

    fn state(&mut self) -> Result<Vec<ArrayRef>> {
        if self.groups == 0 {
            return Ok(self.call.state_fields()?.iter().map(|field| new_empty_array(field.data_type())).collect());
        }
        // An accumulator learns of new groups only through a batch.
        self.accumulator.update_batch(&self.no_rows, &[], None, self.groups)?;
        self.accumulator.state(EmitTo::All)
    }

    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef> {
        let (mut accumulator, each_its_own) = (accumulator(&self.call)?, Vec::from_iter(0..states[0].len()));
        accumulator.merge_batch(states, &each_its_own, each_its_own.len())?;
        accumulator.evaluate(EmitTo::All)
    }

    fn size(&self) -> usize {
        self.accumulator.size()
    }
}
