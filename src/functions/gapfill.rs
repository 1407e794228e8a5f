//! `time_bucket_gapfill`, `locf` and `interpolate`. They only mark places in a query, which the `gapfill` module then rewrites.

use arrow::datatypes::DataType;
use datafusion::common::{exec_err, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::time_bucket::TimeBucket;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GapFunction {
    Bucket,
    Locf,
    Interpolate,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct GapMarker {
    pub function: GapFunction,
    /// What `time_bucket_gapfill` groups by.
    pub time_bucket: ScalarUDF,
    signature: Signature,
}

impl GapMarker {
    pub(super) fn new(function: GapFunction, options: &ConfigOptions) -> Self {
        Self {
            function,
            time_bucket: TimeBucket::new(options).into(),
            signature: Signature::user_defined(Volatility::Stable),
        }
    }

    /// The marker that an expression calls, and its arguments.
    pub fn of(expr: &Expr) -> Option<(&Self, &[Expr])> {
        if let Expr::ScalarFunction(call) = expr { Some((call.func.inner().downcast_ref()?, &call.args)) } else { None }
    }
}

impl ScalarUDFImpl for GapMarker {
    fn name(&self) -> &str {
        match self.function {
            GapFunction::Bucket => "time_bucket_gapfill",
            GapFunction::Locf => "locf",
            GapFunction::Interpolate => "interpolate",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn with_updated_config(&self, options: &ConfigOptions) -> Option<ScalarUDF> {
        Some(Self::new(self.function, options).into())
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        match (self.function, types) {
            (GapFunction::Bucket, [_, _, rest @ ..]) if rest.len() <= 3 => {
                Ok([self.time_bucket.coerce_types(&types[..2])?, rest.to_vec()].concat())
            }
            (GapFunction::Bucket, _) => plan_err!("use time_bucket_gapfill(width, time [, zone] [, start, finish])"),
            (GapFunction::Locf, [_] | [_, DataType::Boolean]) => Ok(types.to_vec()),
            (GapFunction::Locf, _) => plan_err!(
                "use locf(value [, treat_null_as_missing => true]); for a value from before the range, widen the WHERE and give start"
            ),
            (GapFunction::Interpolate, [value]) if value.is_numeric() && !matches!(value, DataType::Decimal256(..)) => {
                Ok(types.to_vec())
            }
            (GapFunction::Interpolate, _) => plan_err!(
                "use interpolate(number); for values from outside the range, widen the WHERE and give start and finish"
            ),
        }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[usize::from(self.function == GapFunction::Bucket)].clone())
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        match self.function {
            GapFunction::Bucket => {
                exec_err!("time_bucket_gapfill must be one of the keys of a plain GROUP BY, by itself")
            }
            _ => exec_err!("{} must be in the select list of a query that groups by time_bucket_gapfill", self.name()),
        }
    }
}
