//! Attempts, outages and dead letters.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::Instant;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn an_error_a_panic_and_a_timeout_each_get_ten_attempts() {
    #[subscriber(Job)]
    async fn always_fail(job: &Job, State(recorder): State<Recorder<(u64, Instant)>>) -> Result<(), String> {
        recorder.push((job.id, Instant::now()));
        match job.id {
            0 => Err("handler error".into()),
            1 => std::panic::resume_unwind(Box::new("boom")),
            _ => std::future::pending().await,
        }
    }
    let broker = create_broker(create_jobs(3, 3)).await;
    let recorder = run_and_record(&broker, |b| b.include(always_fail.workers(nonzero!(3))).build()).await;
    assert_eq!(recorder.len(), 30);
    let times: Vec<_> = recorder.iter().filter(|(id, _)| *id == 0).map(|(_, time)| *time).collect();
    let delays: Vec<_> = times.windows(2).map(|pair| (pair[1] - pair[0]).as_millis()).collect();
    assert!(
        (100..=126).contains(&delays[0]) && delays.is_sorted() && (24_000..=30_001).contains(&delays[8]),
        "{delays:?}"
    );

    let mut reasons = list_header_values(&broker, DEAD_LETTER_TOPIC, "x-dead-letter-reason");
    reasons.sort();
    assert_eq!(reasons, ["handler error", "the handler panicked: boom", "the handler timed out after 30s"]);
    assert_eq!(list_header_values(&broker, DEAD_LETTER_TOPIC, "x-dead-letter-attempts"), ["10"; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_deferral_is_no_attempt_and_blocks_no_other_key() {
    #[subscriber(Job)]
    async fn defer_then_retry(
        job: &Job,
        State(recorder): State<Recorder<(u64, u32)>>,
        ctx: &mut Context<'_>,
    ) -> HandlerOutcome {
        recorder.push((job.id, ctx.messages()[0].attempt()));
        match recorder.to_vec().iter().filter(|(id, _)| *id == 0).count() {
            1 if job.id == 0 => HandlerOutcome::defer(Duration::from_secs(60)),
            2 if job.id == 0 => HandlerOutcome::retry_after(Duration::from_secs(60)),
            _ => HandlerOutcome::ack(),
        }
    }
    let broker = create_broker(create_jobs(4, 2)).await;
    assert_eq!(
        run_and_record(&broker, |b| b.include(defer_then_retry).build()).await,
        [(0, 1), (1, 1), (3, 1), (0, 1), (0, 2), (2, 1)]
    );
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_an_hour_dead_letters_one_message_per_cool_down() {
    #[subscriber(Job)]
    async fn query_database(
        _: &Job,
        State(is_available): State<Arc<AtomicBool>>,
    ) -> Result<(), &'static str> {
        if is_available.load(Ordering::Relaxed) { Ok(()) } else { Err("the database is down") }
    }
    #[subscriber(Job)]
    async fn query_database_in_batch(
        _: &[Job],
        State(is_available): State<Arc<AtomicBool>>,
    ) -> Result<(), &'static str> {
        if is_available.load(Ordering::Relaxed) { Ok(()) } else { Err("the database is down") }
    }
    for (key_count, in_batches) in [(1, false), (200, false), (20, true)] {
        let broker = create_broker(create_jobs(200, key_count)).await;
        let is_available = Arc::new(AtomicBool::new(false));
        let app = create_app(&broker, is_available.clone(), |b| {
            if in_batches {
                b.include(query_database_in_batch).build()
            } else {
                b.include(query_database).build()
            }
        });
        let running = app.start().await.unwrap();
        sleep_seconds(600).await;
        // A reconnect must not close the circuit breaker.
        broker.faults().inject(Fault::outage().times(1));
        broker.insert(consignor::Record {
            topic: "jobs",
            payload: Some(br#"{"id":200,"key":0}"#),
            ..Default::default()
        });
        sleep_seconds(3000).await;
        is_available.store(true, Ordering::Relaxed);
        sleep_seconds(31).await;
        running.shutdown().await.unwrap();
        // Five messages open the circuit, and at most 15 cool-downs end within the hour.
        let dead_letter_count = broker.messages(DEAD_LETTER_TOPIC).len();
        assert!((15..=20).contains(&dead_letter_count), "{dead_letter_count} with {key_count} keys");
        assert_eq!(broker.backlog("jobs", "app"), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn many_poison_messages_are_no_outage_while_others_succeed() {
    #[subscriber(Job)]
    async fn fail_first_twenty(job: &Job) -> HandlerOutcome {
        if job.id < 20 { HandlerOutcome::retry() } else { HandlerOutcome::ack() }
    }
    let broker = create_broker(create_jobs(21, 21)).await;
    run_until_drained(&broker, create_app(&broker, (), |b| b.include(fail_first_twenty).build())).await;
    assert_eq!(broker.messages(DEAD_LETTER_TOPIC).len(), 20);
}

#[tokio::test(start_paused = true)]
async fn a_retryable_broker_error_does_not_count_as_an_attempt() {
    #[subscriber(Job)]
    async fn forward(job: &Job, State(publisher): State<MemoryPublisher>) -> HandlerOutcome {
        publisher
            .publish::<Done>(&Done { id: job.id })
            .await
            .map_or(HandlerOutcome::retry(), |()| HandlerOutcome::ack())
    }
    let broker = create_broker(create_jobs(1, 1)).await;
    broker.faults().inject(Fault::refuse(match_id(0)).times(15));
    run_until_drained(
        &broker,
        create_app(&broker, broker.publisher(), |b| {
            b.include(forward.retry(Backoff::default().attempts(2))).build()
        }),
    )
    .await;
    assert_eq!((list_ids(&broker, "done"), list_ids(&broker, DEAD_LETTER_TOPIC)), (vec![0], vec![]));
}

#[subscriber(Job)]
async fn reject_one(job: &Job) -> HandlerOutcome {
    if job.id == 1 { HandlerOutcome::reject("one") } else { HandlerOutcome::ack() }
}

#[tokio::test(start_paused = true)]
async fn the_original_is_acked_only_once_its_dead_letter_is_confirmed() {
    let broker = create_broker(create_jobs(3, 3)).await;
    broker.faults().inject(Fault::refuse(|record| record.topic == "failed").permanent());
    let running =
        create_app(&broker, (), |b| b.include(reject_one.dead_letter(DeadLetter::to("failed"))).build())
            .start()
            .await
            .unwrap();
    sleep_seconds(600).await;
    assert_eq!((broker.backlog("jobs", "app"), list_ids(&broker, "failed")), (1, vec![]));
    broker.faults().heal();
    sleep_seconds(10).await;
    assert_eq!((broker.backlog("jobs", "app"), list_ids(&broker, "failed")), (0, vec![1]));
    let original = broker.messages("jobs").remove(1);
    assert_eq!(list_header_values(&broker, "failed", "x-dead-letter-id"), [&*original.id]);
    assert_ne!(broker.messages("failed")[0].id, original.id);
    running.shutdown().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_foreign_message_past_our_size_limit_is_dead_lettered_too() {
    let broker = MemoryBroker::new();
    let payload = vec![b'x'; 17 << 20];
    broker.insert(consignor::Record { topic: "jobs", payload: Some(&payload), ..Default::default() });
    run_until_drained(&broker, create_app(&broker, (), |b| b.include(reject_one).build())).await;
    assert!(broker.messages(DEAD_LETTER_TOPIC)[0].payload == Some(payload));
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_that_exceeds_the_size_limit_is_sent_without_the_added_headers() {
    let broker = MemoryBroker::new().capacity_bytes(1000);
    let payload = [b'x'; 900];
    broker.insert(consignor::Record { topic: "jobs", payload: Some(&payload), ..Default::default() });
    run_until_drained(&broker, create_app(&broker, (), |b| b.include(reject_one).build())).await;
    let dead_letter = broker.messages(DEAD_LETTER_TOPIC).remove(0);
    assert!(dead_letter.payload == Some(payload.into()) && dead_letter.headers.view().is_empty());
}

#[tokio::test(start_paused = true)]
async fn halt_ends_the_app_and_leaves_the_message() {
    let broker = create_broker(create_jobs(3, 1)).await;
    let app = create_app(&broker, (), |b| {
        b.include(reject_one.dead_letter(DeadLetter::Halt));
        b.include(reject_one.group("other"));
    });
    let error = app.run_until(std::future::pending::<()>()).await.unwrap_err();
    assert!(matches!(error, Error::Halted(_)) && error.to_string().ends_with("one"), "{error}");
    assert_eq!((broker.backlog("jobs", "app"), list_ids(&broker, DEAD_LETTER_TOPIC)), (2, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_failure_marked_as_transient_does_not_count_as_an_attempt() {
    #[subscriber(Job)]
    async fn wait(
        _: &Job,
        State(recorder): State<Recorder<u32>>,
        ctx: &mut Context<'_>,
    ) -> Result<(), &'static str> {
        recorder.push(ctx.messages()[0].attempt());
        ctx.spare_attempt();
        if recorder.to_vec().len() < 15 { Err("the database is unavailable") } else { Ok(()) }
    }
    let broker = create_broker(create_jobs(1, 1)).await;
    assert_eq!(run_and_record(&broker, |b| b.include(wait).build()).await, [1; 15]);
}

#[subscriber(Job)]
async fn fail_first_six(job: &Job, State(recorder): State<Recorder>) -> HandlerOutcome {
    if job.id < 6 {
        return HandlerOutcome::retry_after(Duration::from_millis(10))
            .reason(format_args!("job {}\nfailed", job.id));
    }
    recorder.push(job.id);
    HandlerOutcome::ack()
}

#[tokio::test(start_paused = true)]
async fn poison_messages_that_open_the_circuit_do_not_block_their_key_forever() {
    for (circuit_breaker, expected_seconds) in [
        (CircuitBreaker::default(), 10),
        (CircuitBreaker::new(4), 30),
        (CircuitBreaker::new(6), 0),
        (CircuitBreaker::disabled(), 0),
    ] {
        let broker = create_broker(create_jobs(106, 1)).await;
        let recorder = Recorder::default();
        let definition = fail_first_six.circuit_breaker(circuit_breaker);
        let start = Instant::now();
        create_app(&broker, recorder.clone(), |b| b.include(definition).build())
            .run_until(broker.idle())
            .await
            .unwrap();
        assert_eq!(start.elapsed().as_secs(), expected_seconds, "{circuit_breaker:?}");
        assert_eq!(recorder.to_vec(), Vec::from_iter(6..106));
        let reasons = list_header_values(&broker, DEAD_LETTER_TOPIC, "x-dead-letter-reason");
        assert_eq!(reasons, Vec::from_iter((0..6).map(|id| format!("job {id} failed"))));
    }
}
