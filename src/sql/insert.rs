//! `INSERT … VALUES` and `append`: inserts that need no query plan.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::functions::expr_fn::round;
use datafusion::logical_expr::{Expr as Planned, ExprSchemable, LogicalPlan, Values};
use datafusion::sql::sqlparser::ast::{self, Expr, SelectItem, SetExpr, TableObject, Value};
use futures::{StreamExt, stream};

use super::{Context, api_name, relation_name, values};
use crate::arrays::nullable;
use crate::catalog::TableDef;
use crate::dialect::{self, Literal, Literals};
use crate::error::{Result, refuse};
use crate::exec::Batches;
use crate::table::Conform;
use crate::write::{Destination, OnConflict};

impl Context {
    /// Inserts rows of plain literals and returns their number. For any other insert it returns
    /// `None`, having readied the statement for DataFusion's planner.
    /// `scanned` are its rows, if they were read apart from it.
    pub async fn insert_values(&self, insert: &mut ast::Insert, scanned: Option<&Literals<'_>>) -> Result<Option<u64>> {
        let TableObject::TableName(name) = &insert.table else { return Ok(None) };
        let destination = self.destination(&relation_name(name)?)?;
        let table = &destination.table;
        let position = |name: &ast::ObjectName| match &name.0[..] {
            [only] => table.schema.fields().find(&dialect::normalize(only.as_ident()?)).map(|(position, _)| position),
            _ => None,
        };
        let Some(mut targets) = insert.columns.iter().map(position).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let is_plain = has_no_other_clause(insert);
        if targets.is_empty() {
            targets.extend(0..table.columns.len());
        }
        if let Some(SetExpr::Select(select)) = insert.source.as_mut().map(|query| &mut *query.body) {
            for (item, &target) in select.projection.iter_mut().zip(&targets) {
                let (SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }) = item else { break };
                if table.schema.field(target).data_type().is_decimal() {
                    dialect::keep_digits(expr);
                }
            }
        }
        let batch = match insert.source.as_deref_mut() {
            _ if scanned.is_some() => scanned
                .filter(|_| is_plain)
                .map(|rows| values::literal_batch(&table.schema, &targets, rows))
                .transpose()?
                .flatten(),
            None if is_plain => {
                Some(crate::arrays::batch_of(&Arc::new(arrow::datatypes::Schema::empty()), Vec::new(), 1)?)
            }
            Some(ast::Query {
                body,
                with: None,
                order_by: None,
                limit_clause: None,
                fetch: None,
                pipe_operators,
                ..
            }) if pipe_operators.is_empty() => {
                let SetExpr::Values(ast::Values { rows, .. }) = &mut **body else { return Ok(None) };
                if let Some((at, row)) = rows.iter().enumerate().find(|(_, row)| row.content.len() != targets.len()) {
                    refuse!(
                        "row {} has {} values for {} columns of {}",
                        at + 1,
                        row.content.len(),
                        targets.len(),
                        table.name
                    );
                }
                for row in rows.iter_mut() {
                    row.content
                        .iter_mut()
                        .zip(&targets)
                        .try_for_each(|(value, &target)| prepare_value(value, table, target))?;
                }
                let values = rows.iter().flat_map(|row| &row.content).map(Literal::of).collect::<Option<_>>();
                let rows = values.filter(|_| is_plain).map(|values| Literals { values, width: targets.len() });
                rows.map(|rows| values::literal_batch(&table.schema, &targets, &rows)).transpose()?.flatten()
            }
            _ => None,
        };
        match batch {
            Some(batch) => {
                let on_conflict = self.on_conflict(table, insert.on.take(), false)?;
                self.insert_by_name(&destination, stream::iter([Ok(batch)]).boxed(), &on_conflict, None).await.map(Some)
            }
            None => Ok(None),
        }
    }

    pub async fn append(
        &self,
        table: &str,
        batches: Batches,
        on_conflict: Option<&str>,
        sequence: Option<(String, u64)>,
    ) -> Result<u64> {
        let (destination, clause) = (
            self.destination(&api_name(&self.pin, table)?)?,
            on_conflict.map(dialect::parse_on_conflict).transpose()?.flatten(),
        );
        self.insert_by_name(&destination, batches, &self.on_conflict(&destination.table, clause, true)?, sequence).await
    }

    async fn insert_by_name(
        &self,
        destination: &Destination,
        batches: Batches,
        on_conflict: &OnConflict,
        sequence: Option<(String, u64)>,
    ) -> Result<u64> {
        let (catalog, table) = (self.catalog.clone(), Arc::clone(&destination.table));
        let mut known: Option<(SchemaRef, Conform)> = None;
        let fit = move |batch: Result<arrow::array::RecordBatch>| {
            let batch = batch?;
            let conform = match known.take().filter(|(schema, _)| schema == batch.schema_ref()) {
                Some((_, conform)) => conform,
                // Only a default, such as now(), needs a statement's own state.
                None if table.columns.iter().any(|column| column.default.is_some()) => {
                    Conform::by_name(&catalog.statement_state(), &table, batch.schema_ref(), false)?
                }
                None => Conform::by_name(&catalog.state, &table, batch.schema_ref(), false)?,
            };
            known.insert((batch.schema(), conform)).1.apply(&batch)
        };
        destination.insert(vec![batches.map(fit).boxed()], on_conflict, sequence, self.timeout()).await
    }
}

fn has_no_other_clause(insert: &ast::Insert) -> bool {
    let modifies =
        insert.or.is_some() || insert.ignore || insert.overwrite || insert.replace_into || insert.partitioned.is_some();
    let extends = insert.returning.is_some()
        || insert.output.is_some()
        || insert.settings.is_some()
        || insert.format_clause.is_some();
    !modifies && !extends && insert.assignments.is_empty() && insert.multi_table_insert_type.is_none()
}

/// Spells out `DEFAULT`, and keeps a decimal's digits.
pub(super) fn prepare_value(value: &mut Expr, table: &TableDef, target: usize) -> Result<()> {
    if matches!(value, Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default"))
    {
        *value = table.columns[target].default.as_deref().map_or(Ok(Expr::value(Value::Null)), dialect::parse_expr)?;
    }
    if table.schema.field(target).data_type().is_decimal() {
        dialect::keep_digits(value);
    }
    Ok(())
}

/// Storing 1.7 in an integer column gives 2, as in PostgreSQL. DataFusion's cast would give 1.
pub(super) fn round_into_integers(node: LogicalPlan) -> datafusion::error::Result<LogicalPlan> {
    let schema = node.inputs().first().map_or_else(|| Arc::new(DFSchema::empty()), |input| Arc::clone(input.schema()));
    let round_cast = |mut expr: Planned| {
        let value = if let Planned::Alias(alias) = &mut expr { &mut *alias.expr } else { &mut expr };
        if let Planned::Cast(cast) = value
            && cast.field.data_type().is_integer()
            && cast.expr.get_type(&schema).is_ok_and(|from: DataType| from.is_floating() || from.is_decimal())
        {
            *cast.expr = round(vec![std::mem::take(&mut *cast.expr)]);
        }
        Ok(Transformed::yes(expr))
    };
    let values_too = |input: LogicalPlan| match input {
        LogicalPlan::Values(Values { schema, values }) => {
            // The table checks NOT NULL, and can name the column.
            let schema = Arc::new(nullable(schema.as_arrow()).try_into()?);
            round_into_integers(LogicalPlan::Values(Values { schema, values })).map(Transformed::yes)
        }
        other => Ok(Transformed::no(other)),
    };
    node.map_expressions(round_cast)?.data.map_children(values_too)?.data.recompute_schema()
}
