//! Trace context across the broker. It is a separate test binary, since the tracing subscriber is global.

#![cfg(feature = "otel")]

use consignor::memory::prelude::*;
use consignor::testing::TestApp;
use opentelemetry::trace::{SpanKind, TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider};
use serde::{Deserialize, Serialize};
use tracing::Instrument;
use tracing_subscriber::prelude::*;

#[derive(Serialize, Deserialize, Topic)]
#[topic("orders")]
struct Order(u64);

#[derive(Serialize, Deserialize, Topic)]
#[topic("receipts")]
struct Receipt(u64);

#[derive(Serialize, Topic)]
#[topic("debits")]
struct Debit(u64);

#[derive(OutSlot)]
#[publishes(Debit)]
struct Books;

#[subscriber(Order, reply)]
async fn book_order(
    order: &Order,
    Out(books): Out<impl TransactionalPublisher, Books>,
) -> Result<Receipt, HandlerOutcome> {
    if order.0 == 2 {
        return Err(HandlerOutcome::reject("two"));
    }
    let scope = books.begin().await.unwrap();
    scope.publish::<Debit>(&Debit(order.0)).await.unwrap();
    let _ = scope.commit_and_ack();
    Ok(Receipt(order.0))
}

#[subscriber(Order)]
async fn count_orders(_: &[Order]) {}

async fn run_app() -> TestApp {
    let broker = MemoryBroker::new();
    for id in [1, 2] {
        let publisher = broker.publisher();
        publisher
            .message(&Order(id))
            .id(id)
            .publish()
            .instrument(tracing::info_span!("request"))
            .await
            .unwrap();
    }
    let app = |broker| {
        Consignor::new(AppInfo::new("shop", "1")).with_broker(broker, |b| {
            b.include(book_order).out(Books, TransactionalPublish);
            b.include(count_orders.group("counter"));
        })
    };
    let test = TestApp::start_on(broker, app).await.unwrap();
    test.idle().await.unwrap();
    test
}

#[tokio::test]
async fn a_trace_follows_its_message_and_does_not_change_derived_ids() {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    tracing_subscriber::registry()
        .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("test")))
        .init();

    let test = run_app().await;
    let list_trace_ids = |topic| -> Vec<String> {
        let messages = test.broker().messages(topic);
        messages
            .iter()
            .map(|message| message.headers.view().get_str("traceparent").unwrap()[3..35].into())
            .collect()
    };
    let orders = list_trace_ids("orders");
    assert_ne!(orders[0], orders[1]);
    assert_eq!([list_trace_ids("receipts"), list_trace_ids("debits")], [&orders[..1]; 2]);
    assert_eq!(list_trace_ids("orders.dead-letters.shop"), orders[1..]);

    let spans = exporter.get_finished_spans().unwrap();
    let find_spans = |name: &'static str| spans.iter().filter(move |span| span.name == name);
    let send = find_spans("send orders").next().unwrap();
    let child =
        find_spans("process orders").find(|span| span.parent_span_id == send.span_context.span_id()).unwrap();
    assert_eq!((&send.span_kind, &child.span_kind), (&SpanKind::Producer, &SpanKind::Consumer));
    for (key, value) in [
        ("messaging.system", "memory"),
        ("messaging.consumer.group.name", "shop"),
        ("messaging.message.id", "1"),
    ] {
        assert!(
            child.attributes.iter().any(|found| found.key.as_str() == key && found.value.as_str() == value),
            "{key}"
        );
    }
    let batch = find_spans("process orders").find(|span| !span.links.is_empty()).unwrap();
    assert_eq!(
        Vec::from_iter(batch.links.iter().map(|link| link.span_context.trace_id().to_string())),
        orders
    );

    let first = test.broker().messages("debits").remove(0);
    let second = run_app().await.broker().messages("debits").remove(0);
    assert!(first.id == second.id && first.headers != second.headers);
}
