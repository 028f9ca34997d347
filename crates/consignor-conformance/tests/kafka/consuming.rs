//! Offset commits, and records from other clients.

use std::sync::Arc;
use std::time::Duration;

use consignor::kafka::prelude::*;
use consignor_conformance::{Judge, Order, RawMessage, Recorder, create_orders, wait_until};
use consignor_transport::FetchLimit;
use rdkafka::Message;
use rdkafka::message::{Header, Headers, OwnedHeaders, OwnedMessage};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use tokio::sync::Notify;

use crate::deletion::recreate_topic;
use crate::judge::{TIMEOUT, create_config};
use crate::proxy::{Proxy, ProxyMode};
use crate::support::{receive_position, subscribe};
use crate::{TestContext, run_case};

#[subscriber(Order)]
async fn record_id(order: &Order, State(seen): State<Recorder>) {
    seen.push(order.id);
}

async fn declare_single_partition(context: &TestContext) -> String {
    context.wrap_broker(context.judge.broker().partitions(1)).declare::<Order>().await.unwrap();
    context.declare_topic("orders").await
}

fn encode_order(number: u64) -> Vec<u8> {
    serde_json::to_vec(&create_orders([number])[0]).unwrap()
}

#[test]
#[ignore = "needs a Kafka server"]
fn no_offset_is_committed_past_an_unacked_message_and_markers_leave_no_lag() {
    run_case(async |context| {
        #[subscriber(Order)]
        async fn block_on_order(order: &Order, State(state): State<(Recorder, Arc<Notify>)>) {
            if order.id == 2 {
                state.1.notified().await;
            }
            state.0.push(order.id);
        }
        // Each transaction takes two offsets, and every odd one aborts.
        let address = declare_single_partition(&context).await;
        let producer: FutureProducer =
            create_config(&context.judge.server).set("transactional.id", &context.name).create().unwrap();
        producer.init_transactions(TIMEOUT).unwrap();
        for id in 0..10 {
            producer.begin_transaction().unwrap();
            producer
                .send(FutureRecord::<(), _>::to(&address).payload(&encode_order(id)), TIMEOUT)
                .await
                .unwrap();
            if id % 2 == 0 {
                producer.commit_transaction(TIMEOUT)
            } else {
                producer.abort_transaction(TIMEOUT)
            }
            .unwrap();
        }

        let seen = Recorder::default();
        let release = Arc::new(Notify::new());
        let running = context
            .start_app((seen.clone(), release.clone()), |b| {
                b.include(block_on_order.workers(nonzero!(8))).build()
            })
            .await;
        assert_eq!(seen.wait_for_sorted(4).await, [0, 4, 6, 8]);
        let offsets = async || context.judge.fetch_offsets(&address, &context.name).await;
        wait_until("the first is acked", async || offsets().await == [1]).await;
        // No event signals the absence of a commit, so wait longer than the adapter's maintenance interval.
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(offsets().await, [1]);

        release.notify_one();
        context.wait_until_drained("orders").await;
        running.shutdown().await.unwrap();
        assert_eq!((offsets().await, seen.wait_for_sorted(0).await), (vec![20], vec![0, 2, 4, 6, 8]));
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn null_empty_and_binary_parts_survive_a_dead_letter() {
    run_case(async |context| {
        let address = declare_single_partition(&context).await;
        let headers: [(&str, Option<&[u8]>); 4] =
            [("null", None), ("empty", Some(b"")), ("twice", Some(b"1")), ("twice", Some(b"\xff"))];
        let keys_and_payloads: [[Option<&[u8]>; 2]; 4] =
            [[None, None], [Some(b""), Some(b"")], [Some(b"\xff\0"), None], [None, Some(b"null")]];
        for [key, payload] in keys_and_payloads {
            let all = headers
                .iter()
                .fold(OwnedHeaders::new(), |all, &(key, value)| all.insert(Header { key, value }));
            context
                .judge
                .send(FutureRecord { key, payload, ..FutureRecord::to(&address).headers(all) })
                .await;
        }
        let running = context.start_app(Recorder::default(), |b| b.include(record_id).build()).await;
        context.wait_until_drained("orders").await;
        running.shutdown().await.unwrap();

        let messages = context
            .judge
            .read_records(&context.declare_topic(&context.get_dead_letter_topic("orders")).await)
            .await;
        let is_copy = |dead_letter: &OwnedMessage, expected: [Option<&[u8]>; 2]| {
            let foreign =
                dead_letter.headers().unwrap().iter().filter(|header| !header.key.starts_with("x-"));
            [dead_letter.key(), dead_letter.payload()] == expected
                && foreign.map(|header| (header.key, header.value)).eq(headers)
        };
        assert_eq!(messages.len(), 4);
        assert!(
            keys_and_payloads
                .iter()
                .all(|expected| messages.iter().any(|dead_letter| is_copy(dead_letter, *expected))),
            "{messages:?}"
        );
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn every_compression_is_read() {
    run_case(async |context| {
        let address = context.declare_topic("orders").await;
        for (id, codec) in (0..).zip(["gzip", "snappy", "lz4", "zstd"]) {
            let producer: FutureProducer =
                create_config(&context.judge.server).set("compression.type", codec).create().unwrap();
            // librdkafka compresses a batch only if that makes it smaller.
            let payload = [encode_order(id), vec![b' '; 5000]].concat();
            producer.send(FutureRecord::<(), _>::to(&address).payload(&payload), TIMEOUT).await.unwrap();
        }
        let seen = Recorder::default();
        let running = context.start_app(seen.clone(), |b| b.include(record_id).build()).await;
        assert_eq!(seen.wait_for_sorted(4).await, [0, 1, 2, 3]);
        running.shutdown().await.unwrap();
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_partition_added_later_is_read_from_its_start() {
    run_case(async |context| {
        let address = declare_single_partition(&context).await;
        let seen = Recorder::default();
        let start =
            || context.start_app(seen.clone(), |b| b.include(record_id.start_at(Start::Newest)).build());
        start().await.shutdown().await.unwrap();
        context.judge.add_partitions(&address, 2).await;
        wait_until("the new partition exists", async || {
            context.judge.fetch_offsets(&address, "judge").await.len() == 2
        })
        .await;
        context.judge.send(FutureRecord::to(&address).partition(1).payload(&encode_order(7)[..])).await;
        let running = start().await;
        assert_eq!(seen.wait_for_count(1).await, [7]);
        running.shutdown().await.unwrap();
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_subscription_skips_no_message_of_a_recreated_topic() {
    run_case(async |context| {
        let seen = Recorder::default();
        context.broker.publisher().publish_batch::<Order>(&create_orders(0..10)).await.unwrap();
        let running = context.start_app(seen.clone(), |b| b.include(record_id).build()).await;
        context.wait_until_drained("orders").await;
        recreate_topic(&context, 8).await;
        context
            .create_broker()
            .publisher()
            .batch::<Order>(&create_orders(10..60))
            .retry(Backoff::default())
            .publish()
            .await
            .unwrap();
        // Messages that are read from the new topic before its id is checked are delivered twice.
        let has_all = |seen: Vec<u64>| (0..60).all(|number| seen.contains(&number));
        wait_until("all orders are handled", async || has_all(seen.wait_for_count(60).await)).await;
        consignor_conformance::shut_down_busy_app(running).await;
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_subscription_recovers_from_an_outage() {
    run_case(async |context| {
        let proxy = Proxy::start(&context).await;
        let seen = Recorder::default();
        let address = context.declare_topic("orders").await;
        let app = Consignor::new(AppInfo::new(&context.name, "0")).with_state(seen.clone());
        let running = app
            .with_broker(context.wrap_broker(proxy.broker()), |b| b.include(record_id).build())
            .start()
            .await
            .unwrap();
        context.judge.write(&address, RawMessage::new(encode_order(0))).await;
        context.wait_until_drained("orders").await;
        proxy.set(ProxyMode::Down);
        context.judge.write(&address, RawMessage::new(encode_order(1))).await;
        let error = context.wrap_broker(proxy.broker()).declare::<Order>().await.unwrap_err();
        assert!(matches!(error, Error::Connection(_)), "{error}");
        proxy.set(ProxyMode::Open);
        context.wait_until_drained("orders").await;
        running.shutdown().await.unwrap();
        assert_eq!(seen.wait_for_sorted(0).await, [0, 1]);
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_member_that_does_not_receive_stays_in_its_group() {
    run_case(async |context| {
        declare_single_partition(&context).await;
        context.broker.publisher().publish_batch::<Order>(&create_orders(0..2)).await.unwrap();
        let broker = context
            .judge
            .broker()
            .option("session.timeout.ms", "3000")
            .option("max.poll.interval.ms", "3000");
        let consumer = subscribe(&context, &broker).await;
        let first = receive_position(&consumer).await;
        assert!(tokio::time::timeout(Duration::from_secs(5), consumer.source().revoked()).await.is_err());
        consumer.ack(&[first]).await.unwrap();
        assert_eq!(
            context.judge.fetch_offsets(&context.declare_topic("orders").await, &context.name).await,
            [1]
        );
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_subscription_declares_its_deleted_topic_again() {
    run_case(async |context| {
        let seen = Recorder::default();
        let address = context.declare_topic("orders").await;
        context.broker.publisher().publish_batch::<Order>(&create_orders(0..5)).await.unwrap();
        let running = context.start_app(seen.clone(), |b| b.include(record_id).build()).await;
        context.wait_until_drained("orders").await;
        context.judge.create_admin().delete_topics(&[&address], &Default::default()).await.unwrap();
        let publisher = context.create_broker().topology(Topology::Verify).publisher();
        wait_until("the topic is recreated", async || {
            publisher.publish_batch::<Order>(&create_orders([5])).await.is_ok()
        })
        .await;
        assert_eq!(seen.wait_for_sorted(6).await, [0, 1, 2, 3, 4, 5]);
        consignor_conformance::shut_down_busy_app(running).await;
    });
}

/// Uses librdkafka's mock cluster, since a real broker cannot be made to return this error.
#[test]
fn a_partition_is_consumed_after_its_offset_fetch_fails() {
    use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

    #[subscriber(Order)]
    async fn record_id(order: &Order, State(seen): State<Recorder>) {
        seen.push(order.id);
    }
    let cluster = rdkafka::mocking::MockCluster::new(1).unwrap();
    cluster.create_topic("orders", 2, 1).unwrap();
    // Inject two errors, since the backlog metric also fetches offsets.
    cluster.request_errors(RDKafkaApiKey::OffsetFetch, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNKNOWN; 2]);
    let broker = KafkaBroker::new(format!("kafka://{}", cluster.bootstrap_servers()));
    consignor_conformance::run_test(async {
        broker.publisher().publish_batch::<Order>(&create_orders(0..10)).await.unwrap();
        let seen = Recorder::default();
        let app = Consignor::new(AppInfo::new("shop", "0")).with_state(seen.clone());
        let app = app.with_broker(broker, |b| b.include(record_id.dead_letter(DeadLetter::Halt)).build());
        let running = app.start().await.unwrap();
        assert_eq!(seen.wait_for_sorted(10).await, Vec::from_iter(0..10));
        running.shutdown().await.unwrap();
    });
}

/// On librdkafka's mock, which can deny a commit to a member that is running.
#[test]
fn a_denied_offset_commit_ends_the_app() {
    use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

    let cluster = rdkafka::mocking::MockCluster::new(1).unwrap();
    cluster.create_topic("orders", 1, 1).unwrap();
    let error_code = RDKafkaRespErr::RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED;
    cluster.request_errors(RDKafkaApiKey::OffsetCommit, &[error_code; 100]);
    let broker = KafkaBroker::new(format!("kafka://{}", cluster.bootstrap_servers()));
    consignor_conformance::run_test(async {
        broker.publisher().publish_batch::<Order>(&create_orders([0])).await.unwrap();
        let app = Consignor::new(AppInfo::new("shop", "0")).with_state(Recorder::<u64>::default());
        let app = app.with_broker(broker, |b| b.include(record_id.dead_letter(DeadLetter::Halt)).build());
        let error = app.run_until(tokio::time::sleep(TIMEOUT)).await.unwrap_err();
        assert!(!error.is_retryable() && error.to_string().contains("authorization failed"), "{error}");
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn one_receive_stays_within_the_client_buffer_when_the_record_size_increases() {
    run_case(async |context| {
        declare_single_partition(&context).await;
        let mut backlog = create_orders(0..1100);
        backlog[1000..].iter_mut().for_each(|order| order.note = "x".repeat(1_000_000));
        context.broker.publisher().publish_batch::<Order>(&backlog).await.unwrap();
        let consumer = subscribe(&context, &context.judge.broker()).await;
        let mut received_count = 0;
        // Nothing signals that the client has filled its queue.
        tokio::time::sleep(Duration::from_secs(2)).await;
        while received_count < backlog.len() {
            let batch = consumer.source().receive(FetchLimit::new(20_000, 1 << 20)).await.unwrap();
            assert!(batch.records().size() <= 21 << 20, "{} bytes", batch.records().size());
            received_count += batch.len();
        }
    });
}
