//! Partial aggregation: rows of one segment in, one sorted run out.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::compute::{cast, filter_record_batch, take_record_batch};
use arrow::datatypes::{DataType, Schema};
use datafusion::logical_expr::EmitTo;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;

use super::{CompiledView, keys};
use crate::arrays::{KeySet, canonical_floats};
use crate::error::Result;
use crate::functions::aggregate::{Aggregator, Rows};

/// What is done with the rows.
#[derive(Clone, Default)]
pub enum Intake {
    #[default]
    Add,
    /// Only the rows of these groups are added.
    AddOnly(Arc<KeySet>),
    /// They are added to the view's history.
    Expire,
    /// They are leaving the table. The runs are for [`super::Layout::revise`], and are never stored in the view.
    Retract,
}

pub struct Aggregation {
    /// `None` for a view with no keys.
    groups: Option<Box<dyn GroupValues>>,
    aggregators: Vec<Box<dyn Aggregator>>,
    group_count: usize,
    row_groups: Vec<usize>,
}

fn evaluate(expr: &Arc<dyn PhysicalExpr>, batch: &RecordBatch) -> Result<ArrayRef> {
    Ok(expr.evaluate(batch)?.into_array(batch.num_rows())?)
}

fn condition(expr: &Arc<dyn PhysicalExpr>, batch: &RecordBatch) -> Result<ArrayRef> {
    Ok(cast(&evaluate(expr, batch)?, &DataType::Boolean)?)
}

impl Aggregation {
    pub fn new(view: &CompiledView) -> Result<Self> {
        let keys = view.layout.keys();
        let groups = (!keys.is_empty())
            .then(|| new_group_values(Schema::new(keys.to_vec()).into(), &GroupOrdering::None))
            .transpose()?;
        let aggregators =
            view.layout.aggregates.iter().map(|aggregate| (aggregate.factory)()).collect::<Result<_, _>>()?;
        Ok(Self { groups, aggregators, group_count: 0, row_groups: Vec::new() })
    }

    /// Adds a batch of the view's input columns.
    pub fn push(&mut self, view: &CompiledView, mut batch: RecordBatch, intake: &Intake) -> Result<()> {
        let keys_of = |batch: &RecordBatch| {
            view.keys.iter().map(|key| Ok(canonical_floats(&evaluate(key, batch)?)?)).collect::<Result<Vec<_>>>()
        };
        for filter in &view.filters {
            if batch.num_rows() > 0 {
                batch = filter_record_batch(&batch, condition(filter, &batch)?.as_boolean())?;
            }
        }
        if let Intake::AddOnly(wanted) = intake
            && batch.num_rows() > 0
        {
            batch = filter_record_batch(&batch, &wanted.contains(&keys_of(&batch)?, batch.num_rows())?)?;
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
        for (aggregator, inputs) in self.aggregators.iter_mut().zip(&view.inputs) {
            let arguments =
                inputs.arguments.iter().map(|argument| evaluate(argument, &batch)).collect::<Result<Vec<_>>>()?;
            let filter = inputs.filter.as_ref().map(|filter| condition(filter, &batch)).transpose()?;
            aggregator.resize(self.group_count);
            let rows = rows.passing(filter.as_ref().map(AsArray::as_boolean));
            if matches!(intake, Intake::Retract) {
                aggregator.retract(&arguments, &rows)?
            } else {
                aggregator.update(&arguments, &rows)?
            }
        }
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.groups.as_ref().map_or(0, |groups| groups.size())
            + self.aggregators.iter().map(|aggregator| aggregator.size()).sum::<usize>()
    }

    /// `None` if no row passed the view's filter.
    pub fn into_run(self, view: &CompiledView) -> Result<Option<RecordBatch>> {
        if self.group_count == 0 {
            return Ok(None);
        }
        let mut columns = self.groups.map(|mut groups| groups.emit(EmitTo::All)).transpose()?.unwrap_or_default();
        let mut order = Vec::new();
        if self.group_count > 1 {
            let encoded = keys::converter(view.layout.keys())?.convert_columns(&columns)?;
            order.extend(
                keys::sorted(&encoded.iter().map(|key| key.data()).collect::<Vec<_>>()).map(|(group, _)| group as u64),
            );
        }
        for mut aggregator in self.aggregators {
            columns.extend(aggregator.state()?);
        }
        let run = RecordBatch::try_new(Arc::clone(&view.layout.schema), columns)?;
        Ok(Some(if order.is_sorted() { run } else { take_record_batch(&run, &UInt64Array::from(order))? }))
    }
}
