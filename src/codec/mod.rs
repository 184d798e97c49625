//! Serialising our plan nodes with datafusion-proto.

mod graph;
mod join;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::common::utils::take_function_args;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err, not_impl_err, plan_err};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr_common::physical_expr::proto_decode::PhysicalExprDecodeCtx;
use datafusion::physical_expr_common::physical_expr::proto_encode::PhysicalExprEncodeCtx;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::physical_plan::{
    PhysicalExtensionCodec, PhysicalPlanDecodeContext, PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf::PhysicalExprNode;
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::filters::Lenient;
use crate::fold::{Folding, Measure, Output, scale_function};
use crate::operators::{FoldExec, Graph, HintNotesExec, Join, KeyFilterExec, NarrowExec, SpillScopeExec};
use crate::salt::{ReplicateExec, SaltExec, SaltLayout};
use crate::side::{PerSide, Side};
use crate::spill::own_buffers;
use graph::GraphNode;
use join::JoinNode;

/// Salts are chosen for one version's hash, so both ends must run the same.
const VERSION: &str = concat!("datafusion-skewjoin ", env!("CARGO_PKG_VERSION"));

/// Encodes and decodes every plan node of this crate. It is for passing plans between processes
/// that run the same version, not for storing them.
///
/// The partitions of a decoded join may each run in a process of their own. So unless its inputs are
/// shuffled or it keeps their partitions apart, its first partition gives all of its rows.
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
    /// A salt's keys; a graph's operands; or a join's keys, left and right in turn, and then its filter.
    #[prost(message, repeated, tag = "3")]
    exprs: Vec<PhysicalExprNode>,
    /// An Arrow stream: the values of a salt's hot keys, or just the node's schema.
    #[prost(bytes, tag = "4")]
    batch: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
enum Node {
    Join(Box<JoinNode>),
    Graph(Box<GraphNode>),
    Fold(Vec<Output>),
    Salt(Side, SaltLayout),
    Replicate(Side, SaltLayout),
    Notes(Vec<String>),
    Narrow,
    SpillScope,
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
        let mut exprs = Vec::new();
        let node = if let Some(join) = Join::of(plan.as_ref()) {
            let node;
            (node, exprs) = JoinNode::encode(join);
            Node::Join(Box::new(node))
        } else if let Some(graph) = Graph::of(plan.as_ref()) {
            let node;
            (node, exprs) = GraphNode::encode(graph);
            Node::Graph(Box::new(node))
        } else if let Some(fold) = plan.downcast_ref::<FoldExec>() {
            Node::Fold(fold.folding.outputs.clone())
        } else if let Some(salt) = plan.downcast_ref::<SaltExec>() {
            exprs.clone_from(&salt.keys);
            if !salt.layout.keys.is_empty() {
                let columns = salt.layout.keys.iter().map(|column| Ok(("key", own_buffers(column)?)));
                envelope.batch =
                    write_batch(&RecordBatch::try_from_iter(columns.collect::<Result<Vec<_>>>()?)?)?;
            }
            Node::Salt(salt.side, SaltLayout::clone(&salt.layout))
        } else if let Some(replicate) = plan.downcast_ref::<ReplicateExec>() {
            Node::Replicate(replicate.side, SaltLayout::clone(&replicate.layout))
        } else if let Some(notes) = plan.downcast_ref::<HintNotesExec>() {
            Node::Notes(notes.notes().to_vec())
        } else if plan.is::<NarrowExec>() {
            Node::Narrow
        } else if plan.is::<SpillScopeExec>() {
            Node::SpillScope
        } else if plan.is::<KeyFilterExec>() {
            Node::KeyFilter
        } else {
            return not_impl_err!("{} is not a node of datafusion-skewjoin", plan.name());
        };
        if matches!(node, Node::Join(_) | Node::Graph(_) | Node::Fold(_) | Node::Narrow) {
            envelope.batch = write_batch(&RecordBatch::new_empty(plan.schema()))?;
        }
        envelope.exprs =
            exprs.iter().map(|expr| converter.physical_expr_to_proto(expr, self)).collect::<Result<_>>()?;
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
        let mut exprs = envelope.exprs.iter();
        let mut next_expr = |schema: &Schema| {
            let expr = exprs
                .next()
                .ok_or_else(|| internal_datafusion_err!("a serialised node lacks an expression"))?;
            converter.proto_to_physical_expr(expr, schema, &context)
        };
        let name = "a datafusion-skewjoin node";
        let schema = || read_batch(&envelope.batch).map(|batch| batch.schema());
        let input = || take_function_args(name, inputs).map(|[input]| Arc::clone(input));
        Ok(match serde_json::from_str(&envelope.node).map_err(external)? {
            Node::Join(join) => {
                let [left, right] = take_function_args(name, inputs.iter().cloned())?;
                join.decode(PerSide::new(left, right), schema()?, next_expr)?
            }
            Node::Graph(graph) => graph.decode(inputs.to_vec(), schema()?, next_expr)?,
            Node::Fold(outputs) => Arc::new(FoldExec::new(
                input()?,
                Arc::new(Folding { outputs, weighted: PerSide::default(), schema: schema()? }),
            )),
            Node::Salt(side, mut layout) => {
                let schema = input()?.schema();
                let keys = envelope.exprs.iter().map(|_| next_expr(&schema)).collect::<Result<_>>()?;
                if !envelope.batch.is_empty() {
                    layout.keys = read_batch(&envelope.batch)?.columns().to_vec();
                }
                Arc::new(SaltExec::new(input()?, side, keys, Arc::new(layout)))
            }
            Node::Replicate(side, layout) => {
                Arc::new(ReplicateExec::new(input()?, side, Vec::new(), Arc::new(layout)))
            }
            Node::Narrow => Arc::new(NarrowExec::new(input()?, schema()?)),
            Node::SpillScope => Arc::new(SpillScopeExec::new(input()?)),
            Node::KeyFilter => input()?,
            Node::Notes(notes) => Arc::new(HintNotesExec::new(input()?, notes)),
        })
    }

    fn try_decode_udf(&self, name: &str, _: &[u8]) -> Result<Arc<ScalarUDF>> {
        Some(scale_function())
            .filter(|function| function.name() == name)
            .ok_or_else(|| unknown_function(name))
    }

    fn try_decode_udaf(&self, name: &str, _: &[u8]) -> Result<Arc<AggregateUDF>> {
        let mut functions = Measure::ALL.into_iter().map(Measure::weighted_for_a_task);
        functions.find(|function| function.name() == name).ok_or_else(|| unknown_function(name))
    }

    fn try_encode_expr(
        &self,
        expr: &PhysicalExprRef,
        buf: &mut Vec<u8>,
        _: &PhysicalExprEncodeCtx,
    ) -> Result<()> {
        if !expr.is::<Lenient>() {
            return not_impl_err!("{expr} is not an expression of datafusion-skewjoin");
        }
        buf.extend(LENIENT);
        Ok(())
    }

    fn try_decode_expr(
        &self,
        buf: &[u8],
        inputs: &[PhysicalExprRef],
        _: &PhysicalExprDecodeCtx,
    ) -> Result<PhysicalExprRef> {
        match inputs {
            [filter] if buf == LENIENT => Ok(Arc::new(Lenient(Arc::clone(filter)))),
            _ => not_impl_err!("this is not an expression of datafusion-skewjoin"),
        }
    }
}

fn unknown_function(name: &str) -> DataFusionError {
    DataFusionError::NotImplemented(format!(
        "the function {name} is not registered, and not one of datafusion-skewjoin"
    ))
}

const LENIENT: &[u8] = b"datafusion-skewjoin lenient filter";

fn write_batch(batch: &RecordBatch) -> Result<Vec<u8>> {
    let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema())?;
    writer.write(batch)?;
    Ok(writer.into_inner()?)
}

fn read_batch(bytes: &[u8]) -> Result<RecordBatch> {
    let batch = StreamReader::try_new(bytes, None)?.next().transpose()?;
    batch.ok_or_else(|| internal_datafusion_err!("a serialised node lacks its batch"))
}
