//! Filters that compare a time or an integer with values known when a statement starts, such as `now()`.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::DataType;
use chrono::{DateTime, Utc};
use datafusion::common::tree_node::TreeNode;
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;

use crate::arrays::ordinals;
use crate::catalog::Stride;
use crate::error::{Result, refuse};

#[derive(Clone, Debug, Default)]
pub struct Bounds(Vec<(Operator, Expr)>);

impl Bounds {
    /// What a normalized conjunct compares, and the bound that it puts on that.
    pub fn of(conjunct: &Expr) -> Option<(&Expr, Self)> {
        use Operator::*;
        let Expr::BinaryExpr(test) = conjunct else { return None };
        let is_unknown = |expr: &Expr| {
            let is_subquery = matches!(
                expr,
                Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_) | Expr::SetComparison(_)
            );
            Ok(is_subquery
                || expr.is_volatile_node()
                || matches!(expr, Expr::Column(_) | Expr::OuterReferenceColumn(..) | Expr::Placeholder(_)))
        };
        let is_bound = matches!(test.op, Eq | Lt | LtEq | Gt | GtEq) && !test.right.exists(is_unknown).ok()?;
        is_bound.then(|| (&*test.left, Self(vec![(test.op, Expr::clone(&test.right))])))
    }

    pub fn add(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    /// The ordinals of `data_type` that pass. An open end is the least or greatest `i64`.
    pub fn at(&self, now: DateTime<Utc>, options: &Arc<ConfigOptions>, data_type: &DataType) -> Result<Range<i64>> {
        let mut range = i128::from(i64::MIN)..i128::from(i64::MAX);
        let context = || {
            SimplifyContext::builder()
                .with_config_options(Arc::clone(options))
                .with_query_execution_start_time(Some(now))
                .build()
        };
        for (operator, bound) in &self.0 {
            let folded = if bound.as_literal().is_some() {
                bound.clone()
            } else {
                ExprSimplifier::new(context()).simplify(bound.clone())?
            };
            let Some(value) = folded.as_literal() else { refuse!("{bound} can't be evaluated") };
            if value.is_null() {
                return Ok(0..0);
            }
            let ticks = |data_type: &DataType| i128::from(Stride::ticks_per_day(data_type).unwrap_or(1));
            let (scaled, unit) =
                (i128::from(ordinals(&value.to_array()?)?[0]) * ticks(data_type), ticks(&value.data_type()));
            let (at_least, above) = (-(-scaled).div_euclid(unit), scaled.div_euclid(unit) + 1);
            let (start, end) = match operator {
                Operator::Eq => (at_least, above),
                Operator::GtEq => (at_least, range.end),
                Operator::Gt => (above, range.end),
                Operator::Lt => (range.start, at_least),
                _ => (range.start, above),
            };
            range = range.start.max(start)..range.end.min(end);
        }
        Ok(if range.is_empty() { 0..0 } else { range.start as i64..range.end as i64 })
    }
}
