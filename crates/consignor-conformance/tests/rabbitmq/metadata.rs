//! Properties and headers that are exchanged with pika, through handlers, dead letters and redrives.

use std::collections::BTreeMap;

use consignor::rabbitmq::prelude::*;
use consignor_conformance::{Blobs, Recorder};

use crate::support::TestContext;

/// Each header's name and value, with non-ASCII bytes escaped.
type HeaderMap = BTreeMap<String, String>;

const PYTHON_PRELUDE: &str = r#"
import sys, pika
url, exchange = sys.argv[1:]
channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
channel.confirm_delivery()
def publish(body, routing_key="", **properties):
    channel.basic_publish(exchange, routing_key, body, pika.BasicProperties(**properties))
def print_properties(count):
    for _, (_, p, _) in zip(range(count), channel.consume(exchange + "~~first")):
        print(p.content_type, p.content_encoding, p.correlation_id, p.reply_to, p.type)
"#;

/// Runs `script` with the exchange of `topic`, and returns its output. It acks nothing.
async fn run_pika(context: &TestContext, topic: &str, script: &str) -> String {
    run_pika_at(&context.judge.url, &context.declare_topic(topic).await, script).await
}

pub(crate) async fn run_pika_at(url: &str, exchange: &str, script: &str) -> String {
    let script = format!("{PYTHON_PRELUDE}{script}\nchannel.connection.close()");
    let mut command = tokio::process::Command::new(std::env::var("CONSIGNOR_RABBITMQ_PYTHON").unwrap());
    command.env_clear().args(["-c", &script, url, exchange]).kill_on_drop(true);
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn create_header_map<const N: usize>(headers: [(&str, &str); N]) -> HeaderMap {
    headers.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

/// Records each message's payload and headers, and rejects it unless the payload is `ack`.
#[subscriber(Blobs)]
async fn record_and_reject(
    payload: &Option<Vec<u8>>,
    State(seen): State<Recorder<(String, HeaderMap)>>,
    ctx: &mut Context<'_>,
) -> HandlerOutcome {
    let escape = |bytes: &[u8]| bytes.escape_ascii().to_string();
    let mut headers = HeaderMap::new();
    for (name, value) in ctx.messages()[0].headers().raw() {
        let name = if headers.contains_key(&escape(name)) { "duplicate".into() } else { escape(name) };
        headers.insert(name, escape(value.unwrap_or_default()));
    }
    let payload = escape(payload.as_deref().unwrap_or_default());
    seen.push((payload.clone(), headers));
    if payload == "ack" { HandlerOutcome::ack() } else { HandlerOutcome::reject("rejected by the test") }
}

async fn redrive_all(context: &TestContext) {
    let operator = context.broker.operator();
    let mut reader = operator.dead_letters("blobs", &context.name, &DeadLetter::PerGroup).await.unwrap();
    while let Some(batch) = reader.next().await.unwrap() {
        reader.redrive(&batch).await.unwrap();
    }
    reader.close().await.unwrap();
}

/// Handles `count` messages of `blobs`, and returns their payloads and headers.
async fn handle_all(context: &TestContext, count: usize) -> Vec<(String, HeaderMap)> {
    let seen = Recorder::default();
    let running = context.start_app(seen.clone(), |b| b.include(record_and_reject).build()).await;
    let handled = seen.wait_for_sorted(count).await;
    context.wait_until_drained("blobs").await;
    running.shutdown().await.unwrap();
    handled
}

pub(crate) async fn properties_reach_handlers_dead_letters_and_redrives(context: TestContext) {
    let script = r#"
publish(b"all", content_type="text/csv", content_encoding="gzip", correlation_id="c-1", reply_to="replies", type="order")
publish(b"conflict", type="property", headers={"type": "header"})"#;
    run_pika(&context, "blobs", script).await;
    let all = create_header_map([
        ("content-type", "text/csv"),
        ("content-encoding", "gzip"),
        ("correlation-id", "c-1"),
        ("reply-to", "replies"),
        ("type", "order"),
    ]);
    let conflict = create_header_map([("type", "header"), ("x-amqp-type", "property")]);
    let expected = [("all".to_owned(), all), ("conflict".to_owned(), conflict)];
    let expected_properties = "text/csv gzip c-1 replies order\nNone None None None property\n";

    assert_eq!(handle_all(&context, 2).await, expected);
    assert_eq!(
        run_pika(&context, &context.get_dead_letter_topic("blobs"), "print_properties(2)").await,
        expected_properties
    );
    redrive_all(&context).await;
    assert_eq!(run_pika(&context, "blobs", "print_properties(2)").await, expected_properties);
    assert_eq!(handle_all(&context, 2).await, expected);
}

pub(crate) async fn headers_set_properties_and_arrive_once_under_their_own_names(context: TestContext) {
    let long_value = "x".repeat(256);
    let messages: [&[(&str, &[u8])]; 4] = [
        &[
            ("content-type", b"a"),
            ("content-encoding", b"b"),
            ("correlation-id", b"c"),
            ("reply-to", b"d"),
            ("type", b"e"),
        ],
        &[("content_type", b"a"), ("content_encoding", b"b"), ("correlation_id", b"c"), ("reply_to", b"d")],
        &[("correlation_id", b"underscore"), ("correlation-id", b"hyphen")],
        &[
            ("correlation-id", b"\xff"),
            ("type", long_value.as_bytes()),
            ("reply-to", b"amq.rabbitmq.reply-to"),
        ],
    ];
    let publisher = context.broker.publisher();
    let mut expected = Vec::new();
    for (index, headers) in messages.into_iter().enumerate() {
        let payload = Some(index.to_string().into_bytes());
        let message = publisher.message_for::<Blobs>(&payload);
        let message =
            headers.iter().fold(message, |message, (name, value)| message.header_bytes(name, value));
        message.publish().await.unwrap();
        let escaped =
            headers.iter().map(|(name, value)| (name.to_string(), value.escape_ascii().to_string()));
        expected.push((index.to_string(), HeaderMap::from_iter(escaped)));
    }
    assert_eq!(
        run_pika(&context, "blobs", "print_properties(4)").await,
        "a b c d e\na b c d None\nNone None hyphen None None\nNone None None None None\n"
    );
    assert_eq!(handle_all(&context, 4).await, expected);
}

pub(crate) async fn unparsable_and_oversized_metadata_keeps_its_bytes(context: TestContext) {
    let script = r#"
publish(b"0", correlation_id=b"\xff", content_type="a", timestamp=1, headers={"h": "v"})
publish(b"1", content_type=b"\xf1", content_encoding=b"\xf2", reply_to=b"\xf3", type=b"\xf4", message_id=b"\xf5", app_id=b"\xf6")
publish(b"2", headers={b"\xff": "a", b"\xfe" * 255: 7, b"n\0l": "c"})
publish(b"3", headers={"nested": {b"\xff": True}})
deep = []
for _ in range(99):
    deep = [deep]
publish(b"4", headers={"deep": deep})
publish(b"5", routing_key=b"k\xff")
publish(b"6", headers={"large": "x" * 131000})
publish(b"ack")"#;
    run_pika(&context, "blobs", script).await;
    let encode_array = |depth: u32| [&b"A"[..], &(5 * depth).to_be_bytes()].concat();
    let deep = (0..100).rev().flat_map(encode_array).collect::<Vec<_>>().escape_ascii().to_string();
    let header_maps = [
        create_header_map([("correlation-id", r"\xff"), ("content-type", "a"), ("h", "v")]),
        create_header_map([
            ("content-type", r"\xf1"),
            ("content-encoding", r"\xf2"),
            ("reply-to", r"\xf3"),
            ("type", r"\xf4"),
            ("message-id", r"\xf5"),
            ("app-id", r"\xf6"),
        ]),
        create_header_map([(r"\xff", "a"), (&r"\xfe".repeat(255), "7"), (r"n\x00l", "c")]),
        create_header_map([("nested", r"F\x00\x00\x00\x04\x01\xfft\x01")]),
        create_header_map([("deep", &deep)]),
        create_header_map([("x-routing-key", r"k\xff")]),
        create_header_map([("large", &"x".repeat(131_000))]),
    ];
    let rejected =
        Vec::from_iter(header_maps.into_iter().enumerate().map(|(index, map)| (index.to_string(), map)));

    assert_eq!(handle_all(&context, 8).await, [&rejected[..], &[("ack".into(), HeaderMap::new())]].concat());
    redrive_all(&context).await;
    assert_eq!(handle_all(&context, 7).await, rejected);
}
