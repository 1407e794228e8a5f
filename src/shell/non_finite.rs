//! JSON has no NaN or infinity, and Arrow would print them as null. They become strings, as in PostgreSQL.

use runfold::arrow::array::{Array, ArrayRef, AsArray};
use runfold::arrow::compute::cast;
use runfold::arrow::datatypes::{DataType, FieldRef, Float64Type};
use runfold::arrow::error::ArrowError;
use runfold::arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder};

#[derive(Debug)]
pub struct NonFinite;

struct Floats(ArrayRef);

impl Encoder for Floats {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let text = match self.0.as_primitive::<Float64Type>().value(row) {
            finite if finite.is_finite() => format!("{finite:?}"),
            f64::INFINITY => "\"Infinity\"".into(),
            f64::NEG_INFINITY => "\"-Infinity\"".into(),
            _ => "\"NaN\"".into(),
        };
        out.extend(text.bytes());
    }
}

impl EncoderFactory for NonFinite {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let floats = array.data_type().is_floating().then(|| cast(array, &DataType::Float64)).transpose()?;
        let needed = floats
            .filter(|floats| floats.as_primitive::<Float64Type>().iter().flatten().any(|value| !value.is_finite()));
        Ok(needed.map(|floats| NullableEncoder::new(Box::new(Floats(floats)), array.nulls().cloned())))
    }
}
