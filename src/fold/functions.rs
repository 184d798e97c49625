//! The functions that count a row as often as its weight says.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use arrow::array::{ArrayRef, BooleanArray};
use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::utils::take_function_args;
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::functions_aggregate::{average::avg_udaf, count::count_udaf, sum::sum_udaf};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, ColumnarValue, EmitTo, GroupsAccumulator,
    ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use parking_lot::Mutex;

use super::weights::{TOO_MANY, plain_weights, scale, values};
use crate::kernel::is_ones;

/// `times_weight(value, weight)`: the sum of a value over the rows that a folded row stands for.
pub(crate) fn scale_function() -> Arc<ScalarUDF> {
    Arc::new(ScalarUDF::new_from_impl(TimesWeight(Signature::any(2, Volatility::Immutable))))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct TimesWeight(Signature);

impl ScalarUDFImpl for TimesWeight {
    fn name(&self) -> &str {
        "times_weight"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [column, weights] =
            take_function_args(self.name(), ColumnarValue::values_to_arrays(&call.args)?)?;
        scale(&column, &plain_weights(&weights)).map(ColumnarValue::Array)
    }
}

/// The aggregates that depend on duplicates, and can take weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Measure {
    Count,
    Sum,
    Avg,
}

impl Measure {
    pub const ALL: [Measure; 3] = [Measure::Count, Measure::Sum, Measure::Avg];

    pub fn stock(self) -> Arc<AggregateUDF> {
        match self {
            Measure::Count => count_udaf(),
            Measure::Sum => sum_udaf(),
            Measure::Avg => avg_udaf(),
        }
    }

    /// The same aggregate, with the same state, of `(value, weight)`. A value to add up must be the
    /// sum over the rows that it stands for.
    pub fn weighted(self) -> Arc<AggregateUDF> {
        self.weighted_up_to(TOO_MANY)
    }

    /// The same for one task of a cluster, which can't know what the others count.
    #[cfg(feature = "proto")]
    pub fn weighted_for_a_task(self) -> Arc<AggregateUDF> {
        const MAX_TASKS: i64 = 4096;
        self.weighted_up_to(TOO_MANY / MAX_TASKS)
    }

    fn weighted_up_to(self, rows: i64) -> Arc<AggregateUDF> {
        let (stock, signature) = (self.stock(), Signature::any(2, Volatility::Immutable));
        let (name, rows) = (format!("weighted_{}", stock.name()), Arc::new(AtomicI64::new(TOO_MANY - rows)));
        Arc::new(AggregateUDF::new_from_impl(Weighted { measure: self, name, stock, signature, rows }))
    }
}

#[derive(Debug)]
struct Weighted {
    measure: Measure,
    name: String,
    stock: Arc<AggregateUDF>,
    signature: Signature,
    /// The weight that all partitions have met, and that is kept for other tasks. While it fits, so does every count.
    rows: Arc<AtomicI64>,
}

impl PartialEq for Weighted {
    fn eq(&self, other: &Self) -> bool {
        self.measure == other.measure
    }
}

impl Eq for Weighted {}

impl Hash for Weighted {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.measure.hash(state);
    }
}

fn without_weight(call: AccumulatorArgs) -> AccumulatorArgs {
    AccumulatorArgs { exprs: &call.exprs[..1], expr_fields: &call.expr_fields[..1], ..call }
}

impl Weighted {
    fn groups(&self, call: AccumulatorArgs) -> Result<WeightedGroups> {
        let stock = self.stock.create_groups_accumulator(without_weight(call))?;
        Ok(WeightedGroups { measure: self.measure, rows: Arc::clone(&self.rows), stock })
    }
}

impl AggregateUDFImpl for Weighted {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.stock.return_type(&arguments[..1])
    }

    fn is_nullable(&self) -> bool {
        self.stock.is_nullable()
    }

    fn default_value(&self, data_type: &DataType) -> Result<ScalarValue> {
        self.stock.default_value(data_type)
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.stock.state_fields(StateFieldsArgs { input_fields: &call.input_fields[..1], ..call })
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let stock = self.stock.accumulator(without_weight(call.clone()))?;
        Ok(Box::new(WeightedTotal { rules: Mutex::new(self.groups(call)?), stock }))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(self.groups(call)?))
    }
}

struct WeightedGroups {
    measure: Measure,
    rows: Arc<AtomicI64>,
    stock: Box<dyn GroupsAccumulator>,
}

impl WeightedGroups {
    /// Each row as a state to merge, unless the stock aggregate can take its value as it is.
    fn states(&self, arguments: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Option<Vec<ArrayRef>>> {
        let weights = plain_weights(&arguments[1]);
        if is_ones(&weights) {
            return Ok(None);
        }
        let counts = values(&weights);
        let is_too_many = match self.measure {
            // A sum may wrap around, but must not come of a weight that was too large to hold.
            Measure::Sum => counts.contains(&TOO_MANY),
            Measure::Count | Measure::Avg => {
                let more: i128 = counts.iter().map(|count| i128::from(*count)).sum();
                let add =
                    |rows: i64| i64::try_from(more + i128::from(rows)).ok().filter(|rows| *rows < TOO_MANY);
                self.rows.fetch_update(Relaxed, Relaxed, add).is_err()
            }
        };
        if is_too_many {
            return exec_err!("a join gives more rows than a 64-bit count can hold");
        }
        if self.measure == Measure::Sum {
            return Ok(None);
        }
        let mut states = self.stock.convert_to_state(&arguments[..1], filter)?;
        states[0] = scale(&states[0], &weights)?;
        Ok(Some(states))
    }
}

impl GroupsAccumulator for WeightedGroups {
    fn update_batch(
        &mut self,
        arguments: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        match self.states(arguments, filter)? {
            Some(states) => self.stock.merge_batch(&states, groups, count),
            None => self.stock.update_batch(&arguments[..1], groups, filter, count),
        }
    }

    fn convert_to_state(
        &self,
        arguments: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        self.states(arguments, filter)?
            .map_or_else(|| self.stock.convert_to_state(&arguments[..1], filter), Ok)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.stock.merge_batch(states, groups, count)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        self.stock.evaluate(emit_to)
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        self.stock.state(emit_to)
    }

    fn size(&self) -> usize {
        self.stock.size()
    }
}

/// For an aggregate without groups.
struct WeightedTotal {
    /// Used only to turn rows into states. An accumulator must be `Sync`, which this is not.
    rules: Mutex<WeightedGroups>,
    stock: Box<dyn Accumulator>,
}

impl std::fmt::Debug for WeightedTotal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.stock.fmt(f)
    }
}

impl Accumulator for WeightedTotal {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        match self.rules.get_mut().states(arguments, None)? {
            Some(states) => self.stock.merge_batch(&states),
            None => self.stock.update_batch(&arguments[..1]),
        }
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.stock.merge_batch(states)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.stock.evaluate()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.stock.state()
    }

    fn size(&self) -> usize {
        self.stock.size()
    }
}
