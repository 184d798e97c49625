//! SQL as Spark users write it: hints, Spark's settings, and `USING` with a merged key.

mod attach;
mod hint_parser;
mod relations;
mod settings;
mod using;

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::dataframe::DataFrame;
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::{CopyToSource, CopyToStatement, Statement};
use datafusion::sql::sqlparser::ast::VisitMut;
use datafusion::sql::sqlparser::dialect::dialect_from_str;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::Tokenizer;

pub(crate) use relations::Relations;

use crate::config::SkewJoinConfig;
use attach::Attach;

pub(crate) async fn sql_with_hints(ctx: &SessionContext, sql: &str) -> Result<DataFrame> {
    let state = ctx.state();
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
    if config.enabled {
        rewrite(&mut statement, &mut Attach::new(&tokens))?;
    }
    let mut plan = state.statement_to_plan(statement).await?;
    if let LogicalPlan::Ddl(DdlStatement::CreateView(view)) = &mut plan {
        view.definition = Some(sql.trim().to_owned());
    }
    ctx.execute_logical_plan(plan).await
}

fn rewrite(statement: &mut Statement, attach: &mut Attach) -> Result<()> {
    let flow = match statement {
        Statement::Statement(statement) => VisitMut::visit(statement.as_mut(), attach),
        Statement::CopyTo(CopyToStatement { source: CopyToSource::Query(query), .. }) => {
            VisitMut::visit(query.as_mut(), attach)
        }
        Statement::Explain(explain) => return rewrite(&mut explain.statement, attach),
        _ => return Ok(()),
    };
    flow.break_value().map_or(Ok(()), Err)
}
