//! Reading a known number of messages from a queue without acking them.

use std::time::Duration;

use consignor_transport::support::SizeEstimator;
use futures_util::StreamExt;
use lapin::Channel;
use lapin::message::Delivery;
use lapin::types::FieldTable;
use tokio::time::timeout;

use super::passive::query_queue;

const MAX_BATCH_BYTES: usize = 4 << 20;
/// How long to wait for a delivery before checking whether the queue is empty. A counted message may have expired.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(1);

/// Receives `count` messages, or fewer if `queue` becomes empty or the server cancels the consumer.
///
/// A consumer's prefetch is fixed, and it gets no more messages while none is acked, so each call starts a consumer.
pub(crate) async fn receive_batch(
    channel: &Channel,
    queue: &str,
    count: usize,
) -> lapin::Result<ReceivedBatch> {
    channel.basic_qos(count as u16, Default::default()).await?;
    let mut consumer =
        channel.basic_consume(queue.into(), "".into(), Default::default(), FieldTable::default()).await?;
    let mut deliveries = Vec::new();
    let mut is_drained = false;
    while deliveries.len() < count && !is_drained {
        match timeout(DELIVERY_TIMEOUT, consumer.next()).await {
            Ok(Some(delivery)) => deliveries.push(delivery?),
            Ok(None) => break,
            Err(_) => is_drained = query_queue(channel, queue).await?.message_count() == 0,
        }
    }
    channel.basic_cancel(consumer.tag(), Default::default()).await?;
    while let Some(delivery) = consumer.next().await {
        deliveries.push(delivery?);
    }
    Ok(ReceivedBatch { deliveries, is_drained })
}

pub(crate) struct ReceivedBatch {
    pub(crate) deliveries: Vec<Delivery>,
    /// Whether the queue became empty before it had delivered the requested count.
    pub(crate) is_drained: bool,
}

/// The size of the batch that follows one of `previous_count` messages, whose largest had `max_message_size` bytes.
pub(crate) fn compute_batch_size(max_message_size: usize, previous_count: usize, max_count: usize) -> usize {
    SizeEstimator::<1>::new(max_message_size).get_fetch_count(MAX_BATCH_BYTES, max_count, previous_count)
}
