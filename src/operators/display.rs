//! A join's line in `EXPLAIN`, and its box in the tree format.

use std::fmt;

use arrow::datatypes::{FieldRef, Schema};
use datafusion::physical_expr::{PhysicalExprRef, conjunction_opt};
use datafusion::physical_expr_common::physical_expr::fmt_sql;
use datafusion::physical_plan::DisplayFormatType;

use super::join::Join;
use crate::fold::Merge;
use crate::join::{Key, Nulls, Parts, column};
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
    fields.extend(outcome(join, report));
    write(&report.operator, &fields, format, f)
}

/// Names and values.
pub(super) type Fields = Vec<(&'static str, String)>;

pub(super) fn write(
    operator: &str,
    fields: &Fields,
    format: DisplayFormatType,
    f: &mut fmt::Formatter,
) -> fmt::Result {
    if format == DisplayFormatType::TreeRender {
        return fields.iter().try_for_each(|(name, value)| writeln!(f, "{name}={value}"));
    }
    write!(f, "{operator}: {}", in_a_line(fields))
}

pub(super) fn in_a_line(fields: &Fields) -> String {
    fields.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(", ")
}

pub(super) fn list(items: impl IntoIterator<Item = String>, tree: bool) -> String {
    let items = items.into_iter().collect::<Vec<_>>().join(", ");
    if tree { items } else { format!("[{items}]") }
}

/// The columns of a node that may fold.
pub(super) fn may_fold(merges: impl Iterator<Item = Merge>, schema: &Schema) -> Vec<String> {
    let column = |(merge, field): (Merge, &FieldRef)| match merge {
        Merge::Needed => field.name().clone(),
        merge => format!("{}({})", format!("{merge:?}").to_lowercase(), field.name()),
    };
    merges.zip(schema.fields()).map(column).chain(["weight".to_owned()]).collect()
}

fn definition(join: &Join, report: &JoinReport, tree: bool) -> Fields {
    let (definition, planning) = (&join.definition, &join.planning);
    let (keys, filter) = (&definition.condition.keys, definition.condition.filter.as_ref());
    let show =
        |expr: &PhysicalExprRef| if tree { fmt_sql(expr.as_ref()).to_string() } else { expr.to_string() };
    let list = |items: Vec<String>| list(items, tree);
    let pair = |key: &Key| format!("({}, {})", key.exprs.left, key.exprs.right);
    let mut fields = vec![("join_type", report.join_type.clone())];
    if !keys.is_empty() {
        fields.push(("on", list(if tree { report.on.clone() } else { keys.iter().map(pair).collect() })));
    }
    if let Some(Parts { terms, bounds, branches, rest, .. }) = filter.map(Parts::of) {
        let parts = [
            ("left_terms", terms.left),
            ("right_terms", terms.right),
            ("bounds", bounds.into_iter().map(|bound| bound.term).collect()),
            ("branches", branches.into_iter().map(|branch| branch.term).collect()),
        ];
        let parts = parts.into_iter().filter(|(_, terms)| !terms.is_empty());
        fields.extend(parts.map(|(name, terms)| (name, list(terms.iter().map(show).collect()))));
        fields.extend(conjunction_opt(rest).map(|rest| ("filter", show(&rest))));
    }
    if let Some(folding) = join.folding.as_ref().filter(|_| !tree) {
        fields.push((
            "may_fold",
            list(may_fold(folding.outputs.iter().map(|output| output.merge), &folding.schema)),
        ));
    } else if let Some(columns) = definition.projection.as_ref().filter(|_| !tree) {
        let schema = definition.full_schema();
        fields
            .push(("projection", list(columns.iter().map(|index| show(&column(&schema, *index))).collect())));
    }
    for (name, nulls) in [("null_safe", Nulls::Equal), ("null_aware", Nulls::Unknown)] {
        let such: Vec<String> = keys.iter().filter(|key| key.nulls == nulls).map(pair).collect();
        if !such.is_empty() {
            fields.push((name, if such.len() == keys.len() { "true".to_owned() } else { list(such) }));
        }
    }
    fields.extend(definition.fetch.map(|fetch| ("fetch", fetch.to_string())));
    let side = report.planned_build.map_or(String::new(), |side| format!("({side})"));
    fields.push(("planned", format!("{}{side}", report.planned)));
    fields.extend(join.ordered_side().map(|side| ("keeps_order", side.to_string())));
    fields.extend(planning.hint.as_ref().map(|hint| ("hint", hint.to_string())));
    fields.push(("left_estimate", planning.estimates.left.to_string()));
    fields.push(("right_estimate", planning.estimates.right.to_string()));
    fields
}

pub(super) fn outcome(join: &Join, report: &JoinReport) -> Fields {
    let mut fields = Vec::new();
    fields.extend(report.strategy.map(|strategy| ("strategy", strategy.to_string())));
    fields.extend(report.build.map(|side| ("build", side.to_string())));
    for (name, side) in [("left_seen", Side::Left), ("right_seen", Side::Right)] {
        fields.extend(report.inputs[side].size.map(|size| (name, size.to_string())));
    }
    fields.extend(report.strategy.map(|_| ("reason", format!("\"{}\"", report.reason))));
    fields.extend(
        report.folded.map(|rows| ("folded", format!("{} rows to {}", rows.rows_before, rows.rows_after))),
    );
    fields.extend(report.unfolded.as_ref().map(|why| ("unfolded", format!("\"{why}\""))));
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
    if report.strategy.is_some() && join.definition.condition.filter.is_some() {
        fields.extend(report.searched.then(|| ("searched", "true".to_owned())));
        fields.push(("pairs_tested", report.pairs_tested.to_string()));
    }
    fields
}
