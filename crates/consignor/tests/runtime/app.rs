//! Starting, stopping, and replicas.

use std::time::Duration;

use tokio::time::Instant;

use crate::support::*;

#[subscriber(Job)]
async fn handle_slowly(job: &Job, Out(results): Out<impl Publishes, Results>) -> Result<(), Error> {
    sleep_seconds(2).await;
    results.publish::<Done>(&Done { id: job.id }).await
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_finishes_or_requeues_in_flight_messages_within_its_timeout() {
    for (shutdown_timeout, finished) in [(10_000, 10), (500, 0), (0, 0)] {
        let broker = create_broker(create_jobs(50, 50)).await;
        let shutdown_timeout = Duration::from_millis(shutdown_timeout);
        let app = create_app(&broker, (), |b| {
            b.include(handle_slowly.workers(nonzero!(10))).out(Results, Publish).build()
        });
        let running = app.shutdown_timeout(shutdown_timeout).start().await.unwrap();
        sleep_seconds(1).await;
        let start = Instant::now();
        running.shutdown().await.unwrap();
        assert!(start.elapsed() <= shutdown_timeout + Duration::from_millis(2), "{:?}", start.elapsed());
        sleep_seconds(60).await;
        assert_eq!(
            (list_ids(&broker, "done").len(), broker.backlog("jobs", "app")),
            (finished, 50 - finished)
        );
        assert!(broker.messages(DEAD_LETTER_TOPIC).is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_keyed_topic_has_a_single_active_consumer_and_fails_over_in_order() {
    #[subscriber("jobs")]
    async fn record_input(job: &Job, State(replica): State<(u64, Recorder<(u64, u64)>)>) {
        sleep_seconds(1).await;
        replica.1.push((replica.0, job.id));
    }
    let broker = create_broker(create_jobs(30, 3)).await;
    let recorder = Recorder::default();
    let first = create_app(&broker, (1, recorder.clone()), |b| b.include(record_input).build())
        .start()
        .await
        .unwrap();
    let second = create_app(&broker, (2, recorder.clone()), |b| b.include(record_input).build())
        .start()
        .await
        .unwrap();
    tokio::time::sleep(Duration::from_millis(4500)).await;
    drop(first);
    sleep_seconds(60).await;
    second.shutdown().await.unwrap();
    assert_eq!(recorder.to_vec(), Vec::from_iter((0..30).map(|id| (if id < 5 { 1 } else { 2 }, id))));
}

#[tokio::test(start_paused = true)]
async fn a_subscription_recovers_from_an_outage_and_a_permanent_error_ends_the_app() {
    let broker = create_broker(create_jobs(3, 3)).await;
    let running = create_app(&broker, (), |b| b.include(handle_slowly).out(Results, Publish).build())
        .start()
        .await
        .unwrap();
    broker.faults().inject(Fault::outage());
    sleep_seconds(1200).await;
    broker.faults().heal();
    sleep_seconds(15).await;
    assert_eq!((list_ids(&broker, "done"), broker.backlog("jobs", "app")), (vec![0, 1, 2], 0));

    broker.publisher().publish_batch::<Job>(&create_jobs(1, 1)).await.unwrap();
    broker.faults().inject(Fault::outage().permanent());
    let error = running.stopped().await.unwrap_err();
    assert!(error.to_string().contains(r#"the subscription to "jobs" failed permanently"#), "{error}");
}

#[tokio::test]
async fn an_invalid_definition_fails_at_start_up() {
    #[subscriber(Job)]
    async fn ignore(_: &Job) {}
    let broker = MemoryBroker::new();
    for (app, text) in [
        (
            create_app(&broker, (), |b| (b.include(ignore).build(), b.include(ignore).build()).0),
            "`.group(..)`",
        ),
        (create_app(&broker, (), |b| b.include(ignore.group("")).build()), "the group name"),
        (
            create_app(&broker, (), |b| b.include(ignore.dead_letter(DeadLetter::to("jobs"))).build()),
            "to itself",
        ),
        (create_app(&broker, (), |b| b.include(ignore.workers(nonzero!(usize::MAX))).build()), "workers"),
    ] {
        let error = app.start().await.unwrap_err();
        assert!(matches!(error, Error::Invalid(_)) && error.to_string().contains(text), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn extreme_settings_do_not_overflow() {
    #[subscriber(Job)]
    async fn defer_forever(jobs: &[Job]) -> Vec<HandlerOutcome> {
        sleep_seconds(1).await;
        jobs.iter()
            .map(|job| if job.id == 0 { HandlerOutcome::defer(Duration::MAX) } else { HandlerOutcome::ack() })
            .collect()
    }
    let broker = create_broker(create_jobs(2, 2)).await.request_timeout(Duration::MAX);
    let app = create_app(&broker, (), |b| {
        b.include(defer_forever.batch(nonzero!(usize::MAX)).timeout(Duration::MAX)).build()
    });
    app.shutdown_timeout(Duration::MAX).run_until(sleep_seconds(5)).await.unwrap();
    assert_eq!(broker.backlog("jobs", "app"), 1);
}

#[tokio::test(start_paused = true)]
async fn a_task_stops_with_the_app_and_its_error_ends_the_app() {
    let recorder = Recorder::default();
    let started = Instant::now();
    let task_recorder = recorder.clone();
    let app = Consignor::new(AppInfo::new("app", "1"))
        .with_task(async move |stopping| {
            stopping.await;
            task_recorder.push(1);
            Ok(())
        })
        .with_task(|_| std::future::pending())
        .with_task(async |_| Err(Error::invalid("no such table")));
    let error = app.run_until(sleep_seconds(600)).await.unwrap_err();
    assert_eq!((error.to_string(), recorder.to_vec()), ("no such table".into(), vec![1]));
    assert_eq!(started.elapsed().as_secs(), 25);
}
