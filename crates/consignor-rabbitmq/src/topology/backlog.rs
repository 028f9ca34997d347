//! Copying a topic's backlog to several groups.
//!
//! One process at a time moves the holding queue's messages to the groups' queues in batches: it publishes a batch
//! through the `backlog` exchange, waits for the confirms, and acks the batch. A crash duplicates at most one batch,
//! and the next start resumes the move. New messages keep arriving in the holding queue, after the old ones. To switch
//! them to the groups' queues without reordering, the move pauses publishers during its last batches by deleting the
//! sentinel.

use std::time::Duration;

use consignor_transport::{Error, Start, SubscriptionSpec};
use lapin::message::Delivery;
use lapin::options::BasicAckOptions;
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::types::FieldTable;
use lapin::{BasicProperties, Channel, Connection};
use tokio::time::{Instant, sleep, timeout};

use super::declarer::{Declarer, ExchangeRole};
use super::group::QUEUE_DELETED;
use super::names;
use super::queue_lock::try_lock;
use crate::config::settings::Config;
use crate::connection::batch_reader::{compute_batch_size, receive_batch};
use crate::connection::manager::ConnectionManager;
use crate::connection::passive::query_queue;
use crate::error::{classify_error, create_timeout_error};
use crate::wire::encode::MANDATORY;

const MAX_BATCH_MESSAGES: usize = 256;
/// The timeout for the confirms of one batch.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(30);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// After this long without a new message, the sends that began before the pause count as finished.
const IDLE_INTERVAL: Duration = Duration::from_millis(100);
/// The maximum wait for an [`IDLE_INTERVAL`] without messages. Clients other than Consignor do not pause.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Creates the groups of `specs` that start at the oldest message, each with the topic's backlog.
pub(crate) async fn create_groups(
    config: &Config,
    topology_connection: &ConnectionManager,
    specs: &[SubscriptionSpec],
) -> Result<(), Error> {
    let specs = Vec::from_iter(specs.iter().filter(|spec| needs_backlog(config, spec)));
    let Some(first_spec) = specs.first() else { return Ok(()) };
    let pooled = topology_connection.get_connection().await?;
    let mut declarer = Declarer::new(&pooled.connection, config.queue_settings);
    declarer.declare_topic(&first_spec.address, first_spec.topic.keyed).await?;
    let new_groups = find_new_groups(&mut declarer, &specs).await?;
    if new_groups.len() > 1
        || declarer.has_exchange(&names::format_moving_marker(&first_spec.address)).await?
    {
        Box::pin(move_backlog(config, &specs)).await?;
    }
    // This must precede the binding of any group that starts at the newest message, which would stop the holding
    // queue's growth.
    for spec in new_groups {
        declarer.resolve_group_queue(spec).await?;
    }
    Ok(())
}

/// Finishes a move that a crash has interrupted, or waits for one that is running.
pub(crate) async fn resume_move(
    config: &Config,
    topology_connection: &ConnectionManager,
    spec: &SubscriptionSpec,
) -> Result<(), Error> {
    if !needs_backlog(config, spec) {
        return Ok(());
    }
    let pooled = topology_connection.get_connection().await?;
    if Declarer::new(&pooled.connection, config.queue_settings)
        .has_exchange(&names::format_moving_marker(&spec.address))
        .await?
    {
        Box::pin(move_backlog(config, &[spec])).await
    } else {
        Ok(())
    }
}

fn needs_backlog(config: &Config, spec: &SubscriptionSpec) -> bool {
    config.declares_queue(spec) && spec.start == Start::Oldest
}

async fn find_new_groups<'a>(
    declarer: &mut Declarer<'_>,
    specs: &[&'a SubscriptionSpec],
) -> Result<Vec<&'a SubscriptionSpec>, Error> {
    let mut new_groups = Vec::new();
    for &spec in specs {
        if !declarer.has_queue(&names::format_group_queue(&spec.address, &spec.group)).await? {
            new_groups.push(spec);
        }
    }
    Ok(new_groups)
}

/// Uses a dedicated connection, whose close releases the lock and requeues an unacked batch.
async fn move_backlog(config: &Config, specs: &[&SubscriptionSpec]) -> Result<(), Error> {
    let exchange = &*specs[0].address;
    let connection = config.endpoint.connect(&format!("moving the backlog of {exchange}")).await?;
    let mut declarer = Declarer::new(&connection, config.queue_settings);
    let result = async {
        while !try_lock(&connection, &names::format_backlog_exchange(exchange)).await? {
            sleep(LOCK_POLL_INTERVAL).await;
        }
        let is_resumed = declarer.has_exchange(&names::format_moving_marker(exchange)).await?;
        let specs = if is_resumed { specs.to_vec() } else { find_new_groups(&mut declarer, specs).await? };
        if !is_resumed && (specs.len() < 2 || !has_backlog(&mut declarer, exchange).await?) {
            return Ok(());
        }
        declarer.declare_marker(&names::format_moving_marker(exchange)).await?;
        // The claim prevents other groups from adopting the holding queue during the move.
        if declarer.try_claim(exchange, &names::format_backlog_exchange(exchange)).await? {
            BacklogMover::open(&connection, exchange).await?.run(&mut declarer, &specs, is_resumed).await?;
            declarer.delete_exchange(&names::format_claim_marker(exchange)).await?;
        }
        declarer.delete_exchange(&names::format_moving_marker(exchange)).await
    };
    let result = result.await;
    let _ = timeout(CLOSE_TIMEOUT, connection.close(REPLY_SUCCESS, "done".into())).await;
    result
        .map_err(|error| error.context(format_args!("cannot move the backlog of {exchange:?} to its groups")))
}

/// Whether no group has adopted the holding queue, and it contains or can still receive messages.
async fn has_backlog(declarer: &mut Declarer<'_>, exchange: &str) -> Result<bool, Error> {
    let holding_queue = names::format_holding_queue(exchange);
    Ok(declarer.has_queue(&holding_queue).await?
        && !declarer.has_exchange(&names::format_claim_marker(exchange)).await?
        && !declarer.has_exchange(&names::format_guard_exchange(&holding_queue)).await?
        && (!declarer.has_exchange(&names::format_groups_exchange(exchange)).await?
            || declarer.count_ready(&holding_queue).await? > 0))
}

struct BacklogMover<'a> {
    channel: Channel,
    exchange: &'a str,
    holding_queue: String,
    backlog: String,
    batch_size: usize,
}

impl<'a> BacklogMover<'a> {
    async fn open(connection: &Connection, exchange: &'a str) -> Result<Self, Error> {
        let channel = connection.create_channel().await.map_err(classify_error)?;
        channel.confirm_select(Default::default()).await.map_err(classify_error)?;
        let holding_queue = names::format_holding_queue(exchange);
        let backlog = names::format_backlog_exchange(exchange);
        Ok(Self { channel, exchange, holding_queue, backlog, batch_size: 4 })
    }

    async fn run(
        mut self,
        declarer: &mut Declarer<'_>,
        specs: &[&SubscriptionSpec],
        is_resumed: bool,
    ) -> Result<(), Error> {
        let exchange = self.exchange;
        // Otherwise another app's new group would divert new messages from the holding queue.
        declarer.bind_queue(&self.holding_queue, exchange).await?;
        declarer.declare_exchange(&self.backlog, ExchangeRole::Backlog, None).await?;
        let mut queues = Vec::new();
        for spec in specs {
            let queue = names::format_group_queue(exchange, &spec.group);
            if declarer.has_exchange(&names::format_listed_marker(exchange, &spec.group)).await?
                && !declarer.has_queue(&queue).await?
            {
                spec.warn_messages_lost(None, QUEUE_DELETED);
            }
            let queue = declarer.declare_dedicated_queue(queue).await?;
            declarer.bind_queue(&queue, &self.backlog).await?;
            queues.push(queue);
        }

        // Publishers are paused only once the remainder is small, or has stopped shrinking.
        let mut previous_count = usize::MAX;
        while let count = self.move_ready_messages().await?
            && (MAX_BATCH_MESSAGES..previous_count).contains(&count)
        {
            previous_count = count;
        }
        declarer.delete_exchange(&names::format_sentinel(exchange)).await?;
        self.move_until_idle().await?;
        declarer.bind_exchange(&self.backlog, exchange).await?;
        let holding_queue = self.holding_queue.as_str().into();
        let arguments = FieldTable::default();
        self.channel
            .queue_unbind(holding_queue, exchange.into(), "".into(), arguments)
            .await
            .map_err(classify_error)?;
        while self.move_ready_messages().await? > 0 {}

        for queue in &queues {
            declarer.bind_group_queue(queue, exchange).await?;
        }
        // An interrupted move may have had other groups, which this exchange keeps bound until they start.
        if !is_resumed {
            declarer.delete_exchange(&self.backlog).await?;
        }
        declarer.declare_sentinel(exchange).await?;
        self.channel.close(REPLY_SUCCESS, "done".into()).await.map_err(classify_error)
    }

    async fn move_until_idle(&mut self) -> Result<(), Error> {
        let deadline = Instant::now() + IDLE_TIMEOUT;
        loop {
            sleep(IDLE_INTERVAL).await;
            if self.move_ready_messages().await? == 0 || Instant::now() >= deadline {
                return Ok(());
            }
        }
    }

    /// Moves as many messages as the holding queue has now, and returns their count.
    async fn move_ready_messages(&mut self) -> Result<usize, Error> {
        let queue = query_queue(&self.channel, &self.holding_queue).await.map_err(classify_error)?;
        let count = queue.message_count() as usize;
        let mut moved_count = 0;
        while moved_count < count {
            let received =
                receive_batch(&self.channel, &self.holding_queue, self.batch_size.min(count - moved_count));
            let batch = received.await.map_err(classify_error)?.deliveries;
            let Some(max_size) = batch.iter().map(|delivery| delivery.data.len()).max() else { break };
            let published = timeout(PUBLISH_TIMEOUT, self.publish_batch(&batch)).await;
            published.map_err(|_| {
                create_timeout_error(
                    "send to exchange",
                    &self.backlog,
                    "backlog batch timeout",
                    PUBLISH_TIMEOUT,
                )
                .context("a memory or disk alarm may block publishing")
            })??;
            moved_count += batch.len();
            self.batch_size = compute_batch_size(max_size, self.batch_size, MAX_BATCH_MESSAGES);
        }
        Ok(count)
    }

    /// Publishes `batch`, and acks it once every group's queue has confirmed it.
    async fn publish_batch(&self, batch: &[Delivery]) -> Result<(), Error> {
        let mut confirms = Vec::new();
        for Delivery { routing_key, data, properties, .. } in batch {
            let exchange = self.backlog.as_str().into();
            let properties = remove_user_id(properties);
            let published =
                self.channel.basic_publish(exchange, routing_key.clone(), MANDATORY, data, properties);
            confirms.push(published.await.map_err(classify_error)?);
        }
        for confirm in confirms {
            let confirmation = confirm.await.map_err(classify_error)?;
            if !confirmation.is_ack() || confirmation.take_message().is_some() {
                let message = "a group's queue is full or unavailable; its length limit must be at least the backlog's size";
                return Err(Error::refused(message).retryable(true));
            }
        }
        let last_tag = batch.last().map_or(0, |delivery| delivery.delivery_tag);
        self.channel.basic_ack(last_tag, BasicAckOptions { multiple: true }).await.map_err(classify_error)
    }
}

/// Copies `properties` without `user_id`. The server rejects a `user_id` other than the publisher's own, and lapin
/// cannot unset a property.
fn remove_user_id(properties: &BasicProperties) -> BasicProperties {
    let mut copy = BasicProperties::default();
    macro_rules! copy_properties {
        ($($getter:ident => $setter:ident),*) => {$(
            if let Some(value) = Clone::clone(properties.$getter()) {
                copy = copy.$setter(value);
            }
        )*};
    }
    copy_properties!(
        content_type => with_content_type, content_encoding => with_content_encoding, headers => with_headers,
        delivery_mode => with_delivery_mode, priority => with_priority, correlation_id => with_correlation_id,
        reply_to => with_reply_to, expiration => with_expiration, message_id => with_message_id,
        timestamp => with_timestamp, kind => with_type, app_id => with_app_id
    );
    copy
}
