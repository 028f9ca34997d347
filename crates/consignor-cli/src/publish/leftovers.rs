//! The leftovers file, which stores the unconfirmed lines. It is written under a temporary name and renamed when it is
//! complete, without overwriting an existing file.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use tempfile::NamedTempFile;

use super::message::Line;

pub(super) struct Leftovers {
    file: BufWriter<NamedTempFile>,
    requested_path: PathBuf,
}

impl Leftovers {
    /// Creates the temporary file, so that an unwritable path fails before anything is published.
    pub(super) fn prepare(explicit_path: Option<&Path>, input: Option<&Path>) -> Result<Self> {
        let requested_path = explicit_path.map_or_else(|| get_default_path(input), Path::to_owned);
        let display_path = requested_path.display();
        ensure!(
            explicit_path.is_none() || requested_path.symlink_metadata().is_err(),
            "{display_path} exists, and is never overwritten; pass a new path to --leftovers"
        );
        let directory =
            requested_path.parent().filter(|directory| !directory.is_empty()).unwrap_or(Path::new("."));
        let file =
            tempfile::Builder::new().prefix(".consignor-").tempfile_in(directory).map_err(|error| {
                anyhow!("cannot write {display_path} ({}); pass a writable path to --leftovers", error.kind())
            })?;
        Ok(Self { file: BufWriter::new(file), requested_path })
    }

    pub(super) fn write_line(&mut self, line: &Line) -> io::Result<()> {
        self.file.write_all(&line.text)?;
        self.file.write_all(if line.is_partial { b"" } else { b"\n" })
    }

    pub(super) fn save(self) -> io::Result<PathBuf> {
        let mut file = self.file.into_inner()?;
        file.as_file().sync_all()?;
        let extension =
            self.requested_path.extension().unwrap_or("jsonl".as_ref()).to_string_lossy().into_owned();
        let mut path = self.requested_path.clone();
        let mut count = 1;
        loop {
            match file.persist_noclobber(&path) {
                Err(conflict) if conflict.error.kind() == ErrorKind::AlreadyExists => file = conflict.file,
                result => return Ok(result.map(|_| path)?),
            }
            count += 1;
            path = self.requested_path.with_extension(format!("{count}.{extension}"));
        }
    }
}

fn get_default_path(input: Option<&Path>) -> PathBuf {
    let stem = input.and_then(Path::file_stem).map_or("stdin".into(), |stem| stem.to_string_lossy());
    // The stem is truncated so that, with the suffix, it fits the length limit of a file name.
    let stem = stem.split(".leftovers").next().unwrap_or_default();
    format!("{}.leftovers.jsonl", &stem[..stem.floor_char_boundary(200)]).into()
}
