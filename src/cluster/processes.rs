//! Ballista's scheduler and executor, with Runfold's codec.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use ballista_core::extension::SessionConfigExt;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::{SchedulerConfig, TaskDistributionPolicy};
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service_with_listener};
use datafusion::prelude::SessionConfig;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};

use super::MAX_MESSAGE_BYTES;
use super::codec::Codec;
use crate::error::{Error, ErrorKind, Result, refuse};

const HEARTBEAT_SECONDS: u64 = 1;
/// An executor that is silent for this long is dead, and its tasks are run again elsewhere.
const SILENCE_SECONDS: u64 = 8;

/// Others are told this address, so it must be one that they can use.
fn bind(address: &str) -> Result<(TcpListener, SocketAddr)> {
    let cannot = |error| Error::invalid(format!("can't listen on {address}: {error}"));
    let listener = TcpListener::bind(address).map_err(cannot)?;
    let bound = listener.local_addr().map_err(cannot)?;
    if bound.ip().is_unspecified() {
        refuse!("{address} is every interface; name the one on the cluster's private network");
    }
    Ok((listener, bound))
}

fn host(address: SocketAddr) -> String {
    if address.is_ipv6() { format!("[{}]", address.ip()) } else { address.ip().to_string() }
}

fn session_config() -> SessionConfig {
    SessionConfig::new_with_ballista().with_ballista_grpc_client_max_message_size(MAX_MESSAGE_BYTES)
}

fn stopped(what: &str, error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Storage, format!("the {what} stopped: {error}"))
}

/// Runs a scheduler until it is dropped. `on_listening` is given its address.
///
/// It has no authentication: whoever reaches it can have the executors read and write files.
pub async fn run_scheduler(listen: &str, on_listening: impl FnOnce(SocketAddr)) -> Result<()> {
    let (listener, address) = bind(listen)?;
    listener.set_nonblocking(true)?;
    let config = SchedulerConfig {
        bind_host: host(address),
        external_host: host(address),
        bind_port: address.port(),
        task_distribution: TaskDistributionPolicy::RoundRobin,
        executor_timeout_seconds: SILENCE_SECONDS,
        expire_dead_executor_interval_seconds: HEARTBEAT_SECONDS,
        no_executors_grace_period_seconds: SILENCE_SECONDS,
        finished_job_data_clean_up_interval_seconds: 3600,
        grpc_server_max_decoding_message_size: MAX_MESSAGE_BYTES as _,
        grpc_server_max_encoding_message_size: MAX_MESSAGE_BYTES as _,
        grpc_client_max_message_size: MAX_MESSAGE_BYTES as _,
        override_config_producer: Some(Arc::new(session_config)),
        override_physical_codec: Some(Arc::new(Codec::new(None)?)),
        ..SchedulerConfig::default()
    };
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let serve = async {
        let cluster = BallistaCluster::new_from_config(&config).await?;
        let scheduler = create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, Arc::new(config)).await?;
        on_listening(address);
        start_grpc_service_with_listener(listener, scheduler).await
    };
    serve.await.map_err(|error| stopped("scheduler", error))
}

/// Runs an executor of `tasks` tasks at a time, until SIGINT or SIGTERM.
///
/// It serves results on `listen` and takes tasks on the next port. Port 0 picks two free ones.
pub async fn run_executor(
    scheduler: &str,
    listen: &str,
    tasks: usize,
    memory_limit: Option<usize>,
    on_listening: impl FnOnce(SocketAddr),
) -> Result<()> {
    let Some((scheduler_host, Ok(scheduler_port))) =
        scheduler.rsplit_once(':').map(|(host, port)| (host.into(), port.parse()))
    else {
        refuse!("'{scheduler}' is not a scheduler's HOST:PORT");
    };
    let (results, address) = bind(listen)?;
    let next_port = if listen.ends_with(":0") { 0 } else { address.port().wrapping_add(1) };
    let (commands, command_address) = bind(&SocketAddr::new(address.ip(), next_port).to_string())?;
    let config = ExecutorProcessConfig {
        bind_host: host(address),
        external_host: Some(host(address)),
        port: address.port(),
        grpc_port: command_address.port(),
        scheduler_host,
        scheduler_port,
        vcores: tasks,
        executor_heartbeat_interval_seconds: HEARTBEAT_SECONDS,
        // Its results are deleted when it stops, and those that nobody fetched after a day.
        job_data_clean_up_interval_seconds: 3600,
        job_data_ttl_seconds: 86_400,
        grpc_max_decoding_message_size: MAX_MESSAGE_BYTES as _,
        grpc_max_encoding_message_size: MAX_MESSAGE_BYTES as _,
        memory_pool_size: memory_limit.map(|bytes| bytes as u64 / 2),
        override_config_producer: Some(Arc::new(session_config)),
        override_physical_codec: Some(Arc::new(Codec::new(memory_limit.map(|bytes| bytes / 2))?)),
        ..ExecutorProcessConfig::default()
    };
    // Ballista binds the ports itself.
    drop((results, commands));
    on_listening(address);
    start_executor_process(Arc::new(config))
        .await
        .map_err(|error| stopped("executor", error).advising(format!("its scheduler is {scheduler}")))
}
