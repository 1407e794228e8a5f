//! Fitting incoming batches to a table: its column order, types, defaults and `NOT NULL`s.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::kernels::cmp::distinct;
use arrow::compute::kernels::zip::zip;
use arrow::compute::{can_cast_types, cast};
use arrow::datatypes::{DataType, Decimal128Type, Field, FieldRef, Schema, SchemaRef};
use arrow::util::display::array_value_to_string;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, cast as cast_expr};
use datafusion::physical_expr::PhysicalExpr;
use itertools::Itertools;

use crate::arrays::{canonical_floats, retype};
use crate::catalog::TableDef;
use crate::dialect;
use crate::error::{Error, Result, code, refuse};
use crate::functions::{cast_as_postgres, session_zone};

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

/// The column that a name means: its own, or else the only one that differs just in case.
pub fn column_for(schema: &Schema, name: &str) -> Option<usize> {
    let ignoring_case = || {
        schema
            .fields()
            .iter()
            .positions(|column| column.name().to_lowercase() == name.to_lowercase())
            .exactly_one()
            .ok()
    };
    schema.fields().find(name).map(|(position, _)| position).or_else(ignoring_case)
}

/// Whether each struct has the same fields in both types. Arrow would match others by position.
fn has_same_fields(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    match (from, to) {
        (Struct(from), Struct(to)) => {
            let has_match = |field: &FieldRef| {
                to.find(field.name()).is_some_and(|(_, other)| has_same_fields(field.data_type(), other.data_type()))
            };
            from.len() == to.len() && from.iter().all(has_match)
        }
        (List(from) | LargeList(from) | FixedSizeList(from, _), List(to) | LargeList(to) | FixedSizeList(to, _)) => {
            has_same_fields(from.data_type(), to.data_type())
        }
        _ => true,
    }
}

pub struct Conform {
    table: Arc<TableDef>,
    /// The table's schema in the session's zone, which is how times without one are read.
    seen_as: SchemaRef,
    sources: Vec<Source>,
}

/// Where the input has a column, and its default.
type Source = (Option<usize>, Option<Arc<dyn PhysicalExpr>>);

impl Conform {
    /// For batches that have the table's columns in order.
    pub fn by_position(table: &Arc<TableDef>) -> Self {
        Self {
            table: Arc::clone(table),
            seen_as: Arc::clone(&table.schema),
            sources: (0..table.columns.len()).map(|at| (Some(at), None)).collect(),
        }
    }

    /// Matches columns by name, ignoring case unless that is ambiguous. Missing ones take their default.
    /// With `has_gaps`, single rows may lack a column too.
    pub fn by_name(state: &SessionState, table: &Arc<TableDef>, input: &Schema, has_gaps: bool) -> Result<Self> {
        let seen_as = table.schema_in(session_zone(state.config_options()));
        let (mut inputs, mut unknown) = (vec![None; table.columns.len()], Vec::new());
        for (at, field) in input.fields().iter().enumerate() {
            let is_in_place = seen_as.fields().get(at).is_some_and(|column| column.name() == field.name());
            let Some(position) = is_in_place.then_some(at).or_else(|| column_for(&seen_as, field.name())) else {
                unknown.push(field.name());
                continue;
            };
            let (from, column) = (field.data_type(), seen_as.field(position));
            let to = column.data_type();
            // A bare number could be seconds, milliseconds or days.
            if !can_cast_types(from, to)
                || !has_same_fields(from, to)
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
            return Err(Error::no_column(&table.name, &unknown.iter().join(", "), &seen_as));
        }
        let mut defaults = if has_gaps || inputs.contains(&None) { defaults(state, table)? } else { Vec::new() };
        let source = |(position, input): (usize, Option<usize>)| {
            let default = defaults.get_mut(position).and_then(Option::take).filter(|_| has_gaps || input.is_none());
            Ok((input, default.map(|default| dialect::compile_constant(state, default)).transpose()?))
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
        self.apply_with_gaps(batch, |_| None)
    }

    /// `absent` gives the rows that lack the batch's column at a position, and so take the default.
    pub fn apply_with_gaps(
        &self,
        batch: &RecordBatch,
        absent: impl Fn(usize) -> Option<BooleanArray>,
    ) -> Result<RecordBatch> {
        let column = |(position, (input, default)): (usize, &Source)| {
            let (field, stored) = (self.seen_as.field(position), self.table.schema.field(position));
            let fitted = || {
                let given = input.map(|at| convert(Arc::clone(batch.column(at)), field.data_type())).transpose()?;
                let evaluate = |default: &Arc<dyn PhysicalExpr>| {
                    convert(default.evaluate(batch)?.into_array(batch.num_rows())?, field.data_type())
                };
                let values = match (given, default, input.and_then(&absent)) {
                    (Some(given), Some(default), Some(absent)) => zip(&absent, &evaluate(default)?, &given)?,
                    (Some(given), ..) => given,
                    (None, Some(default), _) => evaluate(default)?,
                    (None, None, _) => new_null_array(field.data_type(), batch.num_rows()),
                };
                if !field.is_nullable() && values.null_count() > 0 {
                    refuse!(code::NOT_NULL_VIOLATION => "it is NOT NULL, but a row has no value for it");
                }
                Ok::<_, Error>(retype(&values, stored.data_type())?)
            };
            fitted().map_err(|error| error.within(format!("column {} of {}", field.name(), self.table.name)))
        };
        let columns = self.sources.iter().enumerate().map(column).collect::<Result<_>>()?;
        Ok(RecordBatch::try_new(Arc::clone(&self.table.schema), columns)?)
    }
}

/// Casts, refusing to drop a digit or a time of day, or to overflow.
fn convert(values: ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let from = values.data_type();
    check_children(&values, to)?;
    let converted = if from == to { Arc::clone(&values) } else { cast_as_postgres(&values, to)? };
    let truncates = match (from, to) {
        _ if from == to => false,
        (DataType::Timestamp(..), DataType::Timestamp(..)) => false,
        (DataType::Timestamp(..), _) => !to.is_string(),
        (_, DataType::Boolean) => from.is_numeric(),
        (DataType::Decimal128(_, from), DataType::Decimal128(_, to)) => to < from,
        (DataType::Int64 | DataType::UInt64, DataType::Float64) => true,
        (_, DataType::Float32) => from.is_integer(),
        _ => (to.is_integer() || to.is_decimal()) && (from.is_floating() || from.is_decimal()),
    };
    if truncates
        && let Some(row) =
            distinct(&canonical_floats(&values)?, &cast(&converted, from)?)?.values().set_indices().next()
    {
        refuse!(code::DATA_EXCEPTION => "{} can't be stored as {to} without loss", array_value_to_string(&values, row)?);
    }
    if let DataType::Decimal128(precision, _) = to {
        converted.as_primitive::<Decimal128Type>().validate_decimal_precision(*precision)?;
    }
    Ok(converted)
}

/// Holds the values inside lists, structs and maps to the same rule as a column's own.
fn check_children(values: &ArrayRef, to: &DataType) -> Result<()> {
    let check = |child: &ArrayRef, to: &FieldRef| convert(Arc::clone(child), to.data_type()).map(drop);
    match (values.data_type(), to) {
        (from, _) if from == to => Ok(()),
        (DataType::Struct(own), DataType::Struct(fields)) => {
            let namesake = |at: usize| fields.find(own[at].name()).map(|(_, field)| field).or(fields.get(at));
            let mut children = values.as_struct().columns().iter().enumerate();
            children.try_for_each(|(at, child)| namesake(at).map_or(Ok(()), |field| check(child, field)))
        }
        (DataType::Map(..), DataType::Map(entries, _)) => {
            check(&(Arc::new(values.as_map().entries().clone()) as _), entries)
        }
        (
            DataType::List(own) | DataType::LargeList(own) | DataType::FixedSizeList(own, _),
            DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _),
        ) => {
            // A slice still holds the items of the rows around it.
            let lists = cast(values, &DataType::LargeList(Arc::clone(own)))?;
            let lists = lists.as_list::<i64>();
            let (first, last) = (lists.offsets()[0] as usize, lists.offsets()[lists.len()] as usize);
            check(&lists.values().slice(first, last - first), item)
        }
        _ => Ok(()),
    }
}
