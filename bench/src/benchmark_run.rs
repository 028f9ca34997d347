//! The parameters of one measurement: an implementation, a workload, a broker and a message count.

use crate::matrix::{Broker, Implementation, Variant, Workload};

#[derive(Clone, Copy, clap::Args)]
pub struct BenchmarkRun {
    #[arg(value_name = "CONTENDER")]
    pub implementation: Implementation,
    pub workload: Workload,
    pub broker: Broker,
    /// The number of orders
    pub messages: usize,
    /// The workload variant. Only `compare` starts the proxy that "delay" needs
    #[arg(long, default_value = "base")]
    pub variant: Variant,
}
