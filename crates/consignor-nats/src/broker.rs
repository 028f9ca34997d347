//! The public broker handle and its setters.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use consignor_transport::support::{BrokerUrl, impl_broker};
use consignor_transport::{BrokerCore, Tls};

use crate::config::Config;
use crate::transport::NatsTransport;

/// A NATS server or cluster with JetStream. A topic is the subject of the same name, and a group is a
/// durable pull consumer.
///
/// ```
/// # use consignor_nats::NatsBroker;
/// let broker = NatsBroker::new("nats://a:4222,b:4222,c:4222").stream("SHOP").replicas(3);
/// ```
#[derive(Clone)]
pub struct NatsBroker {
    core: BrokerCore,
    config: Config,
}

impl_broker!(NatsBroker: Transactions; config: Config, transport: NatsTransport::new);

impl NatsBroker {
    /// Creates a broker for `nats://[user:password@]host[:port][,host[:port]...]`, or for `tls://...` with the system's
    /// root certificates. A user without a password is a token. It connects on first use.
    pub fn new(url: impl Into<String>) -> Self {
        Self::with_config(Config::new(BrokerUrl::new(url)))
    }

    /// Connects with TLS, regardless of the URL's scheme.
    #[must_use]
    pub fn tls(self, tls: Tls) -> Self {
        self.reconfigure(|config| config.tls = Some(tls))
    }

    /// Authenticates with a `.creds` file, or with a file that contains only an NKey seed. The file is read for each
    /// new connection.
    #[must_use]
    pub fn credentials_file(self, path: impl Into<PathBuf>) -> Self {
        self.reconfigure(|config| config.credentials_file = Some(path.into()))
    }

    /// Maps `topic`, by its name after any `rename`, onto `subject` of an externally managed stream. That stream is
    /// never created or modified, regardless of the `Topology`.
    #[must_use]
    pub fn existing_subject(self, topic: impl Into<String>, subject: impl Into<String>) -> Self {
        self.reconfigure(|config| _ = config.existing_subjects.insert(topic.into(), subject.into()))
    }

    /// Maps `group` of `topic` onto an externally managed durable pull `consumer` of the topic's stream, which is never
    /// created or modified. The group receives every message of that consumer, including those of other subjects.
    #[must_use]
    pub fn existing_consumer(
        self,
        topic: impl Into<String>,
        group: impl Into<String>,
        consumer: impl Into<String>,
    ) -> Self {
        self.reconfigure(|config| {
            _ = config.existing_consumers.insert((topic.into(), group.into()), consumer.into())
        })
    }

    /// Sets the name of the default stream, to which a topic's subject is added if no stream captures it. The default
    /// is `CONSIGNOR`.
    #[must_use]
    pub fn stream(self, name: impl Into<String>) -> Self {
        self.reconfigure(|config| config.stream_name = name.into())
    }

    /// Sets the replication factor of the default stream, from 1 (the default) to 5. It applies only when the stream is
    /// created.
    #[doc(alias = "num_replicas", alias = "replication_factor")]
    #[must_use]
    pub fn replicas(self, replicas: usize) -> Self {
        self.reconfigure(|config| config.replica_count = replicas)
    }

    /// Sets the default stream's `max_age`, after which it deletes a message, acked or not. The value is clamped to
    /// between 1 second and 100 years, and applies only when the stream is created. Dead-letter topics then get a
    /// separate stream without this limit. By default an unacked message is kept indefinitely.
    #[doc(alias = "max_age")]
    #[must_use]
    pub fn retention(self, retention: Duration) -> Self {
        let max_age = retention.clamp(Duration::from_secs(1), Duration::from_hours(36_500 * 24));
        self.reconfigure(|config| config.max_age = Some(max_age))
    }

    /// Sets the size at which the default stream rejects further messages. It applies only when the stream is created.
    /// By default the size is unlimited.
    #[must_use]
    pub fn max_bytes(self, bytes: u64) -> Self {
        // The server interprets 0 as "unlimited".
        self.reconfigure(|config| config.max_bytes = Some(bytes.clamp(1, i64::MAX as u64)))
    }

    /// Sets how long a message that every group has acked is retained for groups that start later, measured from its
    /// publish time. The default is 24 hours. `Duration::ZERO` deletes the message within seconds of the last ack.
    ///
    /// It applies only to streams that Consignor created, and running subscribers enforce it. Acked messages are
    /// deleted earlier when storage is nearly full. If `duration` is shorter than the stream's duplicate window, a
    /// server restart ends the deduplication of the deleted messages' ids.
    #[must_use]
    pub fn retain_acked(self, duration: Duration) -> Self {
        self.reconfigure(|config| config.retain_acked.max_age = Some(duration))
    }

    /// Sets the approximate size of the acked messages that each topic retains. The default is 1 GiB. Unlike the
    /// default, an explicit limit also deletes messages inside the stream's duplicate window. See
    /// [`retain_acked`](Self::retain_acked).
    #[must_use]
    pub fn retain_acked_bytes(self, bytes: u64) -> Self {
        self.reconfigure(|config| config.retain_acked.max_bytes = Some(bytes))
    }

    /// Sets the time after which the messages of an unresponsive replica are redelivered to other replicas. The default
    /// is 10 s, and the value is clamped to between 1 second and 1 day. A running replica renews the lease, so it does
    /// not limit a handler's duration.
    ///
    /// The lease is the consumer's `ack_wait`, so all replicas of a group must use the same value.
    #[doc(alias = "ack_wait", alias = "visibility_timeout")]
    #[must_use]
    pub fn lease(self, lease: Duration) -> Self {
        self.reconfigure(|config| {
            config.lease = lease.clamp(Duration::from_secs(1), Duration::from_hours(24))
        })
    }
}

impl fmt::Debug for NatsBroker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NatsBroker")
            .field("url", &self.config.url)
            .field("stream", &self.config.stream_name)
            .field("replicas", &self.config.replica_count)
            .field("lease", &self.config.lease)
            .finish_non_exhaustive()
    }
}
