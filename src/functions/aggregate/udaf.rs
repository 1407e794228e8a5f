//! The built-in aggregates as DataFusion functions.
//!
//! Where DataFusion has a function of the same name, its signature and result type are kept.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::functions_aggregate::all_default_aggregate_functions;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, ColumnarValue, GroupsAccumulator, Signature, StatisticsArgs,
    Volatility,
};

use super::accumulator::{Grouped, Ungrouped};
use super::bits::Operation;
use super::call::{Call, Kind};
use super::moments::Statistic;
use super::pick::Choice;
use super::sliding::Sliding;
use super::sum;

const fn pick(last: bool, skip_null_values: bool, time_argument: bool) -> Kind {
    Kind::Pick(Choice { last, skip_null_values, time_argument })
}

/// Each function's name, the names it has beyond DataFusion's, and what it computes.
const FUNCTIONS: &[(&str, &[&str], Kind)] = &[
    ("count", &[], Kind::Count),
    ("sum", &[], Kind::Sum),
    ("avg", &[], Kind::Avg),
    ("min", &[], Kind::Min),
    ("max", &[], Kind::Max),
    ("first_value", &[], pick(false, false, false)),
    ("last_value", &[], pick(true, false, false)),
    ("first", &[], pick(false, false, true)),
    ("last", &[], pick(true, false, true)),
    ("last_not_null", &["last_not_null_value"], pick(true, true, true)),
    ("var", &["variance"], Kind::Moments(Statistic::VarSamp)),
    ("var_pop", &[], Kind::Moments(Statistic::VarPop)),
    ("stddev", &[], Kind::Moments(Statistic::StddevSamp)),
    ("stddev_pop", &[], Kind::Moments(Statistic::StddevPop)),
    ("covar_samp", &[], Kind::Moments(Statistic::CovarSamp)),
    ("covar_pop", &[], Kind::Moments(Statistic::CovarPop)),
    ("corr", &[], Kind::Moments(Statistic::Corr)),
    ("regr_slope", &[], Kind::Moments(Statistic::Slope)),
    ("regr_intercept", &[], Kind::Moments(Statistic::Intercept)),
    ("regr_count", &[], Kind::Moments(Statistic::Count)),
    ("regr_r2", &[], Kind::Moments(Statistic::R2)),
    ("regr_avgx", &[], Kind::Moments(Statistic::AvgX)),
    ("regr_avgy", &[], Kind::Moments(Statistic::AvgY)),
    ("regr_sxx", &[], Kind::Moments(Statistic::Sxx)),
    ("regr_syy", &[], Kind::Moments(Statistic::Syy)),
    ("regr_sxy", &[], Kind::Moments(Statistic::Sxy)),
    ("bool_and", &["every"], Kind::Bits(Operation::And)),
    ("bool_or", &[], Kind::Bits(Operation::Or)),
    ("bit_and", &[], Kind::Bits(Operation::And)),
    ("bit_or", &[], Kind::Bits(Operation::Or)),
    ("bit_xor", &[], Kind::Bits(Operation::Xor)),
    ("median", &[], Kind::Percentile),
    ("percentile_cont", &[], Kind::Percentile),
    ("approx_median", &[], Kind::ApproxPercentile),
    ("approx_percentile_cont", &[], Kind::ApproxPercentile),
    ("approx_distinct", &[], Kind::ApproxDistinct),
];

/// Every built-in aggregate.
pub fn all() -> Vec<AggregateUDF> {
    let stock_functions = all_default_aggregate_functions();
    let function = |&(name, more_names, kind): &(&'static str, &[&str], Kind)| {
        let stock = stock_functions.iter().find(|function| function.name() == name).cloned();
        let signature = match (&stock, kind) {
            (_, Kind::Sum | Kind::Avg) => Signature::user_defined(Volatility::Immutable),
            (Some(stock), _) => stock.signature().clone(),
            (None, _) => Signature::any(2, Volatility::Immutable),
        };
        let aliases = stock
            .iter()
            .flat_map(|stock| stock.aliases().to_vec())
            .chain(more_names.iter().map(ToString::to_string))
            .collect();
        Builtin { name, aliases, kind, signature, stock }.into()
    };
    FUNCTIONS.iter().map(function).collect()
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Builtin {
    name: &'static str,
    aliases: Vec<String>,
    pub(super) kind: Kind,
    signature: Signature,
    stock: Option<Arc<AggregateUDF>>,
}

impl Builtin {
    fn takes_order_by(&self) -> bool {
        matches!(self.kind, Kind::Pick(choice) if !choice.time_argument)
    }

    /// DataFusion's function, for `first_value` or `last_value` with no `ORDER BY`: any row will do.
    fn by_arrival(&self, order_columns: usize) -> Option<&dyn AggregateUDFImpl> {
        self.stock.as_ref().filter(|_| self.takes_order_by() && order_columns == 0).map(|stock| stock.inner().as_ref())
    }

    /// The call, as far as its types tell.
    fn typed_call(&self, name: &str, inputs: &[FieldRef], output: &Field, distinct: bool) -> Call {
        Call {
            kind: self.kind,
            name: name.into(),
            inputs: inputs.iter().map(|field| field.data_type().clone()).collect(),
            order: Vec::new(),
            output: output.data_type().clone(),
            distinct,
            ignore_nulls: false,
            fraction: 0.5,
        }
    }

    fn call(&self, args: &AccumulatorArgs) -> Result<Call> {
        let mut call = self.typed_call(args.name, args.expr_fields, &args.return_field, args.is_distinct);
        call.ignore_nulls = args.ignore_nulls;
        if self.takes_order_by() {
            call.order = args
                .order_bys
                .iter()
                .map(|sort| Ok((sort.expr.data_type(args.schema)?, sort.options)))
                .collect::<Result<_>>()?;
        }
        if let (Kind::Percentile | Kind::ApproxPercentile, Some(fraction)) = (self.kind, args.exprs.get(1)) {
            call.fraction = match fraction.evaluate(&RecordBatch::new_empty(Schema::empty().into())) {
                Ok(ColumnarValue::Scalar(ScalarValue::Float64(Some(fraction)))) if (0.0..=1.0).contains(&fraction) => {
                    fraction
                }
                _ => return plan_err!("the percentile in {} must be a constant from 0 to 1", self.name),
            };
            if args.order_bys.first().is_some_and(|sort| sort.options.descending) {
                call.fraction = 1.0 - call.fraction;
            }
        }
        Ok(call)
    }
}

impl AggregateUDFImpl for Builtin {
    fn name(&self) -> &str {
        self.name
    }

    fn aliases(&self) -> &[String] {
        &self.aliases
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        match (self.kind, types, &self.stock) {
            (Kind::Sum | Kind::Avg, [argument], _) => Ok(vec![sum::input_type(self.kind, argument)?]),
            (Kind::Min | Kind::Max, [_], Some(stock)) => stock.coerce_types(types),
            _ => plan_err!("{} takes one argument", self.name),
        }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        match (&self.stock, self.kind) {
            (_, Kind::Pick(_)) | (None, _) => Ok(types[0].clone()),
            (_, Kind::Bits(_)) if types[0].is_null() => Ok(DataType::Int64),
            (_, Kind::Percentile | Kind::ApproxPercentile) if types[0].is_null() => Ok(DataType::Float64),
            (Some(stock), _) => stock.return_type(types),
        }
    }

    fn is_nullable(&self) -> bool {
        self.kind != Kind::Count
    }

    fn default_value(&self, data_type: &DataType) -> Result<ScalarValue> {
        match self.kind {
            Kind::Count | Kind::ApproxDistinct | Kind::Moments(Statistic::Count) => ScalarValue::new_zero(data_type),
            _ => data_type.try_into(),
        }
    }

    fn value_from_stats(&self, args: &StatisticsArgs) -> Option<ScalarValue> {
        // Statistics leave out NaN, and a total in them may have wrapped.
        let trusted = matches!(self.kind, Kind::Count | Kind::Min | Kind::Max) && !args.return_type.is_floating();
        self.stock.as_ref().filter(|_| trusted)?.value_from_stats(args)
    }

    fn supports_null_handling_clause(&self) -> bool {
        matches!(self.kind, Kind::Pick(_))
    }

    fn supports_within_group_clause(&self) -> bool {
        self.stock.as_ref().is_some_and(|stock| stock.supports_within_group_clause())
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        // "Beneficial" gets the ordering columns passed in, without a sort.
        if self.takes_order_by() {
            AggregateOrderSensitivity::Beneficial
        } else {
            AggregateOrderSensitivity::Insensitive
        }
    }

    fn with_beneficial_ordering(self: Arc<Self>, _: bool) -> Result<Option<Arc<dyn AggregateUDFImpl>>> {
        Ok(Some(self))
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        if let Some(stock) = self.by_arrival(args.ordering_fields.len()) {
            return stock.state_fields(args);
        }
        let mut call = self.typed_call(args.name, args.input_fields, &args.return_field, args.is_distinct);
        call.order = args.ordering_fields.iter().map(|field| (field.data_type().clone(), Default::default())).collect();
        let columns = call.aggregator()?.state()?;
        Ok(columns
            .iter()
            .enumerate()
            .map(|(at, column)| Field::new(format!("{}[{at}]", args.name), column.data_type().clone(), true).into())
            .collect())
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        match self.by_arrival(args.order_bys.len()) {
            Some(stock) => stock.accumulator(args),
            None => Ok(Box::new(Ungrouped::new(self.call(&args)?.aggregator()?))),
        }
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        self.by_arrival(args.order_bys.len()).is_none()
    }

    fn create_groups_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Grouped::new(self.call(&args)?.into_factory())?))
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        match &self.stock {
            // Counts subtract exactly, which is cheaper than merging.
            Some(stock) if self.kind == Kind::Count || self.takes_order_by() => stock.create_sliding_accumulator(args),
            _ => Ok(Box::new(Sliding::new(self.call(&args)?)?)),
        }
    }
}
