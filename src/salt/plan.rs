//! The one function that builds a salted shuffle join.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, cast, is_not_null, lit};
use datafusion::physical_expr::{Partitioning, PhysicalExprRef, conjunction};
use datafusion::physical_plan::filter::FilterExecBuilder;
use datafusion::physical_plan::repartition::RepartitionExec;

use super::exec::{ReplicateExec, SaltExec, salt_name};
use super::layout::{SaltLayout, copy_bit};
use crate::join::{JoinDefinition, Key, Nulls, Plan, value_type};
use crate::side::{PerSide, Side};

/// The type in which each key is shuffled. It is plain, and one for both sides: equal values of
/// different encodings needn't hash alike.
pub(super) fn shuffled_types(join: &JoinDefinition) -> Result<Vec<DataType>> {
    let inputs = join.input_schemas();
    join.condition.keys.iter().map(|key| Ok(value_type(&key.types(&inputs)?.left).clone())).collect()
}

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
    join: &JoinDefinition,
    layout: SaltLayout,
    partitions: usize,
    batch_size: usize,
    operator: impl FnOnce(JoinDefinition) -> Result<Plan>,
) -> Result<Plan> {
    let (layout, schemas) = (Arc::new(layout), join.input_schemas());
    let mut keys = join.condition.keys.clone();
    for (key, shuffled_type) in keys.iter_mut().zip(shuffled_types(join)?) {
        key.exprs = PerSide::try_from_fn(|side| {
            cast(key.exprs[side].clone(), &schemas[side], shuffled_type.clone())
        })?;
    }
    let salt_index = PerSide::from_fn(|side| schemas[side].fields().len());
    let salted = layout.salting.has_column;
    if salted {
        let exprs = PerSide::from_fn(|side| Arc::new(Column::new(salt_name(side), salt_index[side])) as _);
        keys.push(Key { exprs, nulls: Nulls::Unequal });
    }
    let inputs = PerSide::try_from_fn(|side| -> Result<Plan> {
        let mut input = Arc::clone(&join.inputs[side]);
        if salted {
            input = Arc::new(SaltExec::new(input, side, join.condition.key_exprs(side), Arc::clone(&layout)));
        }
        if layout.copies(side) {
            input = Arc::new(ReplicateExec::new(input, side, Vec::new(), Arc::clone(&layout)));
        }
        let keys = keys.iter().map(|key| Arc::clone(&key.exprs[side])).collect();
        Ok(Arc::new(RepartitionExec::try_new(input, Partitioning::Hash(keys, partitions))?))
    })?;
    let mut shuffled = join.with_wider_inputs(inputs);
    shuffled.condition.keys = keys;

    let padded_twice: Vec<Side> =
        Side::BOTH.into_iter().filter(|side| join.emit().preserves(*side) && layout.copies(*side)).collect();
    let width = join.columns().len();
    if !padded_twice.is_empty() {
        shuffled
            .select(&[join.columns(), Side::BOTH.map(|side| Some((side, salt_index[side]))).into()].concat());
    }
    let joined = operator(shuffled)?;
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
