//! A table's definition, and the columns of its parts.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use serde::{Deserialize, Serialize};

use super::{Id, Partitioning, Retention, ipc};
use crate::arrays::map_leaf_types;
use crate::functions::UTC;

/// The permanent identity of a column within its table. Ids ascend in the order of the columns.
pub type ColumnId = u32;

/// A part's last column: a number that is the row's own for as long as the row exists.
pub const ROW_ID: ColumnId = i32::MAX as u32;
pub const ROW_ID_NAME: &str = "__runfold_row";

pub const MAX_COLUMNS: usize = 1600;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableDef {
    pub id: Id,
    pub name: String,
    /// How many times it has been altered.
    pub version: u32,
    /// Every type is a [`stored_type`].
    #[serde(with = "ipc::schema")]
    pub schema: SchemaRef,
    /// In the schema's order.
    pub columns: Vec<ColumnDef>,
    pub next_column: ColumnId,
    /// The columns whose hash picks a row's segment. Empty if there is one segment.
    pub distributed_by: Vec<ColumnId>,
    pub segments: u16,
    /// Empty if there is none.
    pub primary_key: Vec<ColumnId>,
    /// The order of rows in compacted parts.
    pub sort_key: Vec<SortColumn>,
    pub partitioning: Option<Partitioning>,
    pub retention: Option<Retention>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ColumnDef {
    pub id: ColumnId,
    /// An SQL expression.
    pub default: Option<String>,
    /// One value: that of the rows from before the column was added, if it is not NULL.
    #[serde(with = "ipc::value")]
    pub initial: Option<ArrayRef>,
    /// Whether `ingest` chose its type from how its first values looked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_inferred: bool,
}

impl ColumnDef {
    pub fn plain(id: ColumnId) -> Self {
        Self { id, default: None, initial: None, is_inferred: false }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SortColumn {
    pub column: ColumnId,
    pub descending: bool,
    pub nulls_first: bool,
}

impl TableDef {
    pub fn position(&self, column: ColumnId) -> Option<usize> {
        self.columns.binary_search_by_key(&column, |candidate| candidate.id).ok()
    }

    pub fn positions(&self, columns: &[ColumnId]) -> Vec<usize> {
        columns.iter().filter_map(|&column| self.position(column)).collect()
    }

    pub fn column_named(&self, name: &str) -> Option<ColumnId> {
        self.schema.fields().find(name).map(|(position, _)| self.columns[position].id)
    }

    /// The names of these columns, with commas between.
    pub fn names_of(&self, columns: &[ColumnId]) -> String {
        itertools::join(self.positions(columns).into_iter().map(|position| self.schema.field(position).name()), ", ")
    }

    /// The name of a column, with this id or a later one, that rows from before it have no valid value for.
    pub fn first_required_from(&self, first: ColumnId) -> Option<&String> {
        let columns = self.columns.iter().zip(self.schema.fields()).rev().take_while(|(column, _)| column.id >= first);
        columns
            .filter(|(column, field)| column.initial.is_none() && !field.is_nullable())
            .map(|(_, field)| field.name())
            .last()
    }

    /// The id of each column of [`Self::part_schema`].
    pub fn part_columns(&self) -> impl Iterator<Item = ColumnId> {
        self.columns.iter().map(|column| column.id).chain([ROW_ID])
    }

    /// The columns of new parts, each marked with its id: the table's own, then the row id.
    pub fn part_schema(&self) -> SchemaRef {
        let fields = self.schema.fields().iter().map(|field| field.as_ref().clone()).chain([Field::new(
            ROW_ID_NAME,
            DataType::UInt64,
            false,
        )]);
        let marked = |(field, id): (Field, ColumnId)| {
            field.with_metadata([(PARQUET_FIELD_ID_META_KEY.to_owned(), id.to_string())].into())
        };
        Arc::new(Schema::new(fields.zip(self.part_columns()).map(marked).collect::<Vec<_>>()))
    }

    /// The schema as a session in `zone` sees it.
    pub fn schema_in(&self, zone: &str) -> SchemaRef {
        if zone == UTC {
            return Arc::clone(&self.schema);
        }
        let relabel = |field: &Arc<Field>| {
            field.as_ref().clone().with_data_type(map_leaf_types(field.data_type(), &|leaf| in_zone(leaf, zone)))
        };
        Arc::new(Schema::new(self.schema.fields().iter().map(relabel).collect::<Vec<_>>()))
    }
}

/// The id that a part's column is marked with. A run's columns have none.
pub fn field_id(field: &Field) -> Option<ColumnId> {
    // It is the only entry, so hashing the key would be slower.
    field.metadata().iter().find(|(key, _)| *key == PARQUET_FIELD_ID_META_KEY)?.1.parse().ok()
}

/// Where a part has a column. One written before the column was added lacks it.
pub fn position_by_id(part: &Schema, column: ColumnId) -> Option<usize> {
    part.fields().binary_search_by_key(&Some(column), |field| field_id(field)).ok()
}

fn in_zone(data_type: &DataType, zone: &str) -> DataType {
    match data_type {
        DataType::Timestamp(unit, Some(_)) => DataType::Timestamp(*unit, Some(zone.into())),
        other => other.clone(),
    }
}

/// The one type that a column uses for each family of equivalent Arrow types.
pub fn stored_type(data_type: &DataType) -> DataType {
    map_leaf_types(data_type, &|leaf| match leaf {
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Null => DataType::Utf8View,
        DataType::Decimal32(precision, scale) | DataType::Decimal64(precision, scale) => {
            DataType::Decimal128(*precision, *scale)
        }
        DataType::Dictionary(_, values) => stored_type(values),
        DataType::RunEndEncoded(_, values) => stored_type(values.data_type()),
        other => in_zone(other, UTC),
    })
}
