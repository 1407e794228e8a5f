//! The tables of the schema `system`.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{SchemaProvider, Session, TableProvider};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use itertools::Itertools;

use super::{Access, Shared};
use crate::catalog::{FileRecord, TableDef};
use crate::exec::debug_as_name;
use crate::functions::UTC;
use crate::storage::{Clock, Piece, Relation, Role, Snapshot, Table, View};

type Contents = fn(&Shared, &Snapshot) -> Result<RecordBatch>;

const TABLES: [(&str, Contents); 7] = [
    ("executors", executors),
    ("tables", tables),
    ("columns", columns),
    ("files", files),
    ("views", views),
    ("runs", runs),
    ("parts", parts),
];

fn text<T>(rows: &[T], value: impl Fn(&T) -> Option<String>) -> ArrayRef {
    Arc::new(rows.iter().map(value).collect::<StringArray>())
}

fn number<T>(rows: &[T], value: impl Fn(&T) -> u64) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| value(row) as i64)))
}

fn flag<T>(rows: &[T], value: impl Fn(&T) -> bool) -> ArrayRef {
    Arc::new(rows.iter().map(|row| Some(value(row))).collect::<BooleanArray>())
}

fn batch<'a>(columns: impl IntoIterator<Item = (&'a str, ArrayRef)>) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|(name, values)| (name, values, true)))?)
}

fn tables(shared: &Shared, snapshot: &Snapshot) -> Result<RecordBatch> {
    let tables: Vec<&Table> = published_tables(snapshot).collect();
    let names = |table: &Table, columns: &[_]| (!columns.is_empty()).then(|| table.def.names_of(columns));
    let holding_off = snapshot.clock.is_some_and(Clock::is_ahead);
    batch([
        ("name", text(&tables, |table| Some(table.def.name.clone()))),
        ("row_count", number(&tables, |table| table.rows())),
        ("dead_rows", number(&tables, |table| table.dead.len())),
        ("parts", number(&tables, |table| table.parts.len() as u64)),
        ("bytes", number(&tables, |table| table.parts.iter().map(|part| part.bytes).sum())),
        ("primary_key", text(&tables, |table| names(table, &table.def.primary_key))),
        ("distributed_by", text(&tables, |table| names(table, &table.def.distributed_by))),
        (
            "sort_key",
            text(&tables, |table| names(table, &table.def.sort_key.iter().map(|sort| sort.column).collect_vec())),
        ),
        ("partitioned_by", text(&tables, |table| names(table, &[table.def.partitioning?.column]))),
        ("expired_before", text(&tables, |table| table.def.show_partition(table.expired_before?))),
        ("retention", text(&tables, |table| Some(table.def.retention.as_ref()?.text.clone()))),
        ("retention_on_hold", flag(&tables, |table| holding_off && table.def.retention.is_some())),
        ("analyzed", flag(&tables, |table| table.statistics.is_some())),
        ("error", text(&tables, |table| Some(shared.maintenance.work.failure(&[table.def.id])?.to_string()))),
    ])
}

fn executors(shared: &Shared, _: &Snapshot) -> Result<RecordBatch> {
    let executors = shared.engine.workers.iter().flat_map(|workers| workers.activity()).collect_vec();
    batch([
        ("address", text(&executors, |executor| Some(executor.address.clone()))),
        ("tasks", number(&executors, |executor| executor.tasks)),
        ("rows_sent", number(&executors, |executor| executor.rows)),
        ("bytes_sent", number(&executors, |executor| executor.bytes)),
    ])
}

fn published_tables(snapshot: &Snapshot) -> impl Iterator<Item = &Table> {
    snapshot.published().filter_map(|relation| snapshot.table(relation.id()).ok())
}

fn columns(_: &Shared, snapshot: &Snapshot) -> Result<RecordBatch> {
    let columns = published_tables(snapshot).flat_map(|table| (0..table.def.columns.len()).map(|at| (&table.def, at)));
    let columns = columns.collect_vec();
    let key_position = |(table, at): &(&Arc<TableDef>, usize)| {
        table.primary_key.iter().position(|key| *key == table.columns[*at].id).map(|position| position as i64 + 1)
    };
    batch([
        ("table_name", text(&columns, |(table, _)| Some(table.name.clone()))),
        ("name", text(&columns, |(table, at)| Some(table.schema.field(*at).name().clone()))),
        ("default_sql", text(&columns, |(table, at)| table.columns[*at].default.clone())),
        ("key_position", Arc::new(columns.iter().map(key_position).collect::<Int64Array>())),
    ])
}

fn files(_: &Shared, snapshot: &Snapshot) -> Result<RecordBatch> {
    let files = published_tables(snapshot).flat_map(|table| table.files.values().map(move |file| (table, file)));
    let files = files.collect_vec();
    let time = |nanoseconds: fn(&FileRecord) -> i64| -> ArrayRef {
        let times = files.iter().map(|(_, file)| nanoseconds(file) / 1000);
        Arc::new(TimestampMicrosecondArray::from_iter_values(times).with_timezone(UTC))
    };
    batch([
        ("table_name", text(&files, |(table, _)| Some(table.def.name.clone()))),
        ("path", text(&files, |(_, file)| Some(file.path.clone()))),
        ("bytes", number(&files, |(_, file)| file.bytes)),
        ("modified", time(|file| file.modified)),
        ("row_count", number(&files, |(_, file)| *file.outcome.as_ref().unwrap_or(&0))),
        ("ingested_at", time(|file| file.at)),
        ("error", text(&files, |(_, file)| file.outcome.clone().err())),
    ])
}

fn views(shared: &Shared, snapshot: &Snapshot) -> Result<RecordBatch> {
    let views: Vec<&View> = snapshot.published().filter_map(|relation| snapshot.view(relation.id()).ok()).collect();
    let work = &shared.maintenance.work;
    let error = |view: &&View| {
        work.failure(&[view.def.id, view.def.table()]).or_else(|| shared.engine.views.get(snapshot, view.def.id).err())
    };
    let horizon = |view: &&View| {
        let (_, value) = shared.engine.views.get(snapshot, view.def.id).ok()?.horizon_value(view.horizon).ok()??;
        arrow::util::display::array_value_to_string(&value.to_array().ok()?, 0).ok()
    };
    batch([
        ("name", text(&views, |view| Some(view.def.name.clone()))),
        ("table_name", text(&views, |view| Some(snapshot.relation(view.def.table()).ok()?.name().to_owned()))),
        ("runs", number(&views, |view| view.totals().count() as u64)),
        ("stored_rows", number(&views, |view| view.totals().map(|run| run.rows).sum())),
        ("bytes", number(&views, |view| view.runs.iter().map(|run| run.bytes).sum())),
        ("merges", number(&views, |view| work.merge_count(view.def.id))),
        ("append_only", flag(&views, |view| view.def.append_only)),
        ("has_history", flag(&views, |view| view.has_history())),
        ("retention", text(&views, |view| Some(view.retention.as_ref()?.text.clone()))),
        ("horizon", text(&views, horizon)),
        ("analyzed", flag(&views, |view| view.statistics.is_some())),
        ("error", text(&views, |view| error(view).map(|error| error.to_string()))),
        ("time_zone", text(&views, |view| Some(view.def.definition.query.time_zone.clone()))),
        ("definition", text(&views, |view| Some(view.def.definition.query.sql.clone()))),
    ])
}

type Listed<'a> = (&'a Relation, &'a Arc<Piece>);

fn runs(_: &Shared, snapshot: &Snapshot) -> Result<RecordBatch> {
    let is_view = |relation: &Relation| matches!(relation, Relation::View(_));
    pieces(snapshot, "view_name", is_view, |runs| vec![("history", flag(runs, |(_, run)| run.place.is_history()))])
}

fn parts(_: &Shared, snapshot: &Snapshot) -> Result<RecordBatch> {
    let partition = |(table, part): &Listed| snapshot.table(table.id()).ok()?.def.show_partition(part.place.partition);
    let is_sorted = |(_, part): &Listed| matches!(part.role, Role::Part { sorted: true, .. });
    let is_table = |relation: &Relation| matches!(relation, Relation::Table(_));
    pieces(snapshot, "table_name", is_table, |parts| {
        vec![("partition_start", text(parts, partition)), ("sorted", flag(parts, is_sorted))]
    })
}

fn pieces(
    snapshot: &Snapshot,
    owner: &str,
    wanted: fn(&Relation) -> bool,
    more: impl Fn(&[Listed]) -> Vec<(&'static str, ArrayRef)>,
) -> Result<RecordBatch> {
    let relations = snapshot.published().filter(|relation| wanted(relation));
    let rows: Vec<Listed> =
        relations.flat_map(|relation| relation.pieces().map(move |piece| (relation, piece))).collect();
    let shared = [
        (owner, text(&rows, |(relation, _)| Some(relation.name().to_owned()))),
        ("id", text(&rows, |(_, piece)| Some(piece.id.to_string()))),
        ("segment", number(&rows, |(_, piece)| piece.place.segment.into())),
        ("row_count", number(&rows, |(_, piece)| piece.rows)),
        ("bytes", number(&rows, |(_, piece)| piece.bytes)),
        ("blocks", number(&rows, |(_, piece)| piece.blocks().len() as u64)),
        ("files", text(&rows, |(_, piece)| piece.batch().is_none().then(|| piece.file_names().join(" ")))),
    ];
    batch(shared.into_iter().chain(more(&rows)))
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
