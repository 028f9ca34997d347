//! The programs in `tests/ui` must fail to compile, with the expected messages.
//!
//! Each `//~ TEXT` comment expects an error on the line of code above it whose code, message, labels or notes contain
//! `TEXT`. Diagnostics are read as JSON and without module paths, so the compiler's layout does not matter.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cargo_metadata::Message;
use cargo_metadata::diagnostic::{Diagnostic, DiagnosticLevel};
use regex_lite::Regex;

/// A program's name and a line number in it.
type Location = (String, usize);

const CRATE_DIRECTORY: &str = env!("CARGO_MANIFEST_DIR");

fn get_program_name(path: &Path) -> String {
    path.file_stem().unwrap().to_str().unwrap().to_owned()
}

fn read_expectations(programs: &[PathBuf]) -> BTreeMap<Location, Vec<String>> {
    let mut expectations = BTreeMap::<_, Vec<_>>::new();
    for path in programs {
        let source = fs::read_to_string(path).unwrap();
        assert!(source.contains("//~ "), "{path:?} expects no error");
        let mut code_line = 0;
        for (line_number, line) in (1..).zip(source.lines()) {
            match line.trim_start().strip_prefix("//~ ") {
                Some(text) => {
                    expectations.entry((get_program_name(path), code_line)).or_default().push(text.into())
                }
                None => code_line = line_number,
            }
        }
    }
    expectations
}

/// Writes a package with one binary for each program, on the workspace's locked dependencies.
fn write_package(programs: &[PathBuf]) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("compile-errors");
    let mut manifest = format!(
        "[workspace]\n\
         [package]\nname = 'compile-errors'\nedition = '2024'\n\
         [dependencies]\n\
         consignor.path = '{CRATE_DIRECTORY}/../consignor'\n\
         consignor-transport.path = '{CRATE_DIRECTORY}/../consignor-transport'\n\
         serde = {{ version = '1', features = ['derive'] }}\n"
    );
    for path in programs {
        writeln!(manifest, "[[bin]]\nname = '{}'\npath = '{}'", get_program_name(path), path.display())
            .unwrap();
    }
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join("Cargo.toml"), manifest).unwrap();
    fs::copy(format!("{CRATE_DIRECTORY}/../../Cargo.lock"), directory.join("Cargo.lock")).unwrap();
    directory
}

fn collect_text(diagnostic: &Diagnostic, text: &mut String) {
    let code = diagnostic.code.iter().map(|code| &code.code);
    let labels = diagnostic.spans.iter().flat_map(|span| &span.label);
    code.chain([&diagnostic.message]).chain(labels).for_each(|part| writeln!(text, "{part}").unwrap());
    diagnostic.children.iter().for_each(|child| collect_text(child, text));
}

/// The text of the errors at each location, and Cargo's own output.
fn compile_package(directory: &Path) -> (BTreeMap<Location, String>, String) {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "check",
        "--offline",
        "--bins",
        "--keep-going",
        "--message-format=json",
        "--target-dir=target",
    ]);
    let output = cargo.current_dir(directory).output().unwrap();
    let mut errors = BTreeMap::new();
    for message in Message::parse_stream(&output.stdout[..]) {
        if let Message::CompilerMessage(compiled) = message.unwrap()
            && compiled.message.level == DiagnosticLevel::Error
            && let Some(span) = compiled.message.spans.iter().find(|span| span.is_primary)
        {
            collect_text(
                &compiled.message,
                errors.entry((compiled.target.name, span.line_start)).or_default(),
            );
        }
    }
    (errors, String::from_utf8_lossy(&output.stderr).into_owned())
}

#[test]
fn mistakes_are_named_with_their_remedy() {
    let entries = fs::read_dir(format!("{CRATE_DIRECTORY}/tests/ui")).unwrap();
    let programs: Vec<_> = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file()).collect();
    let expectations = read_expectations(&programs);
    let (errors, cargo_output) = compile_package(&write_package(&programs));

    assert_eq!(
        Vec::from_iter(errors.keys()),
        Vec::from_iter(expectations.keys()),
        "{errors:#?}\n{cargo_output}"
    );
    let module_path = Regex::new(r"\b[a-z_]+::").unwrap();
    for (location, expected_texts) in &expectations {
        let actual = module_path.replace_all(&errors[location], "");
        for expected in expected_texts {
            assert!(actual.contains(expected), "the error at {location:?} lacks {expected:?}:\n{actual}");
        }
    }
}
