//! Statements with parameters: `PREPARE`, `EXECUTE`, and what a statement takes and gives.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{self, LogicalPlan, cast};
use datafusion::sql::parser::Statement as DataFusionStatement;
use datafusion::sql::sqlparser::ast;

use crate::dialect::{self, Statement};
use crate::error::{Error, Result, refuse};
use crate::sql::{Context, Outcome, bind_conflict_parameters, unlist_parameters, writes};

/// What a statement takes and gives, found without running it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Description {
    /// The numbers and types of those of `$1`, `$2` and so on whose place decides their type.
    pub parameters: Vec<(usize, DataType)>,
    /// `None` unless it is a query.
    pub columns: Option<SchemaRef>,
}

pub(super) async fn describe(context: &Context, statement: Statement) -> Result<Description> {
    use ast::Statement::*;
    let (mut parameters, mut lists) = (Vec::new(), Vec::new());
    let statement = match statement {
        Statement::Standard(standard)
            if matches!(*standard, Drop { .. } | Truncate(_) | Prepare { .. } | Deallocate { .. }) =>
        {
            return Ok(Description::default());
        }
        Statement::Standard(mut standard) => {
            (parameters, lists) = (context.placed_parameters(&standard), unlist_parameters(&mut standard));
            bind_conflict_parameters(&mut standard, &[]);
            DataFusionStatement::Statement(standard)
        }
        Statement::DataFusion(statement) => statement,
        _ => return Ok(Description::default()),
    };
    let state = context.catalog().statement_state();
    let plan = context.plan(&state, statement).await?;
    let types = plan.get_parameter_types()?;
    let is_query = !writes(&plan) && !matches!(plan, LogicalPlan::Copy(_) | LogicalPlan::Statement(_));
    // Coercion can change a column's type, and needs those of the parameters.
    let plan = if is_query && types.is_empty() { dialect::analyze(&state, plan)? } else { plan };
    parameters.extend(types.into_iter().filter_map(|(name, known)| Some((name.get(1..)?.parse().ok()?, known?))));
    for (_, item) in parameters.iter_mut().filter(|(number, _)| lists.contains(number)) {
        *item = DataType::new_list(item.clone(), true);
    }
    Ok(Description { parameters, columns: is_query.then(|| Arc::clone(plan.schema().inner())) })
}

pub(super) fn executed_name(statement: &ast::Statement) -> Option<&ast::Ident> {
    if let ast::Statement::Execute { name, .. } = statement { name.as_ref()?.0.last()?.as_ident() } else { None }
}

pub(super) async fn plan_prepared(
    context: &Context,
    state: &SessionState,
    mut prepare: ast::Statement,
    arguments: &[ast::Expr],
) -> Result<logical_expr::Prepare> {
    bind_conflict_parameters(&mut prepare, arguments);
    match context.plan(state, datafusion::sql::parser::Statement::Statement(Box::new(prepare))).await? {
        LogicalPlan::Statement(logical_expr::Statement::Prepare(prepared)) => Ok(prepared),
        _ => Err(Error::internal("PREPARE was planned as something else")),
    }
}

pub(super) async fn execute_prepared(
    context: &Context,
    prepare: ast::Statement,
    arguments: &[ast::Expr],
) -> Result<Outcome> {
    let state = context.catalog().statement_state();
    let has_types = matches!(&prepare, ast::Statement::Prepare { data_types, .. } if !data_types.is_empty());
    let prepared = plan_prepared(context, &state, prepare, arguments).await?;
    // Types that were inferred leave out the parameters of an ON CONFLICT clause.
    if arguments.len() < prepared.fields.len() || (has_types && arguments.len() > prepared.fields.len()) {
        refuse!("the prepared statement takes {} parameters, not {}", prepared.fields.len(), arguments.len());
    }
    let value = |(at, argument): (usize, &ast::Expr)| {
        let planned = dialect::plan_constant(&state, argument.clone())?;
        let typed = prepared.fields.get(at).map_or(planned.clone(), |field| cast(planned, field.data_type().clone()));
        Ok(ScalarValue::try_from_array(&dialect::evaluate_constant(&state, typed)?, 0)?)
    };
    let values = arguments.iter().enumerate().map(value).collect::<Result<Vec<_>>>()?;
    context.run(state, Arc::unwrap_or_clone(prepared.input).with_param_values(values)?).await
}
