//! RustStream: its default programs, and the fastest known program for each broker.
//!
//! A RustStream scope ends only in `commit()`, and a slot has one scope at a time, so the default `book` program with
//! one worker is also used for both `book-wait` workloads. Its consumers ignore keys.

mod kafka;
mod kafka_exactly_once;
mod memory;
mod nats;
mod programs;
mod rabbitmq;
mod redis;

use anyhow::Result;

use crate::benchmark_run::BenchmarkRun;
use crate::matrix::Broker;

pub async fn run(benchmark: BenchmarkRun) -> Result<()> {
    match benchmark.broker {
        Broker::Memory if benchmark.variant.publishes_individually() => {
            memory::run_individually(benchmark).await
        }
        Broker::Memory => tokio::task::spawn_blocking(move || memory::run(benchmark)).await?,
        Broker::Redis => redis::run(benchmark).await,
        Broker::Nats => nats::run(benchmark).await,
        Broker::Rabbitmq => rabbitmq::run(benchmark).await,
        Broker::Kafka => kafka::run(benchmark).await,
    }
}
