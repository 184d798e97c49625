//! From a tree of joins, with the filters and projections between them, to a graph.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExprRef, split_conjunction};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;

use super::definition::{Class, JoinGraph, Node, Operand, Role, Term};
use super::order::{InputSet, Order};
use crate::join::{Estimate, JoinDefinition, Plan, can_fail, can_move, column, replace_columns, table_rows};
use crate::side::{PerSide, Side};

/// A join that its planner allows to move, with the expected size of each input.
pub(crate) type Movable = (JoinDefinition, PerSide<Estimate>);

/// The graph of the joins from `root` down, and each column of `root` in terms of the graph's output.
/// `None` unless there are three inputs, and an inner join among them.
pub(crate) fn flatten(
    root: &Plan,
    movable: &dyn Fn(&Plan) -> Result<Option<Movable>>,
) -> Result<Option<(JoinGraph, Vec<PhysicalExprRef>)>> {
    let (inputs, nodes, owners, classes, terms) = Default::default();
    let columns = Schema::empty();
    let mut flat =
        Flattener { movable, inputs, nodes, columns, owners, classes, terms, joins: 0, origins: 0 };
    let Some(join) = flat.as_join(root)? else { return Ok(None) };
    let Tree { order: written, columns: exprs } = flat.join(join)?;
    let Flattener { inputs, nodes, columns, classes, terms, .. } = flat;
    if inputs.len() < 3 || nodes.iter().filter(|node| node.role == Role::Inner).count() < 2 {
        return Ok(None);
    }
    let mut output = Vec::new();
    let place = |expr: &PhysicalExprRef| {
        replace_columns(expr, |old| {
            let at = output.iter().position(|own| *own == old.index()).unwrap_or(output.len());
            output.extend((at == output.len()).then_some(old.index()));
            Ok(Arc::new(Column::new(old.name(), at)))
        })
    };
    let exprs = exprs.iter().map(place).collect::<Result<_>>()?;
    let schema = Arc::new(columns.project(&output)?.with_metadata(root.schema().metadata().clone()));
    Ok(Some((JoinGraph { inputs, nodes, classes, terms, written, output, schema, folding: None }, exprs)))
}

/// A part of the written plan.
struct Tree {
    order: Order,
    /// Its output, in terms of the graph's columns.
    columns: Vec<PhysicalExprRef>,
}

impl Tree {
    fn lift(&self, expr: &PhysicalExprRef) -> Result<PhysicalExprRef> {
        replace_columns(expr, |column| Ok(Arc::clone(&self.columns[column.index()])))
    }
}

/// A join that can be part of a graph.
struct Joining {
    movable: Movable,
    /// The side that the other is attached to.
    first: Side,
    /// That of the other side.
    role: Role,
}

struct Flattener<'a> {
    movable: &'a dyn Fn(&Plan) -> Result<Option<Movable>>,
    inputs: Vec<Plan>,
    nodes: Vec<Node>,
    columns: Schema,
    /// The input of each column.
    owners: Vec<usize>,
    classes: Vec<Class>,
    terms: Vec<Term>,
    joins: usize,
    origins: usize,
}

impl Flattener<'_> {
    fn as_join(&self, plan: &Plan) -> Result<Option<Joining>> {
        let Some(movable) = (self.movable)(plan)? else { return Ok(None) };
        let (first, role) = match movable.0.join_type {
            JoinType::Inner => (Side::Left, Role::Inner),
            JoinType::Left => (Side::Left, Role::Optional),
            JoinType::Right => (Side::Right, Role::Optional),
            JoinType::LeftSemi => (Side::Left, Role::Semi),
            JoinType::RightSemi => (Side::Right, Role::Semi),
            JoinType::LeftAnti => (Side::Left, Role::Anti),
            JoinType::RightAnti => (Side::Right, Role::Anti),
            JoinType::Full | JoinType::LeftMark | JoinType::RightMark => return Ok(None),
        };
        let JoinDefinition { condition, fetch, .. } = &movable.0;
        let fits = self.joins + 1 < InputSet::MAX_INPUTS;
        let moves = fetch.is_none() && !condition.is_null_aware() && condition.exprs().iter().all(can_move);
        Ok((fits && moves).then_some(Joining { movable, first, role }))
    }

    /// `None` unless `plan` is a join that can move, or stands on one and can move with it.
    fn through(&mut self, plan: &Plan) -> Result<Option<Tree>> {
        if let Some(projection) = plan.downcast_ref::<ProjectionExec>()
            && projection.expr().iter().all(|column| can_move(&column.expr))
        {
            let Some(tree) = self.through(projection.input())? else { return Ok(None) };
            let columns =
                projection.expr().iter().map(|column| tree.lift(&column.expr)).collect::<Result<_>>()?;
            return Ok(Some(Tree { columns, ..tree }));
        }
        if let Some(filter) = plan.downcast_ref::<FilterExec>()
            && can_move(filter.predicate())
            && plan.fetch().is_none()
        {
            let Some(mut tree) = self.through(filter.input())? else { return Ok(None) };
            self.add_terms(&tree.lift(filter.predicate())?, tree.order.inputs, None);
            if let Some(kept) = filter.projection() {
                tree.columns = kept.iter().map(|index| Arc::clone(&tree.columns[*index])).collect();
            }
            return Ok(Some(tree));
        }
        self.as_join(plan)?.map(|join| self.join(join)).transpose()
    }

    fn input(&mut self, plan: &Plan, role: Role, estimate: Estimate) -> Tree {
        let (input, first) = (self.inputs.len(), self.owners.len());
        let node = Node { role, estimate, table_rows: table_rows(plan) };
        let own = JoinGraph::columns_of([(plan, &node)]);
        self.columns = Schema::new([&self.columns.fields()[..], &own.fields()[..]].concat());
        self.owners.resize(self.columns.fields().len(), input);
        self.inputs.push(Arc::clone(plan));
        self.nodes.push(node);
        let columns = (first..self.owners.len()).map(|index| column(&self.columns, index)).collect();
        Tree { order: Order::input(input, estimate.size.map_or(0.0, |size| size.rows as f64)), columns }
    }

    fn join(&mut self, Joining { movable: (join, estimates), first, role }: Joining) -> Result<Tree> {
        self.joins += 1;
        let mut visit = |side: Side, role: Role| -> Result<Tree> {
            let tree = if role == Role::Inner { self.through(&join.inputs[side])? } else { None };
            Ok(tree.unwrap_or_else(|| self.input(&join.inputs[side], role, estimates[side])))
        };
        let trees = PerSide::with(first, visit(first, Role::Inner)?, visit(first.other(), role)?);
        let owner = trees[first.other()].order.inputs.only().filter(|_| role != Role::Inner);
        self.origins += 1;
        for key in &join.condition.keys {
            let member = |side: Side| -> Result<Operand> {
                Ok(self.operand(trees[side].lift(&key.exprs[side])?, trees[side].order.inputs))
            };
            let members = vec![member(first)?, member(first.other())?];
            self.add_class(Class { members, nulls: key.nulls, owner, origin: self.origins });
        }
        let source = |(side, index): (Side, usize)| Arc::clone(&trees[side].columns[index]);
        if let Some(filter) = &join.condition.filter {
            let tested = filter.column_indices().iter();
            let tested: Vec<_> =
                tested.filter_map(|own| Some(source((Side::of(own.side)?, own.index)))).collect();
            let filter =
                replace_columns(filter.expression(), |column| Ok(Arc::clone(&tested[column.index()])))?;
            self.add_terms(&filter, trees.left.order.inputs | trees.right.order.inputs, owner);
        }
        let columns = join.columns().into_iter().flatten().map(source).collect();
        let (first, second) = trees.split(first);
        let rows = first.order.rows.max(second.order.rows);
        Ok(Tree { order: Order::join(first.order, second.order, rows), columns })
    }

    /// For an expression that the query evaluates on the join of the `written` inputs.
    fn operand(&self, expr: PhysicalExprRef, written: InputSet) -> Operand {
        let (columns, can_fail) = (collect_columns(&expr), can_fail(&expr, &self.columns));
        let own = columns.iter().map(|column| InputSet::of(self.owners[column.index()]));
        Operand {
            needs: if can_fail || columns.is_empty() { written } else { own.collect() },
            expr,
            can_fail,
        }
    }

    fn add_terms(&mut self, predicate: &PhysicalExprRef, written: InputSet, owner: Option<usize>) {
        self.origins += 1;
        for term in split_conjunction(predicate) {
            self.terms.push(Term {
                test: self.operand(Arc::clone(term), written),
                owner,
                origin: self.origins,
            });
        }
    }

    /// Chains the equality to those that share an operand with it, unless an input would have two.
    fn add_class(&mut self, mut class: Class) {
        let chains = |class: &Class, columns: &Schema| class.owner.is_none() && class.is_identity(columns);
        while chains(&class, &self.columns) {
            let shared = |other: &Class| -> InputSet {
                let is_shared = |member: &&Operand| other.members.iter().any(|own| own.expr.eq(&member.expr));
                class.members.iter().filter(is_shared).map(|member| member.needs).collect()
            };
            let can_merge = |other: &Class| {
                let common = class.inputs() & other.inputs();
                common != InputSet::default() && shared(other) == common && chains(other, &self.columns)
            };
            let Some(at) = self.classes.iter().position(can_merge) else { break };
            let mut merged = self.classes.remove(at);
            let known = merged.inputs();
            merged.members.extend(class.members.into_iter().filter(|member| !member.needs.meets(known)));
            class = merged;
        }
        self.classes.push(class);
    }
}
