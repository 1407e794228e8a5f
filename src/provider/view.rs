//! A continuous view's `TableProvider`, over its sorted runs.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::view::ViewTable;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::error::Result;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, Operator, TableProviderFilterPushDown, TableType,
};
use datafusion::physical_expr::conjunction_opt;
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;
use datafusion::physical_plan::ExecutionPlan;
use itertools::Itertools;

use super::Access;
use crate::catalog::ViewDef;
use crate::error::refuse;
use crate::exec::debug_as_name;
use crate::storage::{Role, prune};
use crate::table::segment_holding;
use crate::view::{CompiledView, FinalAggregateExec, KeyFilter, RunReader, RunScanExec, Shape};

/// A view that DataFusion plans as part of the query that reads it.
pub fn inlined(plan: LogicalPlan, sql: String) -> Result<Arc<dyn TableProvider>> {
    // The planner drops a view's ORDER BY unless a limit is above it. The optimizer drops this one, which limits nothing.
    let sorts = plan.exists(|node| Ok(matches!(node, LogicalPlan::Sort(_))))?;
    let plan = if sorts { LogicalPlanBuilder::from(plan).limit(0, None)?.build()? } else { plan };
    Ok(Arc::new(ViewTable::new(plan, Some(sql))))
}

pub struct ViewSource {
    access: Access,
    def: Arc<ViewDef>,
    view: Arc<CompiledView>,
    shape: Shape,
}
debug_as_name!(ViewSource);

impl ViewSource {
    /// The view's groups, before anything that its query does with them.
    pub fn groups(access: Access, def: &Arc<ViewDef>, view: &Arc<CompiledView>) -> Self {
        Self { access, def: Arc::clone(def), view: Arc::clone(view), shape: view.groups.clone() }
    }

    /// The view itself.
    pub fn into_view(self) -> crate::error::Result<Arc<dyn TableProvider>> {
        let (view, sql) = (Arc::clone(&self.view), self.def.query.sql.clone());
        Ok(match &view.direct {
            Some(shape) => Arc::new(Self { shape: shape.clone(), ..self }),
            // DataFusion inlines this plan, and pushes filters on keys through it to the groups.
            None => inlined(view.read_plan(Arc::new(self))?, sql)?,
        })
    }

    fn key_of(&self, column: &Column) -> Option<usize> {
        Some(self.shape.sources[self.shape.schema.fields().find(&column.name)?.0])
            .filter(|source| *source < self.view.layout.key_count)
    }

    fn key_filter(
        &self,
        session: &dyn Session,
        filters: &[Expr],
        keys: &SchemaRef,
        horizon: Option<i64>,
    ) -> Result<Option<KeyFilter>> {
        let compile = |filter: Expr| {
            let on_keys = filter.transform_up(|expr| {
                let key = expr.try_as_col().and_then(|column| self.key_of(column));
                Ok(key.map_or(Transformed::no(expr), |key| {
                    Transformed::yes(Column::new_unqualified(keys.field(key).name()).into())
                }))
            })?;
            session.create_physical_expr(on_keys.data, &DFSchema::try_from(Arc::clone(keys))?)
        };
        let fixed_key = |filter: &Expr| match filter {
            Expr::BinaryExpr(test) if test.op == Operator::Eq => self.key_of(test.left.try_as_col()?),
            _ => None,
        };
        let (asked, recent) = (conjunction(filters.to_vec()), self.view.within_horizon(horizon)?);
        let text = asked.iter().map(Expr::to_string).chain(recent.iter().map(ToString::to_string)).join(" AND ");
        let expr = conjunction_opt(recent.into_iter().chain(asked.map(compile).transpose()?));
        Ok(expr.map(|expr| KeyFilter { expr, text, fixed_keys: filters.iter().filter_map(fixed_key).collect() }))
    }
}

#[async_trait]
impl TableProvider for ViewSource {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.shape.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn get_table_definition(&self) -> Option<&str> {
        Some(&self.def.query.sql)
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        // A filter on keys keeps or drops all of a group's states, so it can run before they are merged.
        let on_keys = |filter: &Expr| {
            let has_subquery = filter
                .exists(|expr| Ok(matches!(expr, Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_))));
            filter.any_column_refs()
                && !filter.is_volatile()
                && matches!(has_subquery, Ok(false))
                && filter.column_refs().into_iter().all(|column| self.key_of(column).is_some())
        };
        Ok(filters
            .iter()
            .map(|filter| {
                if on_keys(filter) {
                    TableProviderFilterPushDown::Exact
                } else {
                    TableProviderFilterPushDown::Unsupported
                }
            })
            .collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (pin, layout) = (self.access.pin_for(session).await?, &self.view.layout);
        let (stored, keys) = (pin.view(self.def.id)?, Arc::new(Schema::new(layout.keys().to_vec())));
        let name_of = |at: usize| {
            let key = self.view.distribution_keys.as_ref()?[at];
            Some(self.shape.schema.field(self.shape.sources.iter().position(|source| *source == key)?).name())
        };
        let segment = segment_holding(&self.view.table, name_of, filters);
        let runs =
            stored.totals().filter(|run| segment.is_none_or(|segment| run.place.segment == segment)).cloned().collect();
        let filter = self.key_filter(session, filters, &keys, stored.horizon)?;
        let predicate = filter
            .as_ref()
            .and_then(|filter| PruningPredicateBuilder::new().with_file_schema(keys).build(Arc::clone(&filter.expr)));
        let runs = prune(runs, predicate.as_deref()).await?;

        let columns = projection.cloned().unwrap_or_else(|| (0..self.shape.sources.len()).collect());
        let aggregate_of = |column: &usize| self.shape.sources[*column].checked_sub(layout.key_count);
        // With no keys, the row count keeps the batches from having no columns. Revisions are marked in it.
        let needs_count = layout.key_count == 0 || runs.iter().any(|run| run.role == Role::Revision);
        let wanted =
            columns.iter().filter_map(aggregate_of).chain(needs_count.then_some(0)).sorted().dedup().collect_vec();
        let source = |column: &usize| {
            aggregate_of(column).map_or(self.shape.sources[*column], |at| {
                layout.key_count + wanted.partition_point(|other| *other < at)
            })
        };
        let shape = Shape {
            schema: Arc::new(self.shape.schema.project(&columns)?),
            sources: columns.iter().map(source).collect(),
        };
        let memory = self.access.shared.engine.storage.files().memory().reserve("Runfold view scan");
        let scan =
            RunScanExec::new(Arc::clone(&pin), stored, runs, RunReader::selecting(layout, &wanted)?, filter, memory);
        Ok(Arc::new(FinalAggregateExec::new(scan, shape, self.view.distribution_keys.is_none())))
    }

    async fn insert_into(
        &self,
        _: &dyn Session,
        _: Arc<dyn ExecutionPlan>,
        _: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        refuse!("{} is a view; insert into its table, {}", self.def.name, self.view.table.name)
    }
}
