//! Dead letters on FIFO queues and at the size limit.

use std::collections::HashMap;
use std::time::Duration;

use aws_sdk_sqs::types::{MessageAttributeValue, QueueAttributeName};
use consignor::aws::prelude::*;
use consignor::{DeadLetterMessage, DeadLetterReader, Operator};
use consignor_conformance::{Judge, Order, Orders, TestContext, create_orders, run_test, wait_until};

use crate::judge::AwsJudge;
use crate::mock::{Mock, start_app};

const MAX_SQS_BYTES: usize = 1 << 20;

#[subscriber(Order)]
async fn reject_keyed(_: &Order) -> HandlerOutcome {
    HandlerOutcome::reject("out of stock")
}

#[subscriber(Orders)]
async fn reject(_: &Order) -> HandlerOutcome {
    HandlerOutcome::reject("out of stock")
}

/// Calls `process` on each batch. Returns the number of dead letters that were read, and the reader's final result.
async fn read_all(
    operator: &Operator,
    [topic, group]: [&str; 2],
    process: impl AsyncFn(&mut DeadLetterReader, &[DeadLetterMessage]) -> Result<(), Error>,
) -> (usize, Result<(), Error>) {
    let mut reader = operator.dead_letters(topic, group, &DeadLetter::PerGroup).await.unwrap();
    let mut message_count = 0;
    let result = loop {
        match reader.next().await {
            Ok(Some(batch)) => {
                message_count += batch.len();
                process(&mut reader, &batch).await.unwrap();
            }
            end => break end.map(drop),
        }
    };
    reader.close().await.unwrap();
    (message_count, result)
}

#[test]
#[ignore = "needs moto"]
fn all_dead_letters_on_a_fifo_queue_are_listed_and_redriven() {
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        let broker = context.wrap_broker(context.judge.broker().always_fifo());
        // Each key has more messages than one receive returns.
        let publisher = broker.publisher();
        let batch = create_orders(0..300);
        publisher.batch::<Order>(&batch).each(|order, m| m.key(order.id % 15)).publish().await.unwrap();
        let app = Consignor::new(AppInfo::new(&context.name, "0"));
        let running = app
            .with_broker(broker.clone(), |b| b.include(reject_keyed.unordered()).build())
            .start()
            .await
            .unwrap();
        context.wait_until_drained("orders").await;
        running.shutdown().await.unwrap();
        assert!(context.declare_topic(&context.get_dead_letter_topic("orders")).await.ends_with(".fifo"));

        let operator = broker.operator();
        let names = ["orders", &context.name];
        assert!(matches!(read_all(&operator, names, async |_, _| Ok(())).await, (300, Ok(()))));
        assert!(matches!(
            read_all(&operator, names, async |reader, batch| reader.redrive(batch).await).await,
            (300, Ok(()))
        ));
        let lag = operator.lag("orders", &context.name).await.unwrap();
        assert_eq!((lag.backlog, lag.dead_letters), (Some(300), Some(0)));
    });
}

#[test]
#[ignore = "needs moto"]
fn dead_letters_that_share_message_groups_are_counted_if_they_cannot_be_listed() {
    run_test(async {
        // Grouped by key, as an ordinary publish or an earlier release stores them.
        let context = TestContext::<AwsJudge>::new().await;
        context.declare_keyed_topic(&context.get_dead_letter_topic("orders")).await;
        let broker = context
            .judge
            .broker()
            .existing_topic("orders", context.declare_topic(&context.get_dead_letter_topic("orders")).await);
        broker.publisher().publish_batch::<Order>(&create_orders(0..100)).await.unwrap();
        let operator = context.broker.operator();
        let names = ["orders", &context.name];
        let (listed_count, result) = read_all(&operator, names, async |_, _| Ok(())).await;
        let error = result.expect_err(&format!("{listed_count} were listed")).to_string();
        assert!(
            error.contains(&format!("about {} messages", 100 - listed_count)) && error.contains("purge"),
            "{error}"
        );
        assert!(matches!(
            read_all(&operator, names, async |reader, batch| reader.remove(batch).await).await,
            (100, Ok(()))
        ));
    });
}

#[test]
#[ignore = "needs moto"]
fn a_dead_letter_queue_ignores_the_retention_setting() {
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        let broker = context.wrap_broker(context.judge.broker().retention(Duration::from_secs(3600)));
        let app = Consignor::new(AppInfo::new(&context.name, "0"))
            .with_broker(broker, |b| b.include(reject).build());
        app.start().await.unwrap().shutdown().await.unwrap();
        for (topic, expected) in
            [("nokey-orders".into(), "3600"), (context.get_dead_letter_topic("nokey-orders"), "1209600")]
        {
            let queue = context.judge.list_queues(&context.declare_topic(&topic).await).await.remove(0);
            assert_eq!(
                context.judge.get_attributes(&queue).await[&QueueAttributeName::MessageRetentionPeriod],
                expected
            );
        }
    });
}

/// Ten attributes, and a body that brings the message to exactly 1 MiB.
fn create_largest_message() -> (String, HashMap<String, String>) {
    let attributes =
        HashMap::from_iter((0..10).map(|index| (format!("name-{index}"), format!("\"value\" {index}"))));
    let attribute_bytes: usize =
        attributes.iter().map(|(name, value)| name.len() + "String".len() + value.len()).sum();
    (
        std::iter::repeat_with(fastrand::alphanumeric).take(MAX_SQS_BYTES - attribute_bytes).collect(),
        attributes,
    )
}

#[test]
#[ignore = "needs moto"]
fn a_foreign_message_of_one_mebibyte_is_dead_lettered_and_redriven() {
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        let running = context.start_app((), |b| b.include(reject).build()).await;
        let queue = context.judge.list_queues(&context.declare_topic("nokey-orders").await).await.remove(0);
        let url = context.judge.get_queue_url(&queue).await;
        let (body, attributes) = create_largest_message();
        let attributes = HashMap::from_iter(attributes.into_iter().map(|(name, value)| {
            let attribute = match name.as_str() {
                "name-0" => MessageAttributeValue::builder()
                    .data_type("Binary")
                    .binary_value(vec![0xff; value.len()].into()),
                _ => MessageAttributeValue::builder().data_type("String").string_value(value),
            };
            (name, attribute.build().unwrap())
        }));
        let request = context.judge.sqs.send_message().queue_url(&url).message_body(&body);
        request.set_message_attributes(Some(attributes.clone())).send().await.unwrap();
        wait_until("the queue is empty", async || context.judge.count_messages(&queue).await == 0).await;
        running.shutdown().await.unwrap();

        let operator = context.broker.operator();
        let names = ["nokey-orders", &context.name];
        assert!(matches!(
            read_all(&operator, names, async |reader, batch| reader.redrive(batch).await).await,
            (1, Ok(()))
        ));
        let request = context.judge.sqs.receive_message().queue_url(url).message_attribute_names("All");
        let copy = request.send().await.unwrap().messages.unwrap().remove(0);
        assert!(copy.body() == Some(&body));
        assert_eq!(copy.message_attributes.unwrap(), attributes);
    });
}

/// Unlike moto, the mock counts attributes and their size.
#[test]
fn a_dead_letter_is_no_larger_than_a_foreign_fifo_message_at_the_limit() {
    run_test(async {
        let mock = Mock::start().await;
        let (body, attributes) = create_largest_message();
        mock.insert("orders.fifo", &body, attributes.clone(), Some("customer-1"));
        let url = |queue| format!("http://{}/1/{queue}", mock.host);
        let broker = AwsBroker::from_config(&mock.config()).direct_queue("orders", url("orders.fifo"));
        let broker = broker.direct_queue("orders.dead-letters.app", url("dead-letters"));
        let running = start_app(broker, (), |b| b.include(reject_keyed).build()).await;
        mock.wait_until_drained("orders.fifo").await;
        running.shutdown().await.unwrap();
        let [dead_letter] = &mock.list_messages("dead-letters")[..] else {
            panic!("expected one dead letter")
        };
        assert!(dead_letter.body == body);
        assert_eq!(
            (&dead_letter.attributes, dead_letter.group.as_deref()),
            (&attributes, Some("customer-1"))
        );
    });
}
