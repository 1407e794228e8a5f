//! Compiling an `ON CONFLICT` clause.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, TableReference};
use datafusion::logical_expr::{ExprSchemable, cast};
use datafusion::sql::sqlparser::ast::{
    self, ConflictTarget, Expr, Ident, OnConflictAction, OnInsert, Value, visit_expressions_mut,
};
use itertools::Itertools;

use super::Context;
use super::insert::round_into_integers;
use super::modify::{assigned_values, innermost};
use crate::arrays::nullable;
use crate::catalog::TableDef;
use crate::dialect;
use crate::error::{Error, Result, refuse};
use crate::functions::session_zone;
use crate::table::Conform;
use crate::write::{ConflictUpdate, OnConflict};

const EXCLUDED: &str = "excluded";

/// Puts a prepared statement's arguments into its `ON CONFLICT` clause, which is no part of its plan.
/// Those that are not given become NULL.
pub fn bind_conflict_parameters(prepare: &mut ast::Statement, arguments: &[Expr]) {
    let types = if let ast::Statement::Prepare { data_types, .. } = prepare { data_types.clone() } else { Vec::new() };
    let ast::Statement::Insert(ast::Insert { on: Some(clause), .. }) = innermost(prepare) else { return };
    let _ = visit_expressions_mut(clause, |expr| {
        if let Expr::Value(value) = expr
            && let Value::Placeholder(name) = &value.value
            && let Some(at) = name.get(1..).and_then(|number| number.parse::<usize>().ok()?.checked_sub(1))
            && (arguments.is_empty() || at < arguments.len())
        {
            let value = Box::new(arguments.get(at).cloned().unwrap_or(Expr::value(Value::Null)));
            *expr = match types.get(at).cloned() {
                Some(data_type) => {
                    Expr::Cast { kind: ast::CastKind::Cast, expr: value, data_type, array: false, format: None }
                }
                None => Expr::Nested(value),
            };
        }
        ControlFlow::<()>::Continue(())
    });
}

impl Context {
    /// With `takes_repeats`, incoming rows may share a key.
    pub(super) fn on_conflict(
        &self,
        table: &Arc<TableDef>,
        clause: Option<OnInsert>,
        takes_repeats: bool,
    ) -> Result<OnConflict> {
        let clause = match clause {
            None => return Ok(OnConflict::Fail),
            Some(OnInsert::OnConflict(clause)) => clause,
            Some(_) => refuse!("ON DUPLICATE KEY is not supported; use ON CONFLICT DO UPDATE SET a = excluded.a"),
        };
        let key = table.primary_key.iter().copied().map(Some).sorted();
        match (&clause.conflict_target, &clause.action) {
            (None, OnConflictAction::DoNothing) => {}
            _ if table.primary_key.is_empty() => {
                refuse!("ON CONFLICT needs a primary key, and {} has none", table.name)
            }
            (None, _) => {}
            (Some(ConflictTarget::Columns(names)), _)
                if names.iter().map(|name| table.column_named(&dialect::normalize(name))).sorted().eq(key) => {}
            _ => refuse!(
                "ON CONFLICT can name only the primary key of {}, which is ({})",
                table.name,
                table.names_of(&table.primary_key)
            ),
        }
        let OnConflictAction::DoUpdate(update) = clause.action else { return Ok(OnConflict::DoNothing) };

        let (state, own_name) = (self.catalog.statement_state(), &table.name);
        let columns = table.schema_in(session_zone(state.config_options()));
        let named = |name: &str| DFSchema::try_from_qualified_schema(TableReference::bare(name), &nullable(&columns));
        let both = named(own_name)?.join(&named(EXCLUDED)?)?;
        let plan = |mut expr: Expr| {
            let has_subquery = visit_expressions_mut(&mut expr, |expr| {
                match expr {
                    Expr::Subquery(_) | Expr::InSubquery { .. } | Expr::Exists { .. } => return ControlFlow::Break(()),
                    Expr::Identifier(name) if table.column_named(&dialect::normalize(name)).is_some() => {
                        *expr = Expr::CompoundIdentifier(vec![Ident::with_quote('"', own_name), name.clone()]);
                    }
                    _ => {}
                }
                ControlFlow::Continue(())
            });
            if has_subquery.is_break() {
                refuse!(
                    "ON CONFLICT can't have a subquery; put it in the rows that are inserted, and read it from excluded"
                );
            }
            dialect::plan_expr(&state, expr, &both)
        };
        let (mut positions, mut exprs, key) = (Vec::new(), Vec::new(), table.positions(&table.primary_key));
        for (position, value) in assigned_values(table, update.assignments)? {
            let (value, field) = (plan(value)?, columns.field(position));
            if !key.contains(&position) {
                positions.push(position);
                exprs.push(cast(value, field.data_type().clone()));
            } else if value.try_as_col().is_none_or(|column| column.name != *field.name()) {
                refuse!("ON CONFLICT can't change {}, which is in the primary key; use UPDATE", field.name());
            }
        }
        if let Some(condition) = update.selection.map(plan).transpose()? {
            if !matches!(condition.get_type(&both)?, DataType::Boolean | DataType::Null) {
                return Err(Error::invalid(format!("{condition} is not a condition")));
            }
            exprs.push(cast(condition, DataType::Boolean));
        }
        let input = Arc::clone(both.inner());
        let mut compiled =
            dialect::compile(&state, round_into_integers(dialect::projection(exprs, both)?)?)?.into_iter();
        let assignments = positions.into_iter().zip(compiled.by_ref()).collect();
        Ok(OnConflict::Update(Arc::new(ConflictUpdate {
            input,
            assignments,
            condition: compiled.next(),
            conform: Conform::by_position(table),
            takes_repeats,
        })))
    }
}
