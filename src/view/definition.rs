//! Splitting a view's analyzed plan at its lowest aggregate, or saying why it can't be maintained.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Aggregate, Distinct, Expr, LogicalPlan, Volatility};
use itertools::Itertools;

use crate::error::{Error, Result, refuse};
use crate::rollup::{Star, Step, grouping_of, inline, is_of_fact, reads_fact, scans, shown};

fn chain(plan: &LogicalPlan) -> impl Iterator<Item = &LogicalPlan> {
    std::iter::successors(Some(plan), |node| node.inputs().into_iter().exactly_one().ok())
}

fn groups(node: &LogicalPlan) -> bool {
    matches!(node, LogicalPlan::Aggregate(_) | LogicalPlan::Distinct(Distinct::All(_)))
}

/// Whether this is the node to split at: it groups, and nothing under it does before any join.
pub fn is_lowest_grouping(node: &LogicalPlan) -> bool {
    groups(node) && !chain(node).skip(1).any(groups)
}

pub fn lowest_grouping(plan: &LogicalPlan) -> Result<Aggregate> {
    if plan.exists(|node| Ok(node.apply_subqueries(|_| Ok(TreeNodeRecursion::Stop))? == TreeNodeRecursion::Stop))? {
        refuse!("it has a subquery in an expression, whose result could change after a row is counted");
    }
    match (chain(plan).find(|node| is_lowest_grouping(node)).and_then(grouping_of), chain(plan).last()) {
        (Some(grouping), _) if grouping.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) => {
            refuse!(
                "it has ROLLUP, CUBE or GROUPING SETS; group by all of those keys, and a query that rolls them up is answered from the view"
            )
        }
        (Some(grouping), _) => Ok(grouping),
        (None, Some(LogicalPlan::Union(_))) => {
            refuse!("it combines several queries; define a view for each and combine the views")
        }
        (None, Some(join @ LogicalPlan::Join(_))) if join.exists(|node| Ok(groups(node)))? => {
            refuse!(
                "it joins after it aggregates; join first and then aggregate, or join to the view when you query it"
            )
        }
        _ => refuse!(
            "it has no GROUP BY, aggregate or plain DISTINCT, so there is nothing to keep; leave out WITH (CONTINUOUS)"
        ),
    }
}

/// The grouping over its first scan that can be the fact table, among those with this name if one is given.
pub fn star_of(grouping: &Aggregate, fact: Option<&str>) -> Result<(Star, String)> {
    let candidates =
        scans(&grouping.input).into_iter().filter(|scan| fact.is_none_or(|fact| scan.table_name.table() == fact));
    let stars = candidates.map(|scan| Star::of(grouping, scan).map(|star| (star, scan.table_name.table().to_owned())));
    stars.find_or_first(Result::is_ok).unwrap_or_else(|| Err(Error::invalid("it aggregates the rows of no table")))
}

/// The table that a definition names first, or that its outer joins keep every row of.
pub fn leading_table(plan: &LogicalPlan) -> Result<String> {
    Ok(star_of(&lowest_grouping(plan)?, None)?.1)
}

/// What runs on ingest: the star without its joins, and grouped also by whatever they read of the fact table.
pub fn ingest_part(star: &Star, fact: &str) -> Result<Star> {
    if let Some(call) = star.aggregates.iter().find(|call| !is_of_fact(call)) {
        refuse!(
            "{} reads a table other than {fact}, and could change without any row of {fact} changing; name first the table whose rows it aggregates",
            shown(call)
        );
    }
    let own_filter = |step: &Step| matches!(step, Step::Filter(filter) if is_of_fact(filter) && (reads_fact(filter) || !star.has_joins()));
    let (filters, joined): (Vec<Step>, Vec<Step>) = star.steps.iter().cloned().partition(own_filter);
    let mut keys = if star.has_joins() { Vec::new() } else { star.keys.clone() };
    let joined = Star { steps: joined, ..Star::default() };
    for expr in star.keys.iter().filter(|_| star.has_joins()).chain(joined.conditions()) {
        expr.apply(|part| {
            // A CASE may keep what is under it from failing, and only a read knows which way it goes.
            let is_guarded = !is_of_fact(part) && matches!(part, Expr::Case(_));
            let columns = || {
                part.column_refs()
                    .into_iter()
                    .filter(|column| column.relation.is_none())
                    .sorted()
                    .cloned()
                    .map(Expr::Column)
                    .collect_vec()
            };
            keys.extend(if is_guarded {
                columns()
            } else {
                Vec::from_iter((is_of_fact(part) && reads_fact(part)).then(|| part.clone()))
            });
            Ok(if is_guarded || is_of_fact(part) { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
        })?;
    }
    let keys = if star.has_joins() { keys.into_iter().unique().collect() } else { keys };
    let part = Star { steps: filters, keys, sets: None, aggregates: star.aggregates.clone() };
    part.expressions().try_for_each(check_repeatable)?;
    Ok(part)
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
    match culprit.as_deref() {
        Some("time_bucket_gapfill") => refuse!(
            "gaps depend on the range that a query asks for; use time_bucket here, and time_bucket_gapfill when you query the view"
        ),
        Some(name) => refuse!(
            "{name}() can give a different value each time it is called, so stored results would go stale; apply it when you query the view"
        ),
        None => Ok(()),
    }
}

/// Each of `node`'s columns as an expression of the lowest grouping's, which are `grouped`. Also says
/// whether `node` has exactly the grouping's rows; columns made from several rows are left out.
pub fn outputs(node: &LogicalPlan, grouped: &[Expr]) -> Result<(Vec<Option<Expr>>, bool)> {
    let [input] = node.inputs()[..] else { return Err(Error::internal("a view has no grouping")) };
    if is_lowest_grouping(node) {
        return Ok((grouped.iter().cloned().map(Some).collect(), true));
    }
    let (mut below, has_each_group) = outputs(input, grouped)?;
    Ok(match node {
        LogicalPlan::SubqueryAlias(_) => (below, has_each_group),
        LogicalPlan::Sort(sort) => (below, has_each_group && sort.fetch.is_none()),
        LogicalPlan::Projection(projection) => {
            let known = below.iter().map(|column| column.clone().unwrap_or_default()).collect_vec();
            let is_known = |expr: &&Expr| {
                expr.column_refs()
                    .into_iter()
                    .all(|column| input.schema().maybe_index_of_column(column).is_some_and(|at| below[at].is_some()))
            };
            (
                projection
                    .expr
                    .iter()
                    .map(|expr| inline(Some(expr).filter(is_known)?, input.schema(), &known).ok())
                    .collect(),
                has_each_group,
            )
        }
        LogicalPlan::Filter(_) | LogicalPlan::Limit(_) | LogicalPlan::Window(_) => {
            below.resize(node.schema().fields().len(), None);
            (below, has_each_group && matches!(node, LogicalPlan::Window(_)))
        }
        _ => (vec![None; node.schema().fields().len()], false),
    })
}

/// Whether the plan only picks and renames the lowest grouping's columns, or computes from them.
pub fn only_projects(plan: &LogicalPlan) -> bool {
    chain(plan)
        .take_while(|node| !is_lowest_grouping(node))
        .all(|node| matches!(node, LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_)))
}
