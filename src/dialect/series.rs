//! `generate_series` as PostgreSQL has it. In a select list, DataFusion's makes one list, not rows.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use datafusion::catalog::{TableFunction, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::logical_expr::{Expr as Planned, lit};
use datafusion::sql::sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, ObjectName, Query, Select, SelectItem,
    SetExpr, TableAliasColumnDef, TableFactor, TableFunctionArgs as Arguments, Value, VisitMut, VisitorMut,
    visit_expressions,
};

use super::names::{claim, postgres_name};
use super::parse::{normalize, parse_query};
use crate::error::{Error, Result};

const NAME: &str = "generate_series";

pub fn is_named(name: &ObjectName, expected: &str) -> bool {
    matches!(&name.0[..], [only] if only.as_ident().is_some_and(|name| name.value.eq_ignore_ascii_case(expected)))
}

/// Replaces the series of one select list, leaving those in subqueries and in `unnest` alone.
struct EachSeries<F> {
    replace: F,
    shielded: usize,
}

impl<F: FnMut(&Function) -> Option<Expr>> VisitorMut for EachSeries<F> {
    type Break = ();

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
        self.shielded += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
        self.shielded -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        self.shielded += usize::from(matches!(expr, Expr::Function(call) if is_named(&call.name, "unnest")));
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        match expr {
            Expr::Function(call) if is_named(&call.name, "unnest") => self.shielded -= 1,
            Expr::Function(call) if self.shielded == 0 && is_named(&call.name, NAME) => {
                if let Some(replacement) = (self.replace)(call) {
                    *expr = replacement;
                }
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

fn each_series(items: &mut Vec<SelectItem>, replace: impl FnMut(&Function) -> Option<Expr>) {
    let _ = items.visit(&mut EachSeries { replace, shielded: 0 });
}

pub fn expand_select_list(select: &mut Select) -> Result<()> {
    let mut calls = HashSet::new();
    each_series(&mut select.projection, |call| {
        calls.insert(call.clone());
        None
    });
    let Some(first) = calls.iter().next() else { return Ok(()) };
    let mut taken = HashSet::new();
    for item in &mut select.projection {
        if let SelectItem::UnnamedExpr(expr) = item
            && postgres_name(expr) == NAME
        {
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::new(claim(NAME, &mut taken)) };
        }
    }
    let varies = visit_expressions(first, |expr| match expr {
        Expr::Identifier(_) | Expr::CompoundIdentifier(_) | Expr::Subquery(_) => ControlFlow::Break(()),
        Expr::Value(value) if matches!(value.value, Value::Placeholder(_)) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    if let (FunctionArguments::List(list), true) =
        (&first.args, calls.len() == 1 && select.from.is_empty() && varies.is_continue())
    {
        // As a table, the series streams. `unnest` would build all of it first.
        let SetExpr::Select(template) = *parse_query("SELECT 1 FROM generate_series(0) AS series(item)")?.body else {
            return Err(Error::internal("not a select"));
        };
        select.from = template.from;
        if let TableFactor::Table { args, .. } = &mut select.from[0].relation {
            *args = Some(Arguments { args: list.args.clone(), settings: None });
        }
        each_series(&mut select.projection, |_| Some(Expr::CompoundIdentifier(vec!["series".into(), "item".into()])));
    } else {
        each_series(&mut select.projection, |call| {
            let mut unnest = Function { name: vec![Ident::new("unnest")].into(), ..call.clone() };
            let FunctionArguments::List(list) = &mut unnest.args else { return None };
            list.args = vec![FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Function(call.clone())))];
            Some(Expr::Function(unnest))
        });
    }
    Ok(())
}

/// In `FROM generate_series(…) AS i`, `i` names the column too.
pub fn name_column_after_alias(table: &mut TableFactor) {
    if let TableFactor::Table { name, args: Some(_), alias: Some(alias), .. } = table
        && is_named(name, NAME)
        && alias.columns.is_empty()
    {
        alias
            .columns
            .push(TableAliasColumnDef { name: Ident::with_quote('"', normalize(&alias.name)), data_type: None });
    }
}

/// DataFusion's table function, taking any integer and any timestamp rather than one type of each.
#[derive(Debug)]
pub struct AnyWidth(pub Arc<TableFunction>);

impl TableFunctionImpl for AnyWidth {
    fn call_with_args(&self, call: TableFunctionArgs) -> datafusion::error::Result<Arc<dyn TableProvider>> {
        let mut time_type = DataType::Timestamp(TimeUnit::Nanosecond, None);
        let widen = |(at, argument): (usize, &Planned)| {
            let Planned::Literal(value, _) = argument else { return Ok(argument.clone()) };
            if let DataType::Timestamp(_, zone) = value.data_type() {
                time_type = DataType::Timestamp(TimeUnit::Nanosecond, zone);
            }
            let wide = match value.data_type() {
                integer if integer.is_integer() => DataType::Int64,
                text if text.is_string() && at == 2 => DataType::Interval(IntervalUnit::MonthDayNano),
                time if time.is_string() || matches!(time, DataType::Timestamp(..)) => time_type.clone(),
                other => other,
            };
            value.cast_to(&wide).map(lit)
        };
        let arguments = call.exprs().iter().enumerate().map(widen).collect::<Result<Vec<_>, _>>()?;
        self.0.create_table_provider_with_args(TableFunctionArgs::new(&arguments, call.session()))
    }
}
