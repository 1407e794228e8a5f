//! Which files a session's SQL may read and write.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use datafusion::prelude::SessionConfig;

use crate::error::{Error, Result, code};

/// The files and URLs that `COPY` and `SELECT … FROM 'file'` may name.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum FileAccess {
    /// Whatever the process can reach.
    #[default]
    Any,
    /// Only files under this folder, which must be a canonical path. Relative names start from it.
    Within(PathBuf),
    /// Nothing.
    None,
}

impl FileAccess {
    pub(crate) fn of(config: &SessionConfig) -> Arc<Self> {
        config.get_extension().unwrap_or_default()
    }

    fn refusal(&self) -> Error {
        Error::invalid(match self {
            Self::Within(_) => "this session may use only the files in the folder that the server names with --files",
            _ => "this session may not use the server's files or URLs; use \\copy, or start the server with --files",
        })
        .coded(code::INSUFFICIENT_PRIVILEGE)
    }

    /// Refuses a canonical path that is out of bounds.
    pub(crate) fn check(&self, path: &Path) -> Result<()> {
        match self {
            Self::Any => Ok(()),
            Self::Within(folder) if path.starts_with(folder) => Ok(()),
            _ => Err(self.refusal()),
        }
    }

    /// The location as it is to be opened.
    pub(crate) fn resolve(&self, location: &str) -> Result<String> {
        let path = match self {
            Self::Any => return Ok(location.to_owned()),
            Self::Within(folder) if !location.contains("://") => folder.join(location),
            _ => return Err(self.refusal()),
        };
        // What exists of the path may lead out through a link, and the rest through "..".
        match path.ancestors().find_map(|existing| existing.canonicalize().ok()) {
            Some(real) if !path.components().any(|name| name == Component::ParentDir) => self.check(&real)?,
            _ => return Err(self.refusal()),
        }
        Ok(path.to_string_lossy().into_owned())
    }
}
