//! Fitting incoming batches to a table: its column order, types, defaults and `NOT NULL`s.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, new_null_array};
use arrow::compute::kernels::cmp::distinct;
use arrow::compute::{can_cast_types, cast};
use arrow::datatypes::{DataType, Decimal128Type, Field, Schema, SchemaRef};
use arrow::util::display::array_value_to_string;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, cast as cast_expr};
use datafusion::physical_expr::PhysicalExpr;
use itertools::Itertools;

use crate::arrays::{canonical_floats, retype};
use crate::catalog::TableDef;
use crate::dialect;
use crate::error::{Error, Result, refuse};
use crate::functions::{cast_rounding_time, session_zone};

/// Each column's default, cast to its type.
pub fn defaults(state: &SessionState, table: &TableDef) -> Result<Vec<Option<Expr>>> {
    let schema = table.schema_in(session_zone(state.config_options()));
    let planned = |sql: &String, field: &Field| {
        Ok(cast_expr(dialect::plan_constant(state, dialect::parse_expr(sql)?)?, field.data_type().clone()))
    };
    table
        .columns
        .iter()
        .zip(schema.fields())
        .map(|(column, field)| column.default.as_ref().map(|sql| planned(sql, field)).transpose())
        .collect()
}

enum Source {
    Input(usize),
    Default(Arc<dyn PhysicalExpr>),
    Null,
}

pub struct Conform {
    table: Arc<TableDef>,
    /// The table's schema in the session's zone, which is how times without one are read.
    seen_as: SchemaRef,
    sources: Vec<Source>,
}

impl Conform {
    /// For batches that have the table's columns in order.
    pub fn by_position(table: &Arc<TableDef>) -> Self {
        Self {
            table: Arc::clone(table),
            seen_as: Arc::clone(&table.schema),
            sources: (0..table.columns.len()).map(Source::Input).collect(),
        }
    }

    /// Matches columns by name, ignoring case unless that is ambiguous. Missing ones take their default.
    pub fn by_name(state: &SessionState, table: &Arc<TableDef>, input: &Schema) -> Result<Self> {
        let seen_as = table.schema_in(session_zone(state.config_options()));
        let (mut inputs, mut unknown) = (vec![None; table.columns.len()], Vec::new());
        for (at, field) in input.fields().iter().enumerate() {
            let ignoring_case = || {
                seen_as
                    .fields()
                    .iter()
                    .positions(|column| column.name().to_lowercase() == field.name().to_lowercase())
                    .exactly_one()
                    .ok()
            };
            let Some(position) =
                seen_as.fields().find(field.name()).map(|(position, _)| position).or_else(ignoring_case)
            else {
                unknown.push(field.name());
                continue;
            };
            let (from, column) = (field.data_type(), seen_as.field(position));
            let to = column.data_type();
            // A bare number could be seconds, milliseconds or days.
            if !can_cast_types(from, to)
                || (from.is_numeric() && to.is_temporal())
                || (from.is_temporal() && to.is_numeric())
            {
                refuse!(
                    "column {} of {} has type {to}, which can't take values of type {from}",
                    column.name(),
                    table.name
                );
            }
            if inputs[position].replace(at).is_some() {
                refuse!("column {} is given more than once", column.name());
            }
        }
        if !unknown.is_empty() {
            refuse!("table {} has no column named {}", table.name, unknown.iter().join(", "));
        }
        let mut defaults = if inputs.contains(&None) { defaults(state, table)? } else { Vec::new() };
        let source = |(position, input): (usize, Option<usize>)| {
            Ok(match (input, defaults.get_mut(position).and_then(Option::take)) {
                (Some(at), _) => Source::Input(at),
                (None, Some(default)) => Source::Default(dialect::compile_constant(state, default)?),
                (None, None) => Source::Null,
            })
        };
        Ok(Self {
            table: Arc::clone(table),
            seen_as,
            sources: inputs.into_iter().enumerate().map(source).collect::<Result<_>>()?,
        })
    }

    pub fn apply_columns(&self, columns: Vec<ArrayRef>) -> Result<RecordBatch> {
        self.apply(&RecordBatch::try_from_iter(columns.into_iter().map(|column| ("", column)))?)
    }

    pub fn apply(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let column = |((source, field), stored): ((&Source, &Arc<Field>), &Arc<Field>)| {
            let fitted = || {
                let values = match source {
                    Source::Input(at) => Arc::clone(batch.column(*at)),
                    Source::Default(default) => default.evaluate(batch)?.into_array(batch.num_rows())?,
                    Source::Null => new_null_array(field.data_type(), batch.num_rows()),
                };
                let values = convert(values, field.data_type())?;
                if !field.is_nullable() && values.null_count() > 0 {
                    refuse!("it is NOT NULL, but a row has no value for it");
                }
                Ok::<_, Error>(retype(&values, stored.data_type())?)
            };
            fitted().map_err(|error| error.within(format!("column {} of {}", field.name(), self.table.name)))
        };
        let columns = self
            .sources
            .iter()
            .zip(self.seen_as.fields())
            .zip(self.table.schema.fields())
            .map(column)
            .collect::<Result<_>>()?;
        Ok(RecordBatch::try_new(Arc::clone(&self.table.schema), columns)?)
    }
}

/// Casts, refusing to drop a fraction or a time of day, or to overflow.
fn convert(values: ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let from = values.data_type();
    let converted = if from == to { Arc::clone(&values) } else { cast_rounding_time(&values, to)? };
    let truncates = match (from, to) {
        _ if from == to => false,
        (DataType::Timestamp(..), DataType::Timestamp(..)) => false,
        (DataType::Timestamp(..), _) => !to.is_string(),
        (_, DataType::Boolean) => from.is_numeric(),
        _ => to.is_integer() && (from.is_floating() || from.is_decimal()),
    };
    if truncates
        && let Some(row) =
            distinct(&canonical_floats(&values)?, &cast(&converted, from)?)?.values().set_indices().next()
    {
        refuse!("{} can't be stored as {to} without loss", array_value_to_string(&values, row)?);
    }
    if let DataType::Decimal128(precision, _) = to {
        converted.as_primitive::<Decimal128Type>().validate_decimal_precision(*precision)?;
    }
    Ok(converted)
}
