//! Send results, and the wire format.

use std::time::Duration;

use consignor::nats::NatsBroker;
use consignor_conformance::driver::{
    ResultIndices, create_batch, create_numbered_batch, create_padded_batch,
};
use consignor_conformance::{Judge, Proxy, TransportDriver, run_test, wait_until};
use consignor_transport::{Error, Fate, FetchLimit, HeaderBuf, Record};
use serde_json::{Value, json};

use crate::judge::StreamJudge;
use crate::server::TestServer;
use crate::support::{GROUP, to_vec};

/// Creates two streams with the same `limits`, without and with fast ingest, and returns their subjects.
async fn create_regular_and_fast_streams(judge: &StreamJudge, limits: Value) -> [String; 2] {
    let mut fast = limits.clone();
    fast["allow_batched"] = true.into();
    [judge.create_stream("regular", limits).await, judge.create_stream("fast", fast).await]
}

#[test]
#[ignore = "needs a NATS server"]
fn only_the_record_that_exceeds_max_payload_with_its_headers_fails() {
    run_test(async {
        let server = TestServer::start("max_payload: 4096", "").await;
        let judge = StreamJudge::connect_to(&server.url).await;
        let proxy = Proxy::start(&server.url).await.unwrap();
        let driver = TransportDriver::new(&NatsBroker::new(proxy.rewrite_url(&server.url)));
        let subject = driver.declare(&judge.format_subject("sizes"), false).await;
        assert_eq!(driver.transport().get_max_record_bytes().await.unwrap(), 4096 - 384);
        let max_payload_bytes = 4096 - format!("NATS/1.0\r\nNats-Msg-Id: {subject} 50\r\n\r\n").len();
        let get_size = |number| match number {
            49 => max_payload_bytes,
            50 | 99 => max_payload_bytes + 1,
            _ => 0,
        };

        let results = driver.send(create_padded_batch(&[&subject], 0..100, get_size)).await;
        let stored = to_vec((0..99).filter(|&number| number != 50));
        assert_eq!(
            ResultIndices::new(&results),
            ResultIndices { confirmed: stored.clone(), not_sent: vec![50, 99], ..Default::default() }
        );
        assert!(matches!(results[50].error(), Some(error @ Error::TooLarge(_)) if !error.is_retryable()));

        let get_size = |number| if number == 102 { max_payload_bytes - 1 } else { 0 };
        let error = driver.commit(create_padded_batch(&[&subject], 100..105, get_size)).await.unwrap_err();
        assert!(matches!(error, Error::TooLarge(_)) && !error.is_in_doubt(), "{error:?}");
        assert_eq!((judge.read_numbers(&subject).await, proxy.connection_count()), (stored, 1));
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_full_stream_rejects_exactly_the_unstored_records_retryably() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let driver = TransportDriver::new(&judge.broker());
        for subject in
            create_regular_and_fast_streams(&judge, json!({ "max_msgs": 600, "discard": "new" })).await
        {
            let results = driver.send(create_numbered_batch(&[&subject], 0..1000)).await;
            assert_eq!(
                ResultIndices::new(&results),
                ResultIndices { confirmed: to_vec(0..600), refused: to_vec(600..1000), ..Default::default() }
            );
            assert!(results.iter().filter_map(Fate::error).all(Error::is_retryable));
            assert_eq!(judge.read_numbers(&subject).await, to_vec(0..600));

            judge
                .call_api(&format!("STREAM.PURGE.{}", judge.find_stream_name(&subject).await), Value::Null)
                .await;
            driver.publish(&subject, 600..1000).await;
            assert_eq!(judge.read_numbers(&subject).await, to_vec(600..1000));
        }
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_rejection_at_any_index_does_not_affect_other_records() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let driver = TransportDriver::new(&judge.broker());
        for subject in create_regular_and_fast_streams(&judge, json!({ "max_msg_size": 500 })).await {
            let mut stored = Vec::new();
            for (first, oversized) in (0..).step_by(40).zip([0, 17, 39]) {
                let get_size = |number| if number == first + oversized { 600 } else { 0 };
                let results =
                    driver.send(create_padded_batch(&[&subject], first..first + 40, get_size)).await;
                let accepted = to_vec((0..40).filter(|&index| index != oversized));
                stored.extend(accepted.iter().map(|index| first + index));
                assert_eq!(
                    ResultIndices::new(&results),
                    ResultIndices { confirmed: accepted, refused: vec![oversized], ..Default::default() }
                );
                assert!(matches!(results[oversized as usize].error(), Some(Error::TooLarge(_))));
            }
            assert_eq!(judge.read_numbers(&subject).await, stored);
        }
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_full_server_rejects_exactly_the_unstored_records_and_can_be_drained() {
    run_test(async {
        let server = TestServer::start("", "max_file_store: 100000").await;
        let judge = StreamJudge::connect_to(&server.url).await;
        let driver = TransportDriver::new(&judge.broker());
        let subject = driver.declare(&judge.format_subject("full"), true).await;
        let results = driver.send(create_padded_batch(&[&subject], 0..200, |_| 1000)).await;
        let stored = judge.read_numbers(&subject).await;
        assert!(
            (1..200).contains(&stored.len())
                && results.iter().filter_map(Fate::error).all(Error::is_retryable)
        );
        assert_eq!(
            ResultIndices::new(&results),
            ResultIndices {
                confirmed: stored.clone(),
                refused: to_vec(stored.len() as u64..200),
                ..Default::default()
            }
        );

        let consumer = driver.subscribe(&subject, GROUP).await;
        consumer.receive_and_ack(stored.len()).await;
        consumer.close().await;
        wait_until("the server has free storage", async || {
            driver.send(create_numbered_batch(&[&subject], [200])).await[0].error().is_none()
        })
        .await;
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn withheld_acks_leave_records_in_doubt_and_a_resend_stores_each_once() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        for subject in create_regular_and_fast_streams(&judge, json!({})).await {
            let proxy = Proxy::start(&judge.url).await.unwrap();
            let driver = TransportDriver::new(&NatsBroker::new(proxy.rewrite_url(&judge.url)));
            driver.publish(&subject, 0..1).await;
            proxy.withhold_replies();
            proxy.exempt_new_connections();
            let results = driver
                .transport()
                .send(create_numbered_batch(&[&subject], 1..51), Duration::from_secs(1))
                .await;
            assert_eq!(
                ResultIndices::new(&results),
                ResultIndices { in_doubt: to_vec(0..50), ..Default::default() }
            );

            driver.publish(&subject, 1..60).await;
            assert_eq!(judge.read_numbers(&subject).await, to_vec(0..60));
        }
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn records_reported_as_not_sent_after_a_connection_loss_are_never_stored() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let proxy = Proxy::start(&judge.url).await.unwrap();
        let driver = TransportDriver::new(&NatsBroker::new(proxy.rewrite_url(&judge.url)));
        let subject = judge.create_stream("interrupted", json!({})).await;
        driver.publish(&subject, [10_000]).await;
        // Fast ingest may ack the whole batch in twenty replies, so the connection must close within the first ten.
        proxy.close_after_reply_bytes(1000);
        let results = driver.send(create_padded_batch(&[&subject], 0..10_000, |_| 1500)).await;
        let ResultIndices { confirmed, refused, in_doubt, .. } = ResultIndices::new(&results);
        // The client may detect the connection loss before it has read the earlier acks.
        assert!(
            refused.is_empty() && !in_doubt.is_empty(),
            "{} confirmed, refused {refused:?}",
            confirmed.len()
        );

        driver.publish(&subject, [10_001]).await;
        let stored = to_vec(judge.read_numbers(&subject).await.into_iter().filter(|&number| number < 10_000));
        assert!(stored.len() >= confirmed.len() && stored.len() <= confirmed.len() + in_doubt.len());
        assert_eq!(stored, to_vec(0..stored.len() as u64), "the stored records have no gap");
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_deleted_stream_rejects_records_until_the_topic_is_declared_again() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let driver = TransportDriver::new(&judge.broker());
        for count in [3, 50] {
            let subject = driver.declare(&judge.format_subject("deleted"), false).await;
            driver.publish(&subject, 0..count).await;
            assert_eq!(judge.read_numbers(&subject).await, to_vec(0..count));
            judge.call_api(&format!("STREAM.DELETE.{}", judge.stream), Value::Null).await;

            let results = driver.send(create_numbered_batch(&[&subject], 0..count)).await;
            assert_eq!(
                ResultIndices::new(&results),
                ResultIndices { refused: to_vec(0..count), ..Default::default() }
            );
            assert!(matches!(results[0].error(), Some(error @ Error::Topology(_)) if error.is_retryable()));
        }
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_core_nats_subscriber_does_not_hide_a_deleted_stream() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let driver = TransportDriver::new(&judge.broker());
        let subject = driver.declare(&judge.format_subject("watched"), false).await;
        let _subscriber = judge.client.subscribe(subject.clone()).await.unwrap();
        judge.call_api(&format!("STREAM.DELETE.{}", judge.stream), Value::Null).await;
        let results = driver
            .transport()
            .send(create_numbered_batch(&[&subject], [0]), Duration::from_millis(500))
            .await;
        let Fate::InDoubt(error) = &results[0] else { panic!("{results:?}") };
        let expected = format!("send to subject {subject:?} timed out (request_timeout = 500ms)");
        assert!(error.is_timeout() && error.to_string().contains(&expected), "{error:?}");
        let results = driver.send(create_numbered_batch(&[&subject], [0])).await;
        assert!(matches!(results[0], Fate::Refused(Error::Topology(_))), "{results:?}");
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn an_id_deduplicates_within_its_topic_only() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let driver = TransportDriver::new(&judge.broker());
        let a = driver.declare(&judge.format_subject("a"), false).await;
        let b = driver.declare(&judge.format_subject("b"), false).await;
        for subject in [&a, &b, &a] {
            driver.publish(subject, 0..30).await;
            driver.commit(create_numbered_batch(&[subject], 30..33)).await.unwrap();
        }
        assert_eq!(
            [judge.read_numbers(&a).await, judge.read_numbers(&b).await],
            [to_vec(0..33), to_vec(0..33)]
        );
        let deliveries =
            driver.subscribe(&b, GROUP).await.try_fetch(FetchLimit::new(1, 4 << 20)).await.unwrap();
        assert_eq!(deliveries.records().get(0).id, b"0");
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn only_bytes_that_nats_cannot_represent_are_escaped() {
    run_test(async {
        let judge = StreamJudge::connect().await;
        let driver = TransportDriver::new(&judge.broker());
        let subject = driver.declare(&judge.format_subject("wire"), false).await;
        let written =
            [("Nats-Rollup", "all"), ("plain", "größe 1"), ("padded", " a"), ("x-message-tombstone", "")];
        let [mut headers, mut null] = [(); 2].map(|()| HeaderBuf::default());
        written.iter().for_each(|(name, value)| headers.set(name, value.as_bytes()));
        null.push(b"null", None);
        let record = Record {
            topic: &subject,
            id: b"one",
            key: Some(b"\xff"),
            headers: headers.view(),
            payload: None,
        };
        let results = driver.send(create_batch([Record { headers: null.view(), ..record }, record])).await;
        assert_eq!(
            ResultIndices::new(&results),
            ResultIndices { confirmed: vec![1], not_sent: vec![0], ..Default::default() }
        );

        let (mut lines, payload) = judge.read_raw(&subject).await.remove(0);
        lines.sort();
        let expected = [
            &format!("Nats-Msg-Id: {subject} one"),
            "consignor-b64-TmF0cy1Sb2xsdXA: all",
            "consignor-b64-eC1tZXNzYWdlLXRvbWJzdG9uZQ: ",
            "padded: consignor-b64-IGE",
            "plain: größe 1",
            "x-message-key: consignor-b64-_w",
            "x-message-tombstone: 1",
        ];
        assert_eq!((lines, payload), (expected.map(String::from).to_vec(), vec![]));

        let deliveries =
            driver.subscribe(&subject, GROUP).await.try_fetch(FetchLimit::new(1, 4 << 20)).await.unwrap();
        let read = deliveries.records().get(0);
        assert_eq!((read.id, read.key, read.payload), (record.id, record.key, None));
        assert_eq!(read.headers.iter().count(), written.len());
        written.iter().for_each(|(name, value)| assert_eq!(read.headers.get_str(name), Some(*value)));
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_wrong_password_is_a_permanent_error_that_omits_the_password() {
    run_test(async {
        let server = TestServer::start(r#"authorization { user: app, password: "p@ss" }"#, "").await;
        let create_broker =
            |password| NatsBroker::new(server.url.replace("//", &format!("//app:{password}@")));
        TransportDriver::new(&create_broker("p%40ss")).declare("allowed", false).await;
        let wrong = create_broker("hunter2");
        let error = TransportDriver::new(&wrong).try_declare("denied", false).await.unwrap_err();
        assert!(!error.is_retryable() && error.to_string().contains("rejected the credentials"), "{error}");
        assert!(!format!("{error:?} {wrong:?}").contains("hunter2"));
    });
}
