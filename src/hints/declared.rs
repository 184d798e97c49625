//! The hot keys that a program has declared for its tables.

use std::any::Any;
use std::sync::Arc;

use datafusion::common::config::{ConfigEntry, ConfigExtension, ExtensionOptions};
use datafusion::common::{ResolvedTableReference, Result, config_err};

use crate::salt::KnownKeys;

/// They are kept among the session's options, which is all that an optimizer rule sees of it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Declarations(pub Vec<(ResolvedTableReference, Arc<KnownKeys>)>);

impl ConfigExtension for Declarations {
    const PREFIX: &'static str = "skewjoin_hot_keys";
}

impl ExtensionOptions for Declarations {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, _: &str, _: &str) -> Result<()> {
        config_err!("hot keys are declared with declare_hot_keys, not with SET")
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        Vec::new()
    }
}
