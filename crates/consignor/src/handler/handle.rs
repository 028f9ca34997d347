//! The handler trait and its input types.

use super::context::Context;
use crate::message::{HandlerOutcome, Outcomes};

/// A handler. `#[subscriber]` generates an implementation. `In` is a message or a slice of messages, `Reply` is what
/// the handler publishes as its reply, and `O` is its [`Outs`](crate::Outs). Keep state in its fields.
///
/// ```
/// # use consignor::memory::prelude::*;
/// # #[derive(serde::Deserialize)] struct Parcel { id: u64 }
/// # #[derive(serde::Serialize, Topic)] #[topic("labels")] struct Label { parcel: u64 }
/// struct Labeller;
///
/// impl Handle<[Parcel], Vec<Label>> for Labeller {
///     async fn handle(&self, parcels: &[Parcel], _: &(), _: &mut Context<'_>) -> Result<Vec<Label>, Vec<HandlerOutcome>> {
///         Ok(parcels.iter().map(|parcel| Label { parcel: parcel.id }).collect())
///     }
/// }
///
/// let app = Consignor::new(AppInfo::new("depot", "1.0.0")).with_broker(MemoryBroker::new(), |b| {
///     b.include(subscriber("parcels", Labeller).reply().batch(nonzero!(100)).build())
///         .out_reply(TransactionalPublish)
///         .transactional();
/// });
/// ```
pub trait Handle<In: ?Sized + Input, Reply = (), O = ()>: Send + Sync + 'static {
    /// Handles one message or one batch. `Ok` publishes the reply and acks. `Err` has one [`HandlerOutcome`],
    /// or for a batch one for each message.
    fn handle(
        &self,
        input: &In,
        outs: &O,
        ctx: &mut Context<'_>,
    ) -> impl Future<Output = Result<Reply, In::Outcome>> + Send;
}

/// A handler's input: one message, or a slice of messages.
pub trait Input: Sync + 'static {
    /// The message type.
    type Item: Send + Sync + 'static;
    /// [`HandlerOutcome`], or for a slice a `Vec` of them.
    type Outcome: Into<Outcomes> + Send;
    #[doc(hidden)]
    const DEFAULT_BATCH_SIZE: usize;

    #[doc(hidden)]
    fn from_items(items: &[Self::Item]) -> &Self;

    #[doc(hidden)]
    fn repeat_outcome(&self, outcome: HandlerOutcome) -> Self::Outcome;
}

impl<T: Send + Sync + 'static> Input for T {
    type Item = T;
    type Outcome = HandlerOutcome;
    const DEFAULT_BATCH_SIZE: usize = 1;

    fn from_items(items: &[T]) -> &T {
        &items[0]
    }

    fn repeat_outcome(&self, outcome: HandlerOutcome) -> HandlerOutcome {
        outcome
    }
}

impl<T: Send + Sync + 'static> Input for [T] {
    type Item = T;
    type Outcome = Vec<HandlerOutcome>;
    const DEFAULT_BATCH_SIZE: usize = 100;

    fn from_items(items: &[T]) -> &[T] {
        items
    }

    fn repeat_outcome(&self, outcome: HandlerOutcome) -> Vec<HandlerOutcome> {
        vec![outcome; self.len()]
    }
}
