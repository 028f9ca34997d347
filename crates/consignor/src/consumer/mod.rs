//! Consuming one subscription:
//!
//! ```text
//! fetcher -> scheduler -> workers -> commit queue -> committer -> send and ack, or commit
//! ```
//!
//! `state` makes the decisions. `driver` owns the lock around it, the timers, the tasks and all I/O.

mod builder;
mod config;
mod driver;
mod health;
mod shutdown;
mod state;

pub(crate) use self::builder::SubscriptionBuilder;
pub(crate) use self::config::OutputBinding;
pub(crate) use self::driver::{ResolvedSubscription, Status, Subscription, create_worker_factory};
pub use self::health::{SubscriptionHealth, SubscriptionState};
pub(crate) use self::shutdown::ShutdownSignal;
