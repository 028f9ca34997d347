//! Transactions on a broker that has none, through the PostgreSQL outbox.

use consignor::aws::prelude::*;
use consignor_conformance::{
    LedgerSlot, Order, RawMessage, TestContext, create_orders, post_order, run_test,
};
use consignor_outbox::Outbox;
use consignor_outbox::sqlx::{AssertSqlSafe, Executor, PgPool};

use crate::judge::AwsJudge;

#[test]
#[ignore = "needs moto and PostgreSQL"]
fn a_transactional_handler_runs_unchanged_and_a_keyed_topic_stays_fifo() {
    run_test(async {
        let context = TestContext::<AwsJudge>::new().await;
        let url = std::env::var("CONSIGNOR_POSTGRES_URL").expect("CONSIGNOR_POSTGRES_URL is set");
        let pool = PgPool::connect(&url).await.unwrap();
        let outbox = Outbox::new(pool.clone()).schema(&context.name);
        outbox.migrate().await.unwrap();

        // Only the relay's rows can tell SNS how to create this topic.
        let mut tx = pool.begin().await.unwrap();
        let returns = create_orders(0..10);
        outbox.within(&mut tx).batch::<Order>(&returns).each(|_, m| m.to("returns")).publish().await.unwrap();
        outbox.commit(tx).await.unwrap();
        context.broker.publisher().publish_batch::<Order>(&create_orders(0..10)).await.unwrap();
        let debits = context.declare_topic("debits").await;
        let credits = context.declare_topic("credits").await;

        let relay = outbox.relay(&context.broker);
        let app = context.create_app((), |b| b.include(post_order).out(LedgerSlot, outbox.policy()).build());
        let running = app.with_task(|stopping| relay.run_until(stopping)).start().await.unwrap();
        context.assert_numbers("debits", 0..10).await;
        context.assert_numbers("credits", 0..10).await;
        running.shutdown().await.unwrap();
        assert!(!debits.ends_with(".fifo") && !credits.ends_with(".fifo"));
        assert!(context.declare_topic("returns").await.ends_with(".fifo"));
        let mut returned: Vec<_> =
            context.read_messages("returns", 10).await.iter().map(RawMessage::parse_number).collect();
        returned.sort_by_key(|id| id % 5);
        assert_eq!(returned, [0, 5, 1, 6, 2, 7, 3, 8, 4, 9]);
        pool.execute(AssertSqlSafe(format!("DROP SCHEMA {} CASCADE", context.name))).await.unwrap();
    });
}
