//! Working out groups' states after rows are removed, where their states alone can tell.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::Int64Type;

use super::Layout;
use super::merge::StateColumns;
use crate::arrays::{KeySet, comparator};
use crate::error::Result;
use crate::functions::aggregate::{Aggregator, Removal, Rows};

/// What one change did to some groups. Each is a batch of states, unique by key.
pub struct GroupChange<'a> {
    /// Of the removed rows, retracted. The others have no group that this lacks.
    pub removed: &'a RecordBatch,
    pub keys: &'a KeySet,
    pub before: &'a RecordBatch,
    pub added: &'a RecordBatch,
    /// Whether some of the removed rows are among the added ones.
    pub removes_added_rows: bool,
}

/// A batch of states, with the group that each row belongs to.
struct Placed<'a>(&'a RecordBatch, Vec<usize>);

impl StateColumns {
    /// For `count` groups, the merge of each source's states for the groups that its mask chooses.
    fn merged(&self, count: usize, sources: &[(&Placed, &BooleanBuffer)]) -> Result<Box<dyn Aggregator>> {
        let mut aggregator = (self.factory)()?;
        aggregator.resize(count);
        for (Placed(states, groups), chosen) in sources.iter().filter(|(source, _)| !source.1.is_empty()) {
            aggregator.merge(&states.columns()[self.columns.clone()], &Rows::grouped(groups).of_groups(chosen))?;
        }
        Ok(aggregator)
    }
}

fn equal(left: &[ArrayRef], right: &[ArrayRef]) -> Result<BooleanBuffer> {
    let compare = comparator(left, right)?;
    Ok(BooleanBuffer::collect_bool(left[0].len(), |group| compare(group, group).is_eq()))
}

impl Layout {
    /// The groups' new states, as rows that replace; and the keys of those that must be recomputed instead.
    pub fn revise(&self, change: &GroupChange) -> Result<(RecordBatch, RecordBatch)> {
        let count = change.removed.num_rows();
        let place = |states| -> Result<Placed> {
            let groups = change.keys.find(self.key_columns(states), states.num_rows())?;
            Ok(Placed(states, groups.into_iter().flatten().map(|group| group as usize).collect()))
        };
        let (before, added, removed) =
            (place(change.before)?, place(change.added)?, Placed(change.removed, (0..count).collect()));
        let (all, none) = (BooleanBuffer::new_set(count), BooleanBuffer::new_unset(count));
        let has_no_rows = |sources: &[(&Placed, &BooleanBuffer)]| -> Result<BooleanBuffer> {
            let counts = self.aggregates[0].merged(count, sources)?.state()?;
            Ok(counts[0].as_primitive::<Int64Type>().values().iter().map(|rows| *rows == 0).collect())
        };
        // A group that keeps none of its old rows is just its new ones.
        let (keeps_rows, apart, mut doubtful) = match change.removes_added_rows {
            false => (!&has_no_rows(&[(&before, &all), (&removed, &all)])?, &all, none.clone()),
            true => (all.clone(), &none, has_no_rows(&[(&before, &all), (&added, &all), (&removed, &all)])?),
        };
        let mut columns = self.key_columns(change.removed).to_vec();
        for aggregate in &self.aggregates {
            let state_of = |sources: &[(&Placed, &BooleanBuffer)]| -> Result<Vec<ArrayRef>> {
                Ok(aggregate.merged(count, sources)?.state()?)
            };
            let gone = &change.removed.columns()[aggregate.columns.clone()];
            let (states, is_sound) = match (aggregate.factory)()?.removal() {
                Removal::Subtract => {
                    let mut total =
                        aggregate.merged(count, &[(&before, &keeps_rows), (&added, &all), (&removed, &keeps_rows)])?;
                    (total.state()?, BooleanBuffer::collect_bool(count, |group| !total.has_drifted(group)))
                }
                Removal::Select => {
                    let best = state_of(&[(&before, &keeps_rows), (&added, &all)])?;
                    let is_added = &equal(&best, &state_of(&[(&added, &all)])?)? & apart;
                    let is_sound = &(&is_added | &!&equal(&best, gone)?) | &equal(gone, &state_of(&[])?)?;
                    (best, is_sound)
                }
                Removal::Recompute => {
                    // An update of other columns puts back what it took out.
                    let is_unchanged = &(&equal(gone, &state_of(&[(&added, &all)])?)? & apart) & &keeps_rows;
                    (
                        state_of(&[(&before, &keeps_rows), (&added, &!&is_unchanged)])?,
                        &is_unchanged | &equal(gone, &state_of(&[])?)?,
                    )
                }
            };
            doubtful = &doubtful | &(&keeps_rows & &!&is_sound);
            columns.extend(states);
        }
        let revised = RecordBatch::try_new(Arc::clone(&self.schema), columns)?;
        let sound = filter_record_batch(&revised, &(!&doubtful).into())?;
        Ok((self.marked(&sound, None)?, filter_record_batch(&self.keys_of(change.removed)?, &doubtful.into())?))
    }

    /// Rows that remove the groups with these keys.
    pub fn erasing(&self, keys: &RecordBatch) -> Result<RecordBatch> {
        self.marked(&self.without_rows(keys.columns(), keys.num_rows())?, None)
    }

    /// The states of groups that have seen no rows.
    pub(super) fn without_rows(&self, keys: &[ArrayRef], count: usize) -> Result<RecordBatch> {
        let mut columns = keys.to_vec();
        for aggregate in &self.aggregates {
            columns.extend(aggregate.merged(count, &[])?.state()?);
        }
        Ok(RecordBatch::try_new(Arc::clone(&self.schema), columns)?)
    }
}
