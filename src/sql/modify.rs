//! Planning `UPDATE`, `DELETE` and `INSERT … ON CONFLICT`.
//!
//! DataFusion's own planning of the first two can lose their `WHERE`. Here each becomes a query for
//! the rows that it changes, so any predicate means what it does in a `SELECT`.

use std::sync::Arc;

use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    self, Explain, Expr as Planned, LogicalPlan, LogicalPlanBuilder, PlanType, StringifiedPlan, cast,
};
use datafusion::sql::parser::Statement as DataFusionStatement;
use datafusion::sql::sqlparser::ast::{
    self, Assignment, AssignmentTarget, Expr, FromTable, Ident, ObjectName, SelectItem, SetExpr, TableAlias,
    TableFactor, TableObject, TableWithJoins, UpdateTableFromKind,
};
use itertools::Itertools;

use super::insert::{prepare_value, round_into_integers};
use super::planner::Write;
use super::{Context, relation_name};
use crate::catalog::TableDef;
use crate::error::{Error, Result, code, refuse};
use crate::functions::session_zone;
use crate::load::FileAccess;
use crate::provider::TARGET;
use crate::write::{Destination, Operation};
use crate::{dialect, rewrite};

/// The statement under any `EXPLAIN` or `PREPARE`.
pub(super) fn innermost(statement: &mut ast::Statement) -> &mut ast::Statement {
    match statement {
        ast::Statement::Explain { statement, .. } | ast::Statement::Prepare { statement, .. } => innermost(statement),
        other => other,
    }
}

/// The name of the table that a statement updates or deletes from.
pub fn modified_table(statement: &ast::Statement) -> Option<String> {
    let target = match statement {
        ast::Statement::Update(update) => &update.table,
        ast::Statement::Delete(ast::Delete {
            from: FromTable::WithFromKeyword(from) | FromTable::WithoutKeyword(from),
            ..
        }) => from.first()?,
        ast::Statement::Prepare { statement, .. } => return modified_table(statement),
        ast::Statement::Query(query) => {
            let (SetExpr::Update(inner) | SetExpr::Delete(inner)) = &*query.body else { return None };
            return modified_table(inner);
        }
        _ => return None,
    };
    if let TableFactor::Table { name, .. } = &target.relation { relation_name(name).ok() } else { None }
}

/// Each assigned column's position and value.
pub(super) fn assigned_values(table: &TableDef, assignments: Vec<Assignment>) -> Result<Vec<(usize, Expr)>> {
    let mut values = Vec::new();
    for Assignment { target, value } in assignments {
        let pairs = match (target, value) {
            (AssignmentTarget::ColumnName(name), value) => vec![(name, value)],
            (AssignmentTarget::Tuple(names), Expr::Tuple(values)) if names.len() == values.len() => {
                names.into_iter().zip(values).collect()
            }
            _ => refuse!("SET (columns) = takes a list with one value for each column"),
        };
        for (name, mut value) in pairs {
            let column = name
                .0
                .iter()
                .exactly_one()
                .ok()
                .and_then(|name| table.schema.index_of(&dialect::normalize(name.as_ident()?)).ok());
            let Some(position) = column else {
                return Err(Error::no_column(&table.name, &name.to_string(), &table.schema));
            };
            if values.iter().any(|(other, _)| *other == position) {
                refuse!("column {name} is set more than once");
            }
            prepare_value(&mut value, table, position)?;
            values.push((position, value));
        }
    }
    Ok(values)
}

/// What `UPDATE` and `DELETE` have in common.
struct Modify {
    tables: Vec<TableWithJoins>,
    assignments: Vec<Assignment>,
    selection: Option<Expr>,
    order_by: Vec<ast::OrderByExpr>,
    limit: Option<Expr>,
}

impl Modify {
    fn of(statement: &ast::Statement) -> Result<Option<Self>> {
        let (modify, returns, is_plain) = match statement.clone() {
            ast::Statement::Update(ast::Update {
                table,
                assignments,
                from,
                selection,
                returning,
                output,
                or,
                order_by,
                limit,
                ..
            }) => {
                let joined = from
                    .into_iter()
                    .flat_map(|(UpdateTableFromKind::BeforeSet(from) | UpdateTableFromKind::AfterSet(from))| from);
                let tables = [table].into_iter().chain(joined).collect();
                (
                    Self { tables, assignments, selection, order_by, limit },
                    returning.is_some() || output.is_some(),
                    or.is_none(),
                )
            }
            ast::Statement::Delete(ast::Delete {
                tables,
                from,
                using,
                selection,
                returning,
                output,
                order_by,
                limit,
                ..
            }) => {
                let (FromTable::WithFromKeyword(from) | FromTable::WithoutKeyword(from)) = from;
                let is_plain = tables.is_empty() && from.len() == 1;
                let tables = from.into_iter().chain(using.into_iter().flatten()).collect();
                (
                    Self { tables, assignments: Vec::new(), selection, order_by, limit },
                    returning.is_some() || output.is_some(),
                    is_plain,
                )
            }
            _ => return Ok(None),
        };
        if returns {
            refuse!(code::NOT_SUPPORTED => "RETURNING is not supported");
        }
        if !is_plain || !modify.tables[0].joins.is_empty() {
            refuse!("UPDATE and DELETE change one table; join others with UPDATE … FROM or DELETE … USING");
        }
        Ok(Some(modify))
    }
}

impl Context {
    /// Plans a statement that DataFusion parses.
    pub async fn plan(&self, state: &SessionState, mut statement: DataFusionStatement) -> Result<LogicalPlan> {
        let mut inner = &mut statement;
        while let DataFusionStatement::Explain(explain) = inner {
            inner = &mut explain.statement;
        }
        let write = match inner {
            DataFusionStatement::Statement(standard) => self.lower(innermost(standard))?,
            DataFusionStatement::CopyTo(copy) => {
                copy.target = FileAccess::of(state.config()).resolve(&copy.target)?;
                None
            }
            _ => None,
        };
        let plan = dialect::plan(state, statement).await?;
        let mut plan = match write {
            Some((destination, operation)) => raise(plan, |rows| writing(state, rows, destination, operation))?,
            None => plan,
        };
        if let LogicalPlan::Explain(explain @ Explain { verbose: true, .. }) = &mut plan {
            let notes =
                rewrite::explain(&dialect::analyze(state, LogicalPlan::clone(&explain.plan))?, state.config_options())?;
            let kind = PlanType::AnalyzedLogicalPlan { analyzer_name: "choosing among views".into() };
            explain.stringified_plans.extend((!notes.is_empty()).then(|| StringifiedPlan::new(kind, notes.join("\n"))));
        }
        Ok(plan)
    }

    /// Turns a statement that needs it into one that DataFusion can plan, and says what is left to do.
    fn lower(&self, statement: &mut ast::Statement) -> Result<Option<(Destination, Operation)>> {
        let (modify, with) = match statement {
            ast::Statement::Insert(insert) => {
                let (Some(on), TableObject::TableName(name)) = (insert.on.take(), &insert.table) else {
                    return Ok(None);
                };
                let destination = self.destination(&relation_name(name)?)?;
                let on_conflict = self.on_conflict(&destination.table, Some(on), false)?;
                return Ok(Some((destination, Operation::Insert(on_conflict))));
            }
            ast::Statement::Query(query) => match &*query.body {
                SetExpr::Update(inner) | SetExpr::Delete(inner) => (Modify::of(inner)?, query.with.clone()),
                _ => return Ok(None),
            },
            ast::Statement::Update(_) | ast::Statement::Delete(_) => (Modify::of(statement)?, None),
            ast::Statement::Merge(_) => refuse!("MERGE is not supported; use INSERT … ON CONFLICT"),
            _ => return Ok(None),
        };
        let Some(Modify { mut tables, assignments, selection, order_by, limit }) = modify else { return Ok(None) };
        let TableFactor::Table { name, alias, args: None, .. } = &mut tables[0].relation else {
            refuse!("only a table can be changed")
        };
        let destination = self.destination(&relation_name(name)?)?;
        let own_name = Ident::with_quote('"', &destination.table.name);
        let alias =
            alias.get_or_insert(TableAlias { explicit: true, name: own_name.clone(), columns: Vec::new(), at: None });
        let whole_row = ast::SelectItemQualifiedWildcardKind::ObjectName(alias.name.clone().into());
        *name = ObjectName::from(vec![Ident::new(TARGET), own_name]);

        let (assigned, values): (Vec<usize>, Vec<Expr>) =
            assigned_values(&destination.table, assignments)?.into_iter().unzip();
        let new_value = |(at, expr)| SelectItem::ExprWithAlias { expr, alias: Ident::new(format!("{TARGET}{at}")) };
        let (mut query, may_repeat) = (dialect::parse_query("SELECT 1")?, tables.len() > 1);
        let SetExpr::Select(select) = &mut *query.body else { return Err(Error::internal("not a SELECT")) };
        select.projection = [SelectItem::QualifiedWildcard(whole_row, Default::default())]
            .into_iter()
            .chain(values.into_iter().enumerate().map(new_value))
            .collect();
        (select.from, select.selection, query.with) = (tables, selection, with);
        query.order_by = (!order_by.is_empty())
            .then_some(ast::OrderBy { kind: ast::OrderByKind::Expressions(order_by), interpolate: None });
        query.limit_clause =
            limit.map(|limit| ast::LimitClause::LimitOffset { limit: Some(limit), offset: None, limit_by: Vec::new() });
        *statement = ast::Statement::Query(query);
        Ok(Some((destination, Operation::Modify { read_from: Arc::clone(&self.pin), assigned, may_repeat })))
    }
}

/// Applies `finish` to the plan under any `EXPLAIN` or `PREPARE`.
fn raise(mut plan: LogicalPlan, finish: impl FnOnce(LogicalPlan) -> Result<LogicalPlan>) -> Result<LogicalPlan> {
    let inner = match &mut plan {
        LogicalPlan::Explain(explain) => &mut explain.plan,
        LogicalPlan::Analyze(analyze) => &mut analyze.input,
        LogicalPlan::Statement(logical_expr::Statement::Prepare(prepare)) => &mut prepare.input,
        _ => return finish(plan),
    };
    *inner = Arc::new(raise(LogicalPlan::clone(inner), finish)?);
    Ok(plan)
}

fn writing(
    state: &SessionState,
    plan: LogicalPlan,
    destination: Destination,
    operation: Operation,
) -> Result<LogicalPlan> {
    let rows = match (&operation, plan) {
        (Operation::Modify { assigned, .. }, rows) => {
            let mut above_joins =
                std::iter::successors(Some(&rows), |node| node.inputs().into_iter().exactly_one().ok());
            if above_joins.any(|node| matches!(node, LogicalPlan::Unnest(_))) {
                refuse!("SET takes one value for each row, so it can't use unnest or generate_series");
            }
            let (schema, mut columns) =
                (destination.table.schema_in(session_zone(state.config_options())), rows.schema().columns());
            let values = columns.split_off(columns.len() - assigned.len());
            let fitted = values
                .into_iter()
                .zip(assigned)
                .map(|(value, at)| cast(Planned::Column(value), schema.field(*at).data_type().clone()));
            LogicalPlanBuilder::from(rows).project(columns.into_iter().map(Planned::Column).chain(fitted))?.build()?
        }
        (Operation::Insert(_), LogicalPlan::Dml(insert)) => Arc::unwrap_or_clone(insert.input),
        _ => return Err(Error::internal("an INSERT was planned as something else")),
    };
    Write::plan(round_into_integers(rows)?, destination, operation)
}
