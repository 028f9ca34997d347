//! Plain clients of the real brokers. Each deletes old benchmark data, verifies a run, and cleans up.

pub mod kafka;
pub mod nats;
pub mod rabbitmq;
pub mod redis;

use anyhow::{Context, Result};

pub fn get_env_url(variable: &str) -> Result<String> {
    std::env::var(variable).with_context(|| {
        format!("{variable} is not set; run `scripts/brokers up`, then eval `scripts/brokers env`")
    })
}
