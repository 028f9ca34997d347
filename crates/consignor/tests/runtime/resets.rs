//! How a session ends: by a reset, a permanent error or a shutdown.

use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::mock::{MockState, create_mock};
use crate::support::*;

#[subscriber(Job, reply)]
async fn reply_after_a_minute(job: &Job, State(recorder): State<Recorder>) -> Done {
    recorder.push(job.id);
    sleep_seconds(60).await;
    Done { id: job.id }
}

#[subscriber(Job, reply)]
async fn reply_immediately(job: &Job, State(recorder): State<Recorder>) -> Done {
    recorder.push(job.id);
    Done { id: job.id }
}

async fn start_slow_app(broker: &MemoryBroker, recorder: &Recorder) -> Running {
    let definition = reply_after_a_minute.timeout(Duration::from_secs(100));
    let running =
        create_app(broker, recorder.clone(), |b| b.include(definition).build()).start().await.unwrap();
    sleep_seconds(1).await;
    running
}

#[tokio::test(start_paused = true)]
async fn a_reset_waits_for_a_handler_for_as_long_as_its_timeout() {
    let (broker, state) = create_mock(&create_broker(create_jobs(2, 1)).await, MockState::default());
    let recorder = Recorder::default();
    let running = start_slow_app(&broker, &recorder).await;
    state.revocation.notify_one();
    sleep_seconds(58).await;
    assert_eq!(state.reset_count.load(Ordering::Relaxed), 0);
    sleep_seconds(100).await;
    running.shutdown().await.unwrap();
    assert_eq!(state.reset_count.load(Ordering::Relaxed), 1);
    assert_eq!([recorder.to_vec(), list_ids(&broker, "done")], [[0, 1]; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_during_a_reset_keeps_its_timeout() {
    let (broker, state) = create_mock(&create_broker(create_jobs(1, 1)).await, MockState::default());
    let running = start_slow_app(&broker, &Recorder::default()).await;
    state.revocation.notify_one();
    sleep_seconds(1).await;
    tokio::time::timeout(Duration::from_secs(25), running.shutdown()).await.unwrap().unwrap();
    assert_eq!(broker.backlog("jobs", "app"), 1);
}

#[tokio::test(start_paused = true)]
async fn derived_ids_survive_a_redelivery_at_another_position() {
    let ack_error = Mutex::new(Some(Error::connection("the connection was lost")));
    let state = MockState { has_unstable_positions: true, ack_error, ..MockState::default() };
    let (broker, state) = create_mock(&create_broker(create_jobs(1, 1)).await, state);
    let running = create_app(&broker, Recorder::default(), |b| b.include(reply_immediately).build())
        .start()
        .await
        .unwrap();
    sleep_seconds(1).await;
    *state.ack_error.lock().unwrap() = None;
    broker.idle().await;
    running.shutdown().await.unwrap();
    let replies = broker.messages("done");
    assert!(replies.len() > 1 && replies.iter().all(|reply| reply.id == replies[0].id), "{replies:?}");
}

#[tokio::test(start_paused = true)]
async fn a_permanent_ack_error_ends_the_app() {
    let state =
        MockState { ack_error: Mutex::new(Some(Error::refused("access denied"))), ..MockState::default() };
    let (broker, _) = create_mock(&create_broker(create_jobs(1, 1)).await, state);
    let recorder = Recorder::default();
    let result = create_app(&broker, recorder.clone(), |b| b.include(reply_immediately).build())
        .run_until(sleep_seconds(600))
        .await;
    let error = result.unwrap_err().to_string();
    assert!(error.contains("cannot ack") && error.contains("access denied"), "{error}");
    assert_eq!((recorder.to_vec(), broker.backlog("jobs", "app")), (vec![0], 1));
}

#[tokio::test(start_paused = true)]
async fn a_permanent_receive_error_that_no_reset_fixes_ends_the_app() {
    let state = MockState { receive_error: Some(Error::refused("access denied")), ..MockState::default() };
    let (broker, state) = create_mock(&MemoryBroker::new(), state);
    let result = create_app(&broker, Recorder::default(), |b| b.include(reply_immediately).build())
        .run_until(sleep_seconds(600))
        .await;
    assert!(result.unwrap_err().to_string().contains("access denied"));
    assert_eq!(state.reset_count.load(Ordering::Relaxed), 2);
}

#[tokio::test(start_paused = true)]
async fn a_last_ack_or_publish_that_fails_is_the_result_of_the_shutdown() {
    for fails_ack in [true, false] {
        let (broker, state) = create_mock(&create_broker(create_jobs(1, 1)).await, MockState::default());
        let running = start_slow_app(&broker, &Recorder::default()).await;
        sleep_seconds(50).await;
        if fails_ack {
            *state.ack_error.lock().unwrap() = Some(Error::connection("an injected fault"));
        } else {
            broker.faults().inject(Fault::refuse(|_| true));
        }
        let error = running.shutdown().await.unwrap_err().to_string();
        assert!(error.contains("last commit") && error.contains("injected fault"), "{error}");
        assert_eq!(broker.backlog("jobs", "app"), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn start_up_declares_keyed_topics_first_and_dead_letter_topics_as_such() {
    #[subscriber("jobs")]
    async fn ignore(_: &Job) {}

    let (broker, state) = create_mock(&MemoryBroker::new(), MockState::default());
    let app = create_app(&broker, Recorder::default(), |b| {
        b.include(ignore.group("audit").dead_letter(DeadLetter::to("failed")));
        b.include(reply_immediately);
    });
    app.run_until(sleep_seconds(1)).await.unwrap();
    broker.publisher().message(&Audit { id: 0 }).key("k").publish().await.unwrap();
    let expected = [
        "jobs keyed=true",
        "jobs keyed=false",
        "done keyed=false",
        "failed source=jobs",
        "jobs.dead-letters.app source=jobs",
        r#"groups ["audit", "app"]"#,
        "audit keyed=true",
    ];
    assert_eq!(*state.topology_calls.lock().unwrap(), expected);
}
