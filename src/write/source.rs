//! Finding and reading the Parquet files that `COPY … FROM` names.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use datafusion::execution::SessionState;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::{StreamExt, TryStreamExt, stream};
use glob::{MatchOptions, Pattern};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::file::metadata::{FooterTail, ParquetMetaDataReader};
use url::Url;

use crate::catalog::{TableDef, stored_type};
use crate::error::{Error, Result, refuse};
use crate::exec::{self, BATCH_ROWS, Batches};
use crate::storage::{read_row_group, remote_store};
use crate::table::Conform;

const CONCURRENT_FOOTERS: usize = 16;
const GLOB_CHARACTERS: [char; 3] = ['*', '?', '['];
const MATCHING: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

/// The store for a URL: the one registered in `runtime`, or else one set up from the environment.
pub fn store_for(runtime: &RuntimeEnv, url: &Url) -> Result<Arc<dyn ObjectStore>> {
    if let Ok(registered) = runtime.object_store_registry.get_store(url) {
        return Ok(registered);
    }
    let (store, _) = remote_store(url)?;
    runtime.register_object_store(url, Arc::clone(&store));
    Ok(store)
}

struct Found {
    store: Arc<dyn ObjectStore>,
    path: Path,
    /// As messages give it.
    name: String,
}

pub struct SourceFile {
    found: Found,
    metadata: ArrowReaderMetadata,
}

/// Opens the files that each location names: a file, a folder's Parquet files at any depth, or a glob.
pub async fn find_files(runtime: &RuntimeEnv, locations: &[String]) -> Result<Vec<SourceFile>> {
    let (mut files, mut seen) = (Vec::new(), std::collections::HashSet::new());
    for location in locations {
        let found = match Url::parse(location).ok().filter(|_| location.contains("://")) {
            Some(url) if url.scheme() != "file" => find_remote(runtime, location).await?,
            url => {
                let path = url.and_then(|url| url.to_file_path().ok()).unwrap_or_else(|| location.into());
                tokio::task::spawn_blocking(move || find_local(path)).await??
            }
        };
        if found.is_empty() {
            refuse!("no Parquet file is found at '{location}'");
        }
        files.extend(found.into_iter().filter(|file| seen.insert((file.store.to_string(), file.path.clone()))));
    }
    stream::iter(files).map(SourceFile::open).buffered(CONCURRENT_FOOTERS).try_collect().await
}

/// Whether a path under a folder is data. Writers mark their unfinished work with `.` or `_`.
fn is_data(relative: &str) -> bool {
    let extension = relative.rsplit_once('.').map(|(_, extension)| extension.to_ascii_lowercase());
    matches!(extension.as_deref(), Some("parquet" | "parq" | "pq"))
        && !relative.split('/').any(|name| name.starts_with(['.', '_']))
}

fn find_local(location: PathBuf) -> Result<Vec<Found>> {
    let matches = |pattern: &str| -> Result<Vec<PathBuf>> {
        let paths = glob::glob_with(pattern, MATCHING)
            .map_err(|error| Error::invalid(format!("'{pattern}' is not a valid glob: {error}")))?;
        paths.map(|path| path.map_err(Error::invalid)).collect()
    };
    let mut paths = Vec::new();
    for path in if location.exists() { vec![location] } else { matches(&location.to_string_lossy())? } {
        if !path.is_dir() {
            paths.push(path);
            continue;
        }
        // The glob crate drops "./" from its results, which would defeat the prefix below.
        let folder = path.canonicalize().map_err(Error::invalid)?;
        let inside = matches(&format!("{}/**/*", Pattern::escape(&folder.to_string_lossy())))?;
        paths.extend(inside.into_iter().filter(|file| {
            file.strip_prefix(&folder).is_ok_and(|relative| is_data(&relative.to_string_lossy())) && !file.is_dir()
        }));
    }
    let store: Arc<dyn ObjectStore> = Arc::new(LocalFileSystem::new());
    let found = |path: PathBuf| {
        Ok(Found {
            store: Arc::clone(&store),
            path: Path::from_filesystem_path(&path).map_err(Error::invalid)?,
            name: path.display().to_string(),
        })
    };
    paths.into_iter().map(found).collect()
}

async fn find_remote(runtime: &RuntimeEnv, location: &str) -> Result<Vec<Found>> {
    let (base, pattern) = match location.find(GLOB_CHARACTERS).and_then(|at| location[..at].rfind('/')) {
        Some(slash) => (&location[..slash], Some(Pattern::new(&location[slash + 1..]).map_err(Error::invalid)?)),
        None => (location.trim_end_matches('/'), None),
    };
    let url = Url::parse(base).map_err(|error| Error::invalid(format!("'{location}' is not a valid URL: {error}")))?;
    let (store, prefix) = (store_for(runtime, &url)?, Path::from_url_path(url.path()).map_err(Error::invalid)?);
    if pattern.is_none() && !location.ends_with('/') && !prefix.as_ref().is_empty() {
        match store.head(&prefix).await {
            Ok(_) => return Ok(vec![Found { store, path: prefix, name: location.to_owned() }]),
            Err(object_store::Error::NotFound { .. }) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let mut paths: Vec<Path> = store.list(Some(&prefix)).map_ok(|object| object.location).try_collect().await?;
    paths.sort();
    let found = |path: Path| {
        let relative = path.as_ref().strip_prefix(prefix.as_ref())?.trim_start_matches('/');
        let name = format!("{base}/{relative}");
        pattern
            .as_ref()
            .map_or_else(|| is_data(relative), |pattern| pattern.matches_with(relative, MATCHING))
            .then(|| Found { store: Arc::clone(&store), name, path: path.clone() })
    };
    Ok(paths.into_iter().filter_map(found).collect())
}

impl SourceFile {
    async fn open(found: Found) -> Result<Self> {
        let read_metadata = async {
            let size = found.store.head(&found.path).await?.size;
            let not_parquet = || Error::invalid("it is not a Parquet file, or its end is cut off");
            let tail_start = size.checked_sub(8).ok_or_else(not_parquet)?;
            let tail = FooterTail::try_from(&found.store.get_range(&found.path, tail_start..size).await?[..])
                .map_err(|_| not_parquet())?;
            let start = tail_start.checked_sub(tail.metadata_length() as u64).ok_or_else(not_parquet)?;
            let parquet = Arc::new(ParquetMetaDataReader::decode_metadata(
                &found.store.get_range(&found.path, start..tail_start).await?,
            )?);
            let as_written = ArrowReaderMetadata::try_new(Arc::clone(&parquet), ArrowReaderOptions::new())?;
            // Text is decoded straight into the form that tables hold.
            let as_view = |field: &FieldRef| match field.data_type() {
                text if !text.is_null() && stored_type(text) == DataType::Utf8View => {
                    field.as_ref().clone().with_data_type(DataType::Utf8View)
                }
                _ => field.as_ref().clone(),
            };
            let schema = Schema::new(as_written.schema().fields().iter().map(as_view).collect::<Vec<_>>());
            Ok::<_, Error>(ArrowReaderMetadata::try_new(
                parquet,
                ArrowReaderOptions::new().with_schema(Arc::new(schema)),
            )?)
        };
        let metadata = read_metadata.await.map_err(|error| error.within(&found.name))?;
        Ok(Self { found, metadata })
    }

    pub fn schema(&self) -> &SchemaRef {
        self.metadata.schema()
    }

    fn conform(&self, state: &SessionState, table: &Arc<TableDef>) -> Result<Conform> {
        let in_file = |name: &str| self.schema().fields().iter().any(|field| field.name().eq_ignore_ascii_case(name));
        for (name, _) in self.found.path.as_ref().split('/').filter_map(|folder| folder.split_once('=')) {
            if !in_file(name) && table.schema.fields().iter().any(|field| field.name().eq_ignore_ascii_case(name)) {
                refuse!(
                    "column {name} is in a folder's name and not in the file, and such partition folders are not read"
                );
            }
        }
        Conform::by_name(state, table, self.schema())
    }
}

/// The files' rows, fitted to `table`, as up to `count` streams of neighbouring row groups.
pub fn read_files(
    state: &SessionState,
    table: &Arc<TableDef>,
    files: Vec<SourceFile>,
    count: usize,
) -> Result<Vec<Batches>> {
    let mut row_groups = Vec::new();
    for file in files {
        let source = Arc::new((file.conform(state, table).map_err(|error| error.within(&file.found.name))?, file));
        let sizes = source.1.metadata.metadata().row_groups().iter().map(|group| group.num_rows().unsigned_abs());
        row_groups.extend(
            sizes.enumerate().filter(|(_, rows)| *rows > 0).map(|(at, rows)| ((Arc::clone(&source), at), rows)),
        );
    }
    let read = |(source, row_group): (Arc<(Conform, SourceFile)>, usize)| async move {
        let Found { store, path, name } = &source.1.found;
        let fetch = |ranges: Vec<Range<u64>>| async move { Ok(store.get_ranges(path, &ranges).await?) };
        let decoder = read_row_group(source.1.metadata.clone(), row_group, ProjectionMask::all(), BATCH_ROWS, fetch)
            .await
            .map_err(|error| error.within(name))?;
        let fit = move |batch: Result<_, _>| {
            batch
                .map_err(Error::from)
                .and_then(|batch| source.0.apply(&batch))
                .map_err(|error| error.within(&source.1.found.name))
        };
        Ok::<_, Error>(stream::iter(decoder.into_iter().flatten().map(fit)))
    };
    Ok(exec::shares(row_groups, count)
        .into_iter()
        .map(|share| stream::iter(share).then(read).try_flatten().boxed())
        .collect())
}
