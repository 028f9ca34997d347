//! `consignor publish`.

use std::collections::BTreeSet;

use consignor::prelude::*;
use consignor_conformance::{Proxy, wait_until};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::support::{CliContext, CliOutput, send_interrupt};

fn create_lines(numbers: std::ops::Range<u32>) -> String {
    numbers.map(|id| format!("{{\"id\":{id},\"customer\":\"c-{}\"}}\n", id % 1000)).collect()
}

async fn start_proxy(url: &str) -> Proxy {
    Proxy::start(url.rsplit('/').next().unwrap()).await.unwrap()
}

pub(crate) async fn a_file_is_published_unchanged_with_keys_ids_and_headers(
    context: CliContext<impl Broker>,
) {
    let written = [r#"{ "id": 1.50, "to": {"name": "\u00e9"} } "#, r#"{"to":{"name":7},"id":"b"}"#];
    context.write_file("in.jsonl", written.join("\n"));
    let output = context
        .run("publish TOPIC in.jsonl --key /to/name --id id --header from=a=b --json")
        .await
        .assert_exit_code(0);
    let summary =
        json!({ "published": 2, "outstanding": 0, "in_doubt": 0, "leftovers": null, "complete": true });
    assert_eq!(output.parse_json_lines(), [summary]);

    let mut messages = context.read_messages().await;
    messages.sort_by_key(|message| message.id().to_owned());
    let found = messages
        .iter()
        .map(|m| (m.id(), m.key().unwrap(), m.headers().get_str("from"), m.payload().unwrap()));
    let expected = [("1.50", "é", written[0]), ("b", "7", written[1])];
    assert_eq!(
        Vec::from_iter(found),
        expected.map(|(id, key, text)| (id, key.as_bytes(), Some("a=b"), text.as_bytes()))
    );
    assert_eq!(context.list_files(), ["in.jsonl"]);
}

pub(crate) async fn atomic_publishes_all_lines_or_none(context: CliContext<impl Broker>) {
    let invalid_input = create_lines(0..3) + "{\"id\":\n" + &create_lines(3..6);
    context
        .run_with_input("publish TOPIC --atomic", &invalid_input)
        .await
        .assert_exit_code(1)
        .assert_output_contains("line 4: not JSON");
    assert_eq!(context.read_file("stdin.leftovers.jsonl"), invalid_input.as_bytes());

    let output = context.run_with_input("publish TOPIC --atomic", &create_lines(0..6)).await;
    if context.broker.core().transport().capabilities().transactions {
        output.assert_exit_code(0).assert_output_contains("Published 6 of 6");
        // Kafka confirms a commit before it writes the transaction markers that make the records readable.
        wait_until("the transaction is readable", async || !context.read_payloads().await.is_empty()).await;
        assert_eq!(context.read_payloads().await.len(), 6);
        context
            .run_with_input("publish TOPIC --atomic", &"1\n".repeat(100_001))
            .await
            .assert_exit_code(1)
            .assert_output_contains("too large");
        assert_eq!(context.read_payloads().await.len(), 6);
    } else {
        output.assert_exit_code(1).assert_output_contains("no transactions");
        assert_eq!(context.read_payloads().await.len(), 0);
    }
}

pub(crate) async fn line_endings_and_byte_order_marks_do_not_change_the_messages(
    context: CliContext<impl Broker>,
) {
    let variants = [
        "1\n{}\n",
        "1\r\n{}\r\n",
        "\u{feff}1\n\u{feff}{}",
        "\n \t\r\n1\n\n{}\n\n  ",
        "\u{feff}\r\n1\r\n{}\r",
    ];
    for variant in variants {
        context
            .run_with_input("publish TOPIC -", variant)
            .await
            .assert_exit_code(0)
            .assert_output_contains("Published 2 of 2");
    }
    assert_eq!(context.read_payloads().await, ["1", "{}"].repeat(variants.len()));
}

pub(crate) async fn invalid_lines_are_reported_and_saved_without_overwriting_a_file(
    context: CliContext<impl Broker>,
) {
    let oversized = format!("\"{}\"", "x".repeat(40 << 20));
    let invalid_lines: [&[u8]; 5] =
        [b"{\"id\":\"\xff\"}", b"[1]", b"{\"ID\":2}", oversized.as_bytes(), b"{\"id\":\"\x1b[2J\"}"];
    let input = [&b"{\"id\":1}\n\n"[..], &invalid_lines.join(&b'\n'), b"\n{\"id\":9}"].concat();
    context.write_file("in.jsonl", &input);
    let output = context
        .run("publish TOPIC in.jsonl --id id")
        .await
        .assert_exit_code(3)
        .assert_output_contains("Published 2 of 7");
    let output = output
        .assert_output_contains("line 3: byte 8 is not UTF-8")
        .assert_output_contains("line 4: this is a JSON array")
        .assert_output_contains("line 5: there is no field");
    output
        .assert_output_contains("line 6: the line exceeds")
        .assert_output_contains("line 7: not JSON")
        .assert_output_contains("in.leftovers.jsonl");
    let remaining = [&invalid_lines.join(&b'\n')[..], b"\n"].concat();
    assert!(context.read_file("in.leftovers.jsonl") == remaining);
    assert_eq!(context.read_payloads().await, [r#"{"id":1}"#, r#"{"id":9}"#]);

    context
        .run("publish TOPIC in.jsonl --leftovers in.jsonl")
        .await
        .assert_exit_code(1)
        .assert_output_contains("never overwritten");
    let output = context.run("publish TOPIC in.leftovers.jsonl --id id --json").await.assert_exit_code(1);
    assert_eq!(output.parse_json_lines().last().unwrap()["leftovers"], "in.leftovers.2.jsonl");
    assert!(context.read_file("in.jsonl") == input && context.read_file("in.leftovers.jsonl") == remaining);
    assert_eq!(context.list_files(), ["in.jsonl", "in.leftovers.2.jsonl", "in.leftovers.jsonl"]);
}

pub(crate) async fn a_file_of_another_format_publishes_nothing(context: CliContext<impl Broker>) {
    let utf16 = Vec::from_iter("\u{feff}{}\n{}\n".encode_utf16().flat_map(u16::to_le_bytes));
    let files: [(&[u8], &str); 4] = [
        (b"[\n{\"id\":1},\n{\"id\":2}\n]\n", "line 1: this is a JSON array"),
        (b"\n{\n\"ids\": [\n1\n]\n}\n", "line 2: not JSON"),
        (b"id\n1\n2\n", "line 1: not JSON"),
        (&utf16, "save the file as UTF-8"),
    ];
    for (content, expected) in files {
        context.write_file("in.json", content);
        context
            .run("publish TOPIC in.json")
            .await
            .assert_exit_code(1)
            .assert_output_contains(expected)
            .assert_output_contains("Nothing was published");
    }
    context.run("tail TOPIC --no-follow").await.assert_exit_code(1).assert_output_contains("does not exist");
    context
        .run_with_input("publish TOPIC --no-create", "1")
        .await
        .assert_exit_code(1)
        .assert_output_contains("does not exist");
    context.run_with_input("publish TOPIC --arrays", "[1]\n[2]").await.assert_exit_code(0);
    assert_eq!(context.read_payloads().await, ["[1]", "[2]"]);
}

pub(crate) async fn an_oversized_line_blocks_only_its_key(context: CliContext<impl Broker>) {
    let create_line =
        |key: &str, bytes: usize| json!({ "key": key, "note": "n".repeat(bytes) }).to_string() + "\n";
    // The filler puts the last lines in another batch.
    let filler = create_line("b", 100_000).repeat(20);
    context.write_file(
        "in.jsonl",
        [
            create_line("a", 1),
            create_line("a", 2 << 20),
            create_line("a", 2),
            filler,
            create_line("a", 3),
            create_line("b", 4),
        ]
        .concat(),
    );
    let output = context
        .run("publish TOPIC in.jsonl --key key")
        .await
        .assert_exit_code(3)
        .assert_output_contains("Published 22 of 25");
    output
        .assert_output_contains("line 2: a record for topic")
        .assert_output_contains("line 3: not sent, because line 2 has the same key")
        .assert_output_contains("line 24: not sent");
    assert!(
        context.read_file("in.leftovers.jsonl")
            == [create_line("a", 2 << 20), create_line("a", 2), create_line("a", 3)].concat().as_bytes()
    );
}

pub(crate) async fn lines_are_resent_with_the_same_ids_after_a_connection_loss(
    context: CliContext<impl Broker>,
) {
    let proxy = start_proxy(&context.url).await;
    let mut child = context.spawn(&format!("publish TOPIC --broker {}", proxy.rewrite_url(&context.url)));
    let mut input = child.stdin.take().unwrap();
    input.write_all(create_lines(0..1).as_bytes()).await.unwrap();
    wait_until("the first line is stored", async || context.read_messages().await.len() == 1).await;
    proxy.withhold_replies();
    input.write_all(create_lines(1..2).as_bytes()).await.unwrap();
    wait_until("the second line is stored", async || context.read_messages().await.len() == 2).await;
    proxy.close_connections();
    proxy.heal();
    drop(input);
    CliOutput::collect(child)
        .await
        .assert_exit_code(0)
        .assert_output_contains("Retrying")
        .assert_output_contains("Published 2 of 2");
    assert_eq!(context.read_payloads().await.join("\n") + "\n", create_lines(0..2));
}

pub(crate) async fn after_ctrl_c_the_leftovers_are_exactly_the_unpublished_lines(
    context: CliContext<impl Broker>,
) {
    let all = create_lines(0..100_000);
    let proxy = start_proxy(&context.url).await;
    context.write_file("in.jsonl", &all);
    proxy.set_latency(std::time::Duration::from_millis(20));
    let child = context.spawn(&format!(
        "publish TOPIC in.jsonl --key customer --broker {}",
        proxy.rewrite_url(&context.url)
    ));
    let has_stored_line =
        async || context.run("tail TOPIC --no-follow --limit 1").await.stdout.contains("customer");
    wait_until("a line is stored", has_stored_line).await;
    send_interrupt(&child);
    CliOutput::collect(child).await.assert_exit_code(3).assert_output_contains("interrupted");
    context.run("publish TOPIC in.leftovers.jsonl --key customer").await.assert_exit_code(0);

    let mut stored = context.read_payloads().await;
    // The sort is stable, so each key keeps the order in which it was stored.
    let mut written = Vec::from_iter(all.lines());
    let get_key = |line: &str| line.rsplit('-').next().map(str::to_owned);
    stored.sort_by_cached_key(|line| get_key(line));
    written.sort_by_cached_key(|line| get_key(line));
    assert!(stored == written);
}

pub(crate) async fn every_line_has_a_result_when_the_broker_becomes_unavailable(
    context: CliContext<impl Broker>,
) {
    let proxy = start_proxy(&context.url).await;
    let mut child = context.spawn(&format!(
        "publish TOPIC --retry-for 300ms --json --broker {}",
        proxy.rewrite_url(&context.url)
    ));
    let mut input = child.stdin.take().unwrap();
    input.write_all(create_lines(0..10).as_bytes()).await.unwrap();
    wait_until("ten lines are stored", async || context.read_messages().await.len() == 10).await;
    proxy.withhold_replies();
    input.write_all(create_lines(10..20).as_bytes()).await.unwrap();
    wait_until("twenty lines are stored", async || context.read_messages().await.len() == 20).await;
    proxy.refuse_connections();
    proxy.close_connections();
    input.write_all(create_lines(20..30_000).as_bytes()).await.unwrap();
    drop(input);

    let summary = CliOutput::collect(child).await.assert_exit_code(3).parse_json_lines().pop().unwrap();
    assert_eq!([&summary["published"], &summary["in_doubt"], &summary["outstanding"]], [10, 10, 29_990]);
    assert!(context.read_file("stdin.leftovers.jsonl") == create_lines(10..30_000).as_bytes());
    assert_eq!(BTreeSet::from_iter(context.read_payloads().await).len(), 20);
}
