//! A view on a view, restated on the table beneath both: a sum of counts is a count, and so on.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::{conjunction, find_aggregate_exprs};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, cast, lit, when};

use super::CompiledView;
use crate::error::{Error, Result, refuse};
use crate::rollup::{Bucket, Call, Star, Step, ignores_repeats, shown};

fn has_aggregate(expr: &Expr) -> bool {
    expr.exists(|expr| Ok(matches!(expr, Expr::AggregateFunction(_)))).unwrap_or(true)
}

/// `outer` reads `inner`'s columns, and its aggregates have the given fields. Gives the same query on
/// the table, and each of those aggregates as an expression of the new ones.
pub fn compose(outer: Star, fields: &[FieldRef], inner: &CompiledView) -> Result<(Star, Vec<Expr>)> {
    let (name, table) = (&inner.name, &inner.table.name);
    let Some(columns) = &inner.columns else {
        refuse!(
            "{name} has a join, HAVING, LIMIT or second aggregation, so its rows are not simply its groups; define this view on {table} instead"
        )
    };
    let scans_inner = |step: &Step| matches!(step, Step::Join { dimension, .. } if dimension.exists(|node| Ok(matches!(node, LogicalPlan::TableScan(scan) if scan.table_name.table() == name))).unwrap_or(true));
    if inner.stored.keys.is_empty() || outer.steps.iter().any(scans_inner) {
        refuse!(
            "a view can stand only on one that has keys, and read it only once; define this view on {table} instead"
        );
    }
    let substitute = |expr: Expr| {
        let column = |expr: Expr| match &expr {
            Expr::Column(Column { relation: None, name: column, .. }) => {
                match &columns[inner.schema().index_of(column)?] {
                    Some(value) => Ok(Transformed::yes(value.clone())),
                    None => refuse!(
                        "{column} is worked out across the groups of {name}; define this view on {table} instead"
                    ),
                }
            }
            _ => Ok(Transformed::no(expr)),
        };
        Ok::<_, Error>(expr.transform_up(column)?.data)
    };
    let written = outer.aggregates.clone();
    let Star { steps, keys, aggregates, .. } = outer.map(substitute)?;
    let steps = inner.stored.filters.iter().cloned().map(Step::Filter).chain(steps).collect();
    let mut star = Star { steps, keys, ..Star::default() };
    if star.expressions().any(has_aggregate) {
        refuse!(
            "it filters, joins or groups by an aggregate of {name}, which changes as rows arrive; do that in an ordinary view or a query"
        );
    }
    let restate = |((call, written), field): ((&Expr, &Expr), &FieldRef)| {
        restated(call, field.data_type(), &star, inner).ok_or_else(|| {
            let written = shown(written);
            Error::invalid(format!(
                "{written} can't be kept from the states of {name}; define this view on the table, as in SELECT … FROM {table} GROUP BY …. \
                 Over a view, sum takes a count or a sum; min, max, bool_and and the like take themselves; and last takes a last, by its time bucket"
            ))
        })
    };
    let results = aggregates.iter().zip(&written).zip(fields).map(restate).collect::<Result<Vec<_>>>()?;
    star.aggregates = find_aggregate_exprs(&results);
    Ok((star, results))
}

/// Without the casts that only give a sum of decimals more digits.
fn unwidened<'a>(expr: &'a Expr, input: &DFSchema) -> &'a Expr {
    let Expr::Cast(cast) = expr else { return expr };
    match (cast.expr.get_type(input), cast.field.data_type()) {
        (Ok(DataType::Decimal128(from, scale)), DataType::Decimal128(to, same))
        | (Ok(DataType::Decimal256(from, scale)), DataType::Decimal256(to, same))
            if from <= *to && scale == *same =>
        {
            unwidened(&cast.expr, input)
        }
        _ => expr,
    }
}

fn restated(call: &Expr, data_type: &DataType, outer: &Star, inner: &CompiledView) -> Option<Expr> {
    let Expr::AggregateFunction(function) = call else { return None };
    let Call { plain, filters } = Call::of(function);
    let inputs = || plain.params.args.iter().chain(plain.params.order_by.iter().map(|sort| &sort.expr));
    if filters.iter().any(has_aggregate) {
        return None;
    }
    if !inputs().any(has_aggregate) {
        return ignores_repeats(function).then(|| call.clone());
    }
    let Expr::AggregateFunction(kept) =
        unwidened(&plain.params.args[0], &DFSchema::try_from(Arc::clone(&inner.stored.input)).ok()?)
    else {
        return None;
    };
    let is_restatable = match (plain.func.name(), kept.func.name(), &plain.params.args[1..]) {
        _ if plain.params.distinct || kept.params.distinct || inputs().skip(1).any(has_aggregate) => false,
        ("sum", "count" | "sum", []) => true,
        ("min" | "max" | "bool_and" | "bool_or" | "bit_and" | "bit_or" | "bit_xor", _, []) => plain.func == kept.func,
        // Within a bucket there must be one inner group, or ties between them would be broken by value.
        ("first" | "last" | "last_not_null", _, [bucket])
            if plain.func == kept.func && kept.params.filter.is_none() =>
        {
            let orders_rows = |(key, own): (&Expr, &Option<Bucket>)| {
                key == bucket
                    && own.as_ref().is_some_and(|own| {
                        own.clock.is_none()
                            && kept.params.args[1].try_as_col().is_some_and(|time| time.name == own.column)
                    })
            };
            inner.stored.keys.iter().zip(&inner.stored.buckets).any(orders_rows)
                && inner.stored.keys.iter().all(|key| key == bucket || outer.keys.contains(key))
        }
        _ => false,
    };
    if !is_restatable {
        return None;
    }
    let with_filter = |mut call: AggregateFunction, own: Option<Expr>| {
        call.params.filter = conjunction(own.into_iter().chain(filters.iter().cloned())).map(Box::new);
        Expr::AggregateFunction(call)
    };
    let total = with_filter(kept.clone(), kept.params.filter.as_deref().cloned());
    match (plain.func.name(), kept.func.name()) {
        // A sum over no groups is NULL, where a count is 0.
        ("sum", "count") if outer.keys.is_empty() || !filters.is_empty() => {
            let rows = with_filter(
                AggregateFunction::new_udf(kept.func.clone(), vec![lit(1i64)], false, None, Vec::new(), None),
                None,
            );
            when(rows.gt(lit(0i64)), total).end().ok()
        }
        ("sum", "sum") if data_type.is_decimal() => Some(cast(total, data_type.clone())),
        _ => Some(total),
    }
}
