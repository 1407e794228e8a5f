//! Reading the newest manifest and the log after it: at open, and again and again in a reader.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use uuid::Uuid;

use super::frame::{self, Frame};
use super::record::{self, Record};
use crate::error::{Error, ErrorKind, Result};
use crate::storage::layout::{CLOSED, LOG, MANIFESTS, check_format, numbered};
use crate::storage::{Action, Edit, Files, Snapshot, Tail};

/// A writer's checkpoint can delete files under a reader, so an error must repeat to be believed.
const ATTEMPTS: usize = 4;
const CONCURRENT_READS: usize = 16;

/// How far the log has been read.
#[derive(Clone, Default)]
pub struct Replay {
    /// The manifest's commit; 0 before the first checkpoint.
    pub manifest: u64,
    /// The number of the last log file, or 0 if nothing has been read yet.
    pub file: u64,
    /// The end of its last intact frame.
    pub offset: u64,
    pub sealed: bool,
    pub tail: Tail,
    pub retired: Vec<(Uuid, u64)>,
}

impl Replay {
    /// Brings `snapshot`, which this replay produced, up to the end of the log.
    pub async fn catch_up(&mut self, files: &Arc<Files>, snapshot: &Snapshot) -> Result<Snapshot> {
        let mut outcome = self.attempt(files, snapshot).await;
        for _ in 1..ATTEMPTS {
            if outcome.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Conflict)) {
                outcome = Self::default().attempt(files, snapshot).await;
            }
        }
        let (replay, snapshot) = outcome?;
        *self = replay;
        Ok(snapshot)
    }

    /// [`Self::catch_up`] from nothing. The log must reach the last clean close, or its end has been lost.
    pub async fn open(&mut self, files: &Arc<Files>) -> Result<Snapshot> {
        let closed_at = match files.store().read(CLOSED, 0).await? {
            Some(bytes) => {
                Frame::decode(&bytes, 0)
                    .ok_or_else(|| Error::damaged(files.store().describe(CLOSED), "its checksum does not match"))?
                    .first_commit
            }
            None => 0,
        };
        let snapshot = self.catch_up(files, &Snapshot::default()).await?;
        if snapshot.commit < closed_at { Err(self.missing(files, snapshot.commit + 1)) } else { Ok(snapshot) }
    }

    async fn attempt(&self, files: &Arc<Files>, snapshot: &Snapshot) -> Result<(Self, Snapshot)> {
        let (mut replay, mut snapshot) = (self.clone(), snapshot.clone());
        loop {
            let newest =
                files.store().list_numbered(MANIFESTS, replay.manifest).await?.last().map_or(0, |(commit, _)| *commit);
            if replay.file == 0 || newest != replay.manifest {
                (replay, snapshot) = Self::from_manifest(files, newest).await?;
            }
            let outcome = replay.read_log(files, &mut snapshot).await;
            // With a newer manifest, the log that we needed may have been trimmed before we listed it.
            if files.store().list_numbered(MANIFESTS, replay.manifest + 1).await?.is_empty() {
                return outcome.map(|()| (replay, snapshot));
            }
        }
    }

    async fn from_manifest(files: &Arc<Files>, commit: u64) -> Result<(Self, Snapshot)> {
        let mut replay = Self { manifest: commit, file: commit + 1, ..Self::default() };
        if commit == 0 {
            return Ok((replay, Snapshot::default()));
        }
        let name = numbered(MANIFESTS, commit);
        let shown = files.store().describe(&name);
        let bytes = files.store().read(&name, 0).await?.ok_or_else(|| Error::damaged(&shown, "it is missing"))?;
        let frame = Frame::decode(&bytes, 0).filter(|frame| frame.first_commit == commit && frame.len() == bytes.len());
        let mut payload =
            checked_payload(frame.ok_or_else(|| Error::damaged(&shown, "its checksum does not match"))?, &shown)?;
        let Record { actions, retired } =
            record::decode(&mut payload, files).map_err(|error| Error::damaged(&shown, error))?;
        let mut snapshot = Snapshot::default().with(&actions).map_err(|error| Error::damaged(&shown, error))?;
        (snapshot.commit, replay.retired) = (commit, retired);
        Ok((replay, snapshot))
    }

    async fn read_log(&mut self, files: &Arc<Files>, snapshot: &mut Snapshot) -> Result<()> {
        let store = files.store();
        let (first, first_offset) = (self.file, self.offset);
        let read = |(number, size): (u64, u64)| async move {
            let offset = if number == first { first_offset } else { 0 };
            let bytes = if size > offset { store.read(&numbered(LOG, number), offset).await? } else { None };
            Ok::<_, Error>((number, offset, bytes.unwrap_or_default()))
        };
        let mut contents =
            futures::stream::iter(store.list_numbered(LOG, first).await?).map(read).buffered(CONCURRENT_READS);
        while let Some((number, offset, bytes)) = contents.try_next().await? {
            if offset == 0 && number != snapshot.commit + 1 {
                return Err(self.missing(files, snapshot.commit + 1));
            }
            (self.file, self.offset) = (number, offset);
            self.read_frames(&bytes, files, snapshot)?;
        }
        // The commit after a manifest is always written before it.
        if snapshot.commit == self.manifest { Err(self.missing(files, snapshot.commit + 1)) } else { Ok(()) }
    }

    fn missing(&self, files: &Files, commit: u64) -> Error {
        let holder = if files.store().is_remote() { commit } else { self.file };
        Error::damaged(files.store().describe(&numbered(LOG, holder)), format!("commit {commit} is missing"))
    }

    fn read_frames(&mut self, mut bytes: &[u8], files: &Arc<Files>, snapshot: &mut Snapshot) -> Result<()> {
        let shown = files.store().describe(&numbered(LOG, self.file));
        while let Some(frame) = Frame::decode(bytes, self.offset) {
            if frame.first_commit != snapshot.commit + 1 {
                return Err(self.missing(files, snapshot.commit + 1));
            }
            (bytes, self.offset) = (&bytes[frame.len()..], self.offset + frame.len() as u64);
            self.tail.bytes += frame.len();
            let mut payload = checked_payload(frame, &shown)?;
            while !payload.is_empty() {
                let actions =
                    record::decode(&mut payload, files).map_err(|error| Error::damaged(&shown, error))?.actions;
                *snapshot = snapshot.with(&actions).map_err(|error| Error::damaged(&shown, error))?;
                snapshot.commit += 1;
                self.tail.commits += 1;
                self.sealed = matches!(actions[..], [Action::Edit(Edit::Close)]);
            }
        }
        // An object is written whole, so only a local file can end in a torn frame.
        let torn_at_most = if files.store().is_remote() {
            bytes.is_empty() && self.offset > 0
        } else {
            frame::could_be_torn(bytes, self.offset)
        };
        if torn_at_most {
            Ok(())
        } else {
            Err(Error::damaged(&shown, format!("the checksum at byte {} does not match", self.offset)))
        }
    }
}

fn checked_payload<'a>(frame: Frame<'a>, file: &str) -> Result<&'a [u8]> {
    check_format(frame.format, file).map(|()| frame.payload)
}
