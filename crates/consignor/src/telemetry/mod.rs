//! Metrics and spans, from plain labels.

pub(crate) mod metrics;
pub(crate) mod trace;
