//! Which groups get what was published before a topic had any, on moto.

use consignor::aws::prelude::*;
use consignor_conformance::{
    Judge, LogRecorder, Order, Orders, Recorder, TestContext, create_orders, run_test, wait_until,
};

use crate::judge::AwsJudge;

const LATE_START_WARNING: &str = "the new group starts without";

#[subscriber(Orders)]
async fn record_first(order: &Order, State(seen): State<[Recorder; 3]>) {
    seen[0].push(order.id);
}

#[subscriber(Orders)]
async fn record_second(order: &Order, State(seen): State<[Recorder; 3]>) {
    seen[1].push(order.id);
}

#[subscriber(Orders)]
async fn record_third(order: &Order, State(seen): State<[Recorder; 3]>) {
    seen[2].push(order.id);
}

async fn start_three_groups(context: &TestContext<AwsJudge>, seen: &[Recorder; 3]) -> Running {
    context
        .start_app(seen.clone(), |b| {
            b.include(record_third.group("newest").start_at(Start::Newest));
            b.include(record_first.group("a"));
            b.include(record_second.group("b b"));
        })
        .await
}

#[test]
#[ignore = "needs moto"]
fn every_group_of_the_first_app_gets_the_backlog_and_a_later_group_logs_that_it_does_not() {
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        let logs = LogRecorder::start_for_warnings();
        let seen = <[Recorder; 3]>::default();
        let publisher = context.broker.publisher();
        publisher.publish_batch::<Orders>(&create_orders(0..100)).await.unwrap();
        let replicas = tokio::join!(start_three_groups(&context, &seen), start_three_groups(&context, &seen));
        assert_eq!(logs.find(&[LATE_START_WARNING, &context.name]), [""; 0]);
        let late_seen = <[Recorder; 3]>::default();
        let late =
            context.start_app(late_seen.clone(), |b| b.include(record_first.group("late")).build()).await;
        assert_eq!(logs.find(&["WARN", LATE_START_WARNING, &context.name]).len(), 1);

        publisher.publish_batch::<Orders>(&create_orders([100])).await.unwrap();
        for seen in &seen[..2] {
            assert_eq!(seen.wait_for_sorted(101).await, Vec::from_iter(0..101));
        }
        assert_eq!([seen[2].wait_for_sorted(1).await, late_seen[0].wait_for_sorted(1).await], [[100]; 2]);
        tokio::try_join!(replicas.0.shutdown(), replicas.1.shutdown(), late.shutdown()).unwrap();
        assert_eq!(context.judge.list_queues(&context.declare_topic("nokey-orders").await).await.len(), 4);
    });
}

#[test]
#[ignore = "needs moto"]
fn on_fifo_the_backlog_stays_ahead_of_newer_messages_across_a_restart() {
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        let seen = <[Recorder; 3]>::default();
        let publish = async |ids| {
            let publisher = context.broker.publisher();
            let batch = create_orders(ids);
            publisher
                .batch::<Orders>(&batch)
                .each(|order, m| m.key(&order.customer))
                .publish()
                .await
                .unwrap();
        };
        publish(0..100).await;
        start_three_groups(&context, &seen).await.shutdown().await.unwrap();
        publish(100..120).await;
        let handled_count = seen[0].wait_for_count(0).await.len() as u64;
        let lag = context.broker.operator().lag("nokey-orders", "a").await.unwrap();
        assert!(lag.backlog >= Some(120 - handled_count), "{lag:?}");

        let running = start_three_groups(&context, &seen).await;
        for seen in &seen[..2] {
            let ids = seen.wait_for_count(120).await;
            assert_eq!(ids.len(), 120);
            assert!(
                (0..5).all(|key| ids.iter().filter(|id| *id % 5 == key).is_sorted_by(|a, b| a < b)),
                "{ids:?}"
            );
        }
        let operator = context.wrap_broker(context.judge.broker()).operator();
        wait_until("the backlog is 0", async || {
            operator.lag("nokey-orders", "a").await.unwrap().backlog == Some(0)
        })
        .await;
        running.shutdown().await.unwrap();
    });
}
