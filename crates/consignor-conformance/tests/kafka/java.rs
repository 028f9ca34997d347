//! Runs Kafka's Java programs.

use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

pub(crate) fn create_java_command(class: &str) -> Command {
    let jars = std::env::var("CONSIGNOR_KAFKA_CLASSPATH").expect("CONSIGNOR_KAFKA_CLASSPATH names the jars");
    let mut java = Command::new("java");
    java.args(["-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", &jars, class]);
    java.kill_on_drop(true);
    java
}

/// Runs `class` to completion, and returns its standard output. `arguments` is split at spaces.
pub(crate) async fn run_java_tool(class: &str, arguments: &str, input: &str) -> String {
    let mut java = create_java_command(class);
    java.args(arguments.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = java.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let output = child.wait_with_output().await.unwrap();
    assert!(output.status.success(), "{class}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
