//! Takes each measurement in a child process, so that no run inherits another run's heap.

use std::process::Command;

use anyhow::{Context, Result, bail};

use super::{proxy, sizes};
use crate::benchmark_run::BenchmarkRun;
use crate::matrix::{Broker, Implementation, Variant, get_cli_name};
use crate::measurement::Measurement;
use crate::servers;

/// This program built with the feature `metrics`, in the same directory.
const PROGRAM_WITH_METRICS: &str = "bench-metrics";

pub struct Launcher {
    /// An environment variable and the proxy URL that overrides its value.
    url_override: Option<(String, String)>,
}

impl Launcher {
    pub fn new(variant: Variant, broker: Broker) -> Result<Self> {
        if variant != Variant::Delay {
            return Ok(Self { url_override: None });
        }
        let variable = format!("CONSIGNOR_{}_URL", get_cli_name(broker).to_uppercase());
        let url = proxy::start(broker, &servers::get_env_url(&variable)?)?;
        Ok(Self { url_override: Some((variable, url)) })
    }

    /// Adjusts `benchmark.messages` for the next round, and repeats a measurement that is shorter than `MIN_SECONDS`.
    pub fn measure_with_min_duration(&self, benchmark: &mut BenchmarkRun) -> Result<Measurement> {
        loop {
            let measurement = self.measure(*benchmark)?;
            let previous_count = benchmark.messages;
            benchmark.messages = sizes::adjust_message_count(*benchmark, measurement.seconds);
            if measurement.seconds >= sizes::MIN_SECONDS || benchmark.messages == previous_count {
                return Ok(measurement);
            }
        }
    }

    pub fn measure(&self, benchmark: BenchmarkRun) -> Result<Measurement> {
        let BenchmarkRun { implementation, workload, broker, messages, variant } = benchmark;
        let variant = format!("--variant={}", get_cli_name(variant));
        let arguments = [
            get_cli_name(implementation),
            get_cli_name(workload),
            get_cli_name(broker),
            messages.to_string(),
            variant,
        ];
        eprint!("run {}: ", arguments.join(" "));

        let mut program = std::env::current_exe()?;
        if implementation == Implementation::ConsignorMetrics {
            program.set_file_name(PROGRAM_WITH_METRICS);
        }
        let child =
            Command::new(&program).arg("run").args(arguments).envs(self.url_override.clone()).output();
        let child = child.with_context(|| format!("cannot run {}", program.display()))?;
        if !child.status.success() {
            let stderr = String::from_utf8_lossy(&child.stderr);
            eprintln!("{}", stderr.trim_end());
            match stderr.lines().rev().find_map(|line| line.strip_prefix("error: ")) {
                Some(reason) => bail!("{reason}"),
                None => bail!("{}", child.status),
            }
        }
        let measurement: Measurement = String::from_utf8(child.stdout)?.parse()?;
        eprintln!("{measurement}");
        Ok(measurement)
    }
}
