//! What a join computes, in the kernel's terms.

use std::sync::atomic::{AtomicBool, AtomicUsize};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::lit;
use datafusion::physical_expr_common::utils::evaluate_expressions_to_arrays;

use super::keys::{KeyEncoder, Keys};
use crate::join::{JoinDefinition, Key, Nulls, Parts};
use crate::side::{PerSide, Side};

/// What a join's workers note as they go.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    /// Rows that found a match, for the sides that have a [`Keep`](crate::join::Keep).
    pub matched: PerSide<AtomicUsize>,
    /// Pairs on which a part of the filter was evaluated.
    pub pairs_tested: AtomicUsize,
    /// Whether some table was searched by a bound, or by an index for each branch.
    pub searched: AtomicBool,
}

/// Some keys, ready to be encoded.
#[derive(Debug, Clone)]
pub(crate) struct KeySpec {
    pub exprs: PerSide<Vec<PhysicalExprRef>>,
    pub encoder: KeyEncoder,
}

impl KeySpec {
    /// Where there are no keys, all rows share a constant one, and so make one run.
    pub(super) fn try_new(keys: &[Key], inputs: &PerSide<SchemaRef>) -> Result<Self> {
        let constant = [Key { exprs: PerSide::from_fn(|_| lit(0i64)), nulls: Nulls::Unequal }];
        let keys = if keys.is_empty() { &constant } else { keys };
        let columns = keys.iter().map(|key| Ok((key.types(inputs)?.left, key.nulls == Nulls::Equal)));
        Ok(Self {
            exprs: PerSide::from_fn(|side| keys.iter().map(|key| key.exprs[side].clone()).collect()),
            encoder: KeyEncoder::new(columns.collect::<Result<Vec<_>>>()?),
        })
    }

    pub fn columns(&self, side: Side, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        evaluate_expressions_to_arrays(&self.exprs[side], batch)
    }

    pub fn encode(&self, side: Side, batch: &RecordBatch) -> Result<Keys> {
        self.encoder.encode(&self.columns(side, batch)?)
    }
}

/// A definition, with what the kernel derives from it once.
#[derive(Debug)]
pub(crate) struct JoinSpec {
    pub join: JoinDefinition,
    pub inputs: PerSide<SchemaRef>,
    pub schema: SchemaRef,
    pub keys: KeySpec,
    pub parts: Option<Parts>,
    /// Whether the output of a probe batch must be in the order of its rows.
    pub ordered: bool,
}

impl JoinSpec {
    /// A key whose NULL matches anything counts as a plain equality here.
    pub fn try_new(join: JoinDefinition) -> Result<Self> {
        let inputs = join.input_schemas();
        Ok(Self {
            keys: KeySpec::try_new(&join.condition.keys, &inputs)?,
            parts: join.condition.filter.as_ref().map(Parts::of),
            schema: join.schema()?,
            ordered: false,
            inputs,
            join,
        })
    }
}
