//! A metrics recorder that uses the same registry and storage as the exporters.

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use metrics_util::registry::{AtomicStorage, Registry};

static REGISTRY: LazyLock<Registry<Key, AtomicStorage>> = LazyLock::new(Registry::atomic);

/// Runs `work` with the recorder installed, and fails if no counter was registered.
pub async fn run_with_recorder(work: impl Future<Output = Result<()>>) -> Result<()> {
    ensure!(cfg!(feature = "metrics"), "this binary was built without the feature `metrics`");
    metrics::set_global_recorder(RegistryRecorder)?;
    work.await?;
    ensure!(!REGISTRY.get_counter_handles().is_empty(), "no metric was recorded");
    Ok(())
}

#[derive(Debug)]
struct RegistryRecorder;

impl Recorder for RegistryRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        REGISTRY.get_or_create_counter(key, |counter| Counter::from_arc(counter.clone()))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        REGISTRY.get_or_create_gauge(key, |gauge| Gauge::from_arc(gauge.clone()))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        REGISTRY.get_or_create_histogram(key, |histogram| Histogram::from_arc(histogram.clone()))
    }
}
