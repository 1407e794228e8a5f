//! Values of up to 64 bits as `i64` *ordinals*, which compare the way SQL compares the values.
//!
//! One implementation over ordinals then serves every narrow type. NaN is one value, above infinity.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, PrimitiveArray, make_array};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::*;
use arrow::error::ArrowError;
use half::f16;

use super::{retype, vectorised};

/// Whether [`ordinals`] takes this type.
pub fn has_ordinals(data_type: &DataType) -> bool {
    match data_type {
        DataType::Boolean => true,
        DataType::Interval(unit) => *unit == IntervalUnit::YearMonth,
        other => other.primitive_width().is_some_and(|bytes| bytes <= 8),
    }
}

/// The ordinal of a float.
#[inline]
pub fn float_ordinal(value: f64) -> i64 {
    flip_negative(if value.is_nan() { f64::NAN } else { value }.to_bits() as i64)
}

/// The inverse of [`float_ordinal`].
#[inline]
pub fn ordinal_float(ordinal: i64) -> f64 {
    f64::from_bits(flip_negative(ordinal) as u64)
}

#[inline]
fn flip_negative(bits: i64) -> i64 {
    bits ^ (((bits >> 63) as u64) >> 1) as i64
}

/// The ordinal of each value; arbitrary where it is NULL.
pub fn ordinals(array: &ArrayRef) -> Result<ScalarBuffer<i64>, ArrowError> {
    fn widen<T: ArrowPrimitiveType>(array: &ArrayRef, ordinal: impl Fn(T::Native) -> i64) -> ScalarBuffer<i64> {
        let (values, mut ordinals): (&[_], _) = (array.as_primitive::<T>().values(), Vec::with_capacity(array.len()));
        vectorised!(ordinals.extend(values.iter().map(|&value| ordinal(value))));
        ordinals.into()
    }
    Ok(match array.data_type() {
        DataType::Int64 => array.as_primitive::<Int64Type>().values().clone(),
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            array.as_primitive::<TimestampMicrosecondType>().values().clone()
        }
        DataType::Boolean => array.as_boolean().values().iter().map(i64::from).collect(),
        DataType::Int8 => widen::<Int8Type>(array, i64::from),
        DataType::Int16 => widen::<Int16Type>(array, i64::from),
        DataType::Int32 => widen::<Int32Type>(array, i64::from),
        DataType::UInt8 => widen::<UInt8Type>(array, i64::from),
        DataType::UInt16 => widen::<UInt16Type>(array, i64::from),
        DataType::UInt32 => widen::<UInt32Type>(array, i64::from),
        DataType::UInt64 => widen::<UInt64Type>(array, |value| value as i64 ^ i64::MIN),
        DataType::Float16 => widen::<Float16Type>(array, |value| float_ordinal(value.into())),
        DataType::Float32 => widen::<Float32Type>(array, |value| float_ordinal(value.into())),
        DataType::Float64 => widen::<Float64Type>(array, float_ordinal),
        other => ordinals(&retype(array, &underlying_integer(other))?)?,
    })
}

/// The inverse of [`ordinals`].
pub fn from_ordinals(
    values: Vec<i64>,
    nulls: Option<NullBuffer>,
    data_type: &DataType,
) -> Result<ArrayRef, ArrowError> {
    let ordinals = PrimitiveArray::<Int64Type>::new(values.into(), nulls);
    match data_type {
        DataType::Boolean => Ok(Arc::new(BooleanArray::from_unary(&ordinals, |value| value != 0))),
        DataType::UInt64 => Ok(Arc::new(ordinals.unary::<_, UInt64Type>(|value| (value ^ i64::MIN) as u64))),
        DataType::Timestamp(TimeUnit::Microsecond, zone) => {
            Ok(Arc::new(ordinals.reinterpret_cast::<TimestampMicrosecondType>().with_timezone_opt(zone.clone())))
        }
        DataType::Float64 => Ok(Arc::new(ordinals.unary::<_, Float64Type>(ordinal_float))),
        float if float.is_floating() => cast(&ordinals.unary::<_, Float64Type>(ordinal_float), float),
        integer if integer.is_integer() => cast(&ordinals, integer),
        other => retype(&cast(&ordinals, &underlying_integer(other))?, other),
    }
}

fn underlying_integer(data_type: &DataType) -> DataType {
    if data_type.primitive_width() == Some(4) { DataType::Int32 } else { DataType::Int64 }
}

/// Whether the type is, or contains, a float.
pub fn has_floats(data_type: &DataType) -> bool {
    super::has_leaf_type(data_type, DataType::is_floating)
}

/// Makes floats that SQL calls equal have equal bits: one zero and one NaN.
pub fn canonical_floats(array: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    macro_rules! canonical {
        ($arrow:ty, $nan:expr, $zero:expr) => {
            Arc::new(
                array
                    .as_primitive::<$arrow>()
                    .unary::<_, $arrow>(|value| if value.is_nan() { $nan } else { value + $zero }),
            )
        };
    }
    Ok(match array.data_type() {
        DataType::Float16 => canonical!(Float16Type, f16::NAN, f16::ZERO),
        DataType::Float32 => canonical!(Float32Type, f32::NAN, 0.0),
        DataType::Float64 => canonical!(Float64Type, f64::NAN, 0.0),
        nested if has_floats(nested) => {
            let data = array.to_data();
            let children =
                data.child_data().iter().map(|child| Ok(canonical_floats(&make_array(child.clone()))?.to_data()));
            let children = children.collect::<Result<_, ArrowError>>()?;
            make_array(data.into_builder().child_data(children).build()?)
        }
        _ => Arc::clone(array),
    })
}
