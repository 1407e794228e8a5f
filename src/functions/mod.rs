//! SQL functions whose meaning Runfold defines: aggregates with stored states, and `time_bucket`.

pub mod aggregate;
mod checked;
mod float_key;
mod gapfill;
mod text_forms;
mod time_bucket;
mod timestamp;
mod zone;

use std::sync::Arc;

pub use checked::checked_arithmetic;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::FunctionRegistry;
use datafusion::logical_expr::{Expr, Operator, ScalarUDF};
pub use float_key::float_key;
pub use gapfill::{GapFunction, GapMarker};
pub use text_forms::{array_items, spell_interval};
pub use timestamp::{as_cast, cast_as_postgres, cast_target, differs_from_arrow, timestamp_cast};

pub use time_bucket::{BucketGrid, DEFAULT_ORIGIN_DAY, NANOS_PER_DAY, floor_to, time_bucket_grid};
pub use zone::{Zone, ticks_per_second};

/// The zone of sessions that set none, and of every stored `TIMESTAMPTZ` column.
pub const UTC: &str = "UTC";

/// The session's time zone.
pub fn session_zone(options: &ConfigOptions) -> &str {
    options.execution.time_zone.as_deref().unwrap_or(UTC)
}

/// Adds Runfold's functions, replacing DataFusion's of the same names.
pub fn register(registry: &mut dyn FunctionRegistry, options: &ConfigOptions) -> Result<()> {
    for function in aggregate::all() {
        registry.register_udaf(Arc::new(function))?;
    }
    registry.register_udf(Arc::new(time_bucket::TimeBucket::new(options).into()))?;
    registry.register_udf(Arc::new(timestamp::AtTimeZone::new(options).into()))?;
    for function in [GapFunction::Bucket, GapFunction::Locf, GapFunction::Interpolate] {
        registry.register_udf(Arc::new(GapMarker::new(function, options).into()))?;
    }
    Ok(())
}

/// One of the functions that only the planner calls, and that no session lists.
pub fn unlisted(name: &str, cast_to: Option<arrow::datatypes::DataType>) -> Option<ScalarUDF> {
    let checked = [Operator::Plus, Operator::Minus, Operator::Multiply].into_iter().filter_map(checked_arithmetic);
    checked.chain([float_key::function()]).chain(cast_to.map(timestamp::cast_function)).find(|it| it.name() == name)
}

/// A call of `time_bucket` whose result does not depend on the session's zone.
pub fn time_bucket(arguments: Vec<Expr>) -> Expr {
    ScalarUDF::from(time_bucket::TimeBucket::new(&ConfigOptions::new())).call(arguments)
}
