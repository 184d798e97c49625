//! The one function that builds a salted shuffle join.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, is_not_null, lit};
use datafusion::physical_expr::{Partitioning, PhysicalExprRef, conjunction};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::FilterExecBuilder;
use datafusion::physical_plan::joins::utils::build_join_schema;
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder, PartitionMode};
use datafusion::physical_plan::repartition::RepartitionExec;

use super::exec::{ReplicateExec, SaltExec, salt_name};
use super::layout::{SaltLayout, copy_bit};
use crate::kernel::Emit;
use crate::side::{PerSide, Side};

/// Plans `join` as a shuffle into `partitions`. `operator` makes the node that joins the shuffled
/// inputs, from its definition.
///
/// ```text
/// FilterExec                    for an outer join that copies a preserved side
///   join on (key, salt)
///     RepartitionExec on (key, salt)      and the same for the right input
///       ReplicateExec                     if the other side is spread
///         SaltExec
/// ```
pub(crate) fn salted_join(
    join: &HashJoinExec,
    layout: SaltLayout,
    partitions: usize,
    batch_size: usize,
    operator: impl FnOnce(HashJoinExec) -> Result<Arc<dyn ExecutionPlan>>,
) -> Result<Arc<dyn ExecutionPlan>> {
    let layout = Arc::new(layout);
    let salted = layout.salting.has_column;
    let children = PerSide::new(join.left(), join.right());
    let widths = children.map(|child| child.schema().fields().len());
    let (left, right): (Vec<_>, Vec<_>) = join.on().iter().cloned().unzip();
    let mut keys = PerSide::new(left, right);
    let inputs = PerSide::try_from_fn(|side| -> Result<Arc<dyn ExecutionPlan>> {
        let mut input = Arc::clone(children[side]);
        if salted {
            input = Arc::new(SaltExec::new(input, side, keys[side].clone(), Arc::clone(&layout)));
            if layout.copies(side) {
                input = Arc::new(ReplicateExec::new(input, side, Vec::new(), Arc::clone(&layout)));
            }
            keys[side].push(Arc::new(Column::new(salt_name(side), widths[side])));
        }
        Ok(Arc::new(RepartitionExec::try_new(input, Partitioning::Hash(keys[side].clone(), partitions))?))
    })?;

    // Where each column of the original join, and each salt, is in the salted one.
    let (_, columns) = build_join_schema(&inputs.left.schema(), &inputs.right.schema(), join.join_type());
    let is_salt =
        |i: &usize| Side::of(columns[*i].side).is_some_and(|side| columns[*i].index == widths[side]);
    let (salts, original): (Vec<usize>, Vec<usize>) = (0..columns.len()).partition(is_salt);
    let mut projection =
        join.projection.as_ref().map_or(original.clone(), |kept| kept.iter().map(|i| original[*i]).collect());
    let width = projection.len();

    let emit = Emit::of(*join.join_type());
    let padded_twice: Vec<Side> =
        Side::BOTH.into_iter().filter(|side| emit.preserves(*side) && layout.copies(*side)).collect();
    if !padded_twice.is_empty() {
        projection.extend(salts);
    }
    let definition = HashJoinExecBuilder::new(
        inputs.left,
        inputs.right,
        keys.left.into_iter().zip(keys.right).collect(),
        *join.join_type(),
    )
    .with_filter(join.filter().cloned())
    .with_null_equality(join.null_equality())
    .with_partition_mode(PartitionMode::Partitioned)
    .with_projection(Some(projection))
    .build()?;
    let joined = operator(definition)?;
    if padded_twice.is_empty() {
        return Ok(joined);
    }

    // A row matches if the other side has its key at all, and then the first of that side's lines
    // has it. So the original decides: it alone may come out padded.
    let salt = |side: Side| {
        Arc::new(Column::new(salt_name(side), width + PerSide::new(0, 1)[side])) as PhysicalExprRef
    };
    let binary = |left, op, right| Arc::new(BinaryExpr::new(left, op, right)) as PhysicalExprRef;
    let paired_or_original = |side: Side| {
        let bit = binary(salt(side), Operator::BitwiseAnd, lit(copy_bit(side)));
        Ok(binary(is_not_null(salt(side.other()))?, Operator::Or, binary(bit, Operator::Eq, lit(0u32))))
    };
    let predicate =
        conjunction(padded_twice.into_iter().map(paired_or_original).collect::<Result<Vec<_>>>()?);
    let filter =
        FilterExecBuilder::new(predicate, joined).with_default_selectivity(100).with_batch_size(batch_size);
    Ok(Arc::new(filter.apply_projection(Some((0..width).collect()))?.build()?))
}
