//! Each implementation's programs for the workloads.

mod consignor;
#[cfg(not(feature = "metrics"))]
mod raw;
#[cfg(not(feature = "metrics"))]
mod ruststream;
#[cfg(not(feature = "metrics"))]
mod shove;

use anyhow::Result;

use crate::benchmark_run::BenchmarkRun;
use crate::matrix::Implementation;
use crate::recorder;

/// Publishes the orders, and consumes them if the workload has a consumer.
pub async fn run(benchmark: BenchmarkRun) -> Result<()> {
    match benchmark.implementation {
        // The feature `metrics` compiles these out, which halves that build's time.
        #[cfg(feature = "metrics")]
        Implementation::Shove
        | Implementation::Ruststream
        | Implementation::RuststreamTuned
        | Implementation::Raw => {
            anyhow::bail!("this binary was built with the feature `metrics`, and runs only Consignor")
        }
        #[cfg(not(feature = "metrics"))]
        Implementation::Shove => shove::run(benchmark).await,
        #[cfg(not(feature = "metrics"))]
        Implementation::Ruststream | Implementation::RuststreamTuned => ruststream::run(benchmark).await,
        #[cfg(not(feature = "metrics"))]
        Implementation::Raw => raw::run(benchmark).await,
        Implementation::Consignor | Implementation::ConsignorManual => consignor::run(benchmark).await,
        Implementation::ConsignorMetrics => recorder::run_with_recorder(consignor::run(benchmark)).await,
    }
}
