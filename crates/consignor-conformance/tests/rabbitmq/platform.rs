//! Interoperability: existing exchanges, other clients, seed lists and the backlog metric.

use consignor::rabbitmq::prelude::*;
use consignor_conformance::platform::{assert_python_interop, bind_unreachable_seeds};
use consignor_conformance::{Judge, Order, Orders, create_orders, wait_until};

use crate::support::{TestContext, publish_orders, subscribe, take_ids};

pub(crate) async fn unreachable_seeds_are_skipped(context: TestContext) {
    let (_listeners, seeds) = bind_unreachable_seeds().await;
    let broker =
        context.wrap_broker(RabbitMqBroker::new(context.judge.url.replace('@', &format!("@{seeds},"))));
    publish_orders(&broker, 0..3).await;
    assert_eq!(subscribe(&broker, "group", Start::Oldest, false).await.receive(3).await.0, [0, 1, 2]);
}

pub(crate) async fn the_backlog_counts_what_the_group_has_not_acked(context: TestContext) {
    assert_eq!(context.judge.broker().core().transport().system(), "rabbitmq");
    publish_orders(&context.broker, 0..100).await;
    let consumer = subscribe(&context.broker, "group", Start::Oldest, false).await;
    consumer.ack(&consumer.receive(5).await.1[..2]).await.unwrap();
    wait_until("the backlog excludes the acked messages", async || {
        consumer.source().backlog().await.unwrap() == Some(98)
    })
    .await;
}

pub(crate) async fn each_routing_key_source_gives_per_record_results(context: TestContext) {
    let exchange = &context.name;
    let queue = &format!("{}-eu", context.name);
    context.judge.add_binding(exchange, "*.eu", queue).await;
    let broker = (context.judge.broker())
        .existing_exchange("nokey-orders", exchange, RoutingKey::Header("route".into()))
        .existing_exchange("orders", exchange, RoutingKey::Key)
        .existing_exchange("fixed", exchange, RoutingKey::Fixed("fixed.eu".into()))
        .existing_exchange("direct", "", RoutingKey::Fixed(queue.clone()));
    let publisher = broker.publisher();
    let mut batch = create_orders(0..9);

    let routed = publisher.batch::<Orders>(&batch).each(|order, m| match order.id {
        0 | 4 => m.header("route", "order.eu"),
        1 => m.header("route", "order.us"),
        2 => m,
        3 => m.header("route", "x".repeat(256)),
        5 => m.to("fixed"),
        _ => m.to("direct"),
    });
    let failure = routed.publish_each().await.unwrap_err();
    assert_eq!((failure.succeeded(), failure.permanent(), failure.in_doubt()), (6, &[2, 3][..], &[][..]));
    assert!(matches!(failure.error_at(1), Some(Error::Topology(_))), "{failure}");
    let mut stored = take_ids(&context, queue).await;
    stored.sort_unstable();
    assert_eq!(stored, [0, 4, 5, 6, 7, 8]);

    batch[0].customer = "ada.eu".into();
    publisher.publish::<Order>(&batch[0]).await.unwrap();
    assert_eq!(context.judge.take_messages(queue).await[0].routing_key.as_str(), "ada.eu");
}

const PIKA: &str = r#"
import sys, pika
url, ours, theirs = sys.argv[1:]
channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
for _, (_, p, body) in zip(range(2), channel.consume(ours + "~~first", auto_ack=True)):
    print(p.message_id, p.headers["x-message-key"], p.headers["origin"], None if "x-message-tombstone" in p.headers else body.decode())
channel.confirm_delivery()
for id, body, more in [("py-0", b"hello", {}), ("py-1", b"", {"x-message-tombstone": True})]:
    channel.basic_publish(theirs, "", body, pika.BasicProperties(message_id=id, headers={"x-message-key": "k", "origin": "python", **more}))
channel.connection.close()
"#;

pub(crate) async fn pika_reads_and_writes_the_same_messages(context: TestContext) {
    assert_python_interop(&context, "CONSIGNOR_RABBITMQ_PYTHON", &context.judge.url, PIKA).await;
}
