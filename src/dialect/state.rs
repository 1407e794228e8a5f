//! The DataFusion session state that speaks Runfold's dialect, and its settings.

use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion::catalog::TableFunction;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::optimizer::{Analyzer, Optimizer, OptimizerRule};
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::prelude::SessionConfig;
use datafusion::sql::sqlparser::ast::{DataType as SqlType, TimezoneInfo};

use super::grouping_sets::ForgetBeforeGroupingSets;
use super::semantics::{DistinctToGroupBy, FloatKeys, MICROSECOND_TIMES, SAFE_EVALUATION, WholeRowDistinctOn};
use super::series::AnyWidth;
use crate::error::{Result, refuse};
use crate::functions::{self, UTC, Zone, session_zone};

pub const CATALOG: &str = "runfold";
pub const SCHEMA: &str = "public";
pub const REWRITE_OPTION: &str = "runfold.rewrite";
const ZONE_OPTION: &str = "datafusion.execution.time_zone";

/// The rules that give a statement its meaning. A session adds those that choose how to answer it.
pub(super) static ANALYZER: LazyLock<Analyzer> = LazyLock::new(|| {
    let mut rules = Analyzer::new().rules;
    rules.insert(0, Arc::new(MICROSECOND_TIMES));
    rules.push(Arc::new(SAFE_EVALUATION));
    rules.push(Arc::new(WholeRowDistinctOn));
    Analyzer::with_rules(rules)
});

/// A builder with the dialect's rules.
pub fn planning() -> SessionStateBuilder {
    let mut optimizer = Optimizer::new().rules;
    optimizer
        .iter_mut()
        .filter(|rule| rule.name() == DistinctToGroupBy.name())
        .for_each(|rule| *rule = Arc::new(DistinctToGroupBy));
    optimizer.push(Arc::new(FloatKeys));
    let mut physical = PhysicalOptimizer::new().rules;
    physical.insert(0, Arc::new(ForgetBeforeGroupingSets));
    SessionStateBuilder::new()
        .with_analyzer_rules(ANALYZER.rules.clone())
        .with_optimizer_rules(optimizer)
        .with_physical_optimizer_rules(physical)
}

/// Finishes what [`planning`] began.
pub fn session_state(
    builder: SessionStateBuilder,
    runtime: Arc<RuntimeEnv>,
    partitions: usize,
) -> Result<SessionState> {
    if cfg!(debug_assertions) {
        // DataFusion grows its stack when little is left. Unoptimized, a deep expression needs more than its margin.
        recursive::set_minimum_stack_size(recursive::get_minimum_stack_size().max(2 << 20));
        recursive::set_stack_allocation_size(recursive::get_stack_allocation_size().max(16 << 20));
    }
    let config = SessionConfig::new()
        .with_default_catalog_and_schema(CATALOG, SCHEMA)
        .with_create_default_catalog_and_schema(false)
        .with_information_schema(true)
        .with_target_partitions(partitions)
        .set_str(ZONE_OPTION, UTC)
        // A small view then runs on the caller's task, with no repartitioning.
        .set_bool("datafusion.execution.use_row_number_estimates_to_optimize_partitioning", true);
    let mut builder = builder
        .with_config(config.clone())
        .with_runtime_env(runtime)
        .with_default_features()
        .with_type_planner(Arc::new(Microseconds(UTC.into())));
    for function in builder.table_functions().iter_mut().flat_map(|functions| functions.values_mut()) {
        *function = Arc::new(TableFunction::new(function.name().to_owned(), Arc::new(AnyWidth(Arc::clone(function)))));
    }
    let mut state = builder.build();
    functions::register(&mut state, config.options())?;
    refresh_functions(&mut state)?;
    Ok(state)
}

/// A copy of `state` with one setting changed, or back at its default. `timezone` is short for DataFusion's option.
pub fn set_option(state: &SessionState, name: &str, value: Option<&str>) -> Result<SessionState> {
    let mut state = state.clone();
    if matches!(name, "timezone" | "time.zone" | ZONE_OPTION) {
        let zone = value.unwrap_or(UTC);
        let Some(zone) = Zone::spelling(zone) else {
            refuse!("'{zone}' is not a time zone; use a name such as 'Europe/Berlin' or an offset such as '+02:00'");
        };
        state.config_mut().options_mut().set(ZONE_OPTION, zone)?;
        state = SessionStateBuilder::new_from_existing(state)
            .with_type_planner(Arc::new(Microseconds(zone.into())))
            .build();
    } else if name.starts_with("datafusion.catalog.")
        || name.starts_with("datafusion.sql_parser.")
        || !(name.starts_with("datafusion.") || name == REWRITE_OPTION)
    {
        // A view's SQL must mean the same in every session.
        refuse!(
            "{name} is not a setting that can be changed; try timezone, statement_timeout, runfold.rewrite or datafusion.execution.*"
        );
    } else if name == REWRITE_OPTION {
        let is_on = match value.unwrap_or("on").to_ascii_lowercase().as_str() {
            "on" | "true" => true,
            "off" | "false" => false,
            other => refuse!("{name} is true or false, not {other}"),
        };
        state.config_mut().options_mut().set(name, &is_on.to_string())?;
    } else if let Some(value) = value {
        state.config_mut().options_mut().set(name, value)?;
    } else {
        datafusion::config::ConfigField::reset(state.config_mut().options_mut(), name)?;
    }
    refresh_functions(&mut state)?;
    Ok(state)
}

/// A copy of `state` in `zone`.
pub fn in_zone(state: &SessionState, zone: &str) -> Result<SessionState> {
    if session_zone(state.config_options()) == zone {
        Ok(state.clone())
    } else {
        set_option(state, ZONE_OPTION, Some(zone))
    }
}

/// Some functions hold their own copy of the zone.
fn refresh_functions(state: &mut SessionState) -> Result<()> {
    let updated: Vec<_> = state
        .scalar_functions()
        .values()
        .filter_map(|function| function.inner().with_updated_config(state.config_options()))
        .collect();
    for function in updated {
        state.register_udf(Arc::new(function))?;
    }
    Ok(())
}

/// `TIMESTAMP` and `TIMESTAMPTZ` hold microseconds unless they say otherwise.
#[derive(Debug)]
struct Microseconds(Arc<str>);

impl TypePlanner for Microseconds {
    fn plan_type_field(&self, sql_type: &SqlType) -> datafusion::error::Result<Option<FieldRef>> {
        let SqlType::Timestamp(None, zone) = sql_type else { return Ok(None) };
        let zone = matches!(zone, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone).then(|| Arc::clone(&self.0));
        Ok(Some(Field::new("", DataType::Timestamp(TimeUnit::Microsecond, zone), true).into()))
    }
}
