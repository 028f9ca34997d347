//! Deadlines and their timeout errors.

use std::time::Duration;

use consignor_transport::Error;
use tokio::time::Instant;

/// The timeout of a request for which the runtime passes none.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// An expiry time, with the name and value of the timeout that it was calculated from.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    pub(crate) expires_at: Instant,
    timeout_name: &'static str,
    timeout: Duration,
}

impl Deadline {
    /// Expires after a `timeout` that the user cannot configure.
    pub(crate) fn after(timeout: Duration) -> Self {
        Self::starting_at(Instant::now(), timeout)
    }

    /// Like [`after`](Self::after), measured from `start`.
    pub(crate) fn starting_at(start: Instant, timeout: Duration) -> Self {
        Self { expires_at: start + timeout, timeout_name: "timeout", timeout }
    }

    /// Expires after the broker's `request_timeout` setting.
    pub(crate) fn from_request_timeout(timeout: Duration) -> Self {
        Self { timeout_name: "request_timeout", ..Self::after(timeout) }
    }

    /// Returns a deadline that expires at `limit` at the latest.
    pub(crate) fn limit_to(mut self, limit: Instant) -> Self {
        self.expires_at = self.expires_at.min(limit);
        self
    }

    pub(crate) fn create_timeout_error(&self, operation: &str) -> Error {
        Error::timeout(self.format_timeout(operation))
    }

    pub(super) fn format_timeout(&self, operation: &str) -> String {
        format!("NATS {operation} timed out ({} = {:?})", self.timeout_name, self.timeout)
    }
}
