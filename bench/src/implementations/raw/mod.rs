//! The brokers' client libraries, with manual pipelining and group commit: a practical upper bound.
//!
//! They set an id on each record, but track no per-record results and never retry. `drain` uses the same program as
//! `consume`.

pub mod kafka;
mod memory;
pub mod nats;
pub mod rabbitmq;
mod records;
pub mod redis;

use anyhow::Result;

use crate::benchmark_run::BenchmarkRun;
use crate::matrix::Broker;

pub async fn run(benchmark: BenchmarkRun) -> Result<()> {
    match benchmark.broker {
        Broker::Memory => memory::run(benchmark).await,
        Broker::Redis => redis::run(benchmark).await,
        Broker::Nats => nats::run(benchmark).await,
        Broker::Rabbitmq => rabbitmq::run(benchmark).await,
        Broker::Kafka => kafka::run(benchmark).await,
    }
}
