//! Definitions of tables and views, as plain data. They are stored as they are written here.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use serde::{Deserialize, Serialize};

use crate::arrays::map_leaf_types;
use crate::functions::UTC;

/// The permanent identity of a table, view, part or run. It is random, so processes need no counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(u64);

impl Id {
    pub fn random() -> Self {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        Self(high ^ low)
    }
}

impl std::fmt::Display for Id {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// The permanent identity of a column within its table.
pub type ColumnId = u32;

#[derive(Debug, Serialize, Deserialize)]
pub struct TableDef {
    pub id: Id,
    pub name: String,
    /// Every type is a [`stored_type`].
    #[serde(with = "schema_as_ipc")]
    pub schema: SchemaRef,
    /// In the schema's order.
    pub columns: Vec<ColumnDef>,
    /// The columns whose hash picks a row's segment. Empty if there is one segment.
    pub distributed_by: Vec<ColumnId>,
    pub segments: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ColumnDef {
    pub id: ColumnId,
    /// An SQL expression.
    pub default: Option<String>,
}

impl TableDef {
    pub fn position(&self, column: ColumnId) -> Option<usize> {
        self.columns.iter().position(|candidate| candidate.id == column)
    }

    pub fn distribution_positions(&self) -> Vec<usize> {
        self.distributed_by.iter().filter_map(|&column| self.position(column)).collect()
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

/// A `SELECT` with everything needed to plan it the same way again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueryText {
    pub sql: String,
    pub column_names: Vec<String>,
    pub time_zone: String,
}

/// A continuous view.
#[derive(Debug, Serialize, Deserialize)]
pub struct ViewDef {
    pub id: Id,
    pub name: String,
    pub table: Id,
    pub query: QueryText,
    /// What each column name meant when the view was defined.
    pub bindings: Vec<(String, ColumnId)>,
    /// The columns of its runs: keys, then states.
    #[serde(with = "schema_as_ipc")]
    pub run_schema: SchemaRef,
    pub state_version: u32,
}

/// An ordinary view, which stores nothing.
#[derive(Debug, Serialize, Deserialize)]
pub struct PlainViewDef {
    pub id: Id,
    pub name: String,
    pub query: QueryText,
    /// The names of the tables and views that it reads.
    pub reads: Vec<String>,
}

/// A schema as hexadecimal Arrow IPC, whose specification outlives any release of the arrow crate.
mod schema_as_ipc {
    use arrow::datatypes::SchemaRef;
    use arrow::ipc::reader::StreamReader;
    use arrow::ipc::writer::StreamWriter;
    use serde::{Deserialize, Deserializer, Serializer, de, ser};

    pub fn serialize<S: Serializer>(schema: &SchemaRef, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes =
            StreamWriter::try_new(Vec::new(), schema).and_then(StreamWriter::into_inner).map_err(ser::Error::custom)?;
        serializer.serialize_str(&hex::encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SchemaRef, D::Error> {
        let bytes = hex::decode(String::deserialize(deserializer)?).map_err(de::Error::custom)?;
        Ok(StreamReader::try_new(&bytes[..], None).map_err(de::Error::custom)?.schema())
    }
}
