//! A shared connection that is opened on first use and replaced after it fails.

use std::sync::Arc;

use tokio::sync::Mutex;

use crate::error::Error;

/// Stores at most one connection. Concurrent callers wait for a single connection attempt, and errors are not cached.
#[derive(Debug)]
pub struct ConnectionCell<Connection>(Mutex<Option<Arc<Connection>>>);

impl<Connection> Default for ConnectionCell<Connection> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<Connection> ConnectionCell<Connection> {
    /// Returns the stored connection if `is_usable` accepts it. Otherwise releases it, and stores the result of
    /// `connect`.
    ///
    /// Cancel safe. The caller applies the timeout to this whole call, so that it also covers the wait for other
    /// callers' attempts.
    pub async fn get_or_connect<Connecting>(
        &self,
        is_usable: impl FnOnce(&Connection) -> bool,
        connect: impl FnOnce() -> Connecting,
    ) -> Result<Arc<Connection>, Error>
    where
        Connecting: Future<Output = Result<Connection, Error>>,
    {
        let mut current = self.0.lock().await;
        current.take_if(|connection| !is_usable(connection));
        if let Some(connection) = &*current {
            return Ok(connection.clone());
        }
        // Boxing keeps the handshake's state out of the future of every request.
        let connection = Box::pin(connect()).await?;
        Ok(current.insert(Arc::new(connection)).clone())
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_connection_is_reused_until_it_is_unusable() {
        let cell = ConnectionCell::default();
        let get_connection = |is_usable, result| {
            let connection = cell.get_or_connect(|_| is_usable, || ready(result)).now_or_never().unwrap();
            connection.ok().map(|connection| *connection)
        };
        assert_eq!(get_connection(true, Ok(1)), Some(1));
        assert_eq!(get_connection(true, Ok(2)), Some(1));
        assert_eq!(get_connection(false, Err(Error::connection("refused"))), None);
        assert_eq!(get_connection(true, Ok(3)), Some(3));
    }

    #[test]
    fn a_second_caller_waits_for_the_first_attempt_and_connects_if_that_is_cancelled() {
        let cell = ConnectionCell::default();
        let mut first = Box::pin(cell.get_or_connect(|_| true, pending));
        let mut second = Box::pin(cell.get_or_connect(|_| true, || ready(Ok(2))));
        assert!(first.as_mut().now_or_never().is_none() && second.as_mut().now_or_never().is_none());
        drop(first);
        assert_eq!(*second.now_or_never().unwrap().unwrap(), 2);
    }
}
