//! The public handle and its setters.

use std::fmt;
use std::time::Duration;

use consignor_transport::support::{BrokerUrl, impl_broker};
use consignor_transport::{BrokerCore, Tls};

use crate::config::settings::{Config, Credentials};
use crate::config::streams::ExistingStream;
use crate::transport::RedisTransport;

/// A Redis or Valkey deployment: a standalone server, a primary under Sentinel, or a cluster.
///
/// A topic is the stream of the same name, and a group is a consumer group of that stream.
///
/// ```
/// # use std::time::Duration;
/// # use consignor_redis::RedisBroker;
/// let broker = RedisBroker::new("redis://127.0.0.1:6379").lease(Duration::from_secs(30));
/// ```
#[derive(Clone)]
pub struct RedisBroker {
    core: BrokerCore,
    config: Config,
}

impl_broker!(RedisBroker: Transactions, AckInCommit; config: Config, transport: RedisTransport::new);

impl RedisBroker {
    /// Creates a broker that connects to `url` on first use. The scheme `rediss` instead of `redis` enables TLS.
    ///
    /// - Standalone: `redis://[user:password@]host[:port][/database]` or `redis+unix:///path`
    /// - Cluster: `redis://[user:password@]host:port[,host:port]`
    /// - Sentinel: `redis+sentinel://[user:password@]host:port[,host:port]/service[/database]`
    pub fn new(url: impl Into<String>) -> Self {
        Self::with_config(Config {
            url: BrokerUrl::new(url),
            lease: Duration::from_secs(10),
            ..Config::default()
        })
    }

    /// Enables TLS, also for connections to sentinels.
    #[must_use]
    pub fn tls(self, tls: Tls) -> Self {
        self.reconfigure(|config| config.tls = Some(tls))
    }

    /// Sets the credentials, overriding those in the URL. On a server without ACL users, `user` is `default`.
    #[must_use]
    #[doc(alias = "credentials")]
    pub fn login(self, user: impl Into<String>, password: impl Into<String>) -> Self {
        let credentials = Credentials { user: user.into(), password: password.into() };
        self.reconfigure(|config| config.credentials = Some(credentials))
    }

    /// Sets the credentials for sentinels. By default, connections to sentinels do not authenticate.
    #[must_use]
    #[doc(alias = "sentinel_credentials")]
    pub fn sentinel_login(self, user: impl Into<String>, password: impl Into<String>) -> Self {
        let credentials = Credentials { user: user.into(), password: password.into() };
        self.reconfigure(|config| config.sentinel_credentials = Some(credentials))
    }

    /// Maps `topic`, by its name after any `rename`, to a stream that another application owns.
    #[must_use]
    pub fn existing_stream(self, topic: impl Into<String>, stream: ExistingStream) -> Self {
        self.reconfigure(|config| config.stream_mappings.insert(topic.into(), stream))
    }

    /// Sets how long a replica may be unresponsive before other replicas claim its messages: 10 s by default, and
    /// between 100 ms and a day. A live replica renews the lease, so it does not limit the duration of a handler call.
    ///
    /// Give all replicas of a group the same lease.
    #[must_use]
    pub fn lease(self, lease: Duration) -> Self {
        self.reconfigure(|config| {
            config.lease = lease.clamp(Duration::from_millis(100), Duration::from_hours(24))
        })
    }

    /// Sets how long a message stays in its stream after every group has acked it, for groups that start later:
    /// 24 hours by default. [`Duration::ZERO`] trims with each ack.
    ///
    /// It applies only to streams that Consignor created, and a subscriber enforces it. Acked messages are deleted
    /// earlier if they exceed [`retain_acked_bytes`](Self::retain_acked_bytes), or if the server is low on memory.
    /// If the groups of a topic have different settings, a message stays while any of them retains it.
    #[must_use]
    pub fn retain_acked(self, duration: Duration) -> Self {
        self.reconfigure(|config| config.retention.max_age = duration)
    }

    /// Sets the maximum size of the acked messages that each topic retains: 64 MiB by default. The oldest are deleted
    /// first. Unacked messages do not count, and are never deleted.
    #[must_use]
    pub fn retain_acked_bytes(self, byte_count: u64) -> Self {
        self.reconfigure(|config| config.retention.max_bytes = byte_count)
    }

    /// Accepts a server with `maxmemory` and an `allkeys-*` eviction policy, which deletes whole streams when it is
    /// full. By default, connecting to such a server fails.
    #[must_use]
    pub fn allow_eviction(self) -> Self {
        self.reconfigure(|config| config.allow_eviction = true)
    }
}

impl fmt::Debug for RedisBroker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisBroker")
            .field("url", &self.config.url)
            .field("lease", &self.config.lease)
            .field("retention", &self.config.retention)
            .finish_non_exhaustive()
    }
}
