//! The broker handle, and the marker traits for its capabilities.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::spec::Topology;
use crate::traits::Transport;

/// A message broker. It is cheap to clone, clones share connections, and it connects on first use.
pub trait Broker: Clone + Send + Sync + 'static {
    /// The transport and the settings that all brokers have.
    fn core(&self) -> &BrokerCore;

    /// Mutable access to the core, for the setters.
    fn core_mut(&mut self) -> &mut BrokerCore;

    /// Sets whether topics and groups are created, which is the default, or only verified.
    #[must_use]
    fn topology(mut self, topology: Topology) -> Self {
        self.core_mut().detach_runtime().topology = topology;
        self
    }

    /// Maps every topic's name, dead-letter topics included, to its name on this broker.
    #[must_use]
    fn rename(mut self, rename: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        self.core_mut().detach_runtime().rename = Some(Arc::new(rename));
        self
    }

    /// Sets how long a publish, a commit or an ack waits for the broker's response: 20 s by default, and at
    /// most one day.
    #[must_use]
    fn request_timeout(mut self, timeout: Duration) -> Self {
        self.core_mut().detach_runtime().timeout = timeout.min(Duration::from_secs(86_400));
        self
    }
}

/// A broker that can publish several messages atomically.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no transactions",
    note = "bind the `Publish` policy, or publish through an outbox in a database that has them"
)]
pub trait Transactions: Broker {}

/// A broker that can ack a message in the transaction that publishes the handler's output.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot put the ack inside the commit",
    note = "use `.transactional()` instead of `.exactly_once()`, and make the consumers idempotent"
)]
pub trait AckInCommit: Transactions {}

type Rename = Arc<dyn Fn(&str) -> String + Send + Sync>;

/// The part of a [`Broker`] that the runtime uses.
#[derive(Clone)]
pub struct BrokerCore {
    transport: Arc<dyn Transport>,
    topology: Topology,
    rename: Option<Rename>,
    timeout: Duration,
    runtime: Arc<OnceLock<Arc<dyn Any + Send + Sync>>>,
}

impl BrokerCore {
    /// Wraps a transport, with the default settings.
    pub fn new(transport: Arc<dyn Transport>) -> Self {
        Self {
            transport,
            topology: Topology::default(),
            rename: None,
            timeout: Duration::from_secs(20),
            runtime: Arc::default(),
        }
    }

    /// Replaces the transport and keeps the settings, for a broker's own setters.
    pub fn set_transport(&mut self, transport: Arc<dyn Transport>) {
        self.detach_runtime().transport = transport;
    }

    /// The transport.
    pub fn transport(&self) -> &Arc<dyn Transport> {
        &self.transport
    }

    /// See [`Broker::topology`].
    pub fn topology(&self) -> Topology {
        self.topology
    }

    /// See [`Broker::request_timeout`].
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// A topic's name after [`Broker::rename`].
    pub fn resolve_topic_name(&self, name: &str) -> String {
        self.rename.as_ref().map_or_else(|| name.to_owned(), |rename| rename(name))
    }

    /// The runtime's state for this broker, shared by its clones. `create` gets a copy of the core without
    /// that state, which avoids a reference cycle.
    #[doc(hidden)]
    pub fn runtime<T: Send + Sync + 'static>(&self, create: impl Fn(Self) -> T) -> Arc<T> {
        let create = || Arc::new(create(Self { runtime: Arc::default(), ..self.clone() }));
        self.runtime.get_or_init(|| create()).clone().downcast().unwrap_or_else(|_| create())
    }

    /// Stops sharing the clones' runtime state, which was built for the old settings.
    fn detach_runtime(&mut self) -> &mut Self {
        self.runtime = Arc::default();
        self
    }
}

impl fmt::Debug for BrokerCore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BrokerCore")
            .field("broker", &self.transport.capabilities().name)
            .field("topology", &self.topology)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
