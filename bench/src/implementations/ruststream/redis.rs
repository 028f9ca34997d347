//! RustStream on Redis. The tuned programs use its opt-in pipeline.

use ruststream_fred::stream::prelude::*;

use super::programs::{
    build_default_app, commit_individually, define_book_handler, define_handlers, publish_individually,
};
use crate::benchmark_run::BenchmarkRun;
use crate::implementations::raw;
use crate::load::PUBLISHER_TASK_COUNT;
use crate::matrix::{Implementation, Workload};
use crate::messages::Order;
use crate::meter::METER;
use crate::names::{CREDITS, DEBITS, ORDERS, get_group_name};
use crate::servers;

const PAYLOAD_FIELD: &str = "_payload";

define_handlers!(RedisStream::new(ORDERS).group(get_group_name()));
define_book_handler!(RedisStream::new(ORDERS).group(get_group_name()));

/// The handler queues Redis commands, which are sent in one MULTI with the ack.
#[subscriber(RedisStream::new(ORDERS).group(get_group_name()))]
async fn book_in_pipeline(order: &Order, Ctx(pipeline): Ctx<keys::Pipeline>) -> HandlerOutcome {
    METER.record_handled(1);
    for stream in [DEBITS, CREDITS] {
        let fields = (PAYLOAD_FIELD, serde_json::to_string(&order.to_entry()).expect("entries encode"));
        pipeline.xadd(stream, false, None::<()>, "*", fields).await.expect("the command is queued");
    }
    HandlerOutcome::ack()
}

pub async fn run(benchmark: BenchmarkRun) -> anyhow::Result<()> {
    raw::redis::publish(benchmark, PAYLOAD_FIELD).await?;
    let url = servers::redis::get_url()?;
    if benchmark.workload == Workload::Commit {
        return commit_individually!(benchmark, RedisBroker::standalone(&url), PUBLISHER_TASK_COUNT, |_| {
            TransactionalPublish
        })
        .await;
    }
    let publish = publish_individually!(benchmark, RedisBroker::standalone(&url), Publish);
    tokio::try_join!(publish, run_app(benchmark, RedisBroker::standalone(&url))).map(drop)
}

async fn run_app(benchmark: BenchmarkRun, broker: RedisBroker) -> anyhow::Result<()> {
    if !benchmark.workload.consumes() {
        return Ok(());
    }
    let running = if benchmark.implementation == Implementation::RuststreamTuned {
        let app =
            RustStream::new(AppInfo::new("bench", "0")).with_broker(broker, |b| match benchmark.workload {
                Workload::Consume => _ = b.include(consume.pipeline()),
                Workload::Drain => _ = b.include(drain.pipeline().batch(nonzero!(500))),
                // Plain replies cost a round trip each, so the transaction is faster for `reply` too.
                Workload::Reply | Workload::Confirm => {
                    let batch_handler = reply_to_orders.pipeline().batch(nonzero!(64));
                    b.include(batch_handler).out_reply(TransactionalPublish).transactional();
                }
                _ => _ = b.include(book_in_pipeline.pipeline().atomic()),
            });
        app.start().await?
    } else {
        build_default_app!(broker, benchmark.workload, TransactionalPublish).start().await?
    };
    METER.wait_until_stopped().await;
    // A graceful shutdown is not needed, because the server has received every ack.
    drop(running);
    Ok(())
}
