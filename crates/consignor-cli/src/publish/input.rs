//! Reading, splitting and validating the input, concurrently with publishing and at most a few megabytes ahead of it.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use bytes::{Bytes, BytesMut};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::json::{LineParser, is_wrong_format};
use super::message::Line;
use crate::interrupt::Interrupts;
use crate::output::print_diagnostic;

const BLOCK_BYTES: usize = 128 << 10;
/// The approximate size of one batch, unless a single line is longer.
const BATCH_BYTES: usize = 512 << 10;
/// No broker accepts a larger message.
const MAX_LINE_BYTES: usize = 16 << 20;
/// After Ctrl-C, reading from a pipe stops once it has been idle for this duration.
const PIPE_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) struct Input {
    pub(super) size: Option<u64>,
    batches: mpsc::Receiver<Vec<Line>>,
    peeked: Option<Vec<Line>>,
    splitter_task: Option<JoinHandle<Result<()>>>,
    /// The error that stopped reading before the end of the input.
    pub(super) error: Option<anyhow::Error>,
}

impl Input {
    pub(super) fn open(path: Option<&Path>, parser: LineParser, interrupts: Interrupts) -> Result<Self> {
        let (source, size): (Box<dyn Read + Send>, _) = match path {
            Some(path) => {
                let file = File::open(path).and_then(|file| Ok((file.metadata()?, file)));
                let (metadata, file) =
                    file.map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
                ensure!(!metadata.is_dir(), "{} is a directory; pass a file", path.display());
                (Box::new(file), metadata.is_file().then_some(metadata.len()))
            }
            None => (Box::new(io::stdin()), None),
        };
        if path.is_none() && io::stdin().is_terminal() {
            print_diagnostic("Enter one JSON value per line, and end the input with Ctrl-D.");
        }
        let (sender, batches) = mpsc::channel(1);
        let splitter = LineSplitter {
            parser,
            buffer: BytesMut::new(),
            searched_bytes: 0,
            line_number: 1,
            is_partial: false,
        };
        let interrupts = size.is_none().then_some(interrupts);
        let splitter_task = tokio::spawn(splitter.run(read_blocks(source), sender, interrupts));
        Ok(Self { size, batches, peeked: None, splitter_task: Some(splitter_task), error: None })
    }

    /// Whether the input is a regular file, and not a pipe or a terminal.
    pub(super) fn is_file(&self) -> bool {
        self.size.is_some()
    }

    /// Returns the first line's error, if that line shows that the input is not in the JSON Lines format.
    pub(super) async fn detect_wrong_format(&mut self) -> Option<String> {
        self.peeked = self.next_batch().await;
        let first = self.peeked.as_ref()?.first()?;
        let error = first.error.as_ref().filter(|_| is_wrong_format(&first.text))?;
        Some(format!("line {}: {error}", first.number))
    }

    pub(super) async fn next_batch(&mut self) -> Option<Vec<Line>> {
        let lines = match self.peeked.take() {
            None => self.batches.recv().await,
            peeked => peeked,
        };
        if let Some(splitter_task) = self.splitter_task.take_if(|_| lines.is_none()) {
            self.error = splitter_task.await.unwrap_or_else(|panic| Err(panic.into())).err();
        }
        lines
    }
}

/// Reads on a thread, since at exit the Tokio runtime would wait for a blocking task that reads an idle pipe.
fn read_blocks(mut source: Box<dyn Read + Send>) -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, blocks) = mpsc::channel(8);
    std::thread::spawn(move || {
        let mut block = vec![0; BLOCK_BYTES];
        loop {
            let read = match source.read(&mut block) {
                Ok(0) => return,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                read => read.map(|count| block[..count].to_vec()),
            };
            if sender.blocking_send(read).is_err() {
                return;
            }
        }
    });
    blocks
}

struct LineSplitter {
    parser: LineParser,
    /// The bytes that have not been split into lines yet.
    buffer: BytesMut,
    /// The length of the prefix of `buffer` that is known to contain no newline.
    searched_bytes: usize,
    line_number: u64,
    /// Whether a fragment of the current line has already been emitted.
    is_partial: bool,
}

impl LineSplitter {
    /// `interrupts` is `None` for a regular file, which is always read to its end.
    async fn run(
        mut self,
        mut blocks: mpsc::Receiver<io::Result<Vec<u8>>>,
        batches: mpsc::Sender<Vec<Line>>,
        interrupts: Option<Interrupts>,
    ) -> Result<()> {
        let result = loop {
            let mut block = tokio::select! {
                biased;
                () = wait_for_cancellation(interrupts.as_ref()) => break Err(io::Error::other("interrupted")),
                block = blocks.recv() => block,
            };
            let is_at_end = block.is_none();
            while let Some(Ok(bytes)) = &block {
                self.buffer.extend_from_slice(bytes);
                block = (self.buffer.len() < self.searched_bytes + BATCH_BYTES)
                    .then(|| blocks.try_recv().ok())
                    .flatten();
            }
            let lines = self.split_lines(is_at_end);
            if !lines.is_empty() {
                batches.send(lines).await?;
            }
            match block {
                Some(Err(error)) => break Err(error),
                _ if is_at_end => break Ok(()),
                _ => {}
            }
        };
        let Err(error) = result else { return Ok(()) };
        let number = self.line_number;
        let mut lines = self.split_lines(true);
        lines
            .iter_mut()
            .for_each(|line| line.error = Some("the input ended prematurely in this line".into()));
        batches.send(lines).await?;
        bail!("the input was not read past the start of line {number}: {error}")
    }

    fn split_lines(&mut self, is_at_end: bool) -> Vec<Line> {
        let last_terminator = memchr::memrchr(b'\n', &self.buffer[self.searched_bytes..])
            .map(|offset| self.searched_bytes + offset + 1);
        let complete_lines = self.buffer.split_to(last_terminator.unwrap_or(0)).freeze();
        let mut lines = Vec::new();
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &complete_lines) {
            lines.extend(self.parse_line(complete_lines.slice(start..end), false));
            start = end + 1;
        }
        if is_at_end || self.buffer.len() > MAX_LINE_BYTES {
            let text = self.buffer.split().freeze();
            lines.extend(self.parse_line(text, !is_at_end));
        }
        self.searched_bytes = self.buffer.len();
        lines
    }

    fn parse_line(&mut self, text: Bytes, is_partial: bool) -> Option<Line> {
        let is_too_long = std::mem::replace(&mut self.is_partial, is_partial) || is_partial;
        let mut line = Line { number: self.line_number, text, is_partial, ..Line::default() };
        self.line_number += u64::from(!is_partial);
        if is_too_long {
            line.error = Some(format!("the line exceeds {MAX_LINE_BYTES} bytes; write one message per line"));
            return Some(line);
        }
        // Concatenated files can have a byte order mark at the start of any line.
        if line.text.starts_with(BYTE_ORDER_MARK) {
            line.text = line.text.slice(BYTE_ORDER_MARK.len()..);
        }
        while line.text.ends_with(b"\r") {
            line.text.truncate(line.text.len() - 1);
        }
        if line.text.trim_ascii().is_empty() {
            return None;
        }
        line.error = self.parser.parse_fields(&mut line).err();
        Some(line)
    }
}

async fn wait_for_cancellation(interrupts: Option<&Interrupts>) {
    let Some(interrupts) = interrupts else { return std::future::pending().await };
    interrupts.wait_for_interrupt().await;
    let _ = tokio::time::timeout(PIPE_IDLE_TIMEOUT, interrupts.wait_for_abort()).await;
}
