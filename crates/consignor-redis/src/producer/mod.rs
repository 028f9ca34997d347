//! Publishing, with and without a transaction.

mod node_sender;
mod pipeline;
pub(crate) mod send;
pub(crate) mod transaction;
