//! Verifying a database: every checksum, and each view against its table.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, make_comparator};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use arrow::util::display::array_value_to_string;
use datafusion::dataframe::DataFrame;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::SendableRecordBatchStream;
use futures::TryStreamExt;

use super::Database;
use crate::dialect;
use crate::error::{Error, ErrorKind, Result};
use crate::provider::{Access, Catalog, TableSource, ViewSource};
use crate::sql::Context;
use crate::storage::{Action, View};
use crate::write::recomputed_totals;

/// Floats summed in another order differ by rounding.
const FLOAT_TOLERANCE: f64 = 1e-6;

/// What [`Database::check`] looked at and found.
#[derive(Debug)]
#[non_exhaustive]
pub struct CheckReport {
    /// How many data files were read.
    pub files: usize,
    /// How many continuous views were recomputed.
    pub views: usize,
    /// Empty if the database is sound.
    pub problems: Vec<Error>,
}

impl Database {
    /// Verifies the checksums of every data file, and recomputes each continuous view from its table
    /// and its history. An `APPEND_ONLY` view is passed over once its table has lost rows.
    /// The manifest and the log were verified when the database was opened.
    pub async fn check(&self) -> Result<CheckReport> {
        let context = self.session.context().await?;
        let (files, mut problems) = self.shared.engine.storage.verify_files(context.pin()).await;
        let may_differ = |view: &View| {
            view.def.append_only && context.pin().table(view.def.table()).is_ok_and(|table| table.removals > 0)
        };
        let views = context.pin().published().filter_map(|relation| context.pin().view(relation.id()).ok());
        let views: Vec<&View> = views.filter(|view| !may_differ(view)).collect();
        for view in &views {
            problems.extend(
                compare(&context, view).await.err().map(|error| error.within(format!("view {}", view.def.name))),
            );
        }
        Ok(CheckReport { files, views: views.len(), problems })
    }
}

async fn compare(context: &Context, stored: &View) -> Result<()> {
    let (access, def) = (&context.catalog().access, &stored.def);
    let view = access.shared.engine.views.get(context.pin(), def.id)?;
    let state = Catalog {
        state: Arc::new(dialect::set_option(
            &dialect::in_zone(&access.shared.state, &def.definition.query.time_zone)?,
            dialect::REWRITE_OPTION,
            Some("false"),
        )?),
        ..context.catalog().clone()
    }
    .statement_state();
    let in_key_order = async |plan: LogicalPlan| -> Result<Cursor> {
        let keys: Vec<_> = plan
            .schema()
            .columns()
            .into_iter()
            .take(view.layout.key_count)
            .map(|key| Expr::Column(key).sort(true, false))
            .collect();
        let plan = if keys.is_empty() { plan } else { LogicalPlanBuilder::from(plan).sort(keys)?.build()? };
        Ok(Cursor { batches: DataFrame::new(state.clone(), plan).execute_stream().await?, rest: None })
    };
    let groups = |access| {
        LogicalPlanBuilder::scan("groups", provider_as_source(Arc::new(ViewSource::groups(access, def, &view))), None)?
            .build()
    };
    let mut actual = in_key_order(groups(access.clone())?).await?;
    // DataFusion's own aggregation is the independent judge, but it knows nothing of expired rows.
    let expected = if stored.has_history() || stored.horizon.is_some() {
        let added = recomputed_totals(&access.shared.engine, context.pin(), def.id).await?;
        let replace = Action::Replace {
            relation: def.id,
            removed: stored.totals().map(|run| run.id).collect(),
            added,
            purged: Default::default(),
        };
        groups(Access { pin: Some(context.pin().with_snapshot(context.pin().with(&[replace])?)), ..access.clone() })?
    } else {
        view.recompute_plan(Arc::new(TableSource::new(access.clone(), &view.table, &state)?))?
    };
    let mut expected = in_key_order(expected).await?;
    let differs = |how: String| Error::new(ErrorKind::Damaged, format!("it differs from its table: {how}"));
    loop {
        let (left, right) = match (actual.next().await?, expected.next().await?) {
            (None, None) => return Ok(()),
            (Some(left), Some(right)) => (left, right),
            (left, _) => {
                return Err(differs(format!("it has {} groups", if left.is_some() { "more" } else { "fewer" })));
            }
        };
        let rows = left.num_rows().min(right.num_rows());
        for (stored, computed) in left.columns().iter().zip(right.columns()) {
            if let Some(row) = first_difference(stored, computed, rows)? {
                return Err(differs(format!(
                    "it has '{}' where the table gives '{}'",
                    array_value_to_string(stored, row)?,
                    array_value_to_string(computed, row)?
                )));
            }
        }
        (actual.rest, expected.rest) =
            (Some(left.slice(rows, left.num_rows() - rows)), Some(right.slice(rows, right.num_rows() - rows)));
    }
}

struct Cursor {
    batches: SendableRecordBatchStream,
    rest: Option<RecordBatch>,
}

impl Cursor {
    /// The next rows, if there are any.
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        let mut batch = self.rest.take();
        while batch.as_ref().is_none_or(|batch| batch.num_rows() == 0) {
            let Some(next) = self.batches.try_next().await? else { return Ok(None) };
            batch = Some(next);
        }
        Ok(batch)
    }
}

fn first_difference(left: &ArrayRef, right: &ArrayRef, rows: usize) -> Result<Option<usize>> {
    if !left.data_type().is_floating() {
        let compare = make_comparator(left, &cast(right, left.data_type())?, Default::default())?;
        return Ok((0..rows).find(|&row| compare(row, row).is_ne()));
    }
    let (left, right) = (cast(left, &DataType::Float64)?, cast(right, &DataType::Float64)?);
    let close = |a: f64, b: f64| {
        a == b
            || (a.is_nan() && b.is_nan())
            || ((a - b).is_finite() && (a - b).abs() <= FLOAT_TOLERANCE * a.abs().max(b.abs()).max(1.0))
    };
    let mut pairs = left.as_primitive::<Float64Type>().iter().zip(right.as_primitive::<Float64Type>());
    Ok(pairs.position(|(a, b)| a.zip(b).map_or(a.is_some() != b.is_some(), |(a, b)| !close(a, b))))
}
