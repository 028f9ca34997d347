//! Connecting to a list of servers, any of which may be down or unresponsive.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use futures_util::stream::{FuturesUnordered, StreamExt};

use crate::error::Error;

/// How long the other attempts may continue after one has failed with a non-retryable error. Without this limit, an
/// unresponsive server would turn an authentication error into a timeout.
const FATAL_ERROR_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// Returns the result of the first of `attempts` that succeeds.
///
/// The attempts start in order: the next one starts when an attempt fails, or after `attempt_delay`. If all fail, a
/// non-retryable error takes precedence over a retryable one. The caller applies the overall timeout.
pub async fn connect_any<T, Attempt>(attempts: Vec<Attempt>, attempt_delay: Duration) -> Result<T, Error>
where
    Attempt: Future<Output = Result<T, Error>>,
{
    let mut attempts = attempts.into_iter();
    let mut running = FuturesUnordered::new();
    let mut last_error = Error::connection("the list of servers is empty");
    loop {
        running.extend(attempts.next());
        let have_all_started = attempts.len() == 0;
        let delay = if have_all_started { FATAL_ERROR_GRACE_PERIOD } else { attempt_delay };
        match select(running.next(), pin!(tokio::time::sleep(delay))).await {
            Either::Left((Some(Ok(connection)), _)) => return Ok(connection),
            Either::Left((Some(Err(error)), _)) if last_error.is_retryable() => last_error = error,
            Either::Left((None, _)) => return Err(last_error),
            Either::Right(_) if have_all_started && !last_error.is_retryable() => return Err(last_error),
            _ => {}
        }
    }
}
