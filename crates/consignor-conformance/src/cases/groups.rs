//! Multiple groups on one topic, and multiple replicas in one group.

use std::time::Duration;

use consignor::memory::prelude::*;

use super::support::{
    SHORT_BACKOFF, assert_received_in_key_order, get_capabilities, is_in_key_order, record_keyed,
};
use crate::context::TestContext;
use crate::fixtures::{Order, Orders, Recorder, create_orders};
use crate::judge::{DeleteTopic, Judge};
use crate::logs::LogRecorder;
use crate::runtime::shut_down_busy_app;

pub async fn every_group_of_the_first_app_receives_the_backlog<J: Judge>(context: TestContext<J>) {
    #[subscriber(Order)]
    async fn record_with_group(
        order: &Order,
        State(recorder): State<Recorder<(String, u64)>>,
        ctx: &mut Context<'_>,
    ) {
        recorder.push((ctx.group().to_owned(), order.id));
    }
    let publisher = context.broker.publisher();
    publisher.batch::<Order>(&create_orders(0..100)).ordered().publish().await.unwrap();
    let recorder = Recorder::default();
    let groups = ["a", "b", "c"].map(|suffix| format!("{}-{suffix}", context.name));
    let running = context.start_app(recorder.clone(), |b| {
        groups.iter().for_each(|group| b.include(record_with_group.group(group)).build())
    });
    let running = running.await;
    publisher.batch::<Order>(&create_orders(100..110)).ordered().publish().await.unwrap();

    let handled = recorder.wait_for_count(3 * 110).await;
    for group in &groups {
        let numbers = Vec::from_iter(handled.iter().filter(|(name, _)| name == group).map(|(_, id)| *id));
        assert!(numbers.len() == 110 && is_in_key_order(&numbers), "{group}: {numbers:?}");
    }
    running.shutdown().await.unwrap();
}

pub async fn late_group_receives_acked_messages_or_logs_a_warning<J: Judge>(context: TestContext<J>) {
    let publisher = context.broker.publisher();
    publisher.batch::<Order>(&create_orders(0..50)).ordered().publish().await.unwrap();
    let first_recorder = Recorder::default();
    let first = context.start_app(first_recorder.clone(), |b| b.include(record_keyed).build()).await;
    first_recorder.wait_for_count(50).await;
    context.wait_until_drained("orders").await;
    first.shutdown().await.unwrap();

    let recorder = Recorder::default();
    let group = format!("{}-late", context.name);
    let logs = LogRecorder::start_for_warnings();
    let late = context.start_app(recorder.clone(), |b| b.include(record_keyed.group(&group)).build()).await;
    let warnings = logs.find(&["WARN", &group, "the new group starts without"]);
    drop(logs);
    publisher.batch::<Order>(&create_orders(50..55)).ordered().publish().await.unwrap();

    let retains_history = get_capabilities(&context.broker).retains_history;
    let expected = Vec::from_iter(if retains_history { 0..55 } else { 50..55 });
    assert_eq!(recorder.wait_for_sorted(expected.len()).await, expected);
    assert_eq!(warnings.len(), usize::from(!retains_history), "{warnings:?}");
    late.shutdown().await.unwrap();
}

pub async fn two_live_replicas_preserve_key_order_through_a_failover<J: Judge>(context: TestContext<J>) {
    /// The delay decreases with each message of a key, so concurrent calls for one key would finish in reverse order.
    #[subscriber(Order)]
    async fn record_after_delay(order: &Order, State(recorder): State<Recorder>) {
        tokio::time::sleep(Duration::from_millis(20 - order.id % 50 / 5 * 2)).await;
        recorder.push(order.id);
    }
    let recorder = Recorder::default();
    let start_replica = || {
        context.start_app(recorder.clone(), |b| b.include(record_after_delay.workers(nonzero!(4))).build())
    };
    let first = start_replica().await;
    let second = start_replica().await;
    let publisher = context.broker.publisher();
    // Small batches let a broker distribute one key's messages to both replicas.
    for batch in create_orders(0..50).chunks(10) {
        publisher.batch::<Order>(batch).ordered().publish().await.unwrap();
    }
    assert_received_in_key_order(&recorder, 0..50).await;

    // The first replica owns the consumer lock, if there is one, and stops while it has unacked messages.
    let handled_count = recorder.to_vec().len();
    publisher.batch::<Order>(&create_orders(50..100)).ordered().publish().await.unwrap();
    recorder.wait_for_count(handled_count + 1).await;
    shut_down_busy_app(first).await;
    assert_received_in_key_order(&recorder, 50..100).await;
    context.wait_until_drained("orders").await;
    second.shutdown().await.unwrap();
}

/// Starts two replicas on a topic that has no keys yet, and then publishes keyed messages to it.
async fn assert_added_keys_stay_in_order<J: Judge>(
    context: &TestContext<J>,
    publish: impl AsyncFn(&[Order]) -> Result<(), Error>,
) {
    /// The varying delay reorders messages if both replicas are active.
    #[subscriber(Orders)]
    async fn record_after_delay(order: &Order, State(recorder): State<Recorder>) {
        tokio::time::sleep(Duration::from_millis(order.id % 3)).await;
        recorder.push(order.id);
    }
    let recorder = Recorder::default();
    let start_replica = || {
        context.start_app(recorder.clone(), |b| b.include(record_after_delay.workers(nonzero!(4))).build())
    };
    let replicas = [start_replica().await, start_replica().await];
    for batch in create_orders(0..2000).chunks(100) {
        let result = publish(batch).await;
        if !J::CAN_ADD_KEYS {
            let error = result.unwrap_err();
            assert!(!error.is_retryable() && !error.is_in_doubt(), "{error:?}");
            return;
        }
        result.unwrap();
    }
    assert_received_in_key_order(&recorder, 0..2000).await;
    context.wait_until_drained(Orders::NAME).await;
    for replica in replicas {
        replica.shutdown().await.unwrap();
    }
}

pub async fn replicas_subscribed_by_name_preserve_the_order_of_a_keyed_topic<J: Judge>(
    context: TestContext<J>,
) {
    let publisher = context.broker.publisher();
    let publish = async |batch: &[Order]| {
        publisher.batch::<Order>(batch).each(|_, m| m.to(Orders::NAME)).publish().await
    };
    assert_added_keys_stay_in_order(&context, publish).await;
}

pub async fn replicas_preserve_the_order_of_undeclared_keys<J: Judge>(context: TestContext<J>) {
    let publisher = context.broker.publisher();
    let publish = async |batch: &[Order]| {
        publisher.batch::<Orders>(batch).each(|order, m| m.key(&order.customer)).publish().await
    };
    assert_added_keys_stay_in_order(&context, publish).await;
}

pub async fn running_groups_receive_messages_confirmed_after_topic_deletion<J: DeleteTopic>(
    context: TestContext<J>,
) {
    let first_recorder = Recorder::default();
    let second_recorder = Recorder::default();
    let second_group = record_keyed.group(format!("{}-second", context.name)).start_at(Start::Newest);
    let first = context.start_app(first_recorder.clone(), |b| b.include(record_keyed).build()).await;
    let second = context.start_app(second_recorder.clone(), |b| b.include(second_group).build()).await;
    let publisher = context.broker.publisher();
    let address = context.declare_topic("orders").await;
    for round in 0..3 {
        if round > 0 {
            context.judge.delete_topic(&address).await;
        }
        let numbers = round * 20..(round + 1) * 20;
        let batch = create_orders(numbers.clone());
        publisher.batch::<Order>(&batch).ordered().retry(SHORT_BACKOFF.forever()).publish().await.unwrap();
        for recorder in [&first_recorder, &second_recorder] {
            assert_received_in_key_order(recorder, numbers.clone()).await;
        }
    }
    context.wait_until_drained("orders").await;
    for running in [first, second] {
        shut_down_busy_app(running).await;
    }
}
