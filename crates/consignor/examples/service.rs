//! A service as it would run on Kubernetes: probes, metrics, an endpoint that publishes, and graceful shutdown.
//!
//! ```text
//! PORT=8080 cargo run --example service --features metrics
//! curl -H 'content-type: application/json' -d '{"id": 1, "customer": "c-7"}' localhost:8080/orders
//! curl localhost:8080/metrics
//! ```
//!
//! It listens on 127.0.0.1 unless `HOST` is set, which a container requires.

use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use consignor::Health;
use consignor::memory::prelude::*;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

#[derive(Serialize, Deserialize, Topic)]
#[topic("orders", key = customer)]
struct Order {
    id: u64,
    customer: String,
}

#[derive(Serialize, Topic)]
#[topic("receipts")]
struct Receipt {
    order: u64,
}

#[subscriber(Order, reply)]
async fn confirm(order: &Order) -> Receipt {
    Receipt { order: order.id }
}

/// Responds only after the broker has confirmed the order.
async fn place_order<B>(publisher: Publisher<B>, order: Order) -> (StatusCode, String) {
    match publisher.publish::<Order>(&order).await {
        Ok(()) => (StatusCode::ACCEPTED, "accepted\n".into()),
        Err(error) if error.is_retryable() => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
        Err(error) => (StatusCode::UNPROCESSABLE_ENTITY, format!("{error}\n")),
    }
}

fn create_probe_response(health: &Health, is_healthy: bool) -> (StatusCode, String) {
    let lines = health
        .subscriptions
        .iter()
        .map(|status| format!("{} in {}: {:?}\n", status.topic, status.group, status.state));
    (if is_healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, lines.collect())
}

async fn serve(broker: impl Broker) -> Result<(), Box<dyn std::error::Error>> {
    let read_env = |name, default: &str| std::env::var(name).unwrap_or_else(|_| default.into());
    let port: u16 = read_env("PORT", "8080").parse().map_err(|_| "PORT must be a number from 0 to 65535")?;
    let listener = tokio::net::TcpListener::bind((read_env("HOST", "127.0.0.1"), port)).await?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let metrics = PrometheusBuilder::new().install_recorder()?;
    let upkeep = metrics.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(std::time::Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });

    let app = Consignor::new(AppInfo::new("shop", "1.0.0"))
        .with_broker(broker.clone(), |b| b.include(confirm).build());
    let running = app.start().await?;
    let publisher = broker.publisher();
    let monitor = running.monitor();
    let create_probe = |is_healthy: fn(&Health) -> bool| {
        let monitor = monitor.clone();
        get(async move || {
            let health = monitor.health();
            create_probe_response(&health, is_healthy(&health))
        })
    };
    let routes = Router::new()
        .route("/orders", post(async move |Json(order)| place_order(publisher, order).await))
        .route("/metrics", get(async move || metrics.render()))
        .route("/healthz", create_probe(|health| health.live))
        .route("/readyz", create_probe(|health| health.ready));

    println!("listening on http://{}", listener.local_addr()?);
    let (stop_serving, stopping) = tokio::sync::oneshot::channel::<()>();
    let server = axum::serve(listener, routes).with_graceful_shutdown(async { drop(stopping.await) });
    let server = tokio::spawn(server.into_future());
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        _ = running.stopped() => {}
    }
    // The HTTP server stops first, so that it accepts no request after the handlers have stopped. A stalled client
    // delays the shutdown by at most two seconds.
    drop(stop_serving);
    let _ = tokio::time::timeout(std::time::Duration::from_secs(2), server).await;
    running.shutdown().await?;
    println!("stopped");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).init();
    serve(MemoryBroker::new()).await
}
