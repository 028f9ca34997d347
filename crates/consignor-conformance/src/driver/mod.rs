//! Calls an adapter directly, without the runtime, for tests that must control the order of the contract's calls.
//!
//! Test messages are identified by a number. A method whose name starts with `try_`, or that returns a `Result`,
//! reports the adapter's error; the others panic on it.
//!
//! ```
//! use consignor::memory::MemoryBroker;
//! use consignor_conformance::TransportDriver;
//!
//! # #[tokio::main]
//! # async fn main() {
//! let driver = TransportDriver::new(&MemoryBroker::new());
//! let address = driver.declare("orders", false).await;
//! driver.publish(&address, 0..3).await;
//!
//! let consumer = driver.subscribe(&address, "billing").await;
//! let (numbers, positions) = consumer.receive(3).await;
//! assert_eq!(numbers, [0, 1, 2]);
//! consumer.ack(&positions[..1]).await.unwrap();
//! consumer.reset().await;
//! assert_eq!(consumer.receive_and_ack(2).await, [1, 2]);
//! # }
//! ```

mod batch;
mod consumer;
mod transport;

pub use self::batch::{
    ResultIndices, create_batch, create_numbered_batch, create_padded_batch, mark_handler_output,
    parse_number,
};
pub use self::consumer::ConsumerDriver;
pub use self::transport::TransportDriver;

/// The `timeout` argument of every send, commit and ack that a driver makes.
pub const REQUEST_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);
