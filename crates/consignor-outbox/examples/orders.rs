//! An outbox and an inbox together: orders and their messages commit together, a relay sends them, and a handler
//! ships each order once, although injected faults duplicate some messages.
//!
//! ```sh
//! scripts/brokers up postgres && eval "$(scripts/brokers env)"
//! cargo run -p consignor-outbox --example orders
//! ```

use std::time::Duration;

use consignor::memory::prelude::*;
use consignor_outbox::{BoxError, Inbox, Outbox};
use serde::{Deserialize, Serialize};
use sqlx::{Executor, PgPool};

/// Each run recreates this schema, and leaves it in place for inspection.
const SCHEMA: &str = "consignor_example";

#[derive(Serialize, Deserialize, Topic)]
#[topic("orders.placed", key = customer)]
struct Placed {
    order: i64,
    customer: i64,
}

#[derive(Serialize, Topic)]
#[topic("orders.shipped")]
struct Shipped {
    order: i64,
}

struct Shop {
    inbox: Inbox,
    outbox: Outbox,
}

/// Every tenth order is rolled back after its message is written, so that message is never sent.
async fn place_order(pool: &PgPool, outbox: &Outbox, order: i64) -> Result<(), BoxError> {
    let mut tx = pool.begin().await?;
    sqlx::query("INSERT INTO consignor_example.orders VALUES ($1)").bind(order).execute(&mut *tx).await?;
    outbox.within(&mut tx).publish::<Placed>(&Placed { order, customer: order % 7 }).await?;
    if order % 10 == 0 { Ok(tx.rollback().await?) } else { Ok(outbox.commit(tx).await?) }
}

#[subscriber(Placed)]
async fn ship_orders(
    placed: &[Placed],
    State(shop): State<Shop>,
    ctx: &mut Context<'_>,
) -> Vec<HandlerOutcome> {
    let outcomes = shop.inbox.once_each(placed, ctx, async |new_orders, tx| {
        let orders: Vec<i64> = new_orders.iter().map(|placed| placed.order).collect();
        let insert = sqlx::query("INSERT INTO consignor_example.shipments SELECT unnest($1)");
        insert.bind(&orders).execute(&mut *tx).await?;
        let shipped: Vec<_> = orders.into_iter().map(|order| Shipped { order }).collect();
        Ok(shop.outbox.within(tx).publish_batch::<Shipped>(&shipped).await?)
    });
    outcomes.await
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::var("CONSIGNOR_POSTGRES_URL").map_err(|_| "set CONSIGNOR_POSTGRES_URL")?;
    let pool = PgPool::connect(&url).await?;
    pool.execute(
        "DROP SCHEMA IF EXISTS consignor_example CASCADE; CREATE SCHEMA consignor_example;
         CREATE TABLE consignor_example.orders (id bigint PRIMARY KEY);
         CREATE TABLE consignor_example.shipments (order_id bigint NOT NULL)",
    )
    .await?;
    let outbox = Outbox::new(pool.clone()).schema(SCHEMA);
    let inbox = Inbox::new(pool.clone()).schema(SCHEMA);
    outbox.migrate().await?;
    inbox.migrate().await?;

    // The relay gets no confirmation for three stored records, and resends them.
    let broker = MemoryBroker::new();
    broker.faults().inject(Fault::lose_confirmation(|record| record.topic == Placed::NAME).times(3));

    let relay = outbox.relay(&broker);
    let running = Consignor::new(AppInfo::new("shop", "1.0.0"))
        .with_state(Shop { inbox, outbox: outbox.clone() })
        .with_broker(broker.clone(), |b| b.include(ship_orders).build())
        .with_task(|stopping| relay.run_until(stopping))
        .start()
        .await?;
    for order in 1..=100 {
        place_order(&pool, &outbox, order).await?;
    }
    wait_until_drained(&outbox).await?;
    broker.idle().await;
    wait_until_drained(&outbox).await?;
    running.shutdown().await?;

    let count =
        "SELECT (SELECT count(*) FROM consignor_example.orders), count(*) FROM consignor_example.shipments";
    let (orders, shipments): (i64, i64) = sqlx::query_as(count).fetch_one(&pool).await?;
    let placed = broker.messages(Placed::NAME).len();
    let shipped = broker.messages(Shipped::NAME).len();
    println!("{orders} of 100 orders committed, and {placed} messages about them were delivered");
    println!("{shipments} shipments, and {shipped} messages about those");
    if shipments == orders { Ok(()) } else { Err("the shipments do not match the orders".into()) }
}

async fn wait_until_drained(outbox: &Outbox) -> Result<(), Error> {
    while outbox.backlog().await?.waiting > 0 {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}
