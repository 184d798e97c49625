//! Serialising our plan nodes with datafusion-proto.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::common::utils::take_function_args;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err, not_impl_err, plan_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion_proto::physical_plan::{
    PhysicalExtensionCodec, PhysicalPlanDecodeContext, PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf::{PhysicalExprNode, PhysicalPlanNode};
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::adaptive::{
    AdaptiveJoinExec, BroadcastHashJoinExec, Join, KeyFilterExec, Policy, ShuffleJoinExec, as_join,
};
use crate::rules::HintNotesExec;
use crate::salt::{ReplicateExec, SaltExec, SaltLayout};
use crate::side::Side;

/// Salts are chosen for one version's hash, so both ends must run the same.
const VERSION: &str = concat!("datafusion-skewjoin ", env!("CARGO_PKG_VERSION"));

/// Encodes and decodes every plan node of this crate. It is for passing plans between processes
/// that run the same version, not for storing them.
#[derive(Debug, Default)]
pub struct SkewJoinCodec;

/// Read first and on its own, so that a mismatch is reported whatever else has changed.
#[derive(Message)]
struct Header {
    #[prost(string, tag = "1")]
    version: String,
}

#[derive(Message)]
struct Envelope {
    #[prost(string, tag = "1")]
    version: String,
    /// A [`Node`] as JSON.
    #[prost(string, tag = "2")]
    node: String,
    /// A join's definition, as a stock hash join of empty inputs.
    #[prost(message, optional, boxed, tag = "3")]
    definition: Option<Box<PhysicalPlanNode>>,
    #[prost(message, repeated, tag = "4")]
    keys: Vec<PhysicalExprNode>,
    /// The values of the hot keys, as an Arrow stream.
    #[prost(bytes, tag = "5")]
    hot_keys: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
enum Node {
    Broadcast(Policy),
    Adaptive(Policy),
    Shuffle(Policy),
    Salt(Side, SaltLayout),
    Replicate(Side, SaltLayout),
    Notes(Vec<String>),
    /// It decodes to its input: a join and its filters don't stay connected.
    KeyFilter,
}

fn external(error: impl std::error::Error + Send + Sync + 'static) -> DataFusionError {
    DataFusionError::External(Box::new(error)).context("in a datafusion-skewjoin plan node")
}

impl PhysicalExtensionCodec for SkewJoinCodec {
    fn try_encode(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        buf: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let mut envelope = Envelope { version: VERSION.to_owned(), ..Default::default() };
        let node = if let Some(join) = as_join(plan.as_ref()) {
            let empty =
                plan.children().into_iter().map(|child| Arc::new(EmptyExec::new(child.schema())) as _);
            let definition = join.definition.builder().with_new_children(empty.collect())?.build_exec()?;
            envelope.definition = Some(Box::new(converter.execution_plan_to_proto(&definition, self)?));
            let policy = Policy::clone(&join.policy);
            match (plan.is::<BroadcastHashJoinExec>(), plan.is::<AdaptiveJoinExec>()) {
                (true, _) => Node::Broadcast(policy),
                (_, true) => Node::Adaptive(policy),
                _ => Node::Shuffle(policy),
            }
        } else if let Some(salt) = plan.downcast_ref::<SaltExec>() {
            envelope.keys = salt
                .keys
                .iter()
                .map(|key| converter.physical_expr_to_proto(key, self))
                .collect::<Result<_>>()?;
            envelope.hot_keys = write_columns(&salt.layout.keys)?;
            Node::Salt(salt.side, SaltLayout::clone(&salt.layout))
        } else if let Some(replicate) = plan.downcast_ref::<ReplicateExec>() {
            Node::Replicate(replicate.side, SaltLayout::clone(&replicate.layout))
        } else if let Some(notes) = plan.downcast_ref::<HintNotesExec>() {
            Node::Notes(notes.notes().to_vec())
        } else if plan.is::<KeyFilterExec>() {
            Node::KeyFilter
        } else {
            return not_impl_err!("{} is not a node of datafusion-skewjoin", plan.name());
        };
        envelope.node = serde_json::to_string(&node).map_err(external)?;
        envelope.encode(buf).map_err(external)
    }

    fn try_decode(
        &self,
        buf: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let version = Header::decode(buf).map_err(external)?.version;
        if version != VERSION {
            return plan_err!(
                "a plan node was written by {version:?}, but this is {VERSION:?}: run the same version on both ends"
            );
        }
        let envelope = Envelope::decode(buf).map_err(external)?;
        let context = PhysicalPlanDecodeContext::new(context, self);
        let join = |policy| -> Result<Join> {
            let missing = || internal_datafusion_err!("a serialised join has no definition");
            let definition = converter
                .proto_to_execution_plan(envelope.definition.as_ref().ok_or_else(missing)?, &context)?;
            let builder = definition.downcast_ref::<HashJoinExec>().ok_or_else(missing)?.builder();
            Ok(Join::new(builder.recompute_properties().with_new_children(inputs.to_vec())?.build()?, policy))
        };
        let input =
            || take_function_args("a datafusion-skewjoin node", inputs).map(|[input]| Arc::clone(input));
        Ok(match serde_json::from_str(&envelope.node).map_err(external)? {
            Node::Broadcast(policy) => Arc::new(BroadcastHashJoinExec::from_join(join(policy)?)),
            Node::Adaptive(policy) => Arc::new(AdaptiveJoinExec::from_join(join(policy)?)),
            Node::Shuffle(policy) => Arc::new(ShuffleJoinExec::from_join(join(policy)?)),
            Node::Salt(side, mut layout) => {
                let schema = input()?.schema();
                let keys =
                    envelope.keys.iter().map(|key| converter.proto_to_physical_expr(key, &schema, &context));
                layout.keys = read_columns(&envelope.hot_keys)?;
                Arc::new(SaltExec::new(input()?, side, keys.collect::<Result<_>>()?, Arc::new(layout)))
            }
            Node::Replicate(side, layout) => {
                Arc::new(ReplicateExec::new(input()?, side, Vec::new(), Arc::new(layout)))
            }
            Node::KeyFilter => input()?,
            Node::Notes(notes) => Arc::new(HintNotesExec::new(input()?, notes)),
        })
    }
}

fn write_columns(columns: &[ArrayRef]) -> Result<Vec<u8>> {
    if columns.is_empty() {
        return Ok(Vec::new());
    }
    let batch =
        RecordBatch::try_from_iter(columns.iter().map(|column| ("key", crate::kernel::own_strings(column))))?;
    let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema())?;
    writer.write(&batch)?;
    Ok(writer.into_inner()?)
}

fn read_columns(bytes: &[u8]) -> Result<Vec<ArrayRef>> {
    if bytes.is_empty() {
        return Ok(Vec::new());
    }
    let batch = StreamReader::try_new(bytes, None)?.next().transpose()?;
    Ok(batch.map_or(Vec::new(), |batch| batch.columns().to_vec()))
}
