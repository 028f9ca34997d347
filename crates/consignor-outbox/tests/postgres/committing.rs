//! The result of a commit if PostgreSQL's response is misleading or lost.

use std::time::Duration;

use sqlx::Executor;

use crate::context::*;

#[test]
#[ignore = "needs PostgreSQL"]
fn committing_an_aborted_transaction_is_an_error() {
    run_with_context(async |context| {
        let mut tx = context.begin_with_messages::<Order>(&create_orders(0..3)).await;
        tx.execute("SELECT 1 / 0").await.unwrap_err();
        let error = context.outbox.commit(tx).await.unwrap_err();
        assert!(!error.is_in_doubt() && error.to_string().contains("rolled back"), "{error}");
        assert_eq!(context.outbox.backlog().await.unwrap().waiting, 0);
    });
}

/// Commits through `outbox.publisher()`, and closes the connection while the server is inside COMMIT, where a deferred
/// trigger runs `trigger_statement`.
async fn disconnect_during_commit(
    context: &TestContext,
    trigger_statement: &str,
    stays_unreachable: bool,
) -> Result<(), Error> {
    context
        .execute(&format!(
            "CREATE FUNCTION {{schema}}.gate() RETURNS trigger LANGUAGE plpgsql
         AS $$ BEGIN LOCK {{schema}}.effects; {trigger_statement}; RETURN NULL; END $$;
         CREATE CONSTRAINT TRIGGER gate AFTER INSERT ON {{schema}}.outbox INITIALLY DEFERRED
         FOR EACH ROW EXECUTE FUNCTION {{schema}}.gate()"
        ))
        .await;
    let mut blocker = context.pool.begin().await.unwrap();
    blocker.execute(context.render_sql("LOCK {schema}.effects")).await.unwrap();
    let (proxied_context, proxy) = context.connect_through_proxy().await;
    let publisher = proxied_context
        .outbox
        .request_timeout(Duration::from_secs(if stays_unreachable { 8 } else { 60 }))
        .publisher();
    let transaction = publisher.transaction().await.unwrap();
    transaction.publish_batch::<Order>(&create_orders(0..3)).await.unwrap();
    let fault = async {
        context.wait_for_blocked_session(&mut blocker).await;
        proxy.withhold_replies();
        proxy.exempt_new_connections();
        blocker.rollback().await.unwrap();
        proxy.wait_until_withheld().await;
        proxy.close_connections();
        if stays_unreachable {
            proxy.heal();
            proxy.refuse_connections();
            proxy.close_connections();
        }
    };
    tokio::join!(transaction.commit(), fault).0
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_commit_whose_response_is_lost_is_resolved_as_committed() {
    run_with_context(async |context| {
        disconnect_during_commit(context, "NULL", false).await.unwrap();
        assert_eq!(context.outbox.backlog().await.unwrap().waiting, 3);
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_commit_whose_response_is_lost_is_resolved_as_aborted() {
    run_with_context(async |context| {
        let error = disconnect_during_commit(context, "RAISE 'no'", false).await.unwrap_err();
        assert!(error.is_retryable() && !error.is_in_doubt(), "{error:?}");
        assert_eq!(context.outbox.backlog().await.unwrap().waiting, 0);
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_commit_stays_in_doubt_while_the_server_is_unreachable() {
    run_with_context(async |context| {
        let error = disconnect_during_commit(context, "NULL", true).await.unwrap_err();
        assert!(error.is_retryable() && error.is_in_doubt(), "{error:?}");
    });
}
