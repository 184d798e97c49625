//! `skewjoin skew`: how a key is distributed, and what joining on it would give.

use std::io::Write;
use std::process::ExitCode;

use arrow::array::AsArray;
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Float64Type};
use arrow::util::display::array_value_to_string;
use datafusion::common::{Column, JoinType, Result, TableReference, plan_err};
use datafusion::functions_aggregate::expr_fn::{count, sum};
use datafusion::prelude::{DataFrame, Expr, SessionContext, cast, col, lit};
use datafusion_skewjoin::{KeyProfile, SkewJoinContext};

use crate::args::{Session, Skew};
use crate::charts::{bar, clip, percent};
use crate::engine::{Engine, Flavor};

pub async fn run(session: &Session, args: Skew) -> Result<ExitCode> {
    let engine = Engine::open(session, Flavor::SkewJoin).await?;
    let (table, partitions) = (args.table.to_lowercase(), args.partitions as usize);
    let columns: Vec<&str> = args.columns.iter().map(String::as_str).collect();
    if let Some((other, others)) = args.join.split_first() {
        let others =
            if others.is_empty() { columns.clone() } else { others.iter().map(String::as_str).collect() };
        return predict(&engine.ctx, [(&table, &columns), (&other.to_lowercase(), &others)], args.top).await;
    }
    let profile = engine.ctx.sample_hot_keys(TableReference::bare(table.as_str()), &columns).await?;

    let mut out = std::io::stdout().lock();
    let method = if profile.is_exact() { "all counted" } else { "shares estimated from a sample" };
    writeln!(out, "{table}({}): {} rows, {method}\n", columns.join(", "), profile.rows())?;
    let keys = profile.heaviest(args.top);
    let shares: Vec<f64> = keys.iter().filter_map(|key| key.share).collect();
    let width = keys.iter().map(|key| key.key.chars().count().min(40)).max().unwrap_or(0);
    for (key, share) in keys.iter().zip(&shares) {
        writeln!(out, "  {:width$}  {} {:>6}", clip(&key.key, 40), bar(*share, shares[0]), percent(*share))?;
    }
    if keys.is_empty() {
        writeln!(out, "  no key stands out")?;
    }
    writeln!(out, "\nNULL keys: {}", percent(profile.null_share()))?;
    writeln!(
        out,
        "On {partitions} partitions, the fullest gets {:.1}x the mean rows.",
        profile.imbalance(partitions)?
    )?;
    match profile.skew_hint(&table, &columns, partitions).filter(|_| !is_even(&profile)) {
        Some(hint) => writeln!(
            out,
            "No hint is needed on one machine: a join shares one table there, and a hint would make it shuffle.\n\
             For a join that must shuffle anyway, as on a cluster, this saves looking for the hot keys:\nHint: {hint}"
        )?,
        None => writeln!(out, "No hint is needed: no key is much heavier than the others.")?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Whether the rows are spread about equally over their keys, however few those are.
fn is_even(profile: &KeyProfile) -> bool {
    let shares: Vec<f64> = profile.heaviest(usize::MAX).iter().filter_map(|key| key.share).collect();
    let counted: f64 = shares.iter().sum();
    shares.len() > 1
        && counted + profile.null_share() > 0.9
        && shares[0] < 1.5 * counted / shares.len() as f64
}

/// Counts the rows of each key on both sides, which tells the size of their join without forming it.
async fn predict(ctx: &SessionContext, sides: [(&str, &[&str]); 2], top: usize) -> Result<ExitCode> {
    let [(left, keys), (right, others)] = sides;
    if keys.len() != others.len() {
        return plan_err!("the key has {} columns in {left}, but {} in {right}", keys.len(), others.len());
    }
    let on = (0..keys.len()).map(|at| col(format!("l{at}")).eq(col(format!("r{at}"))));
    let shown = (0..keys.len()).map(|at| col(format!("l{at}")));
    let pairs = counted(ctx, left, keys, "l").await?.join_on(
        counted(ctx, right, others, "r").await?,
        JoinType::Inner,
        on,
    )?;
    let pairs = pairs
        .select([col("l"), col("r"), (col("l") * col("r")).alias("pairs")].into_iter().chain(shown))?
        .cache()
        .await?;
    let total = pairs.clone().aggregate(vec![], vec![sum(col("pairs"))])?.collect().await?;
    let total = total[0].column(0).as_primitive::<Float64Type>().iter().flatten().next().unwrap_or(0.0);
    let heaviest = pairs.sort(vec![col("pairs").sort(false, false)])?.limit(0, Some(top))?;
    let heaviest = concat_batches(&heaviest.schema().inner().clone(), &heaviest.collect().await?)?;

    let mut out = std::io::stdout().lock();
    writeln!(
        out,
        "{left}({}) joined to {right}({}) gives {total:.0} rows.\n",
        keys.join(", "),
        others.join(", ")
    )?;
    let number = |column: usize, row: usize| heaviest.column(column).as_primitive::<Float64Type>().value(row);
    for row in 0..heaviest.num_rows() {
        let key = heaviest.columns()[3..].iter().map(|column| array_value_to_string(column, row));
        let key = key.collect::<Result<Vec<_>, _>>()?.join(", ").escape_debug().to_string();
        let [ours, theirs, pairs] = [0, 1, 2].map(|column| number(column, row));
        writeln!(
            out,
            "  {} {:>6}  {}: {ours} x {theirs} rows",
            bar(pairs, number(2, 0)),
            percent(pairs / total),
            clip(&key, 40)
        )?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Each key as the columns `{name}0`, `{name}1` and so on, with its rows as `{name}`.
async fn counted(ctx: &SessionContext, table: &str, columns: &[&str], name: &str) -> Result<DataFrame> {
    let keys = columns
        .iter()
        .zip(0..)
        .map(|(column, at)| Expr::Column(Column::from_name(*column)).alias(format!("{name}{at}")));
    let counts = ctx
        .table(TableReference::bare(table))
        .await?
        .aggregate(keys.collect(), vec![count(lit(1)).alias(name)])?;
    counts.with_column(name, cast(col(name), DataType::Float64))
}
