//! Requests on one open connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use consignor_transport::Error;
use futures_util::FutureExt;
use parking_lot::Mutex;
use redis::{Arg, Cmd, Pipeline, RedisResult, ServerError, Value};

use super::connect::Connection;
use super::deadline::Deadline;
use super::deployment::Deployment;
use super::headroom::Headroom;
use crate::config::url::Node;
use crate::error::{classify_error, requires_reconnect};
use crate::wire::scripts::ScriptCall;

/// A connection to a primary. Its errors are in doubt unless they are the server's reply.
pub(crate) struct PooledConnection {
    connection: Connection,
    deployment: Arc<Deployment>,
    /// Set when the connection must not be used for further requests.
    is_broken: AtomicBool,
    pub(crate) headroom: Mutex<Headroom>,
}

impl PooledConnection {
    pub(super) async fn open(deployment: &Arc<Deployment>, node: &Node) -> Result<Self, Error> {
        let (connection, headroom) = deployment.connect_to_primary(node).await?;
        Ok(Self {
            connection,
            deployment: deployment.clone(),
            is_broken: false.into(),
            headroom: headroom.into(),
        })
    }

    pub(crate) fn node(&self) -> &Node {
        &self.connection.node
    }

    /// Detects a connection that the server has closed, without a round trip: only then does a request fail on its
    /// first poll. The client skips a request that is dropped before it is written.
    pub(super) fn is_usable(&self) -> bool {
        let mut client = self.connection.client.clone();
        let ping = redis::cmd("PING");
        !self.is_broken.load(Ordering::Relaxed)
            && !matches!(client.send_packed_command(&ping).now_or_never(), Some(Err(_)))
    }

    pub(super) fn set_reply_limit(&self, byte_count: usize) {
        self.connection.reply_limit.set_remaining_bytes(byte_count);
    }

    pub(crate) async fn run_command(&self, command: &Cmd, deadline: Deadline) -> Result<Value, Error> {
        self.check_reply(self.send_command(command, get_command_name(command), deadline).await?)
    }

    pub(crate) async fn run_script(&self, call: &ScriptCall, deadline: Deadline) -> Result<Value, Error> {
        self.check_reply(self.send_script(call, deadline).await?)
    }

    /// Like [`run_script`](Self::run_script), but returns an error reply as a [`Value::ServerError`].
    pub(crate) async fn send_script(&self, call: &ScriptCall, deadline: Deadline) -> Result<Value, Error> {
        let name = call.script.name.as_bytes();
        match self.send_command(call.as_evalsha(), name, deadline).await? {
            Value::ServerError(error) if error.code() == "NOSCRIPT" => {
                self.send_command(&call.to_eval(), name, deadline).await
            }
            reply => Ok(reply),
        }
    }

    /// Returns one reply per command, error replies included. `operation` names the pipeline in a timeout error.
    pub(crate) async fn send_pipeline(
        &self,
        pipeline: &Pipeline,
        operation: &str,
        deadline: Deadline,
    ) -> Result<Vec<Value>, Error> {
        let mut client = self.connection.client.clone();
        let request = client.send_packed_commands(pipeline, 0, pipeline.len());
        self.wait_for_reply(request, operation.as_bytes(), deadline).await
    }

    async fn send_command(
        &self,
        command: &Cmd,
        operation: &[u8],
        deadline: Deadline,
    ) -> Result<Value, Error> {
        self.wait_for_reply(self.connection.client.clone().send_packed_command(command), operation, deadline)
            .await
    }

    async fn wait_for_reply<T>(
        &self,
        request: impl Future<Output = RedisResult<T>>,
        operation: &[u8],
        deadline: Deadline,
    ) -> Result<T, Error> {
        let node = self.node();
        let error = match deadline.run_with_timeout(request).await {
            Some(Ok(reply)) => return Ok(reply),
            Some(Err(_)) if self.connection.reply_limit.is_exceeded() => {
                self.is_broken.store(true, Ordering::Relaxed);
                return Err(
                    Error::too_large(format!("a reply from {node} exceeds its size limit")).retryable(true)
                );
            }
            Some(Err(error)) => Error::connection(format!("lost the connection to {node}")).caused_by(error),
            None => {
                deadline.create_timeout_error(format_args!("Redis {} on {node}", operation.escape_ascii()))
            }
        };
        self.is_broken.store(true, Ordering::Relaxed);
        self.deployment.invalidate_topology();
        Err(error.in_doubt(true))
    }

    /// Converts an error reply into an `Err`.
    pub(crate) fn check_reply(&self, reply: Value) -> Result<Value, Error> {
        match reply {
            Value::ServerError(error) => Err(self.handle_server_error(&error)),
            reply => Ok(reply),
        }
    }

    /// Classifies `error`, and invalidates the connection or the topology if it shows that they are stale.
    pub(crate) fn handle_server_error(&self, error: &ServerError) -> Error {
        if requires_reconnect(error) {
            self.is_broken.store(true, Ordering::Relaxed);
        }
        let error = classify_error(error);
        if matches!(error, Error::Connection(_)) {
            self.deployment.invalidate_topology();
        }
        error
    }
}

fn get_command_name(command: &Cmd) -> &[u8] {
    match command.args_iter().next() {
        Some(Arg::Simple(name)) => name,
        _ => b"command",
    }
}
