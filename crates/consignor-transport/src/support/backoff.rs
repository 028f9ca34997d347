//! Exponential backoff.

use std::time::Duration;

/// The delay after `failure_count` consecutive failures: `initial_delay` after the first, doubling with each further
/// one, up to `max_delay`. It has no jitter.
///
/// ```
/// # use {consignor_transport::support::compute_backoff_delay, std::time::Duration};
/// let delay = |count| compute_backoff_delay(Duration::from_secs(1), Duration::from_secs(5), count).as_secs();
/// assert_eq!([0, 1, 2, 3, 4, u32::MAX].map(delay), [1, 1, 2, 4, 5, 5]);
/// ```
pub fn compute_backoff_delay(initial_delay: Duration, max_delay: Duration, failure_count: u32) -> Duration {
    initial_delay.saturating_mul(2u32.saturating_pow(failure_count.saturating_sub(1))).min(max_delay)
}
