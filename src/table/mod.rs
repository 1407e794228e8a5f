//! Tables: fitting rows to their columns, sending them to segments, and scanning their parts.

mod conform;
mod scan;
mod segments;

pub use conform::{Conform, defaults};
pub use scan::{PartScanExec, read_parts, split_parts};
pub use segments::{segment_holding, split_by_segment};
