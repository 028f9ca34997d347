//! The deployment behind a URL, and the discovery of its topology.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use consignor_transport::support::{BrokerUrl, connect_any};
use consignor_transport::{Error, Tls};
use parking_lot::Mutex;
use redis::{FromRedisValue, InfoDict, RedisConnectionInfo};
use tokio::time::{sleep, timeout};

use super::connect::{AbortOnDrop, Connection};
use super::headroom::Headroom;
use super::info::validate_server;
use super::server_topology::{ServerTopology, fetch_slot_map, query_sentinel};
use crate::config::settings::{Config, Credentials};
use crate::config::url::{Node, RedisUrl, URL_SYNTAX};

/// The delay before the next seed is tried concurrently with one that has not responded.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// The timeout for refreshing an invalidated topology. After it, the cached topology is used.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(2);
/// After a failover, the old primary accepts writes for some seconds, and those writes are lost.
const SENTINEL_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// A standalone server, a primary under Sentinel, or a cluster. All connections of one broker share it.
pub(crate) struct Deployment {
    pub(crate) url: BrokerUrl,
    /// `None` if `url` is invalid.
    parsed_url: Option<RedisUrl>,
    tls: Option<Tls>,
    sentinel_settings: RedisConnectionInfo,
    allow_eviction: bool,
    cached_topology: Mutex<Option<Arc<ServerTopology>>>,
    is_topology_stale: AtomicBool,
    /// Locked during discovery. It owns the task that polls a sentinel.
    discovery_lock: tokio::sync::Mutex<Option<AbortOnDrop>>,
}

impl Deployment {
    pub(crate) fn new(config: &Config) -> Self {
        let apply_credentials = |settings: RedisConnectionInfo, credentials: &Option<_>| match credentials {
            Some(Credentials { user, password }) => settings.set_username(user).set_password(password),
            None => settings,
        };
        let parsed_url = RedisUrl::parse(&config.url)
            .map(|url| RedisUrl { settings: apply_credentials(url.settings, &config.credentials), ..url });
        Self {
            url: config.url.clone(),
            tls: config.tls.clone().or_else(|| parsed_url.as_ref()?.is_tls.then(Tls::new)),
            parsed_url,
            sentinel_settings: apply_credentials(
                RedisConnectionInfo::default(),
                &config.sentinel_credentials,
            ),
            allow_eviction: config.allow_eviction,
            cached_topology: Mutex::default(),
            is_topology_stale: false.into(),
            discovery_lock: tokio::sync::Mutex::default(),
        }
    }

    fn get_parsed_url(&self) -> Result<&RedisUrl, Error> {
        let url = self.parsed_url.as_ref();
        url.ok_or_else(|| Error::invalid(format!("`{}` is not a Redis URL; expected {URL_SYNTAX}", self.url)))
    }

    pub(crate) fn get_database(&self) -> Result<i64, Error> {
        Ok(self.get_parsed_url()?.settings.db())
    }

    fn get_cached_topology(&self) -> Option<Arc<ServerTopology>> {
        self.cached_topology.lock().clone()
    }

    /// False until the first discovery has succeeded.
    pub(crate) fn is_cluster(&self) -> bool {
        self.get_cached_topology().is_some_and(|topology| topology.is_cluster())
    }

    /// Whether a stream can move to another server.
    pub(crate) fn has_failover(&self) -> bool {
        self.get_cached_topology().is_some_and(|topology| !matches!(*topology, ServerTopology::Standalone(_)))
    }

    /// Makes the next [`get_topology`](Self::get_topology) refresh the topology, if it can change.
    pub(crate) fn invalidate_topology(&self) {
        self.is_topology_stale.store(self.has_failover(), Ordering::Relaxed);
    }

    /// The first discovery has no timeout of its own.
    pub(crate) async fn get_topology(self: &Arc<Self>) -> Result<Arc<ServerTopology>, Error> {
        let Some(cached) = self.get_cached_topology() else {
            let mut sentinel_poller = self.discovery_lock.lock().await;
            return match self.get_cached_topology() {
                Some(topology) => Ok(topology),
                None => self.discover_topology(&mut sentinel_poller).await,
            };
        };
        if !self.is_topology_stale.load(Ordering::Relaxed) {
            return Ok(cached);
        }
        // Concurrent calls do not wait for the refresh, since their streams may not have moved.
        let Ok(mut sentinel_poller) = self.discovery_lock.try_lock() else { return Ok(cached) };
        self.is_topology_stale.store(false, Ordering::Relaxed);
        let result = timeout(REFRESH_TIMEOUT, self.discover_topology(&mut sentinel_poller)).await;
        Ok(result.ok().and_then(Result::ok).unwrap_or(cached))
    }

    async fn discover_topology(
        self: &Arc<Self>,
        sentinel_poller: &mut Option<AbortOnDrop>,
    ) -> Result<Arc<ServerTopology>, Error> {
        let url = self.get_parsed_url()?;
        let topology = match &url.sentinel_service {
            Some(service) => ServerTopology::Sentinel(self.connect_to_sentinel(service).await?.1),
            None => {
                let seeds = self.list_seeds(url);
                connect_any(
                    Vec::from_iter(seeds.iter().map(|seed| self.query_seed(url, seed))),
                    ATTEMPT_DELAY,
                )
                .await?
            }
        };
        // The task also ends with its Tokio runtime, which a broker may outlive.
        if let Some(service) = &url.sentinel_service
            && sentinel_poller.as_ref().is_none_or(|task| task.0.is_finished())
        {
            let task = tokio::spawn(poll_sentinel(Arc::downgrade(self), service.clone()));
            *sentinel_poller = Some(AbortOnDrop(task.abort_handle()));
        }
        Ok(self.cached_topology.lock().insert(Arc::new(topology)).clone())
    }

    /// Returns the seeds of `url`. In a known cluster they are shuffled with its nodes, since any may be down or stale.
    fn list_seeds(&self, url: &RedisUrl) -> Vec<Node> {
        match self.get_cached_topology().as_deref() {
            Some(ServerTopology::Cluster(slot_map)) => {
                HashSet::<_>::from_iter(slot_map.nodes().iter().chain(&url.seeds))
                    .into_iter()
                    .cloned()
                    .collect()
            }
            _ => url.seeds.clone(),
        }
    }

    async fn query_seed(&self, url: &RedisUrl, seed: &Node) -> Result<ServerTopology, Error> {
        let (connection, info) = self.connect_and_validate(seed).await?;
        let is_cluster = info.get::<bool>("cluster_enabled");
        if is_cluster != Some(false)
            && let Some(slot_map) = fetch_slot_map(&connection, self.tls.is_some()).await?
        {
            return Ok(ServerTopology::Cluster(slot_map));
        }
        if is_cluster == Some(true) {
            return Err(Error::invalid(format!(
                "{seed} is in a cluster, and the user lacks permission to run CLUSTER SHARDS; grant `+cluster|shards`"
            )));
        }
        if info.get::<String>("redis_mode").or_else(|| info.get("server_mode")).as_deref() == Some("sentinel")
        {
            return Err(Error::invalid(format!("{seed} is a sentinel; use redis+sentinel://{seed}/service")));
        }
        // With several standalone seeds, the replicas of an app could each select a different server.
        if url.seeds.len() > 1 || self.has_failover() {
            return Err(Error::invalid(format!(
                "{seed} is not in a cluster, so it must be the URL's only host"
            )));
        }
        Ok(ServerTopology::Standalone(seed.clone()))
    }

    /// Returns a connection to the first sentinel that responds, and the primary that it reports.
    async fn connect_to_sentinel(&self, service: &str) -> Result<(Connection, Node), Error> {
        let connect_and_query = |node| async move {
            let sentinel = Connection::open(node, self.tls.as_ref(), &self.sentinel_settings).await?;
            let primary = query_sentinel(&sentinel, service).await?;
            Ok((sentinel, primary))
        };
        let attempts = Vec::from_iter(self.get_parsed_url()?.seeds.iter().map(connect_and_query));
        let result = connect_any(attempts, ATTEMPT_DELAY).await;
        result.map_err(|error| {
            error.context("cannot query the sentinels, whose credentials `sentinel_login` sets")
        })
    }

    /// Connects to `node`, which must pass validation and be a primary. The caller applies the timeout.
    pub(crate) async fn connect_to_primary(&self, node: &Node) -> Result<(Connection, Headroom), Error> {
        let (connection, info) = self.connect_and_validate(node).await?;
        if self.has_failover() && info.get::<String>("role").as_deref() == Some("slave") {
            return Err(Error::connection(format!("{node} has become a replica")));
        }
        Ok((connection, Headroom::from_info(&info)))
    }

    /// The returned `INFO` fields are empty if an ACL rule denies that command, or the server has it disabled.
    async fn connect_and_validate(&self, node: &Node) -> Result<(Connection, InfoDict), Error> {
        let connection = Connection::open(node, self.tls.as_ref(), &self.get_parsed_url()?.settings).await?;
        let reply = connection.query_if_supported(&redis::cmd("INFO")).await?;
        let info = reply
            .and_then(|reply| InfoDict::from_redis_value(reply).ok())
            .unwrap_or_else(|| InfoDict::new(""));
        validate_server(&info, self.allow_eviction).map_err(|error| error.context(node))?;
        Ok((connection, info))
    }
}

/// Invalidates the topology whenever a sentinel reports a different primary.
async fn poll_sentinel(deployment: Weak<Deployment>, service: String) {
    let mut sentinel: Option<Connection> = None;
    loop {
        sleep(SENTINEL_POLL_INTERVAL).await;
        let Some(deployment) = deployment.upgrade() else { return };
        let query = async {
            let Some(connection) = sentinel.take() else {
                return deployment.connect_to_sentinel(&service).await;
            };
            query_sentinel(&connection, &service).await.map(|primary| (connection, primary))
        };
        if let Ok(Ok((connection, primary))) = timeout(REFRESH_TIMEOUT, query).await {
            sentinel = Some(connection);
            if deployment.get_cached_topology().is_some_and(|topology| !topology.contains_node(&primary)) {
                deployment.invalidate_topology();
            }
        }
    }
}
