//! The holding queue, and the queues of groups.

use consignor::rabbitmq::prelude::*;
use consignor_conformance::{Judge, Orders, Receipt, Recorder, create_orders};
use futures_util::future::join_all;

use crate::support::{
    TestContext, create_limit_arguments, get_exchange_name, publish_orders, record_order_id, subscribe,
};

pub(crate) async fn the_first_group_gets_the_backlog_ahead_of_newer_messages(context: TestContext) {
    publish_orders(&context.broker, 0..50).await;
    let replica = context.create_broker();
    let (first, ()) = tokio::join!(subscribe(&replica, "first", Start::Oldest, false), async {
        for id in 50..150 {
            publish_orders(&context.broker, [id]).await;
        }
    });
    let second = subscribe(&context.create_broker(), "second", Start::Oldest, false).await;
    publish_orders(&context.create_broker(), 150..160).await;
    assert_eq!(first.receive(160).await.0, Vec::from_iter(0..160));
    assert_eq!(second.receive(10).await.0, Vec::from_iter(150..160));

    // The group keeps its queue, regardless of its `start`.
    first.close().await;
    let restarted = subscribe(&context.create_broker(), "first", Start::Newest, false).await;
    assert_eq!(restarted.receive(160).await.0.len(), 160);
}

pub(crate) async fn one_of_several_groups_that_start_at_once_gets_the_backlog(context: TestContext) {
    let name = get_exchange_name(&context, "nokey-orders");
    publish_orders(&context.broker, 0..20).await;
    let join = async |group| subscribe(&context.create_broker(), group, Start::Oldest, false).await;
    let _consumers = join_all(["a", "b", "c", "a", "b", "c"].map(join)).await;
    publish_orders(&context.create_broker(), 20..25).await;

    let mut totals = Vec::new();
    for queue in ["a", "b", "c", "~first"] {
        totals.push(context.judge.count_messages(&format!("{name}~{queue}")).await);
    }
    totals[..3].sort();
    assert_eq!(totals, [None, Some(5), Some(5), Some(25)]);
}

pub(crate) async fn a_group_that_starts_at_newest_skips_the_backlog_and_stops_its_growth(
    context: TestContext,
) {
    publish_orders(&context.broker, 0..5).await;
    let newest = subscribe(&context.create_broker(), "newest", Start::Newest, false).await;
    let publisher = context.create_broker();
    publisher.declare::<Orders>().await.unwrap();
    publish_orders(&publisher, 5..10).await;
    assert_eq!(newest.receive(5).await.0, [5, 6, 7, 8, 9]);
    assert_eq!(
        context
            .judge
            .count_messages(&format!("{}~~first", get_exchange_name(&context, "nokey-orders")))
            .await,
        Some(5)
    );

    let oldest = subscribe(&context.create_broker(), "oldest", Start::Oldest, false).await;
    publish_orders(&publisher, [10]).await;
    assert_eq!(oldest.receive(6).await.0, [0, 1, 2, 3, 4, 10]);
}

pub(crate) async fn an_interrupted_adoption_of_the_holding_queue_is_completed(context: TestContext) {
    let name = get_exchange_name(&context, "nokey-orders");
    publish_orders(&context.broker, 0..3).await;
    // A group has bound the holding queue, and crashed before claiming it.
    context.judge.bind_queue(&format!("{name}~~first"), &name).await;
    publish_orders(&context.broker, 3..6).await;
    let consumer = subscribe(&context.create_broker(), "first", Start::Oldest, false).await;
    publish_orders(&context.broker, 6..9).await;
    assert_eq!(consumer.receive(9).await.0, Vec::from_iter(0..9));
    assert_eq!(context.judge.unacked(&name, "first").await, 9);
}

pub(crate) async fn classic_queues_are_declared_on_request_and_shared_with_other_services(
    context: TestContext,
) {
    let classic = context.wrap_broker(context.judge.broker().classic_queues());
    let name = get_exchange_name(&context, "nokey-orders");
    publish_orders(&classic, 0..500).await;
    let seen = Recorder::default();
    let running = context.start_app(seen.clone(), |b| b.include(record_order_id).build()).await;
    assert_eq!(seen.wait_for_count(500).await, Vec::from_iter(0..500));
    context.wait_until_drained("nokey-orders").await;
    running.shutdown().await.unwrap();

    subscribe(&classic, "classic", Start::Oldest, false).await;
    subscribe(&context.broker, "default", Start::Oldest, false).await;
    for (queue, kind) in [("~first", "classic"), ("classic", "classic"), ("default", "quorum")] {
        assert_eq!(
            context.judge.get_queue_type(&format!("{name}~{queue}")).await,
            format!("rabbit_{kind}_queue")
        );
    }
}

pub(crate) async fn replicas_and_retention_apply_to_new_queues(context: TestContext) {
    let broker = context.judge.broker().replicas(1).retention(std::time::Duration::from_secs(3600));
    publish_orders(&context.wrap_broker(broker), 0..3).await;
    let queue = format!("{}~~first", get_exchange_name(&context, "nokey-orders"));
    for (argument, value) in [("x-quorum-initial-group-size", "1"), ("x-message-ttl", "3600000")] {
        let lookup =
            format!(r#"element(2, rabbit_misc:table_lookup(amqqueue:get_arguments(Q), <<"{argument}">>))"#);
        assert_eq!(context.judge.eval_on_queue(&queue, &lookup).await, value);
    }
}

pub(crate) async fn a_queue_with_other_settings_is_used_only_under_verify(context: TestContext) {
    let name = context.declare_topic("nokey-orders").await;
    context
        .judge
        .add_queue(&format!("{name}~{}", context.name), &name, create_limit_arguments("quorum", 100))
        .await;
    let seen = Recorder::default();
    let error =
        context.create_app(seen.clone(), |b| b.include(record_order_id).build()).start().await.unwrap_err();
    assert!(matches!(error, Error::Topology(_)) && error.to_string().contains("Topology::Verify"), "{error}");

    let app = Consignor::new(AppInfo::new(&context.name, "0")).with_state(seen.clone());
    let app = app.with_broker(context.create_broker().topology(Topology::Verify), |b| {
        b.include(record_order_id).build()
    });
    let running = app.start().await.unwrap();
    publish_orders(&context.broker, 0..3).await;
    assert_eq!(seen.wait_for_count(3).await, [0, 1, 2]);
    running.shutdown().await.unwrap();
}

pub(crate) async fn a_tail_is_never_the_only_bound_queue(context: TestContext) {
    let operator = context.broker.operator();
    context.judge.add_exchange(&get_exchange_name(&context, "foreign")).await;
    let error = operator.read("foreign", consignor::View::New).await.err().unwrap();
    assert!(error.to_string().contains("no known queue"), "{error}");

    let consumer = subscribe(&context.broker, "only", Start::Newest, false).await;
    let mut reader = operator.read("nokey-orders", consignor::View::New).await.unwrap();
    consumer.close().await;
    context.judge.delete_queue(&format!("{}~only", get_exchange_name(&context, "nokey-orders"))).await;
    assert!(reader.next().await.unwrap_err().to_string().contains("no known queue"));
    reader.close().await.unwrap();
}

pub(crate) async fn dead_letters_do_not_expire_and_an_existing_queue_with_a_ttl_opens(context: TestContext) {
    let create_broker =
        || context.wrap_broker(context.judge.broker().retention(std::time::Duration::from_secs(3600)));
    let get_ttl = async |topic: &str| {
        let lookup = r#"rabbit_misc:table_lookup(amqqueue:get_arguments(Q), <<"x-message-ttl">>)"#;
        context.judge.eval_on_queue(&format!("{}~~first", get_exchange_name(&context, topic)), lookup).await
    };
    // A plain declaration creates what version 0.1.0 created for a dead-letter topic.
    let existing = "nokey-orders.dead-letters.existing";
    create_broker().publisher().message(&Receipt { id: 0 }).to(existing).publish().await.unwrap();

    let app = Consignor::new(AppInfo::new(&context.name, "0")).with_state(Recorder::default());
    let app = app.with_broker(create_broker(), |b| {
        b.include(record_order_id.group("new"));
        b.include(record_order_id.group("existing"));
    });
    let running = app.start().await.unwrap();
    context
        .judge
        .publish(&get_exchange_name(&context, "nokey-orders"), b"not json", Default::default())
        .await;
    assert_eq!(context.read_messages(existing, 2).await.len(), 2);
    assert_eq!(context.read_messages("nokey-orders.dead-letters.new", 1).await.len(), 1);
    running.shutdown().await.unwrap();
    assert_eq!(get_ttl("nokey-orders.dead-letters.new").await, "undefined");
    assert!(get_ttl("nokey-orders").await.contains("3600000"));
}

pub(crate) async fn a_keyed_publish_marks_an_existing_topic_if_it_may(context: TestContext) {
    let name = context.declare_topic("nokey-orders").await;
    let order = &create_orders([1])[0];
    let is_marked = async || {
        let lookup =
            format!(r#"rabbit_exchange:exists(rabbit_misc:r(<<"/">>, exchange, <<"{name}~~keyed">>))"#);
        context.judge.eval(&lookup).await == "true"
    };
    for (broker, expected) in
        [(context.create_broker().topology(Topology::Verify), false), (context.create_broker(), true)]
    {
        broker.publisher().message_for::<Orders>(order).key("k").publish().await.unwrap();
        assert_eq!(is_marked().await, expected);
    }
    context.assert_numbers("nokey-orders", [1, 1]).await;
}
