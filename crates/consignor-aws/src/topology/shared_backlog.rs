//! The topology through which several first groups each get the holding queue's messages.

use std::sync::Arc;

use consignor_transport::{Error, Start, SubscriptionSpec, Topology};

use crate::connection::queue::Queue;
use crate::topology::claim::{BacklogOwner, QueueLabel};
use crate::topology::manager::TopologyManager;
use crate::topology::names::{BACKLOG_ANNOTATION, TopicArn, is_fifo};

impl TopologyManager {
    /// Claims the holding queue for those of `specs` that are new and start at the oldest message. All are on one
    /// topic, and none has a queue that was created elsewhere.
    pub(crate) async fn create_groups(&self, specs: &[&SubscriptionSpec]) -> Result<(), Error> {
        let Some(first) = specs.first().filter(|spec| spec.topology == Topology::Declare) else {
            return Ok(());
        };
        let topic = TopicArn(&first.address);
        if self.existing.contains_key(&*first.topic.name) || self.read_owner(topic).await?.is_some() {
            return Ok(());
        }
        let mut groups = Vec::new();
        for spec in specs.iter().filter(|spec| spec.start == Start::Oldest) {
            if self.find_queue_url(&topic.get_group_queue_name(&spec.group)).await?.is_none() {
                groups.push(spec.group.clone());
            }
        }
        groups.sort_unstable();
        groups.dedup();
        let annotation = match &groups[..] {
            [] => return Ok(()),
            [group] => QueueLabel::encode(&first.topic.name, group),
            groups => BacklogOwner::encode_groups(groups),
        };
        if let BacklogOwner::Groups(groups) =
            BacklogOwner::parse(&self.acquire_claim(&topic.get_owner_claim_name(), &annotation).await?)
        {
            self.attach_groups(first, &groups).await?;
        }
        Ok(())
    }

    /// Subscribes the queues of all `groups`, and only then unsubscribes the holding queue.
    pub(super) async fn attach_groups(
        &self,
        spec: &SubscriptionSpec,
        groups: &[String],
    ) -> Result<(), Error> {
        let topic = TopicArn(&spec.address);
        let attach_group = async |group: &String| {
            if is_fifo(topic.0) {
                self.ensure_queue(topic, &topic.get_backlog_queue_name(group), BACKLOG_ANNOTATION).await?;
            }
            self.attach_queue(
                spec,
                &topic.get_group_queue_name(group),
                &QueueLabel::encode(&spec.topic.name, group),
            )
            .await
        };
        futures_util::future::try_join_all(Vec::from_iter(groups.iter().map(attach_group))).await?;
        self.wait_for_propagation().await;
        self.retire_holding_queue(topic, Some(&BacklogOwner::Groups(groups.to_vec()))).await
    }

    /// `None` if the holding queue, or this group's backlog queue, has been deleted.
    pub(super) async fn open_shared_backlog(
        &self,
        spec: &SubscriptionSpec,
        groups: Vec<String>,
    ) -> Result<Option<SharedBacklog>, Error> {
        let topic = TopicArn(&spec.address);
        let Some(holding_url) = self.find_queue_url(&topic.get_holding_queue_name()).await? else {
            return Ok(None);
        };
        let mut backlog_queue = None;
        if is_fifo(topic.0) {
            let Some(url) = self.find_queue_url(&topic.get_backlog_queue_name(&spec.group)).await? else {
                return Ok(None);
            };
            backlog_queue = Some(self.open_raw_queue(url).into());
        }
        Ok(Some(SharedBacklog { holding_queue: self.open_raw_queue(holding_url), backlog_queue, groups }))
    }

    /// The URL of the queue to which the holding queue's messages are copied for `group`.
    pub(crate) async fn get_backlog_target(
        &self,
        spec: &SubscriptionSpec,
        group: &str,
    ) -> Result<String, Error> {
        let topic = TopicArn(&spec.address);
        let (name, annotation) = if is_fifo(topic.0) {
            (topic.get_backlog_queue_name(group), BACKLOG_ANNOTATION.to_owned())
        } else {
            (topic.get_group_queue_name(group), QueueLabel::encode(&spec.topic.name, group))
        };
        match spec.topology {
            Topology::Declare => self.ensure_queue(topic, &name, &annotation).await,
            Topology::Verify => (self.find_queue_url(&name).await?).ok_or_else(|| {
                Error::topology(format!("the SQS queue {name} of the group {group:?} does not exist"))
            }),
        }
    }
}

pub(crate) struct SharedBacklog {
    pub(crate) holding_queue: Queue,
    /// This group's backlog queue, if the topic is FIFO.
    pub(crate) backlog_queue: Option<Arc<Queue>>,
    pub(crate) groups: Vec<String>,
}

impl SharedBacklog {
    /// Returns the approximate number of messages for this group that are not in its own queue.
    pub(crate) async fn count_messages(&self) -> Result<u64, Error> {
        // Count the source queue before the destination queue, so that a message in transit is not missed.
        let mut message_count = self.holding_queue.count_messages().await?;
        if let Some(queue) = &self.backlog_queue {
            message_count += queue.count_messages().await?;
        }
        Ok(message_count)
    }
}
