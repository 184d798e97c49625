//! Running a statement, and printing its rows as datafusion-cli does.

use std::time::Instant;

use datafusion::common::{Result, plan_err};
use datafusion::physical_plan::execution_plan::EmissionType;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlanProperties, execute_stream};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion_cli::print_format::PrintFormat;
use datafusion_cli::print_options::{MaxRows, PrintOptions};
use futures::TryStreamExt;

use crate::engine::Engine;
use crate::script::Statement;

/// Runs statements until one fails.
pub async fn all(engine: &Engine, statements: Vec<Statement>, print: &PrintOptions) -> Result<()> {
    for statement in statements {
        one(engine, &statement, print.clone()).await.map_err(|error| statement.locate(error))?;
    }
    Ok(())
}

/// Only a table is ever cut short. Formats with a row to a line are printed as the rows come.
async fn one(engine: &Engine, statement: &Statement, mut print: PrintOptions) -> Result<()> {
    let start = Instant::now();
    let plan = engine.start(statement).await?.create_physical_plan().await?;
    let is_endless = plan.boundedness().is_unbounded();
    if is_endless && plan.pipeline_behavior() == EmissionType::Final {
        return plan_err!("the query gives its rows once its input has ended, but that input is unbounded");
    }
    if print.format == PrintFormat::Automatic && !is_endless {
        print.format = PrintFormat::Table;
    }
    let (schema, context) = (plan.schema(), engine.ctx.task_ctx());
    let format = context.session_config().options().format.clone();
    let mut rows =
        execute_stream(plan, context)?.try_filter(|batch| std::future::ready(batch.num_rows() > 0));
    if is_endless || ![PrintFormat::Table, PrintFormat::Json].contains(&print.format) {
        return print
            .print_stream(Box::pin(RecordBatchStreamAdapter::new(schema, rows)), start, &format)
            .await;
    }
    let describes =
        statement.starts_with(&[Keyword::EXPLAIN, Keyword::SHOW, Keyword::DESCRIBE, Keyword::DESC]);
    if describes || print.format == PrintFormat::Json {
        print.maxrows = MaxRows::Unlimited;
    }
    let (mut shown, mut count) = (Vec::new(), 0);
    while let Some(batch) = rows.try_next().await? {
        let is_wanted = !matches!(print.maxrows, MaxRows::Limited(most) if count > most);
        count += batch.num_rows();
        shown.extend(is_wanted.then_some(batch));
    }
    print.print_batches(schema, &shown, start, count, &format)
}
