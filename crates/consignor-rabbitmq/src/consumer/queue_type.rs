//! Detecting the type of an externally declared queue. AMQP has no such query, so it is inferred from the server's
//! errors.

use consignor_transport::Error;
use lapin::Connection;
use lapin::options::{BasicConsumeOptions, BasicQosOptions};
use lapin::types::{AMQPValue, FieldTable};

use crate::error::{PRECONDITION_FAILED, classify_error, get_reply_text};

/// The consumer argument that selects where to start, and the header with each delivery's offset.
pub(super) const STREAM_OFFSET: &str = "x-stream-offset";

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum QueueType {
    /// Declared by Consignor: a quorum queue with Consignor's delivery limit or a classic queue, and neither
    /// auto-delete nor `x-single-active-consumer`.
    Managed,
    /// Requeues a message at its original position and has no delivery limit, but may be auto-deleted with its last
    /// consumer.
    Classic,
    /// A quorum queue, or a type that the server does not name. It may drop a message after some number of deliveries.
    DeliveryLimited,
    Stream,
}

/// Consumes with a stream offset, which only a stream accepts, and without a prefetch, which a stream requires. Needs
/// the read permission.
pub(crate) async fn detect_queue_type(connection: &Connection, queue: &str) -> Result<QueueType, Error> {
    let channel = connection.create_channel().await.map_err(classify_error)?;
    channel.basic_qos(0, BasicQosOptions::default()).await.map_err(classify_error)?;
    let mut arguments = FieldTable::default();
    arguments.insert(STREAM_OFFSET.into(), AMQPValue::LongString("next".into()));
    let consumed =
        channel.basic_consume(queue.into(), "".into(), BasicConsumeOptions::default(), arguments).await;
    let Err(error) = consumed else { return Ok(QueueType::DeliveryLimited) };
    match get_reply_text(&error, PRECONDITION_FAILED) {
        Some(text) if text.ends_with("rabbit_classic_queue") => Ok(QueueType::Classic),
        Some(text) if text.contains("prefetch count is not set") => Ok(QueueType::Stream),
        Some(_) => Ok(QueueType::DeliveryLimited),
        None => Err(classify_error(error)),
    }
}
