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
    Expr, LogicalPlan, LogicalPlanBuilder, Operator, TableProviderFilterPushDown, TableType, cast,
};
use datafusion::physical_expr::conjunction_opt;
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;
use datafusion::physical_plan::ExecutionPlan;

use super::{Access, TableSource};
use crate::catalog::ViewDef;
use crate::dialect::may_claim_order;
use crate::error::refuse;
use crate::exec::debug_as_name;
use crate::rollup::is_key_filter;
use crate::storage::{Piece, Role, View, prune};
use crate::table::segment_holding;
use crate::view::{
    CompiledView, Demand, Edges, FinalAggregateExec, KeyFilter, RunScanExec, RunSelection, Shape, passes,
};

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
    /// Set if it must give the groups of the table's own rows, within these bounds.
    demand: Option<Demand>,
}
debug_as_name!(ViewSource);

impl ViewSource {
    pub fn new(access: Access, def: &Arc<ViewDef>, view: &Arc<CompiledView>, shape: &Shape) -> Self {
        Self { access, def: Arc::clone(def), view: Arc::clone(view), shape: shape.clone(), demand: None }
    }

    /// The view's stored groups, before anything that its query does with them.
    pub fn groups(access: Access, def: &Arc<ViewDef>, view: &Arc<CompiledView>) -> Self {
        Self::new(access, def, view, &view.groups)
    }

    pub fn standing_in_for_table(self, demand: Demand) -> Self {
        Self { demand: Some(demand), ..self }
    }

    /// The view itself.
    pub fn into_view(self) -> crate::error::Result<Arc<dyn TableProvider>> {
        let Self { access, def, view, .. } = self;
        let source = |shape: &Shape| Arc::new(Self::new(access.clone(), &def, &view, shape)) as _;
        let dimension = |name: &str| {
            let table = &def.definition.dimensions.iter().find(|source| source.table.name == name)?.table;
            Some(Arc::new(TableSource::for_reading(access.clone(), table, &def.definition.query.time_zone)) as _)
        };
        Ok(match &view.direct {
            Some(shape) => source(shape),
            // DataFusion inlines this plan, and pushes filters on keys through it to the groups.
            None => inlined(view.read_plan(source, dimension)?, def.definition.query.sql.clone())?,
        })
    }

    fn key_of(&self, column: &Column) -> Option<usize> {
        self.shape.outputs[self.shape.schema.fields().find(&column.name)?.0].key()
    }

    fn key_filter(&self, session: &dyn Session, filters: &[Expr], keys: &SchemaRef) -> Result<Option<KeyFilter>> {
        let compile = |filter: Expr| {
            let on_keys = filter.transform_up(|expr| {
                let Some((column, key)) = expr.try_as_col().and_then(|column| Some((column, self.key_of(column)?)))
                else {
                    return Ok(Transformed::no(expr));
                };
                let (stored, seen) = (keys.field(key), self.shape.schema.field_with_name(&column.name)?.data_type());
                // The query may see a time in another zone.
                let value = Column::new_unqualified(stored.name()).into();
                Ok(Transformed::yes(if stored.data_type() == seen { value } else { cast(value, seen.clone()) }))
            })?;
            session.create_physical_expr(on_keys.data, &DFSchema::try_from(Arc::clone(keys))?)
        };
        let fixed_key = |filter: &Expr| match filter {
            Expr::BinaryExpr(test) if test.op == Operator::Eq => self.key_of(test.left.try_as_col()?),
            _ => None,
        };
        let Some(filter) = conjunction(filters.to_vec()) else { return Ok(None) };
        Ok(Some(KeyFilter {
            text: filter.to_string(),
            expr: compile(filter)?,
            fixed_keys: filters.iter().filter_map(fixed_key).collect(),
        }))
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
        Some(&self.def.definition.query.sql)
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let on_keys = |filter| is_key_filter(filter, |column| self.key_of(column).is_some());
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
        let (pin, view, engine) = (self.access.pin_for(session).await?, &self.view, &self.access.shared.engine);
        let stored = if self.demand.is_some() { pin.view(self.def.id).ok() } else { Some(pin.view(self.def.id)?) };
        let name_of = |at: usize| {
            let key = view.distribution_keys.as_ref()?[at];
            Some(
                self.shape.schema.field(self.shape.outputs.iter().position(|output| output.key() == Some(key))?).name(),
            )
        };
        let segment = segment_holding(&view.table, name_of, filters);
        let may_match = |piece: &Arc<Piece>| segment.is_none_or(|segment| piece.place.segment == segment);
        let runs = stored.into_iter().flat_map(View::totals).filter(|run| may_match(run)).cloned().collect();
        let keys = Arc::new(Schema::new(view.layout.keys().to_vec()));
        // Standing in for the table, it makes the groups before the horizon afresh.
        let horizon = stored.filter(|_| self.demand.is_none()).and_then(|stored| stored.horizon);
        let recent = view.within_horizon(horizon)?;
        let filter = self.key_filter(session, filters, &keys)?;
        let predicate = conjunction_opt(recent.iter().chain(filter.iter().map(|filter| &filter.expr)).cloned());
        let predicate =
            predicate.and_then(|filter| PruningPredicateBuilder::new().with_file_schema(keys).build(filter));
        let mut runs = prune(runs, predicate.as_deref()).await?;

        let columns = projection.cloned().unwrap_or_else(|| (0..self.shape.outputs.len()).collect());
        // With no keys, the row count keeps the batches from having no columns. Revisions are marked in it.
        let (shape, wanted) = self
            .shape
            .project(&columns, view.layout.key_count == 0 || runs.iter().any(|run| run.role == Role::Revision))?;
        let selection = RunSelection { view: self.def.id, aggregates: wanted, horizon };
        let (mut reader, mut edges, mut is_plain) = (selection.reader(view)?, None, true);
        if let Some(demand) = &self.demand {
            let (table, now) = (
                pin.table(self.def.table())?,
                session.execution_props().query_execution_start_time.unwrap_or_else(chrono::Utc::now),
            );
            let coverage = view.coverage(stored, table, demand, now, &|| Arc::clone(session.config().options()))?;
            let (covered, test) = coverage.covered(view, runs).await?;
            is_plain = test.is_none();
            (runs, reader) = (covered, reader.keeping(test));
            let (mut parts, feed) = coverage.edges(view, table, view.feed.selecting(&selection.aggregates)?).await?;
            parts.retain(may_match);
            edges = (!parts.is_empty()).then(|| Edges {
                parts,
                dead: table.dead.clone(),
                feed: Arc::new(feed.keeping(filter.as_ref().map(|filter| passes(Arc::clone(&filter.expr))))),
                files: Arc::clone(engine.storage.files()),
                threads: session.config().target_partitions(),
                text: coverage.describe_edges(),
            });
        }
        let memory = engine.storage.files().memory().reserve("Runfold view scan");
        let selection = (is_plain && edges.is_none()).then_some(selection);
        let mut scan =
            RunScanExec::new(Arc::clone(&pin), (&self.def.name, stored), runs, edges, reader, filter, memory);
        scan.selection = selection;
        Ok(Arc::new(FinalAggregateExec::new(scan, shape, view.distribution_keys.is_none(), may_claim_order(session))))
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
