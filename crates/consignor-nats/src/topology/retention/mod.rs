//! Deleting messages that every consumer, mirror and source has acked or copied.
//!
//! Interest retention would also delete them, but it keeps no history for later groups, and discards messages that
//! are published while no group exists.

mod purge;
pub(crate) mod readers;
mod size;
pub(crate) mod space;
pub(crate) mod trimmer;
