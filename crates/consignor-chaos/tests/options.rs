//! Command-line handling. No test here starts a server.
//!
//! Cargo builds a package's executables in `cargo test` only if it has an integration test. `scripts/test` runs that
//! build of `chaos`.

use std::process::{Command, Output};

fn run_chaos(arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_chaos"));
    command.env("CONSIGNOR_CHAOS_BROKERS", "/nonexistent").env("CONSIGNOR_CHAOS_DIR", "/nonexistent");
    command.args(arguments).output().unwrap()
}

#[test]
fn help_lists_the_default_targets() {
    let output = run_chaos(&["--help"]);
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stdout).contains("redis valkey kafka nats rabbitmq aws outbox"));
}

#[test]
fn invalid_arguments_exit_with_status_2() {
    for (arguments, expected) in [
        (&["--verbose"][..], "unknown option --verbose"),
        (&["pulsar"], "unknown broker 'pulsar'"),
        (&["--seed", "x"], "--seed requires a non-negative integer"),
        (&["--faults", "3", "--messages", "99"], "--faults 3 requires --messages 100 or more"),
        (&["aws", "--only", "KillServer"], r#"--only "KillServer" matches no fault of aws"#),
    ] {
        let output = run_chaos(arguments);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{arguments:?}: {stderr}");
        assert!(stderr.contains(expected), "{arguments:?}: {stderr}");
    }
}
