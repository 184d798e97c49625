//! `skewjoin skew`: how a key is distributed.

use std::io::Write;
use std::process::ExitCode;

use datafusion::common::{Result, TableReference};
use datafusion_skewjoin::SkewJoinContext;

use crate::args::{Session, Skew};
use crate::charts::{bar, clip, percent};
use crate::engine::{Engine, Flavor};

pub async fn run(session: &Session, args: Skew) -> Result<ExitCode> {
    let engine = Engine::open(session, Flavor::SkewJoin).await?;
    let (table, partitions) = (args.table.to_lowercase(), args.partitions as usize);
    let columns: Vec<&str> = args.columns.iter().map(String::as_str).collect();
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
    match profile.skew_hint(&table, &columns, partitions) {
        Some(hint) => writeln!(out, "Hint: {hint}")?,
        None => writeln!(out, "No key is heavy enough to need a hint.")?,
    }
    Ok(ExitCode::SUCCESS)
}
