//! The destinations of the builders: a broker, a transaction or an outbox.
//!
//! These items are public only for `consignor-outbox`. Applications neither name nor import them.

use consignor_transport::Error;

use super::metadata::Metadata;
use crate::topic::Topic;

/// A function that was passed to [`BatchBuilder::each`](crate::BatchBuilder::each).
pub type MetadataSetter<'a, Message> = Box<dyn FnMut(&Message, Metadata) -> Metadata + Send + 'a>;

/// The destination of a [`MessageBuilder`](crate::MessageBuilder).
pub trait MessageSink {
    /// Encodes `message` with `metadata`, and publishes it.
    fn publish_message<T: Topic>(
        self,
        message: &T::Message,
        metadata: Metadata,
    ) -> impl Future<Output = Result<(), Error>> + Send;
}

/// The destination of a [`BatchBuilder`](crate::BatchBuilder).
pub trait BatchSink {
    /// Encodes each of `messages` with the metadata that `setters` give it, and publishes them.
    fn publish_messages<'a, T: Topic>(
        self,
        messages: &'a [T::Message],
        setters: Vec<MetadataSetter<'a, T::Message>>,
    ) -> impl Future<Output = Result<(), Error>> + Send;
}

/// Clears `metadata`, keeping its allocations, and passes it through `setters` in order.
#[inline]
pub(super) fn apply_setters<Message>(
    setters: &mut [MetadataSetter<'_, Message>],
    message: &Message,
    metadata: &mut Metadata,
) {
    metadata.clear();
    for setter in setters {
        *metadata = setter(message, std::mem::take(metadata));
    }
}
