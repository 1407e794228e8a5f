//! Durable changes to a local folder. object_store's own local store never syncs.
//!
//! Every change goes through [`Folder::call`], which owns two rules: nothing is changed without the
//! writer's lock, and nothing at all after a failed sync, since the kernel may have dropped the bytes.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;

use super::layout::UNFINISHED;
use super::resident::{open_resident, read_after};
use crate::error::{Error, ErrorKind, Result};

/// A kind of change to the local disk.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskCall {
    Create,
    Write,
    Truncate,
    Rename,
    Remove,
    Sync,
}

/// Stands between Runfold and the disk, so that tests can fail calls and track what was synced.
#[doc(hidden)]
pub type DiskHook = Arc<dyn Fn(DiskCall, &Path, &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> + Send + Sync>;

pub struct Folder {
    root: PathBuf,
    hook: Option<DiskHook>,
    /// A call in flight holds a copy, so the lock outlasts every change made under it.
    lock: Mutex<Option<Arc<File>>>,
    failed_sync: OnceLock<Error>,
}

/// A file open for writing.
pub struct OpenFile {
    file: File,
    path: PathBuf,
}

fn failure(path: &Path, error: io::Error) -> Error {
    Error::new(ErrorKind::Storage, format!("{}: {error}", path.display()))
}

impl Folder {
    pub fn new(root: PathBuf, hook: Option<DiskHook>) -> Self {
        Self { root, hook, lock: Mutex::new(None), failed_sync: OnceLock::new() }
    }

    pub fn failed_sync(&self) -> Option<&Error> {
        self.failed_sync.get()
    }

    /// Becomes the folder's writer, creating it if need be. Returns false if it has one.
    pub fn try_lock(&self) -> Result<bool> {
        let missing: Vec<&Path> = self.root.ancestors().take_while(|folder| !folder.exists()).collect();
        fs::create_dir_all(&self.root).map_err(|error| failure(&self.root, error))?;
        let handle = File::open(&self.root).map_err(|error| failure(&self.root, error))?;
        match handle.try_lock() {
            Ok(()) => *self.lock.lock() = Some(Arc::new(handle)),
            Err(TryLockError::WouldBlock) => return Ok(false),
            Err(TryLockError::Error(error)) => return Err(failure(&self.root, error)),
        }
        missing.into_iter().try_for_each(|created| self.sync_parent(created))?;
        Ok(true)
    }

    /// Lets an executor add files under the lock that its coordinator holds.
    pub fn assist(&self) -> Result<()> {
        *self.lock.lock() = Some(Arc::new(File::open(&self.root).map_err(|error| failure(&self.root, error))?));
        Ok(())
    }

    pub fn unlock(&self) {
        self.lock.lock().take();
    }

    fn call<T>(&self, call: DiskCall, path: &Path, mut run: impl FnMut() -> io::Result<T>) -> Result<T> {
        let _lock = self.lock.lock().clone().ok_or_else(|| Error::new(ErrorKind::Closed, "the database is closed"))?;
        if let Some(error) = self.failed_sync() {
            return Err(error.clone());
        }
        let outcome = match &self.hook {
            None => run(),
            Some(hook) => {
                let mut value = Err(io::ErrorKind::Interrupted.into());
                hook(call, path, &mut || run().map(|made| value = Ok(made))).and(value)
            }
        };
        outcome.map_err(|error| match call {
            DiskCall::Sync => {
                let message = format!(
                    "syncing {} failed ({error}); no more writes are taken until the database is reopened",
                    path.display()
                );
                self.failed_sync.get_or_init(|| Error::new(ErrorKind::Closed, message)).clone()
            }
            _ => failure(path, error),
        })
    }

    fn sync_parent(&self, path: &Path) -> Result<()> {
        path.parent().map_or(Ok(()), |parent| self.sync_path(parent))
    }

    fn sync_path(&self, path: &Path) -> Result<()> {
        let handle = File::open(path).map_err(|error| failure(path, error))?;
        self.call(DiskCall::Sync, path, || handle.sync_all())
    }

    /// Makes sure that a subfolder exists and that its entries are durable.
    pub fn settle(&self, name: &str) -> Result<()> {
        let path = self.root.join(name);
        self.call(DiskCall::Create, &path, || fs::create_dir_all(&path))?;
        self.sync_path(&path)
    }

    /// Opens a file, creating it durably if it is absent, and cuts it to `length`.
    pub fn open(&self, name: &str, length: u64) -> Result<OpenFile> {
        let file = self.create(self.root.join(name))?;
        self.truncate(&file, length)?;
        self.sync_parent(&file.path)?;
        Ok(file)
    }

    fn create(&self, path: PathBuf) -> Result<OpenFile> {
        let file = self
            .call(DiskCall::Create, &path, || File::options().write(true).create(true).truncate(false).open(&path))?;
        Ok(OpenFile { file, path })
    }

    pub fn write(&self, to: &OpenFile, offset: u64, bytes: &[u8]) -> Result<()> {
        self.call(DiskCall::Write, &to.path, || to.file.write_all_at(bytes, offset))
    }

    /// Durable on return.
    pub fn truncate(&self, file: &OpenFile, length: u64) -> Result<()> {
        self.call(DiskCall::Truncate, &file.path, || file.file.set_len(length))?;
        self.sync(file)
    }

    pub fn sync(&self, file: &OpenFile) -> Result<()> {
        self.call(DiskCall::Sync, &file.path, || file.file.sync_data())
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.root.join(name);
        self.call(DiskCall::Remove, &path, || absent_as_none(fs::remove_file(&path)).map(drop))
    }

    /// A file from `offset` to wherever it ends, though a writer may be changing its length.
    pub fn read(&self, name: &str, offset: u64) -> Result<Option<Vec<u8>>> {
        let (path, mut bytes) = (self.root.join(name), Vec::new());
        let read = File::open(&path)
            .and_then(|mut file| file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_to_end(&mut bytes)));
        Ok(absent_as_none(read).map_err(|error| failure(&path, error))?.map(|_| bytes))
    }

    pub fn read_ranges(&self, name: &str, ranges: &[Range<u64>]) -> Result<Option<Vec<Bytes>>> {
        let path = self.root.join(name);
        let read = |file: File| ranges.iter().map(|range| read_after(&[], &file, range).map(Bytes::from)).collect();
        absent_as_none(File::open(&path).and_then(read)).map_err(|error| failure(&path, error))
    }

    pub fn open_resident(&self, name: &str, ranges: &[Range<u64>]) -> Option<File> {
        open_resident(&self.root.join(name), ranges)
    }

    /// The entries of a subfolder, with their sizes. Empty if it does not exist.
    pub fn list(&self, name: &str) -> Result<Vec<(String, u64)>> {
        let path = self.root.join(name);
        let list = || -> io::Result<_> {
            let mut found = Vec::new();
            for entry in absent_as_none(fs::read_dir(&path))?.into_iter().flatten() {
                let entry = entry?;
                let size = absent_as_none(entry.metadata())?.map(|metadata| metadata.len());
                found.extend(
                    size.map(|size| (Path::new(name).join(entry.file_name()).to_string_lossy().into_owned(), size)),
                );
            }
            Ok(found)
        };
        list().map_err(|error| failure(&path, error))
    }

    /// Takes a reader's shared lock on a file. `None` if the file is gone.
    pub fn share(&self, name: &str) -> Result<Option<File>> {
        let path = self.root.join(name);
        absent_as_none(File::open(&path).and_then(|file| file.lock_shared().map(|()| file)))
            .map_err(|error| failure(&path, error))
    }

    /// Runs `action` while keeping readers off a file. Returns false instead if one holds it.
    pub fn unless_shared(&self, name: &str, action: impl FnOnce() -> Result<()>) -> Result<bool> {
        let path = self.root.join(name);
        let file = File::open(&path).map_err(|error| failure(&path, error))?;
        match file.try_lock() {
            Ok(()) => action().map(|()| true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(failure(&path, error)),
        }
    }
}

/// A file being written, which appears complete or not at all.
pub struct Draft {
    folder: Arc<Folder>,
    name: String,
    file: OpenFile,
    length: AtomicU64,
    is_renamed: AtomicBool,
}

impl Draft {
    pub fn new(folder: Arc<Folder>, name: &str) -> Result<Self> {
        let file = folder.create(folder.root.join(format!("{name}{UNFINISHED}")))?;
        Ok(Self { folder, name: name.to_owned(), file, length: 0.into(), is_renamed: false.into() })
    }

    pub fn append(&self, bytes: &[u8]) -> Result<()> {
        self.folder.write(&self.file, self.length.fetch_add(bytes.len() as u64, Ordering::Relaxed), bytes)
    }

    pub fn sync(&self) -> Result<()> {
        self.folder.sync(&self.file)
    }

    /// Durable on return.
    pub fn publish(&self) -> Result<()> {
        let (folder, path) = (&self.folder, self.folder.root.join(&self.name));
        folder.truncate(&self.file, self.length.load(Ordering::Relaxed))?;
        folder.call(DiskCall::Rename, &path, || fs::rename(&self.file.path, &path))?;
        self.is_renamed.store(true, Ordering::Relaxed);
        folder.sync_parent(&path)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !*self.is_renamed.get_mut() {
            // Gives back the space on a full disk. If this fails too, the next open sweeps the draft.
            let _ = self.folder.remove(&format!("{}{UNFINISHED}", self.name));
        }
    }
}

fn absent_as_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
