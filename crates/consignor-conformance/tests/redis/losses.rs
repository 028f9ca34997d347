//! Warnings about entries that another client deletes before a group has acked them.

use std::time::Duration;

use consignor_conformance::LogRecorder;

use crate::server::{ServerKind, TestServer};
use crate::support::{
    DriverExt, GROUP, create_driver, create_driver_with_lease, create_driver_without_retention,
    generate_name, to_vec,
};

/// Returns the count in each warning about `stream`.
fn get_lost_counts(logs: &LogRecorder, stream: &str) -> Vec<Option<u64>> {
    let warnings = logs.find(&["WARN", stream, "were deleted before the group acked them"]);
    warnings.iter().map(|line| line.rsplit_once("count=")?.1.parse().ok()).collect()
}

/// Redis 6.2 does not count the entries that were added and read.
async fn has_entry_counters(server: &TestServer) -> bool {
    server.get_info_number("redis_version").await >= 7
}

pub(crate) async fn unread_entries_that_are_trimmed_are_counted_once(kind: ServerKind) {
    let server = kind.get_shared_server();
    let logs = LogRecorder::start_for_warnings();
    let driver = create_driver(&server.url);
    for is_owned in [true, false] {
        let stream = if is_owned { driver.declare_stream().await } else { generate_name("foreign") };
        server.add_numbers(&stream, 0..1000).await;
        driver.subscribe(&stream, GROUP).await.close().await;

        // First while the group is stopped, and then while it is running.
        server.execute(&["XTRIM", &stream, "MAXLEN", "800"]).await;
        let consumer = driver.subscribe(&stream, GROUP).await;
        assert_eq!(consumer.receive_and_ack(100).await, to_vec(200..300));
        server.execute(&["XTRIM", &stream, "MAXLEN", "400"]).await;
        assert_eq!(consumer.receive_and_ack(100).await, to_vec(600..700));
        // This trims only acked entries.
        server.execute(&["XTRIM", &stream, "MAXLEN", "300"]).await;
        assert_eq!(consumer.receive_and_ack(300).await, to_vec(700..1000));
        server.execute(&["XTRIM", &stream, "MAXLEN", "0"]).await;
        consumer.source().extend().await.unwrap();

        let expected = if has_entry_counters(&server).await { vec![Some(200), Some(300)] } else { vec![] };
        assert_eq!(get_lost_counts(&logs, &stream), expected, "is_owned: {is_owned}");
    }
}

pub(crate) async fn unread_entries_that_are_deleted_are_counted_once(kind: ServerKind) {
    let server = kind.get_shared_server();
    let logs = LogRecorder::start_for_warnings();
    let driver = create_driver(&server.url);
    let stream = driver.declare_stream().await;
    driver.publish(&stream, 0..100).await;
    let consumer = driver.subscribe(&stream, GROUP).await;
    consumer.receive_and_ack(10).await;

    let entries: Vec<(String, redis::Value)> = server.query(&["XRANGE", &stream, "-", "+"]).await;
    server.execute(&["XDEL", &stream, &entries[5].0, &entries[50].0, &entries[60].0, &entries[70].0]).await;
    consumer.receive_and_ack(87).await;
    consumer.source().extend().await.unwrap();
    let expected = if has_entry_counters(&server).await { vec![Some(3)] } else { vec![] };
    assert_eq!(get_lost_counts(&logs, &stream), expected);
}

pub(crate) async fn pending_entries_that_are_deleted_are_counted_once(kind: ServerKind) {
    let server = kind.get_shared_server();
    let logs = LogRecorder::start_for_warnings();
    let driver = create_driver_with_lease(&server.url, Duration::from_millis(100));
    for scenario in ["crash", "reset", "extend and reset"] {
        let stream = driver.declare_stream().await;
        driver.publish(&stream, 0..10).await;
        let mut consumer = driver.subscribe(&stream, GROUP).await;
        consumer.receive(10).await;
        server.execute(&["XTRIM", &stream, "MAXLEN", "3"]).await;
        if scenario == "extend and reset" {
            consumer.source().extend().await.unwrap();
        }
        match scenario {
            "crash" => consumer = driver.subscribe(&stream, GROUP).await,
            _ => consumer.try_reset().await.unwrap(),
        }
        assert_eq!(consumer.receive_and_ack(3).await, [7, 8, 9], "{scenario}");
        assert_eq!(get_lost_counts(&logs, &stream).into_iter().sum::<Option<u64>>(), Some(7), "{scenario}");
    }
}

pub(crate) async fn trimming_by_consignor_is_not_reported_as_a_loss(kind: ServerKind) {
    let server = kind.get_shared_server();
    let logs = LogRecorder::start_for_warnings();
    let driver = create_driver_without_retention(&server.url);
    let stream = driver.declare_stream().await;
    let replicas = [driver.subscribe(&stream, GROUP).await, driver.subscribe(&stream, GROUP).await];
    for round in 0..10 {
        driver.publish(&stream, 0..30).await;
        let (_, positions) = replicas[0].receive(10).await;
        replicas[1].receive_and_ack(20).await;
        replicas[0].ack(&positions).await.unwrap();
        replicas[round % 2].try_reset().await.unwrap();
    }
    assert_eq!(server.count_entries(&stream).await, 0);
    assert_eq!(logs.find(&["WARN", &stream]), [""; 0]);
}
