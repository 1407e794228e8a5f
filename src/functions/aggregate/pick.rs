//! `first`, `last` and their relatives: the value of the row that sorts first or last.
//!
//! State: the value, the row's ordering columns, and whether there was a row. Among rows that tie,
//! `first` takes the least value and `last` the greatest, and either prefers a value to NULL.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::error::Result;

use super::domain::{Domain, Encoded, Kept, Narrow, keep, kept_key, with_domain};
use super::packed_pick::PackedPick;
use super::{Aggregator, Removal, Rows};
use crate::arrays::has_ordinals;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Choice {
    pub last: bool,
    pub skip_null_values: bool,
    /// The time is the second argument, and rows where it is NULL don't count.
    pub time_argument: bool,
}

pub fn aggregator(choice: Choice, value: &DataType, order: &[(DataType, SortOptions)]) -> Result<Box<dyn Aggregator>> {
    let toward = |greatest| if greatest { Ordering::Greater } else { Ordering::Less };
    let general: Box<dyn Aggregator> = with_domain!(value, values => match order {
        [(time, options)] if has_ordinals(time) => {
            let null_time = Some(choice.last != options.nulls_first);
            Box::new(Pick::new(Narrow(time.clone()), values, choice, toward(choice.last != options.descending), null_time))
        }
        _ => Box::new(Pick::new(Encoded::new(order)?, values, choice, toward(choice.last), None)),
    });
    Ok(match order {
        [(time, options)] if has_ordinals(time) && has_ordinals(value) => {
            Box::new(PackedPick::new(general, (value, choice.last), (time, choice.last != options.descending)))
        }
        _ => general,
    })
}

struct Slot<T: Domain, V: Domain> {
    time: Kept<T>,
    value: Kept<V>,
    has_row: bool,
}

struct Pick<T: Domain, V: Domain> {
    times: T,
    values: V,
    choice: Choice,
    /// How a winning time compares with the one it replaces.
    winning: Ordering,
    /// Whether a NULL time beats the others; `None` if the keys encode their own NULLs.
    null_time_wins: Option<bool>,
    slots: Vec<Slot<T, V>>,
    heap_bytes: usize,
}

impl<T: Domain, V: Domain> Pick<T, V> {
    fn new(times: T, values: V, choice: Choice, winning: Ordering, null_time_wins: Option<bool>) -> Self {
        Self { times, values, choice, winning, null_time_wins, slots: Vec::new(), heap_bytes: 0 }
    }

    fn offer(&mut self, value: &ArrayRef, time: &[ArrayRef], rows: &Rows) -> Result<()> {
        let (values, times) = (self.values.read(std::slice::from_ref(value))?, self.times.read(time)?);
        let (value_nulls, time_nulls) = (value.logical_nulls(), self.null_time_wins.and(time[0].logical_nulls()));
        let (last, winning, null_time_wins) = (self.choice.last, self.winning, self.null_time_wins == Some(true));
        let (slots, heap_bytes) = (&mut self.slots[..], &mut self.heap_bytes);
        rows.for_each(|row, group| {
            let slot = &mut slots[group];
            let time = time_nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then(|| T::key(&times, row));
            let value = || value_nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then(|| V::key(&values, row));
            let wins = match (time, kept_key::<T>(&slot.time)) {
                (Some(new), Some(old)) if new != old => new.cmp(old) == winning,
                _ if !slot.has_row => true,
                (None, Some(_)) => null_time_wins,
                (Some(_), None) => !null_time_wins,
                _ => match (value(), kept_key::<V>(&slot.value)) {
                    (Some(new), Some(old)) => {
                        if last {
                            new > old
                        } else {
                            new < old
                        }
                    }
                    (new, _) => new.is_some(),
                },
            };
            if wins {
                keep::<T>(&mut slot.time, time, heap_bytes);
                keep::<V>(&mut slot.value, value(), heap_bytes);
                slot.has_row = true;
            }
        });
        Ok(())
    }
}

impl<T: Domain, V: Domain> Aggregator for Pick<T, V> {
    fn resize(&mut self, groups: usize) {
        self.slots.resize_with(groups, || Slot { time: None, value: None, has_row: false });
    }

    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        let mut rows = rows.clone();
        if self.choice.skip_null_values {
            rows = rows.non_null(&arguments[0]);
        }
        if self.choice.time_argument {
            rows = rows.non_null(&arguments[1]);
        }
        self.offer(&arguments[0], &arguments[1..], &rows)
    }

    fn removal(&self) -> Removal {
        Removal::Select
    }

    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()> {
        let flag = states.len() - 1;
        self.offer(&states[0], &states[1..flag], &rows.passing(Some(states[flag].as_boolean())))
    }

    fn state(&mut self) -> Result<Vec<ArrayRef>> {
        let mut columns = self.values.write(self.slots.iter().map(|slot| kept_key::<V>(&slot.value)))?;
        columns.extend(self.times.write(self.slots.iter().map(|slot| kept_key::<T>(&slot.time)))?);
        columns.push(Arc::new(BooleanArray::new(self.slots.iter().map(|slot| slot.has_row).collect(), None)));
        Ok(columns)
    }

    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef> {
        Ok(Arc::clone(&states[0]))
    }

    fn size(&self) -> usize {
        size_of::<Slot<T, V>>() * self.slots.capacity() + self.heap_bytes
    }
}
