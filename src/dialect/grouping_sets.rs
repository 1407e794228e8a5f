//! Keeping DataFusion from trusting the order of grouping sets' input.
//!
//! It takes what it knows of a key (that it is sorted, constant or partitioned) to hold after `ROLLUP`,
//! `CUBE` or `GROUPING SETS` has put NULLs in it, and then skips sorts and ends groups early.

use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
    SendableRecordBatchStream,
};

use crate::exec::{ExpressionVisitor, Visited};

/// Whether the session's plans stay right when a scan says that it is sorted.
pub fn may_claim_order(session: &dyn Session) -> bool {
    session.physical_optimizers().iter().any(|rule| rule.name() == ForgetBeforeGroupingSets.name())
}

/// It must come before DataFusion's rules.
#[derive(Debug)]
pub(super) struct ForgetBeforeGroupingSets;

impl PhysicalOptimizerRule for ForgetBeforeGroupingSets {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let guard = |node: Arc<dyn ExecutionPlan>| match node.downcast_ref::<AggregateExec>() {
            Some(sets) if *sets.mode() == AggregateMode::Partial && sets.group_expr().has_grouping_set() => {
                node.map_children(|input| Ok(Transformed::yes(ForgetExec::over(input))))
            }
            _ => Ok(Transformed::no(node)),
        };
        Ok(plan.transform_up(guard)?.data)
    }

    fn name(&self) -> &str {
        "forget_before_grouping_sets"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Passes rows on, and nothing that is known of them.
#[derive(Debug)]
struct ForgetExec {
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
}

impl ForgetExec {
    fn over(input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(input.schema()),
            Partitioning::UnknownPartitioning(input.output_partitioning().partition_count()),
            input.pipeline_behavior(),
            input.boundedness(),
        );
        Arc::new(Self { input, properties: Arc::new(properties) })
    }
}

impl DisplayAs for ForgetExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for ForgetExec {
    fn name(&self) -> &str {
        "ForgetExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::over(children.remove(0)))
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(&self, _: ExpressionVisitor) -> Visited {
        Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }
}
