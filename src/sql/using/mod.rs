//! `USING` and `NATURAL` joins with the standard's merged key.
//!
//! DataFusion lets the bare key stand for one side's column, which is NULL where that side has no
//! row. So we resolve these names ourselves, and hand it a statement that has no such joins:
//!
//! ```text
//! SELECT * FROM a FULL JOIN b USING (k) WHERE k > 1
//! SELECT coalesce(a.k, b.k) AS k, a.v, b.w FROM a FULL JOIN b ON a.k = b.k WHERE coalesce(a.k, b.k) > 1
//! ```

mod catalog;
mod from;
mod names;
mod outputs;
mod query;
mod resolver;
mod scope;
mod select;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::sql::parser::Statement;

use super::{rewrite, syntax};
use catalog::Catalog;
use from::FindUsing;
use names::Names;
use outputs::SharedNamePlanner;
use resolver::Resolver;

/// Rewrites the `USING` and `NATURAL` joins of a statement, and readies `state` to plan the result.
pub(super) async fn resolve(statement: &mut Statement, state: &mut SessionState) -> Result<()> {
    let mut search = FindUsing::default();
    rewrite(statement, &mut search)?;
    if !search.found {
        return Ok(());
    }
    state.register_expr_planner(Arc::new(SharedNamePlanner))?;
    let catalog = Catalog::load(state, statement).await?;
    rewrite(statement, &mut Names::new(&Resolver::new(&catalog), &[]))
}
