//! The result of one run, which a child process prints and its parent parses.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, bail};

#[derive(Clone, Copy, Default)]
pub struct Measurement {
    pub rate: f64,
    pub seconds: f64,
    /// Zero if the operating system does not report it.
    pub peak_megabytes: f64,
    pub latency: Option<Latency>,
}

/// Latency percentiles, in milliseconds.
#[derive(Clone, Copy)]
pub struct Latency {
    pub p50: f64,
    pub p99: f64,
}

impl Latency {
    pub fn from_samples(mut samples: Vec<Duration>) -> Option<Self> {
        samples.sort();
        let last_index = samples.len().checked_sub(1)?;
        let percentile = |percent: usize| samples[last_index * percent / 100].as_secs_f64() * 1e3;
        Some(Self { p50: percentile(50), p99: percentile(99) })
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.1} msg/s over {:.4} s, peak {:.0} MB", self.rate, self.seconds, self.peak_megabytes)?;
        self.latency.map_or(Ok(()), |Latency { p50, p99 }| write!(f, ", p50 {p50:.4} ms, p99 {p99:.4} ms"))
    }
}

impl FromStr for Measurement {
    type Err = anyhow::Error;

    fn from_str(line: &str) -> Result<Self> {
        let numbers: Vec<f64> = line.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        match numbers[..] {
            [rate, seconds, peak_megabytes] => Ok(Self { rate, seconds, peak_megabytes, latency: None }),
            [rate, seconds, peak_megabytes, p50, p99] => {
                Ok(Self { rate, seconds, peak_megabytes, latency: Some(Latency { p50, p99 }) })
            }
            _ => bail!("cannot parse a measurement from {line:?}: expected 3 or 5 numbers"),
        }
    }
}
