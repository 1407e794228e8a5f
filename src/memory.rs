//! The memory limit, and each component's share of it.

use std::sync::Arc;

use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation, UnboundedMemoryPool,
};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

const MIB: usize = 1 << 20;

/// The smallest limit under which loads and merges have room to work.
pub const MIN_LIMIT: usize = 32 * MIB;

/// Half of the machine's memory, or of the container's.
pub fn default_limit() -> usize {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    let total = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    usize::try_from(total / 2).unwrap_or(usize::MAX).max(MIN_LIMIT)
}

/// DataFusion's pool, which every large allocation is charged to.
#[derive(Clone, Debug)]
pub struct Memory {
    pool: Arc<dyn MemoryPool>,
    limit: usize,
}

impl Memory {
    pub fn new(pool: Arc<dyn MemoryPool>) -> Self {
        let limit = match pool.memory_limit() {
            MemoryLimit::Finite(limit) => limit,
            _ => default_limit(),
        };
        Self { pool, limit }
    }

    pub fn reserve(&self, consumer: impl Into<String>) -> MemoryReservation {
        MemoryConsumer::new(consumer).register(&self.pool)
    }

    /// For a checkpoint, which must not be refused: it is what frees the log's memory, and it needs less.
    pub fn unlimited(consumer: &str) -> MemoryReservation {
        MemoryConsumer::new(consumer).register(&(Arc::new(UnboundedMemoryPool::default()) as Arc<dyn MemoryPool>))
    }

    /// For decoded blocks of runs.
    pub fn cache_bytes(&self) -> usize {
        self.limit / 4
    }

    /// How much log makes a checkpoint due. The log's rows and states are also held in memory.
    pub fn checkpoint_bytes(&self) -> usize {
        (self.limit / 32).min(32 * MIB)
    }

    /// For one statement's partial aggregates. Past it they are written out as runs.
    pub fn aggregation_bytes(&self) -> usize {
        (self.limit / 6).min(512 * MIB)
    }

    /// How many blocks a scan's thread holds. With two, it fetches one while it decodes the other.
    pub fn blocks_per_scan(&self) -> usize {
        if self.limit >= 1024 * MIB { 2 } else { 1 }
    }

    /// For one writer's waiting rows, and again for the file it is building.
    pub fn writer_bytes(&self) -> usize {
        (self.limit / 64).min(32 * MIB)
    }
}
