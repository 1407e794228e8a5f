//! Where a database can live.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use object_store::ObjectStore;
use url::Url;

use super::{DiskHook, Store, remote_store};
use crate::error::{Error, Result};

/// Where a database lives. Text with `://` converts to a URL, and any other text or path to a folder.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Location {
    /// Nowhere: the database ends with its last handle.
    Memory,
    /// A local folder.
    Folder(PathBuf),
    /// An `s3://`, `gs://` or `az://` URL, with credentials from the environment; or a `file://` one.
    Url(String),
    /// A prefix in the caller's own store, which must support create-if-absent puts.
    Store(Arc<dyn ObjectStore>, object_store::path::Path),
}

impl<T: AsRef<Path>> From<T> for Location {
    fn from(location: T) -> Self {
        match location.as_ref().to_str() {
            Some(url) if url.contains("://") => Self::Url(url.to_owned()),
            _ => Self::Folder(location.as_ref().to_owned()),
        }
    }
}

impl Location {
    pub(crate) fn into_store(self, hook: Option<DiskHook>) -> Result<Store> {
        match self {
            Self::Memory => Ok(Store::memory()),
            Self::Folder(path) => Store::folder(path, hook),
            Self::Store(objects, prefix) => {
                Ok(Store::remote(Arc::clone(&objects), prefix.clone(), format!("{objects}/{prefix}")))
            }
            Self::Url(text) => {
                let url = Url::parse(&text)
                    .map_err(|error| Error::invalid(format!("'{text}' is not a valid URL: {error}")))?;
                if url.scheme() == "file" {
                    return Store::folder(
                        url.to_file_path().map_err(|()| Error::invalid(format!("'{text}' is not a local path")))?,
                        hook,
                    );
                }
                remote_store(&url).map(|(objects, prefix)| Store::remote(objects, prefix, text))
            }
        }
    }
}
