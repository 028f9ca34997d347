//! Consignor's broker for Amazon SNS and SQS.
//!
//! Applications enable the `aws` feature of `consignor`, and use `consignor::aws::prelude`.

mod admin;
mod broker;
mod config;
mod connection;
mod consumer;
mod error;
mod producer;
mod topology;
mod transport;
mod wire;

pub use aws_config::SdkConfig;
pub use broker::AwsBroker;
