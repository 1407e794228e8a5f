//! Partial aggregation: rows of one segment in, one sorted run out.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt64Array};
use arrow::compute::{filter_record_batch, take_record_batch};
use arrow::datatypes::Schema;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;

use super::feed::{condition, evaluate};
use super::{Feed, keys};
use crate::arrays::{batch_of, canonical_floats};
use crate::error::Result;
use crate::functions::aggregate::{Aggregator, Rows};

/// What the rows' states are for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intake {
    /// The view's totals.
    Add,
    /// The view's history.
    Expire,
    /// [`super::Layout::revise`], since the rows are leaving the table. They are never stored in the view.
    Retract,
    /// One statement's own use.
    Read,
}

pub struct Aggregation {
    /// `None` for a view with no keys.
    groups: Option<Box<dyn GroupValues>>,
    aggregators: Vec<Box<dyn Aggregator>>,
    group_count: usize,
    row_groups: Vec<usize>,
}

impl Aggregation {
    pub fn new(feed: &Feed) -> Result<Self> {
        let keys = feed.layout.keys();
        let groups = (!keys.is_empty())
            .then(|| new_group_values(Schema::new(keys.to_vec()).into(), &GroupOrdering::None))
            .transpose()?;
        let aggregators =
            feed.layout.aggregates.iter().map(|aggregate| (aggregate.factory)()).collect::<Result<_, _>>()?;
        Ok(Self { groups, aggregators, group_count: 0, row_groups: Vec::new() })
    }

    /// Adds a batch of the view's input columns.
    pub fn push(&mut self, feed: &Feed, mut batch: RecordBatch, intake: Intake) -> Result<()> {
        let keys_of = |batch: &RecordBatch| {
            feed.keys.iter().map(|key| Ok(canonical_floats(&evaluate(key, batch)?)?)).collect::<Result<Vec<_>>>()
        };
        let mut keep = |test: &dyn Fn(&RecordBatch) -> Result<_>| -> Result<()> {
            if batch.num_rows() > 0 {
                batch = filter_record_batch(&batch, &test(&batch)?)?;
            }
            Ok(())
        };
        feed.row_test.iter().try_for_each(|test| keep(test.as_ref()))?;
        feed.filters.iter().try_for_each(|filter| keep(&|batch| condition(filter, batch)))?;
        for test in &feed.key_tests {
            keep(&|batch| {
                test(&batch_of(&Arc::new(Schema::new(feed.layout.keys().to_vec())), keys_of(batch)?, batch.num_rows())?)
            })?;
        }
        if batch.num_rows() == 0 {
            return Ok(());
        }
        let rows = match &mut self.groups {
            Some(groups) => {
                groups.intern(&keys_of(&batch)?, &mut self.row_groups)?;
                Rows::grouped(&self.row_groups)
            }
            None => Rows::ungrouped(batch.num_rows()),
        };
        self.group_count = self.groups.as_ref().map_or(1, |groups| groups.len());
        for (aggregator, inputs) in self.aggregators.iter_mut().zip(&feed.aggregates) {
            let arguments =
                inputs.arguments.iter().map(|argument| evaluate(argument, &batch)).collect::<Result<Vec<_>>>()?;
            let filter = inputs.filter.as_ref().map(|filter| condition(filter, &batch)).transpose()?;
            aggregator.resize(self.group_count);
            let rows = rows.passing(filter.as_ref());
            match intake {
                _ if inputs.are_states => aggregator.merge(&arguments, &rows)?,
                Intake::Retract => aggregator.retract(&arguments, &rows)?,
                _ => aggregator.update(&arguments, &rows)?,
            }
        }
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.groups.as_ref().map_or(0, |groups| groups.size())
            + self.aggregators.iter().map(|aggregator| aggregator.size()).sum::<usize>()
    }

    /// `None` if no row passed the view's filter.
    pub fn into_run(self, feed: &Feed) -> Result<Option<RecordBatch>> {
        if self.group_count == 0 {
            return Ok(None);
        }
        let mut columns = self.groups.map(|mut groups| groups.emit(EmitTo::All)).transpose()?.unwrap_or_default();
        let mut order = Vec::new();
        if self.group_count > 1 {
            let encoded = keys::converter(feed.layout.keys())?.convert_columns(&columns)?;
            order.extend(
                keys::sorted(&encoded.iter().map(|key| key.data()).collect::<Vec<_>>()).map(|(group, _)| group as u64),
            );
        }
        for mut aggregator in self.aggregators {
            columns.extend(aggregator.state()?);
        }
        let run = RecordBatch::try_new(Arc::clone(&feed.layout.schema), columns)?;
        Ok(Some(if order.is_sorted() { run } else { take_record_batch(&run, &UInt64Array::from(order))? }))
    }
}
