//! Spark's spellings of what DataFusion has under another name.

use std::ops::ControlFlow;

use datafusion::common::DataFusionError;
use datafusion::sql::sqlparser::ast::{
    JoinOperator, Select, Statement, TableFactor, TableWithJoins, VisitorMut,
};

/// A bare `SEMI` or `ANTI` join is a left one, and every view lasts for the session only.
pub(super) struct SparkForms;

fn spell_out(from: &mut TableWithJoins) {
    for join in &mut from.joins {
        join.join_operator = match &join.join_operator {
            JoinOperator::Semi(constraint) => JoinOperator::LeftSemi(constraint.clone()),
            JoinOperator::Anti(constraint) => JoinOperator::LeftAnti(constraint.clone()),
            _ => continue,
        };
    }
}

impl VisitorMut for SparkForms {
    type Break = DataFusionError;

    fn pre_visit_statement(&mut self, statement: &mut Statement) -> ControlFlow<DataFusionError> {
        if let Statement::CreateView(view) = statement {
            view.temporary = false;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<DataFusionError> {
        select.from.iter_mut().for_each(spell_out);
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, relation: &mut TableFactor) -> ControlFlow<DataFusionError> {
        if let TableFactor::NestedJoin { table_with_joins, .. } = relation {
            spell_out(table_with_joins);
        }
        ControlFlow::Continue(())
    }
}
