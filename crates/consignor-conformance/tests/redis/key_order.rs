//! Tentative consumers, which compete for entries until their topic turns out to have keys.

use std::collections::HashMap;
use std::time::Duration;

use consignor::redis::prelude::*;
use consignor_conformance::{LogRecorder, Order, Orders, Recorder, create_orders};
use consignor_transport::ConsumerMode;

use crate::server::{ServerKind, connect};
use crate::support::{
    DriverExt, FETCH_LIMIT, GROUP, LONG_LEASE, create_driver_with_lease, generate_name, get_mode, to_vec,
};

#[subscriber("orders")]
async fn record_order(order: &Order, State(seen): State<Recorder>) {
    if order.id.is_multiple_of(16) {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    seen.push(order.id);
}

pub(crate) async fn replicas_that_start_before_the_first_keyed_publish_keep_key_order(kind: ServerKind) {
    let server = kind.get_shared_server();
    for publisher_kind in ["keyed topic", "key on an unkeyed topic", "other client"] {
        let stream = generate_name("orders");
        let seen = Recorder::default();
        let create_broker = || {
            let stream = stream.clone();
            RedisBroker::new(&server.url)
                .rename(move |topic| topic.replace("nokey-", "").replace("orders", &stream))
        };
        let mut replicas = Vec::new();
        for _ in 0..2 {
            let app = Consignor::new(AppInfo::new(GROUP, "0")).with_state(seen.clone());
            replicas.push(
                app.with_broker(create_broker(), |b| b.include(record_order).build()).start().await.unwrap(),
            );
        }

        let publisher = create_broker().publisher();
        let mut connection = connect(&server.url).await.unwrap();
        for chunk in create_orders(0..2000).chunks(20) {
            match publisher_kind {
                "keyed topic" => publisher.publish_batch::<Order>(chunk).await.unwrap(),
                "key on an unkeyed topic" => {
                    let batch = publisher.batch::<Orders>(chunk).each(|order, m| m.key(&order.customer));
                    batch.publish().await.unwrap();
                }
                _ => {
                    let mut commands = redis::pipe();
                    for order in chunk {
                        let payload = serde_json::to_string(order).unwrap();
                        commands.cmd("XADD").arg(&[
                            &stream,
                            "*",
                            "payload",
                            &payload,
                            "x-message-key",
                            &order.customer,
                        ]);
                    }
                    commands.exec_async(&mut connection).await.unwrap();
                }
            }
        }
        server.wait_until_drained(&stream, GROUP).await;
        for replica in replicas {
            replica.shutdown().await.unwrap();
        }

        let ids = seen.wait_for_count(2000).await;
        let mut last_ids = HashMap::new();
        let is_out_of_order =
            |id: &&u64| last_ids.insert(**id % 5, **id).is_some_and(|last_id| last_id >= **id);
        assert_eq!((ids.iter().filter(is_out_of_order).count(), ids.len()), (0, 2000), "{publisher_kind}");
    }
}

pub(crate) async fn a_tentative_consumer_is_revoked_when_its_topic_is_declared_keyed(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver = create_driver_with_lease(&server.url, LONG_LEASE);
    let stream = driver.declare_stream().await;
    let receiving = driver.subscribe(&stream, GROUP).await;
    let backpressured = driver.subscribe(&stream, GROUP).await;
    driver.declare(&stream, true).await;
    assert_eq!(get_mode(&driver.subscribe(&stream, GROUP).await), ConsumerMode::Exclusive);

    assert!(receiving.try_fetch(FETCH_LIMIT).await.unwrap().is_empty());
    backpressured.source().extend().await.unwrap();
    for consumer in [receiving, backpressured] {
        consumer.source().revoked().await;
        assert_eq!(get_mode(&consumer), ConsumerMode::Tentative);
        consumer.try_reset().await.unwrap();
        assert_eq!(get_mode(&consumer), ConsumerMode::Exclusive);
    }
}

pub(crate) async fn the_lock_owner_does_not_overtake_a_tentative_consumer(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver = create_driver_with_lease(&server.url, LONG_LEASE);
    // The owner reads with a script, and after a full read in a transaction.
    for delivered_count in [0, 1000] {
        let stream = driver.declare_stream().await;
        let owner = driver.subscribe(&stream, GROUP).await;
        let tentative = driver.subscribe(&stream, GROUP).await;
        owner.try_reset_to(ConsumerMode::Exclusive).await.unwrap();
        assert!(owner.try_fetch(FETCH_LIMIT).await.unwrap().is_empty());
        driver.publish(&stream, 0..3000).await;
        owner.receive_and_ack(delivered_count).await;

        // Simulates a tentative consumer's read that was in flight when the lock was acquired.
        let late_consumer = "consignor-shared-late";
        server
            .execute(&["XREADGROUP", "GROUP", GROUP, late_consumer, "COUNT", "5", "STREAMS", &stream, ">"])
            .await;
        for _ in 0..3 {
            assert!(owner.try_fetch(FETCH_LIMIT).await.unwrap().is_empty());
        }
        tentative.source().extend().await.unwrap();
        tentative.source().revoked().await;

        // That consumer acks two entries, and then its lease expires.
        let pending: Vec<(String, String, u64, u64)> =
            server.query(&["XPENDING", &stream, GROUP, "-", "+", "5", late_consumer]).await;
        server.execute(&["XACK", &stream, GROUP, &pending[0].0, &pending[1].0]).await;
        for (id, ..) in &pending[2..] {
            server.execute(&["XCLAIM", &stream, GROUP, late_consumer, "0", id, "TIME", "1"]).await;
        }
        assert_eq!(owner.receive(2998 - delivered_count).await.0, to_vec(delivered_count as u64 + 2..3000));
    }
}

pub(crate) async fn a_denied_lock_is_a_warning_unless_the_topic_declares_a_key(kind: ServerKind) {
    let server = kind.start_with_config("user app on >hunter2 ~* +@all -set -sadd").await;
    let logs = LogRecorder::start_for_warnings();
    let stream = generate_name("orders");
    let broker = RedisBroker::new(&server.url).login("app", "hunter2").rename({
        let stream = stream.clone();
        move |topic| topic.replace("orders", &stream)
    });
    let seen = Recorder::default();
    let app = Consignor::new(AppInfo::new(GROUP, "0")).with_state(seen.clone());
    let running = app.with_broker(broker.clone(), |b| b.include(record_order).build()).start().await.unwrap();
    for numbers in [0..5, 5..10] {
        broker.publisher().publish_batch::<Order>(&create_orders(numbers.clone())).await.unwrap();
        assert_eq!(seen.wait_for_count(numbers.end as usize).await, to_vec(0..numbers.end));
    }
    running.shutdown().await.unwrap();
    assert_eq!(logs.find(&["WARN", &stream, "out of order", "+set"]).len(), 1);

    #[subscriber(Order)]
    async fn ignore_keyed_order(_: &Order) {}
    let app = Consignor::new(AppInfo::new(GROUP, "0"));
    let result = app.with_broker(broker, |b| b.include(ignore_keyed_order).build()).start().await;
    let error = result.expect_err("the app should not start");
    assert!(!error.is_retryable() && error.to_string().contains("+set"), "{error:?}");
}
