//! Putting markers into a plan, and finding them again.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, lit};
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{IsNotNullExpr, Literal};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::FilterExec;

use super::{JoinHint, function, text};
use crate::salt::{KeyProfile, KnownKeys};
use crate::size::Size;

/// Something to tell the nearest join above.
#[derive(Debug, Clone)]
pub(crate) enum Message {
    /// With the keys that it declares, if any.
    Hint(JoinHint, Option<Arc<KnownKeys>>),
    /// A hint that was dropped before planning, and why.
    Ignored(String),
    /// From a declaration for the table, or from a sample.
    Keys(Arc<KnownKeys>),
    /// The size that a sample shows the input to have.
    #[cfg_attr(not(feature = "distributed"), allow(dead_code))]
    Measured(Size),
}

/// A message, and the words in which to report on it.
#[derive(Debug, Clone)]
pub(crate) struct Marker {
    pub message: Message,
    /// The hint as the user wrote it, or what else the marker stands for.
    pub text: String,
}

impl Marker {
    pub fn new(message: Message, text: String) -> Self {
        Self { message, text }
    }

    pub fn hint(hint: JoinHint, text: String) -> Result<Self> {
        let keys = match &hint {
            JoinHint::Skew { columns, keys } if !keys.is_empty() => Some(Arc::new(KnownKeys {
                columns: columns.clone(),
                profile: KeyProfile::declared(keys, columns.len())?,
            })),
            _ => None,
        };
        Ok(Self::new(Message::Hint(hint, keys), text))
    }

    pub fn attach(self, input: LogicalPlan) -> Result<LogicalPlan> {
        Self::attach_all(vec![self], input)
    }

    /// Puts markers, in order of precedence, into one filter: their number must not deepen the plan.
    pub fn attach_all(markers: Vec<Marker>, input: LogicalPlan) -> Result<LogicalPlan> {
        let always_true = match text::write(&markers) {
            Some(text) => lit(text).is_not_null(),
            None => function::call(markers),
        };
        Ok(LogicalPlan::Filter(Filter::try_new(always_true, Arc::new(input))?))
    }

    /// The markers that this node carries, in order of precedence; `None` for any other node.
    pub fn of_plan(plan: &LogicalPlan) -> Option<Vec<Marker>> {
        let LogicalPlan::Filter(filter) = plan else { return None };
        match &filter.predicate {
            Expr::IsNotNull(operand) => text::read(operand.as_literal()?),
            Expr::ScalarFunction(call) => function::markers(&call.func),
            _ => None,
        }
    }

    /// Like [`Self::of_plan`], for a node of a physical plan.
    pub fn of_exec(plan: &dyn ExecutionPlan) -> Option<Vec<Marker>> {
        let predicate = plan.downcast_ref::<FilterExec>()?.predicate();
        match predicate.downcast_ref::<IsNotNullExpr>() {
            Some(test) => text::read(test.arg().downcast_ref::<Literal>()?.value()),
            None => function::markers(predicate.downcast_ref::<ScalarFunctionExpr>()?.fun()),
        }
    }
}
