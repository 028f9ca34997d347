//! A server at its `maxmemory`.

use consignor::redis::prelude::*;
use consignor_conformance::driver::{create_numbered_batch, create_padded_batch};
use consignor_conformance::{Blobs, Order, Orders, create_orders, wait_until};
use consignor_transport::Fate;
use serde::Serialize;

use crate::server::{ServerKind, TestServer, connect};
use crate::support::{DriverExt, FETCH_LIMIT, GROUP, create_driver, to_vec};

const MAXMEMORY: &str = "maxmemory 16mb";
const PAYLOAD_BYTES: usize = 10_000;

/// Leaves 9 MB of acked entries in a new stream that has no running subscriber.
async fn retain_acked_entries(server: &TestServer, url: &str) -> String {
    let driver = create_driver(url);
    let stream = driver.declare_stream().await;
    let consumer = driver.subscribe(&stream, GROUP).await;
    for start in (0..900).step_by(20) {
        driver.send(create_padded_batch(&[&stream], start..start + 20, |_| PAYLOAD_BYTES)).await;
        consumer.receive_and_ack(20).await;
    }
    driver.publish(&stream, [900]).await;
    consumer.close().await;
    assert_eq!(server.count_entries(&stream).await, 901);
    stream
}

pub(crate) async fn acked_entries_of_other_topics_never_cause_a_rejection(kind: ServerKind) {
    for write_kind in ["publish", "batch", "commit", "publish in another database"] {
        let server = kind.start_with_config(MAXMEMORY).await;
        let retaining_stream = retain_acked_entries(&server, &server.url).await;
        let url =
            if write_kind.ends_with("database") { format!("{}/1", server.url) } else { server.url.clone() };
        let publisher = RedisBroker::new(&url).publisher();
        let blobs = vec![Some(vec![0; PAYLOAD_BYTES]); 900];
        match write_kind {
            "batch" => publisher.batch::<Blobs>(&blobs).each(|_, m| m.key("key")).publish().await.unwrap(),
            "commit" => {
                for chunk in blobs.chunks(10) {
                    let transaction = publisher.begin().await.unwrap();
                    for blob in chunk {
                        transaction.message_for::<Blobs>(blob).publish().await.unwrap();
                    }
                    transaction.commit().await.unwrap();
                }
            }
            _ => {
                for blob in &blobs {
                    publisher.message_for::<Blobs>(blob).publish().await.unwrap();
                }
            }
        }
        let stored_count: usize =
            redis::cmd("XLEN").arg("blobs").query_async(&mut connect(&url).await.unwrap()).await.unwrap();
        assert_eq!(
            (stored_count, server.read_numbers(&retaining_stream).await),
            (900, vec![900]),
            "{write_kind}"
        );
    }
}

pub(crate) async fn a_subscriber_frees_memory_for_other_clients(kind: ServerKind) {
    let server = kind.start_with_config(MAXMEMORY).await;
    let retaining_stream = retain_acked_entries(&server, &server.url).await;
    let consumer = create_driver(&server.url).subscribe("idle", GROUP).await;
    server.set_maxmemory(server.get_info_number("used_memory").await * 11 / 10).await;
    wait_until("the acked entries are evicted", async || {
        consumer.try_fetch(FETCH_LIMIT).await.unwrap().is_empty()
            && server.count_entries(&retaining_stream).await == 1
    })
    .await;
}

#[derive(Serialize, Topic)]
#[topic("forwarded")]
struct Forwarded {
    id: u64,
    note: String,
}

impl Forwarded {
    fn from_order(order: &Order) -> Self {
        Self { id: order.id, note: order.note.clone() }
    }
}

#[derive(OutSlot)]
#[publishes(Forwarded)]
struct Output;

#[subscriber(Orders, reply)]
async fn forward_as_reply(order: &Order) -> Forwarded {
    Forwarded::from_order(order)
}

#[subscriber(Orders)]
async fn forward_through_slot(order: &Order, Out(output): Out<impl Publishes, Output>) -> Result<(), Error> {
    match order.id % 2 {
        0 => output.message(&Forwarded::from_order(order)).publish().await,
        _ => output.publish_batch::<Forwarded>(&[Forwarded::from_order(order)]).await,
    }
}

#[subscriber(Orders)]
async fn forward_in_transaction(
    order: &Order,
    Out(output): Out<impl TransactionalPublisher, Output>,
) -> Result<(), Error> {
    let transaction = output.begin().await?;
    transaction.message(&Forwarded::from_order(order)).publish().await?;
    transaction.commit().await
}

#[subscriber(Orders)]
async fn reject_order(_: &Order) -> HandlerOutcome {
    HandlerOutcome::reject("invalid")
}

pub(crate) async fn a_forwarding_handler_moves_the_backlog_that_has_filled_the_server(kind: ServerKind) {
    for output_kind in ["reply", "transactional", "exactly once", "slot", "transaction", "dead letter"] {
        let server = kind.start_server().await;
        let idle_bytes = server.get_info_number("used_memory").await;
        server.set_maxmemory(idle_bytes + 3_000_000).await;
        let broker = RedisBroker::new(&server.url);
        let mut backlog = create_orders(0..3000);
        backlog.iter_mut().for_each(|order| order.note = "x".repeat(1000));
        broker.publisher().publish_batch::<Orders>(&backlog).await.unwrap_err();
        let input_count = server.count_entries("nokey-orders").await;
        assert!(input_count > 1000, "{input_count}");
        // The server stays full when the publisher's buffers are freed.
        server.set_maxmemory(idle_bytes + 1_000_000).await;

        let app =
            Consignor::new(AppInfo::new(GROUP, "0")).with_broker(broker.clone(), |b| match output_kind {
                "reply" => b.include(forward_as_reply).build(),
                "transactional" => {
                    b.include(forward_as_reply).out_reply(TransactionalPublish).transactional().build()
                }
                "exactly once" => {
                    b.include(forward_as_reply).out_reply(TransactionalPublish).exactly_once().build()
                }
                "slot" => b.include(forward_through_slot.workers(nonzero!(32))).out(Output, Publish).build(),
                "transaction" => b
                    .include(forward_in_transaction.workers(nonzero!(32)))
                    .out(Output, TransactionalPublish)
                    .build(),
                _ => b.include(reject_order).build(),
            });
        let running = app.start().await.unwrap();
        let publish_result = broker.publisher().publish_batch::<Order>(&create_orders(0..2)).await;
        assert!(publish_result.is_err_and(|error| error.is_retryable()), "{output_kind}");
        server.wait_until_drained("nokey-orders", GROUP).await;
        running.shutdown().await.unwrap();

        let output =
            if output_kind == "dead letter" { "nokey-orders.dead-letters.group" } else { "forwarded" };
        assert_eq!(
            (server.count_entries(output).await, server.count_entries("orders").await),
            (input_count, 0),
            "{output_kind}"
        );
        assert_eq!(server.count_entries("nokey-orders").await, 0, "{output_kind}");
    }
}

pub(crate) async fn handler_output_exceeds_maxmemory_by_a_bounded_reserve(kind: ServerKind) {
    let server = kind.start_with_config(MAXMEMORY).await;
    let driver = create_driver(&server.url);
    let input = driver.declare_stream().await;
    let output = driver.declare_stream().await;
    driver.publish(&input, 0..200).await;
    let consumer = driver.subscribe(&input, GROUP).await;
    let (_, positions) = consumer.receive(200).await;

    let mut committed_count = 0;
    let error = loop {
        let large_output = create_padded_batch(&[&output], [committed_count as u64], |_| 1_000_000);
        match consumer.commit(large_output, &positions[committed_count..=committed_count]).await {
            Ok(()) => committed_count += 1,
            Err(error) => break error,
        }
    };
    assert!(matches!(error, Error::Refused(_)) && error.is_retryable() && !error.is_in_doubt(), "{error:?}");
    assert!((60..=84).contains(&committed_count), "{committed_count}");
    assert_eq!(server.read_numbers(&input).await, to_vec(committed_count as u64..200));
    assert!(matches!(driver.send(create_numbered_batch(&[&output], [0])).await[..], [Fate::Refused(_)]));
}
