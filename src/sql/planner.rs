//! Runfold's physical planning: DataFusion's, with the node that changes a table, and the timeout.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::error::Result;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNode, UserDefinedLogicalNodeCore};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, ExtensionPlanner, PhysicalPlanner};

use super::timeout::limited;
use crate::exec::{Timeout, debug_as_name};
use crate::write::{COUNT, Destination, IngestExec, Operation};

/// An upsert, update or delete. Two are equal only if they are the same statement.
#[derive(Clone)]
pub struct Write {
    input: LogicalPlan,
    target: Arc<(Destination, Operation)>,
    schema: DFSchemaRef,
}
debug_as_name!(Write);

impl Write {
    pub fn plan(
        input: LogicalPlan,
        destination: Destination,
        operation: Operation,
    ) -> crate::error::Result<LogicalPlan> {
        let schema = Arc::new(DFSchema::try_from(Arc::clone(&COUNT))?);
        Ok(LogicalPlan::Extension(Extension {
            node: Arc::new(Self { input, target: Arc::new((destination, operation)), schema }),
        }))
    }
}

/// Whether the plan's own node changes a table.
pub fn writes(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::Dml(_))
        || matches!(plan, LogicalPlan::Extension(extension) if extension.node.as_any().is::<Write>())
}

impl PartialEq for Write {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.target, &other.target) && self.input == other.input
    }
}

impl Eq for Write {}

impl PartialOrd for Write {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        (self == other).then_some(std::cmp::Ordering::Equal)
    }
}

impl std::hash::Hash for Write {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.input.hash(hasher);
    }
}

impl UserDefinedLogicalNodeCore for Write {
    fn name(&self) -> &str {
        "Write"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Write: table={}, operation={}", self.target.0.table.name, self.target.1.name())
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self { input: inputs.remove(0), ..self.clone() })
    }

    fn necessary_children_exprs(&self, _: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![(0..self.input.schema().fields().len()).collect()])
    }
}

#[derive(Debug)]
pub struct Planner;

#[async_trait]
impl ExtensionPlanner for Planner {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let ingest = |write: &Write| {
            Arc::new(IngestExec::new(Arc::clone(&inputs[0]), write.target.0.clone(), write.target.1.clone())) as _
        };
        Ok(node.as_any().downcast_ref().map(ingest))
    }
}

#[async_trait]
impl QueryPlanner for Planner {
    async fn create_physical_plan(&self, plan: &LogicalPlan, session: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        let physical = DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(Self)])
            .create_physical_plan(plan, session)
            .await?;
        let is_write = writes(plan) || plan.inputs().into_iter().any(writes);
        Ok(if is_write { physical } else { limited(physical, Timeout::of(session.config())) })
    }
}
