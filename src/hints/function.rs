//! Markers held in memory, by a function that returns true.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};

use super::Marker;

/// The function without any markers, for a session to register. A deserialized plan finds it by
/// name, and so loses these markers but still runs.
pub(crate) fn marker_function() -> Arc<ScalarUDF> {
    Arc::new(ScalarUDF::new_from_impl(MarkerFunction(None)))
}

/// A call that holds `markers`. Its argument describes them, for `EXPLAIN`.
pub(super) fn call(markers: Vec<Marker>) -> Expr {
    let texts: Vec<&str> = markers.iter().map(|marker| marker.text.as_str()).collect();
    let description = lit(texts.join(", "));
    ScalarUDF::new_from_impl(MarkerFunction(Some(markers))).call(vec![description])
}

pub(super) fn markers(function: &ScalarUDF) -> Option<Vec<Marker>> {
    function.inner().downcast_ref::<MarkerFunction>()?.0.clone()
}

#[derive(Debug)]
struct MarkerFunction(Option<Vec<Marker>>);

/// Calls are told apart by their argument: markers that read alike are alike, as far as the logical
/// optimizer is concerned.
impl PartialEq for MarkerFunction {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for MarkerFunction {}

impl Hash for MarkerFunction {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl ScalarUDFImpl for MarkerFunction {
    fn name(&self) -> &str {
        "join_marker"
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: LazyLock<Signature> = LazyLock::new(|| Signature::any(1, Volatility::Immutable));
        &SIGNATURE
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(ScalarValue::from(true).into())
    }
}
