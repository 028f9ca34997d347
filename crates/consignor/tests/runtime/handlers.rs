//! What handlers take and return, with macros and without.

use std::time::Duration;

use consignor::Inlet;
use tokio::time::Instant;

use crate::support::*;

#[subscriber("jobs", reply)]
async fn reply_done(jobs: &[Job]) -> Vec<Done> {
    jobs.iter().map(|job| Done { id: job.id }).collect()
}

#[tokio::test(start_paused = true)]
async fn hand_written_handlers_do_what_the_macros_do() {
    struct ReplyDone;
    impl Handle<[Job], Vec<Done>> for ReplyDone {
        fn handle(
            &self,
            jobs: &[Job],
            _: &(),
            _: &mut Context<'_>,
        ) -> impl Future<Output = Result<Vec<Done>, Vec<HandlerOutcome>>> {
            std::future::ready(Ok(jobs.iter().map(|job| Done { id: job.id }).collect()))
        }
    }

    struct AuditSlot;
    impl OutSlot for AuditSlot {
        const NAME: &'static str = "trail";
        type Destination = Reads;
    }
    impl PublishedThrough<AuditSlot> for Audit {}

    struct Record;
    impl<R, T> Handle<Job, (), Outs<(R, T)>> for Record
    where
        R: OutEntry<Results>,
        T: OutEntry<AuditSlot, Wire: TransactionalPublisher>,
    {
        async fn handle(
            &self,
            job: &Job,
            outs: &Outs<(R, T)>,
            _: &mut Context<'_>,
        ) -> Result<(), HandlerOutcome> {
            outs.get(Results)
                .message(&Done { id: job.id })
                .to("plain")
                .publish()
                .await
                .map_err(|_| HandlerOutcome::retry())?;
            let Ok(scope) = outs.get(AuditSlot).begin().await else { return Err(HandlerOutcome::retry()) };
            let _ = scope.message(&Audit { id: job.id }).publish().await;
            scope.commit_and_ack().into()
        }
    }

    let broker = create_broker(create_jobs(3, 1)).await;
    let app = create_app(&broker, (), |b| {
        b.include(subscriber("jobs", ReplyDone).reply().batch(nonzero!(2)).build())
            .out_reply(TransactionalPublish)
            .transactional();
        b.include(subscriber(Inlet::of::<Job>(), Record).group("other"))
            .out(Results, Publish)
            .out(AuditSlot, TransactionalPublish);
    });
    run_until_drained(&broker, app).await;
    assert_eq!(["done", "plain", "audit"].map(|topic| list_ids(&broker, topic)), [[0, 1, 2]; 3]);
}

#[tokio::test(start_paused = true)]
async fn the_context_describes_each_message() {
    #[subscriber(Job)]
    async fn record_context(jobs: &[Job], ctx: &mut Context<'_>, State(recorder): State<Recorder<String>>) {
        for (job, m) in jobs.iter().zip(ctx.messages()) {
            let key = m.key().map(String::from_utf8_lossy);
            let tenant = m.headers().get_str("tenant");
            recorder.push(format!(
                "{} {} {key:?} {tenant:?} {} {}",
                job.id,
                m.id(),
                m.position(),
                m.attempt()
            ));
            assert!(m.timestamp().unwrap().elapsed().unwrap() < Duration::from_secs(600));
        }
    }
    let broker = MemoryBroker::new();
    broker
        .publisher()
        .message(&Job { id: 7, key: 3 })
        .id("own")
        .header("tenant", "a")
        .publish()
        .await
        .unwrap();
    broker.insert(consignor::Record {
        topic: "jobs",
        payload: Some(br#"{"id":8,"key":0}"#),
        ..Default::default()
    });
    let recorder = run_and_record(&broker, |b| b.include(record_context).build()).await;
    assert_eq!(recorder, [r#"7 own Some("3") Some("a") 0-0 1"#, "8 jobs:0-1 None None 0-1 1"]);
    assert!(broker.messages(DEAD_LETTER_TOPIC).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_replying_handler_may_skip_or_reject() {
    #[subscriber(Job, reply)]
    async fn reply_or_reject(job: &Job) -> Result<Option<Done>, HandlerOutcome> {
        match job.id {
            1 => Err(HandlerOutcome::reject("odd")),
            id => Ok((id > 0).then_some(Done { id })),
        }
    }
    let broker = create_broker(create_jobs(3, 1)).await;
    run_until_drained(&broker, create_app(&broker, (), |b| b.include(reply_or_reject).build())).await;
    assert_eq!((list_ids(&broker, "done"), list_ids(&broker, DEAD_LETTER_TOPIC)), (vec![2], vec![1]));
    assert_eq!(list_header_values(&broker, DEAD_LETTER_TOPIC, "x-dead-letter-attempts"), ["1"]);
}

#[tokio::test(start_paused = true)]
async fn replies_to_another_broker_are_confirmed_before_the_ack() {
    let broker = create_broker(create_jobs(3, 1)).await;
    let other = MemoryBroker::new();
    let app = create_app(&broker, (), |b| {
        b.include(reply_done).out_reply(TransactionalPublish.on(&other)).transactional().build()
    });
    other.faults().inject(Fault::fail_commit());
    let running = app.start().await.unwrap();
    sleep_seconds(600).await;
    assert_eq!((broker.backlog("jobs", "app"), list_ids(&other, "done")), (3, vec![]));

    other.faults().heal();
    sleep_seconds(10).await;
    running.shutdown().await.unwrap();
    assert_eq!(
        (broker.backlog("jobs", "app"), list_ids(&other, "done"), list_ids(&broker, "done")),
        (0, vec![0, 1, 2], vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn a_redelivery_derives_the_same_ids_and_another_group_does_not() {
    let mut runs = Vec::new();
    for group in ["app", "app", "other"] {
        let broker = MemoryBroker::new();
        broker
            .publisher()
            .batch::<Job>(&create_jobs(2, 1))
            .each(|job, m| m.id(job.id))
            .publish()
            .await
            .unwrap();
        create_app(&broker, (), |b| b.include(reply_done.group(group)).build())
            .run_until(sleep_seconds(1))
            .await
            .unwrap();
        runs.push(Vec::from_iter(broker.messages("done").into_iter().map(|message| message.id)));
    }
    assert!(runs[0] == runs[1] && runs[0][0] != runs[0][1], "{runs:?}");
    assert!(runs[2].iter().all(|id| !runs[0].contains(id)), "{runs:?}");
}

#[tokio::test(start_paused = true)]
async fn workers_handle_different_keys_concurrently_and_one_key_sequentially() {
    #[subscriber(Job)]
    async fn handle_slowly(_: &Job, State(recorder): State<Recorder<Instant>>) {
        sleep_seconds(1).await;
        recorder.push(Instant::now());
    }
    for (key_count, unordered, expected_seconds) in
        [(1, false, 8), (2, false, 4), (8, false, 2), (1, true, 2)]
    {
        let broker = create_broker(create_jobs(8, key_count)).await;
        let started = Instant::now();
        let definition = if unordered { handle_slowly.unordered() } else { handle_slowly.build() };
        let recorder = run_and_record(&broker, |b| b.include(definition.workers(nonzero!(4))).build()).await;
        assert_eq!((recorder[7] - started).as_secs(), expected_seconds, "{key_count} keys");
    }
}

#[tokio::test(start_paused = true)]
async fn json_with_a_byte_order_mark_is_decoded() {
    #[subscriber(Job)]
    async fn record(job: &Job, State(recorder): State<Recorder>) {
        recorder.push(job.id);
    }
    let broker = MemoryBroker::new();
    let payload = Some("\u{feff}{\"id\": 7, \"key\": 0}\r\n".as_bytes());
    broker.insert(consignor::Record { topic: "jobs", payload, ..Default::default() });
    assert_eq!(run_and_record(&broker, |b| b.include(record).build()).await, [7]);
}

#[tokio::test(start_paused = true)]
async fn the_question_mark_retries_in_a_handler_that_returns_outcomes() {
    #[subscriber(Job)]
    async fn parse(job: &Job) -> Result<(), HandlerOutcome> {
        if job.id == 0 {
            return Err(HandlerOutcome::reject("zero"));
        }
        "x".parse::<u8>()?;
        Ok(())
    }
    let broker = create_broker(create_jobs(2, 1)).await;
    run_until_drained(&broker, create_app(&broker, (), |b| b.include(parse).build())).await;
    assert_eq!(
        list_header_values(&broker, DEAD_LETTER_TOPIC, "x-dead-letter-reason"),
        ["zero", "invalid digit found in string"]
    );
    assert_eq!(list_header_values(&broker, DEAD_LETTER_TOPIC, "x-dead-letter-attempts"), ["1", "10"]);
}

#[tokio::test(start_paused = true)]
async fn a_key_and_an_id_may_be_named_in_quotes() {
    #[derive(Topic)]
    #[topic("jobs", message = Job, key = "key", id = "id")]
    struct Jobs;

    let broker = MemoryBroker::new();
    broker.publisher().publish::<Jobs>(&Job { id: 7, key: 3 }).await.unwrap();
    let message = &broker.messages("jobs")[0];
    assert_eq!((&*message.id, message.key.as_deref()), ("7", Some(&b"3"[..])));
}

#[tokio::test]
async fn a_handler_is_callable_without_an_app() {
    #[subscriber(Job, reply)]
    async fn handle_job(
        job: &Job,
        Out(results): Out<impl TransactionalPublisher, Results>,
        State(offset): State<u64>,
        ctx: &mut Context<'_>,
    ) -> Result<Done, Error> {
        let scope = results.begin().await?;
        scope.message(&Audit { id: job.id }).header("cause", ctx.messages()[0].id()).publish().await?;
        scope.commit().await?;
        Ok(Done { id: job.id + *offset })
    }
    assert_eq!(reply_done(&create_jobs(2, 1)).await[1].id, 1);

    let broker = MemoryBroker::new();
    let slot = consignor::testing::create_slot(&broker);
    let messages = [MessageInfo::from(consignor::Record { id: b"job-7", ..Default::default() })];
    let mut context = Context::new("jobs", "app", &messages);
    let reply = handle_job(&Job { id: 7, key: 0 }, Out(&slot), State(10.into()), &mut context).await;
    assert_eq!(reply.unwrap().id, 17);
    assert_eq!(list_header_values(&broker, "audit", "cause"), ["job-7"]);
    assert!(!slot.begin().await.unwrap().commit_and_ack().is_ack(), "there is no input to ack");
}
