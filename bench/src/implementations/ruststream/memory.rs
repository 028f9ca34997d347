//! RustStream on its memory broker.

use std::collections::HashMap;

use anyhow::Context as _;
use futures::{FutureExt, StreamExt};
use ruststream::Subscriber;
use ruststream::memory::MemorySubscriber;
use ruststream::memory::prelude::*;
use tokio::task::unconstrained;

use super::programs::{
    build_default_app, commit_individually, define_book_handler, define_handlers, publish_individually,
};
use crate::benchmark_run::BenchmarkRun;
use crate::load::PUBLISHER_TASK_COUNT;
use crate::matrix::Workload;
use crate::messages::Order;
use crate::meter::METER;
use crate::names::ORDERS;
use crate::verifier::{ResultVerifier, run_and_verify};

define_handlers!("bench-orders");
define_book_handler!("bench-orders");

/// This broker drops messages that have no subscriber, so the app starts first. The runtime has one thread, which the
/// publisher does not yield until the backlog is complete.
pub fn run(benchmark: BenchmarkRun) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let broker = MemoryBroker::new();
        let publisher = broker.publisher();
        let mut outputs = OutputSubscribers::new(benchmark, &broker);
        let running = start_app(broker, benchmark.workload).await?;
        unconstrained(benchmark.publish_orders(async |orders| {
            for order in orders {
                publisher.message(order).to(ORDERS).publish().await?;
            }
            Ok(())
        }))
        .await?;
        run_and_verify(benchmark, &mut outputs, async {
            METER.wait_until_stopped().await;
            Ok(running.shutdown().await?)
        })
        .await
    })
}

pub async fn run_individually(benchmark: BenchmarkRun) -> anyhow::Result<()> {
    let broker = MemoryBroker::new();
    let mut outputs = OutputSubscribers::new(benchmark, &broker);
    let _running = start_app(broker.clone(), benchmark.workload).await?;
    if benchmark.workload == Workload::Commit {
        run_and_verify(
            benchmark,
            &mut outputs,
            commit_individually!(benchmark, broker, PUBLISHER_TASK_COUNT, |_| TransactionalPublish),
        )
        .await
    } else {
        run_and_verify(benchmark, &mut outputs, publish_individually!(benchmark, broker, Publish)).await
    }
}

async fn start_app(broker: MemoryBroker, workload: Workload) -> anyhow::Result<RunningApp> {
    Ok(build_default_app!(broker, workload, TransactionalPublish).start().await?)
}

struct OutputSubscribers(HashMap<&'static str, MemorySubscriber>);

impl OutputSubscribers {
    fn new(benchmark: BenchmarkRun, broker: &MemoryBroker) -> Self {
        Self(
            benchmark
                .workload
                .get_output_topics()
                .iter()
                .map(|&topic| (topic, broker.subscribe(topic)))
                .collect(),
        )
    }
}

impl ResultVerifier for OutputSubscribers {
    /// The broker does not track acks, and a handler's output is complete without any other thread.
    async fn is_fully_acked(&mut self) -> anyhow::Result<bool> {
        Ok(true)
    }

    async fn count_records(&mut self, topic: &str) -> anyhow::Result<usize> {
        let subscriber = self
            .0
            .get_mut(topic)
            .with_context(|| format!("topic {topic} is not an output of the workload"))?;
        let mut messages = std::pin::pin!(subscriber.stream());
        let mut count = 0;
        while let Some(Some(message)) = unconstrained(messages.next()).now_or_never() {
            // Dropping the message without `into_raw` would redeliver it.
            drop(message?.into_raw());
            count += 1;
        }
        Ok(count)
    }
}
