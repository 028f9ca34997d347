//! Transactions and publish futures that are dropped.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;

use crate::mock::{MockState, create_mock};
use crate::support::*;

const TWO_ATTEMPTS: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(1)).attempts(2);

#[tokio::test(start_paused = true)]
async fn a_dropped_transaction_with_messages_fails_the_attempt() {
    #[subscriber(Job)]
    async fn forget_commit(
        job: &Job,
        Out(results): Out<impl TransactionalPublisher + OwnedTransactions, Results>,
        State(publisher): State<MemoryPublisher>,
    ) -> Result<(), Error> {
        let done = Done { id: job.id };
        match job.id {
            0 => results.begin().await?.message(&done).publish().await?,
            1 => drop(results.begin().await?),
            2 => {
                let transaction = results.transaction().await?;
                tokio::spawn(async move { transaction.message(&done).publish().await }).await.unwrap()?;
            }
            3 => {
                let scope = results.begin().await?;
                scope.message(&done).publish().await?;
                scope.abort().await?;
            }
            4 => publisher.begin().await?.message(&done).publish().await?,
            _ => drop(results.begin().await?.message(&done).id("").publish().await),
        }
        Ok(())
    }
    let broker = create_broker(create_jobs(6, 1)).await;
    let app = create_app(&broker, broker.publisher(), |b| {
        b.include(forget_commit.retry(TWO_ATTEMPTS)).out(Results, TransactionalPublish);
    });
    run_until_drained(&broker, app).await;
    assert_eq!([list_ids(&broker, "done"), list_ids(&broker, DEAD_LETTER_TOPIC)], [vec![], vec![0, 2, 4, 5]]);
    assert_eq!(list_header_values(&broker, DEAD_LETTER_TOPIC, "x-dead-letter-attempts"), ["2"; 4]);
    assert!(
        list_header_values(&broker, DEAD_LETTER_TOPIC, "x-dead-letter-reason")
            .iter()
            .all(|reason| reason.contains("`abort().await`"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_transaction_that_outlives_its_call_fails_no_later_call() {
    #[subscriber(Job)]
    async fn spawn_first(job: &Job, Out(results): Out<impl OwnedTransactions, Results>) -> Result<(), Error> {
        if job.id > 0 {
            sleep_seconds(2).await;
            return Ok(());
        }
        let transaction = results.transaction().await?;
        transaction.message(&Done { id: 0 }).publish().await?;
        tokio::spawn(sleep_seconds(1).map(|()| drop(transaction)));
        Ok(())
    }
    let broker = create_broker(create_jobs(2, 1)).await;
    let definition = spawn_first.retry(TWO_ATTEMPTS.attempts(1));
    run_until_drained(
        &broker,
        create_app(&broker, (), |b| b.include(definition).out(Results, TransactionalPublish).build()),
    )
    .await;
    assert_eq!(list_ids(&broker, DEAD_LETTER_TOPIC), [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn dropped_batches_use_a_bounded_amount_of_memory() {
    #[derive(serde::Serialize, Topic)]
    #[topic("pages")]
    struct Page(&'static str);

    let state = MockState { send_delay: Duration::from_secs(10), ..MockState::default() };
    let (broker, state) = create_mock(&MemoryBroker::new(), state);
    let publisher = broker.publisher();
    let batch = [Page("x".repeat(1 << 20).leak())];
    for _ in 0..80 {
        tokio::time::timeout(Duration::from_millis(1), publisher.publish_batch::<Page>(&batch))
            .await
            .unwrap_err();
    }
    assert_eq!(state.send_count.load(Ordering::Relaxed), 64);

    // An awaited batch is sent after the dropped batches have completed.
    publisher.publish_batch::<Page>(&batch).await.unwrap();
    assert_eq!(broker.backlog("pages", "none"), 65);
}
