//! Deliveries, acks, the prefetch, and failover after a channel is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use consignor::rabbitmq::prelude::*;
use consignor_conformance::driver::REQUEST_TIMEOUT;
use consignor_conformance::{Order, Orders, Recorder, create_orders, wait_until};
use consignor_transport::FetchLimit;
use lapin::BasicProperties;
use lapin::types::{AMQPValue, DecimalValue};

use crate::judge::{create_table, to_long_string};
use crate::support::{
    TestContext, create_proxied_broker, get_exchange_name, publish_orders, record_order_id, subscribe,
};

pub(crate) async fn foreign_metadata_arrives_as_text(context: TestContext) {
    type HeaderMap = BTreeMap<String, String>;
    #[subscriber(Orders)]
    async fn record_headers(_: &Order, State(seen): State<Recorder<HeaderMap>>, ctx: &mut Context<'_>) {
        let headers = ctx.messages()[0].headers().iter();
        seen.push(
            headers.map(|(name, value)| (name.into(), String::from_utf8_lossy(value).into())).collect(),
        );
    }
    let name = context.declare_topic("nokey-orders").await;
    let seen = Recorder::<HeaderMap>::default();
    let running = context.start_app(seen.clone(), |b| b.include(record_headers).build()).await;

    let nested = create_table([(
        "list",
        AMQPValue::FieldArray(vec![AMQPValue::Boolean(true), to_long_string("a")].into()),
    )]);
    let non_text_headers = [
        ("int", AMQPValue::LongLongInt(-7), "-7"),
        ("float", AMQPValue::Float(0.1), "0.1"),
        ("decimal", AMQPValue::DecimalValue(DecimalValue { scale: 2, value: 1999 }), "19.99"),
        ("time", AMQPValue::Timestamp(1_700_000_000), "1700000000"),
        ("void", AMQPValue::Void, ""),
        ("table", AMQPValue::FieldTable(nested), r#"{"list":[true,"a"]}"#),
        ("CC", AMQPValue::FieldArray(vec![to_long_string("other")].into()), r#"["other"]"#),
    ];
    let properties = BasicProperties::default()
        .with_headers(create_table(non_text_headers.iter().map(|(name, value, _)| (*name, value.clone()))))
        .with_content_type("no/such; type=".into())
        .with_timestamp(u64::MAX);
    let body = serde_json::to_vec(&create_orders([1])[0]).unwrap();
    context.judge.publish(&name, &body, properties.clone()).await;

    // Messages in this queue expire immediately, and the server dead-letters them to the topic.
    let expiring_queue = format!("{name}-detour");
    let arguments = create_table([
        ("x-message-ttl", AMQPValue::LongInt(0)),
        ("x-dead-letter-exchange", to_long_string(&name)),
    ]);
    context.judge.add_exchange(&expiring_queue).await;
    context.judge.add_queue(&expiring_queue, &expiring_queue, arguments).await;
    context.judge.publish(&expiring_queue, b"not json", properties).await;
    context.judge.publish(&expiring_queue, &body, BasicProperties::default()).await;

    let [direct, expired] = seen.wait_for_count(2).await.try_into().unwrap();
    let mut expected =
        HeaderMap::from_iter(non_text_headers.map(|(name, _, text)| (name.into(), text.into())));
    expected.insert("content-type".into(), "no/such; type=".into());
    assert_eq!(direct, expected);
    let deaths: serde_json::Value = serde_json::from_str(&expired["x-death"]).unwrap();
    assert_eq!((&deaths[0]["reason"], &deaths[0]["count"]), (&"expired".into(), &1.into()));

    let [dead_letter] =
        context.read_messages(&context.get_dead_letter_topic("nokey-orders"), 1).await.try_into().unwrap();
    assert_eq!(
        (dead_letter.payload.as_deref(), dead_letter.get_header("int")),
        (Some(&b"not json"[..]), Some("-7"))
    );
    assert!(dead_letter.get_header(":x-death").unwrap().contains("expired"));
    context.wait_until_drained("nokey-orders").await;
    running.shutdown().await.unwrap();
}

async fn wait_until_handled(seen: &Recorder, ids: std::ops::Range<u64>) {
    let expected_ids = BTreeSet::from_iter(ids);
    wait_until("all ids are handled", async || {
        expected_ids.is_subset(&BTreeSet::from_iter(seen.wait_for_count(0).await))
    })
    .await;
}

pub(crate) async fn a_connection_loss_loses_no_message(context: TestContext) {
    let (proxy, broker) = create_proxied_broker(&context).await;
    let seen = Recorder::default();
    let app = Consignor::new(AppInfo::new(&context.name, "0")).with_state(seen.clone());
    let running = app.with_broker(broker, |b| b.include(record_order_id).build()).start().await.unwrap();
    for round in 0..3 {
        proxy.close_after_reply_bytes(30_000);
        publish_orders(&context.broker, round * 500..(round + 1) * 500).await;
        wait_until_handled(&seen, 0..(round + 1) * 500).await;
    }
    context.wait_until_drained("nokey-orders").await;
    running.shutdown().await.unwrap();
    assert!(proxy.connection_count() >= 5, "the proxy closed too few connections");
}

pub(crate) async fn a_deleted_queue_is_declared_again(context: TestContext) {
    let name = get_exchange_name(&context, "nokey-orders");
    let [first, second] = [(); 2].map(|()| Recorder::default());
    let first_app = context.start_app(first.clone(), |b| b.include(record_order_id).build()).await;
    let second_app =
        context.start_app(second.clone(), |b| b.include(record_order_id.group("second")).build()).await;
    publish_orders(&context.broker, [0]).await;
    for (queue, seen) in [("~first", first), ("second", second)] {
        seen.wait_for_count(1).await;
        context.judge.delete_queue(&format!("{name}~{queue}")).await;
        let previous_count = seen.wait_for_count(0).await.len();
        wait_until("the group gets messages again", async || {
            let _ = context.broker.publisher().publish::<Orders>(&create_orders([1])[0]).await;
            seen.wait_for_count(0).await.len() > previous_count + 3
        })
        .await;
    }
    first_app.shutdown().await.unwrap();
    second_app.shutdown().await.unwrap();
}

pub(crate) async fn a_consumer_timeout_closes_the_channel_and_not_the_subscription(context: TestContext) {
    #[subscriber(Orders)]
    async fn delay_first_message(order: &Order, State(seen): State<Recorder>) {
        static IS_FIRST: AtomicBool = AtomicBool::new(true);
        if IS_FIRST.swap(false, Ordering::Relaxed) {
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
        seen.push(order.id);
    }
    let name = context.declare_topic("nokey-orders").await;
    context.declare_topic(&context.get_dead_letter_topic("nokey-orders")).await;
    let arguments = create_table([
        ("x-queue-type", to_long_string("quorum")),
        ("x-consumer-timeout", AMQPValue::LongInt(1000)),
    ]);
    context.judge.add_queue(&format!("{name}~{}", context.name), &name, arguments).await;
    publish_orders(&context.broker, 0..3).await;

    let seen = Recorder::default();
    let app = Consignor::new(AppInfo::new(&context.name, "0")).with_state(seen.clone());
    let app = app.with_broker(context.create_broker().topology(Topology::Verify), |b| {
        b.include(delay_first_message).build()
    });
    let running = app.start().await.unwrap();
    assert_eq!(seen.wait_for_count(4).await, [0, 0, 1, 2]);
    context.wait_until_drained("nokey-orders").await;
    running.shutdown().await.unwrap();
}

pub(crate) async fn a_delivery_tag_of_a_closed_channel_acks_nothing(context: TestContext) {
    publish_orders(&context.broker, 0..3).await;
    let consumer = subscribe(&context.broker, "g", Start::Oldest, true).await;
    let (_, stale_positions) = consumer.receive(3).await;
    consumer.try_reset().await.unwrap();
    let (ids, current_positions) = consumer.receive(3).await;
    assert_eq!((ids, current_positions[0].minor), (vec![0, 1, 2], stale_positions[0].minor));
    assert!(matches!(consumer.ack(&stale_positions).await, Err(Error::Connection(_))));
    consumer.ack(&current_positions[1..2]).await.unwrap();
    consumer.try_reset().await.unwrap();
    assert_eq!(consumer.receive(2).await.0, [0, 2]);
}

pub(crate) async fn acks_just_before_a_close_are_kept(context: TestContext) {
    publish_orders(&context.broker, 0..2000).await;
    let consumer = subscribe(&context.broker, &context.name, Start::Oldest, false).await;
    let (_, positions) = consumer.receive(2000).await;
    // With the first message unacked, each ack needs its own frame, which is more than the server forwards at once.
    consumer.ack(&positions[1..]).await.unwrap();
    consumer.close().await;
    assert_eq!(
        context
            .judge
            .count_messages(&format!("{}~~first", get_exchange_name(&context, "nokey-orders")))
            .await,
        Some(1)
    );
}

/// A quorum queue would put the few messages that one consumer requeues after the many that an earlier one requeued.
pub(crate) async fn order_is_preserved_across_consecutive_handovers(context: TestContext) {
    publish_orders(&context.broker, 0..3000).await;
    let mut next_id = 0;
    for (receive_count, ack_count) in [(900, 10), (1, 1), (5, 0), (300, 290), (2, 1), (2698, 0)] {
        let consumer = subscribe(&context.create_broker(), "g", Start::Oldest, true).await;
        let (ids, positions) = consumer.receive(receive_count).await;
        assert_eq!(ids, Vec::from_iter(next_id..next_id + receive_count as u64));
        consumer.ack(&positions[..ack_count]).await.unwrap();
        consumer.close().await;
        next_id += ack_count as u64;
    }
}

pub(crate) async fn a_standby_takes_over_from_a_stalled_replica_in_key_order(context: TestContext) {
    publish_orders(&context.broker, 0..200).await;
    let (proxy, broker) = create_proxied_broker(&context).await;
    let active = subscribe(&broker, &context.name, Start::Oldest, true).await;
    let (_, positions) = active.receive(100).await;
    active.ack(&positions[..30]).await.unwrap();
    let queue = format!("{}~~first", get_exchange_name(&context, "nokey-orders"));
    wait_until("the server has processed the acks", async || {
        context.judge.count_messages(&queue).await == Some(170)
    })
    .await;

    // The standby's topic declares no key, so it depends on the server's keyed marker.
    let seen = Recorder::default();
    let standby = context.start_app(seen.clone(), |b| b.include(record_order_id).build()).await;
    publish_orders(&context.broker, 200..700).await;
    assert_eq!(active.receive(500).await.0, Vec::from_iter(100..600));
    assert_eq!(seen.wait_for_count(0).await.len(), 0);

    proxy.stall_connections();
    assert_eq!(seen.wait_for_count(670).await, Vec::from_iter(30..700));
    standby.shutdown().await.unwrap();
}

pub(crate) async fn a_slow_replica_leaves_the_backlog_to_a_fast_one(context: TestContext) {
    #[subscriber(Orders)]
    async fn block_forever(order: &Order, State(seen): State<Recorder>) {
        seen.push(order.id);
        std::future::pending::<()>().await;
    }
    publish_orders(&context.broker, 0..5000).await;
    let slow = Recorder::default();
    let fast = Recorder::default();
    let slow_app = context.create_app(slow.clone(), |b| b.include(block_forever).build());
    let slow_app = slow_app.shutdown_timeout(Duration::from_secs(1)).start().await.unwrap();
    slow.wait_for_count(1).await;
    let fast_app = context.start_app(fast.clone(), |b| b.include(record_order_id).build()).await;
    fast.wait_for_count(5000 - 16).await;
    let _ = slow_app.shutdown().await;
    assert_eq!(fast.wait_for_sorted(5000).await, Vec::from_iter(0..5000));
    fast_app.shutdown().await.unwrap();
}

pub(crate) async fn growing_message_sizes_shrink_the_prefetch_and_preserve_order(context: TestContext) {
    let broker = context.wrap_broker(RabbitMqBroker::new(&context.judge.url).classic_queues());
    publish_orders(&broker, 0..200).await;
    let consumer = subscribe(&broker, "g", Start::Oldest, false).await;
    consumer.ack(&consumer.receive(200).await.1).await.unwrap();

    // The prefetch has grown during the small messages, and `receive` is not called during the large ones.
    let address = get_exchange_name(&context, "nokey-orders");
    let padding = vec![b' '; 1 << 20];
    for order in create_orders(200..280) {
        let body = [&serde_json::to_vec(&order).unwrap()[..], &padding].concat();
        context.judge.publish(&address, &body, BasicProperties::default()).await;
    }
    consumer.source().revoked().await;
    consumer.try_reset().await.unwrap();
    assert_eq!(consumer.receive(5).await.0, [200, 201, 202, 203, 204]);
    let queue = format!("{address}~~first");
    assert!(context.judge.count_ready(&queue).await >= 80 - 17);
    context.judge.delete_queue(&queue).await;
}

pub(crate) async fn a_current_thread_runtime_can_publish_and_consume(context: TestContext) {
    let broker = context.create_broker();
    let seen = Recorder::default();
    let work = async move || {
        publish_orders(&broker, 0..300).await;
        let app = Consignor::new(AppInfo::new("alone", "0")).with_state(seen.clone());
        let running = app.with_broker(broker, |b| b.include(record_order_id).build()).start().await.unwrap();
        assert_eq!(seen.wait_for_count(300).await, Vec::from_iter(0..300));
        running.shutdown().await.unwrap();
    };
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { tokio::time::timeout(2 * REQUEST_TIMEOUT, work()).await.unwrap() });
    };
    tokio::task::spawn_blocking(run).await.unwrap();
}

pub(crate) async fn an_ack_on_a_lost_connection_fails_and_is_retryable(context: TestContext) {
    publish_orders(&context.broker, 0..2).await;
    let (proxy, broker) = create_proxied_broker(&context).await;
    let consumer = subscribe(&broker, "g", Start::Oldest, true).await;
    let (_, positions) = consumer.receive(2).await;
    proxy.close_connections();
    assert!(consumer.source().receive(FetchLimit::new(1, 1)).await.is_err());
    assert!(consumer.ack(&positions).await.unwrap_err().is_retryable());
    consumer.try_reset().await.unwrap();
    assert_eq!(consumer.receive(2).await.0, [0, 1]);
}
