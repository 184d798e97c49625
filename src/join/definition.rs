//! The one definition of a join, and what follows from it for the plan around it.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_expr::equivalence::{ProjectionMapping, join_equivalence_properties};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::joins::utils::build_join_schema;

use super::columns::Plan;
use super::condition::Condition;
use super::emit::Emit;
use crate::side::{PerSide, Side};

/// Which rows and columns a join gives, however it runs.
#[derive(Debug, Clone)]
pub(crate) struct JoinDefinition {
    pub inputs: PerSide<Plan>,
    pub join_type: JoinType,
    pub condition: Condition,
    /// For a mark join: whether the mark is NULL, as `IN` is, where only a NULL key matched.
    pub three_valued: bool,
    /// The columns to output, of all that this type of join has.
    pub projection: Option<Vec<usize>>,
    /// The most rows that each partition need give.
    pub fetch: Option<usize>,
}

impl JoinDefinition {
    pub fn new(inputs: PerSide<Plan>, join_type: JoinType, condition: Condition) -> Self {
        Self { inputs, join_type, condition, three_valued: false, projection: None, fetch: None }
    }

    pub fn emit(&self) -> Emit {
        Emit::of(self.join_type)
    }

    pub fn input_schemas(&self) -> PerSide<SchemaRef> {
        PerSide::from_fn(|side| self.inputs[side].schema())
    }

    /// The schema before the projection.
    pub fn full_schema(&self) -> SchemaRef {
        let inputs = self.input_schemas();
        let (schema, _) = build_join_schema(&inputs.left, &inputs.right, &self.join_type);
        let Some((mark, others)) = schema.fields().split_last().filter(|_| self.three_valued) else {
            return Arc::new(schema);
        };
        let fields = [others, &[Arc::new(Field::clone(mark).with_nullable(true))]].concat();
        Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()))
    }

    pub fn schema(&self) -> Result<SchemaRef> {
        datafusion::common::project_schema(&self.full_schema(), self.projection.as_ref())
    }

    /// The input column behind each column before the projection; `None` for the mark.
    pub fn full_columns(&self) -> Vec<Option<(Side, usize)>> {
        let emit = self.emit();
        let sides = Side::BOTH.into_iter().filter(|side| emit.outputs(*side));
        let columns = sides
            .flat_map(|side| (0..self.inputs[side].schema().fields().len()).map(move |i| Some((side, i))));
        columns
            .chain(matches!(self.join_type, JoinType::LeftMark | JoinType::RightMark).then_some(None))
            .collect()
    }

    /// The input column behind each output column; `None` for the mark.
    pub fn columns(&self) -> Vec<Option<(Side, usize)>> {
        let all = self.full_columns();
        self.projection.as_ref().map(|kept| kept.iter().map(|i| all[*i]).collect()).unwrap_or(all)
    }

    /// The same output from inputs that have further columns at their ends.
    pub fn with_wider_inputs(&self, inputs: PerSide<Plan>) -> Self {
        let mut wider = Self { inputs, ..self.clone() };
        wider.select(&self.columns());
        wider
    }

    /// Sets the projection to these input columns, which this type of join must output.
    pub fn select(&mut self, columns: &[Option<(Side, usize)>]) {
        let all = self.full_columns();
        self.projection = columns.iter().map(|column| all.iter().position(|own| own == column)).collect();
    }

    /// Whether, with side `build` built, each probe row's output is known without the other probe rows.
    pub fn allows_lanes(&self, build: Side) -> bool {
        self.emit().keep[build].is_none() && !self.condition.is_null_aware()
    }

    /// The column of the other input that holds the very same value in every matching pair.
    pub fn twin(&self, side: Side, index: usize) -> Option<usize> {
        self.condition.keys.iter().find_map(|key| {
            let column = |side: Side| key.exprs[side].downcast_ref::<Column>().map(Column::index);
            column(side.other())
                .filter(|_| column(side) == Some(index) && key.is_identity(&self.input_schemas()))
        })
    }

    /// What is known of the output's values, and of its order if that of input `ordered` is kept.
    pub fn equivalences(&self, ordered: Option<Side>) -> Result<EquivalenceProperties> {
        let inputs = self.input_schemas();
        let PerSide { left, right } = PerSide::from_fn(|side| {
            // Padding puts NULL beside a constant, and makes `a = coalesce(b, 0)` untrue.
            if self.emit().pads(side) {
                return EquivalenceProperties::new(Arc::clone(&inputs[side]));
            }
            let mut known = self.inputs[side].equivalence_properties().clone();
            known.clear_per_partition_constants();
            known
        });
        let keys = self.condition.keys.iter().filter(|key| key.is_identity(&inputs));
        let on: Vec<_> = keys.map(|key| key.exprs.clone().split(Side::Left)).collect();
        let (schema, kept) = (self.full_schema(), Side::BOTH.map(|side| ordered == Some(side)));
        let known =
            join_equivalence_properties(left, right, &self.join_type, Arc::clone(&schema), &kept, None, &on)?;
        Ok(match &self.projection {
            Some(columns) => known.project(
                &ProjectionMapping::from_indices(columns, &schema)?,
                Arc::new(schema.project(columns)?),
            ),
            None => known,
        })
    }
}
