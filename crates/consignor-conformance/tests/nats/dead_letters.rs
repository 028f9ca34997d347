//! The stream and the size limit of dead-lettered messages.

use std::time::Duration;

use consignor::DeadLetter;
use consignor::nats::prelude::*;
use consignor_conformance::{
    Judge, LogRecorder, Order, Orders, RawMessage, TestContext, run_test, wait_until,
};
use serde_json::{Value, json};

use crate::judge::StreamJudge;

#[subscriber(Orders)]
async fn ignore_order(_: &Order) {}

async fn start_app(context: &TestContext<StreamJudge>, broker: NatsBroker) -> Result<Running, Error> {
    let app = Consignor::new(AppInfo::new(&context.name, "0"));
    app.with_broker(context.wrap_broker(broker), |b| b.include(ignore_order).build()).start().await
}

/// Counts through the operator API.
async fn count_dead_letters(context: &TestContext<StreamJudge>) -> usize {
    let operator = context.create_broker().operator();
    let mut dead_letters =
        operator.dead_letters("nokey-orders", &context.name, &DeadLetter::PerGroup).await.unwrap();
    let mut count = 0;
    while let Some(page) = dead_letters.next().await.unwrap() {
        count += page.len();
    }
    count
}

#[test]
#[ignore = "needs a NATS server"]
fn external_messages_at_max_payload_are_dead_lettered() {
    run_test(async {
        let context = TestContext::<StreamJudge>::new().await;
        let subject = context.declare_topic("nokey-orders").await;
        let max_payload = context.judge.client.max_payload();
        context.judge.client.request(subject.clone(), vec![b'a'; max_payload].into()).await.unwrap();
        // The second header's name is longer when it is escaped.
        for (name, byte) in [("origin", b'b'), ("Nats-Origin", b'c')] {
            let payload = vec![byte; max_payload - format!("NATS/1.0\r\n{name}: erp\r\n\r\n").len()];
            let headers = vec![(name.to_owned(), b"erp".to_vec())];
            context.judge.write(&subject, RawMessage { headers, ..RawMessage::new(payload) }).await;
        }

        let running = start_app(&context, context.judge.broker()).await.unwrap();
        context.wait_until_drained("nokey-orders").await;
        running.shutdown().await.unwrap();
        let originals = context.judge.read_raw(&subject).await;
        let mut dead_letters = context
            .judge
            .read_raw(&context.declare_topic(&context.get_dead_letter_topic("nokey-orders")).await)
            .await;
        dead_letters.sort_by_key(|(_, payload)| payload[0]);
        assert!(
            dead_letters
                .iter()
                .map(|dead_letter| &dead_letter.1)
                .eq(originals.iter().map(|original| &original.1))
        );
        assert_eq!(dead_letters[1].0, ["origin: erp"]);
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn dead_letters_do_not_expire_with_the_retention_time() {
    run_test(async {
        let context = TestContext::<StreamJudge>::new().await;
        let running =
            start_app(&context, context.judge.broker().retention(Duration::from_secs(3))).await.unwrap();
        let subject = context.declare_topic("nokey-orders").await;
        context.judge.write(&subject, RawMessage::new("not JSON")).await;
        context.read_messages(&context.get_dead_letter_topic("nokey-orders"), 1).await;
        running.shutdown().await.unwrap();

        context.judge.write(&subject, RawMessage::new("newer than the dead letter")).await;
        wait_until("the topic's messages have expired", async || {
            context.judge.read_raw(&subject).await.is_empty()
        })
        .await;
        assert_eq!(count_dead_letters(&context).await, 1);
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn dead_letters_in_a_stream_with_a_retention_time_remain_readable() {
    run_test(async {
        let context = TestContext::<StreamJudge>::new().await;
        let logs = LogRecorder::start_for_warnings();
        let [subject, dead_letters] = ["nokey-orders".into(), context.get_dead_letter_topic("nokey-orders")]
            .map(|topic| format!("{}-{topic}", context.name));
        // The configuration of a stream that the previous release created.
        let config = json!({
            "name": context.judge.stream, "subjects": [subject, dead_letters], "discard": "new",
            "max_age": 3_600_000_000_000_u64, "metadata": { "consignor.managed": "true" },
        });
        context.judge.call_api(&format!("STREAM.CREATE.{}", context.judge.stream), config).await;
        context.judge.write(&dead_letters, RawMessage::new("an earlier dead letter")).await;
        context.judge.write(&subject, RawMessage::new("not JSON")).await;

        let running =
            start_app(&context, context.judge.broker().retention(Duration::from_hours(1))).await.unwrap();
        context.wait_until_drained("nokey-orders").await;
        running.shutdown().await.unwrap();
        assert_eq!(count_dead_letters(&context).await, 2);
        assert_eq!(logs.find(&["WARN", "`max_age` deletes dead letters", &dead_letters]).len(), 1);
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn a_stream_that_would_discard_dead_letters_is_rejected() {
    run_test(async {
        let context = TestContext::<StreamJudge>::new().await;
        let subjects = ["", ".>"].map(|suffix| format!("{}-nokey-orders{suffix}", context.name));
        let config = json!({ "name": context.name, "subjects": subjects, "retention": "interest" });
        context.judge.call_api(&format!("STREAM.CREATE.{}", context.name), config).await;
        let error = start_app(&context, context.judge.broker()).await.unwrap_err();
        assert!(
            error.to_string().contains("discard every dead-lettered message") && !error.is_retryable(),
            "{error:?}"
        );
        context.judge.call_api(&format!("STREAM.DELETE.{}", context.name), Value::Null).await;
    });
}
