//! The harness's result type. Errors are only printed, so they are untyped.

pub(crate) type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
