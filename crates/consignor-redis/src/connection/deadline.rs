//! Deadlines that can name their limit in a timeout error.

use std::fmt::Display;
use std::time::Duration;

use consignor_transport::Error;
use tokio::time::{Instant, timeout_at};

/// The timeout for connecting, and for small requests whose caller sets no timeout.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_millis(4500);

#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    pub(crate) expires_at: Instant,
    limit_name: &'static str,
    limit: Duration,
}

impl Deadline {
    /// A deadline for one of the adapter's own timeouts.
    pub(crate) fn after(timeout: Duration) -> Self {
        Self { expires_at: Instant::now() + timeout, limit_name: "timeout", limit: timeout }
    }

    /// A deadline for the `timeout` of a send, a commit or an ack, which the user configures.
    pub(crate) fn from_request_timeout(timeout: Duration) -> Self {
        Self { limit_name: "request_timeout", ..Self::after(timeout) }
    }

    pub(crate) fn get_remaining_time(self) -> Duration {
        self.expires_at.saturating_duration_since(Instant::now())
    }

    /// The same limit with an earlier expiry, which leaves `duration` for a later step.
    pub(crate) fn reserve_time(self, duration: Duration) -> Self {
        Self { expires_at: self.expires_at - duration, ..self }
    }

    /// The earlier of this deadline and one that expires after `timeout`.
    pub(crate) fn limit_to(self, timeout: Duration) -> Self {
        std::cmp::min_by_key(self, Self::after(timeout), |deadline| deadline.expires_at)
    }

    /// Returns `None` if the deadline expires before `future` completes.
    pub(crate) async fn run_with_timeout<T>(self, future: impl Future<Output = T>) -> Option<T> {
        timeout_at(self.expires_at, future).await.ok()
    }

    pub(crate) fn create_timeout_error(self, operation: impl Display) -> Error {
        Error::timeout(format!("{operation} timed out ({} = {:?})", self.limit_name, self.limit))
    }
}
