//! The output readers that only the harness uses. The others are in [`consignor_conformance::tail`].

pub(crate) mod postgres;
pub(crate) mod rabbitmq;

/// When a reader reads its output. Each output has one reader per phase, and each reader receives every message.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum ReadPhase {
    /// While the workload is writing.
    Live,
    /// From the start, after the workload has stopped.
    Final,
}
