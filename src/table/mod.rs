//! Tables: fitting rows to their columns, sending them to segments and partitions, and reading their parts.

mod conform;
mod filtered_scan;
mod lookup;
mod partitions;
mod projection;
mod read;
mod scan;
mod segments;
mod selection;

pub use conform::{Conform, column_for, defaults};
pub use filtered_scan::FilterInScan;
pub use lookup::{Found, find_by_key};
pub use partitions::{Admission, split_by_partition};
pub use projection::Projection;
pub use read::{parts_matching, parts_within, read_parts, split_parts};
pub use scan::{PartScanExec, column_estimates};
pub use segments::{segment_holding, split_by_segment};
