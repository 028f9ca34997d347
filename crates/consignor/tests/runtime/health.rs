//! Health, pausing, bounds, and the test harness.

use consignor::SubscriptionState::{self, Blocked, Failed, Outage, Paused, Reconnecting, Stopped};
use consignor::testing::TestApp;
use consignor::{Health, Monitor};

use crate::support::*;

#[subscriber(Job, reply)]
async fn reply_done(job: &Job, State(recorder): State<Recorder>) -> Result<Done, &'static str> {
    recorder.push(job.id);
    if job.key == 99 { Err("no database") } else { Ok(Done { id: job.id }) }
}

async fn start(recorder: &Recorder) -> TestApp {
    TestApp::start(|broker| create_app(&broker, recorder.clone(), |b| b.include(reply_done).build()))
        .await
        .unwrap()
}

fn summarize_health(monitor: &Monitor) -> (bool, bool, SubscriptionState) {
    let Health { live, ready, subscriptions, .. } = monitor.health();
    (live, ready, subscriptions[0].state)
}

const HEALTHY: (bool, bool, SubscriptionState) = (true, true, SubscriptionState::Running);

#[tokio::test(start_paused = true)]
async fn a_broker_outage_affects_readiness_and_not_liveness() {
    let test = start(&Recorder::default()).await;
    let monitor = test.running().monitor();
    assert_eq!(summarize_health(&monitor), HEALTHY);
    test.faults().inject(Fault::outage());
    sleep_seconds(60).await;
    assert_eq!(summarize_health(&monitor), (true, false, Reconnecting));
    assert!(monitor.health().subscriptions[0].last_error.as_ref().unwrap().contains("injected outage"));
    test.faults().heal();
    sleep_seconds(5).await;
    assert_eq!(summarize_health(&monitor), HEALTHY);
    test.shutdown().await.unwrap();
    assert_eq!(summarize_health(&monitor), (false, false, Stopped));
}

#[tokio::test(start_paused = true)]
async fn a_failed_subscription_is_not_live() {
    let test = start(&Recorder::default()).await;
    test.publisher().publish_batch::<Job>(&create_jobs(1, 1)).await.unwrap();
    test.faults().inject(Fault::outage().permanent());
    assert!(test.idle().await.unwrap_err().to_string().contains("failed permanently"));
    assert_eq!(summarize_health(test.running()), (false, false, Failed));
}

#[tokio::test(start_paused = true)]
async fn failing_output_is_reported_as_blocked_and_bounds_fetching() {
    let recorder = Recorder::default();
    let test = start(&recorder).await;
    test.publisher().publish_batch::<Job>(&create_jobs(10_000, 100)[..99]).await.unwrap();
    test.idle().await.unwrap();
    test.faults().inject(Fault::refuse(|record| record.topic == "done"));
    test.publisher().publish_batch::<Job>(&create_jobs(10_000, 50)).await.unwrap();
    sleep_seconds(20).await;
    assert_eq!(
        (summarize_health(test.running()), recorder.to_vec().len()),
        ((true, false, Blocked), 99 + 4096)
    );
    test.faults().heal();
    test.idle().await.unwrap();
    assert_eq!(
        (summarize_health(test.running()), test.published::<Done>().unwrap().len()),
        (HEALTHY, 10_099)
    );
}

#[tokio::test(start_paused = true)]
async fn the_circuit_breaker_is_open_until_a_call_succeeds() {
    let test = start(&Recorder::default()).await;
    test.publisher()
        .batch::<Job>(&vec![Job { id: 0, key: 99 }; 6])
        .each({
            let mut key = 0..;
            move |_, m| m.key(key.next().unwrap())
        })
        .publish()
        .await
        .unwrap();
    while test.dead_letters("jobs").len() < 5 {
        sleep_seconds(1).await;
    }
    assert_eq!(summarize_health(test.running()), (true, true, Outage));
    assert_eq!(test.running().health().subscriptions[0].last_error.as_deref(), Some("no database"));

    test.publisher().publish::<Job>(&Job { id: 1, key: 7 }).await.unwrap();
    test.idle().await.unwrap();
    assert_eq!((summarize_health(test.running()), test.dead_letters("jobs").len()), (HEALTHY, 6));
    assert_eq!((test.retries("jobs")[0].attempt, test.dead_letters("jobs")[0].attempt), (1, 10));
}

#[tokio::test(start_paused = true)]
async fn the_circuit_breaker_closes_when_no_message_is_left() {
    let test = start(&Recorder::default()).await;
    for expected_count in [5, 10] {
        test.publisher().publish_batch::<Job>(&vec![Job { id: 0, key: 99 }; 5]).await.unwrap();
        test.idle().await.unwrap();
        assert_eq!(summarize_health(test.running()), HEALTHY);
        assert_eq!(
            Vec::from_iter(test.dead_letters("jobs").iter().map(|failure| failure.attempt)),
            vec![10; expected_count]
        );
        sleep_seconds(3).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_paused_subscription_starts_no_call_even_after_reconnecting() {
    let recorder = Recorder::default();
    let test = start(&recorder).await;
    sleep_seconds(1).await;
    test.running().pause("jobs").unwrap();
    test.faults().inject(Fault::outage().times(1));
    sleep_seconds(1).await;
    test.publisher().publish_batch::<Job>(&create_jobs(3, 1)).await.unwrap();
    sleep_seconds(600).await;
    assert_eq!((summarize_health(test.running()), recorder.to_vec()), ((true, true, Paused), vec![]));
    assert!(test.running().resume("jbos").unwrap_err().to_string().contains(r#"["jobs"]"#));
    test.running().resume("jobs").unwrap();
    test.idle().await.unwrap();
    assert_eq!(recorder.to_vec(), [0, 1, 2]);
}
