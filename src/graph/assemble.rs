//! From a graph and an order back to a tree of joins.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExprRef, conjunction};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::utils::ColumnIndex;

use super::definition::{JoinGraph, Operand, Role, Term};
use super::order::{InputSet, Order};
use crate::fold::{Folding, Merge, Output};
use crate::join::{Condition, JoinDefinition, Key, Nulls, Plan, column, project, replace_columns};
use crate::side::{PerSide, Side};

/// One join of the tree.
pub(crate) struct Step<'a> {
    pub definition: JoinDefinition,
    pub folding: Option<Folding>,
    pub order: &'a Order,
    pub parts: PerSide<&'a Order>,
}

/// A column of some join's output.
#[derive(Clone, Copy, PartialEq)]
enum Slot {
    /// A column of the graph, as it is.
    Plain(usize),
    /// An output of the graph, which may be merged over folded rows.
    Merged(usize),
}

struct Subtree {
    plan: Plan,
    /// Each with its place in the plan's output.
    slots: Vec<(Slot, usize)>,
    is_weighted: bool,
}

impl Subtree {
    fn place(&self, slot: Slot) -> Option<usize> {
        self.slots.iter().find(|(own, _)| *own == slot).map(|(_, at)| *at)
    }

    fn lower(&self, expr: &PhysicalExprRef) -> Result<PhysicalExprRef> {
        replace_columns(expr, |old| {
            Ok(Arc::new(Column::new(old.name(), self.place(Slot::Plain(old.index())).ok_or_else(lost)?)))
        })
    }
}

fn lost() -> DataFusionError {
    internal_datafusion_err!("a reordered join lost a column that is still needed")
}

/// What is applied where two parts meet.
#[derive(Default)]
struct Due {
    keys: Vec<(PerSide<PhysicalExprRef>, Nulls)>,
    /// The first holds the terms of the join itself, and each further one those of a filter above it.
    stages: Vec<Vec<PhysicalExprRef>>,
}

pub(crate) struct Assembly<'a> {
    graph: &'a JoinGraph,
    sources: Vec<(usize, usize)>,
    columns: Schema,
}

impl<'a> Assembly<'a> {
    pub fn new(graph: &'a JoinGraph) -> Self {
        Self { graph, sources: graph.sources(), columns: graph.columns() }
    }

    /// A plan with the graph's output, in which `inputs` stand for its inputs. `operator` makes each
    /// join, from the bottom up.
    pub fn plan(
        &self,
        order: &Order,
        inputs: &[Plan],
        operator: &mut dyn FnMut(Step) -> Result<Plan>,
    ) -> Result<Plan> {
        let root = self.subtree(order, inputs, operator)?;
        let schema = root.plan.schema();
        let outputs =
            (0..self.graph.output.len()).map(|output| root.place(self.slot(output)).ok_or_else(lost));
        let outputs = outputs.chain(root.is_weighted.then(|| Ok(schema.fields().len() - 1)));
        let columns = outputs
            .zip(self.graph.schema.fields())
            .map(|(at, field)| Ok((column(&schema, at?), field.name().clone())));
        project(Arc::clone(&root.plan), columns.collect::<Result<_>>()?)
    }

    fn merge(&self, output: usize) -> Merge {
        self.graph.folding.as_ref().map_or(Merge::Needed, |folding| folding.merges[output])
    }

    fn slot(&self, output: usize) -> Slot {
        if self.merge(output) == Merge::Needed {
            Slot::Plain(self.graph.output[output])
        } else {
            Slot::Merged(output)
        }
    }

    /// The graph's outputs that come from these inputs.
    fn outputs(&self, inputs: InputSet) -> impl Iterator<Item = usize> {
        (0..self.graph.output.len())
            .filter(move |output| inputs.has(self.sources[self.graph.output[*output]].0))
    }

    fn subtree(
        &self,
        order: &Order,
        inputs: &[Plan],
        operator: &mut dyn FnMut(Step) -> Result<Plan>,
    ) -> Result<Subtree> {
        let Some([first, second]) = order.parts.as_deref() else {
            return Ok(self.input(order.inputs.only().ok_or_else(lost)?, inputs));
        };
        let parts = PerSide::new(first, second);
        let trees = PerSide::try_from_fn(|side| self.subtree(parts[side], inputs, operator))?;
        let role = second.inputs.only().map_or(Role::Inner, |input| self.graph.nodes[input].role);
        let mut due = self.due(parts.map(|part| part.inputs), role);
        let terms = due.stages.remove(0);

        let plans = PerSide::from_fn(|side| Arc::clone(&trees[side].plan));
        let mut definition =
            JoinDefinition::new(plans, role.join_type(), condition(&trees, due.keys, terms)?);
        let slots = self.still_needed(order.inputs, due.stages.iter().flatten());
        let source =
            |slot: &Slot| Side::BOTH.into_iter().find_map(|side| Some((side, trees[side].place(*slot)?)));
        let sources =
            slots.iter().map(|slot| source(slot).map(Some).ok_or_else(lost)).collect::<Result<Vec<_>>>()?;
        definition.select(&sources);
        let folding = self.graph.folding.as_ref().map(|_| self.folding(&slots, sources, &trees));
        folding.as_ref().map(|folding| folding.narrow(&mut definition));

        let is_weighted = folding.is_some();
        let plan = operator(Step { definition, folding, order, parts })?;
        let mut tree = Subtree { plan, slots: slots.into_iter().zip(0..).collect(), is_weighted };
        for terms in due.stages.into_iter().filter(|terms| !terms.is_empty()) {
            tree.plan = Arc::new(FilterExec::try_new(tree.lower(&conjunction(terms))?, tree.plan)?);
        }
        Ok(tree)
    }

    fn input(&self, input: usize, inputs: &[Plan]) -> Subtree {
        let own = self.sources.iter().enumerate().filter(|(_, (owner, _))| *owner == input);
        let merged = self
            .outputs(InputSet::of(input))
            .map(|output| (Slot::Merged(output), self.sources[self.graph.output[output]].1));
        Subtree {
            plan: Arc::clone(&inputs[input]),
            slots: own.map(|(column, (_, at))| (Slot::Plain(column), *at)).chain(merged).collect(),
            is_weighted: self.graph.folding.as_ref().is_some_and(|folding| folding.weighted.has(input)),
        }
    }

    fn due(&self, parts: PerSide<InputSet>, role: Role) -> Due {
        let (both, owner) = (parts.left | parts.right, parts.right.only().filter(|_| role != Role::Inner));
        let mut due = Due::default();
        let mut terms = Vec::new();
        for class in self.graph.classes.iter().filter(|class| class.owner.is_none() || class.owner == owner) {
            let members = parts.map(|inputs| class.member_within(inputs));
            let is_new = |inputs: InputSet| {
                inputs.is_within(both) && !inputs.is_within(parts.left) && !inputs.is_within(parts.right)
            };
            let [a, b] = match members.left.zip(members.right) {
                Some((left, right)) if class.owner == owner => {
                    due.keys.push((
                        PerSide::new(left, right).map(|member| Arc::clone(&member.expr)),
                        class.nulls,
                    ));
                    continue;
                }
                Some((left, right)) => [left, right],
                None if is_new(class.inputs()) => [&class.members[0], &class.members[1]],
                None => continue,
            };
            let expr = class.nulls.compare(Arc::clone(&a.expr), Arc::clone(&b.expr));
            let test = Operand { expr, needs: both, can_fail: a.can_fail || b.can_fail };
            terms.push(Term { test, owner: None, origin: class.origin });
        }
        // Nothing has been applied to a part that is a single input.
        let is_applied = |needs: InputSet| {
            [parts.left, parts.right].iter().any(|part| part.only().is_none() && needs.is_within(*part))
        };
        let general = self.graph.terms.iter().filter(|term| term.owner.is_none());
        let general = general.filter(|term| term.test.needs.is_within(both) && !is_applied(term.test.needs));
        terms.extend(general.cloned());
        due.stages = stages(terms);
        if owner.is_some() {
            let own = self.graph.terms.iter().filter(|term| term.owner == owner);
            due.stages.insert(0, own.map(|term| Arc::clone(&term.test.expr)).collect());
        }
        due
    }

    /// What a join of these inputs must give to the `filters` above it, to later joins and to the output.
    fn still_needed<'e>(
        &self,
        inputs: InputSet,
        filters: impl Iterator<Item = &'e PhysicalExprRef>,
    ) -> Vec<Slot> {
        let is_pending = |owner: Option<usize>, needs: InputSet| {
            owner.map_or(!needs.is_within(inputs), |owner| !inputs.has(owner))
        };
        let mut operands: Vec<&Operand> = Vec::new();
        for class in self.graph.classes.iter().filter(|class| is_pending(class.owner, class.inputs())) {
            operands.extend(class.member_within(inputs));
            operands.extend(class.members.iter().filter(|member| !member.needs.is_within(inputs)));
        }
        let terms = self.graph.terms.iter().filter(|term| is_pending(term.owner, term.test.needs));
        let operands = operands
            .into_iter()
            .chain(terms.map(|term| &term.test))
            .filter(|operand| operand.needs.meets(inputs));
        let tested = operands
            .flat_map(|operand| collect_columns(&operand.expr))
            .chain(filters.flat_map(collect_columns));
        let tested = tested.map(|column| column.index()).filter(|column| inputs.has(self.sources[*column].0));
        let (plain, merged): (Vec<_>, Vec<_>) =
            self.outputs(inputs).partition(|output| self.merge(*output) == Merge::Needed);
        let plain: BTreeSet<usize> =
            tested.chain(plain.into_iter().map(|output| self.graph.output[output])).collect();
        plain.into_iter().map(Slot::Plain).chain(merged.into_iter().map(Slot::Merged)).collect()
    }

    fn folding(
        &self,
        slots: &[Slot],
        sources: Vec<Option<(Side, usize)>>,
        trees: &PerSide<Subtree>,
    ) -> Folding {
        let (fields, outputs): (Vec<Field>, Vec<Output>) = std::iter::zip(slots, sources)
            .map(|(slot, source)| match *slot {
                Slot::Plain(column) => {
                    (self.columns.field(column).clone(), Output { source, merge: Merge::Needed })
                }
                Slot::Merged(output) => {
                    (self.graph.schema.field(output).clone(), Output { source, merge: self.merge(output) })
                }
            })
            .unzip();
        let schema = Arc::new(Schema::new([fields, vec![Folding::weight_field()]].concat()));
        Folding { outputs, weighted: PerSide::from_fn(|side| trees[side].is_weighted), schema }
    }
}

/// Cuts terms into conjunctions to apply one after the other. `AND` evaluates both its operands, so a
/// term that can fail must not share one with a term that the query had applied earlier.
fn stages(mut terms: Vec<Term>) -> Vec<Vec<PhysicalExprRef>> {
    let risky: Vec<usize> = terms.iter().filter(|term| term.test.can_fail).map(|term| term.origin).collect();
    // Conjunctions that can't fail are safe anywhere, and go first.
    let rank = |term: &Term| risky.contains(&term.origin).then_some(term.origin);
    terms.sort_by_key(rank);
    let stages = terms.chunk_by(|a, b| rank(a) == rank(b));
    let mut stages: Vec<Vec<_>> =
        stages.map(|terms| terms.iter().map(|term| Arc::clone(&term.test.expr)).collect()).collect();
    stages.resize(stages.len().max(1), Vec::new());
    stages
}

fn condition(
    trees: &PerSide<Subtree>,
    keys: Vec<(PerSide<PhysicalExprRef>, Nulls)>,
    terms: Vec<PhysicalExprRef>,
) -> Result<Condition> {
    let mut condition = Condition::default();
    for (exprs, nulls) in keys {
        condition
            .keys
            .push(Key { exprs: PerSide::try_from_fn(|side| trees[side].lower(&exprs[side]))?, nulls });
    }
    if terms.is_empty() {
        return Ok(condition);
    }
    let mut columns = Vec::new();
    let filter = replace_columns(&conjunction(terms), |old| {
        let place = |side: Side| {
            Some(ColumnIndex { index: trees[side].place(Slot::Plain(old.index()))?, side: side.into() })
        };
        let source = Side::BOTH.into_iter().find_map(place).ok_or_else(lost)?;
        let at = columns.iter().position(|own| *own == source).unwrap_or(columns.len());
        columns.extend((at == columns.len()).then_some(source));
        Ok(Arc::new(Column::new(old.name(), at)))
    })?;
    condition.set_filter(filter, columns, &PerSide::from_fn(|side| trees[side].plan.schema()));
    Ok(condition)
}
