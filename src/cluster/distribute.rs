//! Moving a query's large scans to executors, with whatever is done to each partition above them.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::execution::TaskContext;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream, displayable,
    replace_children_if_necessary,
};
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use tokio::sync::OnceCell;

use super::Cluster;
use super::client::{ATTEMPTS, Failure, Submitted};
use super::codec::Codec;
use super::operators::TaskExec;
use super::task::{Task, Work};
use crate::arrays::retype_batch;
use crate::error::{Error, Result};
use crate::exec::{self, debug_as_name, operator_basics};
use crate::functions::session_zone;
use crate::table::PartScanExec;
use crate::view::RunScanExec;
use crate::write::Workers;

type Plan = Arc<dyn ExecutionPlan>;

/// It must come after all of DataFusion's rules.
#[derive(Debug)]
pub struct Distribute(pub Arc<Cluster>);

/// Whether each of its partitions needs only the same one of its input's.
fn works_by_partition(node: &Plan) -> bool {
    node.is::<FilterExec>()
        || node.is::<ProjectionExec>()
        || node.is::<LocalLimitExec>()
        || node.downcast_ref::<SortExec>().is_some_and(|sort| sort.fetch().is_some() && sort.preserve_partitioning())
        || node
            .downcast_ref::<AggregateExec>()
            .is_some_and(|it| matches!(it.mode(), AggregateMode::Partial | AggregateMode::Single))
}

impl Distribute {
    /// A task for each partition of a scan that is worth sending.
    fn tasks(&self, scan: &Plan, codec: &Codec) -> Result<Option<Vec<Task>>> {
        if let Some(scan) = scan.downcast_ref::<PartScanExec>() {
            if self.0.tasks_for(scan.shares.iter().flatten().map(|part| part.rows).sum()).is_none() {
                return Ok(None);
            }
            let (table, context) = (scan.table.id, scan.pin.definitions_around(scan.table.id)?);
            let work = || Work::ScanTable { table, columns: scan.projection.columns().collect() };
            return Ok(Some(
                scan.shares
                    .iter()
                    .map(|parts| Task { work: work(), context: context.clone(), pieces: vec![parts.clone()] })
                    .collect(),
            ));
        }
        let Some((scan, selection)) =
            scan.downcast_ref::<RunScanExec>().and_then(|scan| Some((scan, scan.selection.as_ref()?)))
        else {
            return Ok(None);
        };
        let rows = scan.segments.iter().flat_map(|(_, runs)| runs).map(|run| run.rows).sum();
        if self.0.tasks_for(rows).is_none() || !self.0.can_compile(&scan.pin, &[selection.view]) {
            return Ok(None);
        }
        let carrier = |filter: &crate::view::KeyFilter| {
            FilterExec::try_new(Arc::clone(&filter.expr), Arc::new(EmptyExec::new(scan.schema())))
        };
        let filter = match scan
            .filter
            .as_ref()
            .map(carrier)
            .transpose()?
            .map(|plan| self.encoded(&(Arc::new(plan) as Plan), codec))
        {
            Some(None) => return Ok(None),
            filter => filter.flatten(),
        };
        let context = scan.pin.definitions_around(scan.pin.view(selection.view)?.def.table())?;
        let work = || Work::ScanView { selection: selection.clone(), filter: filter.clone() };
        Ok(Some(
            scan.segments
                .iter()
                .map(|(_, runs)| Task { work: work(), context: context.clone(), pieces: vec![runs.clone()] })
                .collect(),
        ))
    }

    /// The plan's bytes, if they decode as the same plan.
    fn encoded(&self, plan: &Plan, codec: &Codec) -> Option<Vec<u8>> {
        let bytes = physical_plan_to_bytes_with_extension_codec(Arc::clone(plan), codec).ok()?;
        let decoded =
            physical_plan_from_bytes_with_extension_codec(&bytes, &codec.worker.views.state().task_ctx(), codec)
                .ok()?;
        let text = |plan: &Plan| displayable(plan.as_ref()).indent(false).to_string();
        (decoded.schema() == plan.schema() && text(&decoded) == text(plan)).then(|| bytes.into())
    }

    /// The plan with as much of its bottom as can travel replaced, if it is a pipeline over a large scan.
    fn replace(&self, top: &Plan, zone: &str) -> Result<Option<Plan>> {
        let (mut pipeline, codec) = (
            std::iter::successors(Some(top), |node| works_by_partition(node).then(|| node.children()[0])).collect_vec(),
            Codec::of(Arc::clone(&self.0.codec.worker), zone),
        );
        let Some(mut local) = pipeline.pop() else { return Ok(None) };
        let Some(tasks) = self.tasks(local, &codec)? else { return Ok(None) };
        // Tasks can be large, so empty ones stand in while operators are tried.
        let over = |tasks| TaskExec::of(tasks, local.schema(), &codec.worker);
        let (mut trial, mut remote) = (
            over(vec![Vec::new(); tasks.len()])?,
            over(tasks.into_iter().map(|task| task.encode(&self.0.location, 0)).try_collect()?)?,
        );
        let over = |node: &Plan, input: &Plan| replace_children_if_necessary(Arc::clone(node), vec![Arc::clone(input)]);
        while let Some(&node) = pipeline.last()
            && let Some(longer) = over(node, &trial).ok().filter(|longer| self.encoded(longer, &codec).is_some())
        {
            (trial, remote, local) = (longer, over(node, &remote)?, node);
            pipeline.pop();
        }
        if local.schema().fields().is_empty() {
            return Ok(None);
        }
        let job = Arc::new(Job {
            cluster: Arc::clone(&self.0),
            plan: remote,
            zone: zone.to_owned(),
            outcome: OnceCell::new(),
        });
        let properties = Arc::clone(local.properties());
        let remote: Plan =
            Arc::new(ClusterExec { local: Arc::clone(local), job, properties, metrics: Default::default() });
        Ok(Some(pipeline.into_iter().rev().try_fold(remote, |input, node| over(node, &input))?))
    }
}

impl PhysicalOptimizerRule for Distribute {
    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> datafusion::error::Result<Plan> {
        let replace = |node: Plan| {
            Ok(self.replace(&node, session_zone(options))?.map_or(Transformed::no(node), Transformed::yes))
        };
        Ok(plan.transform_down(replace)?.data)
    }

    fn name(&self) -> &str {
        "distribute"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

struct Job {
    cluster: Arc<Cluster>,
    plan: Plan,
    zone: String,
    outcome: OnceCell<Result<Arc<Submitted>>>,
}

impl Job {
    /// The first partition to ask runs it for all.
    async fn finished(&self) -> Result<Arc<Submitted>> {
        let run = || async {
            let mut attempt = 1;
            loop {
                match self.cluster.execute(Arc::clone(&self.plan), &self.zone).await {
                    Err(Failure::ResultsLost(_)) if attempt < ATTEMPTS => attempt += 1,
                    outcome => return outcome.map_err(Error::from),
                }
            }
        };
        self.outcome.get_or_init(run).await.clone()
    }
}

/// Gives what `local` would, partition by partition, from executors.
struct ClusterExec {
    /// It also holds the snapshot, and so the files that the executors read.
    local: Plan,
    job: Arc<Job>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}
debug_as_name!(ClusterExec);

impl DisplayAs for ClusterExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let operators = displayable(self.local.as_ref()).indent(false).to_string();
        write!(
            f,
            "ClusterExec: tasks={}, runs=[{}]",
            self.properties.partitioning.partition_count(),
            operators.lines().map(str::trim).join(" <- ")
        )
    }
}

impl ExecutionPlan for ClusterExec {
    operator_basics!("ClusterExec");

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> datafusion::error::Result<SendableRecordBatchStream> {
        let (job, local) = (Arc::clone(&self.job), Arc::clone(&self.local));
        let batches =
            stream::once(async move { Ok::<_, Error>(job.finished().await?.results_of(partition)) }).try_flatten();
        let labelled = batches.map(move |batch| Ok(retype_batch(&batch?, &local.schema())?));
        Ok(exec::output(self.schema(), labelled, BaselineMetrics::new(&self.metrics, partition)))
    }
}
