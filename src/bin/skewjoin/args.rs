//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Parser, Subcommand, ValueEnum};
use datafusion_cli::object_storage::instrumented::InstrumentedObjectStoreMode;
use datafusion_cli::pool_type::PoolType;
use datafusion_cli::print_format::PrintFormat;
use datafusion_cli::print_options::MaxRows;

/// A DataFusion SQL shell with adaptive, skew-proof joins.
#[derive(Parser)]
#[command(name = "skewjoin", version)]
pub struct Args {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub shell: Shell,
    #[command(flatten)]
    pub session: Session,
}

#[derive(Subcommand)]
pub enum Command {
    /// Time queries with and without the extension, and check that their rows agree
    Compare(Compare),
    /// Run queries, and report what each of their joins did
    Explain(Explain),
    /// Show the heaviest keys of a table, or of its join with another
    Skew(Skew),
    /// Serve as a worker of a cluster. Anyone who can connect can read this machine's files
    #[cfg(feature = "distributed")]
    Worker {
        /// The address to listen on
        #[arg(long, default_value = "127.0.0.1:7077", value_name = "ADDR")]
        listen: std::net::SocketAddr,
    },
}

/// What every subcommand needs to set up a session.
#[derive(clap::Args)]
#[command(next_help_heading = "Session")]
pub struct Session {
    /// Register this Parquet, CSV or JSON file as a table, or each file and folder in this directory or
    /// URL. Can be repeated
    #[arg(long, global = true, value_name = "PATH")]
    pub data: Vec<String>,
    /// The working directory
    #[arg(short = 'p', long, global = true)]
    pub data_path: Option<PathBuf>,
    /// Rows in a batch
    #[arg(short, long, global = true)]
    pub batch_size: Option<NonZeroUsize>,
    /// The size of the memory pool, such as 10g [default: three quarters of the machine's or container's memory]
    #[arg(short, long, global = true, value_parser = size)]
    pub memory_limit: Option<usize>,
    /// greedy or fair
    #[arg(long, global = true, default_value_t = PoolType::Greedy)]
    pub mem_pool_type: PoolType,
    /// How many of the largest consumers to name when memory runs out
    #[arg(long, global = true, default_value_t = 3)]
    pub top_memory_consumers: usize,
    /// The disk space for spilling, such as 10g [default: 100g]
    #[arg(short, long, global = true, value_parser = size)]
    pub disk_limit: Option<usize>,
    /// disabled, summary or trace
    #[arg(long, global = true, default_value_t = InstrumentedObjectStoreMode::Disabled)]
    pub object_store_profiling: InstrumentedObjectStoreMode,
    /// Run on these workers, such as http://127.0.0.1:7077
    #[cfg(feature = "distributed")]
    #[arg(long, global = true, value_delimiter = ',', value_name = "URL,...")]
    pub workers: Vec<url::Url>,
}

/// Where statements come from. Files run before commands.
#[derive(clap::Args)]
pub struct Input {
    /// Run these statements
    #[arg(short = 'c', long = "command", num_args = 1.., value_name = "SQL")]
    pub commands: Vec<String>,
    /// Run the statements in these files
    #[arg(short, long, num_args = 1..)]
    pub file: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct Shell {
    #[command(flatten)]
    pub input: Input,
    /// Run these files before the prompt, instead of ~/.datafusionrc
    #[arg(short, long, num_args = 0.., conflicts_with = "file")]
    pub rc: Option<Vec<PathBuf>>,
    /// How to print results
    #[arg(long, value_enum, default_value_t = PrintFormat::Automatic)]
    pub format: PrintFormat,
    /// Print nothing but results
    #[arg(short, long)]
    pub quiet: bool,
    /// The most rows to show in a table, or inf
    #[arg(long, default_value = "40")]
    pub maxrows: MaxRows,
    /// Highlight syntax at the prompt
    #[arg(long)]
    pub color: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    /// For people
    Text,
    /// One object a line
    Json,
}

#[derive(clap::Args)]
pub struct Compare {
    #[command(flatten)]
    pub input: Input,
    /// Time each query this often on each engine, and report the best
    #[arg(long, default_value = "3")]
    pub runs: NonZeroUsize,
    /// How to print results
    #[arg(long, value_enum, default_value_t = Format::Text)]
    pub format: Format,
}

#[derive(clap::Args)]
pub struct Explain {
    #[command(flatten)]
    pub input: Input,
    /// A query, as with -c
    pub sql: Option<String>,
    /// How to print results
    #[arg(long, value_enum, default_value_t = Format::Text)]
    pub format: Format,
}

#[derive(clap::Args)]
pub struct Skew {
    /// The table
    pub table: String,
    /// The columns of the key
    #[arg(required = true)]
    pub columns: Vec<String>,
    /// Predict the size of a join with this table, on these of its columns or those of the same names
    #[arg(long, num_args = 1.., value_names = ["TABLE", "COLUMNS"])]
    pub join: Vec<String>,
    /// The partitions to reckon with
    #[arg(short = 'n', long, default_value = "16", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub partitions: u32,
    /// How many keys to show
    #[arg(long, default_value_t = 10)]
    pub top: usize,
}

fn size(text: &str) -> Result<usize, String> {
    datafusion_skewjoin::parse_bytes(text).ok_or("expected a size such as 512m, 10g or 1048576".to_owned())
}

impl Input {
    pub fn reads_stdin(&self) -> bool {
        self.file
            .iter()
            .any(|file| file.to_str().is_some_and(datafusion_cli::object_storage::is_stdin_location))
    }
}

impl Shell {
    pub fn is_interactive(&self) -> bool {
        self.input.file.is_empty() && self.input.commands.is_empty()
    }
}
