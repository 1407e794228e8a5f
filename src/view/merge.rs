//! Merging sorted streams of states into one. Queries, compaction and checkpoints all use this.
//!
//! Each step takes, from every input's current batch, the rows up to the smallest of those batches'
//! last keys. If they all come from one input they pass through untouched; otherwise they are
//! re-aggregated. Memory is one batch per input.
//!
//! In a *revision*, a row whose count is negative replaces what older inputs have for its group. Its
//! real count is the complement, so -1 removes the group.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{filter_record_batch, interleave};
use arrow::datatypes::{FieldRef, Int64Type, SchemaRef};
use arrow::row::RowConverter;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::{StreamExt, TryStreamExt};

use super::keys;
use crate::arrays::{batch_bytes, sorted};
use crate::error::Result;
use crate::exec::Batches;
use crate::functions::aggregate::{Factory, Rows};
use crate::storage::Role;

/// The columns of a batch of states: keys first, then each aggregate's.
#[derive(Clone)]
pub struct Layout {
    pub schema: SchemaRef,
    pub key_count: usize,
    pub(super) aggregates: Vec<StateColumns>,
}

#[derive(Clone)]
pub(super) struct StateColumns {
    pub factory: Factory,
    pub columns: Range<usize>,
}

impl Layout {
    pub fn keys(&self) -> &[FieldRef] {
        &self.schema.fields()[..self.key_count]
    }

    pub fn key_columns<'a>(&self, states: &'a RecordBatch) -> &'a [ArrayRef] {
        &states.columns()[..self.key_count]
    }

    pub fn keys_of(&self, states: &RecordBatch) -> Result<RecordBatch> {
        Ok(states.project(&Vec::from_iter(0..self.key_count))?)
    }

    fn counts<'a>(&self, states: &'a RecordBatch) -> &'a [i64] {
        states.column(self.key_count).as_primitive::<Int64Type>().values()
    }

    /// Complements the counts of the chosen rows, or of all. That marks them as replacing, or undoes it.
    pub(super) fn marked(&self, states: &RecordBatch, chosen: Option<&BooleanBuffer>) -> Result<RecordBatch> {
        let flip =
            |(row, count): (usize, &i64)| if chosen.is_none_or(|chosen| chosen.value(row)) { !count } else { *count };
        let mut columns = states.columns().to_vec();
        columns[self.key_count] =
            Arc::new(Int64Array::from_iter_values(self.counts(states).iter().enumerate().map(flip)));
        Ok(RecordBatch::try_new(states.schema(), columns)?)
    }

    /// All groups' states merged into one row, whose keys are NULL.
    pub(super) async fn total(self, mut input: Batches, memory: MemoryReservation) -> Result<RecordBatch> {
        let mut totals =
            self.aggregates.iter().map(|aggregate| (aggregate.factory)()).collect::<Result<Vec<_>, _>>()?;
        totals.iter_mut().for_each(|total| total.resize(1));
        while let Some(states) = input.try_next().await? {
            for (total, aggregate) in totals.iter_mut().zip(&self.aggregates) {
                total.merge(&states.columns()[aggregate.columns.clone()], &Rows::ungrouped(states.num_rows()))?;
            }
            memory.try_resize(totals.iter().map(|total| total.size()).sum())?;
        }
        let mut columns: Vec<_> = self.keys().iter().map(|key| new_null_array(key.data_type(), 1)).collect();
        for mut total in totals {
            columns.extend(total.state()?);
        }
        Ok(RecordBatch::try_new(self.schema, columns)?)
    }

    /// The layout with only some aggregates, given in ascending order, and where its columns are in this one.
    pub(super) fn select(&self, wanted: &[usize]) -> Result<(Self, Vec<usize>)> {
        let (mut columns, mut aggregates) = (Vec::from_iter(0..self.key_count), Vec::new());
        for aggregate in wanted.iter().map(|&at| &self.aggregates[at]) {
            aggregates.push(StateColumns {
                factory: Arc::clone(&aggregate.factory),
                columns: columns.len()..columns.len() + aggregate.columns.len(),
            });
            columns.extend(aggregate.columns.clone());
        }
        Ok((Self { schema: Arc::new(self.schema.project(&columns)?), key_count: self.key_count, aggregates }, columns))
    }
}

/// Merges streams that are each sorted and unique by key, given oldest first, into a run or a revision.
pub fn merge(
    layout: &Layout,
    mut inputs: Vec<(Batches, Role)>,
    giving: Role,
    memory: MemoryReservation,
) -> Result<Batches> {
    if matches!(inputs[..], [(_, Role::Run)]) {
        return Ok(inputs.remove(0).0);
    }
    let merger = Merger {
        converter: keys::converter(layout.keys())?,
        layout: layout.clone(),
        to_advance: inputs.into_iter().enumerate().map(|(age, (batches, role))| Input { batches, role, age }).collect(),
        cursors: Vec::new(),
        giving,
        memory,
    };
    let steps = futures::stream::try_unfold(merger, |mut merger| async {
        Ok(merger.step().await?.map(|batch| (batch, merger)))
    });
    Ok(steps.try_filter(|batch| std::future::ready(batch.num_rows() > 0)).boxed())
}

struct Input {
    batches: Batches,
    role: Role,
    /// Higher for newer inputs.
    age: usize,
}

struct Cursor {
    input: Input,
    /// With real counts.
    batch: RecordBatch,
    /// Which rows replace, in a revision.
    replaces: Option<BooleanBuffer>,
    /// `None` if the view has no keys, and so one group.
    keys: Option<arrow::row::Rows>,
    next_row: usize,
    bytes: usize,
}

impl Cursor {
    fn key(&self, row: usize) -> &[u8] {
        self.keys.as_ref().map_or(&[], |keys| keys.row(row).data())
    }

    /// The rows not yet taken whose keys are at most `bound`.
    fn rows_up_to(&self, bound: &[u8]) -> Range<usize> {
        let (mut low, mut high) = (self.next_row, self.batch.num_rows());
        while low < high {
            let middle = low.midpoint(high);
            if self.key(middle) <= bound { low = middle + 1 } else { high = middle }
        }
        self.next_row..low
    }
}

struct Merger {
    layout: Layout,
    converter: RowConverter,
    to_advance: Vec<Input>,
    giving: Role,
    cursors: Vec<Cursor>,
    memory: MemoryReservation,
}

impl Merger {
    async fn step(&mut self) -> Result<Option<RecordBatch>> {
        tokio::task::coop::consume_budget().await;
        self.advance().await?;
        let Some(bound) = self.cursors.iter().map(|cursor| cursor.key(cursor.batch.num_rows() - 1)).min() else {
            return Ok(None);
        };
        let ranges: Vec<Range<usize>> = self.cursors.iter().map(|cursor| cursor.rows_up_to(bound)).collect();
        let taken: Vec<(&Cursor, Range<usize>)> =
            self.cursors.iter().zip(ranges.clone()).filter(|(_, rows)| !rows.is_empty()).collect();
        let (merged, replaces) = match &taken[..] {
            [(only, rows)] => (
                only.batch.slice(rows.start, rows.len()),
                only.replaces.as_ref().map(|replaces| replaces.slice(rows.start, rows.len())),
            ),
            several => self.reaggregate(several)?,
        };
        let merged = match replaces {
            None => merged,
            Some(replaces) if self.giving == Role::Revision => self.layout.marked(&merged, Some(&replaces))?,
            Some(_) => filter_record_batch(
                &merged,
                &self.layout.counts(&merged).iter().map(|count| *count != 0).collect::<BooleanBuffer>().into(),
            )?,
        };
        self.cursors.iter_mut().zip(ranges).for_each(|(cursor, rows)| cursor.next_row = rows.end);
        self.to_advance.extend(
            self.cursors.extract_if(.., |cursor| cursor.next_row == cursor.batch.num_rows()).map(|cursor| cursor.input),
        );
        Ok(Some(merged))
    }

    async fn advance(&mut self) -> Result<()> {
        let mut held: usize = self.cursors.iter().map(|cursor| cursor.bytes).sum();
        while let Some(mut input) = self.to_advance.pop() {
            match input.batches.try_next().await? {
                None => {}
                Some(batch) if batch.num_rows() == 0 => self.to_advance.push(input),
                Some(batch) => {
                    let replaces = (input.role == Role::Revision)
                        .then(|| self.layout.counts(&batch).iter().map(|count| *count < 0).collect());
                    let batch = replaces
                        .as_ref()
                        .map_or(Ok(batch.clone()), |replaces| self.layout.marked(&batch, Some(replaces)))?;
                    let keys = (self.layout.key_count > 0)
                        .then(|| self.converter.convert_columns(&batch.columns()[..self.layout.key_count]))
                        .transpose()?;
                    let bytes = batch_bytes(&batch) + keys.as_ref().map_or(0, |keys| keys.size());
                    held += bytes;
                    self.memory.try_resize(held)?;
                    self.cursors.push(Cursor { input, batch, replaces, keys, next_row: 0, bytes });
                }
            }
        }
        Ok(())
    }

    /// Also says which of the groups replace, if any input is a revision.
    fn reaggregate(&self, taken: &[(&Cursor, Range<usize>)]) -> Result<(RecordBatch, Option<BooleanBuffer>)> {
        let mut origins = Vec::with_capacity(taken.iter().map(|(_, rows)| rows.len()).sum());
        taken.iter().enumerate().for_each(|(input, (_, rows))| origins.extend(rows.clone().map(|row| (input, row))));
        let encoded: Vec<&[u8]> = origins.iter().map(|&(input, row)| taken[input].0.key(row)).collect();
        let (mut groups, mut firsts) = (vec![0; origins.len()], Vec::new());
        for (at, starts_group) in sorted(&encoded) {
            if starts_group {
                firsts.push(origins[at]);
            }
            groups[at] = firsts.len() - 1;
        }
        let key_column = |column: usize| {
            interleave(
                &taken.iter().map(|(cursor, _)| cursor.batch.column(column).as_ref()).collect::<Vec<&dyn Array>>(),
                &firsts,
            )
        };
        let mut columns = (0..self.layout.key_count).map(key_column).collect::<Result<Vec<_>, _>>()?;
        // For each group, the age of the newest input that replaces it.
        let mut replaced_at: Vec<Option<usize>> = Vec::new();
        if taken.iter().any(|(cursor, _)| cursor.replaces.is_some()) {
            replaced_at.resize(firsts.len(), None);
            for (&(input, row), &group) in origins.iter().zip(&groups) {
                let cursor = taken[input].0;
                if cursor.replaces.as_ref().is_some_and(|replaces| replaces.value(row)) {
                    replaced_at[group] = replaced_at[group].max(Some(cursor.input.age));
                }
            }
        }
        let mut rest = &groups[..];
        let rows_of = |(cursor, rows): &(&Cursor, Range<usize>)| {
            let groups = rest.split_off(..rows.len()).unwrap_or_default();
            let stands = || {
                groups
                    .iter()
                    .map(|group| replaced_at[*group] <= Some(cursor.input.age))
                    .collect::<BooleanBuffer>()
                    .into()
            };
            Rows::grouped(groups).passing((!replaced_at.is_empty()).then(stands).as_ref())
        };
        let (standing, working): (Vec<Rows>, _) = (taken.iter().map(rows_of).collect(), self.memory.new_empty());
        for aggregate in &self.layout.aggregates {
            let mut aggregator = (aggregate.factory)()?;
            aggregator.resize(firsts.len());
            for ((cursor, rows), standing) in taken.iter().zip(&standing) {
                let states: Vec<_> = cursor.batch.columns()[aggregate.columns.clone()]
                    .iter()
                    .map(|column| column.slice(rows.start, rows.len()))
                    .collect();
                aggregator.merge(&states, standing)?;
                // Its states will be a second copy.
                working.try_resize(2 * aggregator.size())?;
            }
            columns.extend(aggregator.state()?);
        }
        let replaces = (!replaced_at.is_empty()).then(|| replaced_at.iter().map(Option::is_some).collect());
        Ok((RecordBatch::try_new(Arc::clone(&self.layout.schema), columns)?, replaces))
    }
}
