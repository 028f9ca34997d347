//! The graceful-shutdown signal, which carries its deadline.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::time::add_delay;

/// Shared by all subscriptions and tasks of an app. Any of them may request the shutdown.
#[derive(Clone)]
pub(crate) struct ShutdownSignal {
    deadline: watch::Sender<Option<Instant>>,
    pub(super) timeout: Duration,
}

impl ShutdownSignal {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { deadline: watch::Sender::new(None), timeout }
    }

    /// The first request sets the deadline.
    pub(crate) fn request(&self) {
        let deadline = self.get_deadline();
        self.deadline.send_modify(|current| *current = current.or(Some(deadline)));
    }

    pub(crate) fn is_requested(&self) -> bool {
        self.deadline.borrow().is_some()
    }

    pub(crate) async fn wait_for_request(&self) {
        let _ = self.deadline.subscribe().wait_for(Option::is_some).await;
    }

    /// Runs `future`, and cancels it `margin` before the deadline if a shutdown is requested.
    pub(crate) async fn run_before_deadline<F: Future>(
        &self,
        margin: Duration,
        future: F,
    ) -> Option<F::Output> {
        let expiry = async {
            self.wait_for_request().await;
            tokio::time::sleep_until(self.get_deadline() - margin).await;
        };
        tokio::select! {
            biased;
            output = future => Some(output),
            () = expiry => None,
        }
    }

    /// The shutdown's deadline, or the one that a request would set now.
    pub(super) fn get_deadline(&self) -> Instant {
        self.deadline.borrow().unwrap_or_else(|| add_delay(Instant::now(), self.timeout))
    }
}
