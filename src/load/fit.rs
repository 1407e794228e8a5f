//! Fitting a source's rows to its table, and finding the row to blame when that fails.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, LargeStringArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use parking_lot::Mutex;

use super::find::FolderValue;
use super::options::option;
use super::{Reading, Rows, values};
use crate::arrays::batch_of;
use crate::catalog::{TableDef, stored_type};
use crate::error::{Error, Result, code};
use crate::functions::session_zone;
use crate::table::{Conform, column_for};

/// Fits the rows of one file or stream.
pub struct Fitter {
    table: Arc<TableDef>,
    folders: Vec<FolderValue>,
    reading: Arc<Reading>,
    latest: Mutex<Option<Arc<Plan>>>,
}

/// How rows with one set of columns are fitted.
struct Plan {
    input: SchemaRef,
    /// Which of the folders' values follow the input's columns.
    folders: Vec<usize>,
    /// For each of those columns that is text to parse, its position in the table.
    parsed: Vec<Option<usize>>,
    output: SchemaRef,
    conform: Conform,
}

impl Fitter {
    pub fn new(table: &Arc<TableDef>, folders: Vec<FolderValue>, reading: &Arc<Reading>) -> Self {
        Self { table: Arc::clone(table), folders, reading: Arc::clone(reading), latest: Mutex::default() }
    }

    fn plan(&self, rows: &Rows) -> Result<Arc<Plan>> {
        let (input, state) = (rows.batch.schema(), &self.reading.state);
        if let Some(plan) = self.latest.lock().clone().filter(|plan| plan.input == input) {
            return Ok(plan);
        }
        let table = self.table.schema_in(session_zone(state.config_options()));
        let is_wanted = |at: &usize| {
            let FolderValue { column, was_named, .. } = &self.folders[*at];
            column_for(&input, column).is_none() && (!was_named || column_for(&table, column).is_some())
        };
        let folders: Vec<usize> = (0..self.folders.len()).filter(is_wanted).collect();
        let added = folders.iter().map(|at| Field::new(&self.folders[*at].column, DataType::LargeUtf8, true));
        let parse = |field: Field| {
            let is_text = !field.data_type().is_null() && stored_type(field.data_type()).is_string();
            match column_for(&table, field.name()).filter(|at| is_text && !table.field(*at).data_type().is_string()) {
                Some(at) => (Some(at), Field::new(field.name(), table.field(at).data_type().clone(), true)),
                None => (None, field),
            }
        };
        let (parsed, fields): (_, Vec<_>) =
            input.fields().iter().map(|field| Field::clone(field)).chain(added).map(parse).unzip();
        let output = Arc::new(Schema::new(fields));
        let conform = Conform::by_name(state, &self.table, &output, !rows.spellings.is_empty()).map_err(|error| {
            let knows_none = input.fields().iter().all(|field| column_for(&table, field.name()).is_none());
            match error.sqlstate() {
                code::UNDEFINED_COLUMN if knows_none && !rows.spellings.is_empty() => error.advising(format!(
                    "if there are lines above the header, give {}, and if there is no header, {}",
                    option("skip", "1"),
                    option("header", "false")
                )),
                code::UNDEFINED_COLUMN => error.advising("ingest adds new columns with --add-columns"),
                _ => error,
            }
        })?;
        Ok(Arc::clone(self.latest.lock().insert(Arc::new(Plan { input, folders, parsed, output, conform }))))
    }

    pub fn fit(&self, rows: &Rows) -> Result<RecordBatch> {
        let (plan, mut length) = (self.plan(rows)?, rows.batch.num_rows());
        let whole = self.fit_some(&plan, rows, 0, length);
        if whole.is_ok() || length == 0 {
            return whole.inspect(|_| self.reading.meter.advance(0, length as u64));
        }
        let mut first = 0;
        while length > 1 {
            let half = length / 2;
            (first, length) = if self.fit_some(&plan, rows, first, half).is_err() {
                (first, half)
            } else {
                (first + half, length - half)
            };
        }
        self.fit_some(&plan, rows, first, 1).map_err(|error| error.within((rows.place)(first))).and(whole)
    }

    fn fit_some(&self, plan: &Plan, rows: &Rows, first: usize, length: usize) -> Result<RecordBatch> {
        let (batch, options) = (rows.batch.slice(first, length), &self.reading.options);
        let constant = |at: &usize| {
            Arc::new(std::iter::repeat_n(self.folders[*at].value.as_deref(), length).collect::<LargeStringArray>()) as _
        };
        let parse = |((values, position), field): ((ArrayRef, &Option<usize>), &Arc<Field>)| {
            let Some(position) = *position else { return Ok(values) };
            let parsed = || {
                let (text, to) = (cast(&values, &DataType::LargeUtf8)?, field.data_type());
                if self.table.columns[position].is_inferred && to.is_numeric() {
                    values::check_still_number(text.as_string(), to, options)?;
                }
                values::parse(text.as_string(), to, options)
            };
            parsed().map_err(|error: Error| error.within(format!("column {}", field.name())).coded(code::INVALID_TEXT))
        };
        let columns = batch.columns().iter().cloned().chain(plan.folders.iter().map(constant));
        let columns = columns.zip(&plan.parsed).zip(plan.output.fields()).map(parse).collect::<Result<_>>()?;
        let absent = |at: usize| Some(rows.spellings.get(at)?.absent.as_ref()?.slice(first, length));
        plan.conform.apply_with_gaps(&batch_of(&plan.output, columns, length)?, absent)
    }
}
