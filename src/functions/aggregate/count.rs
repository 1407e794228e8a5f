//! `count`. State: the count.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array};
use arrow::datatypes::Int64Type;
use datafusion::error::Result;

use super::{Aggregator, Removal, Rows};

#[derive(Default)]
pub struct Count(Vec<i64>);

impl Count {
    fn add(&mut self, step: i64, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        let rows = arguments.iter().fold(rows.clone(), |rows, argument| rows.non_null(argument));
        if rows.is_ungrouped() {
            self.0[0] += step * rows.count() as i64;
        } else {
            rows.fold(&mut self.0, |count, _| *count += step);
        }
        Ok(())
    }
}

impl Aggregator for Count {
    fn resize(&mut self, groups: usize) {
        self.0.resize(groups, 0);
    }

    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        self.add(1, arguments, rows)
    }

    fn removal(&self) -> Removal {
        Removal::Subtract
    }

    fn retract(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        self.add(-1, arguments, rows)
    }

    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()> {
        let counts: &[i64] = states[0].as_primitive::<Int64Type>().values();
        rows.fold(&mut self.0, |count, row| *count += counts[row]);
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ArrayRef>> {
        Ok(vec![Arc::new(Int64Array::from(self.0.clone()))])
    }

    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef> {
        Ok(Arc::clone(&states[0]))
    }

    fn size(&self) -> usize {
        size_of::<i64>() * self.0.capacity()
    }
}
