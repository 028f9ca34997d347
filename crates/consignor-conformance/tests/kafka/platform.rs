//! Interoperability with externally managed topics and other clients, and operational settings.

use std::time::Duration;

use consignor::kafka::prelude::*;
use consignor_conformance::{Blobs, Judge, Order, Recorder, create_orders, wait_until};
use rdkafka::Message;

use crate::java::run_java_tool;
use crate::run_case;
use crate::support::{receive_position, subscribe};

#[test]
#[ignore = "needs a Kafka server"]
fn an_unreachable_bootstrap_server_is_skipped() {
    run_case(async |context| {
        let closed = tokio::net::TcpSocket::new_v4().unwrap();
        closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        for (id, unreachable_address) in (0..).zip([closed.local_addr(), silent.local_addr()]) {
            // librdkafka picks its first bootstrap server at random.
            for _ in 0..3 {
                let url =
                    format!("kafka://{},{}", unreachable_address.as_ref().unwrap(), context.judge.server);
                let broker = context.wrap_broker(KafkaBroker::new(url));
                broker.publisher().publish_batch::<Order>(&create_orders([id])).await.unwrap();
            }
        }
        context.assert_numbers("orders", [0, 0, 0, 1, 1, 1]).await;
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_new_topic_gets_the_retention_that_is_set() {
    run_case(async |context| {
        let broker = context.wrap_broker(context.judge.broker().retention(Duration::from_secs(3600)));
        broker.declare::<Order>().await.unwrap();
        assert_eq!(
            context.judge.get_property(&context.declare_topic("orders").await, "retention.ms").await,
            "3600000"
        );
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn an_existing_topic_is_never_created() {
    run_case(async |context| {
        let error = context
            .judge
            .broker()
            .existing_topic("orders", &context.name)
            .declare::<Order>()
            .await
            .unwrap_err();
        assert!(
            matches!(error, Error::Topology(_)) && error.to_string().contains(&context.name),
            "{error:?}"
        );
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn the_backlog_counts_what_the_group_has_not_acked() {
    run_case(async |context| {
        let broker = context.judge.broker();
        assert_eq!(broker.core().transport().system(), "kafka");
        let consumer = subscribe(&context, &broker).await;
        wait_until("the leaders respond", async || matches!(consumer.source().backlog().await, Ok(Some(0))))
            .await;
        context.broker.publisher().publish_batch::<Order>(&create_orders(0..20)).await.unwrap();
        let position = receive_position(&consumer).await;
        assert_eq!(consumer.source().backlog().await.unwrap(), Some(20));
        consumer.ack(&[position]).await.unwrap();
        wait_until("the backlog reflects the ack", async || {
            consumer.source().backlog().await.unwrap() == Some(19)
        })
        .await;
        consumer.close().await;
    });
}

/// Records each message in the console consumer's output format.
#[subscriber(Blobs)]
async fn record_line(
    note: &Option<Vec<u8>>,
    State(seen): State<Recorder<String>>,
    call_context: &mut Context<'_>,
) {
    let message = &call_context.messages()[0];
    let text = |bytes| str::from_utf8(bytes).unwrap();
    let origin = text(message.headers().get("origin").unwrap());
    let key = text(message.key().unwrap());
    let note = note.as_deref().map_or("null", text);
    seen.push(format!("origin:{origin},x-message-id:{}\t{key}\t{note}", message.id()));
}

#[test]
#[ignore = "needs a Kafka server"]
fn javas_console_tools_read_and_write_the_same_records_on_the_same_partitions() {
    run_case(async |context| {
        let create_note = |n: usize| (n > 0).then(|| format!("note {n}"));
        let line = |n| {
            format!("origin:shop,x-message-id:id-{n}\tkey-{n}\t{}", create_note(n).unwrap_or("null".into()))
        };
        let lines = Vec::from_iter((0..10).map(line));
        let server = &context.judge.server;
        let consignor_topic = context.declare_topic("from-consignor").await;
        let java_topic = context.declare_topic("blobs").await;

        let publisher = context.broker.publisher();
        for n in 0..10 {
            let note = create_note(n).map(String::into_bytes);
            let message = publisher.message_for::<Blobs>(&note).to("from-consignor").header("origin", "shop");
            message.id(format!("id-{n}")).key(format!("key-{n}")).publish().await.unwrap();
        }
        let read = format!(
            "--bootstrap-server {server} --topic {consignor_topic} --from-beginning --max-messages 10 \
             --formatter-property print.key=true --formatter-property print.headers=true"
        );
        let write = format!(
            "--bootstrap-server {server} --topic {java_topic} --reader-property parse.key=true \
             --reader-property parse.headers=true --reader-property null.marker=null"
        );
        let input = lines.join("\n");
        let (printed, _) = tokio::join!(
            run_java_tool("org.apache.kafka.tools.consumer.ConsoleConsumer", &read, ""),
            run_java_tool("org.apache.kafka.tools.ConsoleProducer", &write, &input),
        );
        let mut printed = Vec::from_iter(printed.lines().filter(|line| line.contains('\t')));
        printed.sort_unstable();
        assert_eq!(printed, lines);

        let seen = Recorder::default();
        let running = context.start_app(seen.clone(), |b| b.include(record_line).build()).await;
        assert_eq!(seen.wait_for_sorted(10).await, lines);
        running.shutdown().await.unwrap();

        let get_placements = async |address| {
            let records = context.judge.read_records(address).await;
            let get_placement = |record: &rdkafka::message::OwnedMessage| {
                (record.key().map(Vec::from), record.partition(), record.payload().is_none())
            };
            std::collections::BTreeSet::from_iter(records.iter().map(get_placement))
        };
        let placements = get_placements(&consignor_topic).await;
        assert_eq!(placements.iter().filter(|(.., is_tombstone)| *is_tombstone).count(), 1);
        assert_eq!(placements, get_placements(&java_topic).await);
    });
}
