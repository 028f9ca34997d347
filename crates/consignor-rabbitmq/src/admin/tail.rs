//! Tailing a topic through a temporary queue.
//!
//! A message that reaches any queue counts as routed, and then bypasses the holding queue. So the temporary queue is
//! bound to the topic's exchange only while a group's queue exists. Until then, it is bound to the alternate exchange,
//! like the holding queue.

use std::time::Duration;

use consignor_transport::{Cursor, Deliveries, Error, TopicSpec, async_trait};
use futures_util::{FutureExt, StreamExt};
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicQosOptions, QueueDeclareOptions};
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection, Consumer};
use tokio::time::{Instant, timeout_at};

use super::registry::{REGISTRY_QUEUE, read_groups};
use crate::config::settings::Config;
use crate::error::classify_error;
use crate::topology::declarer::Declarer;
use crate::topology::names;
use crate::wire::decode::decode_deliveries;

const PREFETCH: u16 = 64;
/// A reader that lags by this much misses the oldest messages, and never blocks a publisher.
const MAX_BYTES: i64 = 64 << 20;
const MAX_MESSAGES: i64 = 100_000;
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct TailCursor {
    config: Config,
    topic: TopicSpec,
    exchange: String,
    connection: Connection,
    channel: Channel,
    consumer: Consumer,
    group_queue: Option<String>,
    /// The number of entries in the registry of groups when it was last read.
    registry_length: u64,
    next_check: Instant,
}

impl TailCursor {
    pub(super) async fn open(config: &Config, topic: &TopicSpec, exchange: &str) -> Result<Self, Error> {
        let connection = Box::pin(config.endpoint.connect(&format!("following {exchange}"))).await?;
        let consume = async {
            let channel = connection.create_channel().await?;
            let mut arguments = FieldTable::default();
            arguments.insert("x-queue-type".into(), AMQPValue::LongString("classic".into()));
            arguments.insert("x-overflow".into(), AMQPValue::LongString("drop-head".into()));
            arguments.insert("x-max-length".into(), AMQPValue::LongLongInt(MAX_MESSAGES));
            arguments.insert("x-max-length-bytes".into(), AMQPValue::LongLongInt(MAX_BYTES));
            let options = QueueDeclareOptions { exclusive: true, ..QueueDeclareOptions::default() };
            let queue = channel.queue_declare("".into(), options, arguments).await?.name().clone();
            channel.basic_qos(PREFETCH, BasicQosOptions::default()).await?;
            let options = BasicConsumeOptions::default();
            let consumer = channel.basic_consume(queue, "".into(), options, FieldTable::default()).await?;
            Ok((channel, consumer))
        };
        let (channel, consumer) = consume.await.map_err(classify_error)?;
        let config = config.clone();
        let topic = topic.clone();
        let exchange = exchange.to_owned();
        let group_queue = None;
        let registry_length = 0;
        let next_check = Instant::now();
        let mut cursor = Self {
            config,
            topic,
            exchange,
            connection,
            channel,
            consumer,
            group_queue,
            registry_length,
            next_check,
        };
        cursor.check_binding().await?;
        if cursor.group_queue.is_none() {
            let mut declarer = Declarer::new(&cursor.connection, cursor.config.queue_settings);
            if !declarer.has_queue(&names::format_holding_queue(&cursor.exchange)).await? {
                return Err(cursor.create_unstored_error());
            }
            declarer
                .bind_queue(
                    cursor.consumer.queue().as_str(),
                    &names::format_unrouted_exchange(&cursor.exchange),
                )
                .await?;
        }
        Ok(cursor)
    }

    /// Binds the temporary queue to the topic once a group's queue exists, and afterwards fails if that queue is
    /// deleted.
    async fn check_binding(&mut self) -> Result<(), Error> {
        self.next_check = Instant::now() + CHECK_INTERVAL;
        let mut declarer = Declarer::new(&self.connection, self.config.queue_settings);
        if let Some(group_queue) = &self.group_queue {
            return if declarer.has_queue(group_queue).await? {
                Ok(())
            } else {
                Err(self.create_unstored_error())
            };
        }
        let mut candidates = Vec::new();
        if declarer.has_exchange(&names::format_claim_marker(&self.exchange)).await? {
            candidates.push(names::format_holding_queue(&self.exchange));
        }
        let registry_length = declarer.count_ready(REGISTRY_QUEUE).await.unwrap_or(0);
        if candidates.is_empty()
            && std::mem::replace(&mut self.registry_length, registry_length) != registry_length
        {
            let groups = read_groups(&self.config).await?.into_iter();
            let topic_groups = groups.filter(|(topic, _)| *topic == self.topic.name);
            candidates
                .extend(topic_groups.map(|(_, group)| names::format_group_queue(&self.exchange, &group)));
        }
        for queue in candidates {
            if self.group_queue.is_none() && declarer.has_queue(&queue).await? {
                declarer.bind_queue(self.consumer.queue().as_str(), &self.exchange).await?;
                self.group_queue = Some(queue);
            }
        }
        Ok(())
    }

    fn create_unstored_error(&self) -> Error {
        Error::topology(format!(
            "no known queue stores the messages of {:?}, so the temporary queue of a tail could be their \
             only destination; start a group on the topic first",
            self.exchange
        ))
    }
}

#[async_trait]
impl Cursor for TailCursor {
    async fn next(&mut self) -> Result<Option<Deliveries>, Error> {
        if Instant::now() >= self.next_check {
            self.check_binding().await?;
        }
        let mut next = timeout_at(self.next_check, self.consumer.next()).await.ok();
        let mut deliveries = Vec::new();
        while let Some(delivery) = next {
            let delivery = delivery.ok_or_else(|| {
                Error::connection(format!("RabbitMQ cancelled the consumer that tails {:?}", self.exchange))
            })?;
            deliveries.push(delivery.map_err(classify_error)?);
            next = self.consumer.next().now_or_never();
        }
        if let Some(last) = deliveries.last() {
            let options = BasicAckOptions { multiple: true };
            self.channel.basic_ack(last.delivery_tag, options).await.map_err(classify_error)?;
        }
        Ok(Some(decode_deliveries(&self.topic, 0, &deliveries)))
    }

    /// The server deletes the exclusive queue when its connection closes for any reason.
    async fn close(&mut self) -> Result<(), Error> {
        let _ = self.connection.close(REPLY_SUCCESS, "done".into()).await;
        Ok(())
    }
}
