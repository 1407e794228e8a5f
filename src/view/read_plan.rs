//! The logical plans that read a view: from its runs, or afresh from its table.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, LogicalPlanBuilder};

use super::definition::is_lowest_grouping;
use super::{CompiledView, Shape};
use crate::error::Result;
use crate::rollup::{named_as, scan_of};

impl CompiledView {
    /// The view's query. `source` gives a provider of its runs in some shape, and `dimension` one of a table that it joins.
    pub fn read_plan(
        &self,
        source: impl FnOnce(&Shape) -> Arc<dyn TableProvider>,
        dimension: impl Fn(&str) -> Option<Arc<dyn TableProvider>>,
    ) -> Result<LogicalPlan> {
        let (groups, mut columns) = match &self.joining {
            None => {
                let groups = scan_of(&self.name, source(&self.groups))?;
                let columns: Vec<Expr> = groups.schema().columns().into_iter().map(Expr::Column).collect();
                (groups, columns)
            }
            Some((rollup, shape, factories)) => rollup.plan(scan_of(&self.name, source(shape))?, factories)?,
        };
        let connect = |mut node: LogicalPlan| {
            if let LogicalPlan::TableScan(scan) = &mut node
                && let Some(table) = dimension(scan.table_name.table())
            {
                scan.source = provider_as_source(table);
            }
            Ok(Transformed::yes(node))
        };
        let groups = if self.joining.is_some() { groups.transform_up(connect)?.data } else { groups };
        let values = columns.split_off(columns.len() - self.ingest.aggregates.len());
        let value = |expr: Expr| {
            Ok(self
                .ingest
                .aggregates
                .iter()
                .position(|call| *call == expr)
                .map_or(Transformed::no(expr), |at| Transformed::yes(values[at].clone())))
        };
        for result in &self.results {
            columns.push(result.clone().transform_down(value)?.data);
        }
        let mut groups = Some(named_as(groups, columns, &self.grouping.schema)?);
        let replaced = self.plan.clone().transform_down(|node| {
            Ok(match groups.take_if(|_| is_lowest_grouping(&node)) {
                Some(groups) => Transformed::new(groups, true, TreeNodeRecursion::Jump),
                None => Transformed::no(node),
            })
        })?;
        Ok(replaced.data.transform_up(|node| node.recompute_schema().map(Transformed::yes))?.data)
    }

    /// What [`Self::groups`] holds, computed from a provider of the table in the view's zone.
    pub fn recompute_plan(&self, table: Arc<dyn TableProvider>) -> Result<LogicalPlan> {
        let mut rows = LogicalPlanBuilder::from(scan_of(&self.table.name, table)?);
        for filter in self.ingest.conditions() {
            rows = rows.filter(filter.clone())?;
        }
        let named = |exprs: &[Expr], prefix: &str| {
            exprs.iter().enumerate().map(|(at, expr)| expr.clone().alias(format!("{prefix}#{at}"))).collect()
        };
        Ok(LogicalPlan::Aggregate(Aggregate::try_new(
            Arc::new(rows.build()?),
            named(&self.ingest.keys, "key"),
            named(&self.ingest.aggregates, "value"),
        )?))
    }
}
