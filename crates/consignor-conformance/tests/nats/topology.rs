//! Streams, consumers and trimming.

use std::time::Duration;

use consignor::prelude::*;
use consignor_conformance::{Judge, Order, Orders, TransportDriver, run_test, wait_until};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::judge::StreamJudge;
use crate::support::{GROUP, to_vec};

#[test]
#[ignore = "needs a NATS server"]
fn concurrent_declarations_lose_no_subject() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let mut subjects = Vec::from_iter((0..24).map(|number| judge.format_subject(&format!("t{number}"))));
        join_all(
            subjects
                .iter()
                .map(async |subject| TransportDriver::new(&judge.broker()).declare(subject, true).await),
        )
        .await;

        let config =
            judge.call_api(&format!("STREAM.INFO.{}", judge.stream), Value::Null).await["config"].take();
        let mut captured: Vec<String> = serde_json::from_value(config["subjects"].clone()).unwrap();
        captured.sort();
        subjects.sort();
        assert_eq!(captured, subjects);
        assert_eq!([&config["storage"], &config["retention"], &config["discard"]], ["file", "limits", "new"]);
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn an_existing_stream_is_neither_modified_nor_trimmed() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let name = format!("{}-external", judge.stream);
        let filter = judge.format_subject("*");
        let created = judge
            .call_api(&format!("STREAM.CREATE.{name}"), json!({ "name": name, "subjects": [filter] }))
            .await;
        let driver = TransportDriver::new(&judge.broker().retain_acked(Duration::ZERO));
        let subject = driver.declare(&judge.format_subject("orders"), true).await;
        driver.publish(&subject, 0..20).await;
        let consumer = driver.subscribe(&subject, GROUP).await;
        consumer.receive_and_ack(20).await;
        consumer.close().await;

        assert_eq!(judge.read_numbers(&subject).await, to_vec(0..20));
        assert_eq!(
            judge.call_api(&format!("STREAM.INFO.{name}"), Value::Null).await["config"],
            created["config"]
        );
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn only_messages_that_every_consumer_has_acked_are_trimmed() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let driver = TransportDriver::new(&judge.broker().retain_acked(Duration::ZERO));
        let subject = driver.declare(&judge.format_subject("read"), false).await;
        let unread = driver.declare(&judge.format_subject("unread"), false).await;
        driver.publish(&unread, 0..5).await;
        driver.publish(&subject, 0..100).await;
        let filter = judge.format_subject(">");
        let wide = json!({ "durable_name": "wide", "filter_subject": filter, "ack_policy": "explicit" });
        let create = json!({ "stream_name": judge.stream, "config": wide });
        judge.call_api(&format!("CONSUMER.CREATE.{}.wide", judge.stream), create).await;

        let fast = driver.subscribe(&subject, "fast").await;
        let slow = driver.subscribe(&subject, "slow").await;
        let (_, positions) = slow.receive(60).await;
        slow.ack(&[&positions[..40], &positions[41..]].concat()).await.unwrap();
        fast.receive_and_ack(100).await;
        fast.close().await;
        assert_eq!(judge.read_numbers(&subject).await, to_vec(0..100));

        judge.call_api(&format!("CONSUMER.DELETE.{}.wide", judge.stream), Value::Null).await;
        wait_until("a running consumer has trimmed the topic", async || {
            slow.source().extend().await.unwrap();
            judge.read_numbers(&subject).await == to_vec(40..100)
        })
        .await;
        assert_eq!(
            (judge.read_numbers(&unread).await, slow.receive(40).await.0),
            (to_vec(0..5), to_vec(60..100))
        );
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_consumer_that_would_lose_messages_is_rejected() {
    run_test(async {
        #[subscriber(Orders)]
        async fn ignore_order(_: &Order) {}

        let judge = StreamJudge::connect().await;
        let subject = judge.create_stream("orders", json!({})).await;
        let stream = judge.find_stream_name(&subject).await;
        let name = format!("shop~{}", subject.replace('.', "~"));
        let config = json!({ "durable_name": name, "filter_subject": subject, "ack_policy": "explicit", "max_deliver": 3 });
        judge
            .call_api(
                &format!("CONSUMER.CREATE.{stream}.{name}"),
                json!({ "stream_name": stream, "config": config }),
            )
            .await;

        let broker = judge.broker().rename(move |_| subject.clone());
        let app = Consignor::new(AppInfo::new("shop", "0"))
            .with_broker(broker, |b| b.include(ignore_order).build());
        let error = app.start().await.unwrap_err();
        assert!(
            matches!(error, Error::Topology(_)) && error.to_string().contains("limit deliveries"),
            "{error}"
        );
    });
}
