//! Reading what the kernel already has in memory, which need not leave the async thread.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use rustix::buffer::spare_capacity;

/// The file, if `ranges` seem to be in memory. A wrong guess only makes a thread wait for the disk.
#[cfg(target_os = "linux")]
pub fn open_resident(path: &Path, ranges: &[Range<u64>]) -> Option<File> {
    use rustix::io::{ReadWriteFlags, preadv2};
    let file = File::open(path).ok()?;
    let has = |offset| preadv2(&file, &mut [io::IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT) == Ok(1);
    ranges.iter().all(|range| has(range.start.midpoint(range.end))).then_some(file)
}

/// Other kernels can't be asked.
#[cfg(not(target_os = "linux"))]
pub fn open_resident(_: &Path, _: &[Range<u64>]) -> Option<File> {
    None
}

/// `start`, and then a range of the file. Clearing the buffer first would take a twentieth of a scan.
pub fn read_after(start: &[u8], file: &File, range: &Range<u64>) -> io::Result<Vec<u8>> {
    let length = start.len() + (range.end - range.start) as usize;
    let mut bytes = Vec::with_capacity(length);
    bytes.extend_from_slice(start);
    while bytes.len() < length {
        let offset = range.end - (length - bytes.len()) as u64;
        if rustix::io::retry_on_intr(|| rustix::io::pread(file, spare_capacity(&mut bytes), offset))? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    bytes.truncate(length);
    Ok(bytes)
}
