//! Connections that open on first use, and are replaced after they fail.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use consignor_transport::Error;
use consignor_transport::support::ConnectionCell;
use parking_lot::Mutex;
use redis::cluster_routing::Slot;
use redis::{Cmd, Value};

use super::deadline::{Deadline, REQUEST_TIMEOUT};
use super::deployment::Deployment;
use super::pooled::PooledConnection;
use super::reply_limit::ReplyLimit;
use super::server_topology::ServerTopology;
use crate::config::url::Node;
use crate::wire::scripts::ScriptCall;

/// Keeps at most one connection to each node.
pub(crate) struct ConnectionManager {
    pub(crate) deployment: Arc<Deployment>,
    cells: Mutex<HashMap<Node, Arc<ConnectionCell<PooledConnection>>>>,
    max_reply_bytes: AtomicUsize,
}

impl ConnectionManager {
    pub(crate) fn new(deployment: &Arc<Deployment>) -> Self {
        Self {
            deployment: deployment.clone(),
            cells: Mutex::default(),
            max_reply_bytes: ReplyLimit::UNLIMITED.into(),
        }
    }

    /// Makes each later request fail with [`Error::TooLarge`] and close its connection if its replies exceed
    /// `byte_count`. The manager must have a single caller.
    pub(crate) fn set_reply_limit(&self, byte_count: usize) {
        self.max_reply_bytes.store(byte_count, Ordering::Relaxed);
    }

    pub(crate) async fn get_topology(&self, deadline: Deadline) -> Result<Arc<ServerTopology>, Error> {
        self.run_with_connect_timeout(deadline, self.deployment.get_topology()).await
    }

    /// Returns a connection to the primary of `slot` that is not known to be closed. An error guarantees that no
    /// request was sent.
    pub(crate) async fn get_connection(
        &self,
        slot: Slot,
        deadline: Deadline,
    ) -> Result<Arc<PooledConnection>, Error> {
        let get_or_connect = async {
            let topology = self.deployment.get_topology().await?;
            let node = topology.get_primary(slot)?;
            let cell = self.get_cell(&topology, node);
            cell.get_or_connect(PooledConnection::is_usable, || {
                PooledConnection::open(&self.deployment, node)
            })
            .await
        };
        let result = self.run_with_connect_timeout(deadline, get_or_connect).await;
        let connection = result.inspect_err(|_| self.deployment.invalidate_topology())?;
        connection.set_reply_limit(self.max_reply_bytes.load(Ordering::Relaxed));
        Ok(connection)
    }

    fn get_cell(&self, topology: &ServerTopology, node: &Node) -> Arc<ConnectionCell<PooledConnection>> {
        let mut cells = self.cells.lock();
        if let Some(cell) = cells.get(node) {
            return cell.clone();
        }
        cells.retain(|node, _| topology.contains_node(node));
        cells.entry(node.clone()).or_default().clone()
    }

    async fn run_with_connect_timeout<T>(
        &self,
        deadline: Deadline,
        connect: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let deadline = deadline.limit_to(REQUEST_TIMEOUT);
        deadline.run_with_timeout(connect).await.unwrap_or_else(|| {
            Err(deadline.create_timeout_error(format_args!("connecting to {}", self.deployment.url)))
        })
    }

    /// Runs a script that stores no records, so that its errors are never in doubt.
    pub(crate) async fn run_script(&self, call: &ScriptCall, timeout: Duration) -> Result<Value, Error> {
        let deadline = Deadline::after(timeout);
        let connection = self.get_connection(call.slot, deadline).await?;
        connection.run_script(call, deadline).await.map_err(|error| error.in_doubt(false))
    }

    /// Runs a command that stores no records, so that its errors are never in doubt.
    pub(crate) async fn run_command(
        &self,
        slot: Slot,
        command: &Cmd,
        timeout: Duration,
    ) -> Result<Value, Error> {
        let deadline = Deadline::after(timeout);
        let connection = self.get_connection(slot, deadline).await?;
        connection.run_command(command, deadline).await.map_err(|error| error.in_doubt(false))
    }

    /// Closes each connection once no request is using it.
    pub(crate) fn close(&self) {
        self.cells.lock().clear();
    }
}
