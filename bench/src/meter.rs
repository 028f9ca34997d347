//! The timer, the count of handled messages and the latency samples of the current run.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::SetOnce;

use crate::peak_memory;

/// A global, so that no framework's state-passing overhead is measured. Each process takes one measurement.
pub static METER: Meter = Meter {
    expected_count: AtomicUsize::new(0),
    handled_count: AtomicUsize::new(0),
    all_handled: SetOnce::const_new(),
    start_time: OnceLock::new(),
    stop_time: SetOnce::const_new(),
    peak_megabytes: OnceLock::new(),
    samples: OnceLock::new(),
};

pub struct Meter {
    expected_count: AtomicUsize,
    handled_count: AtomicUsize,
    all_handled: SetOnce<()>,
    start_time: OnceLock<Instant>,
    stop_time: SetOnce<Instant>,
    peak_megabytes: OnceLock<Option<f64>>,
    samples: OnceLock<Mutex<LatencySamples>>,
}

/// Publish and handler times are paired by index, because messages that are 10 ms apart are rarely reordered.
#[derive(Default)]
struct LatencySamples {
    publish_times: Vec<Instant>,
    handler_times: Vec<Instant>,
}

impl Meter {
    pub fn set_expected_count(&self, message_count: usize) {
        self.expected_count.store(message_count, Relaxed);
    }

    /// Counts the messages of one handler call. The first call starts the timer, so connecting and joining the group
    /// are not timed.
    pub fn record_handled(&self, message_count: usize) {
        self.start();
        self.with_samples(|samples| samples.handler_times.push(Instant::now()));
        if self.handled_count.fetch_add(message_count, Relaxed) + message_count
            >= self.expected_count.load(Relaxed)
        {
            self.all_handled.set(()).ok();
        }
    }

    pub fn handled_count(&self) -> usize {
        self.handled_count.load(Relaxed)
    }

    pub fn has_handled_all(&self) -> bool {
        self.all_handled.initialized()
    }

    pub async fn wait_until_all_handled(&self) {
        self.all_handled.wait().await;
    }

    /// Starts the timer. Later calls have no effect.
    pub fn start(&self) {
        self.start_time.get_or_init(Instant::now);
    }

    /// Stops the timer and records the peak memory. Later calls have no effect.
    pub fn stop(&self) {
        let now = Instant::now();
        self.peak_megabytes.get_or_init(peak_memory::read_megabytes);
        self.stop_time.set(now).ok();
    }

    pub async fn wait_until_stopped(&self) {
        self.stop_time.wait().await;
    }

    /// The peak memory when the timer stopped, which excludes the verifier's allocations.
    pub fn peak_megabytes(&self) -> Option<f64> {
        *self.peak_megabytes.get()?
    }

    /// Makes each later `record_handled` call record its time, for `get_latencies`.
    pub fn enable_latency_sampling(&self) {
        self.samples.get_or_init(Mutex::default);
    }

    pub fn record_publish_time(&self, time: Instant) {
        self.with_samples(|samples| samples.publish_times.push(time));
    }

    pub fn get_latencies(&self) -> Vec<Duration> {
        self.with_samples(|samples| {
            samples
                .publish_times
                .iter()
                .zip(&samples.handler_times)
                .map(|(&published, &handled)| handled - published)
                .collect()
        })
        .unwrap_or_default()
    }

    fn with_samples<T>(&self, action: impl FnOnce(&mut LatencySamples) -> T) -> Option<T> {
        Some(action(&mut *self.samples.get()?.lock().ok()?))
    }

    pub fn elapsed(&self) -> Option<Duration> {
        Some(*self.stop_time.get()? - *self.start_time.get()?)
    }
}
