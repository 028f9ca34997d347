//! Topics and records that are deleted while a group consumes them.

use std::sync::Arc;
use std::time::Duration;

use consignor::kafka::prelude::*;
use consignor_conformance::{
    Judge, LedgerSlot, LogRecorder, Order, Recorder, create_orders, post_order, wait_until,
};
use rdkafka::admin::{NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{Offset, TopicPartitionList};
use tokio::sync::Semaphore;

use crate::judge::{TIMEOUT, create_config};
use crate::{TestContext, run_case};

const LOST_WARNING: &str = "messages were deleted before the group acked them";
const LATE_START_WARNING: &str = "the new group starts without";

#[subscriber(Order)]
async fn record_id(order: &Order, State(seen): State<Recorder>) {
    seen.push(order.id);
}

/// Publishes with a new client, which creates the topic if it is missing.
async fn publish(context: &TestContext, partition_count: u32, ids: std::ops::Range<u64>) {
    let publisher = context.wrap_broker(context.judge.broker().partitions(partition_count)).publisher();
    publisher.batch::<Order>(&create_orders(ids)).retry(Backoff::default()).publish().await.unwrap();
}

async fn delete_records(context: &TestContext, log_start: i64) {
    let mut offsets = TopicPartitionList::new();
    offsets
        .add_partition_offset(&context.declare_topic("orders").await, 0, Offset::Offset(log_start))
        .unwrap();
    context.judge.create_admin().delete_records(&offsets, &Default::default()).await.unwrap();
}

/// Returns once the broker serves the new topic. Until it has read the deletion, it confirms records for the old one.
pub(crate) async fn recreate_topic(context: &TestContext, partition_count: i32) {
    let admin = context.judge.create_admin();
    let address = context.declare_topic("orders").await;
    admin.delete_topics(&[&address], &Default::default()).await.unwrap().remove(0).unwrap();
    // A running group may create it first.
    let topic = NewTopic::new(&address, partition_count, TopicReplication::Fixed(1));
    admin.create_topics([&topic], &Default::default()).await.unwrap();
    wait_until("the topic is empty", async || {
        let consumer: BaseConsumer = create_config(&context.judge.server).create().unwrap();
        let get_watermarks =
            |partition| consumer.fetch_watermarks(&address, partition, Duration::from_secs(1));
        (0..partition_count).all(|partition| get_watermarks(partition) == Ok((0, 0)))
    })
    .await;
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_recreated_input_topic_is_processed_exactly_once() {
    run_case(async |context| {
        let logs = LogRecorder::start_for_warnings();
        publish(&context, 8, 0..200).await;
        let mut replicas = Vec::new();
        for _ in 0..2 {
            replicas.push(
                context
                    .start_app((), |b| {
                        b.include(post_order).out(LedgerSlot, TransactionalPublish).exactly_once().build()
                    })
                    .await,
            );
        }
        context.read_messages("debits", 200).await;
        // The new topic ends past the old offsets, and then before them.
        for ids in [200..8200, 8200..8400] {
            recreate_topic(&context, 8).await;
            publish(&context, 8, ids.clone()).await;
            // A retry of an in-doubt publish duplicates inputs, which must not be reported as duplicate outputs.
            context.assert_numbers("orders", ids.clone()).await;
            context.read_messages("debits", ids.end as usize).await;
            context.wait_until_drained("orders").await;
        }
        for replica in replicas {
            replica.shutdown().await.unwrap();
        }
        context.assert_numbers("debits", 0..8400).await;
        context.assert_numbers("credits", 0..8400).await;
        assert!(!logs.find(&["WARN", LOST_WARNING, "recreated", &context.name]).is_empty());
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn an_offset_committed_for_the_deleted_topic_skips_nothing_of_the_new_one() {
    run_case(async |context| {
        publish(&context, 1, 0..10).await;
        let seen = Recorder::default();
        let address = context.declare_topic("orders").await;
        let running = context.start_app(seen.clone(), |b| b.include(record_id).build()).await;
        context.wait_until_drained("orders").await;
        running.shutdown().await.unwrap();

        // Repeat the group's last commit after the recreation, like a member that has not detected it yet.
        let consumer: BaseConsumer =
            create_config(&context.judge.server).set("group.id", &context.name).create().unwrap();
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition(&address, 0);
        let last_commit = consumer.committed_offsets(partitions, TIMEOUT).unwrap();
        recreate_topic(&context, 1).await;
        publish(&context, 1, 10..20).await;
        consumer.commit(&last_commit, CommitMode::Sync).unwrap();
        assert_eq!(context.judge.fetch_offsets(&address, &context.name).await, [10]);

        let running = context.start_app(seen.clone(), |b| b.include(record_id).build()).await;
        assert_eq!(seen.wait_for_sorted(20).await, Vec::from_iter(0..20));
        running.shutdown().await.unwrap();
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn records_deleted_while_the_group_is_down_are_counted_at_start_up() {
    run_case(async |context| {
        let logs = LogRecorder::start_for_warnings();
        let seen = Recorder::default();
        // Acked records, then some unread records, then all that are left.
        for (ids, log_start) in [(0..10, 0), (10..20, 10), (20..50, 37), (50..55, 55)] {
            publish(&context, 1, ids).await;
            delete_records(&context, log_start).await;
            let running = context.start_app(seen.clone(), |b| b.include(record_id).build()).await;
            context.wait_until_drained("orders").await;
            running.shutdown().await.unwrap();
        }
        assert_eq!(seen.wait_for_sorted(0).await, Vec::from_iter((0..20).chain(37..50)));
        let warnings = logs.find(&["WARN", LOST_WARNING, &context.name]);
        assert!(
            matches!(&warnings[..], [a, b] if a.contains("count=17") && b.contains("count=5")),
            "{warnings:?}"
        );
        assert_eq!(logs.find(&[LATE_START_WARNING, &context.name]), [""; 0]);
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn records_deleted_ahead_of_a_running_group_are_counted() {
    #[subscriber(Order)]
    async fn wait_for_permit(order: &Order, State(state): State<(Recorder, Arc<Semaphore>)>) {
        state.0.push(order.id);
        let _ = state.1.acquire().await;
    }
    run_case(async |context| {
        let logs = LogRecorder::start_for_warnings();
        let seen = Recorder::default();
        let permits = Arc::new(Semaphore::new(0));
        publish(&context, 1, 0..1).await;
        // The client stops fetching once it has one message queued.
        let broker = context.wrap_broker(context.judge.broker().option("queued.min.messages", "1"));
        let app =
            Consignor::new(AppInfo::new(&context.name, "0")).with_state((seen.clone(), permits.clone()));
        let running = app.with_broker(broker, |b| b.include(wait_for_permit).build()).start().await.unwrap();
        seen.wait_for_count(1).await;
        for first_id in [1, 101, 201, 301] {
            publish(&context, 1, first_id..first_id + 100).await;
        }
        delete_records(&context, 391).await;
        permits.close();
        context.wait_until_drained("orders").await;
        running.shutdown().await.unwrap();

        let lost_count = 401 - seen.wait_for_count(0).await.len();
        assert!(lost_count > 0);
        let warnings = logs.find(&["WARN", LOST_WARNING, &context.name]);
        assert!(
            matches!(&warnings[..], [line] if line.contains(&format!("count={lost_count}"))),
            "{lost_count}: {warnings:?}"
        );
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_new_group_that_starts_behind_deleted_records_logs_that() {
    run_case(async |context| {
        let logs = LogRecorder::start_for_warnings();
        publish(&context, 1, 0..20).await;
        delete_records(&context, 12).await;
        let starts = [
            ("oldest", Start::Oldest),
            ("time", Start::Time(std::time::UNIX_EPOCH)),
            ("newest", Start::Newest),
        ];
        for (suffix, start) in starts {
            let group = format!("{}-{suffix}", context.name);
            let address = context.declare_topic("orders").await;
            let running = context
                .start_app(Recorder::default(), |b| {
                    b.include(record_id.group(&group).start_at(start)).build()
                })
                .await;
            wait_until("the topic is drained", async || context.judge.unacked(&address, &group).await == 0)
                .await;
            running.shutdown().await.unwrap();
        }
        let count_warnings = |suffix, text| {
            logs.find(&["WARN", LATE_START_WARNING, &format!("{}-{suffix}", context.name), text]).len()
        };
        assert_eq!(
            [count_warnings("oldest", "count=12"), count_warnings("time", ""), count_warnings("newest", "")],
            [1, 1, 0]
        );
        assert_eq!(logs.find(&[LOST_WARNING, &context.name]), [""; 0]);
    });
}
