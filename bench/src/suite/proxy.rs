//! A loopback proxy that adds latency in both directions. It uses threads, because an async timer would lengthen the
//! delay by up to 50%.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::matrix::Broker;

const DELAY: Duration = Duration::from_millis(2);
const READ_BYTES: usize = 256 << 10;
/// The number of reads that one direction buffers before it applies backpressure.
const MAX_QUEUED_READS: usize = 1_024;
const HOST: &str = "127.0.0.1";

/// Starts a proxy that runs until the process exits, and returns `url` with the proxy's port.
pub fn start(broker: Broker, url: &str) -> Result<String> {
    let (prefix, rest) = url.rsplit_once(&format!("{HOST}:")).context("the server is not on 127.0.0.1")?;
    let (port, suffix) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let ports = Ports { server: port.parse()?, proxy: listener.local_addr()?.port() };
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            // On an error the connection is closed, and the client reports the failure.
            proxy_connection(client, ports, broker == Broker::Kafka).ok();
        }
    });
    Ok(format!("{prefix}{HOST}:{}{suffix}", ports.proxy))
}

#[derive(Clone, Copy)]
struct Ports {
    server: u16,
    proxy: u16,
}

impl Ports {
    /// Replaces the server's address with the proxy's, because a Kafka client connects to the advertised address.
    /// That is a host and a 32-bit port near the start of `response`.
    fn rewrite_advertised_port(self, response: &mut [u8]) {
        let [server, proxy] =
            [self.server, self.proxy].map(|port| [HOST.as_bytes(), &u32::from(port).to_be_bytes()].concat());
        for start in 0..response.len().min(2_048) {
            if response[start..].starts_with(&server) {
                response[start..][..proxy.len()].copy_from_slice(&proxy);
            }
        }
    }
}

fn proxy_connection(client: TcpStream, ports: Ports, is_kafka: bool) -> io::Result<()> {
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, ports.server))?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    forward_bytes(client.try_clone()?, server.try_clone()?, None);
    forward_bytes(server, client, is_kafka.then_some(ports));
    Ok(())
}

/// Reads and writes on separate threads, so that the delay adds latency without limiting throughput.
fn forward_bytes(mut source: TcpStream, mut destination: TcpStream, kafka_ports: Option<Ports>) {
    let (sender, reads) = mpsc::sync_channel(MAX_QUEUED_READS);
    thread::spawn(move || {
        let mut buffer = vec![0; READ_BYTES];
        while let Ok(length @ 1..) = source.read(&mut buffer)
            && sender.send((Instant::now() + DELAY, buffer[..length].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        for (due_time, mut bytes) in reads {
            if let Some(ports) = kafka_ports {
                ports.rewrite_advertised_port(&mut bytes);
            }
            thread::sleep(due_time.saturating_duration_since(Instant::now()));
            if destination.write_all(&bytes).is_err() {
                break;
            }
        }
        destination.shutdown(Shutdown::Both).ok();
    });
}
