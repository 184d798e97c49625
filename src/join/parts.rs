//! A join's filter taken apart, so that as little as possible is tested pair by pair.

use std::sync::Arc;

use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, InListExpr, IsNullExpr};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExprRef, split_conjunction};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::joins::utils::JoinFilter;

use super::columns::value_type;
use super::condition::{Key, Nulls, are_alike, operands, side_of};
use super::safety::has_lambda;
use crate::side::{PerSide, Side};

/// The terms of a filter by kind. All expressions but keys are over the filter's columns.
#[derive(Debug, Clone)]
pub(crate) struct Parts {
    pub filter: JoinFilter,
    /// Whether the filter can be evaluated only as it stands.
    pub is_opaque: bool,
    /// Terms of one side alone, which are tested once a row.
    pub terms: PerSide<Vec<PhysicalExprRef>>,
    /// Comparisons of one side with the other, which are searched.
    pub bounds: Vec<Bound>,
    /// The branches of an `OR`, if each has a key. Each gets an index.
    pub branches: Vec<Branch>,
    /// The remainder, which is tested on the pairs that are left.
    pub rest: Vec<PhysicalExprRef>,
}

/// A term that compares an expression of each side by `<`, `<=`, `>`, `>=` or `<>`.
#[derive(Debug, Clone)]
pub(crate) struct Bound {
    pub term: PhysicalExprRef,
    pub operands: PerSide<PhysicalExprRef>,
    /// With each side's operand first.
    pub ops: PerSide<Operator>,
    /// The side whose NULL satisfies the term, as in `ts < hi OR hi IS NULL`.
    pub open: Option<Side>,
}

#[derive(Debug, Clone)]
pub(crate) struct Branch {
    pub term: PhysicalExprRef,
    pub keys: Vec<Key>,
}

impl Parts {
    /// Beside branches, bounds join the remainder: the rows can be in only one order.
    pub fn of(filter: &JoinFilter) -> Self {
        let mut parts = Self {
            filter: filter.clone(),
            is_opaque: has_lambda(filter.expression()),
            terms: PerSide::default(),
            bounds: Vec::new(),
            branches: Vec::new(),
            rest: Vec::new(),
        };
        for term in split_conjunction(filter.expression()) {
            let is_constant = collect_columns(term).is_empty() && !is_volatile(term);
            if parts.is_opaque {
                parts.rest.push(Arc::clone(term));
            } else if let Some(side) = side_of(term, filter).or(is_constant.then_some(Side::Left)) {
                parts.terms[side].push(Arc::clone(term));
            } else if let Some(bound) = Bound::of(term, filter) {
                parts.bounds.push(bound);
            } else if let Some(branches) = branches(term, filter).filter(|_| parts.branches.is_empty()) {
                parts.branches = branches;
            } else {
                parts.rest.push(Arc::clone(term));
            }
        }
        if !parts.branches.is_empty() {
            parts.rest.extend(parts.bounds.drain(..).map(|bound| bound.term));
        }
        parts
    }
}

impl Bound {
    fn of(term: &PhysicalExprRef, filter: &JoinFilter) -> Option<Self> {
        use Operator::*;
        let binary = term.downcast_ref::<BinaryExpr>()?;
        if *binary.op() == Or {
            let open = |comparison: &PhysicalExprRef, null_test: &PhysicalExprRef| {
                let (bound, tested) =
                    (Self::of(comparison, filter)?, null_test.downcast_ref::<IsNullExpr>()?.arg());
                let side = Side::BOTH.into_iter().find(|side| bound.operands[*side].eq(tested))?;
                bound.open.is_none().then(|| Self { term: Arc::clone(term), open: Some(side), ..bound })
            };
            return open(binary.left(), binary.right()).or_else(|| open(binary.right(), binary.left()));
        }
        let op = Some(*binary.op()).filter(|op| matches!(op, Lt | LtEq | Gt | GtEq | NotEq))?;
        let operands = operands(binary, filter)?.map(Arc::clone);
        let types = PerSide::try_from_fn(|side| operands[side].data_type(filter.schema())).ok()?;
        let ops = PerSide::with(side_of(binary.left(), filter)?, op, op.swap()?);
        (are_alike(&types) && !value_type(&types.left).is_nested()).then(|| Self {
            term: Arc::clone(term),
            operands,
            ops,
            open: None,
        })
    }
}

fn branches(term: &PhysicalExprRef, filter: &JoinFilter) -> Option<Vec<Branch>> {
    /// Each branch costs an index, and is tested on the pairs of all later ones.
    const MAX_BRANCHES: usize = 16;
    let terms = alternatives(term);
    if !(2..=MAX_BRANCHES).contains(&terms.len()) || is_volatile(term) {
        return None;
    }
    let branch = |term: PhysicalExprRef| {
        let keys = split_conjunction(&term).into_iter().filter_map(|part| Key::of(part, filter));
        let keys: Vec<Key> = keys.filter(|key| key.nulls != Nulls::Unknown).collect();
        (!keys.is_empty()).then_some(Branch { term, keys })
    };
    terms.into_iter().map(branch).collect()
}

/// The operands of nested `OR`s, with `x IN (a, b)` as `x = a OR x = b`.
fn alternatives(term: &PhysicalExprRef) -> Vec<PhysicalExprRef> {
    if let Some(or) = term.downcast_ref::<BinaryExpr>().filter(|binary| *binary.op() == Operator::Or) {
        return [alternatives(or.left()), alternatives(or.right())].concat();
    }
    match term.downcast_ref::<InListExpr>().filter(|list| !list.negated()) {
        Some(list) => {
            let equal = |item| Arc::new(BinaryExpr::new(Arc::clone(list.expr()), Operator::Eq, item)) as _;
            list.list().iter().cloned().map(equal).collect()
        }
        None => vec![Arc::clone(term)],
    }
}
