//! A set of row ids that is free to copy, and cheap to change however large it is.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::UInt64Array;
use arrow::buffer::BooleanBuffer;
use roaring::RoaringBitmap;
use rpds::RedBlackTreeMapSync as Map;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::{Piece, Place, ValueRanges};

const CHUNK_BITS: u32 = 16;

#[derive(Clone, Debug, Default)]
pub struct RowSet {
    /// By the ids' high bits. None is empty.
    chunks: Map<u64, RoaringBitmap>,
    len: u64,
}

fn low(id: u64) -> u32 {
    (id & ((1 << CHUNK_BITS) - 1)) as u32
}

impl RowSet {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn edit(&mut self, chunk: u64, edit: impl FnOnce(&mut RoaringBitmap)) {
        if !self.chunks.contains_key(&chunk) {
            self.chunks.insert_mut(chunk, RoaringBitmap::new());
        }
        let Some(bitmap) = self.chunks.get_mut(&chunk) else { return };
        self.len -= bitmap.len();
        edit(bitmap);
        self.len += bitmap.len();
        if bitmap.is_empty() {
            self.chunks.remove_mut(&chunk);
        }
    }

    pub fn insert(&mut self, ids: &[u64]) {
        for ids in ids.chunk_by(|left, right| left >> CHUNK_BITS == right >> CHUNK_BITS) {
            self.edit(ids[0] >> CHUNK_BITS, |bitmap| bitmap.extend(ids.iter().map(|id| low(*id))));
        }
    }

    pub fn add(&mut self, other: &Self) {
        other.chunks.iter().for_each(|(chunk, ids)| self.edit(*chunk, |bitmap| *bitmap |= ids));
    }

    pub fn subtract(&mut self, other: &Self) {
        other.chunks.iter().for_each(|(chunk, ids)| self.edit(*chunk, |bitmap| *bitmap -= ids));
    }

    pub fn contains(&self, id: u64) -> bool {
        self.chunks.get(&(id >> CHUNK_BITS)).is_some_and(|bitmap| bitmap.contains(low(id)))
    }

    /// Whether the set has each id. It is quickest where neighbours are close.
    pub fn contains_each(&self, ids: &[u64]) -> BooleanBuffer {
        let mut recent = (u64::MAX, None);
        BooleanBuffer::collect_bool(ids.len(), |at| {
            let chunk = ids[at] >> CHUNK_BITS;
            if recent.0 != chunk {
                recent = (chunk, self.chunks.get(&chunk));
            }
            recent.1.is_some_and(|bitmap| bitmap.contains(low(ids[at])))
        })
    }

    fn counts_in(&self, range: &RangeInclusive<u64>) -> impl Iterator<Item = u64> {
        let (first, last) = (*range.start(), *range.end());
        self.chunks.range(first >> CHUNK_BITS..=last >> CHUNK_BITS).map(move |(chunk, bitmap)| {
            let base = chunk << CHUNK_BITS;
            bitmap.range_cardinality(low(first.max(base))..=low(last.min(base | u64::from(low(u64::MAX)))))
        })
    }

    pub fn count_in(&self, range: &RangeInclusive<u64>) -> u64 {
        self.counts_in(range).sum()
    }

    pub fn has_any_in(&self, range: &RangeInclusive<u64>) -> bool {
        self.counts_in(range).any(|count| count > 0)
    }
}

/// Stored as each chunk's number with its bitmap, in Roaring's portable format, in hexadecimal.
impl Serialize for RowSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let encode = |(chunk, bitmap): (&u64, &RoaringBitmap)| {
            let (mut bitmap, mut bytes) = (bitmap.clone(), Vec::new());
            bitmap.optimize();
            bitmap.serialize_into(&mut bytes).map(|()| (*chunk, hex::encode(bytes)))
        };
        self.chunks.iter().map(encode).collect::<Result<Vec<_>, _>>().map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RowSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut set = Self::default();
        for (chunk, text) in Vec::<(u64, String)>::deserialize(deserializer)? {
            let ids = RoaringBitmap::deserialize_from(&hex::decode(text).map_err(de::Error::custom)?[..])
                .map_err(de::Error::custom)?;
            set.edit(chunk, |bitmap| *bitmap = ids);
        }
        Ok(set)
    }
}

/// Rows that are dead but still in parts, by place.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<(Place, RowSet)>", into = "Vec<(Place, RowSet)>")]
pub struct DeadRows(Map<Place, RowSet>);

impl DeadRows {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Place, &RowSet)> {
        self.0.iter()
    }

    pub fn len(&self) -> u64 {
        self.0.values().map(RowSet::len).sum()
    }

    pub fn at(&self, place: Place) -> Option<&RowSet> {
        self.0.get(&place)
    }

    /// The dead rows of a part's place, if some of them may be in the part.
    pub fn near(&self, part: &Piece) -> Option<&RowSet> {
        self.at(part.place).filter(|dead| dead.has_any_in(&part.id_range()))
    }

    /// Ranges that hold the rows' ids, which parts have in `column`.
    pub fn id_ranges(&self, column: usize) -> ValueRanges {
        let chunks: BTreeSet<u64> = self.0.values().flat_map(|rows| rows.chunks.keys()).copied().collect();
        let ends = |low_bits: u32| {
            Arc::new(UInt64Array::from_iter_values(
                chunks.iter().map(|chunk| chunk << CHUNK_BITS | u64::from(low_bits)),
            )) as _
        };
        ValueRanges { column, ends: [ends(0), ends(low(u64::MAX))], or_null: false }
    }

    pub fn edit(&mut self, place: Place, edit: impl FnOnce(&mut RowSet)) {
        let mut rows = self.at(place).cloned().unwrap_or_default();
        edit(&mut rows);
        if rows.is_empty() {
            self.0.remove_mut(&place);
        } else {
            self.0.insert_mut(place, rows);
        }
    }

    pub fn add(&mut self, other: &Self) {
        other.iter().for_each(|(place, rows)| self.edit(*place, |own| own.add(rows)));
    }

    pub fn subtract(&mut self, other: &Self) {
        other.iter().for_each(|(place, rows)| self.edit(*place, |own| own.subtract(rows)));
    }

    pub fn retain(&mut self, keep: impl Fn(Place) -> bool) {
        self.0 = self.iter().filter(|(place, _)| keep(**place)).map(|(place, rows)| (*place, rows.clone())).collect();
    }
}

impl From<Vec<(Place, RowSet)>> for DeadRows {
    fn from(places: Vec<(Place, RowSet)>) -> Self {
        Self(places.into_iter().collect())
    }
}

impl From<DeadRows> for Vec<(Place, RowSet)> {
    fn from(dead: DeadRows) -> Self {
        dead.iter().map(|(place, rows)| (*place, rows.clone())).collect()
    }
}
