//! Which rows the relay sends, their order, and leader election.

use std::time::Duration;

use sqlx::postgres::PgListener;

use crate::context::*;

#[test]
#[ignore = "needs PostgreSQL"]
fn a_row_that_commits_late_arrives_and_one_that_rolls_back_never_does() {
    run_with_context(async |context| {
        let _relays = [context.start_relay().await, context.start_relay().await];
        let late = context.begin_with_messages::<Orders>(&create_orders([1])).await;
        context.write_messages::<Orders>(&create_orders([2])).await;
        context.begin_with_messages::<Orders>(&create_orders([3])).await.rollback().await.unwrap();
        context.wait_for_backlog(0, 0).await;
        assert_eq!(context.list_sent("nokey-orders"), [2]);

        late.commit().await.unwrap();
        context.wait_for_backlog(0, 0).await;
        assert_eq!(context.list_sent("nokey-orders"), [2, 1]);
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_key_is_sent_in_the_order_of_the_commits_and_not_of_the_inserts() {
    run_with_context(async |context| {
        let mut last = context.begin_with_messages::<Order>(&create_orders([10, 15])).await;
        let second = context.begin_with_messages::<Order>(&create_orders([5])).await;
        context.outbox.within(&mut last).publish::<Order>(&create_orders([20])[0]).await.unwrap();
        context.outbox.publisher().publish::<Order>(&create_orders([0])[0]).await.unwrap();
        second.commit().await.unwrap();
        last.commit().await.unwrap();
        let _relay = context.start_relay().await;
        context.wait_for_backlog(0, 0).await;
        assert_eq!(context.list_sent("orders"), [0, 5, 10, 15, 20]);
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn serializable_writers_do_not_conflict_over_the_outbox() {
    run_with_context(async |context| {
        let mut transactions = Vec::new();
        for order in create_orders([0, 5, 10]) {
            let mut tx = context.pool.begin_with("BEGIN ISOLATION LEVEL SERIALIZABLE").await.unwrap();
            context.outbox.within(&mut tx).publish::<Order>(&order).await.unwrap();
            transactions.push(tx);
        }
        while let Some(tx) = transactions.pop() {
            context.outbox.commit(tx).await.unwrap();
        }
        assert_eq!(context.outbox.backlog().await.unwrap().waiting, 3);
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn key_order_is_kept_through_leader_changes_and_rejections() {
    run_with_context(async |context| {
        let mut rng = fastrand::Rng::with_seed(1);
        context.broker.faults().inject(Fault::refuse(move |_| rng.u8(..20) == 0).times(12));
        let mut relays = vec![context.start_relay().await, context.start_relay().await];
        for start in (0..400).step_by(20) {
            context.write_messages::<Order>(&create_orders(start..start + 20)).await;
            if start % 100 == 40 {
                relays.push(context.start_relay().await);
                relays.remove(0).shutdown().await.unwrap();
            }
        }
        context.wait_for_backlog(0, 0).await;
        assert_complete_and_in_key_order(&context.list_sent("orders"), 400);
        assert_eq!(context.list_sent("orders").len(), 400);
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_prefetched_batch_never_overtakes_a_rejected_row() {
    run_with_context(async |context| {
        let mut rng = fastrand::Rng::with_seed(2);
        context.broker.faults().inject(Fault::refuse(move |_| rng.u8(..30) == 0).times(6));
        context.write_messages::<Order>(&create_orders(0..200)).await;
        context
            .outbox
            .relay(&context.broker)
            .batch(nonzero!(7))
            .run_until(context.wait_for_backlog(0, 0))
            .await
            .unwrap();
        assert_complete_and_in_key_order(&context.list_sent("orders"), 200);
        assert_eq!(context.list_sent("orders").len(), 200);
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_relay_crash_between_send_and_delete_causes_duplicates_with_the_same_ids() {
    run_with_context(async |context| {
        context.write_messages::<Order>(&create_orders(0..10)).await;
        let mut blocker = context.pool.begin().await.unwrap();
        sqlx::query(context.render_sql("SELECT FROM {schema}.outbox FOR UPDATE"))
            .execute(&mut *blocker)
            .await
            .unwrap();
        let relay_task =
            tokio::spawn(context.outbox.relay(&context.broker).run_until(std::future::pending::<()>()));
        context.wait_for_blocked_session(&mut blocker).await;
        relay_task.abort();
        let terminate_session = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
                           WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))";
        sqlx::query(terminate_session).execute(&mut *blocker).await.unwrap();
        blocker.rollback().await.unwrap();

        let _relay = context.start_relay().await;
        context.wait_for_backlog(0, 0).await;
        let messages = context.broker.messages("orders");
        assert_eq!((messages.len(), &messages[..10]), (20, &messages[10..]));
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_replica_takes_over_from_a_partitioned_leader() {
    run_with_context(async |context| {
        let (proxied_context, proxy) = context.connect_through_proxy().await;
        let _partitioned_leader = proxied_context.start_relay().await;
        context.write_messages::<Order>(&create_orders(0..5)).await;
        context.wait_for_backlog(0, 0).await;
        proxy.stall_connections();
        let _standby = context.start_relay().await;
        context.write_messages::<Order>(&create_orders(5..10)).await;
        context.wait_for_backlog(0, 0).await;
        assert_complete_and_in_key_order(&context.list_sent("orders"), 10);
        proxy.close_connections();
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_relay_survives_a_database_outage() {
    run_with_context(async |context| {
        let (proxied_context, proxy) = context.connect_through_proxy().await;
        let relay = proxied_context.start_relay().await;
        context.write_messages::<Order>(&create_orders(0..5)).await;
        context.wait_for_backlog(0, 0).await;
        proxy.refuse_connections();
        proxy.close_connections();
        context.write_messages::<Order>(&create_orders(5..10)).await;
        let previous_count = proxy.connection_count();
        wait_until("the relay has tried again", async || proxy.connection_count() > previous_count + 2).await;
        proxy.heal();
        context.wait_for_backlog(0, 0).await;
        assert_complete_and_in_key_order(&context.list_sent("orders"), 10);
        relay.shutdown().await.unwrap();
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_commit_wakes_the_relay_unless_notify_is_disabled() {
    run_with_context(async |context| {
        let mut listener = PgListener::connect(&get_database_url()).await.unwrap();
        listener.listen("consignor_outbox").await.unwrap();
        let unnotified_outbox = context.outbox.clone().table("silent").notify(false);
        unnotified_outbox.migrate().await.unwrap();
        unnotified_outbox.publisher().publish::<Order>(&create_orders([0])[0]).await.unwrap();
        context.write_messages::<Order>(&create_orders([0])).await;
        let notification = loop {
            let notification = listener.recv().await.unwrap();
            if notification.payload().contains(&context.schema) {
                break notification;
            }
        };
        assert!(notification.payload().ends_with("\"outbox\""));

        // Polling alone would need 200 s for these writes.
        let relay = context.outbox.relay(&context.broker).poll_interval(Duration::MAX);
        let writes = async {
            for id in 1..100 {
                context.write_messages::<Order>(&create_orders([id])).await;
                wait_until("the order is sent", async || context.list_sent("orders").len() > id as usize)
                    .await;
            }
        };
        relay.run_until(writes).await.unwrap();
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_cycle_is_bounded_in_bytes() {
    run_with_context(async |context| {
        context
            .execute(
                "INSERT INTO {schema}.outbox (topic, payload)
             SELECT 'large', convert_to(repeat('x', 6 << 20), 'UTF8') FROM generate_series(1, 5)",
            )
            .await;
        let mut blocker = context.pool.begin().await.unwrap();
        sqlx::query(context.render_sql("SELECT FROM {schema}.outbox FOR UPDATE"))
            .execute(&mut *blocker)
            .await
            .unwrap();
        let _relay = context.start_relay().await;
        context.wait_for_blocked_session(&mut blocker).await;
        assert_eq!(context.broker.messages("large").len(), 3);
        blocker.rollback().await.unwrap();
        context.wait_for_backlog(0, 0).await;
    });
}
