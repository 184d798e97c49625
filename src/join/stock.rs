//! From DataFusion's join operators to a definition, and back.

use std::sync::Arc;

use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::physical_expr::expressions::BinaryExpr;
use datafusion::physical_plan::joins::utils::JoinOnRef;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, HashJoinExecBuilder, NestedLoopJoinExec, PartitionMode,
    PiecewiseMergeJoinExec, SortMergeJoinExec,
};

use super::columns::Plan;
use super::condition::{Condition, Key, Nulls, can_hash};
use super::definition::JoinDefinition;
use crate::side::{PerSide, Side};

fn keys(on: JoinOnRef, nulls: Nulls) -> Vec<Key> {
    on.iter().cloned().map(|(left, right)| Key { exprs: PerSide::new(left, right), nulls }).collect()
}

fn nulls(equality: NullEquality) -> Nulls {
    match equality {
        NullEquality::NullEqualsNothing => Nulls::Unequal,
        NullEquality::NullEqualsNull => Nulls::Equal,
    }
}

impl JoinDefinition {
    /// What one of DataFusion's joins computes, with every equality that can be hashed as a key.
    pub fn of_stock(plan: &Plan) -> Result<Option<Self>> {
        let [left, right] = plan.children()[..] else { return Ok(None) };
        let inputs = PerSide::new(Arc::clone(left), Arc::clone(right));
        let mut join = Self::new(inputs, JoinType::Inner, Condition::default());
        let schemas = join.input_schemas();
        if let Some(hash) = plan.downcast_ref::<HashJoinExec>() {
            let nulls = if hash.null_aware { Nulls::Unknown } else { nulls(hash.null_equality()) };
            join.join_type = *hash.join_type();
            join.condition = Condition { keys: keys(hash.on(), nulls), filter: hash.filter().cloned() };
            join.projection = hash.projection.as_deref().map(<[usize]>::to_vec);
            join.fetch = plan.fetch();
        } else if let Some(merge) = plan.downcast_ref::<SortMergeJoinExec>() {
            join.join_type = merge.join_type();
            join.condition.keys = keys(merge.on(), nulls(merge.null_equality()));
            join.condition.filter = merge.filter().clone();
        } else if let Some(nested) = plan.downcast_ref::<NestedLoopJoinExec>() {
            join.join_type = *nested.join_type();
            join.condition.filter = nested.filter().cloned();
            join.projection = nested.projection().as_deref().map(<[usize]>::to_vec);
        } else if let Some(range) = plan.downcast_ref::<PiecewiseMergeJoinExec>() {
            join.join_type = range.join_type;
            let (left, right) = range.on.clone();
            join.condition.add_term(PerSide::new(left, right), &schemas, |left, right| {
                Arc::new(BinaryExpr::new(left, range.operator, right))
            })?;
        } else if !plan.is::<CrossJoinExec>() {
            return Ok(None);
        }
        join.condition
            .demote_keys(&schemas, |key| !key.types(&schemas).is_ok_and(|types| can_hash(&types)))?;
        let emit = join.emit();
        let tests_absence = !emit.pairs && Side::BOTH.iter().any(|side| emit.preserves(*side));
        join.condition.extract_keys(|term, filter| {
            let key = Key::of(term, filter).filter(|key| tests_absence || key.nulls != Nulls::Unknown);
            Some(vec![key?])
        });
        Ok(Some(join))
    }

    /// The same join on one of DataFusion's operators, which holds its left input in memory. Those
    /// treat all keys alike, so the keys that differ from the first become part of the filter.
    pub fn to_stock(&self) -> Result<Plan> {
        let mut condition = self.condition.clone();
        let null_aware = self.join_type == JoinType::LeftAnti
            && condition.filter.is_none()
            && matches!(&condition.keys[..], [Key { nulls: Nulls::Unknown, .. }]);
        let mut kinds = condition.keys.iter().map(|key| key.nulls);
        let kind = kinds.find(|nulls| null_aware || *nulls != Nulls::Unknown);
        condition.demote_keys(&self.input_schemas(), |key| Some(key.nulls) != kind)?;
        let (PerSide { left, right }, projection) = (self.inputs.clone(), self.projection.clone());
        let equality = match kind {
            Some(Nulls::Equal) => NullEquality::NullEqualsNull,
            Some(_) => NullEquality::NullEqualsNothing,
            None => {
                let join =
                    NestedLoopJoinExec::try_new(left, right, condition.filter, &self.join_type, projection);
                return Ok(Arc::new(join?));
            }
        };
        HashJoinExecBuilder::new(left, right, condition.key_pairs(), self.join_type)
            .with_filter(condition.filter)
            .with_null_equality(equality)
            .with_null_aware(null_aware)
            .with_partition_mode(PartitionMode::CollectLeft)
            .with_projection(projection)
            .with_fetch(self.fetch)
            .build_exec()
    }
}
