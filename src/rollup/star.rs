//! An aggregate query taken apart: one *fact* table, the filters and joins that its rows pass, and the grouping.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, NullEquality};
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::utils::{conjunction, grouping_set_to_exprlist, split_conjunction_owned};
use datafusion::logical_expr::{
    Aggregate, Distinct, Expr, GroupingSet, Join, JoinType, LogicalPlan, LogicalPlanBuilder, TableScan,
};

use crate::error::{Error, Result, refuse};

/// Bounds the copies made when nested subqueries each use a column more than once.
const MAX_EXPRESSION_NODES: usize = 20_000;

/// Its expressions read the fact table's columns by bare name, and dimensions' by qualified name.
#[derive(Clone, Default)]
pub struct Star {
    /// In order, from the fact table up.
    pub steps: Vec<Step>,
    /// Of all grouping sets, each once.
    pub keys: Vec<Expr>,
    /// Their members are [`group_column`]s.
    pub sets: Option<GroupingSet>,
    pub aggregates: Vec<Expr>,
}

#[derive(Clone)]
pub enum Step {
    Filter(Expr),
    /// An inner or a left join.
    Join {
        dimension: Arc<LogicalPlan>,
        kind: JoinType,
        on: Option<Expr>,
    },
}

/// Stands for one of a star's keys.
pub(super) fn group_column(key: usize) -> Expr {
    Column::new_unqualified(format!("group{key}")).into()
}

pub fn reads_fact(expr: &Expr) -> bool {
    expr.exists(|expr| Ok(matches!(expr, Expr::Column(Column { relation: None, .. })))).unwrap_or(true)
}

/// Whether it reads no dimension.
pub fn is_of_fact(expr: &Expr) -> bool {
    !expr.exists(|expr| Ok(matches!(expr, Expr::Column(Column { relation: Some(_), .. })))).unwrap_or(true)
}

/// The node as a grouping, with `SELECT DISTINCT` read as grouping by every column.
pub fn grouping_of(node: &LogicalPlan) -> Option<Aggregate> {
    match node {
        LogicalPlan::Aggregate(aggregate) => Some(aggregate.clone()),
        LogicalPlan::Distinct(Distinct::All(input)) => Aggregate::try_new(
            Arc::clone(input),
            input.schema().columns().into_iter().map(Expr::Column).collect(),
            Vec::new(),
        )
        .ok(),
        _ => None,
    }
}

/// The scans under a node, left to right, apart from those that are already grouped.
pub fn scans(node: &LogicalPlan) -> Vec<&TableScan> {
    match node {
        LogicalPlan::TableScan(scan) => vec![scan],
        LogicalPlan::Aggregate(_) | LogicalPlan::Distinct(Distinct::All(_)) => Vec::new(),
        _ => node.inputs().into_iter().flat_map(scans).collect(),
    }
}

impl Star {
    /// `fact` is one of the [`scans`] of the grouping's input.
    pub fn of(grouping: &Aggregate, fact: &TableScan) -> Result<Self> {
        let mut steps = Vec::new();
        let columns = columns_of(&grouping.input, fact, &mut steps)?;
        let inlined = |expr| inline(expr, grouping.input.schema(), &columns);
        let keys = grouping_set_to_exprlist(&grouping.group_expr)?;
        // DataFusion runs such a subquery only if it sees that the keys are the correlated columns.
        if !keys.is_empty() && !grouping.input.all_out_ref_exprs().is_empty() {
            refuse!("it is a correlated subquery with GROUP BY");
        }
        let each = |members: &Vec<Expr>| {
            members.iter().map(|member| group_column(keys.iter().take_while(|key| **key != member).count())).collect()
        };
        let sets = match &grouping.group_expr[..] {
            [Expr::GroupingSet(GroupingSet::Rollup(members))] => Some(GroupingSet::Rollup(each(members))),
            [Expr::GroupingSet(GroupingSet::Cube(members))] => Some(GroupingSet::Cube(each(members))),
            [Expr::GroupingSet(GroupingSet::GroupingSets(sets))] => {
                Some(GroupingSet::GroupingSets(sets.iter().map(each).collect()))
            }
            _ => None,
        };
        Ok(Self {
            steps,
            keys: keys.into_iter().map(inlined).collect::<Result<_>>()?,
            sets,
            aggregates: grouping.aggr_expr.iter().map(inlined).collect::<Result<_>>()?,
        })
    }

    pub fn has_joins(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Join { .. }))
    }

    /// The filters and join conditions.
    pub fn conditions(&self) -> impl Iterator<Item = &Expr> {
        self.steps.iter().filter_map(|step| match step {
            Step::Filter(filter) => Some(filter),
            Step::Join { on, .. } => on.as_ref(),
        })
    }

    pub fn expressions(&self) -> impl Iterator<Item = &Expr> {
        self.conditions().chain(&self.keys).chain(&self.aggregates)
    }

    pub fn map(self, change: impl Fn(Expr) -> Result<Expr>) -> Result<Self> {
        let step = |step| match step {
            Step::Filter(filter) => change(filter).map(Step::Filter),
            Step::Join { dimension, kind, on } => Ok(Step::Join { dimension, kind, on: on.map(&change).transpose()? }),
        };
        let each = |exprs: Vec<Expr>| exprs.into_iter().map(&change).collect::<Result<_>>();
        Ok(Self {
            steps: self.steps.into_iter().map(step).collect::<Result<_>>()?,
            keys: each(self.keys)?,
            sets: self.sets,
            aggregates: each(self.aggregates)?,
        })
    }
}

/// Each output column of `node` as an expression over the fact table and the dimensions.
fn columns_of(node: &LogicalPlan, fact: &TableScan, steps: &mut Vec<Step>) -> Result<Vec<Expr>> {
    let what = match node {
        LogicalPlan::TableScan(scan) if scan.fetch.is_none() => {
            steps.extend(unnormalize_cols(scan.filters.clone()).into_iter().map(Step::Filter));
            return Ok(scan
                .projected_schema
                .fields()
                .iter()
                .map(|field| Column::new_unqualified(field.name()).into())
                .collect());
        }
        LogicalPlan::SubqueryAlias(alias) => return columns_of(&alias.input, fact, steps),
        LogicalPlan::Projection(projection) => {
            let columns = columns_of(&projection.input, fact, steps)?;
            return projection.expr.iter().map(|expr| inline(expr, projection.input.schema(), &columns)).collect();
        }
        LogicalPlan::Filter(filter) => {
            let columns = columns_of(&filter.input, fact, steps)?;
            steps.push(Step::Filter(inline(&filter.predicate, filter.input.schema(), &columns)?));
            return Ok(columns);
        }
        LogicalPlan::Join(join) => return joined_columns(join, fact, steps),
        LogicalPlan::Union(_) => refuse!("it combines several queries; define a view for each and combine the views"),
        LogicalPlan::Limit(_) | LogicalPlan::TableScan(_) => "LIMIT or OFFSET",
        LogicalPlan::Window(_) => "a window function",
        LogicalPlan::Sort(_) => "ORDER BY",
        LogicalPlan::Distinct(_) => "DISTINCT ON",
        _ => "unnest or generate_series",
    };
    refuse!(
        "it has {what} before the aggregation, where only WHERE, joins and expressions of one row can be kept up to date"
    )
}

fn joined_columns(join: &Join, fact: &TableScan, steps: &mut Vec<Step>) -> Result<Vec<Expr>> {
    let fact_is_left = scans(&join.left).into_iter().any(|scan| std::ptr::eq(scan, fact));
    let kind = match (join.join_type, fact_is_left, join.null_equality) {
        (JoinType::Inner, _, NullEquality::NullEqualsNothing) => JoinType::Inner,
        (JoinType::Left, true, NullEquality::NullEqualsNothing)
        | (JoinType::Right, false, NullEquality::NullEqualsNothing) => JoinType::Left,
        _ => {
            refuse!("its join must be an inner join, or a left join from {}, whose rows it aggregates", fact.table_name)
        }
    };
    let (near, far) = if fact_is_left { (&join.left, &join.right) } else { (&join.right, &join.left) };
    if !far.all_out_ref_exprs().is_empty() || !near.all_out_ref_exprs().is_empty() {
        refuse!("it has a LATERAL or correlated join");
    }
    let own = columns_of(near, fact, steps)?;
    // Names of its own keep it apart from the fact table and from other dimensions, whatever subqueries they were in.
    let renamed = far
        .schema()
        .columns()
        .into_iter()
        .enumerate()
        .map(|(at, column)| Expr::Column(column.clone()).alias(format!("{}_{at}", column.name)));
    let dimension = LogicalPlanBuilder::new_from_arc(Arc::clone(far))
        .project(renamed)?
        .alias(format!("dimension{}", steps.len()))?
        .build()?;
    let other: Vec<Expr> = dimension.schema().columns().into_iter().map(Expr::Column).collect();
    let columns = if fact_is_left { [own, other] } else { [other, own] }.concat();
    let (left, right) = columns.split_at(join.left.schema().fields().len());
    let equal = |(of_left, of_right): &(Expr, Expr)| {
        Ok(inline(of_left, join.left.schema(), left)?.eq(inline(of_right, join.right.schema(), right)?))
    };
    let mut on = join.on.iter().map(equal).collect::<Result<Vec<_>>>()?;
    on.extend(
        join.filter
            .as_ref()
            .map(|filter| inline(filter, &join.schema, &columns))
            .transpose()?
            .into_iter()
            .flat_map(split_conjunction_owned),
    );
    steps.extend(on.extract_if(.., |test| kind == JoinType::Inner && is_of_fact(test)).map(Step::Filter));
    steps.push(Step::Join { dimension: Arc::new(dimension), kind, on: conjunction(on) });
    Ok(columns)
}

/// An expression of `schema`, with each column replaced by its value among `columns`.
pub fn inline(expr: &Expr, schema: &DFSchema, columns: &[Expr]) -> Result<Expr> {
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
