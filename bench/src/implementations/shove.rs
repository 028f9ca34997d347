//! shove, with a prefetch of 1,000 and, on Kafka, a linger of 1 ms.
//!
//! shove publishes keys only on Kafka, and its consumers ignore them, because its ordered topics are slower.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use shove::inmemory::{InMemoryConfig, InMemoryQueueStatsProvider};
use shove::kafka::KafkaConfig;
use shove::nats::NatsConfig;
use shove::rabbitmq::RabbitMqConfig;
use shove::redis::{RedisConfig, RedisMode};
use shove::{
    Backend, BatchConsumerOptions, BatchMessageHandler, Broker, ConsumerOptions, HasBatchConsumption,
    InMemory, JsonCodec, Kafka, MessageHandler, MessageMetadata, Nats, Outcome, Publisher, QueueTopology,
    RabbitMq, Redis, Topic, TopologyBuilder, define_topic,
};
use tokio_util::sync::CancellationToken;

use crate::benchmark_run::BenchmarkRun;
use crate::implementations::raw;
use crate::matrix::{self, Workload};
use crate::messages::{Order, Receipt};
use crate::meter::METER;
use crate::names::{ORDERS, RECEIPTS, get_group_name};
use crate::servers;
use crate::verifier::{ResultVerifier, run_and_verify};

const PREFETCH: u16 = 1_000;
const REDIS_PAYLOAD_FIELD: &str = "payload";
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

define_topic!(Orders, Order, TopologyBuilder::new(ORDERS).build());
define_topic!(Receipts, Receipt, TopologyBuilder::new(RECEIPTS).build());

struct KeyedOrders;

impl Topic for KeyedOrders {
    type Message = Order;
    type Codec = JsonCodec;

    const SEQUENCE_KEY_FN: Option<fn(&Order) -> String> = Some(|order| order.customer.clone());

    fn topology() -> &'static QueueTopology {
        Orders::topology()
    }
}

pub async fn run(benchmark: BenchmarkRun) -> Result<()> {
    match benchmark.broker {
        matrix::Broker::Memory => {
            let capacity = NonZeroUsize::MIN.saturating_add(benchmark.messages);
            let broker =
                Broker::<InMemory>::new(InMemoryConfig::default().with_default_capacity(capacity)).await?;
            declare_topics(&broker).await?;
            run_and_verify(benchmark, &mut &broker, run_workload(benchmark, &broker)).await
        }
        matrix::Broker::Redis => {
            let config = RedisConfig::new(RedisMode::Standalone { url: servers::redis::get_url()? });
            let broker = Broker::<Redis>::new(config.with_group(get_group_name())).await?;
            if !uses_own_publisher(benchmark) {
                raw::redis::publish(benchmark, REDIS_PAYLOAD_FIELD).await?;
            }
            declare_topics(&broker).await?;
            run_workload(benchmark, &broker).await
        }
        matrix::Broker::Nats => {
            if !uses_own_publisher(benchmark) {
                raw::nats::publish(benchmark).await?;
            }
            run_workload(benchmark, &Broker::<Nats>::new(NatsConfig::new(servers::nats::get_url()?)).await?)
                .await
        }
        matrix::Broker::Rabbitmq => {
            if !uses_own_publisher(benchmark) {
                raw::rabbitmq::publish(benchmark).await?;
            }
            run_workload(
                benchmark,
                &Broker::<RabbitMq>::new(RabbitMqConfig::new(servers::rabbitmq::get_url()?)).await?,
            )
            .await
        }
        matrix::Broker::Kafka => {
            if !uses_own_publisher(benchmark) {
                raw::kafka::publish(benchmark).await?;
            }
            let config = KafkaConfig::new(servers::kafka::get_address()?).with_producer_linger_ms(1);
            let consumer_options = ConsumerOptions::<Kafka>::preset(PREFETCH).with_group_id(get_group_name());
            let batch_options = BatchConsumerOptions::<Kafka>::new().with_group_id(get_group_name());
            run_workload_with_options(
                benchmark,
                &Broker::<Kafka>::new(config).await?,
                consumer_options,
                batch_options,
            )
            .await
        }
    }
}

/// Whether shove publishes the orders. Otherwise the raw client builds the backlog, which is much faster.
fn uses_own_publisher(benchmark: BenchmarkRun) -> bool {
    match (benchmark.broker, benchmark.workload) {
        (matrix::Broker::Memory, _) | (_, Workload::Publish) => true,
        // A Kafka producer's first send is slow, and must happen before the timer starts.
        (matrix::Broker::Kafka, Workload::Reply) => true,
        _ => false,
    }
}

/// Needed only on memory and Redis. On the other brokers, `servers` creates the topics.
async fn declare_topics<B: Backend>(broker: &Broker<B>) -> Result<()> {
    broker.topology().declare::<Orders>().await?;
    Ok(broker.topology().declare::<Receipts>().await?)
}

async fn run_workload<B: HasBatchConsumption>(benchmark: BenchmarkRun, broker: &Broker<B>) -> Result<()> {
    run_workload_with_options(
        benchmark,
        broker,
        ConsumerOptions::preset(PREFETCH),
        BatchConsumerOptions::new(),
    )
    .await
}

async fn run_workload_with_options<B: HasBatchConsumption>(
    benchmark: BenchmarkRun,
    broker: &Broker<B>,
    consumer_options: ConsumerOptions<B>,
    batch_options: BatchConsumerOptions<B>,
) -> Result<()> {
    let publisher: &Publisher<B> = Box::leak(Box::new(broker.publisher().await?));
    if uses_own_publisher(benchmark) {
        let is_keyed = benchmark.variant.is_keyed() && benchmark.broker == matrix::Broker::Kafka;
        benchmark
            .publish_orders(async |orders| {
                if is_keyed {
                    Ok(publisher.publish_batch::<KeyedOrders>(orders).await?)
                } else {
                    Ok(publisher.publish_batch::<Orders>(orders).await?)
                }
            })
            .await?;
    }
    let publishing = benchmark
        .publish_individually(move |_, order| async move { Ok(publisher.publish::<Orders>(order).await?) });
    tokio::try_join!(publishing, consume_orders(benchmark, broker, consumer_options, batch_options)).map(drop)
}

async fn consume_orders<B: HasBatchConsumption>(
    benchmark: BenchmarkRun,
    broker: &Broker<B>,
    consumer_options: ConsumerOptions<B>,
    batch_options: BatchConsumerOptions<B>,
) -> Result<()> {
    let shutdown = create_shutdown_token(benchmark.broker);
    let batch_options = batch_options.with_shutdown(shutdown.clone());
    match benchmark.workload {
        Workload::Publish => {}
        Workload::Consume => {
            let mut supervisor = broker.consumer_supervisor();
            supervisor.register::<Orders, _>(CountingHandler, consumer_options)?;
            let outcome = supervisor.run_until_timeout(shutdown.cancelled_owned(), SHUTDOWN_TIMEOUT).await;
            ensure!(outcome.is_clean(), "the consumer failed: {outcome:?}");
        }
        Workload::Drain => {
            broker
                .batch_consumer()
                .run::<Orders, _>(CountingHandler, (), batch_options.with_max_batch_size(500))
                .await?;
        }
        Workload::Reply => {
            let publisher = broker.publisher().await?;
            broker
                .batch_consumer()
                .run::<Orders, _>(ReplyHandler(publisher), (), batch_options.with_max_batch_size(64))
                .await?;
        }
        _ => bail!("shove has no transactions"),
    }
    Ok(())
}

/// On Kafka, shove commits on a timer and at shutdown, so it is shut down as soon as all orders are handled.
fn create_shutdown_token(broker: matrix::Broker) -> CancellationToken {
    let token = CancellationToken::new();
    let trigger = token.clone();
    tokio::spawn(async move {
        if broker == matrix::Broker::Kafka {
            METER.wait_until_all_handled().await
        } else {
            METER.wait_until_stopped().await
        }
        trigger.cancel();
    });
    token
}

struct CountingHandler;

impl MessageHandler<Orders> for CountingHandler {
    type Context = ();

    async fn handle(&self, _: Order, _: MessageMetadata, _: &()) -> Outcome {
        METER.record_handled(1);
        Outcome::Ack
    }
}

impl BatchMessageHandler<Orders> for CountingHandler {
    type Context = ();

    async fn handle_batch(&self, orders: Vec<(Order, MessageMetadata)>, _: &()) -> Outcome {
        METER.record_handled(orders.len());
        Outcome::Ack
    }
}

/// shove has no replies, so the handler publishes a batch before it acks.
struct ReplyHandler<B: Backend>(Publisher<B>);

impl<B: Backend> BatchMessageHandler<Orders> for ReplyHandler<B> {
    type Context = ();

    async fn handle_batch(&self, orders: Vec<(Order, MessageMetadata)>, _: &()) -> Outcome {
        METER.record_handled(orders.len());
        let receipts: Vec<Receipt> = orders.iter().map(|(order, _)| order.to_receipt()).collect();
        match self.0.publish_batch::<Receipts>(&receipts).await {
            Ok(()) => Outcome::Ack,
            Err(_) => Outcome::Retry,
        }
    }
}

impl ResultVerifier for &Broker<InMemory> {
    async fn is_fully_acked(&mut self) -> Result<bool> {
        let orders = self.queue_stats_provider().get_queue_stats(ORDERS).await?;
        Ok(orders.messages_ready == 0 && orders.messages_in_flight == 0)
    }

    async fn count_records(&mut self, topic: &str) -> Result<usize> {
        Ok(self.queue_stats_provider().get_queue_stats(topic).await?.messages_ready as usize)
    }
}
