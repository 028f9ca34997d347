//! Reads a RabbitMQ exchange through a dedicated quorum queue.

use std::time::Duration;

use consignor_conformance::RawMessage;
use consignor_conformance::tail::Tail;
use consignor_transport::async_trait;
use futures_util::{FutureExt, StreamExt};
use lapin::options::{BasicAckOptions, BasicQosOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection, ConnectionProperties, Consumer};
use tokio::time::timeout;

use super::ReadPhase;
use crate::error::Result;

const PREFETCH_COUNT: u16 = 2000;
/// How long `read` waits for a delivery when the queue has no known backlog.
const IDLE_TIMEOUT: Duration = Duration::from_millis(100);
/// A lapin call can hang if the server is killed during it.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

/// Reads the payloads that are published after `register`. A connection loss causes duplicates.
pub(crate) struct ExchangeTail {
    url: String,
    exchange: String,
    queue: String,
    session: Option<ConsumerSession>,
}

struct ConsumerSession {
    connection: Connection,
    deliveries: Consumer,
    /// The queue's message count at the start of the session, minus the messages read since.
    backlog: usize,
}

impl ExchangeTail {
    pub(crate) fn new(url: &str, exchange: &str, phase: ReadPhase) -> Self {
        Self {
            url: url.into(),
            exchange: exchange.into(),
            queue: format!("{exchange}.{phase:?}"),
            session: None,
        }
    }

    /// Returns a new connection, its channel, and the queue's message count.
    async fn declare_queue(&self) -> Result<(Connection, Channel, usize)> {
        let connection = Connection::connect(&self.url, ConnectionProperties::default()).await?;
        let channel = connection.create_channel().await?;
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(1_000_000));
        let queue = channel.queue_declare((&*self.queue).into(), QueueDeclareOptions::durable(), arguments);
        let backlog = queue.await?.message_count() as usize;
        Ok((connection, channel, backlog))
    }

    async fn open_session(&self) -> Result<ConsumerSession> {
        let (connection, channel, backlog) = self.declare_queue().await?;
        channel.basic_qos(PREFETCH_COUNT, BasicQosOptions::default()).await?;
        let queue = (&*self.queue).into();
        let deliveries =
            channel.basic_consume(queue, "".into(), Default::default(), FieldTable::default()).await?;
        Ok(ConsumerSession { connection, deliveries, backlog })
    }
}

#[async_trait]
impl Tail for ExchangeTail {
    async fn register(&mut self) -> Result {
        let (_connection, channel, _) = self.declare_queue().await?;
        let queue = (&*self.queue).into();
        let exchange = (&*self.exchange).into();
        Ok(channel.queue_bind(queue, exchange, "".into(), Default::default(), FieldTable::default()).await?)
    }

    async fn read(&mut self) -> Result<Vec<RawMessage>> {
        let mut session = match self.session.take() {
            Some(session) => session,
            None => timeout(REQUEST_TIMEOUT, self.open_session()).await??,
        };
        let mut next = loop {
            match timeout(IDLE_TIMEOUT, session.deliveries.next()).await.ok() {
                None if !session.connection.status().connected() => {
                    return Err("the connection was lost".into());
                }
                None if session.backlog > 0 => {}
                next => break next,
            }
        };
        let mut batch = Vec::new();
        let mut last_acker = None;
        while let Some(delivery) = next {
            let delivery = delivery.ok_or("the consumer was cancelled")??;
            batch.push(RawMessage::new(delivery.data));
            last_acker = Some(delivery.acker);
            next = session.deliveries.next().now_or_never();
        }
        // The batch is returned even if the ack fails, because the server may have processed the ack.
        if let Some(acker) = last_acker
            && !matches!(
                timeout(REQUEST_TIMEOUT, acker.ack(BasicAckOptions { multiple: true })).await,
                Ok(Ok(_))
            )
        {
            return Ok(batch);
        }
        session.backlog = session.backlog.saturating_sub(batch.len());
        self.session = Some(session);
        Ok(batch)
    }
}
