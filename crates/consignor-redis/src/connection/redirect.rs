//! Retrying a request while its streams move to another node, after a failover or a slot migration.
//!
//! Only a request that a server has rejected or never received is retried. The redis crate's cluster client would also
//! resend after a lost reply, and then report the second attempt as if it were the only one.

use std::time::Duration;

use consignor_transport::Error;
use tokio::time::{Instant, sleep};

use super::manager::ConnectionManager;

/// How long a request is retried before its error is returned.
const REDIRECT_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_millis(50);

/// Limits the retries of one request.
pub(crate) struct RedirectPolicy {
    retry_until: Instant,
}

impl RedirectPolicy {
    /// At least half of `timeout` is reserved for the last attempt.
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { retry_until: Instant::now() + REDIRECT_TIMEOUT.min(timeout / 2) }
    }

    /// If the request that failed with `error` had no effect and may succeed on another node, sleeps and returns true.
    pub(crate) async fn wait_for_retry(&self, connections: &ConnectionManager, error: &Error) -> bool {
        let should_retry = matches!(error, Error::Connection(_))
            && error.is_retryable()
            && !error.is_in_doubt()
            && connections.deployment.has_failover()
            && Instant::now() + RETRY_DELAY < self.retry_until;
        if should_retry {
            sleep(RETRY_DELAY).await;
        }
        should_retry
    }
}

/// Repeats `send_request` as a [`RedirectPolicy`] allows.
pub(crate) async fn run_with_redirects<T, Request: Future<Output = Result<T, Error>>>(
    connections: &ConnectionManager,
    timeout: Duration,
    send_request: impl Fn() -> Request,
) -> Result<T, Error> {
    let policy = RedirectPolicy::new(timeout);
    loop {
        match send_request().await {
            Err(error) if policy.wait_for_retry(connections, &error).await => {}
            result => return result,
        }
    }
}
