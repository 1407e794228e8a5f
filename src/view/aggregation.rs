//! Partial aggregation: rows of one segment in, one sorted run out.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt64Array};
use arrow::compute::{filter_record_batch, take_record_batch};
use arrow::datatypes::Schema;

use super::feed::{condition, evaluate};
use super::groups::Groups;
use super::{Feed, keys};
use crate::arrays::{batch_of, canonical_floats, sorted};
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
    groups: Option<Groups>,
    aggregators: Vec<Box<dyn Aggregator>>,
    group_count: usize,
}

impl Aggregation {
    pub fn new(feed: &Feed) -> Result<Self> {
        let keys = feed.layout.keys();
        let groups = (!keys.is_empty()).then(|| Groups::new(keys));
        let aggregators =
            feed.layout.aggregates.iter().map(|aggregate| (aggregate.factory)()).collect::<Result<_, _>>()?;
        Ok(Self { groups, aggregators, group_count: 0 })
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
        if let Some(groups) = &mut self.groups {
            groups.assign(&keys_of(&batch)?)?;
        }
        let rows = match &self.groups {
            Some(groups) => Rows::grouped(groups.of_rows()),
            None => Rows::ungrouped(batch.num_rows()),
        };
        self.group_count = self.groups.as_ref().map_or(1, Groups::count);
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
        self.groups.as_ref().map_or(0, Groups::size)
            + self.aggregators.iter().map(|aggregator| aggregator.size()).sum::<usize>()
    }

    /// `None` if no row passed the view's filter.
    pub fn into_run(self, feed: &Feed) -> Result<Option<RecordBatch>> {
        if self.group_count == 0 {
            return Ok(None);
        }
        let is_sorted = self.group_count == 1 || self.groups.as_ref().is_some_and(Groups::are_sorted);
        let mut columns = self.groups.map(Groups::into_keys).transpose()?.unwrap_or_default();
        let mut order = Vec::new();
        if !is_sorted {
            let encoded = keys::converter(feed.layout.keys())?.convert_columns(&columns)?;
            order.extend(
                sorted(&encoded.iter().map(|key| key.data()).collect::<Vec<_>>()).map(|(group, _)| group as u64),
            );
        }
        for mut aggregator in self.aggregators {
            columns.extend(aggregator.state()?);
        }
        let run = RecordBatch::try_new(Arc::clone(&feed.layout.schema), columns)?;
        Ok(Some(if order.is_sorted() { run } else { take_record_batch(&run, &UInt64Array::from(order))? }))
    }
}
