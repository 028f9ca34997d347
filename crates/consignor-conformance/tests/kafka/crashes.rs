//! Process crashes and coordinator failures during a transaction.

use std::time::{Duration, Instant};

use consignor::kafka::prelude::*;
use consignor_conformance::{Judge, LedgerSlot, Order, Recorder, create_orders, post_order};
use rdkafka::consumer::{BaseConsumer, Consumer};

use crate::judge::{TIMEOUT, create_config};
use crate::proxy::{END_TXN, Proxy, ProxyMode, TXN_OFFSET_COMMIT};
use crate::support::create_receipt_batch;
use crate::{TestContext, run_case};

/// Creates a broker whose session and transactions expire soon after `proxy` goes down.
fn create_short_timeout_broker(proxy: &Proxy) -> KafkaBroker {
    proxy
        .broker()
        .partitions(1)
        .option("session.timeout.ms", "3000")
        .transaction_timeout(Duration::from_secs(4))
}

/// Waits until a topic's log has records, committed or not.
async fn wait_until_written(context: &TestContext, topic: &str) {
    let address = context.declare_topic(topic).await;
    let mut config = create_config(&context.judge.server);
    let consumer: BaseConsumer = config.set("isolation.level", "read_uncommitted").create().unwrap();
    let is_written = move || {
        let metadata = consumer.fetch_metadata(Some(&address), TIMEOUT).unwrap();
        let end = |id| consumer.fetch_watermarks(&address, id, TIMEOUT).map_or(0, |(_, end)| end);
        metadata.topics()[0].partitions().iter().any(|partition| end(partition.id()) > 0)
    };
    let deadline = Instant::now() + TIMEOUT;
    let wait = move || {
        while !is_written() {
            assert!(Instant::now() < deadline, "no record was written before the timeout");
            std::thread::sleep(Duration::from_millis(25));
        }
    };
    tokio::task::spawn_blocking(wait).await.unwrap();
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_crash_during_a_transaction_blocks_consumers_only_until_the_transaction_timeout() {
    run_case(async |context| {
        let proxy = Proxy::start(&context).await;
        let crashing = create_short_timeout_broker(&proxy);
        let healthy = context.judge.broker();
        let abandoned = create_receipt_batch(&context, &crashing, 0).await;
        proxy.set(ProxyMode::HoldRequests(END_TXN));
        tokio::select! {
            result = crashing.core().transport().commit(abandoned, TIMEOUT) => panic!("{result:?}"),
            () = wait_until_written(&context, "receipts") => proxy.set(ProxyMode::Down),
        }
        healthy
            .core()
            .transport()
            .commit(create_receipt_batch(&context, &healthy, 1).await, TIMEOUT)
            .await
            .unwrap();
        context.assert_numbers("receipts", [1]).await;
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_crash_during_dead_lettering_leaves_one_copy() {
    #[subscriber(Order)]
    async fn reject(_: &Order, Out(_ledger): Out<impl TransactionalPublisher, LedgerSlot>) -> HandlerOutcome {
        HandlerOutcome::reject("no")
    }
    run_case(async |context| {
        let start = |broker| {
            let app = Consignor::new(AppInfo::new(&context.name, "0")).with_broker(
                context.wrap_broker(broker),
                |b| {
                    b.include(reject).out(LedgerSlot, TransactionalPublish).exactly_once();
                },
            );
            app.start()
        };
        let proxy = Proxy::start(&context).await;
        let dead_letters = context.get_dead_letter_topic("orders");
        let crashing = start(create_short_timeout_broker(&proxy)).await.unwrap();
        proxy.set(ProxyMode::HoldRequests(END_TXN));
        context.broker.publisher().publish_batch::<Order>(&create_orders([70])).await.unwrap();
        wait_until_written(&context, &dead_letters).await;
        proxy.set(ProxyMode::Down);
        drop(crashing);

        let successor = start(context.judge.broker()).await.unwrap();
        context.wait_until_drained("orders").await;
        successor.shutdown().await.unwrap();
        context.assert_numbers(&dead_letters, [70]).await;
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn a_single_threaded_runtime_is_not_blocked_while_the_coordinator_is_unavailable() {
    const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let context = TestContext::new().await;
        let start = |broker| {
            let app = Consignor::new(AppInfo::new(&context.name, "0")).with_broker(
                context.wrap_broker(broker),
                |b| {
                    b.include(post_order).out(LedgerSlot, TransactionalPublish).exactly_once();
                },
            );
            app.shutdown_timeout(SHUTDOWN_TIMEOUT).start()
        };
        let proxy = Proxy::start(&context).await;
        // A call that blocked the thread would block it for this transaction timeout.
        let blocked_app =
            start(create_short_timeout_broker(&proxy).transaction_timeout(Duration::from_secs(15)))
                .await
                .unwrap();
        let ticks = Recorder::default();
        let ticker = tokio::spawn(record_ticks(ticks.clone()));
        proxy.set(ProxyMode::HoldRequests(TXN_OFFSET_COMMIT));
        context.broker.publisher().publish_batch::<Order>(&create_orders(0..10)).await.unwrap();
        wait_until_written(&context, "debits").await;
        proxy.set(ProxyMode::Down);
        // Whether the result has the failed commit depends on whether that ends before the shutdown begins.
        let _ = tokio::time::timeout(4 * SHUTDOWN_TIMEOUT, blocked_app.shutdown())
            .await
            .expect("the shutdown exceeded its timeout");
        ticker.abort();
        let ticks = ticks.wait_for_count(2).await;
        assert!(
            ticks.windows(2).all(|pair| pair[1] - pair[0] < 3 * SHUTDOWN_TIMEOUT),
            "the thread was blocked"
        );

        let successor = start(context.judge.broker()).await.unwrap();
        context.wait_until_drained("orders").await;
        successor.shutdown().await.unwrap();
        context.assert_numbers("debits", 0..10).await;
        context.assert_numbers("credits", 0..10).await;
    });
}

#[test]
#[ignore = "needs a Kafka server"]
fn clients_reconnect_after_an_empty_broker_list() {
    run_case(async |context| {
        let proxy = Proxy::start(&context).await;
        let broker = context.wrap_broker(
            create_short_timeout_broker(&proxy).option("topic.metadata.refresh.interval.ms", "100"),
        );
        let app = Consignor::new(AppInfo::new(&context.name, "0")).with_broker(broker.clone(), |b| {
            b.include(post_order).out(LedgerSlot, TransactionalPublish).exactly_once();
        });
        let running = app.start().await.unwrap();
        broker.publisher().publish_batch::<Order>(&create_orders([0])).await.unwrap();
        context.assert_numbers("debits", [0]).await;
        // No event signals that a client has removed its brokers.
        proxy.set(ProxyMode::Fenced);
        tokio::time::sleep(Duration::from_secs(1)).await;
        proxy.set(ProxyMode::Open);
        broker.publisher().publish_batch::<Order>(&create_orders([1])).await.unwrap();
        context.assert_numbers("debits", [0, 1]).await;
        running.shutdown().await.unwrap();
    });
}

async fn record_ticks(ticks: Recorder<Instant>) {
    loop {
        ticks.push(Instant::now());
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
