//! Benchmarks the outbox relay from PostgreSQL to Redis: its throughput against a hand-written loop, and its idle
//! latency.

mod fixture;
mod latency;
mod throughput;

use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::fixture::KeyDistribution;
use crate::throughput::Implementation;

const ROUND_COUNT: usize = 5;
const RAW_RATIO_TARGET: f64 = 0.8;
const MAX_P99_MILLISECONDS: f64 = 20.0;

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let check = match &Vec::from_iter(std::env::args().skip(1))[..] {
        [] => false,
        [flag] if flag == "--check" => true,
        _ => bail!("usage: scripts/bench relay [--check]"),
    };
    let mut misses = Vec::new();
    println!("## relay\n\n| Keys | raw | consignor | ÷ raw |\n|---|--:|--:|--:|");
    for (name, keys) in [
        ("none", KeyDistribution::None),
        ("all different", KeyDistribution::Distinct),
        ("one", KeyDistribution::One),
    ] {
        let mut raw = Vec::new();
        let mut consignor = Vec::new();
        // Interleaves the implementations, so that a temporary slowdown of the machine affects both.
        for _ in 0..ROUND_COUNT {
            raw.push(throughput::measure(Implementation::Raw, keys).await?);
            consignor.push(throughput::measure(Implementation::Consignor, keys).await?);
        }
        let raw = get_percentile(&mut raw, 50);
        let consignor = get_percentile(&mut consignor, 50);
        println!("| {name} | {:.1}k | {:.1}k | {:.2} |", raw / 1e3, consignor / 1e3, consignor / raw);
        if consignor < raw * RAW_RATIO_TARGET {
            misses.push(format!(
                "keys {name}: {:.3}x the loop, and the target is {RAW_RATIO_TARGET}x",
                consignor / raw
            ));
        }
    }
    let mut latencies = latency::measure().await?;
    let p50 = get_percentile(&mut latencies, 50);
    let p99 = get_percentile(&mut latencies, 99);
    println!(
        "\nMedian messages a second. From commit to handler when idle: p50 {p50:.2} ms, p99 {p99:.2} ms."
    );
    if p99 >= MAX_P99_MILLISECONDS {
        misses.push(format!("a p99 of {p99:.2} ms, and the limit is {MAX_P99_MILLISECONDS} ms"));
    }
    if check {
        misses.iter().for_each(|miss| println!("- {miss}"));
        println!("misses: {}", misses.len());
    }
    Ok(if check && !misses.is_empty() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn get_percentile(samples: &mut [f64], percent: usize) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() - 1) * percent / 100]
}
