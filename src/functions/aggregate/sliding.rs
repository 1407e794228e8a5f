//! Any aggregate over a moving window frame, by merging and never by subtracting.
//!
//! The frame is a queue made of two stacks. Rows enter one running aggregator. When a row must
//! leave, the rows so far become the states of their suffixes, and leaving is a pop. So each row
//! costs a constant amount, and a huge or non-finite value leaves no trace once it is out of the frame.

use std::collections::VecDeque;

use arrow::array::ArrayRef;
use datafusion::common::{ScalarValue, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::Accumulator;
use parking_lot::Mutex;

use super::call::Call;
use super::{Aggregator, Rows};

pub struct Sliding {
    call: Call,
    /// The older rows: each one's state together with the older rows after it, oldest on top.
    suffixes: Vec<Vec<ArrayRef>>,
    newer_rows: VecDeque<Vec<ArrayRef>>,
    newer: Mutex<Box<dyn Aggregator>>,
}

impl Sliding {
    pub fn new(call: Call) -> Result<Self> {
        Ok(Self { newer: Mutex::new(one_group(&call)?), call, suffixes: Vec::new(), newer_rows: VecDeque::new() })
    }
}

fn one_group(call: &Call) -> Result<Box<dyn Aggregator>> {
    let mut aggregator = call.aggregator()?;
    aggregator.resize(1);
    Ok(aggregator)
}

impl std::fmt::Debug for Sliding {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Sliding({})", self.call.name)
    }
}

impl Accumulator for Sliding {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.newer_rows
            .extend((0..values[0].len()).map(|row| values.iter().map(|column| column.slice(row, 1)).collect()));
        self.newer.get_mut().update(values, &Rows::ungrouped(values[0].len()))
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        if self.call.keeps_values() {
            // Suffix states would take quadratic space here, so start over on the rows that stay.
            self.newer_rows.drain(..values[0].len().min(self.newer_rows.len()));
            *self.newer.get_mut() = one_group(&self.call)?;
            return self.newer_rows.iter().try_for_each(|row| self.newer.get_mut().update(row, &Rows::ungrouped(1)));
        }
        for _ in 0..values[0].len() {
            if self.suffixes.is_empty() {
                let mut suffix = one_group(&self.call)?;
                while let Some(row) = self.newer_rows.pop_back() {
                    suffix.update(&row, &Rows::ungrouped(1))?;
                    self.suffixes.push(suffix.state()?);
                }
                *self.newer.get_mut() = one_group(&self.call)?;
            }
            self.suffixes.pop();
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let Some(older) = self.suffixes.last() else {
            return ScalarValue::try_from_array(&self.newer.get_mut().result()?, 0);
        };
        let mut frame = one_group(&self.call)?;
        frame.merge(older, &Rows::ungrouped(1))?;
        frame.merge(&self.newer.get_mut().state()?, &Rows::ungrouped(1))?;
        ScalarValue::try_from_array(&frame.result()?, 0)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        internal_err!("a window frame has no partial state")
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        internal_err!("a window frame has no partial state")
    }

    fn size(&self) -> usize {
        const BYTES_PER_ROW: usize = 512;
        size_of::<Self>() + self.newer.lock().size() + BYTES_PER_ROW * (self.suffixes.len() + self.newer_rows.len())
    }
}
