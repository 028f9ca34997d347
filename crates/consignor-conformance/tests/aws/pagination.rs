//! Listings that span several pages, on the mock.

use consignor::aws::prelude::*;
use consignor_conformance::{Order, TransportDriver, create_orders, run_test};
use serde_json::json;

use crate::mock::Mock;

#[test]
fn a_topic_and_its_subscription_are_found_after_an_empty_page() {
    run_test(async {
        let mock = Mock::start().await;
        mock.lock_state().has_empty_first_page = true;
        mock.broker().publisher().publish_batch::<Order>(&create_orders([0])).await.unwrap();
        assert_eq!(mock.list_numbers("orders.fifo"), [0]);
        assert_eq!(mock.count_requests("ListTopics"), 2);
    });
}

#[test]
fn a_mapped_topic_needs_a_subscription_on_some_page() {
    run_test(async {
        let mock = Mock::start().await;
        let arn = "arn:aws:sns:us-east-1:000000000001:orders.fifo";
        let driver = TransportDriver::new(&mock.broker().existing_topic("orders", arn));
        mock.lock_state().has_empty_first_page = true;
        assert_eq!(driver.declare("orders", true).await, arn);

        mock.lock_state().omits_subscriptions = true;
        let error = driver.try_declare("orders", true).await.unwrap_err();
        assert!(error.to_string().contains("no subscription"), "{error}");
    });
}

#[test]
fn groups_are_listed_from_every_page_of_queues() {
    run_test(async {
        let mock = Mock::start().await;
        let groups = ["audit", "billing", "shipping"];
        for group in groups {
            let name = format!("orders-{group}-0123456789abcdef");
            let policy = json!({ "Id": format!("{name}/orders/{group}") });
            mock.lock_state().queue_policies.insert(name, policy.to_string());
        }
        let driver = TransportDriver::new(&mock.broker());
        let mut listed = driver.transport().inspect().unwrap().list_groups().await.unwrap();
        listed.sort();
        assert_eq!(listed, groups.map(|group| ("orders".to_owned(), Some(group.to_owned()))));
        assert_eq!(mock.count_requests("ListQueues"), 3);
    });
}
