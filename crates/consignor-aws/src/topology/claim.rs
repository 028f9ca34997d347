//! Claims: write-once values that all processes agree on.
//!
//! `CreateQueue` never changes an existing queue, and fails if the attributes differ. So a claim is an empty queue
//! whose *annotation* is the value. A queue's annotation is the suffix of its policy's `Id`.

use aws_sdk_sqs::types::QueueAttributeName as Attribute;
use consignor_transport::{Error, escape, unescape};
use serde_json::{Value, json};

use crate::topology::manager::{TopologyManager, create_concurrent_creation_error};
use crate::topology::names::TopicArn;

/// The annotation that stores a queue's topic and group, which cannot be recovered from its sanitized name.
pub(crate) struct QueueLabel {
    pub(crate) topic: String,
    pub(crate) group: String,
}

impl QueueLabel {
    pub(super) fn encode(topic: &str, group: &str) -> String {
        [topic, group].map(escape_name).join("/")
    }

    pub(super) fn parse(annotation: &str) -> Option<Self> {
        let (topic, group) = annotation.split_once('/')?;
        Some(Self { topic: unescape_name(topic)?, group: unescape_name(group)? })
    }
}

/// The groups that receive the messages of a topic's holding queue.
pub(super) enum BacklogOwner {
    /// One group, which reads the queue as its own.
    Group(String),
    /// Several groups, which each get a copy.
    Groups(Vec<String>),
    /// No group: the first group did not start at the oldest message.
    Declined,
}

impl BacklogOwner {
    /// The stored value of `Declined`, which is not a valid [`QueueLabel`].
    pub(super) const DECLINED_ANNOTATION: &str = "nobody";
    const GROUPS_PREFIX: &str = "groups:";

    pub(super) fn encode_groups(groups: &[String]) -> String {
        Self::GROUPS_PREFIX.to_owned()
            + &Vec::from_iter(groups.iter().map(|group| escape_name(group))).join(":")
    }

    pub(super) fn parse(annotation: &str) -> Self {
        match annotation.strip_prefix(Self::GROUPS_PREFIX) {
            Some(groups) => Self::Groups(groups.split(':').filter_map(unescape_name).collect()),
            None => QueueLabel::parse(annotation).map_or(Self::Declined, |label| Self::Group(label.group)),
        }
    }
}

fn escape_name(name: &str) -> String {
    escape(name.as_bytes(), |text| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)))
        .into_owned()
}

fn unescape_name(text: &str) -> Option<String> {
    String::from_utf8(unescape(text.as_bytes()).into_owned()).ok()
}

impl TopologyManager {
    pub(super) async fn read_owner(&self, topic: TopicArn<'_>) -> Result<Option<BacklogOwner>, Error> {
        Ok(self.read_claim(&topic.get_owner_claim_name()).await?.as_deref().map(BacklogOwner::parse))
    }

    /// Sets the claim `name` to `proposed_value` unless it has a value, and returns the stored value.
    pub(super) async fn acquire_claim(&self, name: &str, proposed_value: &str) -> Result<String, Error> {
        if let Some(value) = self.read_claim(name).await? {
            return Ok(value);
        }
        let policy = json!({
            "Version": "2012-10-17",
            "Id": format!("{name}/{proposed_value}"),
            "Statement": [{ "Effect": "Deny", "Principal": "*", "Action": "sqs:SendMessage", "Resource": "*" }],
        });
        if self.create_queue(name, vec![(Attribute::Policy, policy.to_string())]).await?.is_some() {
            return Ok(proposed_value.to_owned());
        }
        self.wait_for_propagation().await;
        self.read_claim(name).await?.ok_or_else(|| create_concurrent_creation_error(name))
    }

    pub(super) async fn read_claim(&self, name: &str) -> Result<Option<String>, Error> {
        let Some(url) = self.find_queue_url(name).await? else { return Ok(None) };
        self.read_annotation(&url).await
    }

    pub(super) async fn read_annotation(&self, url: &str) -> Result<Option<String>, Error> {
        let policy = self.get_queue_attribute(url, Attribute::Policy).await?;
        let policy: Value = policy.and_then(|policy| policy.parse().ok()).unwrap_or_default();
        Ok(policy["Id"].as_str().and_then(|id| id.split_once('/')).map(|(_, value)| value.to_owned()))
    }
}
