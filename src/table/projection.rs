//! Picking columns from parts by id, so that parts written before an `ALTER TABLE` need no rewriting.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::take;
use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use itertools::Itertools;

use crate::arrays::{batch_of, nullable, retype};
use crate::catalog::{ColumnId, ROW_ID, TableDef, position_by_id};
use crate::error::Result;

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

    /// `stored` has some or all of a part's columns, among them all that are wanted and that the part has.
    pub fn apply(&self, stored: &RecordBatch) -> Result<RecordBatch> {
        let rows = stored.num_rows();
        let column = |((id, initial), field): (&(ColumnId, Option<ArrayRef>), &FieldRef)| match (
            position_by_id(stored.schema_ref(), *id),
            initial,
        ) {
            (Some(position), _) => retype(stored.column(position), field.data_type()),
            (None, Some(value)) => take(&retype(value, field.data_type())?, &UInt32Array::from_value(0, rows), None),
            (None, None) => Ok(new_null_array(field.data_type(), rows)),
        };
        Ok(batch_of(&self.schema, self.columns.iter().zip(self.schema.fields()).map(column).try_collect()?, rows)?)
    }
}
