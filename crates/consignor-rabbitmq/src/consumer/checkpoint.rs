//! A group's offset in a stream queue. AMQP 0-9-1 stores no offsets, so it is the only message of a dedicated queue.

use std::collections::VecDeque;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use consignor_transport::{Error, Start, SubscriptionSpec};
use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::options::{
    BasicConsumeOptions, BasicGetOptions, BasicQosOptions, BasicRejectOptions, ConfirmSelectOptions,
    QueueDeclareOptions,
};
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Connection};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::queue_type::STREAM_OFFSET;
use crate::config::settings::Config;
use crate::error::classify_error;
use crate::topology::names;
use crate::topology::queue_lock::try_lock;
use crate::wire::decode::get_header;
use crate::wire::encode::{MANDATORY, PERSISTENT};

const OLDEST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Checkpoint {
    /// The queue that stores the offset.
    pub(super) queue: String,
    start: Start,
    /// Separate from the consumer's connection, because a resource alarm blocks a connection that publishes.
    connection: Connection,
    channel: Channel,
    /// The delivery tag and the offset of each delivery since the stored offset.
    offsets: Mutex<VecDeque<(u64, i64)>>,
    first_offset: OnceLock<i64>,
}

impl Checkpoint {
    /// If the lock is free, also acquires it on `consumer_connection`, and stores a new group's initial offset.
    pub(super) async fn open(
        config: &Config,
        spec: &SubscriptionSpec,
        stream: &str,
        consumer_connection: &Connection,
    ) -> Result<Self, Error> {
        let queue =
            format!("{}~~offset", names::format_group_queue(&names::format_exchange(stream), &spec.group));
        let connection =
            Box::pin(config.endpoint.connect(&format!("offset of {} in {stream}", spec.group))).await?;
        let open = async {
            let channel = connection.create_channel().await.map_err(classify_error)?;
            let mut arguments = FieldTable::default();
            arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
            arguments.insert("x-max-length".into(), AMQPValue::LongInt(1));
            arguments.insert("x-overflow".into(), AMQPValue::LongString("drop-head".into()));
            arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
            let declared =
                channel.queue_declare(queue.as_str().into(), QueueDeclareOptions::durable(), arguments);
            declared.await.map_err(classify_error)?;
            channel.confirm_select(ConfirmSelectOptions::default()).await.map_err(classify_error)?;
            let checkpoint = Self {
                queue: queue.clone(),
                start: spec.start,
                connection,
                channel,
                offsets: Mutex::default(),
                first_offset: OnceLock::new(),
            };
            if try_lock(consumer_connection, &queue).await? {
                checkpoint.load_offset().await?;
            }
            Ok(checkpoint)
        };
        open.await.map_err(|error| match error {
            Error::Refused(_) if !error.is_retryable() => Error::topology(format!(
                "{stream:?} is a stream, for which AMQP stores no offset; grant the user the configure and read \
                 permissions on the names that start with {queue:?} and the write permission on \"amq.default\", or \
                 consume from a quorum queue that is bound to the stream's exchange"
            ))
            .caused_by(error),
            error => error,
        })
    }

    /// The value of [`STREAM_OFFSET`] at which the group resumes. Only the lock's owner may call this.
    pub(super) async fn load_offset(&self) -> Result<AMQPValue, Error> {
        let stored = self.channel.basic_get(self.queue.as_str().into(), BasicGetOptions::default()).await;
        let checkpoint = if let Some(stored) = stored.map_err(classify_error)? {
            let tag = stored.delivery.delivery_tag;
            let requeue = BasicRejectOptions { requeue: true };
            self.channel.basic_reject(tag, requeue).await.map_err(classify_error)?;
            serde_json::from_slice(&stored.delivery.data).unwrap_or(Value::Null)
        } else {
            let now = SystemTime::now();
            let get_seconds =
                |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
            let initial = match self.start {
                Start::Oldest => json!({ "offset": 0 }),
                Start::Newest => json!({ "timestamp": get_seconds(now) }),
                Start::Time(time) => json!({ "timestamp": get_seconds(time) }),
                start => {
                    return Err(Error::invalid(format!("RabbitMQ does not support Start::{start:?}")));
                }
            };
            self.store(&initial).await?;
            initial
        };
        let offset = checkpoint["offset"].as_i64().filter(|offset| *offset >= 0).map(AMQPValue::LongLongInt);
        offset.or(checkpoint["timestamp"].as_u64().map(AMQPValue::Timestamp)).ok_or_else(|| {
            Error::topology(format!(
                "the message in {:?} is not a stream offset; purge that queue to reset the group's offset",
                self.queue
            ))
        })
    }

    pub(super) fn record_delivery(&self, delivery: &Delivery) {
        if let Some(offset) = get_offset(delivery) {
            self.first_offset.get_or_init(|| offset);
            self.offsets.lock().push_back((delivery.delivery_tag, offset));
        }
    }

    /// Stores the offset after the last delivery whose tag is at most `acked_tag`.
    pub(super) async fn commit_through(&self, acked_tag: u64) -> Result<(), Error> {
        let last_acked = {
            let mut offsets = self.offsets.lock();
            let count = offsets.partition_point(|(tag, _)| *tag <= acked_tag);
            offsets.drain(..count).next_back()
        };
        match last_acked {
            Some((_, offset)) => self.store(&json!({ "offset": offset.saturating_add(1) })).await,
            None => Ok(()),
        }
    }

    async fn store(&self, checkpoint: &Value) -> Result<(), Error> {
        let body = checkpoint.to_string();
        let persistent = BasicProperties::default().with_delivery_mode(PERSISTENT);
        let published = self.channel.basic_publish(
            "".into(),
            self.queue.as_str().into(),
            MANDATORY,
            body.as_bytes(),
            persistent,
        );
        match published.await.map_err(classify_error)?.await.map_err(classify_error)? {
            Confirmation::Ack(None) => Ok(()),
            _ => Err(Error::connection(format!("RabbitMQ did not store the offset in {:?}", self.queue))),
        }
    }

    pub(super) async fn close(&self) {
        let _ = self.connection.close(REPLY_SUCCESS, "done".into()).await;
    }

    /// Logs if the stream's retention has deleted messages from `resume_offset` on.
    pub(super) async fn report_truncation(
        &self,
        spec: &SubscriptionSpec,
        stream: &str,
        resume_offset: i64,
    ) -> lapin::Result<()> {
        // A stream's internal entries have offsets too, and each segment starts with one. So a gap gives no message
        // count, and proves no loss if it is one offset wide or if older messages exist.
        let Some(&first_offset) = self.first_offset.get().filter(|offset| **offset - 1 > resume_offset)
        else {
            return Ok(());
        };
        let channel = self.connection.create_channel().await?;
        channel.basic_qos(1, BasicQosOptions::default()).await?;
        let mut arguments = FieldTable::default();
        arguments.insert(STREAM_OFFSET.into(), AMQPValue::LongString("first".into()));
        let mut consumer = channel
            .basic_consume(stream.into(), "".into(), BasicConsumeOptions::default(), arguments)
            .await?;
        if let Ok(Some(oldest)) = tokio::time::timeout(OLDEST_MESSAGE_TIMEOUT, consumer.next()).await
            && get_offset(&oldest?) >= Some(first_offset)
        {
            let cause = format!(
                "the retention of {stream:?} has deleted the offsets {resume_offset}..{first_offset}"
            );
            match resume_offset {
                0 => spec.warn_late_start(None, &cause),
                _ => spec.warn_messages_lost(None, &cause),
            }
        }
        channel.close(REPLY_SUCCESS, "done".into()).await
    }
}

fn get_offset(delivery: &Delivery) -> Option<i64> {
    get_header(&delivery.properties, STREAM_OFFSET)?.as_long_long_int()
}
