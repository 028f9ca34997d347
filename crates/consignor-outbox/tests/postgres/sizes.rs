//! A record that the broker would reject is rejected when it is written.

use std::sync::Arc;
use std::time::Duration;

use consignor_transport::{
    Batch, Capabilities, Fate, Source, SubscriptionSpec, TopicSpec, Transport, async_trait,
};

use crate::context::*;

/// A broker whose server has a lower limit than its adapter, as NATS does.
struct LimitedTransport(Arc<dyn Transport>);

#[async_trait]
impl Transport for LimitedTransport {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    async fn get_max_record_bytes(&self) -> Result<usize, Error> {
        Ok(256 << 10)
    }

    async fn declare(&self, topic: &TopicSpec, topology: Topology) -> Result<Arc<str>, Error> {
        self.0.declare(topic, topology).await
    }

    async fn send(&self, batch: Batch, timeout: Duration) -> Vec<Fate> {
        self.0.send(batch, timeout).await
    }

    async fn subscribe(&self, spec: &SubscriptionSpec) -> Result<Arc<dyn Source>, Error> {
        self.0.subscribe(spec).await
    }
}

fn create_order(id: u64, bytes: usize) -> Order {
    Order { note: "x".repeat(bytes), ..create_orders([id]).remove(0) }
}

/// Writes one order in a transaction, which must stay usable.
async fn write_order(context: &TestContext, outbox: &Outbox, order: Order) -> Result<(), Error> {
    let mut tx = context.pool.begin().await.unwrap();
    let result = outbox.within(&mut tx).publish::<Order>(&order).await;
    outbox.commit(tx).await.unwrap();
    result
}

#[track_caller]
fn assert_too_large(result: Result<(), Error>, expected: &str) {
    assert!(
        matches!(&result, Err(error @ Error::TooLarge(_)) if error.to_string().contains(expected)),
        "{result:?}"
    );
}

#[test]
#[ignore = "needs PostgreSQL"]
fn every_writer_rejects_a_record_over_the_limit_of_the_relays_broker() {
    run_with_context(async |context| {
        let mut broker = context.broker.clone();
        let transport = LimitedTransport(broker.core().transport().clone());
        broker.core_mut().set_transport(Arc::new(transport));
        let _relay = context.start_relay_to(&broker).await;
        assert_too_large(
            write_order(context, &context.outbox, create_order(9, 300_000)).await,
            "broker is 262144",
        );
        write_order(context, &context.outbox, create_order(0, 200_000)).await.unwrap();
        context.wait_for_backlog(0, 0).await;

        let other_process = TestContext::connect(&get_database_url(), context.schema.clone())
            .outbox
            .max_record_bytes(16 << 20);
        assert_too_large(
            write_order(context, &other_process, create_order(9, 2_000_000)).await,
            "broker is 262144",
        );
        let publisher = other_process.publisher();
        let batch = [create_order(9, 300_000), create_order(5, 0)];
        let failure = publisher.batch::<Order>(&batch).publish_each().await.unwrap_err();
        assert_eq!((failure.succeeded(), failure.permanent()), (1, &[0][..]));
        let transaction = publisher.transaction().await.unwrap();
        transaction.publish_batch::<Order>(&batch).await.unwrap();
        assert_too_large(transaction.commit().await, "aborted");

        context.wait_for_backlog(0, 0).await;
        assert_eq!(context.list_sent("orders"), [0, 5]);
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_large_record_needs_a_known_broker_or_a_configured_limit() {
    run_with_context(async |context| {
        assert_too_large(
            write_order(context, &context.outbox, create_order(9, 2_000_000)).await,
            "max_record_bytes",
        );
        let configured = context.outbox.clone().max_record_bytes(4 << 20);
        write_order(context, &configured, create_order(0, 2_000_000)).await.unwrap();

        let _relay = context.start_relay().await;
        context.wait_for_backlog(0, 0).await;
        let other_process = TestContext::connect(&get_database_url(), context.schema.clone());
        write_order(context, &other_process.outbox, create_order(5, 2_000_000)).await.unwrap();
        context.wait_for_backlog(0, 0).await;
        assert_eq!(context.list_sent("orders"), [0, 5]);
    });
}
