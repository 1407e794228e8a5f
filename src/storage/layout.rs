//! The names of a database's files. Runfold deletes nothing whose name it can't parse here.

use uuid::Uuid;

use crate::error::{Result, refuse};

/// The storage format that this build reads and writes.
pub const FORMAT_VERSION: u32 = 1;

pub fn check_format(format: u32, file: &str) -> Result<()> {
    if format != FORMAT_VERSION {
        refuse!(
            "{file} is in storage format {format}, and this version of Runfold reads format {FORMAT_VERSION}; upgrade Runfold"
        );
    }
    Ok(())
}

/// Says that the folder is a database, and of which format. Written last when one is created.
pub const MARKER: &str = "RUNFOLD";
/// On an object store, the writer's heartbeat.
pub const LEASE: &str = "WRITER";
/// An empty frame whose number is the last commit before the latest clean close.
pub const CLOSED: &str = "CLOSED";
pub const DATA: &str = "data";
pub const LOG: &str = "log";
pub const MANIFESTS: &str = "manifest";
/// Ends the name of a local file that is still being written.
pub const UNFINISHED: &str = ".unfinished";

pub fn data_file(id: Uuid) -> String {
    format!("{DATA}/{}.parquet", id.simple())
}

pub fn data_file_id(name: &str) -> Option<Uuid> {
    Uuid::try_parse(name.get(DATA.len() + 1..)?.strip_suffix(".parquet")?).ok().filter(|id| data_file(*id) == name)
}

/// A log file is named for its first commit, and a manifest for its last.
pub fn numbered(folder: &str, commit: u64) -> String {
    format!("{folder}/{commit:020}.{folder}")
}

pub fn number_of(folder: &str, name: &str) -> Option<u64> {
    name.get(folder.len() + 1..folder.len() + 21)?.parse().ok().filter(|commit| numbered(folder, *commit) == name)
}

/// Whether this is one of our files, left half written.
pub fn is_unfinished(name: &str) -> bool {
    let is_ours = |name: &str| {
        name == MARKER
            || data_file_id(name).is_some()
            || [LOG, MANIFESTS].iter().any(|folder| number_of(folder, name).is_some())
    };
    name.strip_suffix(UNFINISHED).is_some_and(is_ours)
}
