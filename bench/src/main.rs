//! Benchmarks Consignor, two peers and hand-tuned raw clients on the same workloads.
//!
//! `bench compare` runs the whole matrix, each measurement as a child process `bench run`.

// The feature `metrics` compiles out the other implementations, and some code is used only by them.
#![cfg_attr(feature = "metrics", allow(dead_code))]

mod benchmark_run;
mod implementations;
mod load;
mod matrix;
mod measurement;
mod messages;
mod meter;
mod names;
mod peak_memory;
mod recorder;
mod runner;
mod servers;
mod suite;
mod verifier;

use std::process::ExitCode;

use clap::Parser;

use crate::benchmark_run::BenchmarkRun;
use crate::suite::Suite;

/// Benchmarks Consignor, two peers and raw clients. CONSIGNOR_<BROKER>_URL selects each server. Every topic or key on
/// it whose name contains "bench-" is deleted.
#[derive(Parser)]
enum Command {
    /// Measure all implementations, interleaved, and print the median of each
    Compare(Suite),
    /// Take one measurement in this process, and print it
    Run(BenchmarkRun),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Compare(suite) => suite.run(),
        Command::Run(benchmark) => runner::measure(benchmark).map(|measurement| {
            println!("{measurement}");
            ExitCode::SUCCESS
        }),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
