//! `--data`: the files and folders of a directory, or one file, as tables.

mod format;
mod partitions;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::catalog::TableProvider;
use datafusion::common::{Result, TableReference, exec_datafusion_err, exec_err};
use datafusion::datasource::listing::{ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl};
use datafusion::prelude::SessionContext;
use futures::{StreamExt, TryStreamExt};
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use url::Url;

use crate::engine::Engine;
use format::{EXTENSIONS, PARQUET};

/// A file, and the folders between its table's root and itself.
struct File {
    meta: ObjectMeta,
    folders: Vec<String>,
}

/// The files that make one table.
struct Table {
    url: Url,
    extension: &'static str,
    files: Vec<File>,
}

/// In lower case, however the name spells it.
fn extension(name: &str) -> Option<&'static str> {
    EXTENSIONS.into_iter().find(|extension| spelled_extension(name).eq_ignore_ascii_case(extension))
}

fn spelled_extension(name: &str) -> &str {
    name.rfind('.').map_or("", |dot| &name[dot..])
}

pub async fn register(engine: &Engine, location: &str) -> Result<()> {
    let url = url(location)?;
    engine.connect(&url).await?;
    let root = ListingTableUrl::try_new(url.clone(), None)?;
    let store = engine.ctx.runtime_env().object_store(&root)?;
    let own_name = root.prefix().filename().unwrap_or_default();
    let tables = match extension(own_name).filter(|_| !root.is_collection()) {
        Some(extension) if let Ok(meta) = store.head(root.prefix()).await => {
            let files = vec![File { meta, folders: Vec::new() }];
            BTreeMap::from([(table_name(own_name), Table { url, extension, files })])
        }
        _ => tables_in(&url, &root, store.list(Some(root.prefix())).try_collect().await?)?,
    };
    if tables.is_empty() {
        return exec_err!("{location} holds no .parquet files, and none of {}", EXTENSIONS[1..].join(", "));
    }
    let is_only = tables.len() == 1;
    for (name, table) in tables {
        let provider = open(&engine.ctx, &store, &table).await;
        let registered = provider
            .and_then(|provider| engine.ctx.register_table(TableReference::bare(name.as_str()), provider));
        match registered
            .map_err(|error| error.context(format!("can't register table {name} from {location}")))
        {
            // Notes and settings often lie beside the data.
            Err(error) if table.extension != PARQUET && !is_only => {
                eprintln!("WARN: {}", error.strip_backtrace())
            }
            registered => drop(registered?),
        }
    }
    Ok(())
}

fn table_name(entry: &str) -> String {
    entry[..entry.len() - extension(entry).map_or(0, str::len)].to_lowercase()
}

fn tables_in(url: &Url, root: &ListingTableUrl, listed: Vec<ObjectMeta>) -> Result<BTreeMap<String, Table>> {
    let path = |meta: &ObjectMeta| -> Vec<String> {
        let parts = meta.location.prefix_match(root.prefix()).into_iter().flatten();
        parts.map(|part| part.as_ref().to_owned()).collect()
    };
    // Spark's output folder may be given itself, not only the directory around it.
    let is_table = listed
        .iter()
        .map(path)
        .any(|path| path.first().is_some_and(|top| top == "_SUCCESS" || path.len() > 1 && top.contains('=')));
    let rank = |extension: &str| EXTENSIONS.iter().position(|own| *own == extension);
    let mut tables: BTreeMap<String, Table> = BTreeMap::new();
    for meta in listed {
        let mut folders = path(&meta);
        let Some(file) = folders.pop() else { continue };
        let is_hidden = file.starts_with(['.', '_'])
            || folders
                .iter()
                .any(|part| part.starts_with('.') || part.starts_with('_') && !part.contains('='));
        let Some(extension) = extension(&file).filter(|_| !is_hidden) else { continue };
        let is_file = !is_table && folders.is_empty();
        let entry = (!is_table).then(|| if is_file { file } else { folders.remove(0) });
        let mut url = url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(&entry).extend((!is_file).then_some(""));
        }
        let name = table_name(entry.as_deref().or(root.prefix().filename()).unwrap_or_default());
        let new = || Table { url: url.clone(), extension, files: Vec::new() };
        let table = tables.entry(name.clone()).or_insert_with(new);
        if rank(extension) < rank(table.extension) {
            *table = new();
        }
        if table.extension == extension && table.url != url {
            return exec_err!("both {} and {url} would be table {name}", table.url);
        }
        table.files.extend((table.extension == extension).then_some(File { meta, folders }));
    }
    Ok(tables)
}

fn url(location: &str) -> Result<Url> {
    let invalid = |why: &dyn std::fmt::Display| exec_datafusion_err!("--data {location}: {why}");
    if location.contains("://") {
        return Url::parse(location).map_err(|error| invalid(&error));
    }
    let path = std::path::absolute(location).map_err(|error| invalid(&error))?;
    if let Some((folder, name)) = path.parent().zip(path.file_name()).filter(|_| path.is_file()) {
        return Url::from_file_path(folder.canonicalize()?.join(name)).map_err(|()| invalid(&"not a file"));
    }
    let path = path.canonicalize().map_err(|error| invalid(&error))?;
    // Listing passes over a link whose target is gone, and the table would silently be missing.
    for entry in std::fs::read_dir(&path).map_err(|error| invalid(&error))? {
        let file = entry?.path();
        if file.to_string_lossy().ends_with(PARQUET) && !file.exists() {
            return exec_err!("{} is missing", file.display());
        }
    }
    Url::from_directory_path(path).map_err(|()| invalid(&"not a directory"))
}

async fn open(
    ctx: &SessionContext,
    store: &Arc<dyn ObjectStore>,
    Table { url, extension, files }: &Table,
) -> Result<Arc<dyn TableProvider>> {
    let state = ctx.state();
    let spelled = spelled_extension(files[0].meta.location.as_ref());
    if let Some(other) = files.iter().find(|file| !file.meta.location.as_ref().ends_with(spelled)) {
        return exec_err!(
            "{} must end in {spelled}, as the other files of its table do",
            other.meta.location
        );
    }
    let format = format::of(extension, &files[0].meta, store.as_ref(), &state).await?;
    let schemas: Vec<_> =
        files.iter().map(|file| format::schema(format.as_ref(), &file.meta, store, &state)).collect();
    let schemas: Vec<Schema> = futures::stream::iter(schemas).buffered(32).try_collect().await?;
    // The columns of a CSV file are read by position.
    if let Some(at) =
        schemas.iter().position(|own| extension.ends_with("sv") && !names(own).eq(names(&schemas[0])))
    {
        return exec_err!("{} has other columns than {}", files[at].meta.location, files[0].meta.location);
    }
    let (schema, partitions) = (Schema::try_merge(schemas)?, partitions::columns(files)?);
    // Some writers repeat a partition's column inside the files.
    let in_files = schema
        .fields()
        .iter()
        .filter(|field| *extension != PARQUET || partitions.iter().all(|(name, _)| name != field.name()));
    let schema = Schema::new(in_files.cloned().collect::<Vec<_>>());

    // DataFusion matches this against no name that has a `=`.
    let has_plain_names =
        files.iter().all(|file| file.meta.location.filename().is_some_and(|name| !name.contains('=')));
    let unhidden = glob::Pattern::new("[!_.]*").ok().filter(|_| has_plain_names && url.path().ends_with('/'));
    let options =
        ListingOptions::new(format).with_file_extension(spelled).with_table_partition_cols(partitions);
    let config = ListingTableConfig::new(ListingTableUrl::try_new(url.clone(), unhidden)?)
        .with_listing_options(options)
        .with_schema(Arc::new(schema));
    let table =
        ListingTable::try_new(config)?.with_cache(ctx.runtime_env().cache_manager.get_file_statistic_cache());
    let has_escapes = files.iter().flat_map(|file| &file.folders).any(|folder| folder.contains('%'));
    Ok(if has_escapes { Arc::new(partitions::Escaped(table)) } else { Arc::new(table) })
}

fn names(schema: &Schema) -> impl Iterator<Item = &String> {
    schema.fields().iter().map(|field| field.name())
}
