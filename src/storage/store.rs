//! Where a database's files live: an object store, with durable writes if it is a local folder.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{GetOptions, GetRange, ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use url::Url;

use super::folder::{DiskHook, Draft, Folder};
use super::layout;
use crate::error::{Error, ErrorKind, Result};

pub struct Store {
    objects: Arc<dyn ObjectStore>,
    medium: Medium,
    /// How messages name the database.
    label: String,
}

enum Medium {
    Memory,
    Folder(Arc<Folder>),
    Remote,
}

/// Some of a file's bytes. The last come with what must be held until the file exists.
pub(super) enum Portion<Guard> {
    More(Bytes),
    Last(Bytes, Guard),
}

/// The store behind a URL, and the path within it. Credentials come from the environment.
pub fn remote_store(url: &Url) -> Result<(Arc<dyn ObjectStore>, Path)> {
    let settings = std::env::vars_os()
        .filter_map(|(key, value)| Some((key.into_string().ok()?.to_ascii_lowercase(), value.into_string().ok()?)));
    // Unprefixed names, such as TOKEN or ENDPOINT, would be taken for settings too.
    let settings =
        settings.filter(|(key, _)| ["aws_", "azure_", "google_"].iter().any(|prefix| key.starts_with(prefix)));
    let (store, path) = object_store::parse_url_opts(url, settings)
        .map_err(|error| Error::invalid(format!("can't use {url}: {error}")))?;
    Ok((store.into(), path))
}

impl Store {
    pub fn memory() -> Self {
        Self::new(Arc::new(InMemory::new()), Medium::Memory, "memory".into())
    }

    pub fn folder(root: PathBuf, hook: Option<DiskHook>) -> Result<Self> {
        let label = root.display().to_string();
        let unusable = |problem: &dyn std::fmt::Display| {
            Error::invalid(format!("can't use '{label}' as a database folder: {problem}"))
        };
        let root = std::path::absolute(&root).map_err(|error| unusable(&error))?;
        if root.exists() && !root.is_dir() {
            return Err(unusable(&"it is a file"));
        }
        // Object paths can't hold "..", so resolve as much of the path as exists.
        let existing = root.ancestors().find(|folder| folder.exists()).unwrap_or(&root);
        let root = existing
            .canonicalize()
            .map_err(|error| unusable(&error))?
            .join(root.strip_prefix(existing).unwrap_or(&root));
        let prefix = Path::from_absolute_path(&root).map_err(|error| unusable(&error))?;
        Ok(Self::new(
            Arc::new(PrefixStore::new(LocalFileSystem::new(), prefix)),
            Medium::Folder(Arc::new(Folder::new(root, hook))),
            label,
        ))
    }

    pub fn remote(objects: Arc<dyn ObjectStore>, prefix: Path, label: String) -> Self {
        Self::new(Arc::new(PrefixStore::new(objects, prefix)), Medium::Remote, label)
    }

    fn new(objects: Arc<dyn ObjectStore>, medium: Medium, label: String) -> Self {
        Self { objects, medium, label }
    }

    pub fn label(&self) -> &str {
        &self.label
    }

    /// A file's name as messages give it.
    pub(super) fn describe(&self, name: &str) -> String {
        format!("{}/{name}", self.label.trim_end_matches('/'))
    }

    pub(super) fn local(&self) -> Option<&Arc<Folder>> {
        if let Medium::Folder(folder) = &self.medium { Some(folder) } else { None }
    }

    pub(super) fn is_remote(&self) -> bool {
        matches!(self.medium, Medium::Remote)
    }

    pub(super) fn is_memory(&self) -> bool {
        matches!(self.medium, Medium::Memory)
    }

    pub(super) fn failed_sync(&self) -> Option<&Error> {
        self.local()?.failed_sync()
    }

    pub(super) fn unlock(&self) {
        self.local().inspect(|folder| folder.unlock());
    }

    /// Runs blocking work on the folder, if this store is one.
    pub(super) async fn in_folder<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Folder) -> Result<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let Some(folder) = self.local().cloned() else { return Ok(None) };
        spawn_blocking(move || work(&folder).map(Some)).await?
    }

    /// Writes or replaces a whole file. Durable on return.
    pub(super) async fn put(&self, name: &str, bytes: Bytes) -> Result<()> {
        let (sender, portions) = mpsc::unbounded_channel();
        let _ = sender.send(Portion::Last(bytes, ()));
        self.put_portions(name, portions).await
    }

    /// Writes or replaces a file, durable on return. Nothing changes if the last portion never comes.
    pub(super) async fn put_portions<Guard>(
        &self,
        name: &str,
        mut portions: mpsc::UnboundedReceiver<Portion<Guard>>,
    ) -> Result<()> {
        let (mut unwritten, mut draft, mut syncing) = (Vec::new(), None, None::<tokio::task::JoinHandle<_>>);
        while let Some(portion) = portions.recv().await {
            let (bytes, guard) = match portion {
                Portion::More(bytes) => (bytes, None),
                Portion::Last(bytes, guard) => (bytes, Some(guard)),
            };
            unwritten.push(bytes);
            let Some(folder) = self.local().cloned() else {
                if guard.is_some() {
                    self.objects.put(&name.into(), PutPayload::from_iter(unwritten)).await?;
                    return Ok(());
                }
                continue;
            };
            if guard.is_none() && !portions.is_empty() {
                continue;
            }
            let (name, bytes, begun) = (name.to_owned(), std::mem::take(&mut unwritten), draft.take());
            let write = move || {
                let draft = begun.map_or_else(|| Draft::new(folder, &name).map(Arc::new), Ok)?;
                bytes.iter().try_for_each(|bytes| draft.append(bytes)).map(|()| draft)
            };
            let written = Arc::clone(draft.insert(spawn_blocking(write).await??));
            if let Some(sync) = syncing.take_if(|sync| guard.is_some() || sync.is_finished()) {
                sync.await??;
            }
            if guard.is_some() {
                return spawn_blocking(move || written.publish()).await?;
            }
            // The disk works while the rest is encoded, which leaves little for the last sync.
            syncing.get_or_insert_with(|| spawn_blocking(move || written.sync()));
        }
        Ok(())
    }

    /// Creates an object unless someone else has, and says whether it is ours. `bytes` must be unique
    /// to this caller. After an error it is unknown whether the object exists, or will.
    pub(super) async fn claim(&self, name: &str, bytes: Bytes) -> Result<bool> {
        const ATTEMPTS: usize = 3;
        let mut outcome = Ok(false);
        for _ in 0..ATTEMPTS {
            let Err(error) = self.objects.put_opts(&name.into(), bytes.clone().into(), PutMode::Create.into()).await
            else {
                return Ok(true);
            };
            // The reply may have been lost, or the client's own retry may have met the first try.
            outcome = match self.read(name, 0).await {
                Ok(Some(stored)) => return Ok(stored == bytes),
                Ok(None) | Err(_) => Err(error.into()),
            };
        }
        outcome
    }

    /// A file from `offset` on, or `None` if it does not exist.
    pub(super) async fn read(&self, name: &str, offset: u64) -> Result<Option<Bytes>> {
        let local_name = name.to_owned();
        if let Some(bytes) = self.in_folder(move |folder| folder.read(&local_name, offset)).await? {
            return Ok(bytes.map(Bytes::from));
        }
        let options = GetOptions { range: (offset > 0).then_some(GetRange::Offset(offset)), ..GetOptions::default() };
        found(async { self.objects.get_opts(&name.into(), options).await?.bytes().await }.await)
    }

    pub(super) async fn read_ranges(&self, name: &str, ranges: &[Range<u64>]) -> Result<Option<Vec<Bytes>>> {
        let (local_name, local_ranges) = (name.to_owned(), ranges.to_vec());
        if let Some(parts) = self.in_folder(move |folder| folder.read_ranges(&local_name, &local_ranges)).await? {
            return Ok(parts);
        }
        found(self.objects.get_ranges(&name.into(), ranges).await)
    }

    pub(super) async fn head(&self, name: &str) -> Result<Option<object_store::ObjectMeta>> {
        found(self.objects.head(&name.into()).await)
    }

    /// The names and sizes under a folder. Those that sort up to `after` may be left out.
    pub(super) async fn list(&self, folder: &'static str, after: &str) -> Result<Vec<(String, u64)>> {
        if let Some(entries) = self.in_folder(move |local| local.list(folder)).await? {
            return Ok(entries);
        }
        let listing = if after.is_empty() {
            self.objects.list(Some(&folder.into()))
        } else {
            self.objects.list_with_offset(Some(&folder.into()), &after.into())
        };
        Ok(listing.map_ok(|object| (object.location.to_string(), object.size)).try_collect().await?)
    }

    /// The numbers and sizes of the log files or manifests from `first` on, in order.
    pub(super) async fn list_numbered(&self, folder: &'static str, first: u64) -> Result<Vec<(u64, u64)>> {
        let after = first.checked_sub(1).map(|before| layout::numbered(folder, before)).unwrap_or_default();
        let entries = self.list(folder, &after).await?.into_iter();
        let mut numbers: Vec<_> = entries
            .filter_map(|(name, size)| Some((layout::number_of(folder, &name)?, size)))
            .filter(|(number, _)| *number >= first)
            .collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub(super) async fn delete(&self, name: &str) -> Result<()> {
        let local_name = name.to_owned();
        if self.in_folder(move |folder| folder.remove(&local_name)).await?.is_none() {
            found(self.objects.delete(&name.into()).await)?;
        }
        Ok(())
    }

    pub(super) async fn delete_all(&self, names: Vec<String>) -> Result<()> {
        const CONCURRENT_DELETES: usize = 16;
        futures::stream::iter(names.into_iter().map(Ok))
            .try_for_each_concurrent(CONCURRENT_DELETES, |name| async move { self.delete(&name).await })
            .await
    }
}

fn found<T>(result: object_store::Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        Err(error) => Err(Error::new(ErrorKind::Storage, error)),
    }
}
