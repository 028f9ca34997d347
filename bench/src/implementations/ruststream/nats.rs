//! RustStream on NATS, where it has no transactions. The tuned programs use workers.

use ruststream_nats::prelude::*;

use super::programs::{define_handlers, publish_individually};
use crate::benchmark_run::BenchmarkRun;
use crate::implementations::raw;
use crate::matrix::{Implementation, Workload};
use crate::messages::Order;
use crate::meter::METER;
use crate::names::{ORDERS, get_group_name};
use crate::servers;

define_handlers!(JetStreamSubject::new(ORDERS, ORDERS).durable(get_group_name()).max_ack_pending(20_000));

pub async fn run(benchmark: BenchmarkRun) -> anyhow::Result<()> {
    raw::nats::publish(benchmark).await?;
    let url = servers::nats::get_url()?;
    let publish = publish_individually!(benchmark, NatsBroker::new(&url), JetStreamPublish::default());
    tokio::try_join!(publish, run_app(benchmark, NatsBroker::new(&url))).map(drop)
}

async fn run_app(benchmark: BenchmarkRun, broker: NatsBroker) -> anyhow::Result<()> {
    if !benchmark.workload.consumes() {
        return Ok(());
    }
    let (consume_workers, drain_workers, reply_workers) =
        if benchmark.implementation == Implementation::RuststreamTuned {
            (nonzero!(64), nonzero!(4), nonzero!(256))
        } else {
            (nonzero!(1), nonzero!(1), nonzero!(1))
        };
    let app = RustStream::new(AppInfo::new("bench", "0")).with_broker(broker, |b| match benchmark.workload {
        Workload::Consume => _ = b.include(consume.workers(consume_workers)),
        Workload::Drain => _ = b.include(drain.batch(nonzero!(500)).workers(drain_workers)),
        // The default policy does not wait for the stream's ack.
        _ => {
            _ = b
                .include(reply_to_orders.batch(nonzero!(64)).workers(reply_workers))
                .out_reply(JetStreamPublish::default())
        }
    });
    let running = app.start().await?;
    METER.wait_until_stopped().await;
    // A graceful shutdown is not needed, because the server has received every ack.
    drop(running);
    Ok(())
}
