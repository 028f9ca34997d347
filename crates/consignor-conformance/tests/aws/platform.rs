//! Interoperability with externally managed topics and queues and with other clients, and operational settings.

use std::time::Duration;

use aws_sdk_sqs::types::{MessageSystemAttributeName as System, QueueAttributeName as Attribute};
use consignor::aws::prelude::*;
use consignor_conformance::platform::{assert_permanent_error, assert_python_interop};
use consignor_conformance::{Judge, Order, Orders, Recorder, TestContext, create_orders, run_test};

use crate::judge::AwsJudge;
use crate::mock::{Fault, Mock, start_app};

#[subscriber(Order)]
async fn record_id(order: &Order, State(seen): State<Recorder>) {
    seen.push(order.id);
}

/// Publishes orders of one key, and checks that the group `app` gets them in order.
async fn check_round_trip(broker: AwsBroker) {
    let numbers = Vec::from_iter((0..60).step_by(5));
    let seen = Recorder::default();
    broker.publisher().publish_batch::<Order>(&create_orders(numbers.clone())).await.unwrap();
    let running =
        start_app(broker, seen.clone(), |b| b.include(record_id.dead_letter(DeadLetter::Halt)).build()).await;
    assert_eq!(seen.wait_for_count(numbers.len()).await, numbers);
    running.shutdown().await.unwrap();
}

async fn assert_start_fails(broker: AwsBroker, groups: &[&str], expected_text: &str) {
    let app = Consignor::new(AppInfo::new("app", "0")).with_state(Recorder::<u64>::default()).with_broker(
        broker,
        |b| {
            for &group in groups {
                b.include(record_id.group(group).dead_letter(DeadLetter::Halt)).build();
            }
        },
    );
    let error = app.start().await.unwrap_err();
    assert!(!error.is_retryable() && error.to_string().contains(expected_text), "{expected_text}: {error:?}");
}

#[test]
fn send_and_receive_permissions_suffice_for_an_existing_queue_or_topic() {
    run_test(async {
        for is_direct in [true, false] {
            let mock = Mock::start().await;
            let broker = AwsBroker::from_config(&mock.config());
            let url = format!("http://{}/1/orders.fifo", mock.host);
            let arn = "arn:aws:sns:us-east-1:000000000001:orders.fifo";
            mock.lock_state().policy = Some(&[
                "PublishBatch",
                "SendMessageBatch",
                "ReceiveMessage",
                "DeleteMessageBatch",
                "ChangeMessageVisibilityBatch",
            ]);
            assert_permanent_error(broker.clone(), "sns:ListTopics").await;
            let broker = if is_direct {
                broker.direct_queue("orders", url)
            } else {
                broker.existing_topic("orders", arn).queue("orders", "app", url)
            };
            check_round_trip(broker.topology(Topology::Verify)).await;
            mock.wait_until_drained("orders.fifo").await;
            assert_eq!(
                (mock.count_requests("SendMessageBatch") > 0, mock.count_requests("PublishBatch") > 0),
                (is_direct, !is_direct)
            );
        }
    });
}

#[test]
fn each_record_for_a_direct_queue_has_its_own_result() {
    run_test(async {
        let mock = Mock::start().await;
        let broker = AwsBroker::from_config(&mock.config());
        let broker = broker.direct_queue("nokey-orders", format!("http://{}/1/nokey-orders", mock.host));
        mock.inject_fault("SendMessageBatch", 3, Fault::Entry("InvalidMessageContents", true));
        mock.inject_fault("SendMessageBatch", 12, Fault::Entry("InternalError", false));
        mock.inject_fault("SendMessageBatch", 21, Fault::Omitted);
        let failure =
            broker.publisher().batch::<Orders>(&create_orders(0..25)).publish_each().await.unwrap_err();
        assert_eq!((failure.succeeded(), failure.permanent(), failure.in_doubt()), (22, &[3][..], &[21][..]));
        assert_eq!(
            mock.list_numbers("nokey-orders"),
            Vec::from_iter((0..25).filter(|n| ![3, 12].contains(n)))
        );
    });
}

#[test]
#[ignore = "needs moto"]
fn a_queue_without_sns_serves_one_group() {
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        let create = context.judge.sqs.create_queue().queue_name(format!("{}.fifo", context.name));
        let url = create.attributes(Attribute::FifoQueue, "true").send().await.unwrap().queue_url.unwrap();
        let standard = context
            .judge
            .sqs
            .create_queue()
            .queue_name(&context.name)
            .send()
            .await
            .unwrap()
            .queue_url
            .unwrap();
        let create_broker = |url: &str| context.judge.broker().direct_queue("orders", url);
        check_round_trip(create_broker(&url)).await;
        assert_start_fails(create_broker(&url), &["a", "b"], "would split the queue").await;
        assert_start_fails(
            create_broker(&url).queue("orders", "app", &url),
            &["app"],
            "is mapped with `.direct_queue(..)`",
        )
        .await;
        assert_permanent_error(create_broker(&url.replace(".fifo", "-gone.fifo")), "does not exist").await;
        assert_permanent_error(create_broker(&standard), "not FIFO").await;
        assert_permanent_error(create_broker(&context.name), "does not match").await;
    });
}

#[test]
#[ignore = "needs moto"]
fn a_topic_is_used_by_its_arn_and_nothing_is_created_for_it() {
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        let judge = &context.judge;
        let name = format!("{}.fifo", context.name);
        let create = judge.sns.create_topic().name(&name).attributes("FifoTopic", "true");
        let arn = create.send().await.unwrap().topic_arn.unwrap();
        let create_broker = |arn: &str| judge.broker().existing_topic("orders", arn);
        assert_permanent_error(create_broker(&arn), "no subscription").await;
        assert_permanent_error(create_broker(&arn.replace(".fifo", "-gone.fifo")), "does not exist").await;
        assert_permanent_error(create_broker(&name), "does not match").await;

        // Without raw delivery, which is the default.
        let create = judge.sqs.create_queue().queue_name(&name).attributes(Attribute::FifoQueue, "true");
        let url = create.send().await.unwrap().queue_url.unwrap();
        let subscribe = judge.sns.subscribe().topic_arn(&arn).protocol("sqs");
        subscribe.endpoint(&judge.get_attributes(&name).await[&Attribute::QueueArn]).send().await.unwrap();
        assert_start_fails(create_broker(&arn), &["app"], "`.queue(..)`").await;
        check_round_trip(create_broker(&arn).queue("orders", "app", &url)).await;
        let queues = judge.sqs.list_queues().queue_name_prefix(&context.name).send().await.unwrap();
        assert_eq!(queues.queue_urls(), [url]);
    });
}

#[test]
#[ignore = "needs moto"]
fn a_new_queue_gets_the_retention_that_is_set() {
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        let broker = context.judge.broker().retention(Duration::from_secs(3600));
        assert_eq!(broker.core().transport().system(), "aws_sqs");
        context.wrap_broker(broker).declare::<Order>().await.unwrap();
        let queue = context.judge.list_queues(&context.declare_topic("orders").await).await.remove(0);
        assert_eq!(context.judge.get_attributes(&queue).await[&Attribute::MessageRetentionPeriod], "3600");
    });
}

#[test]
#[ignore = "needs moto"]
fn graceful_restarts_use_up_no_receives_of_a_queue_with_a_redrive_policy() {
    #[subscriber(Orders)]
    async fn record_slowly(order: &Order, State(seen): State<Recorder>) {
        seen.push(order.id);
        tokio::time::sleep(Duration::from_millis(600)).await;
    }
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        let seen = Recorder::default();
        let sqs = &context.judge.sqs;
        let dead_queue = format!("{}-dead", context.name);
        sqs.create_queue().queue_name(&dead_queue).send().await.unwrap();
        let target_arn = &context.judge.get_attributes(&dead_queue).await[&Attribute::QueueArn];
        let policy =
            serde_json::json!({ "deadLetterTargetArn": target_arn, "maxReceiveCount": 3 }).to_string();
        let create =
            sqs.create_queue().queue_name(&context.name).attributes(Attribute::RedrivePolicy, policy);
        let url = create.send().await.unwrap().queue_url.unwrap();
        let broker = || context.judge.broker().direct_queue("nokey-orders", &url);
        broker().publisher().publish_batch::<Orders>(&create_orders(0..20)).await.unwrap();
        for _ in 0..5 {
            let handled_count = seen.wait_for_count(0).await.len();
            let definition = record_slowly.dead_letter(DeadLetter::Halt);
            let running = start_app(broker(), seen.clone(), |b| b.include(definition).build()).await;
            seen.wait_for_count(handled_count + 1).await;
            running.shutdown().await.unwrap();
        }
        let request = sqs.receive_message().queue_url(&url).max_number_of_messages(10);
        let request = request.message_system_attribute_names(System::ApproximateReceiveCount);
        for message in request.send().await.unwrap().messages.unwrap() {
            assert_eq!(message.attributes.unwrap()[&System::ApproximateReceiveCount], "1");
        }
        assert_eq!(context.judge.count_messages(&dead_queue).await, 0);
        assert_eq!(
            context.judge.count_messages(&context.name).await + seen.wait_for_count(0).await.len(),
            20
        );
    });
}

const BOTO3: &str = r#"
import sys, boto3
url, consignor_topic, python_topic = sys.argv[1:]
session = boto3.Session("test", "test", region_name=consignor_topic.split(":")[3])
sns, sqs = (session.client(name, endpoint_url=url) for name in ("sns", "sqs"))
queue = sns.list_subscriptions_by_topic(TopicArn=consignor_topic)["Subscriptions"][0]["Endpoint"].split(":")[-1]
queue, none = sqs.get_queue_url(QueueName=queue)["QueueUrl"], "consignor-b64-(none)"
for m in sqs.receive_message(QueueUrl=queue, MaxNumberOfMessages=2, MessageAttributeNames=["All"])["Messages"]:
    names = ("x-message-id", "x-message-key", "origin")
    print(*(m["MessageAttributes"][name]["StringValue"] for name in names), None if m["Body"] == none else m["Body"])
for id, body in [("py-0", "hello"), ("py-1", none)]:
    values = {name: {"DataType": "String", "StringValue": value} for name, value in zip(names, (id, "k", "python"))}
    sns.publish(TopicArn=python_topic, Message=body, MessageAttributes=values)
"#;

#[test]
#[ignore = "needs moto"]
fn boto3_reads_and_writes_the_same_messages() {
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        // The judge has checked that this is on loopback.
        let url = std::env::var("CONSIGNOR_AWS_URL").unwrap();
        let endpoint = format!("http://{}", url.rsplit(['@', '/']).next().unwrap());
        assert_python_interop(&context, "CONSIGNOR_AWS_PYTHON", &endpoint, BOTO3).await;
    });
}
