//! Send results, limits and order of publishes, on the mock.

use std::collections::HashSet;
use std::time::Duration;

use aws_sdk_sqs::config::retry::RetryConfig;
use consignor::aws::prelude::*;
use consignor_conformance::{Order, Orders, create_orders, run_test};
use serde::Serialize;

use crate::mock::{Fault, Mock};

const PUBLISH: &str = "PublishBatch";
const LIMIT: usize = 262_144;

async fn publish_expecting_failure(broker: &AwsBroker, batch: &[Order]) -> BatchFailure {
    broker.publisher().batch::<Orders>(batch).publish_each().await.unwrap_err()
}

#[test]
fn rejected_entries_and_a_rejected_request_are_reported_at_their_indices() {
    run_test(async {
        let mock = Mock::start().await;
        let batch = create_orders(0..35);
        mock.inject_fault(PUBLISH, 3, Fault::Entry("InternalError", false));
        mock.inject_fault(PUBLISH, 17, Fault::Entry("InvalidParameter", true));
        mock.inject_fault(PUBLISH, 25, Fault::Request(400, "Throttled"));
        let failure = publish_expecting_failure(&mock.broker(), &batch).await;
        let rejected = Vec::from_iter([3, 17].into_iter().chain(20..30));
        assert_eq!(
            (failure.succeeded(), failure.failed(), failure.permanent()),
            (23, &rejected[..], &[17][..])
        );
        assert!(failure.unattempted().is_empty() && failure.is_retryable());
        assert_eq!(mock.count_requests(PUBLISH), 4, "the SDK must not retry");

        let unconfirmed = Vec::from_iter(failure.to_republish().iter().map(|&index| batch[index].clone()));
        mock.broker().publisher().publish_batch::<Orders>(&unconfirmed).await.unwrap();
        assert_eq!(mock.list_numbers("nokey-orders"), Vec::from_iter(0..35));
    });
}

#[test]
fn an_omitted_entry_a_server_error_and_a_lost_response_are_in_doubt() {
    run_test(async {
        let mock = Mock::start().await;
        mock.inject_fault(PUBLISH, 4, Fault::Omitted);
        mock.inject_fault(PUBLISH, 10, Fault::Request(500, "InternalError"));
        mock.inject_fault(PUBLISH, 30, Fault::Disconnect);
        let failure = publish_expecting_failure(&mock.broker(), &create_orders(0..50)).await;
        let in_doubt = Vec::from_iter([4].into_iter().chain(10..20).chain(30..40));
        assert_eq!([failure.in_doubt(), failure.to_republish()], [in_doubt.as_slice(); 2]);
        assert!(failure.failed().is_empty() && failure.permanent().is_empty());
        assert_eq!(mock.count_requests(PUBLISH), 5);
    });
}

#[test]
fn a_denied_request_is_permanent_and_a_deleted_topic_is_not() {
    run_test(async {
        let mock = Mock::start().await;
        mock.inject_fault(PUBLISH, 0, Fault::Request(403, "AuthorizationError"));
        mock.inject_fault(PUBLISH, 10, Fault::Request(404, "NotFound"));
        let failure = publish_expecting_failure(&mock.broker(), &create_orders(0..21)).await;
        assert_eq!(failure.failed(), Vec::from_iter(0..20));
        assert_eq!(failure.permanent(), Vec::from_iter(0..10));
        assert!(matches!(failure.error_at(10), Some(Error::Topology(_))));
    });
}

#[test]
fn throttling_codes_are_retryable_rejections_and_timeout_codes_are_in_doubt() {
    run_test(async {
        let mock = Mock::start().await;
        let broker = mock.broker();
        // The SDK's list has the first two codes, and lacks the others.
        for code in ["TooManyRequestsException", "BandwidthLimitExceeded", "Throttled", "KMSThrottling"] {
            mock.inject_fault(PUBLISH, 0, Fault::Request(400, code));
            let failure = publish_expecting_failure(&broker, &create_orders([0])).await;
            assert!(failure.is_retryable() && failure.failed() == [0], "{code}: {failure}");
        }
        for code in ["RequestTimeout", "RequestTimeoutException"] {
            mock.inject_fault(PUBLISH, 0, Fault::Request(400, code));
            let failure = publish_expecting_failure(&broker, &create_orders([0])).await;
            assert!(failure.is_retryable() && failure.in_doubt() == [0], "{code}: {failure}");
            assert!(failure.source().is_timeout(), "{code}: {failure}");
        }
    });
}

#[test]
fn records_for_a_closed_port_are_not_sent() {
    run_test(async {
        let mut mock = Mock::start().await;
        let broker = mock.broker();
        broker.declare::<Orders>().await.unwrap();
        mock.stop().await;
        // The first attempts may still use a pooled connection.
        consignor_conformance::wait_until("nothing is in doubt", async || {
            let failure = publish_expecting_failure(&broker, &create_orders(0..500)).await;
            assert!(matches!(failure.source(), Error::Connection(_)) && failure.unattempted().len() == 500);
            failure.in_doubt().is_empty()
        })
        .await;
    });
}

#[test]
fn a_configuration_of_the_user_is_used_without_its_retries() {
    run_test(async {
        let mock = Mock::start().await;
        let without_region = AwsBroker::from_config(&mock.config().into_builder().region(None).build());
        let error = without_region.declare::<Orders>().await.unwrap_err();
        assert!(matches!(error, Error::Invalid(_)) && error.to_string().contains("region"), "{error}");

        mock.inject_fault(PUBLISH, 0, Fault::Request(500, "InternalError"));
        let config = mock.config().into_builder().retry_config(RetryConfig::standard()).build();
        let broker = AwsBroker::from_config(&config);
        assert_eq!(publish_expecting_failure(&broker, &create_orders([0])).await.in_doubt(), [0]);
        assert_eq!(mock.count_requests(PUBLISH), 1);
    });
}

#[test]
fn sizes_are_counted_in_bytes_with_the_attributes() {
    run_test(async {
        let mock = Mock::start().await;
        let header = "ß".repeat(20_000);
        let metadata = "x-message-idString".len() + 32 + "largeString".len() + header.len();
        let mut batch = create_orders(0..10);
        for order in &mut batch {
            let size = match order.id {
                4 => LIMIT,
                6 => LIMIT + 1,
                _ => LIMIT * 2 / 5,
            };
            let rest = size - metadata - serde_json::to_vec(order).unwrap().len();
            order.note = "🦀".repeat(rest / 4) + &"x".repeat(rest % 4);
        }
        let publisher = mock.broker().publisher();
        let publish = publisher.batch::<Orders>(&batch).each(|_, m| m.header("large", &header));
        let failure = publish.publish_each().await.unwrap_err();
        assert_eq!([failure.unattempted(), failure.to_republish(), failure.permanent()], [[6]; 3]);
        assert!(matches!(failure.source(), Error::TooLarge(_)), "{failure}");
        assert_eq!(mock.list_numbers("nokey-orders"), [0, 1, 2, 3, 4, 5, 7, 8, 9]);
        assert_eq!(mock.lock_state().largest_publish, LIMIT);
    });
}

#[test]
fn ten_records_share_a_request_and_requests_overlap() {
    run_test(async {
        let mock = Mock::start().await;
        mock.broker().publisher().publish_batch::<Orders>(&create_orders(0..1000)).await.unwrap();
        assert_eq!(mock.count_requests(PUBLISH), 100);
        assert!(mock.lock_state().max_in_flight[PUBLISH] > 1);
    });
}

#[test]
fn one_key_stays_in_order_across_requests_that_overlap_with_others() {
    run_test(async {
        let mock = Mock::start().await;
        mock.broker().publisher().publish_batch::<Order>(&create_orders(0..520)).await.unwrap();
        let stored = Vec::from_iter(mock.list_messages("orders.fifo").iter().map(|m| m.number().unwrap()));
        assert_eq!(stored.len(), 520);
        assert!((0..5).all(|key| stored.iter().filter(|&number| number % 5 == key).is_sorted()));
        assert!(mock.count_requests(PUBLISH) <= 55 && mock.lock_state().max_in_flight[PUBLISH] > 1);
    });
}

#[test]
fn only_a_content_id_deduplicates_an_identical_publish() {
    #[derive(Serialize, Topic)]
    #[topic("notes", key = author, id = content)]
    struct Note {
        id: u64,
        author: String,
    }
    run_test(async {
        let mock = Mock::start().await;
        let publisher = mock.broker().publisher();
        for id in [1, 1, 2] {
            publisher.publish::<Note>(&Note { id, author: "a".into() }).await.unwrap();
            publisher.publish_batch::<Order>(&create_orders([id])).await.unwrap();
        }
        assert_eq!(mock.list_numbers("notes.fifo"), [1, 2]);
        assert_eq!(mock.list_numbers("orders.fifo"), [1, 1, 2]);
    });
}

#[test]
fn a_resend_after_a_lost_response_makes_no_duplicate_on_fifo() {
    run_test(async {
        let mock = Mock::start().await;
        mock.inject_fault(PUBLISH, 7, Fault::Disconnect);
        let retry = Backoff::new(Duration::from_millis(5), Duration::from_millis(50));
        mock.broker().publisher().batch::<Order>(&create_orders(0..30)).retry(retry).publish().await.unwrap();
        assert_eq!(mock.list_numbers("orders.fifo"), Vec::from_iter(0..30));
    });
}

#[test]
fn invalid_and_missing_keys_get_distinct_valid_message_groups() {
    run_test(async {
        let mock = Mock::start().await;
        let batch = create_orders(0..8);
        let publisher = mock.broker().publisher();
        for (order, key) in batch.iter().zip(["two words", "two  words", "ü", &"k".repeat(129), "plain"]) {
            publisher.message(order).key(key).id(format!("an id {}", order.id)).publish().await.unwrap();
        }
        for order in &batch[5..] {
            publisher.message_for::<Orders>(order).to("orders").publish().await.unwrap();
        }
        let stored = mock.list_messages("orders.fifo");
        assert_eq!(stored.iter().map(|m| m.group.clone()).collect::<HashSet<_>>().len(), 8);
        assert_eq!(stored[0].attributes["x-message-key"], "two words");
        assert_eq!(stored[4].group.as_deref(), Some("plain"));
    });
}
