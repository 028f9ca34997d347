//! Background tasks that start and stop with an app's handlers.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use consignor_transport::Error;
use futures_util::future::BoxFuture;

use crate::consumer::ShutdownSignal;

pub(super) type Task = Box<dyn FnOnce(Stopping) -> BoxFuture<'static, Result<(), Error>> + Send>;

/// Resolves when the app begins to shut down. See [`Consignor::with_task`](crate::Consignor::with_task).
#[must_use = "a task that ignores this is cancelled at the end of the shutdown timeout"]
pub struct Stopping(BoxFuture<'static, ()>);

impl Future for Stopping {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().poll(context)
    }
}

pub(super) async fn run_task(task: Task, shutdown: ShutdownSignal) -> Result<(), Error> {
    let signal = shutdown.clone();
    let future = task(Stopping(Box::pin(async move { signal.wait_for_request().await })));
    shutdown.run_before_deadline(Duration::ZERO, future).await.unwrap_or_else(|| {
        tracing::warn!("a task exceeded the shutdown timeout, and was cancelled");
        Ok(())
    })
}
