//! Finding the files that a path, folder, glob or URL names.

use std::collections::HashSet;
use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::execution::SessionState;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::TryStreamExt;
use glob::{MatchOptions, Pattern};
use object_store::local::LocalFileSystem;
use object_store::path::Path as ObjectPath;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use url::{Position, Url};

use super::options::Compression;
use super::{FileAccess, Format, ReadOptions};
use crate::catalog::FileRecord;
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::storage::remote_store;

const GLOB_CHARACTERS: [char; 3] = ['*', '?', '['];
const MATCHING: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };
const UNFINISHED: [&str; 6] = ["tmp", "partial", "crdownload", "crc", "swp", "inprogress"];
/// These mean unfinished only at the very end, since `room.temp.csv` and `sales.part.1.csv` are data.
const UNFINISHED_IF_LAST: [&str; 3] = ["~", ".temp", ".part"];
const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";

/// The store for a URL: the one registered in `runtime`, or else one set up from the environment.
pub fn store_for(runtime: &RuntimeEnv, url: &Url) -> Result<Arc<dyn ObjectStore>> {
    if let Ok(registered) = runtime.object_store_registry.get_store(url) {
        return Ok(registered);
    }
    let (store, _) = remote_store(url)?;
    runtime.register_object_store(url, Arc::clone(&store));
    Ok(store)
}

/// A file as it was when it was found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SourceFile {
    /// As messages give it.
    pub name: String,
    address: Address,
    pub bytes: u64,
    /// In nanoseconds since 1970.
    modified: i64,
    e_tag: Option<String>,
    /// How many of the folders above it were found, and not named.
    depth: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Address {
    /// Canonical.
    Local(PathBuf),
    Remote {
        bucket: String,
        key: String,
    },
}

/// A value from a folder named `column=value`.
pub(super) struct FolderValue {
    pub column: String,
    pub value: Option<String>,
    /// Whether the location spelled the folder out, so that a table need not have its column.
    pub was_named: bool,
}

fn nanoseconds(time: impl Into<DateTime<Utc>>) -> i64 {
    time.into().timestamp_nanos_opt().unwrap_or_default()
}

/// The format and the compression that a name's extensions give.
fn extensions(name: &str) -> (Option<Format>, Option<Compression>) {
    let mut endings = name.rsplit('/').next().unwrap_or(name).rsplit('.').peekable();
    let compression = endings.peek().copied().and_then(Compression::named).inspect(|_| _ = endings.next());
    (endings.next().filter(|_| endings.next().is_some()).and_then(Format::of_extension), compression)
}

impl SourceFile {
    /// The same for every way of naming the file.
    pub fn identity(&self) -> String {
        match &self.address {
            Address::Local(path) => path.display().to_string(),
            Address::Remote { bucket, key } => format!("{bucket}/{key}"),
        }
    }

    pub fn local_path(&self) -> Option<&Path> {
        if let Address::Local(path) = &self.address { Some(path) } else { None }
    }

    /// Differs after any write to the file.
    pub fn version(&self) -> (u64, i64) {
        (self.bytes, self.modified)
    }

    pub(super) fn format(&self, options: &ReadOptions) -> Format {
        options.format.or(extensions(&self.name).0).unwrap_or(Format::Parquet)
    }

    pub(super) fn compression(&self, options: &ReadOptions) -> Compression {
        options.compression.or(extensions(&self.name).1).unwrap_or(Compression::None)
    }

    pub(super) fn object(&self, runtime: &RuntimeEnv) -> Result<(Arc<dyn ObjectStore>, ObjectPath)> {
        Ok(match &self.address {
            Address::Local(path) => {
                (Arc::new(LocalFileSystem::new()), ObjectPath::from_absolute_path(path).map_err(Error::invalid)?)
            }
            Address::Remote { bucket, key } => (
                store_for(runtime, &Url::parse(bucket).map_err(Error::invalid)?)?,
                ObjectPath::parse(key).map_err(Error::invalid)?,
            ),
        })
    }

    pub(super) fn folder_values(&self) -> Vec<FolderValue> {
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let of_folder = |(above, folder): (usize, _)| {
            let (column, value) = str::split_once(folder, '=').filter(|(column, _)| !column.is_empty())?;
            let value = (value != NULL_PARTITION).then(|| decoded(value));
            Some(FolderValue { column: decoded(column), value, was_named: above >= self.depth })
        };
        let mut values: Vec<_> = self.name.rsplit('/').skip(1).enumerate().filter_map(of_folder).collect();
        values.reverse();
        values
    }

    /// What stays the same when a file is only touched or copied over itself.
    pub async fn fingerprint(&self) -> Result<Option<String>> {
        let Some(path) = self.local_path().map(Path::to_owned) else { return Ok(self.e_tag.clone()) };
        let hash = move || {
            let (mut file, mut hasher) = (
                std::io::BufReader::with_capacity(1 << 17, std::fs::File::open(path)?),
                xxhash_rust::xxh3::Xxh3::new(),
            );
            while let read @ [_, ..] = file.fill_buf()? {
                let length = read.len();
                hasher.update(read);
                file.consume(length);
            }
            Ok::<_, std::io::Error>(Some(format!("{:032x}", hasher.digest128())))
        };
        tokio::task::spawn_blocking(hash).await?.map_err(|error| Error::invalid(error).within(&self.name))
    }

    /// Whether it still has the bytes that the record was made of.
    pub async fn matches(&self, record: &FileRecord) -> Result<bool> {
        let is_same_version = (record.bytes, record.modified) == self.version() && self.e_tag.is_none();
        Ok(is_same_version || (record.bytes == self.bytes && self.fingerprint().await? == record.fingerprint))
    }

    /// Whether one of these records, which have its version, is of the same bytes at a path that they have left.
    pub async fn was_moved_from(&self, records: &[&Arc<FileRecord>]) -> bool {
        let version = |status: std::fs::Metadata| (status.len(), status.modified().map_or(0, nanoseconds));
        let has_left =
            |record: &&&Arc<FileRecord>| std::fs::metadata(&record.path).map(version).ok() != Some(self.version());
        let gone: Vec<_> = records.iter().filter(|_| self.local_path().is_some()).filter(has_left).collect();
        !gone.is_empty()
            && self.fingerprint().await.is_ok_and(|own| gone.iter().any(|record| record.fingerprint == own))
    }

    /// Refuses a file that was written to since it was found, as what was read of it may be a mixture.
    pub async fn check_unchanged(&self, runtime: &RuntimeEnv) -> Result<()> {
        let (store, path) = self.object(runtime)?;
        let now = store.head(&path).await?;
        let is_same = match &self.e_tag {
            // Listings and replies differ in their quotes, and in the precision of times.
            Some(tag) => now.e_tag.is_some_and(|now| now.trim_matches('"') == tag.trim_matches('"')),
            None => (now.size, nanoseconds(now.last_modified)) == self.version(),
        };
        if !is_same {
            refuse!("{}: it changed while it was being read, so none of it was loaded", self.name);
        }
        Ok(())
    }

    pub fn record(&self, fingerprint: Option<String>, outcome: Result<u64, &Error>) -> FileRecord {
        FileRecord {
            path: self.identity(),
            bytes: self.bytes,
            modified: self.modified,
            fingerprint,
            at: nanoseconds(Utc::now()),
            outcome: outcome.map_err(ToString::to_string),
        }
    }
}

/// The files at each location, in order and each once. Unless `may_be_none`, a location must have some.
pub async fn find_files(
    state: &SessionState,
    locations: &[String],
    options: &ReadOptions,
    may_be_none: bool,
) -> Result<Vec<SourceFile>> {
    let (access, mut files, mut seen) = (FileAccess::of(state.config()), Vec::new(), HashSet::new());
    for given in locations {
        let (location, format) = (access.resolve(given)?, options.format);
        let found = match Url::parse(&location).ok().filter(|_| location.contains("://")) {
            Some(url) if url.scheme() != "file" => find_remote(state.runtime_env(), &location, format).await?,
            url => {
                let path = url.and_then(|url| url.to_file_path().ok()).unwrap_or_else(|| location.into());
                tokio::task::spawn_blocking(move || find_local(&path, format)).await??
            }
        };
        if found.is_empty() && !may_be_none {
            refuse!("no data file is found at '{given}'");
        }
        found.iter().filter_map(SourceFile::local_path).try_for_each(|path| access.check(path))?;
        files.extend(found.into_iter().filter(|file| seen.insert(file.identity())));
    }
    Ok(files)
}

/// Whether a path that was found, and not named, is neither a marker nor a writer's unfinished work.
fn is_finished(relative: &str) -> bool {
    let is_hidden = |name: &str| name.starts_with(['.', '~']) || (name.starts_with('_') && !name.contains('='));
    let mut endings = relative.rsplit('/').next().unwrap_or(relative).split('.').skip(1);
    !relative.split('/').any(is_hidden)
        && !UNFINISHED_IF_LAST.iter().any(|ending| relative.to_ascii_lowercase().ends_with(ending))
        && !endings.any(|ending| UNFINISHED.contains(&ending.to_ascii_lowercase().as_str()))
}

/// Whether a file in a folder is one to load. A named format takes in the files that don't say theirs.
fn is_data(relative: &str, wanted: Option<Format>) -> bool {
    let has_extension = relative.rsplit('/').next().is_some_and(|name| name.contains('.') && !name.ends_with(".txt"));
    is_finished(relative)
        && match (extensions(relative).0, wanted) {
            (Some(format), _) => wanted.is_none_or(|wanted| wanted == format),
            (None, _) => wanted.is_some() && !has_extension,
        }
}

fn find_local(location: &Path, format: Option<Format>) -> Result<Vec<SourceFile>> {
    let matches = |pattern: &str| -> Result<Vec<PathBuf>> {
        let paths = glob::glob_with(pattern, MATCHING)
            .map_err(|error| Error::invalid(format!("'{pattern}' is not a valid glob: {error}")))?;
        paths.map(|path| path.map_err(|error| Error::new(ErrorKind::Storage, error))).collect()
    };
    let (pattern, is_glob) = (location.to_string_lossy(), !location.exists());
    // The glob crate drops "./" from its results.
    let names = |path: &Path| -> Vec<String> {
        let kept = path.components().filter(|name| *name != std::path::Component::CurDir);
        kept.map(|name| name.as_os_str().to_string_lossy().into_owned()).collect()
    };
    let named = names(location).iter().take_while(|name| !is_glob || !name.contains(GLOB_CHARACTERS)).count();
    let found = |path: &Path| names(path).get(named..).unwrap_or_default().join("/");
    let mut paths = Vec::new();
    for path in if is_glob { matches(&pattern)? } else { vec![location.to_owned()] } {
        if path.is_dir() {
            let inside = matches(&format!("{}/**/*", Pattern::escape(&path.to_string_lossy())))?;
            paths.extend(inside.into_iter().filter(|file| is_data(&found(file), format)));
        } else if !is_glob && !path.is_file() {
            refuse!("{pattern} is not a regular file; pipe it to runfold ingest instead");
        } else if is_finished(&found(&path)) {
            paths.push(path);
        }
    }
    let describe = |path: PathBuf| {
        // It may have been renamed since the folder was listed.
        let (real, status) = (path.canonicalize().ok()?, path.metadata().ok().filter(std::fs::Metadata::is_file)?);
        Some(SourceFile {
            name: path.display().to_string(),
            address: Address::Local(real),
            bytes: status.len(),
            modified: status.modified().map_or(0, nanoseconds),
            e_tag: None,
            depth: found(&path).matches('/').count(),
        })
    };
    Ok(paths.into_iter().filter_map(describe).collect())
}

async fn find_remote(runtime: &RuntimeEnv, location: &str, format: Option<Format>) -> Result<Vec<SourceFile>> {
    let (base, pattern) = match location.find(GLOB_CHARACTERS).and_then(|at| location[..at].rfind('/')) {
        Some(slash) => (&location[..slash], Some(Pattern::new(&location[slash + 1..]).map_err(Error::invalid)?)),
        None => (location.trim_end_matches('/'), None),
    };
    let url = Url::parse(base).map_err(|error| Error::invalid(format!("'{location}' is not a valid URL: {error}")))?;
    let (store, prefix) = (store_for(runtime, &url)?, ObjectPath::from_url_path(url.path()).map_err(Error::invalid)?);
    let bucket = &url[..Position::BeforePath];
    let describe = |object: &ObjectMeta, depth| SourceFile {
        name: format!("{bucket}/{}", object.location),
        address: Address::Remote { bucket: bucket.to_owned(), key: object.location.to_string() },
        bytes: object.size,
        modified: nanoseconds(object.last_modified),
        e_tag: object.e_tag.as_ref().map(|tag| tag.trim_matches('"').to_owned()),
        depth,
    };
    if pattern.is_none() && !location.ends_with('/') && !prefix.as_ref().is_empty() {
        match store.head(&prefix).await {
            Ok(object) => return Ok(vec![describe(&object, 0)]),
            Err(object_store::Error::NotFound { .. }) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let mut objects: Vec<ObjectMeta> = store.list(Some(&prefix)).try_collect().await?;
    objects.sort_by(|left, right| left.location.cmp(&right.location));
    let wanted = |object: &ObjectMeta| {
        let relative = object.location.as_ref().strip_prefix(prefix.as_ref())?.trim_start_matches('/');
        let is_wanted = match &pattern {
            Some(pattern) => pattern.matches_with(relative, MATCHING) && is_finished(relative),
            None => is_data(relative, format),
        };
        is_wanted.then(|| describe(object, relative.matches('/').count()))
    };
    Ok(objects.iter().filter_map(wanted).collect())
}
