use std::path::Path;

use crate::cycles::find_cycles;
use crate::modules::ModuleTree;
use crate::resolver::resolve_imports;

/// Returns the report of each cycle in a crate of `(file, text)` pairs whose root is `lib.rs`.
fn lint_files(files: &[(&str, &str)]) -> Result<Vec<String>, String> {
    let read_file = |path: &Path| {
        files.iter().find(|(file, _)| Path::new(file) == path).map(|(_, text)| text.to_string())
    };
    let tree = ModuleTree::load(Path::new("lib.rs"), &read_file)?;
    Ok(find_cycles(&resolve_imports(&tree)).iter().map(ToString::to_string).collect())
}

/// Lints a crate in which `a.rs` imports from `b.rs`, and `b.rs` contains `text`.
fn count_cycles(text: &str) -> usize {
    let files = [
        ("lib.rs", "mod a; mod b; pub use a::{A, A as Alias, run}; pub mod prelude { pub use crate::a::*; }"),
        ("a.rs", "use crate::b::B; pub struct A; pub fn run() {} define!(Generated);"),
        ("b.rs", &format!("pub struct B; {text}")),
    ];
    lint_files(&files).unwrap().len()
}

#[test]
fn file_cycle_is_reported_once_with_the_location_of_each_edge() {
    let files = [
        ("lib.rs", "mod a; mod b; mod c; pub use a::A;"),
        ("a.rs", "use crate::b::B; pub struct A;"),
        ("b.rs", "pub struct B;\nuse super::c::C;"),
        ("c.rs", "pub struct C;\n\nfn create() { crate::A::new(); }"),
    ];
    let expected = "import cycle between files: crate::a -> crate::b -> crate::c -> crate::a
  a.rs:1: `crate::b::B` is in b.rs
  b.rs:2: `super::c::C` is in c.rs
  c.rs:3: `crate::A::new` is in a.rs
";
    assert_eq!(lint_files(&files).unwrap(), [expected]);
}

#[test]
fn every_form_of_reference_is_an_edge() {
    for text in [
        "use crate::a::A;",
        "use crate::{Alias as _};",
        "use crate::a::*;",
        "use crate::a::Generated;",
        "use crate::prelude::*; fn f(_: A) {}",
        "use crate::a::{self as alias}; fn f() { alias::run() }",
        "pub use crate::a::A; fn f(_: Vec<A>) {}",
        "fn f() { use super::run; }",
        "fn f() { assert!(matches!(x, crate::a::A)); }",
        "mod inline { use super::super::a::A; }",
        "#[cfg(not(test))] use crate::a::A;",
    ] {
        assert_eq!(count_cycles(text), 1, "{text}");
    }
}

#[test]
fn tests_reexports_doc_links_and_other_crates_are_no_edges() {
    for text in [
        "",
        "#[cfg(test)] mod tests { use crate::a::A; }",
        "#[cfg(test)] mod missing_file;",
        "#[cfg(all(test, unix))] fn f(_: crate::A) {}",
        "impl B { #[cfg(test)] fn f(_: crate::A) {} }",
        "pub(crate) use crate::a::A;",
        "/// See [`crate::a::A`].\nstruct C;",
        "use other::a::A;",
        "use crate::prelude::*; use other::A; fn f(_: A) {}",
    ] {
        assert_eq!(count_cycles(text), 0, "{text}");
    }
}

#[test]
fn sibling_cycle_is_reported_without_a_file_cycle() {
    let files = [
        ("lib.rs", "mod a; mod b;"),
        ("a/mod.rs", "mod high; mod low; pub use low::Low;"),
        ("a/high.rs", "use crate::b::B;"),
        ("a/low.rs", "pub struct Low;"),
        ("b.rs", "use crate::a::Low; pub struct B;"),
    ];
    let expected = "import cycle between modules: crate::a -> crate::b -> crate::a
  a/high.rs:1: `crate::b::B` is in b.rs
  b.rs:1: `crate::a::Low` is in a/low.rs
";
    assert_eq!(lint_files(&files).unwrap(), [expected]);
}

#[test]
fn parent_and_child_form_a_cycle_only_if_each_uses_the_other() {
    let count_cycles = |parent| {
        let child = "use super::Parent; pub fn child() {}";
        lint_files(&[("lib.rs", "mod a;"), ("a.rs", parent), ("a/child.rs", child)]).unwrap().len()
    };
    assert_eq!(count_cycles("mod child; pub use child::child; struct Parent;"), 0);
    assert_eq!(count_cycles("mod child; struct Parent; fn f() { child::child() }"), 1);
    assert_eq!(count_cycles("mod child; pub use child::child; struct Parent; fn f() { child() }"), 1);
}

#[test]
fn mutually_recursive_globs_terminate() {
    let files = [
        ("lib.rs", "mod a; #[path = \"other.rs\"] mod b;"),
        ("a.rs", "use crate::b::*; fn f(_: Unknown) {}"),
        ("other.rs", "use crate::a::*;"),
    ];
    assert_eq!(lint_files(&files).unwrap().len(), 1);
}

#[test]
fn missing_and_malformed_files_are_errors() {
    assert_eq!(lint_files(&[("lib.rs", "mod a;")]).unwrap_err(), "cannot read a.rs");
    assert!(lint_files(&[("lib.rs", "\nstruct ;")]).unwrap_err().starts_with("lib.rs:2: "));
}
