//! What a graph shows in `EXPLAIN`, and the reports of its joins.

use std::sync::Arc;

use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr_common::physical_expr::fmt_sql;
use datafusion::physical_plan::ExecutionPlan;

use super::exec::JoinGraphExec;
use super::run::{Course, Planned};
use crate::graph::{JoinGraph, Order, Role};
use crate::join::{Nulls, replace_columns, table_names};
use crate::operators::display::{Fields, in_a_line, list, may_fold, outcome};
use crate::report::{JoinReport, OrderReport};
use crate::side::Side;

/// A name for each input: that of its tables, with its number where that alone wouldn't do.
fn names(graph: &JoinGraph) -> Vec<String> {
    let tables: Vec<String> = graph.inputs.iter().map(|input| table_names(input).join("+")).collect();
    let name = |(input, own): (usize, &String)| match tables.iter().filter(|other| *other == own).count() {
        1 if !own.is_empty() => own.clone(),
        _ => format!("{own}#{}", input + 1),
    };
    tables.iter().enumerate().map(name).collect()
}

impl JoinGraphExec {
    /// A report for each of its joins, from the last to the first. Until it has run, they are those of
    /// the order written.
    pub fn reports(&self) -> Vec<JoinReport> {
        let graph = &self.graph.definition;
        let as_written;
        let (order, joins) = match self.course.get() {
            Some(Course::Joined(order, joins)) => (order, joins),
            _ => {
                let sizes: Vec<_> = graph.nodes.iter().map(|node| node.estimate).collect();
                as_written = self
                    .graph
                    .assemble(&graph.written, &graph.inputs, &sizes)
                    .map_or(Vec::new(), |(_, joins)| joins);
                (&graph.written, &as_written)
            }
        };
        let names = names(graph);
        let report = |(number, Planned { join, order: own }): (usize, &Planned)| {
            let mut report = join.report();
            report.operator = self.name().to_owned();
            for (side, part) in Side::BOTH.into_iter().zip(own.parts.iter().flat_map(|parts| parts.iter())) {
                part.inputs.iter().for_each(|input| report.inputs[side].add_tables(&graph.inputs[input]));
            }
            report.order = Some(OrderReport {
                step: number + 1,
                steps: joins.len(),
                order: order.describe(&names),
                is_as_written: order.is_like(&graph.written),
                expected_rows: own.rows as usize,
                reason: reason(own),
            });
            report
        };
        joins.iter().enumerate().rev().map(report).collect()
    }

    pub(super) fn fields(&self, tree: bool) -> Fields {
        let graph = &self.graph.definition;
        let (names, sources) = (names(graph), graph.sources());
        let show = |expr: &PhysicalExprRef| {
            let qualified = |old: &Column| {
                Ok(Arc::new(Column::new(&format!("{}.{}", names[sources[old.index()].0], old.name()), 0))
                    as _)
            };
            fmt_sql(replace_columns(expr, qualified).as_ref().unwrap_or(expr).as_ref()).to_string()
        };
        let conditions = |owner: Option<usize>| -> Vec<String> {
            let classes = graph.classes.iter().filter(|class| class.owner == owner).map(|class| {
                let members: Vec<String> = class.members.iter().map(|member| show(&member.expr)).collect();
                members.join(if class.nulls == Nulls::Equal { " IS NOT DISTINCT FROM " } else { " = " })
            });
            classes
                .chain(
                    graph.terms.iter().filter(|term| term.owner == owner).map(|term| show(&term.test.expr)),
                )
                .collect()
        };
        let input = |(input, name): (usize, &String)| match graph.nodes[input].role {
            Role::Inner => name.clone(),
            role => format!("{name} ({} on {})", role.join_type(), conditions(Some(input)).join(" AND ")),
        };
        let mut fields = vec![
            ("inputs", list(names.iter().enumerate().map(input), tree)),
            ("on", list(conditions(None), tree)),
        ];
        let outputs = graph.schema.fields().iter();
        match &graph.folding {
            _ if tree => {}
            Some(folding) => {
                fields.push(("may_fold", list(may_fold(folding.merges.iter().copied(), &graph.schema), tree)))
            }
            None => fields.push(("projection", list(outputs.map(|field| field.name().clone()), tree))),
        }
        match self.course.get() {
            Some(Course::Void(input)) => fields.push(("reason", format!("\"{} is empty\"", names[*input]))),
            Some(Course::Joined(order, joins)) => {
                let step = |(report, step): (JoinReport, &Planned)| {
                    let mut fields = vec![
                        ("on", list(report.on.clone(), false)),
                        ("why", format!("\"{}\"", reason(&step.order))),
                    ];
                    fields.extend(outcome(&step.join, &report));
                    fields.extend(report.output_rows.map(|rows| ("rows", rows.to_string())));
                    format!("{{{}}}", in_a_line(&fields))
                };
                fields.push(("order", order.describe(&names)));
                fields.push((
                    "joins",
                    list(joins.iter().map(|step| (step.join.report(), step)).map(step), tree),
                ));
            }
            None => {}
        }
        fields
    }
}

/// Why a join has its place: those that shrink come early, and those that expand come late.
fn reason(join: &Order) -> String {
    let Some([left, right]) = join.parts.as_deref() else { return String::new() };
    let (larger, rows) = (left.rows.max(right.rows).max(1.0), join.rows);
    match rows / larger {
        growth if growth < 0.8 => format!("expected to shrink {larger:.0} rows to {rows:.0}"),
        growth if growth < 1.25 => format!("expected to keep to about {larger:.0} rows"),
        _ => format!("expected to expand {larger:.0} rows to {rows:.0}, and no other order costs less"),
    }
}
