//! Stored states as an aggregate's input: which calls can share them, and the function that merges them.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StructArray};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, Signature, Volatility};

use super::accumulator::{Grouped, Ungrouped};
use super::bits::Operation;
use super::call::Kind;
use super::udaf::Builtin;
use super::{Aggregator, Factory, Rows};

/// What a built-in call's state is. Calls of one kind over the same input differ only in how they finish.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StateKind {
    Count,
    Total,
    DistinctValues,
    Values,
    Histogram,
    Moments {
        variables: usize,
    },
    /// It is the function's own.
    Other {
        ignores_repeats: bool,
    },
}

impl StateKind {
    /// How many leading arguments make the state, if functions share it.
    pub fn shared_arguments(self) -> Option<usize> {
        match self {
            Self::Count | Self::Other { .. } => None,
            Self::Moments { variables } => Some(variables),
            _ => Some(1),
        }
    }

    pub fn ignores_repeats(self) -> bool {
        matches!(self, Self::DistinctValues | Self::Other { ignores_repeats: true })
    }
}

/// `None` for a function that is not Runfold's, or whose result depends on the order of arrival.
pub fn state_kind(call: &AggregateFunction) -> Option<StateKind> {
    Some(match call.func.inner().downcast_ref::<Builtin>()?.kind {
        Kind::Pick(choice) if !choice.time_argument && call.params.order_by.is_empty() => return None,
        Kind::Min | Kind::Max | Kind::Pick(_) | Kind::ApproxDistinct | Kind::Bits(Operation::And | Operation::Or) => {
            StateKind::Other { ignores_repeats: true }
        }
        _ if call.params.distinct => StateKind::DistinctValues,
        Kind::Count => StateKind::Count,
        Kind::Sum | Kind::Avg => StateKind::Total,
        Kind::Percentile => StateKind::Values,
        Kind::ApproxPercentile => StateKind::Histogram,
        Kind::Moments(statistic) => StateKind::Moments { variables: if statistic.has_one_variable() { 1 } else { 2 } },
        Kind::Bits(_) => StateKind::Other { ignores_repeats: false },
    })
}

/// A state's columns as one struct, which is how states travel through joins and filters.
pub fn packed(states: Vec<ArrayRef>) -> Result<ArrayRef> {
    let fields =
        states.iter().enumerate().map(|(at, column)| Field::new(at.to_string(), column.data_type().clone(), true));
    Ok(Arc::new(StructArray::try_new(fields.collect(), states, None)?))
}

/// The aggregate that takes [`packed`] states of `factory`'s aggregators, and gives what `original` gives.
pub fn merge_function(original: &AggregateUDF, factory: &Factory) -> Result<AggregateUDF> {
    let mut aggregator = factory()?;
    aggregator.resize(1);
    let states = aggregator.state()?;
    let inner = Arc::clone(factory);
    Ok(AggregateUDF::from(MergeFunction {
        name: format!("{}_merge", original.name()),
        signature: Signature::any(1, Volatility::Immutable),
        factory: Arc::new(move || Ok(Box::new(Merging(inner()?)))),
        of_no_rows: ScalarValue::try_from_array(&aggregator.finish(&states)?, 0)?,
        is_nullable: original.is_nullable(),
        states: states.iter().map(|column| column.data_type().clone()).collect(),
    }))
}

struct Merging(Box<dyn Aggregator>);

impl Aggregator for Merging {
    fn resize(&mut self, groups: usize) {
        self.0.resize(groups);
    }

    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        self.0.merge(arguments[0].as_struct().columns(), rows)
    }

    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()> {
        self.0.merge(states, rows)
    }

    fn state(&mut self) -> Result<Vec<ArrayRef>> {
        self.0.state()
    }

    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef> {
        self.0.finish(states)
    }

    fn result(&mut self) -> Result<ArrayRef> {
        self.0.result()
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}

struct MergeFunction {
    name: String,
    signature: Signature,
    factory: Factory,
    of_no_rows: ScalarValue,
    is_nullable: bool,
    states: Vec<DataType>,
}

impl std::fmt::Debug for MergeFunction {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

impl PartialEq for MergeFunction {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.factory, &other.factory)
    }
}

impl Eq for MergeFunction {}

impl std::hash::Hash for MergeFunction {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.name.hash(hasher);
    }
}

impl AggregateUDFImpl for MergeFunction {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.of_no_rows.data_type())
    }

    fn is_nullable(&self) -> bool {
        self.is_nullable
    }

    fn default_value(&self, _: &DataType) -> Result<ScalarValue> {
        Ok(self.of_no_rows.clone())
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        Ok(self
            .states
            .iter()
            .enumerate()
            .map(|(at, of)| Field::new(format!("{}[{at}]", args.name), of.clone(), true).into())
            .collect())
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Ungrouped::new((self.factory)()?)))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Grouped::new(Arc::clone(&self.factory))?))
    }
}
