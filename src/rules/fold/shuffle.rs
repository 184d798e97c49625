//! Passing weights through the shuffle beneath a join, and folding before it.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{Partitioning, PhysicalExprRef};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::repartition::RepartitionExec;

use super::demand::Demand;
use super::region::{passes_batches, schema_of, weighted};
use crate::fold::{Folding, Merge, Output};
use crate::join::{Plan, column, project, replace_columns};
use crate::operators::FoldExec;
use crate::salt::{ReplicateExec, SaltExec};
use crate::side::{PerSide, Side};

/// The shuffled input of a join.
pub(super) struct Shuffled {
    /// The column that holds its salt.
    pub salt: Option<usize>,
    /// Whether its keys are known to repeat.
    pub repeats: bool,
}

impl Shuffled {
    /// As [`weighted`], for a demand that has all the columns of the keys.
    pub fn weighted(&self, plan: &Plan, demand: &Demand) -> Result<Option<Plan>> {
        let is_salt = |column: usize| Some(column) == self.salt;
        let below = Demand(demand.0.iter().filter(|carried| !is_salt(carried.column)).cloned().collect());
        let Some(plan) = hash_keys(plan).map(|_| self.rebuild(plan, &below)).transpose()?.flatten() else {
            return Ok(None);
        };
        // The salt has been added after the weight.
        let (schema, weight, mut next) = (plan.schema(), below.0.len(), 0..);
        let places = demand
            .0
            .iter()
            .filter_map(|carried| if is_salt(carried.column) { Some(weight + 1) } else { next.next() });
        let columns = places.chain([weight]).map(|at| (column(&schema, at), schema.field(at).name().clone()));
        project(plan, columns.collect()).map(Some)
    }

    fn rebuild(&self, plan: &Plan, demand: &Demand) -> Result<Option<Plan>> {
        let moved = |keys: &[PhysicalExprRef]| -> Result<Vec<PhysicalExprRef>> {
            let place = |old: &Column| {
                let at =
                    demand.0.iter().position(|own| own.column == old.index() && own.merge == Merge::Needed);
                Ok(Arc::new(Column::new(old.name(), at.unwrap_or(demand.0.len() + 1))) as _)
            };
            keys.iter().map(|key| replace_columns(key, place)).collect()
        };
        if let Some(salt) = plan.downcast_ref::<SaltExec>() {
            let (input, keys) = (self.source(plan.children()[0], demand)?, moved(&salt.keys)?);
            return Ok(input.map(|input| {
                Arc::new(SaltExec::new(input, salt.side, keys, Arc::clone(&salt.layout))) as _
            }));
        }
        let hashed = hash_keys(plan);
        let input = match self.salt {
            None => self.source(plan.children()[0], demand)?,
            Some(_) if hashed.is_some() || plan.is::<ReplicateExec>() || passes_batches(plan) => {
                self.rebuild(plan.children()[0], demand)?
            }
            Some(_) => None,
        };
        let above = |input: Plan| match hashed {
            Some((keys, count)) => {
                Ok(Arc::new(RepartitionExec::try_new(input, Partitioning::Hash(moved(keys)?, count))?) as _)
            }
            None => replace_children_if_necessary(Arc::clone(plan), vec![input]),
        };
        input.map(above).transpose()
    }

    fn source(&self, plan: &Plan, demand: &Demand) -> Result<Option<Plan>> {
        let folded = || {
            let outputs = demand
                .0
                .iter()
                .map(|own| Output { source: Some((Side::Left, own.column)), merge: own.merge });
            let folding = Folding {
                outputs: outputs.collect(),
                weighted: PerSide::default(),
                schema: schema_of(demand, &plan.schema()),
            };
            Arc::new(FoldExec::new(Arc::clone(plan), Arc::new(folding))) as Plan
        };
        Ok(weighted(plan, demand)?.or_else(|| self.repeats.then(folded)))
    }
}

fn hash_keys(plan: &Plan) -> Option<(&[PhysicalExprRef], usize)> {
    match plan.downcast_ref::<RepartitionExec>()?.partitioning() {
        Partitioning::Hash(keys, count) => Some((keys, *count)),
        _ => None,
    }
}
