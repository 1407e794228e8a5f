//! The common case of [`super::pick`]: a time and a value that both have ordinals.
//!
//! The two are packed into one integer whose maximum is the winning row, so a row costs no branch.
//! Rows with a NULL, and all states, go to the general aggregator, whose form the state has.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::DataType;
use datafusion::error::Result;

use super::{Aggregator, Removal, Rows};
use crate::arrays::{from_ordinals, ordinals};

const NO_ROW: i128 = i128::MIN;

pub struct PackedPick {
    general: Box<dyn Aggregator>,
    is_general_used: bool,
    /// The value's and the time's type, each with the mask that makes a greater ordinal win.
    columns: [(DataType, i64); 2],
    best: Vec<i128>,
}

impl PackedPick {
    /// Each column comes with whether its greatest wins.
    pub fn new(general: Box<dyn Aggregator>, value: (&DataType, bool), time: (&DataType, bool)) -> Self {
        let columns = [value, time].map(|(of, greatest)| (of.clone(), if greatest { 0 } else { -1 }));
        Self { general, is_general_used: false, columns, best: Vec::new() }
    }

    fn general(&mut self) -> &mut dyn Aggregator {
        self.is_general_used = true;
        self.general.resize(self.best.len());
        &mut *self.general
    }
}

impl Aggregator for PackedPick {
    fn resize(&mut self, groups: usize) {
        self.best.resize(groups, NO_ROW);
    }

    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        let (values, times) = (ordinals(&arguments[0])?, ordinals(&arguments[1])?);
        let (values, times, value_mask, time_mask): (&[i64], &[i64], _, _) =
            (&values, &times, self.columns[0].1 ^ i64::MIN, self.columns[1].1);
        let mut packable = NullBuffer::union(arguments[0].nulls(), arguments[1].nulls());
        // The least time could pack to `NO_ROW`.
        if times.contains(&(i64::MIN ^ time_mask)) {
            packable = Some(NullBuffer::new_null(times.len()));
        }
        let packable = packable.map(|mask| BooleanArray::new(mask.into_inner(), None));
        rows.passing(packable.as_ref()).fold(&mut self.best, |best, row| {
            *best =
                (*best).max(i128::from(times[row] ^ time_mask) << 64 | i128::from((values[row] ^ value_mask) as u64));
        });
        let Some(packable) = packable else { return Ok(()) };
        self.general().update(arguments, &rows.passing(Some(&arrow::compute::not(&packable)?)))
    }

    fn removal(&self) -> Removal {
        Removal::Select
    }

    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()> {
        self.general().merge(states, rows)
    }

    fn state(&mut self) -> Result<Vec<ArrayRef>> {
        let (groups, best): (Vec<usize>, Vec<i128>) =
            self.best.iter().copied().enumerate().filter(|(_, best)| *best != NO_ROW).unzip();
        if !groups.is_empty() {
            let [(value_type, value_mask), (time_type, time_mask)] = &self.columns;
            let values = from_ordinals(
                best.iter().map(|best| *best as i64 ^ value_mask ^ i64::MIN).collect(),
                None,
                value_type,
            )?;
            let times =
                from_ordinals(best.iter().map(|best| (best >> 64) as i64 ^ time_mask).collect(), None, time_type)?;
            let packed = vec![values, times, Arc::new(BooleanArray::new(BooleanBuffer::new_set(groups.len()), None))];
            if !self.is_general_used && groups.len() == self.best.len() {
                return Ok(packed);
            }
            self.general().merge(&packed, &Rows::grouped(&groups))?;
        }
        self.general().state()
    }

    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef> {
        self.general.finish(states)
    }

    fn size(&self) -> usize {
        size_of::<i128>() * self.best.capacity() + self.general.size()
    }
}
