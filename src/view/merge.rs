//! Merging sorted streams of states into one. Queries, compaction and checkpoints all use this.
//!
//! Each step takes, from every input's current batch, the rows up to the smallest of those batches'
//! last keys. If they all come from one input they pass through untouched; otherwise they are
//! re-aggregated. Memory is one batch per input.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::compute::interleave;
use arrow::datatypes::{FieldRef, SchemaRef};
use arrow::row::RowConverter;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::{StreamExt, TryStreamExt};

use super::keys;
use crate::arrays::batch_bytes;
use crate::error::Result;
use crate::exec::Batches;
use crate::functions::aggregate::{Factory, Rows};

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

    /// The layout with only some aggregates, given in ascending order, and where its columns are in this one.
    pub fn select(&self, wanted: &[usize]) -> Result<(Self, Vec<usize>)> {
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

/// Merges streams that are each sorted and unique by key.
pub fn merge(layout: &Layout, mut inputs: Vec<Batches>, memory: MemoryReservation) -> Result<Batches> {
    if inputs.len() == 1 {
        return Ok(inputs.remove(0));
    }
    let merger = Merger {
        converter: keys::converter(layout.keys())?,
        layout: layout.clone(),
        to_advance: inputs,
        cursors: Vec::new(),
        memory,
    };
    Ok(futures::stream::try_unfold(merger, |mut merger| async {
        Ok(merger.step().await?.map(|batch| (batch, merger)))
    })
    .boxed())
}

struct Cursor {
    input: Batches,
    batch: RecordBatch,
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
    to_advance: Vec<Batches>,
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
        let merged = match &taken[..] {
            [(only, rows)] => only.batch.slice(rows.start, rows.len()),
            several => self.reaggregate(several)?,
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
            match input.try_next().await? {
                None => {}
                Some(batch) if batch.num_rows() == 0 => self.to_advance.push(input),
                Some(batch) => {
                    let keys = (self.layout.key_count > 0)
                        .then(|| self.converter.convert_columns(&batch.columns()[..self.layout.key_count]))
                        .transpose()?;
                    let bytes = batch_bytes(&batch) + keys.as_ref().map_or(0, |keys| keys.size());
                    held += bytes;
                    self.memory.try_resize(held)?;
                    self.cursors.push(Cursor { input, batch, keys, next_row: 0, bytes });
                }
            }
        }
        Ok(())
    }

    fn reaggregate(&self, taken: &[(&Cursor, Range<usize>)]) -> Result<RecordBatch> {
        let mut origins = Vec::with_capacity(taken.iter().map(|(_, rows)| rows.len()).sum());
        taken.iter().enumerate().for_each(|(input, (_, rows))| origins.extend(rows.clone().map(|row| (input, row))));
        let encoded: Vec<&[u8]> = origins.iter().map(|&(input, row)| taken[input].0.key(row)).collect();
        let (mut groups, mut firsts) = (vec![0; origins.len()], Vec::new());
        for (at, starts_group) in keys::sorted(&encoded) {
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
        let working = self.memory.new_empty();
        for aggregate in &self.layout.aggregates {
            let (mut aggregator, mut groups) = ((aggregate.factory)()?, &groups[..]);
            aggregator.resize(firsts.len());
            for (cursor, rows) in taken {
                let states: Vec<_> = cursor.batch.columns()[aggregate.columns.clone()]
                    .iter()
                    .map(|column| column.slice(rows.start, rows.len()))
                    .collect();
                aggregator.merge(&states, &Rows::grouped(&groups[..rows.len()]))?;
                groups = &groups[rows.len()..];
                // Its states will be a second copy.
                working.try_resize(2 * aggregator.size())?;
            }
            columns.extend(aggregator.state()?);
        }
        Ok(RecordBatch::try_new(Arc::clone(&self.layout.schema), columns)?)
    }
}
