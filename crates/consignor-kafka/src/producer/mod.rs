//! Idempotent sends and transactions.

pub(crate) mod in_flight;
pub(crate) mod send;
pub(crate) mod throttle;
pub(crate) mod transaction;
pub(crate) mod writer;
