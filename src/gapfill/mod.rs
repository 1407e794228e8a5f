//! Gap filling: giving each series of a query a row for every time bucket of a range.
//!
//! The query is grouped by a plain `time_bucket`, so a view can answer it as any other. The filling
//! is a table provider over that plan, which needs no planner of its own in an embedder's context.

mod buckets;
mod exec;
mod series;

use std::sync::Arc;

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::optimizer::AnalyzerRule;
use itertools::Itertools;

use self::buckets::Buckets;
use self::exec::GapFill;
use self::series::{Columns, Fill};
use crate::error::{Result, refuse};
use crate::functions::{GapFunction, GapMarker};
use crate::rollup::{replace_nodes, scan_of};

#[derive(Debug)]
pub struct FillGaps;

impl AnalyzerRule for FillGaps {
    fn name(&self) -> &str {
        "fill_gaps"
    }

    fn analyze(&self, plan: LogicalPlan, options: &ConfigOptions) -> datafusion::error::Result<LogicalPlan> {
        Ok(replace_nodes(plan, |node| {
            matches!(node, LogicalPlan::Projection(_)).then(|| filled(node, options)).transpose().map(Option::flatten)
        })?)
    }
}

fn is_gap_key(key: &Expr) -> bool {
    GapMarker::of(key).is_some_and(|(marker, _)| marker.function == GapFunction::Bucket)
}

/// The select list's node, with gaps filled beneath it, if its grouping asks for that.
fn filled(select: &LogicalPlan, options: &ConfigOptions) -> Result<Option<LogicalPlan>> {
    let (mut above, mut node) = (vec![select], select.inputs()[0]);
    while matches!(node, LogicalPlan::Window(_) | LogicalPlan::Filter(_)) {
        above.push(node);
        node = node.inputs()[0];
    }
    let LogicalPlan::Aggregate(grouping) = node else { return Ok(None) };
    let Ok(key) = grouping.group_expr.iter().positions(is_gap_key).at_most_one() else {
        refuse!("a query can group by only one time_bucket_gapfill")
    };
    let Some(key) = key else { return Ok(None) };
    let (buckets, mut groups) = Buckets::of(grouping, key, options)?;
    // As in TimescaleDB, HAVING comes first, and the groups that it drops are gaps.
    if let Some(having) = above.pop_if(|node| matches!(node, LogicalPlan::Filter(_))) {
        groups = having.with_new_exprs(having.expressions(), vec![groups])?;
    }
    let mut calls: Vec<Expr> = Vec::new();
    for expr in above.iter().flat_map(|node| node.expressions()) {
        expr.apply(|expr| {
            calls.extend((GapMarker::of(expr).is_some() && !calls.contains(expr)).then(|| expr.clone()));
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    let (fills, values): (Vec<Fill>, Vec<Expr>) = calls.iter().map(fill_of).process_results(|fills| fills.unzip())?;
    let names = groups
        .schema()
        .columns()
        .into_iter()
        .chain((0..calls.len()).map(|at| Column::new_unqualified(format!("fill#{at}"))))
        .collect_vec();
    let columns = groups.schema().columns().into_iter().map(Expr::Column).chain(values).enumerate();
    let first_fill = names.len() - calls.len();
    let groups = LogicalPlanBuilder::from(groups)
        .project(columns.map(|(at, value)| value.alias(format!("column{at}"))).collect_vec())?
        .build()?;
    let source = GapFill {
        groups,
        buckets,
        columns: Columns { keys: grouping.group_expr.len(), bucket: key, fills: (first_fill..).zip(fills).collect() },
    };
    let scan = scan_of("gapfill", Arc::new(source))?;
    let renamed = scan
        .schema()
        .columns()
        .into_iter()
        .zip(&names)
        .map(|(column, name)| Expr::Column(column).alias_qualified(name.relation.clone(), &name.name));
    let mut plan = LogicalPlanBuilder::from(scan.clone()).project(renamed)?.build()?;
    let filled_column = |expr: Expr| {
        Ok(calls
            .iter()
            .position(|call| *call == expr)
            .map_or(Transformed::no(expr), |at| Transformed::yes(names[first_fill + at].clone().into())))
    };
    for node in above.into_iter().rev() {
        let names = NamePreserver::new(node);
        let exprs = node
            .expressions()
            .into_iter()
            .map(|expr| Ok(names.save(&expr).restore(expr.transform_down(filled_column)?.data)));
        plan = node.with_new_exprs(exprs.collect::<Result<_>>()?, vec![plan])?.recompute_schema()?;
    }
    Ok(Some(plan))
}

fn fill_of(call: &Expr) -> Result<(Fill, Expr)> {
    let flag = |flag: &Expr| flag.as_literal().map(|flag| *flag == true.into());
    match GapMarker::of(call).map(|(marker, arguments)| (marker.function, arguments)) {
        Some((_, [value, ..])) if value.exists(|expr| Ok(GapMarker::of(expr).is_some()))? => {
            refuse!("locf and interpolate can't be nested")
        }
        Some((GapFunction::Interpolate, [value])) => Ok((Fill::Interpolate, value.clone())),
        Some((GapFunction::Locf, [value, rest @ ..])) if rest.iter().all(|rest| flag(rest).is_some()) => {
            Ok((Fill::Carry { over_nulls: rest.first().and_then(flag) == Some(true) }, value.clone()))
        }
        Some((GapFunction::Locf, _)) => refuse!("treat_null_as_missing is true or false"),
        _ => refuse!("time_bucket_gapfill must be written the same in the select list as in GROUP BY"),
    }
}
