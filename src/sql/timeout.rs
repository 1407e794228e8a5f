//! `statement_timeout` for queries. Writes apply it themselves, since it must not cut off a commit.

use std::sync::Arc;
use std::time::Duration;

use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream,
};
use futures::{TryStreamExt, stream};
use tokio::time::{Instant, timeout_at};

use crate::error::{Result, refuse};
use crate::exec::{self, Timeout, operator_basics};

/// Reads PostgreSQL's forms: milliseconds, or a number with a unit.
pub fn parse_timeout(text: &str) -> Result<Timeout> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let units = [("us", 1e-6), ("", 1e-3), ("ms", 1e-3), ("s", 1.0), ("min", 60.0), ("h", 3600.0), ("d", 86_400.0)];
    let seconds = units
        .iter()
        .find(|(name, _)| *name == unit.trim())
        .zip(number.trim().parse::<f64>().ok())
        .map(|((_, scale), number)| number * scale);
    match seconds.filter(|seconds| *seconds < 1e9).map(Duration::try_from_secs_f64) {
        Some(Ok(duration)) => Ok(Timeout(duration)),
        _ => refuse!("'{text}' is not a statement_timeout; use milliseconds, or a unit as in '30s' or '5min'"),
    }
}

/// The plan, failing once it has run for longer than `timeout`.
pub(super) fn limited(input: Arc<dyn ExecutionPlan>, timeout: Timeout) -> Arc<dyn ExecutionPlan> {
    if timeout.0.is_zero() {
        return input;
    }
    Arc::new(TimeoutExec {
        properties: Arc::clone(input.properties()),
        input,
        timeout,
        metrics: ExecutionPlanMetricsSet::new(),
    })
}

#[derive(Clone, Debug)]
struct TimeoutExec {
    input: Arc<dyn ExecutionPlan>,
    timeout: Timeout,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl DisplayAs for TimeoutExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "TimeoutExec: {:?}", self.timeout.0)
    }
}

impl ExecutionPlan for TimeoutExec {
    operator_basics!("TimeoutExec", with input);

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::error::Result<SendableRecordBatchStream> {
        let (timeout, deadline) = (self.timeout, Instant::now() + self.timeout.0);
        let batches = stream::try_unfold(self.input.execute(partition, context)?, move |mut input| async move {
            // An input that is always ready would never let the timer fire.
            match timeout_at(deadline, input.try_next()).await {
                Ok(batch) if Instant::now() < deadline => Ok(batch?.map(|batch| (batch, input))),
                _ => Err(timeout.expired()),
            }
        });
        Ok(exec::output(self.schema(), batches, BaselineMetrics::new(&self.metrics, partition)))
    }
}
