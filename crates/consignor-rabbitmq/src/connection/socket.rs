//! The byte stream between the client and its TCP or TLS connection. It repairs frames and applies backpressure.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use async_rs::traits::Reactor;
use async_rs::util::{DummyIO, RuntimeParts};
use async_rs::{Runtime, Tokio};
use futures_io::{AsyncRead, AsyncWrite};
use futures_util::Stream;
use futures_util::task::AtomicWaker;
use lapin::AsyncTcpStream;
use lapin::protocol::constants::{FRAME_BODY, FRAME_END, FRAME_HEADER, FRAME_HEARTBEAT, FRAME_METHOD};

use crate::wire::frame_repair::{repair_content_header, repair_deliver};

const READ_BUFFER_SIZE: usize = 64 << 10;
/// The frame type, the channel id and the payload size.
const FRAME_PREFIX_SIZE: usize = 7;
/// The client rejects a larger frame.
const MAX_FRAME_SIZE: usize = 16 << 20;
/// The class id and the method id of `basic.deliver`.
const DELIVER_METHOD: [u8; 4] = [0, 60, 0, 60];
/// How many bytes one opening of a [`ReadGate`] admits, rounded up to a whole message.
const GATE_PERMIT_SIZE: usize = 512 << 10;

/// Backpressure for deliveries, which the client would otherwise buffer without limit.
#[derive(Default)]
pub(crate) struct ReadGate {
    has_permit: AtomicBool,
    is_heartbeat_due: AtomicBool,
    reader: AtomicWaker,
}

impl ReadGate {
    /// Grants or withdraws the permit for the next [`GATE_PERMIT_SIZE`] bytes.
    pub(crate) fn set_open(&self, is_open: bool) {
        self.has_permit.store(is_open, Ordering::SeqCst);
        if is_open {
            self.reader.wake();
        }
    }

    /// Prevents the client's heartbeat timeout while the server's heartbeats are queued behind a blocked delivery.
    pub(crate) fn inject_heartbeat(&self) {
        self.is_heartbeat_due.store(true, Ordering::SeqCst);
        self.reader.wake();
    }

    fn take_permit(&self, cx: &Context<'_>) -> bool {
        self.has_permit.swap(false, Ordering::SeqCst) || {
            self.reader.register(cx.waker());
            self.has_permit.swap(false, Ordering::SeqCst)
        }
    }
}

pub(crate) struct FrameSocket<S> {
    stream: S,
    /// `buffer[start..end]` has been read from `stream` and not yet passed on.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// The number of remaining bytes of the current frame that are forwarded unchanged.
    passthrough_size: usize,
    /// Bytes that are forwarded before those in `buffer`.
    replacement: VecDeque<u8>,
    /// A routing key that was removed from a `basic.deliver`. The server writes a delivery's frames contiguously.
    removed_routing_key: Option<Vec<u8>>,
    gate: Option<Arc<ReadGate>>,
    bytes_since_permit: usize,
}

enum FrameState {
    /// The frame is in `passthrough_size` or `replacement`.
    Admitted,
    /// The buffer must first hold this many bytes.
    Incomplete(usize),
    Blocked,
}

impl<S: AsyncRead + Unpin> FrameSocket<S> {
    pub(crate) fn new(stream: S, gate: Option<Arc<ReadGate>>) -> Self {
        Self {
            stream,
            buffer: vec![0; READ_BUFFER_SIZE],
            start: 0,
            end: 0,
            passthrough_size: 0,
            replacement: VecDeque::new(),
            removed_routing_key: None,
            gate,
            bytes_since_permit: 0,
        }
    }

    fn admit_frame(&mut self, cx: &Context<'_>) -> FrameState {
        let input = &self.buffer[self.start..self.end];
        let Some(&[frame_type, channel @ .., s0, s1, s2, s3]) = input.first_chunk::<FRAME_PREFIX_SIZE>()
        else {
            return FrameState::Incomplete(FRAME_PREFIX_SIZE);
        };
        let frame_size =
            (u32::from_be_bytes([s0, s1, s2, s3]) as usize).saturating_add(FRAME_PREFIX_SIZE + 1);
        let repaired = match frame_type {
            FRAME_METHOD | FRAME_HEADER if frame_size <= MAX_FRAME_SIZE => {
                let Some(frame) = input.get(..frame_size) else { return FrameState::Incomplete(frame_size) };
                let payload = &frame[FRAME_PREFIX_SIZE..frame_size - 1];
                if frame_type == FRAME_HEADER {
                    repair_content_header(payload, self.removed_routing_key.take().as_deref())
                } else if payload.starts_with(&DELIVER_METHOD) {
                    if let Some(gate) =
                        self.gate.as_ref().filter(|_| self.bytes_since_permit >= GATE_PERMIT_SIZE)
                    {
                        if gate.take_permit(cx) {
                            self.bytes_since_permit = 0;
                        } else if gate.is_heartbeat_due.swap(false, Ordering::SeqCst) {
                            write_frame(&mut self.replacement, FRAME_HEARTBEAT, [0, 0], &[]);
                            return FrameState::Admitted;
                        } else {
                            return FrameState::Blocked;
                        }
                    }
                    repair_deliver(payload).map(|repaired| {
                        self.removed_routing_key = repaired.routing_key;
                        repaired.payload
                    })
                } else {
                    None
                }
            }
            FRAME_BODY | FRAME_HEARTBEAT => None,
            // The peer does not use AMQP 0-9-1. Forward everything, so that the client reports the error.
            _ => {
                self.passthrough_size = usize::MAX;
                return FrameState::Admitted;
            }
        };
        if frame_type == FRAME_HEADER || frame_type == FRAME_BODY {
            self.bytes_since_permit = self.bytes_since_permit.saturating_add(frame_size);
        }
        match repaired {
            Some(payload) => {
                write_frame(&mut self.replacement, frame_type, channel, &payload);
                self.start += frame_size;
            }
            None => self.passthrough_size = frame_size,
        }
        FrameState::Admitted
    }

    /// Reads once, into a buffer with capacity for `required_size` bytes. Returns 0 at the end of the stream.
    fn poll_fill(&mut self, cx: &mut Context<'_>, required_size: usize) -> Poll<io::Result<usize>> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        if self.buffer.len() < required_size {
            self.buffer.resize(required_size, 0);
        }
        let read_size = ready!(Pin::new(&mut self.stream).poll_read(cx, &mut self.buffer[self.end..]))?;
        self.end += read_size;
        Poll::Ready(Ok(read_size))
    }
}

fn write_frame(output: &mut VecDeque<u8>, frame_type: u8, channel: [u8; 2], payload: &[u8]) {
    output.push_back(frame_type);
    output.extend(channel);
    output.extend((payload.len() as u32).to_be_bytes());
    output.extend(payload);
    output.push_back(FRAME_END);
}

impl<S: AsyncRead + Unpin> AsyncRead for FrameSocket<S> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, output: &mut [u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let mut written = 0;
        while written < output.len() {
            if !this.replacement.is_empty() {
                written += this.replacement.read(&mut output[written..])?;
                continue;
            }
            let size = this.passthrough_size.min(this.end - this.start).min(output.len() - written);
            if size > 0 {
                output[written..][..size].copy_from_slice(&this.buffer[this.start..][..size]);
                this.start += size;
                this.passthrough_size -= size;
                written += size;
                continue;
            }
            match if this.passthrough_size > 0 { FrameState::Incomplete(1) } else { this.admit_frame(cx) } {
                FrameState::Admitted => {}
                _ if written > 0 => break,
                FrameState::Blocked => return Poll::Pending,
                FrameState::Incomplete(required_size) => {
                    if ready!(this.poll_fill(cx, required_size))? == 0 {
                        break;
                    }
                }
            }
        }
        Poll::Ready(Ok(written))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for FrameSocket<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(cx)
    }
}

/// The current tokio runtime, with [`FrameSocket`] as its stream type: the client accepts no other stream than that
/// of its runtime.
pub(crate) fn create_runtime() -> Runtime<RuntimeParts<Tokio, FrameReactor>> {
    Runtime::new(RuntimeParts::new(Tokio::current(), FrameReactor(Tokio::current())))
}

#[derive(Debug, Clone)]
pub(crate) struct FrameReactor(Tokio);

impl Reactor for FrameReactor {
    type TcpStream = FrameSocket<AsyncTcpStream<<Tokio as Reactor>::TcpStream>>;
    type Sleep = <Tokio as Reactor>::Sleep;

    /// The client never calls this, and its bound on `H` is private to `async-rs`, so it cannot be forwarded.
    fn register<H>(&self, _: H) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        Err::<DummyIO, _>(io::ErrorKind::Unsupported.into())
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(
        &self,
        address: SocketAddr,
    ) -> impl Future<Output = io::Result<Self::TcpStream>> + Send + 'static {
        let connecting = self.0.tcp_connect_addr(address);
        async move { Ok(FrameSocket::new(AsyncTcpStream::Plain(connecting.await?), None)) }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    /// Returns one byte per read.
    struct FragmentedStream(VecDeque<u8>);

    impl AsyncRead for FragmentedStream {
        fn poll_read(
            mut self: Pin<&mut Self>,
            _: &mut Context<'_>,
            output: &mut [u8],
        ) -> Poll<io::Result<usize>> {
            Poll::Ready(self.0.read(&mut output[..1]))
        }
    }

    fn encode_delivery(routing_key: u8, body_size: usize) -> VecDeque<u8> {
        let mut frames = VecDeque::new();
        let names = [0, 1, routing_key];
        write_frame(&mut frames, FRAME_METHOD, [0, 1], &[&DELIVER_METHOD[..], &[0; 10], &names].concat());
        write_frame(&mut frames, FRAME_HEADER, [0, 1], &[0; 14]);
        write_frame(&mut frames, FRAME_BODY, [0, 1], &vec![0xff; body_size]);
        frames
    }

    fn read_available(socket: &mut FrameSocket<FragmentedStream>) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut chunk = [0; 5];
        let mut cx = Context::from_waker(Waker::noop());
        while let Poll::Ready(Ok(size @ 1..)) = Pin::new(&mut *socket).poll_read(&mut cx, &mut chunk) {
            bytes.extend(&chunk[..size]);
        }
        bytes
    }

    #[test]
    fn a_repair_across_fragmented_reads_changes_only_its_own_delivery() {
        let valid = Vec::from(encode_delivery(b'k', 3));
        let input = [&valid[..], &Vec::from(encode_delivery(0xfe, 3)), &valid].concat();
        let output = read_available(&mut FrameSocket::new(FragmentedStream(input.into()), None));
        let repaired = output.strip_prefix(&valid[..]).unwrap().strip_suffix(&valid[..]).unwrap();
        let expected_field = b"x-routing-keyx\0\0\0\x01\xfe";
        assert!(repaired.windows(expected_field.len()).any(|window| window == expected_field));
    }

    #[test]
    fn a_closed_gate_blocks_the_next_delivery_and_passes_heartbeats() {
        let delivery = Vec::from(encode_delivery(b'k', GATE_PERMIT_SIZE));
        let gate = Arc::<ReadGate>::default();
        let mut socket = FrameSocket::new(FragmentedStream(delivery.repeat(3).into()), Some(gate.clone()));
        assert_eq!(read_available(&mut socket).len(), delivery.len());
        gate.inject_heartbeat();
        assert_eq!(read_available(&mut socket), [FRAME_HEARTBEAT, 0, 0, 0, 0, 0, 0, FRAME_END]);
        gate.set_open(true);
        assert_eq!(read_available(&mut socket).len(), delivery.len());
    }
}
