//! The wire format, and round trips of records through it.

use aws_sdk_sqs::types::MessageAttributeValue;
use consignor::aws::prelude::*;
use consignor::{HeaderBuf, Record};
use consignor_conformance::driver::create_batch;
use consignor_conformance::{
    ConsumerDriver, Judge, Orders, RawMessage, TestContext, TransportDriver, create_orders, run_test,
};
use consignor_transport::{FetchLimit, SubscriptionSpec};
use serde_json::json;

use crate::judge::AwsJudge;
use crate::mock::Mock;

type Header = (Vec<u8>, Option<Vec<u8>>);

/// All fields of a record, which a handler's view and `RawMessage` do not expose. Headers are sorted by name only.
#[derive(Debug, Clone, Default, PartialEq)]
struct OwnedRecord {
    id: Vec<u8>,
    key: Option<Vec<u8>>,
    headers: Vec<Header>,
    payload: Option<Vec<u8>>,
}

fn create_edge_case_records() -> Vec<OwnedRecord> {
    let header = |name: &[u8], value: Option<&[u8]>| (name.to_vec(), value.map(Vec::from));
    let numbered = |count| (0..count).map(|n| header(format!("h{n:02}").as_bytes(), Some(b"v"))).collect();
    let names =
        ["", "AWS.x", "a..b", ".a", "a b", "ü", "x-message-headers", "x-message-id", &"n".repeat(257)];
    let mut invalid_headers = Vec::from_iter(names.map(|name| header(name.as_bytes(), Some(b"\r\n\0"))));
    invalid_headers.extend([header(b"\xff", None), header(b"null", None), header(b"null", Some(b""))]);
    invalid_headers.extend([b"2", b"1", b"3"].map(|value| header(b"repeated", Some(value))));
    let mut overflowing_headers: Vec<_> = numbered(9);
    overflowing_headers.push(header(b"h08", Some(b"later")));

    let mut records = Vec::new();
    for headers in [
        numbered(8),
        numbered(9),
        numbered(10),
        numbered(11),
        numbered(40),
        invalid_headers,
        overflowing_headers,
    ] {
        for key in [None, Some(b"\xff key".to_vec())] {
            records.push(OwnedRecord {
                key,
                headers: headers.clone(),
                payload: Some(b"{}".into()),
                ..OwnedRecord::default()
            });
        }
    }
    let texts = ["", " ", "\u{ffff}", "a\r\nb", "consignor-b64-(none)", "consignor-b64-YQ"];
    let payloads = texts.map(|text| Some(text.into())).into_iter().chain([None, Some((0..=255).collect())]);
    records.extend(payloads.map(|payload| OwnedRecord { payload, ..OwnedRecord::default() }));
    for (index, owned) in records.iter_mut().enumerate() {
        owned.id = format!("id {index:02}").into();
        owned.headers.sort_by_key(|(name, _)| name.clone());
    }
    records
}

async fn send(driver: &TransportDriver, spec: &SubscriptionSpec, records: &[OwnedRecord]) {
    let header_buffers = Vec::from_iter(records.iter().map(|record| {
        let mut headers = HeaderBuf::default();
        record.headers.iter().for_each(|(name, value)| headers.push(name, value.as_deref()));
        headers
    }));
    let records = records.iter().zip(&header_buffers).map(|(record, headers)| Record {
        topic: &spec.address,
        id: &record.id,
        key: record.key.as_deref(),
        headers: headers.view(),
        payload: record.payload.as_deref(),
    });
    driver.send_confirmed(create_batch(records)).await;
}

/// Receives and acks `count` messages, and returns them sorted by id.
async fn receive(consumer: &ConsumerDriver, count: usize) -> Vec<OwnedRecord> {
    let mut records = Vec::new();
    while records.len() < count {
        let batch = consumer.try_fetch(FetchLimit::new(10, 1 << 20)).await.unwrap();
        for record in (0..batch.len()).map(|index| batch.records().get(index)) {
            let mut headers = Vec::from_iter(
                record.headers.raw().map(|(name, value)| (name.to_vec(), value.map(Vec::from))),
            );
            headers.sort_by_key(|(name, _)| name.clone());
            let key = record.key.map(Vec::from);
            let payload = record.payload.map(Vec::from);
            records.push(OwnedRecord { id: record.id.into(), key, headers, payload });
        }
        let positions = Vec::from_iter((0..batch.len()).map(|index| batch.position(index)));
        consumer.ack(&positions).await.unwrap();
    }
    records.sort_by_key(|owned| owned.id.clone());
    records
}

#[test]
fn edge_case_records_round_trip_within_the_limits_of_sns() {
    run_test(async {
        let mock = Mock::start().await;
        let records = create_edge_case_records();
        let driver = TransportDriver::new(&mock.broker());
        for (topic, queue) in [("blobs", "blobs"), ("orders", "orders.fifo")] {
            let spec = driver.declare_subscription(topic, false, "app").await;
            send(&driver, &spec, &records).await;
            assert_eq!(mock.list_messages(queue).len(), records.len());
            assert_eq!(receive(&driver.subscribe_with(&spec).await, records.len()).await, records);
        }
    });
}

#[test]
fn an_ordinary_message_is_plain_for_other_clients() {
    run_test(async {
        let mock = Mock::start().await;
        let order = &create_orders([1])[0];
        let publisher = mock.broker().publisher();
        publisher.message(order).id("one").header("tenant", "größe").publish().await.unwrap();
        let stored = &mock.list_messages("orders.fifo")[0];
        assert_eq!(stored.body, serde_json::to_string(order).unwrap());
        let expected = json!({ "x-message-id": "one", "x-message-key": "customer-1", "tenant": "größe" });
        assert_eq!(json!(stored.attributes), expected);
    });
}

#[test]
#[ignore = "needs moto"]
fn raw_and_wrapped_subscriptions_give_the_same_records() {
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        let judge = &context.judge;
        let broker = context.judge.broker();
        let driver = TransportDriver::new(&broker);
        let spec = driver.declare_subscription(&context.name, false, "app").await;
        let raw = driver.subscribe_with(&spec).await;

        let url = judge.sqs.create_queue().queue_name(&context.name).send().await.unwrap().queue_url.unwrap();
        let request = judge.sns.subscribe().topic_arn(&*spec.address).protocol("sqs");
        request.endpoint(spec.address.replace(":sns:", ":sqs:")).send().await.unwrap();
        let wrapped =
            TransportDriver::new(&broker.queue(&context.name, "app", url)).subscribe_with(&spec).await;

        let lookalike = json!({
            "Type": "Notification",
            "TopicArn": &*spec.address,
            "MessageId": "1",
            "Timestamp": "2020-01-01T00:00:00.000Z",
            "Message": "inner",
        });
        let mut records = create_edge_case_records();
        records.push(OwnedRecord {
            id: b"id like".into(),
            payload: Some(lookalike.to_string().into()),
            ..OwnedRecord::default()
        });
        send(&driver, &spec, &records).await;
        for consumer in [&raw, &wrapped] {
            assert_eq!(receive(consumer, records.len()).await, records);
        }

        judge.write(&spec.address, RawMessage::new(lookalike.to_string())).await;
        for consumer in [&raw, &wrapped] {
            assert_eq!(receive(consumer, 1).await[0].payload, Some(lookalike.to_string().into()));
        }

        // moto cannot deliver a binary attribute raw, so that queue gets its copy directly.
        let raw_queue =
            judge.list_queues(&spec.address).await.into_iter().find(|queue| *queue != context.name).unwrap();
        let value = MessageAttributeValue::builder().data_type("Binary").binary_value(vec![0xff, 0].into());
        let request =
            judge.sqs.send_message().queue_url(judge.get_queue_url(&raw_queue).await).message_body("x");
        request.message_attributes("binary", value.build().unwrap()).send().await.unwrap();
        let headers = [(b"binary".to_vec(), Some(vec![0xff, 0]))];
        assert_eq!(receive(&raw, 1).await[0].headers, headers);
        let binary = RawMessage { headers: vec![("binary".into(), vec![0xff, 0])], ..RawMessage::new("x") };
        judge.write(&spec.address, binary).await;
        assert_eq!(receive(&wrapped, 1).await[0].headers, headers);
    });
}

#[test]
#[ignore = "needs moto"]
fn the_group_of_a_foreign_fifo_message_is_its_key() {
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        let broker = context.judge.broker();
        let driver = TransportDriver::new(&broker);
        let spec = driver.declare_subscription(&context.name, true, "app").await;
        context.judge.write(&spec.address, RawMessage::new("foreign body")).await;
        broker
            .publisher()
            .message_for::<Orders>(&create_orders([1])[0])
            .to(&context.name)
            .id("a")
            .publish()
            .await
            .unwrap();
        let keys = receive(&driver.subscribe_with(&spec).await, 2).await.into_iter().map(|owned| owned.key);
        assert_eq!(Vec::from_iter(keys), [None, Some(b"foreign".to_vec())]);
    });
}

#[test]
#[ignore = "needs moto"]
fn the_backlog_includes_unacked_messages() {
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        let broker = context.judge.broker();
        let driver = TransportDriver::new(&broker);
        let spec = driver.declare_subscription(&context.name, false, "app").await;
        send(&driver, &spec, &create_edge_case_records()[..5]).await;
        let consumer = driver.subscribe_with(&spec).await;
        assert_eq!(consumer.try_fetch(FetchLimit::new(2, 1 << 20)).await.unwrap().len(), 2);
        assert_eq!(consumer.source().backlog().await.unwrap(), Some(5));
    });
}
