//! The plan that merges a view's states into a query's groups.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, TableReference};
use datafusion::datasource::provider_as_source;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::utils::{split_conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Aggregate, Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, Projection, lit};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::LoweredAggregateBuilder;
use itertools::Itertools;

use super::star::group_column;
use super::{Derived, Rollup, Step, key_column};
use crate::error::{Error, Result};
use crate::functions::aggregate::{self, Factory};

type Physical = Arc<dyn PhysicalExpr>;

/// The name of the column that holds the states for a query's aggregate.
pub fn state_column(aggregate: usize) -> String {
    format!("state{aggregate}")
}

/// A call's aggregators, its arguments and ordering columns, and its filter. `label` names it in errors.
pub fn compile_call(
    call: &Expr,
    label: &str,
    input: &DFSchema,
    properties: &ExecutionProps,
) -> Result<(Factory, Vec<Physical>, Option<Physical>)> {
    let context = PhysicalPlanningContext::default();
    let lowered =
        LoweredAggregateBuilder::new(call, input, input.as_arrow(), properties, &context).with_name(label).build()?;
    let mut arguments = lowered.aggregate.expressions();
    arguments.extend(lowered.aggregate.order_bys().iter().map(|sort| Arc::clone(&sort.expr)));
    Ok((aggregate::factory(lowered.aggregate, input.as_arrow())?, arguments, lowered.filter))
}

/// `values` of `input`, under the names of `schema`.
pub fn named_as(input: LogicalPlan, values: impl IntoIterator<Item = Expr>, schema: &DFSchema) -> Result<LogicalPlan> {
    let named = values
        .into_iter()
        .zip(schema.iter())
        .map(|(value, (table, field))| value.alias_qualified(table.cloned(), field.name()));
    Ok(LogicalPlan::Projection(Projection::try_new(named.collect(), Arc::new(input))?))
}

/// A scan of a provider under a bare name.
pub fn scan_of(name: &str, provider: Arc<dyn TableProvider>) -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(provider), None)?.build()?)
}

/// Puts what `replacement` gives in place of each node, from the bottom up and in subqueries too.
/// The columns must be the same, but may newly take NULL.
pub fn replace_nodes(
    plan: LogicalPlan,
    replacement: impl Fn(&LogicalPlan) -> Result<Option<LogicalPlan>>,
) -> Result<LogicalPlan> {
    let mut has_changed = false;
    let visit = |node: LogicalPlan| {
        let node = if has_changed { node.recompute_schema()? } else { node };
        let new = replacement(&node)?;
        has_changed |= new.is_some();
        Ok(Transformed::new_transformed(new.unwrap_or(node), has_changed))
    };
    Ok(plan.transform_up_with_subqueries(visit)?.data)
}

/// Whether a view's scan can apply a filter. One on keys keeps or drops all of a group's states, so it can run before they are merged.
pub fn is_key_filter(filter: &Expr, is_key: impl Fn(&Column) -> bool) -> bool {
    let needs_plan = filter.exists(|expr| {
        Ok(matches!(
            expr,
            Expr::ScalarSubquery(_)
                | Expr::InSubquery(_)
                | Expr::Exists(_)
                | Expr::SetComparison(_)
                | Expr::OuterReferenceColumn(..)
        ))
    });
    filter.any_column_refs()
        && !filter.is_volatile()
        && matches!(needs_plan, Ok(false))
        && filter.column_refs().into_iter().all(is_key)
}

impl Rollup {
    fn merges_whole_states(&self) -> bool {
        self.sets.is_none()
            && self.aggregates.iter().all(|derived| matches!(derived, Derived::Merge { filter: None, .. }))
    }

    /// If the query is just the total of some of the view's groups, the filters that pick them.
    pub fn total_filters(&self) -> Option<Vec<Expr>> {
        let of_step = |step: &Step| match step {
            Step::Filter(filter) if split_conjunction(filter).into_iter().all(|test| is_key_filter(test, |_| true)) => {
                Some(split_conjunction_owned(filter.clone()))
            }
            _ => None,
        };
        let is_total = self.keys.is_empty() && !self.key_types.is_empty() && self.merges_whole_states();
        is_total
            .then(|| self.steps.iter().map(of_step).collect::<Option<Vec<_>>>())
            .flatten()
            .map(|filters| filters.concat())
    }

    /// Whether each of the query's groups is one of the view's, so that nothing is left to merge.
    pub fn keeps_groups(&self) -> bool {
        // Without keys, a filter must still leave one row.
        self.steps.iter().all(|step| matches!(step, Step::Filter(_)) && !self.keys.is_empty())
            && self.key_types.is_empty() == self.keys.is_empty()
            && self.merges_whole_states()
            && (0..self.key_types.len()).all(|key| self.keys.contains(&key_column(key)))
    }

    /// The query's groups: its keys, any grouping id, and its aggregates.
    ///
    /// `source` has the view's keys, and a [`state_column`] for each aggregate that has one of `factories`.
    /// If the query [keeps the view's groups](Self::keeps_groups), those hold results and not states.
    pub fn plan(&self, source: LogicalPlan, factories: &[Option<Factory>]) -> Result<(LogicalPlan, Vec<Expr>)> {
        let mut rows = LogicalPlanBuilder::from(source);
        for step in &self.steps {
            rows = match step {
                Step::Filter(filter) => rows.filter(filter.clone())?,
                Step::Join { dimension, kind, on } => {
                    rows.join_on(LogicalPlan::clone(dimension), *kind, [on.clone().unwrap_or(lit(true))])?
                }
            };
        }
        let states = |at: usize| Expr::Column(Column::new_unqualified(state_column(at)));
        if self.keeps_groups() {
            return Ok((
                rows.build()?,
                self.keys.iter().cloned().chain((0..self.aggregates.len()).map(states)).collect(),
            ));
        }
        // Two of the query's keys may have become one expression, so each gets a column first.
        let keyed = self.keys.iter().enumerate().map(|(at, key)| key.clone().alias(group_column(at).to_string()));
        let columns = rows.schema().columns().into_iter().map(Expr::Column).chain(keyed).collect_vec();
        let rows = rows.project(columns)?.build()?;
        let keys = self
            .sets
            .clone()
            .map_or_else(|| (0..self.keys.len()).map(group_column).collect(), |sets| vec![Expr::GroupingSet(sets)]);
        let call = |(at, (derived, factory)): (usize, (&Derived, &Option<Factory>))| {
            let call = match (derived, factory) {
                (Derived::Merge { call: Expr::AggregateFunction(original), filter, .. }, Some(factory)) => {
                    let merge = aggregate::merge_function(&original.func, factory)?.call(vec![states(at)]);
                    filter.clone().map_or(Ok(merge.clone()), |filter| merge.filter(filter).build())?
                }
                (Derived::OfKeys(call), _) => call.clone(),
                _ => return Err(Error::internal("an aggregate has no states")),
            };
            Ok(call.alias(format!("value{at}")))
        };
        let calls = self.aggregates.iter().zip(factories).enumerate().map(call).collect::<Result<_>>()?;
        let groups = LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(rows), keys, calls)?);
        let columns = groups.schema().columns().into_iter().map(Expr::Column).collect();
        Ok((groups, columns))
    }
}
