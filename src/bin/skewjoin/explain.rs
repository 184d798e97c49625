//! `skewjoin explain`: the report of each join, for people.

use std::io::{self, Write};
use std::process::ExitCode;

use datafusion::common::{Result, exec_err, human_readable_size};
use datafusion_skewjoin::{InputReport, JoinReport, Side, SkewJoinContext, diagnose};

use crate::args::{Explain, Format, Session};
use crate::charts::{bar, clip, percent};
use crate::engine::{Engine, Flavor};
use crate::script;

/// With more partitions, only the fullest are drawn.
const MAX_BARS: usize = 32;

pub async fn run(session: &Session, mut args: Explain) -> Result<ExitCode> {
    let engine = Engine::open(session, Flavor::SkewJoin).await?;
    args.input.commands.extend(args.sql);
    let statements = script::statements(&args.input, &engine)?;
    if !statements.iter().any(script::Statement::is_query) {
        return exec_err!("there is no query to explain: give one with -c or -f");
    }
    for statement in statements {
        if !statement.is_query() {
            engine.set_up(&statement).await.map_err(|error| statement.locate(error))?;
            continue;
        }
        let joins = async { diagnose(engine.ctx.sql_with_hints(&statement.sql).await?).await };
        let joins = joins.await.map_err(|error| statement.locate(error))?;
        let mut out = io::stdout().lock();
        if args.format == Format::Json {
            writeln!(out, "{}", serde_json::json!({ "query": statement.name, "joins": joins }))?;
            continue;
        }
        if joins.is_empty() {
            writeln!(out, "{} has no joins.", statement.name)?;
        }
        for (join, number) in joins.iter().zip(1..) {
            write!(out, "{}, join {number} of {}: ", statement.name, joins.len())?;
            describe(join, &mut out)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn describe(join: &JoinReport, out: &mut impl Write) -> io::Result<()> {
    let built = |side: Option<Side>| side.map_or(String::new(), |side| format!(", building the {side} side"));
    let on = if join.on.is_empty() { String::new() } else { format!(" on {}", join.on.join(" AND ")) };
    writeln!(out, "{}{on}", join.join_type)?;
    writeln!(out, "  planned   {}{}", join.planned, built(join.planned_build))?;
    let Some(strategy) = join.strategy else {
        return writeln!(out, "  ran       never: its rows weren't needed\n");
    };
    writeln!(out, "  ran       {strategy}{}: {}", built(join.build), join.reason)?;
    for side in Side::BOTH {
        describe_input(side, &join.inputs[side], out)?;
    }
    let fan_out = join.fan_out().map_or(String::new(), |fan_out| format!(", fan-out {fan_out:.2}"));
    writeln!(out, "  output    {} rows{fan_out}", join.output_rows.unwrap_or(0))?;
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
    writeln!(out, "  {side:9} {}", facts.join(", "))?;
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
