//! Stored rows whose columns are decoded only when, and only as far as, they are asked for.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{FilterPredicate, take};
use arrow::datatypes::SchemaRef;
use itertools::Itertools;

use super::decode::EncodedPage;
use crate::arrays::{batch_of, retype};
use crate::error::Result;

/// A column's values, or the distinct ones with the position of each row's.
#[derive(Clone)]
pub struct Coded {
    pub values: ArrayRef,
    pub positions: Option<UInt32Array>,
}

pub(super) enum LazyColumn {
    Encoded(EncodedPage),
    Decoded(Coded),
}

impl From<ArrayRef> for LazyColumn {
    fn from(values: ArrayRef) -> Self {
        Self::Decoded(Coded { values, positions: None })
    }
}

pub type LazyBatches = Box<dyn Iterator<Item = Result<LazyBatch>> + Send>;

pub struct LazyBatch {
    pub schema: SchemaRef,
    pub rows: usize,
    pub(super) columns: Vec<LazyColumn>,
}

impl From<RecordBatch> for LazyBatch {
    fn from(batch: RecordBatch) -> Self {
        let (schema, columns, rows) = batch.into_parts();
        Self { schema, rows, columns: columns.into_iter().map(LazyColumn::from).collect() }
    }
}

impl LazyBatch {
    /// The distinct values of a column that is stored with them. A block's batches share one array.
    pub fn dictionary(&self, column: usize) -> Option<&ArrayRef> {
        match &self.columns[column] {
            LazyColumn::Encoded(page) => page.dictionary(),
            LazyColumn::Decoded(coded) => coded.positions.as_ref().map(|_| &coded.values),
        }
    }

    pub fn column(&mut self, column: usize) -> Result<Coded> {
        let coded = match &self.columns[column] {
            LazyColumn::Decoded(coded) => return Ok(coded.clone()),
            LazyColumn::Encoded(page) => page.decode()?,
        };
        self.columns[column] = LazyColumn::Decoded(coded.clone());
        Ok(coded)
    }

    /// A column's value for each row, or for each that is `kept`.
    pub fn values(&mut self, column: usize, kept: Option<&FilterPredicate>) -> Result<ArrayRef> {
        if let (LazyColumn::Encoded(page), Some(kept)) = (&self.columns[column], kept)
            && let Some(values) = page.decode_kept(kept)
        {
            return Ok(values);
        }
        let Coded { values, positions } = self.column(column)?;
        Ok(match (positions, kept) {
            (None, None) => values,
            (None, Some(kept)) => kept.filter(&values)?,
            (Some(positions), None) => take(&values, &positions, None)?,
            (Some(positions), Some(kept)) => take(&values, &kept.filter(&positions)?, None)?,
        })
    }

    pub fn decode(mut self) -> Result<RecordBatch> {
        let schema = Arc::clone(&self.schema);
        let columns = (0..self.columns.len())
            .map(|at| Ok(retype(&self.values(at, None)?, schema.field(at).data_type())?))
            .try_collect::<_, _, crate::Error>()?;
        Ok(batch_of(&schema, columns, self.rows)?)
    }
}
