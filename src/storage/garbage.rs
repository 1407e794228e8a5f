//! Deleting files that nothing needs.
//!
//! A data file becomes garbage when the last snapshot or unfinished write that holds it is dropped.
//! One that was never committed goes at once. Otherwise other processes may be reading it: in a
//! folder it waits for their locks, and on an object store for a grace period.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use tokio::sync::Notify;
use uuid::Uuid;

use super::Storage;
use super::layout::{self, DATA, LOG, MANIFESTS, numbered};
use super::log::Replay;
use crate::error::Result;

#[derive(Default)]
pub struct Garbage {
    state: Mutex<State>,
    added: Notify,
}

#[derive(Default)]
struct State {
    /// `None` in a process that deletes nothing.
    grace: Option<Duration>,
    files: HashMap<Uuid, Option<Retired>>,
    log_file: u64,
    manifest: u64,
    /// Nothing is deleted before there is a manifest at least this new.
    first_safe_manifest: u64,
    /// Whether log files or manifests older than `manifest` may still exist.
    untrimmed: bool,
}

/// When a committed file stopped being needed here.
#[derive(Clone, Copy)]
struct Retired {
    unix_seconds: u64,
    log_file: u64,
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

impl Garbage {
    pub(super) fn add(&self, file: Uuid, committed: bool) {
        let mut state = self.state.lock();
        if state.grace.is_some() {
            // Rounded up, so that the grace period is never cut short.
            let retired = committed.then_some(Retired { unix_seconds: now().as_secs() + 1, log_file: state.log_file });
            state.files.insert(file, retired);
            self.added.notify_one();
        }
    }

    pub(super) fn log_moved_to(&self, first_commit: u64) {
        self.state.lock().log_file = first_commit;
    }

    pub(super) fn manifest_moved_to(&self, commit: u64) {
        let mut state = self.state.lock();
        (state.manifest, state.untrimmed) = (commit, true);
    }

    /// For the manifest, so that grace periods run on across short-lived processes.
    pub(super) fn retired(&self) -> Vec<(Uuid, u64)> {
        self.state
            .lock()
            .files
            .iter()
            .filter_map(|(file, retired)| Some((*file, retired.as_ref()?.unix_seconds)))
            .collect()
    }

    pub async fn wait_for_more(&self) {
        self.added.notified().await;
    }

    pub fn is_empty(&self) -> bool {
        let state = self.state.lock();
        state.files.is_empty() && !state.untrimmed
    }

    /// Whether collection is waiting for this process's first checkpoint.
    pub fn needs_checkpoint(&self) -> bool {
        let state = self.state.lock();
        state.manifest < state.first_safe_manifest && !state.files.is_empty()
    }
}

impl Storage {
    /// Starts collecting, beginning with whatever earlier writers left behind.
    pub(super) async fn find_orphans(&self, replay: &Replay, grace: Duration) -> Result<()> {
        let store = self.files.store();
        let data = store.list(DATA, "").await?;
        if store.local().is_some() {
            for (name, _) in [&data, &store.list(MANIFESTS, "").await?]
                .into_iter()
                .flatten()
                .filter(|(name, _)| layout::is_unfinished(name))
            {
                store.delete(name).await?;
            }
        }
        let known: HashMap<Uuid, u64> = replay.retired.iter().copied().collect();
        let retired = |file| Retired {
            unix_seconds: known.get(&file).copied().unwrap_or(now().as_secs() + 1),
            log_file: replay.file,
        };
        let orphans =
            data.iter().filter_map(|(name, _)| layout::data_file_id(name)).filter(|file| !self.files.is_in_use(*file));
        let files = orphans.map(|file| (file, Some(retired(file)))).collect();
        // A displaced writer may yet finish a manifest that names some of them, until ours supersedes it.
        let first_safe_manifest = if store.is_remote() { self.snapshot().commit } else { 0 };
        let grace = Some(if store.is_remote() { grace } else { Duration::ZERO });
        *self.files.garbage().state.lock() = State {
            grace,
            files,
            log_file: replay.file,
            manifest: replay.manifest,
            first_safe_manifest,
            untrimmed: true,
        };
        Ok(())
    }

    /// Deletes what can go now. Returns whether a reader of the current log file holds anything back,
    /// which a checkpoint would help with.
    pub async fn collect_garbage(self: &Arc<Self>) -> Result<bool> {
        let (store, garbage) = (self.files.store(), self.files.garbage());
        if garbage.is_empty() {
            return Ok(false);
        }
        // Taken before looking for readers: one that locks later can't see these files.
        let (candidates, grace, manifest, log_file, may_delete_committed) = {
            let state = garbage.state.lock();
            (
                state.files.clone(),
                state.grace.unwrap_or_default(),
                state.manifest,
                state.log_file,
                state.manifest >= state.first_safe_manifest,
            )
        };
        // Checked after: the files of a commit whose outcome is unknown become garbage only once writing has stopped.
        if self.check_writable().is_err() {
            return Ok(false);
        }
        let oldest_locked = self.trim(manifest).await?;
        let is_free = |retired: Retired| {
            let waited = grace.is_zero() || now() >= Duration::from_secs(retired.unix_seconds) + grace;
            may_delete_committed && waited && oldest_locked.is_none_or(|locked| retired.log_file < locked)
        };
        for (&file, retired) in &candidates {
            if retired.is_none_or(is_free) {
                store.delete(&layout::data_file(file)).await?;
                garbage.state.lock().files.remove(&file);
                self.files.forget(file);
            }
        }
        Ok(oldest_locked == Some(log_file) && candidates.values().flatten().any(|retired| retired.log_file == log_file))
    }

    /// Deletes the log files and manifests that `manifest` has superseded, and returns the oldest
    /// log file that a reader has locked.
    async fn trim(&self, manifest: u64) -> Result<Option<u64>> {
        let (store, garbage) = (self.files.store(), self.files.garbage());
        let untrimmed = garbage.state.lock().untrimmed;
        let oldest_locked = store
            .in_folder(move |folder| {
                let mut locked = Vec::new();
                for (name, _) in folder.list(LOG)? {
                    let Some(number) = layout::number_of(LOG, &name) else { continue };
                    if !folder
                        .unless_shared(&name, || if number <= manifest { folder.remove(&name) } else { Ok(()) })?
                    {
                        locked.push(number);
                    }
                }
                Ok(locked.into_iter().min())
            })
            .await?
            .flatten();
        if untrimmed {
            let mut names: Vec<String> = store
                .list_numbered(MANIFESTS, 0)
                .await?
                .iter()
                .filter(|(number, _)| *number < manifest)
                .map(|(number, _)| numbered(MANIFESTS, *number))
                .collect();
            if store.is_remote() {
                let fences = self.snapshot().fences.clone();
                let superseded = |number: &u64| *number <= manifest && !fences.iter().any(|fence| fence == number);
                names.extend(
                    store
                        .list_numbered(LOG, 0)
                        .await?
                        .into_iter()
                        .map(|(number, _)| number)
                        .filter(superseded)
                        .map(|number| numbered(LOG, number)),
                );
            }
            store.delete_all(names).await?;
        }
        let mut state = garbage.state.lock();
        state.untrimmed = state.manifest != manifest || oldest_locked.is_some_and(|locked| locked <= manifest);
        Ok(oldest_locked)
    }
}
