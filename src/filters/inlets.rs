//! The filters through which the inputs of a graph tell each other their keys.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_expr::expressions::{DynamicFilterPhysicalExpr, lit};
use datafusion::physical_expr::{PhysicalExpr, PhysicalExprRef};

use super::dynamic::DynamicFilters;
use crate::graph::{JoinGraph, Link};
use crate::side::{PerSide, Side};

type Filter = Arc<DynamicFilterPhysicalExpr>;

/// For each input, a filter on each of its keys. Whichever neighbour ended last sets it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Inlets(pub Vec<Vec<Filter>>);

fn keys_of(link: &Link, side: Side) -> impl Iterator<Item = &PhysicalExprRef> {
    link.keys.iter().map(move |key| &key.exprs[side])
}

impl Inlets {
    pub fn of(graph: &JoinGraph) -> Result<Self> {
        let mut inlets = Self(vec![Vec::new(); graph.inputs.len()]);
        for link in graph.links()? {
            for target in Side::BOTH.into_iter().filter(|target| link.may_filter(target.other(), graph)) {
                if inlets.find(&link, target).is_none() {
                    let filter =
                        DynamicFilterPhysicalExpr::new(keys_of(&link, target).cloned().collect(), lit(true));
                    inlets.0[link.ends[target]].push(Arc::new(filter));
                }
            }
        }
        Ok(inlets)
    }

    /// The filter on one end of a link, as that of a join whose right input this end is.
    pub fn find(&self, link: &Link, target: Side) -> Option<DynamicFilters> {
        let mut filters = self.0.get(link.ends[target])?.iter();
        filters.find(|filter| filter.children().into_iter().eq(keys_of(link, target))).map(as_a_joins)
    }

    pub fn on(&self, input: usize) -> Vec<PhysicalExprRef> {
        self.0.get(input).into_iter().flatten().map(|filter| Arc::clone(filter) as _).collect()
    }

    pub fn all(&self) -> impl Iterator<Item = DynamicFilters> {
        self.0.iter().flatten().map(as_a_joins)
    }
}

fn as_a_joins(filter: &Filter) -> DynamicFilters {
    DynamicFilters(PerSide::new(None, Some(Arc::clone(filter))))
}
