//! One call of a built-in aggregate, and the choice of aggregator for it.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::common::not_impl_err;
use datafusion::error::Result;

use super::bits::{Bits, Operation};
use super::count::Count;
use super::distinct::Distinct;
use super::histogram::Histogram;
use super::hyperloglog::HyperLogLog;
use super::moments::Statistic;
use super::pick::Choice;
use super::{Aggregator, Factory, extreme, moments, percentile, pick, sum};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Count,
    Sum,
    Avg,
    Min,
    Max,
    Pick(Choice),
    Moments(Statistic),
    Bits(Operation),
    Percentile,
    ApproxPercentile,
    ApproxDistinct,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub kind: Kind,
    /// As the user would recognise it, for errors.
    pub name: Arc<str>,
    pub inputs: Vec<DataType>,
    pub order: Vec<(DataType, SortOptions)>,
    pub output: DataType,
    pub distinct: bool,
    pub ignore_nulls: bool,
    /// Which percentile, from 0 to 1.
    pub fraction: f64,
}

impl Call {
    pub fn into_factory(self) -> Factory {
        Arc::new(move || self.aggregator())
    }

    /// Whether the state grows with the number of rows.
    pub fn keeps_values(&self) -> bool {
        self.distinct || self.kind == Kind::Percentile
    }

    pub fn aggregator(&self) -> Result<Box<dyn Aggregator>> {
        if self.distinct && self.needs_distinct()? {
            return Ok(Box::new(Distinct::new(Self { distinct: false, ..self.clone() })?));
        }
        Ok(match self.kind {
            Kind::Count => Box::new(Count::default()),
            Kind::Sum | Kind::Avg => sum::aggregator(self)?,
            Kind::Min => extreme::aggregator::<false>(&self.output)?,
            Kind::Max => extreme::aggregator::<true>(&self.output)?,
            Kind::Pick(choice) => {
                let choice = Choice { skip_null_values: choice.skip_null_values || self.ignore_nulls, ..choice };
                let by_argument = self.inputs.get(1).map(|time| [(time.clone(), SortOptions::default())]);
                pick::aggregator(choice, &self.inputs[0], by_argument.as_ref().map_or(&self.order, |time| time))?
            }
            Kind::Moments(statistic) => moments::aggregator(statistic),
            Kind::Bits(operation) => {
                Box::new(Bits::new(operation, if self.output.is_null() { &DataType::Int64 } else { &self.output }))
            }
            Kind::Percentile => percentile::aggregator(&self.output, self.fraction),
            Kind::ApproxPercentile => Box::new(Histogram::new(&self.output, self.fraction)),
            Kind::ApproxDistinct => Box::new(HyperLogLog::default()),
        })
    }

    /// Whether repeated values change this function's result.
    fn needs_distinct(&self) -> Result<bool> {
        match self.kind {
            Kind::Min
            | Kind::Max
            | Kind::Pick(_)
            | Kind::ApproxDistinct
            | Kind::Bits(Operation::And | Operation::Or) => Ok(false),
            Kind::Count | Kind::Moments(_) if self.inputs.len() > 1 => {
                not_impl_err!("{}: DISTINCT takes one argument", self.name)
            }
            _ => Ok(true),
        }
    }
}
