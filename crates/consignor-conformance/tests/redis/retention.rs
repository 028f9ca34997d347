//! Which acked entries are trimmed, and when.

use std::time::{Duration, SystemTime};

use consignor::redis::prelude::*;
use consignor_conformance::driver::{create_padded_batch, parse_number};
use consignor_conformance::{LogRecorder, Recorder, TransportDriver, wait_until};

use crate::platform::ACL_COMMANDS;
use crate::server::{ServerKind, TestServer};
use crate::support::{
    DriverExt, FETCH_LIMIT, GROUP, create_driver, create_driver_without_retention, generate_name, to_vec,
};

#[subscriber("numbers")]
async fn record_number(message: &serde_json::Value, State(seen): State<Recorder>) {
    seen.push(parse_number(message.to_string().as_bytes()));
}

/// Starts an app that subscribes by name to `stream`.
pub(crate) async fn start_subscriber(
    broker: RedisBroker,
    stream: &str,
    group: &str,
    start: Start,
) -> (Running, Recorder) {
    let stream = stream.to_owned();
    let seen = Recorder::default();
    let broker = broker.rename(move |topic| topic.replace("numbers", &stream));
    let app = Consignor::new(AppInfo::new(group, "0")).with_state(seen.clone());
    let app = app.with_broker(broker, |b| b.include(record_number.start_at(start)).build());
    (app.start().await.unwrap(), seen)
}

/// Runs an app until it has acked everything, and returns the numbers that it has handled.
async fn drain_stream(server: &TestServer, broker: RedisBroker, stream: &str, group: &str) -> Vec<u64> {
    let (running, seen) = start_subscriber(broker, stream, group, Start::Oldest).await;
    server.wait_until_drained(stream, group).await;
    running.shutdown().await.unwrap();
    seen.to_sorted_vec()
}

pub(crate) async fn a_stream_that_another_client_created_is_never_trimmed(kind: ServerKind) {
    let server = kind.get_shared_server();
    let broker = RedisBroker::new(&server.url);
    for broker in [broker.clone(), broker.retain_acked(Duration::ZERO)] {
        let stream = generate_name("foreign");
        server.add_numbers(&stream, 0..100).await;
        assert_eq!(drain_stream(&server, broker, &stream, GROUP).await, Vec::from_iter(0..100));
        assert_eq!(server.read_numbers(&stream).await, to_vec(0..100));
    }
}

pub(crate) async fn a_stream_that_another_client_recreated_is_no_longer_trimmed(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver = create_driver_without_retention(&server.url);
    let stream = driver.declare_stream().await;
    let consumer = driver.subscribe(&stream, GROUP).await;
    driver.publish(&stream, 0..10).await;
    consumer.receive_and_ack(10).await;
    assert_eq!(server.count_entries(&stream).await, 0);

    server.execute(&["DEL", &stream]).await;
    server.add_numbers(&stream, 0..100).await;
    consumer.try_reset().await.unwrap();
    server.execute(&["DEL", &format!("consignor\x1fpause\x1f{stream}")]).await;
    assert_eq!(consumer.receive_and_ack(100).await, to_vec(0..100));
    consumer.close().await;
    assert_eq!(server.count_entries(&stream).await, 100);
}

pub(crate) async fn a_second_group_receives_the_entries_that_the_first_has_acked(kind: ServerKind) {
    let server = kind.get_shared_server();
    let logs = LogRecorder::start_for_warnings();
    let driver = create_driver(&server.url);
    let stream = driver.declare_stream().await;
    driver.publish(&stream, 0..1000).await;
    for group in ["first", "second"] {
        assert_eq!(
            drain_stream(&server, RedisBroker::new(&server.url), &stream, group).await,
            Vec::from_iter(0..1000)
        );
    }
    assert_eq!(logs.find(&["WARN", &stream]), [""; 0]);
}

pub(crate) async fn groups_that_are_created_together_all_receive_the_backlog(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver = create_driver_without_retention(&server.url);
    let stream = driver.declare_stream().await;
    driver.publish(&stream, 0..100).await;
    let specs = ["first", "second"].map(|group| driver.create_subscription_spec(&stream, group));
    driver.transport().create_groups(&specs).await.unwrap();
    for spec in &specs {
        assert_eq!(driver.subscribe_with(spec).await.receive_and_ack(100).await, to_vec(0..100));
    }

    let reserved = driver.create_subscription_spec(&stream, "consignor:owned");
    let error = driver.try_subscribe(&reserved).await.err().unwrap();
    assert!(error.to_string().contains("reserved"), "{error:?}");
}

pub(crate) async fn acked_entries_expire_on_an_idle_stream_and_unacked_ones_remain(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver =
        TransportDriver::new(&RedisBroker::new(&server.url).retain_acked(Duration::from_millis(500)));
    let stream = driver.declare_stream().await;
    driver.publish(&stream, 0..100).await;
    let consumer = driver.subscribe(&stream, GROUP).await;
    let (_, positions) = consumer.receive(100).await;
    consumer.ack(&[&positions[..60], &positions[61..]].concat()).await.unwrap();

    // The runtime calls only `extend` under backpressure, and `receive` otherwise.
    wait_until("acked entries are trimmed", async || {
        consumer.source().extend().await.is_ok() && server.count_entries(&stream).await < 100
    })
    .await;
    assert_eq!(server.read_numbers(&stream).await, to_vec(60..100));
    consumer.ack(&positions[60..61]).await.unwrap();
    wait_until("the stream is empty", async || {
        consumer.try_fetch(FETCH_LIMIT).await.unwrap().is_empty() && server.count_entries(&stream).await == 0
    })
    .await;
}

pub(crate) async fn the_byte_limit_counts_only_entries_that_every_group_has_acked(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver = TransportDriver::new(&RedisBroker::new(&server.url).retain_acked_bytes(100_000));
    let stream = driver.declare_stream().await;
    // With its id and 16 bytes of overhead, each entry counts as 1,000 bytes.
    driver.send(create_padded_batch(&[&stream], 0..1000, |number| 984 - number.to_string().len())).await;
    let fast = driver.subscribe(&stream, "fast").await;
    let slow = driver.subscribe(&stream, "slow").await;

    fast.receive_and_ack(1000).await;
    assert_eq!(server.count_entries(&stream).await, 1000);
    slow.receive_and_ack(400).await;
    assert_eq!(server.read_numbers(&stream).await, to_vec(300..1000));
    slow.receive_and_ack(600).await;
    assert_eq!(server.read_numbers(&stream).await, to_vec(900..1000));
}

pub(crate) async fn a_topic_retains_64_mib_by_default(kind: ServerKind) {
    let server = kind.start_server().await;
    let driver = create_driver(&server.url);
    let stream = driver.declare_stream().await;
    let consumer = driver.subscribe(&stream, GROUP).await;
    for start in (0..80).step_by(8) {
        driver.send(create_padded_batch(&[&stream], start..start + 8, |_| 1 << 20)).await;
        consumer.receive_and_ack(8).await;
    }
    assert_eq!(server.count_entries(&stream).await, 63);
}

pub(crate) async fn an_entry_stays_while_any_group_retains_it(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver = TransportDriver::new(&RedisBroker::new(&server.url).retain_acked(Duration::MAX));
    let stream = driver.declare_stream().await;
    let retaining = driver.subscribe(&stream, "retaining").await;
    let trimming = create_driver_without_retention(&server.url).subscribe(&stream, "trimming").await;
    driver.publish(&stream, 0..10).await;
    retaining.receive_and_ack(10).await;
    retaining.close().await;
    trimming.receive_and_ack(10).await;
    assert_eq!(server.count_entries(&stream).await, 10);
}

pub(crate) async fn a_stream_of_the_previous_release_is_trimmed_once_it_is_marked(kind: ServerKind) {
    let server = kind.get_shared_server();
    let logs = LogRecorder::start_for_warnings();
    let stream = generate_name("old");
    // The previous release left a stream with its groups and nothing else.
    server.execute(&["XGROUP", "CREATE", &stream, GROUP, "0", "MKSTREAM"]).await;
    server.add_numbers(&stream, 0..100).await;
    let broker = RedisBroker::new(&server.url).retain_acked(Duration::from_millis(100));
    let (running, seen) = start_subscriber(broker.clone(), &stream, GROUP, Start::Oldest).await;
    assert_eq!(seen.wait_for_sorted(100).await, Vec::from_iter(0..100));

    let warnings = logs.find(&["WARN", "no owner mark", &stream]);
    let command = warnings[0].split('`').nth(1).unwrap();
    assert_eq!(command, format!("XGROUP CREATE {stream} consignor:owned 18446744073709551615-0"));
    server.execute(&Vec::from_iter(command.split(' '))).await;
    wait_until("the stream is empty", async || server.count_entries(&stream).await == 0).await;
    running.shutdown().await.unwrap();

    let mut groups = broker.operator().groups().await.unwrap();
    groups.retain(|(topic, _)| *topic == stream);
    assert_eq!(groups, [(stream, GROUP.to_owned())]);
}

pub(crate) async fn a_group_that_starts_behind_trimmed_entries_logs_their_count(kind: ServerKind) {
    let server = kind.get_shared_server();
    let logs = LogRecorder::start_for_warnings();
    let driver = create_driver_without_retention(&server.url);
    let stream = driver.declare_stream().await;
    let one_hour_ago = SystemTime::now() - Duration::from_hours(1);
    driver.publish(&stream, 0..1000).await;
    driver.subscribe(&stream, "first").await.receive_and_ack(900).await;
    driver.subscribe_at(&stream, "newest", Start::Newest).await;
    assert_eq!(logs.find(&["WARN", &stream]), [""; 0]);

    for _ in 0..2 {
        driver.subscribe(&stream, "second").await;
    }
    assert_eq!(logs.find(&["WARN", &stream, "second", "starts without 900 earlier messages"]).len(), 1);
    driver.subscribe_at(&stream, "timed", Start::Time(one_hour_ago)).await;
    assert_eq!(logs.find(&["WARN", &stream, "timed", "starts without the earlier messages"]).len(), 1);
    assert_eq!(logs.find(&["WARN", &stream]).len(), 2);
}

pub(crate) async fn the_backlog_excludes_retained_entries_where_the_server_has_no_lag(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver = create_driver(&server.url);
    for unread_count in [100, 11_000] {
        let stream = driver.declare_stream().await;
        driver.publish(&stream, 0..500 + unread_count).await;
        let consumer = driver.subscribe(&stream, GROUP).await;
        consumer.receive_and_ack(500).await;
        consumer.source().extend().await.unwrap();
        let id: String = server.query(&["XADD", &stream, "*", "payload", "0"]).await;
        server.execute(&["XDEL", &stream, &id]).await;
        assert_eq!(consumer.source().backlog().await.unwrap(), Some(unread_count));
    }
}

pub(crate) async fn the_documented_acl_user_trims_and_evicts(kind: ServerKind) {
    let server = kind
        .start_with_config(&format!("user app on >hunter2 ~shop:* ~consignor* {ACL_COMMANDS} +xtrim"))
        .await;
    let administrator = create_driver(&server.url);
    let stream = "shop:numbers";
    for stream in [stream, "shop:other", "shop:numbers.dead-letters.group"] {
        administrator.declare(stream, false).await;
    }
    server.execute(&["XGROUP", "CREATE", stream, GROUP, "0"]).await;
    administrator.send(create_padded_batch(&[stream], 0..1000, |_| 10_000)).await;

    let broker = RedisBroker::new(&server.url).login("app", "hunter2").topology(Topology::Verify);
    let broker = broker.retain_acked_bytes(5_000_000);
    assert_eq!(drain_stream(&server, broker.clone(), stream, GROUP).await, Vec::from_iter(0..1000));
    assert!(
        (480..500).contains(&server.count_entries(stream).await),
        "{}",
        server.count_entries(stream).await
    );

    server.execute(&["CONFIG", "SET", "maxmemory", "5mb"]).await;
    TransportDriver::new(&broker).publish("shop:other", [0]).await;
    assert_eq!(server.count_entries(stream).await, 0);
    let denials: Vec<redis::Value> = server.query(&["ACL", "LOG"]).await;
    assert!(denials.iter().all(|denial| format!("{denial:?}").contains("client")), "{denials:?}");
}

pub(crate) async fn deleted_streams_are_removed_from_the_registry(kind: ServerKind) {
    let server = kind.start_server().await;
    let driver = create_driver(&server.url);
    driver.subscribe("kept", GROUP).await;
    for index in 0..20 {
        let stream = format!("temporary-{index}");
        driver.subscribe(&stream, GROUP).await;
        server.execute(&["DEL", &stream]).await;
    }
    let registry: String = server.query(&["GET", "consignor\x1fstreams"]).await;
    assert_eq!(registry, "kept\x1ftemporary-19\x1f");
}
