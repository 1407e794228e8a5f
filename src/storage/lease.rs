//! Telling a live writer from a dead one on an object store, which has no locks.
//!
//! The writer rewrites one small object several times per lease. A newcomer that sees it change is
//! refused; one that sees it stand still for a whole lease takes over. This is only a courtesy:
//! safety comes from create-if-absent commits, which stop a displaced writer at its next one.

use std::sync::{Arc, Weak};
use std::time::Duration;

use datafusion::common::runtime::SpawnedTask;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::layout::LEASE;
use super::{Storage, Store};
use crate::error::Result;

pub const DISPLACED: &str = "another process has taken over as the database's writer; reopen the database";
const BEATS_PER_LEASE: u32 = 4;

pub struct Lease {
    duration: Duration,
    owner: String,
    heartbeat: parking_lot::Mutex<Option<(oneshot::Sender<()>, SpawnedTask<()>)>>,
}

impl Lease {
    /// `None` if another writer is alive.
    pub async fn acquire(store: &Store, duration: Duration) -> Result<Option<Self>> {
        if let Some(first_seen) = store.read(LEASE, 0).await? {
            // The holder's lease may be longer than ours.
            let theirs = std::str::from_utf8(&first_seen)
                .ok()
                .and_then(|text| text.split(' ').nth(1)?.parse().ok())
                .map_or(duration, Duration::from_millis);
            let age =
                store.head(LEASE).await?.and_then(|object| (chrono::Utc::now() - object.last_modified).to_std().ok());
            // Clocks may disagree, so only a very old heartbeat saves the wait.
            let expiry = Instant::now()
                + if age.is_some_and(|age| age > theirs + Duration::from_secs(300)) { Duration::ZERO } else { theirs };
            while Instant::now() < expiry {
                sleep(theirs / BEATS_PER_LEASE / 4).await;
                match store.read(LEASE, 0).await? {
                    None => break,
                    Some(seen) if seen != first_seen => return Ok(None),
                    Some(_) => {}
                }
            }
        }
        let lease = Self {
            duration,
            owner: format!("{} {}", Uuid::new_v4(), duration.as_millis()),
            heartbeat: Default::default(),
        };
        store.put(LEASE, lease.owner.clone().into()).await?;
        Ok(Some(lease))
    }

    pub fn keep_alive(&self, storage: Weak<Storage>) {
        let (stop, mut stopped) = oneshot::channel();
        let (pause, owner) = (self.duration / BEATS_PER_LEASE, self.owner.clone());
        let task = SpawnedTask::spawn(async move {
            for beat in 0u64.. {
                if tokio::time::timeout(pause, &mut stopped).await.is_ok() {
                    return;
                }
                let Some(storage) = storage.upgrade().filter(|storage| storage.check_writable().is_ok()) else {
                    return;
                };
                if let Err(error) = renew(&storage, &owner, beat).await {
                    tracing::warn!(%error, "could not renew the writer's lease");
                }
            }
        });
        *self.heartbeat.lock() = Some((stop, task));
    }

    pub async fn release(&self, store: &Store) -> Result<()> {
        let heartbeat = self.heartbeat.lock().take();
        if let Some((stop, task)) = heartbeat {
            drop(stop);
            task.join().await?;
        }
        if is_held_by(store, &self.owner).await? { store.delete(LEASE).await } else { Ok(()) }
    }
}

async fn is_held_by(store: &Store, owner: &str) -> Result<bool> {
    Ok(store.read(LEASE, 0).await?.is_some_and(|lease| lease.starts_with(owner.as_bytes())))
}

async fn renew(storage: &Arc<Storage>, owner: &str, beat: u64) -> Result<()> {
    let store = storage.files.store();
    if !is_held_by(store, owner).await? {
        // The log decides who the writer is. If we have been displaced, this commit finds out.
        storage.commit(Vec::new()).await?;
    }
    store.put(LEASE, format!("{owner} {beat}").into()).await
}
