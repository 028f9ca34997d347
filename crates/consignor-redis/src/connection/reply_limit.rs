//! A limit on the size of a reply. Redis limits a read by count only, and the client buffers a whole reply.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// How many more bytes a connection may receive.
pub(crate) struct ReplyLimit {
    remaining_bytes: AtomicUsize,
    is_exceeded: AtomicBool,
}

impl ReplyLimit {
    /// The value for no limit.
    pub(crate) const UNLIMITED: usize = usize::MAX;

    pub(crate) fn new() -> Self {
        Self { remaining_bytes: Self::UNLIMITED.into(), is_exceeded: false.into() }
    }

    pub(crate) fn set_remaining_bytes(&self, byte_count: usize) {
        self.remaining_bytes.store(byte_count, Ordering::Relaxed);
    }

    /// Whether the limit was exceeded, which closes the connection.
    pub(crate) fn is_exceeded(&self) -> bool {
        self.is_exceeded.load(Ordering::Acquire)
    }

    fn consume_bytes(&self, byte_count: usize) -> io::Result<()> {
        let remaining_bytes = self.remaining_bytes.load(Ordering::Relaxed);
        if remaining_bytes == Self::UNLIMITED {
            return Ok(());
        }
        if byte_count > remaining_bytes || self.is_exceeded() {
            self.is_exceeded.store(true, Ordering::Release);
            return Err(io::Error::new(io::ErrorKind::ConnectionAborted, "the reply exceeds its size limit"));
        }
        // A limit that was set concurrently takes precedence.
        let new_bytes = remaining_bytes - byte_count;
        let _ = self.remaining_bytes.compare_exchange(
            remaining_bytes,
            new_bytes,
            Ordering::Relaxed,
            Ordering::Relaxed,
        );
        Ok(())
    }
}

/// A stream whose reads fail once they exceed the limit.
pub(crate) struct LimitedStream<Stream> {
    pub(crate) stream: Stream,
    pub(crate) limit: Arc<ReplyLimit>,
}

impl<Stream: AsyncRead + Unpin> AsyncRead for LimitedStream<Stream> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let filled_bytes = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        let result = self.limit.consume_bytes(buffer.filled().len() - filled_bytes);
        Poll::Ready(result.inspect_err(|_| buffer.set_filled(filled_bytes)))
    }
}

impl<Stream: AsyncWrite + Unpin> AsyncWrite for LimitedStream<Stream> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
