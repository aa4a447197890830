//! A batch's output file: what earlier runs have written to it, appending to it, and sorting it at the end.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::input::{BOM, Input};
use super::result_id::{PREFIX, ResultId};

/// A set of indexes, stored as ranges. Its size follows the number of gaps, which is about that of the open requests.
#[derive(Default)]
pub struct IndexSet {
    /// Each range's start and its end, which is exclusive.
    ranges: BTreeMap<usize, usize>,
}

impl IndexSet {
    pub fn contains(&self, index: usize) -> bool {
        self.ranges.range(..=index).next_back().is_some_and(|(_, &end)| index < end)
    }

    pub fn len(&self) -> usize {
        self.ranges.iter().map(|(start, end)| end - start).sum()
    }

    /// Returns `false` if the set has the index already.
    fn insert(&mut self, index: usize) -> bool {
        if self.contains(index) || index == usize::MAX {
            return false;
        }
        let end = self.ranges.remove(&(index + 1)).unwrap_or(index + 1);
        let before = self.ranges.range(..index).next_back().filter(|&(_, &end)| end == index);
        self.ranges.insert(before.map_or(index, |(&start, _)| start), end);
        true
    }
}

pub struct Output {
    path: PathBuf,
    file: File,
    /// A pipe or a device is only written to.
    is_file: bool,
    /// The requests that earlier runs have answered.
    pub done: IndexSet,
    pub earlier_failures: usize,
    /// The wrapping sum of [`indexed_digest`] over those requests.
    checksum: u64,
    /// The length of the file without a last line that a kill has cut short.
    complete_bytes: u64,
}

#[derive(Deserialize)]
struct StoredResult<'a> {
    id: &'a str,
    error: Option<IgnoredAny>,
}

/// A line of the file.
struct Stored {
    id: ResultId,
    has_failed: bool,
    offset: u64,
    length: u64,
}

/// Mixes a request's digest with its index, so that a sum of these changes if lines are swapped.
fn indexed_digest(index: usize, request: u64) -> u64 {
    request.wrapping_mul((index as u64).wrapping_mul(2) | 1)
}

impl Output {
    /// Changes nothing in a file that exists. `settings` is the digest that its results must have.
    pub fn open(path: &Path, input: &Input, settings: u64) -> Result<Self> {
        let is_stdout = path == "-";
        let is_file = !is_stdout && path.metadata().ok().is_none_or(|file| file.is_file());
        let file = match is_stdout {
            true => io::stdout().as_fd().try_clone_to_owned().map(File::from),
            false => OpenOptions::new().read(is_file).append(true).create(true).open(path),
        };
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        let [own, other] = [file.metadata()?, input.file.metadata()?].map(|file| (file.dev(), file.ino()));
        ensure!(own != other, "{} is the input too; give -o another file", path.display());
        // Some network file systems have no locks.
        if is_file && matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            bail!("another batch is writing {}", path.display());
        }
        let (done, path) = (IndexSet::default(), path.to_owned());
        let mut output = Self { path, file, is_file, done, earlier_failures: 0, checksum: 0, complete_bytes: 0 };
        if is_file {
            output.read_earlier_results(settings)?;
        }
        Ok(output)
    }

    fn read_earlier_results(&mut self, settings: u64) -> Result<()> {
        let name = self.path.display();
        for_each_stored(&self.file, &self.path, |Stored { id, has_failed, offset, length }| {
            ensure!(
                id.settings == settings,
                "{name} has results of another model or other settings; give the same flags, or give -o another file"
            );
            ensure!(self.done.insert(id.index), "{name} has two results for request {}; remove one", id.index);
            self.checksum = self.checksum.wrapping_add(indexed_digest(id.index, id.request));
            self.earlier_failures += usize::from(has_failed);
            self.complete_bytes = offset + length;
            Ok(())
        })
    }

    /// Checks that the earlier results answer this input, drops a line that was cut short, and returns the number of
    /// requests.
    pub fn check_against(&self, input: &Input) -> Result<usize> {
        let (mut total, mut checksum) = (0, 0u64);
        for line in input.lines()? {
            let line = line?;
            total += 1;
            if self.done.contains(line.index) {
                checksum = checksum.wrapping_add(indexed_digest(line.index, line.digest));
            }
        }
        ensure!(
            checksum == self.checksum,
            "{} has results of requests that {} no longer has in their places; remove those results, or give -o another file",
            self.path.display(),
            input.path.display()
        );
        if self.is_file {
            self.file.set_len(self.complete_bytes)?;
        }
        Ok(total)
    }

    pub fn append(&mut self, result: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(result)?;
        line.push(b'\n');
        self.file.write_all(&line).with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Puts a file's results in the order of the input, and waits until they are on the disk.
    pub fn finish(self) -> Result<()> {
        if !self.is_file {
            return Ok(());
        }
        self.file.sync_all().with_context(|| format!("cannot write {}", self.path.display()))?;
        if let Err(error) = self.sort() {
            tracing::warn!("{} is complete, but not in the order of the input: {error:#}", self.path.display());
        }
        Ok(())
    }

    /// The lines' places are kept in a temporary file, so that memory does not grow with their number. The sorted copy
    /// replaces the file only when it is whole.
    fn sort(&self) -> Result<()> {
        let path = self.path.canonicalize()?;
        let folder = path.parent().context("it is in no folder")?;
        let (places, mut count, mut is_sorted) = (tempfile::tempfile()?, 0, true);
        for_each_stored(&self.file, &self.path, |Stored { id, offset, length, .. }| {
            count += 1;
            is_sorted &= id.index == count;
            Ok(places.write_all_at(bytemuck::bytes_of(&[offset, length]), (id.index as u64 - 1) * 16)?)
        })?;
        if is_sorted {
            return Ok(());
        }
        // The name is fixed, so that the next run replaces a copy that a kill has left.
        let name = format!(".{}.sorting", path.file_name().unwrap_or_default().display());
        let _ = std::fs::remove_file(folder.join(&name));
        let sorted = tempfile::Builder::new().prefix(&name).rand_bytes(0).tempfile_in(folder)?;
        sorted.as_file().set_permissions(self.file.metadata()?.permissions())?;
        let mut writer = BufWriter::new(sorted.as_file());
        for index in 0..count as u64 {
            let mut place = [0u64; 2];
            places.read_exact_at(bytemuck::bytes_of_mut(&mut place), index * 16)?;
            let mut line = vec![0; place[1] as usize];
            self.file.read_exact_at(&mut line, place[0])?;
            writer.write_all(&line)?;
        }
        writer.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()?;
        sorted.persist(path)?;
        Ok(())
    }
}

/// Visits the file's complete lines, and fails on any that is not one of our results.
fn for_each_stored(mut file: &File, path: &Path, mut visit: impl FnMut(Stored) -> Result<()>) -> Result<()> {
    file.rewind()?;
    let (mut reader, mut offset, mut line) = (BufReader::new(file), 0, Vec::new());
    let start = format!("{{\"id\":\"{PREFIX}");
    for number in 1.. {
        line.clear();
        let length =
            reader.read_until(b'\n', &mut line).with_context(|| format!("cannot read {}", path.display()))? as u64;
        // A kill leaves the start of a line, and a power failure can leave zeros.
        let is_our_start =
            line.iter().zip(start.bytes()).all(|(&found, ours)| found == ours) || (offset > 0 && line[0] == 0);
        if !line.ends_with(b"\n") && is_our_start {
            break;
        }
        let text = line.strip_prefix(BOM).unwrap_or(&line).trim_ascii();
        if !text.is_empty() {
            let stored = serde_json::from_slice::<StoredResult>(text).ok().filter(|_| line.ends_with(b"\n"));
            let found = stored.and_then(|stored| Some((ResultId::parse(stored.id)?, stored.error.is_some())));
            let (id, has_failed) = found.with_context(|| {
                format!(
                    "line {number} of {} is no result of `sconce batch`; remove the file, or give -o another",
                    path.display()
                )
            })?;
            visit(Stored { id, has_failed, offset, length })?;
        }
        offset += length;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::cases(200))]

        #[test]
        fn the_index_set_equals_a_plain_set_and_merges_its_ranges(indexes in prop::collection::vec(1usize..40, 0..80)) {
            let (mut ours, mut plain) = (IndexSet::default(), BTreeSet::new());
            for index in indexes {
                prop_assert_eq!(ours.insert(index), plain.insert(index));
            }
            prop_assert!((0..41).all(|index| ours.contains(index) == plain.contains(&index)));
            let starts = plain.iter().filter(|&&index| !plain.contains(&(index - 1))).count();
            prop_assert_eq!((ours.len(), ours.ranges.len()), (plain.len(), starts));
        }
    }
}
