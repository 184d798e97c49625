//! The part of a join's filter that is tested pair by pair.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::buffer::BooleanBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::cast::as_boolean_array;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, ScalarValue};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr, Column, Literal, NotExpr, lit};

use super::gather::{Pick, batch_of};
use super::output::{Source, Sources};
use crate::join::replace_columns;

/// A join filter bound to a build side.
pub(super) struct Residual {
    expr: PhysicalExprRef,
    schema: SchemaRef,
    columns: Vec<Source>,
    /// The filter's build columns alone, if its probe columns can be replaced by constants.
    build_schema: Option<SchemaRef>,
}

impl Residual {
    /// `columns` tells where to find each column of `schema`.
    pub fn try_new(expr: PhysicalExprRef, schema: SchemaRef, columns: Vec<Source>) -> Result<Self> {
        let unusual = expr.exists(|node| {
            let usual = node.is::<BinaryExpr>() || node.is::<CastExpr>() || node.is::<NotExpr>();
            Ok(!(usual || node.is::<Column>() || node.is::<Literal>()))
        })?;
        let fields = schema.fields();
        let flat =
            fields.iter().all(|field| field.data_type().is_primitive() || field.data_type().is_string());
        let built: Vec<usize> =
            (0..columns.len()).filter(|i| matches!(columns[*i], Source::Build(_))).collect();
        let build_schema = (flat && !unusual).then(|| schema.project(&built)).transpose()?;
        Ok(Self { expr, schema, columns, build_schema: build_schema.map(Arc::new) })
    }

    /// Which pairs satisfy the filter. One probe row against a run needs no copying: the run's
    /// columns are slices, and the row's values become constants.
    pub fn test(&self, pairs: &Sources) -> Result<BooleanBuffer> {
        let len = pairs.build.len();
        if len == 0 {
            return Ok(BooleanBuffer::new_unset(0));
        }
        let (Pick::Repeat(row, _), Some(schema)) = (&pairs.probe, &self.build_schema) else {
            return evaluate(&self.expr, &self.schema, pairs.columns(&self.columns)?, len);
        };
        let is_built = |source: &&Source| matches!(source, Source::Build(_));
        let bound = replace_columns(&self.expr, |column| {
            Ok(match self.columns[column.index()] {
                Source::Probe(index) => lit(ScalarValue::try_from_array(&pairs.batch[index], *row as usize)?),
                _ => Arc::new(Column::new(
                    column.name(),
                    self.columns[..column.index()].iter().filter(is_built).count(),
                )),
            })
        });
        evaluate(&bound?, schema, pairs.columns(self.columns.iter().filter(is_built))?, len)
    }
}

fn evaluate(
    expr: &PhysicalExprRef,
    schema: &SchemaRef,
    columns: Vec<ArrayRef>,
    len: usize,
) -> Result<BooleanBuffer> {
    true_rows(&expr.evaluate(&batch_of(schema, columns, len)?)?.into_array(len)?)
}

/// Which verdicts are true: neither false nor NULL.
pub(super) fn true_rows(verdicts: &ArrayRef) -> Result<BooleanBuffer> {
    let verdicts = cast(verdicts, &DataType::Boolean)?;
    let verdicts = as_boolean_array(&verdicts)?;
    Ok(match verdicts.nulls() {
        Some(known) => verdicts.values() & known.inner(),
        None => verdicts.values().clone(),
    })
}
