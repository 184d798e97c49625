//! Which rows a graph of joins gives, in whatever order it is joined.
//!
//! The columns of all inputs are numbered in one series, input after input. Every expression here is
//! over those columns.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use serde::{Deserialize, Serialize};

use super::order::{InputSet, Order};
use crate::fold::Merge;
use crate::join::{Estimate, Nulls, Plan, column, replace_columns};

/// How an input takes part. All but inner ones are *attached*: each is joined on its own, by its own
/// condition, to any join of the inputs that this condition needs.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    Inner,
    Semi,
    Anti,
    /// The side of an outer join that is padded.
    Optional,
}

impl Role {
    /// Of a join with such an input on its right.
    pub fn join_type(self) -> JoinType {
        match self {
            Role::Inner => JoinType::Inner,
            Role::Semi => JoinType::LeftSemi,
            Role::Anti => JoinType::LeftAnti,
            Role::Optional => JoinType::Left,
        }
    }
}

/// What is known of one input before it is read.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Node {
    pub role: Role,
    pub estimate: Estimate,
    /// The rows of the tables that it reads, before any filter.
    pub table_rows: Option<usize>,
}

/// An expression, and the inputs that must be joined before it is evaluated. Those are the inputs of
/// its columns or, if it can fail, all that the query had joined by then.
#[derive(Debug, Clone)]
pub(crate) struct Operand {
    pub expr: PhysicalExprRef,
    pub needs: InputSet,
    pub can_fail: bool,
}

/// Operands that must all be equal. If there are more than two, each is of another single input.
#[derive(Debug, Clone)]
pub(crate) struct Class {
    pub members: Vec<Operand>,
    pub nulls: Nulls,
    /// The attached input whose key this is. Its operand is the second.
    pub owner: Option<usize>,
    /// As for a term.
    pub origin: usize,
}

/// Any other part of a condition.
#[derive(Debug, Clone)]
pub(crate) struct Term {
    pub test: Operand,
    /// The attached input whose condition this belongs to.
    pub owner: Option<usize>,
    /// Numbers the conjunction in which it was written, in the order in which the query applies them.
    pub origin: usize,
}

/// What a graph beneath an aggregate gives.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct GraphFolding {
    /// For each output column.
    pub merges: Vec<Merge>,
    /// The inputs that have weights as their last column.
    pub weighted: InputSet,
}

#[derive(Debug, Clone)]
pub(crate) struct JoinGraph {
    pub inputs: Vec<Plan>,
    pub nodes: Vec<Node>,
    pub classes: Vec<Class>,
    /// In the order in which the query applies them.
    pub terms: Vec<Term>,
    pub written: Order,
    pub output: Vec<usize>,
    /// That of the output. If the graph may fold, it has the aggregate's types and ends with a weight.
    pub schema: SchemaRef,
    pub folding: Option<GraphFolding>,
}

impl JoinGraph {
    /// All columns of these inputs.
    pub fn columns_of<'a>(inputs: impl IntoIterator<Item = (&'a Plan, &'a Node)>) -> Schema {
        let fields = inputs.into_iter().flat_map(|(input, node)| {
            let pad = |field: &Field| {
                field.clone().with_nullable(field.is_nullable() || node.role == Role::Optional)
            };
            input.schema().fields().iter().map(|field| pad(field)).collect::<Vec<_>>()
        });
        Schema::new(fields.collect::<Vec<_>>())
    }

    pub fn columns(&self) -> Schema {
        Self::columns_of(self.inputs.iter().zip(&self.nodes))
    }

    /// The number of an input's first column.
    pub fn first_column(&self, input: usize) -> usize {
        self.inputs[..input].iter().map(|input| input.schema().fields().len()).sum()
    }

    /// For each column, its input and its place there.
    pub fn sources(&self) -> Vec<(usize, usize)> {
        let columns =
            |(input, plan): (usize, &Plan)| (0..plan.schema().fields().len()).map(move |at| (input, at));
        self.inputs.iter().enumerate().flat_map(columns).collect()
    }

    /// An expression of one input's columns, in terms of that input.
    pub fn lower(&self, expr: &PhysicalExprRef, input: usize) -> Result<PhysicalExprRef> {
        let first = self.first_column(input);
        replace_columns(expr, |old| Ok(Arc::new(Column::new(old.name(), old.index() - first))))
    }

    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        let members = self.classes.iter().flat_map(|class| &class.members);
        members.chain(self.terms.iter().map(|term| &term.test))
    }

    /// The columns of one input that some condition tests, ascending.
    pub fn tested(&self, input: usize) -> Vec<usize> {
        let sources = self.sources();
        let columns = self.operands().flat_map(|operand| collect_columns(&operand.expr));
        let own = columns.map(|column| sources[column.index()]).filter(|(owner, _)| *owner == input);
        own.map(|(_, at)| at).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The inputs to which an attached one can be joined once they all are.
    pub fn anchor(&self, input: usize) -> InputSet {
        let keys =
            self.classes.iter().filter(|class| class.owner == Some(input)).map(|class| &class.members[0]);
        let terms = self.terms.iter().filter(|term| term.owner == Some(input)).map(|term| &term.test);
        let needed: InputSet = keys.chain(terms).map(|operand| operand.needs).collect();
        needed.without(input)
    }

    /// Replaces an input by one that has each tested column at `tested(column)`, and the column behind
    /// each of the graph's outputs at `given(output)`.
    pub fn replace_input(
        &mut self,
        input: usize,
        plan: Plan,
        tested: impl Fn(usize) -> usize,
        given: impl Fn(usize) -> usize,
    ) -> Result<()> {
        let own = self.first_column(input)..self.first_column(input + 1);
        self.inputs[input] = plan;
        let (columns, end) = (self.columns(), self.first_column(input + 1));
        let moved = |old: usize, place: &dyn Fn() -> usize| match own.contains(&old) {
            true => own.start + place(),
            false if old < own.start => old,
            false => old - own.end + end,
        };
        let members = self.classes.iter_mut().flat_map(|class| &mut class.members);
        for operand in members.chain(self.terms.iter_mut().map(|term| &mut term.test)) {
            operand.expr = replace_columns(&operand.expr, |old| {
                Ok(column(&columns, moved(old.index(), &|| tested(old.index() - own.start))))
            })?;
        }
        for (output, column) in self.output.iter_mut().enumerate() {
            *column = moved(*column, &|| given(output));
        }
        Ok(())
    }

    /// The column whose values an output has, if a filter on that output may go there.
    pub fn source_of(&self, output: usize) -> Option<usize> {
        let is_plain =
            self.folding.as_ref().is_none_or(|folding| folding.merges.get(output) == Some(&Merge::Needed));
        is_plain.then(|| self.output[output])
    }

    /// The columns that hold the very same value as this one in every row of the output.
    pub fn twins(&self, column: usize) -> Vec<usize> {
        let as_column = |member: &Operand| member.expr.downcast_ref::<Column>().map(Column::index);
        let columns = self.columns();
        let is_identity = |class: &&Class| class.owner.is_none() && class.is_identity(&columns);
        let classes = self
            .classes
            .iter()
            .filter(|class| class.members.iter().any(|own| as_column(own) == Some(column)));
        classes.filter(is_identity).flat_map(|class| class.members.iter().filter_map(as_column)).collect()
    }
}

impl Class {
    /// Whether this is a plain `=` of operands that are each of one input, can't fail, and hold the very
    /// same value if they are equal. Only such equalities are chained.
    pub(super) fn is_identity(&self, columns: &Schema) -> bool {
        let types: Option<Vec<_>> =
            self.members.iter().map(|member| member.expr.data_type(columns).ok()).collect();
        self.nulls == Nulls::Unequal
            && self.members.iter().all(|member| !member.can_fail && member.needs.only().is_some())
            && types.is_some_and(|types| {
                types.iter().all(|own| *own == types[0] && !own.is_floating() && !own.is_nested())
            })
    }

    pub(super) fn inputs(&self) -> InputSet {
        self.members.iter().map(|member| member.needs).collect()
    }

    /// The member that stands for all that these inputs have.
    pub(super) fn member_within(&self, inputs: InputSet) -> Option<&Operand> {
        self.members.iter().find(|member| member.needs.is_within(inputs))
    }
}
