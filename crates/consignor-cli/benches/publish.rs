//! Compares the throughput of `consignor publish` on a file with the library on the same orders, in batches of 1,000.

use std::io::{BufWriter, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use consignor::prelude::*;
use consignor_conformance::{Order, Orders};

const ROUNDS: usize = 3;

async fn compare_throughput<T: Topic<Message = Order>, B: Broker>(
    name: &str,
    create_broker: fn(String) -> B,
    count: u64,
) -> Result<()> {
    let url = std::env::var(format!("CONSIGNOR_{}_URL", name.to_uppercase()))?;
    let create_order =
        |id| Order { id, customer: format!("customer-{:06}", id % 50_000), note: "n".repeat(45) };
    let orders = Vec::from_iter((0..count).map(create_order));
    let mut file = BufWriter::new(tempfile::NamedTempFile::new()?);
    for order in &orders {
        serde_json::to_writer(&mut file, order)?;
        file.write_all(b"\n")?;
    }
    file.flush()?;

    let mut rates = [Vec::new(), Vec::new()];
    for round in 0..2 * ROUNDS {
        let topic = format!("bench-{}", fastrand::u32(..));
        let mut command = Command::new(env!("CARGO_BIN_EXE_consignor"));
        command.args(["publish", "--broker", &url, &topic]).arg(file.get_ref().path()).stdout(Stdio::null());
        command.args(T::KEY.map(|_| "--key=customer"));
        let publisher = create_broker(url.clone()).rename(move |_| topic.clone()).publisher();
        publisher.publish::<T>(&orders[0]).await?;

        let start = Instant::now();
        if round % 2 == 0 {
            for batch in orders.chunks(1000) {
                publisher.publish_batch::<T>(batch).await?;
            }
        } else {
            ensure!(command.status()?.success(), "`consignor publish` failed");
        }
        rates[round % 2].push(count as f64 / start.elapsed().as_secs_f64() / 1e3);
    }
    let [library, command] =
        rates.map(|mut rates| *rates.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
    let keys = T::KEY.map_or("none", |_| "50,000");
    println!("| {name} | {keys} | {library:.0}k | {command:.0}k | {:.2} |", command / library);
    Ok(())
}

async fn benchmark_broker<B: Broker>(name: &str, create_broker: fn(String) -> B, count: u64) -> Result<()> {
    compare_throughput::<Orders, B>(name, create_broker, count).await?;
    compare_throughput::<Order, B>(name, create_broker, count).await
}

#[tokio::main]
async fn main() -> Result<()> {
    println!("| Broker | Keys | Library | Command | Ratio |\n|---|---|--:|--:|--:|");
    benchmark_broker("redis", consignor::redis::RedisBroker::new, 500_000).await?;
    benchmark_broker("nats", consignor::nats::NatsBroker::new, 200_000).await?;
    benchmark_broker("rabbitmq", consignor::rabbitmq::RabbitMqBroker::new, 50_000).await?;
    benchmark_broker("kafka", consignor::kafka::KafkaBroker::new, 1_000_000).await
}
