//! The report of one join, for people.

use std::io::{self, Write};
use std::time::Duration;

use datafusion::common::human_readable_size;
use datafusion_skewjoin::{InputReport, JoinReport, Side};

use crate::charts::{bar, clip, percent};

/// With more partitions, only the fullest are drawn.
const MAX_BARS: usize = 32;

/// The tables of both sides, in the order in which `sql` first names them.
fn tables(join: &JoinReport, sql: &str) -> String {
    let sql = sql.to_lowercase();
    let words: Vec<&str> =
        sql.split(|c: char| !c.is_alphanumeric() && c != '_').skip_while(|word| *word != "from").collect();
    let place =
        |table: &String| words.iter().position(|word| *word == table.to_lowercase()).unwrap_or(usize::MAX);
    let mut sides = Side::BOTH.map(|side| join.inputs[side].tables.clone());
    sides.iter_mut().for_each(|tables| tables.sort_by_key(place));
    sides.sort_by_key(|tables| tables.first().map_or(usize::MAX, place));
    let [first, second] =
        sides.map(|tables| if tables.is_empty() { "rows in memory".to_owned() } else { tables.join(" + ") });
    format!("{first} with {second}")
}

/// `work` is the processor time of the whole query.
pub fn join(join: &JoinReport, sql: &str, work: Duration, out: &mut impl Write) -> io::Result<()> {
    let built = |side: Option<Side>| side.map_or(String::new(), |side| format!(", building the {side} side"));
    let terms: Vec<&str> = join.on.iter().chain(&join.filter).map(String::as_str).collect();
    let on = if terms.is_empty() { String::new() } else { format!(" on {}", terms.join(" AND ")) };
    writeln!(out, "{}, {}{on}", tables(join, sql), join.join_type)?;
    if let Some(order) = &join.order {
        let written = if order.is_as_written { "as written" } else { "reordered" };
        writeln!(
            out,
            "  order     step {} of {}, {written}: {}\n            {}",
            order.step, order.steps, order.order, order.reason
        )?;
    }
    writeln!(out, "  planned   {}{}", join.planned, built(join.planned_build))?;
    let Some(strategy) = join.strategy else {
        return writeln!(out, "  ran       never: its rows weren't asked for\n");
    };
    let share = join.compute_ms / (work.as_secs_f64() * 1000.0).max(join.compute_ms).max(f64::MIN_POSITIVE);
    writeln!(out, "  time      {:.1} ms, {} of the query's work", join.compute_ms, percent(share))?;
    writeln!(out, "  ran       {strategy}{}: {}", built(join.build), join.reason)?;
    for side in Side::BOTH {
        describe_input(side, &join.inputs[side], out)?;
    }
    let fan_out = join.fan_out().map_or(String::new(), |fan_out| format!(", fan-out {fan_out:.2}"));
    writeln!(out, "  output    {} rows{fan_out}", join.output_rows.unwrap_or(0))?;
    if join.filter.is_some() {
        writeln!(
            out,
            "  tested    {} pairs{}",
            join.pairs_tested,
            if join.searched { ", after a search" } else { "" }
        )?;
    }
    join.folded
        .iter()
        .try_for_each(|rows| writeln!(out, "  folded    {} rows to {}", rows.rows_before, rows.rows_after))?;
    join.unfolded.iter().try_for_each(|why| writeln!(out, "  folded    nothing: {why}"))?;
    writeln!(out, "  spilled   {}", human_readable_size(join.spilled_bytes))?;
    if let Some(salting) = &join.salting {
        let nulls = if salting.spreads_nulls { ", NULL keys spread" } else { "" };
        writeln!(
            out,
            "  salted    {} keys, {} rows copied{nulls}",
            salting.salted_keys, salting.copied_rows
        )?;
        salting.unsplit.iter().try_for_each(|why| writeln!(out, "            not split: {why}"))?;
    }
    let tasks = join
        .tasks
        .iter()
        .map(|task| (task.input.rows, format!(" ({})", human_readable_size(task.input.bytes))));
    chart("task", tasks.collect(), out)?;
    chart(
        "partition",
        join.partitions.iter().map(|partition| (partition.input_rows, String::new())).collect(),
        out,
    )?;
    join.warnings().iter().try_for_each(|warning| writeln!(out, "  warning: {warning}"))?;
    writeln!(out)
}

fn describe_input(side: Side, input: &InputReport, out: &mut impl Write) -> io::Result<()> {
    let mut facts = vec![
        input.size.map_or("size unknown".to_owned(), |size| size.to_string()),
        input.estimate.map_or("no estimate".to_owned(), |size| format!("estimated {size}")),
    ];
    facts.extend(input.null_share.map(|share| format!("{} NULL keys", percent(share))));
    facts.extend(input.unmatched_share.map(|share| format!("{} unmatched", percent(share))));
    let tables =
        if input.tables.is_empty() { String::new() } else { format!("{}: ", input.tables.join(" + ")) };
    writeln!(out, "  {side:9} {tables}{}", facts.join(", "))?;
    if let Some(pruned) = input.pruned {
        writeln!(
            out,
            "            pruned: {} of {} files, {} of {} row groups in the rest",
            pruned.files, pruned.all_files, pruned.row_groups, pruned.all_row_groups
        )?;
    }
    // In a table of unique keys, none is hot.
    let rows = input.size.map_or(0, |size| size.rows) as f64;
    let hot = input
        .hot_keys
        .iter()
        .filter_map(|key| Some((key, key.share.filter(|share| *share >= 0.005 && share * rows > 1.5)?)));
    let hot: Vec<String> =
        hot.map(|(key, share)| format!("{} ({})", clip(&key.key, 40), percent(share))).collect();
    if hot.is_empty() { Ok(()) } else { writeln!(out, "            hot keys: {}", hot.join(", ")) }
}

/// A bar for the rows of each partition or task, with a note after each.
fn chart(unit: &str, parts: Vec<(usize, String)>, out: &mut impl Write) -> io::Result<()> {
    let mut parts: Vec<_> = parts.into_iter().enumerate().collect();
    parts.sort_by_key(|(_, (rows, _))| std::cmp::Reverse(*rows));
    let rows = |rank: usize| parts[rank].1.0;
    let Some(last) = parts.len().checked_sub(1) else { return Ok(()) };
    let most = rows(0);
    writeln!(out, "  input rows per {unit}: least {}, median {}, most {most}", rows(last), rows(last / 2))?;
    parts.truncate(MAX_BARS);
    parts.sort();
    for (number, (rows, note)) in &parts {
        writeln!(out, "  {number:>6}  {} {rows}{note}", bar(*rows as f64, most as f64))?;
    }
    if last >= MAX_BARS { writeln!(out, "          and {} with fewer", last + 1 - MAX_BARS) } else { Ok(()) }
}
