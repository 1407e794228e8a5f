//! Rewrites of the parsed statement, so that DataFusion's planner takes what PostgreSQL's would.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, DataType, Expr, Function, FunctionArg, FunctionArguments, Ident, ObjectName, OrderByKind, Query,
    Select, SelectItem, SetExpr, TableFactor, UnaryOperator, Value, Visit, VisitMut, VisitorMut, visit_expressions,
};

use super::names::{claim, postgres_name};
use super::{parse_expr, series};
use crate::error::{Error, Result};
use crate::functions::spell_interval;

pub fn rewrite(statement: &mut Statement) -> Result<()> {
    match statement {
        Statement::Statement(inner) => rewrite_ast(inner),
        Statement::Explain(explain) => rewrite(&mut explain.statement),
        Statement::CopyTo(copy) => match &mut copy.source {
            CopyToSource::Query(query) => rewrite_ast(query),
            CopyToSource::Relation(_) => Ok(()),
        },
        _ => Ok(()),
    }
}

pub fn rewrite_ast<T: Visit + VisitMut>(node: &mut T) -> Result<()> {
    let value = visit_expressions(node, |expr| match expr {
        Expr::Identifier(_) | Expr::CompoundIdentifier(_) if postgres_name(expr) == "value" => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    VisitMut::visit(node, &mut Rewriter { mentions_value: value.is_break() }).break_value().map_or(Ok(()), Err)
}

struct Rewriter {
    /// Whether the statement may rely on DataFusion's name for a series' column.
    mentions_value: bool,
}

impl VisitorMut for Rewriter {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        name_sorted_calls(query);
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        series::expand_select_list(select).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        name_repeats(&mut select.projection);
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Error> {
        if let TableFactor::Table { name, args: Some(_), .. } = table {
            point_from_timescale(name)?;
        }
        if !self.mentions_value {
            series::name_column_after_alias(table);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        match expr {
            Expr::Cast { expr, data_type: DataType::Decimal(_) | DataType::Numeric(_), .. } => keep_digits(expr),
            Expr::Interval(interval) if interval.leading_field.is_none() => {
                if let Expr::Value(literal) = &mut *interval.value
                    && let Value::SingleQuotedString(text) = &mut literal.value
                    && text.contains(':')
                {
                    *text = spell_interval(text);
                }
            }
            Expr::AtTimeZone { timestamp, time_zone } => match parse_expr("timezone()") {
                Ok(Expr::Function(mut call)) => {
                    if let FunctionArguments::List(list) = &mut call.args {
                        list.args = [time_zone, timestamp]
                            .map(|argument| FunctionArg::Unnamed(Expr::clone(argument).into()))
                            .into();
                    }
                    *expr = Expr::Function(call);
                }
                _ => return ControlFlow::Break(Error::internal("not a call")),
            },
            // Its optional arguments are told apart by their values, so their names can go.
            Expr::Function(call) if series::is_named(&call.name, "time_bucket") => {
                if let FunctionArguments::List(list) = &mut call.args {
                    for argument in &mut list.args {
                        if let FunctionArg::Named { arg, .. } | FunctionArg::ExprNamed { arg, .. } = argument {
                            *argument = FunctionArg::Unnamed(arg.clone());
                        }
                    }
                }
            }
            Expr::Function(call) if series::is_named(&call.name, "locf") => {
                order_arguments(call, &["value", "treat_null_as_missing"])?
            }
            Expr::Function(call) if series::is_named(&call.name, "time_bucket_gapfill") => {
                order_arguments(call, &["bucket_width", "ts", "timezone", "start", "finish"])?;
            }
            Expr::Function(call) => point_from_timescale(&call.name)?,
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        loosen_concatenation(expr);
        ControlFlow::Continue(())
    }
}

/// The parser binds `||` as tightly as `*`. In PostgreSQL, `'a' || i % 2` does its arithmetic first.
fn loosen_concatenation(expr: &mut Expr) {
    use BinaryOperator::{Divide, Minus, Modulo, Multiply, Plus, StringConcat};
    let Expr::BinaryOp { left, op: op @ (Plus | Minus | Multiply | Divide | Modulo), right } = expr else { return };
    let arithmetic = |left: &Expr, right: &Expr| {
        let mut inner = Expr::BinaryOp { left: left.clone().into(), op: op.clone(), right: right.clone().into() };
        loosen_concatenation(&mut inner);
        Box::new(inner)
    };
    let (left, right) = match (&**left, &**right) {
        (Expr::BinaryOp { left: text, op: StringConcat, right: last }, right) => {
            (text.clone(), arithmetic(last, right))
        }
        (left, Expr::BinaryOp { left: first, op: StringConcat, right: text }) => {
            (arithmetic(left, first), text.clone())
        }
        _ => return,
    };
    *expr = Expr::BinaryOp { left, op: StringConcat, right };
}

/// Puts named arguments in the order of `names`. A `start` or `finish` without the other gets NULL for it.
fn order_arguments(call: &mut Function, names: &[&str]) -> ControlFlow<Error> {
    let FunctionArguments::List(list) = &mut call.args else { return ControlFlow::Continue(()) };
    let (mut named, unnamed) =
        (Vec::new(), list.args.iter().take_while(|argument| matches!(argument, FunctionArg::Unnamed(_))).count());
    for argument in list.args.split_off(unnamed) {
        let FunctionArg::Named { name, arg, .. } = &argument else {
            return ControlFlow::Break(Error::invalid(format!("{argument} must be named")));
        };
        let Some(at) = names.iter().position(|known| *known == super::normalize(name)) else {
            return ControlFlow::Break(Error::invalid(format!(
                "{} has no argument named {name}; it takes {}",
                call.name,
                names.join(", ")
            )));
        };
        named.push((at, arg.clone()));
    }
    if let [(end, _)] = named.iter().filter(|(at, _)| *at >= 3).collect::<Vec<_>>()[..]
        && unnamed + named.len() - 1 <= 3
    {
        named.push((7 - end, Expr::value(Value::Null).into()));
    }
    named.sort_by_key(|(at, _)| *at);
    list.args.extend(named.into_iter().map(|(_, argument)| FunctionArg::Unnamed(argument)));
    ControlFlow::Continue(())
}

/// Refuses TimescaleDB's management functions, with what to write instead.
fn point_from_timescale(function: &ObjectName) -> ControlFlow<Error> {
    const NO_REFRESH: &str = "a view made with CREATE VIEW name WITH (CONTINUOUS) AS SELECT … is always current";
    const INSTEAD: [(&str, &str); 5] = [
        ("create_hypertable", "write CREATE TABLE name (…) PARTITION BY RANGE (time) (EVERY (INTERVAL '1 day'))"),
        ("add_retention_policy", "write ALTER TABLE name SET (retention = '30 days')"),
        ("drop_chunks", "write ALTER TABLE name DROP PARTITIONS BEFORE '2026-01-01'"),
        ("add_continuous_aggregate_policy", NO_REFRESH),
        ("refresh_continuous_aggregate", NO_REFRESH),
    ];
    match INSTEAD.iter().find(|(name, _)| series::is_named(function, name)) {
        Some((name, instead)) => ControlFlow::Break(Error::invalid(format!("there is no {name}; {instead}"))),
        None => ControlFlow::Continue(()),
    }
}

/// Turns a number bound for a decimal into text. As a number it would pass through a float.
pub fn keep_digits(expr: &mut Expr) {
    let (sign, literal) = match &*expr {
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => ("-", &**expr),
        other => ("", other),
    };
    if let Expr::Value(literal) = literal
        && let Value::Number(digits, _) = &literal.value
        && digits.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
    {
        *expr = Expr::value(Value::SingleQuotedString(format!("{sign}{digits}")));
    }
}

/// DataFusion refuses `SELECT 1, 1` and `SELECT a, a::text`, since each pair would share a name.
fn name_repeats(items: &mut [SelectItem]) {
    fn without_casts(expr: &Expr) -> &Expr {
        match expr {
            Expr::Nested(inner) | Expr::Cast { expr: inner, .. } => without_casts(inner),
            // A subquery is named after its column.
            Expr::Subquery(query) => match query.body.as_select().map(|select| &select.projection[..]) {
                Some([SelectItem::UnnamedExpr(column)]) => without_casts(column),
                _ => expr,
            },
            other => other,
        }
    }
    let mut seen = HashSet::new();
    let repeats: Vec<bool> = items
        .iter()
        .map(|item| matches!(item, SelectItem::UnnamedExpr(expr) if !seen.insert(without_casts(expr))))
        .collect();
    if !repeats.contains(&true) {
        return;
    }
    let mut taken = items.iter().filter_map(name_of).collect();
    for (item, _) in items.iter_mut().zip(repeats).filter(|(_, repeat)| *repeat) {
        if let SelectItem::UnnamedExpr(expr) = item {
            *item = SelectItem::ExprWithAlias {
                alias: Ident::with_quote('"', claim(&postgres_name(expr), &mut taken)),
                expr: expr.clone(),
            };
        }
    }
}

/// Names the calls that `ORDER BY count` means, and window calls that `ORDER BY 2` does, which DataFusion can't otherwise find.
fn name_sorted_calls(query: &mut Query) {
    let (SetExpr::Select(select), Some(OrderByKind::Expressions(order))) =
        (&mut *query.body, query.order_by.as_ref().map(|order| &order.kind))
    else {
        return;
    };
    let names: Vec<Option<String>> = select.projection.iter().map(name_of).collect();
    for (at, item) in select.projection.iter_mut().enumerate() {
        let (SelectItem::UnnamedExpr(expr @ Expr::Function(call)), Some(name)) = (&*item, &names[at]) else { continue };
        let means_it = |key: &Expr| match key {
            Expr::Identifier(_) => postgres_name(key) == *name,
            Expr::Value(position) => call.over.is_some() && position.to_string() == (at + 1).to_string(),
            _ => false,
        };
        if order.iter().any(|key| means_it(&key.expr)) && names.iter().filter(|other| **other == names[at]).count() == 1
        {
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::with_quote('"', name) };
        }
    }
}

fn name_of(item: &SelectItem) -> Option<String> {
    match item {
        SelectItem::UnnamedExpr(expr) => Some(postgres_name(expr)),
        SelectItem::ExprWithAlias { alias, .. } => Some(super::normalize(alias)),
        _ => None,
    }
}
