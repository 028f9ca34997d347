//! Building an app, and the ways to run it.

use std::sync::Arc;
use std::time::Duration;

use consignor_transport::{Broker, Error};

use super::mount::Mounts;
use super::running::Running;
use super::start::{AppConfig, AppInfo};
use super::task::Stopping;
use crate::handler::Middleware;
use crate::publish::Outgoing;

/// Builds an [`App`]. The [crate's front page](crate) has an example.
#[must_use = "an app does nothing before `run()` or `start()`"]
pub struct Consignor<S = ()> {
    state: Arc<S>,
    config: AppConfig,
}

impl Consignor {
    /// Creates an app without handlers.
    pub fn new(info: AppInfo) -> Self {
        let config = AppConfig {
            info,
            layers: Vec::new(),
            middleware: Vec::new(),
            shutdown_timeout: Duration::from_secs(25),
            subscriptions: Vec::new(),
            tasks: Vec::new(),
        };
        Self { state: Arc::new(()), config }
    }

    /// Sets the [`State`](crate::State) of the handlers that are registered after this call.
    pub fn with_state<S>(self, state: S) -> Consignor<S> {
        Consignor { state: Arc::new(state), config: self.config }
    }
}

impl<S> Consignor<S> {
    /// Registers handlers that consume from `broker`. An app may have several brokers.
    pub fn with_broker<B: Broker>(mut self, broker: B, register: impl FnOnce(&mut Mounts<B, S>)) -> Self {
        let mut mounts = Mounts { broker, state: self.state.clone(), subscriptions: Vec::new() };
        register(&mut mounts);
        self.config.subscriptions.append(&mut mounts.subscriptions);
        self
    }

    /// Runs a function on every reply, and on every plain publish through a slot, after the subscription's transforms
    /// and the layers added before it. It does **not** run on a transaction's messages.
    ///
    /// ```
    /// # use consignor::prelude::*;
    /// let app = Consignor::new(AppInfo::new("depot", "1.0.0")).publish_layer(|record| record.set_header("region", "eu"));
    /// ```
    pub fn publish_layer(mut self, layer: impl Fn(&mut Outgoing<'_>) + Send + Sync + 'static) -> Self {
        self.config.layers.push(Arc::new(move |mut record| layer(&mut record)));
        self
    }

    /// Wraps every handler call of the app. The middleware that is added first is the outermost.
    pub fn middleware(mut self, middleware: impl Middleware) -> Self {
        self.config.middleware.push(Arc::new(middleware));
        self
    }

    /// Runs a task from the app's start to its shutdown. The task should return soon after [`Stopping`] resolves,
    /// and is cancelled at the end of the shutdown timeout. An error or a panic in it ends the app.
    ///
    /// ```
    /// # use consignor::prelude::*;
    /// let app = Consignor::new(AppInfo::new("depot", "1.0.0")).with_task(async |stopping| {
    ///     stopping.await;
    ///     Ok(())
    /// });
    /// ```
    pub fn with_task<F>(mut self, task: impl FnOnce(Stopping) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        self.config.tasks.push(Box::new(|stopping| Box::pin(task(stopping))));
        self
    }

    /// Sets the timeout of a graceful shutdown: 25 s by default. Handler calls that are still running shortly before
    /// it expires are cancelled, and their messages are redelivered.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.config.shutdown_timeout = timeout;
        self
    }
}

/// An app that is ready to run, so that a function can return `impl App`.
#[must_use = "an app does nothing before `run()` or `start()`"]
pub trait App: Sized + Send + 'static {
    #[doc(hidden)]
    fn into_config(self) -> AppConfig;

    /// Declares the topology, joins the groups and starts the handlers. The groups receive every message
    /// that is published after this returns.
    fn start(self) -> impl Future<Output = Result<Running, Error>> + Send {
        self.into_config().start(|_| {})
    }

    /// Runs until `stop` resolves, and shuts down gracefully. If a subscription fails permanently, returns its error.
    fn run_until(self, stop: impl Future + Send) -> impl Future<Output = Result<(), Error>> + Send {
        async {
            let mut stop = std::pin::pin!(async { drop(stop.await) });
            let running = tokio::select! {
                biased;
                running = self.start() => running?,
                () = &mut stop => return Ok(()),
            };
            tokio::select! {
                _ = running.stopped() => {}
                () = stop => {}
            }
            running.shutdown().await
        }
    }

    /// Runs until SIGINT or SIGTERM, and shuts down gracefully.
    fn run(self) -> impl Future<Output = Result<(), Error>> + Send {
        async {
            let signal = listen_for_signals()
                .map_err(|cause| Error::invalid("cannot listen for signals").caused_by(cause))?;
            self.run_until(signal).await
        }
    }
}

impl<S: Send + Sync + 'static> App for Consignor<S> {
    fn into_config(self) -> AppConfig {
        self.config
    }
}

#[cfg(unix)]
fn listen_for_signals() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn listen_for_signals() -> std::io::Result<impl Future<Output = std::io::Result<()>>> {
    Ok(tokio::signal::ctrl_c())
}
