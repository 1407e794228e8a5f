//! `bit_and`, `bit_or`, `bit_xor`, `bool_and` and `bool_or`. State: the value.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, PrimitiveArray, downcast_integer_array};
use arrow::buffer::NullBuffer;
use arrow::compute;
use arrow::datatypes::DataType;
use datafusion::error::Result;

use super::{Aggregator, Rows};
use crate::arrays::{from_ordinals, ordinals};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    And,
    Or,
    Xor,
}

pub struct Bits {
    operation: Operation,
    data_type: DataType,
    /// Each group's bits, and whether it has had a value.
    slots: Vec<(i64, bool)>,
}

impl Bits {
    pub fn new(operation: Operation, data_type: &DataType) -> Self {
        Self { operation, data_type: data_type.clone(), slots: Vec::new() }
    }

    /// What turns an ordinal into the value's own bits, and back.
    fn sign_flip(&self) -> i64 {
        if self.data_type == DataType::UInt64 { i64::MIN } else { 0 }
    }

    /// The whole array as one value, by Arrow's vectorised kernels.
    fn reduced(&self, values: &ArrayRef) -> ArrayRef {
        fn single<T: arrow::array::ArrowPrimitiveType>(_: &PrimitiveArray<T>, value: Option<T::Native>) -> ArrayRef {
            Arc::new(PrimitiveArray::<T>::from_iter([value]))
        }
        downcast_integer_array!(
            values => single(values, match self.operation {
                Operation::And => compute::bit_and(values),
                Operation::Or => compute::bit_or(values),
                Operation::Xor => compute::bit_xor(values),
            }),
            _ => {
                let reduce = if self.operation == Operation::And { compute::bool_and } else { compute::bool_or };
                Arc::new(BooleanArray::from(vec![values.as_boolean_opt().and_then(reduce)]))
            }
        )
    }
}

impl Aggregator for Bits {
    fn resize(&mut self, groups: usize) {
        self.slots.resize(groups, (if self.operation == Operation::And { -1 } else { 0 }, false));
    }

    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        if rows.non_null(&arguments[0]).is_whole(&arguments[0]) {
            return self.merge(&[self.reduced(&arguments[0])], &Rows::ungrouped(1));
        }
        self.merge(arguments, rows)
    }

    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()> {
        let rows = rows.non_null(&states[0]);
        if rows.count() == 0 {
            return Ok(());
        }
        let (values, flip) = (ordinals(&states[0])?, self.sign_flip());
        let values: &[i64] = &values;
        match self.operation {
            Operation::And => rows.fold(&mut self.slots, |slot, row| *slot = (slot.0 & (values[row] ^ flip), true)),
            Operation::Or => rows.fold(&mut self.slots, |slot, row| *slot = (slot.0 | (values[row] ^ flip), true)),
            Operation::Xor => rows.fold(&mut self.slots, |slot, row| *slot = (slot.0 ^ values[row] ^ flip, true)),
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ArrayRef>> {
        let flip = self.sign_flip();
        let seen: NullBuffer = self.slots.iter().map(|slot| slot.1).collect();
        Ok(vec![from_ordinals(self.slots.iter().map(|slot| slot.0 ^ flip).collect(), Some(seen), &self.data_type)?])
    }

    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef> {
        Ok(Arc::clone(&states[0]))
    }

    fn size(&self) -> usize {
        size_of::<(i64, bool)>() * self.slots.capacity()
    }
}
