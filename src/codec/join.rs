//! Serialising a single join.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{JoinSide, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::joins::utils::ColumnIndex;
use serde::{Deserialize, Serialize};

use crate::fold::{Folding, Output};
use crate::join::{Condition, JoinDefinition, Key, Nulls, Plan, PlannedStrategy, Planning, filter_schema};
use crate::operators::Join;
use crate::salt::Salting;
use crate::side::{PerSide, Side};

/// A join without its inputs and expressions.
#[derive(Serialize, Deserialize)]
pub(super) struct JoinNode {
    join_type: String,
    nulls: Vec<Nulls>,
    /// The input column behind each column of the filter.
    filter_columns: Option<Vec<(Option<Side>, usize)>>,
    three_valued: bool,
    projection: Option<Vec<usize>>,
    fetch: Option<usize>,
    strategy: PlannedStrategy,
    planning: Planning,
    salting: Option<Salting>,
    /// The outputs and the weighted inputs of a join that may fold.
    folding: Option<(Vec<Output>, PerSide<bool>)>,
}

impl JoinNode {
    pub fn encode(join: &Join) -> (Self, Vec<PhysicalExprRef>) {
        let JoinDefinition { join_type, condition, three_valued, projection, fetch, .. } =
            join.definition.clone();
        let columns = condition.filter.as_ref().map(|filter| filter.column_indices().iter());
        let node = Self {
            join_type: join_type.to_string(),
            nulls: condition.keys.iter().map(|key| key.nulls).collect(),
            filter_columns: columns
                .map(|columns| columns.map(|column| (Side::of(column.side), column.index)).collect()),
            three_valued,
            projection,
            fetch,
            strategy: join.strategy,
            planning: Planning::clone(&join.planning),
            salting: join.salting.clone(),
            folding: join.folding.as_ref().map(|folding| (folding.outputs.clone(), folding.weighted)),
        };
        (node, condition.exprs())
    }

    /// `next_expr` decodes the next expression for a schema.
    pub fn decode(
        self,
        inputs: PerSide<Plan>,
        schema: SchemaRef,
        mut next_expr: impl FnMut(&Schema) -> Result<PhysicalExprRef>,
    ) -> Result<Plan> {
        let Self { three_valued, projection, fetch, .. } = self;
        let (schemas, mut condition) = (PerSide::from_fn(|side| inputs[side].schema()), Condition::default());
        for nulls in self.nulls {
            condition
                .keys
                .push(Key { exprs: PerSide::try_from_fn(|side| next_expr(&schemas[side]))?, nulls });
        }
        if let Some(columns) = self.filter_columns {
            let column = |(side, index): (Option<Side>, usize)| ColumnIndex {
                index,
                side: side.map_or(JoinSide::None, JoinSide::from),
            };
            let columns: Vec<ColumnIndex> = columns.into_iter().map(column).collect();
            condition.set_filter(next_expr(&filter_schema(&columns, &schemas))?, columns, &schemas);
        }
        let join_type = self.join_type.parse()?;
        let definition = JoinDefinition { inputs, join_type, condition, three_valued, projection, fetch };
        let mut join = Join::new(definition, self.strategy, self.planning);
        (join.salting, join.may_run_apart) = (self.salting, true);
        if let Some((outputs, weighted)) = self.folding {
            join.folding = Some(Arc::new(Folding { outputs, weighted, schema }));
        }
        join.into_plan()
    }
}
