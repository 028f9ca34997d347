//! Measures the latency from just before a COMMIT to the handler, on an otherwise idle system.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use consignor::prelude::*;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::fixture::{Fixture, Order};

const SAMPLE_COUNT: u64 = 600;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(10);

#[subscriber(Order)]
async fn record_arrival(order: &Order, State(arrivals): State<mpsc::UnboundedSender<(u64, Instant)>>) {
    _ = arrivals.send((order.id, Instant::now()));
}

/// Returns each message's latency, in milliseconds.
pub async fn measure() -> Result<Vec<f64>> {
    let Fixture { pool, outbox, broker, .. } = Fixture::create_empty().await?;
    let (sender, mut arrivals) = mpsc::unbounded_channel::<(u64, Instant)>();
    let relay = outbox.relay(&broker);
    let app = Consignor::new(AppInfo::new("bench-relay", "0")).with_state(sender);
    let app = app.with_broker(broker, |b| b.include(record_arrival).build());
    let running = app.with_task(|stopping| relay.run_until(stopping)).start().await?;

    let mut latencies = Vec::new();
    for id in 0..=SAMPLE_COUNT {
        let mut tx = pool.begin().await?;
        outbox.within(&mut tx).message(&Order::create_sample(id)).key(id).publish().await?;
        let commit_time = Instant::now();
        tx.commit().await?;
        let (received_id, received_time) = timeout(Duration::from_secs(20), arrivals.recv())
            .await?
            .context("the app stopped before it received the order")?;
        ensure!(received_id == id, "received order {received_id}, expected order {id}");
        // The first sample is discarded, because it includes connecting.
        latencies.extend((id > 0).then(|| (received_time - commit_time).as_secs_f64() * 1e3));
        sleep(SAMPLE_INTERVAL).await;
    }
    running.shutdown().await?;
    Ok(latencies)
}
