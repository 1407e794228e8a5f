//! Opening, creating and closing a database.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{broadcast, watch};

use super::layout::{self, CLOSED, DATA, FORMAT_VERSION, LEASE, LOG, MANIFESTS, MARKER, check_format, numbered};
use super::lease::Lease;
use super::log::{Failure, Replay, Writer, frame, record};
use super::{Action, Duty, Edit, Files, Snapshot, Storage, Store, Tail};
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::memory::Memory;

/// A writer that was just dropped or killed may take a moment to let go of the folder.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
const MARKER_PREFIX: &str = "Runfold database, format ";
/// How many commits a listener may fall behind before it misses some.
const COMMIT_BACKLOG: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub read_only: bool,
    pub writer_lease: Duration,
    pub reader_grace: Duration,
}

impl Storage {
    pub async fn open(store: Store, memory: Memory, options: Options) -> Result<Arc<Self>> {
        let store = Arc::new(store);
        let files = Files::new(Arc::clone(&store), memory, options.read_only);
        let (mut replay, mut log) = (Replay::default(), Writer::new(Arc::clone(&store)));
        let exists = store.is_memory() || has_marker(&store).await?;
        if options.read_only {
            if store.is_memory() || !exists {
                refuse!("there is no database at {}", store.label());
            }
            let snapshot = replay.open(&files).await?;
            return Ok(Self::new(files, snapshot, log, Duty::Reader(replay.into())));
        }
        if exists {
            lock(&store).await?;
        } else {
            create(&store).await?;
        }
        let lease = if store.is_remote() {
            Some(Lease::acquire(&store, options.writer_lease).await?.ok_or_else(|| locked(&store))?)
        } else {
            None
        };
        let mut snapshot = Snapshot::default();
        if !store.is_memory() {
            match take_over(&files, &mut replay, log).await {
                Ok(taken) => (snapshot, log) = taken,
                Err(error) => {
                    if let Some(lease) = lease {
                        let _ = lease.release(&store).await;
                    }
                    return Err(error);
                }
            }
        }
        let storage = Self::new(files, snapshot, log, Duty::Writer(lease));
        storage.extend_tail(replay.tail.commits, replay.tail.bytes);
        storage.find_orphans(&replay, options.reader_grace).await?;
        if let Duty::Writer(Some(lease)) = &storage.duty {
            lease.keep_alive(Arc::downgrade(&storage));
        }
        // A view that was still being filled when its process ended.
        let snapshot = storage.snapshot();
        let abandoned: Vec<Action> = snapshot
            .relations()
            .filter(|relation| !snapshot.is_published(relation))
            .map(|view| Edit::DetachView(view.id()).into())
            .collect();
        if !abandoned.is_empty() {
            storage.commit(abandoned).await?;
        }
        Ok(storage)
    }

    pub(super) fn new(files: Arc<Files>, snapshot: Snapshot, log: Writer, duty: Duty) -> Arc<Self> {
        Arc::new(Self {
            tail_memory: files.memory().reserve("Runfold log tail"),
            files,
            current: Mutex::new(Arc::new(snapshot)),
            log: Mutex::new(log),
            queue: Mutex::default(),
            tail: watch::Sender::new(Tail::default()),
            commits: broadcast::Sender::new(COMMIT_BACKLOG),
            halted: OnceLock::new(),
            outdated: OnceLock::new(),
            duty,
            in_doubt: Mutex::default(),
        })
    }

    /// Notes where the log ends, and lets another writer in. Damage to the last commits can then
    /// never be mistaken for a torn write.
    pub async fn close(self: &Arc<Self>) -> Result<()> {
        let seal = |storage: &Self, log: &mut Writer| {
            let (last, needless) =
                (storage.snapshot().commit, storage.is_read_only() || storage.outdated.get().is_some() || log.sealed);
            let outcome = if needless {
                Ok(())
            } else {
                storage.write(log, last + 1, &[&record::encode(&[Edit::Close.into()], Vec::new())?])
            };
            storage.retire("the database is closed");
            outcome.map(|()| (!needless).then_some(last))
        };
        let sealed = match self.exclusively(seal).await {
            Ok(Some(last)) => self.files.store().put(CLOSED, frame::encode(0, last, 0, &[]).into()).await,
            other => other.map(drop),
        };
        // No commit depends on this, so a full disk is no reason to fail.
        let sealed = sealed.or_else(|error| if error.kind() == ErrorKind::Storage { Ok(()) } else { Err(error) });
        self.files.store().unlock();
        match &self.duty {
            Duty::Writer(Some(lease)) => sealed.and(lease.release(self.files.store()).await),
            _ => sealed,
        }
    }
}

/// Replays the log and readies it for appending.
async fn take_over(files: &Arc<Files>, replay: &mut Replay, mut log: Writer) -> Result<(Snapshot, Writer)> {
    const ATTEMPTS: usize = 8;
    let (store, mut snapshot) = (files.store(), replay.open(files).await?);
    for _ in 0..ATTEMPTS {
        let (next, file, offset, sealed) = (snapshot.commit + 1, replay.file, replay.offset, replay.sealed);
        if !store.is_remote() {
            // The last writer may have died between a write and its sync. What we show must be durable.
            settle_folders(store).await?;
            log.sealed = sealed;
            return Ok((snapshot, tokio::task::spawn_blocking(move || log.resume(file, offset).map(|()| log)).await??));
        }
        // Taking the next commit number stops any writer that is still running.
        let actions = if sealed { Vec::new() } else { vec![Edit::Fence(next).into()] };
        let fence = record::encode(&actions, Vec::new())?;
        let outcome;
        (outcome, log) = tokio::task::spawn_blocking(move || (log.append(next, &[&fence]), log)).await?;
        match outcome {
            // A number that a checkpoint has trimmed can be created again, and means nothing.
            Ok(()) if store.list_numbered(MANIFESTS, next).await?.is_empty() => {
                snapshot = snapshot.with(&actions)?;
                snapshot.commit = next;
                replay.tail.commits += 1;
                return Ok((snapshot, log));
            }
            Ok(()) | Err(Failure::Displaced) => snapshot = replay.catch_up(files, &snapshot).await?,
            Err(Failure::NotWritten(error) | Failure::Unknown(error)) => return Err(error),
        }
    }
    Err(locked(store))
}

fn locked(store: &Store) -> Error {
    Error::new(
        ErrorKind::Locked,
        format!("{} is already open for writing elsewhere; close it there, or open it here read-only", store.label()),
    )
}

async fn lock(store: &Store) -> Result<()> {
    let deadline = tokio::time::Instant::now() + LOCK_PATIENCE;
    while store.in_folder(|folder| folder.try_lock()).await? == Some(false) {
        if tokio::time::Instant::now() > deadline {
            return Err(locked(store));
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}

pub(super) async fn has_marker(store: &Store) -> Result<bool> {
    let Some(marker) = store.read(MARKER, 0).await? else { return Ok(false) };
    let format =
        std::str::from_utf8(&marker).ok().and_then(|text| text.strip_prefix(MARKER_PREFIX)?.trim_end().parse().ok());
    check_format(format.ok_or_else(|| Error::damaged(store.describe(MARKER), "it names no format"))?, store.label())?;
    Ok(true)
}

pub(super) async fn write_marker(store: &Store) -> Result<()> {
    store.put(MARKER, format!("{MARKER_PREFIX}{FORMAT_VERSION}\n").into()).await
}

pub(super) fn closing_frame(commit: u64) -> Result<Vec<u8>> {
    Ok(frame::encode(0, commit, 0, &[&record::encode(&[Edit::Close.into()], Vec::new())?]))
}

/// Locks a store that holds nothing, or only the start of an interrupted creation, and lays out its folders.
pub(super) async fn prepare_empty(store: &Store) -> Result<()> {
    lock(store).await?;
    let (first_log, first_frame) = (numbered(LOG, 1), closing_frame(1)?);
    for folder in if store.local().is_some() { &["", DATA, LOG, MANIFESTS][..] } else { &[""] } {
        for (name, size) in store.list(folder, "").await? {
            let is_ours = [DATA, LOG, MANIFESTS, LEASE, "lost+found"].contains(&name.as_str())
                || layout::is_unfinished(&name)
                || (name == first_log && size == first_frame.len() as u64);
            if !is_ours {
                refuse!(
                    "{} is not empty and is not a Runfold database (it holds {name} but no {MARKER} file)",
                    store.label()
                );
            }
        }
    }
    settle_folders(store).await
}

async fn settle_folders(store: &Store) -> Result<()> {
    store
        .in_folder(|folder| [DATA, MANIFESTS, LOG, ""].into_iter().try_for_each(|name| folder.settle(name)))
        .await
        .map(drop)
}

async fn create(store: &Store) -> Result<()> {
    let prepared = prepare_empty(store).await;
    // Someone else may have created it while we waited for the lock.
    if prepared.as_ref().is_err_and(|error| error.kind() == ErrorKind::Invalid) && has_marker(store).await? {
        return Ok(());
    }
    prepared?;
    store.put(&numbered(LOG, 1), closing_frame(1)?.into()).await?;
    write_marker(store).await
}
