//! The settings of a broker handle, and its URL.

pub(crate) mod endpoint;
pub(crate) mod mapping;
pub(crate) mod settings;
