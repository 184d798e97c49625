//! Join hints, and the markers that carry them from a query to the physical plan.
//!
//! A marker is a filter that is always true, so any planner can plan it, and a session without the
//! extension simply drops it.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::dataframe::DataFrame;
use datafusion::logical_expr::{
    ColumnarValue, Expr, Filter, LogicalPlan, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};

use crate::salt::{KeyProfile, KnownKeys};
use crate::size::Size;

/// How to run the nearest join above a relation. A hint never changes the rows.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum JoinHint {
    /// Broadcast this side, whatever its size, while memory lasts.
    Broadcast,
    /// Shuffle, sort and merge.
    Merge,
    /// Shuffle, and build this side in each partition.
    ShuffleHash,
    /// A nested loop; for inner joins only.
    ShuffleReplicateNl,
    /// Never broadcast this side.
    NoBroadcast,
    /// Shuffle, and salt this side's hot keys.
    Skew {
        /// The key columns. If empty, those of the join.
        columns: Vec<String>,
        /// The hot keys, each with a value for every column. If empty, they are found by sampling.
        keys: Vec<Vec<ScalarValue>>,
    },
}

impl fmt::Display for JoinHint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            JoinHint::Broadcast => "BROADCAST",
            JoinHint::Merge => "MERGE",
            JoinHint::ShuffleHash => "SHUFFLE_HASH",
            JoinHint::ShuffleReplicateNl => "SHUFFLE_REPLICATE_NL",
            JoinHint::NoBroadcast => "NO_BROADCAST",
            JoinHint::Skew { .. } => "SKEW",
        })
    }
}

/// Marks `relation` as the side to broadcast in the join that it is used in.
pub fn broadcast(relation: DataFrame) -> Result<DataFrame> {
    hint(relation, JoinHint::Broadcast)
}

/// Gives a hint for the join that `relation` is used in.
pub fn hint(relation: DataFrame, hint: JoinHint) -> Result<DataFrame> {
    let text = hint.to_string();
    relation.filter(Marker::hint(hint, text)?.into_expr())
}

/// Something to tell the nearest join above.
#[derive(Debug, Clone)]
pub(crate) enum Message {
    /// With the keys that it declares, if any.
    Hint(JoinHint, Option<Arc<KnownKeys>>),
    /// A hint that was dropped before planning, and why.
    #[cfg_attr(not(feature = "sql"), allow(dead_code))]
    Ignored(String),
    /// From a declaration for the table, or from a sample.
    Keys(Arc<KnownKeys>),
    /// The size that the input proved to have when it was run; `None` if too large to broadcast.
    #[cfg_attr(not(feature = "distributed"), allow(dead_code))]
    Measured(Option<Size>),
}

#[derive(Debug, Clone)]
pub(crate) struct Marker {
    pub message: Message,
    /// The hint as the user wrote it, or what else the marker stands for.
    pub text: String,
    name: String,
}

impl Marker {
    pub fn new(message: Message, text: String) -> Self {
        Self { message, name: format!("join_hint[{text}]"), text }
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

    fn into_expr(self) -> Expr {
        ScalarUDF::new_from_impl(self).call(Vec::new())
    }

    pub fn attach(self, input: LogicalPlan) -> Result<LogicalPlan> {
        Ok(LogicalPlan::Filter(Filter::try_new(self.into_expr(), Arc::new(input))?))
    }

    pub fn of(function: &ScalarUDF) -> Option<&Marker> {
        function.inner().downcast_ref()
    }

    pub fn of_plan(plan: &LogicalPlan) -> Option<&Marker> {
        match plan {
            LogicalPlan::Filter(Filter { predicate: Expr::ScalarFunction(call), .. }) => {
                Marker::of(&call.func)
            }
            _ => None,
        }
    }
}

/// Markers that read alike are alike, as far as the logical optimizer is concerned.
impl PartialEq for Marker {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Marker {}

impl PartialOrd for Marker {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        self.text.partial_cmp(&other.text)
    }
}

impl Hash for Marker {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

impl ScalarUDFImpl for Marker {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: LazyLock<Signature> = LazyLock::new(|| Signature::nullary(Volatility::Immutable));
        &SIGNATURE
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(ScalarValue::from(true).into())
    }
}
