//! A table's `TableProvider`.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::DFSchema;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;
use datafusion::physical_plan::ExecutionPlan;

use super::Access;
use crate::catalog::{ColumnId, ROW_ID_NAME, TableDef};
use crate::error::refuse;
use crate::exec::debug_as_name;
use crate::functions::session_zone;
use crate::table::{PartScanExec, Projection, defaults, parts_matching, segment_holding};
use crate::write::{ConflictUpdate, Destination, IngestExec, OnConflict, Operation};

pub struct TableSource {
    pub access: Access,
    pub zone: String,
    pub def: Arc<TableDef>,
    schema: SchemaRef,
    defaults: Vec<Option<Expr>>,
}
debug_as_name!(TableSource);

impl TableSource {
    /// The table as a session in `state`'s zone sees it.
    pub fn new(access: Access, def: &Arc<TableDef>, state: &SessionState) -> crate::error::Result<Self> {
        Ok(Self {
            defaults: defaults(state, def)?,
            ..Self::for_reading(access, def, session_zone(state.config_options()))
        })
    }

    pub(super) fn for_reading(access: Access, def: &Arc<TableDef>, zone: &str) -> Self {
        Self { access, def: Arc::clone(def), schema: def.schema_in(zone), zone: zone.to_owned(), defaults: Vec::new() }
    }

    /// With each row's id as a last column.
    pub(super) fn with_row_ids(self) -> Self {
        let fields =
            self.schema.fields().iter().cloned().chain([Field::new(ROW_ID_NAME, DataType::UInt64, false).into()]);
        Self { schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())), ..self }
    }

    /// The ids of the columns that a scan with this projection reads.
    pub fn column_ids(&self, projection: Option<&Vec<usize>>) -> Vec<ColumnId> {
        let all: Vec<_> = self.def.part_columns().take(self.schema.fields().len()).collect();
        projection.map_or(all.clone(), |positions| positions.iter().map(|position| all[*position]).collect())
    }

    /// DataFusion passes its hooks no filters for some restricted statements, so they must never act.
    fn needs_own_planner(&self, statement: &str) -> Result<Arc<dyn ExecutionPlan>> {
        refuse!("{statement} of {} can't be run from a plain SessionContext; run it with Database::sql", self.def.name)
    }
}

#[async_trait]
impl TableProvider for TableSource {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn get_column_default(&self, column: &str) -> Option<&Expr> {
        self.defaults.get(self.schema.fields().find(column)?.0)?.as_ref()
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let pin = self.access.pin_for(session).await?;
        let (table, columns) = (pin.table(self.def.id)?, self.column_ids(projection));
        let schema = projection.map_or(Ok(self.schema()), |positions| self.schema.project(positions).map(Arc::new))?;
        if let Some((_, dropped)) =
            columns.iter().zip(schema.fields()).find(|(id, _)| !table.def.part_columns().any(|column| column == **id))
        {
            refuse!("column {} of {} has been dropped", dropped.name(), self.def.name);
        }
        let positions = self.def.positions(&self.def.distributed_by);
        let segment = segment_holding(&self.def, |at| Some(self.schema.field(positions[at]).name()), filters);
        let parts = table
            .parts
            .iter()
            .filter(|part| segment.is_none_or(|segment| part.place.segment == segment))
            .cloned()
            .collect();
        // The filters are applied again above, so one that can't be compiled here just prunes nothing.
        let compile = |filter| {
            let filter = session.create_physical_expr(filter, &DFSchema::try_from(self.schema()).ok()?).ok()?;
            let marked = self.def.part_schema();
            let marked = self
                .schema
                .fields()
                .iter()
                .zip(marked.fields())
                .map(|(seen, stored)| seen.as_ref().clone().with_metadata(stored.metadata().clone()));
            PruningPredicateBuilder::new()
                .with_file_schema(Arc::new(Schema::new(marked.collect::<Vec<_>>())))
                .build(filter)
        };
        let predicate = conjunction(unnormalize_cols(filters.to_vec())).and_then(compile);
        let parts = parts_matching(&self.def, parts, predicate.as_deref()).await?;
        let projection = Projection::new(&self.def, columns, schema);
        let (workers, rows) = (&self.access.shared.engine.workers, parts.iter().map(|part| part.rows).sum());
        let tasks = workers.as_ref().filter(|_| self.access.pin.is_some()).and_then(|workers| workers.tasks_for(rows));
        Ok(Arc::new(PartScanExec::new(
            Arc::clone(&pin),
            table,
            parts,
            projection,
            session.config().target_partitions().max(tasks.unwrap_or(0)),
        )))
    }

    async fn insert_into(
        &self,
        session: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if !self.access.pin_for(session).await?.table(self.def.id)?.def.part_columns().eq(self.def.part_columns()) {
            refuse!("the columns of {} have changed; get its provider again", self.def.name);
        }
        let on_conflict = match operation {
            InsertOp::Append => OnConflict::Fail,
            InsertOp::Replace if !self.def.primary_key.is_empty() => {
                OnConflict::Update(ConflictUpdate::replacing(&self.def).into())
            }
            InsertOp::Replace => refuse!("{} has no primary key, so there is no row to replace", self.def.name),
            InsertOp::Overwrite => {
                refuse!("INSERT OVERWRITE is not supported; run TRUNCATE and INSERT in one transaction")
            }
        };
        let destination = Destination {
            engine: Arc::clone(&self.access.shared.engine),
            table: Arc::clone(&self.def),
            transaction: self.access.transaction.clone(),
        };
        Ok(Arc::new(IngestExec::new(input, destination, Operation::Insert(on_conflict))))
    }

    async fn delete_from(&self, _: &dyn Session, _: Vec<Expr>) -> Result<Arc<dyn ExecutionPlan>> {
        self.needs_own_planner("DELETE")
    }

    async fn update(&self, _: &dyn Session, _: Vec<(String, Expr)>, _: Vec<Expr>) -> Result<Arc<dyn ExecutionPlan>> {
        self.needs_own_planner("UPDATE")
    }

    async fn truncate(&self, _: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        self.needs_own_planner("TRUNCATE")
    }
}
