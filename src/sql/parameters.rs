//! The types of the parameters that DataFusion's planner leaves without one.

use std::ops::ControlFlow;

use arrow::datatypes::DataType;
use datafusion::sql::sqlparser::ast::{
    self, Expr, LimitClause, OnConflictAction, OnInsert, TableObject, Value, Visit, Visitor,
};

use super::modify::{assigned_values, modified_table};
use super::{Context, relation_name};
use crate::functions::session_zone;

fn number_of(expr: &Expr) -> Option<usize> {
    let Expr::Value(value) = expr else { return None };
    if let Value::Placeholder(name) = &value.value { name.get(1..)?.parse().ok() } else { None }
}

#[derive(Default)]
struct Limits(Vec<(usize, DataType)>);

impl Visitor for Limits {
    type Break = ();

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        if let Some(LimitClause::LimitOffset { limit, offset, .. }) = &query.limit_clause {
            let counts = limit.iter().chain(offset.iter().map(|offset| &offset.value));
            self.0.extend(counts.filter_map(number_of).map(|number| (number, DataType::Int64)));
        }
        ControlFlow::Continue(())
    }
}

/// Turns each `x = ANY($1)` into `x = $1`, whose type the planner finds. Gives the numbers of those lists.
pub fn unlist_parameters(statement: &mut ast::Statement) -> Vec<usize> {
    let mut lists = Vec::new();
    let _ = ast::visit_expressions_mut(statement, |expr| {
        if let Expr::AnyOp { left, compare_op, right, .. } | Expr::AllOp { left, compare_op, right } = expr
            && let Some(number) = number_of(right)
        {
            lists.push(number);
            *expr = Expr::BinaryOp { left: left.clone(), op: compare_op.clone(), right: right.clone() };
        }
        ControlFlow::<()>::Continue(())
    });
    lists
}

impl Context {
    /// Those of `LIMIT` and `OFFSET`, and those that `SET` stores in a column or adds to a number.
    pub fn placed_parameters(&self, statement: &ast::Statement) -> Vec<(usize, DataType)> {
        let mut limits = Limits::default();
        let _ = statement.visit(&mut limits);
        limits.0.into_iter().chain(self.assigned_parameters(statement).into_iter().flatten()).collect()
    }

    fn assigned_parameters(&self, statement: &ast::Statement) -> Option<Vec<(usize, DataType)>> {
        let (table, assignments) = match statement {
            ast::Statement::Update(update) => (modified_table(statement)?, &update.assignments),
            ast::Statement::Insert(ast::Insert {
                table: TableObject::TableName(name),
                on: Some(OnInsert::OnConflict(ast::OnConflict { action: OnConflictAction::DoUpdate(update), .. })),
                ..
            }) => (relation_name(name).ok()?, &update.assignments),
            _ => return None,
        };
        let table = self.table_named(&table).ok()??;
        let columns = table.schema_in(session_zone(self.catalog.state.config_options()));
        let typed = |(position, value): (usize, Expr)| {
            let data_type = columns.field(position).data_type();
            let number = match &value {
                Expr::BinaryOp { left, right, .. } if data_type.is_numeric() => number_of(left).or(number_of(right)),
                value => number_of(value),
            };
            Some((number?, data_type.clone()))
        };
        Some(assigned_values(table, assignments.clone()).ok()?.into_iter().filter_map(typed).collect())
    }
}
