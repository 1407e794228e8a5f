//! Splitting a view's analyzed plan at its lowest aggregate, or saying why it can't be maintained.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, TableReference};
use datafusion::logical_expr::{Aggregate, Distinct, Expr, LogicalPlan, Volatility};

use crate::error::{Error, Result, refuse};

/// Bounds the copies made when nested subqueries each use a column more than once.
const MAX_EXPRESSION_NODES: usize = 20_000;

/// What runs on ingest. Its expressions read the table's columns by bare name.
pub struct Below {
    /// Applied in order.
    pub filters: Vec<Expr>,
    pub keys: Vec<Expr>,
    pub aggregates: Vec<Expr>,
}

/// The one table that a definition reads.
pub fn single_table(plan: &LogicalPlan) -> Result<&TableReference> {
    let mut node = plan;
    loop {
        let has_subquery = node.apply_subqueries(|_| Ok(TreeNodeRecursion::Stop))? == TreeNodeRecursion::Stop;
        node = match (node, &node.inputs()[..]) {
            _ if has_subquery => {
                refuse!("it has a subquery in an expression, whose result could change after a row is counted")
            }
            (LogicalPlan::TableScan(scan), _) => return Ok(&scan.table_name),
            (_, [only]) => only,
            (LogicalPlan::Join(_), _) => {
                refuse!("it has a join; define the view on one table and join to the view when you query it")
            }
            (_, []) => refuse!("it reads no table"),
            _ => refuse!("it combines several queries; define a view for each and combine the views"),
        };
    }
}

/// Whether this is the node to split at: it groups, and nothing under it does.
pub fn is_lowest_grouping(node: &LogicalPlan) -> bool {
    let groups =
        |node: &LogicalPlan| matches!(node, LogicalPlan::Aggregate(_) | LogicalPlan::Distinct(Distinct::All(_)));
    groups(node) && !std::iter::successors(node.inputs().pop(), |node| node.inputs().pop()).any(groups)
}

/// The lowest grouping, with `SELECT DISTINCT` read as grouping by every column.
pub fn lowest_grouping(plan: &LogicalPlan) -> Result<Aggregate> {
    match std::iter::successors(Some(plan), |node| node.inputs().pop()).find(|node| is_lowest_grouping(node)) {
        Some(LogicalPlan::Aggregate(aggregate))
            if aggregate.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) =>
        {
            refuse!(
                "it has ROLLUP, CUBE or GROUPING SETS; group by all of those keys and roll the view up when you query it"
            )
        }
        Some(LogicalPlan::Aggregate(aggregate)) => Ok(aggregate.clone()),
        Some(LogicalPlan::Distinct(Distinct::All(input))) => Ok(Aggregate::try_new(
            input.clone(),
            input.schema().columns().into_iter().map(Expr::Column).collect(),
            Vec::new(),
        )?),
        _ => refuse!(
            "it has no GROUP BY, aggregate or plain DISTINCT, so there is nothing to keep; leave out WITH (CONTINUOUS)"
        ),
    }
}

pub fn below(grouping: &Aggregate) -> Result<Below> {
    let mut filters = Vec::new();
    let columns = columns_of(&grouping.input, &mut filters)?;
    let inline_all = |exprs: &[Expr]| {
        exprs.iter().map(|expr| inline(expr, grouping.input.schema(), &columns)).collect::<Result<Vec<_>>>()
    };
    let below =
        Below { filters, keys: inline_all(&grouping.group_expr)?, aggregates: inline_all(&grouping.aggr_expr)? };
    below.filters.iter().chain(&below.keys).chain(&below.aggregates).try_for_each(check_repeatable)?;
    Ok(below)
}

/// Each output column of `node` as an expression over the table.
fn columns_of(node: &LogicalPlan, filters: &mut Vec<Expr>) -> Result<Vec<Expr>> {
    let what = match node {
        LogicalPlan::TableScan(scan) => {
            return Ok(scan
                .projected_schema
                .fields()
                .iter()
                .map(|field| Column::new_unqualified(field.name()).into())
                .collect());
        }
        LogicalPlan::SubqueryAlias(alias) => return columns_of(&alias.input, filters),
        LogicalPlan::Projection(projection) => {
            let columns = columns_of(&projection.input, filters)?;
            return projection.expr.iter().map(|expr| inline(expr, projection.input.schema(), &columns)).collect();
        }
        LogicalPlan::Filter(filter) => {
            let columns = columns_of(&filter.input, filters)?;
            filters.push(inline(&filter.predicate, filter.input.schema(), &columns)?);
            return Ok(columns);
        }
        LogicalPlan::Limit(_) => "LIMIT or OFFSET",
        LogicalPlan::Window(_) => "a window function",
        LogicalPlan::Sort(_) => "ORDER BY",
        LogicalPlan::Distinct(_) => "DISTINCT ON",
        _ => "unnest or generate_series",
    };
    refuse!("it has {what} before the aggregation, where only WHERE and expressions of one row can be kept up to date")
}

fn inline(expr: &Expr, schema: &DFSchema, columns: &[Expr]) -> Result<Expr> {
    let inlined = expr.clone().transform_up(|expr| match expr {
        Expr::Column(column) => Ok(Transformed::yes(columns[schema.index_of_column(&column)?].clone())),
        Expr::Alias(alias) => Ok(Transformed::yes(*alias.expr)),
        other => Ok(Transformed::no(other)),
    })?;
    let mut nodes = 0;
    let too_large = inlined.data.exists(|_| {
        nodes += 1;
        Ok(nodes > MAX_EXPRESSION_NODES)
    })?;
    if too_large { Err(Error::invalid("its expressions are too large")) } else { Ok(inlined.data) }
}

/// A row must give the same key and arguments whenever it is evaluated.
fn check_repeatable(expr: &Expr) -> Result<()> {
    let mut culprit = None;
    expr.exists(|expr| {
        culprit = match expr {
            Expr::ScalarFunction(call) if call.func.signature().volatility != Volatility::Immutable => {
                Some(call.func.name().to_owned())
            }
            Expr::AggregateFunction(call) if call.func.signature().volatility != Volatility::Immutable => {
                Some(call.func.name().to_owned())
            }
            _ => None,
        };
        Ok(culprit.is_some())
    })?;
    match culprit {
        Some(name) => refuse!(
            "{name}() can give a different value each time it is called, so stored results would go stale; apply it when you query the view"
        ),
        None => Ok(()),
    }
}
