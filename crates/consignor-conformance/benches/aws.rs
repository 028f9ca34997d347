//! Throughput and requests per message on SNS and SQS, against the tests' mock with 20 ms of latency per request.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/aws/mock/mod.rs"]
mod mock;

use std::time::{Duration, Instant};

use consignor::prelude::*;
use consignor_conformance::{Order, Orders, create_orders};

use crate::mock::{Mock, start_app};

const MESSAGE_COUNT: u64 = 20_000;

#[subscriber(Orders)]
async fn ignore_order(_: &Order) {}

fn print_row(workload: &str, start: Instant, request_count: usize) {
    let messages = MESSAGE_COUNT as f64;
    let seconds = start.elapsed().as_secs_f64();
    println!("| {workload} | {:.0} | {:.2} |", messages / seconds, request_count as f64 / messages);
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let mock = Mock::start().await;
    let orders = create_orders(0..MESSAGE_COUNT);
    mock.lock_state().delay = Some(Duration::from_millis(20));
    let publisher = mock.broker().publisher();
    println!("| Workload | Messages per second | Requests per message |\n|---|--:|--:|");

    let start = Instant::now();
    for batch in orders.chunks(1000) {
        publisher.publish_batch::<Orders>(batch).await?;
    }
    print_row("publish", start, mock.count_requests("PublishBatch"));

    let running = start_app(mock.broker(), (), |b| b.include(ignore_order).build()).await;
    let start = Instant::now();
    mock.wait_until_drained("nokey-orders").await;
    let actions = ["ReceiveMessage", "DeleteMessageBatch", "ChangeMessageVisibilityBatch"];
    print_row("consume", start, actions.iter().map(|action| mock.count_requests(action)).sum());
    running.shutdown().await
}
