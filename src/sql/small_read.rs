//! A small read of a view is one stream, which runs as it is first planned.
//!
//! The physical optimizer would spend an eighth of the query's time finding nothing to do.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizerContext;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

use crate::view::FinalAggregateExec;

type Plan = Arc<dyn ExecutionPlan>;

/// Has the physical rules that the builder holds pass over small reads.
pub fn sparing_small_reads(mut builder: SessionStateBuilder) -> SessionStateBuilder {
    if let Some(optimizer) = builder.physical_optimizers() {
        optimizer.rules.iter_mut().for_each(|rule| *rule = Arc::new(UnlessSmallRead(Arc::clone(rule))));
        optimizer.rules.insert(0, Arc::new(DropNeedlessSort));
    }
    builder
}

fn is_small_read(mut plan: &Plan, options: &ConfigOptions) -> bool {
    while plan.is::<ProjectionExec>()
        || plan.is::<FilterExec>()
        || plan.is::<SortExec>()
        || plan.is::<GlobalLimitExec>()
    {
        plan = plan.children()[0];
    }
    let is_small = |view: &FinalAggregateExec| view.estimated_groups() < options.execution.batch_size.get();
    plan.downcast_ref().is_some_and(is_small) && plan.output_partitioning().partition_count() == 1
}

/// A view's groups come in the order of their keys.
#[derive(Debug)]
struct DropNeedlessSort;

impl PhysicalOptimizerRule for DropNeedlessSort {
    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> Result<Plan> {
        let without_sort = |node: Plan| match node.downcast_ref::<SortExec>() {
            Some(sort) if sort.input().equivalence_properties().ordering_satisfy(sort.expr().clone())? => {
                let rows = Arc::clone(sort.input());
                Ok(Transformed::yes(if sort.fetch().is_some() {
                    Arc::new(GlobalLimitExec::new(rows, 0, sort.fetch()))
                } else {
                    rows
                }))
            }
            _ => Ok(Transformed::no(node)),
        };
        if is_small_read(&plan, options) { plan.transform_up(without_sort).data() } else { Ok(plan) }
    }

    fn name(&self) -> &str {
        "drop_needless_sort"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct UnlessSmallRead(Arc<dyn PhysicalOptimizerRule + Send + Sync>);

impl PhysicalOptimizerRule for UnlessSmallRead {
    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> Result<Plan> {
        if is_small_read(&plan, options) { Ok(plan) } else { self.0.optimize(plan, options) }
    }

    fn optimize_with_context(&self, plan: Plan, context: &dyn PhysicalOptimizerContext) -> Result<Plan> {
        if is_small_read(&plan, context.config_options()) {
            Ok(plan)
        } else {
            self.0.optimize_with_context(plan, context)
        }
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn schema_check(&self) -> bool {
        self.0.schema_check()
    }
}
