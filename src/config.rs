//! The `skewjoin.` settings.

use std::any::Any;
use std::sync::LazyLock;
use std::time::Duration;

use datafusion::common::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use datafusion::common::{Result, config_err};
use serde::{Deserialize, Serialize};
use sysinfo::{MemoryRefreshKind, Process, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use crate::size::{format_bytes, parse_bytes};

/// A size at or below which a side may be broadcast.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Threshold {
    /// No side is small enough. Written `-1` or `0`.
    Never,
    /// So many bytes.
    Bytes(usize),
}

impl Threshold {
    pub(crate) fn bytes(self) -> Option<usize> {
        match self {
            Threshold::Never => None,
            Threshold::Bytes(bytes) => Some(bytes),
        }
    }
}

/// How much memory the process may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum MachineMemory {
    /// That of the machine, or of the container if that has less. Written `auto`.
    Detected,
    /// So many bytes.
    Bytes(usize),
}

impl MachineMemory {
    /// `None` on a system that doesn't tell.
    pub fn bytes(self) -> Option<usize> {
        static DETECTED: LazyLock<Option<usize>> = LazyLock::new(detect_memory);
        match self {
            MachineMemory::Detected => *DETECTED,
            MachineMemory::Bytes(bytes) => Some(bytes),
        }
    }
}

fn detect_memory() -> Option<usize> {
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let (mut system, pid) = (System::new_with_specifics(memory).ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing().without_tasks(),
    );
    let container = system.process(pid).and_then(Process::cgroup_limits);
    let bytes = container.map_or(system.total_memory(), |limits| limits.total_memory);
    usize::try_from(bytes).ok().filter(|bytes| *bytes > 0)
}

/// The extension's settings. Change them with `SET skewjoin.<name> = <value>`, or put a value of
/// this type in the `SessionConfig` with `with_option_extension`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SkewJoinConfig {
    /// `false` gives exactly stock DataFusion's plans.
    pub enabled: bool,
    /// Whether a join may change strategy while it runs.
    pub adaptive: bool,
    /// Plan a broadcast when a side's estimate is at or below this.
    pub broadcast_threshold: Threshold,
    /// Switch to a broadcast at run time at or below this. `None` means whatever the memory pool
    /// grants, or never if `broadcast_threshold` is [`Threshold::Never`].
    pub adaptive_broadcast_threshold: Option<Threshold>,
    /// No broadcast, not even a hinted one, may be larger.
    pub max_broadcast_size: Option<usize>,
    /// Fail a query whose planned or hinted broadcast takes longer to read and build.
    pub broadcast_timeout: Option<Duration>,
    /// Whether to salt the hot keys of shuffle joins.
    pub skew_split: bool,
    /// Salt a key only if its partition would be over this many times the median.
    pub skew_factor: Option<f64>,
    /// Salt a key only if its partition would be over this size.
    pub skew_min_bytes: Option<usize>,
    /// Whether a join beneath an aggregate may merge rows rather than form their pairs.
    pub fold: bool,
    /// Also record hot keys, NULLs and unmatched rows of every join, at some cost in time.
    pub diagnostics: bool,
    /// The memory that the process may use, half of which its joins take where the memory pool has
    /// no limit.
    pub machine_memory: MachineMemory,
    /// Set where a cluster's workers are known to decode our plan nodes.
    #[serde(skip)]
    pub(crate) cluster_tasks: Option<usize>,
}

impl Default for SkewJoinConfig {
    fn default() -> Self {
        Self {
            enabled: true,
            adaptive: true,
            broadcast_threshold: Threshold::Bytes(10 << 20),
            adaptive_broadcast_threshold: None,
            max_broadcast_size: None,
            broadcast_timeout: None,
            skew_split: true,
            skew_factor: None,
            skew_min_bytes: None,
            fold: true,
            diagnostics: false,
            machine_memory: MachineMemory::Detected,
            cluster_tasks: None,
        }
    }
}

impl SkewJoinConfig {
    /// The session's settings, or the defaults where the rules are used without them.
    pub(crate) fn of(options: &ConfigOptions) -> &Self {
        static DEFAULT: LazyLock<SkewJoinConfig> = LazyLock::new(SkewJoinConfig::default);
        options.extensions.get().unwrap_or(&DEFAULT)
    }
}

/// A setting's value as text.
trait Value: Sized {
    const FORMS: &str;

    fn parse(text: &str) -> Option<Self>;

    fn show(&self) -> String;
}

impl Value for bool {
    const FORMS: &str = "true or false";

    fn parse(text: &str) -> Option<Self> {
        text.parse().ok()
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl Value for Threshold {
    const FORMS: &str = "a size such as '10MB', '10m', '10MiB' or 10485760, or -1 for never";

    fn parse(text: &str) -> Option<Self> {
        match parse_bytes(text.strip_prefix('-').unwrap_or(text))? {
            bytes if bytes > 0 && !text.starts_with('-') => Some(Threshold::Bytes(bytes)),
            0 | 1 => Some(Threshold::Never),
            _ => None,
        }
    }

    fn show(&self) -> String {
        self.bytes().map_or("-1".to_owned(), format_bytes)
    }
}

impl Value for Option<Threshold> {
    const FORMS: &str = "auto, a size such as '10MB', '10m', '10MiB' or 10485760, or -1 for never";

    fn parse(text: &str) -> Option<Self> {
        if text == "auto" { Some(None) } else { Threshold::parse(text).map(Some) }
    }

    fn show(&self) -> String {
        self.map_or("auto".to_owned(), |threshold| threshold.show())
    }
}

impl Value for MachineMemory {
    const FORMS: &str = "auto, or a size such as '8GB'";

    fn parse(text: &str) -> Option<Self> {
        let bytes = parse_bytes(text).filter(|bytes| *bytes > 0).map(MachineMemory::Bytes);
        bytes.or((text == "auto").then_some(MachineMemory::Detected))
    }

    fn show(&self) -> String {
        match self {
            MachineMemory::Detected => "auto".to_owned(),
            MachineMemory::Bytes(bytes) => format_bytes(*bytes),
        }
    }
}

/// Reads a value that can be switched off.
fn optional<T>(text: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Option<T>> {
    if matches!(text, "off" | "-1") { Some(None) } else { parse(text).map(Some) }
}

impl Value for Option<usize> {
    const FORMS: &str = "a size such as '256MB', '256m', '256MiB' or 268435456, or off";

    fn parse(text: &str) -> Option<Self> {
        optional(text, parse_bytes)
    }

    fn show(&self) -> String {
        self.map_or("off".to_owned(), format_bytes)
    }
}

impl Value for Option<f64> {
    const FORMS: &str = "a positive number such as 5, or off";

    fn parse(text: &str) -> Option<Self> {
        optional(text, |text| text.parse().ok().filter(|factor: &f64| factor.is_finite() && *factor > 0.0))
    }

    fn show(&self) -> String {
        self.map_or("off".to_owned(), |factor| factor.to_string())
    }
}

impl Value for Option<Duration> {
    const FORMS: &str = "seconds such as 300, a time such as '300s' or '5min', or -1 or off for none";

    fn parse(text: &str) -> Option<Self> {
        optional(text, |text| {
            text.parse().map(Duration::from_secs).ok().or(humantime::parse_duration(text).ok())
        })
    }

    fn show(&self) -> String {
        self.map_or("off".to_owned(), |time| humantime::format_duration(time).to_string())
    }
}

fn assign<T: Value>(target: &mut T, key: &str, text: &str) -> Result<()> {
    match T::parse(&text.trim().to_ascii_lowercase()) {
        Some(value) => *target = value,
        None => return config_err!("invalid value '{text}' for skewjoin.{key}: expected {}", T::FORMS),
    }
    Ok(())
}

/// DataFusion's `extensions_options!` leaves the prefix out of `entries`, which breaks `SHOW`.
macro_rules! settings {
    ($($name:ident: $description:literal,)*) => {
        impl ExtensionOptions for SkewJoinConfig {
            fn as_any(&self) -> &dyn Any {
                self
            }

            fn as_any_mut(&mut self) -> &mut dyn Any {
                self
            }

            fn cloned(&self) -> Box<dyn ExtensionOptions> {
                Box::new(self.clone())
            }

            fn set(&mut self, key: &str, value: &str) -> Result<()> {
                match key {
                    $(stringify!($name) => assign(&mut self.$name, key, value),)*
                    _ => {
                        let known = [$(concat!("skewjoin.", stringify!($name))),*].join(", ");
                        config_err!("unknown setting skewjoin.{key}: expected one of {known}")
                    }
                }
            }

            fn entries(&self) -> Vec<ConfigEntry> {
                vec![$(ConfigEntry {
                    key: concat!("skewjoin.", stringify!($name)).to_owned(),
                    value: Some(self.$name.show()),
                    description: $description,
                }),*]
            }
        }
    };
}

settings! {
    enabled: "false gives exactly stock DataFusion's plans",
    adaptive: "Whether a join may change strategy while it runs",
    broadcast_threshold: "Plan a broadcast at or below this estimate; -1 never",
    adaptive_broadcast_threshold: "Switch to a broadcast at run time at or below this size; -1 never; auto: whatever the memory pool grants",
    max_broadcast_size: "No broadcast, not even a hinted one, may be larger",
    broadcast_timeout: "Fail a query whose planned or hinted broadcast takes longer to read and build",
    skew_split: "Whether to salt the hot keys of shuffle joins",
    skew_factor: "Salt a key only if its partition would be over this many times the median",
    skew_min_bytes: "Salt a key only if its partition would be over this size",
    fold: "Whether a join beneath an aggregate may merge rows rather than form their pairs",
    diagnostics: "Also record hot keys, NULLs and unmatched rows of every join",
    machine_memory: "The memory that the process may use; auto: that of the machine or container",
}

impl ConfigExtension for SkewJoinConfig {
    const PREFIX: &'static str = "skewjoin";
}
