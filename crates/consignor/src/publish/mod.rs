//! The publishing API: single messages, batches and transactions, from a publisher or through a handler's slot.

mod batch;
mod batch_sender;
mod buffer;
mod call_scope;
mod message;
mod metadata;
mod methods;
mod out_slot;
mod outgoing;
mod outs;
mod policy;
mod publisher;
mod publisher_inner;
mod sink;
mod slot;
mod transaction;
mod transaction_inner;

pub use self::batch::BatchBuilder;
pub(crate) use self::batch_sender::publish_records;
pub(crate) use self::buffer::RecordBuffer;
pub(crate) use self::call_scope::{CALL_FLAGS, CallFlags, CallScope, record_transient_error};
pub use self::message::MessageBuilder;
pub use self::metadata::Metadata;
pub use self::out_slot::{AnyTopic, OutSlot, PublishedThrough};
pub(crate) use self::outgoing::Hook;
pub use self::outgoing::{Names, Outgoing, Reads};
pub use self::outs::Outs;
pub(crate) use self::outs::{SlotPublishers, Slots};
pub(crate) use self::policy::SameCommit;
pub use self::policy::{
    On, OwnedTransactions, Policy, Publish, Publishes, Reply, TransactionalPublish, TransactionalPublisher,
};
pub use self::publisher::Publisher;
pub(crate) use self::publisher_inner::{PublisherInner, SlotState};
pub use self::sink::{BatchSink, MessageSink, MetadataSetter};
pub use self::slot::{Out, OutEntry, Slot};
pub use self::transaction::{Transaction, TransactionScope};
pub(crate) use self::transaction_inner::create_dropped_transaction_error;
