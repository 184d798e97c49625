//! SQL as Spark users write it: hints, Spark's settings, `USING` with a merged key, and `IN` of rows.

mod attach;
mod hint_parser;
mod row_in;
mod settings;
mod spark_forms;
mod syntax;
mod table_hints;
mod using;

use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use datafusion::dataframe::DataFrame;
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::{CopyToSource, CopyToStatement, Statement};
use datafusion::sql::sqlparser::ast::{VisitMut, VisitorMut};
use datafusion::sql::sqlparser::dialect::dialect_from_str;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::Tokenizer;

pub use table_hints::TableHints;

use crate::config::SkewJoinConfig;

pub(crate) async fn sql_with_hints(ctx: &SessionContext, sql: &str) -> Result<DataFrame> {
    let mut state = ctx.state();
    let Some(config) = state.config_options().extensions.get::<SkewJoinConfig>() else {
        return plan_err!("sql_with_hints needs a session that was set up with with_skew_join()");
    };
    let name = &state.config_options().sql_parser.dialect;
    let tokens = {
        let dialect =
            dialect_from_str(name).ok_or_else(|| plan_datafusion_err!("unsupported SQL dialect {name}"))?;
        Tokenizer::new(dialect.as_ref(), sql).tokenize_with_location().map_err(ParserError::from)?
    };
    if let Some(command) = settings::Command::parse(&tokens)? {
        return command.run(ctx).await;
    }
    let mut statement = state.sql_to_statement(sql, name)?;
    rewrite(&mut statement, &mut spark_forms::SparkForms)?;
    if config.enabled {
        // The planners that these add serve this statement alone: `state` is a copy.
        rewrite(&mut statement, &mut row_in::RowIn)?;
        using::resolve(&mut statement, &mut state).await?;
        attach::attach_hints(&mut statement, &tokens, &mut state)?;
    }
    let mut plan = state.statement_to_plan(statement).await?;
    if let LogicalPlan::Ddl(DdlStatement::CreateView(view)) = &mut plan {
        view.definition = Some(sql.trim().to_owned());
    }
    ctx.execute_logical_plan(plan).await
}

/// Runs a visitor over the SQL in a statement.
fn rewrite(statement: &mut Statement, visitor: &mut impl VisitorMut<Break = DataFusionError>) -> Result<()> {
    match statement {
        Statement::Statement(statement) => walk(statement, visitor),
        Statement::CopyTo(CopyToStatement { source: CopyToSource::Query(query), .. }) => walk(query, visitor),
        Statement::Explain(explain) => rewrite(&mut explain.statement, visitor),
        _ => Ok(()),
    }
}

/// Runs a visitor that stops at its first error.
fn walk(node: &mut impl VisitMut, visitor: &mut impl VisitorMut<Break = DataFusionError>) -> Result<()> {
    node.visit(visitor).break_value().map_or(Ok(()), Err)
}

fn stop_on_error(result: Result<()>) -> ControlFlow<DataFusionError> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}
