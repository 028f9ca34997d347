//! The settings of a broker, and its URL.

pub(crate) mod settings;
pub(crate) mod streams;
pub(crate) mod url;
