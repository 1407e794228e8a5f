//! Submitting a job to the scheduler, and fetching its results from the executors.

use std::sync::Arc;
use std::time::Duration;

use ballista_core::client::BallistaClient;
use ballista_core::config::{BALLISTA_CLIENT_GRPC_MAX_MESSAGE_SIZE, BALLISTA_SCHEDULER_MAX_PARTITIONS_PER_TASK};
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{
    CancelJobParams, CleanJobDataParams, ExecuteQueryParams, GetJobStatusParams, KeyValuePair, PartitionLocation,
    execute_query_params, execute_query_result, job_status,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::bytes::physical_plan_to_bytes_with_extension_codec;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use tonic::transport::{Channel, Endpoint};

use super::codec::Codec;
use super::operators::{ReportExec, reported_error};
use super::{Cluster, MAX_MESSAGE_BYTES};
use crate::error::{Error, ErrorKind, Result};
use crate::exec::Batches;
use crate::write::Activity;

const POLL: Duration = Duration::from_millis(5);
/// For any one answer from the scheduler.
const PATIENCE: Duration = Duration::from_secs(30);
/// How often a job is run, while executors are lost with its results.
pub const ATTEMPTS: usize = 3;

type Scheduler = SchedulerGrpcClient<Channel>;

/// A job at the scheduler. Dropping it cancels the job, and frees its results.
pub struct Submitted {
    scheduler: Scheduler,
    id: String,
    /// `None` while it runs.
    results: Option<Vec<PartitionLocation>>,
}

impl Drop for Submitted {
    fn drop(&mut self) {
        let (mut scheduler, job_id, is_running) = (self.scheduler.clone(), self.id.clone(), self.results.is_none());
        // The scheduler cleans up by itself too, later.
        let clean = async move {
            if is_running {
                let _ = scheduler.cancel_job(CancelJobParams { job_id: job_id.clone() }).await;
            }
            let _ = scheduler.clean_job_data(CleanJobDataParams { job_id, ..Default::default() }).await;
        };
        drop(tokio::runtime::Handle::try_current().map(|runtime| runtime.spawn(clean)));
    }
}

/// Why a job gave no result.
pub enum Failure {
    /// Running it again may well work.
    ResultsLost(Error),
    Final(Error),
}

impl From<Failure> for Error {
    fn from((Failure::ResultsLost(error) | Failure::Final(error)): Failure) -> Self {
        error
    }
}

async fn connect(location: &PartitionLocation) -> Result<BallistaClient> {
    const TRIES: u8 = 1;
    let executor = location.executor_meta.clone().unwrap_or_default();
    let client =
        BallistaClient::try_new(&executor.host, executor.port as u16, MAX_MESSAGE_BYTES, false, None, TRIES, 0, 0, 0);
    client.await.map_err(lost_executor)
}

fn lost_executor(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Storage, format!("an executor was lost with its results, and nothing was changed: {error}"))
}

impl Submitted {
    /// What one task gave.
    pub fn results_of(self: &Arc<Self>, task: usize) -> Batches {
        let is_its = |location: &&PartitionLocation| {
            location.partition_id.as_ref().is_some_and(|it| it.partition_id as usize == task)
        };
        let fetch = |location: PartitionLocation| async move {
            let (executor, partition) =
                (location.executor_meta.clone().unwrap_or_default(), location.partition_id.clone().unwrap_or_default());
            let mut client = connect(&location).await?;
            let batches = client
                .fetch_partition(&executor.id, &partition.into(), location.file_id, location.layout(), false)
                .await;
            Ok::<_, Error>(batches.map_err(lost_executor)?.map_err(lost_executor))
        };
        let (locations, job) = (self.results.iter().flatten().filter(is_its).cloned().collect_vec(), Arc::clone(self));
        stream::iter(locations).then(fetch).try_flatten().inspect(move |_| _ = &job).boxed()
    }
}

impl Cluster {
    fn unreachable(&self, error: &dyn std::error::Error) -> Error {
        let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        Error::new(
            ErrorKind::Storage,
            format!("the scheduler at {} can't be reached, and nothing was changed: {cause}", self.scheduler),
        )
    }

    pub(super) async fn client(&self) -> Result<Scheduler> {
        let endpoint =
            Endpoint::from_shared(format!("http://{}", self.scheduler)).ok().filter(|it| it.uri().port().is_some());
        let endpoint =
            endpoint.ok_or_else(|| Error::invalid(format!("'{}' is not a scheduler's HOST:PORT", self.scheduler)))?;
        let channel = endpoint
            .connect_timeout(PATIENCE)
            .timeout(PATIENCE)
            .connect()
            .await
            .map_err(|error| self.unreachable(&error))?;
        Ok(Scheduler::new(channel)
            .max_encoding_message_size(MAX_MESSAGE_BYTES)
            .max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    async fn submit(&self, plan: Arc<dyn ExecutionPlan>, zone: &str) -> Result<Submitted> {
        let plan = physical_plan_to_bytes_with_extension_codec(
            ReportExec::over(plan),
            &Codec::of(Arc::clone(&self.codec.worker), zone),
        )?;
        let settings = [
            ("datafusion.execution.time_zone", zone.to_owned()),
            (BALLISTA_SCHEDULER_MAX_PARTITIONS_PER_TASK, "1".into()),
            (BALLISTA_CLIENT_GRPC_MAX_MESSAGE_SIZE, MAX_MESSAGE_BYTES.to_string()),
        ];
        let mut request = tonic::Request::new(ExecuteQueryParams {
            query: Some(execute_query_params::Query::PhysicalPlan(plan.into())),
            settings: settings.map(|(key, value)| KeyValuePair { key: key.into(), value: Some(value) }).into(),
            session_id: format!("runfold {zone}"),
            operation_id: uuid::Uuid::new_v4().to_string(),
        });
        ballista_core::version::insert_version_header(request.metadata_mut());
        let mut scheduler = self.client().await?;
        match scheduler.execute_query(request).await.map_err(|error| self.unreachable(&error))?.into_inner().result {
            Some(execute_query_result::Result::Success(job)) => {
                Ok(Submitted { scheduler, id: job.job_id, results: None })
            }
            refusal => Err(Error::invalid(format!(
                "{} refused the job; is it this version's runfold scheduler? {refusal:?}",
                self.scheduler
            ))),
        }
    }

    /// Runs a plan of one stage to its end.
    pub(super) async fn execute(&self, plan: Arc<dyn ExecutionPlan>, zone: &str) -> Result<Arc<Submitted>, Failure> {
        let mut job = self.submit(plan, zone).await.map_err(Failure::Final)?;
        let results = loop {
            tokio::time::sleep(POLL).await;
            let status = job.scheduler.get_job_status(GetJobStatusParams { job_id: job.id.clone() }).await;
            match status
                .map_err(|error| Failure::Final(self.unreachable(&error)))?
                .into_inner()
                .status
                .and_then(|it| it.status)
            {
                Some(job_status::Status::Successful(done)) => break done.partition_location,
                Some(job_status::Status::Failed(failed)) => {
                    let other = || {
                        Error::new(
                            ErrorKind::Storage,
                            format!("the cluster failed, and nothing was changed: {}", failed.error),
                        )
                    };
                    return Err(Failure::Final(reported_error(&failed.error).unwrap_or_else(other)));
                }
                Some(_) => {}
                None => {
                    let problem =
                        format!("the scheduler at {} has lost the job, and nothing was changed", self.scheduler);
                    return Err(Failure::Final(Error::new(ErrorKind::Storage, problem)));
                }
            }
        };
        self.note(&results);
        // An executor may have died since its last task, before the scheduler noticed.
        let executors =
            results.iter().unique_by(|location| location.executor_meta.as_ref().map(|executor| &executor.id));
        futures::future::try_join_all(executors.map(connect).collect_vec()).await.map_err(Failure::ResultsLost)?;
        job.results = Some(results);
        Ok(Arc::new(job))
    }

    fn note(&self, results: &[PartitionLocation]) {
        let mut activity = self.activity.lock();
        for (executor, sizes) in
            results.iter().filter_map(|it| it.executor_meta.as_ref().zip(it.partition_stats.as_ref()))
        {
            let address = format!("{}:{}", executor.host, executor.port);
            let at = activity.iter().position(|known| known.address == address).unwrap_or_else(|| {
                activity.push(Activity { address, ..Activity::default() });
                activity.len() - 1
            });
            let Activity { tasks, rows, bytes, .. } = &mut activity[at];
            (*tasks, *rows, *bytes) =
                (*tasks + 1, *rows + sizes.num_rows.max(0) as u64, *bytes + sizes.num_bytes.max(0) as u64);
        }
    }
}
