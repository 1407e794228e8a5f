//! Finding rows by the values of several columns, as `GROUP BY` matches them: NULL equals NULL.

use std::cmp::Ordering;

use arrow::array::{ArrayRef, BooleanArray, UInt64Array, make_comparator};
use arrow::buffer::BooleanBuffer;
use arrow::error::ArrowError;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::canonical_floats;

/// The low bits of a hash are left free, so that a [`HashIndex`] can keep a row's position in them.
const POSITION_BITS: u32 = 17;

/// Compares a row of `left` with a row of `right`, column by column.
pub fn comparator(
    left: &[ArrayRef],
    right: &[ArrayRef],
) -> Result<impl Fn(usize, usize) -> Ordering + use<>, ArrowError> {
    let columns = left.iter().zip(right).map(|(left, right)| make_comparator(left, right, Default::default()));
    let columns = columns.collect::<Result<Vec<_>, _>>()?;
    Ok(move |left, right| {
        columns.iter().map(|compare| compare(left, right)).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    })
}

fn hashed(columns: &[ArrayRef], rows: usize) -> Result<(Vec<ArrayRef>, Vec<u64>), ArrowError> {
    let (columns, mut hashes) = (columns.iter().map(canonical_floats).collect::<Result<Vec<_>, _>>()?, vec![0; rows]);
    create_hashes(&columns, &RandomState::with_seed(0), &mut hashes)?;
    // The multiplication brings the low bits, which are dropped, to bear on the rest.
    hashes.iter_mut().for_each(|hash| *hash = hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> POSITION_BITS);
    Ok((columns, hashes))
}

/// The hash table picks a bucket by the low bits, and tells its neighbours apart by the top ones.
fn spread(hash: u64) -> u64 {
    hash ^ hash << POSITION_BITS
}

/// The distinct keys of some rows.
pub struct KeySet {
    columns: Vec<ArrayRef>,
    hashes: Vec<u64>,
    /// The first row with each key.
    table: HashTable<u32>,
    repeats: Vec<(usize, usize)>,
}

impl KeySet {
    /// With no columns, all `rows` have the same key.
    pub fn new(columns: &[ArrayRef], rows: usize) -> Result<Self, ArrowError> {
        let (columns, hashes) = hashed(columns, rows)?;
        let (compare, mut table, mut repeats) =
            (comparator(&columns, &columns)?, HashTable::with_capacity(rows), Vec::new());
        for (row, &hash) in hashes.iter().enumerate() {
            let is_same = |other: &u32| hashes[*other as usize] == hash && compare(*other as usize, row).is_eq();
            match table.entry(spread(hash), is_same, |other| spread(hashes[*other as usize])) {
                Entry::Occupied(first) => repeats.push((row, *first.get() as usize)),
                Entry::Vacant(slot) => drop(slot.insert(row as u32)),
            }
        }
        Ok(Self { columns, hashes, table, repeats })
    }

    pub fn columns(&self) -> &[ArrayRef] {
        &self.columns
    }

    /// Each row whose key an earlier row has, with the first such row.
    pub fn repeats(&self) -> &[(usize, usize)] {
        &self.repeats
    }

    /// For each of the given rows, the first of this set's rows that has its key.
    pub fn find(&self, columns: &[ArrayRef], rows: usize) -> Result<Vec<Option<u32>>, ArrowError> {
        let (columns, hashes) = hashed(columns, rows)?;
        let compare = comparator(&self.columns, &columns)?;
        let find = |(row, &hash): (usize, &u64)| {
            self.table
                .find(spread(hash), |&own| self.hashes[own as usize] == hash && compare(own as usize, row).is_eq())
                .copied()
        };
        Ok(hashes.iter().enumerate().map(find).collect())
    }

    /// Whether each of the given rows has one of the keys.
    pub fn contains(&self, columns: &[ArrayRef], rows: usize) -> Result<BooleanArray, ArrowError> {
        let found = self.find(columns, rows)?;
        Ok(BooleanBuffer::collect_bool(rows, |row| found[row].is_some()).into())
    }

    /// The indexed rows that may have one of the keys, in no order. The work follows the smaller side.
    pub fn candidates(&self, index: &HashIndex) -> UInt64Array {
        let (entries, position) = (index.0.values(), |entry: &u64| entry & ((1 << POSITION_BITS) - 1));
        if 16 * self.table.len() < entries.len() {
            let with_hash = |hash: u64| {
                let first = entries.partition_point(|entry| entry >> POSITION_BITS < hash);
                entries[first..].iter().take_while(move |entry| *entry >> POSITION_BITS == hash)
            };
            let found = self.table.iter().flat_map(|row| with_hash(self.hashes[*row as usize])).map(position);
            // Two keys can share a hash.
            UInt64Array::from_iter_values(itertools::Itertools::unique(found))
        } else {
            let is_known =
                |hash: u64| self.table.find(spread(hash), |&own| self.hashes[own as usize] == hash).is_some();
            UInt64Array::from_iter_values(
                entries.iter().filter(|entry| is_known(*entry >> POSITION_BITS)).map(position),
            )
        }
    }
}

/// The hashes of some rows' keys, sorted, each with its row's position. It lives only in memory.
#[derive(Clone, Debug)]
pub struct HashIndex(pub UInt64Array);

impl HashIndex {
    pub const MAX_ROWS: usize = 1 << POSITION_BITS;

    pub fn new(columns: &[ArrayRef], rows: usize) -> Result<Self, ArrowError> {
        debug_assert!(rows <= Self::MAX_ROWS);
        let (_, mut entries) = hashed(columns, rows)?;
        entries.iter_mut().zip(0..).for_each(|(entry, position)| *entry = *entry << POSITION_BITS | position);
        entries.sort_unstable();
        Ok(Self(entries.into()))
    }
}
