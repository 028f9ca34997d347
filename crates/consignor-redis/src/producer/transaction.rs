//! Transactions without acks, and the commit markers that resolve a lost reply.

use std::time::Duration;

use consignor_transport::{Batch, Error};
use parking_lot::Mutex;
use redis::Value;
use redis::cluster_routing::Slot;
use tokio::time::{Instant, sleep};

use super::send::get_first_slot;
use crate::config::streams::StreamMappings;
use crate::config::url::Node;
use crate::connection::deadline::{Deadline, REQUEST_TIMEOUT};
use crate::connection::manager::ConnectionManager;
use crate::connection::pooled::PooledConnection;
use crate::connection::redirect::run_with_redirects;
use crate::topology::eviction::{commit_with_eviction, is_all_handler_output};
use crate::topology::names::InternalKeys;
use crate::wire::script_records::ScriptRecords;
use crate::wire::scripts::{COMMIT, CREATE_MARKER, RESOLVE_COMMIT, to_millis};
use crate::wire::slots::{ANY_SLOT, get_common_slot};

/// A marker's time to live exceeds its commit's timeout by this much, so that the next commit can reuse the marker.
const MARKER_IDLE_TTL: Duration = Duration::from_secs(60);
const RESOLVE_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Commits transactions without acks. A commit with acks is fenced by the ownership of its entries instead.
#[derive(Default)]
pub(crate) struct Committer {
    idle_markers: Mutex<Vec<CommitMarker>>,
}

impl Committer {
    pub(crate) async fn commit_batch(
        &self,
        connections: &ConnectionManager,
        mappings: &StreamMappings,
        batch: &Batch,
        timeout: Duration,
    ) -> Result<(), Error> {
        let deadline = Deadline::from_request_timeout(timeout);
        let commit = |may_exceed_maxmemory| {
            run_with_redirects(connections, timeout, move || {
                self.attempt_commit(connections, mappings, batch, may_exceed_maxmemory, deadline)
            })
        };
        commit_with_eviction(
            connections,
            get_first_slot(batch),
            is_all_handler_output(batch),
            deadline,
            commit,
        )
        .await
    }

    async fn attempt_commit(
        &self,
        connections: &ConnectionManager,
        mappings: &StreamMappings,
        batch: &Batch,
        may_exceed_maxmemory: bool,
        deadline: Deadline,
    ) -> Result<(), Error> {
        let timeout = deadline.get_remaining_time();
        // The reserved time is for resolving a commit that gets no reply.
        let reply_deadline = deadline.reserve_time(REQUEST_TIMEOUT.min(timeout / 2));
        let marker_ttl = timeout + MARKER_IDLE_TTL;
        let records = ScriptRecords::new(batch)?;
        let is_cluster = connections.get_topology(reply_deadline).await?.is_cluster();
        let slot = if is_cluster { get_common_slot(records.streams())? } else { None };
        let connection = connections.get_connection(slot.unwrap_or(ANY_SLOT), reply_deadline).await?;
        let mut idle_marker = self.take_marker(slot, deadline.expires_at);
        loop {
            let is_reused = idle_marker.is_some();
            let marker = match idle_marker.take() {
                Some(marker) => marker,
                None => CommitMarker::create(&connection, slot, marker_ttl, reply_deadline).await?,
            };
            let keys: Vec<_> = [marker.key.as_str()].into_iter().chain(records.streams()).collect();
            let mut call = COMMIT.create_call(&keys);
            call.args().arg(marker.commit_count).arg(marker.commit_count + 1).arg(to_millis(marker_ttl));
            records.write_arguments(mappings, may_exceed_maxmemory, call.args());
            let expires_at = Instant::now() + marker_ttl;

            match connection.send_script(&call, reply_deadline).await {
                // The server has lost the marker, for example in a restart. The next iteration creates a new one.
                Ok(Value::ServerError(error)) if error.code() == "STALEMARKER" && is_reused => {}
                Ok(Value::ServerError(error)) => {
                    self.idle_markers.lock().push(marker);
                    return Err(connection.handle_server_error(&error));
                }
                Ok(_) => {
                    let commit_count = marker.commit_count + 1;
                    self.idle_markers.lock().push(CommitMarker { commit_count, expires_at, ..marker });
                    return Ok(());
                }
                Err(error) => {
                    return marker.resolve_commit(connections, connection.node(), error, deadline).await;
                }
            }
        }
    }

    fn take_marker(&self, slot: Option<Slot>, needed_until: Instant) -> Option<CommitMarker> {
        let mut markers = self.idle_markers.lock();
        markers.retain(|marker| marker.expires_at > needed_until);
        let index = markers.iter().rposition(|marker| marker.slot == slot)?;
        Some(markers.remove(index))
    }
}

/// A key that counts the commits that use it, one at a time.
///
/// A commit applies only if the key has the expected count, and increments it. The count therefore shows whether a
/// commit whose reply was lost has applied, and overwriting it fences a commit that is still in transit. Expiry or
/// eviction of the key fences that commit too, however late it arrives.
struct CommitMarker {
    key: String,
    /// `None` outside a cluster.
    slot: Option<Slot>,
    commit_count: u64,
    expires_at: Instant,
}

impl CommitMarker {
    /// Waits for the reply. If this request were pipelined with a commit, both could arrive late and still apply.
    async fn create(
        connection: &PooledConnection,
        slot: Option<Slot>,
        ttl: Duration,
        deadline: Deadline,
    ) -> Result<Self, Error> {
        let key = InternalKeys::new(slot).generate_marker_key();
        let marker = Self { key, slot, commit_count: 0, expires_at: Instant::now() + ttl };
        let mut call = CREATE_MARKER.create_call(&[&marker.key]);
        call.args().arg(to_millis(ttl));
        connection.run_script(&call, deadline).await.map_err(|error| error.in_doubt(false))?;
        Ok(marker)
    }

    /// Reconnects, and determines whether the commit that was sent to `commit_node` and failed with the in-doubt
    /// `error` has applied. The result stays in doubt if the server does not respond before `deadline`.
    async fn resolve_commit(
        self,
        connections: &ConnectionManager,
        commit_node: &Node,
        error: Error,
        deadline: Deadline,
    ) -> Result<(), Error> {
        let mut call = RESOLVE_COMMIT.create_call(&[&self.key]);
        call.args().arg(self.commit_count).arg(self.commit_count + 1).arg(to_millis(MARKER_IDLE_TTL));
        loop {
            let query = async {
                let connection = connections.get_connection(call.slot, deadline).await?;
                let reply = connection.run_script(&call, deadline.limit_to(REQUEST_TIMEOUT)).await?;
                // A new primary may not have replicated a commit that consumers of the old primary have received.
                let is_conclusive = |is_committed: &bool| *is_committed || connection.node() == commit_node;
                Ok::<_, Error>(parse_commit_status(&reply).filter(is_conclusive))
            };
            match query.await {
                Ok(Some(true)) => return Ok(()),
                Ok(Some(false)) => return Err(error.in_doubt(false).context("the commit was aborted")),
                Err(_) if RESOLVE_RETRY_DELAY < deadline.get_remaining_time() => {
                    sleep(RESOLVE_RETRY_DELAY).await
                }
                Ok(None) | Err(_) => return Err(error.context("the commit may have taken effect")),
            }
        }
    }
}

/// Returns whether the commit has applied, or `None` if that is unknown.
fn parse_commit_status(reply: &Value) -> Option<bool> {
    match reply {
        Value::BulkString(status) if status == b"committed" => Some(true),
        Value::BulkString(status) if status == b"aborted" => Some(false),
        _ => None,
    }
}
