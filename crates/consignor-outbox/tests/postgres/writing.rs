//! Publishing inside the caller's transaction, and through the policy.

use std::sync::Arc;

use consignor::{Field, TopicSpec};
use consignor_conformance::{Blobs, LedgerSlot, post_order};
use consignor_transport::{Batch, Capabilities, Fate, Source, SubscriptionSpec, Transport, async_trait};

use crate::context::*;

#[test]
#[ignore = "needs PostgreSQL"]
fn a_record_arrives_as_it_was_written() {
    run_with_context(async |context| {
        let mut tx = context.pool.begin().await.unwrap();
        let mut writer = context.outbox.within(&mut tx);
        let blob = Some(vec![0, 255]);
        let message =
            writer.message_for::<Blobs>(&blob).id("naïve 1").key_bytes([0, 255]).to("odd \"'{topic}");
        message.header("a", "x\r\ny").header_bytes("b", [0]).publish().await.unwrap();
        let blobs = [None, Some(vec![])];
        writer
            .batch::<Blobs>(&blobs)
            .each(|blob, m| m.header("some", blob.is_some()).key(""))
            .publish()
            .await
            .unwrap();
        writer.publish_batch::<Order>(&[]).await.unwrap();
        context.outbox.commit(tx).await.unwrap();
        let _relay = context.start_relay().await;
        context.wait_for_backlog(0, 0).await;

        let [stored] = &context.broker.messages("odd \"'{topic}")[..] else { panic!() };
        assert_eq!((&*stored.id, &stored.key, &stored.payload), ("naïve 1", &blob, &blob));
        assert_eq!(
            Vec::from_iter(stored.headers.view().iter()),
            [("a".into(), &b"x\r\ny"[..]), ("b".into(), &[0])]
        );
        let [tombstone, empty] = &context.broker.messages("blobs")[..] else { panic!() };
        assert_eq!([&tombstone.payload, &empty.payload, &empty.key], [&None, &Some(vec![]), &Some(vec![])]);
        assert_eq!(empty.headers.view().get_str("some"), Some("true"));
        assert_ne!(tombstone.id, empty.id);
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_batch_with_an_invalid_record_writes_nothing_and_leaves_the_transaction_usable() {
    run_with_context(async |context| {
        let outbox = context.outbox.clone().max_record_bytes(200);
        let mut batch = create_orders(0..3);
        let mut tx = context.pool.begin().await.unwrap();
        let mut writer = outbox.within(&mut tx);
        let invalid_batch = writer
            .batch::<Order>(&batch)
            .each(|order, m| m.header(if order.id < 2 { "a" } else { "a b" }, 1));
        assert!(matches!(invalid_batch.publish().await, Err(Error::Invalid(_))));
        batch[2].note = "x".repeat(200);
        assert!(matches!(writer.publish_batch::<Order>(&batch).await, Err(Error::TooLarge(_))));
        writer.publish::<Order>(&batch[1]).await.unwrap();
        outbox.commit(tx).await.unwrap();
        assert_eq!(outbox.backlog().await.unwrap().waiting, 1);
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_batch_may_have_more_values_than_a_statement_has_parameters() {
    run_with_context(async |context| {
        context.write_messages::<Order>(&create_orders(0..12_000)).await;
        let _relay = context.start_relay().await;
        context.wait_for_backlog(0, 0).await;
        assert_eq!(context.list_sent("orders"), Vec::from_iter(0..12_000));
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_policy_makes_slots_and_replies_transactional() {
    #[subscriber(Order, reply)]
    async fn confirm_orders(orders: &[Order]) -> Vec<Receipt> {
        orders.iter().map(|order| Receipt { id: order.id }).collect()
    }
    run_with_context(async |context| {
        context.broker.publisher().publish_batch::<Order>(&create_orders(0..50)).await.unwrap();
        let app = create_app().with_broker(context.broker.clone(), |b| {
            b.include(post_order).out(LedgerSlot, context.outbox.policy());
            b.include(confirm_orders.group("receipts")).out_reply(context.outbox.policy()).transactional();
        });
        let _running = app.start().await.unwrap();
        context.broker.idle().await;
        assert_eq!(
            (context.outbox.backlog().await.unwrap().waiting, context.list_sent("debits")),
            (150, vec![])
        );

        let _relay = context.start_relay().await;
        context.wait_for_backlog(0, 0).await;
        for topic in ["debits", "credits", "receipts"] {
            assert_eq!(to_sorted(context.list_sent(topic)), Vec::from_iter(0..50));
        }
    });
}

/// Records the declared topics, and confirms every record.
struct RecordingTransport(Recorder<(String, bool)>);

#[async_trait]
impl Transport for RecordingTransport {
    fn capabilities(&self) -> Capabilities {
        Capabilities::plain("a mock", 1 << 20)
    }

    async fn declare(&self, topic: &TopicSpec, _: Topology) -> Result<Arc<str>, Error> {
        self.0.push((topic.name.to_string(), topic.keyed));
        Ok((*topic.name).into())
    }

    async fn send(&self, batch: Batch, _: std::time::Duration) -> Vec<Fate> {
        vec![Fate::Confirmed; batch.len()]
    }

    async fn subscribe(&self, _: &SubscriptionSpec) -> Result<Arc<dyn Source>, Error> {
        Err(Error::invalid("a mock has no groups"))
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_row_stores_whether_its_topic_has_keys() {
    struct Returns;
    impl Topic for Returns {
        type Message = Order;
        type Codec = Json;
        const NAME: &'static str = "returns";
        const KEY: Option<Field<Order>> = Some(|order| &order.id);
    }
    run_with_context(async |context| {
        let outbox = context.outbox.clone().rename(|name| format!("eu.{name}"));
        let order = &create_orders([0])[0];
        let mut tx = context.pool.begin().await.unwrap();
        outbox.within(&mut tx).publish::<Order>(order).await.unwrap();
        outbox.within(&mut tx).publish::<Orders>(order).await.unwrap();
        outbox.within(&mut tx).message_for::<Orders>(order).to("refunds").key("k").publish().await.unwrap();
        tx.commit().await.unwrap();
        outbox.publisher().publish::<Returns>(order).await.unwrap();

        let declared = Recorder::default();
        let mut broker = MemoryBroker::new();
        broker.core_mut().set_transport(Arc::new(RecordingTransport(declared.clone())));
        let _relay = context.start_relay_to(&broker).await;
        let expected =
            [("eu.nokey-orders", false), ("eu.orders", true), ("eu.refunds", true), ("eu.returns", true)];
        assert_eq!(declared.wait_for_sorted(4).await, expected.map(|(name, keyed)| (name.to_owned(), keyed)));
    });
}
