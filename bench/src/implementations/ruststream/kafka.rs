//! RustStream on Kafka.

use ruststream_rdkafka::prelude::*;

use super::kafka_exactly_once;
use super::programs::{
    build_default_app, commit_individually, define_book_handler, define_handlers, publish_individually,
};
use crate::benchmark_run::BenchmarkRun;
use crate::implementations::raw;
use crate::matrix::{Implementation, Workload};
use crate::messages::Order;
use crate::meter::METER;
use crate::names::{ORDERS, get_group_name};
use crate::servers;

define_handlers!(KafkaTopic::new(ORDERS).start(StartOffset::Earliest).commit(Commit::Tracked));
define_book_handler!(KafkaTopic::new(ORDERS).start(StartOffset::Earliest).commit(Commit::Tracked));

/// Limited, because each producer has its own threads and connections.
const TRANSACTIONAL_PRODUCER_COUNT: usize = 32;

/// Shorter than librdkafka's defaults: 5 ms, 100 ms and 1 s.
const TUNED_DELAYS: [(&str, &str); 3] =
    [("linger.ms", "1"), ("retry.backoff.ms", "5"), ("fetch.queue.backoff.ms", "5")];

pub async fn run(benchmark: BenchmarkRun) -> anyhow::Result<()> {
    raw::kafka::publish(benchmark).await?;
    if benchmark.workload == Workload::Commit {
        let policy = |index| Publish::default().transactional_id(format!("{}-{index}", get_group_name()));
        return commit_individually!(
            benchmark,
            create_broker(benchmark)?,
            TRANSACTIONAL_PRODUCER_COUNT,
            policy
        )
        .await;
    }
    let publish = publish_individually!(benchmark, create_broker(benchmark)?, Publish::default());
    tokio::try_join!(publish, run_app(benchmark, create_broker(benchmark)?)).map(drop)
}

fn create_broker(benchmark: BenchmarkRun) -> anyhow::Result<KafkaBroker> {
    let broker = KafkaBroker::new([servers::kafka::get_address()?]).default_group(get_group_name());
    let settings =
        if benchmark.implementation == Implementation::RuststreamTuned { &TUNED_DELAYS[..] } else { &[] };
    Ok(settings.iter().fold(broker, |broker, &(key, value)| broker.config(key, value)))
}

async fn run_app(benchmark: BenchmarkRun, broker: KafkaBroker) -> anyhow::Result<()> {
    let is_tuned = benchmark.implementation == Implementation::RuststreamTuned;
    let running = match benchmark.workload {
        Workload::Publish => return Ok(()),
        Workload::Confirm | Workload::Book if is_tuned => {
            return kafka_exactly_once::run(broker, benchmark.workload).await;
        }
        // Each reply is confirmed before the next is sent, so replies are concurrent only across workers.
        Workload::Reply if is_tuned => {
            let app = RustStream::new(AppInfo::new("bench", "0")).with_broker(broker, |b| {
                b.include(reply_to_orders.batch(nonzero!(64)).workers(nonzero!(1024)));
            });
            app.start().await?
        }
        workload => {
            build_default_app!(broker, workload, Publish::default().transactional_id(get_group_name()))
                .start()
                .await?
        }
    };
    // Offsets are committed every 5 s, and on shutdown.
    METER.wait_until_all_handled().await;
    Ok(running.shutdown().await?)
}
