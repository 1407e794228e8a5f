//! Telling when a file in a watched folder is complete.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::SourceFile;
use crate::error::Result;

/// Remembers the last listing, and which versions of its files have been handed out.
#[derive(Default)]
pub struct Settling(HashMap<String, Seen>);

struct Seen {
    version: (u64, i64),
    is_handed_out: bool,
}

impl Settling {
    /// The files that are complete, each version once. An object appears whole. A local file must be
    /// as it was in the last listing, and not open for writing.
    pub async fn ready(&mut self, listing: Vec<SourceFile>) -> Result<Vec<SourceFile>> {
        let (earlier, mut ready) = (std::mem::take(&mut self.0), Vec::new());
        for file in listing {
            let (identity, version) = (file.identity(), file.version());
            let same = earlier.get(&identity).filter(|seen| seen.version == version);
            let is_handed_out = same.is_some_and(|seen| seen.is_handed_out);
            if !is_handed_out && (same.is_some() || file.local_path().is_none()) {
                ready.push(file);
            }
            self.0.insert(identity, Seen { version, is_handed_out });
        }
        if ready.iter().any(|file| file.local_path().is_some()) {
            let open = tokio::task::spawn_blocking(open_for_writing).await?;
            ready.retain(|file| file.local_path().is_none_or(|path| !open.contains(path)));
        }
        ready.iter().for_each(|file| self.mark(file, true));
        Ok(ready)
    }

    /// Has the file handed out again.
    pub fn retry(&mut self, file: &SourceFile) {
        self.mark(file, false);
    }

    fn mark(&mut self, file: &SourceFile, is_handed_out: bool) {
        self.0.entry(file.identity()).and_modify(|seen| seen.is_handed_out = is_handed_out);
    }
}

/// The files that processes are writing, as far as Linux shows them to this user.
fn open_for_writing() -> HashSet<PathBuf> {
    const OWNER_WRITES: u32 = 0o200;
    let entries = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten();
    entries("/proc".into())
        .flat_map(|process| entries(process.path().join("fd")))
        .filter(|link| link.metadata().is_ok_and(|link| link.permissions().mode() & OWNER_WRITES != 0))
        .filter_map(|link| link.path().read_link().ok())
        .collect()
}
