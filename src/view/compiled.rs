//! A view's definition, planned once: physical expressions for ingest, and a plan for reading.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::empty::EmptyTable;
use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList, MemorySchemaProvider,
    SchemaProvider, TableProvider,
};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, TableReference};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::functions_aggregate::all_default_aggregate_functions;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::LoweredAggregateBuilder;
use futures::FutureExt;

use super::key_sources::KeySource;
use super::merge::{Layout, StateColumns};
use super::split;
use crate::catalog::{ColumnId, QueryText, TableDef};
use crate::dialect::{self, CATALOG, SCHEMA};
use crate::error::{Error, Result, refuse};
use crate::functions::aggregate;
use crate::table::Projection;

type Physical = Arc<dyn PhysicalExpr>;

pub struct CompiledView {
    pub name: String,
    /// As it was when the view was defined.
    pub table: Arc<TableDef>,
    /// The table's columns that the expressions read, in the view's zone.
    pub input: Projection,
    pub(super) filters: Vec<Physical>,
    pub(super) keys: Vec<Physical>,
    /// What each key is of the table's columns.
    pub(super) key_sources: Vec<KeySource>,
    /// One for each of the layout's aggregates.
    pub(super) inputs: Vec<AggregateInputs>,
    pub layout: Layout,
    /// Which key each distribution column is, if all are keys. No group then spans two segments.
    pub distribution_keys: Option<Vec<usize>>,
    /// The lowest aggregate's output.
    pub groups: Shape,
    /// The view's own output, if it only picks and renames from `groups`.
    pub direct: Option<Shape>,
    /// Which key each of the view's own columns is.
    pub output_keys: Vec<Option<usize>>,
    grouping: Aggregate,
    plan: LogicalPlan,
}

pub(super) struct AggregateInputs {
    pub arguments: Vec<Physical>,
    pub filter: Option<Physical>,
}

/// Columns that come straight from runs.
#[derive(Clone)]
pub struct Shape {
    pub schema: SchemaRef,
    /// For each column, a position among the keys followed by the layout's aggregates.
    pub sources: Vec<usize>,
}

impl CompiledView {
    pub(super) fn compile(state: &SessionState, name: &str, table: &Arc<TableDef>, query: &QueryText) -> Result<Self> {
        let mut state = dialect::in_zone(state, &query.time_zone)?;
        let in_zone = table.schema_in(&query.time_zone);
        state.register_catalog_list(catalog_of(&table.name, Arc::clone(&in_zone))?);
        let plan = dialect::replan(&state, query)
            .now_or_never()
            .ok_or_else(|| Error::internal("planning a view had to wait"))??;
        let plan = dialect::analyze(&state, plan)?;
        let grouping = split::lowest_grouping(&plan)?;
        let below = split::below(&grouping)?;

        let used: HashSet<&str> = below
            .filters
            .iter()
            .chain(&below.keys)
            .chain(&below.aggregates)
            .flat_map(Expr::column_refs)
            .map(|column| column.name.as_str())
            .collect();
        let positions: Vec<usize> =
            (0..table.columns.len()).filter(|at| used.contains(in_zone.field(*at).name().as_str())).collect();
        let input_schema = Arc::new(in_zone.project(&positions)?);
        let input = Arc::new(DFSchema::try_from(Arc::clone(&input_schema))?);
        let physical =
            |expr: &Expr| Ok(state.create_physical_expr(dialect::simplify(&state, expr.clone(), &input)?, &input)?);
        let keys = below.keys.iter().map(physical).collect::<Result<Vec<_>>>()?;

        let labels = grouping.schema.fields()[keys.len()..].iter().map(|field| field.name().as_str());
        let (layout, inputs, sources) = lay_out(&state, &input, &keys, below.aggregates.iter().zip(labels))?;
        let group_field = |(at, field): (usize, &Arc<Field>)| {
            Field::new(format!("group{at}"), field.data_type().clone(), field.is_nullable() || at < keys.len())
        };
        let groups = Shape {
            schema: Arc::new(Schema::new(
                grouping.schema.fields().iter().enumerate().map(group_field).collect::<Vec<_>>(),
            )),
            sources,
        };
        let key_of = |column: &ColumnId| {
            let name = in_zone.field(table.position(*column)?).name();
            below.keys.iter().position(|key| key.try_as_col().is_some_and(|key| key.name == *name))
        };
        let key_source =
            |key: &Expr| Ok(KeySource::of(&dialect::simplify(&state, key.clone(), &input)?, &input_schema));
        Ok(Self {
            key_sources: below.keys.iter().map(key_source).collect::<Result<_>>()?,
            output_keys: output_sources(&plan, true)
                .unwrap_or_default()
                .into_iter()
                .map(|at| at.filter(|at| *at < keys.len()))
                .collect(),
            name: name.to_owned(),
            table: Arc::clone(table),
            input: Projection::new(table, positions.iter().map(|at| table.columns[*at].id), Arc::clone(&input_schema)),
            filters: below.filters.iter().map(physical).collect::<Result<_>>()?,
            layout,
            keys,
            inputs,
            distribution_keys: table.distributed_by.iter().map(key_of).collect(),
            direct: direct_shape(&plan, &groups),
            groups,
            grouping,
            plan,
        })
    }

    /// The view's query, reading its groups from a provider shaped like [`Self::groups`].
    pub fn read_plan(&self, groups: Arc<dyn TableProvider>) -> Result<LogicalPlan> {
        let stored =
            LogicalPlanBuilder::scan(TableReference::bare(self.name.as_str()), provider_as_source(groups), None)?;
        let renamed = stored
            .schema()
            .columns()
            .into_iter()
            .zip(self.grouping.schema.iter())
            .map(|(column, (table, field))| Expr::Column(column).alias_qualified(table.cloned(), field.name()));
        let stored = stored.project(renamed)?.build()?;
        let replaced = self.plan.clone().transform_down(|node| {
            Ok(if split::is_lowest_grouping(&node) {
                Transformed::new(stored.clone(), true, TreeNodeRecursion::Jump)
            } else {
                Transformed::no(node)
            })
        })?;
        Ok(replaced.data.transform_up(|node| node.recompute_schema().map(Transformed::yes))?.data)
    }

    /// The groups computed afresh from a provider of the table in the view's zone.
    pub fn recompute_plan(&self, table: Arc<dyn TableProvider>) -> Result<LogicalPlan> {
        let swap_source = |mut node: LogicalPlan| {
            if let LogicalPlan::TableScan(scan) = &mut node {
                scan.source = provider_as_source(Arc::clone(&table));
            }
            Ok(Transformed::yes(node))
        };
        Ok(LogicalPlan::Aggregate(self.grouping.clone()).transform_up(swap_source)?.data)
    }
}

/// A catalog of one empty table, so that a definition can name nothing else.
fn catalog_of(table: &str, columns: SchemaRef) -> Result<Arc<dyn CatalogProviderList>> {
    let (schema, catalog, list) =
        (MemorySchemaProvider::new(), MemoryCatalogProvider::new(), MemoryCatalogProviderList::new());
    schema.register_table(table.to_owned(), Arc::new(EmptyTable::new(columns)))?;
    catalog.register_schema(SCHEMA, Arc::new(schema))?;
    list.register_catalog(CATALOG.to_owned(), Arc::new(catalog));
    Ok(Arc::new(list))
}

/// The runs' layout, what feeds each of its aggregates, and the source of each key and call.
fn lay_out<'a>(
    state: &SessionState,
    input: &Arc<DFSchema>,
    keys: &[Physical],
    calls: impl Iterator<Item = (&'a Expr, &'a str)>,
) -> Result<(Layout, Vec<AggregateInputs>, Vec<usize>)> {
    let key_field =
        |(at, key): (usize, &Physical)| Ok(Field::new(format!("key{at}"), key.data_type(input.as_arrow())?, true));
    let mut fields = keys.iter().enumerate().map(key_field).collect::<Result<Vec<_>>>()?;
    let (mut stored, mut inputs, mut aggregates) = (Vec::new(), Vec::new(), Vec::new());
    let mut store = |call: &Expr, label: &str| -> Result<usize> {
        if !stored.contains(call) {
            let ((feed, factory), first) = (compile_aggregate(state, call, label, input)?, fields.len());
            for column in factory()?.state()? {
                fields.push(Field::new(
                    format!("state{}", fields.len() - keys.len()),
                    column.data_type().clone(),
                    true,
                ));
            }
            stored.push(call.clone());
            inputs.push(feed);
            aggregates.push(StateColumns { factory, columns: first..fields.len() });
        }
        Ok(keys.len() + stored.iter().take_while(|known| *known != call).count())
    };
    store(&state.udaf("count")?.call(vec![lit(1i64)]), "count(*)")?;
    let sources =
        (0..keys.len()).map(Ok).chain(calls.map(|(call, label)| store(call, label))).collect::<Result<_>>()?;
    Ok((Layout { schema: Arc::new(Schema::new(fields)), key_count: keys.len(), aggregates }, inputs, sources))
}

fn compile_aggregate(
    state: &SessionState,
    call: &Expr,
    label: &str,
    input: &Arc<DFSchema>,
) -> Result<(AggregateInputs, aggregate::Factory)> {
    let Expr::AggregateFunction(function) = call else {
        return Err(Error::internal(format!("{call} is not an aggregate")));
    };
    check_mergeable(function)?;
    // Only the arguments are simplified: a function may simplify itself into others with other states.
    let call = call.clone().map_children(|child| dialect::simplify(state, child, input).map(Transformed::yes))?.data;
    let context = PhysicalPlanningContext::default();
    let lowered = LoweredAggregateBuilder::new(&call, input, input.as_arrow(), state.execution_props(), &context)
        .with_name(label)
        .build()?;
    let mut arguments = lowered.aggregate.expressions();
    arguments.extend(lowered.aggregate.order_bys().iter().map(|sort| Arc::clone(&sort.expr)));
    Ok((
        AggregateInputs { arguments, filter: lowered.filter },
        aggregate::factory(lowered.aggregate, input.as_arrow())?,
    ))
}

fn check_mergeable(call: &AggregateFunction) -> Result<()> {
    let (name, ordered) = (call.func.name(), !call.params.order_by.is_empty());
    if aggregate::is_builtin(&call.func) {
        if matches!(name, "first_value" | "last_value") && !ordered {
            refuse!("{name} without ORDER BY depends on the order in which rows arrive; write {name}(x ORDER BY time)");
        }
    } else if all_default_aggregate_functions().contains(&call.func) {
        refuse!("{name} has no state that can be stored and merged in any order; use it in a plain query");
    } else if ordered || call.params.distinct {
        refuse!("{name} is registered by this program, and such an aggregate takes no DISTINCT or ORDER BY in a view");
    }
    Ok(())
}

/// Which column of the lowest grouping each of `node`'s is, if it is one. Without `any_steps`,
/// `None` unless `node` only picks and renames columns.
fn output_sources(node: &LogicalPlan, any_steps: bool) -> Option<Vec<Option<usize>>> {
    let count = node.schema().fields().len();
    match node {
        _ if split::is_lowest_grouping(node) => Some((0..count).map(Some).collect()),
        LogicalPlan::SubqueryAlias(alias) => output_sources(&alias.input, any_steps),
        LogicalPlan::Projection(projection) => {
            let (below, schema) = (output_sources(&projection.input, any_steps)?, projection.input.schema());
            Some(
                projection
                    .expr
                    .iter()
                    .map(|expr| {
                        below[schema.maybe_index_of_column(expr.clone().unalias_nested().data.try_as_col()?)?]
                    })
                    .collect(),
            )
        }
        LogicalPlan::Filter(_) | LogicalPlan::Sort(_) | LogicalPlan::Limit(_) | LogicalPlan::Window(_) if any_steps => {
            let mut sources = output_sources(node.inputs()[0], any_steps)?;
            sources.resize(count, None);
            Some(sources)
        }
        _ => None,
    }
}

fn direct_shape(plan: &LogicalPlan, groups: &Shape) -> Option<Shape> {
    let picks: Vec<usize> = output_sources(plan, false)?.into_iter().collect::<Option<_>>()?;
    let fields: Vec<Field> = picks
        .iter()
        .zip(plan.schema().fields())
        .map(|(&at, field)| groups.schema.field(at).clone().with_name(field.name()))
        .collect();
    Some(Shape { schema: Arc::new(Schema::new(fields)), sources: picks.iter().map(|&at| groups.sources[at]).collect() })
}
