//! The columns that a scan of a view gives: keys, results, or states for a query to merge further.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::execution::context::ExecutionProps;
use itertools::Itertools;

use super::Layout;
use crate::arrays::{batch_of, retype};
use crate::error::Result;
use crate::functions::aggregate::{Aggregator, Factory, packed};
use crate::rollup::{Derived, Rollup, compile_call, state_column};

#[derive(Clone)]
pub struct Shape {
    pub schema: SchemaRef,
    pub outputs: Vec<Output>,
    pub yields: Yield,
}

/// What a scan's rows stand for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Yield {
    /// Each group's results.
    Groups,
    /// Each group's states, to merge further. With no keys and no rows there is then no group.
    States,
    /// One row, with the results of all groups together, and NULL for keys.
    Total,
}

impl Yield {
    /// What [`Rollup::plan`] reads.
    pub fn of(rollup: &Rollup) -> Self {
        if rollup.keeps_groups() { Self::Groups } else { Self::States }
    }
}

#[derive(Clone)]
pub enum Output {
    Key(usize),
    Aggregate(Finish),
}

#[derive(Clone)]
pub struct Finish {
    /// A position among the layout's aggregates.
    pub stored: usize,
    /// Which of its state's columns, if not all.
    columns: Option<Range<usize>>,
    factory: Factory,
    /// As the factory has them, which may be in another zone. `None` if they are as stored.
    types: Option<Arc<[DataType]>>,
    /// Whether to give the states, as one struct, and not the result.
    is_packed: bool,
}

impl Output {
    pub(super) fn result(layout: &Layout, stored: usize) -> Self {
        Self::Aggregate(Finish {
            stored,
            columns: None,
            factory: Arc::clone(&layout.aggregates[stored].factory),
            types: None,
            is_packed: false,
        })
    }

    pub fn key(&self) -> Option<usize> {
        if let Self::Key(key) = self { Some(*key) } else { None }
    }
}

impl Shape {
    /// What answers a roll-up, and the factories that [`Rollup::plan`] needs. `results` are the fields of the
    /// aggregates, whose rows have the columns `fact`.
    pub fn of_rollup(
        rollup: &Rollup,
        results: &[FieldRef],
        fact: &SchemaRef,
        yields: Yield,
    ) -> Result<(Self, Vec<Option<Factory>>)> {
        let key = |(key, data_type): (usize, &DataType)| {
            (Field::new(format!("key{key}"), data_type.clone(), true), Output::Key(key))
        };
        let (mut fields, mut outputs): (Vec<Field>, Vec<Output>) = rollup.key_types.iter().enumerate().map(key).unzip();
        let (input, properties, is_packed) =
            (DFSchema::try_from(Arc::clone(fact))?, ExecutionProps::new(), yields == Yield::States);
        let mut factories = Vec::new();
        for (at, (derived, result)) in rollup.aggregates.iter().zip(results).enumerate() {
            let Derived::Merge { stored, columns, call, .. } = derived else {
                factories.push(None);
                continue;
            };
            let (factory, ..) = compile_call(call, result.name(), &input, &properties)?;
            let states = factory()?.state()?;
            let types = Some(states.iter().map(|column| column.data_type().clone()).collect());
            let field = if is_packed {
                Field::new("", packed(states)?.data_type().clone(), false)
            } else {
                Field::clone(result)
            };
            fields.push(field.with_name(state_column(at)));
            outputs.push(Output::Aggregate(Finish {
                stored: *stored,
                columns: columns.clone(),
                factory: Arc::clone(&factory),
                types,
                is_packed,
            }));
            factories.push(Some(factory));
        }
        Ok((Self { schema: Arc::new(Schema::new(fields)), outputs, yields }, factories))
    }

    /// The shape of some of its columns, for a layout of only the aggregates that they need, and the first if `with_count`.
    /// Also gives those aggregates' positions.
    pub fn project(&self, columns: &[usize], with_count: bool) -> Result<(Self, Vec<usize>)> {
        let mut outputs = columns.iter().map(|column| self.outputs[*column].clone()).collect_vec();
        let mut finishes = outputs
            .iter_mut()
            .filter_map(|output| if let Output::Aggregate(finish) = output { Some(finish) } else { None })
            .collect_vec();
        let wanted =
            finishes.iter().map(|finish| finish.stored).chain(with_count.then_some(0)).sorted().dedup().collect_vec();
        finishes.iter_mut().for_each(|finish| finish.stored = wanted.partition_point(|other| *other < finish.stored));
        Ok((Self { schema: Arc::new(self.schema.project(columns)?), outputs, yields: self.yields }, wanted))
    }

    /// Turns batches of `layout` into batches of this shape.
    pub(super) fn finisher(
        &self,
        layout: &Layout,
    ) -> Result<impl FnMut(&RecordBatch) -> Result<RecordBatch> + Send + use<>> {
        let aggregator = |output: &Output| {
            if let Output::Aggregate(finish) = output { (finish.factory)().map(Some) } else { Ok(None) }
        };
        let aggregators: Vec<Option<Box<dyn Aggregator>>> = self.outputs.iter().map(aggregator).try_collect()?;
        let (shape, layout) = (self.clone(), layout.clone());
        Ok(move |states: &RecordBatch| {
            let column = |(output, aggregator, field): (&Output, &Option<Box<dyn Aggregator>>, &FieldRef)| {
                let values = match (output, aggregator) {
                    (Output::Aggregate(finish), Some(aggregator)) => finish.apply(
                        &states.columns()[layout.aggregates[finish.stored].columns.clone()],
                        aggregator.as_ref(),
                    )?,
                    _ => Arc::clone(states.column(output.key().unwrap_or_default())),
                };
                // A key may be in another zone. And physical and logical planning can disagree on a list item's name.
                Ok(if values.data_type() == field.data_type() { values } else { cast(&values, field.data_type())? })
            };
            let columns = itertools::izip!(&shape.outputs, &aggregators, shape.schema.fields())
                .map(column)
                .collect::<Result<_>>()?;
            Ok(batch_of(&shape.schema, columns, states.num_rows())?)
        })
    }
}

impl Finish {
    fn apply(&self, states: &[ArrayRef], aggregator: &dyn Aggregator) -> Result<ArrayRef> {
        let mut states = self.columns.clone().map_or(states, |columns| &states[columns]).to_vec();
        for (column, data_type) in states.iter_mut().zip(self.types.iter().flat_map(|types| types.iter())) {
            *column = retype(column, data_type)?;
        }
        Ok(if self.is_packed { packed(states)? } else { aggregator.finish(&states)? })
    }
}
