//! Counts SIGINT, SIGTERM and SIGHUP. The first signal requests a graceful shutdown, and the second aborts it.

use anyhow::{Result, bail};
use tokio::sync::watch;

#[derive(Clone)]
pub(crate) struct Interrupts(watch::Sender<u32>);

impl Interrupts {
    pub(crate) fn listen() -> Result<Self> {
        #[cfg(unix)]
        let signals = {
            use tokio::signal::unix::{SignalKind, signal};
            [
                signal(SignalKind::interrupt())?,
                signal(SignalKind::terminate())?,
                signal(SignalKind::hangup())?,
            ]
        };
        #[cfg(windows)]
        let signals = [tokio::signal::windows::ctrl_c()?];

        let count = watch::Sender::new(0);
        for mut signal in signals {
            let count = count.clone();
            tokio::spawn(async move {
                while signal.recv().await.is_some() {
                    count.send_modify(|count| *count += 1);
                }
            });
        }
        Ok(Self(count))
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        *self.0.borrow() > 0
    }

    /// Resolves at the first signal.
    pub(crate) async fn wait_for_interrupt(&self) {
        self.wait_for_count(1).await;
    }

    /// Resolves at the second signal.
    pub(crate) async fn wait_for_abort(&self) {
        self.wait_for_count(2).await;
    }

    /// Runs `operation`, and cancels it with an error at the first signal.
    pub(crate) async fn run_until_interrupted<T>(&self, operation: impl Future<Output = T>) -> Result<T> {
        self.run_until_count(1, operation).await
    }

    /// Runs `operation`, and cancels it with an error at the second signal.
    pub(crate) async fn run_until_aborted<T>(&self, operation: impl Future<Output = T>) -> Result<T> {
        self.run_until_count(2, operation).await
    }

    async fn wait_for_count(&self, signal_count: u32) {
        let _ = self.0.subscribe().wait_for(|count| *count >= signal_count).await;
    }

    async fn run_until_count<T>(&self, signal_count: u32, operation: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.wait_for_count(signal_count) => bail!("interrupted"),
            output = operation => Ok(output),
        }
    }
}
