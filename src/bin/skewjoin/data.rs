//! `--data`: the Parquet files and folders of a directory, as tables.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::catalog::TableProvider;
use datafusion::common::{Result, TableReference, exec_datafusion_err, exec_err};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl};
use datafusion::prelude::SessionContext;
use futures::{StreamExt, TryStreamExt};
use object_store::{ObjectMeta, ObjectStore};
use url::Url;

use crate::engine::Engine;

const EXTENSION: &str = ".parquet";

/// What Hive and Spark write for a partition whose value is NULL.
const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";

/// A Parquet file, and the folders between its table's root and itself.
struct File {
    meta: ObjectMeta,
    folders: Vec<String>,
}

pub async fn register(engine: &Engine, location: &str) -> Result<()> {
    let url = directory_url(location)?;
    engine.connect(&url).await?;
    let root = ListingTableUrl::try_new(url.clone(), None)?;
    let store = engine.ctx.runtime_env().object_store(&root)?;
    let listed: Vec<ObjectMeta> = store.list(Some(root.prefix())).try_collect().await?;
    let path = |meta: &ObjectMeta| -> Vec<String> {
        let parts = meta.location.prefix_match(root.prefix()).into_iter().flatten();
        parts.map(|part| part.as_ref().to_owned()).collect()
    };
    // Spark's output folder may be given itself, not only the directory around it.
    let is_table = listed
        .iter()
        .map(path)
        .any(|path| path.first().is_some_and(|top| top == "_SUCCESS" || path.len() > 1 && top.contains('=')));
    let mut entries: BTreeMap<Option<String>, Vec<File>> = BTreeMap::new();
    for meta in listed {
        let mut path = path(&meta);
        let hidden =
            path.iter().any(|part| part.starts_with('.') || part.starts_with('_') && !part.contains('='));
        if !hidden && path.last().is_some_and(|name| name.ends_with(EXTENSION)) {
            let entry = (!is_table).then(|| path.remove(0));
            path.pop();
            entries.entry(entry).or_default().push(File { meta, folders: path });
        }
    }
    if entries.is_empty() {
        return exec_err!("{location} holds no {EXTENSION} files");
    }
    for (entry, files) in entries {
        let mut table_url = url.clone();
        if let (Some(entry), Ok(mut segments)) = (&entry, table_url.path_segments_mut()) {
            let is_file = path(&files[0].meta).len() == 1;
            segments.pop_if_empty().push(entry).extend((!is_file).then_some(""));
        }
        let entry = entry.or(root.prefix().filename().map(str::to_owned)).unwrap_or_default();
        let name = TableReference::bare(entry.strip_suffix(EXTENSION).unwrap_or(&entry).to_lowercase());
        let table = open(&engine.ctx, &store, table_url, &files).await;
        let registered = table.and_then(|table| engine.ctx.register_table(name.clone(), table));
        registered.map_err(|error| error.context(format!("can't register {entry} as table {name}")))?;
    }
    Ok(())
}

fn directory_url(location: &str) -> Result<Url> {
    let invalid = |why: &dyn std::fmt::Display| exec_datafusion_err!("--data {location}: {why}");
    if location.contains("://") {
        return Url::parse(&format!("{}/", location.trim_end_matches('/'))).map_err(|error| invalid(&error));
    }
    let path = std::fs::canonicalize(location).map_err(|error| invalid(&error))?;
    // Listing passes over a link whose target is gone, and the table would silently be missing.
    for entry in std::fs::read_dir(&path).map_err(|error| invalid(&error))? {
        let file = entry?.path();
        if file.to_string_lossy().ends_with(EXTENSION) && !file.exists() {
            return exec_err!("{} is missing", file.display());
        }
    }
    Url::from_directory_path(path).map_err(|()| invalid(&"not a directory"))
}

async fn open(
    ctx: &SessionContext,
    store: &Arc<dyn ObjectStore>,
    url: Url,
    files: &[File],
) -> Result<Arc<dyn TableProvider>> {
    let state = ctx.state();
    let format = Arc::new(ParquetFormat::new().with_options(state.default_table_options().parquet));
    let read_schema = |file: &File| {
        let (format, state, meta) = (&format, &state, file.meta.clone());
        async move {
            if meta.size == 0 {
                return exec_err!("{} is empty", meta.location);
            }
            let schema = format.infer_schema(state, store, std::slice::from_ref(&meta)).await;
            schema
                .map(Arc::unwrap_or_clone)
                .map_err(|error| error.context(format!("{} isn't a readable Parquet file", meta.location)))
        }
    };
    let schemas: Vec<_> = futures::stream::iter(files.iter().map(read_schema).collect::<Vec<_>>())
        .buffered(32)
        .try_collect()
        .await?;
    let schema = arrow::datatypes::Schema::try_merge(schemas)?;
    let partitions = partitions(files)?;
    // Some writers repeat a partition's column inside the files.
    let in_files =
        schema.fields().iter().filter(|field| partitions.iter().all(|(name, _)| name != field.name()));
    let schema = arrow::datatypes::Schema::new(in_files.cloned().collect::<Vec<_>>());
    let options =
        ListingOptions::new(format).with_file_extension(EXTENSION).with_table_partition_cols(partitions);
    let config = ListingTableConfig::new(ListingTableUrl::try_new(url, None)?)
        .with_listing_options(options)
        .with_schema(Arc::new(schema));
    Ok(Arc::new(
        ListingTable::try_new(config)?.with_cache(ctx.runtime_env().cache_manager.get_file_statistic_cache()),
    ))
}

/// The columns whose values are in folder names, such as `year=2013`.
/// As in Spark, a column whose values are all whole numbers is an integer.
fn partitions(files: &[File]) -> Result<Vec<(String, DataType)>> {
    let new = |folder: &String| (folder.split('=').next().unwrap_or_default().to_owned(), DataType::Int64);
    let mut partitions: Vec<_> = files[0].folders.iter().map(new).collect();
    for file in files {
        let values = file
            .folders
            .iter()
            .zip(&partitions)
            .map(|(folder, (name, _))| folder.strip_prefix(name)?.strip_prefix('='));
        let Some(values) =
            values.collect::<Option<Vec<&str>>>().filter(|_| file.folders.len() == partitions.len())
        else {
            return exec_err!(
                "{} doesn't fit its table's layout: folders must be named column=value, alike for every file",
                file.meta.location
            );
        };
        for ((_, data_type), value) in partitions.iter_mut().zip(values) {
            if value != NULL_PARTITION
                && !value.parse::<i64>().is_ok_and(|number| number.to_string() == value)
            {
                *data_type = DataType::Utf8;
            }
        }
    }
    Ok(partitions)
}
