//! Determines the end of a run and checks its output by querying the broker, independently of the implementation.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::benchmark_run::BenchmarkRun;
use crate::meter::METER;

const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A plain broker client that inspects the results of a run.
pub trait ResultVerifier {
    /// Whether every order is acked on the broker. Called only after the last handler call.
    async fn is_fully_acked(&mut self) -> Result<bool>;

    /// The number of committed records in `topic`. Called once per topic.
    async fn count_records(&mut self, topic: &str) -> Result<usize>;
}

/// Runs `work`, stops the timer when its last message is acked, and verifies its output.
///
/// `work` should shut down gracefully. If it commits on a timer, it does so after `METER.wait_until_all_handled()`,
/// so that the commit interval is not timed. Otherwise it does so after `METER.wait_until_stopped()`.
pub async fn run_and_verify(
    benchmark: BenchmarkRun,
    verifier: &mut impl ResultVerifier,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let stop_timer = async {
        METER.wait_until_all_handled().await;
        while benchmark.workload.consumes() && !verifier.is_fully_acked().await? {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        METER.stop();
        Ok(())
    };
    tokio::try_join!(work, stop_timer)?;
    verify_output(benchmark, verifier).await
}

pub async fn verify_output(benchmark: BenchmarkRun, verifier: &mut impl ResultVerifier) -> Result<()> {
    let expected_count = benchmark.messages;
    let handled_count = METER.handled_count();
    ensure!(
        handled_count == expected_count,
        "{handled_count} messages were handled, expected {expected_count}"
    );
    for topic in benchmark.workload.get_output_topics() {
        let record_count = verifier.count_records(topic).await?;
        ensure!(
            record_count == expected_count,
            "topic {topic} has {record_count} records, expected {expected_count}"
        );
    }
    Ok(())
}
