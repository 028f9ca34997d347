//! The broker's settings and URL.

pub(crate) mod endpoint;
pub(crate) mod settings;
