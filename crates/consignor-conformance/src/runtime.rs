//! Running a test: its Tokio runtime, timeouts, polling and ports.

use std::net::TcpListener;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use consignor::prelude::Running;

/// The timeout of [`wait_until`]. A step that exceeds it is assumed to hang.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
const TEST_TIMEOUT: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// Runs `test` on a new multi-threaded runtime, and panics if it takes more than three minutes.
pub fn run_test(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let result = runtime
        .expect("failed to create the Tokio runtime")
        .block_on(async { tokio::time::timeout(TEST_TIMEOUT, test).await });
    assert!(result.is_ok(), "the test timed out after {TEST_TIMEOUT:?}");
}

/// Polls `condition` until it returns true. After a minute it panics with a message that contains `description`.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = tokio::time::Instant::now() + WAIT_TIMEOUT;
    while !condition().await {
        assert!(
            tokio::time::Instant::now() < deadline,
            "timed out after {WAIT_TIMEOUT:?} waiting until {description}"
        );
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Shuts down an app during faults or rebalances. It tolerates a failure of the last commit, and no other error.
pub async fn shut_down_busy_app(running: Running) {
    if let Err(error) = running.shutdown().await {
        assert!(error.to_string().contains("last commit"), "{error}");
    }
}

/// Returns an unbound port for a server that is about to start. It is below the ephemeral range, so that no outgoing
/// connection can bind it in the meantime, and below the ports of `scripts/brokers`.
pub fn find_free_port() -> u16 {
    static NEXT_OFFSET: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..10_000).into());
    let mut ports =
        (0..10_000).map(|_| 10_000 + (NEXT_OFFSET.fetch_add(1, Ordering::Relaxed) % 10_000) as u16);
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).expect("no free port in 10000..20000")
}
