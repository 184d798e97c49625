//! Joins the flights of 2013 to their planes three ways, and says what each join did.

use datafusion::common::Result;
use datafusion::prelude::*;
use datafusion_skewjoin::diagnose;
use datafusion_skewjoin::prelude::*;

#[tokio::main]
async fn main() -> Result<()> {
    let ctx = SessionContext::new().with_skew_join();
    for table in ["flights", "planes"] {
        let file = format!("{}/testdata/nycflights13/{table}.parquet", env!("CARGO_MANIFEST_DIR"));
        ctx.register_parquet(table, file, ParquetReadOptions::default()).await?;
    }

    // The same SQL as ever.
    let sql = "SELECT manufacturer, count(*) AS flights
               FROM flights f JOIN planes p ON f.tailnum = p.tailnum
               GROUP BY manufacturer ORDER BY flights DESC LIMIT 3";
    ctx.sql(sql).await?.show().await?;

    // A hint in SQL, and one on a DataFrame.
    let merged = ctx.sql_with_hints(&sql.replacen("SELECT", "SELECT /*+ MERGE(p) */", 1)).await?;
    let planes = broadcast(ctx.table("planes").await?)?;
    let outer = ctx.table("flights").await?.join(planes, JoinType::Left, &["tailnum"], &["tailnum"], None)?;

    for query in [ctx.sql(sql).await?, merged, outer] {
        for join in diagnose(query).await? {
            let strategy = join.strategy.unwrap_or(join.planned);
            println!("{strategy}: {} rows, because: {}", join.output_rows.unwrap_or(0), join.reason);
        }
    }
    Ok(())
}
