//! A table's `TableProvider`.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::DFSchema;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;

use super::Access;
use crate::catalog::TableDef;
use crate::error::refuse;
use crate::exec::debug_as_name;
use crate::functions::session_zone;
use crate::storage::{Content, prune};
use crate::table::{PartScanExec, defaults, segment_holding};
use crate::write::{Destination, IngestExec};

pub struct TableSource {
    access: Access,
    def: Arc<TableDef>,
    schema: SchemaRef,
    defaults: Vec<Option<Expr>>,
}
debug_as_name!(TableSource);

impl TableSource {
    /// The table as a session in `state`'s zone sees it.
    pub fn new(access: Access, def: &Arc<TableDef>, state: &SessionState) -> crate::error::Result<Self> {
        Ok(Self {
            access,
            def: Arc::clone(def),
            schema: def.schema_in(session_zone(state.config_options())),
            defaults: defaults(state, def)?,
        })
    }

    fn only_grows(&self, statement: &str) -> Result<Arc<dyn ExecutionPlan>> {
        refuse!("{statement} is not supported: rows can only be added to {}", self.def.name)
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
        self.defaults[self.schema.fields().find(column)?.0].as_ref()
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
        let (table, positions) = (pin.table(self.def.id)?, self.def.distribution_positions());
        let segment = segment_holding(&self.def, |at| Some(self.schema.field(positions[at]).name()), filters);
        let parts =
            table.parts.iter().filter(|part| segment.is_none_or(|segment| part.segment == segment)).cloned().collect();
        // The filters are applied again above, so one that can't be compiled here just prunes nothing.
        let compile = |filter| session.create_physical_expr(filter, &DFSchema::try_from(self.schema()).ok()?).ok();
        let parts = prune(
            parts,
            Content::Parts,
            &self.schema,
            conjunction(unnormalize_cols(filters.to_vec())).and_then(compile).as_ref(),
        )
        .await?;
        let columns = projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        let schema = Arc::new(self.schema.project(&columns)?);
        Ok(Arc::new(PartScanExec::new(
            Arc::clone(&pin),
            table,
            parts,
            columns,
            schema,
            session.config().target_partitions(),
        )))
    }

    async fn insert_into(
        &self,
        _: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if operation != InsertOp::Append {
            return self.only_grows(&operation.name().to_uppercase());
        }
        let destination = Destination {
            engine: Arc::clone(&self.access.shared.engine),
            table: Arc::clone(&self.def),
            transaction: self.access.transaction.clone(),
        };
        Ok(Arc::new(IngestExec::new(input, destination)))
    }

    // DataFusion passes these hooks no filters for some restricted statements, so they must never act.
    async fn delete_from(&self, _: &dyn Session, _: Vec<Expr>) -> Result<Arc<dyn ExecutionPlan>> {
        self.only_grows("DELETE")
    }

    async fn update(&self, _: &dyn Session, _: Vec<(String, Expr)>, _: Vec<Expr>) -> Result<Arc<dyn ExecutionPlan>> {
        self.only_grows("UPDATE")
    }

    async fn truncate(&self, _: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        self.only_grows("TRUNCATE")
    }
}
