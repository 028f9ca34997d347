//! The publisher, outside any handler.

use std::time::Duration;

use serde::Serialize;

use crate::support::*;

fn unwrap_partial_batch(result: Result<(), Error>) -> BatchFailure {
    match result {
        Err(Error::PartialBatch(failure)) => failure,
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn each_record_has_its_own_result() {
    let broker = MemoryBroker::new();
    broker.faults().inject(Fault::refuse(match_id(1)).permanent());
    broker.faults().inject(Fault::refuse(match_id(3)));
    broker.faults().inject(Fault::lose_confirmation(match_id(4)));
    let failure = unwrap_partial_batch(broker.publisher().publish_batch::<Job>(&create_jobs(6, 6)).await);
    assert_eq!((failure.succeeded(), failure.failed(), failure.unattempted()), (3, &[1, 3][..], &[4][..]));
    assert_eq!(
        (failure.to_republish(), failure.in_doubt(), failure.permanent()),
        (&[1, 3, 4][..], &[4][..], &[1][..])
    );
    assert!(
        failure.source().is_retryable()
            && failure.error_at(0).is_none()
            && !failure.error_at(1).unwrap().is_retryable()
    );
    assert_eq!(list_ids(&broker, "jobs"), [0, 2, 4, 5]);
}

#[tokio::test]
async fn with_nothing_confirmed_the_error_is_not_partial_and_stays_in_doubt() {
    let broker = MemoryBroker::new();
    broker.faults().inject(Fault::refuse(match_id(0)));
    broker.faults().inject(Fault::lose_confirmation(match_id(1)));
    let error = broker.publisher().publish_batch::<Job>(&create_jobs(2, 2)).await.unwrap_err();
    assert!(matches!(error, Error::Refused(_)) && error.is_in_doubt(), "{error:?}");
    let failure = broker.publisher().batch::<Job>(&create_jobs(2, 2)).publish_each().await.unwrap_err();
    assert_eq!((failure.succeeded(), failure.to_republish()), (0, &[0, 1][..]));
}

#[tokio::test(start_paused = true)]
async fn a_retry_keeps_its_id_and_stays_in_doubt_after_a_later_rejection() {
    let broker = MemoryBroker::new();
    let mut attempt_count = 0;
    broker.faults().inject(Fault::lose_confirmation(match_id(1)));
    broker.faults().inject(
        Fault::refuse(move |record| {
            match_id(1)(record) && {
                attempt_count += 1;
                attempt_count > 2
            }
        })
        .permanent(),
    );
    let failure = unwrap_partial_batch(
        broker.publisher().batch::<Job>(&create_jobs(3, 3)).retry(Backoff::default()).publish().await,
    );
    assert_eq!((failure.failed(), failure.in_doubt(), failure.permanent()), (&[][..], &[1][..], &[1][..]));
    let stored = broker.messages("jobs");
    assert_eq!(list_ids(&broker, "jobs"), [0, 1, 2, 1]);
    assert_eq!(stored[1].id, stored[3].id);
}

#[tokio::test(start_paused = true)]
async fn an_ordered_batch_blocks_only_the_failed_key() {
    let broker = MemoryBroker::new();
    broker.faults().inject(Fault::refuse(match_id(2)).permanent());
    let failure = unwrap_partial_batch(
        broker
            .publisher()
            .batch::<Job>(&create_jobs(40, 2))
            .ordered()
            .retry(Backoff::default())
            .publish()
            .await,
    );
    assert_eq!((failure.failed(), failure.permanent()), (&[2][..], &[2][..]));
    assert_eq!(failure.unattempted(), Vec::from_iter((4..40).step_by(2)));
    assert_eq!(list_ids(&broker, "jobs"), Vec::from_iter([0].into_iter().chain((1..40).step_by(2))));
}

#[tokio::test]
async fn a_full_topic_refuses_retryably_until_it_is_consumed() {
    #[subscriber(Job)]
    async fn ignore(_: &Job) {}
    let broker = MemoryBroker::new().capacity(3);
    let failure = unwrap_partial_batch(broker.publisher().publish_batch::<Job>(&create_jobs(5, 5)).await);
    assert!(failure.failed() == [3, 4] && failure.is_retryable(), "{failure}");

    let running = create_app(&broker, (), |b| b.include(ignore).build()).start().await.unwrap();
    let backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(1)).forever();
    broker.publisher().batch::<Job>(&create_jobs(20, 5)).retry(backoff).publish().await.unwrap();
    running.shutdown().await.unwrap();
}

#[tokio::test]
async fn ids_are_unique_unless_the_topic_names_their_source() {
    #[derive(Topic)]
    #[topic("by-field", message = Job, id = id)]
    struct ByField;
    #[derive(Topic)]
    #[topic("by-content", message = Job, id = content)]
    struct ByContent;

    let broker = MemoryBroker::new();
    for _ in 0..2 {
        broker.publisher().publish_batch::<Job>(&create_jobs(2, 1)).await.unwrap();
        broker.publisher().publish_batch::<ByField>(&create_jobs(2, 1)).await.unwrap();
        broker.publisher().publish_batch::<ByContent>(&create_jobs(2, 1)).await.unwrap();
    }
    let stored = |topic| Vec::from_iter(broker.messages(topic).into_iter().map(|message| message.id));
    assert_eq!(std::collections::HashSet::<String>::from_iter(stored("jobs")).len(), 4);
    assert_eq!(stored("by-field"), ["0", "1", "0", "1"]);
    let hashes = stored("by-content");
    assert!(hashes[0] != hashes[1] && hashes[..2] == hashes[2..], "{hashes:?}");
}

#[tokio::test]
async fn only_the_none_of_an_option_is_a_tombstone() {
    #[derive(Topic)]
    #[topic("prices", message = Option<u64>)]
    struct Prices;
    #[derive(Serialize, Topic)]
    #[topic("prices")]
    struct Ping;

    let broker = MemoryBroker::new();
    broker.publisher().message_for::<Prices>(&None).key("tea").publish().await.unwrap();
    broker.publisher().publish::<Ping>(&Ping).await.unwrap();
    let payloads = Vec::from_iter(broker.messages("prices").into_iter().map(|message| message.payload));
    assert_eq!(payloads, [None, Some(b"null".to_vec())]);
}

#[tokio::test]
async fn illegal_names_are_refused_with_a_remedy() {
    #[derive(Topic)]
    #[topic("", message = u8)]
    struct EmptyName;

    let broker = MemoryBroker::new();
    let publisher = broker.publisher();
    let done = Done { id: 1 };
    let message = || publisher.message(&done);
    for (error, text) in [
        (broker.declare::<EmptyName>().await, "is empty"),
        (publisher.publish::<EmptyName>(&1).await, "is empty"),
        (message().to("a\u{1b}[2J").publish().await, r#""a\u{1b}[2J" has a control character"#),
        (message().to("ü".repeat(101)).publish().await, "is too long"),
        (message().header("a\r\nb", 1).publish().await, "visible ASCII"),
        (message().header("", 1).publish().await, "visible ASCII"),
        (message().header("X-Message-Id", 1).publish().await, "`.id(..)`"),
        (message().header("big", "x".repeat(70_000)).publish().await, "move data into the payload"),
        (message().id("").publish().await, "1 to 255 bytes"),
        (broker.clone().rename(|_| String::new()).publisher().publish::<Done>(&done).await, "`rename`"),
    ] {
        let error = error.unwrap_err();
        assert!(error.to_string().contains(text) && !error.is_retryable() && !error.is_in_doubt(), "{error}");
    }
    assert!(broker.messages("done").is_empty());
}

#[tokio::test]
async fn an_oversized_transaction_is_refused_whole() {
    let broker = MemoryBroker::new();
    let transaction = broker.publisher().transaction().await.unwrap();
    let error = transaction.publish_batch::<Job>(&create_jobs(100_001, 1)).await.unwrap_err();
    assert!(matches!(error, Error::TooLarge(_)) && error.to_string().contains("100000 records"), "{error}");
    assert!(matches!(transaction.commit().await, Err(Error::TooLarge(_))));
    assert!(broker.messages("jobs").is_empty());
}

#[tokio::test]
async fn a_commit_error_says_whether_it_is_in_doubt() {
    let broker = MemoryBroker::new();
    for (fault, in_doubt, text) in
        [(Fault::fail_commit(), false, "aborted"), (Fault::lose_commit_confirmation(), true, "in doubt")]
    {
        broker.faults().inject(fault.times(1));
        let transaction = broker.publisher().transaction().await.unwrap();
        transaction.publish_batch::<Job>(&create_jobs(2, 1)).await.unwrap();
        let error = transaction.commit().await.unwrap_err();
        assert!(error.is_in_doubt() == in_doubt && error.to_string().contains(text), "{error}");
        assert_eq!(broker.messages("jobs").len(), if in_doubt { 2 } else { 0 });
    }
}

#[tokio::test]
async fn a_large_batch_reports_by_the_callers_indices() {
    let broker = MemoryBroker::new();
    broker.faults().inject(Fault::refuse(|record| record.key == Some(b"12345")));
    let failure =
        unwrap_partial_batch(broker.publisher().publish_batch::<Job>(&create_jobs(35_000, 20_000)).await);
    assert_eq!((failure.succeeded(), failure.to_republish()), (34_998, &[12_345, 32_345][..]));
}

#[tokio::test]
async fn encoded_records_are_published_later_with_their_ids_and_in_key_order() {
    let broker = MemoryBroker::new();
    let publisher = broker.publisher();
    let mut records =
        publisher.batch::<Job>(&create_jobs(4, 2)).each(|_, m| m.header("a", 1)).encode().unwrap();
    records.extend(&publisher.message(&Done { id: 4 }).id("own").encode().unwrap(), 0..1);
    records.push(&Done::SPEC, consignor::Record { id: b"\xff", ..Default::default() });
    assert!(broker.messages("jobs").is_empty());

    broker.faults().inject(Fault::refuse(match_id(1)));
    let failure = publisher.publish_records(records.clone()).await.unwrap_err();
    assert_eq!((failure.to_republish(), failure.permanent()), (&[1, 3, 5][..], &[5][..]));
    assert_eq!(
        (list_ids(&broker, "jobs"), list_header_values(&broker, "jobs", "a")),
        (vec![0, 2], vec!["1".into(); 2])
    );
    assert_eq!(broker.messages("jobs")[1].id.as_bytes(), records.get(2).id);
    assert_eq!(broker.messages("done")[0].id, "own");
}
