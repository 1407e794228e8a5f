//! `DISTINCT` in front of any one-argument aggregate. State: the list of distinct values.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeListArray, UInt64Array, new_empty_array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{concat, take};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::error::Result;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use hashbrown::HashSet;

use super::call::Call;
use super::{Aggregator, Rows};
use crate::arrays::{canonical_floats, compact, has_ordinals, ordinals};

/// The (group, value) pairs met so far.
enum Seen {
    Narrow(HashSet<(usize, i64)>),
    Any(Box<dyn GroupValues>),
}

pub struct Distinct {
    /// The call without `DISTINCT`.
    plain: Call,
    /// Fed each value once, as it first appears.
    inner: Box<dyn Aggregator>,
    seen: Seen,
    values: Vec<ArrayRef>,
    value_bytes: usize,
    /// The group of each of `values`.
    owners: Vec<usize>,
    groups: usize,
}

impl Distinct {
    pub fn new(plain: Call) -> Result<Self> {
        let seen = if has_ordinals(&plain.inputs[0]) {
            Seen::Narrow(HashSet::new())
        } else {
            let pair =
                vec![Field::new("group", DataType::UInt64, false), Field::new("value", plain.inputs[0].clone(), true)];
            Seen::Any(new_group_values(Schema::new(pair).into(), &GroupOrdering::None)?)
        };
        Ok(Self {
            inner: plain.aggregator()?,
            plain,
            seen,
            values: Vec::new(),
            value_bytes: 0,
            owners: Vec::new(),
            groups: 0,
        })
    }

    /// The rows that hold a pair not met before, and their groups.
    fn first_sightings(&mut self, values: &ArrayRef, rows: &Rows) -> Result<(Vec<u64>, Vec<usize>)> {
        let mut fresh: (Vec<u64>, Vec<usize>) = Default::default();
        match &mut self.seen {
            Seen::Narrow(seen) => {
                let values = ordinals(values)?;
                rows.for_each(|row, group| {
                    if seen.insert((group, values[row])) {
                        fresh.extend([(row as u64, group)]);
                    }
                });
            }
            Seen::Any(seen) => {
                let (mut kept, mut groups, mut ids) = (Vec::new(), Vec::new(), Vec::new());
                rows.for_each(|row, group| {
                    kept.push(row as u64);
                    groups.push(group as u64);
                });
                let (kept, groups, known) = (UInt64Array::from(kept), UInt64Array::from(groups), seen.len());
                seen.intern(&[Arc::new(groups.clone()), take(values, &kept, None)?], &mut ids)?;
                let mut taken = vec![false; seen.len() - known];
                for (at, id) in ids.into_iter().enumerate() {
                    if id >= known && !std::mem::replace(&mut taken[id - known], true) {
                        fresh.extend([(kept.value(at), groups.value(at) as usize)]);
                    }
                }
            }
        }
        Ok(fresh)
    }
}

/// The values of the lists that `rows` keeps, with the group of each.
pub fn flatten(lists: &ArrayRef, rows: &Rows) -> Result<(ArrayRef, Vec<usize>)> {
    let lists = lists.as_list::<i64>();
    let (offsets, mut items, mut groups) = (lists.value_offsets(), Vec::new(), Vec::new());
    rows.for_each(|row, group| {
        items.extend(offsets[row] as u64..offsets[row + 1] as u64);
        groups.resize(items.len(), group);
    });
    Ok((take(lists.values(), &UInt64Array::from(items), None)?, groups))
}

/// One list per length, over `values` in order.
pub fn lists_of(values: ArrayRef, lengths: impl IntoIterator<Item = usize>) -> Result<ArrayRef> {
    let item = Field::new_list_field(values.data_type().clone(), true);
    Ok(Arc::new(LargeListArray::try_new(item.into(), OffsetBuffer::from_lengths(lengths), values, None)?))
}

impl Aggregator for Distinct {
    fn resize(&mut self, groups: usize) {
        self.groups = groups;
        self.inner.resize(groups);
    }

    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        let values = canonical_floats(&arguments[0])?;
        let (fresh, groups) = self.first_sightings(&values, &rows.non_null(&values))?;
        if fresh.is_empty() {
            return Ok(());
        }
        let mut values = take(&values, &UInt64Array::from(fresh), None)?;
        if !values.data_type().is_primitive() {
            values = compact(&values)?;
        }
        self.inner.update(std::slice::from_ref(&values), &Rows::grouped(&groups))?;
        self.value_bytes += values.get_array_memory_size();
        self.values.push(values);
        self.owners.extend(groups);
        Ok(())
    }

    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()> {
        let (values, groups) = flatten(&states[0], rows)?;
        self.update(&[values], &Rows::grouped(&groups))
    }

    fn state(&mut self) -> Result<Vec<ArrayRef>> {
        let mut lengths = vec![0; self.groups];
        self.owners.iter().for_each(|&group| lengths[group] += 1);
        let mut next: Vec<usize> =
            lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))).collect();
        let mut by_group = vec![0; self.owners.len()];
        for (value, &group) in self.owners.iter().enumerate() {
            by_group[next[group]] = value as u64;
            next[group] += 1;
        }
        let values = match self.values.is_empty() {
            true => new_empty_array(&self.plain.inputs[0]),
            false => take(
                &concat(&self.values.iter().map(AsRef::as_ref).collect::<Vec<_>>())?,
                &UInt64Array::from(by_group),
                None,
            )?,
        };
        Ok(vec![lists_of(values, lengths)?])
    }

    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef> {
        let each_its_own: Vec<usize> = (0..states[0].len()).collect();
        let (values, groups) = flatten(&states[0], &Rows::grouped(&each_its_own))?;
        let mut inner = self.plain.aggregator()?;
        inner.resize(each_its_own.len());
        inner.update(&[values], &Rows::grouped(&groups))?;
        inner.result()
    }

    fn result(&mut self) -> Result<ArrayRef> {
        self.inner.result()
    }

    fn size(&self) -> usize {
        let seen = match &self.seen {
            Seen::Narrow(seen) => seen.allocation_size(),
            Seen::Any(seen) => seen.size(),
        };
        seen + self.value_bytes + size_of::<usize>() * self.owners.capacity() + self.inner.size()
    }
}
