//! Electing the single active consumer.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use consignor_transport::ConsumerMode::{Competing, Exclusive, Tentative};
use consignor_transport::LockAttempt;

use crate::mock::{MockState, create_mock};
use crate::support::*;

#[subscriber(Job)]
async fn consume_keyed(job: &Job, State(recorder): State<Recorder>) {
    recorder.push(job.id);
}

#[subscriber("jobs")]
async fn consume_by_name(job: &Job, State(recorder): State<Recorder>) {
    recorder.push(job.id);
}

async fn create_mock_with_lock(job_count: u64, attempt: LockAttempt) -> (MemoryBroker, Arc<MockState>) {
    let state = MockState { has_lock: true, lock_attempt: Mutex::new(Some(attempt)), ..MockState::default() };
    create_mock(&create_broker(create_jobs(job_count, 1)).await, state)
}

fn create_denial() -> LockAttempt {
    LockAttempt::Denied(Error::refused("grant the lock permission"))
}

#[tokio::test(start_paused = true)]
async fn a_keyed_message_reaches_no_handler_until_the_source_is_exclusive() {
    let (broker, state) = create_mock_with_lock(0, LockAttempt::Acquired).await;
    let recorder = Recorder::default();
    let app = create_app(&broker, recorder.clone(), |b| b.include(consume_by_name).build());
    let running = app.start().await.unwrap();
    broker.publisher().message(&Done { id: 7 }).to("jobs").publish().await.unwrap();
    sleep_seconds(1).await;
    assert_eq!(*state.modes.lock().unwrap(), [Tentative], "a message without a key needs no lock");

    broker.publisher().publish_batch::<Job>(&create_jobs(3, 1)).await.unwrap();
    sleep_seconds(1).await;
    running.shutdown().await.unwrap();
    assert_eq!(*state.modes.lock().unwrap(), [Tentative, Exclusive]);
    assert_eq!(recorder.to_vec(), [0, 1, 2]);
    assert_eq!(state.delivery_counts.lock().unwrap()[&1], 2);
}

#[tokio::test(start_paused = true)]
async fn an_unordered_subscription_never_requests_the_lock() {
    let (broker, state) = create_mock_with_lock(3, LockAttempt::Busy).await;
    assert_eq!(run_and_record(&broker, |b| b.include(consume_keyed.unordered()).build()).await, [0, 1, 2]);
    assert_eq!(*state.modes.lock().unwrap(), [Competing]);
}

#[tokio::test(start_paused = true)]
async fn a_standby_receives_nothing_and_takes_the_lock_only_while_it_is_not_paused() {
    let (broker, state) = create_mock_with_lock(3, LockAttempt::Busy).await;
    let recorder = Recorder::default();
    let app = create_app(&broker, recorder.clone(), |b| b.include(consume_keyed).build());
    let running = app.start().await.unwrap();
    sleep_seconds(10).await;
    assert!(running.health().ready && state.delivery_counts.lock().unwrap().is_empty());

    running.pause("jobs").unwrap();
    *state.lock_attempt.lock().unwrap() = None;
    let attempt_count = state.lock_attempt_count.load(Ordering::Relaxed);
    sleep_seconds(10).await;
    assert_eq!(state.lock_attempt_count.load(Ordering::Relaxed), attempt_count);

    running.resume("jobs").unwrap();
    sleep_seconds(1).await;
    assert_eq!(recorder.to_vec(), [0, 1, 2]);
    running.shutdown().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_denied_lock_fails_the_start_if_the_topic_declares_a_key() {
    let (broker, _) = create_mock_with_lock(1, create_denial()).await;
    let app = create_app(&broker, Recorder::default(), |b| b.include(consume_keyed).build());
    assert_eq!(app.start().await.unwrap_err().to_string(), "grant the lock permission");
}

#[tokio::test(start_paused = true)]
async fn a_denied_lock_falls_back_to_competing_consumers_if_the_topic_declares_no_key() {
    let (broker, state) = create_mock_with_lock(3, create_denial()).await;
    assert_eq!(run_and_record(&broker, |b| b.include(consume_by_name).build()).await, [0, 1, 2]);
    assert_eq!(*state.modes.lock().unwrap(), [Tentative, Exclusive, Competing]);
}
