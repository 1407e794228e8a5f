//! Picking columns from parts by id, so that parts written before an `ALTER TABLE` need no rewriting.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{FilterPredicate, take};
use arrow::datatypes::{Schema, SchemaRef};
use itertools::Itertools;

use crate::arrays::{batch_of, nullable, retype};
use crate::catalog::{ColumnId, ROW_ID, TableDef, position_by_id};
use crate::error::Result;
use crate::storage::LazyBatch;

#[derive(Clone)]
pub struct Projection {
    pub schema: SchemaRef,
    /// Each with its value in parts that lack it.
    columns: Arc<[(ColumnId, Option<ArrayRef>)]>,
}

impl Projection {
    /// `schema` has a field for each of `columns`, and may differ from the table's in names and zones.
    pub fn new(table: &TableDef, columns: impl IntoIterator<Item = ColumnId>, schema: SchemaRef) -> Self {
        let initial = |column| table.position(column).and_then(|position| table.columns[position].initial.clone());
        Self { schema, columns: columns.into_iter().map(|column| (column, initial(column))).collect() }
    }

    /// Gives the table's part schema.
    pub fn whole(table: &TableDef) -> Self {
        Self::new(table, table.part_columns(), table.part_schema())
    }

    /// Gives some of the part schema's columns.
    pub fn of(table: &TableDef, columns: &[ColumnId]) -> Result<Self> {
        let whole = table.part_schema();
        let positions = columns.iter().filter_map(|column| position_by_id(&whole, *column)).collect_vec();
        Ok(Self::new(table, columns.iter().copied(), Arc::new(whole.project(&positions)?)))
    }

    /// The same columns, of which only those at `positions` are read. The rest are NULL.
    pub fn reading_only(&self, positions: &[usize]) -> Self {
        const NO_COLUMN: ColumnId = ROW_ID - 1;
        let column = |(at, column): (usize, &(ColumnId, Option<ArrayRef>))| {
            if positions.contains(&at) { column.clone() } else { (NO_COLUMN, None) }
        };
        Self {
            schema: Arc::new(nullable(&self.schema)),
            columns: self.columns.iter().enumerate().map(column).collect(),
        }
    }

    pub fn columns(&self) -> impl Iterator<Item = ColumnId> {
        self.columns.iter().map(|(column, _)| *column)
    }

    /// Where a part has these columns and `also`, ascending.
    pub(super) fn positions_in(&self, part: &Schema, also: Option<ColumnId>) -> Vec<usize> {
        self.columns().chain(also).filter_map(|column| position_by_id(part, column)).sorted_unstable().dedup().collect()
    }

    /// Where a part has the column that is at `at` here.
    pub(super) fn position_in(&self, part: &Schema, at: usize) -> Option<usize> {
        position_by_id(part, self.columns[at].0)
    }

    /// The column at `at`, from its values in a part, if that has it.
    fn complete(&self, at: usize, stored: Option<&ArrayRef>, rows: usize) -> Result<ArrayRef> {
        let data_type = self.schema.field(at).data_type();
        Ok(match (stored, &self.columns[at].1) {
            (Some(values), _) => retype(values, data_type)?,
            (None, Some(value)) => take(&retype(value, data_type)?, &UInt32Array::from_value(0, rows), None)?,
            (None, None) => new_null_array(data_type, rows),
        })
    }

    /// The column at `at`, for all rows or those that are `kept`.
    pub(super) fn column(&self, at: usize, stored: &mut LazyBatch, kept: Option<&FilterPredicate>) -> Result<ArrayRef> {
        let values = self.position_in(&stored.schema, at).map(|position| stored.values(position, kept));
        self.complete(at, values.transpose()?.as_ref(), kept.map_or(stored.rows, FilterPredicate::count))
    }

    /// `stored` has some or all of a part's columns, among them all that are wanted and that the part has.
    pub fn apply(&self, stored: &RecordBatch) -> Result<RecordBatch> {
        let rows = stored.num_rows();
        let column =
            |at| self.complete(at, self.position_in(stored.schema_ref(), at).map(|it| stored.column(it)), rows);
        Ok(batch_of(&self.schema, (0..self.columns.len()).map(column).try_collect()?, rows)?)
    }
}
