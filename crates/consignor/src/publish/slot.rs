//! Publishing from inside a handler.

use std::marker::PhantomData;
use std::sync::Arc;

use consignor_transport::Error;

use super::batch::{BatchBuilder, BrokerBatchSink};
use super::message::{DefaultSink, Destination, MessageBuilder};
use super::methods::define_publish_methods;
use super::out_slot::{OutSlot, PublishedThrough};
use super::policy::{OwnedTransactions, Publishes, SameCommit, TransactionalPublisher};
use super::publisher_inner::PublisherInner;
use super::transaction::{Transaction, TransactionScope};

/// A handler's parameter for the slot `M`, written `Out(name): Out<impl Publishes, M>`. The bound may also be
/// [`TransactionalPublisher`] or [`OwnedTransactions`].
pub struct Out<'a, W, M>(pub &'a Slot<M, W>);

/// The slot `M`, bound to the policy `W`. Each worker has its own.
///
/// Plain publishes pass through the slot's transforms and the app's publish layers, are sent immediately, and are not
/// rolled back if the handler fails later. The methods are those of a [`Publisher`](crate::Publisher).
pub struct Slot<M, W> {
    inner: Arc<PublisherInner>,
    _types: PhantomData<fn() -> (M, W)>,
}

impl<M, W> Slot<M, W> {
    pub(crate) fn new(inner: PublisherInner) -> Self {
        Self { inner: Arc::new(inner), _types: PhantomData }
    }

    define_publish_methods!(
        &self,
        message_sink: DefaultSink = DefaultSink(Destination::Broker(&self.inner)),
        batch_sink: BrokerBatchSink = BrokerBatchSink::new(&self.inner),
        topic_bound: PublishedThrough<M>,
    );

    /// Opens the slot's transaction scope.
    ///
    /// # Errors
    /// If the slot already has an open scope.
    #[inline]
    pub async fn begin(&self) -> Result<TransactionScope<'_, M>, Error>
    where
        W: TransactionalPublisher,
    {
        TransactionScope::new(&self.inner)
    }

    /// Opens a transaction that is independent of any other.
    pub async fn transaction(&self) -> Result<Transaction<M>, Error>
    where
        W: OwnedTransactions,
    {
        Transaction::new(&self.inner, false)
    }
}

impl<M, W: SameCommit> SameCommit for Slot<M, W> {}

/// One entry of a hand-written handler's [`Outs`](crate::Outs): the slot `M`, under the policy that the handler's
/// registration chooses. Bound it as `Y: OutEntry<Yard, Wire: TransactionalPublisher>`.
#[diagnostic::on_unimplemented(
    message = "this position is for the slot `{M}`",
    note = "write the `.out(..)` calls in the order of the handler's slots"
)]
pub trait OutEntry<M>: Send + Sync + 'static {
    /// The slot's publish policy.
    #[doc(alias = "Policy")]
    type Wire: Publishes;

    /// The slot.
    fn slot(&self) -> &Slot<M, Self::Wire>;
}

impl<M: OutSlot, W: Publishes> OutEntry<M> for Slot<M, W> {
    type Wire = W;

    #[inline]
    fn slot(&self) -> &Slot<M, W> {
        self
    }
}
