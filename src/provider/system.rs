//! `system.views`, `system.runs` and `system.parts`.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{SchemaProvider, Session, TableProvider};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use itertools::Itertools;

use super::{Access, Shared};
use crate::exec::debug_as_name;
use crate::storage::{Piece, Relation, Snapshot, View};

type Contents = fn(&Shared, &Snapshot) -> Result<RecordBatch>;

const TABLES: [(&str, Contents); 3] = [
    ("views", views),
    ("runs", |_, snapshot| pieces(snapshot, "view_name", |relation| matches!(relation, Relation::View(_)))),
    ("parts", |_, snapshot| pieces(snapshot, "table_name", |relation| matches!(relation, Relation::Table(_)))),
];

fn text<T>(rows: &[T], value: impl Fn(&T) -> Option<String>) -> ArrayRef {
    Arc::new(rows.iter().map(value).collect::<StringArray>())
}

fn number<T>(rows: &[T], value: impl Fn(&T) -> u64) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| value(row) as i64)))
}

fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter_with_nullable(columns.map(|(name, values)| (name, values, true)))?)
}

fn views(shared: &Shared, snapshot: &Snapshot) -> Result<RecordBatch> {
    let views: Vec<&View> = snapshot.published().filter_map(|relation| snapshot.view(relation.id()).ok()).collect();
    let work = &shared.maintenance.work;
    let error = |view: &&View| {
        work.failure(&[view.def.id, view.def.table]).or_else(|| shared.engine.views.get(snapshot, view.def.id).err())
    };
    batch([
        ("name", text(&views, |view| Some(view.def.name.clone()))),
        ("table_name", text(&views, |view| Some(snapshot.relation(view.def.table).ok()?.name().to_owned()))),
        ("runs", number(&views, |view| view.runs.len() as u64)),
        ("stored_rows", number(&views, |view| view.runs.iter().map(|run| run.rows).sum())),
        ("bytes", number(&views, |view| view.runs.iter().map(|run| run.bytes).sum())),
        ("merges", number(&views, |view| work.merge_count(view.def.id))),
        ("error", text(&views, |view| error(view).map(|error| error.to_string()))),
        ("time_zone", text(&views, |view| Some(view.def.query.time_zone.clone()))),
        ("definition", text(&views, |view| Some(view.def.query.sql.clone()))),
    ])
}

fn pieces(snapshot: &Snapshot, owner: &str, wanted: fn(&Relation) -> bool) -> Result<RecordBatch> {
    let relations = snapshot.published().filter(|relation| wanted(relation));
    let rows: Vec<(&str, &Arc<Piece>)> =
        relations.flat_map(|relation| relation.pieces().map(|piece| (relation.name(), piece))).collect();
    let files = |piece: &Piece| piece.blocks().iter().map(|block| block.file.name()).dedup().join(" ");
    batch([
        (owner, text(&rows, |(name, _)| Some(name.to_string()))),
        ("id", text(&rows, |(_, piece)| Some(piece.id.to_string()))),
        ("segment", number(&rows, |(_, piece)| piece.segment.into())),
        ("row_count", number(&rows, |(_, piece)| piece.rows)),
        ("bytes", number(&rows, |(_, piece)| piece.bytes)),
        ("blocks", number(&rows, |(_, piece)| piece.blocks().len() as u64)),
        ("files", text(&rows, |(_, piece)| piece.batch().is_none().then(|| files(piece)))),
    ])
}

pub struct SystemSchema(pub Access);

struct SystemTable {
    access: Access,
    contents: Contents,
    schema: SchemaRef,
}
debug_as_name!(SystemSchema, SystemTable);

#[async_trait]
impl SchemaProvider for SystemSchema {
    fn table_names(&self) -> Vec<String> {
        TABLES.iter().map(|(name, _)| name.to_string()).collect()
    }

    fn table_exist(&self, name: &str) -> bool {
        TABLES.iter().any(|(table, _)| *table == name)
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let Some(&(_, contents)) = TABLES.iter().find(|(table, _)| *table == name) else { return Ok(None) };
        let schema = contents(&self.0.shared, &Snapshot::default())?.schema();
        Ok(Some(Arc::new(SystemTable { access: self.0.clone(), contents, schema })))
    }
}

#[async_trait]
impl TableProvider for SystemTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let rows = (self.contents)(&self.access.shared, &self.access.pin_for(session).await?.snapshot)?;
        Ok(MemorySourceConfig::try_new_exec(&[vec![rows]], self.schema(), projection.cloned())?)
    }
}
