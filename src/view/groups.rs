//! Numbering the groups of rows.
//!
//! Past a first small batch in key order, DataFusion's hash table says which keys are equal. Before it stands a memo:
//! each key column's values get small codes, and a row's codes together index an array of the groups
//! already met. Only rows that the memo does not know are hashed and compared.

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array, new_empty_array};
use arrow::compute::take_arrays;
use arrow::datatypes::{DataType, Decimal128Type, FieldRef, Fields, Schema};
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use hashbrown::HashMap;
use itertools::Itertools;

use super::ascending::group_ascending;
use crate::arrays::{Numbering, has_ordinals, ordinals, retype, vectorised};
use crate::error::Result;

/// A smaller batch does not pay for a memo.
const MIN_ROWS: usize = 512;
/// The memo has at most this many slots for each group, and for each row of the batch.
const SPARSENESS: usize = 8;
/// It may always have this many, which lets a segment code its few, scattered values by distance.
const FREE_SLOTS: usize = 1 << 16;
/// Beyond this many, looking a value's code up is as slow as looking its group up.
const MAX_HASHED_VALUES: usize = 1 << 15;
const UNKNOWN: u32 = u32::MAX;
const NULL_CODE: u32 = 0;

enum Known {
    Nothing,
    /// The keys of the only batch so far.
    Ascending(Vec<ArrayRef>),
    Hashed(Box<dyn GroupValues>),
}

pub struct Groups {
    keys: Fields,
    known: Known,
    memo: Option<Memo>,
    /// A memo that overflowed is tried again once there are this many groups.
    retry_at: usize,
    of_rows: Vec<usize>,
}

impl Groups {
    pub fn new(keys: &[FieldRef]) -> Self {
        let has_codes = |key: &FieldRef| {
            has_ordinals(key.data_type()) || matches!(key.data_type(), DataType::Utf8View | DataType::Decimal128(..))
        };
        Self {
            keys: keys.into(),
            known: Known::Nothing,
            memo: None,
            retry_at: if keys.iter().all(has_codes) { 0 } else { usize::MAX },
            of_rows: Vec::new(),
        }
    }

    pub fn count(&self) -> usize {
        match &self.known {
            Known::Nothing => 0,
            Known::Ascending(keys) => keys[0].len(),
            Known::Hashed(values) => values.len(),
        }
    }

    pub fn size(&self) -> usize {
        match &self.known {
            Known::Hashed(values) => values.size() + self.memo.as_ref().map_or(0, Memo::size),
            _ => self.count() * self.keys.len() * size_of::<i64>(),
        }
    }

    /// Whether the groups are known to be numbered in the order of their keys.
    pub fn are_sorted(&self) -> bool {
        matches!(self.known, Known::Ascending(_))
    }

    /// Each group's key.
    pub fn into_keys(self) -> Result<Vec<ArrayRef>> {
        Ok(match self.known {
            Known::Nothing => self.keys.iter().map(|key| new_empty_array(key.data_type())).collect(),
            Known::Ascending(keys) => {
                keys.iter().zip(&self.keys).map(|(values, key)| retype(values, key.data_type())).try_collect()?
            }
            Known::Hashed(mut values) => values.emit(EmitTo::All)?,
        })
    }

    /// The group of each row that was last assigned.
    pub fn of_rows(&self) -> &[usize] {
        &self.of_rows
    }

    /// A new table, with the groups that were found without one.
    fn hash_table(&self) -> Result<Box<dyn GroupValues>> {
        let mut values = new_group_values(Schema::new(self.keys.clone()).into(), &GroupOrdering::None)?;
        let Known::Ascending(keys) = &self.known else { return Ok(values) };
        // One at a time, since the table need not number a batch's new keys in their order.
        for group in 0..self.count() {
            values.intern(&keys.iter().map(|key| key.slice(group, 1)).collect_vec(), &mut Vec::new())?;
        }
        Ok(values)
    }

    /// Finds each row's group, and numbers the new ones.
    pub fn assign(&mut self, keys: &[ArrayRef]) -> Result<()> {
        let (rows, groups) = (keys[0].len(), self.count());
        if matches!(self.known, Known::Nothing)
            && rows < MIN_ROWS
            && let Some(distinct) = group_ascending(keys, &mut self.of_rows)?
        {
            self.known = Known::Ascending(distinct);
            return Ok(());
        }
        let Known::Hashed(values) = &mut self.known else {
            self.known = Known::Hashed(self.hash_table()?);
            return self.assign(keys);
        };
        if rows >= MIN_ROWS && groups >= self.retry_at {
            let memo = self.memo.get_or_insert_with(|| Memo::new(keys.len()));
            let limit = (SPARSENESS * (groups + rows)).max(FREE_SLOTS).clamp(memo.groups.len(), UNKNOWN as usize / 4);
            if let Some(slots) = memo.slots_of(keys, limit)? {
                self.of_rows.clear();
                self.of_rows.extend(slots.iter().map(|slot| memo.groups[*slot as usize] as usize));
                if self.of_rows.iter().fold(false, |any, group| any | (*group == UNKNOWN as usize)) {
                    let unknown = (0..rows as u32).filter(|row| self.of_rows[*row as usize] == UNKNOWN as usize);
                    let (unknown, mut found) = (UInt32Array::from_iter_values(unknown), Vec::new());
                    values.intern(&take_arrays(keys, &unknown, None)?, &mut found)?;
                    for (&row, group) in unknown.values().iter().zip(found) {
                        self.of_rows[row as usize] = group;
                        memo.groups[slots[row as usize] as usize] = u32::try_from(group).unwrap_or(UNKNOWN);
                    }
                }
                return Ok(());
            }
            (self.memo, self.retry_at) = (None, 4 * (groups + rows));
        }
        Ok(values.intern(keys, &mut self.of_rows)?)
    }
}

struct Memo {
    coders: Vec<Coder>,
    /// What each coder's codes meant when `groups` was last emptied.
    ranges: Vec<CodeRange>,
    groups: Vec<u32>,
}

impl Memo {
    fn new(columns: usize) -> Self {
        Self { coders: (0..columns).map(|_| Coder::default()).collect(), ranges: Vec::new(), groups: Vec::new() }
    }

    fn size(&self) -> usize {
        size_of_val(&self.groups[..]) + self.coders.iter().map(Coder::size).sum::<usize>()
    }

    /// Where `groups` has each row's group. `None` if that takes more than `limit` slots.
    fn slots_of(&mut self, keys: &[ArrayRef], limit: usize) -> Result<Option<Vec<u32>>> {
        let (mut slots, mut count) = (Vec::new(), 1usize);
        // The first key is often the time, so its slots are kept together.
        for (coder, key) in self.coders.iter_mut().zip(keys) {
            let codes = coder.codes(key, limit)?;
            let size = coder.range.size;
            count = count.saturating_mul(size);
            // Alone, a long value is as slow to code as to group.
            if count > limit || coder.hashed() > MAX_HASHED_VALUES || (keys.len() == 1 && coder.long.len() > MIN_ROWS) {
                return Ok(None);
            }
            if slots.is_empty() {
                slots = codes;
            } else {
                slots.iter_mut().zip(codes).for_each(|(slot, code)| *slot = *slot * size as u32 + code);
            }
        }
        let ranges: Vec<_> = self.coders.iter().map(|coder| coder.range).collect();
        if ranges != self.ranges {
            // A first key that only gained codes leaves every slot where it was.
            let is_extended = self.ranges.first().is_some_and(|first| first.base.is_none() && ranges[0].base.is_none());
            if !(is_extended && ranges[1..] == self.ranges[1..]) {
                self.groups.clear();
            }
            self.groups.resize(count, UNKNOWN);
            self.ranges = ranges;
        }
        Ok(Some(slots))
    }
}

/// Codes are under `size`. With a `base`, a value's code is how far it is above that; without, it is looked up.
#[derive(Clone, Copy, Default, PartialEq)]
struct CodeRange {
    base: Option<i64>,
    size: usize,
}

/// Gives a column's values codes. Different values never share one.
#[derive(Default)]
struct Coder {
    range: CodeRange,
    /// Of the values so far, while they are coded by distance.
    ends: Option<(i64, i64)>,
    short: Numbering<u128>,
    long: HashMap<String, u32>,
    long_bytes: usize,
}

impl Coder {
    fn hashed(&self) -> usize {
        self.short.len() + self.long.len()
    }

    fn size(&self) -> usize {
        self.short.size() + self.long.allocation_size() + self.long_bytes
    }

    fn codes(&mut self, column: &ArrayRef, limit: usize) -> Result<Vec<u32>> {
        let mut codes = match column.data_type() {
            DataType::Utf8View => {
                let text = column.as_string_view();
                // A short value is all in its view.
                let long = |row: usize, view: u128| (view as u32 > 12 && text.is_valid(row)).then(|| text.value(row));
                self.looked_up(text.views().iter().copied(), long)
            }
            DataType::Decimal128(..) => self.looked_up(
                column.as_primitive::<Decimal128Type>().values().iter().map(|value| *value as u128),
                |_, _| None,
            ),
            _ => {
                let values = ordinals(column)?;
                match self.base_for(&values, limit) {
                    Some(base) => values.iter().map(|value| value.wrapping_sub(base) as u32).collect(),
                    None => self.looked_up(values.iter().map(|value| *value as u128), |_, _| None),
                }
            }
        };
        if let Some(nulls) = column.nulls().filter(|nulls| nulls.null_count() > 0) {
            (!nulls.inner()).set_indices().for_each(|row| codes[row] = NULL_CODE);
        }
        Ok(codes)
    }

    /// A base below all values so far, if they are close enough together.
    fn base_for(&mut self, values: &[i64], limit: usize) -> Option<i64> {
        if self.hashed() > 0 {
            return None;
        }
        if let CodeRange { base: Some(base), size } = self.range {
            // A distance outside 1..size makes one of these negative, and this needs no comparisons.
            let outside = |distance: i64| distance.wrapping_sub(1) | (size as i64 - 1).wrapping_sub(distance);
            let any = vectorised!({
                let mut any = 0;
                for value in values {
                    any |= outside(value.wrapping_sub(base));
                }
                any
            });
            if any >= 0 {
                return Some(base);
            }
        }
        let widen = |(least, greatest): (i64, i64), value: &i64| (least.min(*value), greatest.max(*value));
        let (least, greatest) = values.iter().fold(self.ends.unwrap_or((i64::MAX, i64::MIN)), widen);
        let span = usize::try_from(greatest.abs_diff(least)).ok().filter(|span| *span < limit / 2)?;
        // Room on both sides, since a new base empties the memo.
        let room = span / 8 + 1;
        self.ends = Some((least, greatest));
        self.range = CodeRange { base: Some(least.wrapping_sub(room as i64)), size: span + 2 * room };
        self.range.base
    }

    /// Rows with equal `bits` have equal values. For some, `long` gives the value, which is then what identifies it.
    fn looked_up<'a>(
        &mut self,
        bits: impl ExactSizeIterator<Item = u128>,
        long: impl Fn(usize, u128) -> Option<&'a str>,
    ) -> Vec<u32> {
        let (mut codes, mut count) = (vec![0; bits.len()], self.hashed() as u32);
        let mut next = || {
            count += 1;
            count
        };
        let mut previous = None;
        for (row, (code, bits)) in codes.iter_mut().zip(bits).enumerate() {
            *code = match long(row, bits) {
                None => match previous {
                    Some((same, code)) if same == bits => code,
                    _ => previous.insert((bits, self.short.number(bits, &mut next))).1,
                },
                Some(text) => *self.long.entry_ref(text).or_insert_with(|| {
                    self.long_bytes += text.len();
                    next()
                }),
            };
        }
        self.range = CodeRange { base: None, size: (self.hashed() + 1).next_power_of_two() };
        codes
    }
}
