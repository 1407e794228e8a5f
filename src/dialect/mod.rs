//! Runfold's SQL, from text to a logical plan. It knows nothing of storage.
//!
//! Queries are DataFusion's, bent toward PostgreSQL where DataFusion would give a wrong or surprising
//! answer: [`syntax`] rewrites the parsed statement, and [`semantics`] the plan.

mod grouping_sets;
mod limits;
mod literals;
mod names;
mod parse;
mod semantics;
mod series;
mod state;
mod syntax;
mod times;

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::Schema;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::SessionState;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{EmptyRelation, Expr, LogicalPlan, LogicalPlanBuilder, Projection};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::sql::parser::Statement as DataFusionStatement;
use datafusion::sql::sqlparser::ast;

pub use self::grouping_sets::may_claim_order;
pub use self::limits::MAX_SQL_BYTES;
pub use self::literals::{Literal, Literals, literal_insert};
pub use self::parse::{
    Alter, AlterStep, ClientCopy, CopyFrom, CreateTable, CreateView, Job, Options, PartitionBy, Statement,
    TableClauses, check_limits, complete_statements, locate, normalize, parameters_in, parse, parse_expr,
    parse_on_conflict, parse_query,
};
pub use self::semantics::{FloatKeys, WholeRowDistinctOn};
pub use self::state::{CATALOG, REWRITE_OPTION, SCHEMA, in_zone, planning, session_state, set_option};
pub use self::syntax::keep_digits;
use crate::arrays::batch_of;
use crate::catalog::QueryText;
use crate::error::{Result, refuse};

/// Plans a statement that DataFusion understands.
pub async fn plan(state: &SessionState, mut statement: DataFusionStatement) -> Result<LogicalPlan> {
    syntax::rewrite(&mut statement)?;
    Ok(state.statement_to_plan(statement).await?)
}

pub async fn plan_ast(state: &SessionState, statement: ast::Statement) -> Result<LogicalPlan> {
    plan(state, DataFusionStatement::Statement(Box::new(statement))).await
}

/// Plans the query behind a table or view. Its first columns take the `given` names, and other
/// unnamed ones PostgreSQL's.
pub async fn plan_named(state: &SessionState, query: Box<ast::Query>, given: &[String]) -> Result<LogicalPlan> {
    let hints = names::Hints::of(&query);
    let plan = plan_ast(state, ast::Statement::Query(query)).await?;
    if matches!(plan, LogicalPlan::Ddl(_) | LogicalPlan::Dml(_)) || !plan.get_parameter_names()?.is_empty() {
        refuse!("a table or view is defined by a plain SELECT, with no parameters");
    }
    let names = hints.resolve(plan.schema(), given)?;
    let columns = plan.schema().columns().into_iter().zip(names).map(|(column, name)| Expr::Column(column).alias(name));
    Ok(LogicalPlanBuilder::from(plan).project(columns)?.build()?)
}

/// Plans a stored query again. `state` must be in the query's zone.
pub async fn replan(state: &SessionState, text: &QueryText) -> Result<LogicalPlan> {
    plan_named(state, parse::parse_query(&text.sql)?, &text.column_names).await
}

/// Coerces types and applies [`semantics`], without optimizing.
pub fn analyze(state: &SessionState, plan: LogicalPlan) -> Result<LogicalPlan> {
    Ok(state::ANALYZER.execute_and_check(plan, state.config_options(), |_, _| {})?)
}

/// Folds the constants in an analyzed expression.
pub fn simplify(state: &SessionState, expr: Expr, schema: &Arc<DFSchema>) -> datafusion::error::Result<Expr> {
    let context = SimplifyContext::builder()
        .with_schema(Arc::clone(schema))
        .with_config_options(Arc::clone(state.config_options()))
        .with_query_execution_start_time(state.execution_props().query_execution_start_time);
    ExprSimplifier::new(context.build()).simplify(expr)
}

/// The plan that computes `exprs` from rows of `input`, for [`compile`].
pub fn projection(exprs: Vec<Expr>, input: DFSchema) -> Result<LogicalPlan> {
    let rows = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: Arc::new(input) });
    let named = exprs.into_iter().enumerate().map(|(at, expr)| expr.alias(at.to_string())).collect();
    Ok(LogicalPlan::Projection(Projection::try_new(named, Arc::new(rows))?))
}

/// Compiles the expressions of a [`projection`].
pub fn compile(state: &SessionState, projection: LogicalPlan) -> Result<Vec<Arc<dyn PhysicalExpr>>> {
    let plan = analyze(state, projection)?;
    let input = plan.inputs()[0].schema();
    let compile = |expr: Expr| {
        if expr.exists(|expr| {
            Ok(matches!(expr, Expr::Placeholder(_) | Expr::AggregateFunction(_) | Expr::WindowFunction(_)))
        })? {
            refuse!("a parameter, aggregate or window function can't be used here: {expr}");
        }
        Ok(state.create_physical_expr(simplify(state, expr, input)?, input)?)
    };
    plan.expressions().into_iter().map(Expr::unalias).map(compile).collect()
}

/// Compiles an expression that reads no column, such as a default or a parameter.
pub fn compile_constant(state: &SessionState, expr: Expr) -> Result<Arc<dyn PhysicalExpr>> {
    Ok(compile(state, projection(vec![expr], DFSchema::empty())?)?.remove(0))
}

/// The value of such an expression, as an array of one.
pub fn evaluate_constant(state: &SessionState, expr: Expr) -> Result<ArrayRef> {
    Ok(compile_constant(state, expr)?.evaluate(&batch_of(&Arc::new(Schema::empty()), Vec::new(), 1)?)?.into_array(1)?)
}

/// Plans an expression of the columns of `input`.
pub fn plan_expr(state: &SessionState, mut expr: ast::Expr, input: &DFSchema) -> Result<Expr> {
    syntax::rewrite_ast(&mut expr)?;
    Ok(state.create_logical_expr_from_sql_expr(ast::ExprWithAlias { expr, alias: None }, input)?)
}

/// Plans an expression that reads no column.
pub fn plan_constant(state: &SessionState, expr: ast::Expr) -> Result<Expr> {
    plan_expr(state, expr, &DFSchema::empty())
}
