//! Functions that stand in a plan for what DataFusion has no expression for, until a rule of ours
//! replaces them.

use std::sync::{Arc, LazyLock};

use arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Placeholder {
    /// `row_in(EXISTS (list), a, b)` is `(a, b) IN (list)`.
    RowIn,
    /// See [`BestMatch`](super::BestMatch).
    BestMatch,
}

impl Placeholder {
    /// They are registered with the session, so that SQL and serialised plans can name them.
    pub const ALL: [Self; 2] = [Placeholder::RowIn, Placeholder::BestMatch];

    pub fn function(self) -> Arc<ScalarUDF> {
        Arc::new(ScalarUDF::new_from_impl(self))
    }

    pub(super) fn is(self, function: &ScalarUDF) -> bool {
        function.inner().downcast_ref() == Some(&self)
    }
}

impl ScalarUDFImpl for Placeholder {
    fn name(&self) -> &str {
        match self {
            Placeholder::RowIn => "skewjoin_row_in",
            Placeholder::BestMatch => "skewjoin_best_match",
        }
    }

    fn schema_name(&self, arguments: &[Expr]) -> Result<String> {
        let values: Vec<String> =
            arguments.iter().skip(1).map(|value| value.schema_name().to_string()).collect();
        Ok(format!("({}) IN", values.join(", ")))
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: LazyLock<Signature> =
            LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));
        &SIGNATURE
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        exec_err!(
            "this form of IN (SELECT ...) needs bounded inputs, and all the rules of datafusion-skewjoin"
        )
    }
}
