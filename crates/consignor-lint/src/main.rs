//! Reports import cycles within each crate: between files, and between sibling modules with subtrees collapsed.
//!
//! Usage: `consignor-lint [DIRECTORY]...` checks every crate in or below the directories (default: the current
//! directory). The exit code is 1 if there is a cycle, and 2 if the sources cannot be read.
//!
//! The analysis is syntactic. It follows `use` items and paths through re-exports to the defining file. It ignores
//! `#[cfg(test)]` items, attributes (and therefore doc links), and the re-exports themselves. It does not detect a
//! dependency that consists only of method calls.

mod cycles;
mod modules;
mod references;
mod resolver;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use crate::modules::ModuleTree;

fn main() -> ExitCode {
    let mut directories: Vec<_> = env::args_os().skip(1).map(PathBuf::from).collect();
    if directories.is_empty() {
        directories.push(".".into());
    }
    match report_cycles(&directories) {
        Ok(0) => ExitCode::SUCCESS,
        Ok(cycle_count) => {
            eprintln!("error: found {cycle_count} import cycles");
            ExitCode::from(1)
        }
        Err(message) => {
            eprintln!("error: {message}");
            ExitCode::from(2)
        }
    }
}

/// Prints the cycles of all crates in or below `directories`, and returns their count.
fn report_cycles(directories: &[PathBuf]) -> Result<usize, String> {
    let mut cycle_count = 0;
    for directory in directories {
        let root_files = find_root_files(directory);
        if root_files.is_empty() {
            return Err(format!("no crate in or below {directory:?}; usage: consignor-lint [DIRECTORY]..."));
        }
        for root_file in &root_files {
            let root_file = root_file.strip_prefix(".").unwrap_or(root_file);
            let tree = ModuleTree::load(root_file, &|file| fs::read_to_string(file).ok())?;
            for cycle in cycles::find_cycles(&resolver::resolve_imports(&tree)) {
                println!("{cycle}");
                cycle_count += 1;
            }
        }
    }
    Ok(cycle_count)
}

/// Returns the root files of the library and binary targets of all packages in or below `directory`.
fn find_root_files(directory: &Path) -> Vec<PathBuf> {
    let mut root_files = Vec::new();
    if directory.join("Cargo.toml").is_file() {
        root_files.extend(["src/lib.rs", "src/main.rs"].map(|file| directory.join(file)));
        let binaries = list_entries(&directory.join("src/bin")).into_iter();
        root_files.extend(binaries.map(|path| if path.is_dir() { path.join("main.rs") } else { path }));
        root_files
            .retain(|file| file.is_file() && file.extension().is_some_and(|extension| extension == "rs"));
    }
    for entry in list_entries(directory) {
        let name = entry.file_name().unwrap_or_default().to_string_lossy();
        let is_excluded = name.starts_with('.') || matches!(&*name, "src" | "target" | "tests");
        if entry.is_dir() && !entry.is_symlink() && !is_excluded {
            root_files.extend(find_root_files(&entry));
        }
    }
    root_files
}

/// Returns the sorted entries of `directory`, or none if it does not exist.
fn list_entries(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
