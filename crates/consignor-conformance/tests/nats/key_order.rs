//! Competing consumers that switch to a single active consumer when the first keyed message arrives.

use std::collections::HashMap;
use std::time::Duration;

use async_nats::HeaderMap;
use consignor::nats::prelude::*;
use consignor_conformance::driver::REQUEST_TIMEOUT;
use consignor_conformance::{
    Judge, Order, Orders, Recorder, TestContext, TransportDriver, create_orders, run_test,
};
use consignor_transport::ConsumerMode;
use serde_json::json;
use tokio::time::timeout;

use crate::judge::StreamJudge;
use crate::support::{GROUP, get_mode, to_vec};

const MESSAGE_COUNT: u64 = 2000;

#[subscriber(Orders)]
async fn record_with_jitter(order: &Order, State(seen): State<Recorder>) {
    if order.id.is_multiple_of(37) {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    seen.push(order.id);
}

/// Two replicas start before `publish` sends the first message with a key.
async fn check_key_order(context: &TestContext<StreamJudge>, publish: impl AsyncFnOnce(Vec<Order>)) {
    let seen = Recorder::default();
    let mut replicas = Vec::new();
    for _ in 0..2 {
        replicas.push(context.start_app(seen.clone(), |b| b.include(record_with_jitter).build()).await);
    }
    publish(create_orders(0..MESSAGE_COUNT)).await;
    seen.wait_for_count(MESSAGE_COUNT as usize).await;
    for replica in replicas {
        replica.shutdown().await.unwrap();
    }
    let mut latest = HashMap::new();
    let mut inversions = seen.wait_for_count(0).await;
    inversions.retain(|&id| latest.insert(id % 5, id).is_some_and(|previous| previous > id));
    assert_eq!((inversions, seen.wait_for_sorted(0).await), (vec![], to_vec(0..MESSAGE_COUNT)));
}

#[test]
#[ignore = "needs a NATS server"]
fn replicas_that_started_before_the_first_keyed_publisher_keep_key_order() {
    run_test(async {
        let context = TestContext::<StreamJudge>::new().await;
        let subject = format!("{}-nokey-orders", context.name);
        let publisher = context.judge.broker().rename(move |_| subject.clone()).publisher();
        check_key_order(&context, async |batch| {
            for chunk in batch.chunks(100) {
                publisher.batch::<Order>(chunk).ordered().publish().await.unwrap();
            }
        })
        .await;
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn keys_on_a_topic_that_declares_none_stay_in_order() {
    run_test(async {
        let context = TestContext::<StreamJudge>::new().await;
        let publisher = context.broker.publisher();
        check_key_order(&context, async |batch| {
            for chunk in batch.chunks(100) {
                let keyed =
                    publisher.batch::<Orders>(chunk).each(|order, message| message.key(&order.customer));
                keyed.ordered().publish().await.unwrap();
            }
        })
        .await;
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn keys_from_an_external_publisher_on_an_external_stream_stay_in_order() {
    run_test(async {
        let context = TestContext::<StreamJudge>::new().await;
        let subject = format!("{}-nokey-orders", context.name);
        let config = json!({ "name": context.name, "subjects": [subject] });
        context.judge.call_api(&format!("STREAM.CREATE.{}", context.name), config).await;
        check_key_order(&context, async |batch| {
            for order in batch {
                let mut headers = HeaderMap::new();
                headers.insert("x-message-key", &*order.customer);
                let payload = serde_json::to_vec(&order).unwrap().into();
                context.judge.client.publish_with_headers(subject.clone(), headers, payload).await.unwrap();
                if order.id.is_multiple_of(50) {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
            }
        })
        .await;
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn the_lock_owner_waits_for_the_messages_that_a_competing_consumer_receives() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let driver = TransportDriver::new(&judge.broker().lease(Duration::from_hours(1)));
        let subject = judge.create_stream("orders", json!({})).await;
        let owner = driver.subscribe(&subject, GROUP).await;
        let competitor = driver.subscribe(&subject, GROUP).await;
        assert_eq!([get_mode(&owner), get_mode(&competitor)], [ConsumerMode::Tentative; 2]);
        owner.try_reset_to(ConsumerMode::Exclusive).await.unwrap();
        driver.publish(&subject, 0..30).await;
        assert_eq!(owner.receive(5).await.0, to_vec(0..5));

        assert_eq!(competitor.receive(5).await.0, to_vec(5..10));
        let switch_mode = async {
            timeout(REQUEST_TIMEOUT, competitor.source().revoked()).await.unwrap();
            tokio::time::sleep(Duration::from_millis(500)).await;
            competitor.try_reset().await.unwrap();
        };
        assert_eq!(tokio::join!(owner.receive(25), switch_mode).0.0, to_vec(5..30));
        assert_eq!([get_mode(&owner), get_mode(&competitor)], [ConsumerMode::Exclusive; 2]);
    });
}
