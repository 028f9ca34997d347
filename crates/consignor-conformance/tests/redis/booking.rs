//! An app that books each order once, for cases in which its streams move to another server.

use std::ops::Range;

use consignor::redis::prelude::*;
use consignor_conformance::{LedgerSlot, Order, create_orders, post_order, wait_until};

use crate::server::TestServer;

pub(crate) async fn start_booking_app(broker: RedisBroker) -> Result<Running, Error> {
    let app = Consignor::new(AppInfo::new("books", "0"));
    app.with_broker(broker, |b| {
        b.include(post_order).out(LedgerSlot, TransactionalPublish).exactly_once().build()
    })
    .start()
    .await
}

/// An attempt may be in doubt only on a server that is killed. Otherwise the retry causes duplicates.
pub(crate) async fn publish_until_stored(broker: &RedisBroker, numbers: Range<u64>) {
    let publisher = broker.publisher();
    let orders = create_orders(numbers);
    wait_until("the orders are published", async || {
        let result = publisher.publish_batch::<Order>(&orders).await;
        result.inspect_err(|error| assert!(error.is_retryable(), "{error:?}")).is_ok()
    })
    .await;
}

/// Waits until `stream` has as many bookings as `numbers`, and asserts that it has exactly those.
pub(crate) async fn assert_booked(server: &TestServer, stream: &str, numbers: Range<u64>) {
    wait_until("the orders are booked", async || {
        server.count_entries(stream).await >= numbers.clone().count()
    })
    .await;
    let mut booked_numbers = server.read_numbers(stream).await;
    booked_numbers.sort_unstable();
    assert_eq!(booked_numbers, Vec::from_iter(numbers));
}
