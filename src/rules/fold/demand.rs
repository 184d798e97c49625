//! What a node needs of the folded rows beneath it.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_expr::expressions::{CastExpr, Column, LambdaVariable, cast};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use datafusion::physical_expr_common::physical_expr::is_volatile;

use super::region::weighted;
use crate::fold::{Merge, scale_function};
use crate::join::{Plan, column, replace_columns};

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

/// Whether an expression gives the same for folded rows, and with its columns in other places.
pub(super) fn can_move(expr: &PhysicalExprRef) -> bool {
    !is_volatile(expr) && expr.exists(|part| Ok(part.is::<LambdaVariable>())).is_ok_and(|found| !found)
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
    /// `plan` as one that gives folded rows, and an expression over those for each want. `None` if it
    /// can't be one.
    ///
    /// Any but the plainest expression stays where it is, so it is evaluated for the same values as
    /// before. Its columns are then needed.
    pub fn meet(plan: &Plan, wants: Vec<Want>) -> Result<Option<(Plan, Vec<PhysicalExprRef>)>> {
        if !wants.iter().all(|want| can_move(&want.expr)) {
            return Ok(None);
        }
        let schema = plan.schema();
        let carried: Vec<_> = wants.iter().map(|want| want.as_carried(&schema)).collect();
        let staying = wants.iter().zip(&carried).filter(|(_, carried)| carried.is_none());
        let mut needed: Vec<usize> =
            staying.flat_map(|(want, _)| collect_columns(&want.expr)).map(|column| column.index()).collect();
        needed.sort_unstable();
        needed.dedup();
        let as_needed = |column: &usize| Carried {
            column: *column,
            merge: Merge::Needed,
            data_type: schema.field(*column).data_type().clone(),
        };
        let mut demand = Demand(needed.iter().map(as_needed).collect());
        let mut place = |carried: Carried| {
            demand.0.iter().position(|own| *own == carried).unwrap_or_else(|| {
                demand.0.push(carried);
                demand.0.len() - 1
            })
        };
        let places: Vec<Option<usize>> = carried
            .into_iter()
            .map(|carried| carried.filter(|carried| !needed.contains(&carried.column)).map(&mut place))
            .collect();
        let Some(plan) = weighted(plan, &demand)? else { return Ok(None) };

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
    /// What this asks of the node's input, where the column is `expr` there.
    pub fn want(&self, expr: PhysicalExprRef, input: &Schema) -> Result<Want> {
        let expr = cast(expr, input, self.data_type.clone())?;
        Ok(Want { expr, merge: self.merge })
    }
}
