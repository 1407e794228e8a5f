//! The commit log: [`record`]s, grouped in checksummed [`frame`]s, written and replayed in order.

pub mod frame;
pub mod record;
mod replay;
mod stream;
mod writer;

pub use replay::Replay;
pub use writer::{Failure, Writer};
