//! Operations on Arrow arrays that Arrow does not have.

mod hash;
mod key_set;
mod lanes;
mod numbering;
mod ordinal;
mod reshape;
mod sort;

pub use hash::stable_hashes;
pub use key_set::{HashIndex, KeySet, comparator};
pub(crate) use lanes::vectorised;
pub use lanes::{are_within, find_all, float_bounds};
pub use numbering::Numbering;
pub use ordinal::{canonical_floats, float_ordinal, from_ordinals, has_floats, has_ordinals, ordinal_float, ordinals};
pub use reshape::{
    batch_bytes, batch_of, compact, compact_batch, has_leaf_type, map_leaf_types, nullable, retype, retype_batch,
};
pub use sort::{leading_bytes, sorted};
