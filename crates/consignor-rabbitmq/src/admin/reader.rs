//! Reading a queue that no group consumes. Unacked messages are requeued when the connection closes.

use std::time::Duration;

use consignor_transport::{Cursor, Deliveries, Error, Position, TopicSpec, async_trait};
use lapin::message::Delivery;
use lapin::options::BasicAckOptions;
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::{Channel, Connection};
use tokio::time::{Instant, sleep};

use crate::config::settings::Config;
use crate::connection::batch_reader::{ReceivedBatch, compute_batch_size, receive_batch};
use crate::connection::passive::query_queue;
use crate::error::classify_error;
use crate::topology::queue_lock::try_lock;
use crate::wire::decode::{decode_deliveries, estimate_delivery_size};

const MAX_BATCH_MESSAGES: usize = 1000;
/// How long to wait for another reader of the queue.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct QueueReader {
    connection: Connection,
    channel: Channel,
    queue: String,
    /// The number of unread messages among those that the queue had when it was opened.
    remaining_count: usize,
    batch_size: usize,
    was_redelivered: bool,
}

impl QueueReader {
    /// Acquires the queue's consumer lock, because concurrent readers would each receive only part of the messages.
    pub(crate) async fn open(config: &Config, queue: &str) -> Result<Self, Error> {
        let connection = Box::pin(config.endpoint.connect("reading a queue")).await?;
        let channel = connection.create_channel().await.map_err(classify_error)?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        while !try_lock(&connection, queue).await? {
            if Instant::now() > deadline {
                return Err(Error::refused(format!("another client is reading {queue:?}, and has not released its lock within {LOCK_TIMEOUT:?}")).retryable(true));
            }
            sleep(Duration::from_millis(50)).await;
        }
        let remaining_count =
            query_queue(&channel, queue).await.map_err(classify_error)?.message_count() as usize;
        Ok(Self {
            connection,
            channel,
            queue: queue.to_owned(),
            remaining_count,
            batch_size: 1,
            was_redelivered: false,
        })
    }

    /// Returns `None` once all messages that were in the queue at the start have been read.
    pub(crate) async fn read_batch(&mut self) -> Result<Option<Vec<Delivery>>, Error> {
        let expected_count = self.batch_size.min(self.remaining_count);
        if expected_count == 0 {
            return Ok(None);
        }
        let ReceivedBatch { deliveries: batch, is_drained } =
            receive_batch(&self.channel, &self.queue, expected_count).await.map_err(classify_error)?;
        let max_size = batch.iter().map(estimate_delivery_size).max().unwrap_or(1);
        self.remaining_count = if is_drained { 0 } else { self.remaining_count.saturating_sub(batch.len()) };
        self.batch_size = compute_batch_size(max_size, expected_count, MAX_BATCH_MESSAGES);
        self.was_redelivered = batch.last().is_some_and(|delivery| delivery.redelivered);
        Ok(Some(batch))
    }

    /// Requeues the unacked messages. A quorum queue puts them after those that were requeued earlier, so this first
    /// reads all redelivered messages.
    pub(crate) async fn close(&mut self) -> Result<(), Error> {
        while self.was_redelivered && self.read_batch().await?.is_some() {}
        self.channel.close(REPLY_SUCCESS, "done".into()).await.map_err(classify_error)?;
        // This round trip ensures that the messages are requeued before the lock is released.
        let channel = self.connection.create_channel().await.map_err(classify_error)?;
        query_queue(&channel, &self.queue).await.map_err(classify_error)?;
        self.connection.close(REPLY_SUCCESS, "done".into()).await.map_err(classify_error)
    }
}

pub(super) struct StoredCursor {
    pub(super) reader: QueueReader,
    pub(super) topic: TopicSpec,
}

#[async_trait]
impl Cursor for StoredCursor {
    async fn next(&mut self) -> Result<Option<Deliveries>, Error> {
        Ok(self.reader.read_batch().await?.map(|deliveries| decode_deliveries(&self.topic, 0, &deliveries)))
    }

    async fn remove(&mut self, positions: &[Position]) -> Result<Vec<Position>, Error> {
        let QueueReader { channel, queue, .. } = &self.reader;
        for position in positions {
            channel.basic_ack(position.minor, BasicAckOptions::default()).await.map_err(classify_error)?;
        }
        // AMQP has no response to an ack, so a synchronous request follows the acks.
        query_queue(channel, queue).await.map(|_| Vec::new()).map_err(classify_error)
    }

    async fn close(&mut self) -> Result<(), Error> {
        self.reader.close().await
    }
}
