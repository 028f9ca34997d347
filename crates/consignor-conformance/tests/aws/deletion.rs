//! Queues, subscriptions and topics that are deleted while groups consume them, on moto.

use consignor::aws::prelude::*;
use consignor_conformance::{
    LogRecorder, Order, Orders, Recorder, TestContext, create_orders, run_test, wait_until,
};

use crate::judge::AwsJudge;

#[subscriber(Orders)]
async fn record_id(order: &Order, State(seen): State<Recorder>) {
    seen.push(order.id);
}

#[subscriber(Orders)]
async fn reject(_: &Order) -> HandlerOutcome {
    HandlerOutcome::reject("out of stock")
}

async fn delete_queue(context: &TestContext<AwsJudge>, name: &str) {
    context.judge.sqs.delete_queue().queue_url(context.judge.get_queue_url(name).await).send().await.unwrap();
}

async fn find_second_queue(context: &TestContext<AwsJudge>, address: &str) -> String {
    context.judge.list_queues(address).await.into_iter().find(|name| name.contains("-second-")).unwrap()
}

async fn unsubscribe(context: &TestContext<AwsJudge>, address: &str, queue: &str) {
    let response = context.judge.sns.list_subscriptions_by_topic().topic_arn(address).send().await.unwrap();
    let subscription = response
        .subscriptions()
        .iter()
        .find(|subscription| subscription.endpoint().unwrap().ends_with(queue));
    let arn = subscription.unwrap().subscription_arn().unwrap();
    context.judge.sns.unsubscribe().subscription_arn(arn).send().await.unwrap();
}

/// Two running groups, which have both handled the order 0.
struct TwoGroups {
    context: TestContext<AwsJudge>,
    address: String,
    seen: [Recorder; 2],
    apps: Vec<Running>,
}

impl TwoGroups {
    async fn start(is_fifo: bool) -> Self {
        let context = TestContext::<AwsJudge>::new().await;
        let seen = <[Recorder; 2]>::default();
        let mut apps = Vec::new();
        if is_fifo {
            context.declare_keyed_topic("nokey-orders").await;
        }
        for (group, seen) in ["one", "second"].into_iter().zip(&seen) {
            apps.push(context.start_app(seen.clone(), |b| b.include(record_id.group(group)).build()).await);
        }
        let groups = Self { address: context.declare_topic("nokey-orders").await, context, seen, apps };
        groups.publish_and_expect(0).await;
        groups
    }

    /// Publishes until that is confirmed, and waits until both groups have the order.
    async fn publish_and_expect(&self, id: u64) {
        let publisher = self.context.broker.publisher();
        let batch = create_orders([id]);
        publisher.batch::<Orders>(&batch).retry(Backoff::default()).publish().await.unwrap();
        for seen in &self.seen {
            wait_until("the group has the order", async || seen.wait_for_count(0).await.contains(&id)).await;
        }
    }

    async fn shutdown(self) {
        futures_util::future::try_join_all(self.apps.into_iter().map(Running::shutdown)).await.unwrap();
    }
}

#[test]
#[ignore = "needs moto"]
fn a_group_whose_queue_is_deleted_gets_the_next_confirmed_message() {
    for is_fifo in [false, true] {
        run_test(async {
            let logs = LogRecorder::start_for_warnings();
            let groups = TwoGroups::start(is_fifo).await;
            delete_queue(&groups.context, &find_second_queue(&groups.context, &groups.address).await).await;
            groups.publish_and_expect(1).await;
            assert!(!logs.find(&["WARN", "deleted", &groups.context.name]).is_empty());
            groups.shutdown().await;
        });
    }
}

#[test]
#[ignore = "needs moto"]
fn all_groups_of_a_deleted_topic_get_the_next_confirmed_message() {
    run_test(async {
        let groups = TwoGroups::start(false).await;
        groups.context.judge.sns.delete_topic().topic_arn(&groups.address).send().await.unwrap();
        groups.publish_and_expect(1).await;
        groups.shutdown().await;
    });
}

#[test]
#[ignore = "needs moto"]
fn a_running_group_restores_its_deleted_subscription_and_warns() {
    run_test(async {
        let logs = LogRecorder::start_for_warnings();
        let groups = TwoGroups::start(false).await;
        let context = &groups.context;
        let address = &groups.address;
        unsubscribe(context, address, &find_second_queue(context, address).await).await;
        wait_until("the subscription is restored", async || {
            context.judge.list_queues(address).await.len() == 2
        })
        .await;
        groups.publish_and_expect(1).await;
        assert_eq!(logs.find(&["WARN", "its SNS subscription was deleted", &context.name]).len(), 1);
        groups.shutdown().await;
    });
}

#[test]
#[ignore = "needs moto"]
fn a_removed_group_fails_no_publish_and_is_not_restored() {
    run_test(async {
        let mut groups = TwoGroups::start(false).await;
        groups.apps.pop().unwrap().shutdown().await.unwrap();
        let context = &groups.context;
        let address = &groups.address;
        let queue = find_second_queue(context, address).await;
        unsubscribe(context, address, &queue).await;
        delete_queue(context, &queue).await;
        context.broker.publisher().publish_batch::<Orders>(&create_orders([1])).await.unwrap();
        context.create_broker().declare::<Orders>().await.unwrap();
        assert_eq!(context.judge.list_queues(address).await.len(), 1);
        groups.shutdown().await;
    });
}

#[test]
#[ignore = "needs moto"]
fn a_deleted_dead_letter_queue_is_restored_before_a_dead_letter_is_published() {
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        let register = |b: &mut consignor::Mounts<AwsBroker, ()>| b.include(reject).build();
        let running = context.start_app((), register).await;
        let address = context.declare_topic(&context.get_dead_letter_topic("nokey-orders")).await;
        let queue = context.judge.list_queues(&address).await.remove(0);
        let reject_order = async |id| {
            context.broker.publisher().publish_batch::<Orders>(&create_orders([id])).await.unwrap();
            context.wait_until_drained("nokey-orders").await;
            assert_eq!(context.judge.count_messages(&queue).await, 1);
        };
        reject_order(0).await;
        delete_queue(&context, &queue).await;
        reject_order(1).await;
        unsubscribe(&context, &address, &queue).await;
        delete_queue(&context, &queue).await;
        reject_order(2).await;
        running.shutdown().await.unwrap();

        delete_queue(&context, &queue).await;
        let app = Consignor::new(AppInfo::new(&context.name, "0"));
        let error = app
            .with_broker(context.create_broker().topology(Topology::Verify), register)
            .start()
            .await
            .unwrap_err();
        assert!(matches!(error, Error::Topology(_)) && error.to_string().contains(&queue), "{error}");
        let running = context.start_app((), register).await;
        assert_eq!(context.judge.count_messages(&queue).await, 0);
        running.shutdown().await.unwrap();
    });
}
