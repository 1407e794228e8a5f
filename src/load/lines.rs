//! Text, taken in stretches of whole lines.

use std::io::Read;

use memchr::{memchr_iter, memchr2, memrchr2};

use super::options::option;
use crate::error::{Error, ErrorKind, Result};

const CHUNK_BYTES: usize = 1 << 19;
/// The longest line, or CSV row with line breaks in quotes.
const MAX_ROW_BYTES: usize = 64 << 20;

pub struct Lines {
    input: Box<dyn Read>,
    is_live: bool,
    /// What has been read and not taken.
    waiting: Vec<u8>,
    /// The number of the first waiting line.
    pub line: u64,
    pub has_ended: bool,
}

/// A CR, an LF or both together end a line.
fn line_breaks(text: &[u8]) -> u64 {
    let lone_returns = memchr_iter(b'\r', text).filter(|at| text.get(at + 1) != Some(&b'\n'));
    (memchr_iter(b'\n', text).count() + lone_returns.count()) as u64
}

impl Lines {
    pub fn new(input: Box<dyn Read>, is_live: bool, skip: u64) -> Result<Self> {
        let mut lines = Self { input, is_live, waiting: Vec::new(), line: 1, has_ended: false };
        while lines.line <= skip && (!lines.whole().is_empty() || lines.read_more()?) {
            let (whole, mut end) = (lines.whole(), 0);
            for _ in lines.line..=skip {
                let Some(at) = memchr2(b'\n', b'\r', &whole[end..]) else { break };
                end += at + 1 + usize::from(whole[end + at..].starts_with(b"\r\n"));
            }
            lines.take(end);
        }
        Ok(lines)
    }

    /// The waiting lines that have their ends.
    pub fn whole(&self) -> &[u8] {
        // A last CR may yet be followed by an LF.
        let text = self.waiting.strip_suffix(b"\r").filter(|_| !self.has_ended).unwrap_or(&self.waiting);
        &text[..memrchr2(b'\n', b'\r', text).map_or(0, |at| at + 1)]
    }

    /// Returns false once there is nothing more to come. The last line is given an end if it lacks one.
    pub fn read_more(&mut self) -> Result<bool> {
        if self.has_ended {
            return Ok(false);
        }
        let known = self.waiting.len();
        if known > MAX_ROW_BYTES {
            let problem = format!("it is over the limit of {} MiB; is a quote left open?", MAX_ROW_BYTES >> 20);
            return Err(Error::new(ErrorKind::Limit, problem).within(format!("line {}", self.line)));
        }
        // What waits is searched again after each read, so a long row at least doubles.
        let wanted = CHUNK_BYTES.max(known);
        if self.is_live && known < CHUNK_BYTES {
            self.waiting.resize(known + wanted, 0);
            let read = self.input.read(&mut self.waiting[known..])?;
            self.waiting.truncate(known + read);
        } else {
            self.waiting.reserve(wanted + 1);
            self.input.by_ref().take(wanted as u64).read_to_end(&mut self.waiting)?;
        }
        self.has_ended = self.waiting.len() == known;
        if self.has_ended && self.waiting.last().is_some_and(|last| !matches!(last, b'\n' | b'\r')) {
            self.waiting.push(b'\n');
        }
        Ok(true)
    }

    /// Takes the first `bytes` of [`Self::whole`].
    pub fn take(&mut self, bytes: usize) -> Stretch {
        let rest = self.waiting.split_off(bytes);
        let taken = Stretch { bytes: std::mem::replace(&mut self.waiting, rest), first_line: self.line };
        self.line += line_breaks(&taken.bytes);
        taken
    }
}

/// Whole lines of a source.
pub struct Stretch {
    pub bytes: Vec<u8>,
    first_line: u64,
}

impl Stretch {
    /// The line that a byte is on, for a message.
    pub fn place(&self, offset: usize) -> String {
        format!("line {}", self.first_line + line_breaks(&self.bytes[..offset]))
    }

    pub fn text(&self) -> Result<&str> {
        let refuse = |offset| {
            let (encoding, compression) = (option("encoding", "windows-1252"), option("compression", "gzip"));
            Error::invalid(format!("it is not UTF-8 text; say what it is, as with {encoding} or {compression}"))
                .within(self.place(offset))
        };
        let text = std::str::from_utf8(&self.bytes).map_err(|error| refuse(error.valid_up_to()))?;
        // UTF-16 with no byte-order mark is often valid UTF-8.
        memchr::memchr(0, &self.bytes).filter(|_| self.first_line == 1).map_or(Ok(text), |at| Err(refuse(at)))
    }
}
