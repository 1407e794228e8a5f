//! One spelling for expressions that mean the same, so that a query's can be compared with a view's.

use std::cell::OnceCell;
use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use arrow::util::display::array_value_to_string;
use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Between, Cast, Expr, Operator, Volatility, binary_expr, lit};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;

use super::{Star, Step};
use crate::error::Result;

pub struct Normalizer<'a> {
    options: &'a ConfigOptions,
    fact: &'a Schema,
    simplifier: OnceCell<ExprSimplifier>,
}

impl<'a> Normalizer<'a> {
    pub fn new(options: &'a ConfigOptions, fact: &'a Schema) -> Self {
        Self { options, fact, simplifier: OnceCell::new() }
    }

    /// Also gives each conjunct of a filter a step of its own.
    pub fn star(&self, star: Star) -> Result<Star> {
        let split = |step| match step {
            Step::Filter(filter) => split_conjunction_owned(filter).into_iter().map(Step::Filter).collect(),
            join => vec![join],
        };
        let star = star.map(|expr| self.expr(expr))?;
        Ok(Star { steps: star.steps.into_iter().flat_map(split).collect(), ..star })
    }

    pub fn expr(&self, expr: Expr) -> Result<Expr> {
        Ok(expr.transform_up(|expr| Ok(Transformed::yes(self.node(expr))))?.data)
    }

    fn node(&self, expr: Expr) -> Expr {
        match expr {
            _ if is_constant(&expr) => self.fold(expr),
            Expr::Cast(cast) if self.type_of_column(&cast.expr) == Some(cast.field.data_type()) => *cast.expr,
            // So that the cast meets the value, as it does in a view's aggregate of that value.
            Expr::Cast(Cast { expr, field }) if matches!(&*expr, Expr::Case(case) if case.expr.is_none() && case.else_expr.is_none()) =>
            {
                let Expr::Case(mut case) = *expr else { return *expr };
                case.when_then_expr.iter_mut().for_each(|(_, then)| {
                    **then = self.node(Expr::Cast(Cast { expr: then.clone(), field: Arc::clone(&field) }))
                });
                Expr::Case(case)
            }
            Expr::Between(Between { expr, negated: false, low, high }) => {
                expr.clone().gt_eq(*low).and(expr.lt_eq(*high))
            }
            Expr::BinaryExpr(test)
                if is_comparison(test.op) && !test.left.any_column_refs() && test.right.any_column_refs() =>
            {
                binary_expr(*test.right, test.op.swap().unwrap_or(test.op), *test.left)
            }
            Expr::AggregateFunction(mut call) if call.func.name() == "count" && !call.params.distinct => {
                if call.params.args.iter().all(|argument| self.is_never_null(argument)) {
                    call.params.args = vec![lit(1i64)];
                }
                Expr::AggregateFunction(call)
            }
            other => other,
        }
    }

    fn type_of_column(&self, expr: &Expr) -> Option<&DataType> {
        Some(
            self.fact
                .field_with_name(&expr.try_as_col().filter(|column| column.relation.is_none())?.name)
                .ok()?
                .data_type(),
        )
    }

    fn is_never_null(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Literal(value, _) => !value.is_null(),
            Expr::Column(column) => {
                column.relation.is_none()
                    && self.fact.field_with_name(&column.name).is_ok_and(|field| !field.is_nullable())
            }
            _ => false,
        }
    }

    /// One that fails stays as it is, to fail if it is ever evaluated.
    fn fold(&self, constant: Expr) -> Expr {
        let folded = match &constant {
            Expr::Cast(cast) => {
                cast.expr.as_literal().and_then(|value| value.cast_to(cast.field.data_type()).ok()).map(lit)
            }
            _ => {
                let simplifier = || {
                    ExprSimplifier::new(
                        SimplifyContext::builder().with_config_options(Arc::new(self.options.clone())).build(),
                    )
                };
                self.simplifier.get_or_init(simplifier).simplify(constant.clone()).ok()
            }
        };
        folded.unwrap_or(constant)
    }
}

/// An expression for a message, about as a user would write it.
pub fn shown(expr: &Expr) -> String {
    let as_written = |expr: Expr| {
        let value = match &expr {
            Expr::Literal(value, _) => value,
            Expr::Cast(cast) if cast.field.data_type().is_numeric() => {
                return Ok(Transformed::yes(Expr::clone(&cast.expr)));
            }
            _ => return Ok(Transformed::no(expr)),
        };
        let text = if value.is_null() { "NULL".into() } else { array_value_to_string(&value.to_array()?, 0)? };
        let is_bare = value.is_null() || value.data_type().is_numeric() || value.data_type() == DataType::Boolean;
        Ok(Transformed::yes(Column::new_unqualified(if is_bare { text } else { format!("'{text}'") }).into()))
    };
    expr.clone().transform_up(as_written).map_or_else(|_| expr.to_string(), |shown| shown.data.to_string())
}

fn is_comparison(operator: Operator) -> bool {
    use Operator::*;
    matches!(operator, Eq | NotEq | Lt | LtEq | Gt | GtEq)
}

/// Whether it is an operation on literals that always gives the same value.
fn is_constant(expr: &Expr) -> bool {
    let is_operation = match expr {
        Expr::ScalarFunction(call) => call.func.signature().volatility == Volatility::Immutable,
        other => matches!(other, Expr::Cast(_) | Expr::BinaryExpr(_) | Expr::Negative(_)),
    };
    let until_not_literal = |child: &Expr| {
        Ok(if child.as_literal().is_some() { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Stop })
    };
    is_operation && matches!(expr.apply_children(until_not_literal), Ok(TreeNodeRecursion::Continue))
}
