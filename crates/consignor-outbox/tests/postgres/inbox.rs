//! Exactly one effect per message.

use std::time::Duration;

use consignor::{Record, Records};
use consignor_outbox::BoxError;
use sqlx::{Executor, PgConnection};

use crate::context::*;

const DEAD_LETTER_TOPIC: &str = "nokey-orders.dead-letters.shop";
const SHORT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(20)).attempts(2);

struct Shop {
    context: TestContext,
    calls: Recorder<Vec<u64>>,
}

impl Shop {
    async fn apply_orders(&self, orders: &[&Order], tx: &mut PgConnection) -> Result<(), BoxError> {
        self.calls.push(orders.iter().map(|order| order.id).collect());
        for order in orders {
            let insert = sqlx::query(self.context.render_sql("INSERT INTO {schema}.effects VALUES ($1)"));
            insert.bind(order.id as i64).execute(&mut *tx).await?;
            self.context.outbox.within(tx).publish::<Receipt>(&Receipt { id: order.id }).await?;
        }
        Ok(())
    }
}

/// Applies an order, and then fails as its note specifies, unless it is a redriven dead letter.
#[subscriber(Orders)]
async fn handle_order(order: &Order, State(shop): State<Shop>, ctx: &mut Context<'_>) -> HandlerOutcome {
    let message = &ctx.messages()[0];
    let work = async |tx: &mut PgConnection| {
        shop.apply_orders(&[order], tx).await?;
        match &*order.note {
            _ if message.headers().get("x-dead-letter-id").is_some() => {}
            "fail once" if message.attempt() == 1 => return Err("not yet".into()),
            "reject" => return Ok(HandlerOutcome::reject("no")),
            "panic" => panic!("injected panic"),
            "ignore an error" => drop(tx.execute("SELECT 1 / 0").await),
            "roll back" => drop(tx.execute("ROLLBACK").await),
            _ => {}
        }
        Ok(HandlerOutcome::ack())
    };
    shop.context.inbox.once(ctx, work).await
}

/// A batch handler, without macros.
struct BatchHandler(Shop);

impl Handle<[Order]> for BatchHandler {
    async fn handle(
        &self,
        orders: &[Order],
        _: &(),
        ctx: &mut Context<'_>,
    ) -> Result<(), Vec<HandlerOutcome>> {
        let get_outcome = |order: &&Order| match &*order.note {
            "reject" => HandlerOutcome::reject("no"),
            _ => HandlerOutcome::ack(),
        };
        let outcomes = self.0.context.inbox.once_each(orders, ctx, async |new_orders, tx| {
            self.0.apply_orders(new_orders, tx).await?;
            Ok(new_orders.iter().map(get_outcome).collect::<Vec<_>>())
        });
        Err(outcomes.await)
    }
}

fn create_shop(context: &TestContext, calls: &Recorder<Vec<u64>>) -> Shop {
    Shop { context: TestContext::connect(&get_database_url(), context.schema.clone()), calls: calls.clone() }
}

/// Publishes one order per pair of a number and a note. The number is also the message id.
async fn publish_orders(context: &TestContext, orders: &[(u64, &str)]) {
    let create_order = |&(id, note): &(u64, &str)| Order { id, customer: String::new(), note: note.into() };
    let publisher = context.broker.publisher();
    let orders = Vec::from_iter(orders.iter().map(create_order));
    publisher.batch::<Orders>(&orders).each(|order, m| m.id(order.id)).publish().await.unwrap();
}

/// Runs [`handle_order`] until every message is acked.
async fn drain_orders(context: &TestContext, shop: Shop) {
    let app = create_app()
        .with_state(shop)
        .with_broker(context.broker.clone(), |b| b.include(handle_order.retry(SHORT_BACKOFF)).build());
    app.run_until(context.broker.idle()).await.unwrap();
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_redelivery_has_no_effect_and_each_group_and_topic_has_its_own_ids() {
    #[subscriber("returns")]
    async fn handle_return(order: &Order, State(shop): State<Shop>, ctx: &mut Context<'_>) -> HandlerOutcome {
        shop.context.inbox.once(ctx, async |tx| shop.apply_orders(&[order], tx).await).await
    }
    run_with_context(async |context| {
        publish_orders(context, &[(1, ""), (2, ""), (1, "")]).await;
        context
            .broker
            .publisher()
            .message(&create_orders([9])[0])
            .id(1)
            .to("returns")
            .publish()
            .await
            .unwrap();
        let app = create_app().with_state(create_shop(context, &Recorder::default())).with_broker(
            context.broker.clone(),
            |b| {
                b.include(handle_order);
                b.include(handle_order.group("audit"));
                b.include(handle_return);
            },
        );
        app.run_until(context.broker.idle()).await.unwrap();
        assert_eq!(context.list_effects().await, [1, 1, 2, 2, 9]);
        assert_eq!(context.outbox.backlog().await.unwrap().waiting, 5);
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_failed_attempt_records_nothing_so_that_its_retry_and_its_redrive_are_handled() {
    run_with_context(async |context| {
        let notes = ["fail once", "reject", "panic", "ignore an error", "roll back"];
        publish_orders(context, &Vec::from_iter((0..).zip(notes))).await;
        drain_orders(context, create_shop(context, &Recorder::default())).await;
        assert_eq!(
            (context.list_effects().await, to_sorted(context.list_sent(DEAD_LETTER_TOPIC))),
            (vec![0], vec![1, 2, 3, 4])
        );
        assert_eq!(context.outbox.backlog().await.unwrap().waiting, 1);

        let mut redriven = Records::default();
        for dead_letter in context.broker.messages(DEAD_LETTER_TOPIC) {
            let headers = dead_letter.headers.view();
            let payload = dead_letter.payload.as_deref();
            let id = headers.get("x-dead-letter-id").unwrap();
            redriven.push(&Orders::SPEC, Record { id, headers, payload, ..Record::default() });
        }
        context.broker.publisher().publish_records(redriven).await.unwrap();
        drain_orders(context, create_shop(context, &Recorder::default())).await;
        assert_eq!(context.list_effects().await, [0, 1, 2, 3, 4]);
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn two_workers_with_one_id_commit_one_effect_and_ack_only_after_it() {
    run_with_context(async |context| {
        let mut blocker = context.pool.begin().await.unwrap();
        let calls = Recorder::default();
        blocker.execute(context.render_sql("LOCK {schema}.effects")).await.unwrap();
        publish_orders(context, &[(1, ""), (1, "")]).await;
        let app = create_app().with_state(create_shop(context, &calls));
        let running =
            app.with_broker(context.broker.clone(), |b| b.include(handle_order.workers(nonzero!(2))).build());
        let running = running.start().await.unwrap();
        let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '%{schema}%'";
        wait_until("one worker waits for the table lock, and the other for that worker", async || {
            context.query_numbers(waiting).await == [2]
        })
        .await;
        assert_eq!(context.broker.backlog("nokey-orders", "shop"), 2);

        blocker.rollback().await.unwrap();
        context.broker.idle().await;
        running.shutdown().await.unwrap();
        assert_eq!((context.list_effects().await, calls.wait_for_count(1).await), (vec![1], vec![vec![1]]));
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_batch_omits_duplicates_and_a_rejection_rolls_back_the_other_messages_once() {
    run_with_context(async |context| {
        let calls = Recorder::default();
        let batches: [&[_]; 3] = [
            &[(3, ""), (1, ""), (3, "")],
            &[(1, ""), (3, "")],
            &[(1, ""), (4, ""), (5, "reject"), (4, ""), (2, "")],
        ];
        for batch in batches {
            publish_orders(context, batch).await;
            let batch_handler = subscriber(Orders, BatchHandler(create_shop(context, &calls)));
            let app = create_app().with_broker(context.broker.clone(), |b| b.include(batch_handler).build());
            app.run_until(context.broker.idle()).await.unwrap();
        }
        let calls = calls.wait_for_count(3).await;
        assert_eq!(
            (&calls[..2], to_sorted(calls[2..].concat())),
            (&[vec![3, 1], vec![4, 5, 2]][..], vec![2, 4])
        );
        assert_eq!(
            (context.list_effects().await, context.list_sent(DEAD_LETTER_TOPIC)),
            (vec![1, 2, 3, 4], vec![5])
        );
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_database_outage_does_not_count_toward_the_attempts() {
    run_with_context(async |context| {
        let (proxied_context, proxy) = context.connect_through_proxy().await;
        proxy.refuse_connections();
        publish_orders(context, &[(1, "")]).await;
        let outage = async {
            wait_until("many attempts have failed", async || proxy.connection_count() > 10).await;
            proxy.heal();
        };
        tokio::join!(
            drain_orders(context, Shop { context: proxied_context, calls: Recorder::default() }),
            outage
        );
        assert_eq!((context.list_effects().await, context.list_sent(DEAD_LETTER_TOPIC)), (vec![1], vec![]));
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_long_id_is_recorded_and_a_reused_position_is_not_a_duplicate() {
    run_with_context(async |context| {
        let long_id: Vec<u8> = (0..10_000).map(|_| fastrand::u8(..128)).collect();
        for messages in [[(&b""[..], 1), (&long_id, 2)], [(b"", 3), (&long_id, 4)]] {
            let new_context = TestContext::connect(&get_database_url(), context.schema.clone());
            for (id, number) in messages {
                let payload = serde_json::to_vec(&create_orders([number])[0]).unwrap();
                new_context.broker.insert(Record {
                    topic: Orders::NAME,
                    id,
                    payload: Some(&payload),
                    ..Record::default()
                });
            }
            drain_orders(&new_context, create_shop(context, &Recorder::default())).await;
        }
        assert_eq!(context.list_effects().await, [1, 2, 3]);
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn an_inbox_in_use_deletes_expired_ids() {
    run_with_context(async |context| {
        context
            .execute(
                "INSERT INTO {schema}.inbox
             SELECT now() - interval '1 s', 'shop', 'old', int4send(n) FROM generate_series(1, 10500) n",
            )
            .await;
        publish_orders(context, &[(1, "")]).await;
        let mut shop = create_shop(context, &Recorder::default());
        shop.context.inbox = shop.context.inbox.retention(Duration::from_secs(3 * 3600));
        drain_orders(context, shop).await;
        let hours_left =
            "SELECT ceil(extract(epoch FROM expires_at - now()) / 3600)::int8 FROM {schema}.inbox LIMIT 2";
        wait_until("only the new id is left", async || context.query_numbers(hours_left).await == [3]).await;
    });
}
