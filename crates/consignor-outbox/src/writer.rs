//! Publishing inside the caller's database transaction: the outbox as a sink of the runtime's builders.

use consignor::{
    BatchBuilder, BatchSink, Broker, BrokerExt, Error, MessageBuilder, MessageSink, Metadata, MetadataSetter,
    Publisher, Records, Topic,
};
use sqlx::PgConnection;

use crate::outbox::{MAX_STATEMENT_BYTES, Outbox};
use crate::rows::Columns;

/// Sets the metadata of one message, and writes it to the outbox.
pub type Message<'a, T> = MessageBuilder<'a, T, OutboxSink<'a>>;

/// Sets the metadata of a batch's records, and writes them to the outbox.
pub type Batch<'a, T> = BatchBuilder<'a, T, OutboxSink<'a>>;

/// Publishes inside one database transaction. See [`Outbox::within`].
///
/// Each call is one statement, which writes all of its records or none.
pub struct Writer<'a> {
    /// Only encodes messages.
    publisher: Publisher<Outbox>,
    outbox: &'a Outbox,
    connection: &'a mut PgConnection,
}

impl Outbox {
    /// Publishes inside the caller's `transaction`: the messages are sent if and only if it commits.
    pub fn within<'a>(&'a self, transaction: &'a mut PgConnection) -> Writer<'a> {
        Writer { publisher: self.publisher(), outbox: self, connection: transaction }
    }
}

impl Writer<'_> {
    consignor::define_publish_methods!(
        &mut self,
        message_sink: OutboxSink = self.create_sink(),
        batch_sink: OutboxSink = self.create_sink(),
    );

    fn create_sink(&mut self) -> OutboxSink<'_> {
        OutboxSink { publisher: &self.publisher, outbox: self.outbox, connection: self.connection }
    }
}

/// Inserts a builder's records through the connection of a [`Writer`].
pub struct OutboxSink<'a> {
    publisher: &'a Publisher<Outbox>,
    outbox: &'a Outbox,
    connection: &'a mut PgConnection,
}

impl OutboxSink<'_> {
    async fn insert_records(self, records: Records) -> Result<(), Error> {
        if records.is_empty() {
            return Ok(());
        }
        if records.size() > MAX_STATEMENT_BYTES {
            return Err(Error::too_large(format!(
                "the batch has {} bytes, and the limit is {MAX_STATEMENT_BYTES}; split it into smaller batches",
                records.size()
            )));
        }
        let core = self.outbox.core();
        let topics: Vec<_> =
            records.topics().iter().map(|topic| core.resolve_topic_name(&topic.name)).collect();
        let mut columns = Columns::default();
        (0..records.len())
            .for_each(|row| columns.push_record(&topics[records.topic_index(row)], &records, row));
        columns.insert_rows(&self.outbox.store, self.connection).await
    }
}

impl MessageSink for OutboxSink<'_> {
    async fn publish_message<T: Topic>(self, message: &T::Message, metadata: Metadata) -> Result<(), Error> {
        let records = self.publisher.message_for::<T>(message).with(|_| metadata).encode()?;
        self.insert_records(records).await
    }
}

impl BatchSink for OutboxSink<'_> {
    async fn publish_messages<'a, T: Topic>(
        self,
        messages: &'a [T::Message],
        setters: Vec<MetadataSetter<'a, T::Message>>,
    ) -> Result<(), Error> {
        let builder = self.publisher.batch::<T>(messages);
        let records = setters.into_iter().fold(builder, |builder, setter| builder.each(setter)).encode()?;
        self.insert_records(records).await
    }
}
