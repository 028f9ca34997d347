//! The setting that keeps an outage from dead-lettering a subscription's backlog.

/// Suspends dead-lettering when every message fails, since the cause is then probably an outage and not the messages.
///
/// The breaker opens when `threshold` consecutive messages have exhausted their attempts: 5 by default. While it is
/// open, failed messages keep retrying and new messages act as probes. If no new message is available, one exhausted
/// message is dead-lettered per cool-down, which doubles from 10 s to 5 minutes. It closes when a call succeeds, or when
/// the subscription has no messages left.
///
/// ```
/// # use consignor::prelude::*;
/// #[subscriber("orders")]
/// async fn charge(_cents: &u64) {}
///
/// let definition = charge.circuit_breaker(CircuitBreaker::new(20));
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct CircuitBreaker {
    /// `None` never opens.
    pub(crate) threshold: Option<u32>,
}

impl CircuitBreaker {
    /// Opens after `threshold` consecutive messages, and at least one, have exhausted their attempts.
    pub const fn new(threshold: u32) -> Self {
        Self { threshold: Some(if threshold == 0 { 1 } else { threshold }) }
    }

    /// Never opens, so every message that exhausts its attempts is dead-lettered.
    pub const fn disabled() -> Self {
        Self { threshold: None }
    }
}

impl Default for CircuitBreaker {
    fn default() -> Self {
        Self::new(5)
    }
}
