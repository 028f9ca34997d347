//! A backlog of small entries that are followed by large ones.

use consignor::redis::prelude::*;
use consignor_conformance::TransportDriver;
use consignor_conformance::driver::{create_padded_batch, parse_number};
use consignor_transport::{FetchLimit, View};

use crate::server::ServerKind;
use crate::support::{DriverExt, GROUP, create_driver, create_driver_without_retention, to_vec};

const SMALL_COUNT: u64 = 3000;
const LARGE_BYTES: usize = 1_000_000;
/// The fetch limit of 1 MiB, plus one reply of 4 MiB.
const MAX_FETCH_BYTES: usize = (1 + 4) << 20;

async fn publish_backlog(driver: &TransportDriver, stream: &str, large_count: u64) {
    driver.publish(stream, 0..SMALL_COUNT).await;
    for start in (SMALL_COUNT..SMALL_COUNT + large_count).step_by(4) {
        driver.send(create_padded_batch(&[stream], start..start + 4, |_| LARGE_BYTES)).await;
    }
}

pub(crate) async fn fetches_stay_small_when_entries_become_large(kind: ServerKind) {
    let server = kind.start_server().await;
    let driver = create_driver_without_retention(&server.url);
    for (is_keyed, large_count) in [(false, 500), (true, 40)] {
        let stream =
            if is_keyed { driver.declare_keyed_stream().await } else { driver.declare_stream().await };
        publish_backlog(&driver, &stream, large_count).await;
        let consumer = driver.subscribe(&stream, GROUP).await;
        let mut numbers = Vec::new();
        // The first entry stays pending, and must not be delivered again.
        let mut first_position = None;
        while (numbers.len() as u64) < SMALL_COUNT + large_count {
            let deliveries = consumer.try_fetch(FetchLimit::new(2048, 1 << 20)).await.unwrap();
            assert!(deliveries.records().size() <= MAX_FETCH_BYTES, "{} bytes", deliveries.records().size());
            numbers.extend(
                (0..deliveries.len())
                    .map(|index| parse_number(deliveries.records().get(index).payload.unwrap())),
            );
            let mut positions = Vec::from_iter((0..deliveries.len()).map(|index| deliveries.position(index)));
            positions.retain(|position| first_position.get_or_insert(*position) != position);
            consumer.ack(&positions).await.unwrap();
        }
        assert_eq!(numbers, to_vec(0..SMALL_COUNT + large_count));
        assert_eq!(server.count_pending(&stream, GROUP).await, 1);
        server.execute(&["DEL", &stream]).await;
    }
}

pub(crate) async fn cursor_pages_stay_small_when_entries_become_large(kind: ServerKind) {
    let server = kind.start_server().await;
    let driver = create_driver(&server.url);
    let stream = driver.declare_stream().await;
    publish_backlog(&driver, &stream, 40).await;
    for view in [View::Stored, View::All] {
        let mut reader = RedisBroker::new(&server.url).operator().read(&stream, view).await.unwrap();
        let mut numbers = Vec::new();
        while (numbers.len() as u64) < SMALL_COUNT + 40 {
            let page = reader.next().await.unwrap().unwrap();
            let payloads = Vec::from_iter(page.iter().map(|message| message.payload().unwrap()));
            assert!(payloads.iter().map(|payload| payload.len()).sum::<usize>() <= MAX_FETCH_BYTES);
            numbers.extend(payloads.into_iter().map(parse_number));
        }
        assert_eq!(numbers, to_vec(0..SMALL_COUNT + 40));
        reader.close().await.unwrap();
    }
}

pub(crate) async fn an_entry_larger_than_the_reply_limit_is_received(kind: ServerKind) {
    let server = kind.start_server().await;
    let driver = create_driver(&server.url);
    for stream in [driver.declare_stream().await, driver.declare_keyed_stream().await] {
        let consumer = driver.subscribe(&stream, GROUP).await;
        driver.publish(&stream, 0..10).await;
        consumer.receive_and_ack(10).await;
        driver.send(create_padded_batch(&[&stream], [10], |_| 6 << 20)).await;
        driver.publish(&stream, [11]).await;
        assert_eq!(consumer.receive_and_ack(2).await, [10, 11]);
    }
}
