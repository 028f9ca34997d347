//! Key order across two replicas that subscribe before the topic is marked as keyed.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use consignor::rabbitmq::prelude::*;
use consignor_conformance::{Order, Orders, Recorder, create_orders, wait_until};
use lapin::BasicProperties;

use crate::judge::{create_table, to_long_string};
use crate::support::{TestContext, get_exchange_name, publish_orders};

/// Messages with this id or a higher one have keys.
const FIRST_KEYED_ID: u64 = 1_000_000;
const KEYED_IDS: Range<u64> = FIRST_KEYED_ID..FIRST_KEYED_ID + 2000;

#[derive(Clone)]
struct Replica {
    index: usize,
    /// The id of each handled message, and the index of its replica.
    handled: Recorder<(u64, usize)>,
}

#[subscriber(Orders)]
async fn record_order(order: &Order, State(replica): State<Replica>) {
    if order.id.is_multiple_of(50) {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    replica.handled.push((order.id, replica.index));
}

struct Group {
    replicas: Vec<Running>,
    handled: Recorder<(u64, usize)>,
    unkeyed_count: u64,
}

impl Group {
    async fn start(context: &TestContext, create_broker: impl Fn() -> RabbitMqBroker) -> Self {
        let mut replicas = Vec::new();
        let handled = Recorder::default();
        for index in 0..2 {
            let app = Consignor::new(AppInfo::new(&context.name, "0"));
            let app = app.with_state(Replica { index, handled: handled.clone() });
            let app = app.with_broker(create_broker(), |b| b.include(record_order).build());
            replicas.push(app.start().await.unwrap());
        }
        Self { replicas, handled, unkeyed_count: 0 }
    }

    async fn publish_until_both_compete(&mut self, broker: &RabbitMqBroker) {
        wait_until("both replicas handle messages", async || {
            publish_orders(broker, self.unkeyed_count..self.unkeyed_count + 40).await;
            self.unkeyed_count += 40;
            let handled = self.handled.wait_for_count(self.unkeyed_count as usize).await;
            (0..2).all(|index| handled.iter().any(|(_, replica)| *replica == index))
        })
        .await;
    }

    async fn assert_key_order(self) {
        self.handled.wait_for_count(self.unkeyed_count as usize + 2000).await;
        for replica in self.replicas {
            replica.shutdown().await.unwrap();
        }
        let mut keyed_ids =
            Vec::from_iter(self.handled.wait_for_count(0).await.into_iter().map(|(id, _)| id));
        keyed_ids.retain(|id| KEYED_IDS.contains(id));
        let mut last_ids = HashMap::new();
        let is_out_of_order =
            |id: &&u64| last_ids.insert(*id % 5, **id).is_some_and(|last_id| last_id >= **id);
        assert_eq!((keyed_ids.iter().filter(is_out_of_order).count(), keyed_ids.len()), (0, 2000));
    }
}

async fn publish_keyed(broker: &RabbitMqBroker) {
    let publisher = broker.publisher();
    let batch = create_orders(KEYED_IDS);
    publisher.batch::<Orders>(&batch).each(|order, m| m.key(&order.customer)).publish().await.unwrap();
}

async fn publish_keyed_as_foreign_client(context: &TestContext) {
    let channel = context.judge.open_channel().await;
    let exchange = get_exchange_name(context, "nokey-orders");
    channel.confirm_select(Default::default()).await.unwrap();
    for order in create_orders(KEYED_IDS) {
        let properties = BasicProperties::default()
            .with_headers(create_table([("x-message-key", to_long_string(&order.customer))]));
        let body = serde_json::to_vec(&order).unwrap();
        channel
            .basic_publish(exchange.as_str().into(), "".into(), Default::default(), &body, properties)
            .await
            .unwrap();
    }
    channel.wait_for_confirms().await.unwrap();
}

pub(crate) async fn first_keys_from_a_foreign_publisher_stay_in_order(context: TestContext) {
    let group = Group::start(&context, || context.create_broker()).await;
    publish_keyed_as_foreign_client(&context).await;
    group.assert_key_order().await;
}

pub(crate) async fn first_keys_on_a_topic_that_declares_none_stay_in_order(context: TestContext) {
    let group = Group::start(&context, || context.create_broker()).await;
    publish_keyed(&context.broker).await;
    group.assert_key_order().await;
}

pub(crate) async fn keys_after_competing_on_a_quorum_queue_stay_in_order(context: TestContext) {
    let mut group = Group::start(&context, || context.create_broker()).await;
    group.publish_until_both_compete(&context.broker).await;
    publish_keyed(&context.broker).await;
    group.assert_key_order().await;
}

pub(crate) async fn foreign_keys_after_competing_on_a_classic_queue_stay_in_order(context: TestContext) {
    let create_broker = || context.wrap_broker(RabbitMqBroker::new(&context.judge.url).classic_queues());
    let mut group = Group::start(&context, create_broker).await;
    group.publish_until_both_compete(&create_broker()).await;
    publish_keyed_as_foreign_client(&context).await;
    group.assert_key_order().await;
}
