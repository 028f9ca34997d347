//! Leases, deletes and order of a consumer, on the mock.

use std::sync::Arc;
use std::time::Duration;

use consignor::aws::prelude::*;
use consignor_conformance::{Order, Orders, Recorder, TransportDriver, create_orders, run_test, wait_until};
use consignor_transport::FetchLimit;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::mock::{Fault, Mock, start_app};

const RECEIVE: &str = "ReceiveMessage";
const DELETE: &str = "DeleteMessageBatch";
const RENEW: &str = "ChangeMessageVisibilityBatch";
/// Longer than the test's timeout, so no message is redelivered because its lease expired.
const LONG_LEASE: Duration = Duration::from_secs(3600);

#[subscriber(Orders)]
async fn record_id(order: &Order, State(seen): State<Recorder>) {
    seen.push(order.id);
}

type BlockingState = (Recorder, Arc<Semaphore>);

#[subscriber(Orders)]
async fn wait_for_permit(order: &Order, State(state): State<BlockingState>) {
    state.0.push(order.id);
    let _ = state.1.acquire().await;
}

fn create_blocking_state() -> BlockingState {
    (Recorder::default(), Arc::new(Semaphore::new(0)))
}

async fn start_with_backlog(count: u64) -> Mock {
    let mock = Mock::start().await;
    mock.broker().publisher().publish_batch::<Orders>(&create_orders(0..count)).await.unwrap();
    mock
}

#[test]
fn a_backlog_costs_about_two_requests_for_ten_messages() {
    run_test(async {
        let mock = start_with_backlog(3000).await;
        let seen = Recorder::default();
        let running =
            start_app(mock.broker().lease(LONG_LEASE), seen.clone(), |b| b.include(record_id).build()).await;
        mock.wait_until_drained("nokey-orders").await;
        let requests = [RECEIVE, DELETE, RENEW].map(|action| mock.count_requests(action));
        assert!(requests.iter().sum::<usize>() < 900, "{requests:?}");
        assert!([RECEIVE, DELETE].iter().all(|&action| mock.lock_state().max_in_flight[action] > 1));
        running.shutdown().await.unwrap();
        assert_eq!(seen.wait_for_sorted(0).await, Vec::from_iter(0..3000));
    });
}

#[test]
fn a_failed_delete_is_retried() {
    let faults = [
        Fault::Entry("InternalError", false),
        Fault::Entry("ReceiptHandleIsInvalid", true),
        Fault::Entry("InvalidParameterValue", true),
        Fault::Request(400, "RequestThrottled"),
        Fault::Request(400, "RequestTimeout"),
        Fault::Request(400, "TooManyRequestsException"),
        Fault::Request(503, "ServiceUnavailable"),
        Fault::Disconnect,
    ];
    for fault in faults {
        run_test(async {
            let mock = start_with_backlog(30).await;
            let seen = Recorder::default();
            mock.inject_fault(DELETE, 13, fault);
            let running =
                start_app(mock.broker().lease(LONG_LEASE), seen.clone(), |b| b.include(record_id).build())
                    .await;
            mock.wait_until_drained("nokey-orders").await;
            // A later delete shows that the failed one is not the last, whose failure the shutdown would return.
            mock.broker().publisher().publish_batch::<Orders>(&create_orders([30])).await.unwrap();
            mock.wait_until_drained("nokey-orders").await;
            running.shutdown().await.unwrap();
            let mut handled = seen.wait_for_sorted(0).await;
            assert_eq!(handled.iter().filter(|&&number| number == 13).count(), 1);
            handled.dedup();
            assert_eq!(handled, Vec::from_iter(0..31));
        });
    }
}

#[test]
fn a_denied_delete_ends_the_app() {
    let denials = [
        Fault::Request(403, "AccessDenied"),
        Fault::Entry("AccessDenied", true),
        Fault::Entry("AccessDenied", false),
    ];
    for denial in denials {
        run_test(async {
            let mock = start_with_backlog(30).await;
            mock.inject_fault(DELETE, 13, denial);
            let app = Consignor::new(AppInfo::new("app", "0")).with_state(Recorder::<u64>::default());
            let app = app.with_broker(mock.broker(), |b| b.include(record_id).build());
            let error = app.run_until(tokio::time::sleep(Duration::from_secs(30))).await.unwrap_err();
            assert!(!error.is_retryable() && error.to_string().contains("AccessDenied"), "{error}");
        });
    }
}

#[test]
fn concurrent_polls_buffer_a_bounded_size_when_the_message_size_increases() {
    run_test(async {
        let mock = start_with_backlog(600).await;
        let driver = TransportDriver::new(&mock.broker().lease(LONG_LEASE));
        let consumer =
            driver.subscribe_with(&driver.declare_subscription("nokey-orders", false, "app").await).await;
        let limit = FetchLimit::new(1000, 1 << 20);
        let large_body = "x".repeat(300 << 10);
        (0..60).for_each(|_| mock.insert("nokey-orders", &large_body, Default::default(), None));
        while consumer.try_fetch(limit).await.unwrap().records().size() < large_body.len() {}
        let buffered_bytes =
            consumer.source().stop_receiving().await.unwrap().map_or(0, |batch| batch.records().size());
        assert!(mock.count_invisible("nokey-orders") > 640, "the polls must overlap");
        // 8 MiB, and the one response that crosses that limit.
        assert!(buffered_bytes <= 11 << 20, "{buffered_bytes} bytes");
    });
}

#[test]
fn throttled_receives_only_slow_a_consumer_down() {
    run_test(async {
        let mock = start_with_backlog(30).await;
        let seen = Recorder::default();
        mock.lock_state().throttled_receives = 3;
        let running = start_app(mock.broker(), seen.clone(), |b| b.include(record_id).build()).await;
        mock.wait_until_drained("nokey-orders").await;
        running.shutdown().await.unwrap();
        assert_eq!(seen.wait_for_sorted(0).await, Vec::from_iter(0..30));
        assert_eq!(mock.count_requests(RENEW), 0);
    });
}

#[test]
fn leases_of_running_and_prefetched_messages_are_renewed() {
    run_test(async {
        let mock = start_with_backlog(12).await;
        let state = create_blocking_state();
        let mut replicas = Vec::new();
        for _ in 0..3 {
            let broker = mock.broker().lease(Duration::from_secs(3));
            replicas.push(start_app(broker, state.clone(), |b| b.include(wait_for_permit).build()).await);
        }
        // Two replicas have unacked messages, and each renews them once a second. The third would receive any that
        // expire.
        wait_until("two leases have passed", async || mock.count_requests(RENEW) >= 12).await;
        state.1.close();
        mock.wait_until_drained("nokey-orders").await;
        for replica in replicas {
            replica.shutdown().await.unwrap();
        }
        assert_eq!(state.0.wait_for_sorted(0).await, Vec::from_iter(0..12));
        assert!(mock.list_messages("nokey-orders").iter().all(|message| message.receive_count == 1));
    });
}

#[test]
fn a_message_whose_lease_cannot_be_renewed_is_redelivered() {
    run_test(async {
        let mock = start_with_backlog(3).await;
        let state = create_blocking_state();
        mock.inject_fault(RENEW, 2, Fault::Entry("ReceiptHandleIsInvalid", true));
        let broker = mock.broker().lease(Duration::from_secs(6));
        let running = start_app(broker, state.clone(), |b| b.include(wait_for_permit).build()).await;
        wait_until("a renewal has failed", async || mock.count_requests(RENEW) > 0).await;
        wait_until("the lease has expired", async || mock.count_invisible("nokey-orders") < 3).await;
        state.1.close();
        mock.wait_until_drained("nokey-orders").await;
        running.shutdown().await.unwrap();
        assert_eq!(state.0.wait_for_sorted(0).await, [0, 1, 2]);
        assert_eq!(mock.list_messages("nokey-orders")[2].receive_count, 2);
    });
}

#[test]
fn a_redelivery_of_an_unacked_message_only_replaces_its_receipt_handle() {
    run_test(async {
        let mock = start_with_backlog(1).await;
        let state = create_blocking_state();
        let broker = mock.broker().lease(LONG_LEASE);
        let running =
            start_app(broker, state.clone(), |b| b.include(wait_for_permit.workers(nonzero!(2))).build())
                .await;
        state.0.wait_for_count(1).await;
        mock.expire_leases("nokey-orders");
        wait_until("the message is redelivered", async || {
            mock.list_messages("nokey-orders")[0].receive_count == 2
        })
        .await;
        mock.broker().publisher().publish_batch::<Orders>(&create_orders([1])).await.unwrap();
        state.0.wait_for_count(2).await;
        state.1.close();
        mock.wait_until_drained("nokey-orders").await;
        running.shutdown().await.unwrap();
        assert_eq!(state.0.wait_for_sorted(0).await, [0, 1]);
    });
}

#[test]
fn a_shutdown_leaves_no_poll_in_flight_and_no_message_invisible() {
    run_test(async {
        let mock = Mock::start().await;
        let seen = Recorder::default();
        let publisher = mock.broker().publisher();
        let running =
            start_app(mock.broker().lease(LONG_LEASE), seen.clone(), |b| b.include(record_id).build()).await;
        wait_until("a poll waits", async || mock.lock_state().in_flight.get(RECEIVE) == Some(&1)).await;
        let batch = create_orders(0..5);
        let (stopped, published) =
            tokio::join!(running.shutdown(), publisher.publish_batch::<Orders>(&batch));
        stopped.and(published).unwrap();
        assert_eq!(mock.lock_state().in_flight[RECEIVE], 0);
        assert_eq!(mock.count_invisible("nokey-orders"), 0);
    });
}

#[test]
fn a_failing_message_blocks_only_its_own_message_group() {
    /// Order 5 fails until all orders of the other key are handled.
    #[subscriber(Order)]
    async fn flaky(
        order: &Order,
        State(seen): State<Arc<Mutex<Vec<u64>>>>,
        ctx: &mut Context<'_>,
    ) -> HandlerOutcome {
        let attempt = ctx.messages()[0].attempt();
        let mut seen = seen.lock();
        if order.id == 5 && (attempt < 3 || seen.iter().filter(|&number| number % 5 == 1).count() < 15) {
            return HandlerOutcome::retry();
        }
        assert!(order.id == 5 || attempt == 1, "a blocked message must not count attempts");
        seen.push(order.id);
        HandlerOutcome::ack()
    }
    run_test(async {
        let mock = Mock::start().await;
        let seen = Arc::<Mutex<Vec<u64>>>::default();
        let batch = create_orders((0..75).filter(|number| number % 5 < 2));
        mock.broker().publisher().publish_batch::<Order>(&batch).await.unwrap();
        let retry = Backoff::new(Duration::from_millis(5), Duration::from_millis(50)).forever();
        let mut replicas = Vec::new();
        for _ in 0..2 {
            let definition = flaky.workers(nonzero!(4)).retry(retry);
            replicas.push(start_app(mock.broker(), seen.clone(), |b| b.include(definition).build()).await);
        }
        mock.wait_until_drained("orders.fifo").await;
        let handled = seen.lock().clone();
        assert!(
            (0..2).all(|key| handled.iter().filter(|&number| number % 5 == key).is_sorted()),
            "{handled:?}"
        );
        assert_eq!(handled.len(), 30);
        for replica in replicas {
            replica.shutdown().await.unwrap();
        }
    });
}

#[tokio::test(flavor = "current_thread")]
async fn a_single_threaded_runtime_consumes_a_backlog() {
    let mock = start_with_backlog(25).await;
    let seen = Recorder::default();
    let running = start_app(mock.broker(), seen.clone(), |b| b.include(record_id).build()).await;
    assert_eq!(seen.wait_for_sorted(25).await, Vec::from_iter(0..25));
    running.shutdown().await.unwrap();
}
