//! Confirms, returns, nacks and closed channels.

use std::time::Duration;

use consignor::rabbitmq::prelude::*;
use consignor_conformance::{Judge, Order, Orders, Receipt, Recorder, create_orders, wait_until};

use crate::judge::{AmqpJudge, create_table, to_long_string};
use crate::support::{
    TestContext, TestServer, create_limit_arguments, create_proxied_broker, get_exchange_name,
    publish_orders, record_order_id, take_ids,
};

pub(crate) async fn returns_nacks_and_a_missing_exchange_fail_only_their_own_records(context: TestContext) {
    const TOPICS: [&str; 4] = ["good", "unbound", "full", "missing"];
    let [_, unbound, full, missing] = TOPICS.map(|topic| get_exchange_name(&context, topic));
    context.judge.add_exchange(&unbound).await;
    context.judge.add_exchange(&full).await;
    context.judge.add_queue(&full, &full, create_limit_arguments("classic", 2)).await;
    let publisher = context.broker.publisher();
    publisher.message(&Receipt { id: 0 }).to("missing").publish().await.unwrap();
    context.judge.delete_exchange(&missing).await;

    let send = async |indices: Vec<usize>| {
        let batch = create_orders(vec![7; indices.len()]);
        let mut indices = indices.into_iter();
        let batch = publisher.batch::<Orders>(&batch);
        batch.each(move |_, m| m.id("same").to(TOPICS[indices.next().unwrap() % 4])).publish_each().await
    };
    let failure = send(Vec::from_iter(0..16)).await.unwrap_err();
    assert_eq!(failure.succeeded(), 6);
    assert_eq!(failure.failed(), [1, 3, 5, 7, 9, 11, 13, 15]);
    assert_eq!([failure.in_doubt(), failure.unattempted()], [[10, 14]; 2]);
    assert!(failure.permanent().is_empty(), "{failure}");
    assert!(matches!(failure.error_at(1), Some(Error::Topology(_))));
    assert!(matches!(failure.error_at(10), Some(Error::Refused(_))));
    assert_eq!(take_ids(&context, &full).await, [7; 2]);

    context.judge.add_queue(&unbound, &unbound, create_table([])).await;
    send(failure.to_republish().into()).await.unwrap();
    assert_eq!(take_ids(&context, &full).await, [7; 2]);
    assert_eq!(take_ids(&context, &unbound).await, [7; 4]);
    context.assert_numbers("good", [7; 4]).await;
    context.assert_numbers("missing", [0, 7, 7, 7, 7]).await;
}

/// The binding is repeatedly removed and restored, so returns and confirms are interleaved on one channel.
pub(crate) async fn returns_among_identical_records_of_one_exchange_are_counted_exactly(
    context: TestContext,
) {
    let name = get_exchange_name(&context, "nokey-orders");
    context.judge.add_exchange(&name).await;
    context.judge.add_queue(&name, &name, create_table([])).await;
    let toggle_binding = async {
        let channel = context.judge.open_channel().await;
        let name = name.as_str();
        loop {
            channel.queue_unbind(name.into(), name.into(), "".into(), create_table([])).await.unwrap();
            context.judge.bind_queue(name, name).await;
        }
    };
    let mut confirmed = Vec::new();
    let send = wait_until("a batch is partly returned", async || {
        let publisher = context.broker.publisher();
        let batch = create_orders(0..1000);
        let result = publisher.batch::<Orders>(&batch).each(|_, m| m.id("same")).publish_each().await;
        let returned = result.as_ref().err().map_or(&[][..], BatchFailure::failed);
        confirmed.extend((0..1000).filter(|&id| !returned.contains(&(id as usize))));
        (1..1000).contains(&returned.len())
    });
    tokio::select! { () = send => {}, () = toggle_binding => {} }
    assert_eq!(take_ids(&context, &name).await, confirmed);
}

pub(crate) async fn a_missing_exchange_fails_no_other_task_and_is_declared_again(context: TestContext) {
    let publisher = context.broker.publisher();
    let name = get_exchange_name(&context, "receipts");
    let publish_to_existing = async {
        for round in 0..20 {
            publish_orders(&context.broker, round * 10..(round + 1) * 10).await;
        }
    };
    let publish_to_deleted = async {
        for id in 0..4 {
            publisher.publish::<Receipt>(&Receipt { id }).await.unwrap();
            context.judge.delete_exchange(&name).await;
            let error = publisher.publish::<Receipt>(&Receipt { id: 99 }).await.unwrap_err();
            assert!(
                matches!(error, Error::Topology(_)) && error.is_retryable() && !error.is_in_doubt(),
                "{error:?}"
            );
        }
    };
    tokio::join!(publish_to_existing, publish_to_deleted);
    context.assert_numbers("nokey-orders", 0..200).await;
    context.assert_numbers("receipts", 0..4).await;
}

pub(crate) async fn a_nacked_record_is_in_doubt_because_another_queue_stores_it(context: TestContext) {
    let name = context.declare_topic("nokey-orders").await;
    let full = format!("{name}-full");
    let unlimited = format!("{name}-roomy");
    context.judge.add_queue(&full, &name, create_limit_arguments("quorum", 2)).await;
    context.judge.add_queue(&unlimited, &name, create_table([])).await;
    let publisher = context.broker.publisher();
    let mut confirmed = 0;
    let error = loop {
        match publisher.publish::<Orders>(&create_orders([confirmed])[0]).await {
            Ok(()) => confirmed += 1,
            Err(error) => break error,
        }
    };
    assert!(matches!(error, Error::Refused(_)) && error.is_retryable() && error.is_in_doubt(), "{error:?}");
    assert_eq!(take_ids(&context, &full).await, Vec::from_iter(0..confirmed));
    assert_eq!(take_ids(&context, &unlimited).await, Vec::from_iter(0..=confirmed));
}

pub(crate) async fn headers_that_the_server_interprets_are_escaped(context: TestContext) {
    type Metadata = (String, Vec<(String, Vec<u8>)>);
    #[subscriber(Orders)]
    async fn record_metadata(_: &Order, State(seen): State<Recorder<Metadata>>, ctx: &mut Context<'_>) {
        let message = &ctx.messages()[0];
        let mut headers =
            Vec::from_iter(message.headers().iter().map(|(name, value)| (name.into(), value.into())));
        headers.sort();
        seen.push((message.id().into(), headers));
    }
    let name = context.declare_topic("nokey-orders").await;
    let seen = Recorder::<Metadata>::default();
    let running = context.start_app(seen.clone(), |b| b.include(record_metadata).build()).await;
    context.judge.add_queue(&name, &name, create_table([])).await;

    let names = ["BCC", "CC", "x-death", "x-delivery-count", "x-message-tombstone"];
    let publisher = context.broker.publisher();
    let order = &create_orders([1])[0];
    let message = publisher.message_for::<Orders>(order).id("chosen");
    names.iter().fold(message, |message, name| message.header(name, "text")).publish().await.unwrap();
    let headers = Vec::from(names.map(|name| (name.to_owned(), b"text".to_vec())));
    assert_eq!(seen.wait_for_count(1).await, [("chosen".into(), headers)]);
    running.shutdown().await.unwrap();

    let properties = context.judge.take_messages(&name).await.remove(0).properties;
    assert_eq!((properties.delivery_mode(), properties.message_id()), (&Some(2), &Some("chosen".into())));
    let headers = properties.headers().as_ref().unwrap().inner();
    assert_eq!((headers.get(":CC"), headers.get("CC")), (Some(&to_long_string("text")), None));
}

pub(crate) async fn oversized_metadata_fails_only_its_own_record(context: TestContext) {
    let broker = context.wrap_broker(RabbitMqBroker::new(format!("{}?frame_max=8192", context.judge.url)));
    let publisher = broker.publisher();
    let batch = create_orders(0..5);
    let batch = publisher.batch::<Orders>(&batch).each(|order, m| match order.id {
        1 => m.header("large", "x".repeat(8192)),
        2 => m.header("large", "x".repeat(8000)),
        3 => m.header("n".repeat(256), "x"),
        _ => m,
    });
    let failure = batch.publish_each().await.unwrap_err();
    assert_eq!([failure.unattempted(), failure.permanent(), failure.to_republish()], [[1, 3]; 3]);
    assert!(matches!(failure.error_at(1), Some(Error::TooLarge(_))) && failure.in_doubt().is_empty());
    context.assert_numbers("nokey-orders", [0, 2, 4]).await;
}

pub(crate) async fn a_stalled_connection_times_out_and_is_replaced(context: TestContext) {
    let (proxy, broker) = create_proxied_broker(&context).await;
    context.declare_topic("nokey-orders").await;
    let broker = broker.request_timeout(Duration::from_secs(3));
    publish_orders(&broker, 0..2).await;
    proxy.stall_connections();
    proxy.exempt_new_connections();
    let failure = broker.publisher().batch::<Orders>(&create_orders(2..5)).publish_each().await.unwrap_err();
    assert_eq!((failure.in_doubt(), failure.failed()), (&[0, 1, 2][..], &[][..]));
    assert!(failure.to_string().contains("timed out (request_timeout = 3s)"), "{failure}");
    assert!(failure.error_at(0).is_some_and(Error::is_timeout), "{failure}");
    publish_orders(&broker, 5..7).await;
    context.assert_numbers("nokey-orders", [0, 1, 5, 6]).await;
}

pub(crate) async fn a_wrong_password_is_a_permanent_error_and_is_redacted(context: TestContext) {
    let host = context.judge.url.rsplit('@').next().unwrap();
    for url in [AmqpJudge::url(host, "hunter2").unwrap(), format!("{}/no-such-host", context.judge.url)] {
        let broker = RabbitMqBroker::new(url);
        let error = broker.declare::<Order>().await.unwrap_err();
        assert!(!error.is_retryable() && error.to_string().contains("rejected the credentials"), "{error:?}");
        assert!(!format!("{error} {error:?} {broker:?}").contains("hunter2"), "{error:?}");
    }
}

/// An alarm and a size limit both affect the whole server. They share a test because a server starts slowly.
pub(crate) async fn an_alarm_and_a_lower_size_limit_are_reported(mut context: TestContext) {
    let _server;
    (_server, context.judge) = TestServer::start(&context.name).await;
    context.broker = context.create_broker();
    a_lower_size_limit_is_detected(&context).await;

    let broker = context.create_broker().request_timeout(Duration::from_secs(3));
    publish_orders(&broker, 0..5).await;
    context.judge.eval("rabbit_disk_monitor:set_disk_free_limit(1 bsl 60)").await;
    let publisher = broker.publisher();
    wait_until("publishes fail without being in doubt", async || {
        let Err(error) = publisher.publish::<Receipt>(&Receipt { id: 0 }).await else { return false };
        assert!(error.is_retryable() && error.to_string().contains("alarm"), "{error}");
        !error.is_in_doubt()
    })
    .await;

    let seen = Recorder::default();
    let app = Consignor::new(AppInfo::new(&context.name, "0")).with_state(seen.clone());
    let running =
        app.with_broker(broker.clone(), |b| b.include(record_order_id).build()).start().await.unwrap();
    assert_eq!(seen.wait_for_count(5).await, [0, 1, 2, 3, 4]);
    context.wait_until_drained("nokey-orders").await;
    running.shutdown().await.unwrap();

    context.judge.eval("rabbit_disk_monitor:set_disk_free_limit(1)").await;
    wait_until("a publish succeeds", async || publisher.publish::<Receipt>(&Receipt { id: 1 }).await.is_ok())
        .await;
}

async fn a_lower_size_limit_is_detected(context: &TestContext) {
    context.judge.eval("persistent_term:put(max_message_size, 10000), application:set_env(rabbit, max_message_size, 10000)").await;
    let mut batch = create_orders(0..5);
    batch[2].note = "x".repeat(10_000);
    let publisher = context.broker.publisher();
    let failure = publisher.batch::<Order>(&batch).publish_each().await.unwrap_err();
    assert_eq!(failure.permanent(), [2], "{failure}");
    assert!(matches!(failure.error_at(2), Some(Error::TooLarge(_))) && !failure.in_doubt().contains(&2));
    let failure = publisher.batch::<Order>(&batch).publish_each().await.unwrap_err();
    assert_eq!((failure.succeeded(), failure.in_doubt()), (4, &[][..]));

    let transaction = context.create_broker().publisher().transaction().await.unwrap();
    transaction.publish::<Receipt>(&Receipt { id: 0 }).await.unwrap();
    transaction.message(&batch[2]).publish().await.unwrap();
    let error = transaction.commit().await.unwrap_err();
    assert!(matches!(error, Error::TooLarge(_)) && !error.is_in_doubt(), "{error:?}");
    context.assert_numbers("receipts", []).await;

    // The transaction exceeds the limit, and none of its records does.
    let transaction = context.create_broker().publisher().transaction().await.unwrap();
    for mut order in create_orders(0..5) {
        order.note = "x".repeat(9_000);
        transaction.message(&order).to("large").publish().await.unwrap();
    }
    transaction.commit().await.unwrap();
    context.assert_numbers("large", 0..5).await;
}
