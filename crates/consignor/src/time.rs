//! Clock and timeout helpers.

use std::ops::Add;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::{Duration, Instant};

/// Reads tokio's clock, which tests can pause, as the plain value that the state machines take.
pub(crate) fn get_now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// Adds `delay` to `instant`, capped so that no user-supplied delay overflows.
pub(crate) fn add_delay<I: Add<Duration, Output = I>>(instant: I, delay: Duration) -> I {
    const TEN_YEARS: Duration = Duration::from_hours(10 * 365 * 24);
    instant + delay.min(TEN_YEARS)
}

pub(crate) async fn poll_once<F: Future + ?Sized>(mut future: Pin<&mut F>) -> Poll<F::Output> {
    std::future::poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await
}

/// Returns `None` if `future` exceeds `timeout`. If it is ready on its first poll, no clock is read and no timer set.
pub(crate) async fn run_with_lazy_timeout<F: Future>(timeout: Duration, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    match poll_once(future.as_mut()).await {
        Poll::Ready(output) => Some(output),
        Poll::Pending => tokio::time::timeout(timeout, future).await.ok(),
    }
}

/// Never resolves if `deadline` is `None`.
pub(crate) async fn sleep_until_deadline(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
