//! The lifecycle of a child process: stdin, start-up retries, heartbeats and graceful shutdown.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use consignor::prelude::*;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::error::Result;

pub(super) const RETRY_DELAY: Duration = Duration::from_millis(100);
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(20);

static HAS_ACTIVITY: AtomicBool = AtomicBool::new(false);

/// Makes [`run_service`] print a heartbeat, by which the runner identifies the active replica.
pub(super) fn record_activity() {
    HAS_ACTIVITY.store(true, Ordering::Relaxed);
}

/// Passes the lines of stdin to `task`, and cancels it at end of file, so that no child outlives the runner.
pub(super) async fn run_until_stdin_closes(
    task: impl AsyncFnOnce(mpsc::UnboundedReceiver<String>) -> Result,
) -> Result {
    let (sender, receiver) = mpsc::unbounded_channel();
    let forward_stdin = async {
        let mut lines = BufReader::new(tokio::io::stdin()).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            _ = sender.send(line);
        }
    };
    tokio::select! {
        result = task(receiver) => result,
        () = forward_stdin => Ok(()),
    }
}

/// Retries `operation` on retryable errors, as a supervisor restarts a service that starts during an outage.
pub(super) async fn retry_transient_errors<T>(
    operation: impl AsyncFn() -> std::result::Result<T, Error>,
) -> Result<T> {
    loop {
        match operation().await {
            Err(error) if error.is_retryable() => eprintln!("retrying start-up: {error}"),
            result => return Ok(result?),
        }
        sleep(RETRY_DELAY).await;
    }
}

/// Runs an app until SIGTERM. Prints `started` once, and then `active` after each interval with activity.
pub(super) async fn run_service<A: App>(create_app: impl Fn() -> A) -> Result {
    let mut terminate = signal(SignalKind::terminate())?;
    let running = retry_transient_errors(async || create_app().start().await).await?;
    println!("started");
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            stopped = running.stopped() => return Err(format!("the service stopped: {stopped:?}").into()),
            () = sleep(HEARTBEAT_INTERVAL) => if HAS_ACTIVITY.swap(false, Ordering::Relaxed) {
                println!("active");
            },
        }
    }
    match running.shutdown().await {
        // The final commit can fail, for example during a rebalance. Another replica then reprocesses its inputs.
        Err(error) if error.is_retryable() => eprintln!("{error}"),
        result => result?,
    }
    Ok(())
}
