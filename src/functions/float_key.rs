//! `float_key(x)`: a float as a grouping key, with one zero and one NaN.

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::internal_err;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use crate::arrays::canonical_floats;

/// Wraps a key that holds floats, unless it is wrapped already.
pub fn float_key(key: Expr) -> Expr {
    match &key {
        Expr::ScalarFunction(call) if call.func.inner().is::<FloatKey>() => key,
        _ => function().call(vec![key]),
    }
}

pub(super) fn function() -> ScalarUDF {
    FloatKey(Signature::any(1, Volatility::Immutable)).into()
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct FloatKey(Signature);

impl ScalarUDFImpl for FloatKey {
    fn name(&self) -> &str {
        "float_key"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        internal_err!("float_key defines return_field_from_args")
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        Ok(args.arg_fields[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(canonical_floats(&call.args[0].to_array(call.number_rows)?)?.into())
    }
}
