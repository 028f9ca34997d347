//! Consignor's in-process broker, with fault injection. Applications use it as `consignor::memory`.

mod admin;
mod broker;
mod consumer;
mod faults;
mod store;
mod transport;

pub use crate::broker::{MemoryBroker, StoredMessage};
pub use crate::faults::injection::{Fault, Faults};
