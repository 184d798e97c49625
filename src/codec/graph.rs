//! Serialising a graph of joins.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExprRef;
use serde::{Deserialize, Serialize};

use crate::graph::{Class, GraphFolding, InputSet, JoinGraph, Node, Operand, Order, Term};
use crate::join::{Algorithm, Nulls, Plan, Planning};
use crate::operators::Graph;

/// What an operand needs, and whether it can fail.
type OperandNode = (InputSet, bool);

/// A graph without its inputs, expressions and schema.
#[derive(Serialize, Deserialize)]
pub(super) struct GraphNode {
    nodes: Vec<Node>,
    classes: Vec<(Vec<OperandNode>, Nulls, Option<usize>, usize)>,
    terms: Vec<(OperandNode, Option<usize>, usize)>,
    written: Order,
    output: Vec<usize>,
    folding: Option<GraphFolding>,
    planning: Planning,
    otherwise: Algorithm,
}

impl GraphNode {
    pub fn encode(graph: &Graph) -> (Self, Vec<PhysicalExprRef>) {
        let JoinGraph { nodes, classes, terms, written, output, folding, .. } =
            JoinGraph::clone(&graph.definition);
        let bare = |operand: &Operand| (operand.needs, operand.can_fail);
        let node = Self {
            classes: classes
                .iter()
                .map(|own| (own.members.iter().map(bare).collect(), own.nulls, own.owner, own.origin))
                .collect(),
            terms: terms.iter().map(|term| (bare(&term.test), term.owner, term.origin)).collect(),
            planning: Planning::clone(&graph.planning),
            otherwise: graph.otherwise,
            nodes,
            written,
            output,
            folding,
        };
        (node, graph.definition.operands().map(|operand| Arc::clone(&operand.expr)).collect())
    }

    /// `next_expr` decodes the next expression for a schema.
    pub fn decode(
        self,
        inputs: Vec<Plan>,
        schema: SchemaRef,
        mut next_expr: impl FnMut(&Schema) -> Result<PhysicalExprRef>,
    ) -> Result<Plan> {
        let Self { nodes, written, output, folding, .. } = self;
        let columns = JoinGraph::columns_of(inputs.iter().zip(&nodes));
        let mut operand = |(needs, can_fail): OperandNode| {
            next_expr(&columns).map(|expr| Operand { expr, needs, can_fail })
        };
        let (mut classes, mut terms) = (Vec::new(), Vec::new());
        for (members, nulls, owner, origin) in self.classes {
            classes.push(Class {
                members: members.into_iter().map(&mut operand).collect::<Result<_>>()?,
                nulls,
                owner,
                origin,
            });
        }
        for (test, owner, origin) in self.terms {
            terms.push(Term { test: operand(test)?, owner, origin });
        }
        let definition = JoinGraph { inputs, nodes, classes, terms, written, output, schema, folding };
        Ok(Graph { may_run_apart: true, ..Graph::new(definition, Arc::new(self.planning), self.otherwise) }
            .into_plan())
    }
}
