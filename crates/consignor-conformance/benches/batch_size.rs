//! Compares the median time to publish one batch of 1,000,000 records with that of 100,000.

use std::time::Instant;

use consignor::memory::prelude::*;
use consignor_conformance::{Orders, create_orders};

const ROUND_COUNT: usize = 3;

async fn compare_batch_sizes<B: Broker>(name: &str, create_broker: impl Fn() -> B) -> Result<(), Error> {
    let orders = create_orders(0..1_000_000);
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUND_COUNT {
        for (size, times) in [100_000, 1_000_000].into_iter().zip(&mut times) {
            let prefix = fastrand::u32(..);
            let publisher =
                create_broker().rename(move |topic| format!("bench-{prefix}-{topic}")).publisher();
            publisher.publish::<Orders>(&orders[0]).await?;
            let start = Instant::now();
            publisher.publish_batch::<Orders>(&orders[..size]).await?;
            times.push(start.elapsed());
        }
    }
    let [small, large] = times.map(|mut times| *times.select_nth_unstable(ROUND_COUNT / 2).1);
    println!("| {name} | {small:.0?} | {large:.0?} | {:.1} |", large.div_duration_f64(small));
    Ok(())
}

fn get_url(broker: &str) -> String {
    std::env::var(format!("CONSIGNOR_{broker}_URL"))
        .expect("the broker's URL is not set; run this benchmark with scripts/bench")
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    println!("| Broker | 100,000 | 1,000,000 | Ratio |\n|---|--:|--:|--:|");
    compare_batch_sizes("memory", MemoryBroker::new).await?;
    compare_batch_sizes("redis", || consignor::redis::RedisBroker::new(get_url("REDIS"))).await?;
    compare_batch_sizes("nats", || consignor::nats::NatsBroker::new(get_url("NATS"))).await?;
    compare_batch_sizes("rabbitmq", || {
        consignor::rabbitmq::RabbitMqBroker::new(get_url("RABBITMQ")).classic_queues()
    })
    .await?;
    compare_batch_sizes("kafka", || consignor::kafka::KafkaBroker::new(get_url("KAFKA"))).await
}
