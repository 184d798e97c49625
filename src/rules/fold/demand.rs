//! What a node needs of the folded rows beneath it.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::physical_expr::expressions::{CastExpr, Column, cast};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};

use super::early::computed_early;
use super::region::weighted;
use crate::fold::{Merge, scale_function};
use crate::join::{Plan, can_fail, can_move, column, replace_columns};

/// An expression, and what a folded row must hold of it.
pub(super) struct Want {
    pub expr: PhysicalExprRef,
    pub merge: Merge,
}

impl Want {
    pub fn needed(expr: PhysicalExprRef) -> Self {
        Self { expr, merge: Merge::Needed }
    }

    /// The same as a column to carry, if it is one that at most takes a cast that can't fail.
    fn as_carried(&self, schema: &Schema) -> Option<Carried> {
        let cast = self.expr.downcast_ref::<CastExpr>();
        let column = cast.map_or(&self.expr, CastExpr::expr).downcast_ref::<Column>()?.index();
        let from = schema.field(column).data_type();
        let to = cast.map_or(from, CastExpr::cast_type);
        let is_safe = from == to
            || from.is_signed_integer() && *to == DataType::Int64
            || from.is_unsigned_integer() && *to == DataType::UInt64
            || (from.is_integer() || from.is_floating()) && *to == DataType::Float64;
        (is_safe && self.merge != Merge::Needed).then(|| Carried {
            column,
            merge: self.merge,
            data_type: to.clone(),
        })
    }
}

/// A column of a node's output, and how it is wanted.
#[derive(Clone, PartialEq)]
pub(super) struct Carried {
    pub column: usize,
    pub merge: Merge,
    pub data_type: DataType,
}

/// The columns that a node is to give, the needed ones first. The weight comes after them.
pub(super) struct Demand(pub Vec<Carried>);

impl Demand {
    /// The `tested` columns of an input in their order, and then what else is `given` from it.
    pub fn of_input(tested: &[usize], given: &[Carried], schema: &Schema) -> Self {
        let mut demand = Self(tested.iter().map(|column| Carried::needed(*column, schema)).collect());
        let (needed, merged): (Vec<_>, Vec<_>) =
            given.iter().partition(|carried| carried.merge == Merge::Needed);
        needed.into_iter().chain(merged).for_each(|carried| _ = demand.place(carried));
        demand
    }

    /// Where a column is, after adding it if need be.
    pub fn place(&mut self, carried: &Carried) -> usize {
        let at = self.0.iter().position(|own| own == carried).unwrap_or(self.0.len());
        self.0.extend((at == self.0.len()).then(|| carried.clone()));
        at
    }

    /// `plan` as one that gives folded rows, and an expression over those for each want. `None` if it
    /// can't be one.
    ///
    /// An expression that can fail, or has columns of two inputs, stays where it is. Its columns are
    /// then needed.
    pub fn meet(plan: &Plan, mut wants: Vec<Want>) -> Result<Option<(Plan, Vec<PhysicalExprRef>)>> {
        if !wants.iter().all(|want| can_move(&want.expr)) {
            return Ok(None);
        }
        let mut plan = Arc::clone(plan);
        for want in wants.iter_mut().filter(|want| want.merge != Merge::Needed) {
            let schema = plan.schema();
            if want.as_carried(&schema).is_none()
                && !can_fail(&want.expr, &schema)
                && let Some(wider) = computed_early(&plan, &want.expr)?
            {
                (want.expr, plan) = (column(&wider.schema(), schema.fields().len()), wider);
            }
        }
        let schema = plan.schema();
        let carried: Vec<_> = wants.iter().map(|want| want.as_carried(&schema)).collect();
        let staying = wants.iter().zip(&carried).filter(|(_, carried)| carried.is_none());
        let mut needed: Vec<usize> =
            staying.flat_map(|(want, _)| collect_columns(&want.expr)).map(|column| column.index()).collect();
        needed.sort_unstable();
        needed.dedup();
        let mut demand = Demand::of_input(&needed, &[], &schema);
        let places: Vec<Option<usize>> = carried
            .into_iter()
            .map(|carried| {
                carried
                    .filter(|carried| !needed.contains(&carried.column))
                    .map(|carried| demand.place(&carried))
            })
            .collect();
        let Some(plan) = weighted(&plan, &demand)? else { return Ok(None) };

        let schema = plan.schema();
        let over_folded_rows = |(want, place): (&Want, Option<usize>)| {
            if let Some(place) = place {
                return Ok(column(&schema, place));
            }
            let expr = replace_columns(&want.expr, |old| {
                Ok(column(&schema, needed.partition_point(|index| *index < old.index())))
            })?;
            if want.merge != Merge::Sum {
                return Ok(expr);
            }
            let arguments = vec![expr, column(&schema, demand.0.len())];
            Ok(Arc::new(ScalarFunctionExpr::try_new(scale_function(), arguments, &schema, Arc::default())?)
                as _)
        };
        Ok(Some((Arc::clone(&plan), wants.iter().zip(places).map(over_folded_rows).collect::<Result<_>>()?)))
    }
}

impl Carried {
    fn needed(column: usize, schema: &Schema) -> Self {
        Self { column, merge: Merge::Needed, data_type: schema.field(column).data_type().clone() }
    }

    /// What this asks of the node's input, where the column is `expr` there.
    pub fn want(&self, expr: PhysicalExprRef, input: &Schema) -> Result<Want> {
        let expr = cast(expr, input, self.data_type.clone())?;
        Ok(Want { expr, merge: self.merge })
    }
}
