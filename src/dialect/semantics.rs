//! Plan rules that correct DataFusion's answers. Each is idempotent, since a view's plan meets them twice.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Aggregate, Distinct, Expr, ExprSchemable, LogicalPlan, when};
use datafusion::optimizer::single_distinct_to_groupby::SingleDistinctToGroupBy;
use datafusion::optimizer::{AnalyzerRule, ApplyOrder, OptimizerConfig, OptimizerRule};

use crate::arrays::has_floats;
use crate::functions::{checked_arithmetic, float_key};

type Rewrite = fn(Expr, &DFSchema) -> Result<Transformed<Expr>>;

/// Applies a rewrite that keeps types to every expression, keeping column names too.
#[derive(Debug)]
pub struct EachExpression(&'static str, Rewrite);

/// Runs before type coercion.
pub const MICROSECOND_TIMES: EachExpression = EachExpression("microsecond_times", super::times::rewrite);
/// Runs after type coercion.
pub const SAFE_EVALUATION: EachExpression = EachExpression("safe_evaluation", safe_evaluation);

impl AnalyzerRule for EachExpression {
    fn name(&self) -> &str {
        self.0
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewrite_node = |node: LogicalPlan| {
            let schema = match &node.inputs()[..] {
                [only] => Arc::clone(only.schema()),
                inputs => Arc::new(merge_schema(inputs)),
            };
            let names = NamePreserver::new(&node);
            let rewrite = |expr: Expr| {
                if matches!(expr, Expr::Column(_) | Expr::Literal(..)) {
                    return Ok(Transformed::no(expr));
                }
                let name = names.save(&expr);
                let rewritten = expr.transform_up(|expr| self.1(expr, &schema))?;
                Ok(if rewritten.transformed { rewritten.update_data(|expr| name.restore(expr)) } else { rewritten })
            };
            // Each member of a grouping set is a column, with a name of its own.
            node.map_expressions(|expr| {
                if matches!(expr, Expr::GroupingSet(_)) { expr.map_children(rewrite) } else { rewrite(expr) }
            })
        };
        Ok(plan.transform_up_with_subqueries(rewrite_node)?.data)
    }
}

/// Integer arithmetic fails rather than wraps, and `FILTER` shields an aggregate's arguments from
/// the rows that it rejects.
fn safe_evaluation(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    match expr {
        Expr::BinaryExpr(binary) => {
            let integer = |operand: &Expr| operand.get_type(schema).ok().filter(DataType::is_integer);
            let takes_integers = || integer(&binary.right).is_some_and(|right| integer(&binary.left) == Some(right));
            Ok(match checked_arithmetic(binary.op).filter(|_| takes_integers()) {
                Some(checked) => Transformed::yes(checked.call(vec![*binary.left, *binary.right])),
                None => Transformed::no(Expr::BinaryExpr(binary)),
            })
        }
        Expr::Negative(value) => match value.get_type(schema).ok().filter(DataType::is_signed_integer) {
            Some(integer) => {
                let zero = Expr::Literal(ScalarValue::new_zero(&integer)?, None);
                safe_evaluation(zero - *value, schema)
            }
            None => Ok(Transformed::no(Expr::Negative(value))),
        },
        // A long list is matched by bits, which would tell 0.0 from -0.0.
        Expr::InList(mut list) if list.expr.get_type(schema).is_ok_and(|of| of.is_floating()) => {
            list.list.iter_mut().chain([&mut *list.expr]).for_each(|value| *value = float_key(std::mem::take(value)));
            Ok(Transformed::yes(Expr::InList(list)))
        }
        Expr::AggregateFunction(AggregateFunction { func, mut params }) => {
            let mut changed = false;
            if let Some(filter) = params.filter.as_ref().filter(|filter| !filter.is_volatile()) {
                for argument in params.args.iter_mut().filter(|argument| needs_shield(argument, filter, schema)) {
                    (*argument, changed) = (when(*filter.clone(), std::mem::take(argument)).end()?, true);
                }
            }
            Ok(Transformed::new_transformed(Expr::AggregateFunction(AggregateFunction { func, params }), changed))
        }
        other => Ok(Transformed::no(other)),
    }
}

fn needs_shield(argument: &Expr, filter: &Expr, schema: &DFSchema) -> bool {
    match argument {
        Expr::Column(_) => false,
        Expr::Case(case) if case.when_then_expr.first().is_some_and(|(condition, _)| **condition == *filter) => false,
        // Coercion's widening of a number.
        Expr::Cast(cast)
            if matches!(cast.field.data_type(), DataType::Int64 | DataType::Float64)
                && cast.expr.get_type(schema).is_ok_and(|from| from.is_signed_integer()) =>
        {
            needs_shield(&cast.expr, filter, schema)
        }
        other => other.any_column_refs(),
    }
}

/// `DISTINCT ON` becomes one `first_value` per column, and each breaks ties by its own value.
/// Ordering by every column makes them agree on a row.
#[derive(Debug)]
pub struct WholeRowDistinctOn;

impl AnalyzerRule for WholeRowDistinctOn {
    fn name(&self) -> &str {
        "whole_row_distinct_on"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let extend_order = |mut node: LogicalPlan| {
            let LogicalPlan::Distinct(Distinct::On(distinct)) = &mut node else { return Ok(Transformed::no(node)) };
            if let Some(order) = &mut distinct.sort_expr {
                for column in distinct.select_expr.iter().map(|column| column.clone().unalias()) {
                    if !order.iter().any(|sort| sort.expr == column) {
                        order.push(column.sort(true, false));
                    }
                }
            }
            Ok(Transformed::yes(node))
        };
        Ok(plan.transform_up_with_subqueries(extend_order)?.data)
    }
}

/// Groups floats as views do: 0.0 with -0.0, and every NaN together.
#[derive(Debug)]
pub struct FloatKeys;

impl OptimizerRule for FloatKeys {
    fn name(&self) -> &str {
        "float_keys"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Aggregate(Aggregate { mut group_expr, input, aggr_expr, schema, .. }) = plan else {
            return Ok(Transformed::no(plan));
        };
        let mut changed = false;
        for (key, (table, field)) in group_expr.iter_mut().zip(schema.iter()) {
            if has_floats(field.data_type()) && !matches!(key, Expr::GroupingSet(_)) {
                let wrapped = float_key(key.clone().unalias()).alias_qualified(table.cloned(), field.name());
                changed |= std::mem::replace(key, wrapped) != *key;
            }
        }
        Ok(Transformed::new_transformed(
            LogicalPlan::Aggregate(Aggregate::try_new_with_schema(input, group_expr, aggr_expr, schema)?),
            changed,
        ))
    }
}

/// DataFusion's rule, except beside a plain `sum`, which it would split into partial results that can overflow.
#[derive(Debug)]
pub struct DistinctToGroupBy;

impl OptimizerRule for DistinctToGroupBy {
    fn name(&self) -> &str {
        "single_distinct_aggregation_to_group_by"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let is_plain_sum = |expr: &Expr| matches!(expr, Expr::AggregateFunction(call) if call.func.name() == "sum" && !call.params.distinct);
        match &plan {
            LogicalPlan::Aggregate(aggregate) if !aggregate.aggr_expr.iter().any(is_plain_sum) => {
                SingleDistinctToGroupBy::new().rewrite(plan, config)
            }
            _ => Ok(Transformed::no(plan)),
        }
    }
}
