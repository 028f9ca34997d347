//! Publish policies: whether a slot or a handler's replies use transactions, and on which broker.

use consignor_transport::{Broker, BrokerCore, Transactions};

/// The policy for plain and batch publishing, which every broker supports.
#[derive(Debug, Clone, Copy, Default)]
pub struct Publish;

/// The policy that also allows transactions. It requires a broker with [`Transactions`].
#[derive(Debug, Clone, Copy, Default)]
pub struct TransactionalPublish;

/// A policy that publishes to a broker other than the one that the handler consumes from. The input is acked once
/// that broker has confirmed the output.
#[derive(Debug, Clone)]
pub struct On<P, B>(P, B);

impl Publish {
    /// Publishes to `broker` instead of the handler's input broker.
    pub fn on<B: Broker>(self, broker: &B) -> On<Self, B> {
        On(self, broker.clone())
    }
}

impl TransactionalPublish {
    /// Publishes to `broker` instead of the handler's input broker.
    pub fn on<B: Transactions>(self, broker: &B) -> On<Self, B> {
        On(self, broker.clone())
    }
}

/// Marks a handler's replies, under the policy `W`, as the last output that a [`Mount`](crate::Mount) has bound.
pub struct Reply<W>(std::marker::PhantomData<W>);

/// A policy that a handler on the broker `B` can use.
pub trait Policy<B>: Publishes {
    #[doc(hidden)]
    const TRANSACTIONAL: bool;

    #[doc(hidden)]
    fn select_broker<'a>(&'a self, input_broker: &'a B) -> &'a BrokerCore;
}

impl<B: Broker> Policy<B> for Publish {
    const TRANSACTIONAL: bool = false;

    fn select_broker<'a>(&'a self, input_broker: &'a B) -> &'a BrokerCore {
        input_broker.core()
    }
}

impl<B: Transactions> Policy<B> for TransactionalPublish {
    const TRANSACTIONAL: bool = true;

    fn select_broker<'a>(&'a self, input_broker: &'a B) -> &'a BrokerCore {
        input_broker.core()
    }
}

impl<B, Other: Broker, P: Policy<Other>> Policy<B> for On<P, Other> {
    const TRANSACTIONAL: bool = P::TRANSACTIONAL;

    fn select_broker<'a>(&'a self, _: &'a B) -> &'a BrokerCore {
        self.0.select_broker(&self.1)
    }
}

/// The bound of a slot for plain and batch publishing. Every policy satisfies it.
pub trait Publishes: Send + Sync + 'static {}

/// The bound of a slot that opens scopes with `begin()`.
#[diagnostic::on_unimplemented(
    message = "the policy `{Self}` has no transactions",
    note = "bind `TransactionalPublish` in `.out(..)` or `.out_reply(..)`, and bound a slot by `impl TransactionalPublisher`"
)]
pub trait TransactionalPublisher: Publishes {}

/// The bound of a slot that opens independent transactions with `transaction()`.
#[diagnostic::on_unimplemented(
    message = "the policy `{Self}` has no owned transactions",
    note = "bind `TransactionalPublish` in `.out(..)`, and bound the slot by `impl OwnedTransactions`"
)]
pub trait OwnedTransactions: Publishes {}

/// Implemented by the last bound output of a handler registration if the input's ack can be part of its commit.
#[diagnostic::on_unimplemented(
    message = "the ack cannot join a commit made through `{Self}`",
    note = "`.exactly_once()` follows `.out(..)` or `.out_reply(..)` with `TransactionalPublish`, on the broker that the handler consumes from"
)]
pub trait SameCommit {}

impl Publishes for Publish {}
impl Publishes for TransactionalPublish {}
impl<P: Publishes, B: Broker> Publishes for On<P, B> {}
impl TransactionalPublisher for TransactionalPublish {}
impl<P: TransactionalPublisher, B: Broker> TransactionalPublisher for On<P, B> {}
impl OwnedTransactions for TransactionalPublish {}
impl<P: OwnedTransactions, B: Broker> OwnedTransactions for On<P, B> {}
impl SameCommit for TransactionalPublish {}
impl<W: SameCommit> SameCommit for Reply<W> {}
