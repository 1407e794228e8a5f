//! Data files: ordinary Parquet, whose row groups are the *blocks* of parts and runs.
//!
//! The footer holds a CRC-32 for each 64 KiB before it, and the commit that names a file holds the
//! footer's own. So any range can be verified, and [`DataFile`] verifies every one that it reads.

mod bits;
mod builder;
mod chunk;
mod decode;
mod encoding;
mod lazy;
mod pages;
mod prune;
mod reader;
mod sink;
mod text;
mod window;
mod writer;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use arrow::array::ArrayRef;
use datafusion::execution::memory_pool::MemoryReservation;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use uuid::Uuid;

pub use self::encoding::check_storable;
pub use self::lazy::{LazyBatch, LazyBatches};
pub use self::prune::{ValueRanges, prune, prune_to_ranges};
pub use self::reader::read_row_group;
pub use self::writer::PieceWriter;
use super::garbage::Garbage;
use super::{Store, layout};
use crate::memory::Memory;

const CHECKSUM_SPAN: usize = 1 << 16;
/// Footer entries: the format version; hexadecimal little-endian checksums; and the `row group:column`
/// pairs that hold a NaN, which Parquet's statistics leave out.
const FORMAT_KEY: &str = "runfold.format";
const CHECKSUMS_KEY: &str = "runfold.checksums";
const NANS_KEY: &str = "runfold.nans";

/// What a commit records about a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileInfo {
    pub id: Uuid,
    size: u64,
    footer_start: u64,
    footer_checksum: u32,
}

/// A file that exists for as long as this value does.
pub struct DataFile {
    pub info: FileInfo,
    files: Arc<Files>,
    committed: AtomicBool,
    footer: tokio::sync::OnceCell<reader::Footer>,
}

#[derive(Clone, Debug)]
pub struct Block {
    pub file: Arc<DataFile>,
    pub row_group: usize,
}

impl Block {
    pub fn memory(&self) -> &Memory {
        &self.file.files.memory
    }
}

impl DataFile {
    pub fn name(&self) -> String {
        layout::data_file(self.info.id)
    }

    /// Notes that other processes may now know of this file.
    pub(super) fn mark_committed(&self) {
        self.committed.store(true, Ordering::Relaxed);
    }
}

impl std::fmt::Debug for DataFile {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.name())
    }
}

impl Drop for DataFile {
    fn drop(&mut self) {
        let mut in_use = self.files.in_use.lock();
        if in_use.get(&self.info.id).is_some_and(|file| file.strong_count() == 0) {
            in_use.remove(&self.info.id);
            drop(in_use);
            self.files.garbage.add(self.info.id, *self.committed.get_mut());
        }
    }
}

/// A file, a row group, and a column or `KEY_INDEX`.
type CacheKey = (Uuid, usize, usize);
const KEY_INDEX: usize = usize::MAX;

#[derive(Clone)]
struct ArrayBytes;

impl quick_cache::Weighter<CacheKey, ArrayRef> for ArrayBytes {
    fn weight(&self, _: &CacheKey, array: &ArrayRef) -> u64 {
        array.get_array_memory_size() as u64
    }
}

/// One database's data files.
pub struct Files {
    store: Arc<Store>,
    memory: Memory,
    /// Whether another process's garbage collector decides how long files live.
    read_only: bool,
    /// Starts the id of each new file.
    tag: Option<u64>,
    in_use: Mutex<HashMap<Uuid, Weak<DataFile>>>,
    garbage: Garbage,
    /// Decoded columns of hot runs, and of the parts that upserts look into.
    cache: quick_cache::sync::Cache<CacheKey, ArrayRef, ArrayBytes>,
    cache_memory: Mutex<MemoryReservation>,
    /// For the files that scans hold open. Without one, a block is read whole.
    descriptors: Arc<Semaphore>,
}

impl Files {
    pub(super) fn new(store: Arc<Store>, memory: Memory, read_only: bool) -> Arc<Self> {
        Self::tagging(store, memory, read_only, None)
    }

    pub(super) fn tagging(store: Arc<Store>, memory: Memory, read_only: bool, tag: Option<u64>) -> Arc<Self> {
        const EXPECTED_ENTRIES: usize = 8192;
        const MAX_HELD_OPEN: usize = 64;
        let cache = quick_cache::sync::Cache::with_weighter(EXPECTED_ENTRIES, memory.cache_bytes() as u64, ArrayBytes);
        let cache_memory = Mutex::new(memory.reserve("Runfold run cache"));
        Arc::new(Self {
            store,
            memory,
            read_only,
            tag,
            in_use: Mutex::default(),
            garbage: Garbage::default(),
            cache,
            cache_memory,
            descriptors: Arc::new(Semaphore::new(MAX_HELD_OPEN)),
        })
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    pub fn garbage(&self) -> &Garbage {
        &self.garbage
    }

    fn new_id(&self) -> Uuid {
        let (high, low) = Uuid::new_v4().as_u64_pair();
        Uuid::from_u64_pair(self.tag.unwrap_or(high), low)
    }

    fn handle(self: &Arc<Self>, info: FileInfo) -> Arc<DataFile> {
        let mut in_use = self.in_use.lock();
        in_use.get(&info.id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let file = Arc::new(DataFile {
                info,
                files: Arc::clone(self),
                committed: AtomicBool::new(false),
                footer: Default::default(),
            });
            in_use.insert(info.id, Arc::downgrade(&file));
            file
        })
    }

    /// The one handle for a file that a record names.
    pub(super) fn committed(self: &Arc<Self>, info: FileInfo) -> Arc<DataFile> {
        let file = self.handle(info);
        file.mark_committed();
        file
    }

    pub(super) fn is_in_use(&self, file: Uuid) -> bool {
        self.in_use.lock().contains_key(&file)
    }

    /// Only reads fill the cache further, so that loading alone takes flat memory.
    fn has_room_for_new_runs(&self) -> bool {
        const ROOM: u64 = 32 << 20;
        self.cache.weight() < ROOM
    }

    fn remember(&self, key: CacheKey, column: &ArrayRef) {
        let reservation = self.cache_memory.lock();
        if reservation.try_grow(column.get_array_memory_size()).is_ok() {
            self.cache.insert(key, Arc::clone(column));
            reservation.resize(self.cache.weight() as usize);
        }
    }

    pub(super) fn forget(&self, file: Uuid) {
        let reservation = self.cache_memory.lock();
        self.cache.retain(|key, _| key.0 != file);
        reservation.resize(self.cache.weight() as usize);
    }
}
