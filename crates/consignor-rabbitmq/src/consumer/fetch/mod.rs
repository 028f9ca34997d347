//! A session's consumer task, which moves deliveries from the server to the prefetch buffer.

mod activation;
mod amqp_consumer;
pub(crate) mod lifecycle;
mod shutdown;
mod task;
