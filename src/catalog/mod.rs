//! Definitions of tables and views, as plain data. They are stored as they are written here.

pub mod ipc;
mod partitioning;
mod table;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};

pub use self::partitioning::{Partitioning, Retention, Stride};
pub use self::table::{
    ColumnDef, ColumnId, MAX_COLUMNS, ROW_ID, ROW_ID_NAME, SortColumn, TableDef, field_id, position_by_id, stored_type,
};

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

/// A `SELECT` with everything needed to plan it the same way again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueryText {
    pub sql: String,
    pub column_names: Vec<String>,
    pub time_zone: String,
}

/// A continuous view.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ViewDef {
    pub id: Id,
    pub name: String,
    pub definition: Definition,
    /// The columns of its runs: keys, then states.
    #[serde(with = "ipc::schema")]
    pub run_schema: SchemaRef,
    pub state_version: u32,
    /// Whether it ignores rows that are changed or removed.
    pub append_only: bool,
    /// Set on the nameless copy that `REBUILD` fills: the view that will take its runs.
    pub rebuilds: Option<Id>,
}

impl ViewDef {
    pub fn table(&self) -> Id {
        self.definition.source.table.id
    }

    /// How many continuous views it stands on.
    pub fn depth(&self) -> usize {
        self.definition.inner.as_ref().map_or(0, |inner| inner.depth() + 1)
    }
}

/// A continuous view's query, with all that it names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Definition {
    pub query: QueryText,
    /// The table whose rows it aggregates.
    pub source: Source,
    /// The tables that it reads when it is queried, if it joins.
    pub dimensions: Vec<Source>,
    /// The view that its query names in place of that table.
    pub inner: Option<Arc<ViewDef>>,
}

impl Definition {
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.dimensions.iter().chain([&self.source])
    }

    /// Whether it stands on, aggregates or joins this table or view.
    pub fn reads(&self, relation: Id) -> bool {
        self.sources().any(|source| source.table.id == relation)
            || self.inner.as_ref().is_some_and(|inner| inner.id == relation)
    }
}

/// A table as it was when a view was defined on it, which is what the view's SQL means for good.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    pub table: Arc<TableDef>,
    pub reads: Vec<ColumnId>,
}

/// An ordinary view, which stores nothing.
#[derive(Debug, Serialize, Deserialize)]
pub struct PlainViewDef {
    pub id: Id,
    pub name: String,
    pub query: QueryText,
    /// The names of the tables and views that it reads.
    pub reads: Vec<String>,
    pub sources: Vec<Source>,
}

/// What `ingest` knows of a file that it has tried.
#[derive(Debug, Serialize, Deserialize)]
pub struct FileRecord {
    /// Canonical, or a URL.
    pub path: String,
    pub bytes: u64,
    /// In nanoseconds since 1970, like `at`.
    pub modified: i64,
    /// A local file's XXH3-128, or an object's ETag.
    pub fingerprint: Option<String>,
    pub at: i64,
    /// The rows that it gave, or why it gave none.
    pub outcome: Result<u64, String>,
}

/// What `ANALYZE` found. Only estimates rest on it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Statistics {
    pub rows: u64,
    /// By column id for a table, and by position among the keys for a view.
    pub columns: BTreeMap<ColumnId, ColumnStatistics>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ColumnStatistics {
    pub nulls: u64,
    pub distinct: u64,
}
