//! The kinds of file that can be tables, and reading the schema of each.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::json::reader::infer_json_schema_from_iterator;
use datafusion::common::{DataFusionError, Result, exec_err};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::csv::CsvFormat;
use datafusion::datasource::file_format::json::JsonFormat;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::execution::SessionState;
use datafusion::parquet::file::metadata::FooterTail;
use datafusion_datasource_json::utils::JsonArrayToNdjsonReader;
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
    let (names, _) = arrow::csv::reader::Format::default()
        .with_header(true)
        .with_delimiter(delimiter)
        .infer_schema(header, Some(0))
        .map_err(|error| error_in(first, "CSV", error.into()))?;
    let mut seen = HashSet::new();
    if let Some(name) =
        names.fields().iter().map(|field| field.name().trim()).find(|name| !seen.insert(*name))
    {
        return exec_err!(
            "the first line of {} must give each column a name of its own, but has {name:?} twice",
            first.location
        );
    }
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
        if format.downcast_ref::<JsonFormat>().is_some_and(|json| !json.is_newline_delimited()) {
            return schema_of_array(&store.get(&file.location).await?.bytes().await?);
        }
        let schema = format.infer_schema(state, store, std::slice::from_ref(file)).await?;
        Ok(if format.is::<CsvFormat>() { trimmed(&schema) } else { SchemaRef::unwrap_or_clone(schema) })
    };
    let kind =
        if format.is::<ParquetFormat>() { "Parquet".to_owned() } else { format.get_ext().to_uppercase() };
    read.await.map_err(|error| error_in(file, &kind, error))
}

fn error_in(file: &ObjectMeta, kind: &str, error: DataFusionError) -> DataFusionError {
    error.context(format!("{} isn't a readable {kind} file", file.location))
}

/// Without the spaces around the names.
fn trimmed(schema: &Schema) -> Schema {
    let fields = schema.fields().iter().map(|field| field.as_ref().clone().with_name(field.name().trim()));
    Schema::new(fields.collect::<Vec<_>>())
}

/// DataFusion reads an array of objects that span several lines, but can't infer its schema.
fn schema_of_array(text: &[u8]) -> Result<Schema> {
    let objects = serde_json::Deserializer::from_reader(JsonArrayToNdjsonReader::new(text));
    let objects = objects.into_iter::<serde_json::Value>().take(TYPED_BY_ROWS);
    let objects = objects.map(|object| object.map_err(|error| ArrowError::JsonError(error.to_string())));
    Ok(infer_json_schema_from_iterator(objects)?)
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
