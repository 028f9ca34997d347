//! Partial batches, deadlines and the wire format.

use std::time::{Duration, Instant};

use consignor::kafka::prelude::*;
use consignor_conformance::{Judge, Order, Orders, RawMessage, Receipt, create_orders};
use rdkafka::Message;
use rdkafka::error::RDKafkaErrorCode as Code;

use crate::proxy::{PRODUCE, Proxy, ProxyMode};
use crate::{TestContext, run_case};

fn create_padded_orders(count: u64, large: &[usize], size: usize) -> Vec<Order> {
    let mut batch = create_orders(0..count);
    large.iter().for_each(|index| batch[*index].note = "x".repeat(size));
    batch
}

/// The numbers on `orders`, sorted.
async fn read_sorted_numbers(context: &TestContext) -> Vec<u64> {
    let mut numbers =
        Vec::from_iter(context.read_messages("orders", 0).await.iter().map(RawMessage::parse_number));
    numbers.sort_unstable();
    numbers
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_topic_size_limit_rejects_only_oversized_records() {
    run_case(async |context| {
        let broker = context
            .wrap_broker(context.judge.broker().partitions(1).topic_option("max.message.bytes", "4000"));
        let batch = create_padded_orders(500, &[0, 77, 78, 499], 5000);
        let failure = broker.publisher().batch::<Order>(&batch).publish_each().await.unwrap_err();
        assert_eq!([failure.failed(), failure.to_republish(), failure.permanent()], [[0, 77, 78, 499]; 3]);
        assert!(matches!(failure.source(), Error::TooLarge(_)) && failure.in_doubt().is_empty(), "{failure}");
        let in_order =
            Vec::from_iter(context.read_messages("orders", 0).await.iter().map(RawMessage::parse_number));
        assert_eq!(in_order, Vec::from_iter((1..499).filter(|id| ![77, 78].contains(id))));
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_lowered_size_limit_fails_no_small_record() {
    run_case(async |context| {
        let publisher = context.broker.publisher();
        context.broker.declare::<Order>().await.unwrap();
        context.judge.set_property(&context.declare_topic("orders").await, "max.message.bytes", "4000").await;
        let batch = create_padded_orders(500, &[250], 5000);
        let failure =
            publisher.batch::<Order>(&batch).retry(Backoff::default()).publish_each().await.unwrap_err();
        assert_eq!([failure.failed(), failure.to_republish(), failure.permanent()], [[250]; 3]);
        context.assert_numbers("orders", (0..500).filter(|id| *id != 250)).await;
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn the_largest_record_that_is_sent_is_stored() {
    run_case(async |context| {
        for limit in ["1048588", "3000000"] {
            let broker = context.wrap_broker(context.judge.broker().option("message.max.bytes", limit));
            let max_size = broker.core().transport().capabilities().max_record_bytes;
            let publisher = broker.publisher();
            let mut order = create_orders([1]).remove(0);
            let used_size = serde_json::to_vec(&order).unwrap().len() + order.customer.len() + "id".len();
            order.note = "x".repeat(max_size - used_size);
            publisher.message(&order).id("id").to(limit).publish().await.unwrap();
            order.note.push('x');
            assert!(matches!(
                publisher.message(&order).id("id").to(limit).publish().await,
                Err(Error::TooLarge(_))
            ));
            context.assert_numbers(limit, [1]).await;
        }
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn an_invalid_record_leaves_the_rest_of_its_batch_retryable() {
    run_case(async |context| {
        let broker = context
            .wrap_broker(context.judge.broker().partitions(1).topic_option("cleanup.policy", "compact"));
        let publisher = broker.publisher();
        let batch = create_orders(0..20);
        let keyed = publisher
            .batch::<Orders>(&batch)
            .each(|order, m| if order.id == 7 { m } else { m.key(order.id) });
        let failure = keyed.retry(Backoff::default()).publish_each().await.unwrap_err();
        assert_eq!([failure.failed(), failure.to_republish(), failure.permanent()], [[7]; 3]);
        context.assert_numbers("nokey-orders", (0..20).filter(|id| *id != 7)).await;
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_batch_larger_than_the_clients_queue_is_stored_in_key_order() {
    run_case(async |context| {
        let broker =
            context.wrap_broker(context.judge.broker().option("queue.buffering.max.messages", "100"));
        broker.publisher().publish_batch::<Order>(&create_orders(0..10_000)).await.unwrap();
        let numbers =
            Vec::from_iter(context.read_messages("orders", 0).await.iter().map(RawMessage::parse_number));
        assert_eq!(numbers.len(), 10_000);
        assert!(
            (0..5).all(|customer| numbers.iter().filter(|id| *id % 5 == customer).is_sorted_by(|a, b| a < b))
        );
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_record_reported_as_not_sent_at_the_deadline_is_never_stored() {
    run_case(async |context| {
        let proxy = Proxy::start(&context).await;
        let timeout = Duration::from_secs(3);
        let broker = proxy.broker().option("queue.buffering.max.messages", "100").request_timeout(timeout);
        let publisher = context.wrap_broker(broker).publisher();
        publisher.publish_batch::<Order>(&create_orders([5000])).await.unwrap();

        proxy.set(ProxyMode::HoldResponses(PRODUCE));
        let failure = publisher.batch::<Order>(&create_orders(0..1000)).publish_each().await.unwrap_err();
        let in_doubt = failure.in_doubt();
        assert_eq!((failure.unattempted().len(), failure.permanent().len()), (1000, 0));
        assert!((1..=100).contains(&in_doubt.len()), "{failure}");

        proxy.set(ProxyMode::Open);
        publisher.publish_batch::<Order>(&create_orders(5001..5006)).await.unwrap();
        let early = Vec::from_iter(read_sorted_numbers(&context).await.into_iter().filter(|id| *id < 5000));
        assert!(!early.is_empty() && early.iter().all(|id| in_doubt.contains(&(*id as usize))), "{early:?}");
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_lost_broker_is_reported_long_before_the_deadline() {
    run_case(async |context| {
        let proxy = Proxy::start(&context).await;
        let publisher =
            context.wrap_broker(proxy.broker().request_timeout(Duration::from_secs(120))).publisher();
        publisher.publish_batch::<Order>(&create_orders([0])).await.unwrap();
        proxy.set(ProxyMode::Down);
        let started = Instant::now();
        let error = publisher.publish_batch::<Order>(&create_orders([1])).await.unwrap_err();
        assert!(
            matches!(error, Error::Connection(_)) && started.elapsed() < Duration::from_secs(30),
            "{error}"
        );
        proxy.set(ProxyMode::Open);
        publisher.publish_batch::<Order>(&create_orders([6])).await.unwrap();
        assert_eq!(read_sorted_numbers(&context).await, [0, 6]);
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_deleted_topic_fails_retryably_and_is_declared_again() {
    run_case(async |context| {
        let publisher = context.broker.publisher();
        publisher.publish_batch::<Order>(&create_orders(0..5)).await.unwrap();
        context.judge.delete(&context.declare_topic("orders").await).await;
        let error = publisher.publish_batch::<Order>(&create_orders(5..10)).await.unwrap_err();
        assert!(matches!(error, Error::Topology(_)) && error.is_retryable(), "{error:?}");
        publisher.publish_batch::<Order>(&create_orders(10..15)).await.unwrap();
        context.assert_numbers("orders", 10..15).await;
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn keys_map_to_the_same_partitions_as_in_the_java_client() {
    run_case(async |context| {
        // Murmur2 hashes from the tests of Kafka's Java client.
        let hashes = [
            ("21", -973_932_308),
            ("foobar", -790_332_482),
            ("abc", 479_470_107),
            ("a-little-bit-long-string", -985_981_536),
        ];
        let publisher = context.wrap_broker(context.judge.broker().partitions(13)).publisher();
        for (id, (key, _)) in (0..).zip(hashes) {
            publisher.message(&Receipt { id }).key(key).publish().await.unwrap();
        }
        let records = context.judge.read_records(&context.declare_topic("receipts").await).await;
        for (key, hash) in hashes {
            let record = records.iter().find(|record| record.key() == Some(key.as_bytes())).unwrap();
            assert_eq!(record.partition(), (hash & i32::MAX) % 13, "{key}");
        }
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_new_topic_has_unlimited_retention() {
    run_case(async |context| {
        let address = context.declare_topic("orders").await;
        assert_eq!(context.judge.get_property(&address, "retention.ms").await, "-1");
        assert_eq!(context.judge.fetch_offsets(&address, &context.name).await.len(), 8);
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_name_that_collided_keeps_its_topic_when_the_other_is_deleted() {
    run_case(async |context| {
        let dotted = context.declare_topic("a.b").await;
        let collided = context.declare_topic("a_b").await;
        assert!(dotted.ends_with("a.b") && collided.contains("a-b-"), "{collided}");
        context.judge.delete(&dotted).await;
        assert_eq!(context.declare_topic("a_b").await, collided);
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn an_invalid_setting_is_named_and_no_secret_is_shown() {
    run_case(async |context| {
        for (key, value) in [("acks", "0"), ("enable.auto.commit", "true"), ("sasl.pasword", "hunter2")] {
            let broker = context.wrap_broker(context.judge.broker().option(key, value));
            let error = broker.declare::<Order>().await.unwrap_err();
            assert!(matches!(error, Error::Invalid(_)) && error.to_string().contains(key), "{error:?}");
            assert!(!format!("{error:?} {broker:?}").contains("hunter2"));
        }
        for broker in [context.judge.broker().partitions(0), context.judge.broker().replicas(2)] {
            let error = context.wrap_broker(broker).declare::<Order>().await.unwrap_err();
            assert!(matches!(error, Error::Invalid(_)), "{error:?}");
        }
    });
}

/// Publishes a record that is stored while the client receives the errors `first` and then `later`. Returns the
/// caller's error.
async fn publish_with_injected_errors(context: &TestContext, first: Code, later: Code) -> Error {
    let proxy = Proxy::start(context).await;
    // The deadline expires during the record's retry backoff.
    let broker = proxy.broker().option("retry.backoff.ms", "1000").request_timeout(Duration::from_secs(6));
    let publisher = context.wrap_broker(broker).publisher();
    publisher.publish_batch::<Order>(&create_orders([0])).await.unwrap();
    proxy.set(ProxyMode::InjectErrors(first, later));
    let error = publisher.publish_batch::<Order>(&create_orders([5])).await.unwrap_err();
    context.assert_numbers("orders", [0, 5]).await;
    error
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_record_is_in_doubt_at_the_deadline_after_a_leader_change() {
    run_case(async |context| {
        let error =
            publish_with_injected_errors(&context, Code::NotLeaderForPartition, Code::NotLeaderForPartition)
                .await;
        assert!(error.is_in_doubt(), "{error:?}");
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_rejected_resend_leaves_the_first_attempt_in_doubt() {
    run_case(async |context| {
        let error =
            publish_with_injected_errors(&context, Code::KafkaStorageError, Code::InvalidRecord).await;
        assert!(error.is_in_doubt() && error.is_retryable(), "{error:?}");
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn an_unexpected_error_code_is_in_doubt() {
    run_case(async |context| {
        let error =
            publish_with_injected_errors(&context, Code::FencedLeaderEpoch, Code::FencedLeaderEpoch).await;
        assert!(error.is_in_doubt(), "{error:?}");
    });
}
