//! Queues that drop a message after some number of deliveries.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::mock::{MockState, create_mock};
use crate::support::*;

#[subscriber(Job)]
async fn handle_slowly(job: &Job, State(state): State<(Recorder, Duration)>) {
    state.0.push(job.id);
    sleep(state.1).await;
}

#[tokio::test(start_paused = true)]
async fn graceful_restarts_deliver_no_message_twice() {
    let cases = [(1, 1, 3000), (1, 1, 300), (1, 7, 10), (4, 1, 3000), (4, 7, 300)];
    for (worker_count, key_count, handler_millis) in cases {
        let state = MockState { has_delivery_limit: true, ..MockState::default() };
        let (broker, state) = create_mock(&create_broker(create_jobs(20_000, key_count)).await, state);
        let recorder = Recorder::default();
        for _ in 0..25 {
            let definition = handle_slowly.workers(worker_count.try_into().unwrap());
            let state = (recorder.clone(), Duration::from_millis(handler_millis));
            create_app(&broker, state, |b| b.include(definition).build())
                .run_until(sleep_seconds(2))
                .await
                .unwrap();
        }
        let delivery_counts = state.delivery_counts.lock().unwrap();
        assert!(
            recorder.to_vec().len() >= 25 && recorder.to_vec().len() == delivery_counts.len(),
            "{handler_millis} ms"
        );
        assert!(delivery_counts.values().all(|&count| count == 1), "{handler_millis} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_handles_one_second_of_prefetched_messages_at_most() {
    let state = MockState { has_delivery_limit: true, ..MockState::default() };
    let (broker, _) = create_mock(&create_broker(create_jobs(1000, 1)).await, state);
    let state = (Recorder::default(), Duration::from_millis(250));
    let running = create_app(&broker, state, |b| b.include(handle_slowly).build()).start().await.unwrap();
    sleep_seconds(60).await;
    let started = Instant::now();
    running.shutdown().await.unwrap();
    assert!(started.elapsed() <= Duration::from_millis(1500), "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_deferred_message_blocks_neither_other_keys_nor_the_shutdown() {
    #[subscriber(Job)]
    async fn defer_first(job: &Job, State(recorder): State<Recorder>) -> HandlerOutcome {
        if job.id == 0 {
            return HandlerOutcome::defer(Duration::from_millis(100));
        }
        recorder.push(job.id);
        HandlerOutcome::ack()
    }
    let state = MockState { has_delivery_limit: true, ..MockState::default() };
    let (broker, _) = create_mock(&create_broker(create_jobs(10, 2)).await, state);
    let recorder = Recorder::default();
    let started = Instant::now();
    create_app(&broker, recorder.clone(), |b| b.include(defer_first).build())
        .run_until(sleep_seconds(5))
        .await
        .unwrap();
    assert_eq!((recorder.to_vec(), started.elapsed().as_secs()), (vec![1, 3, 5, 7, 9], 5));
}
