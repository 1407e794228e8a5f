//! Which group each row of a batch belongs to, and the loops over them.

use arrow::array::{Array, BooleanArray};
use arrow::buffer::{BooleanBuffer, NullBuffer};

/// The rows of one batch that an aggregate should see, with their groups.
#[derive(Clone)]
pub struct Rows<'a> {
    len: usize,
    /// `None` puts every row in group 0.
    groups: Option<&'a [usize]>,
    kept: Option<NullBuffer>,
}

impl<'a> Rows<'a> {
    /// Row `i` is in group `groups[i]`.
    pub fn grouped(groups: &'a [usize]) -> Self {
        Self { len: groups.len(), groups: Some(groups), kept: None }
    }

    /// Every row is in group 0.
    pub fn ungrouped(len: usize) -> Self {
        Self { len, groups: None, kept: None }
    }

    /// Only the rows where `filter` is true.
    pub fn passing(&self, filter: Option<&BooleanArray>) -> Self {
        match filter {
            Some(filter) => self.within(Some(&NullBuffer::new(filter.values().clone()))).within(filter.nulls()),
            None => self.clone(),
        }
    }

    /// Only the rows whose group is among `chosen`, which has a flag for each group.
    pub fn of_groups(&self, chosen: &BooleanBuffer) -> Self {
        let is_chosen = |row: usize| chosen.value(self.groups.map_or(0, |groups| groups[row]));
        self.within(Some(&NullBuffer::new(BooleanBuffer::collect_bool(self.len, is_chosen))))
    }

    /// Only the rows where `array` is not NULL.
    pub(super) fn non_null(&self, array: &dyn Array) -> Self {
        self.within(array.logical_nulls().as_ref())
    }

    fn within(&self, mask: Option<&NullBuffer>) -> Self {
        Self { kept: NullBuffer::union(self.kept.as_ref(), mask.filter(|mask| mask.null_count() > 0)), ..*self }
    }

    pub(super) fn is_ungrouped(&self) -> bool {
        self.groups.is_none()
    }

    /// Whether group 0 takes exactly the non-NULL values of `array`, so that a whole-array kernel fits.
    pub(super) fn is_whole(&self, array: &dyn Array) -> bool {
        self.is_ungrouped() && self.count() + array.logical_null_count() == self.len
    }

    /// How many rows are kept.
    pub(super) fn count(&self) -> usize {
        self.len - self.kept.as_ref().map_or(0, NullBuffer::null_count)
    }

    /// Every row's group, and the rows that are kept, as DataFusion's accumulators take them.
    pub(super) fn spelled_out(&self) -> (std::borrow::Cow<'a, [usize]>, Option<BooleanArray>) {
        let groups = self.groups.map_or_else(|| vec![0; self.len].into(), Into::into);
        (groups, self.kept.as_ref().map(|kept| BooleanArray::new(kept.inner().clone(), None)))
    }

    /// Calls `visit(row, group)` for each kept row.
    #[inline]
    pub(super) fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        match (self.groups, &self.kept) {
            (Some(groups), None) => groups.iter().enumerate().for_each(|(row, &group)| visit(row, group)),
            (Some(groups), Some(kept)) => kept.valid_indices().for_each(|row| visit(row, groups[row])),
            (None, None) => (0..self.len).for_each(|row| visit(row, 0)),
            (None, Some(kept)) => kept.valid_indices().for_each(|row| visit(row, 0)),
        }
    }

    /// Folds each kept row into its group's slot.
    #[inline]
    pub(super) fn fold<S: Copy>(&self, slots: &mut [S], mut step: impl FnMut(&mut S, usize)) {
        if self.is_ungrouped() {
            // A local copy stays in registers.
            let mut slot = slots[0];
            self.for_each(|row, _| step(&mut slot, row));
            slots[0] = slot;
        } else {
            self.for_each(|row, group| step(&mut slots[group], row));
        }
    }
}
