//! Rolling stored states up to other keys, as plans and expressions. It knows nothing of storage.
//!
//! An aggregate query is taken apart into a [`Star`], and matched against what a view has [`Stored`].
//! That gives a [`Rollup`], which serves three ends: answering a query from a view, reading a view that
//! joins, and filling a view from the one that it stands on.

mod bounds;
mod bucket;
mod matching;
mod normalize;
mod plan;
mod star;

pub use self::bounds::Bounds;
pub use self::bucket::{Bucket, keeps_values};
pub use self::matching::{Call, Derived, Rollup, Stored, ignores_repeats, key_column};
pub use self::normalize::{Normalizer, shown};
pub use self::plan::{compile_call, is_key_filter, named_as, replace_nodes, scan_of, state_column};
pub use self::star::{Star, Step, grouping_of, inline, is_of_fact, reads_fact, scans};
