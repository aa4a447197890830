//! The form of a block in a file and between servers: a header, and then the engine's bytes.
//!
//! The header has `sconceKV`, the format's version, the CRC-32 of the bytes, their length, and the block's name. Its
//! numbers are little-endian, with 32, 32 and 64 bits.

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};

use crate::engine::BlockName;

const MAGIC: [u8; 8] = *b"sconceKV";
/// Raise it when this header changes, or a back end's layout of pages or states.
const VERSION: u32 = 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    magic: [u8; 8],
    version: [u8; 4],
    checksum: [u8; 4],
    length: [u8; 8],
    name: BlockName,
}

impl Header {
    pub fn new(name: BlockName, bytes: &[u8]) -> Self {
        let (checksum, length) = (crc32fast::hash(bytes).to_le_bytes(), (bytes.len() as u64).to_le_bytes());
        Self { magic: MAGIC, version: VERSION.to_le_bytes(), checksum, length, name }
    }

    /// Returns the length of the bytes that follow, if this is the header of the block `name`.
    pub fn length(&self, name: &BlockName, max_length: usize) -> Result<usize> {
        let (version, length) = (u32::from_le_bytes(self.version), u64::from_le_bytes(self.length));
        ensure!(self.magic == MAGIC, "it is not a block");
        ensure!(version == VERSION, "its format has the version {version}, not {VERSION}");
        ensure!(self.name == *name && length <= max_length as u64, "it is another block");
        Ok(length as usize)
    }

    pub fn check(&self, bytes: &[u8]) -> Result<()> {
        let is_intact = crc32fast::hash(bytes).to_le_bytes() == self.checksum;
        ensure!(is_intact && bytes.len() as u64 == u64::from_le_bytes(self.length), "its checksum is wrong");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_has_the_documented_bytes_and_every_flipped_bit_is_noticed() {
        let (name, bytes) = ([7; 32], b"123456789");
        let block = [bytemuck::bytes_of(&Header::new(name, bytes)), bytes].concat();
        // This checksum is CRC-32's published check value.
        assert_eq!(block[..24], *b"sconceKV\x01\0\0\0\x26\x39\xf4\xcb\x09\0\0\0\0\0\0\0");
        let read = |block: &[u8]| {
            let (header, bytes) = block.split_at(size_of::<Header>());
            let header: &Header = bytemuck::from_bytes(header);
            header.length(&name, 100).and_then(|_| header.check(bytes))
        };
        assert!(read(&block).is_ok());
        for bit in 0..8 * block.len() {
            let mut damaged = block.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(read(&damaged).is_err(), "bit {bit}");
        }
    }
}
