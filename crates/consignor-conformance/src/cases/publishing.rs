//! What a publish stores, and which results it reports.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use consignor::memory::prelude::*;
use futures_util::future::try_join_all;
use serde::Serialize;

use super::support::{SHORT_BACKOFF, get_capabilities, is_in_key_order, match_number};
use crate::context::TestContext;
use crate::fixtures::{Order, Orders, Receipt, create_orders};
use crate::judge::{Judge, RawMessage};
use crate::platform::bind_unreachable_seeds;

fn unwrap_partial_batch(result: Result<(), Error>) -> BatchFailure {
    match result {
        Err(Error::PartialBatch(failure)) => failure,
        other => panic!("expected Error::PartialBatch, got {other:?}"),
    }
}

pub async fn batch_is_stored_as_unwrapped_payloads_with_metadata<J: Judge>(context: TestContext<J>) {
    context.broker.declare::<Order>().await.unwrap();
    context.broker.declare::<Order>().await.unwrap();
    let publisher = context.broker.publisher();
    let batch = create_orders(0..40);
    publisher.publish_batch::<Order>(&[]).await.unwrap();
    publisher.batch::<Order>(&batch).each(|order, m| m.header("tenant", order.id)).publish().await.unwrap();
    publisher.message(&create_orders([40])[0]).id("explicit").key("other").publish().await.unwrap();

    let mut stored = context.read_messages("orders", 41).await;
    assert_eq!(stored.iter().map(|message| message.id.clone().unwrap()).collect::<HashSet<_>>().len(), 41);
    let last = stored.remove(stored.iter().position(|message| message.parse_number() == 40).unwrap());
    assert_eq!((last.id.as_deref(), last.key.as_deref()), (Some("explicit"), Some(&b"other"[..])));
    assert!(is_in_key_order(&Vec::from_iter(stored.iter().map(RawMessage::parse_number))));
    for message in stored {
        let order = &batch[message.parse_number() as usize];
        assert_eq!(message.payload, Some(serde_json::to_vec(order).unwrap()));
        assert_eq!(message.key.as_deref(), Some(order.customer.as_bytes()));
        assert_eq!(message.headers, [("tenant".to_owned(), order.id.to_string().into_bytes())]);
    }
}

pub async fn oversized_record_does_not_fail_the_rest_of_its_batch<J: Judge>(context: TestContext<J>) {
    let publisher = context.broker.publisher();
    let mut batch = create_orders(0..25);
    batch[12].note = "x".repeat(get_capabilities(&context.broker).max_record_bytes);
    let failure = unwrap_partial_batch(publisher.publish_batch::<Orders>(&batch).await);
    assert_eq!((failure.succeeded(), failure.failed(), failure.in_doubt()), (24, &[][..], &[][..]));
    assert_eq!([failure.unattempted(), failure.to_republish(), failure.permanent()], [[12]; 3]);
    assert!(matches!(failure.source(), Error::TooLarge(_)) && !failure.is_retryable(), "{failure}");

    batch[12].note.clear();
    publisher.publish_batch::<Orders>(&batch[12..13]).await.unwrap();
    context.assert_numbers(Orders::NAME, 0..25).await;
}

pub async fn republishing_unconfirmed_records_stores_each_record_once<J: Judge>(context: TestContext<J>) {
    let publisher = context.broker.publisher();
    let batch = create_orders(0..35);
    context.faults.inject(Fault::refuse_at([0, 3, 17]));
    let failure = unwrap_partial_batch(publisher.publish_batch::<Orders>(&batch).await);
    assert_eq!(
        (failure.succeeded(), failure.failed(), failure.unattempted()),
        (32, &[0, 3, 17][..], &[][..])
    );
    context.assert_numbers(Orders::NAME, (0..35).filter(|number| ![0, 3, 17].contains(number))).await;

    let unconfirmed: Vec<_> = failure.to_republish().iter().map(|&index| batch[index].clone()).collect();
    publisher.publish_batch::<Orders>(&unconfirmed).await.unwrap();
    context.assert_numbers(Orders::NAME, 0..35).await;
}

pub async fn encoding_error_sends_nothing<J: Judge>(context: TestContext<J>) {
    /// A non-empty `cells` fails to encode, because a JSON object's key cannot be a tuple.
    #[derive(Serialize, Topic)]
    #[topic("grids")]
    struct Grid {
        id: u64,
        cells: BTreeMap<(u8, u8), u8>,
    }
    let grids = [(0, None), (1, Some(((0, 0), 1))), (2, None)]
        .map(|(id, cell)| Grid { id, cells: BTreeMap::from_iter(cell) });
    let publisher = context.broker.publisher();
    let error = publisher.publish_batch::<Grid>(&grids).await.unwrap_err();
    assert!(matches!(error, Error::Serialization(_)) && error.to_string().contains("record 1"), "{error}");

    let failure = publisher.batch::<Grid>(&grids).publish_each().await.unwrap_err();
    assert_eq!((failure.succeeded(), failure.permanent()), (2, &[1][..]));
    context.assert_numbers("grids", [0, 2]).await;
}

pub async fn concurrent_publishes_are_all_stored<J: Judge>(context: TestContext<J>) {
    let tasks = (0..64).map(|id| {
        let publisher = context.broker.publisher();
        tokio::spawn(async move { publisher.publish::<Receipt>(&Receipt { id }).await.unwrap() })
    });
    try_join_all(tasks).await.unwrap();
    context.assert_numbers("receipts", 0..64).await;
}

pub async fn ordered_batch_preserves_key_order_through_retries<J: Judge>(context: TestContext<J>) {
    context.faults.inject(Fault::refuse(match_number(7)).times(3));
    let publisher = context.broker.publisher();
    publisher.batch::<Order>(&create_orders(0..60)).ordered().retry(SHORT_BACKOFF).publish().await.unwrap();
    context.assert_numbers("orders", 0..60).await;
    assert!(is_in_key_order(&Vec::from_iter(
        context.read_messages("orders", 60).await.iter().map(RawMessage::parse_number)
    )));
}

pub async fn sanitized_topic_names_do_not_collide<J: Judge>(context: TestContext<J>) {
    let prefix = "n".repeat(199);
    let names = [
        "a.b",
        "a_b",
        "a b",
        "a/b",
        "a.*",
        "a.>",
        "a..b",
        "ü{\"#}",
        &format!("{prefix}1"),
        &format!("{prefix}2"),
    ];
    let publisher = context.broker.publisher();
    for (id, name) in (0..).zip(names) {
        publisher.message(&Receipt { id }).to(name).publish().await.unwrap();
    }
    for (id, name) in (0..).zip(names) {
        context.assert_numbers(name, [id]).await;
    }
}

pub async fn topology_verification_lists_every_missing_resource<J: Judge>(context: TestContext<J>) {
    #[subscriber(Order, reply)]
    async fn reply_with_receipt(order: &Order) -> Receipt {
        Receipt { id: order.id }
    }
    let verifying_broker = context.create_broker().topology(Topology::Verify);
    let start_verifying_app = || {
        Consignor::new(AppInfo::new(&context.name, "0"))
            .with_broker(verifying_broker.clone(), |b| b.include(reply_with_receipt).build())
            .start()
    };
    for _ in 0..2 {
        let error = start_verifying_app().await.unwrap_err();
        let is_listed = |topic: &str| error.to_string().contains(&format!("{}-{topic}", context.name));
        assert!(
            matches!(error, Error::Topology(_)) && is_listed("orders") && is_listed("receipts"),
            "{error}"
        );
        assert!(error.to_string().contains("dead-letters"), "{error}");
    }
    let error = verifying_broker.publisher().publish::<Receipt>(&Receipt { id: 0 }).await.unwrap_err();
    assert!(matches!(error, Error::Topology(_)) && !error.is_in_doubt(), "{error}");

    context.start_app((), |b| b.include(reply_with_receipt).build()).await.shutdown().await.unwrap();
    let running = start_verifying_app().await.unwrap();
    verifying_broker.publisher().publish_batch::<Order>(&create_orders([1])).await.unwrap();
    context.assert_numbers("receipts", [1]).await;
    running.shutdown().await.unwrap();
}

pub async fn connection_error_is_prompt_and_names_the_host_but_not_the_password<J: Judge>(_: TestContext<J>) {
    let (_sockets, hosts) = bind_unreachable_seeds().await;
    for host in hosts.split(',') {
        let Some(url) = J::url(host, "hunter2") else { return };
        let broker = J::broker_at(&url);
        let started_at = Instant::now();
        let error = broker.publisher().publish_batch::<Order>(&create_orders(0..3)).await.unwrap_err();
        assert!(started_at.elapsed() < Duration::from_secs(15), "the error took {:?}", started_at.elapsed());
        assert!(
            matches!(error, Error::Connection(_)) && error.is_retryable() && !error.is_in_doubt(),
            "{error:?}"
        );
        assert!(
            error.to_string().contains(host) && !format!("{error} {error:?}").contains("hunter2"),
            "{error}"
        );
    }
    let error = J::broker_at("gopher://user:hunter2@127.0.0.1:x y").declare::<Order>().await.unwrap_err();
    assert!(
        matches!(error, Error::Invalid(_)) && !format!("{error} {error:?}").contains("hunter2"),
        "{error:?}"
    );
}
