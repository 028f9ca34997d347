//! The public transaction types.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use consignor_transport::Error;

use super::batch::{BatchBuilder, TransactionBatchSink};
use super::message::{DefaultSink, Destination, MessageBuilder};
use super::methods::define_publish_methods;
use super::out_slot::{AnyTopic, OutSlot, PublishedThrough};
use super::publisher_inner::PublisherInner;
use super::transaction_inner::TransactionInner;
use crate::message::HandlerOutcome;

/// A set of messages that is published atomically. Publishing buffers a message for the commit; if a publish fails,
/// so does the commit.
///
/// Any number of transactions may be open concurrently, and each may move between tasks. Dropping one publishes
/// nothing; if it has messages, that fails the handler call that dropped it.
///
/// ```
/// # use consignor::memory::prelude::*;
/// # #[derive(serde::Serialize, Topic)] #[topic("debits")] struct Debit(u64);
/// # #[derive(serde::Serialize, Topic)] #[topic("credits")] struct Credit(u64);
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// # let broker = MemoryBroker::new();
/// let transaction = broker.publisher().transaction().await?;
/// transaction.message(&Debit(5)).publish().await?;
/// transaction.batch::<Credit>(&[Credit(2), Credit(3)]).each(|credit, m| m.key(credit.0)).publish().await?;
/// assert!(broker.messages("credits").is_empty());
///
/// transaction.commit().await?;
/// assert_eq!(broker.messages("credits")[1].key, Some(b"3".to_vec()));
/// # Ok(())
/// # }
/// ```
#[must_use = "nothing is published without a commit"]
pub struct Transaction<M = AnyTopic> {
    inner: TransactionInner,
    _slot: PhantomData<fn() -> M>,
}

impl<M> Transaction<M> {
    #[inline]
    pub(super) fn new(publisher: &Arc<PublisherInner>, is_scope: bool) -> Result<Self, Error> {
        Ok(Self { inner: TransactionInner::new(publisher, is_scope)?, _slot: PhantomData })
    }

    define_publish_methods!(
        &self,
        message_sink: DefaultSink = DefaultSink(Destination::Transaction(&self.inner)),
        batch_sink: TransactionBatchSink = TransactionBatchSink(&self.inner),
        topic_bound: PublishedThrough<M>,
    );

    /// Publishes all of the messages or none, and returns once the broker has reported the result.
    ///
    /// Dropping the future after its first poll leaves the commit in doubt, but never partial.
    ///
    /// # Errors
    /// Unless the error [is in doubt](Error::is_in_doubt), the transaction was aborted.
    pub async fn commit(self) -> Result<(), Error> {
        self.inner.commit().await
    }

    /// Discards the messages.
    pub async fn abort(mut self) -> Result<(), Error> {
        self.inner.abort();
        Ok(())
    }
}

/// The transaction that `begin()` opens: one at a time on a slot. Messages are added as to a [`Transaction`].
///
/// ```
/// # use consignor::memory::prelude::*;
/// # #[derive(serde::Deserialize)] struct Payment { cents: u64 }
/// # #[derive(serde::Serialize, Topic)] #[topic("debits")] struct Debit(u64);
/// # #[derive(serde::Serialize, Topic)] #[topic("credits")] struct Credit(u64);
/// #[derive(OutSlot)]
/// #[publishes(Debit, Credit)]
/// struct Books;
///
/// #[subscriber("payments")]
/// async fn book(payment: &Payment, Out(books): Out<impl TransactionalPublisher, Books>) -> Result<HandlerOutcome, Error> {
///     let scope = books.begin().await?;
///     scope.message(&Debit(payment.cents)).publish().await?;
///     scope.message(&Credit(payment.cents)).publish().await?;
///     Ok(scope.commit_and_ack())
/// }
///
/// let app = Consignor::new(AppInfo::new("ledger", "1.0.0")).with_broker(MemoryBroker::new(), |b| {
///     b.include(book).out(Books, TransactionalPublish).exactly_once();
/// });
/// ```
#[must_use = "nothing is published without a commit"]
pub struct TransactionScope<'a, M = AnyTopic> {
    transaction: Transaction<M>,
    _borrow: PhantomData<&'a ()>,
}

impl<'a, M> TransactionScope<'a, M> {
    #[inline]
    pub(super) fn new(publisher: &'a Arc<PublisherInner>) -> Result<Self, Error> {
        Ok(Self { transaction: Transaction::new(publisher, true)?, _borrow: PhantomData })
    }

    /// See [`Transaction::commit`]. On a slot that is registered with `.exactly_once()` this is an error.
    pub async fn commit(self) -> Result<(), Error> {
        self.transaction.inner.commit().await
    }

    /// Discards the messages.
    pub async fn abort(self) -> Result<(), Error> {
        self.transaction.abort().await
    }

    /// Passes the messages to the worker, and returns an ack. If the handler's outcome is an ack, the runtime commits
    /// the messages and acks the input, atomically if the broker supports it, while the next input is handled.
    ///
    /// If a publish in the scope failed this returns a retry, and the input is retried whatever the handler
    /// returns.
    #[inline]
    pub fn commit_and_ack(mut self) -> HandlerOutcome
    where
        M: OutSlot,
    {
        self.transaction.inner.stage_records()
    }
}

impl<M> Deref for TransactionScope<'_, M> {
    type Target = Transaction<M>;

    #[inline]
    fn deref(&self) -> &Transaction<M> {
        &self.transaction
    }
}
