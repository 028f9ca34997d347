//! The public broker handle and its settings.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use aws_config::SdkConfig;
use consignor_transport::support::{BrokerUrl, impl_broker};
use consignor_transport::{BrokerCore, Tls};

use crate::config::endpoint::ConfigSource;
use crate::config::settings::{Config, ExistingResource, MAX_RETENTION};
use crate::transport::AwsTransport;

/// An AWS account in one region. A topic is an SNS topic, which fans out to one SQS queue for each group.
///
/// ```
/// # use std::time::Duration;
/// # use consignor_aws::AwsBroker;
/// # use consignor_transport::Broker;
/// fn app(broker: impl Broker) {}
/// app(AwsBroker::new("http://test:test@127.0.0.1:5000").lease(Duration::from_secs(30)));
/// ```
///
/// SNS has no transactions, so code that needs them does not compile. Publish through an outbox instead.
///
/// ```compile_fail,E0277
/// # use consignor_aws::AwsBroker;
/// # use consignor_transport::Transactions;
/// fn app(broker: impl Transactions) {}
/// app(AwsBroker::new("http://test:test@127.0.0.1:5000"));
/// ```
#[derive(Clone)]
pub struct AwsBroker {
    core: BrokerCore,
    config: Config,
}

impl AwsBroker {
    /// A broker that connects on first use.
    ///
    /// - `aws://` or `aws://REGION` is AWS itself, configured by the SDK's provider chain.
    /// - `http[s]://[KEY:SECRET@]host:port` is an emulator, or another endpoint that serves both SNS and SQS.
    ///   Without `KEY:SECRET`, credentials come from the chain. The region is `AWS_REGION` or
    ///   `AWS_DEFAULT_REGION`, or else `us-east-1`.
    pub fn new(url: impl Into<String>) -> Self {
        Self::from_source(ConfigSource::Url(BrokerUrl::new(url)))
    }

    /// Creates a broker from `config`, whose retry and timeout settings are ignored.
    pub fn from_config(config: &SdkConfig) -> Self {
        Self::from_source(ConfigSource::Config(Box::new(config.clone())))
    }

    fn from_source(config_source: ConfigSource) -> Self {
        Self::with_config(Config {
            config_source,
            tls: None,
            lease: Duration::from_secs(10),
            retention: MAX_RETENTION,
            always_fifo: false,
            existing: HashMap::new(),
            queues: HashMap::new(),
        })
    }

    /// Trusts a private CA for the SNS and SQS endpoint, which must be HTTPS. The SDK has no client certificates.
    #[must_use]
    pub fn tls(self, tls: Tls) -> Self {
        self.reconfigure(|config| config.tls = Some(tls))
    }

    /// Sets `MessageRetentionPeriod` of new queues, which applies to unread messages too. It is clamped to between one
    /// minute and 14 days, the default. Dead-letter queues always get 14 days.
    #[must_use]
    pub fn retention(self, retention: Duration) -> Self {
        self.reconfigure(|config| config.retention = retention.clamp(Duration::from_secs(60), MAX_RETENTION))
    }

    /// Maps a topic, by its name after any `rename`, onto the SNS topic with this ARN, which may be another
    /// account's. Nothing is created for it, whatever the `Topology`, so each group needs [`queue`](Self::queue).
    #[must_use]
    pub fn existing_topic(self, topic: impl Into<String>, arn: impl Into<String>) -> Self {
        self.reconfigure(|config| {
            _ = config.existing.insert(topic.into(), ExistingResource::Topic(arn.into()))
        })
    }

    /// Maps a topic, by its name after any `rename`, onto the SQS queue at this URL, without SNS. Publishing sends
    /// to the queue, and one group reads from it. Nothing is created for it, whatever the `Topology`.
    #[must_use]
    pub fn direct_queue(self, topic: impl Into<String>, url: impl Into<String>) -> Self {
        self.reconfigure(|config| {
            _ = config.existing.insert(topic.into(), ExistingResource::Queue(url.into()))
        })
    }

    /// Sets the visibility timeout, after which SQS redelivers the messages of an unresponsive replica. The default is
    /// 10 s, and `lease` is clamped to whole seconds between 1 s and one hour. A live replica renews it, so it does not
    /// limit a handler's duration.
    #[must_use]
    pub fn lease(self, lease: Duration) -> Self {
        self.reconfigure(|config| config.lease = Duration::from_secs(lease.as_secs().clamp(1, 3600)))
    }

    /// Makes each topic that this broker creates a FIFO topic, whether or not it is known to have a key.
    ///
    /// A topic cannot be converted to FIFO later, so a service that subscribes to a keyed topic by name needs this if
    /// it may start first.
    #[must_use]
    pub fn always_fifo(self) -> Self {
        self.reconfigure(|config| config.always_fifo = true)
    }

    /// Makes `group` consume the existing queue at `url`, which is neither changed nor subscribed to the topic. `topic`
    /// is the name after [`rename`](consignor_transport::Broker::rename).
    #[must_use]
    pub fn queue(self, topic: impl Into<String>, group: impl Into<String>, url: impl Into<String>) -> Self {
        self.reconfigure(|config| _ = config.queues.insert((topic.into(), group.into()), url.into()))
    }
}

impl_broker!(AwsBroker; config: Config, transport: AwsTransport::new);

impl fmt::Debug for AwsBroker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AwsBroker")
            .field("url", &self.config.config_source.redacted())
            .field("lease", &self.config.lease)
            .finish_non_exhaustive()
    }
}
