//! Running the CLI in a temporary directory, on a unique topic.

use std::process::Stdio;

use consignor::prelude::*;
use consignor::{MessageInfo, View};
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

pub(crate) struct CliContext<B> {
    pub(crate) url: String,
    /// Adds a unique prefix to every topic name, so that `orders` resolves to `topic`.
    pub(crate) broker: B,
    pub(crate) topic: String,
    pub(crate) directory: TempDir,
}

#[derive(Debug)]
pub(crate) struct CliOutput {
    pub(crate) exit_code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl CliOutput {
    pub(crate) async fn collect(child: Child) -> Self {
        let output = child.wait_with_output().await.unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(
            !stdout.contains('\u{1b}') && !stderr.contains('\u{1b}') && !stderr.contains("panicked"),
            "{stdout:?} {stderr:?}"
        );
        Self {
            exit_code: output.status.code().expect("the CLI should exit without being killed"),
            stdout,
            stderr,
        }
    }

    #[track_caller]
    pub(crate) fn assert_exit_code(self, exit_code: i32) -> Self {
        assert_eq!(self.exit_code, exit_code, "{self:?}");
        self
    }

    #[track_caller]
    pub(crate) fn assert_output_contains(self, expected: &str) -> Self {
        assert!(
            self.stdout.contains(expected) || self.stderr.contains(expected),
            "no {expected:?} in {self:?}"
        );
        self
    }

    pub(crate) fn parse_json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// Creates the CLI's command with an empty environment.
pub(crate) fn create_command(directory: &TempDir) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_consignor"));
    command
        .env_clear()
        .env("AWS_EC2_METADATA_DISABLED", "true")
        .env("HOME", directory.path())
        .current_dir(directory);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

pub(crate) fn send_interrupt(child: &Child) {
    let id = rustix::process::Pid::from_raw(child.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(id, rustix::process::Signal::INT).unwrap();
}

impl<B: Broker> CliContext<B> {
    pub(crate) fn new(server: &str, create_broker: impl Fn(String) -> B) -> Self {
        let variable = format!("CONSIGNOR_{}_URL", server.to_uppercase());
        let url = std::env::var(&variable).expect(&variable);
        let prefix = format!("c{:012x}-", fastrand::u64(..1 << 48));
        let topic = format!("{prefix}orders");
        let broker = create_broker(url.clone()).rename(move |name| format!("{prefix}{name}"));
        Self { url, broker, topic, directory: TempDir::new().unwrap() }
    }

    /// Spawns the CLI with the space-separated arguments in `line`. `TOPIC` is replaced by the topic's name.
    pub(crate) fn spawn(&self, line: &str) -> Child {
        let line = line.replace("TOPIC", &self.topic);
        create_command(&self.directory)
            .env("CONSIGNOR_BROKER", &self.url)
            .args(line.split(' '))
            .spawn()
            .unwrap()
    }

    pub(crate) async fn run(&self, line: &str) -> CliOutput {
        self.run_with_input(line, "").await
    }

    pub(crate) async fn run_with_input(&self, line: &str, input: &str) -> CliOutput {
        let mut child = self.spawn(line);
        child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
        CliOutput::collect(child).await
    }

    pub(crate) fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.directory.path().join(name), content).unwrap();
    }

    pub(crate) fn read_file(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.directory.path().join(name)).unwrap()
    }

    pub(crate) fn list_files(&self) -> Vec<String> {
        let names = std::fs::read_dir(&self.directory).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names = Vec::from_iter(names.map(|name| name.into_string().unwrap()));
        names.sort();
        names
    }

    /// Returns the topic's stored messages, or none if the topic does not exist.
    pub(crate) async fn read_messages(&self) -> Vec<MessageInfo> {
        let mut reader = match self.broker.operator().read("orders", View::Stored).await {
            Err(Error::Topology(_)) => return Vec::new(),
            reader => reader.unwrap(),
        };
        let mut messages = Vec::new();
        while let Some(page) = reader.next().await.unwrap() {
            messages.extend(page);
        }
        reader.close().await.unwrap();
        messages
    }

    pub(crate) async fn read_payloads(&self) -> Vec<String> {
        let messages = self.read_messages().await;
        messages.iter().map(|message| String::from_utf8(message.payload().unwrap().into()).unwrap()).collect()
    }
}
