//! What every physical rule is given.

use datafusion::common::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerContext;
use datafusion::physical_plan::operator_statistics::StatisticsRegistry;

use crate::config::SkewJoinConfig;

/// What a rule knows of the session.
pub(super) struct Session<'a> {
    pub options: &'a ConfigOptions,
    pub config: &'a SkewJoinConfig,
    pub registry: Option<StatisticsRegistry>,
}

impl<'a> Session<'a> {
    pub fn new(context: &'a dyn PhysicalOptimizerContext) -> Self {
        let options = context.config_options();
        let registry = options.optimizer.use_statistics_registry.then(|| {
            context
                .statistics_registry()
                .cloned()
                .unwrap_or_else(StatisticsRegistry::default_with_builtin_providers)
        });
        Self { options, config: SkewJoinConfig::of(options), registry }
    }

    /// On a cluster a task sees only a slice of each input, so a shared table would lose rows.
    pub fn is_cluster(&self) -> bool {
        self.options.extensions.iter().any(|(prefix, _)| prefix == "distributed")
    }

    /// Locally, or on workers that can decode them.
    pub fn runs_our_nodes(&self) -> bool {
        self.plans_locally() || self.config.enabled && self.config.cluster_tasks.is_some()
    }

    pub fn may_reorder(&self) -> bool {
        self.options.optimizer.join_reordering && self.config.adaptive
    }

    pub fn plans_locally(&self) -> bool {
        self.config.enabled && !self.is_cluster()
    }
}

/// The boilerplate of a physical rule whose work is `fn rewrite(plan, &Session)`.
macro_rules! physical_rule {
    ($rule:ident, $name:literal) => {
        impl datafusion::physical_optimizer::PhysicalOptimizerRule for $rule {
            fn optimize(
                &self,
                plan: Plan,
                options: &datafusion::common::config::ConfigOptions,
            ) -> Result<Plan> {
                self.optimize_with_context(
                    plan,
                    &datafusion::physical_optimizer::optimizer::ConfigOnlyContext::new(options),
                )
            }

            fn optimize_with_context(
                &self,
                plan: Plan,
                context: &dyn datafusion::physical_optimizer::PhysicalOptimizerContext,
            ) -> Result<Plan> {
                rewrite(plan, &$crate::rules::session::Session::new(context))
            }

            fn name(&self) -> &str {
                $name
            }

            fn schema_check(&self) -> bool {
                true
            }
        }
    };
}

pub(super) use physical_rule;
