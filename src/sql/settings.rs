//! `SET`, `SHOW` and `RESET` for Spark's names of our settings, and for unquoted sizes.

use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray};
use datafusion::common::config::ConfigOptions;
use datafusion::common::{Result, config_datafusion_err, config_err};
use datafusion::dataframe::DataFrame;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, ResetVariable, SetVariable, Statement};
use datafusion::prelude::SessionContext;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use crate::config::SkewJoinConfig;

/// Spark's setting means the opposite of this one.
const OPPOSITE: &str = "datafusion.optimizer.prefer_hash_join";

const SPARK_NAMES: [(&str, &str); 12] = [
    ("spark.sql.shuffle.partitions", "datafusion.execution.target_partitions"),
    ("spark.sql.session.timeZone", "datafusion.execution.time_zone"),
    ("spark.sql.cbo.joinReorder.enabled", "datafusion.optimizer.join_reordering"),
    ("spark.sql.autoBroadcastJoinThreshold", "skewjoin.broadcast_threshold"),
    ("spark.sql.adaptive.autoBroadcastJoinThreshold", "skewjoin.adaptive_broadcast_threshold"),
    ("spark.sql.adaptive.enabled", "skewjoin.adaptive"),
    ("spark.sql.adaptive.skewJoin.enabled", "skewjoin.skew_split"),
    ("spark.sql.adaptive.skewJoin.skewedPartitionFactor", "skewjoin.skew_factor"),
    ("spark.sql.adaptive.skewJoin.skewedPartitionThresholdInBytes", "skewjoin.skew_min_bytes"),
    ("spark.sql.join.preferSortMergeJoin", OPPOSITE),
    ("spark.sql.broadcastTimeout", "skewjoin.broadcast_timeout"),
    ("spark.sql.maxBroadcastTableSize", "skewjoin.max_broadcast_size"),
];

enum Action {
    Set(String),
    Show,
    Reset,
    /// For a setting of Spark's that has no counterpart.
    Skip,
}

/// A statement about one `spark.` or `skewjoin.` key.
pub(super) struct Command {
    /// The key as the user knows it.
    name: String,
    /// The key that holds the value.
    key: String,
    action: Action,
}

impl Command {
    /// `None` for any other statement.
    pub fn parse(tokens: &[TokenWithSpan]) -> Result<Option<Self>> {
        let tokens =
            tokens.iter().map(|token| &token.token).filter(|token| !matches!(token, Token::Whitespace(_)));
        let tokens: Vec<&Token> = tokens.collect();
        let [Token::Word(verb), rest @ ..] = tokens.strip_suffix(&[&Token::SemiColon]).unwrap_or(&tokens)
        else {
            return Ok(None);
        };
        if ![Keyword::SET, Keyword::SHOW, Keyword::RESET].contains(&verb.keyword)
            || rest.contains(&&Token::SemiColon)
        {
            return Ok(None);
        }
        let is_assignment = |token: &&Token| {
            matches!(token, Token::Eq) || matches!(token, Token::Word(word) if word.keyword == Keyword::TO)
        };
        let (name, value) = rest.split_at(rest.iter().position(is_assignment).unwrap_or(rest.len()));
        let name = text(name);
        let lower = name.to_ascii_lowercase();
        let key = match SPARK_NAMES.iter().find(|(spark, _)| spark.eq_ignore_ascii_case(&name)) {
            Some((_, key)) => (*key).to_owned(),
            None if lower.starts_with("spark.") && (verb.keyword == Keyword::RESET || !value.is_empty()) => {
                return Ok(Some(Self { name, key: lower, action: Action::Skip }));
            }
            None if lower.starts_with("spark.") => {
                return config_err!(
                    "unknown setting {name}: expected one of {}",
                    SPARK_NAMES.map(|(spark, _)| spark).join(", ")
                );
            }
            None if lower.starts_with("skewjoin.") && verb.keyword != Keyword::SHOW => lower,
            None => return Ok(None),
        };
        let action = match (verb.keyword, value) {
            (Keyword::SET, [_, value @ ..]) => Action::Set(text(value)),
            (Keyword::RESET, []) => Action::Reset,
            (_, []) => Action::Show,
            _ => return Ok(None),
        };
        Ok(Some(Self { name, key, action }))
    }

    pub async fn run(self, ctx: &SessionContext) -> Result<DataFrame> {
        let value = match &self.action {
            Action::Set(value) => self.translate(value)?,
            Action::Skip => {
                log::warn!("the setting {} is skipped: it has no counterpart here", self.name);
                return Ok(DataFrame::new(ctx.state(), LogicalPlanBuilder::empty(false).build()?));
            }
            Action::Reset if self.key.starts_with("datafusion.") => {
                let reset = Statement::ResetVariable(ResetVariable { variable: self.key });
                return ctx.execute_logical_plan(LogicalPlan::Statement(reset)).await;
            }
            Action::Reset => {
                let mut defaults = ConfigOptions::new();
                defaults.extensions.insert(SkewJoinConfig::default());
                self.value_in(&defaults).unwrap_or_default()
            }
            Action::Show => {
                let unknown = || config_datafusion_err!("unknown setting {}", self.name);
                let value =
                    self.translate(&self.value_in(ctx.state().config_options()).ok_or_else(unknown)?)?;
                let column = |text: String| Arc::new(StringArray::from(vec![text])) as _;
                return ctx.read_batch(RecordBatch::try_from_iter([
                    ("name", column(self.name)),
                    ("value", column(value)),
                ])?);
            }
        };
        ctx.execute_logical_plan(LogicalPlan::Statement(Statement::SetVariable(SetVariable {
            variable: self.key,
            value,
        })))
        .await
    }

    fn value_in(&self, options: &ConfigOptions) -> Option<String> {
        options
            .entries()
            .into_iter()
            .find(|entry| entry.key == self.key)
            .map(|entry| entry.value.unwrap_or_default())
    }

    /// From Spark's value to ours, or back.
    fn translate(&self, value: &str) -> Result<String> {
        match value.to_ascii_lowercase().parse::<bool>() {
            _ if self.key != OPPOSITE => Ok(value.to_owned()),
            Ok(value) => Ok((!value).to_string()),
            Err(_) => config_err!("invalid value '{value}' for {}: expected true or false", self.name),
        }
    }
}

/// The tokens run together, without quotes: `10MB` is a number and a word.
fn text(tokens: &[&Token]) -> String {
    let unquoted = |token: &&Token| match token {
        Token::Word(word) => word.value.clone(),
        Token::SingleQuotedString(text) | Token::DoubleQuotedString(text) => text.clone(),
        other => other.to_string(),
    };
    tokens.iter().map(unquoted).collect()
}
