//! The kinds of file that can be tables, and reading the schema of each.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{Result, exec_err};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::csv::CsvFormat;
use datafusion::datasource::file_format::json::JsonFormat;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::execution::SessionState;
use datafusion::parquet::file::metadata::FooterTail;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};

/// A table is made of the files with the first of these that it has.
pub const EXTENSIONS: [&str; 6] = [PARQUET, ".csv", ".tsv", ".json", ".jsonl", ".ndjson"];
pub const PARQUET: &str = ".parquet";
/// The rows of a text file that decide the types of its columns.
const TYPED_BY_ROWS: usize = 100_000;

/// For the table whose first file this is.
pub async fn of(
    extension: &str,
    first: &ObjectMeta,
    store: &dyn ObjectStore,
    state: &SessionState,
) -> Result<Arc<dyn FileFormat>> {
    if extension == PARQUET {
        return Ok(Arc::new(ParquetFormat::new().with_options(state.default_table_options().parquet)));
    }
    require_bytes(first)?;
    let start = store.get_range(&first.location, 0..first.size.min(1 << 16)).await?;
    if start.contains(&0) {
        return exec_err!("{} isn't UTF-8 text: save it as UTF-8", first.location);
    }
    if extension.contains("json") {
        let is_array = start.trim_ascii_start().starts_with(b"[");
        return Ok(Arc::new(
            JsonFormat::default().with_newline_delimited(!is_array).with_schema_infer_max_rec(TYPED_BY_ROWS),
        ));
    }
    let header = start.split(|byte| b"\r\n".contains(byte)).find(|line| !line.is_empty()).unwrap_or_default();
    let count = |delimiter: &u8| header.iter().filter(|byte| *byte == delimiter).count();
    let delimiter = b"|\t;,".iter().copied().max_by_key(count).unwrap_or(b',');
    let csv =
        CsvFormat::default().with_has_header(true).with_delimiter(delimiter).with_newlines_in_values(true);
    Ok(Arc::new(csv.with_schema_infer_max_rec(TYPED_BY_ROWS)))
}

pub async fn schema(
    format: &dyn FileFormat,
    file: &ObjectMeta,
    store: &Arc<dyn ObjectStore>,
    state: &SessionState,
) -> Result<Schema> {
    require_bytes(file)?;
    let read = async {
        if format.is::<ParquetFormat>() {
            check_footer(file, store.as_ref()).await?;
        }
        format.infer_schema(state, store, std::slice::from_ref(file)).await.map(SchemaRef::unwrap_or_clone)
    };
    let kind =
        if format.is::<ParquetFormat>() { "Parquet".to_owned() } else { format.get_ext().to_uppercase() };
    read.await.map_err(|error| error.context(format!("{} isn't a readable {kind} file", file.location)))
}

fn require_bytes(file: &ObjectMeta) -> Result<()> {
    if file.size == 0 { exec_err!("{} is empty", file.location) } else { Ok(()) }
}

/// The Parquet reader panics on a footer that claims to be longer than its file.
async fn check_footer(file: &ObjectMeta, store: &dyn ObjectStore) -> Result<()> {
    let start = file.size.saturating_sub(8);
    let tail = FooterTail::try_from(&store.get_range(&file.location, start..file.size).await?[..])?;
    if tail.metadata_length() as u64 > start { exec_err!("its footer is cut short") } else { Ok(()) }
}
