//! Helpers for the adapters' tests of seed lists, authentication and interoperability.

use consignor::prelude::*;
use tokio::net::{TcpListener, TcpSocket};

use crate::context::TestContext;
use crate::fixtures::{Blobs, Order, Recorder, create_orders};
use crate::judge::Judge;

/// Binds two loopback ports: one refuses connections, and one accepts them and never responds. Returns the sockets,
/// which must be kept alive, and their comma-separated `host:port` addresses.
pub async fn bind_unreachable_seeds() -> ((TcpSocket, TcpListener), String) {
    let refusing = TcpSocket::new_v4().expect("failed to create a socket");
    refusing.bind(([127, 0, 0, 1], 0).into()).expect("failed to bind a loopback port");
    let unresponsive = TcpListener::bind("127.0.0.1:0").await.expect("failed to bind a loopback port");
    let seeds = [refusing.local_addr(), unresponsive.local_addr()]
        .map(|address| address.expect("a bound socket has an address").to_string());
    ((refusing, unresponsive), seeds.join(","))
}

/// Asserts that a publish fails with a permanent error that contains `expected`, and that neither the error nor the
/// broker's `Debug` output reveals a password that starts with `hunter`.
pub async fn assert_permanent_error(broker: impl Broker + std::fmt::Debug, expected: &str) {
    let error = broker.publisher().publish_batch::<Order>(&create_orders([0])).await.expect_err(expected);
    assert!(!error.is_retryable() && !error.is_in_doubt(), "{expected}: {error:?}");
    assert!(error.to_string().contains(expected), "{expected}: {error:?}");
    assert!(!format!("{error:?} {broker:?}").contains("hunter"), "{error:?} {broker:?}");
}

/// Exchanges two messages in each direction between Consignor and a Python `script`. The environment variable
/// `interpreter_variable` contains the interpreter's path.
///
/// The script's arguments are `url`, an input address and an output address. It must print the first two input messages
/// as `ID KEY ORIGIN BODY`, where `ORIGIN` is the `origin` header and the body of a tombstone is `None`. It must publish
/// `py-0 k python hello` and `py-1 k python None` to the output.
pub async fn assert_python_interop<J: Judge>(
    context: &TestContext<J>,
    interpreter_variable: &str,
    url: &str,
    script: &str,
) {
    #[subscriber(Blobs)]
    async fn record_fields(
        body: &Option<Vec<u8>>,
        State(recorder): State<Recorder<String>>,
        ctx: &mut Context<'_>,
    ) {
        let message = &ctx.messages()[0];
        let [key, origin, body] = [message.key(), message.headers().get("origin"), body.as_deref()]
            .map(|bytes| String::from_utf8_lossy(bytes.unwrap_or(b"None")));
        recorder.push(format!("{} {key} {origin} {body}", message.id()));
    }

    context.declare_keyed_topic("to-python").await;
    let input_address = context.declare_topic("to-python").await;
    let output_address = context.declare_topic("blobs").await;
    let publisher = context.broker.publisher();
    for (id, body) in [("rs-0", Some(b"hello".to_vec())), ("rs-1", None)] {
        let message = publisher.message_for::<Blobs>(&body).to("to-python").header("origin", "rust");
        message.id(id).key("k").publish().await.expect("publish failed");
    }

    let python =
        std::env::var(interpreter_variable).unwrap_or_else(|_| panic!("{interpreter_variable} is not set"));
    let mut command = tokio::process::Command::new(python);
    // The Python client must not inherit the caller's profiles, proxies or credentials.
    command.env_clear().env("HOME", "/nonexistent").env("AWS_EC2_METADATA_DISABLED", "true");
    let output =
        command.args(["-c", script, url, &input_address, &output_address]).kill_on_drop(true).output().await;
    let output = output.expect("failed to start Python");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(String::from_utf8_lossy(&output.stdout), "rs-0 k rust hello\nrs-1 k rust None\n");

    let recorder = Recorder::default();
    let running = context.start_app(recorder.clone(), |b| b.include(record_fields).build()).await;
    assert_eq!(recorder.wait_for_sorted(2).await, ["py-0 k python hello", "py-1 k python None"]);
    running.shutdown().await.expect("shutdown failed");
}
