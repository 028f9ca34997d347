//! The baseline for the memory broker: only serde, with buffers that stay allocated.

use anyhow::Result;
use serde::Serialize;

use super::records::{Sink, handle_order};
use crate::benchmark_run::BenchmarkRun;
use crate::matrix::Workload;
use crate::meter::METER;
use crate::names::ORDERS;
use crate::verifier::{ResultVerifier, verify_output};

pub async fn run(benchmark: BenchmarkRun) -> Result<()> {
    let mut inputs = Vec::new();
    let mut outputs = Vec::new();
    benchmark
        .publish_orders(async |orders| {
            let mut batch = EncodedBatch::with_capacity(orders.len(), 128 + orders[0].note.len());
            orders.iter().try_for_each(|order| batch.write_record(ORDERS, order))?;
            inputs.push(batch);
            Ok(())
        })
        .await?;
    if benchmark.workload == Workload::Publish {
        return verify_output(benchmark, &mut inputs).await;
    }

    for input in &inputs {
        METER.record_handled(input.records.len());
        let mut output = EncodedBatch::with_capacity(
            input.records.len() * benchmark.workload.get_output_topics().len(),
            32,
        );
        input
            .iter_payloads()
            .try_for_each(|payload| handle_order(benchmark.workload, payload, &mut output))?;
        outputs.push(output);
    }
    METER.stop();
    verify_output(benchmark, &mut outputs).await
}

struct EncodedBatch {
    bytes: Vec<u8>,
    /// Each record's topic, and the end offset of its payload in `bytes`.
    records: Vec<(&'static str, usize)>,
}

impl EncodedBatch {
    fn with_capacity(records: usize, bytes_per_record: usize) -> Self {
        Self { bytes: Vec::with_capacity(records * bytes_per_record), records: Vec::with_capacity(records) }
    }

    fn iter_payloads(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        self.records.iter().map(move |&(_, end)| &self.bytes[std::mem::replace(&mut start, end)..end])
    }
}

impl Sink for EncodedBatch {
    fn write_record(&mut self, topic: &'static str, message: &impl Serialize) -> Result<()> {
        serde_json::to_writer(&mut self.bytes, message)?;
        self.records.push((topic, self.bytes.len()));
        Ok(())
    }
}

impl ResultVerifier for Vec<EncodedBatch> {
    async fn is_fully_acked(&mut self) -> Result<bool> {
        Ok(true)
    }

    async fn count_records(&mut self, topic: &str) -> Result<usize> {
        Ok(self.iter().flat_map(|batch| &batch.records).filter(|record| record.0 == topic).count())
    }
}
