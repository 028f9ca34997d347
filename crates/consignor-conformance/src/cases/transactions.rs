//! The atomicity of transactions, with and without the input's ack.

use consignor::memory::prelude::*;
use futures_util::future::join_all;

use super::support::{SHORT_BACKOFF, get_capabilities, match_number, reply_with_receipts};
use crate::context::TestContext;
use crate::fixtures::{Credit, Debit, LedgerSlot, Order, create_orders, post_order};
use crate::judge::Judge;
use crate::runtime::shut_down_busy_app;

async fn publish_debit_and_credit(transaction: &Transaction, id: u64) {
    transaction.message(&Debit { id }).publish().await.unwrap();
    transaction.publish::<Credit>(&Credit { id }).await.unwrap();
}

async fn assert_debits_and_credits<J: Judge>(
    context: &TestContext<J>,
    expected: impl IntoIterator<Item = u64> + Clone,
) {
    context.assert_numbers("debits", expected.clone()).await;
    context.assert_numbers("credits", expected).await;
}

pub async fn only_committed_transactions_are_visible<J: Judge<Broker: Transactions>>(
    context: TestContext<J>,
) {
    let publisher = context.broker.publisher();
    let mut transactions = Vec::new();
    for id in 0..5 {
        transactions.push(publisher.transaction().await.unwrap());
        publish_debit_and_credit(&transactions[id as usize], id).await;
    }
    let [first, aborted, dropped, failed, last] = transactions.try_into().ok().unwrap();
    first.commit().await.unwrap();
    aborted.abort().await.unwrap();
    drop(dropped);

    let mut oversized = create_orders([0]).remove(0);
    oversized.note = "x".repeat(get_capabilities(&context.broker).max_record_bytes);
    assert!(matches!(failed.message(&oversized).publish().await, Err(Error::TooLarge(_))));
    let error = failed.commit().await.unwrap_err();
    assert!(!error.is_in_doubt() && error.to_string().contains("aborted"), "{error}");

    last.commit().await.unwrap();
    let scope = publisher.begin().await.unwrap();
    publish_debit_and_credit(&scope, 5).await;
    scope.commit().await.unwrap();
    assert_debits_and_credits(&context, [0, 4, 5]).await;
}

pub async fn refused_commit_does_not_fail_concurrent_commits<J: Judge<Broker: Transactions>>(
    context: TestContext<J>,
) {
    context.faults.inject(Fault::refuse(match_number(13)).permanent());
    let publisher = context.broker.publisher();
    let commits = (0..32).map(async |id| {
        let transaction = publisher.transaction().await.unwrap();
        publish_debit_and_credit(&transaction, id).await;
        transaction.commit().await
    });
    for (id, result) in join_all(commits).await.into_iter().enumerate() {
        assert_eq!(result.is_err(), id == 13, "{id}: {result:?}");
    }
    assert_debits_and_credits(&context, (0..32).filter(|&id| id != 13)).await;
}

pub async fn transactional_replies_are_stored_once_despite_failed_commits<J: Judge<Broker: Transactions>>(
    context: TestContext<J>,
) {
    context.broker.publisher().publish_batch::<Order>(&create_orders(0..300)).await.unwrap();
    context.faults.inject(Fault::fail_commit().times(4));
    let subscription = reply_with_receipts.batch(nonzero!(16)).workers(nonzero!(3));
    let running = context
        .start_app((), |b| b.include(subscription).out_reply(TransactionalPublish).transactional().build())
        .await;
    context.read_messages("receipts", 300).await;
    context.wait_until_drained("orders").await;
    running.shutdown().await.unwrap();
    context.assert_numbers("receipts", 0..300).await;
}

pub async fn failed_attempt_publishes_nothing<J: Judge<Broker: Transactions>>(context: TestContext<J>) {
    #[subscriber(Order)]
    async fn post_with_failures(
        order: &Order,
        Out(ledger): Out<impl TransactionalPublisher, LedgerSlot>,
        ctx: &mut Context<'_>,
    ) -> Result<HandlerOutcome, Error> {
        let scope = ledger.begin().await?;
        scope.message(&Debit { id: order.id }).publish().await?;
        if order.id == 40 && ctx.messages()[0].attempt() == 1 {
            return Err(Error::invalid("injected error between the debit and the credit"));
        }
        scope.message(&Credit { id: order.id }).publish().await?;
        if order.id % 25 == 1 {
            scope.commit().await?;
            return Ok(HandlerOutcome::ack());
        }
        let ack = scope.commit_and_ack();
        Ok(if order.id == 70 { HandlerOutcome::retry() } else { ack })
    }
    context.broker.publisher().publish_batch::<Order>(&create_orders(0..100)).await.unwrap();
    let subscription = post_with_failures.retry(SHORT_BACKOFF.attempts(3));
    let running = context
        .start_app((), |b| b.include(subscription).out(LedgerSlot, TransactionalPublish).build())
        .await;
    context.assert_numbers(&context.get_dead_letter_topic("orders"), [70]).await;
    context.wait_until_drained("orders").await;
    running.shutdown().await.unwrap();
    assert_debits_and_credits(&context, (0..100).filter(|&id| id != 70)).await;
}

pub async fn commits_in_doubt_and_restarts_cause_no_duplicates<J: Judge<Broker: AckInCommit>>(
    context: TestContext<J>,
) {
    let start_app = || {
        context.start_app((), |b| {
            b.include(post_order.workers(nonzero!(3)))
                .out(LedgerSlot, TransactionalPublish)
                .exactly_once()
                .build()
        })
    };
    let publisher = context.broker.publisher();
    for round in 0..3 {
        publisher.publish_batch::<Order>(&create_orders(round * 400..(round + 1) * 400)).await.unwrap();
        context.faults.inject(Fault::lose_commit_confirmation().times(2));
        let running = start_app().await;
        context.read_messages("debits", round as usize * 400 + 100).await;
        shut_down_busy_app(running).await;
    }
    let running = start_app().await;
    context.wait_until_drained("orders").await;
    running.shutdown().await.unwrap();
    assert_debits_and_credits(&context, 0..1200).await;
}

pub async fn refused_output_dead_letters_only_its_own_input<J: Judge<Broker: AckInCommit>>(
    context: TestContext<J>,
) {
    context.broker.publisher().publish_batch::<Order>(&create_orders(0..200)).await.unwrap();
    let fault = Fault::refuse(|record| record.topic.ends_with("receipts") && match_number(77)(record));
    context.faults.inject(fault.permanent());
    let subscription =
        reply_with_receipts.batch(nonzero!(10)).workers(nonzero!(2)).retry(SHORT_BACKOFF.attempts(3));
    let running = context
        .start_app((), |b| b.include(subscription).out_reply(TransactionalPublish).exactly_once().build())
        .await;
    context.read_messages(&context.get_dead_letter_topic("orders"), 1).await;
    context.wait_until_drained("orders").await;
    running.shutdown().await.unwrap();
    context.assert_numbers(&context.get_dead_letter_topic("orders"), [77]).await;
    context.assert_numbers("receipts", (0..200).filter(|&id| id != 77)).await;
}
