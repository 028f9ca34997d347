//! Retaining acked messages, and trimming them by age, by size and at a storage limit.

use std::time::Duration;

use consignor::nats::prelude::*;
use consignor_conformance::driver::{
    ResultIndices, create_numbered_batch, create_padded_batch, mark_handler_output,
};
use consignor_conformance::{
    ConsumerDriver, Judge, LogRecorder, Order, Orders, Receipt, Recorder, TestContext, TransportDriver,
    create_orders, run_test, wait_until,
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::judge::StreamJudge;
use crate::server::TestServer;
use crate::support::{GROUP, record_order, to_vec};

/// More than two passes of the trimmer, after which every eligible message would be deleted.
const TRIM_DELAY: Duration = Duration::from_secs(8);

/// Acks the next `count` messages of `subject`, and returns the consumer.
async fn subscribe_and_ack(driver: &TransportDriver, subject: &str, count: usize) -> ConsumerDriver {
    let consumer = driver.subscribe(subject, GROUP).await;
    consumer.receive_and_ack(count).await;
    consumer
}

async fn publish_padded(driver: &TransportDriver, subject: &str, numbers: std::ops::Range<u64>) {
    driver.send_confirmed(create_padded_batch(&[subject], numbers, |_| 1000)).await;
}

async fn wait_for_numbers(judge: &StreamJudge, subject: &str, expected: Vec<u64>) {
    wait_until(&format!("{subject} has {expected:?}"), async || {
        judge.peek_numbers(subject).await == expected
    })
    .await;
}

#[test]
#[ignore = "needs a NATS server"]
fn a_second_group_receives_the_messages_that_the_first_has_acked() {
    run_test(async {
        let context = TestContext::<StreamJudge>::new().await;
        let [first, second] = [(); 2].map(|()| Recorder::default());
        context.broker.publisher().publish_batch::<Orders>(&create_orders(0..1000)).await.unwrap();
        let running = context.start_app(first.clone(), |b| b.include(record_order).build()).await;
        assert_eq!(first.wait_for_sorted(1000).await, to_vec(0..1000));
        sleep(TRIM_DELAY).await;
        running.shutdown().await.unwrap();

        let logs = LogRecorder::start_for_warnings();
        let running =
            context.start_app(second.clone(), |b| b.include(record_order.group("late")).build()).await;
        assert_eq!(second.wait_for_sorted(1000).await, to_vec(0..1000));
        running.shutdown().await.unwrap();
        assert_eq!(logs.find(&["WARN", &context.name]), [""; 0]);
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn an_acked_id_is_still_deduplicated_after_a_restart() {
    run_test(async {
        let mut server = TestServer::start("", "sync_interval: always").await;
        let driver = TransportDriver::new(&NatsBroker::new(&server.url));
        let subject = driver.declare("orders", false).await;
        driver.publish(&subject, [7]).await;
        subscribe_and_ack(&driver, &subject, 1).await.close().await;

        server.kill();
        server.start_process().await;
        TransportDriver::new(&NatsBroker::new(&server.url)).publish(&subject, [7]).await;
        let info =
            StreamJudge::connect_to(&server.url).await.call_api("STREAM.INFO.CONSIGNOR", Value::Null).await;
        assert_eq!(info["state"]["last_seq"], 1);
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn acked_messages_expire_on_an_idle_topic_and_unacked_ones_remain() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let driver = TransportDriver::new(&judge.broker().retain_acked(Duration::from_secs(2)));
        let subject = driver.declare(&judge.format_subject("orders"), false).await;
        driver.publish(&subject, 0..100).await;
        let _consumer = subscribe_and_ack(&driver, &subject, 70).await;
        wait_for_numbers(&judge, &subject, to_vec(70..100)).await;
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn only_messages_older_than_the_retention_time_are_trimmed() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let max_age = Duration::from_secs(10);
        let driver = TransportDriver::new(&judge.broker().retain_acked(max_age));
        let subject = driver.declare(&judge.format_subject("orders"), false).await;
        let other = driver.declare(&judge.format_subject("other"), false).await;
        driver.send(create_numbered_batch(&[&subject, &other], 0..40)).await;
        let consumer = subscribe_and_ack(&driver, &subject, 20).await;
        sleep(max_age).await;
        driver.send(create_numbered_batch(&[&subject, &other], 40..100)).await;
        consumer.receive_and_ack(30).await;
        wait_for_numbers(&judge, &subject, to_vec((40..100).step_by(2))).await;
        assert_eq!(judge.peek_numbers(&other).await.len(), 50);
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn each_topic_keeps_its_newest_acked_messages_up_to_the_size_limit() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let driver = TransportDriver::new(&judge.broker().retain_acked_bytes(100_000));
        let large = driver.declare(&judge.format_subject("large"), false).await;
        let small = driver.declare(&judge.format_subject("small"), false).await;
        publish_padded(&driver, &small, 0..50).await;
        publish_padded(&driver, &large, 0..500).await;
        let _consumers =
            [subscribe_and_ack(&driver, &small, 50).await, subscribe_and_ack(&driver, &large, 400).await];

        let path = format!("STREAM.INFO.{}", judge.stream);
        let request = json!({ "subjects_filter": large });
        let is_trimmed = async || {
            judge.call_api(&path, request.clone()).await["state"]["subjects"][&large].as_u64() < Some(190)
        };
        wait_until("the topic is trimmed", is_trimmed).await;
        let numbers = judge.peek_numbers(&large).await;
        // A stored message has about 1,100 bytes, and the last 100 are unacked.
        assert!((310..330).contains(&numbers[0]), "{numbers:?}");
        assert_eq!((to_vec(numbers[0]..500), to_vec(0..50)), (numbers, judge.peek_numbers(&small).await));
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn nothing_is_trimmed_ahead_of_a_mirror_or_a_source() {
    run_test(async {
        let server = TestServer::start("", "").await;
        let judge = StreamJudge::connect_to(&server.url).await;
        let driver = TransportDriver::new(&judge.broker().retain_acked(Duration::ZERO));
        let mut cases = Vec::new();
        for kind in ["mirror", "sources"] {
            let subject = driver.declare(&judge.format_subject(kind), false).await;
            let origin = json!({ "name": judge.stream, "filter_subject": subject });
            // The copy stalls when it is full.
            let mut config = json!({ "name": kind, "max_msgs": 10, "discard": "new" });
            config[kind] = if kind == "mirror" { origin } else { json!([origin]) };
            judge.call_api(&format!("STREAM.CREATE.{kind}"), config).await;
            driver.publish(&subject, 0..30).await;
            cases.push((subscribe_and_ack(&driver, &subject, 30).await, subject));
        }
        for (consumer, subject) in cases {
            wait_for_numbers(&judge, &subject, to_vec(10..30)).await;
            consumer.close().await;
            assert_eq!(judge.peek_numbers(&subject).await, to_vec(10..30));
        }
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_stream_of_the_previous_release_is_trimmed_and_a_late_group_logs_a_warning() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let logs = LogRecorder::start_for_warnings();
        let [trimmed, untouched] = ["trimmed", "untouched"].map(|name| judge.format_subject(name));
        let config = json!({
            "name": judge.stream, "subjects": [trimmed, untouched], "storage": "file", "retention": "limits",
            "discard": "new", "allow_atomic": true, "allow_batched": true, "metadata": { "consignor.managed": "true" },
        });
        judge.call_api(&format!("STREAM.CREATE.{}", judge.stream), config).await;
        let driver = TransportDriver::new(&judge.broker().retain_acked(Duration::ZERO));
        driver.publish(&untouched, 0..5).await;
        driver.publish(&trimmed, 0..50).await;
        let consumer = driver.subscribe(&trimmed, GROUP).await;
        consumer.ack(&consumer.receive(50).await.1[..40]).await.unwrap();
        wait_for_numbers(&judge, &trimmed, to_vec(40..50)).await;

        driver.subscribe(&untouched, "late").await;
        driver.subscribe(&trimmed, "late").await;
        let warnings = logs.find(&["WARN", "the new group starts without", &judge.stream]);
        assert!(warnings.len() == 1 && warnings[0].contains(&trimmed), "{warnings:?}");
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_late_group_on_a_stream_with_one_subject_logs_the_deleted_count() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let logs = LogRecorder::start_for_warnings();
        let driver = TransportDriver::new(&judge.broker());
        let subject = judge.create_stream("orders", json!({ "max_msgs": 10 })).await;
        driver.publish(&subject, 0..35).await;
        driver.subscribe(&subject, GROUP).await;
        assert_eq!(logs.find(&["WARN", "starts without 25 earlier messages", &subject]).len(), 1);
    });
}

/// Starts one server for each kind of 200 kB limit: the stream's, the account's and the server's.
async fn start_limited_servers() -> Vec<(TestServer, StreamJudge, NatsBroker)> {
    let account = "accounts { shop { jetstream { max_file: 200000 }, users: [{ user: app, password: app }] } }\n\
                   no_auth_user: app";
    let mut cases = Vec::new();
    for (settings, limits) in [("", ""), (account, ""), ("", "max_file_store: 200000")] {
        let server = TestServer::start(settings, limits).await;
        let judge = StreamJudge::connect_to(&server.url).await;
        let broker = if cases.is_empty() { judge.broker().max_bytes(200_000) } else { judge.broker() };
        cases.push((server, judge, broker));
    }
    cases
}

#[test]
#[ignore = "needs a NATS server"]
fn acked_messages_never_cause_a_publish_or_a_commit_to_be_rejected() {
    run_test(async {
        for (index, (_server, judge, broker)) in start_limited_servers().await.into_iter().enumerate() {
            let subscriber = TransportDriver::new(&broker);
            let acked = subscriber.declare(&judge.format_subject("acked"), false).await;
            publish_padded(&subscriber, &acked, 0..120).await;
            subscribe_and_ack(&subscriber, &acked, 110).await.close().await;
            assert_eq!(judge.peek_numbers(&acked).await.len(), 120);

            // No subscriber runs. A limit of the account or the server also applies to another stream.
            let publisher = TransportDriver::new(
                &(if index == 0 { judge.broker() } else { judge.broker().stream("OTHER") }),
            );
            let other = publisher.declare(&judge.format_subject("other"), false).await;
            publish_padded(&publisher, &other, 0..80).await;
            let remaining = judge.peek_numbers(&acked).await;
            assert!(remaining.len() > 60 && remaining == to_vec(remaining[0]..120), "{index}: {remaining:?}");
            publisher.commit(create_padded_batch(&[&other], 80..130, |_| 1000)).await.unwrap();
            assert_eq!(judge.peek_numbers(&other).await, to_vec(0..130));

            let results = publisher.send(create_padded_batch(&[&other], 130..230, |_| 1000)).await;
            let ResultIndices { confirmed, refused, .. } = ResultIndices::new(&results);
            assert!(!refused.is_empty() && confirmed.len() + refused.len() == 100, "{index}: {results:?}");
            assert_eq!(judge.peek_numbers(&other).await.len(), 130 + confirmed.len());
            assert_eq!(
                judge.peek_numbers(&acked).await,
                to_vec(110..120),
                "unacked messages are not trimmed"
            );
        }
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_subscriber_frees_space_for_other_clients() {
    run_test(async {
        let mut cases = Vec::new();
        for (server, judge, broker) in start_limited_servers().await.into_iter().take(2) {
            let driver = TransportDriver::new(&broker);
            let subject = driver.declare(&judge.format_subject("orders"), false).await;
            publish_padded(&driver, &subject, 0..170).await;
            cases.push((subscribe_and_ack(&driver, &subject, 160).await, server, judge, subject));
        }
        for (_consumer, _server, judge, subject) in cases {
            wait_for_numbers(&judge, &subject, to_vec(160..170)).await;
        }
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_forwarding_handler_drains_a_stream_that_its_backlog_has_filled() {
    run_test(async {
        #[subscriber(Orders, reply)]
        async fn create_receipt(order: &Order) -> Receipt {
            Receipt { id: order.id }
        }
        for is_transactional in [false, true] {
            let context = TestContext::<StreamJudge>::new().await;
            let broker = context.wrap_broker(context.judge.broker().max_bytes(250_000));
            broker.publisher().publish_batch::<Orders>(&create_orders(0..3000)).await.unwrap_err();
            let backlog = context.judge.read_numbers(&context.declare_topic("nokey-orders").await).await;
            assert!(backlog.len() > 1000, "{}", backlog.len());

            let running = if is_transactional {
                context
                    .start_app((), |b| {
                        b.include(create_receipt).out_reply(TransactionalPublish).transactional().build()
                    })
                    .await
            } else {
                context.start_app((), |b| b.include(create_receipt).build()).await
            };
            context.wait_until_drained("nokey-orders").await;
            running.shutdown().await.unwrap();
            context.assert_numbers("receipts", backlog).await;
            let info =
                context.judge.call_api(&format!("STREAM.INFO.{}", context.judge.stream), Value::Null).await;
            assert_eq!(info["config"]["max_bytes"], 250_000);
        }
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_limit_that_a_killed_process_left_raised_is_restored() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let config = json!({
            "discard": "new", "max_bytes": 20_000,
            "metadata": { "consignor.managed": "true", "consignor.raised-max-bytes": "10000 20000" },
        });
        let subject = judge.create_stream("raised", config).await;
        let driver = TransportDriver::new(&judge.broker());
        publish_padded(&driver, &subject, 0..15).await;
        let _consumer = driver.subscribe(&subject, GROUP).await;
        let path = format!("STREAM.INFO.{}", judge.find_stream_name(&subject).await);
        let is_restored = async || judge.call_api(&path, Value::Null).await["config"]["max_bytes"] == 10_000;
        wait_until("the limit is restored", is_restored).await;
        assert_eq!(judge.peek_numbers(&subject).await, to_vec(0..15));
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_replicated_stream_frees_space_for_publishes_and_for_handler_output() {
    run_test(async {
        let servers = TestServer::start_cluster().await;
        let judge = StreamJudge::connect_to(&servers[0].url).await;
        let driver = TransportDriver::new(&judge.broker().replicas(3).max_bytes(200_000));
        let input = judge.format_subject("input");
        let output = judge.format_subject("output");
        let is_declared = async || driver.try_declare(&input, false).await.is_ok();
        wait_until("the cluster is available", is_declared).await;
        driver.declare(&output, false).await;
        publish_padded(&driver, &input, 0..100).await;
        let consumer = subscribe_and_ack(&driver, &input, 100).await;
        let has_floor =
            async || judge.fetch_consumer_info(&input, GROUP).await["ack_floor"]["stream_seq"] == 100;
        wait_until("the acks are replicated", has_floor).await;
        publish_padded(&driver, &input, 100..270).await;

        consumer.receive(60).await;
        let create_output =
            |numbers| mark_handler_output(&create_padded_batch(&[&output], numbers, |_| 1000));
        driver.send_confirmed(create_output(0..30)).await;
        driver.commit(create_output(30..60)).await.unwrap();
        assert_eq!(
            [judge.peek_numbers(&input).await, judge.peek_numbers(&output).await],
            [to_vec(100..270), to_vec(0..60)]
        );
        let info = judge.call_api(&format!("STREAM.INFO.{}", judge.stream), Value::Null).await;
        assert_eq!(info["config"]["max_bytes"], 200_000);
    });
}
