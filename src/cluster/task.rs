//! One executor's share of a job, as bytes.
//!
//! ```text
//! header length u64 | header as JSON | the actions that build its snapshot | its lists of pieces
//! ```

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use crate::catalog::{ColumnId, Id};
use crate::error::{Error, Result};
use crate::load::{ReadOptions, Slice};
use crate::storage::{Action, Pieces, Storage, put_actions};
use crate::view::RunSelection;

#[derive(Serialize, Deserialize)]
pub enum Work {
    /// Reads its parts.
    ScanTable {
        table: Id,
        columns: Vec<ColumnId>,
    },
    /// Merges its runs. The filter is a serialized `FilterExec`.
    ScanView {
        selection: RunSelection,
        filter: Option<Vec<u8>>,
    },
    /// Its rows take their ids from this range, so a task that is run twice gives the same rows twice.
    Load {
        table: Id,
        slices: Vec<Slice>,
        options: ReadOptions,
        zone: String,
        started: i64,
        ids: std::ops::Range<u64>,
    },
    Backfill {
        view: Id,
    },
    Merge {
        relation: Id,
        smallest: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Header {
    pub location: String,
    /// Starts the names of the files that it writes.
    pub job: u64,
    pub work: Work,
}

pub struct Task {
    pub work: Work,
    /// Definitions and dead rows, with no more pieces than the work looks at.
    pub context: Vec<Action>,
    pub pieces: Vec<Pieces>,
}

impl Task {
    pub fn encode(self, location: &str, job: u64) -> Result<Vec<u8>> {
        let header = serde_json::to_vec(&Header { location: location.to_owned(), job, work: self.work });
        let (header, mut bytes) = (header.map_err(Error::invalid)?, Vec::new());
        bytes.put_u64_le(header.len() as u64);
        bytes.extend(header);
        put_actions(&mut bytes, &self.context)?;
        // They are never applied, so any action that holds a list will do.
        let lists: Vec<_> = self.pieces.into_iter().map(|runs| Action::Backfill { view: Id::random(), runs }).collect();
        put_actions(&mut bytes, &lists).map(|()| bytes)
    }

    /// The header says which storage the rest is to be read with.
    pub fn take_header(bytes: &mut &[u8]) -> Result<Header> {
        let header = bytes.try_get_u64_le().ok().and_then(|length| bytes.split_off(..length as usize));
        serde_json::from_slice(header.unwrap_or_default())
            .map_err(|error| Error::invalid(format!("the executor is of another version of Runfold: {error}")))
    }

    pub fn decode(work: Work, mut bytes: &[u8], storage: &Storage) -> Result<Self> {
        let (context, lists) = (storage.take_actions(&mut bytes)?, storage.take_actions(&mut bytes)?);
        let pieces = lists.iter().flat_map(Action::additions).map(|(_, pieces)| pieces.clone()).collect();
        Ok(Self { work, context, pieces })
    }
}
