//! How Runfold's operators and functions travel in Ballista's plans.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::not_impl_err;
use datafusion::error::Result;
use datafusion::execution::{FunctionRegistry, TaskContext};
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use serde::{Deserialize, Serialize};

use super::operators::{ReportExec, TaskExec};
use super::worker::Worker;
use crate::error::Error;
use crate::exec::debug_as_name;
use crate::functions::{self, UTC};

/// Starts the bytes of our operators. No protobuf message starts with a zero.
const OURS: &[u8] = b"\0runfold";

#[derive(Serialize, Deserialize)]
enum Operator {
    Task(#[serde(with = "crate::catalog::ipc::schema")] SchemaRef),
    Report,
}

/// What a function's name leaves unsaid.
#[derive(Serialize, Deserialize)]
struct Function {
    zone: String,
    cast_to: Option<String>,
}

#[derive(Clone)]
pub struct Codec {
    pub worker: Arc<Worker>,
    /// The zone of the session whose functions are encoded.
    zone: String,
    ballista: Arc<BallistaPhysicalExtensionCodec>,
}
debug_as_name!(Codec);

impl Codec {
    pub fn new(memory_limit: Option<usize>) -> crate::Result<Self> {
        Ok(Self::of(Arc::new(Worker::new(memory_limit)?), UTC))
    }

    pub fn of(worker: Arc<Worker>, zone: &str) -> Self {
        Self { worker, zone: zone.to_owned(), ballista: Arc::default() }
    }

    fn function(&self, name: &str, Function { zone, cast_to }: &Function) -> Result<Arc<ScalarUDF>> {
        match functions::unlisted(name, cast_to.as_deref().map(str::parse).transpose()?) {
            Some(function) => Ok(Arc::new(function)),
            None => self.worker.state_in(zone)?.udf(name),
        }
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (Some(operator), [input]) = (bytes.strip_prefix(OURS), inputs) else {
            return self.ballista.try_decode(bytes, inputs, context, converter);
        };
        Ok(match serde_json::from_slice(operator).map_err(Error::invalid)? {
            Operator::Task(schema) => TaskExec::over(Arc::clone(input), schema, &self.worker),
            Operator::Report => ReportExec::over(Arc::clone(input)),
        })
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let operator = match (node.is::<TaskExec>(), node.is::<ReportExec>()) {
            (true, _) => Operator::Task(node.schema()),
            (_, true) => Operator::Report,
            _ => return self.ballista.try_encode(node, bytes, converter),
        };
        bytes.extend(OURS);
        Ok(serde_json::to_writer(bytes, &operator).map_err(Error::internal)?)
    }

    fn try_decode_udf(&self, name: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
        self.function(name, &serde_json::from_slice(bytes).map_err(Error::invalid)?)
    }

    /// It travels only if what will be decoded equals it. Functions can share a name and differ.
    fn try_encode_udf(&self, function: &ScalarUDF, bytes: &mut Vec<u8>) -> Result<()> {
        let cast_to = functions::cast_target(function).map(ToString::to_string);
        // The scheduler encodes plans again, and knows their zones from having decoded them.
        let zones = [self.zone.clone(), UTC.into()].into_iter().chain(self.worker.zones());
        let mut candidates = zones.map(|zone| Function { zone, cast_to: cast_to.clone() });
        match candidates.find(|it| self.function(function.name(), it).is_ok_and(|decoded| *decoded == *function)) {
            Some(found) => Ok(serde_json::to_writer(bytes, &found).map_err(Error::internal)?),
            None => not_impl_err!("executors do not have the function {}", function.name()),
        }
    }

    fn try_decode_udaf(&self, name: &str, _: &[u8]) -> Result<Arc<AggregateUDF>> {
        self.worker.views.state().udaf(name)
    }

    fn try_encode_udaf(&self, function: &AggregateUDF, bytes: &mut Vec<u8>) -> Result<()> {
        if *self.try_decode_udaf(function.name(), &[])? != *function {
            return not_impl_err!("executors do not have the aggregate {}", function.name());
        }
        // With no bytes, DataFusion would take its own function of the name.
        bytes.extend(OURS);
        Ok(())
    }
}
