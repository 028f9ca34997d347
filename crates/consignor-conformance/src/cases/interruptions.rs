//! Work that is interrupted by a shutdown, by a dropped future, or by a failure to store a dead letter.

use std::time::Duration;

use consignor::memory::prelude::*;
use futures_util::FutureExt;
use tokio::time::sleep;

use super::support::{SHORT_BACKOFF, get_capabilities};
use crate::context::TestContext;
use crate::fixtures::{Credit, Debit, Order, Orders, Receipt, Recorder, create_orders};
use crate::judge::{Judge, RawMessage};
use crate::runtime::wait_until;

const LONG_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(25);

#[subscriber(Orders, reply)]
async fn reply_after_delay(order: &Order, State(state): State<(Recorder, Duration)>) -> Receipt {
    let (recorder, delay) = &*state;
    recorder.push(order.id);
    sleep(*delay).await;
    Receipt { id: order.id }
}

/// Starts an app with ten workers, and returns once ten handler calls have begun. The recorder has the begun calls.
async fn start_ten_workers<J: Judge>(
    context: &TestContext<J>,
    handler_delay: Duration,
    shutdown_timeout: Duration,
) -> (Running, Recorder) {
    let recorder = Recorder::default();
    let subscription = reply_after_delay.workers(nonzero!(10));
    let app = context.create_app((recorder.clone(), handler_delay), |b| b.include(subscription).build());
    let running = app.shutdown_timeout(shutdown_timeout).start().await.unwrap();
    recorder.wait_for_count(10).await;
    (running, recorder)
}

pub async fn handlers_that_finish_during_shutdown_publish_and_ack<J: Judge>(context: TestContext<J>) {
    context.broker.publisher().publish_batch::<Orders>(&create_orders(0..60)).await.unwrap();
    let (running, first_recorder) =
        start_ten_workers(&context, Duration::from_secs(2), LONG_SHUTDOWN_TIMEOUT).await;
    running.shutdown().await.unwrap();
    context.assert_numbers("receipts", first_recorder.to_vec()).await;

    let (running, second_recorder) = start_ten_workers(&context, Duration::ZERO, LONG_SHUTDOWN_TIMEOUT).await;
    context.wait_until_drained(Orders::NAME).await;
    running.shutdown().await.unwrap();
    assert_eq!(first_recorder.to_vec().len() + second_recorder.to_vec().len(), 60);
}

pub async fn shutdown_timeout_requeues_the_messages_of_running_handlers<J: Judge>(context: TestContext<J>) {
    context.broker.publisher().publish_batch::<Orders>(&create_orders(0..30)).await.unwrap();
    let (running, _) = start_ten_workers(&context, Duration::from_hours(1), Duration::from_millis(500)).await;
    running.shutdown().await.unwrap();

    let (running, _) = start_ten_workers(&context, Duration::ZERO, LONG_SHUTDOWN_TIMEOUT).await;
    context.assert_numbers("receipts", 0..30).await;
    context.wait_until_drained(Orders::NAME).await;
    running.shutdown().await.unwrap();
    context.assert_numbers(&context.get_dead_letter_topic(Orders::NAME), []).await;
}

#[subscriber(Orders)]
async fn reject_with_long_reason(_: &Order) -> HandlerOutcome {
    HandlerOutcome::reject("no\n".repeat(170_000))
}

pub async fn message_near_the_size_limit_is_dead_lettered_without_truncation<J: Judge>(
    context: TestContext<J>,
) {
    let mut order = create_orders([7]).remove(0);
    // The server's limit may be lower than the adapter's.
    for limit in [get_capabilities(&context.broker).max_record_bytes, 1 << 20] {
        order.note = "x".repeat(limit - 400);
        match context.broker.publisher().publish::<Orders>(&order).await {
            Err(Error::TooLarge(_)) => continue,
            result => result.unwrap(),
        }
        break;
    }
    let running = context.start_app((), |b| b.include(reject_with_long_reason).build()).await;
    let dead_letters = context.read_messages(&context.get_dead_letter_topic(Orders::NAME), 1).await;
    assert!(dead_letters.len() == 1 && dead_letters[0].parse_json::<Order>() == order);
    context.wait_until_drained(Orders::NAME).await;
    running.shutdown().await.unwrap();
}

pub async fn message_is_not_acked_while_its_dead_letter_is_refused<J: Judge>(context: TestContext<J>) {
    let start_app =
        || context.start_app((), |b| b.include(reject_with_long_reason.retry(SHORT_BACKOFF)).build());
    context.broker.publisher().publish_batch::<Orders>(&create_orders([7])).await.unwrap();
    let refusals = Recorder::default();
    let fault = Fault::refuse({
        let refusals = refusals.clone();
        move |_| {
            refusals.push(());
            true
        }
    });
    context.faults.inject(fault.permanent());
    let running = start_app().await;
    refusals.wait_for_count(3).await;
    let error = running.shutdown().await.unwrap_err();
    assert!(error.to_string().contains("last commit"), "{error}");

    context.faults.heal();
    let running = start_app().await;
    context.assert_numbers(&context.get_dead_letter_topic(Orders::NAME), [7]).await;
    context.wait_until_drained(Orders::NAME).await;
    running.shutdown().await.unwrap();
}

pub async fn cancelled_commit_is_atomic<J: Judge<Broker: Transactions>>(context: TestContext<J>) {
    let publisher = context.broker.publisher();
    let mut confirmed = Vec::new();
    for id in 0..=40 {
        let transaction = publisher.transaction().await.unwrap();
        transaction.message(&Debit { id }).publish().await.unwrap();
        transaction.message(&Credit { id }).publish().await.unwrap();
        let commit = transaction.commit();
        let result = match id {
            // The first commit opens the connection, and the last one is ordered after all cancelled ones.
            0 | 40 => Some(commit.await),
            1..10 => commit.now_or_never(),
            _ => tokio::time::timeout(Duration::from_millis(id - 10), commit).await.ok(),
        };
        confirmed.extend(result.map(|result| result.map(|()| id).unwrap()));
    }
    let read_numbers = async |topic| {
        let mut numbers: Vec<_> = context
            .read_messages(topic, confirmed.len())
            .await
            .iter()
            .map(RawMessage::parse_number)
            .collect();
        numbers.sort_unstable();
        numbers
    };
    wait_until("debits and credits are equal and contain every confirmed commit", async || {
        let debits = read_numbers("debits").await;
        assert!(debits.is_sorted_by(|a, b| a < b), "a commit took effect twice");
        confirmed.iter().all(|id| debits.contains(id)) && debits == read_numbers("credits").await
    })
    .await;
}
