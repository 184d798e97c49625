//! Carrying an `IN` whose three values all matter from the logical plan to our mark join.

use std::sync::Arc;

use datafusion::common::{JoinType, Result, ScalarValue, internal_err};
use datafusion::functions::core::expr_fn::nullif;
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::expressions::{Column, case, is_null, lit};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};

use super::placeholder::Placeholder;
use crate::join::{JoinDefinition, Key, Nulls, Plan, column, lower, project, side_of};
use crate::side::PerSide;

/// DataFusion's logical mark can't be NULL. So the logical plan has a left join that gives each
/// outer row just its best match, with a verdict column from the list's side: true for an equal
/// row, false for one that may be equal, and NULL, as padding, for none. Whatever the optimizer may
/// do to a left join is right for that one too. A placeholder in its filter tells it apart:
///
/// ```text
/// Left Join: Filter: correlation AND skewjoin_best_match(verdict, x1, y1, x2, y2)
/// ```
pub(in crate::rules) struct BestMatch {
    /// The columns of that left join, from those of the mark join.
    columns: Vec<(PhysicalExprRef, String)>,
}

impl BestMatch {
    /// The term of the logical join's filter.
    pub(super) fn term(verdict: Expr, compared: Vec<(Expr, Expr)>) -> Expr {
        let values = compared.into_iter().flat_map(<[Expr; 2]>::from);
        Placeholder::BestMatch.function().call([verdict].into_iter().chain(values).collect())
    }

    /// The value of `IN`. No rule looks into `nullif`, so none moves a filter on it into the list.
    pub(super) fn value(verdict: Expr) -> Expr {
        nullif(verdict.clone().is_not_null(), !verdict)
    }

    /// If `join` is such a left join, makes it a mark join with three values.
    pub fn take(join: &mut JoinDefinition) -> Result<Option<Self>> {
        let mut verdict = None;
        join.condition.extract_keys(|term, filter| {
            let call = term
                .downcast_ref::<ScalarFunctionExpr>()
                .filter(|call| Placeholder::BestMatch.is(call.fun()))?;
            let list = side_of(call.args().first()?, filter)?;
            let values =
                call.args().iter().map(|value| lower(value, filter).ok()).collect::<Option<Vec<_>>>()?;
            verdict = Some((list, values[0].downcast_ref::<Column>()?.index()));
            let key = |[outer, listed]: &[PhysicalExprRef; 2]| Key {
                exprs: PerSide::with(list, Arc::clone(listed), Arc::clone(outer)),
                nulls: Nulls::Unknown,
            };
            Some(values[1..].as_chunks().0.iter().map(key).collect())
        });
        let Some(verdict @ (list, _)) = verdict else { return Ok(None) };
        if join.join_type != PerSide::new(JoinType::Right, JoinType::Left)[list] {
            return internal_err!("the join of an IN has become a {} join", join.join_type);
        }
        let (sources, schema) = (join.columns(), join.schema()?);
        join.join_type = PerSide::new(JoinType::RightMark, JoinType::LeftMark)[list];
        (join.three_valued, join.projection) = (true, None);
        let marked = join.schema()?;
        let mark = column(&marked, marked.fields().len() - 1);
        let mut columns = Vec::new();
        for (source, field) in sources.into_iter().zip(schema.fields()) {
            let value = match source {
                Some((side, index)) if side == list.other() => column(&marked, index),
                _ if source == Some(verdict) => case(
                    None,
                    vec![(Arc::clone(&mark), lit(true)), (is_null(Arc::clone(&mark))?, lit(false))],
                    None,
                )?,
                _ => lit(ScalarValue::try_new_null(field.data_type())?),
            };
            columns.push((value, field.name().clone()));
        }
        Ok(Some(Self { columns }))
    }

    pub fn above(self, mark_join: Plan) -> Result<Plan> {
        project(mark_join, self.columns)
    }
}
