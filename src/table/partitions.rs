//! A row's partition is the range that holds its `PARTITION BY` column.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::OnceLock;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::Field;
use arrow::util::display::array_value_to_string;
use itertools::Itertools;
use parking_lot::Mutex;

use crate::arrays::{from_ordinals, ordinals};
use crate::catalog::{Partitioning, TableDef};
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::storage::{Pieces, Table};

/// How many partitions one statement may make.
const MAX_NEW_PARTITIONS: usize = 1000;

fn partition_column(table: &TableDef) -> Option<(Partitioning, usize, &Field)> {
    let position = table.position(table.partitioning?.column)?;
    Some((table.partitioning?, position, table.schema.field(position)))
}

impl TableDef {
    /// A value of the partition column, as text.
    pub fn show_partition(&self, value: i64) -> Option<String> {
        let (_, _, field) = partition_column(self)?;
        array_value_to_string(&from_ordinals(vec![value], None, field.data_type()).ok()?, 0).ok()
    }
}

/// The batch's rows, for each partition that gets any.
pub fn split_by_partition(table: &TableDef, batch: RecordBatch) -> Result<Vec<(i64, RecordBatch)>> {
    let Some((partitioning, position, field)) = partition_column(table) else { return Ok(vec![(0, batch)]) };
    let (column, name) = (batch.column(position), field.name());
    if column.null_count() > 0 {
        refuse!("{} is partitioned by {name}, which therefore can't be NULL", table.name);
    }
    let (mut rows, values, mut row) = (BTreeMap::<i64, Vec<u32>>::new(), ordinals(column)?, 0);
    let allowed = partitioning.start.unwrap_or(i64::MIN)..partitioning.end.unwrap_or(i64::MAX);
    while row < values.len() {
        let Some(range) = partitioning.stride.range_of(values[row]).filter(|_| allowed.contains(&values[row])) else {
            let bound = |word: &str, value: Option<i64>| Some(format!(", {word} {}", table.show_partition(value?)?));
            let bounds = [bound("from", partitioning.start), bound("up to but not including", partitioning.end)];
            refuse!(
                "{name} = {} is outside the partitions of {}{}",
                array_value_to_string(column, row)?,
                table.name,
                bounds.iter().flatten().join("")
            );
        };
        let own: Range<i64> = range.start.max(allowed.start)..range.end.min(allowed.end);
        let length = values[row..].iter().take_while(|value| own.contains(value)).count();
        if length == values.len() {
            return Ok(vec![(range.start, batch)]);
        }
        rows.entry(range.start).or_default().extend(row as u32..(row + length) as u32);
        row += length;
    }
    rows.into_iter()
        .map(|(partition, rows)| Ok((partition, take_record_batch(&batch, &UInt32Array::from(rows))?)))
        .collect()
}

/// Decides which partitions one statement may write to.
pub struct Admission {
    table: Table,
    existing: OnceLock<HashSet<i64>>,
    /// The partitions written to, and once there are many, only the new ones.
    opened: Mutex<HashSet<i64>>,
}

impl Admission {
    pub fn new(table: &Table) -> Self {
        Self { table: table.clone(), existing: OnceLock::new(), opened: Mutex::default() }
    }

    pub fn check(&self, partition: i64) -> Result<()> {
        let (def, mut opened) = (&self.table.def, self.opened.lock());
        if let Some(before) =
            self.table.expired_before.filter(|before| partition < *before && !def.primary_key.is_empty())
        {
            let before = def.show_partition(before).unwrap_or_default();
            refuse!(
                "the partitions of {} before {before} have expired, so its primary key can't be checked for a row there",
                def.name
            );
        }
        if self.existing.get().is_none_or(|existing| !existing.contains(&partition))
            && opened.insert(partition)
            && opened.len() > MAX_NEW_PARTITIONS
        {
            let existing =
                self.existing.get_or_init(|| self.table.parts.iter().map(|part| part.place.partition).collect());
            opened.retain(|partition| !existing.contains(partition));
        }
        if opened.len() > MAX_NEW_PARTITIONS {
            let message = format!(
                "one statement may open at most {MAX_NEW_PARTITIONS} new partitions of {}; load the rows in steps, or use a wider EVERY",
                def.name
            );
            return Err(Error::new(ErrorKind::Limit, message));
        }
        Ok(())
    }
}

/// The parts of the partitions that `judge` keeps. It is given the partition column's position, and
/// each partition's least and greatest value. No file is read.
pub(super) fn keep_partitions(
    table: &TableDef,
    mut parts: Pieces,
    judge: impl FnOnce(usize, [ArrayRef; 2]) -> Option<Vec<bool>>,
) -> Result<Pieces> {
    let Some((partitioning, position, field)) = partition_column(table) else { return Ok(parts) };
    let starts = parts.iter().map(|part| part.place.partition).dedup().sorted_unstable().dedup().collect_vec();
    let lasts = starts
        .iter()
        .map(|start| partitioning.stride.range_of(*start).map_or(i64::MAX, |range| range.end - 1))
        .collect();
    let ends =
        [from_ordinals(starts.clone(), None, field.data_type())?, from_ordinals(lasts, None, field.data_type())?];
    if let Some(verdicts) = judge(position, ends) {
        parts.retain(|part| verdicts[starts.partition_point(|start| *start < part.place.partition)]);
    }
    Ok(parts)
}
