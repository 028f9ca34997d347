//! RustStream on RabbitMQ. The tuned programs use workers.

use ruststream_lapin::prelude::*;

use super::programs::{
    build_default_app, commit_individually, define_book_handler, define_handlers, publish_individually,
};
use crate::benchmark_run::BenchmarkRun;
use crate::implementations::raw;
use crate::load::PUBLISHER_TASK_COUNT;
use crate::matrix::{Implementation, Workload};
use crate::messages::Order;
use crate::meter::METER;
use crate::names::ORDERS;
use crate::servers;

define_handlers!(RabbitQueue::new(ORDERS));
define_book_handler!(RabbitQueue::new(ORDERS));

pub async fn run(benchmark: BenchmarkRun) -> anyhow::Result<()> {
    raw::rabbitmq::publish(benchmark).await?;
    let url = servers::rabbitmq::get_url()?;
    if benchmark.workload == Workload::Commit {
        return commit_individually!(benchmark, LapinBroker::new(&url), PUBLISHER_TASK_COUNT, |_| {
            ServerTxPublish::default()
        })
        .await;
    }
    let publish = publish_individually!(benchmark, LapinBroker::new(&url), ConfirmsPublish::default());
    tokio::try_join!(publish, run_app(benchmark, LapinBroker::new(&url))).map(drop)
}

async fn run_app(benchmark: BenchmarkRun, broker: LapinBroker) -> anyhow::Result<()> {
    if !benchmark.workload.consumes() {
        return Ok(());
    }
    let is_tuned = benchmark.implementation == Implementation::RuststreamTuned;
    let running = if is_tuned || benchmark.workload == Workload::Reply {
        let prefetch = if benchmark.workload == Workload::Reply { nonzero!(8192) } else { nonzero!(2000) };
        let batch_handler = reply_to_orders.batch(nonzero!(64));
        let confirms = ConfirmsPublish::default();
        let app = RustStream::new(AppInfo::new("bench", "0"));
        let app = app.with_broker(broker.prefetch(prefetch), |b| match benchmark.workload {
            Workload::Consume => _ = b.include(consume.workers(nonzero!(64))),
            Workload::Drain => _ = b.include(drain.batch(nonzero!(500)).workers(nonzero!(4))),
            _ if is_tuned => _ = b.include(batch_handler.workers(nonzero!(128))).out_reply(confirms),
            // With this policy, `transactional()` uses no broker transaction, and awaits a batch's confirms together.
            _ => _ = b.include(batch_handler).out_reply(confirms).transactional(),
        });
        app.start().await?
    } else {
        build_default_app!(broker.prefetch(nonzero!(1000)), benchmark.workload, ServerTxPublish::default())
            .start()
            .await?
    };
    METER.wait_until_stopped().await;
    Ok(running.shutdown().await?)
}
