//! Recognises commit hashes, and verifies the checksums that the Hub gives as ETags: SHA-256 for a file in LFS, and
//! otherwise git's SHA-1 of the blob.

use std::fs::File;
use std::io::{BufRead, BufReader, Result};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

pub fn is_commit_hash(text: &str) -> bool {
    is_hex(text, 40)
}

/// Whether an ETag is a checksum. A mirror may send ETags of another kind.
pub fn is_checksum(etag: &str) -> bool {
    is_hex(etag, 40) || is_hex(etag, 64)
}

pub fn matches(path: &Path, checksum: &str) -> Result<bool> {
    if is_hex(checksum, 64) {
        return hashes_to(Sha256::new(), path, checksum);
    }
    let git = Sha1::new_with_prefix(format!("blob {}\0", path.metadata()?.len()));
    // A mirror may also give the SHA-1 of the contents without git's header.
    Ok(hashes_to(git, path, checksum)? || hashes_to(Sha1::new(), path, checksum)?)
}

fn hashes_to(mut hash: impl Digest, path: &Path, checksum: &str) -> Result<bool> {
    let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
    while !file.fill_buf()?.is_empty() {
        hash.update(file.buffer());
        file.consume(file.buffer().len());
    }
    Ok(hex::encode(hash.finalize()).eq_ignore_ascii_case(checksum))
}
