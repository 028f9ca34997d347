//! Externally managed streams and consumers: each setting either works, or is rejected at start-up.

use std::time::{Duration, SystemTime};

use consignor::nats::prelude::*;
use consignor_conformance::{Judge, LogRecorder, Orders, RawMessage, Recorder, create_orders, run_test};
use serde_json::{Value, json};

use crate::judge::StreamJudge;
use crate::support::{record_order, to_vec};

/// An externally managed stream for the topic `nokey-orders`, and a broker that is mapped onto it.
struct ExternalStream {
    judge: StreamJudge,
    subject: String,
    stream: String,
    broker: NatsBroker,
}

impl ExternalStream {
    /// `{}` in the configuration is replaced by the prefix of this test's subjects.
    async fn create(config: Value) -> Self {
        let judge = StreamJudge::connect().await;
        let subject = judge.create_stream("orders", substitute_prefix(&judge, &config)).await;
        let stream = judge.find_stream_name(&subject).await;
        let prefix = judge.stream.clone();
        let broker = judge.broker().rename(move |topic| format!("{prefix}.{}", topic.replace("nokey-", "")));
        Self { judge, subject, stream, broker }
    }

    async fn with_consumer(mut self, config: Value) -> Self {
        let mut config = substitute_prefix(&self.judge, &config);
        config["durable_name"] = "external".into();
        config["ack_policy"] = "explicit".into();
        let request = json!({ "stream_name": self.stream, "config": config });
        self.judge.call_api(&format!("CONSUMER.CREATE.{}.external", self.stream), request).await;
        self.broker = self.broker.existing_consumer(&self.subject, "shop", "external");
        self
    }

    async fn start_app(&self, group: &str, start: Start, seen: &Recorder) -> Result<Running, Error> {
        let app = Consignor::new(AppInfo::new(group, "0")).with_state(seen.clone());
        app.with_broker(self.broker.clone(), |b| b.include(record_order.start_at(start)).build())
            .start()
            .await
    }

    /// One of the messages is larger than any `max_bytes` in these tests.
    async fn assert_delivers(&self) {
        let seen = Recorder::default();
        let mut batch = create_orders(0..30);
        batch[11].note = "x".repeat(20_000);
        let running = self.start_app("shop", Start::Oldest, &seen).await.unwrap();
        self.broker.publisher().publish_batch::<Orders>(&batch).await.unwrap();
        assert_eq!(seen.wait_for_sorted(30).await, to_vec(0..30));
        running.shutdown().await.unwrap();
    }

    async fn assert_rejected(&self, group: &str, start: Start, expected: &[&str]) {
        let error = self.start_app(group, start, &Recorder::default()).await.unwrap_err();
        let has_all = expected.iter().all(|part| error.to_string().contains(part));
        assert!(has_all && !error.is_retryable(), "{error:?}");
    }
}

fn substitute_prefix(judge: &StreamJudge, config: &Value) -> Value {
    serde_json::from_str(&config.to_string().replace("{}.", &format!("{}.", judge.stream))).unwrap()
}

const MINUTE_NANOS: u64 = 60_000_000_000;

#[test]
#[ignore = "needs a NATS server"]
fn an_inherited_inactive_threshold_is_rejected_where_it_would_lose_messages() {
    run_test(async {
        let limits = json!({ "inactive_threshold": MINUTE_NANOS });
        let interest =
            ExternalStream::create(json!({ "retention": "interest", "consumer_limits": limits })).await;
        interest.assert_rejected("shop", Start::Oldest, &["inactive_threshold", "consumer_limits"]).await;
        let info = interest.judge.call_api(&format!("STREAM.INFO.{}", interest.stream), Value::Null).await;
        assert_eq!(info["state"]["consumer_count"], 0);

        let retaining = ExternalStream::create(json!({ "consumer_limits": limits })).await;
        retaining.assert_rejected("shop", Start::Newest, &["inactive_threshold", "Start::Oldest"]).await;
        retaining.assert_delivers().await;
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_subject_transform_needs_a_consumer_of_the_stored_subject() {
    run_test(async {
        let config = json!({ "subject_transform": { "src": "{}.orders", "dest": "{}.stored" } });
        let setup = ExternalStream::create(config.clone()).await;
        setup.assert_rejected("shop", Start::Oldest, &["subject_transform", "existing_consumer"]).await;
        setup.with_consumer(json!({ "filter_subject": "{}.stored" })).await.assert_delivers().await;

        let setup = ExternalStream::create(config)
            .await
            .with_consumer(json!({ "filter_subject": "{}.orders" }))
            .await;
        setup.assert_rejected("shop", Start::Oldest, &["subject_transform"]).await;
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn consumers_with_priority_groups_or_pull_limits_deliver() {
    run_test(async {
        for config in [
            json!({ "priority_groups": ["eu"], "priority_policy": "overflow" }),
            json!({ "priority_groups": ["eu"], "priority_policy": "prioritized" }),
            json!({ "max_batch": 3, "max_bytes": 2000, "max_expires": 100_000_000 }),
            json!({ "max_ack_pending": 2, "max_waiting": 1, "replay_policy": "original" }),
        ] {
            ExternalStream::create(json!({})).await.with_consumer(config).await.assert_delivers().await;
        }
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn consumers_that_would_stall_or_lose_messages_are_rejected() {
    run_test(async {
        for (config, expected) in [
            (json!({ "priority_groups": ["eu"], "priority_policy": "pinned_client" }), "pinned_client"),
            (json!({ "headers_only": true }), "payloads"),
            (json!({ "max_deliver": 3 }), "limit deliveries"),
        ] {
            let setup = ExternalStream::create(json!({})).await.with_consumer(config).await;
            setup.assert_rejected("shop", Start::Oldest, &[expected]).await;
        }
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn interest_work_queue_and_republishing_streams_deliver() {
    run_test(async {
        ExternalStream::create(json!({ "retention": "interest" })).await.assert_delivers().await;
        let republish = json!({ "republish": { "src": "{}.orders", "dest": "{}.copies" } });
        ExternalStream::create(republish).await.assert_delivers().await;

        let queue = ExternalStream::create(json!({ "retention": "workqueue" })).await;
        queue.assert_rejected("shop", Start::Newest, &["work-queue", "Start::Oldest"]).await;
        queue.assert_delivers().await;
        queue.assert_rejected("second", Start::Oldest, &["work-queue", "existing_consumer"]).await;
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn streams_that_store_or_confirm_nothing_are_rejected() {
    run_test(async {
        ExternalStream::create(json!({ "no_ack": true }))
            .await
            .assert_rejected("shop", Start::Oldest, &["no_ack"])
            .await;

        let mut setup = ExternalStream::create(json!({})).await;
        let mirror = format!("{}-mirror", setup.judge.stream);
        let config = json!({ "name": mirror, "mirror": { "name": setup.stream } });
        setup.judge.call_api(&format!("STREAM.CREATE.{mirror}"), config).await;
        setup.broker = setup.broker.stream(mirror);
        setup.assert_rejected("shop", Start::Oldest, &["is a mirror", ".stream(..)"]).await;
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_sealed_stream_delivers_its_backlog_and_rejects_publishes() {
    run_test(async {
        let setup = ExternalStream::create(json!({})).await;
        let seen = Recorder::default();
        setup
            .judge
            .write(&setup.subject, RawMessage::new(serde_json::to_vec(&create_orders([3])[0]).unwrap()))
            .await;
        let config = json!({ "name": setup.stream, "subjects": [setup.subject], "sealed": true });
        setup.judge.call_api(&format!("STREAM.UPDATE.{}", setup.stream), config).await;

        let running = setup.start_app("shop", Start::Oldest, &seen).await.unwrap();
        assert_eq!(seen.wait_for_count(1).await, [3]);
        let error = setup.broker.publisher().publish::<Orders>(&create_orders([4])[0]).await.unwrap_err();
        assert!(!error.is_retryable() && error.to_string().contains("sealed"), "{error:?}");
        running.shutdown().await.unwrap();
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_paused_consumer_is_logged_and_delivers_when_it_resumes() {
    run_test(async {
        let logs = LogRecorder::start_for_warnings();
        let seen = Recorder::default();
        let year = 1971 + SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() / (365 * 86_400);
        let pause = json!({ "pause_until": format!("{year}-12-31T00:00:00Z") });
        let setup = ExternalStream::create(json!({})).await.with_consumer(pause).await;
        setup.broker.publisher().publish_batch::<Orders>(&create_orders(0..5)).await.unwrap();
        let running = setup.start_app("shop", Start::Oldest, &seen).await.unwrap();
        // Longer than a pull and its timeout.
        tokio::time::sleep(Duration::from_secs(8)).await;

        setup.judge.call_api(&format!("CONSUMER.PAUSE.{}.external", setup.stream), json!({})).await;
        assert_eq!(seen.wait_for_sorted(5).await, to_vec(0..5));
        running.shutdown().await.unwrap();
        assert_eq!(logs.find(&["WARN", "is paused", &setup.stream]).len(), 1);
        assert_eq!(logs.find(&["WARN", "reconnecting", &setup.subject]), [""; 0]);
    });
}
