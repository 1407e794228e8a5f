//! What an insert does with a row whose primary key is taken.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch, UInt64Array};
use arrow::compute::{concat_batches, filter_record_batch, interleave_record_batch, take_record_batch};
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use itertools::Itertools;

use crate::arrays::{KeySet, batch_of, retype_batch};
use crate::catalog::TableDef;
use crate::error::Result;
use crate::table::{Conform, Found};

const ROUNDS_PER_BATCH: usize = 256;

#[derive(Clone, Default)]
pub enum OnConflict {
    #[default]
    Fail,
    DoNothing,
    Update(Arc<ConflictUpdate>),
}

pub struct ConflictUpdate {
    /// What the expressions read: the existing row's columns, then the incoming row's.
    pub input: SchemaRef,
    /// By column position.
    pub assignments: Vec<(usize, Arc<dyn PhysicalExpr>)>,
    pub condition: Option<Arc<dyn PhysicalExpr>>,
    pub conform: Conform,
    /// Whether incoming rows may share a key. They then apply in order.
    pub takes_repeats: bool,
}

/// What some incoming rows come to.
pub(super) struct Upserted {
    /// The last version of each row that was inserted or updated.
    pub rows: Vec<RecordBatch>,
    /// The versions before those.
    pub superseded: Vec<RecordBatch>,
    /// Which of the existing rows were updated.
    pub replaced: BooleanArray,
}

fn pick(batch: &RecordBatch, rows: impl IntoIterator<Item = usize>) -> Result<RecordBatch> {
    Ok(take_record_batch(batch, &UInt64Array::from_iter_values(rows.into_iter().map(|row| row as u64)))?)
}

impl ConflictUpdate {
    /// Each incoming row takes the place of the one with its key.
    pub fn replacing(table: &Arc<TableDef>) -> Self {
        let fields = table.schema.fields();
        let incoming =
            |position: usize| (position, Arc::new(Column::new(fields[position].name(), fields.len() + position)) as _);
        Self {
            input: Arc::new(Schema::new([&fields[..], &fields[..]].concat())),
            assignments: (0..fields.len()).map(incoming).collect(),
            condition: None,
            conform: Conform::by_position(table),
            takes_repeats: true,
        }
    }

    /// Each of `old` after meeting the same row of `new`, and whether it was updated.
    fn merge(&self, old: &RecordBatch, new: &RecordBatch) -> Result<(RecordBatch, Vec<bool>)> {
        let both = RecordBatch::try_from_iter(
            old.columns().iter().chain(new.columns()).map(|column| ("", Arc::clone(column))),
        )?;
        let both = retype_batch(&both, &self.input)?;
        let updates = match &self.condition {
            Some(condition) => condition
                .evaluate(&both)?
                .into_array(both.num_rows())?
                .as_boolean()
                .iter()
                .map(|passes| passes == Some(true))
                .collect(),
            None => vec![true; both.num_rows()],
        };
        let both = filter_record_batch(&both, &BooleanArray::from(updates.clone()))?;
        if both.num_rows() == 0 {
            return Ok((old.clone(), updates));
        }
        let mut columns = both.columns()[..old.num_columns()].to_vec();
        for (position, value) in &self.assignments {
            columns[*position] = value.evaluate(&both)?.into_array(both.num_rows())?;
        }
        let (updated, mut taken) = (self.conform.apply_columns(columns)?, 0..);
        let origin = |(row, is_updated): (usize, &bool)| {
            if *is_updated { (1, taken.next().unwrap_or_default()) } else { (0, row) }
        };
        Ok((interleave_record_batch(&[old, &updated], &updates.iter().enumerate().map(origin).collect_vec())?, updates))
    }

    /// Applies `incoming`, whose keys are `keys`, to the rows that were `found` for them. Each round takes
    /// every key's next row, so the work is vectorised across keys.
    pub(super) async fn apply(&self, incoming: &RecordBatch, keys: &KeySet, found: &Found) -> Result<Upserted> {
        // A key is known by its first row. `next` chains each row to the following one with its key.
        let (count, schema) = (incoming.num_rows(), incoming.schema());
        let (mut next, mut last, mut is_new) = (vec![None; count], Vec::from_iter(0..count), vec![true; count]);
        for &(row, first) in keys.repeats() {
            (next[std::mem::replace(&mut last[first], row)], is_new[row]) = (Some(row), false);
        }
        found.keys.iter().for_each(|&key| is_new[key] = false);
        let new_keys = is_new.iter().positions(|is_new| *is_new).collect_vec();
        let existing = batch_of(&schema, found.rows.columns()[..incoming.num_columns()].to_vec(), found.keys.len())?;
        // For each row of `current`, its key and the incoming row that meets it next.
        let mut waiting = found
            .keys
            .iter()
            .map(|&key| (key, Some(key)))
            .chain(new_keys.iter().map(|&key| (key, next[key])))
            .collect_vec();
        let mut current = concat_batches(&schema, [&existing, &pick(incoming, new_keys)?])?;
        let (mut is_changed, mut rows, mut superseded) = (is_new, Vec::new(), Vec::new());
        for round in 1.. {
            rows.push(pick(&current, waiting.iter().positions(|(key, row)| row.is_none() && is_changed[*key]))?);
            let old = pick(&current, waiting.iter().positions(|(_, row)| row.is_some()))?;
            let meetings = waiting.iter().filter_map(|(key, row)| Some((*key, (*row)?))).collect_vec();
            if meetings.is_empty() {
                break;
            }
            let updates;
            (current, updates) = self.merge(&old, &pick(incoming, meetings.iter().map(|(_, row)| *row))?)?;
            superseded.push(pick(
                &old,
                meetings.iter().zip(&updates).positions(|((key, _), updated)| *updated && is_changed[*key]),
            )?);
            meetings.iter().zip(updates).for_each(|((key, _), updated)| is_changed[*key] |= updated);
            waiting = meetings.into_iter().map(|(key, row)| (key, next[row])).collect();
            rows.pop_if(|rows| rows.num_rows() == 0);
            // One key may come a great many times, and a batch for each would take far more than its rows.
            if round % ROUNDS_PER_BATCH == 0 {
                let recent = superseded.split_off(superseded.len() - ROUNDS_PER_BATCH);
                superseded.push(concat_batches(&schema, &recent)?);
                tokio::task::yield_now().await;
            }
        }
        let replaced: BooleanArray = found.keys.iter().map(|key| Some(is_changed[*key])).collect();
        Ok(Upserted { rows, superseded, replaced })
    }
}
