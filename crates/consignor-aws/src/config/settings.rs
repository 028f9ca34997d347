//! The user's settings.

use std::collections::HashMap;
use std::time::Duration;

use consignor_transport::{SubscriptionSpec, Tls};

use crate::config::endpoint::ConfigSource;

/// Fourteen days, the most that SQS allows.
pub(crate) const MAX_RETENTION: Duration = Duration::from_secs(14 * 86_400);

#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) config_source: ConfigSource,
    pub(crate) tls: Option<Tls>,
    pub(crate) lease: Duration,
    pub(crate) retention: Duration,
    pub(crate) always_fifo: bool,
    /// Externally managed resources, by topic name.
    pub(crate) existing: HashMap<String, ExistingResource>,
    /// The URLs of externally managed queues, by topic and group.
    pub(crate) queues: HashMap<(String, String), String>,
}

impl Config {
    pub(crate) fn get_external_queue(&self, spec: &SubscriptionSpec) -> Option<&str> {
        self.queues.get(&(spec.topic.name.to_string(), spec.group.clone())).map(String::as_str)
    }
}

#[derive(Clone)]
pub(crate) enum ExistingResource {
    /// An SNS topic's ARN.
    Topic(String),
    /// The URL of an SQS queue that is used without an SNS topic.
    Queue(String),
}
