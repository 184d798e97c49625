//! A join's line in `EXPLAIN`, and its box in the tree format.

use std::fmt;

use datafusion::common::NullEquality;
use datafusion::physical_expr_common::physical_expr::fmt_sql;
use datafusion::physical_plan::{DisplayFormatType, ExecutionPlan};

use super::exec::Join;
use crate::report::JoinReport;
use crate::side::Side;

pub(super) fn fmt(
    join: &Join,
    report: &JoinReport,
    format: DisplayFormatType,
    f: &mut fmt::Formatter,
) -> fmt::Result {
    let tree = format == DisplayFormatType::TreeRender;
    let mut fields = definition(join, report, tree);
    fields.extend(outcome(report));
    if tree {
        return fields.iter().try_for_each(|(name, value)| writeln!(f, "{name}={value}"));
    }
    let fields: Vec<String> = fields.iter().map(|(name, value)| format!("{name}={value}")).collect();
    write!(f, "{}: {}", report.operator, fields.join(", "))
}

fn definition(join: &Join, report: &JoinReport, tree: bool) -> Vec<(&'static str, String)> {
    let (definition, policy) = (&join.definition, &join.policy);
    let list = |items: Vec<String>| format!("[{}]", items.join(", "));
    let mut fields = vec![("join_type", report.join_type.clone())];
    if tree {
        fields.push(("on", report.on.join(", ")));
        fields.extend(
            definition.filter().map(|filter| ("filter", fmt_sql(filter.expression().as_ref()).to_string())),
        );
    } else {
        fields.push((
            "on",
            list(definition.on().iter().map(|(left, right)| format!("({left}, {right})")).collect()),
        ));
        fields.extend(definition.filter().map(|filter| ("filter", filter.expression().to_string())));
        let name = |index: &usize| format!("{}@{index}", definition.join_schema().field(*index).name());
        fields.extend(
            definition
                .projection
                .as_ref()
                .map(|columns| ("projection", list(columns.iter().map(name).collect()))),
        );
    }
    let flags = [
        ("null_safe", definition.null_equality() == NullEquality::NullEqualsNull),
        ("null_aware", definition.null_aware),
    ];
    fields.extend(flags.into_iter().filter(|(_, set)| *set).map(|(name, _)| (name, "true".to_owned())));
    fields.extend(definition.fetch().map(|fetch| ("fetch", fetch.to_string())));
    let side = report.planned_build.map_or(String::new(), |side| format!("({side})"));
    fields.push(("planned", format!("{}{side}", report.planned)));
    fields.extend(policy.hint.clone().map(|hint| ("hint", hint)));
    fields.push(("left_estimate", policy.estimates.left.to_string()));
    fields.push(("right_estimate", policy.estimates.right.to_string()));
    fields
}

fn outcome(report: &JoinReport) -> Vec<(&'static str, String)> {
    let mut fields = Vec::new();
    fields.extend(report.strategy.map(|strategy| ("strategy", strategy.to_string())));
    fields.extend(report.build.map(|side| ("build", side.to_string())));
    for (name, side) in [("left_seen", Side::Left), ("right_seen", Side::Right)] {
        fields.extend(report.inputs[side].size.map(|size| (name, size.to_string())));
    }
    fields.extend(report.strategy.map(|_| ("reason", format!("\"{}\"", report.reason))));
    if let Some(salting) = &report.salting {
        fields.push(("salted_keys", salting.salted_keys.to_string()));
        if !salting.hottest.is_empty() {
            let keys: Vec<String> = salting.hottest.iter().map(ToString::to_string).collect();
            fields.push(("hot_keys", format!("[{}]", keys.join(", "))));
        }
        fields.extend(salting.spreads_nulls.then(|| ("nulls_spread", "true".to_owned())));
        fields.extend(salting.unsplit.as_ref().map(|why| ("unsplit", format!("\"{why}\""))));
        if report.strategy.is_some() {
            fields.push(("copied_rows", salting.copied_rows.to_string()));
            fields.extend(report.balance().map(|balance| ("balance", format!("{balance:.2}"))));
            fields.extend(report.output_balance().map(|balance| ("output_balance", format!("{balance:.2}"))));
        }
    }
    fields
}
