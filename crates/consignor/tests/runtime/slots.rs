//! Scopes, owned transactions, transforms and layers.

use crate::support::*;

fn limit_to_one_attempt<D: consignor::Definition<P>, P>(
    definition: D,
) -> consignor::Subscriber<D::Handler, D::In, D::Needs, D::Mode> {
    definition.retry(Backoff::default().attempts(1))
}

#[tokio::test(start_paused = true)]
async fn a_second_scope_is_an_error_and_a_dropped_one_frees_the_slot() {
    #[subscriber(Job)]
    async fn begin_twice(
        job: &Job,
        Out(results): Out<impl TransactionalPublisher, Results>,
        State(recorder): State<Recorder<String>>,
    ) -> Result<(), Error> {
        let dropped = results.begin().await?;
        recorder.push(results.begin().await.err().map(|error| error.to_string()).unwrap_or_default());
        if job.id == 0 {
            dropped.message(&Audit { id: job.id }).publish().await?;
            std::future::pending::<()>().await;
        }
        drop(dropped);
        let scope = results.begin().await?;
        scope.message(&Done { id: job.id }).publish().await?;
        scope.commit().await
    }
    let broker = create_broker(create_jobs(2, 1)).await;
    let recorder = run_and_record(&broker, |b| {
        b.include(limit_to_one_attempt(begin_twice)).out(Results, TransactionalPublish).build()
    })
    .await;
    assert!(
        recorder.len() == 2
            && recorder.iter().all(|error| error.contains("already open on the slot `Results`")),
        "{recorder:?}"
    );
    assert_eq!(
        [list_ids(&broker, "done"), list_ids(&broker, "audit"), list_ids(&broker, DEAD_LETTER_TOPIC)],
        [vec![1], vec![], vec![0]]
    );
}

#[tokio::test(start_paused = true)]
async fn owned_transactions_are_independent() {
    #[subscriber(Job)]
    async fn open_three_transactions(
        _: &Job,
        Out(results): Out<impl OwnedTransactions, Results>,
    ) -> Result<(), Error> {
        let first = results.transaction().await?;
        let second = results.transaction().await?;
        let third = results.transaction().await?;
        for (id, transaction) in [(1, &first), (2, &second), (1, &third)] {
            transaction.message(&Done { id }).publish().await?;
        }
        second.abort().await?;
        tokio::spawn(third.commit()).await.unwrap()?;
        first.commit().await
    }
    let broker = create_broker(create_jobs(1, 1)).await;
    run_until_drained(
        &broker,
        create_app(&broker, (), |b| {
            b.include(open_three_transactions).out(Results, TransactionalPublish).build()
        }),
    )
    .await;
    assert_eq!(list_ids(&broker, "done"), [1, 1]);
    assert_ne!(broker.messages("done")[0].id, broker.messages("done")[1].id);
}

#[tokio::test(start_paused = true)]
async fn a_plain_commit_on_an_exactly_once_slot_names_the_remedy() {
    #[subscriber(Job)]
    async fn plain(job: &Job, Out(results): Out<impl TransactionalPublisher, Results>) -> Result<(), Error> {
        let scope = results.begin().await?;
        scope.message(&Done { id: job.id }).publish().await?;
        scope.commit().await
    }
    let broker = create_broker(create_jobs(1, 1)).await;
    run_until_drained(
        &broker,
        create_app(&broker, (), |b| {
            b.include(limit_to_one_attempt(plain)).out(Results, TransactionalPublish).exactly_once().build()
        }),
    )
    .await;
    assert!(list_ids(&broker, "done").is_empty());
    assert!(
        list_header_values(&broker, DEAD_LETTER_TOPIC, "x-dead-letter-reason")[0]
            .contains("commit_and_ack()")
    );
}

#[tokio::test(start_paused = true)]
async fn ignoring_a_failed_publish_does_not_get_the_input_acked() {
    #[subscriber(Job)]
    async fn ignore_errors(job: &Job, Out(results): Out<impl TransactionalPublisher, Results>) {
        let scope = results.begin().await.unwrap();
        let _ = scope.message(&Done { id: job.id }).publish().await;
        let _ = scope.message(&Audit { id: job.id }).header("not legal", 1).publish().await;
        let _ = scope.commit_and_ack();
    }
    let broker = create_broker(create_jobs(1, 1)).await;
    run_until_drained(
        &broker,
        create_app(&broker, (), |b| {
            b.include(limit_to_one_attempt(ignore_errors)).out(Results, TransactionalPublish).build()
        }),
    )
    .await;
    assert_eq!((list_ids(&broker, "done"), list_ids(&broker, DEAD_LETTER_TOPIC)), (vec![], vec![0]));
}

#[tokio::test(start_paused = true)]
async fn rejected_output_blocks_its_own_key_and_no_other() {
    #[subscriber(Job)]
    async fn stage_output(
        job: &Job,
        Out(results): Out<impl TransactionalPublisher, Results>,
        State(recorder): State<Recorder>,
    ) -> Result<HandlerOutcome, Error> {
        recorder.push(job.id);
        let scope = results.begin().await?;
        scope.message(&Done { id: job.id }).publish().await?;
        Ok(scope.commit_and_ack())
    }
    let broker = create_broker(create_jobs(8, 2)).await;
    let recorder = Recorder::default();
    broker.faults().inject(Fault::refuse(match_id(2)));
    let running = create_app(&broker, recorder.clone(), |b| {
        b.include(stage_output).out(Results, TransactionalPublish).build()
    })
    .start()
    .await
    .unwrap();
    sleep_seconds(600).await;
    assert_eq!(list_ids(&broker, "done"), [0, 1, 3, 5, 7]);
    broker.faults().heal();
    sleep_seconds(10).await;
    assert_eq!(
        (list_ids(&broker, "done"), recorder.to_vec()),
        (vec![0, 1, 3, 5, 7, 2, 4, 6], (0..8).collect())
    );
    running.shutdown().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn transforms_and_layers_run_on_plain_publishes_and_replies_and_not_on_scopes() {
    #[derive(OutSlot)]
    #[publishes(Audit)]
    #[destination(Names)]
    struct Routed;

    #[subscriber(Job, reply)]
    async fn publish_every_way(
        job: &Job,
        Out(routed): Out<impl TransactionalPublisher, Routed>,
    ) -> Result<Done, Error> {
        routed.publish::<Audit>(&Audit { id: job.id }).await?;
        routed.publish_batch::<Audit>(&[Audit { id: job.id }]).await?;
        let scope = routed.begin().await?;
        scope.publish::<Audit>(&Audit { id: job.id }).await?;
        scope.commit().await?;
        Ok(Done { id: job.id })
    }
    let broker = create_broker(create_jobs(1, 1)).await;
    let app = create_app(&broker.clone().rename(|name| name.replace("audit", "trail")), (), |b| {
        b.include(publish_every_way)
            .out(Routed, TransactionalPublish)
            .transform(|record| record.set_destination(format!("{}-eu", record.destination())))
            .out_reply(TransactionalPublish)
            .transactional()
            .transform(|record| record.set_header("via", "transform"));
    });
    let app = app.publish_layer(|record| {
        let via = format!("{}+layer", record.headers().get_str("via").unwrap_or_default());
        record.set_header("via", via);
    });
    run_until_drained(&broker, app).await;
    let via = ["trail-eu", "trail", "done"].map(|topic| list_header_values(&broker, topic, "via"));
    assert_eq!(via, [vec!["+layer", "+layer"], vec![""], vec!["transform+layer"]]);
}

#[tokio::test(start_paused = true)]
async fn a_layer_can_refuse_a_record() {
    #[subscriber(Job, reply)]
    async fn reply_done(job: &Job) -> Done {
        Done { id: job.id }
    }
    let broker = create_broker(create_jobs(1, 1)).await;
    run_until_drained(
        &broker,
        create_app(&broker, (), |b| b.include(limit_to_one_attempt(reply_done)).build())
            .publish_layer(|record| record.refuse("no tenant")),
    )
    .await;
    assert!(
        list_ids(&broker, "done").is_empty()
            && list_header_values(&broker, DEAD_LETTER_TOPIC, "x-dead-letter-reason")[0]
                .ends_with("no tenant")
    );
}
