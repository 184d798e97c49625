//! Widening the encodings in which rows of different batches can't be put together, or padded.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, SchemaRef};
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{CastExpr, Column};

use crate::join::{JoinDefinition, columns_of, project, replace_columns};
use crate::side::{PerSide, Side};

/// The type without run-end encoding, and with dictionary keys of 32 bits at least.
fn wide(data_type: &DataType) -> DataType {
    use DataType::*;
    let field = |field: &FieldRef| Arc::new(Field::clone(field).with_data_type(wide(field.data_type())));
    match data_type {
        RunEndEncoded(_, values) => wide(values.data_type()),
        Dictionary(key, values) if key.primitive_width() < Some(4) => {
            Dictionary(Box::new(Int32), values.clone())
        }
        List(item) => List(field(item)),
        LargeList(item) => LargeList(field(item)),
        FixedSizeList(item, len) => FixedSizeList(field(item), *len),
        Map(entries, sorted) => Map(field(entries), *sorted),
        Struct(fields) => Struct(fields.iter().map(field).collect()),
        other => other.clone(),
    }
}

fn cast(expr: PhysicalExprRef, from: &DataType, to: &DataType) -> PhysicalExprRef {
    if from == to { expr } else { Arc::new(CastExpr::new(expr, to.clone(), None)) }
}

/// Casts such columns of the inputs. If the output has any, returns the schema that it had.
pub(super) fn widen(join: &mut JoinDefinition) -> Result<Option<SchemaRef>> {
    let narrow = join.input_schemas();
    let is_narrow =
        |side: Side| narrow[side].fields().iter().any(|field| wide(field.data_type()) != *field.data_type());
    if !Side::BOTH.into_iter().any(is_narrow) {
        return Ok(None);
    }
    let before = join.schema()?;
    for side in Side::BOTH.into_iter().filter(|side| is_narrow(*side)) {
        let columns = columns_of(&narrow[side]).into_iter().zip(narrow[side].fields());
        let columns = columns
            .map(|((column, name), field)| (cast(column, field.data_type(), &wide(field.data_type())), name));
        join.inputs[side] = project(Arc::clone(&join.inputs[side]), columns.collect())?;
    }
    // A plain key is compared by value. Any other expression was made for the narrow type.
    let as_it_was = |expr: &PhysicalExprRef, schema: &SchemaRef| {
        replace_columns(expr, |column| {
            let data_type = schema.field(column.index()).data_type();
            Ok(cast(Arc::new(column.clone()), &wide(data_type), data_type))
        })
    };
    for key in &mut join.condition.keys {
        key.exprs = PerSide::try_from_fn(|side| match key.exprs[side].is::<Column>() {
            true => Ok(Arc::clone(&key.exprs[side])),
            false => as_it_was(&key.exprs[side], &narrow[side]),
        })?;
    }
    if let Some(filter) = join.condition.filter.take() {
        let (expr, inputs) = (as_it_was(filter.expression(), filter.schema())?, join.input_schemas());
        join.condition.set_filter(expr, filter.column_indices().to_vec(), &inputs);
    }
    Ok((join.schema()? != before).then_some(before))
}
